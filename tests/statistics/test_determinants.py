"""Determinants of ill-conditioned scatter, against exact arithmetic on the stored values."""

import math
import pickle
from fractions import Fraction
from functools import cache, partial

import dask.array as da
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.support.backend_matrix import on_float64_backends
from tests.support.helpers import call_metric, compute_score_or_none, make_blobs, to_floats
from xp_cluster_metrics.statistics.scatter import determinants
from xp_cluster_metrics.torchmetrics import ClusteringScore

METRIC_NAMES = [
    "det_ratio_index",
    "log_det_ratio_index",
    "ksq_detw_index",
    "trace_wib_index",
    "scott_symons_index",
]
Y = np.random.default_rng(0).permutation(120) % 3
# (dtype, deviation of the third column from a linear combination of the others, documented tolerance)
CASES = {
    "float32, 2e-5": (np.float32, 2e-5, 1e-5),
    "float32, 2e-6": (np.float32, 2e-6, 1e-5),
    "float64, 1e-4": (np.float64, 1e-4, 1e-9),
    "float64, 1e-5": (np.float64, 1e-5, 1e-9),
}
HARDEST_CASES = ["float32, 2e-6", "float64, 1e-5"]


def compute_determinant(matrix):
    return sum(
        matrix[0, i] * (matrix[1, i - 2] * matrix[2, i - 1] - matrix[1, i - 1] * matrix[2, i - 2])
        for i in range(3)
    )


def compute_scatter(points):
    centered = points - points.sum(axis=0) / len(points)
    return centered.T @ centered


def compute_exact_scores(X, y):
    points = np.array([[Fraction(float(entry)) for entry in row] for row in X])
    cluster_scatters = [(int(np.sum(y == k)), compute_scatter(points[y == k])) for k in np.unique(y)]
    total, within = compute_scatter(points), sum(matrix for _, matrix in cluster_scatters)
    ratio = compute_determinant(total) / compute_determinant(within)
    cramer_sum = sum(
        compute_determinant(np.where(np.arange(3) == j, total - within, within)) for j in range(3)
    )
    return {
        "det_ratio_index": float(ratio),
        "log_det_ratio_index": len(y) * math.log(ratio),
        "ksq_detw_index": float(len(cluster_scatters) ** 2 * compute_determinant(within)),
        "trace_wib_index": float(cramer_sum / compute_determinant(within)),
        "scott_symons_index": sum(
            n * math.log(compute_determinant(matrix / n)) for n, matrix in cluster_scatters
        ),
    }


@cache
def make_nearly_collinear(case):
    """Return the features, and their exact scores as `pytest.approx` with the documented tolerance."""
    (dtype, deviation, tolerance), rng = CASES[case], np.random.default_rng(1)
    a, b, c = rng.normal(size=(3, 120)) + np.array([[0.5], [-0.3], [2]]) * (Y - 1)
    X = np.c_[a, b, 0.6 * a - 0.7 * b + deviation * c].astype(dtype)
    return X, pytest.approx(compute_exact_scores(X, Y), rel=tolerance, abs=0)


def test_the_exact_scores_are_those_of_the_reference():
    X, y = make_blobs(30)
    assert compute_exact_scores(X, y) == pytest.approx(
        {name: compute_reference(name, X, y) for name in METRIC_NAMES}, rel=1e-11
    )


@pytest.mark.parametrize("case", CASES)
def test_single_metric_calls(case):
    X, expected = make_nearly_collinear(case)
    assert {name: compute_score_or_none(name, X, Y) for name in METRIC_NAMES} == expected


@pytest.mark.parametrize("size_options", [{}, {"n_clusters": 5}])
@pytest.mark.parametrize("case", HARDEST_CASES)
@on_float64_backends
def test_on_every_backend_with_float64(backend, case, size_options):
    X, expected = make_nearly_collinear(case)
    assert (
        to_floats(
            xcm.evaluate(backend.to_array(X), backend.to_array(Y), metrics=METRIC_NAMES, **size_options)
        )
        == expected
    )


