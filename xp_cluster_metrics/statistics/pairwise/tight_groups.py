"""Groups of nearly equal points, as in a collapsed embedding. A matrix product cancels within each group."""

from collections.abc import Callable

from ...backends import Backend
from ...backends.arrays import Array, ceil_divide, to_host
from ...backends.operations.distances import TRUSTED_FLOAT64
from ...data.data import Partition
from ..distances import center_points, compute_product_distances

_MAX_GROUP_COUNT = 64  # with more groups, there are few enough close pairs to recompute them individually
_MIN_PAIRS_PER_GROUP = 1024  # fewer pairs don't amortize the calls of a separate product


def sample_rows(partition: Partition, sample_size: int) -> Partition:
    """Return at most `sample_size` evenly spaced rows, and no more than fit in one chunk."""
    backend = partition.backend
    sample_size = min(sample_size, backend.get_chunk_size(backend.count_stored_per_row(partition.X)))
    return partition.select_rows(
        backend.arange(0, partition.n_rows, ceil_divide(partition.n_rows, sample_size))
    )


def has_tight_groups(partition: Partition) -> bool:
    """Return whether a float64 product cancels for many pairs in a sample of the rows."""
    backend, values = partition.backend, sample_rows(partition, 128).gather_values()
    points = center_points(backend, backend.select_origin(values), values)
    squares, _, _ = compute_product_distances(backend, points, points, 0)
    is_close = squares <= 4 * TRUSTED_FLOAT64 * points.squared_norms[:, None]
    return int(backend.xp.count_nonzero(is_close)) * _MAX_GROUP_COUNT > values.shape[0] ** 2


def recompute_tight_groups(
    backend: Backend, squares: Array, thresholds: Array, compute_submatrix: Callable[[Array, Array], Array]
) -> tuple[Array, Array | None]:
    """Recompute the large groups of `squares` that are below their row's threshold.

    `compute_submatrix(row_indices, column_indices)` must center the points on those rows. Return the
    squares, and the thresholds of the entries that are still inaccurate, or None if there are none.
    """
    xp, (row_count, column_count) = backend.xp, squares.shape
    is_close = squares < thresholds[:, None]
    if int(xp.count_nonzero(is_close)) * _MAX_GROUP_COUNT < row_count * column_count:
        return squares, thresholds
    # The rows of a group have the same first close column, which is their pivot.
    is_pending = xp.any(is_close, axis=1)
    pivots = backend.astype(xp.argmax(backend.astype(is_close, xp.int8), axis=1), backend.int_dtype)
    pivots = xp.where(is_pending, pivots, column_count)
    group_sizes = backend.segment_count(pivots, column_count + 1)[:-1]
    min_size = max(row_count / _MAX_GROUP_COUNT, (_MIN_PAIRS_PER_GROUP * row_count / column_count) ** 0.5)
    flat_squares = xp.reshape(squares, (-1,))
    for pivot in to_host(backend.flatnonzero(group_sizes > int(min_size))).tolist():
        is_member = pivots == pivot
        row_indices = backend.flatnonzero(is_member)
        column_indices = backend.flatnonzero(xp.any(backend.take(is_close, row_indices), axis=0))
        submatrix = backend.astype(compute_submatrix(row_indices, column_indices), squares.dtype)
        flat_indices = xp.reshape(row_indices[:, None] * column_count + column_indices, (-1,))
        flat_squares = backend.put(flat_squares, flat_indices, xp.reshape(submatrix, (-1,)))
        is_pending = is_pending & ~is_member
    remaining_thresholds = xp.where(is_pending, thresholds, 0.0) if bool(xp.any(is_pending)) else None
    return xp.reshape(flat_squares, squares.shape), remaining_thresholds
