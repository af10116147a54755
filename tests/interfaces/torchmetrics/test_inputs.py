"""How the torchmetrics classes and functions read `(preds, target)` and `(data, labels)`."""

import inspect

import numpy as np
import pytest
import torch
import torchmetrics.clustering as reference_classes
import torchmetrics.functional.clustering as reference
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import one_hot
from torchmetrics.functional.classification import multiclass_confusion_matrix

import xp_cluster_metrics as xcm
import xp_cluster_metrics.torchmetrics as xtm
from tests.support.device_cost import Cost, use_portable_device_path
from tests.support.helpers import corrupt_labels, make_blobs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant")

X, PREDS = map(torch.tensor, make_blobs(120, 3, 5))
TARGET = torch.tensor(corrupt_labels(PREDS.numpy(), n_classes=5))
SCORES = torch.rand(120, 5, generator=torch.Generator().manual_seed(0)) + one_hot(PREDS)
ONE_HOT_PAIRS = {
    "integers": (one_hot(PREDS), one_hot(TARGET)),
    "floats": (one_hot(PREDS).float(), one_hot(TARGET).float()),
    "booleans": (one_hot(PREDS).bool(), one_hot(TARGET).bool()),
    "channels first": tuple(one_hot(y.view(2, 6, 10)).movedim(-1, 1) for y in (PREDS, TARGET)),
    "channels last": tuple(one_hot(y.view(2, 6, 10)) for y in (PREDS, TARGET)),
    "inferred class count": (one_hot(PREDS % 3), one_hot(TARGET % 3)),
    "thresholded scores": ((SCORES > 0.7).long(), one_hot(TARGET)),
}


def compute_reference_accuracy(preds, target):
    """torchmetrics' own function needs `torch_linear_assignment`, so SciPy matches its confusion matrix."""
    matrix = multiclass_confusion_matrix(preds, target, num_classes=5).numpy()
    return matrix[linear_sum_assignment(matrix, maximize=True)].sum() / matrix.sum()


def make_invalid_scores(value):
    scores = SCORES.clone()
    scores[7, slice(None) if value == -np.inf else 2] = value
    return scores


@pytest.mark.parametrize("name", reference.__all__)
def test_functions_have_the_signatures_of_torchmetrics(name):
    def get_parameters(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.default, parameter.kind) for parameter in parameters]

    assert name in xtm.__all__ and get_parameters(xtm) == get_parameters(reference)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [(name, ()) for name in reference.__all__ if name != "cluster_accuracy"]
    + [
        ("v_measure_score", (3.0,)),
        ("normalized_mutual_info_score", ("max",)),
        ("adjusted_mutual_info_score", ("min",)),
    ],
)
def test_functions_have_the_values_of_torchmetrics(name, arguments):
    reads_data = "data" in inspect.signature(getattr(reference, name)).parameters
    batch = (X, PREDS) if reads_data else (PREDS // 2, TARGET)
    expected = getattr(reference, name)(*batch, *arguments).item()
    for inputs in (batch, [tensor.numpy() for tensor in batch]):
        actual = getattr(xtm, name)(*inputs, *arguments)
        assert torch.is_tensor(actual) and actual.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["calinski_harabasz_score", "davies_bouldin_score"])
def test_functions_have_a_gradient(name):
    features = X.clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: getattr(xtm, name)(x, PREDS), features, fast_mode=True)


def test_functions_reject_unsupported_options():
    with pytest.raises(ValueError, match="only p=2"):
        xtm.dunn_index(X, PREDS, p=1)
    with pytest.raises(ValueError, match="num_classes"):
        xtm.cluster_accuracy(PREDS, TARGET, 0)


