"""Sums, extremes and segments by cluster code."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..arrays import Array, is_symbolic
from ..backend import Backend, Extreme
from .operation import SelfTestCase, make_codes, make_uniform, operation

PRIVATIZED_COPY_COUNT = 32


def get_privatized_copy_count(backend: Backend, row_count: int, n_clusters: int) -> int:
    """Return how many copies of the sums to add rows to. On a device, atomics to one address serialize."""
    is_contended = not (backend.on_cpu or is_symbolic(row_count)) and row_count >= 64 * n_clusters
    return PRIVATIZED_COPY_COUNT if is_contended else 1


def _make_privatized_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for row_count in (64, 67):
        yield SelfTestCase((make_uniform(backend, row_count, 3), make_codes(backend, 5, row_count), 6, 4))


@operation(_make_privatized_cases)
def sum_with_privatized_copies(
    backend: Backend, values: Array, codes: Array, n_clusters: int, copy_count: int
) -> Array:
    """Return `segment_sum` of a matrix, through `copy_count` partial sums per cluster."""
    flat_indices = backend.ravel_indices(backend.arange(codes.shape[0]) % copy_count, codes, n_clusters)
    sums = backend.segment_sum(values, flat_indices, copy_count * n_clusters)
    return backend.xp.sum(backend.xp.reshape(sums, (copy_count, n_clusters, -1)), axis=0)


def sum_rows_by_cluster(backend: Backend, values: Array, codes: Array, n_clusters: int) -> Array:
    """Return `segment_sum` of unsorted rows, without contention on a device."""
    copy_count = 1 if values.shape[1] == 1 else get_privatized_copy_count(backend, codes.shape[0], n_clusters)
    if copy_count == 1:
        return backend.segment_sum(values, codes, n_clusters)
    return sum_with_privatized_copies(backend, values, codes, n_clusters, copy_count)


def sum_columns_by_cluster(
    backend: Backend, values: Array, codes: Array, n_clusters: int, weights: Array | None
) -> Array:
    """Return, for each row of `values`, the weighted sum of each cluster's columns: (rows, n_clusters)."""
    weights = None if weights is None else backend.astype(weights, values.dtype)[:, None]
    if n_clusters == 1 and weights is None and backend.is_accelerator:
        return backend.xp.sum(values, axis=1, keepdims=True, dtype=values.dtype)
    if n_clusters > 64:  # up to here, a product with a one-hot matrix is faster
        return backend.segment_sum(values.T if weights is None else values.T * weights, codes, n_clusters).T
    one_hot = backend.astype(codes[:, None] == backend.arange(n_clusters), values.dtype)
    return backend.matmul(values, one_hot if weights is None else one_hot * weights)


def _make_extreme_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for extreme in ("min", "max"):
        yield SelfTestCase((make_uniform(backend, 4, 11), backend.arange(11) // 5, 3, extreme))


@operation(_make_extreme_cases)
def reduce_column_extremes(
    backend: Backend, values: Array, codes: Array, n_clusters: int, extreme: Extreme
) -> Array:
    """Return, for each row, the extreme of each cluster's columns. `codes` is sorted and has every code."""
    xp, row_count = backend.xp, values.shape[0]
    if n_clusters == 1:
        return getattr(xp, extreme)(values, axis=1, keepdims=True)
    flat_indices = xp.reshape(backend.arange(row_count)[:, None] * n_clusters + codes, (-1,))
    identity = xp.inf if extreme == "min" else 0.0
    flat = backend.segment_extreme(
        xp.reshape(values, (-1,)), flat_indices, row_count * n_clusters, extreme, identity
    )
    return xp.reshape(flat, (row_count, n_clusters))


def _make_cluster_row_cases(backend: Backend) -> Iterator[SelfTestCase]:
    codes = make_codes(backend, 5, 3000)
    yield SelfTestCase((codes, 6), 0, lambda indices: backend.take(codes, indices))


@operation(_make_cluster_row_cases)
def find_cluster_rows(backend: Backend, codes: Array, n_clusters: int) -> Array:
    """Return the index of any one row of each cluster. An unused code gets the last row."""
    indices, last_index = backend.arange(codes.shape[0]), codes.shape[0] - 1
    if backend.on_cpu or not backend.supports_in_place or backend.is_under_transform:
        return backend.segment_extreme(indices, codes, n_clusters, "min", last_index)
    # Unlike atomics, plain writes to one address don't serialize.
    return backend.put(backend.full((n_clusters,), last_index, backend.int_dtype), codes, indices)


def _make_membership_cases(backend: Backend) -> Iterator[SelfTestCase]:
    codes = make_codes(backend, 20, 2, 30) + backend.arange(2)[:, None] * 20
    yield SelfTestCase((codes, make_uniform(backend, 2, 30), 40), canonicalize=lambda x: x @ backend.eye(30))


@operation(_make_membership_cases)
def make_membership_matrix(backend: Backend, codes: Array, weights: Array, n_clusters: int) -> Any:
    """Return an (n_clusters, rows) matrix of each row's weight at its code, for stacked labelings."""
    xp, row_count = backend.xp, codes.shape[1]
    flat_indices = xp.reshape(codes * row_count + backend.arange(row_count), (-1,))
    flat = backend.segment_sum(xp.reshape(weights, (-1,)), flat_indices, n_clusters * row_count)
    return xp.reshape(flat, (n_clusters, row_count))


class Segments(NamedTuple):
    """Rows sorted by cluster and cut into segments of one cluster each."""

    order: Array
    """The indices of the rows, sorted by cluster."""
    clusters: Array
    starts: Array
    """Where each segment begins in `order`."""
    stops: Array


def make_segments(
    backend: Backend, codes: Array, n_clusters: int, max_length: int, *, avoid_sync: bool = False
) -> Segments:
    """Return segments of at most `max_length` rows. Without a sync, spare empty segments follow them."""
    xp, row_count, order = backend.xp, codes.shape[0], backend.argsort_codes(codes, n_clusters)
    sorted_codes = backend.take(codes, order)
    bounds = backend.astype(xp.searchsorted(sorted_codes, backend.arange(n_clusters + 1)), backend.int_dtype)
    segment_counts = (bounds[1:] - bounds[:-1] + (max_length - 1)) // max_length
    segment_stops = xp.cumulative_sum(segment_counts, dtype=backend.int_dtype)
    if backend.can_sync and not avoid_sync:
        indices = backend.arange(int(segment_stops[-1]))
    else:
        spare_count = n_clusters if is_symbolic(row_count) else min(n_clusters, row_count)
        indices = backend.arange(row_count // max_length + spare_count)
    clusters = backend.astype(xp.searchsorted(segment_stops, indices, side="right"), backend.int_dtype)
    clusters = xp.where(clusters < n_clusters, clusters, n_clusters - 1)
    offsets = bounds[:-1] - (segment_stops - segment_counts) * max_length
    starts = backend.take(offsets, clusters) + indices * max_length
    return Segments(
        order, clusters, starts, xp.minimum(starts + max_length, backend.take(bounds[1:], clusters))
    )
