"""The search and the full ranking beside their peers, and on collapsed embeddings."""

import time
from functools import partial

import numpy as np
import torch

import xp_cluster_metrics as xcm
from tests.benchmarks.costs import run_in_subprocess
from tests.benchmarks.harness import print_header, print_row
from tests.benchmarks.neighbors import make_overlapping_classes

RANKING_SCRIPT = """
import time, torch, xp_cluster_metrics as xcm
from pytorch_metric_learning.evaluation import AccuracyCalculator
from tests.benchmarks.neighbors import make_overlapping_classes
def read_resident_mib(name):
    return int(next(line.split()[1] for line in open("/proc/self/status") if line.startswith(name))) / 1024
X, y = map(torch.from_numpy, make_overlapping_classes(10_000, 128, 300))
compute_score = {function}
compute_score(X[:2000], y[:2000])
initial_mib, durations = read_resident_mib("VmRSS"), []
for _ in range({repeat_count}):
    start = time.perf_counter()
    score = compute_score(X, y)
    durations.append(1e3 * (time.perf_counter() - start))
print(min(durations), read_resident_mib("VmHWM") - initial_mib, float(score))
"""
PEER_RANKING = (
    "lambda X, y: AccuracyCalculator(include=('mean_average_precision',), k=None)"
    ".get_accuracy(X, y)['mean_average_precision']"
)


def time_alternately(functions, repeat_count=3):
    """Return the fastest of `repeat_count` calls of each function after a warm-up, in milliseconds."""
    durations = np.empty((repeat_count + 1, len(functions)))
    for repeat, index in np.ndindex(durations.shape):
        start = time.perf_counter()
        functions[index]()
        durations[repeat, index] = 1e3 * (time.perf_counter() - start)
    return durations[1:].min(axis=0)


def measure_search():
    import faiss

    X, _ = make_overlapping_classes(20_000, 128, 100)
    functions = [partial(xcm.nearest_neighbors, x, 10) for x in (X, torch.from_numpy(X))]
    *durations, peer_duration = time_alternately([*functions, partial(faiss.knn, X, X, 11)])
    print_header("`nearest_neighbors`", "work", "xcm, ms", "faiss, ms", "ratio", "target")
    print_row(
        "20,000x128, k=10", max(durations), peer_duration, f"{peer_duration / max(durations):.1f}x", "2x"
    )


def measure_collapsed():
    X, y = make_overlapping_classes(8_000, 128, 100)
    duplicates = X[np.random.default_rng(1).integers(7, size=len(X))]
    print_header(
        "Collapsed embeddings of 8,000x128",
        "metric",
        "kernels",
        "ordinary, ms",
        "copies of 7 points",
        "7 tight groups",
        "target",
    )
    for kernels, to_array in (("auto", np.asarray), ("portable", np.asarray), ("portable", torch.from_numpy)):
        for name in ("precision@10", "kNN", "mAP"):
            functions = [
                partial(xcm.evaluate, to_array(x), y, metrics=name)
                for x in (X, duplicates, duplicates + 1e-4 * X)
            ]
            with xcm.config(kernels=kernels):
                baseline, *durations = time_alternately(functions, 2)
            library = "NumPy" if to_array is np.asarray else "torch"
            print_row(
                name,
                f"{kernels}, {library}",
                baseline,
                *(f"{x / baseline:.1f}x" for x in durations),
                "under 3x",
            )


def measure_ranking():
    def measure_in_new_process(function, repeat_count):
        return run_in_subprocess(RANKING_SCRIPT.format(function=function, repeat_count=repeat_count))

    duration, mib, score = measure_in_new_process("xcm.mean_average_precision", 4)
    peer_duration, peer_mib, peer_score = measure_in_new_process(PEER_RANKING, 1)
    assert abs(score - peer_score) < 1e-5
    print_header(
        "Full mAP", "work", "xcm, ms", "MiB", "pytorch-metric-learning, ms", "MiB", "ratios", "targets"
    )
    ratios = f"{peer_duration / duration:.1f}x, {peer_mib / mib:.0f}x"
    print_row("10,000x128, 300 classes", duration, mib, peer_duration, peer_mib, ratios, "15x, 10x")


def run_benchmark():
    measure_search()
    measure_ranking()
    measure_collapsed()
