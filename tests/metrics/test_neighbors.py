"""The neighbor metrics: ties, rounding, reference sets, shared sweeps and memory."""

from functools import cache

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.spatial.distance import cdist

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.support.backend_matrix import parametrize_backend
from tests.support.device_cost import Cost
from tests.support.helpers import (
    compute_score_or_none,
    list_metric_names,
    make_blobs,
    measure_peak_mib,
    to_floats,
)
from xp_cluster_metrics.statistics.neighbors import schedule
from xp_cluster_metrics.torchmetrics import ClusteringScore

X, Y = make_blobs(130, 20, 5, separation=0.4)
Y[-2:] = 7, 8
METRICS = {
    "precision@3": {"k": 3},
    "recall_at_k": {"k": 2, "average": "cluster"},
    "r_precision": {},
    "map_at_r": {},
    "knn_accuracy": {"k": 6, "temperature": 0.5},
    "kNN@5": {"k": 5, "temperature": None, "top": 2},
    "connectivity_index": {},
}
INPUTS = {
    "gaussian": X,
    "large offset": X + 1000,
    "far apart": X + 1e4 * (Y % 2)[:, None],
    "duplicates": X[np.arange(130) // 3],
    "half collapsed": X * (np.arange(130) % 2)[:, None],
    "near duplicates": X[np.arange(130) // 4] + 1e-4 * X,
    "grid": np.round(X[:, :3]),
    "high-dimensional grid": np.round(X / 2),
}


def compute_reference_scores(data, labels=Y, **options):
    return {
        key: compute_reference(xcm.METRICS[key].name, data, labels, **metric_options, **options)
        for key, metric_options in METRICS.items()
    }


@cache
def get_expected_scores(case, dtype, metric):
    return compute_reference_scores(INPUTS[case].astype(dtype).astype(float), metric=metric)


def is_comparable(backend, case, metric):
    """Return whether `backend` can reproduce the float64 ranking of this input, and adds coverage."""
    if metric == "cosine" and not backend.has_float64 and case != "gaussian":
        return False  # float32 rounds these angles
    if backend.name == "strict-no-float64" and "duplicates" in case:
        return (case, metric) == ("duplicates", "euclidean")  # other distances or votes tie in float32
    return (backend.name, metric) != ("jax", "manhattan")  # JAX arrays are viewed as NumPy arrays


@parametrize_backend(is_comparable, case=INPUTS, metric=["euclidean", "cosine", "manhattan"])
def test_hard_inputs(backend, case, metric):
    for dtype in ("float32", "float64")[: 1 + backend.has_float64]:
        actual = xcm.evaluate(
            backend.to_array(INPUTS[case].astype(dtype)), backend.to_array(Y), metrics=METRICS, metric=metric
        )
        assert to_floats(actual) == pytest.approx(
            get_expected_scores(case, dtype, metric), rel=1e-9 if backend.has_float64 else 1e-5
        )


@pytest.mark.parametrize("case", INPUTS)
@pytest.mark.parametrize(
    ("to_array", "kernels"), [(np.asarray, "numba"), (np.asarray, "portable"), (torch.tensor, "portable")]
)
@pytest.mark.parametrize("algorithm", ["small tiles", "full scan", "full scan without votes"])
def test_every_search_algorithm_on_shuffled_rows(monkeypatch, case, to_array, kernels, algorithm):
    if algorithm != "small tiles":
        monkeypatch.setattr(schedule, "fits_in_memory", lambda *_: False)
    metrics = {
        key: metric_options
        for key, metric_options in METRICS.items()
        if algorithm != "full scan without votes" or "knn" not in key.lower()
    }
    order = np.random.default_rng(0).permutation(130)
    for dtype, metric in (("float32", "euclidean"), ("float64", "euclidean"), ("float32", "cosine")):
        with xcm.config(kernels=kernels, working_memory=2**17):
            actual = xcm.evaluate(
                to_array(INPUTS[case].astype(dtype)[order]),
                to_array(Y[order]),
                metrics=metrics,
                metric=metric,
            )
        assert to_floats(actual) == pytest.approx(
            {key: get_expected_scores(case, dtype, metric)[key] for key in metrics}, rel=1e-9
        )


@pytest.mark.parametrize("case", ["gaussian", "duplicates", "half collapsed"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_reference_set(backend, case, metric):
    """The reference set has different labels from the queries, contains noise, and is float64 NumPy."""
    data, labels = INPUTS[case].astype(np.float32).astype(float), np.array(list("abcdefghi"))[Y]
    queries, gallery = slice(90, None), np.flatnonzero(Y[:100] != 0)
    scored_indices = [
        row_indices[labels[row_indices] != "c"] for row_indices in (np.arange(130)[queries], gallery)
    ]
    expected = compute_reference_scores(
        data[scored_indices[0]],
        labels[scored_indices[0]],
        metric=metric,
        reference=(data[scored_indices[1]], labels[scored_indices[1]]),
    )
    options = {"reference": (data[gallery], labels[gallery].tolist()), "noise_label": "c", "metric": metric}
    actual = xcm.evaluate(
        backend.to_array(data[queries].astype(np.float32)), labels[queries], metrics=METRICS, **options
    )
    assert to_floats(actual) == pytest.approx(expected, rel=1e-9 if backend.has_float64 else 1e-5)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_sparse_and_precomputed(metric):
    data = np.where(X > 0.8, X, 0)
    data[3] = 0
    sparse, options = scipy.sparse.csr_matrix(data), {"metrics": METRICS, "metric": metric}
    assert xcm.evaluate(sparse, Y, **options) == pytest.approx(compute_reference_scores(data, metric=metric))
    expected = xcm.evaluate(data[:40], Y[:40], reference=(data[40:], Y[40:]), **options)
    for queries, gallery in ((sparse, sparse), (sparse, data), (data, sparse)):
        assert xcm.evaluate(
            queries[:40], Y[:40], reference=(gallery[40:], Y[40:]), **options
        ) == pytest.approx(expected)
    matrix = cdist(INPUTS["grid"], INPUTS["grid"])
    assert xcm.evaluate(matrix, Y, metrics=METRICS, metric="precomputed") == pytest.approx(
        get_expected_scores("grid", "float64", "euclidean")
    )


@pytest.mark.parametrize("kernels", ["numba", "portable"])
def test_squares_that_underflow_in_float32(kernels):
    data = np.r_[X[:1, :3], X[1:, :3] * 1e-22].astype(np.float32)
    with xcm.config(kernels=kernels):
        actual = compute_score_or_none("connectivity_index", torch.tensor(data), Y)
    assert actual == pytest.approx(compute_reference("connectivity_index", data.astype(float), Y))


def test_a_dominant_class_stays_within_working_memory():
    data, labels = make_blobs(4000, 8)[0], np.arange(4000) % 50 == 0
    with xcm.config(kernels="numba", working_memory=2**24):
        xcm.mean_average_precision(data[:100], labels[:100])  # compiles the kernels
        assert measure_peak_mib(lambda: xcm.mean_average_precision(data, labels)) < 16


@pytest.mark.parametrize("kernels", ["auto", "portable"])
@pytest.mark.parametrize("k", [400, 800, 1500])
def test_large_k_stays_within_working_memory(k, kernels):
    data, labels = make_blobs(3000, 8, 30)
    with xcm.config(kernels=kernels, working_memory=2**23):
        assert (
            measure_peak_mib(
                lambda: compute_score_or_none("kNN", data[:200], labels[:200], k=k, reference=(data, labels))
            )
            < 12
        )


def test_votes_neither_overflow_nor_underflow():
    data, options = (100 * X).astype(np.float16), {"metric": "euclidean", "top": 2, "temperature": 1e-3}
    assert compute_score_or_none("kNN", data, Y, **options) == pytest.approx(
        compute_reference("knn_accuracy", data.astype(float), Y, **options)
    )


def test_scores_match_pytorch_metric_learning():
    from pytorch_metric_learning.evaluation import AccuracyCalculator

    names = {
        "precision_at_1": "precision@1",
        "r_precision": "r_precision",
        "mean_average_precision_at_r": "MAP@R",
    }
    data, labels = torch.tensor(X, dtype=torch.float32), torch.tensor(Y)
    for average in ("sample", "cluster"):
        calculator = AccuracyCalculator(tuple(names), avg_of_avgs=average == "cluster", device=data.device)
        for queries, reference in (
            ((data, labels), None),
            ((data[90:], labels[90:]), (data[:90], labels[:90])),
        ):
            expected = calculator.get_accuracy(*queries, *(reference or ()))
            actual = xcm.evaluate(*queries, metrics=names.values(), average=average, reference=reference)
            assert to_floats(actual) == pytest.approx({names[key]: x for key, x in expected.items()})


def test_one_sweep_serves_every_k_and_the_silhouette(tile_calls):
    metrics = ["recall@1", "recall@4", "precision@9", "MAP@R", "SI"]
    joint_scores = xcm.evaluate(X, Y, metrics=metrics)
    assert len(tile_calls) == 1
    assert joint_scores == pytest.approx({key: xcm.evaluate(X, Y, metrics=key)[key] for key in metrics})
    assert (
        joint_scores["recall@4"]
        == xcm.recall_at_k(X, Y, k=4)
        == xcm.ClusteringMetric(X=X, y_pred=Y).get_metric_by_name("recall@4")["recall@4"]
    )


def test_streams_comparisons_and_batches():
    options = {"metrics": ["recall@2", "MAP@R"]}
    accumulator = xcm.Accumulator(keep_rows=True, **options)
    for row_indices in np.array_split(np.arange(130), 3):
        accumulator.update(X[row_indices], Y[row_indices])
    expected = xcm.evaluate(X, Y, **options)
    assert accumulator.compute() == expected
    assert {key: x[0] for key, x in xcm.compare(X, [Y, Y[::-1]], **options).scores.items()} == expected
    assert xcm.map_at_r(np.stack([X, X]), np.stack([Y, Y]), batch_dims=1).tolist() == [expected["MAP@R"]] * 2


def test_syncs_do_not_grow_with_the_tile_count():
    def count_syncs(row_count):
        data, labels = map(torch.tensor, make_blobs(row_count, 32, 4, separation=0.3))
        with xcm.config(kernels="portable", working_memory=2**22), Cost() as cost:
            xcm.precision_at_k(data.float(), labels, k=5)
        return len(cost.syncs)

    assert count_syncs(4000) <= 4 * count_syncs(1000)


@pytest.mark.parametrize(("name", "options"), [("map_at_r", {}), ("knn_accuracy", {"k": 1250})])
def test_the_full_neighbor_ranking_is_never_materialized(name, options):
    data, labels = make_blobs(2500, 4, 2)
    with xcm.config(working_memory=2**23):
        assert measure_peak_mib(lambda: compute_score_or_none(name, data, labels, **options)) < 10


@pytest.mark.parametrize("name", list_metric_names("neighbour")[:4])
def test_singleton_classes_give_an_undefined_score(name):
    assert compute_score_or_none(name, X, np.arange(130)) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xcm.precision_at_k(X, Y, k=130), "k=130.*129"),
        (lambda: xcm.recall_at_k(X, Y, k=4, reference=(X[:3], Y[:3])), "k=4.* 3 "),
        (lambda: xcm.precision_at_k(X, Y, k=0), "positive integer"),
        (lambda: xcm.knn_accuracy(X, Y, temperature=0), "temperature"),
        (lambda: xcm.map_at_r(X, Y, sample_weight=np.ones(130)), "sample_weight"),
        (lambda: xcm.Accumulator("MAP@R", keep_rows=True).update(X, Y, sample_weight=Y), "sample_weight"),
        (lambda: xcm.map_at_r(X, Y, reference=X), "pair"),
        (lambda: xcm.map_at_r(X, Y, reference=(X, xcm.Soft(np.eye(9)[Y]))), "argmax"),
        (lambda: xcm.evaluate(X, Y, metrics={"recall@1": {"k": 8}}), "k=8"),
        (lambda: xcm.map_at_r(X, Y, reference=(X[:, :2], Y)), "reference.*2 columns"),
        (lambda: xcm.map_at_r(X, Y, reference=(X * np.nan, Y)), "reference.*NaN"),
        (lambda: xcm.map_at_r(X, Y, reference=(X, Y.astype(str))), "different types"),
        (lambda: xcm.map_at_r(X, Y, reference=(X, Y), metric="precomputed"), "precomputed"),
        (lambda: xcm.evaluate(X, y_true=Y, metrics="connectivity_index"), "classes.*as the labels"),
        (lambda: xcm.Accumulator("CHI").update(X, y_true=Y), "classes.*as the labels"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_batch_with_fewer_rows_than_k_has_an_undefined_step_score():
    metric, data, labels = ClusteringScore("kNN", keep_rows=True), torch.tensor(X), torch.tensor(Y)
    assert metric(data[:120], labels[:120]) > 0
    with pytest.warns(xcm.UndefinedMetricWarning, match="k=20"):
        assert metric(data[120:], labels[120:]) == 0
    assert metric.compute() == xcm.knn_accuracy(data, labels)


def test_passing_classes_as_y_true_suggests_y_pred():
    with pytest.raises(ValueError, match="y_pred=classes"):
        xcm.precision_at_k(X, y_true=Y)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("name", "options"), [("kNN", {}), ("recall@1", {}), ("MAP@R", {"metric": "cosine"})]
)
def test_a_gallery_is_not_copied(dtype, name, options):
    row_count = 40_000 if name == "kNN" else 20_000  # the gallery must be much larger than the temporaries
    gallery = np.random.default_rng(0).random((row_count, 256), "f4").astype(dtype)
    labels = np.arange(row_count) % 5
    with xcm.config(working_memory=2**21):
        peak = measure_peak_mib(
            lambda: xcm.evaluate(
                gallery[:3], labels[:3], metrics=name, reference=(gallery, labels), **options
            )
        )
    assert peak < 0.6 * gallery.nbytes / 2**20
