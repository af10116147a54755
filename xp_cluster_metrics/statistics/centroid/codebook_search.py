"""The index of each row's nearest centroid in a codebook.

If syncs are allowed, a float32 matrix product decides the rows for which its error bound proves the result.
The other rows are searched by distances that have the accuracy of `float_dtype`.
"""

from collections.abc import Callable
from typing import Any

from ...backends.arrays import Array, detach, get_dtype_kind, is_symbolic, split_into_slices
from ...backends.operations.ranges import compute_max_abs
from ...data.data import Partition
from ..distances import (
    center_points,
    compute_squared_distances,
    count_elements_per_row,
    select_sample_origin,
    should_split,
    split_for_products,
)
from .nearest_centroid import find_best_centroids

_MIN_FLOAT32_PRODUCTS = 2**20  # below this N * K * D, a float32 pass costs more than it saves
_MAX_FLOAT32_SQUARE = 2.0**100  # squares within this factor of 1 neither overflow nor underflow in float32
_UNDECIDED = -1


def find_nearest_centroids(partition: Partition, centroids: Array) -> Array:
    """Return an index in [0, K) for each row. `centroids` is (K, D), or (items, K, D) for a batch."""
    backend = partition.backend
    if backend.is_differentiable:
        if backend.supports_custom_vjp(partition.X):
            element_count = partition.n_rows * partition.n_features
            partition = partition.detach(partition.select_detached_backend(element_count))
        partition = partition.replace(X=detach(partition.X))
        centroids = partition.backend.asarray(detach(centroids))
    search_centroids = _search_items if centroids.ndim == 3 else _search_rows
    with partition.backend.enter_compute_context():
        indices = search_centroids(partition, partition.backend.astype(centroids))
    return backend.asarray(indices, backend.int_dtype)


def _search_items(partition: Partition, centroids: Array) -> Array:
    xp, item_count = partition.backend.xp, centroids.shape[0]
    rows_per_item = partition.n_rows // item_count
    item_partitions = (
        partition.select_rows(slice(i * rows_per_item, (i + 1) * rows_per_item)) for i in range(item_count)
    )
    return xp.concat([_search_rows(item, centroids[i, ...]) for i, item in enumerate(item_partitions)])


def _select_split_range(partition: Partition, centroids: Array) -> tuple[Array, Array]:
    """Return an origin, and the `max_abs` for `split_for_products`.

    Both disregard centroids far beyond the rows, such as diverged codes, whose products can't cancel.
    """
    backend, xp = partition.backend, partition.backend.xp
    row_bound, centroid_bound = 2 * partition.compute_magnitude(), compute_max_abs(backend, centroids)
    bound = xp.where(row_bound < centroid_bound, row_bound, centroid_bound)  # a dropped row may hold NaN
    clipped = xp.minimum(xp.maximum(centroids, -bound), bound)
    origin = backend.select_origin(clipped)
    return origin, compute_max_abs(backend, clipped - origin)


def _search_rows(partition: Partition, centroids: Array) -> Array:
    backend = partition.backend
    if should_split(backend, centroids, partition.n_rows):
        return _search_exactly(partition, centroids, *_select_split_range(partition, centroids))
    if not backend.can_sync:
        return _search_exactly(partition, centroids, backend.select_origin(centroids))
    origin = select_sample_origin(partition)
    origin = backend.xp.where(backend.xp.isfinite(origin), origin, 0.0)
    is_small = partition.n_rows * partition.n_features * centroids.shape[0] < _MIN_FLOAT32_PRODUCTS
    if is_small or backend.rounds_to_tf32() or not backend.has_float32_products():
        return _search_exactly(partition, centroids, origin)
    indices = _search_in_float32(partition, centroids, origin)
    undecided_indices = backend.flatnonzero(indices == _UNDECIDED)
    if not undecided_indices.shape[0]:
        return indices
    exact_indices = _search_exactly(partition.select_rows(undecided_indices), centroids, origin)
    return backend.put(indices, undecided_indices, exact_indices)


def _map_row_chunks(
    partition: Partition, function: Callable[[Array], Array], elements_per_row: Any, cache_count: int = 1
) -> Array:
    """Return the concatenated results of `function` on the floating-point values of each chunk of rows."""
    backend = partition.backend

    def process_chunk(chunk: Partition) -> Array:
        values = chunk.gather_stored_rows()
        return function(values if get_dtype_kind(values) == "f" else backend.astype(values))

    chunk_size = backend.get_chunk_size(elements_per_row, cache_count)
    if is_symbolic(partition.n_rows) or partition.n_rows <= chunk_size:
        return process_chunk(partition)
    results = backend.map_chunks(
        lambda row_slice: process_chunk(partition.select_rows(row_slice)),
        split_into_slices(partition.n_rows, chunk_size),
        chunk_size * elements_per_row // cache_count,
    )
    return backend.xp.concat(results)


def _search_exactly(
    partition: Partition, centroids: Array, origin: Array, max_abs: Array | None = None
) -> Array:
    backend = partition.backend
    targets = split_for_products(
        backend, center_points(backend, origin, centroids), partition.n_rows, max_abs
    )

    def search_chunk(values: Array) -> Array:
        queries = center_points(backend, origin, backend.astype(values))
        squares = compute_squared_distances(backend, queries, targets)
        return find_best_centroids(backend, queries, targets, squares).indices

    return _map_row_chunks(
        partition, search_chunk, count_elements_per_row(backend, targets, partition.n_features)
    )


def _search_in_float32(partition: Partition, centroids: Array, origin: Array) -> Array:
    """Return each row's nearest centroid, or `_UNDECIDED` if rounding errors could have changed it.

    For centered x and c, the key |c|² / 2 - x·c has an error below `error_factor * (|x|² / 2 + |c|²)`. The
    second term is subtracted from each key, so that a distant centroid doesn't widen the bound of the others.
    """
    backend, xp = partition.backend, partition.backend.xp
    error_factor = (partition.n_features + 16) * 2.0**-24 * 1.125
    centered = centroids - origin
    squared_norms = backend.compute_squared_norms(centered)
    biases = (0.5 - error_factor) * squared_norms[:, None]
    factors = backend.astype(xp.concat([-centered, biases], axis=1), xp.float32)
    centroid_count = centroids.shape[0]

    def search_chunk(values: Array) -> Array:
        queries = center_points(backend, origin, values, dtype=xp.float32)
        row_count = values.shape[0]
        augmented = xp.concat([queries.centered, backend.full((row_count, 1), 1.0, xp.float32)], axis=1)
        keys = backend.compute_inner_products(augmented, factors)
        best_indices = backend.astype(xp.argmin(keys, axis=1), backend.int_dtype)
        flat_keys = xp.reshape(keys, (-1,))
        flat_indices = backend.ravel_indices(backend.arange(row_count), best_indices, centroid_count)
        best_keys = backend.take(flat_keys, flat_indices)
        flat_keys = backend.put(flat_keys, flat_indices, xp.full_like(best_keys, xp.inf))
        margins = backend.astype(xp.min(xp.reshape(flat_keys, keys.shape), axis=1) - best_keys)
        magnitudes = backend.astype(queries.squared_norms) + 2 * backend.take(squared_norms, best_indices)
        is_decided = margins > error_factor * magnitudes + 1 / _MAX_FLOAT32_SQUARE
        return xp.where(is_decided & (magnitudes < _MAX_FLOAT32_SQUARE), best_indices, _UNDECIDED)

    return _map_row_chunks(partition, search_chunk, centroid_count + partition.n_features, cache_count=4)
