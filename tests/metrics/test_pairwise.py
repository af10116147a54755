"""The pairwise metrics: precomputed distances, sampling, ranks, tile pruning and memory."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
import sklearn.metrics
import torch

import xp_cluster_metrics as xcm
from tests.reference import pairwise as reference
from tests.support.helpers import (
    DISTANCES,
    approx_score,
    assert_matches_reference,
    compute_score_or_none,
    list_metric_names,
    make_blobs,
    measure_peak_mib,
)
from xp_cluster_metrics.backends.arrays import to_host

X, Y = make_blobs(150, 6, 4)
RANK_METRICS = ["c_index", "baker_hubert_gamma_index", "g_plus_index", "tau_index"]


@pytest.mark.parametrize("metric", ["euclidean", "l1", "l2", "cityblock", *DISTANCES])
def test_silhouettes_match_scikit_learn_with_zero_rows_and_singletons(metric):
    data, labels = X.copy(), Y.copy()
    data[:5], labels[5] = 0, 9
    expected = sklearn.metrics.silhouette_samples(data, labels, metric=metric)
    assert xcm.silhouette_samples(data, labels, metric=metric) == pytest.approx(expected, abs=1e-7)
    weights = np.arange(150) % 3 + 1
    expected = sklearn.metrics.silhouette_score(
        data.repeat(weights, 0), labels.repeat(weights), metric=metric
    )
    assert xcm.silhouette_index(data, labels, metric=metric, sample_weight=weights) == pytest.approx(
        expected, abs=1e-7
    )


@pytest.mark.parametrize("n_features", [5, 40, 768])
def test_float32_accuracy_with_duplicates_and_distant_clusters(n_features):
    data, labels = make_blobs(300, n_features, 6, separation=1.0)
    data[labels >= 3] += 3e3
    data[:100] = data[100:200] + 1e-3 * (np.arange(100) % 2)[:, None]
    data = data.astype(np.float32)
    assert xcm.silhouette_samples(data, labels) == pytest.approx(
        reference.compute_silhouettes(data.astype(float), labels), abs=2e-6
    )
    assert_matches_reference("dunn_index", data[1:], labels[1:], 1e-6)


def test_parallel_rows_have_a_zero_cosine_silhouette():
    assert xcm.silhouette_index(np.outer(np.arange(1, 151), X[0]), Y, metric="cosine") == 0


@pytest.mark.parametrize("name", list_metric_names("pairwise"))
def test_precomputed_distances_match_features(backend, name):
    options = {"noise_label": 2} | ({"n_features": 6} if name.startswith("density") else {})
    matrix = backend.to_array(reference.compute_distances(X[:60]))
    expected = approx_score(
        compute_score_or_none(name, X[:60], Y[:60], **options), name, 1e-9 if backend.has_float64 else 1e-4
    )
    with xcm.config(working_memory=2**15):
        assert (
            compute_score_or_none(name, matrix, backend.to_array(Y[:60]), metric="precomputed", **options)
            == expected
        )


@pytest.mark.parametrize("name", ["SI", "DI", "c_index"])
@pytest.mark.parametrize(
    ("corrupt_matrix", "message"),
    [
        (lambda d: d[:, :-1], "square"),
        (lambda d: d + np.eye(150), "zero diagonal"),
        (lambda d: -d, "negative"),
        (lambda d: np.where(d == d[3, 7], np.nan, d), "NaN"),
    ],
)
def test_an_invalid_precomputed_matrix_is_rejected(name, corrupt_matrix, message):
    with pytest.raises(ValueError, match=message):
        compute_score_or_none(name, corrupt_matrix(reference.compute_distances(X)), Y, metric="precomputed")


def test_only_silhouette_accepts_an_asymmetric_matrix():
    matrix = reference.compute_distances(X) * (1 + np.tri(150))
    assert_matches_reference("silhouette_index", matrix, Y, metric="precomputed")
    with pytest.raises(ValueError, match="symmetric"):
        xcm.dunn_index(matrix, Y, metric="precomputed")


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "precomputed"])
@pytest.mark.parametrize("average", ["sample", "cluster"])
def test_sampled_silhouette_is_unbiased_with_a_rare_cluster(metric, average):
    labels = np.where(np.arange(150) < 2, 7, Y)
    data = reference.compute_distances(X) if metric == "precomputed" else X
    options = {"metric": metric, "average": average, "sample_weight": 1 + np.arange(150) % 4}
    exact = xcm.silhouette_index(data, labels, **options)
    draws = [
        xcm.silhouette_index(data, labels, sample_size=10, random_state=seed, **options)
        for seed in range(150)
    ]
    assert 0 < abs(np.mean(draws) - exact) < 4 * np.std(draws) / 150**0.5
    assert draws[3] == xcm.silhouette_index(data, labels, sample_size=10, random_state=3, **options)
    assert xcm.silhouette_index(data, labels, sample_size=500, **options) == pytest.approx(exact)


@pytest.mark.parametrize("name", RANK_METRICS)
@pytest.mark.parametrize("kernels", ["portable", "numba"])
@pytest.mark.parametrize("level_count", [2, 1000])
def test_ranks_with_ties_across_several_sweeps(name, kernels, level_count):
    rng = np.random.default_rng(0)
    data, labels = rng.integers(level_count, size=(500, 3)), rng.integers(40, size=500)
    with xcm.config(kernels=kernels, working_memory=2**20):
        assert_matches_reference(name, data, labels)


def test_too_many_rows_to_rank_are_rejected_before_any_tile(tile_calls):
    with pytest.raises(ValueError, match=r"working_memory=\d+.*sample"):
        xcm.c_index(*make_blobs(200_000, 2, 3))
    assert not tile_calls


@pytest.mark.parametrize("name", [*RANK_METRICS, "DBCVI"])
def test_rank_and_density_metrics_reject_fractional_weights(name):
    with pytest.raises(ValueError, match="fractions of a row"):
        compute_score_or_none(name, X, Y, sample_weight=np.full(150, 1.5))


@pytest.mark.parametrize("kernels", ["portable", "numba"])
def test_dbcv_on_a_grid_ignores_row_order(kernels):
    rng = np.random.default_rng(0)
    data, labels = rng.integers(7, size=(90, 2)), rng.integers(-1, 3, size=90)
    data[:, 0] += 9 * labels
    with xcm.config(kernels=kernels):
        scores = {
            compute_score_or_none("DBCVI", data[order], labels[order])
            for order in (rng.permutation(90) for _ in range(6))
        }
    assert len(scores) == 1 and scores.pop() == pytest.approx(compute_score_or_none("DBCVI", data, labels))


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_dbcv_in_768_dimensions_with_duplicates_and_tiny_clusters(scale):
    data, labels = make_blobs(60, 768, 3, separation=0.7)
    data[:12], labels[:12] = data[12:24], labels[12:24]
    labels[-8:] = [-1, -1, 5, 6, 6, 7, 7, 7]
    assert_matches_reference("density_based_clustering_validation_index", data * scale, labels)


def test_dbcv_is_undefined_if_all_rows_are_noise():
    assert compute_score_or_none("DBCVI", X, Y * 0 - 1) is None


def test_metrics_share_one_sweep(tile_calls):
    with xcm.config(working_memory=2**17):
        xcm.silhouette_index(X, Y)
        silhouette_tile_count = len(tile_calls)
        xcm.evaluate(X, Y, metrics=["SI", "DI", "DHI", "mcclain_rao_index"])
    block_count = int((2 * silhouette_tile_count) ** 0.5)
    # Dunn recomputes the rows of two extremes.
    assert len(tile_calls) == 2 * silhouette_tile_count + 2 * block_count


@pytest.mark.parametrize("metric", ["euclidean", *DISTANCES])
def test_dunn_skips_tiles_that_cannot_hold_the_closest_pair(tile_calls, metric):
    data, labels = make_blobs(480, 6, 16, separation=30)
    with xcm.config(working_memory=2**17):
        assert_matches_reference("dunn_index", data, labels, metric=metric)
    assert len(tile_calls) < 16 * 17 / 2 * 0.6


@pytest.mark.parametrize(
    "metrics", [["SI", "DI"], {"generalized_dunn_index": {"between": 6}}, ["c_index"], ["DBCVI"]]
)
@pytest.mark.parametrize("n_clusters", [2, 1500])
def test_memory_is_bounded(metrics, n_clusters):
    data, labels = make_blobs(3000, 3, n_clusters)
    with xcm.config(working_memory=2**24):
        assert measure_peak_mib(lambda: xcm.evaluate(data, labels, metrics=metrics)) < 18


def test_progress_bar_and_interrupt():
    code = """
