"""The ranking metrics, `groups`, `average=None`, the inner product, and collapsed embeddings."""

from functools import cache

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial.distance import cdist

import xp_cluster_metrics as xcm
from tests.reference import neighbors as reference
from tests.support.accumulators import copy_via_pickle, copy_via_torch_save
from tests.support.helpers import make_blobs, to_floats
from xp_cluster_metrics.backends.arrays import to_host
from xp_cluster_metrics.statistics import distances as product_distances
from xp_cluster_metrics.statistics.neighbors import hit_ranks
from xp_cluster_metrics.statistics.neighbors import scores as query_scores
from xp_cluster_metrics.torchmetrics import ClusteringScore, score_collection

X, Y = make_blobs(120, 20, 3, separation=0.4)
X, Y[-2:] = X.astype(np.float32), (7, 8)
CAMERAS = np.random.default_rng(0).integers(3, size=120)
COPIES = X[np.arange(120) % 2]
INPUTS = {
    "gaussian": X,
    "grid": np.round(X[:, :4]),
    "copies": COPIES,
    "copies by class": X[Y],
    "tight groups": COPIES + np.float32(1e-4) * X,
}
TOP_K_METRICS = {
    "mAP@3": {"k": 3},
    "MRR@2": {"k": 2},
    "nDCG@4": {"k": 4},
    "retrieval_recall@3": {"k": 3},
    "kNN@4": {"k": 4, "temperature": None},
}
DEEP_RANKING_METRICS = {"mAP": {}, "MRR": {}, "MAP@R": {}, "nDCG@50": {"k": 50}}
QUERY_SLICE, GALLERY_SLICE = slice(90, None), slice(0, 100)


def make_arguments(data, protocol):
    """Return the queries, their labels and the options of an evaluation protocol."""
    if protocol == "leave one out":
        return data, Y, {}
    if protocol == "groups":
        return data, Y, {"groups": CAMERAS}
    gallery = data[GALLERY_SLICE], Y[GALLERY_SLICE], CAMERAS[GALLERY_SLICE]
    return data[QUERY_SLICE], Y[QUERY_SLICE], {"reference": gallery, "groups": CAMERAS[QUERY_SLICE]}


@cache
def get_expected_values(case, protocol, metric):
    queries, labels, options = make_arguments(INPUTS[case].astype(float), protocol)
    return {
        key: getattr(reference, xcm.METRICS[key].name)(
            queries, labels, metric=metric, average=None, **options, **metric_options
        )
        for key, metric_options in (TOP_K_METRICS | DEEP_RANKING_METRICS).items()
    }


def assert_values_match(case, protocol, metric, to_array=np.asarray, tolerance=1e-9):
    queries, labels, options = make_arguments(INPUTS[case], protocol)
    for metrics in (TOP_K_METRICS, DEEP_RANKING_METRICS):
        actual = xcm.evaluate(
            to_array(queries), labels, metrics=metrics, metric=metric, average=None, **options
        )
        for key, values in actual.items():
            expected = get_expected_values(case, protocol, metric)[key]
            np.testing.assert_allclose(to_host(values), expected, rtol=tolerance, err_msg=key)


@pytest.mark.parametrize("case", INPUTS)
@pytest.mark.parametrize("protocol", ["leave one out", "groups", "gallery"])
def test_per_query_values(case, protocol):
    for metric, kernels, working_memory in (
        ("euclidean", "numba", None),
        ("inner_product", "numba", 2**18),
        ("euclidean", "portable", 2**18),
        ("inner_product", "portable", None),
    ):
        with xcm.config(kernels=kernels, working_memory=working_memory):
            assert_values_match(case, protocol, metric)


@pytest.mark.parametrize("case", INPUTS)
def test_counting_kernel_on_classes_that_are_large_enough_to_sort(case, monkeypatch):
    monkeypatch.setattr(hit_ranks, "_MIN_HIT_FRACTION_TO_SORT", 2)
    with xcm.config(kernels="numba", working_memory=2**18):
        assert_values_match(case, "groups", "euclidean")
        assert_values_match(case, "gallery", "inner_product")


@pytest.mark.parametrize(("case", "metric"), [("copies", "euclidean"), ("grid", "inner_product")])
def test_every_backend(backend, case, metric):
    assert_values_match(case, "gallery", metric, backend.to_array, 1e-9 if backend.has_float64 else 1e-5)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product"])
@pytest.mark.parametrize("case", ["copies", "tight groups"])
def test_sparse_features(case, metric):
    assert_values_match(case, "groups", metric, scipy.sparse.csr_array)


def test_a_precomputed_matrix_of_any_sign(backend):
    queries, labels, options = make_arguments(INPUTS["grid"], "gallery")
    gallery, *gallery_labelings = options["reference"]
    matrix, options["reference"] = backend.to_array(-queries @ gallery.T), (None, *gallery_labelings)
    metrics = TOP_K_METRICS | DEEP_RANKING_METRICS
    actual = xcm.evaluate(matrix, labels, metrics=metrics, metric="precomputed", average=None, **options)
    for key, expected in get_expected_values("grid", "gallery", "inner_product").items():
        np.testing.assert_allclose(to_host(actual[key]), expected, rtol=1e-5, err_msg=key)


