"""The label-free metrics, compared with the same scores written directly in torch."""

from functools import partial

import numpy as np
import torch

import xp_cluster_metrics as xcm
from tests.benchmarks.harness import (
    format_ratio,
    make_blobs,
    measure_ms,
    measure_peak_mib,
    print_header,
    print_row,
)


def compute_effective_rank(X):
    singular_values = torch.linalg.svdvals(X)
    return torch.special.entr(singular_values / singular_values.sum()).sum().exp()


def compute_uniformity(X):
    return torch.pdist(torch.nn.functional.normalize(X)).pow_(2).mul_(-2).exp_().mean().log()


def make_inputs(row_count, n_features):
    """Yield an ordinary embedding by name, and then those that need more precise arithmetic."""
    X, _ = make_blobs(row_count, n_features, 100)
    yield "", X
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(n_features, n_features))).Q
    yield ", power-law spectrum", X @ (rotation / np.arange(1, n_features + 1)[:, None]).astype(X.dtype)
    yield ", rank 8", X[:, :8] @ X[:8]


CASES = (
    (xcm.effective_rank, compute_effective_rank, (50_000, 768), 1.5),
    (xcm.uniformity, compute_uniformity, (20_000, 128), 5),
)


def run_benchmark(factor=1.0, round_count=2):
    column_names = "work", "NumPy, ms", "torch, ms", "torch by hand, ms", "ratio", "target", "peak, MiB"
    print_header("Label-free metrics", *column_names)
    for function, baseline, (row_count, n_features), target in CASES:
        shape = round(row_count * factor), n_features
        for description, X in make_inputs(*shape):
            tensor = torch.from_numpy(X)
            calls = partial(function, X), partial(function, tensor), partial(baseline, tensor)
            rounds = [[measure_ms(call, 0.3, 0.3) for call in calls] for _ in range(round_count)]
            *library_ms, baseline_ms = map(min, zip(*rounds, strict=True))
            title = "{} {:,}x{}{}".format(function.__name__, *shape, description)
            ratio, peak_mib = format_ratio(baseline_ms / max(library_ms)), measure_peak_mib(calls[0])
            print_row(title, *library_ms, baseline_ms, ratio, "" if description else target, peak_mib)
