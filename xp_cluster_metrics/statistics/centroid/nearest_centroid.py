"""For each point, the centroid with the smallest sort key, such as the nearest one, and its distance.

The centroid is selected from a detached matrix product, so autograd stores only one difference per point.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ...backends import Backend
from ...backends.arrays import Array
from ..distances import Points, compute_paired_distances

# Without syncs the product can't be checked for cancellation, so recompute this many distances per point.
_CANDIDATE_COUNT = 4

SortKey = Callable[[Array, Array], Array]
"""Maps squared distances of shape (points, centroids), and those centroids' indices, to keys to minimize."""


def get_squares(squares: Array, _indices: Array) -> Array:
    """The `SortKey` that selects the nearest centroid."""
    return squares


class BestCentroids(NamedTuple):
    squared_distances: Array
    indices: Array
    """In a batch, they index the centroids of all items, with the batch axis flattened."""


def find_best_centroids(
    backend: Backend,
    points: Points,
    centroids: Points,
    squares: Array,
    key: SortKey = get_squares,
    zero_tolerance: float = 0.0,
) -> BestCentroids:
    """Return the centroid with the smallest `key` for each point.

    `squares` holds detached squared distances, with infinity for excluded centroids. In a batch they must be
    exact. A returned distance is NaN if all candidates are within the rounding error of the matrix product,
    because the best centroid may then not be a candidate. A squared distance up to `zero_tolerance` is kept.
    """
    xp, point_shape, centroid_count = backend.xp, squares.shape[:-1], squares.shape[-1]
    centroid_indices = backend.arange(math.prod(centroids.stored.shape[:-1]))
    keys = key(squares, xp.reshape(centroid_indices, (*point_shape[:-1], 1, -1)))
    if squares.ndim == 3:
        best_columns = backend.astype(xp.argmin(keys, axis=-1), backend.int_dtype)
        point_indices = backend.arange(math.prod(point_shape))
        flat_indices = best_columns + xp.reshape(point_indices, point_shape) * centroid_count
        best_squares = backend.take_flat(squares, flat_indices)
        best_indices = best_columns + centroid_indices[::centroid_count, None]
        if backend.is_differentiable:
            flat_points, flat_centroids = points.flatten_batch(backend), centroids.flatten_batch(backend)
            exact = compute_paired_distances(
                backend, flat_points, flat_centroids, point_indices, xp.reshape(best_indices, (-1,))
            )
            best_squares = xp.where(best_squares < xp.inf, xp.reshape(exact, point_shape), xp.inf)
        return BestCentroids(best_squares, best_indices)

    def recompute_squares(points: Points, centroids: Points, candidates: Array) -> Array:
        is_allowed = backend.take_along_rows(squares, candidates) < xp.inf
        point_indices = xp.broadcast_to(backend.arange(candidates.shape[0])[:, None], candidates.shape)
        exact = compute_paired_distances(
            backend, points, centroids, xp.reshape(point_indices, (-1,)), xp.reshape(candidates, (-1,))
        )
        return xp.where(is_allowed, xp.reshape(exact, candidates.shape), xp.inf)

    if centroids.split is None:
        best_indices = backend.astype(xp.argmin(keys, axis=1), backend.int_dtype)
        best_squares = backend.astype(backend.gather_per_row(squares, best_indices))
    else:
        candidates = backend.find_smallest_k(keys, min(_CANDIDATE_COUNT, centroid_count))
        exact = recompute_squares(points.detach(), centroids.detach(), candidates)
        best_columns = backend.astype(xp.argmin(key(exact, candidates), axis=1), backend.int_dtype)
        best_squares = backend.gather_per_row(exact, best_columns)
        best_indices = backend.gather_per_row(candidates, best_columns)
        is_exact = (xp.max(exact, axis=1) > 1e3 * centroids.split.max_error) | (
            best_squares <= zero_tolerance
        )
        best_squares = xp.where(is_exact, best_squares, xp.nan)
    if backend.is_differentiable:
        differentiable_squares = recompute_squares(points, centroids, best_indices[:, None])[:, 0]
        best_squares = xp.where(xp.isnan(best_squares), best_squares, differentiable_squares)
    return BestCentroids(best_squares, best_indices)
