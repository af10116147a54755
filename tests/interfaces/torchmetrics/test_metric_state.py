"""The state of the torchmetrics classes in forward, merges, casts, collections and Lightning."""

import inspect
import io
import pickle

import lightning
import matplotlib.pyplot as plt
import pytest
import torch
import torchmetrics.clustering as reference
from torchmetrics import MetricCollection

import xp_cluster_metrics as xcm
import xp_cluster_metrics.torchmetrics as xtm
from tests.support.helpers import corrupt_labels, make_blobs, to_floats
from xp_cluster_metrics.torchmetrics import ClusteringScore, score_collection

X, Y_PRED = make_blobs(120, 3, 4)
X, Y_PRED, Y_TRUE = torch.tensor(X + 1e3), torch.tensor(Y_PRED), torch.tensor(corrupt_labels(Y_PRED))
BATCHES = list(zip(X.split(40), Y_PRED.split(40), Y_TRUE.split(40), strict=True))
EXPECTED_SSE = xcm.sum_squared_error_index(X, Y_PRED).item()


def add_batches(metric, batches=BATCHES):
    for batch in batches:
        metric.update(*batch)
    return metric


def test_forward_scores_the_batch_and_counts_it_once():
    metric = ClusteringScore("SSEI", n_clusters=4)
    for features, labels, _ in BATCHES:
        assert metric(features, labels) == xcm.sum_squared_error_index(features, labels)
    assert metric(X[:0], Y_PRED[:0]).isnan()
    assert metric.compute().item() == pytest.approx(EXPECTED_SSE) and metric.higher_is_better is False
    metric.reset()
    assert add_batches(metric).compute().item() == pytest.approx(EXPECTED_SSE)


def test_merge_state_with_empty_and_different_clusters():
    first, second = (
        add_batches(ClusteringScore("SSEI"), [(X[row_mask], Y_PRED[row_mask])])
        for row_mask in (Y_PRED < 2, Y_PRED >= 2)
    )
    merged = ClusteringScore("SSEI")
    for other in (first, ClusteringScore("SSEI"), second.metric_state):
        merged.merge_state(other)
    assert merged.compute().item() == pytest.approx(EXPECTED_SSE)


@pytest.mark.parametrize(
    "cast",
    [
        lambda metric: metric.half(),
        lambda metric: metric.to(torch.float16),
        lambda metric: metric.set_dtype(torch.float16),
        lambda metric: torch.nn.Sequential(metric).to(torch.bfloat16),
    ],
)
def test_casting_the_module_does_not_cast_the_state(cast):
    metric = add_batches(ClusteringScore("SSEI"), BATCHES[:1])
    cast(metric)
    assert add_batches(metric, BATCHES[1:]).compute().item() == pytest.approx(EXPECTED_SSE, rel=1e-12)


def test_state_is_saved_only_if_persistent():
    model = torch.nn.Sequential(add_batches(ClusteringScore("SSEI")))
    resumed = torch.nn.Sequential(ClusteringScore("SSEI"))
    file = io.BytesIO()
    assert not model.state_dict()
    model[0].persistent(True)
    torch.save(model.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for copy in (resumed[0], model[0].clone(), pickle.loads(pickle.dumps(model[0]))):
        assert copy.compute().item() == pytest.approx(EXPECTED_SSE)


@pytest.mark.parametrize("method", ["update", "forward"])
def test_collection_does_not_share_state_between_different_options(method):
    collection = MetricCollection(
        {
            "all": ClusteringScore("SSEI"),
            "clean": ClusteringScore("SSEI", noise_label=3, finite_value=0),
            "more": ClusteringScore(["ARS", "DRI"]),
        }
    )
    for row_mask in (Y_PRED < 3, Y_PRED == 3):  # after the first batch the two states are equal
        getattr(collection, method)(X=X[row_mask], y_pred=Y_PRED[row_mask], y_true=Y_TRUE[row_mask])
    expected = {
        "all": EXPECTED_SSE,
        "clean": xcm.sum_squared_error_index(X, Y_PRED, noise_label=3),
        **xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=["ARS", "DRI"]),
    }
    assert to_floats(collection.compute()) == pytest.approx(to_floats(expected))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