@pytest.mark.parametrize("size_options", [{}, {"n_clusters": 5}])
@pytest.mark.parametrize("case", HARDEST_CASES)
@on_float64_backends
def test_merged_and_pickled_accumulators(backend, case, size_options):
    X, expected = make_nearly_collinear(case)
    accumulators = [xcm.Accumulator(METRIC_NAMES, **size_options) for _ in range(2)]
    for i, row_indices in enumerate(np.split(np.arange(120), [1, 3, 50])):
        accumulators[i % 2].update(backend.to_array(X[row_indices]), backend.to_array(Y[row_indices]))
    assert to_floats(pickle.loads(pickle.dumps(accumulators[0])).merge(accumulators[1]).compute()) == expected


def score_with_torchmetrics(X):
    score = ClusteringScore(METRIC_NAMES, n_clusters=3)
    for row_indices in np.split(np.arange(120), 3):
        score.update(torch.tensor(X[row_indices]), torch.tensor(Y[row_indices]))
    return score.compute()


def score_in_small_chunks(X):
    with xcm.config(working_memory=2**13):
        return xcm.evaluate(X, Y, metrics=METRIC_NAMES)


ENTRY_POINTS = {
    "class": lambda X: xcm.ClusteringMetric(X=X, y_pred=Y).get_metrics_by_list_names(METRIC_NAMES),
    "compare": lambda X: {name: x[0] for name, x in xcm.compare(X, [Y], metrics=METRIC_NAMES).scores.items()},
    "torchmetrics": score_with_torchmetrics,
    "small chunks": score_in_small_chunks,
    "dask": lambda X: xcm.evaluate(da.from_array(X, (50, 2)), da.from_array(Y, 70), metrics=METRIC_NAMES),
    "sparse": lambda X: xcm.evaluate(scipy.sparse.csr_array(X), Y, metrics=METRIC_NAMES),
    "autograd": lambda X: xcm.evaluate(torch.tensor(X, requires_grad=True), Y, metrics=METRIC_NAMES),
    "drop_degenerate": lambda X: xcm.evaluate(X, Y, metrics=METRIC_NAMES, drop_degenerate=True),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("case", HARDEST_CASES)
def test_every_entry_point(case, entry_point):
    X, expected = make_nearly_collinear(case)
    assert to_floats(ENTRY_POINTS[entry_point](X)) == expected


@pytest.mark.parametrize("case", HARDEST_CASES)
def test_integer_weights_equal_repeated_rows(case):
    X, weights = make_nearly_collinear(case)[0], np.arange(120) % 4
    expected = compute_exact_scores(X.repeat(weights, axis=0), Y.repeat(weights))
    actual = xcm.evaluate(X, Y, metrics=METRIC_NAMES, sample_weight=weights)
    assert actual == pytest.approx(expected, rel=CASES[case][2], abs=0)


def test_many_rows_of_nearly_collinear_float32():
    """Repeating the rows leaves the ratios unchanged, and selects the code paths for large input."""
    X, ratios = make_nearly_collinear("float32, 2e-6")[0], ["det_ratio_index", "trace_wib_index"]
    expected = compute_exact_scores(X, Y)
    actual = xcm.evaluate(np.tile(X, (3000, 1)), np.tile(Y, 3000), metrics=ratios)
    assert actual == pytest.approx({name: expected[name] for name in ratios}, rel=1e-5)


FRAMES = {
    "float32": pd.DataFrame,
    "Float32": lambda X: pd.DataFrame(X).astype("Float32"),
    "Float32 beside float32": lambda X: pd.DataFrame(X).astype({0: "Float32"}),
    "polars": pl.DataFrame,
}


@pytest.mark.parametrize("frame", FRAMES)
def test_a_float32_frame_uses_the_float32_singularity_threshold(frame):
    """The last column is the sum of the others, so its residual variance is float32 rounding error."""
    independent_columns = make_blobs(120, 2, 3)[0] + 100 + Y[:, None]
    data, undefined = (
        FRAMES[frame](np.c_[independent_columns, independent_columns.sum(axis=1)].astype(np.float32)),
        dict.fromkeys(METRIC_NAMES, -7),
    )
    assert xcm.evaluate(data, Y, metrics=METRIC_NAMES, finite_value=-7) == undefined
    accumulator = xcm.Accumulator(METRIC_NAMES, finite_value=-7)
    accumulator.update(data, Y)
    assert accumulator.compute() == undefined
    expected = compute_reference("det_ratio_index", independent_columns, Y)
    assert compute_score_or_none("DRI", data, Y, drop_degenerate=True) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_of_float32_is_scored_as_its_values(frame):
    X, expected = make_nearly_collinear("float32, 2e-6")
    assert xcm.evaluate(FRAMES[frame](X), Y, metrics=METRIC_NAMES) == expected


@cache
def make_embeddings(decay, n_samples=600, n_features=48):
    """Return rotated float32 features whose spectrum decays as a power law, like a neural network's."""
    X, y = make_blobs(n_samples, n_features, 4, separation=0.4)
    rotation = np.linalg.qr(np.random.default_rng(2).normal(size=(n_features, n_features)))[0]
    return (X * np.arange(1.0, n_features + 1) ** -decay @ rotation).astype(np.float32), y


LOG_METRICS = {name: {"log": True} if name == "ksq_detw_index" else {} for name in METRIC_NAMES}


def approx_float64_scores(X, y):
    data = X.astype(np.float64)
    expected = {name: compute_reference(name, data, y, **options) for name, options in LOG_METRICS.items()}
    return pytest.approx(expected, rel=1e-4)


@cache
def get_jitted_scorer():
    return jax.jit(lambda X, y: xcm.evaluate(X, y, metrics=LOG_METRICS, n_clusters=4, finite_value=-7))


@pytest.mark.parametrize("decay", [1.0, 1.6, 1.9])
def test_a_decaying_spectrum_under_jit(decay):
    X, y = make_embeddings(decay)
    assert to_floats(get_jitted_scorer()(X, y)) == approx_float64_scores(X, y)


@pytest.mark.parametrize("size_options", [{}, {"n_clusters": 4}])
def test_a_decaying_spectrum_on_every_backend(backend, size_options):
    X, y = make_embeddings(1.9)
    actual = xcm.evaluate(backend.to_array(X), backend.to_array(y), metrics=LOG_METRICS, **size_options)
    assert to_floats(actual) == approx_float64_scores(X, y)
    accumulator = xcm.Accumulator(LOG_METRICS, **size_options)
    for row_indices in np.split(np.arange(600), [20, 300]):
        accumulator.update(backend.to_array(X[row_indices]), backend.to_array(y[row_indices]))
    assert to_floats(accumulator.compute()) == approx_float64_scores(X, y)


def test_the_gradient_of_a_decaying_spectrum_under_jit():
    X, y = make_embeddings(1.9)
    data = X.astype(np.float64)
    total_residuals = data - data.mean(axis=0)
    within_residuals = data - np.array([data[y == k].mean(axis=0) for k in range(4)])[y]
    # d ln det(R'R) = 2 R inverse(R'R)
    expected = 2 * 600 * (np.linalg.pinv(total_residuals) - np.linalg.pinv(within_residuals)).T
    score, gradient = jax.jit(jax.value_and_grad(lambda X: call_metric("LDRI", X, y, n_clusters=4)))(X)
    assert float(score) == pytest.approx(compute_reference("log_det_ratio_index", data, y), rel=1e-4)
    assert np.linalg.norm(gradient - expected) < 1e-3 * np.linalg.norm(expected)


def make_singular_data(case, dtype=np.float32, n_samples=600, n_features=48):
    X, y = make_embeddings(1.0, n_samples, n_features)
    data = X.astype(np.float64)
    if case == "layer norm":
        data = (data - data.mean(axis=1, keepdims=True)) / data.std(axis=1, keepdims=True)
    elif case == "low rank":
        rank = n_features * 5 // 8
        data = data[:, :rank] @ np.random.default_rng(3).normal(size=(rank, n_features))
    else:
        columns = {"constant": 0.1, "repeated": data[:, 0], "sum": data[:, 0] + data[:, 1], "label": 0.3 * y}
        data[:, -1] = columns[case]
    return data.astype(dtype), y


SINGULAR_CASES = ["constant", "repeated", "sum", "label", "layer norm", "low rank"]


@pytest.mark.parametrize("case", SINGULAR_CASES)
def test_singular_scatter_stays_undefined_under_jit(case):
    assert to_floats(get_jitted_scorer()(*make_singular_data(case))) == dict.fromkeys(METRIC_NAMES, -7)


def test_singular_scatter_stays_undefined_on_every_backend(backend):
    X, y = make_embeddings(1.0)
    # The last case has fewer than D + K rows.
    for data, labels in [*map(make_singular_data, SINGULAR_CASES), (X[:50], y[:50])]:
        actual = xcm.evaluate(
            backend.to_array(data), backend.to_array(labels), metrics=METRIC_NAMES, finite_value=-7
        )
        assert to_floats(actual) == dict.fromkeys(METRIC_NAMES, -7)


def test_singular_scatter_has_a_zero_gradient_under_jit():
    gradient = jax.jit(jax.grad(lambda X, y: call_metric("LDRI", X, y, n_clusters=4)))
    for case in SINGULAR_CASES:
        assert not np.any(gradient(*make_singular_data(case))), case


@pytest.mark.parametrize(
    "case", ["well-conditioned", "quantized", "correlated", "ill-conditioned", "heavy tails"]
)
@pytest.mark.parametrize("kernels", ["portable", "numba"])
def test_float32_products_are_used_only_when_accurate(case, kernels, monkeypatch):
    data, labels = make_blobs(6000, 48, 7)
    rng = np.random.default_rng(1)
    rotation = np.linalg.qr(rng.normal(size=(48, 48)))[0]
    data = {
        "well-conditioned": data + 100,
        "quantized": np.round(data) * 0.1,
        "correlated": data * np.geomspace(1, 0.03, 48) @ rotation,
        "ill-conditioned": data * np.geomspace(1, 1e-4, 48) @ rotation,
        "heavy tails": data * np.exp(2 * rng.normal(size=(6000, 1))),
    }[case].astype(np.float32)
    factors, factorize = [], determinants.factorize_in_float32
    monkeypatch.setattr(
        determinants,
        "factorize_in_float32",
        lambda context: factors.append(factorize(context)) or factors[-1],
    )
    with xcm.config(kernels=kernels):
        actual = (
            compute_score_or_none("KDI", data, labels, log=True),
            np.log(compute_score_or_none("DRI", data, labels)),
        )
    float64_data = data.astype(np.float64)
    assert actual == pytest.approx(
        (
            compute_score_or_none("KDI", float64_data, labels, log=True),
            np.log(compute_score_or_none("DRI", float64_data, labels)),
        ),
        abs=1e-5,
    )
    assert case not in ("well-conditioned", "ill-conditioned") or (factors[0] is not None) == (
        case == "well-conditioned"
    )


@pytest.mark.parametrize("name", ["DRI", "trace_wib_index", "scott_symons_index", "ratkowsky_lance_index"])
@pytest.mark.parametrize("unit", [1e-160, 1e-162, 1e-300])
def test_a_column_whose_squares_underflow_is_rejected(name, unit):
    X, labels = make_blobs(300, 3, 3)
    for function in (xcm.Accumulator(name).update, partial(call_metric, name)):
        with pytest.raises(ValueError, match="Standardize the columns"):
            function(X * [1, 1, unit], labels)
    if name != "scott_symons_index":
        for units in ([1, 1, 1e-150], [unit] * 3):
            assert compute_score_or_none(name, X * units, labels) == pytest.approx(
                compute_score_or_none(name, X, labels), rel=1e-9
            )


def make_outlier_data(magnitude):
    X, y = make_blobs(120, 3, 3)
    X[7] += magnitude * np.array([0.5, -0.7, 0.4])
    return X, y


def score_in_batches(X, y, to_array=np.asarray, **size_options):
    accumulator = xcm.Accumulator(METRIC_NAMES, **size_options)
    for row_indices in np.array_split(np.arange(len(y)), 9):
        accumulator.update(to_array(X[row_indices]), to_array(y[row_indices]))
    return to_floats(pickle.loads(pickle.dumps(accumulator)).compute())


@pytest.mark.parametrize(("magnitude", "tolerance"), [(1e6, 1e-9), (1e8, 1e-8), (1e10, 1e-6)])
@on_float64_backends
def test_an_outlier_does_not_make_float64_scatter_singular(backend, magnitude, tolerance):
    X, y = make_outlier_data(magnitude)
    expected_scores = pytest.approx(compute_exact_scores(X, y), rel=tolerance)
    assert (
        to_floats(xcm.evaluate(backend.to_array(X), backend.to_array(y), metrics=METRIC_NAMES, n_clusters=3))
        == expected_scores
    )
    assert score_in_batches(X, y, backend.to_array, n_clusters=3) == expected_scores


@pytest.mark.parametrize("case", SINGULAR_CASES)
@on_float64_backends
def test_singular_float64_scatter_stays_undefined(backend, case):
    # Rounding error grows with the shape. One backend covers the large shape, whose updates are slow.
    X, y = make_singular_data(case, np.float64, *((600, 48) if backend.name == "numpy" else (180, 8)))
    options = {"finite_value": -7, "n_clusters": 4}
    assert to_floats(
        xcm.evaluate(backend.to_array(X), backend.to_array(y), metrics=METRIC_NAMES, **options)
    ) == dict.fromkeys(METRIC_NAMES, -7)
    assert score_in_batches(X, y, backend.to_array, **options) == dict.fromkeys(METRIC_NAMES, -7)


@pytest.mark.parametrize("seed", range(3))
def test_float32_products_are_rejected_by_their_measured_error(seed):
    """There are too few rows to estimate the conditioning from a sample, so only the error check applies."""
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(64, 64)))[0]
    X = (rng.normal(size=(1400, 64)) * np.geomspace(1, 1e-3, 64) @ rotation).astype(np.float32)
    y = rng.integers(4, size=1400)
    assert compute_score_or_none("KDI", X, y, log=True) == pytest.approx(
        compute_score_or_none("KDI", X.astype(float), y, log=True), abs=1e-5
    )


