"""DBCV breaks ties in reachability by the smaller core distance, so that low-density points become leaves."""

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn.datasets import make_circles, make_moons

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.reference.pairwise import compute_distances
from tests.support.helpers import compute_score_or_none, make_blobs
from xp_cluster_metrics.torchmetrics import ClusteringScore

DBCV = "density_based_clustering_validation_index"
X, Y = make_moons(160, noise=0.06, random_state=3)
X = X.astype(np.float32).astype(np.float64)


def approx_reference(data, labels, tolerance=1e-9, **options):
    return pytest.approx(compute_reference(DBCV, data, labels, **options), abs=tolerance)


def test_two_clusters_match_a_manual_calculation():
    """In one dimension a core distance is the harmonic mean of a row's distances.

    Points 0, 3, 4 and 20 have core distances 90/19, 153/71, 16/7 and 4080/233. Point 20 has equal
    reachability to 3 and 4, and attaches to 3, which has the smaller core distance, although 4 is nearer.
    The tree is therefore a star, and the sparseness is the weight of its longest edge.
    """
    data, labels = np.array([0.0, 3, 4, 20, 100, 103, 104, 120])[:, None], np.repeat([0, 1], 4)
    expected = 1 - 4080 / 233 / 100
    assert expected == approx_reference(data, labels)
    assert compute_score_or_none(DBCV, data, labels) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shape", ["moons", "rings"])
def test_curved_clusters_score_above_a_linear_split(shape, seed):
    if shape == "moons":
        data, labels = make_moons(200, noise=0.05, random_state=seed)
    else:
        data, labels = make_circles(200, noise=0.03, factor=0.3, random_state=seed)
    score = compute_score_or_none(DBCV, data, labels)
    assert score == approx_reference(data, labels)
    assert score > 0.3 and compute_score_or_none(DBCV, data, data[:, 0] > np.median(data[:, 0])) < 0


def test_dbcv_on_every_backend(backend):
    assert compute_score_or_none(DBCV, backend.to_array(X), backend.to_array(Y)) == approx_reference(
        X, Y, 1e-9 if backend.has_float64 else 1e-4
    )


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("n_features", [3, 20])
def test_dense_sparse_and_precomputed(n_features, metric):
    data, labels = make_blobs(75, n_features, 3, separation=3)
    expected = approx_reference(data, labels, metric=metric)
    assert compute_score_or_none(DBCV, data, labels, metric=metric) == expected
    assert compute_score_or_none(DBCV, scipy.sparse.csr_array(data), labels, metric=metric) == expected
    assert (
        compute_score_or_none(
            DBCV, compute_distances(data, metric), labels, metric="precomputed", n_features=n_features
        )
        == expected
    )


@pytest.mark.parametrize("kernels", ["portable", "numba"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_in_small_tiles_with_noise_and_tiny_clusters(kernels, dtype):
    labels = np.r_[-1, -1, -1, 5, 6, 6, 7, 7, 7, Y[9:]]
    with xcm.config(kernels=kernels, working_memory=2**15):
        actual = compute_score_or_none(DBCV, X.astype(dtype), labels)
    assert actual == approx_reference(X, labels, 1e-9 if dtype == np.float64 else 1e-5)


def test_every_entry_point():
    expected, metric = approx_reference(X, Y), xcm.ClusteringMetric(X=X, y_pred=Y)
    assert xcm.evaluate(X, Y, metrics=["SI", "DBCVI"])["DBCVI"] == expected
    assert xcm.compare(X, [Y], metrics="DBCVI").scores["DBCVI"][0] == expected
    assert metric.DBCVI() == expected
    assert np.mean(list(metric.DBCVI(return_type="per-cluster").values())) == expected  # equal cluster sizes
    for accumulator in (
        xcm.Accumulator(["DBCVI"], keep_rows=True),
        ClusteringScore(["DBCVI"], keep_rows=True),
    ):
        for row_indices in np.split(np.arange(160), [7, 100]):
            accumulator.update(torch.tensor(X[row_indices]), torch.tensor(Y[row_indices]))
        assert float(accumulator.compute()["DBCVI"]) == expected


@pytest.mark.parametrize("kernels", ["portable", "numba"])
@pytest.mark.parametrize("seed", range(4))
def test_integer_weights_equal_repeated_rows(seed, kernels):
    rng = np.random.default_rng(seed)
    data, labels, repeats = X[:80], np.r_[-1, -1, Y[2:80]], rng.choice([0, 1, 1, 1, 2, 3], 80)
    row_indices = rng.permutation(np.arange(80).repeat(repeats))
    expected = approx_reference(data[row_indices], labels[row_indices])
    with xcm.config(kernels=kernels):
        assert compute_score_or_none(DBCV, data[row_indices], labels[row_indices]) == expected
        assert compute_score_or_none(DBCV, data, labels, sample_weight=repeats) == expected
        assert compute_score_or_none(DBCV, data, labels, sample_weight=repeats.astype(float)) == expected


@pytest.mark.parametrize("kernels", ["portable", "numba"])
def test_invariant_to_row_order_and_relabeling(kernels):
    rng, expected = np.random.default_rng(0), approx_reference(X, Y)
    for _ in range(4):
        order, labels = rng.permutation(160), rng.permutation(9)[Y]
        with xcm.config(kernels=kernels):
            assert compute_score_or_none(DBCV, X[order], labels[order]) == expected


@pytest.mark.parametrize("kernels", ["portable", "numba"])
def test_invariant_to_row_order_when_all_tie_breakers_tie(kernels):
    rng, grid = np.random.default_rng(0), np.round(X * 6)
    with xcm.config(kernels=kernels):
        scores = [
            compute_score_or_none(DBCV, grid[order], Y[order])
            for order in (rng.permutation(160) for _ in range(5))
        ]
    assert scores == pytest.approx([scores[0]] * 5, abs=1e-12)