@pytest.mark.parametrize(
    ("preds", "target"),
    [
        (PREDS, TARGET),
        (SCORES, TARGET),
        (SCORES.masked_fill(SCORES < 0.5, -np.inf), TARGET),
        (SCORES.view(4, 30, 5).movedim(-1, 1), TARGET.view(4, 30)),
        (PREDS.view(24, 5), TARGET.view(24, 5)),
        (PREDS.view(24, 5) % 2, TARGET.view(24, 5) % 2),
    ],
    ids=["labels", "scores", "masked logits", "mask scores", "masks of width C", "binary masks of width C"],
)
@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
def test_cluster_accuracy_matches_torchmetrics(preds, target, convert):
    metric, batch = xtm.ClusterAccuracy(5), (convert(preds), convert(target))
    actual = [metric(*batch), metric.compute(), xtm.cluster_accuracy(*batch, 5)]
    assert list(map(float, actual)) == pytest.approx([compute_reference_accuracy(preds, target)] * 3)


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray, torch.Tensor.tolist])
@pytest.mark.parametrize("name", ONE_HOT_PAIRS)
def test_cluster_accuracy_rejects_one_hot_labels(name, convert):
    metric = xtm.ClusterAccuracy(5)
    for call in (metric, metric.update, lambda *batch: xtm.cluster_accuracy(*batch, 5)):
        with pytest.raises(ValueError, match="one-hot"):
            call(*map(convert, ONE_HOT_PAIRS[name]))


def test_one_hot_labels_with_a_padded_sample_raise():
    padded = one_hot(PREDS) * (torch.arange(120) > 0)[:, None]
    with pytest.raises(ValueError, match="one-hot"):
        xtm.ClusterAccuracy(5)(padded, padded)


def test_explicit_batch_dims_pools_masks_that_look_one_hot():
    preds, target = ONE_HOT_PAIRS["integers"]
    actual = xtm.ClusterAccuracy(5, batch_dims=0)(preds, target)
    assert actual.item() == pytest.approx(compute_reference_accuracy(preds, target))


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_cluster_accuracy_rejects_scores_without_a_maximum(value):
    metric = xtm.ClusterAccuracy(5)
    expected = metric(SCORES, TARGET)
    for call in (metric, metric.update, lambda *batch: xtm.cluster_accuracy(*batch, 5)):
        with pytest.raises(ValueError, match="NaN"):
            call(make_invalid_scores(value), TARGET)
    assert metric.compute() == expected


def test_cluster_accuracy_allows_nan_scores_for_ignored_samples():
    target = TARGET.index_fill(0, torch.tensor(7), 255)
    actual = xtm.ClusterAccuracy(5, ignore_index=255)(make_invalid_scores(np.nan), target)
    assert actual == xcm.clustering_accuracy(target, PREDS, ignore_index=255)


@pytest.mark.parametrize("noise_label", [None, -1, 5])
@pytest.mark.parametrize(
    "batch", [(make_invalid_scores(np.nan), TARGET), *ONE_HOT_PAIRS.values()], ids=["NaN", *ONE_HOT_PAIRS]
)
@use_portable_device_path(working_memory=None)
def test_invalid_input_gives_nan_without_a_sync(batch, noise_label):
    metric = xtm.ClusterAccuracy(5, noise_label=noise_label)
    with Cost() as cost:
        metric.update(SCORES, TARGET)
        metric.update(PREDS.view(24, 5), TARGET.view(24, 5))
    assert not cost.syncs and metric.compute() == xcm.clustering_accuracy(TARGET, PREDS)
    with Cost() as cost:
        metric.update(*batch)
    assert not cost.syncs and metric.compute().isnan()


LABEL_CLASSES = [
    name
    for name in reference_classes.__all__
    if "preds" in inspect.signature(getattr(reference_classes, name).update).parameters
]


@pytest.mark.parametrize("name", LABEL_CLASSES)
def test_label_classes_reject_inputs_that_are_not_labels(name):
    metric = getattr(xtm, name)(*([5] if name == "ClusterAccuracy" else []))
    for batch in [
        ONE_HOT_PAIRS["integers"],
        (one_hot(PREDS), TARGET),
        (PREDS, one_hot(TARGET)),
        (SCORES, one_hot(TARGET)),
        (SCORES[:, :4], TARGET),
        (SCORES[:, 0], TARGET),
        (torch.full((120,), np.nan), TARGET),
        (PREDS.view(2, 60), TARGET.view(60, 2)),
    ]:
        with pytest.raises(ValueError):
            metric.update(*batch)
