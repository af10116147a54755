"""The error against a codebook, compared with `KMeans.score` and with torch by hand."""

import math
from functools import partial

import numpy as np
import torch
from sklearn.cluster import KMeans

import xp_cluster_metrics as xcm
from tests.benchmarks.harness import make_blobs, measure_ms, print_header, print_row

ROUND_COUNT = 3


def compute_assigned_error(X, labels, centroids):
    return (X - centroids[labels]).square().sum(1).mean()


def compare_with_peer(title, function, arguments, centroids, peer_name, call_peer, target):
    """Time the peer, NumPy input and torch input alternately, and print the slower of the last two."""
    calls = [call_peer] + [
        partial(function, *map(convert, arguments), centroids=convert(centroids))
        for convert in (np.asarray, torch.from_numpy)
    ]
    assert all(math.isclose(call(), call_peer(), rel_tol=1e-3) for call in calls[1:])
    timings = [[measure_ms(call, 0.2, 0.2) for call in calls] for _ in range(ROUND_COUNT)]
    peer_ms, *library_ms = np.min(timings, axis=0).tolist()
    print_row(title, max(library_ms), peer_name, peer_ms, f"{peer_ms / max(library_ms):.2f}x", target)


def run_benchmark(factor=1.0):
    row_count, n_features, centroid_count = (max(2, round(x * factor)) for x in (200_000, 128, 1000))
    X, labels = make_blobs(row_count, n_features, centroid_count)
    sample = X[: 10 * centroid_count]
    model = KMeans(centroid_count, init="random", n_init=1, max_iter=2, random_state=0).fit(sample)
    centroids, shape = model.cluster_centers_, f"{row_count:,}x{n_features}, {centroid_count:,}"
    print_header("Codebooks", "work (rows x columns, K)", "xcm, ms", "peer", "peer, ms", "ratio", "target")
    compare_with_peer(
        f"SSEI to the nearest centroid {shape}",
        xcm.sum_squared_error_index,
        [X],
        centroids,
        "KMeans.score",
        lambda: -model.score(X),
        "0.8x",
    )
    compare_with_peer(
        f"MSEI to the assigned centroid {shape}",
        xcm.mean_squared_error_index,
        [X, labels],
        centroids,
        "torch by hand",
        partial(compute_assigned_error, *map(torch.from_numpy, (X, labels, centroids))),
        "8x",
    )
