"""Fractional sample weights. A sample's intra-cluster mean excludes min(weight, 1) of the sample itself."""

from itertools import combinations

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import torch

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.reference.pairwise import compute_distances
from tests.support.helpers import call_metric, compute_score_or_none, make_blobs, to_floats
from xp_cluster_metrics.backends.arrays import to_host
from xp_cluster_metrics.torchmetrics import ClusteringScore

X, Y = make_blobs(48, 3, 4, seed=2)
X, RNG = X.astype(np.float32).astype(np.float64), np.random.default_rng(0)
WEIGHTS = {
    "either side of 1": RNG.uniform(0.05, 2.5, 48),
    "summing to 1": RNG.dirichlet(np.ones(48)),
    "a light cluster": np.where(Y == 1, 0.03, 2.0),
}
MIXED_WEIGHTS = WEIGHTS["either side of 1"]
DISTANCES = ["euclidean", "sqeuclidean", "cosine", "manhattan"]


def compute_neighbor_weights(weights):
    """Return a matrix whose entry (i, j) is the weight of sample j in the mean distances of sample i."""
    return np.where(np.eye(len(weights), dtype=bool), weights - np.minimum(weights, 1), weights)


def compute_mean_distance(distance_matrix, a, b, weights):
    pair_weights = (weights[:, None] * compute_neighbor_weights(weights))[np.ix_(a, b)]
    return np.average(distance_matrix[np.ix_(a, b)], weights=pair_weights) if pair_weights.any() else 0.0


def compute_silhouettes(distance_matrix, y, weights):
    silhouettes = np.zeros(len(y))
    for i, neighbor_weights in enumerate(compute_neighbor_weights(weights)):
        if neighbor_weights[y == y[i]].any():
            means = {
                k: np.average(distance_matrix[i, y == k], weights=neighbor_weights[y == k])
                for k in np.unique(y)
            }
            a, b = means.pop(y[i]), min(means.values())
            silhouettes[i] = (b - a) / max(a, b)
    return silhouettes


def compute_naive_scores(distance_matrix, y, weights):
    """Return the scores of `METRICS`, which are means over samples or pairs, by name."""
    masks, silhouettes = [y == k for k in np.unique(y)], compute_silhouettes(distance_matrix, y, weights)
    pair_weights, is_between = weights[:, None] * compute_neighbor_weights(weights), y[:, None] != y
    covariance = np.cov(distance_matrix.ravel(), is_between.ravel(), aweights=pair_weights.ravel(), ddof=0)
    within_means = [
        weights[a] @ distance_matrix[np.ix_(a, a)] @ weights[a] / weights[a].sum() ** 2 for a in masks
    ]
    min_separation = min(
        compute_mean_distance(distance_matrix, a, b, weights) for a, b in combinations(masks, 2)
    )
    return {
        "silhouette_index": np.average(silhouettes, weights=weights),
        "duda_hart_index": sum(within_means)
        / sum(compute_mean_distance(distance_matrix, a, ~a, weights) for a in masks),
        "mcclain_rao_index": np.average(distance_matrix, weights=pair_weights * ~is_between)
        / np.average(distance_matrix, weights=pair_weights * is_between),
        "point_biserial_index": covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]),
        "generalized_dunn_index": min_separation
        / max(compute_mean_distance(distance_matrix, a, a, weights) / 2 for a in masks),
    }


METRICS = dict.fromkeys(["silhouette_index", "duda_hart_index", "mcclain_rao_index", "point_biserial_index"])
METRICS["generalized_dunn_index"] = {"between": 3, "within": 2}


def approx_naive_scores(weights, metric="euclidean", tolerance=1e-9):
    return pytest.approx(
        compute_naive_scores(compute_distances(X, metric), Y, weights), rel=tolerance, abs=tolerance
    )


def test_naive_scores_treat_integer_weights_as_repeats_and_ignore_equal_ones():
    integer_weights = np.arange(48) % 3 + 1
    for weights, repeats in ((integer_weights, integer_weights), (np.full(48, 0.3), 1)):
        data, labels = X.repeat(repeats, axis=0), Y.repeat(repeats)
        assert {
            name: compute_reference(name, data, labels, **(options or {}))
            for name, options in METRICS.items()
        } == approx_naive_scores(weights)


