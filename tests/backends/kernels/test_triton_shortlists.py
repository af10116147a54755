"""The Triton form of `find_shortlists`: on a GPU if there is one, else in Triton's interpreter."""

from dataclasses import replace
from importlib import import_module
from itertools import cycle

import numpy as np
import pytest
import torch

from tests.support.device_cost import Cost
from tests.support.kernels import TRITON_DEVICE, get_triton_backend
from tests.support.shortlists import DISTANCES, check_shortlists, make_hard_inputs
from xp_cluster_metrics.backends.kernels.self_test import matches_portable_form
from xp_cluster_metrics.backends.operations.shortlists import find_shortlists

pytestmark = pytest.mark.triton
HARD_INPUTS = make_hard_inputs(gallery_count=250, query_count=4)


@pytest.fixture
def triton_backend():
    return get_triton_backend()


@pytest.fixture
def launchers():
    return import_module("xp_cluster_metrics.backends.kernels.triton.shortlists")


def make_normal(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape)).float().to(TRITON_DEVICE)


def test_self_test(triton_backend, launchers):
    assert matches_portable_form(triton_backend, find_shortlists, launchers.find_shortlists)


# The interpreter is slow, so most inputs are tested with one distance.
@pytest.mark.parametrize(
    ("name", "distance"),
    sorted({*zip(HARD_INPUTS, cycle(DISTANCES)), ("outlier", "inner_product"), ("zero_rows", "cosine")}),
)
def test_hard_inputs(triton_backend, name, distance):
    queries, gallery, must_certify = HARD_INPUTS[name]
    is_certified = check_shortlists(
        triton_backend, queries.to(TRITON_DEVICE), gallery.to(TRITON_DEVICE), 3, distance
    )
    assert is_certified.all() or not must_certify


@pytest.mark.parametrize("distance", DISTANCES)
def test_float16_stage_certifies_ordinary_data(triton_backend, distance):
    x = make_normal(400, 12) + 3
    assert check_shortlists(replace(triton_backend, can_sync=False), x[:4], x, 5, distance).all()


@pytest.mark.parametrize("distance", DISTANCES)
def test_bounds_hold_where_float16_misorders_the_rows(triton_backend, distance):
    x = make_normal(250, 12)
    x = x[torch.arange(250) % 3] + 2e-3 * x
    assert not check_shortlists(replace(triton_backend, can_sync=False), x[:6], x, 3, distance).all()


def test_bounds_cover_rows_that_a_group_evicts(triton_backend, monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda count, generator, **options: torch.arange(count, **options))
    x = make_normal(384, 8)
    x[[1, 256, 257]] = x[0] + 0.01 * x[1:4]  # with row 0, these are all the rows of the first group
    assert not check_shortlists(replace(triton_backend, can_sync=False), x[:1], x, 4, "sqeuclidean").any()
    assert check_shortlists(triton_backend, x[:1], x, 4, "sqeuclidean").all()


@pytest.mark.parametrize(
    ("query_count", "gallery_count", "k"), [(3, 1, 1), (3, 19, 4), (130, 18, 1), (2, 300, 150)]
)
def test_small_galleries_and_chunks(triton_backend, query_count, gallery_count, k):
    x = make_normal(query_count + gallery_count, 3)
    backend = replace(triton_backend, working_memory=4096)
    assert check_shortlists(backend, x[:query_count], x[query_count:], k, "sqeuclidean").all()


@pytest.mark.parametrize(
    ("query_count", "gallery_count", "max_launches", "max_bytes"),
    [(20000, 20000, 48, 0.7), (4000, 16000, 48, 1.2)],
)
def test_device_cost(
    triton_backend, launchers, monkeypatch, query_count, gallery_count, max_launches, max_bytes
):
    """A kernel isn't run, but counted as one launch that touches each of its arrays once."""

    def count_launch(kernel, grid, *arguments, **constants):
        cost.launches.append(kernel.__name__)
        cost.bytes += sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))

    monkeypatch.setattr(launchers, "launch_kernel", count_launch)
    generator = torch.Generator()  # the meta device has none
    monkeypatch.setattr(torch, "Generator", lambda device: generator)
    gallery = torch.empty(gallery_count, 128, device="meta")
    backend = replace(triton_backend, device=gallery.device, can_sync=False)
    with Cost() as cost:
        find_shortlists(backend, gallery[:query_count], gallery, 10, "sqeuclidean")
    assert len(cost.launches) <= max_launches
    assert cost.bytes <= max_bytes * query_count * gallery_count
