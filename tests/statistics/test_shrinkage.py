"""`shrinkage=` of the determinant metrics, with more and with fewer samples than features."""

import math
import sys
import warnings
from decimal import Decimal, localcontext
from functools import cache

import numpy as np
import pytest
import scipy.sparse
import torch

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.support.backend_matrix import on_float64_backends
from tests.support.helpers import assert_matches_reference, make_blobs, measure_peak_mib, to_floats

NAMES = ["det_ratio_index", "log_det_ratio_index", "trace_wib_index"]
LDRI_AND_TRACE = ["LDRI", "trace_wib_index"]
FEATURES, LABELS = make_blobs(12, 16, 3)
FEATURES *= np.geomspace(1, 0.01, 16)
ONE_HOT = np.eye(3)[LABELS]
ASSIGNMENTS = 0.7 * ONE_HOT + 0.3 * np.random.default_rng(0).dirichlet(np.ones(3), 12)
INTEGERS = np.round(8 * make_blobs(12, 16, 3)[0])
RANK_DEFICIENT = {
    "wide": FEATURES,
    "wide with rank 3": INTEGERS[:, :3] @ INTEGERS[:3],
    "fewer than D + K samples": FEATURES[:, :11],
    "collinear": np.c_[INTEGERS[:, :3], INTEGERS[:, 0] - INTEGERS[:, 1], np.ones(12)],
    "constant within clusters": np.c_[FEATURES[:, :3], LABELS],
}


def compute_exact_scores(X, weights, shrinkage):
    """Return the scores of `LDRI_AND_TRACE` in 400-digit arithmetic. `weights` has the shape (N, K)."""
    with localcontext(prec=400):
        X, weights = (np.vectorize(Decimal)(x.astype(float)) for x in (X, weights))
        counts, feature_count = weights.sum(0), X.shape[1]
        centroids, shrinkage = weights.T @ X / counts[:, None], Decimal(shrinkage)
        within = sum((X - c).T @ ((X - c) * w[:, None]) for c, w in zip(centroids, weights.T, strict=True))
        centroids -= counts @ centroids / counts.sum()
        between, identity = centroids.T @ (centroids * counts[:, None]), np.eye(feature_count, dtype=object)
        shrunk = (1 - shrinkage) * within + shrinkage * within.trace() / feature_count * identity
        (total_det, _), (within_det, solution) = (
            solve_exactly(x, between) for x in (shrunk + between, shrunk)
        )
        return [float(counts.sum() * (total_det / within_det).ln()), float(solution.trace())]


def solve_exactly(matrix, right_side):
    """Return the determinant and the solution of a positive definite system, by Gauss-Jordan elimination."""
    augmented, determinant = np.hstack([matrix, right_side]), 1
    for i in range(len(matrix)):
        determinant *= augmented[i, i]
        pivot_row = augmented[i] / augmented[i, i]
        augmented = augmented - np.outer(augmented[:, i], pivot_row)
        augmented[i] = pivot_row
    return determinant, augmented[:, len(matrix) :]


@cache
def get_rank_deficient_scores(case, shrinkage):
    return compute_exact_scores(RANK_DEFICIENT[case], ONE_HOT, shrinkage)


def evaluate_scores(X, y_pred, **options):
    return list(to_floats(xcm.evaluate(X, y_pred, metrics=LDRI_AND_TRACE, **options)).values())


def accumulate_scores(X, y_pred, batch_count, **options):
    accumulator = xcm.Accumulator(LDRI_AND_TRACE, **options)
    for indices in np.array_split(np.arange(len(X)), batch_count):
        accumulator.update(X[indices], y_pred[indices])
    return list(to_floats(accumulator.compute()).values())


@pytest.mark.parametrize("shrinkage", [0.1, 1, "auto"])
def test_fewer_samples_than_features(backend, shrinkage):
    for name in NAMES:
        tolerance = 1e-9 if backend.has_float64 else 1e-4
        assert_matches_reference(name, FEATURES, LABELS, tolerance, backend.to_array, shrinkage=shrinkage)


@on_float64_backends
def test_tiny_shrinkage_of_a_singular_scatter(backend):
    for case, X in RANK_DEFICIENT.items():
        for shrinkage in (1e-9, 1e-18):
            actual = evaluate_scores(*map(backend.to_array, (X, LABELS)), shrinkage=shrinkage, n_clusters=20)
            assert actual == pytest.approx(get_rank_deficient_scores(case, shrinkage), rel=1e-9), case


