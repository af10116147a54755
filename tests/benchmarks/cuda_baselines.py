"""Training-size calls, losses, large calls and searches on a GPU, beside unchecked torch code."""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

import xp_cluster_metrics as xcm
from tests.benchmarks import torch_baselines
from tests.benchmarks.harness import format_ratio, print_header, print_row
from tests.benchmarks.torch_baselines import BASELINES

CENTROID_METRICS = "MSEI", "CHI", "DBI", "LDRI"
# Metric, (row count, n_features, n_clusters), dtype, and the target ratio on an H100.
FORWARD_CASES = [
    *(
        (name, shape, torch.float32, 2)
        for name, shape in product(BASELINES, [(512, 64, 10), (4096, 128, 100)])
    ),
    *((name, (50_000, 768, 1000), torch.float32, 2) for name in CENTROID_METRICS),
    *((name, (1_281_167, 768, 1000), torch.float32, 4 if name == "LDRI" else 5) for name in CENTROID_METRICS),
    *((name, (1_281_167, 768, 1000), torch.bfloat16, "") for name in ("MSEI", "LDRI")),
    ("MSEI", (50_000_000, 8, 20), torch.float32, ""),
    ("LDRI", (10_000_000, 32, 100), torch.float32, ""),
    ("SI", (200_000, 128, 100), torch.float32, 10),
    *(("SI", (50_000, 768, 1000), dtype, 5) for dtype in (torch.float32, torch.bfloat16)),
    *(("SI", shape, torch.float32, "") for shape in [(200_000, 2, 10), (60_000, 512, 11_000)]),
]
LOSS_CASES = [
    *((name, (4096, 128, 100), 2) for name in BASELINES),
    *((name, (1_000_000, 128, 1000), "") for name in CENTROID_METRICS),
    ("SI", (16_384, 256, 100), ""),
]


class Workload(NamedTuple):
    title: str
    call: Any
    """Called without arguments, and then with `label_counts` if there are any."""
    label_counts: dict
    baseline: Any
    target: Any = ""


def compute_gradient(function, X, *arguments, **options):
    return torch.autograd.grad(function(X, *arguments, **options), X)


def call_in_float32(function, X, *arguments):
    return function(X.float(), *arguments)


def iterate_metric_workloads(make_blobs):
    for name, shape, dtype, target in FORWARD_CASES:
        (X, labels, n_clusters), function = make_blobs(*shape), getattr(xcm, xcm.METRICS[name].name)
        X, title = X.to(dtype), f"{name} {shape} {str(dtype).removeprefix('torch.')}"
        baseline = partial(call_in_float32, BASELINES[name], X, labels, n_clusters)
        yield Workload(title, partial(function, X, labels), {"n_clusters": n_clusters}, baseline, target)
    for name, shape, target in LOSS_CASES:
        (X, labels, n_clusters), function = make_blobs(*shape), getattr(xcm, xcm.METRICS[name].name)
        call = partial(compute_gradient, function, X.requires_grad_(), labels)
        baseline = partial(compute_gradient, BASELINES[name], X, labels, n_clusters)
        yield Workload(f"{name} loss {shape}", call, {"n_clusters": n_clusters}, baseline, target)
    X, _, n_clusters = make_blobs(4096, 128, 256)
    X, assignments = X.requires_grad_(), torch.randn(len(X), n_clusters, device=X.device).softmax(1)
    call = partial(compute_gradient, xcm.mean_squared_error_index, X, xcm.Soft(assignments))
    baseline = partial(compute_gradient, torch_baselines.compute_soft_squared_error, X, assignments)
    yield Workload("soft MSEI loss (4096, 128, 256)", call, {}, baseline)


def iterate_label_workloads(make_blobs):
    for row_count, n_clusters, batch_shape in [
        (4096, 100, ()),
        (1_281_167, 1000, ()),
        (50_000_000, 100, ()),
        (2**20, 11, (4,)),
    ]:
        X, y_true, n_clusters = make_blobs(row_count, 1, n_clusters)
        labelings = [y.view(*batch_shape, -1) for y in (y_true, y_true.where(X[:, 0] < 1, y_true.roll(1)))]
        call = partial(xcm.adjusted_rand_score, *labelings, batch_dims=len(batch_shape) or None)
        baseline = partial(torch_baselines.compute_adjusted_rand, *labelings, n_clusters)
        label_counts = {"n_clusters": n_clusters, "n_classes": n_clusters}
        yield Workload(f"ARI {tuple(labelings[0].shape)}, {n_clusters}", call, label_counts, baseline, 2)


def iterate_search_workloads(make_blobs):
    for shape in [(20_000, 128, 100), (50_000, 768, 1000), (200_000, 128, 100)]:
        X, labels, _ = make_blobs(*shape)
        call = partial(xcm.precision_at_k, X, labels, k=10, metric="cosine")
        yield Workload(
            f"precision@10 {shape}", call, {}, partial(torch_baselines.find_cosine_neighbors, X, X, 11), 5
        )
    X, labels, _ = make_blobs(60_502, 512, 11_316)
    baseline = partial(torch_baselines.find_cosine_neighbors, X, X, int(labels.bincount().max()))
    yield Workload(
        "MAP@R (60502, 512, 11316)", partial(xcm.map_at_r, X, labels, metric="cosine"), {}, baseline
    )
    for query_count, shape, k in [(8192, (65_536, 256, 100), 16), (10_000, (1_281_167, 384, 1000), 20)]:
        X, labels, _ = make_blobs(*shape)
        queries = X[:query_count] + 0.5
        call = partial(xcm.knn_accuracy, queries, labels[:query_count], k=k, reference=(X, labels))
        baseline = partial(torch_baselines.find_cosine_neighbors, queries, X, k)
        yield Workload(f"kNN of {query_count} against {shape}", call, {}, baseline, 5)


def print_baseline_table(make_blobs, measure):
    """`make_blobs(*shape)` returns X, the labels and their count. `measure(call)` returns milliseconds."""
    column_names = (
        "work (rows, columns, K)",
        "default, ms",
        "with n_clusters, ms",
        "torch by hand, ms",
        "ratio",
        "target",
    )
    print_header("Beside torch by hand", *column_names)
    for iterate in (iterate_metric_workloads, iterate_label_workloads, iterate_search_workloads):
        for workload in iterate(make_blobs):
            calls = workload.call, partial(workload.call, **workload.label_counts), workload.baseline
            for call in calls:
                call()  # compiles and self-tests the kernels
            *durations, baseline_ms = map(measure, calls)
            print_row(
                workload.title,
                *durations,
                baseline_ms,
                format_ratio(baseline_ms / min(durations)),
                workload.target,
            )