@pytest.mark.parametrize("kernels", ["numba", "portable"])
@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor])
def test_large_classes(kernels, to_array):
    data, labels = make_blobs(400, 6, 3, separation=0.5)
    data, labels = np.round(4 * data), np.where(np.arange(400) < 30, 3, labels)
    for name in ("map_at_r", "mean_average_precision"):
        with xcm.config(kernels=kernels, working_memory=2**20):
            actual = getattr(xcm, name)(to_array(data), labels, average=None)
        np.testing.assert_allclose(actual, getattr(reference, name)(data, labels, average=None))


def test_excluded_candidates_do_not_fill_a_short_ranking():
    data, labels, groups = X[:8], np.array([0, 0, 0, 0, 0, 0, 0, 1]), np.array([0, 0, 0, 0, 0, 0, 1, 0])
    for name in ("precision_at_k", "knn_accuracy", "connectivity_index", "ndcg_at_k"):
        expected = getattr(reference, name)(data.astype(float), labels, k=6, groups=groups)
        assert getattr(xcm, name)(data, labels, k=6, groups=groups) == pytest.approx(expected)


def test_the_ideal_gain_counts_hits_that_were_removed_as_copies():
    gallery, labels = np.r_[0, np.ones(200)][:, None], np.r_[1, np.arange(200) // 100]
    actual = xcm.ndcg_at_k([[0.0]], [1], k=5, reference=(gallery, labels))
    assert actual == pytest.approx(1 / np.sum(1 / np.log2(np.arange(2, 7))))


def test_dropped_rows_are_nan_and_leave_the_gallery():
    names, is_scored = np.array(list("abcdefghi"))[Y], Y != 1
    expected = np.full(120, np.nan)
    expected[is_scored] = xcm.mean_average_precision(
        X[is_scored], Y[is_scored], groups=CAMERAS[is_scored], average=None
    )
    options = {"metrics": "mAP", "average": None, "groups": CAMERAS.astype(str).tolist()}
    for actual in (
        xcm.evaluate(X, names, noise_label="b", **options),
        xcm.evaluate(X, y_true=Y, ignore_index=1, **options),
        xcm.evaluate(X, Y, noise_label=1, reference=(X, Y, options["groups"]), **options),
        xcm.evaluate(cdist(X, X), Y, noise_label=1, metric="precomputed", **options),
        xcm.evaluate(
            cdist(X, X),
            Y,
            noise_label=1,
            metric="precomputed",
            reference=(None, Y, options["groups"]),
            **options,
        ),
    ):
        np.testing.assert_allclose(actual["mAP"], expected)
    all_noise = xcm.mean_average_precision(X, Y * 0, noise_label=0, average=None)
    assert all_noise.shape == (120,) and np.isnan(all_noise).all()


def test_batches_and_the_class():
    data, labels, groups = X.reshape(2, 60, 20), Y.reshape(2, 60), CAMERAS.reshape(2, 60)
    expected = [
        xcm.mean_reciprocal_rank(data[i], labels[i], groups=groups[i], average=None) for i in range(2)
    ]
    actual = xcm.mean_reciprocal_rank(data, labels, groups=groups, average=None, batch_dims=1)
    np.testing.assert_array_equal(actual, expected)
    accumulator = xcm.Accumulator("MRR", batch_dims=1)
    accumulator.update(data, labels, groups=groups)
    assert accumulator.compute()["MRR"] == pytest.approx(np.nanmean(expected, axis=1).mean())
    scores = xcm.ClusteringMetric(X=data[0], y_pred=labels[0]).mean_reciprocal_rank(
        groups=groups[0], average=None
    )
    np.testing.assert_array_equal(scores, expected[0])


def test_an_accumulator_saves_and_merges_groups():
    data, groups = torch.tensor(X), np.array(list("xyz"))[CAMERAS]
    options = {"metrics": "mAP", "ignore_index": 1}
    first, second = (xcm.Accumulator(keep_rows=True, **options) for _ in range(2))
    first.update(data[:50], y_true=Y[:50], groups=groups[:50])
    second.update(data[50:], y_true=Y[50:], groups=groups[50:])
    restored = copy_via_torch_save(first)
    restored.merge(copy_via_pickle(second))
    for gallery in (None, (X[::2], Y[::2], groups[::2])):
        expected = xcm.evaluate(data, y_true=Y, groups=groups, reference=gallery, **options)
        assert restored.compute(reference=gallery) == expected
    with pytest.raises(ValueError, match="Only some batches have groups"):
        restored.update(data, y_true=Y)


def test_an_accumulator_streams_distances_to_a_reference():
    matrix = cdist(X, X[:70])
    options = {"metric": "precomputed", "average": None, "reference": (None, Y[:70])}
    accumulator = xcm.Accumulator("mAP", keep_rows=True, **options)
    for row_slice in (slice(50), slice(50, None)):
        accumulator.update(matrix[row_slice], Y[row_slice])
    np.testing.assert_array_equal(
        accumulator.compute()["mAP"], xcm.mean_average_precision(matrix, Y, **options)
    )


def test_torchmetrics_takes_groups_and_a_gallery():
    data, labels, groups = map(torch.tensor, (X, Y, CAMERAS))
    metric = ClusteringScore("mAP", keep_rows=True, compute_with_cache=True)
    expected = xcm.mean_average_precision(data, labels, groups=groups)
    assert metric(data, labels, groups=groups) == expected == metric.compute()
    gallery = data[::2], labels[::2], groups[::2]
    assert metric.compute(reference=gallery) == xcm.mean_average_precision(
        data, labels, groups=groups, reference=gallery
    )
    assert metric.compute() == expected
    collection = score_collection(["mAP", "CHI"], keep_rows=True)
    collection.update(data, labels, groups=groups)
    assert collection.compute()["mAP"] == expected


def test_scores_match_pytorch_metric_learning_and_scikit_learn():
    from pytorch_metric_learning.evaluation import AccuracyCalculator
    from sklearn.metrics import average_precision_score, ndcg_score

    data, labels = torch.tensor(X), torch.tensor(Y)
    calculator = AccuracyCalculator(("mean_average_precision", "mean_reciprocal_rank"), device=data.device)
    expected = calculator.get_accuracy(data, labels)
    assert to_floats(xcm.evaluate(data, labels, metrics=expected.keys())) == pytest.approx(expected)
    relevance, similarities = Y[:30, None] == Y[30:], -cdist(X[:30], X[30:])
    expected = {
        "mAP": average_precision_score(relevance, similarities, average="samples"),
        "nDCG@10": ndcg_score(relevance, similarities, k=10),
    }
    assert xcm.evaluate(X[:30], Y[:30], metrics=list(expected), reference=(X[30:], Y[30:])) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor])
