"""The portable form of `find_shortlists`."""

from dataclasses import replace

import array_api_strict
import numpy as np
import pytest
import torch

from tests.support.device_cost import Cost
from tests.support.shortlists import DISTANCES, check_shortlists, make_hard_inputs
from xp_cluster_metrics.backends import get_backend
from xp_cluster_metrics.backends.operations.shortlists import find_shortlists

HARD_INPUTS = make_hard_inputs()


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_inputs(name, distance):
    queries, gallery, must_certify = HARD_INPUTS[name]
    backend = get_backend(gallery)
    assert check_shortlists(backend, queries, gallery, 3, distance).all() or not must_certify
    check_shortlists(replace(backend, can_sync=False), queries, gallery, 3, distance)  # the first stage alone


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("device", ["numpy", "device1", "no_float64"])
def test_other_libraries(device, distance):
    for name in ("tight_clusters", "offset", "zero_rows", "uint8"):
        arrays = [x.numpy() for x in HARD_INPUTS[name][:2]]
        if device != "numpy":
            arrays = [array_api_strict.asarray(x, device=array_api_strict.Device(device)) for x in arrays]
        is_certified = check_shortlists(get_backend(arrays[0]), *arrays, 3, distance)
        assert is_certified.all() or name != "uint8"


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize(("gallery_count", "k"), [(1, 1), (3, 5), (8, 4), (10, 4), (90, 3), (90, 50)])
def test_small_galleries_and_chunks(gallery_count, k, distance):
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(gallery_count, 5)))
    backend = replace(get_backend(x), working_memory=7000)
    assert check_shortlists(backend, x, x, k, distance).all()


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_cosine_normalizes_extreme_float64_rows(scale):
    x = np.random.default_rng(0).normal(size=(60, 5)) * scale
    assert check_shortlists(get_backend(x), x, x, 3, "cosine").all()


def test_no_queries():
    x = torch.zeros(50, 4)
    distances, indices, bounds = find_shortlists(get_backend(x), x[:0], x, 3, "cosine")
    assert len(distances) == len(indices) == len(bounds) == 0


@pytest.mark.parametrize(
    ("query_count", "gallery_count", "max_launches", "max_bytes"),
    [(20000, 20000, 90, 14), (4000, 16000, 60, 17)],
)
def test_device_cost(query_count, gallery_count, max_launches, max_bytes):
    gallery = torch.empty(gallery_count, 128, device="meta")
    with Cost() as cost:
        find_shortlists(get_backend(gallery), gallery[:query_count], gallery, 10, "sqeuclidean")
    assert len(cost.launches) <= max_launches
    assert cost.bytes <= max_bytes * query_count * gallery_count