@pytest.mark.parametrize("metric", DISTANCES)
def test_weighted_scores_on_every_backend(backend, metric):
    actual = xcm.evaluate(
        backend.to_array(X),
        backend.to_array(Y),
        metrics=METRICS,
        metric=metric,
        sample_weight=backend.to_array(MIXED_WEIGHTS),
    )
    assert to_floats(actual) == approx_naive_scores(
        MIXED_WEIGHTS, metric, 1e-9 if backend.has_float64 else 1e-4
    )


@pytest.mark.parametrize("metric", DISTANCES)
@pytest.mark.parametrize("case", WEIGHTS)
def test_dense_sparse_and_precomputed(case, metric):
    weights, distance_matrix = WEIGHTS[case], compute_distances(X, metric)
    for data, metric_option in (
        (X, metric),
        (scipy.sparse.csr_array(X), metric),
        (distance_matrix, "precomputed"),
    ):
        options = {"metric": metric_option, "sample_weight": weights}
        actual = {
            name: compute_score_or_none(name, data, Y, **options, **(metric_options or {}))
            for name, metric_options in METRICS.items()
        }
        assert actual == approx_naive_scores(weights, metric)
        assert xcm.silhouette_samples(data, Y, **options) == pytest.approx(
            compute_silhouettes(distance_matrix, Y, weights), abs=1e-9
        )


@pytest.mark.parametrize("weight", [0.999, 0.25, 1 / 12, 1 / 48, 1e-30])
def test_equal_weights_below_one_change_nothing(weight):
    assert xcm.evaluate(X, Y, metrics=METRICS, sample_weight=np.full(48, weight)) == approx_naive_scores(
        np.ones(48)
    )


@pytest.mark.parametrize("kernels", ["portable", "numba"])
def test_small_tiles_with_noise_and_zero_weights(kernels):
    data, labels = make_blobs(260, 2, 5)
    weights = np.random.default_rng(1).uniform(-0.2, 1.5, 260).clip(0)
    is_scored = (labels != 3) & (weights > 0)
    with xcm.config(kernels=kernels, working_memory=2**16):
        actual = xcm.evaluate(
            data, labels, metrics=METRICS, sample_weight=weights, noise_label=3, n_clusters=7
        )
    assert actual == pytest.approx(
        compute_naive_scores(compute_distances(data[is_scored]), labels[is_scored], weights[is_scored]),
        rel=1e-9,
    )


