"""The costs of shared statistics, large inputs, the first call, streaming and model selection."""

import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import sklearn.cluster
import sklearn.metrics
import torch
import torchmetrics.clustering

import xp_cluster_metrics as xcm
from tests.benchmarks.harness import (
    format_ratio,
    make_blobs,
    make_labelings,
    measure_ms,
    measure_peak_mib,
    print_header,
    print_row,
)
from tests.benchmarks.targets import EMBEDDING_SHAPES, LARGE_SHAPES, describe_case
from tests.support.helpers import get_plan, list_metric_names
from xp_cluster_metrics.torchmetrics import ClusteringScore

SUM_OF_SQUARES_METRICS = ["SSEI", "MSEI", "BHI", "CHI", "BI", "RSI", "LSRI", "BRI"]
PAIRWISE_METRICS = ["SI", "DI", "DHI", "mcclain_rao_index"]
CONTINGENCY_METRICS = [
    name for name in list_metric_names("external") if not get_plan(name).syncs and name != "cluster_usage"
]


def measure_sharing():
    print_header(
        "Several metrics in one `evaluate`", "metrics", "beside", "one, ms", "all, ms", "ratio", "target"
    )
    cases = [("the 8 of SSW and SSB", SUM_OF_SQUARES_METRICS, "CHI", shape, 1.3) for shape in LARGE_SHAPES]
    cases += [
        ("SI, Dunn, Duda-Hart, McClain-Rao", PAIRWISE_METRICS, "SI", shape, 1.5)
        for shape in (EMBEDDING_SHAPES[0], (20_000, 2, 10, "float64"))
    ]
    cases += [("all pair-counting and entropy, AMI aside", CONTINGENCY_METRICS, "ARS", (5_000_000, 100), 1.5)]
    for title, names, baseline_name, shape, target in cases:
        inputs = (None, *make_labelings(*shape)) if len(shape) == 2 else make_blobs(*shape)
        baseline_ms, combined_ms = (
            measure_ms(partial(xcm.evaluate, *inputs, metrics=metrics), 1.5)
            for metrics in (baseline_name, names)
        )
        ratio = f"{combined_ms / baseline_ms:.2f}x"
        print_row(title, describe_case(baseline_name, shape, {}), baseline_ms, combined_ms, ratio, target)


def measure_large_inputs():
    print_header("Scale", "work", "ms", "peak, MiB")
    cases = [("CHI", (row_count, 32, 50, "float32"), {}) for row_count in (500_000, 5_000_000)]
    cases += [(name, (500_000, 32, 50_000, "float32"), {}) for name in ("CHI", "DBI")]
    cases += [("SI", (30_000, 16, 15_000, "float32"), {}), ("SI", (200_000, 128, 50, "float32"), {})]
    cases += [
        ("SI", (1_000_000, 128, 50, "float32"), {"metric": "cosine"}),
        ("c_index", (20_000, 8, 10, "float64"), {}),
        ("map_at_r", (100_000, 32, 2, "float32"), {}),
    ]
    for name, shape, options in cases:
        call = partial(xcm.evaluate, *make_blobs(*shape), metrics=name, **options)
        print_row(describe_case(name, shape, options), measure_ms(call), measure_peak_mib(call))


def measure_growth():
    """Time each family with ten times the rows, then the features, then the clusters."""
    print_header(
        "Time at ten times N, D and K, over that at the base", "work", "base, ms", "10 N", "10 D", "10 K"
    )
    cases = [(name, (50_000, 32, 20), {}) for name in ("CHI", "DBI", "DRI", "wemmert_gancarski_index")]
    cases += [("SI", (2000, 32, 10), {"metric": metric}) for metric in ("euclidean", "cosine", "manhattan")]
    cases += [(name, (1000, 32, 10), {}) for name in ("DI", "DBCVI")]
    cases += [(name, (800, 76, 10), {}) for name in ("c_index", "tau_index")]
    for name, base_shape, options in cases:
        scaled_shapes = [[x * 10 if i == axis else x for i, x in enumerate(base_shape)] for axis in range(3)]
        base_ms, *scaled_durations = (
            measure_ms(partial(xcm.evaluate, *make_blobs(*shape), metrics=name, **options), 0.2)
            for shape in (base_shape, *scaled_shapes)
        )
        ratios = (format_ratio(ms / base_ms) for ms in scaled_durations)
        print_row(describe_case(name, (*base_shape, "float32"), options), base_ms, *ratios)


def run_in_subprocess(code, **environment):
    """Run `code` in a new interpreter, and return the numbers that it prints."""
    output = subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ | environment)
    return list(map(float, output.split()))


FIRST_CALL_SCRIPT = """
import time, numpy as np, xp_cluster_metrics as xcm
X, labels = np.random.rand({row_count}, 16), np.arange({row_count}) % 10
start = time.perf_counter()
xcm.mean_squared_error_index(X, labels)
print(time.perf_counter() - start)
"""


