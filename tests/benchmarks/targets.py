"""The headline table: each main metric compared with every peer that implements it."""

from functools import partial
from unittest import mock

import numpy as np
import torch

import xp_cluster_metrics as xcm
from tests.benchmarks.harness import (
    find_fastest,
    format_ratio,
    format_value,
    make_blobs,
    make_labelings,
    measure_ms,
    measure_peak_mib,
    print_header,
    print_row,
)
from tests.benchmarks.peers import make_peer_calls
from tests.support.helpers import reads_statistic
from xp_cluster_metrics.statistics.pairwise import row_sums

LARGE_SHAPES = [(1_000_000, 8, 10, "float64"), (200_000, 128, 100, "float32"), (50_000, 768, 1000, "float32")]
BATCH_SHAPE, SMALL_SHAPE = (4096, 128, 10, "float32"), (150, 4, 3, "float64")
EMBEDDING_SHAPES = [(20_000, 128, 50, "float32"), (10_000, 768, 100, "float32")]
LABEL_SHAPES = [(5_000_000, 100), (1_000_000, 1000)]
COSINE = {"metric": "cosine"}

MANHATTAN, ILL_CONDITIONED = {"metric": "manhattan"}, {"condition": "1e6"}

# Metric, shape, options, the target ratio, and the peer to compare with, or None for the fastest.
CASES = [
    *(("MSEI", shape, {}, target, None) for shape, target in zip(LARGE_SHAPES, [15, 20, 20], strict=True)),
    *(("CHI", shape, {}, target, None) for shape, target in zip(LARGE_SHAPES, [10, 15, 15], strict=True)),
    *(("DBI", shape, {}, target, None) for shape, target in zip(LARGE_SHAPES, [5, 6, 6], strict=True)),
    *(("DRI", shape, {}, target, None) for shape, target in zip(LARGE_SHAPES, [10, 5, 5], strict=True)),
    *(
        ("DRI", shape, ILL_CONDITIONED, target, None)
        for shape, target in zip(LARGE_SHAPES[1:], [3, 3.5], strict=True)
    ),
    *((name, BATCH_SHAPE, {}, 4, None) for name in ("MSEI", "CHI")),
    *(("SI", (20_000, n_features, 10, "float64"), {}, 8, None) for n_features in (2, 3)),
    *(("SI", shape, {}, 6, None) for shape in EMBEDDING_SHAPES),
    *(("SI", shape, COSINE, 30, None) for shape in EMBEDDING_SHAPES),
    ("SI", (20_000, 8, 10, "float32"), MANHATTAN, 10, "our tiles"),
    ("SI", EMBEDDING_SHAPES[0], MANHATTAN, 8, "our tiles"),
    ("DBCVI", (20_000, 8, 10, "float64"), {}, 10, "hdbscan"),
    *(("ARS", shape, {}, 3, None) for shape in LABEL_SHAPES),
    ("ARS", (300_000, 11), {}, 2, None),
    *(("NMIS", shape, {}, 50, "scikit-learn") for shape in LABEL_SHAPES),
    *(("AMIS", shape, {}, 200, "scikit-learn") for shape in LABEL_SHAPES),
    *(
        (name, SMALL_SHAPE, {}, target, "scikit-learn")
        for name, target in (("CHI", 4), ("DBI", 2), ("SI", 4))
    ),
    *(
        (name, (150, 3), {}, target, "scikit-learn")
        for name, target in (("ARS", 4), ("NMIS", 2), ("AMIS", 2))
    ),
]


def describe_case(name, shape, options):
    dimensions = f"{shape[0]:,} labels, {shape[1]}" if len(shape) == 2 else "{:,}x{}, {}, {}".format(*shape)
    option_values = (f"condition {x}" if options is ILL_CONDITIONED else x for x in options.values())
    return " ".join([name, *option_values, dimensions])


def make_ill_conditioned(X, condition_number):
    """Scale and randomly rotate X, so that its scatter matrix has about this condition number."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(X.shape[1],) * 2))[0]
    return X @ (np.geomspace(1, condition_number**-0.5, X.shape[1])[:, None] * rotation).astype(X.dtype)


def measure_lower_bound_ms(name, first_input, y_pred, needs_float64=False):
    """Time one read of the input, or the matrix product alone for a determinant or a pairwise metric."""
    if reads_statistic(name, "within_scatter"):
        X = first_input.astype(np.float64) if needs_float64 else first_input
        return measure_ms(lambda: X.T @ X, 0.1)
    if xcm.METRICS[name].family == "pairwise":
        chunk = first_input[:2000]
        out = np.empty((len(chunk), len(first_input)), first_input.dtype)
        chunk_ms = measure_ms(lambda: np.matmul(chunk, first_input.T, out=out), 0.1)
        return chunk_ms * len(first_input) / len(chunk) / 2
    tensors = [torch.tensor(x) for x in (first_input, y_pred) if x.dtype.kind in "fi"]
    return measure_ms(lambda: [tensor.sum() for tensor in tensors], 0.1)


def measure_portable_ms(call):
    with xcm.config(kernels="portable"):
        return measure_ms(call)


def call_without_sorted_columns(call):
    with mock.patch.object(row_sums, "should_sort_columns", lambda *_: False):
        call()


def run_benchmark(selected_names=None, factor=1.0):
    """`factor` scales the row, feature and cluster counts, to shapes that the code was not tuned for."""
    column_names = "portable, ms", "`fast`, ms", "`fast` on torch, ms", "floor, ms", "peak, MiB", "peer, ms"
    print_header("Against the peers", "work (rows x columns, K)", *column_names, "ratio", "target")
    for name, base_shape, case_options, target, required_peer in CASES:
        if selected_names and name not in selected_names:
            continue
        shape = [x if isinstance(x, str) else max(2, round(x * factor)) for x in base_shape]
        is_ill_conditioned = case_options is ILL_CONDITIONED
        options = {} if is_ill_conditioned else case_options
        inputs = make_labelings(*shape) if len(shape) == 2 else make_blobs(*shape)
        if is_ill_conditioned:
            inputs = make_ill_conditioned(inputs[0], float(case_options["condition"])), inputs[1]
        function = partial(getattr(xcm, xcm.METRICS[name].name), **options)
        call = partial(function, *inputs)
        portable_ms, numpy_ms = measure_portable_ms(call), measure_ms(call, is_warm=False)
        torch_ms = measure_ms(partial(function, *map(torch.from_numpy, inputs)))
        peer_calls = make_peer_calls(name, *inputs, **options)
        if required_peer == "our tiles":
            peer_calls[required_peer] = partial(call_without_sorted_columns, call)
        peer, peer_ms = find_fastest(
            {required_peer: peer_calls[required_peer]} if required_peer else peer_calls
        )
        has_lower_bound = xcm.METRICS[name].family != "pairwise" or (shape[1] > 64 and not options)
        lower_bound_ms = measure_lower_bound_ms(name, *inputs, is_ill_conditioned) if has_lower_bound else ""
        measurements = portable_ms, numpy_ms, torch_ms, lower_bound_ms, measure_peak_mib(call)
        comparison = f"{peer} {format_value(peer_ms)}", format_ratio(peer_ms / max(numpy_ms, torch_ms))
        print_row(describe_case(name, shape, case_options), *measurements, *comparison, target)
