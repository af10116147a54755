"""Checkpoints of modules that contain metrics. See also `support/torchmetrics_rank_checks.py`."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

import xp_cluster_metrics as xcm
from tests.support.helpers import corrupt_labels, make_blobs, to_floats
from xp_cluster_metrics.torchmetrics import ClusteringScore

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

METRIC_NAMES = ["CHI", "DRI", "NMI", "SI"]
X, PREDS = map(torch.tensor, make_blobs(90, 3, 4))
TARGET = torch.tensor(corrupt_labels(PREDS.numpy()))


def make_model(indices=None, *, persistent=True):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), ClusteringScore(METRIC_NAMES, keep_rows=True))
    model[1].persistent(persistent)
    if indices is not None:
        model[1].update(X[indices], PREDS[indices], TARGET[indices])
    return model


def assert_state_has_first_samples(model, sample_count):
    model[1].update(X[sample_count:], PREDS[sample_count:], TARGET[sample_count:])
    expected = xcm.evaluate(X, PREDS, TARGET, metrics=METRIC_NAMES)
    assert to_floats(model[1].compute()) == pytest.approx(to_floats(expected), rel=1e-9)


@pytest.mark.parametrize("saved_count", [0, 50])
@pytest.mark.parametrize("previous_indices", [None, PREDS < 2], ids=["fresh", "used"])
def test_dcp_replaces_the_whole_state(saved_count, previous_indices, tmp_path):
    dcp.save({"model": make_model(slice(saved_count))}, checkpoint_id=tmp_path)
    restored = make_model(previous_indices)
    dcp.load({"model": restored}, checkpoint_id=tmp_path)
    assert_state_has_first_samples(restored, saved_count)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: torch.compile(model, backend="eager")])
@pytest.mark.parametrize("options", [{}, {"cpu_offload": True}, {"full_state_dict": True}], ids=str)
def test_dcp_with_get_model_state_dict(wrap, options, tmp_path):
    options, restored = StateDictOptions(**options), make_model()
    dcp.save(get_model_state_dict(wrap(make_model(slice(50))), options=options), checkpoint_id=tmp_path)
    state = get_model_state_dict(wrap(restored), options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(wrap(restored), state, options=options)
    assert_state_has_first_samples(restored, 50)


def test_a_metric_that_is_not_persistent_adds_no_key():
    model = make_model(slice(50))
    model[1].persistent(False)
    compiled = torch.compile(model, backend="eager")
    state = get_model_state_dict(compiled)
    assert set(state) == {"0.weight", "0.bias"}
    set_model_state_dict(compiled, state)
    assert_state_has_first_samples(model, 50)


def test_a_checkpoint_without_the_metric_leaves_its_state():
    model = make_model(slice(50))
    model.load_state_dict(make_model(persistent=False).state_dict())
    assert_state_has_first_samples(model, 50)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("is_legacy", [False, True])
def test_torch_save_round_trip(is_legacy, persistent):
    model = make_model(slice(50))
    restored = make_model(PREDS < 2, persistent=persistent)
    file = io.BytesIO()
    legacy_state = model[0].state_dict(prefix="0.") | {"1.accumulator": model[1].accumulator.state_dict()}
    torch.save(legacy_state if is_legacy else model.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_state_has_first_samples(restored, 50)


def test_checkpoint_of_other_metrics_is_rejected():
    model = make_model(slice(50))
    other = torch.nn.Sequential(torch.nn.Linear(3, 3), ClusteringScore("ARI"))
    other[1].persistent(True)
    with pytest.raises(ValueError, match="metrics="):
        model.load_state_dict(other.state_dict())
    assert_state_has_first_samples(model, 50)
