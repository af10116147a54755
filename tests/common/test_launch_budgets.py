"""The launches and host syncs of training-size calls with Triton's kernels, and the bytes of large calls."""

import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import count_interpreted_cost, make_meta_inputs, measure_cost_with_kernels
from tests.support.helpers import corrupt_labels, make_blobs
from tests.support.kernels import to_triton_device

pytestmark = pytest.mark.triton
FORWARD_BUDGETS = {"MSEI": 12, "CHI": 20, "DBI": 28, "LDRI": 45, "ARI": 24, "NMI": 30}


@pytest.mark.parametrize(("name", "budget"), FORWARD_BUDGETS.items())
@pytest.mark.parametrize("n_features", [128, 256])
def test_forward(name, budget, n_features):
    X, y_pred, y_true = make_meta_inputs(4096, n_features)
    cost = measure_cost_with_kernels(
        lambda: xcm.evaluate(X, y_pred, y_true, metrics=name, n_clusters=100, n_classes=100)
    )
    assert len(cost.launches) <= budget and not cost.syncs


@pytest.mark.parametrize("label_count", [200, 1000])
@pytest.mark.parametrize(("name", "budget"), [("ARI", 26), ("NMI", 21)])
def test_tables_with_more_cells_than_rows(name, budget, label_count):
    _, y_pred, y_true = make_meta_inputs(4096, 1)
    options = {"metrics": name, "n_clusters": label_count, "n_classes": label_count}
    cost = measure_cost_with_kernels(lambda: xcm.evaluate(y_pred=y_pred, y_true=y_true, **options))
    assert len(cost.launches) <= budget and not cost.syncs


def test_without_n_clusters_all_metrics_share_two_syncs():
    X, y_pred = make_blobs(40, 3, 4)
    inputs = to_triton_device(X.astype("float32"), y_pred, corrupt_labels(y_pred))
    cost = count_interpreted_cost(lambda: xcm.evaluate(*inputs, metrics=list(FORWARD_BUDGETS)))
    assert len(cost.syncs) == 2 and len(cost.launches) <= sum(FORWARD_BUDGETS.values())


@pytest.mark.parametrize(
    ("name", "budget"), [("MSEI", 23), ("CHI", 46), ("DBI", 60), ("LDRI", 70), ("SI", 70)]
)
def test_forward_and_backward(name, budget):
    X, labels = make_blobs(40, 3, 4)
    X, labels = to_triton_device(X.astype("float32"), labels)
    X.requires_grad_()
    cost = count_interpreted_cost(
        lambda: torch.autograd.grad(xcm.evaluate(X, labels, metrics=name, n_clusters=4)[name], X)
    )
    assert len(cost.launches) <= budget and not cost.syncs


def test_det_ratio_update():
    X, labels, _ = make_meta_inputs(4096, 128)
    accumulator = xcm.Accumulator(["MSEI", "DRI"], n_clusters=100)
    costs = [measure_cost_with_kernels(lambda: accumulator.update(X, labels)) for _ in range(2)]
    assert len(costs[1].launches) <= 20 and not costs[1].syncs


@pytest.mark.parametrize(("name", "max_read_count"), [("MSEI", 1.5), ("CHI", 1.5), ("DBI", 3), ("LDRI", 6)])
def test_bytes_of_a_large_call(name, max_read_count):
    X, labels, _ = make_meta_inputs(1_281_167, 768)
    cost = measure_cost_with_kernels(lambda: xcm.evaluate(X, labels, metrics=name, n_clusters=1000))
    assert cost.bytes <= max_read_count * X.nbytes and not cost.syncs


@pytest.mark.parametrize("name", ["DBI", "LDRI"])
def test_bytes_of_a_large_loss(name):
    X, labels, _ = make_meta_inputs(1_000_000, 128)
    X.requires_grad_()
    cost = measure_cost_with_kernels(
        lambda: torch.autograd.grad(xcm.evaluate(X, labels, metrics=name, n_clusters=1000)[name], X)
    )
    assert cost.bytes <= 11 * X.nbytes and not cost.syncs