def test_lightning_logs_the_epoch_value():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.score = ClusteringScore("SSEI", n_clusters=4)

        def validation_step(self, batch, _):
            self.score.update(*batch)
            self.log("sse", self.score)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    model = Model()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y_PRED), batch_size=50)
    for _ in range(2):
        assert trainer.validate(model, loader, verbose=False)[0]["sse"] == pytest.approx(
            EXPECTED_SSE, rel=1e-6
        )


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
def test_lightning_logs_collections_with_log_dict():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.scores = score_collection(["SSEI", "SI", "ARI"], prefix="val/", keep_rows=True)
            self.classes = MetricCollection([xtm.RandScore(), xtm.HomogeneityScore()])

        def validation_step(self, batch, _):
            self.scores.update(*batch)
            self.classes(*batch[1:])
            self.log_dict(self.scores)
            self.log_dict(self.classes)

    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    model = Model()
    names = {
        "val/SSEI": "SSEI",
        "val/SI": "SI",
        "val/ARI": "ARI",
        "RandScore": "RaS",
        "HomogeneityScore": "HS",
    }
    for row_slice in (slice(120), slice(70)):  # the second epoch starts from a reset state
        tensors = X[row_slice], Y_PRED[row_slice], Y_TRUE[row_slice]
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors), batch_size=35)
        expected = to_floats(xcm.evaluate(*tensors, metrics=names.values()))
        logged = trainer.validate(model, loader, verbose=False)[0]
        assert logged == pytest.approx({key: expected[name] for key, name in names.items()}, rel=1e-6)


def test_score_collection_gives_each_metric_its_options():
    metrics = {"CHI": None, "SI": {"metric": "manhattan"}, "ARI": None}
    options = {"ignore_index": 0}
    scores = add_batches(score_collection(metrics, keep_rows=True, metric="cosine", **options))
    expected = xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=metrics, **options)
    assert to_floats(scores.compute()) == pytest.approx(to_floats(expected))
    with pytest.raises(TypeError, match="Did you mean 'n_clusters'"):
        score_collection(["CHI"], n_cluster=3)


def test_collection_accepts_a_list_of_metrics_and_collections():
    inner_collection = MetricCollection(
        [xtm.HomogeneityScore(), xtm.CompletenessScore(), xtm.CalinskiHarabaszScore()]
    )
    collection = MetricCollection(
        [ClusteringScore(["SSEI"]), score_collection(["CHI", "ARI"]), inner_collection]
    )
    for features, labels, y_true in BATCHES:
        collection.update(
            X=features,
            y_pred=labels,
            y_true=y_true,
            preds=labels,
            target=y_true,
            data=features,
            labels=labels,
        )
    expected = to_floats(xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=["SSEI", "CHI", "ARI", "HS", "CS"]))
    expected |= {"HomogeneityScore": expected.pop("HS"), "CompletenessScore": expected.pop("CS")}
    assert to_floats(collection.compute()) == pytest.approx(
        expected | {"CalinskiHarabaszScore": expected["CHI"]}
    )
    assert all(len(group) == 1 for group in collection.compute_groups.values())


