"""The matrix of distances between centroids, and its per-cluster reductions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..arrays import Array, detach
from ..backend import Backend
from .cluster_totals import compute_squared_rounding_errors
from .moments import CentralMoments, make_moments
from .operation import SelfTestCase, make_uniform, operation


class Separation(NamedTuple):
    """Per cluster, reductions over the other non-empty clusters."""

    nearest: Array
    """The smallest squared distance: 0 if it is within the rounding error, infinite for an empty cluster."""
    farthest: Array
    """The largest squared distance, or 0 for an empty cluster."""
    distance_sums: Array
    overlap: Array
    """The largest (r_i + r_j) / d_ij: mean radii over centroid distance."""
    nearest_cluster: Array
    farthest_cluster: Array
    overlap_cluster: Array
    overlap_factor: Array
    """1 / d_ij for j in `overlap_cluster`, or 0 if that distance is zero or doesn't exist."""


def _make_separation_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for counts, n_features in (([2.0, 0, 5] * 23, 19), ([0.0, 4], 1)):
        moments = make_moments(backend, counts, 0, n_features)
        yield SelfTestCase((moments, make_uniform(backend, len(counts))))


@operation(_make_separation_cases)
def reduce_centroid_pairs(backend: Backend, moments: CentralMoments, radius_sums: Array) -> Separation:
    """Reduce the exact distances between all pairs of centroids. Unlike a kernel, this stores K²·D values."""
    xp, (counts, anchors, offsets, _) = backend.xp, moments
    squares = backend.compute_squared_norms((anchors[:, None, :] - anchors) + (offsets[:, None, :] - offsets))
    is_pair = (counts[:, None] > 0) & (counts > 0) & (backend.eye(counts.shape[0]) == 0)
    squares = xp.where(is_pair, squares, 0.0)
    distances, radii = backend.sqrt(squares), radius_sums / backend.replace_zeros_with_one(counts)
    factors = xp.where(squares > 0, 1 / backend.replace_zeros_with_one(distances), 0.0)
    candidates = xp.where(is_pair, squares, math.inf), squares, (radii[:, None] + radii) * factors
    other_clusters = [
        backend.astype(select(detach(x), axis=1), backend.int_dtype)
        for select, x in zip((xp.argmin, xp.argmax, xp.argmax), candidates, strict=True)
    ]
    nearest, farthest, overlap = map(backend.gather_per_row, candidates, other_clusters)
    nearest = xp.where(nearest <= 2 * compute_squared_rounding_errors(backend, moments), 0.0, nearest)
    overlap_factor = backend.gather_per_row(factors, other_clusters[-1])
    return Separation._make(
        [nearest, farthest, xp.sum(distances, axis=1), overlap, *other_clusters, overlap_factor]
    )