def measure_first_call():
    print_header("The first call in a process", "input", "s", "target")
    with tempfile.TemporaryDirectory() as cache_directory:
        for title, row_count, repetition_count, target in (
            ("large, compiling", 200_000, 1, 3),
            ("large, cached", 200_000, 5, 0.6),
            ("small", 150, 5, ""),
        ):
            code = FIRST_CALL_SCRIPT.format(row_count=row_count)
            durations = [
                run_in_subprocess(code, NUMBA_CACHE_DIR=cache_directory) for _ in range(repetition_count)
            ]
            print_row(title, float(np.median(durations)), target)


STREAM_20_GB_SCRIPT = """
import time, numpy as np, xp_cluster_metrics as xcm
random, elapsed_seconds = np.random.default_rng(0), 0
accumulator = xcm.Accumulator(["CHI", "DRI", "NMIS"], n_clusters=100, n_classes=100)
for _ in range(597):
    X, labels = random.random((65_536, 128), np.float32), random.integers(100, size=65_536)
    start = time.perf_counter()
    accumulator.update(X, labels, labels)
    elapsed_seconds += time.perf_counter() - start
accumulator.compute()
peak_kib = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(elapsed_seconds, peak_kib)
"""


def run_epoch(metrics, batches):
    """`metrics` holds pairs of a metric and the indices of its inputs within a batch."""
    for metric, _ in metrics:
        metric.reset()
    for batch in batches:
        for metric, input_indices in metrics:
            metric.update(*(batch[i] for i in input_indices))
    return [metric.compute() for metric, _ in metrics]


def measure_streaming():
    library_columns = "xcm, ms", "as a `Metric`, ms", "state, MB"
    peer_columns = "torchmetrics, ms", "its state, MB", "ratio", "target"
    title = "An epoch of 1,000,000x128 in batches of 1,024: CHI, NMI and ARI"
    print_header(title, "K", *library_columns, *peer_columns)
    for n_clusters, target in ((100, 6), (8192, "")):
        X, y_pred = make_blobs(1_000_000, 128, n_clusters)
        inputs = X, y_pred, make_labelings(len(y_pred), 100)[0]
        batches = list(zip(*(torch.from_numpy(x).split(1024) for x in inputs), strict=True))
        options = {"metrics": ["CHI", "NMIS", "ARS"], "n_clusters": n_clusters, "n_classes": 100}
        accumulator = xcm.Accumulator(**options)
        peer_metrics = [
            (torchmetrics.clustering.CalinskiHarabaszScore(), (0, 1)),
            (torchmetrics.clustering.NormalizedMutualInfoScore(), (1, 2)),
            (torchmetrics.clustering.AdjustedRandScore(), (1, 2)),
        ]
        accumulator_ms, module_ms, peer_ms = (
            measure_ms(partial(run_epoch, metrics, batches), 2, 3)
            for metrics in (
                [(accumulator, (0, 1, 2))],
                [(ClusteringScore(**options), (0, 1, 2))],
                peer_metrics,
            )
        )
        peer_states = [state for metric, _ in peer_metrics for state in metric.metric_state.values()]
        peer_state_mb = sum(x.nbytes for state in peer_states for x in state) / 1e6
        state_mb, ratio = len(pickle.dumps(accumulator)) / 1e6, format_ratio(peer_ms / accumulator_ms)
        print_row(n_clusters, accumulator_ms, module_ms, state_mb, peer_ms, peer_state_mb, ratio, target)
    seconds, peak_kib = run_in_subprocess(STREAM_20_GB_SCRIPT)
    print(
        f"\n20 GB of rows through CHI, DRI and NMI: {seconds:.0f} s, peak resident memory "
        f"{peak_kib / 1024:.0f} MiB."
    )


def measure_selection():
    title = "Silhouettes of 20 k-means labelings of 20,000x128"
    print_header(title, "K", "`compare`, ms", "scikit-learn, ms", "ratio", "target")
    X = make_blobs(20_000, 128, 30)[0]
    for cluster_counts in (range(2, 22), range(5, 105, 5)):
        candidates = {
            k: sklearn.cluster.KMeans(k, n_init=1, max_iter=10, random_state=0).fit_predict(X)
            for k in cluster_counts
        }
        library_ms = measure_ms(partial(xcm.compare, X, candidates, metrics=["SI"]), slow_seconds=5)
        peer_ms = sum(
            measure_ms(partial(sklearn.metrics.silhouette_score, X, labels)) for labels in candidates.values()
        )
        count_range = f"{cluster_counts[0]} to {cluster_counts[-1]}"
        print_row(count_range, library_ms, peer_ms, format_ratio(peer_ms / library_ms), 20)