@pytest.mark.parametrize("name", reference.__all__)
def test_classes_have_the_signatures_of_torchmetrics(name):
    def get_parameters(module, method):
        signature = inspect.signature(getattr(getattr(module, name), method))
        return [(x.name, x.default, x.kind) for x in signature.parameters.values()]

    assert get_parameters(xtm, "__init__") == get_parameters(reference, "__init__")
    assert (
        get_parameters(xtm, "update") == get_parameters(xtm, "forward") == get_parameters(reference, "update")
    )


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [(name, ()) for name in reference.__all__ if name != "ClusterAccuracy"]
    + [
        ("VMeasureScore", (2.0,)),
        ("NormalizedMutualInfoScore", ("max",)),
        ("AdjustedMutualInfoScore", ("min",)),
    ],
)
def test_classes_have_the_values_of_torchmetrics(name, arguments):
    metric = getattr(xtm, name)(*arguments)
    reference_metric = getattr(reference, name)(*arguments)
    reads_data = "data" in inspect.signature(reference_metric.update).parameters
    for features, labels, y_true in BATCHES:
        batch = (features - 1e3, labels) if reads_data else (labels // 2, y_true)
        assert metric(*batch).item() == pytest.approx(reference_metric(*batch).item(), rel=1e-4)
    for copy in (metric, metric.clone(), pickle.loads(pickle.dumps(metric))):
        assert copy.compute().item() == pytest.approx(reference_metric.compute().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("metric_class", "function"),
    [
        (xtm.CalinskiHarabaszScore, xcm.calinski_harabasz_index),
        (xtm.DaviesBouldinScore, xcm.davies_bouldin_index),
    ],
)
def test_forward_of_a_differentiable_class_has_a_gradient(metric_class, function):
    features = X.clone().requires_grad_()
    actual, expected = (
        torch.autograd.grad(score(features, Y_PRED), features)[0] for score in (metric_class(), function)
    )
    torch.testing.assert_close(actual, expected)
    assert metric_class.is_differentiable and not xtm.DunnIndex.is_differentiable


def test_cluster_accuracy_takes_labels_masks_and_scores():
    expected, scores = xcm.clustering_accuracy(Y_TRUE, Y_PRED), torch.eye(4)[Y_PRED]
    for preds, target in ((Y_PRED, Y_TRUE), (Y_PRED.view(2, 6, 10), Y_TRUE.view(2, 6, 10)), (scores, Y_TRUE)):
        metric = xtm.ClusterAccuracy(num_classes=4)
        assert metric(preds=preds, target=target) == metric.compute() == expected


@pytest.mark.parametrize(
    ("make_metric", "message"),
    [
        (lambda: xtm.DunnIndex(p=1), "only p=2"),
        (lambda: xtm.ClusterAccuracy(0), "num_classes"),
        (lambda: xtm.NormalizedMutualInfoScore("mean"), "average_method"),
        (lambda: xtm.RandScore(dist_sync_fn=print), "process_group"),
    ],
)
def test_unsupported_options_raise(make_metric, message):
    with pytest.raises(ValueError, match=message):
        make_metric()


def test_plot():
    plt.switch_backend("agg")
    single_metric = add_batches(ClusteringScore("SSEI"))
    multi_metric = ClusteringScore(["CHI", "ARI"])
    figure, ax = single_metric.plot()
    assert ax.figure is figure and ax.get_ylabel() == "SSEI"
    assert float(ax.lines[0].get_ydata()[0]) == pytest.approx(EXPECTED_SSE)
    ax = multi_metric.plot([multi_metric(*batch) for batch in BATCHES])[1]
    assert [(line.get_label(), len(line.get_ydata())) for line in ax.lines] == [("CHI", 3), ("ARI", 3)]
    assert len(add_batches(score_collection(["CHI", "ARI"])).plot()) == 2
    plt.close("all")


@pytest.mark.parametrize("name", ["cluster_perplexity", "ARI"])
@pytest.mark.parametrize(
    ("preds", "target", "options"),
    [
        (Y_PRED, Y_TRUE, {}),
        (Y_PRED.tolist(), Y_TRUE.tolist(), {}),
        (Y_PRED[:, None], Y_TRUE, {}),
        (xcm.Soft(torch.eye(4)[Y_PRED]), Y_TRUE, {}),
        (Y_PRED.view(2, 60), Y_TRUE.view(2, 60), {"batch_dims": 1}),
    ],
    ids=["tensors", "lists", "column", "soft", "batch"],
)
def test_two_labelings_are_not_interpreted_as_features_and_labels(name, preds, target, options):
    for call in (
        ClusteringScore(name, **options),
        xcm.Accumulator(name, **options).update,
        lambda *labelings: xcm.evaluate(*labelings, metrics=name, **options),
    ):
        with pytest.raises(ValueError, match=r"y_pred=.*y_true="):
            call(preds, target)


@pytest.mark.parametrize("features", [X, X[:, :1]])
def test_label_metric_ignores_features(features):
    assert ClusteringScore("cluster_perplexity")(features, y_pred=Y_PRED) == xcm.cluster_perplexity(Y_PRED)