import numpy as np, xp_cluster_metrics as xcm
xcm.silhouette_index(np.random.rand(10**6, 32), np.arange(10**6) % 500, progress=True)
"""
    child = subprocess.Popen(
        [sys.executable, "-c", code],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        stderr = b""
        while stderr.count(b"tile") < 2 and child.poll() is None:
            stderr += child.stderr.read1()
        # The uninterrupted sweep would take far longer than the timeout below.
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
    finally:
        child.kill()


def test_cosine_ties_and_zeros_are_not_decided_by_rounding():
    parallel = np.outer([1, 3, 7, 0, 0, 0], [1, 1, 1]) + np.outer([0, 0, 0, 1, 3, 7], [1, 2, 0])
    assert compute_score_or_none("DI", parallel, np.arange(6) // 3, metric="cosine") is None
    data = np.random.default_rng(0).integers(2, size=(40, 8)) | np.eye(8, dtype=int)[np.arange(40) % 8]
    products = data @ data.T
    exact = 1 - products**2 / np.outer(*[np.diag(products)] * 2)  # a single integer ratio preserves ties
    for name in RANK_METRICS[1:]:
        assert compute_score_or_none(name, data, Y[:40], metric="cosine") == pytest.approx(
            compute_score_or_none(name, exact, Y[:40], metric="precomputed")
        )


def test_noise_in_a_precomputed_matrix_is_never_read():
    matrix, labels = reference.compute_distances(X), np.r_[-1, Y[1:]]
    matrix[0], matrix[:, 0] = np.nan, np.nan
    assert compute_score_or_none("SI", matrix, labels, metric="precomputed", noise_label=-1) == pytest.approx(
        compute_score_or_none("SI", X[1:], Y[1:])
    )


def test_a_sparse_matrix_with_no_entries():
    assert compute_score_or_none("SI", scipy.sparse.csr_array(X.shape), Y) == 0


@pytest.mark.parametrize("scale", [1e-120, 1e-80, 1e77, 1e200])
def test_the_variance_of_squared_distances_at_extreme_scales(scale):
    expected = compute_score_or_none("point_biserial_index", X, Y, metric="sqeuclidean")
    assert compute_score_or_none("point_biserial_index", X * scale, Y, metric="sqeuclidean") == pytest.approx(
        expected, rel=1e-9
    )


def test_similarities_in_half_precision_are_not_distances():
    similarities = torch.tensor(0.7 * np.exp(-reference.compute_distances(X))).bfloat16()
    with pytest.raises(ValueError, match="zero diagonal"):
        xcm.silhouette_index(similarities, Y, metric="precomputed")


@pytest.mark.parametrize("working_memory", [None, 2**17])
def test_manhattan_sums_by_sorted_columns(backend, tile_calls, working_memory):
    data, labels = make_blobs(1000, 5, 3)
    data[labels == 2] += 3e3
    data, weights = data.round(1).astype(np.float32), np.arange(1000) % 3 + 1
    expected = sklearn.metrics.silhouette_samples(
        data.repeat(weights, 0).astype(float), labels.repeat(weights), metric="manhattan"
    )
    with xcm.config(working_memory=working_memory):
        actual = xcm.silhouette_samples(
            backend.to_array(data), labels, metric="manhattan", sample_weight=weights
        )
    assert to_host(actual).repeat(weights) == pytest.approx(
        expected, abs=1e-9 if backend.has_float64 else 1e-4
    )
    assert not tile_calls


@pytest.mark.parametrize("name", RANK_METRICS)
@pytest.mark.parametrize("separation", [0, 3, 50])
@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor])
def test_ranks_where_brackets_and_tiles_are_skipped(name, separation, to_array):
    data, labels = make_blobs(600, 6, 5, separation=separation)
    data[:40] = data[40:80]
    with xcm.config(kernels="portable", working_memory=2**19):
        actual = compute_score_or_none(name, to_array(data), to_array(labels))
    expected = compute_score_or_none(name, data, labels)  # the default working_memory allows a single sweep
    assert actual == pytest.approx(expected, rel=1e-9, abs=1e-14)


@pytest.mark.parametrize("weight", [1e-20, 1e-45, 1e-60])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_cluster_whose_weight_underflows_in_float32(weight, metric):
    data, labels = make_blobs(120, 6, 4)
    data, options = data.astype(np.float32), {"sample_weight": np.where(labels, 1, weight), "metric": metric}
    expected = compute_score_or_none("SI", data.astype(float), labels, **options)
    leaf = torch.tensor(data, requires_grad=True)
    loss = xcm.silhouette_index(leaf, labels, **options)
    assert [compute_score_or_none("SI", data, labels, **options), loss.item()] == pytest.approx(
        [expected] * 2, rel=1e-5
    )
    assert torch.autograd.grad(loss, leaf)[0].isfinite().all()


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan"])
@pytest.mark.parametrize("seed", range(3))
def test_dunn_prunes_no_tile_that_holds_the_closest_pair(metric, seed):
    """Adjacent clusters' distances differ by under 10%, so an inexact bound would prune the minimum."""
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(16), 24)
    X = np.c_[np.cumsum(np.linspace(10.5, 10, 16))[labels], labels * 0] + rng.uniform(0, 0.1, (384, 2))
    with xcm.config(working_memory=2**16):
        assert_matches_reference("dunn_index", X, labels, metric=metric)
