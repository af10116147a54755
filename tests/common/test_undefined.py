"""A fallback is never treated as a score, and an undefined score affects no other metric or batch item."""

import warnings

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.helpers import (
    call_metric,
    compute_score_or_none,
    corrupt_labels,
    get_plan,
    list_metric_names,
    list_variants,
    make_blobs,
    select_first_input,
)

X, LABELS = make_blobs(120, 3, 4, separation=3)


@pytest.mark.parametrize("weights", [None, np.linspace(0.5, 2, 24), np.full(24, 1.5)])
def test_one_cluster_per_sample_never_gets_the_best_score(weights):
    for name, options in list_variants("centroid", "pairwise"):
        metric = xcm.METRICS[name]
        if weights is not None and not metric.differentiable:
            continue
        if not metric.is_monotone(**(metric.options | options)):
            score = compute_score_or_none(name, X[:24], np.arange(24), sample_weight=weights, **options)
            assert score != metric.bounds[metric.better == "higher"], (name, options)


def test_duplicates_and_tiny_weights_are_not_one_cluster_per_sample():
    assert xcm.davies_bouldin_index([[0], [0], [1], [1]], [0, 0, 1, 1]) == 0
    assert xcm.davies_bouldin_index([[0], [1]], [0, 1], sample_weight=[2.0, 2.0]) == 0
    weighted = xcm.davies_bouldin_index(X, LABELS, sample_weight=np.full(120, 1e-3))
    assert weighted == pytest.approx(xcm.davies_bouldin_index(X, LABELS))


def test_compare_does_not_select_one_cluster_per_sample():
    comparison = xcm.compare(
        X, {"planted": LABELS, "singletons": np.arange(120)}, metrics=["DBI", "XBI", "DHI"]
    )
    assert set(comparison.best.values()) == {"planted"}


def make_batch_items():
    features, labels = X.reshape(4, 30, 3), LABELS.reshape(4, 30).copy()
    labels[0], labels[1] = 0, -1
    return features, labels, xcm.davies_bouldin_index(features[2:], labels[2:], batch_dims=1)


def test_the_mean_over_items_excludes_undefined_scores_and_warns_once():
    features, labels, defined_scores = make_batch_items()
    accumulator = xcm.Accumulator("DBI", batch_dims=1, noise_label=-1)
    for _ in range(2):
        accumulator.update(features, labels)
    with pytest.warns(xcm.UndefinedMetricWarning, match="2 of 6 items") as caught:
        assert accumulator.compute()["DBI"] == pytest.approx(defined_scores.mean())
    assert len(caught) == 1


def test_the_mean_over_items_on_every_backend(backend):
    features, labels, defined_scores = make_batch_items()
    accumulator = xcm.Accumulator("DBI", batch_dims=1, noise_label=-1, n_clusters=4)
    accumulator.update(backend.to_array(features), backend.to_array(labels))
    with warnings.catch_warnings(action="ignore"):
        assert float(accumulator.compute()["DBI"]) == pytest.approx(defined_scores.mean(), rel=1e-4)


def test_finite_value_counts_in_the_mean_over_items():
    features, labels, defined_scores = make_batch_items()
    accumulator = xcm.Accumulator("DBI", batch_dims=1, noise_label=-1, finite_value=5.0)
    accumulator.update(features, labels)
    assert accumulator.compute()["DBI"] == pytest.approx((defined_scores.sum() + 5) / 3)


def test_a_mean_of_only_undefined_items_is_undefined():
    accumulator = xcm.Accumulator("DBI", batch_dims=1)
    accumulator.update(X[None], LABELS[None] * 0)
    with pytest.warns(xcm.UndefinedMetricWarning, match="1 of 1 items"):
        assert accumulator.compute()["DBI"] == 1e10


@pytest.mark.parametrize("reference", [None, (X[20:28], LABELS[20:28])])
def test_too_few_samples_for_k_do_not_affect_other_metrics(reference):
    features, labels = X[:16], LABELS[:16]
    with pytest.raises(ValueError, match="k=20"):
        xcm.knn_accuracy(features, labels, reference=reference)
    metrics = ["kNN", "recall@30", "recall@2", "SI"]
    with pytest.warns(xcm.UndefinedMetricWarning, match="is more than"):
        scores = xcm.evaluate(features, labels, metrics=metrics, reference=reference)
    recall = xcm.recall_at_k(features, labels, k=2, reference=reference)
    assert list(scores.values()) == pytest.approx([0, 0, recall, xcm.silhouette_index(features, labels)])


