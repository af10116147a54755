"""`Accumulator.update` on the portable device path: budgets, accuracy and graph replay."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import xp_cluster_metrics as xcm
from tests.support.device_cost import (
    Cost,
    make_meta_inputs,
    pad_segments_at_any_size,
    use_portable_device_path,
)
from tests.support.helpers import compute_score_or_none, corrupt_labels, make_blobs, to_floats
from xp_cluster_metrics.torchmetrics import ClusteringScore


@pytest.mark.parametrize("n_clusters", [2, 10, 100])
def test_update_is_within_launch_and_atomic_budgets(n_clusters):
    batch = make_meta_inputs(4096, 128)
    accumulator = xcm.Accumulator(["CHI", "NMIS", "ARS"], n_clusters=n_clusters, n_classes=100)
    accumulator.update(*batch)
    with Cost() as cost:
        accumulator.update(*batch)
    assert not cost.syncs and len(cost.launches) <= 30 and cost.max_atomics_per_element <= 64


@pytest.mark.parametrize("row_count", [4096, 4099])
@pytest.mark.parametrize("name", ["CHI", "sd_scatter_index"])
@use_portable_device_path()
def test_privatized_copies_limit_atomic_contention(name, row_count):
    (X, labels), accumulator = make_blobs(row_count, 5, 2), xcm.Accumulator(name, n_clusters=2)
    batch = torch.tensor(X, dtype=torch.float32), torch.tensor(labels)
    with Cost() as cost:
        accumulator.update(*batch)
        actual = compute_score_or_none(name, *batch, n_clusters=2), float(accumulator.compute()[name])
    assert cost.max_atomics_per_element <= 65
    assert actual == pytest.approx([compute_score_or_none(name, X.astype(np.float32), labels)] * 2, rel=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pad_segments_at_any_size()
@use_portable_device_path()
def test_updates_stay_accurate_under_drift(dtype):
    X, y_pred = make_blobs(600, 3, 5)
    X = (1e3 * X + 1e7 + np.arange(600)[:, None] ** 2).astype(dtype)
    y_pred[:100] %= 2
    inputs, metrics = (X, y_pred, corrupt_labels(y_pred)), ["CHI", "sd_scatter_index", "ARS"]
    accumulator = xcm.Accumulator(metrics, n_clusters=7, n_classes=3)
    for row_indices in np.split(np.arange(600), 12):
        accumulator.update(*(torch.tensor(x[row_indices]) for x in inputs))
    assert to_floats(accumulator.compute()) == pytest.approx(xcm.evaluate(*inputs, metrics=metrics), rel=1e-9)


@pytest.mark.parametrize(
    ("dtype", "row_count"),
    [(np.float64, 2048), (np.float64, 32_768), (np.float32, 2**17), (np.float32, 10**6)],
)
@pytest.mark.parametrize("outlier_index", [0, -1])
@use_portable_device_path(working_memory=2**30)
def test_outlier_as_anchor_does_not_reduce_accuracy(dtype, row_count, outlier_index):
    """All other rows are equal, so the rounding errors of their sum have the same sign and accumulate."""
    X = np.full((row_count, 1), 0.1 if dtype == np.float64 else 0.00368, dtype)
    X[outlier_index] = 7.3
    expected = (float(X[outlier_index, 0]) - float(X[1, 0])) ** 2 * (1 - 1 / row_count)
    batch = torch.tensor(X), torch.zeros(row_count, dtype=torch.int64)
    accumulator = xcm.Accumulator("SSEI", n_clusters=2)
    accumulator.update(*batch)
    actual = float(accumulator.compute()["SSEI"]), compute_score_or_none("SSEI", *batch, n_clusters=2)
    assert actual == pytest.approx((expected, expected), rel=1e-9 if dtype == np.float64 else 3e-6)


class GraphEmulation(TorchDispatchMode):
    """Records operators, and replays them on the same input and output tensors, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, outputs))
        return outputs

    @torch.inference_mode()
    def replay(self):
        for op, args, kwargs, recorded_outputs in self.calls:
            outputs = op(*args, **kwargs)
            if not (op.is_view or op._schema.is_mutable):
                for target, source in zip(tree_leaves(recorded_outputs), tree_leaves(outputs), strict=True):
                    target.copy_(source)


def make_batch(seed):
    X, labels = make_blobs(seed=seed)
    return [torch.tensor(x) for x in (X, labels, corrupt_labels(labels))]


@pytest.mark.parametrize("accumulator_class", [xcm.Accumulator, ClusteringScore])
@pytest.mark.parametrize("metrics", [["CHI", "ARS"], ["DRI"]])
@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pad_segments_at_any_size()
@use_portable_device_path()
def test_recorded_update_replays_after_reset(accumulator_class, metrics):
    def assert_state_matches(*inputs):
        expected = to_floats(xcm.evaluate(*inputs, metrics=metrics))
        assert to_floats(accumulator.compute()) == pytest.approx(expected)

    batches = [make_batch(seed) for seed in range(3)]
    static_inputs = [x.clone() for x in batches[0]]
    accumulator = accumulator_class(metrics, n_clusters=4, n_classes=3)
    with torch.inference_mode():
        accumulator.update(*static_inputs)
    with GraphEmulation() as graph:
        accumulator.update(*static_inputs)
    for batch in batches[1:]:
        accumulator.reset()
        accumulator.to(static_inputs[0])
        with pytest.raises(ValueError, match="no rows"):
            accumulator.compute()
        torch._foreach_copy_(static_inputs, batch)
        graph.replay()
        assert_state_matches(*batch)

    accumulator.reset()
    accumulator.update(*batches[0])
    graph.replay()
    assert_state_matches(*(torch.cat(parts) for parts in zip(batches[0], batches[2], strict=True)))

    two_feature_batch = batches[0][0][:, :2], *batches[0][1:]
    accumulator.reset()
    accumulator.update(*two_feature_batch)
    assert_state_matches(*two_feature_batch)


def test_parent_module_moves_the_state_to_a_device():
    metric = ClusteringScore(["CHI", "ARS"], n_clusters=4, n_classes=4)
    X, labels = map(torch.tensor, make_blobs())
    metric.update(X, labels, labels)
    torch.nn.Sequential(metric).to("meta")
    assert metric.metric_state["moments.anchors"].is_meta and metric.compute()["ARS"].is_meta
    with pytest.raises(ValueError, match="compute_on_cpu"):
        ClusteringScore("CHI", compute_on_cpu=True)
