"""The GPU benchmark. Every measurement synchronizes with the device before and after the call."""

import math
import os
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import sklearn
import sklearn.metrics
import torch
import torchmetrics.functional.clustering as torchmetrics

import xp_cluster_metrics as xcm
from tests.benchmarks.cuda_baselines import print_baseline_table
from tests.benchmarks.harness import (
    format_ratio,
    format_value,
    measure_ms,
    measure_peak_mib,
    print_header,
    print_row,
)
from tests.benchmarks.torch_baselines import compute_silhouette
from tests.gpu import REHEARSAL_NOTICE
from tests.support.kernels import (
    COMMON_DEVICE_OPERATIONS,
    get_self_test_results,
    restrict_triton_kernels,
    select_kernels_at_any_size,
)
from xp_cluster_metrics.backends.kernels.kernel_set import load_kernel_set

PEER_FUNCTION_NAMES = {
    "CHI": "calinski_harabasz_score",
    "DBI": "davies_bouldin_score",
    "ARS": "adjusted_rand_score",
    "NMIS": "normalized_mutual_info_score",
}
# Metric, (row count, n_features, n_clusters), and the goal in ms on an H100.
CASES = [
    *(("MSEI", (10_000_000, 128, n_clusters), 4) for n_clusters in (10, 1000, 10_000)),
    ("CHI", (10_000_000, 128, 1000), 4),
    ("DBI", (10_000_000, 128, 1000), 8),
    ("DRI", (1_000_000, 768, 1000), 40),
    ("SI", (100_000, 2, 10), ""),
    ("SI", (1_000_000, 128, 100), 3000),
    *((name, (100_000_000, 1, 100), 2) for name in ("ARS", "NMIS")),
]
UPDATE_SHAPE, UPDATE_GOAL_MS = (4096, 128, 100), 0.2
CONFIGURATIONS = [(library, kernels) for library in ("torch", "CuPy") for kernels in ("portable", "auto")]


def make_device_blobs(row_count, n_features, n_clusters, device):
    torch.manual_seed(0)
    labels = torch.randint(n_clusters, (row_count,), device=device)
    centers = torch.randn(n_clusters, n_features, device=device)
    return centers[labels].add_(torch.randn(row_count, n_features, device=device)), labels


def call_sklearn(function_name, *arguments):
    with sklearn.config_context(array_api_dispatch=True):
        return getattr(sklearn.metrics, function_name)(*arguments)


def call_cuml(function_name, *arguments):
    function = getattr(import_module("cuml.metrics.cluster"), function_name)
    return function(*map(import_module("cupy").asarray, arguments))


def make_peer_calls(name, *inputs):
    calls = {}
    if name in PEER_FUNCTION_NAMES:
        calls["torchmetrics"] = partial(getattr(torchmetrics, PEER_FUNCTION_NAMES[name]), *inputs)
    if name in ("CHI", "DBI") and os.environ.get("SCIPY_ARRAY_API") == "1":
        calls["scikit-learn"] = partial(call_sklearn, PEER_FUNCTION_NAMES[name], *inputs)
    if name == "SI":
        calls["torch.cdist"] = partial(compute_silhouette, *inputs, int(inputs[1].max()) + 1)
    if name in ("SI", "ARS") and find_spec("cuml"):
        calls["cuML"] = partial(call_cuml, PEER_FUNCTION_NAMES.get(name, "silhouette_score"), *inputs)
    return calls


def list_tested_kernels(*, passed):
    """Return "<set> <operation>" for each device kernel whose self-test had this result."""
    return [
        f"{set_name} {operation_name}"
        for set_name in filter(load_kernel_set, ("triton", "cupy"))
        for operation_name, result in get_self_test_results(set_name).items()
        if result == passed
    ]


