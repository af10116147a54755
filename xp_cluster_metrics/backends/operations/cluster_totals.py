"""Reductions of the per-cluster moments to totals over all clusters."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..arrays import FLOAT64_EPS, Array, detach
from ..backend import Backend
from .moments import CentralMoments, make_moments
from .operation import SelfTestCase, make_uniform, operation

MAX_SUMMED_ROWS = 2.0**32
"""Rounding errors grow with the number of rows. A larger count is taken to come from large weights."""


class ClusterTotals(NamedTuple):
    total_weight: Array
    within_squares: Array
    nonempty_count: Array | None = None
    """The result of `count_nonempty_clusters`, if a kernel computed it as a by-product."""
    is_finite: Array | None = None
    """The result of `are_totals_finite`, likewise."""


def count_nonempty_clusters(backend: Backend, counts: Array) -> Array:
    """Return the number of clusters with a positive weight, as a float."""
    return backend.xp.sum(backend.astype(counts > 0), axis=-1)


def are_totals_finite(totals: ClusterTotals) -> Array:
    """Return whether the moments show no NaN or infinity in X."""
    if totals.is_finite is not None:
        return totals.is_finite
    return (totals.within_squares < math.inf) | (totals.total_weight == 0)


def _make_total_cases(backend: Backend) -> Iterator[SelfTestCase]:
    def make_case(counts: Array, squares: Array) -> SelfTestCase:
        def fill_optional_totals(totals: ClusterTotals) -> ClusterTotals:
            if totals.nonempty_count is None:
                totals = totals._replace(nonempty_count=count_nonempty_clusters(backend, counts))
            return totals._replace(is_finite=are_totals_finite(totals))

        return SelfTestCase((counts, squares), canonicalize=fill_optional_totals)

    for counts in ([3.0, 0, 0.5], [0.0, 1, 2] * 700):
        moments = make_moments(backend, counts, 0)
        yield make_case(moments.counts, moments.squares)
    yield make_case(moments.counts, moments.squares[:, :1] + math.inf)


@operation(_make_total_cases, has_gradient=False)
def sum_cluster_totals(backend: Backend, counts: Array, squares: Array) -> ClusterTotals:
    return ClusterTotals(backend.xp.sum(counts, axis=-1), backend.xp.sum(squares, axis=(-2, -1)))


def compute_squared_rounding_errors(backend: Backend, moments: CentralMoments) -> Array:
    """Return a bound on each centroid's squared rounding error. A squared distance within it counts as 0."""
    squares = detach(moments.squares)
    cluster_sse = squares[..., 0] if squares.shape[-1] == 1 else backend.xp.sum(squares, axis=-1)
    squared_offsets = backend.compute_squared_norms(detach(moments.offsets))
    mean_squares = cluster_sse / backend.replace_zeros_with_one(moments.counts) + squared_offsets
    return (4 * FLOAT64_EPS) ** 2 * backend.clip(moments.counts, 1.0, MAX_SUMMED_ROWS) * mean_squares


def zero_if_rounding_error(backend: Backend, between_squares: Array, moments: CentralMoments) -> Array:
    threshold = backend.xp.sum(moments.counts * compute_squared_rounding_errors(backend, moments), axis=-1)
    return backend.xp.where(between_squares <= threshold, 0.0, between_squares)


def _make_between_cases(backend: Backend) -> Iterator[SelfTestCase]:
    moments = make_moments(backend, [0.0, 1, 2] * 30, 0, n_features=131)
    for scale in (1.0, 1e-13, 1e-16):
        yield SelfTestCase((moments, scale * make_uniform(backend, 90, 131)))


@operation(_make_between_cases)
def compute_between_squares(backend: Backend, moments: CentralMoments, centered: Array) -> Array:
    """Return SSB from the `centered` centroids, or 0 if it is within their rounding error."""
    between_squares = backend.xp.sum(moments.counts * backend.compute_squared_norms(centered), axis=-1)
    return zero_if_rounding_error(backend, between_squares, moments)
