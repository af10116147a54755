"""Each argument is routed to the metrics that it applies to, or the call raises."""

import dask.array as da
import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.helpers import list_metric_names, make_blobs, to_floats
from xp_cluster_metrics.scorer import clustering_scorer
from xp_cluster_metrics.torchmetrics import ClusteringScore, score_collection

X, Y_PRED = make_blobs(90, 3, 4, separation=3)
Y_TRUE = np.random.default_rng(3).integers(3, size=90)
RETRIEVAL_METRICS = [name for name in list_metric_names("neighbour") if name != "connectivity_index"]
INTERNAL_METRICS = list_metric_names("centroid", "pairwise", "neighbour")


def score_with_accumulator(metrics, *arrays, **options):
    accumulator = xcm.Accumulator(metrics, keep_rows=True, **options)
    for row_slice in (slice(0, 7), slice(7, 50), slice(50, None)):
        accumulator.update(*(None if array is None else array[row_slice] for array in arrays))
    return accumulator.compute()


def score_with_evaluate(metrics, *arrays, **options):
    return xcm.evaluate(*arrays, metrics=metrics, **options)


def score_with_collection(metrics, *arrays, **options):
    collection = score_collection(metrics, keep_rows=True, **options)
    collection.update(*(None if array is None else torch.tensor(array) for array in arrays))
    return to_floats(collection.compute())


parametrize_entry_points = pytest.mark.parametrize(
    "entry_point", [score_with_evaluate, score_with_accumulator, score_with_collection]
)


@parametrize_entry_points
@pytest.mark.parametrize("y_pred", [Y_PRED, None])
def test_retrieval_metrics_score_y_true(entry_point, y_pred):
    expected = xcm.evaluate(X, Y_TRUE, metrics=RETRIEVAL_METRICS)
    assert entry_point(RETRIEVAL_METRICS, X, y_pred, Y_TRUE) == pytest.approx(expected)
    assert expected["knn_accuracy"] < 0.6 < xcm.knn_accuracy(X, Y_PRED)


@parametrize_entry_points
def test_noise_label_and_ignore_index_drop_the_same_samples_for_every_metric(entry_point):
    y_pred, y_true, features = Y_PRED.copy(), Y_TRUE.copy(), X.copy()
    y_pred[5:15], y_true[:8], y_true[80:] = 9, 255, 255
    is_kept = (y_pred != 9) & (y_true != 255)
    features[~is_kept] = np.nan
    metrics = [name for name in INTERNAL_METRICS if "density" not in name] + ["ARI", "cluster_perplexity"]
    expected = xcm.evaluate(X[is_kept], y_pred[is_kept], y_true[is_kept], metrics=metrics)
    options = {"noise_label": 9, "ignore_index": 255, "n_clusters": 4, "n_classes": 3}
    assert entry_point(metrics, features, y_pred, y_true, **options) == pytest.approx(expected)


def test_ignore_index_on_every_backend(backend):
    y_true = np.where(np.arange(90) < 20, -100, Y_TRUE)
    metrics = ["CHI", "DBI", "LDRI", "DBCV"]
    expected = xcm.evaluate(X[20:], Y_PRED[20:], metrics=metrics)
    arrays = map(backend.to_array, (X, Y_PRED, y_true))
    actual = xcm.evaluate(*arrays, metrics=metrics, ignore_index=-100, n_clusters=4, n_classes=3)
    assert to_floats(actual) == pytest.approx(expected, rel=1e-4)


def test_ignore_index_in_dask_batches_compare_and_the_class():
    expected = xcm.evaluate(X[Y_TRUE > 0], Y_PRED[Y_TRUE > 0], metrics=["CHI", "SI"])
    arrays, options = (X, Y_PRED, Y_TRUE), {"metrics": ["CHI", "SI"], "ignore_index": 0}
    assert xcm.evaluate(*(da.from_array(x, 40) for x in arrays), **options) == pytest.approx(expected)
    batched_scores = xcm.evaluate(*(np.stack([x, x]) for x in arrays), batch_dims=1, **options)
    assert {key: x[1] for key, x in batched_scores.items()} == pytest.approx(expected)
    comparison = xcm.compare(X, [Y_PRED], y_true=Y_TRUE, **options)
    assert {key: x[0] for key, x in comparison.scores.items()} == pytest.approx(expected)
    instance = xcm.ClusteringMetric(Y_TRUE, Y_PRED, X, ignore_index=0)
    assert {"CHI": instance.CHI(), "SI": np.nanmean(instance.SI(multi_output=True))} == pytest.approx(
        expected
    )


