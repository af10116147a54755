"""Triton's kernels against the portable form: on a GPU if there is one, else in Triton's interpreter."""

import sys
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import make_meta_inputs, measure_cost_with_kernels, simulate_accelerator
from tests.support.helpers import call_metric, corrupt_labels, make_blobs, to_floats
from tests.support.kernels import (
    TRITON_DEVICE,
    assert_pair_counts,
    get_triton_backend,
    make_label_pairs,
    record_launcher_calls,
    restrict_triton_kernels,
    to_triton_device,
)

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux"), pytest.mark.triton]


@pytest.fixture
def launcher_calls(monkeypatch):
    return record_launcher_calls(monkeypatch, "triton")


def assert_scores_match_numpy(features, labels, tolerance, working_memory=None, **options):
    """Compare with NumPy's scores for the same values in float64."""
    expected = xcm.evaluate(features.double().cpu().numpy(), labels, **options)
    with xcm.config(kernels="triton", working_memory=working_memory):
        actual = to_floats(xcm.evaluate(features, *to_triton_device(labels), **options))
    assert actual == pytest.approx(expected, rel=tolerance)


# The shapes have several segments per cluster, several column blocks, and tiny clusters. The dtype affects
# only how a value is loaded, so each other dtype needs one shape.
@pytest.mark.parametrize(
    ("dtype", "row_count", "n_features", "n_clusters"),
    [
        *(
            (dtype, *shape)
            for dtype in (torch.float32, torch.float64)
            for shape in [(2100, 1, 2), (70, 131, 3)]
        ),
        (torch.float64, 30, 7, 12),
        (torch.float16, 30, 7, 12),
        (torch.bfloat16, 70, 131, 3),
        (torch.uint8, 70, 5, 3),
    ],
)
@pytest.mark.parametrize(
    "operations",
    [{"sum_residuals", "sum_radii"}, {"compute_anchored_moments", "sum_unsorted_radii"}],
    ids=["sorted", "atomics"],
)
def test_moments_and_radii(launcher_calls, operations, dtype, row_count, n_features, n_clusters):
    X, labels = make_blobs(row_count, n_features, n_clusters)
    labels[:3] = n_clusters  # two clusters must remain when label 0 is noise
    offset = {torch.float32: 1e4, torch.float64: 1e11}.get(dtype, 30)
    features = torch.tensor(X.T + offset, device=TRITON_DEVICE).to(dtype).T
    options = {"n_clusters": n_clusters + 3, "noise_label": 0, "sample_weight": np.arange(row_count) % 5}
    with restrict_triton_kernels(*operations):
        assert_scores_match_numpy(features, labels, 1e-10, metrics=["MSEI", "CHI", "DBI", "sd_scatter_index"])
        assert_scores_match_numpy(features, labels, 1e-10, metrics=["MSEI", "DBI"], **options)
    assert set(launcher_calls) == operations


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "int64", "uint64"])
def test_pair_counts_for_every_integer_dtype(dtype):
    assert_pair_counts(
        get_triton_backend(), *to_triton_device(*make_label_pairs(dtype, 2, 700, (3, 4))), (3, 4)
    )


@pytest.mark.parametrize(
    ("batch_size", "row_count", "table_shape"),
    [
        (1, 9001, (2, 2)),
        (3, 4097, (5, 1)),
        (9, 1, (2, 3)),
        (1, 600, (90, 400)),
        (2, 0, (2, 2)),
        (0, 5, (2, 2)),
    ],
)
def test_pair_counts_for_any_shape_and_strides(batch_size, row_count, table_shape):
    backend = get_triton_backend()
    classes, clusters = to_triton_device(*make_label_pairs("int64", batch_size, 2 * row_count, table_shape))
    assert_pair_counts(backend, classes[:, 1::2], clusters.T.contiguous().int().T[:, :row_count], table_shape)
    broadcast_clusters = clusters[:1, :1].expand(batch_size, row_count)
    assert_pair_counts(backend, classes[:, :row_count], broadcast_clusters, table_shape)


def test_only_unweighted_tables_use_the_counting_kernel(launcher_calls):
    X, labels = make_blobs(500)
    features = torch.tensor(X, device=TRITON_DEVICE)
    options = {"y_true": corrupt_labels(labels), "metrics": ["ARS", "NMIS"]}
    assert_scores_match_numpy(features, labels, 1e-12, sample_weight=labels + 1, **options)
    assert "count_pairs_in_range" not in launcher_calls
    assert_scores_match_numpy(features, labels, 1e-12, **options)
    assert launcher_calls.count("count_pairs_in_range") == 1


