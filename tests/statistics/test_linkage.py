"""The asymptotic cost of the linkages between clusters."""

import array_api_strict
import numpy as np
import pytest

from tests.support.helpers import compute_score_or_none, make_blobs


@pytest.mark.parametrize("between", [2, 6])
@pytest.mark.parametrize("cluster_size", [2, 12])
def test_portable_linkage_cost_is_quadratic(monkeypatch, between, cluster_size):
    """The cost is the total element count of all the arrays that array-api-strict creates."""
    array_class = type(array_api_strict.asarray(0))
    element_counts, create_array = [], array_class._new

    def record_allocation(x, *args, **kwargs):
        element_counts.append(np.size(x))
        return create_array(x, *args, **kwargs)

    monkeypatch.setattr(array_class, "_new", staticmethod(record_allocation))

    def count_allocated_elements(row_count):
        features, labels = make_blobs(row_count, 2, row_count // cluster_size)
        element_counts.clear()
        actual = compute_score_or_none(
            "generalized_dunn_index", *map(array_api_strict.asarray, (features, labels)), between=between
        )
        assert actual == pytest.approx(
            compute_score_or_none("generalized_dunn_index", features, labels, between=between)
        )
        return sum(element_counts)

    assert count_allocated_elements(144) < 1.6 * 4**2 * count_allocated_elements(36)
