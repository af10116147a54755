"""Nearest-neighbor shortlists: exact distances to a few gallery rows, and a lower bound for all others."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..arrays import Array, split_into_slices
from ..backend import Backend
from . import product_search
from .operation import FLOAT32_TOLERANCE, FLOAT64_TOLERANCE, SelfTestCase, operation
from .search_frame import Candidates, Points, SearchDistance, SearchFrame, compute_bounds, make_search_frame


class Shortlists(NamedTuple):
    """A query's first k entries are its k nearest rows if `distances[:, k - 1] < bounds`."""

    distances: Array
    """(Q, m) in `float_dtype`, sorted by distance and then by index."""
    indices: Array
    """(Q, m): distinct gallery rows."""
    bounds: Array
    """(Q,): a lower bound on the distance of every row that is not listed; inf if all are listed."""


class SearchSteps(NamedTuple):
    """The steps that a kernel replaces. `product_search` has their portable forms."""

    compute_row_factors: Callable[[Backend, Array], Array]
    select_candidates: Callable[[Backend, SearchFrame, Points, Points, int, bool], Candidates]
    measure_pairs: Callable[[Backend, Points, Points, Array, SearchDistance], Array]


def search_in_stages(
    backend: Backend,
    steps: SearchSteps,
    queries: Array,
    gallery: Array,
    k: int,
    count: int,
    distance: SearchDistance,
) -> Shortlists:
    """Return shortlists of `count` rows. Queries that the first stage doesn't certify repeat in float64."""
    xp, (query_count, n_features), gallery_count = backend.xp, queries.shape, gallery.shape[0]
    count = min(count, gallery_count)
    if not query_count or not count:
        indices = backend.zeros(query_count, count, dtype=backend.int_dtype)
        return Shortlists(backend.zeros(query_count, count), indices, backend.full((query_count,), xp.inf))
    query_points = Points(
        queries, None if distance == "sqeuclidean" else steps.compute_row_factors(backend, queries)
    )
    gallery_points = Points(gallery, None)
    if distance == "cosine":
        factors = query_points.factors if queries is gallery else steps.compute_row_factors(backend, gallery)
        gallery_points = Points(gallery, factors)

    def measure_and_sort(points: Points, ascending_indices: Array, bounds: Array) -> Shortlists:
        points = points if distance == "cosine" else Points(points.values, None)
        distances = steps.measure_pairs(backend, points, gallery_points, ascending_indices, distance)
        order = backend.astype(xp.argsort(distances, axis=1, stable=True), backend.int_dtype)
        indices = backend.astype(backend.take_along_rows(ascending_indices, order), backend.int_dtype)
        return Shortlists(backend.take_along_rows(distances, order), indices, bounds)

    if count == gallery_count:
        indices = xp.broadcast_to(backend.arange(count), (query_count, count))
        return measure_and_sort(query_points, indices, backend.full((query_count,), xp.inf))
    frame = make_search_frame(backend, gallery_points, distance)

    def run_stage(points: Points, use_float64: bool) -> Shortlists:
        candidates = steps.select_candidates(backend, frame, points, gallery_points, count, use_float64)
        bounds = compute_bounds(backend, frame, points, candidates)
        return measure_and_sort(points, xp.sort(candidates.indices, axis=1, stable=False), bounds)

    use_float64 = backend.has_float64 and not backend.has_float32_products()
    result = run_stage(query_points, use_float64)
    if use_float64 or not backend.has_float64 or not backend.can_sync:
        return result
    # No precision certifies a query whose ties extend to the end of its shortlist.
    kth_distances = result.distances[:, k - 1]
    uncertified = backend.flatnonzero(
        (kth_distances >= result.bounds) & (kth_distances < result.distances[:, -1])
    )
    if uncertified.shape[0]:
        for index_slice in split_into_slices(uncertified.shape[0], backend.get_chunk_size(n_features)):
            indices = uncertified[index_slice]
            refined = run_stage(query_points.take(backend, indices), True)
            result = Shortlists(
                *(backend.put(old, indices, new) for old, new in zip(result, refined, strict=True))
            )
    return result


def _get_certified_prefix(k: int, result: Shortlists) -> tuple[Array, ...]:
    """The length of a shortlist and the value of its bound differ between forms."""
    return result.distances[:, :k], result.indices[:, :k], result.distances[:, k - 1] < result.bounds


def _make_shortlist_cases(backend: Backend) -> Iterator[SelfTestCase]:
    k, random = 3, np.random.default_rng(0)
    tolerance = FLOAT64_TOLERANCE if backend.has_float64 else FLOAT32_TOLERANCE
    gallery = random.normal(size=(300, 70))
    if backend.can_sync and backend.has_float64:  # only the second stage separates these rows
        gallery[:40] = gallery[0] + 1e-2 * gallery[40:80]
    gallery[100], gallery[101] = gallery[299], 0
    queries = gallery[[1, 2, 100, 150, 200]] + 1e-3 * random.normal(size=(5, 70))
    for distance, offset in (("sqeuclidean", 100), ("cosine", 0), ("inner_product", 1)):
        arrays = (backend.asarray(x + offset, backend.xp.float32) for x in (queries, gallery))
        yield SelfTestCase((*arrays, k, distance), tolerance, partial(_get_certified_prefix, k))


_PORTABLE_STEPS = SearchSteps(
    product_search.compute_row_factors, product_search.select_candidates, product_search.measure_pairs
)


@operation(_make_shortlist_cases)
def find_shortlists(
    backend: Backend, queries: Array, gallery: Array, k: int, distance: SearchDistance
) -> Shortlists:
    """Return more than `k` >= 1 gallery rows near each query, or the whole gallery if it has no more.

    `queries` (Q, D) and `gallery` (G, D) are dense, finite and detached, with any real dtypes and strides.
    "cosine" is half the squared distance between the unit vectors, and 1 if either row is a zero vector.
    "inner_product" is the negative product. This syncs once, if `backend.can_sync`.
    """
    return search_in_stages(backend, _PORTABLE_STEPS, queries, gallery, k, k + 4 + k // 4, distance)
