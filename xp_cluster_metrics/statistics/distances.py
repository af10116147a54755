"""Squared Euclidean distances by a matrix product. Pairs that cancel in it are recomputed by differences."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..backends import Backend
from ..backends.arrays import Array, detach, get_sample_stride, is_symbolic, split_into_slices
from ..backends.operations.distances import (
    TRUSTED_FLOAT32,
    TRUSTED_FLOAT64,
    center_with_norms,
    compute_squares_by_product,
)
from ..backends.operations.ranges import compute_max_abs
from ..data.data import Partition


class SplitFactors(NamedTuple):
    """The right operands of two matrix products whose sum is the squared distances.

    Each coordinate is split into high and low bits. The product of the high parts is exact, so only the
    product that involves the low parts is rounded.
    """

    quantum: Array
    """The high parts are integer multiples of this power of two."""
    high: Array
    low: Array
    max_error: Array
    """A bound on the rounding error of a squared distance."""


class Points(NamedTuple):
    """One operand of a distance computation, in the forms for differences and for matrix products."""

    stored: Array
    correction: Array | None
    """Added to `stored`, for centroids, which have more digits than one float holds."""
    centered: Array
    """The points minus a nearby origin, which must be the same for both operands of a product."""
    squared_norms: Array
    """The squared norms of the centered points."""
    split: SplitFactors | None = None

    def _map_arrays(self, function: Callable[[Array], Array]) -> "Points":
        """Apply `function` to each array that has a row per point. The result has no `split`."""
        arrays = self.stored, self.correction, self.centered, self.squared_norms
        return Points(*(None if x is None else function(x) for x in arrays))

    def slice_rows(self, row_slice: slice) -> "Points":
        return self._map_arrays(lambda x: x[row_slice, ...])

    def flatten_batch(self, backend: Backend) -> "Points":
        """Return the points with the batch axis merged into the row axis."""
        return self._map_arrays(lambda x: backend.xp.reshape(x, (-1, *x.shape[2:])))

    def detach(self) -> "Points":
        split = self.split and SplitFactors._make(map(detach, self.split))
        return self._map_arrays(detach)._replace(split=split)


def select_sample_origin(partition: Partition) -> Array:
    """Return a point near the mean of the rows. Only an evenly spaced sample of them is gathered."""
    backend, row_count = partition.backend, partition.n_rows
    sample = partition.select_rows(backend.arange(0, row_count, get_sample_stride(row_count)))
    return backend.select_origin(sample.gather_values())


def center_points(
    backend: Backend, origin: Array, stored: Array, correction: Array | None = None, dtype: Any = None
) -> Points:
    """Return `Points` centered on `origin`. Without `correction`, they are then rounded to `dtype`."""
    if correction is None:
        return Points(stored, None, *center_with_norms(backend, stored, origin, dtype or backend.float_dtype))
    centered = backend.subtract_origin(stored, origin)
    centered += correction
    return Points(stored, correction, centered, backend.compute_squared_norms(centered))


def compute_paired_distances(
    backend: Backend, a: Points, b: Points, a_indices: Array, b_indices: Array
) -> Array:
    """Return the squared distance from `a[a_indices[i]]` to `b[b_indices[i]]` for each i, by differences."""
    take, astype = backend.take, backend.astype
    differences = astype(take(a.stored, a_indices)) - astype(take(b.stored, b_indices))
    if b.correction is not None:
        a_correction = 0.0 if a.correction is None else take(a.correction, a_indices)
        differences += a_correction - take(b.correction, b_indices)
    return backend.compute_squared_norms(differences)


def compute_distances_from_differences(backend: Backend, a: Points, b: Points) -> Array:
    """Return the squared distances between all pairs; per item, if the points have a batch axis."""
    differences = a.stored[..., None, :] - b.stored[..., None, :, :]
    if b.correction is not None:
        b_correction = b.correction[..., None, :, :]
        differences = differences + (
            -b_correction if a.correction is None else a.correction[..., None, :] - b_correction
        )
    return backend.compute_squared_norms(differences)


def _split_high_low(backend: Backend, x: Array, quantum: Array) -> tuple[Array, ...]:
    """Return the high and low parts of `x`, their terms of the squared norm, and a column of ones."""
    xp, high = backend.xp, backend.xp.round(detach(x) / quantum) * quantum
    low = x - high
    high_norms = backend.compute_squared_norms(high)[:, None]
    low_norms = xp.sum((x + high) * low, axis=1, keepdims=True)
    return high, low, high_norms, low_norms, xp.ones_like(high_norms)


def should_split(backend: Backend, stored: Array, query_count: int) -> bool:
    """Return whether distances from `query_count` points to the points `stored` need `SplitFactors`.

    Finding the pairs that cancel in a product needs a sync. Without syncs, a split avoids the cancellation,
    unless the input is small enough for differences.
    """
    if backend.can_sync or stored.ndim == 3 or not backend.has_float64:
        return False
    return is_symbolic(query_count) or query_count * math.prod(stored.shape) > backend.get_chunk_size(16)


def split_for_products(
    backend: Backend, points: Points, query_count: int, max_abs: Array | None = None
) -> Points:
    """Return `points` prepared as the right operand of distances from `query_count` points.

    Products with centered coordinates up to `max_abs` don't cancel. By default it covers all `points`.
    """
    if not should_split(backend, points.stored, query_count):
        return points
    xp, n_features = backend.xp, points.stored.shape[-1]
    max_abs = compute_max_abs(backend, points.centered) if max_abs is None else max_abs
    max_abs = backend.replace_zeros_with_one(max_abs)
    high_bit_count = (52 - math.log2(4 * n_features)) // 2
    quantum = 2.0 ** (xp.ceil(xp.log2(max_abs)) - high_bit_count)
    high, low, high_norms, low_norms, ones = _split_high_low(backend, points.centered, quantum)
    high_factor = xp.concat([high, ones, high_norms], axis=1)
    low_factor = xp.concat([low, points.centered, ones, low_norms], axis=1)
    max_error = n_features * backend.eps * max_abs * quantum
    return points._replace(split=SplitFactors(quantum, high_factor, low_factor, max_error))


def _compute_split_product_distances(backend: Backend, a: Points, b: SplitFactors) -> Array:
    xp = backend.xp
    high, low, high_norms, low_norms, ones = _split_high_low(backend, a.centered, b.quantum)
    exact_terms = xp.concat([-2 * high, high_norms, ones], axis=1) @ b.high.T
    return xp.abs(exact_terms + xp.concat([-2 * high, -2 * low, low_norms, ones], axis=1) @ b.low.T)


def count_elements_per_row(backend: Backend, points: Points, n_features: int) -> int:
    """Return the temporary elements per query row, to compute distances to `points` and select among them."""
    point_count = points.stored.shape[-2]
    if backend.can_sync:
        return point_count + n_features
    return point_count * n_features if points.split is None else point_count + 2 * n_features


def compute_product_distances(
    backend: Backend, a: Points, b: Points, diagonal: int | None, min_ratio: float = TRUSTED_FLOAT64
) -> tuple[Array, Array, Array]:
    """Return the squared distances, a threshold per row, and whether any distance is below its threshold.

    Below the threshold too many digits have canceled. In float64 it is `min_ratio` times the squared norm.
    """
    thresholds = detach(a.squared_norms) * (
        TRUSTED_FLOAT32 if a.squared_norms.dtype == backend.xp.float32 else min_ratio
    )
    squares, has_cancellation = compute_squares_by_product(
        backend, a.centered, b.centered, a.squared_norms, b.squared_norms, thresholds, diagonal
    )
    return squares, thresholds, has_cancellation


def _recompute_in_float64(backend: Backend, a: Points, b: Points, diagonal: int | None) -> Array:
    origin = backend.astype(a.stored[0, :] if a.correction is None else (a.stored + a.correction)[0, :])
    a, b = (center_points(backend, origin, backend.astype(x.stored), x.correction) for x in (a, b))
    return compute_squared_distances(backend, a, b, diagonal)


def compute_squared_distances(
    backend: Backend, a: Points, b: Points, diagonal: int | None = None, min_ratio: float = TRUSTED_FLOAT64
) -> Array:
    """Return the squared distances from each point of `a` to each point of `b`.

    If `diagonal` is not None, entry (i, i + diagonal) pairs a point with itself, and is set to infinity.
    """
    xp = backend.xp
    if b.stored.ndim == 3:  # batch items are small enough for differences
        squares = compute_distances_from_differences(backend, a, b)
        if diagonal is None:
            return squares
        return xp.where(backend.eye(squares.shape[-1]) > 0, math.inf, squares)
    if not backend.can_sync:
        if b.split is None:
            squares = compute_distances_from_differences(backend, a, b)
        else:
            squares = _compute_split_product_distances(backend, a, b.split)
        return squares if diagonal is None else backend.fill_diagonal(squares, math.inf, diagonal)
    squares, thresholds, has_cancellation = compute_product_distances(backend, a, b, diagonal, min_ratio)
    return correct_cancellation(backend, a, b, diagonal, squares, thresholds) if has_cancellation else squares


def correct_cancellation(
    backend: Backend, a: Points, b: Points, diagonal: int | None, squares: Array, thresholds: Array
) -> Array:
    """Recompute the `squares` that are below their row's threshold. There must be at least one."""
    xp = backend.xp
    is_low_precision = a.squared_norms.dtype != backend.float_dtype
    flat_indices = backend.flatnonzero(detach(squares) < thresholds[:, None])
    pair_count, (row_count, column_count) = flat_indices.shape[0], squares.shape
    if is_low_precision and pair_count * 64 > row_count * column_count:
        return _recompute_in_float64(backend, a, b, diagonal)

    def recompute_pairs(pair_slice: slice) -> Array:
        indices = flat_indices[pair_slice]
        return compute_paired_distances(backend, a, b, indices // column_count, indices % column_count)

    chunk_size = backend.get_chunk_size(backend.count_stored_per_row(b.stored))
    exact = xp.concat([recompute_pairs(x) for x in split_into_slices(pair_count, chunk_size)])
    if is_low_precision and bool(xp.any((exact > 0) & (exact < 2.0**-100))):  # near float32 underflow
        return _recompute_in_float64(backend, a, b, diagonal)
    squares = backend.put(xp.reshape(squares, (-1,)), flat_indices, backend.astype(exact, squares.dtype))
    return xp.reshape(squares, (row_count, column_count))