@pytest.mark.parametrize("shrinkage", [1e-9, 1e-18])
@pytest.mark.parametrize("case", RANK_DEFICIENT)
def test_tiny_shrinkage_in_streams_and_with_soft_assignments(case, shrinkage):
    X, expected = RANK_DEFICIENT[case], pytest.approx(get_rank_deficient_scores(case, shrinkage), rel=1e-9)
    assert accumulate_scores(X, LABELS, 2, shrinkage=shrinkage) == expected
    assert accumulate_scores(X, LABELS, 12, shrinkage=shrinkage) == expected
    assert evaluate_scores(X, xcm.Soft(ONE_HOT), shrinkage=shrinkage) == expected


def test_shrinkage_below_the_squared_machine_epsilon():
    expected = get_rank_deficient_scores("wide", 1e-100)
    assert evaluate_scores(FEATURES, LABELS, shrinkage=1e-100) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("feature_count", [5, 16])
@pytest.mark.parametrize(("scale", "offset"), [(1e-300, 0), (1e300, 0), (1, 1e12)])
def test_scale_and_offset_with_weights(feature_count, scale, offset):
    X, weights = FEATURES[:, :feature_count] * scale + offset, np.linspace(0, 3, 12)
    for y_pred, assignments in ((LABELS, ONE_HOT), (xcm.Soft(ASSIGNMENTS), ASSIGNMENTS)):
        expected = compute_exact_scores(X, assignments * weights[:, None], 0.01)
        actual = evaluate_scores(X, y_pred, shrinkage=0.01, sample_weight=weights)
        assert actual == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("feature_count", [5, 16])
@pytest.mark.parametrize("scales", [1e-300, 1e300, np.r_[1, 1e-170, 1e-158, np.ones(13)]])
def test_extreme_scales_in_a_stream(feature_count, scales):
    X = (FEATURES * scales)[:, :feature_count]
    expected = compute_exact_scores(X, ONE_HOT, 0.01)
    assert accumulate_scores(X, LABELS, 2, shrinkage=0.01) == pytest.approx(expected, rel=1e-9)


def test_auto_counts_a_weight_as_copies():
    weights = np.arange(12) % 4
    expected = evaluate_scores(FEATURES.repeat(weights, 0), LABELS.repeat(weights), shrinkage="auto")
    for y_pred in (LABELS, xcm.Soft(ONE_HOT)):
        actual = evaluate_scores(FEATURES, y_pred, shrinkage="auto", sample_weight=weights)
        assert actual == pytest.approx(expected, rel=1e-9)


def test_auto_is_one_if_its_divisor_is_not_positive():
    for X, weights in ((FEATURES[:, :1], None), (FEATURES, np.full(12, 0.01))):
        expected = evaluate_scores(X, LABELS, shrinkage=1, sample_weight=weights)
        assert evaluate_scores(X, LABELS, shrinkage="auto", sample_weight=weights) == pytest.approx(expected)


@pytest.mark.parametrize("is_soft", [False, True])
def test_batch_items_match_separate_calls(backend, is_soft):
    if is_soft and backend.name == "cupy" and "cupy_on_cpu" in sys.modules:
        pytest.skip("the simulated CUDA runtime has no batched QR")
    X = np.stack([FEATURES, 1e6 * FEATURES[::-1], 0 * FEATURES])
    labels = np.stack([ASSIGNMENTS if is_soft else LABELS] * 3)
    wrap, options = xcm.Soft if is_soft else lambda x: x, {"shrinkage": "auto", "finite_value": -1.0}
    expected = [xcm.log_det_ratio_index(X[i], wrap(labels[i]), **options) for i in range(2)]
    actual = xcm.log_det_ratio_index(
        backend.to_array(X), wrap(backend.to_array(labels)), batch_dims=1, **options
    )
    tolerance = 1e-9 if backend.has_float64 else 1e-5
    assert [float(actual[i]) for i in range(3)] == pytest.approx([*expected, -1], rel=tolerance)


def test_sparse_and_dask_input():
    import dask.array

    expected = pytest.approx(evaluate_scores(FEATURES, LABELS, shrinkage="auto"), rel=1e-9)
    assert evaluate_scores(scipy.sparse.csr_array(FEATURES), LABELS, shrinkage="auto") == expected
    assert (
        evaluate_scores(dask.array.from_array(FEATURES, chunks=(6, 16)), LABELS, shrinkage="auto") == expected
    )


@pytest.mark.parametrize("shrinkage", [1e-9, 1, "auto"])
def test_gradients_with_fewer_samples_than_features(shrinkage):
    X, logits = (torch.tensor(x, requires_grad=True) for x in (FEATURES, np.log(ASSIGNMENTS)))

    def score_labels(X):
        return xcm.log_det_ratio_index(X, torch.tensor(LABELS), shrinkage=shrinkage)

    def score_logits(X, logits):
        return xcm.log_det_ratio_index(X, xcm.Soft(logits.softmax(1)), shrinkage=shrinkage)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(score_labels, X, fast_mode=True)
        assert torch.autograd.gradgradcheck(score_labels, X, fast_mode=True)
        assert torch.autograd.gradcheck(score_logits, (X, logits), fast_mode=True)