@pytest.mark.parametrize("magnitude", [0, 1e8])
@pytest.mark.parametrize("separation", [0, 1e6])
def test_drop_degenerate_keeps_every_nonsingular_direction_in_float64(magnitude, separation):
    X, y = make_outlier_data(magnitude)
    X[:, 0] += separation * y
    expected_score = pytest.approx(compute_exact_scores(X, y)["trace_wib_index"], rel=1e-6)
    redundant = np.c_[X, np.full(120, 0.1), 0.3 * X[:, 0] - X[:, 2]]
    assert xcm.trace_wib_index(redundant, y, drop_degenerate=True) == expected_score
    accumulator = xcm.Accumulator("trace_wib_index", drop_degenerate=True)
    for row_indices in np.array_split(np.arange(120), 7):
        accumulator.update(redundant[row_indices], y[row_indices])
    assert accumulator.compute()["trace_wib_index"] == expected_score


@pytest.mark.parametrize("offset", [1e3, 1e5])
def test_standardized_collinear_features_stay_singular(offset):
    X, y = make_blobs(200, 2, 3)
    X = np.c_[X + offset, (X + offset).sum(axis=1)]
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    assert compute_score_or_none("DRI", X, y) is None
    assert compute_score_or_none("DRI", X, y, drop_degenerate=True) == pytest.approx(
        compute_score_or_none("DRI", X[:, :2], y)
    )