@pytest.mark.parametrize("case", WEIGHTS)
def test_every_entry_point(case):
    weights = WEIGHTS[case]
    assert xcm.ClusteringMetric(X=X, y_pred=Y, sample_weight=weights).get_metrics_by_dict(
        METRICS
    ) == approx_naive_scores(weights)
    comparison = xcm.compare(X, {"a": Y, "b": Y // 2}, metrics=METRICS, sample_weight=weights)
    assert {name: scores["a"] for name, scores in comparison.scores.items()} == approx_naive_scores(weights)
    for accumulator in (xcm.Accumulator(METRICS, keep_rows=True), ClusteringScore(METRICS, keep_rows=True)):
        for row_indices in np.split(np.arange(48), [5, 30]):
            accumulator.update(
                torch.tensor(X[row_indices]), Y[row_indices], sample_weight=weights[row_indices]
            )
        assert to_floats(accumulator.compute()) == approx_naive_scores(weights)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_silhouette_on_dask(metric):
    silhouettes = compute_silhouettes(compute_distances(X, metric), Y, MIXED_WEIGHTS)
    data, options = (
        da.from_array(X, 20),
        {"metric": metric, "sample_weight": da.from_array(MIXED_WEIGHTS, 30)},
    )
    assert xcm.silhouette_samples(data, Y, **options) == pytest.approx(silhouettes, abs=1e-9)
    assert xcm.silhouette_index(data, Y, **options) == pytest.approx(
        np.average(silhouettes, weights=MIXED_WEIGHTS)
    )


@pytest.mark.parametrize("case", WEIGHTS)
def test_cluster_averaged_and_sampled_silhouette(case):
    weights = WEIGHTS[case]
    silhouettes = compute_silhouettes(compute_distances(X), Y, weights)
    by_cluster = np.mean([np.average(silhouettes[k == Y], weights=weights[k == Y]) for k in range(4)])
    assert compute_score_or_none("SI", X, Y, sample_weight=weights, average="cluster") == pytest.approx(
        by_cluster
    )
    assert compute_score_or_none("SI", X, Y, sample_weight=weights, sample_size=48) == pytest.approx(
        np.average(silhouettes, weights=weights)
    )
    single_sample_score = compute_score_or_none(
        "SI", X, Y, sample_weight=weights, sample_size=1, random_state=0
    )
    assert np.abs(silhouettes - single_sample_score).min() < 1e-9


@pytest.mark.parametrize(("weight", "expected"), [(0.1, 0), (1, 0), (1.5, 1)])
def test_a_singleton_has_a_nonzero_silhouette_only_above_unit_weight(backend, weight, expected):
    labels, weights = np.r_[9, Y[1:]], np.r_[weight, MIXED_WEIGHTS[1:]]
    actual = to_host(
        xcm.silhouette_samples(
            backend.to_array(X), backend.to_array(labels), sample_weight=backend.to_array(weights)
        )
    )
    assert actual[0] == pytest.approx(expected, abs=1e-6)
    assert actual == pytest.approx(
        compute_silhouettes(compute_distances(X), labels, weights), abs=1e-9 if backend.has_float64 else 1e-4
    )


@pytest.mark.parametrize("metric", DISTANCES)
@pytest.mark.parametrize("small_weight", [1e-10, 1e-20])
def test_a_row_that_outweighs_the_rest_of_its_cluster(small_weight, metric):
    """The other rows' weight cancels if it is computed as the cluster's total minus this row's weight."""
    weights = np.full(48, small_weight)
    weights[np.unique(Y, return_index=True)[1]] = 0.7
    assert xcm.evaluate(X, Y, metrics=METRICS, metric=metric, sample_weight=weights) == approx_naive_scores(
        weights, metric
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_gradient_of_a_weighted_silhouette(metric):
    data, direction = torch.tensor(X, requires_grad=True), np.random.default_rng(3).normal(size=X.shape)
    xcm.silhouette_index(data, Y, metric=metric, sample_weight=MIXED_WEIGHTS).backward()
    forward_score, backward_score = (
        np.average(
            compute_silhouettes(compute_distances(X + step * direction, metric), Y, MIXED_WEIGHTS),
            weights=MIXED_WEIGHTS,
        )
        for step in (1e-6, -1e-6)
    )
    assert np.sum(data.grad.numpy() * direction) == pytest.approx(
        (forward_score - backward_score) / 2e-6, rel=1e-5
    )


@pytest.mark.parametrize("case", WEIGHTS)
def test_weighted_cluster_report(case):
    weights, distance_matrix, masks = WEIGHTS[case], compute_distances(X), {k: k == Y for k in range(4)}
    report, silhouettes = (
        xcm.cluster_report(X, Y, sample_weight=weights),
        compute_silhouettes(distance_matrix, Y, weights),
    )
    assert report["size"] == pytest.approx({k: weights[a].sum() for k, a in masks.items()})
    assert report["spread"] == pytest.approx(
        {k: compute_mean_distance(distance_matrix, a, a, weights) for k, a in masks.items()}
    )
    assert report["silhouette"] == pytest.approx(
        {k: np.average(silhouettes[a], weights=weights[a]) for k, a in masks.items()}
    )


def make_weights_with_sum(total, dtype):
    """Return four weight vectors whose sums miss `total` by rounding: three above and one below."""
    candidates = (total * np.random.default_rng(4).dirichlet(np.ones(48), size=20)).astype(dtype)
    return candidates[np.argsort(candidates.sum(axis=1, dtype=np.float64))[[-1, -2, -3, 0]]]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("name", ["CHI", "BI"])
def test_degrees_of_freedom_within_rounding_error_are_undefined(name, dtype):
    for weights in make_weights_with_sum(4, dtype):
        assert compute_score_or_none(name, X, Y, sample_weight=weights) is None


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("size_options", [{}, {"n_clusters": 4}])
def test_degrees_of_freedom_within_rounding_error_on_every_backend(backend, size_options, dtype):
    data, labels, options = backend.to_array(X), backend.to_array(Y), {"finite_value": -7, **size_options}
    for weights in map(backend.to_array, make_weights_with_sum(4, dtype)):
        accumulator = xcm.Accumulator(["CHI", "BI"], **options)
        accumulator.update(data, labels, sample_weight=weights)
        restored = accumulator.clone_empty()
        restored.load_state_dict(accumulator.state_dict())
        direct = xcm.evaluate(data, labels, metrics=["CHI", "BI"], sample_weight=weights, **options)
        for scores in (direct, accumulator.compute(), accumulator.clone_empty().merge(restored).compute()):
            assert to_floats(scores) == {"CHI": -7, "BI": -7}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_degrees_of_freedom_within_rounding_error_on_dask(dtype):
    for weights in make_weights_with_sum(4, dtype):
        assert (
            compute_score_or_none("CHI", da.from_array(X, 24), Y, sample_weight=da.from_array(weights, 24))
            is None
        )


@pytest.mark.parametrize(("total", "dtype"), [(4.0001, np.float64), (4.01, np.float32), (30, np.float32)])
def test_calinski_harabasz_takes_weights_as_frequencies(total, dtype):
    stored_weights = make_weights_with_sum(total, dtype)[0]
    weights = stored_weights.astype(np.float64)
    centers = np.array([np.average(X[k == Y], axis=0, weights=weights[k == Y]) for k in range(4)])[Y]
    within, between = (
        weights @ np.sum(x**2, axis=1) for x in (X - centers, centers - weights @ X / weights.sum())
    )
    expected = between / 3 / (within / (weights.sum() - 4))
    actual = xcm.evaluate(X, Y, metrics=["CHI", "BI"], sample_weight=stored_weights)
    assert actual == pytest.approx({"CHI": expected, "BI": 1 / expected}, rel=1e-9)


@pytest.mark.parametrize(
    "name", ["c_index", "baker_hubert_gamma_index", "g_plus_index", "tau_index", "DBCVI"]
)
@pytest.mark.parametrize("weights", [np.full(48, 0.5), np.r_[1.5, np.ones(47)]], ids=["halves", "one row"])
def test_rank_and_density_metrics_reject_fractional_weights(name, weights):
    with pytest.raises(ValueError, match=r"whole|fraction"):
        call_metric(name, X, Y, sample_weight=weights)
    with pytest.raises(ValueError, match=r"whole|fraction"):
        accumulator = xcm.Accumulator([name], keep_rows=True)
        accumulator.update(X, Y, sample_weight=weights)
        accumulator.compute()


@pytest.mark.parametrize(
    ("moderate_scale", "extreme_scale"), [(1e-30, 1e-170), (1e-30, 1e-290), (1e30, 1e170)]
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("SI", "DHI", "mcclain_rao_index", "point_biserial_index")),
        ("generalized_dunn_index", {"between": 3, "within": 2}),
    ],
)
def test_weights_whose_products_overflow_or_underflow(name, options, moderate_scale, extreme_scale):
    expected, actual = (
        compute_score_or_none(name, X, Y, sample_weight=MIXED_WEIGHTS * scale, **options)
        for scale in (moderate_scale, extreme_scale)
    )
    assert actual == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(("name", "weight"), [("ARI", 1e100), ("AMI", 1e30)])
def test_a_total_weight_too_large_to_count_pairs_is_rejected(name, weight):
    with pytest.raises(ValueError, match="too many to"):
        call_metric(name, np.arange(48) % 3, Y, sample_weight=np.full(48, weight))