@pytest.mark.parametrize(
    ("features", "suggests_subspace"),
    [(np.c_[X, X[:, 0] - X[:, 1]], True), (np.c_[X, LABELS], False), (make_blobs(120, 119, 4)[0], False)],
)
@pytest.mark.parametrize(
    "name", ["det_ratio_index", "trace_wib_index", "ksq_detw_index", "scott_symons_index"]
)
def test_the_singular_warning_reports_the_shape_and_a_valid_remedy(name, features, suggests_subspace):
    with pytest.warns(xcm.UndefinedMetricWarning, match=f"N=120, D={features.shape[1]}, K=4") as caught:
        call_metric(name, features, LABELS)
    if "drop_degenerate" in xcm.METRICS[name].options:
        assert (
            compute_score_or_none(name, features, LABELS, drop_degenerate=True) is not None
        ) == suggests_subspace
    else:
        suggests_subspace = False
    assert ("drop_degenerate" in str(caught[0].message)) == suggests_subspace


def supports_soft(name):
    plan = get_plan(name)
    return not (
        plan.get_traits("needs_rows") or plan.get_traits("needs_integer_counts") or name == "cluster_usage"
    )


@pytest.mark.filterwarnings("ignore::xp_cluster_metrics.UndefinedMetricWarning", "ignore:.* for a float")
@pytest.mark.parametrize(
    ("name", "is_soft"),
    [(name, False) for name in list_metric_names()]
    + [(name, True) for name in list_metric_names() if supports_soft(name)],
)
def test_batched_scores_match_separate_calls(name, is_soft):
    """The items have noise, one cluster, two samples, singletons, a tiny scale and distant tight clusters."""
    features, labels = (x.reshape(6, 30, *x.shape[1:]) for x in make_blobs(180, 2, 4, separation=3))
    labels[0, :9], labels[1], labels[2, 2:], labels[3] = 8, 0, 8, [*range(8), *[8] * 22]
    features[4] *= 1e-200
    features[5] += np.where(labels[5] < 2, 1e6, -1e6)[:, None]
    first_input = select_first_input(name, features, corrupt_labels(labels.ravel()).reshape(6, 30))
    y_pred = labels
    if is_soft:
        y_pred = xcm.Soft(0.75 * np.eye(10)[labels] + 0.25 * np.eye(10)[labels ^ 1])
    options = {"noise_label": 8, "finite_value": -7.0} | (
        {"k": 1} if "k" in xcm.METRICS[name].options else {}
    )
    expected = [call_metric(name, first_input[i], y_pred[i], **options) for i in range(6)]
    actual = call_metric(name, first_input, y_pred, batch_dims=1, **options)
    assert actual.tolist() == pytest.approx(expected, rel=1e-8, abs=1e-14)


def test_an_invalid_item_makes_a_sync_free_mean_nan():
    import array_api_strict as xp

    def to_device(x):
        return xp.asarray(x, device=xp.Device("device1"))

    accumulator = xcm.Accumulator("ARI", batch_dims=1, n_clusters=4, n_classes=4)
    labels, weights = to_device(LABELS.reshape(4, 30)), np.ones((4, 30))
    weights[2, 0] = 0.5
    accumulator.update(y_pred=labels, y_true=labels, sample_weight=to_device(weights))
    assert np.isnan(float(accumulator.compute()["ARI"]))


def test_the_singular_warning_counts_the_scored_samples_of_a_weighted_item():
    features, labels = (x[:60].reshape(2, 30, *x.shape[1:]) for x in (X, np.arange(120) % 3))
    labels[1, 5:] = -1
    with pytest.warns(xcm.UndefinedMetricWarning, match="N=5, D=3, K=3; score at least"):
        xcm.det_ratio_index(features, labels, batch_dims=1, noise_label=-1, sample_weight=np.ones((2, 30)))