def test_second_derivatives_with_soft_assignments_are_exact_or_raise():
    X, direction = torch.tensor(FEATURES), torch.tensor(np.random.default_rng(0).normal(size=FEATURES.shape))

    def compute_score(X):
        return xcm.log_det_ratio_index(X, xcm.Soft(torch.tensor(ASSIGNMENTS)), shrinkage=0.1)

    compute_gradient = torch.func.grad(compute_score)
    expected = (compute_gradient(X + 1e-6 * direction) - compute_gradient(X - 1e-6 * direction)) / 2e-6
    actual = torch.func.grad(lambda X: (compute_gradient(X) * direction).sum())(X)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.functional.vhp(compute_score, X, direction)


@pytest.mark.parametrize("is_soft", [False, True])
def test_vmap_with_fewer_samples_than_features(is_soft):
    def compute_score(X, labels):
        return xcm.log_det_ratio_index(
            X, xcm.Soft(labels) if is_soft else labels, shrinkage="auto", n_clusters=3
        )

    X, labels = torch.tensor(FEATURES), torch.tensor(ASSIGNMENTS if is_soft else LABELS)
    actual = torch.vmap(compute_score, (0, None))(torch.stack([X, X.flip(0)]), labels)
    assert actual.tolist() == pytest.approx(
        [float(compute_score(x, labels)) for x in (X, X.flip(0))], rel=1e-9
    )


def test_memory_is_linear_in_the_feature_count():
    X = make_blobs(12, 4096, 3)[0]  # a D x D matrix has 128 MiB
    assert measure_peak_mib(lambda: evaluate_scores(X, LABELS, shrinkage="auto")) < 8
    assert measure_peak_mib(lambda: evaluate_scores(X, xcm.Soft(ASSIGNMENTS), shrinkage="auto")) < 8
    assert measure_peak_mib(lambda: accumulate_scores(X, LABELS, 3, shrinkage="auto")) < 8


def test_several_values_in_one_call():
    X = FEATURES[:, :4]
    values = {"DRI": 0.5, "det_ratio_index": "auto", "LDRI": 0, "trace_wib_index": np.float32(0.25)}
    scores = xcm.evaluate(X, LABELS, metrics={key: {"shrinkage": value} for key, value in values.items()})
    for key, value in values.items():
        assert scores[key] == pytest.approx(
            compute_reference(xcm.METRICS[key].name, X, LABELS, shrinkage=value)
        )
    assert scores["LDRI"] == xcm.log_det_ratio_index(X, LABELS)


@pytest.mark.parametrize("name", NAMES)
def test_invalid_options_raise(name):
    function = getattr(xcm, name)
    for error_type, values in (
        (ValueError, [-0.1, 1.5, math.nan, "oas", ""]),
        (TypeError, [True, [0.1], np.ones(2)]),
    ):
        for value in values:
            with pytest.raises(error_type, match="shrinkage must be"):
                function(FEATURES, LABELS, shrinkage=value)
    with pytest.raises(ValueError, match="mutually exclusive"):
        xcm.Accumulator(name, shrinkage=0, drop_degenerate=True)


@pytest.mark.parametrize(
    "X", [FEATURES, RANK_DEFICIENT["constant within clusters"], ONE_HOT, ONE_HOT.repeat(6, 1)]
)
def test_the_singular_warning_names_shrinkage_only_if_it_gives_a_score(X):
    is_defined = xcm.det_ratio_index(X, LABELS, shrinkage="auto", finite_value=-1) > 0
    for name, options in (
        ("DRI", {}),
        ("DRI", {"shrinkage": 0}),
        ("DRI", {"drop_degenerate": True}),
        ("KDI", {}),
    ):
        with warnings.catch_warnings(record=True, action="always") as caught:
            xcm.evaluate(X, LABELS, metrics=name, **options)
        assert ("shrinkage" in str(caught[0].message)) == (is_defined and name == "DRI")


def test_an_undefined_score_has_a_zero_gradient():
    X = torch.tensor(ONE_HOT.repeat(6, 1), requires_grad=True)
    with pytest.warns(xcm.UndefinedMetricWarning, match="every row equals its centroid"):
        xcm.det_ratio_index(X, LABELS, shrinkage="auto").backward()
    assert not X.grad.any()