def test_per_metric_ignore_index_does_not_affect_other_metrics():
    scores = xcm.evaluate(X, Y_PRED, Y_TRUE, metrics={"CHI": {"ignore_index": 0}, "MSEI": None})
    assert scores["CHI"] == pytest.approx(xcm.calinski_harabasz_index(X[Y_TRUE > 0], Y_PRED[Y_TRUE > 0]))
    assert scores["MSEI"] == pytest.approx(xcm.mean_squared_error_index(X, Y_PRED))


@parametrize_entry_points
def test_ignore_index_drops_classes_from_the_reference(entry_point):
    y_true = np.where(np.arange(90) % 5, Y_TRUE, 7)
    gallery = X[::-1] + 0.1
    is_kept = y_true != 7
    expected = xcm.map_at_r(X[is_kept], y_true[is_kept], reference=(gallery[is_kept], y_true[is_kept]))
    actual = entry_point(["MAP@R"], X, Y_PRED, y_true, ignore_index=7, reference=(gallery, y_true))
    assert actual["MAP@R"] == pytest.approx(expected)


def test_interfaces_that_rank_clusterings_score_the_clusters():
    expected = xcm.knn_accuracy(X, Y_PRED)
    assert xcm.compare(X, [Y_PRED], y_true=Y_TRUE, metrics="kNN").scores["kNN"][0] == expected
    estimator = type("Estimator", (), {"predict": lambda self, X: Y_PRED})()
    assert clustering_scorer("kNN")(estimator, X, Y_TRUE) == expected


def test_accumulator_requires_y_true_in_all_batches_or_none():
    accumulator = xcm.Accumulator("recall@1", keep_rows=True)
    accumulator.update(X, Y_PRED, Y_TRUE)
    with pytest.raises(ValueError, match="every batch or with none"):
        accumulator.update(X, Y_PRED)
    assert accumulator.compute()["recall@1"] == xcm.recall_at_k(X, Y_TRUE)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, Y_PRED), {"metrics": "CHI", "ignore_index": 0}, "y_true, which is None"),
        ((X, None, Y_TRUE), {"metrics": "kNN", "noise_label": 0}, "y_pred, which is None"),
        ((X, None, Y_TRUE + 0.5), {"metrics": "kNN"}, "y_true has fractional"),
        ((X, Y_PRED), {"metrics": "recall@1", "k": 5}, "k=5 applies to none"),
        ((X, Y_PRED, xcm.Soft(np.eye(3)[Y_TRUE])), {"metrics": "CHI", "ignore_index": 0}, "can't be Soft"),
        ((X, Y_PRED, xcm.Soft(np.eye(3)[Y_TRUE])), {"metrics": "kNN"}, "not Soft"),
    ],
)
def test_an_argument_that_cannot_apply_raises(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xcm.evaluate(*arguments, **options)


def test_positional_scores_are_not_interpreted_as_features():
    scores, target = np.eye(4)[Y_PRED * 0], Y_PRED
    for function in (
        lambda *args, **kwargs: xcm.evaluate(*args, metrics=iter(["cluster_perplexity"]), **kwargs),
        xcm.Accumulator("cluster_perplexity").update,
        ClusteringScore("cluster_perplexity").update,
    ):
        with pytest.raises(ValueError, match=r"y_pred=\.\.\."):
            function(scores, target)
        function(scores, y_pred=target)
        function(scores, target, Y_TRUE)


def test_a_shared_k_skips_a_collection_member_with_k_in_its_name():
    metrics = ["recall@1", "kNN"]
    assert score_with_collection(metrics, X, Y_TRUE, k=3) == pytest.approx(
        score_with_evaluate(metrics, X, Y_TRUE, k=3)
    )
