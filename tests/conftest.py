"""Fixtures that several test directories share. The backend fixtures are in the root `conftest.py`."""

import pytest

from xp_cluster_metrics.statistics.pairwise.distance_function import DistanceFunction


@pytest.fixture
def tile_calls(monkeypatch):
    """A list that gains one entry per call of `DistanceFunction.compute_tile`."""
    calls, compute_tile = [], DistanceFunction.compute_tile
    monkeypatch.setattr(
        DistanceFunction,
        "compute_tile",
        lambda *args, **kwargs: calls.append(1) or compute_tile(*args, **kwargs),
    )
    return calls