def test_tight_groups_are_not_recomputed_pair_by_pair(monkeypatch, to_array):
    data, labels = make_blobs(600, 24, 10)
    data = (data[np.arange(600) % 7] + 1e-4 * data).astype(np.float32)
    pair_counts, compute_paired_distances = [], product_distances.compute_paired_distances
    monkeypatch.setattr(
        product_distances,
        "compute_paired_distances",
        lambda *args: pair_counts.append(len(args[-1])) or compute_paired_distances(*args),
    )
    for name in ("precision_at_k", "mean_reciprocal_rank"):
        with xcm.config(kernels="portable"):
            actual = getattr(xcm, name)(to_array(data), labels)
        assert float(actual) == pytest.approx(getattr(reference, name)(data.astype(float), labels))
    assert sum(pair_counts) < 600**2 / 7 / 4


def test_copies_are_not_all_scanned(monkeypatch):
    candidate_counts, rank_hits = [], query_scores.rank_hits
    monkeypatch.setattr(
        query_scores,
        "rank_hits",
        lambda search, *args: candidate_counts.append(search.candidates.n_rows) or rank_hits(search, *args),
    )
    assert xcm.precision_at_k(X[np.arange(2000) % 7], np.arange(2000) % 10, k=5) == 0
    assert candidate_counts == [7 * 3 * 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xcm.mean_average_precision(X, Y, k=0), "positive integer"),
        (lambda: xcm.ndcg_at_k(X, Y, k=None), "positive integer"),
        (lambda: xcm.map_at_r(X, Y, groups=CAMERAS[1:]), "groups has 119 entries"),
        (lambda: xcm.map_at_r(X, Y, groups=CAMERAS, reference=(X, Y)), "both the queries and the reference"),
        (lambda: xcm.map_at_r(X, Y, reference=(X, Y, CAMERAS)), "both the queries and the reference"),
        (lambda: xcm.map_at_r(X, Y, groups=CAMERAS, reference=(X, Y, Y.astype(str))), "different types"),
        (lambda: xcm.map_at_r(X, Y, reference=(None, Y), metric="precomputed"), "120 entries.*20 columns"),
        (lambda: xcm.map_at_r(X * np.nan, Y, reference=(None, Y[:20]), metric="precomputed"), "NaN"),
        (lambda: xcm.map_at_r(X, Y, reference=(None, Y)), "reference"),
        (lambda: xcm.evaluate(X, Y, metrics="SI", groups=CAMERAS), "no option 'groups'"),
        (lambda: xcm.evaluate(X, Y, metrics=["SI", "mAP"], metric="inner_product"), "metric must be one of"),
        (lambda: xcm.compare(X, [Y], metrics="mAP", average=None), "average=None"),
        (lambda: xcm.Accumulator("mAP", batch_dims=1, average=None), "average=None"),
        (lambda: xcm.Accumulator("mAP", keep_rows=True, groups=CAMERAS), "update"),
        (lambda: xcm.Accumulator("CHI").update(X, Y, groups=CAMERAS), "neighbor metrics"),
        (lambda: xcm.Accumulator("CHI").compute(reference=(X, Y)), "neighbor metrics"),
        (lambda: xcm.Accumulator("mAP", batch_dims=1).compute(reference=(X, Y)), "constructor"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
