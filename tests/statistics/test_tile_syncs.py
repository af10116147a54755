"""The number of host syncs of a pairwise metric doesn't grow with the number of tiles."""

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import Cost
from tests.support.helpers import compute_score_or_none, make_blobs
from xp_cluster_metrics.statistics.pairwise import tiles


@pytest.fixture
def host_copies(monkeypatch):
    """The tensors that are converted to NumPy. On a device, each conversion is a sync."""
    tensors, to_numpy = [], torch.Tensor.numpy
    monkeypatch.setattr(
        torch.Tensor, "numpy", lambda x, **options: tensors.append(x) or to_numpy(x, **options)
    )
    return tensors


@pytest.mark.parametrize(
    ("name", "n_features", "max_bytes_per_pair"),
    [("SI", 32, 33), ("SI", 2, 70), ("SI", 6, 120), ("DI", 32, 40)],
)
def test_sweep_is_within_sync_and_traffic_budgets(host_copies, name, n_features, max_bytes_per_pair):
    X, labels = make_blobs(6000, n_features, 4, separation=0.5)
    with xcm.config(kernels="portable", working_memory=2**23), Cost() as cost:
        actual = compute_score_or_none(name, torch.tensor(X, dtype=torch.float32), torch.tensor(labels))
    assert len(cost.syncs) + len(host_copies) <= 30 and cost.bytes <= max_bytes_per_pair * 6000**2 / 2
    assert actual == pytest.approx(compute_score_or_none(name, X.astype(np.float32), labels), rel=1e-5)


@pytest.mark.parametrize("working_memory", [None, 2**17], ids=["one sweep", "several sweeps"])
@pytest.mark.parametrize("name", ["DBCV", "c_index", "tau_index"])
def test_metric_that_finishes_on_the_host_does_not_sync_per_tile(
    host_copies, tile_calls, monkeypatch, name, working_memory
):
    X, labels = make_blobs(240, 8, 2, separation=0.5)
    expected = compute_score_or_none(name, X, labels)
    tile_calls.clear()
    monkeypatch.setattr(tiles, "get_tile_element_count", lambda *_: 8**2)
    with xcm.config(kernels="portable", working_memory=working_memory), Cost() as cost:
        actual = compute_score_or_none(name, torch.tensor(X), torch.tensor(labels))
    mask_selection_count = cost.launches.count("aten.index.Tensor")  # its output shape needs a sync
    sync_count = len(host_copies) + len(cost.syncs) + mask_selection_count
    assert sync_count <= 0.3 * len(tile_calls) and len(tile_calls) > 400
    assert actual == pytest.approx(expected, rel=1e-9)
