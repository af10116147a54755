"""Budgets of the portable device path: memory traffic, launches, atomics and saved tensors."""

import pytest

from tests.support.device_cost import Cost, make_meta_inputs, measure_saved_bytes
from tests.support.helpers import call_metric

CENTROID_DISTANCE_METRICS = [
    "XBI",
    "HI",
    "DBI",
    "pbm_index",
    "wemmert_gancarski_index",
    "sd_separation_index",
]


@pytest.mark.parametrize(
    ("name", "row_count", "n_features", "max_passes", "max_launches"),
    [("CHI", 10**7, 128, 8, 400), ("DBI", 10**7, 128, 15, 800), ("DRI", 10**6, 768, 16, 600)],
)
def test_passes_over_features_are_within_budget(name, row_count, n_features, max_passes, max_launches):
    X, labels, _ = make_meta_inputs(row_count, n_features)
    with Cost() as cost:
        call_metric(name, X, labels, n_clusters=1000)
    assert not cost.syncs and cost.bytes <= max_passes * X.nbytes and len(cost.launches) <= max_launches
    assert cost.atomics <= X.numel() / 50


@pytest.mark.parametrize("name", ["ARS", "NMIS"])
def test_passes_over_labels_are_within_budget(name):
    _, y_pred, y_true = make_meta_inputs(10**8, 1)
    with Cost() as cost:
        call_metric(name, y_true, y_pred, n_clusters=100, n_classes=100)
    assert not cost.syncs and cost.bytes <= 6 * 2 * y_pred.nbytes


@pytest.mark.parametrize(
    ("name", "n_clusters"), [("DBI", 1024), ("wemmert_gancarski_index", 1024), ("XBI", 4096)]
)
def test_memory_saved_for_backward_is_within_budget(name, n_clusters):
    X, labels, _ = make_meta_inputs(4096, 256)
    saved_bytes = measure_saved_bytes(
        lambda: call_metric(name, X.requires_grad_(), labels, n_clusters=n_clusters)
    )
    assert saved_bytes <= 1e8


@pytest.mark.parametrize("name", CENTROID_DISTANCE_METRICS)
def test_distances_between_many_centroids_use_matrix_products(name):
    with Cost() as cost:
        call_metric(name, *make_meta_inputs(20_000, 768)[:2], n_clusters=16_384)
    assert len(cost.launches) <= 4000 and cost.bytes <= 1e11


@pytest.mark.parametrize("name", ["MSEI", "DBI"])
def test_backward_memory_traffic_is_linear_in_the_row_count(name):
    pass_counts = []
    for row_count in (10**6, 10**7):
        X, labels, _ = make_meta_inputs(row_count, 128)
        with Cost() as cost:
            call_metric(name, X.requires_grad_(), labels, n_clusters=100).backward()
        pass_counts.append(cost.bytes / X.nbytes)
    assert pass_counts[1] < 1.1 * pass_counts[0]