class Benchmark:
    """`measure(call)` returns milliseconds. `cupy` is that module, or None."""

    def __init__(self, device, cupy, measure):
        self.device, self.cupy, self.measure, self.mismatches = device, cupy, measure, []

    def measure_configurations(self, title, make_call, *tensors):
        """Return the time of `make_call(*arrays)()` in each of `CONFIGURATIONS`, whose scores must agree."""
        durations, scores = [], []
        for library, kernels in CONFIGURATIONS:
            if library == "CuPy" and not self.cupy:
                durations.append("")
                continue
            call = make_call(*(tensors if library == "torch" else map(self.cupy.asarray, tensors)))
            with xcm.config(kernels=kernels):
                scores.append(call())  # the first call compiles and self-tests the kernels
                durations.append(self.measure(call))
            self.release_memory()
        scores = [float(score) for score in scores if score is not None]
        if not all(math.isclose(score, scores[0], rel_tol=2e-5, abs_tol=1e-7) for score in scores):
            self.mismatches.append(f"{title}: {scores}")
        return durations

    def release_memory(self):
        """Empty both caching allocators, since neither library can use the other's blocks."""
        torch.cuda.empty_cache()
        if self.cupy:
            self.cupy.get_default_memory_pool().free_all_blocks()

    def measure_peer(self, call):
        """Return the time, or the name of the exception if the peer fails on this input."""
        try:
            return self.measure(call)
        except Exception as error:
            return type(error).__name__

    def print_metric_row(self, name, shape, goal_ms):
        title, n_clusters = "{} {:,}x{}, {}".format(name, *shape), shape[2]
        first_input, labels = make_device_blobs(*shape, self.device)
        function, label_counts = getattr(xcm, xcm.METRICS[name].name), {"n_clusters": n_clusters}
        if xcm.METRICS[name].family == "external":
            first_input = labels.where(first_input[:, 0] < 1, labels.roll(1))
            label_counts["n_classes"] = n_clusters
        make_call = partial(partial, function, **label_counts)
        durations = self.measure_configurations(title, make_call, first_input, labels)
        lower_bound_ms = self.measure(
            lambda: first_input.T @ first_input if name == "DRI" else (first_input.sum(), labels.sum())
        )
        peak_mib = measure_peak_mib(make_call(first_input, labels), self.device)
        peer_calls = make_peer_calls(name, first_input, labels)
        ms_by_peer = {library: self.measure_peer(call) for library, call in peer_calls.items()}
        self.release_memory()
        best_peer_ms = min((ms for ms in ms_by_peer.values() if isinstance(ms, float)), default=None)
        peer_summary = ", ".join(f"{library} {format_value(ms)}" for library, ms in ms_by_peer.items())
        torch_auto_ms = durations[CONFIGURATIONS.index(("torch", "auto"))]
        ratio = format_ratio(best_peer_ms / torch_auto_ms) if best_peer_ms else ""
        print_row(title, *durations, goal_ms, lower_bound_ms, peak_mib, peer_summary, ratio)

    def print_update_row(self, shape):
        def make_call(X, labels):
            accumulator = xcm.Accumulator(["CHI", "NMIS", "ARS"], n_clusters=shape[2], n_classes=shape[2])
            return partial(accumulator.update, X, labels, labels)

        title = "`Accumulator.update` {:,}x{}, {}".format(*shape)
        durations = self.measure_configurations(title, make_call, *make_device_blobs(*shape, self.device))
        print_row(title, *durations, UPDATE_GOAL_MS, *[""] * 4)

    def print_table(self, title, resize):
        """Run each case at the shape `resize(*shape)`. Return a description of the failures, or None."""
        time_columns = (f"{library} {kernels}, ms" for library, kernels in CONFIGURATIONS)
        other_columns = "H100 goal, ms", "floor, ms", "peak, MiB", "peers, ms", "peer / torch auto"
        print_header(title, "work (rows x columns, K)", *time_columns, *other_columns)
        for case in dict.fromkeys((name, resize(*shape), goal_ms) for name, shape, goal_ms in CASES):
            self.print_metric_row(*case)
        self.print_update_row(UPDATE_SHAPE if self.device == "cuda" else resize(*UPDATE_SHAPE))

        def make_blobs(*shape):
            shape = shape if self.device == "cuda" and shape[0] <= UPDATE_SHAPE[0] else resize(*shape)
            return *make_device_blobs(*shape, self.device), shape[2]

        with xcm.config(kernels="auto" if self.device == "cuda" else "portable"):
            print_baseline_table(make_blobs, self.measure)
        print("\nKernels that passed their self-test:", ", ".join(list_tested_kernels(passed=True)) or "none")
        failures = [f"The self-test failed for {kernel}." for kernel in list_tested_kernels(passed=False)]
        failures += [f"Scores differ for {scores}." for scores in self.mismatches]
        for failure in failures:
            print(failure)
        return " ".join(failures) or None


def run_benchmark(row_divisor=1):
    """`row_divisor` reduces the row counts, for a GPU with little memory."""
    cupy = import_module("cupy") if find_spec("cupy") else None
    title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    title += f", CuPy {cupy.__version__}" if cupy else ""
    benchmark = Benchmark("cuda", cupy, partial(measure_ms, budget_seconds=0.3))
    return benchmark.print_table(
        title, lambda row_count, *dimensions: (row_count // row_divisor, *dimensions)
    )


def run_rehearsal():
    cupy = import_module("cupy_on_cpu").cupy if find_spec("cupy_on_cpu") else None
    title = REHEARSAL_NOTICE + (" CuPy is on a simulated CUDA runtime." if cupy else "")
    benchmark = Benchmark("cpu", cupy, partial(measure_ms, budget_seconds=0, slow_seconds=0))
    # The self-tests of all kernels would take minutes in the interpreter.
    operation_names = [*COMMON_DEVICE_OPERATIONS, "summarize_distances"]
    with select_kernels_at_any_size(), restrict_triton_kernels(*operation_names):
        return benchmark.print_table(title, lambda _, n_features, n_clusters: (40, min(n_features, 18), 2))
