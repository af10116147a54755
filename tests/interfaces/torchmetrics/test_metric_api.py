"""The `torchmetrics.Metric` API and its wrappers. See also `support/torchmetrics_rank_checks.py`."""

import io
import pickle

import pytest
import torch
import torchmetrics.clustering as reference
from torchmetrics import MetricCollection, wrappers

import xp_cluster_metrics as xcm
import xp_cluster_metrics.torchmetrics as xtm
from tests.support.helpers import corrupt_labels, make_blobs, to_floats
from xp_cluster_metrics.torchmetrics import ClusteringScore, score_collection

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")

X, PREDS = map(torch.tensor, make_blobs(150, 3, 4))
TARGET = torch.tensor(corrupt_labels(PREDS.numpy()))
BATCH_INDICES = torch.arange(150).split(30)
LABEL_BATCHES = [(PREDS[indices], TARGET[indices]) for indices in BATCH_INDICES]


def get_window_indices(step, window):
    return torch.cat(BATCH_INDICES[max(0, step + 1 - window) : step + 1])


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize(
    ("names", "options"),
    [(["CHI", "DRI", "HS"], {}), (["MSEI", "NMI"], {"n_clusters": 4, "n_classes": 4}), (["SI"], {})],
    ids=str,
)
def test_running_scores_the_window(method, names, options):
    running = wrappers.Running(ClusteringScore(names, keep_rows=True, **options), window=3)
    for _ in range(2):
        for step, indices in enumerate(BATCH_INDICES):
            getattr(running, method)(X[indices], PREDS[indices], TARGET[indices])
            window = get_window_indices(step, 3)
            expected = xcm.evaluate(X[window], PREDS[window], TARGET[window], metrics=names)
            assert to_floats(running.compute()) == pytest.approx(to_floats(expected), rel=1e-9)
        running.reset()


def test_running_averages_the_items_in_the_window():
    running = wrappers.Running(xtm.RandScore(batch_dims=1), window=2)
    preds, target = PREDS.view(5, 2, 15), TARGET.view(5, 2, 15)
    for batch in zip(preds, target, strict=True):
        running(*batch)
    expected = xcm.rand_score(target[3:], preds[3:], batch_dims=2).mean()
    torch.testing.assert_close(running.compute(), expected)