@pytest.mark.parametrize(
    ("n_features", "metric", "dtype", "working_memory"),
    [
        (2, "euclidean", torch.float32, None),
        (2, "euclidean", torch.float64, 2**14),
        (33, "euclidean", torch.float32, 2**14),
        (33, "euclidean", torch.float64, None),
        (3, "manhattan", torch.float32, 2**14),
        (3, "manhattan", torch.float64, None),
    ],
)
def test_distance_summaries(launcher_calls, n_features, metric, dtype, working_memory):
    """Cluster 0 spans two tiles, 1 is distant, 2 and 3 are tiny, and ten rows are near duplicates."""
    X, labels = make_blobs(100, n_features, 2)
    labels[:3], labels[3:45] = [2, 3, 3], 0
    X[labels == 1] += 1e3
    X[50:60] = X[60:70] + 1e-3
    features = torch.tensor(X, device=TRITON_DEVICE, dtype=dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-9
    options = {"metrics": ["SI", "DI", "DHI"], "metric": metric, "sample_weight": 1 + np.arange(100) % 3}
    assert_scores_match_numpy(features, labels, tolerance, working_memory, **options)
    assert launcher_calls == ["summarize_distances"] and (labels == 0).sum() > 64


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tf32_setting_does_not_disable_the_kernels(launcher_calls, dtype):
    X, labels = make_blobs(40, 20, 2)
    features = torch.tensor(X, device=TRITON_DEVICE, dtype=dtype)
    torch.set_float32_matmul_precision("high")
    try:
        assert_scores_match_numpy(features, labels, 1e-5, metrics=["CHI", "SI"])
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(launcher_calls) >= {"compute_anchored_moments", "summarize_distances"}


def test_silhouette_gradient_matches_the_portable_form(launcher_calls):
    features, labels = to_triton_device(*make_blobs(50, 3, 3))
    gradients = []
    for kernels in ("portable", "triton"):
        with xcm.config(kernels=kernels):
            gradients += torch.autograd.grad(
                xcm.silhouette_index(features.requires_grad_(), labels), features
            )
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-12)
    assert "summarize_distances" in launcher_calls


GRADIENT_PRECISIONS = [
    (torch.float64, 1, 1e-9),
    (torch.float64, 1e140, 1e-9),
    (torch.float32, 1, 1e-5),
    (torch.bfloat16, 1, 2e-2),
]
# A Latin square: each pair of a metric, a combination of options and a precision occurs.
GRADIENT_CASES = [
    (name, *options, *GRADIENT_PRECISIONS[(metric_index + options_index) % 4])
    for metric_index, name in enumerate(["MSEI", "CHI", "DBI", "LDRI", "sd_scatter_index"])
    for options_index, options in enumerate(product([None, 6], [False, True]))
]


@pytest.mark.parametrize(("name", "n_clusters", "is_weighted", "dtype", "scale", "tolerance"), GRADIENT_CASES)
def test_moment_gradients_match_the_portable_form(
    launcher_calls, name, n_clusters, is_weighted, dtype, scale, tolerance
):
    X, labels = make_blobs(70, 5, 4)
    features = torch.tensor(scale * X.T, device=TRITON_DEVICE).to(dtype).T.requires_grad_()
    options = {"sample_weight": np.arange(70) % 3, "noise_label": 0} if is_weighted else {}
    gradients = []
    for kernels in ("portable", "triton"):
        with simulate_accelerator(), xcm.config(kernels=kernels):
            score = call_metric(name, features, *to_triton_device(labels), n_clusters=n_clusters, **options)
            gradients += torch.autograd.grad(score, features)
    expected, actual = gradients
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
    assert expected.any() and {"compute_residual_gradient", "compute_scatter_gradient"} & set(launcher_calls)


def test_second_derivatives_of_moments():
    features, labels = to_triton_device(*make_blobs(8, 2, 2))
    with xcm.config(kernels="triton"):
        assert torch.autograd.gradgradcheck(
            lambda x: xcm.calinski_harabasz_index(x, labels), features.requires_grad_(), fast_mode=True
        )


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="the cost is counted on meta tensors")
def test_loss_reads_the_features_twice_and_writes_the_gradient_once():
    features, labels, _ = make_meta_inputs(10**6, 128)
    compute_loss = partial(xcm.mean_squared_error_index, features.requires_grad_(), labels, n_clusters=1000)
    cost = measure_cost_with_kernels(lambda: torch.autograd.grad(compute_loss(), features))
    assert cost.bytes <= 3.5 * features.nbytes and not cost.syncs


def test_nan_features_are_detected():
    features, labels = to_triton_device(*make_blobs())
    features = features.float().index_fill(0, labels[:1] + 9, torch.nan)
    with xcm.config(kernels="triton"):
        assert xcm.mean_squared_error_index(features, labels, n_clusters=4).isnan()
        with pytest.raises(ValueError, match="NaN"):
            xcm.mean_squared_error_index(features, labels)


def test_deterministic_mode_is_bitwise_reproducible():
    shape = (20_000, 20, 3) if TRITON_DEVICE == "cuda" else (40, 20, 2)
    features, labels = to_triton_device(*make_blobs(*shape))
    torch.use_deterministic_algorithms(True)
    try:
        with xcm.config(kernels="triton"):
            results = [
                to_floats(xcm.evaluate(features.float(), labels, metrics=["CHI", "SI"])) for _ in range(3)
            ]
    finally:
        torch.use_deterministic_algorithms(False)
    assert results[0] == results[1] == results[2]


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="only the interpreter's buffers are bounds-checked")
@pytest.mark.parametrize(
    ("fault", "verb"), [("load", "read"), ("store", "wrote"), ("add", "wrote"), ("stride", "read")]
)
def test_interpreter_detects_out_of_bounds_access(fault, verb):
    from triton.runtime.errors import InterpreterError

    from tests.support.overrunning_kernel import doubling_kernel

    source, target = torch.arange(10.0)[::2], torch.zeros(5)
    doubling_kernel[(1,)](source, 2, target, 5, 5, 5)
    assert target.tolist() == [0, 4, 8, 12, 16]
    element_counts = [5 + (fault == access) for access in ("load", "store", "add")]
    with pytest.raises(InterpreterError, match=f"{verb} out of bounds"):
        doubling_kernel[(1,)](source, 1 if fault == "stride" else 2, target, *element_counts)
