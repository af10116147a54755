"""The neighbor metrics compared with faiss, scikit-learn and pytorch-metric-learning."""

from functools import partial

import faiss
import numpy as np
import torch
from sklearn.neighbors import NearestNeighbors

import xp_cluster_metrics as xcm
from tests.benchmarks.costs import run_in_subprocess
from tests.benchmarks.harness import format_ratio, measure_ms, measure_peak_mib, print_header, print_row

MAP_AT_R_SCRIPT = """
import time, torch, xp_cluster_metrics as xcm
from pytorch_metric_learning.evaluation import AccuracyCalculator
from tests.benchmarks.neighbors import make_overlapping_classes
def read_memory_mib(field):
    return int(next(line.split()[1] for line in open("/proc/self/status") if line.startswith(field))) / 1024
X, labels = map(torch.from_numpy, make_overlapping_classes({row_count}, 128, 100))
compute_score = {function}
compute_score(X[:2000], labels[:2000])
initial_mib, start = read_memory_mib("VmRSS"), time.perf_counter()
compute_score(X, labels)
print(1e3 * (time.perf_counter() - start), read_memory_mib("VmHWM") - initial_mib)
"""
PEER_FUNCTION = 'AccuracyCalculator(include=("mean_average_precision_at_r",), k={}).get_accuracy'
# Row count, n_features, k, the number of rows that are separate queries, and the target ratios.
PRECISION_CASES = [
    (20_000, 128, 10, 0, "2, 3"),
    (50_000, 50, 10, 0, ""),
    (10_000, 768, 10, 0, ""),
    (20_000, 128, 200, 0, ""),
    (55_000, 128, 10, 5000, ""),
]


def make_overlapping_classes(row_count, n_features, n_classes):
    random = np.random.default_rng(0)
    labels = random.integers(n_classes, size=row_count)
    centers = 0.4 * random.standard_normal((n_classes, n_features), np.float32)
    return random.standard_normal((row_count, n_features), np.float32) + centers[labels], labels


def compute_faiss_precision(X, labels, k, reference=None):
    reference_X, reference_labels = reference or (X, labels)
    neighbor_indices = faiss.knn(X, reference_X, k + (reference is None))[1]
    return np.mean(reference_labels[neighbor_indices[:, -k:]] == labels[:, None])


def compute_sklearn_precision(X, labels, k, reference=None):
    reference_X, reference_labels = reference or (X, labels)
    search = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(reference_X)
    neighbor_indices = search.kneighbors(X if reference else None, return_distance=False)
    return np.mean(reference_labels[neighbor_indices] == labels[:, None])


def measure_precision_at_k(factor):
    column_names = "xcm, ms", "peak, MiB", "faiss, ms", "ratio", "scikit-learn, ms", "ratio", "targets"
    print_header("`precision_at_k` on 100 overlapping classes", "work", *column_names)
    for row_count, n_features, k, query_count, targets in PRECISION_CASES:
        row_count, n_features, query_count = (round(x * factor) for x in (row_count, n_features, query_count))
        inputs, options = make_overlapping_classes(row_count, n_features, 100), {"k": k}
        title = f"{row_count:,}x{n_features}, k={k}"
        if query_count:
            options["reference"] = tuple(x[query_count:] for x in inputs)
            inputs = [x[:query_count] for x in inputs]
            title = f"{query_count:,} against {row_count - query_count:,}x{n_features}, k={k}"
        numpy_call, torch_call = (
            partial(xcm.precision_at_k, *arrays, **options)
            for arrays in (inputs, map(torch.from_numpy, inputs))
        )
        assert abs(numpy_call() - compute_faiss_precision(*inputs, **options)) < 1e-4
        library_ms, comparisons = max(measure_ms(numpy_call), measure_ms(torch_call)), []
        for peer_function in (compute_faiss_precision, compute_sklearn_precision):
            peer_ms = measure_ms(partial(peer_function, *inputs, **options))
            comparisons += peer_ms, format_ratio(peer_ms / library_ms)
        print_row(title, library_ms, measure_peak_mib(numpy_call), *comparisons, targets)


def measure_map_at_r(factor):
    column_names = "xcm, ms", "MiB", "pytorch-metric-learning, ms", "MiB", "ratio", "target"
    print_header(
        "`map_at_r` on 100 overlapping classes, with the growth of resident memory", "work", *column_names
    )
    for row_count, peer_k, target in ((10_000, None, 8), (20_000, "'max_bin_count'", "")):
        row_count = round(row_count * factor)
        (library_ms, library_mib), (peer_ms, peer_mib) = (
            run_in_subprocess(MAP_AT_R_SCRIPT.format(row_count=row_count, function=function))
            for function in ("xcm.map_at_r", PEER_FUNCTION.format(peer_k))
        )
        title = f"{row_count:,}x128, the peer with k={peer_k}"
        print_row(
            title, library_ms, library_mib, peer_ms, peer_mib, format_ratio(peer_ms / library_ms), target
        )


def run_benchmark(factor=1.0):
    measure_precision_at_k(factor)
    measure_map_at_r(factor)
