"""Every metric through every interface, on shapes that the code was not tuned for, then the worst cases."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import xp_cluster_metrics as xcm
from tests.benchmarks.harness import (
    find_fastest,
    format_ratio,
    make_blobs,
    make_labelings,
    measure_ms,
    print_header,
    print_row,
)
from tests.benchmarks.peers import make_peer_calls

ROW_COUNTS = {"centroid": 60_000, "pairwise": 2500, "external": 300_000}


class Measurement(NamedTuple):
    metric_name: str
    input_name: str
    ms_by_interface: dict[str, float]
    peer_name: str | None = None
    peer_ms: float = 0.0

    @property
    def function_ratio(self):
        return self.peer_ms / self.ms_by_interface["function"]

    @property
    def worst_ratio(self):
        return self.peer_ms / max(self.ms_by_interface.values())


def generate_inputs(row_count):
    """Yield (input name, X, y_pred, options)."""
    X, labels = make_blobs(row_count, 24, 12)
    indices = np.arange(row_count)
    yield "plain", X, labels, {}
    yield "tiny", *make_blobs(40, 3, 4, "float64"), {}
    yield "D=1", *make_blobs(row_count, 1, 12, "float64"), {}
    yield "D=4096", *make_blobs(max(500, row_count // 60), 4096, 12), {}
    yield "K=2", *make_blobs(row_count, 24, 2), {}
    yield "K=N/2", X[:1200], indices[:1200] // 2, {}
    yield "one giant cluster", X, labels * (indices % 50 == 0), {}
    yield "sorted labels", X[np.argsort(labels)], np.sort(labels), {}
    shuffled_indices = np.random.default_rng(0).permutation(row_count)
    yield "thousands of clusters", X, shuffled_indices % min(3000, row_count // 5), {}
    yield "strided", make_blobs(row_count, 48, 12)[0][:, ::2], labels.repeat(2)[::2], {}
    yield "Fortran order", np.asfortranarray(X), labels, {}
    yield "float16", X.astype(np.float16), labels, {}
    yield "string labels", X, np.char.add("cell type ", labels.astype(str)), {}
    yield "weights", X, labels, {"sample_weight": 1.0 + (indices % 8 == 0)}


def make_interface_calls(name, inputs, options):
    """Return a call for each interface on NumPy arrays, and one for the function on tensors."""
    function = getattr(xcm, name)
    tensors = {key: x if x.dtype.kind == "U" else torch.from_numpy(x) for key, x in inputs.items()}

    def compute_with_accumulator():
        accumulator = xcm.Accumulator([name], keep_rows=True)
        accumulator.update(**inputs, **options)
        return accumulator.compute()

    return {
        "function": partial(function, **inputs, **options),
        "torch": partial(function, **tensors, **options),
        "evaluate": partial(xcm.evaluate, **inputs, metrics=[name], **options),
        "class": partial(getattr(xcm.ClusteringMetric(**inputs), name), **options),
        "accumulator": compute_with_accumulator,
    }


def generate_measurements(selected_names):
    for family, row_count in ROW_COUNTS.items():
        for input_name, X, y_pred, options in generate_inputs(row_count):
            if family == "external" and input_name in ("D=1", "D=4096", "Fortran order", "float16"):
                continue
            y_true = np.where(make_labelings(len(y_pred), 3)[0] > 0, y_pred, np.roll(y_pred, 3))
            arrays = {"X": X, "y_true": y_true, "y_pred": y_pred}
            for name, metric in xcm.METRICS.items():
                is_selected = not selected_names or name in selected_names or metric.alias in selected_names
                if metric.family != family or metric.needs_n_clusters or not is_selected:
                    continue
                inputs = {key: x for key, x in arrays.items() if key in metric.inputs}
                calls = make_interface_calls(name, inputs, options)
                if (name, input_name) == ("scott_symons_index", "D=4096"):
                    del calls["accumulator"]  # it factorizes K matrices of 4096 x 4096, which takes 30 s
                ms_by_interface = {
                    interface: measure_ms(
                        call, 0.003, 0.05, is_warm=interface not in ("function", "accumulator")
                    )
                    for interface, call in calls.items()
                }
                peer_calls = make_peer_calls(name, inputs.get("X", y_true), y_pred)
                if name == "adjusted_mutual_info_score" and len(np.unique(y_pred)) > 100:
                    peer_calls = {}  # the peers take minutes, in calls that can't be interrupted
                timeout_seconds = 0.02 + 5 * max(ms_by_interface.values()) / 1e3
                fastest_peer = find_fastest(peer_calls, 0.003, timeout_seconds) or ()
                yield Measurement(metric.alias or name, input_name, ms_by_interface, *fastest_peer)


def print_measurement(measurement):
    metric_name, input_name, ms_by_interface, peer_name, peer_ms = measurement
    interface, slowest_ms = max(ms_by_interface.items(), key=lambda item: item[1])
    ratios = measurement.function_ratio, measurement.worst_ratio
    comparison = [f"{peer_name} {peer_ms:.3g}", *map(format_ratio, ratios)] if peer_name else [""] * 3
    print_row(
        metric_name, input_name, ms_by_interface["function"], f"{interface} {slowest_ms:.3g}", *comparison
    )


def run_benchmark(selected_names=None, worst_case_count=40):
    warnings.simplefilter("ignore")
    time_columns = "function, ms", "slowest interface, ms", "peer, ms"
    column_names = "metric", "input", *time_columns, "ratio", "by the slowest interface"
    print_header("Every metric on every input. A peer is stopped at five times our time", *column_names)
    comparable_measurements = []
    for measurement in generate_measurements(selected_names):
        print_measurement(measurement)
        if measurement.peer_ms >= 1:
            comparable_measurements.append(measurement)
    print_header("Slowest beside a peer that takes 1 ms or more", *column_names)
    for measurement in sorted(comparable_measurements, key=lambda x: x.worst_ratio)[:worst_case_count]:
        print_measurement(measurement)
    for title, ratios in (
        ("by the function", [x.function_ratio for x in comparable_measurements]),
        ("by the slowest interface", [x.worst_ratio for x in comparable_measurements]),
    ):
        below_2x_count = sum(ratio < 2 for ratio in ratios)
        print(
            f"\n{len(ratios)} cases {title}: {below_2x_count} under 2x, minimum {format_ratio(min(ratios))}."
        )