def restore_running(running):
    file = io.BytesIO()
    restored = wrappers.Running(xtm.CalinskiHarabaszScore(), window=2)
    running.persistent(True)
    torch.save(running.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return restored


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize(
    "transform",
    [
        lambda running: running.clone(),
        lambda running: pickle.loads(pickle.dumps(running)),
        lambda running: running.to(torch.bfloat16),
        lambda running: running.set_dtype(torch.bfloat16),
        restore_running,
    ],
)
def test_running_keeps_its_window_through_copies_and_casts(transform):
    running = wrappers.Running(xtm.CalinskiHarabaszScore(), window=2)
    for indices in BATCH_INDICES:
        running.update(X[indices], PREDS[indices])
    expected = xcm.calinski_harabasz_index(X[90:], PREDS[90:])
    torch.testing.assert_close(transform(running).compute(), expected, rtol=1e-12, atol=0)


def test_running_recovers_from_an_error_in_compute():
    running = wrappers.Running(xtm.CalinskiHarabaszScore(force_finite=False), window=1)
    running.update(X[:30], PREDS[:30] * 0)
    with pytest.raises(xcm.UndefinedMetricError):
        running.compute()
    running.update(X[30:], PREDS[30:])
    torch.testing.assert_close(running.compute(), xcm.calinski_harabasz_index(X[30:], PREDS[30:]))


@pytest.mark.parametrize("wrap", [lambda metric: metric, lambda metric: wrappers.Running(metric, window=5)])
def test_automatic_compute_groups_keep_metrics_with_equal_states_apart(wrap):
    collection = MetricCollection({"a": wrap(xtm.VMeasureScore()), "b": wrap(xtm.VMeasureScore(beta=3.0))})
    for preds, target in LABEL_BATCHES:
        collection.update(preds // 2, target)
    expected = {name: xcm.v_measure_score(TARGET, PREDS // 2, beta=x) for name, x in (("a", 1), ("b", 3))}
    assert to_floats(collection.compute()) == pytest.approx(to_floats(expected))
    assert len(collection.compute_groups) == 2


@pytest.mark.parametrize("method", ["update", "forward"])
def test_explicit_compute_groups_raise(method):
    members = {"homogeneity": xtm.HomogeneityScore(), "completeness": xtm.CompletenessScore()}
    with pytest.raises(ValueError, match="compute_groups"):
        getattr(MetricCollection(members, compute_groups=[list(members)]), method)(PREDS, TARGET)


def test_compute_groups_of_other_metrics_are_allowed():
    members = {
        "rand": reference.RandScore(),
        "ari": reference.AdjustedRandScore(),
        "hs": xtm.HomogeneityScore(),
    }
    collection = MetricCollection(members, compute_groups=[["rand", "ari"], ["hs"]])
    collection.update(PREDS, TARGET)
    assert collection.compute()["hs"] == xcm.homogeneity_score(TARGET, PREDS)


def make_tracker(metric):
    tracker = wrappers.MetricTracker(metric)
    tracker.increment()
    return tracker


WRAPPERS = {
    "MinMaxMetric": wrappers.MinMaxMetric,
    "BootStrapper": lambda metric: wrappers.BootStrapper(metric, 3, quantile=0.5, raw=True),
    "MetricTracker": make_tracker,
    "MultioutputWrapper": lambda metric: wrappers.MultioutputWrapper(metric, 2),
    "MultitaskWrapper": lambda metric: wrappers.MultitaskWrapper({"task": metric}),
    "LambdaInputTransformer": lambda metric: wrappers.LambdaInputTransformer(metric, lambda x: x // 2),
    "BinaryTargetTransformer": lambda metric: wrappers.BinaryTargetTransformer(metric, 1),
    "CompositionalMetric": lambda metric: 2 * metric - metric.clone() ** 2,
}


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_match_torchmetrics(name, method):
    def run_epoch(module):
        torch.manual_seed(0)
        wrapper, results = WRAPPERS[name](module.HomogeneityScore()), []
        for batch in LABEL_BATCHES:
            if name == "MultioutputWrapper":
                batch = [torch.stack([labels, labels // 2], dim=1) for labels in batch]
            if name == "MultitaskWrapper":
                batch = [{"task": labels} for labels in batch]
            results += [getattr(wrapper, method)(*batch), wrapper.compute()]
        return results

    torch.testing.assert_close(run_epoch(xtm), run_epoch(reference), check_dtype=False, atol=1e-5, rtol=0)


def test_the_tracker_minimizes_davies_bouldin():
    tracker = wrappers.MetricTracker(xtm.DaviesBouldinScore())
    for labels in (TARGET, PREDS, PREDS.flip(0)):
        tracker.increment()
        tracker.update(X, labels)
    assert tracker.best_metric(return_step=True) == (pytest.approx(xcm.davies_bouldin_index(X, PREDS)), 1)


def test_forward_applies_the_overrides_of_a_subclass():
    class NormalizedLogScore(xtm.CalinskiHarabaszScore):
        def update(self, features, labels):
            super().update(torch.nn.functional.normalize(features), labels)

        def compute(self):
            return super().compute().log()

    features, metric = X.clone().requires_grad_(), NormalizedLogScore()
    actual = metric(features, PREDS)
    expected = xcm.calinski_harabasz_index(torch.nn.functional.normalize(features), PREDS).log()
    torch.testing.assert_close([actual, metric.compute()], [expected, expected])
    torch.testing.assert_close(*(torch.autograd.grad(score, features) for score in (actual, expected)))


def test_a_subclass_can_register_states():
    class CountingScore(xtm.RandScore):
        def __init__(self):
            super().__init__()
            self.add_state("sample_count", torch.tensor(0), "sum")

        def update(self, preds, target):
            super().update(preds, target)
            self.sample_count += len(preds)

    metric = CountingScore()
    metric.persistent(True)
    metric(PREDS, TARGET)
    assert metric.state_dict()["sample_count"] == 150
    metric.reset()
    assert metric.sample_count == 0


def test_forward_with_batch_dims_has_the_gradient_of_the_mean():
    features, labels = X.view(3, 50, 3).clone().requires_grad_(), PREDS.view(3, 50)
    actual = xtm.DaviesBouldinScore(batch_dims=1)(features, labels)
    expected = xcm.davies_bouldin_index(features, labels, batch_dims=1).mean()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(score, features) for score in (actual, expected)))


def test_merge_state_rejects_other_metrics():
    metric = xtm.RandScore()
    for other in (xtm.MutualInfoScore(), reference.RandScore(), [PREDS, TARGET]):
        with pytest.raises(ValueError):
            metric.merge_state(other)


def test_the_hash_is_stable():
    metric = xtm.RandScore()
    metrics = {metric}
    metric.update(PREDS, TARGET)
    assert metric in metrics


@pytest.mark.parametrize("method", ["update", "forward"])
@pytest.mark.parametrize(
    "make_metric",
    [
        lambda: ClusteringScore("cluster_perplexity"),
        lambda: ClusteringScore(["cluster_usage", "cluster_perplexity"], n_clusters=4),
        lambda: score_collection(["cluster_usage", "cluster_perplexity"], n_clusters=4),
        lambda: wrappers.Running(ClusteringScore("cluster_perplexity")),
        lambda: ClusteringScore("cluster_perplexity").clone(),
    ],
)
def test_positional_scores_and_target_raise(make_metric, method):
    scores, metric = X.softmax(dim=1), make_metric()
    call = getattr(metric, method)
    for keywords in ({}, {"sample_weight": torch.ones(150)}):
        with pytest.raises(ValueError, match=r"y_pred=.*y_true="):
            call(scores, TARGET, **keywords)
    call(X, y_pred=PREDS)
    call(X, PREDS, TARGET)
    call(X, PREDS, y_true=TARGET)
    call(None, PREDS)
    result = metric.compute()
    actual = result["cluster_perplexity"] if isinstance(result, dict) else result
    torch.testing.assert_close(actual, xcm.cluster_perplexity(PREDS))


@pytest.mark.parametrize("make_metric", [ClusteringScore, score_collection])
def test_positional_features_are_accepted_if_a_metric_reads_them(make_metric):
    names = ["cluster_usage", "MSEI"]
    metric = pickle.loads(pickle.dumps(make_metric(names, n_clusters=8)))
    expected = to_floats(xcm.evaluate(X, PREDS, metrics=names, n_clusters=8))
    assert to_floats(metric(X, PREDS)) == pytest.approx(expected)
    metric.update(X, PREDS)
    assert to_floats(metric.compute())["MSEI"] == pytest.approx(expected["MSEI"])
