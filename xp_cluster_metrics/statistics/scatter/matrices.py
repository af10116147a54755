"""Scatter matrices of a partition, pooled or per cluster."""

from functools import partial
from operator import iadd

from ...backends.arrays import Array, is_symbolic, split_into_slices
from ...backends.operations.residuals import compute_float32_residuals, compute_weighted_residuals
from ...backends.operations.row_view import Centers
from ...backends.operations.scatter import compute_split_scatter
from ...backends.operations.segment_sums import make_segments
from ...backends.selection import detach_backend
from ...data.data import Data, Partition
from ..soft import compute_soft_cluster_scatters, compute_soft_scatter, expand_to_weighted_rows

# A chunk grows by one cache size per this many columns. With more columns it needs more rows for its matrix
# product to outweigh the cost of adding that product to the total.
_COLUMNS_PER_CACHE = 129
_MAX_FLOAT64_ROWS, _MAX_FLOAT64_PRODUCTS = 2**14, 2**29


def compute_scatter(vectors: Array, basis: Array | None = None) -> Array:
    """Return the scatter about zero of the rows of `vectors`, or of `vectors @ basis`."""
    vectors = vectors if basis is None else vectors @ basis
    return vectors.mT @ vectors


def _compute_soft_pooled_scatter(chunk: Partition, centers: Centers, basis: Array | None) -> Array:
    backend, scatter = chunk.backend, compute_soft_scatter(chunk, centers, basis)
    if scatter is not None:
        return scatter if chunk.batch_size else scatter[0, ...]
    if not chunk.batch_size:
        return compute_pooled_scatter(expand_to_weighted_rows(chunk), centers, basis)
    # The items of a batch must have equal row counts, so their rows can't be expanded.
    item_indices = backend.arange(chunk.n_clusters) // (chunk.n_clusters // chunk.batch_size)
    bases = None if basis is None else backend.take(basis, item_indices)
    cluster_scatters = compute_soft_cluster_scatters(chunk, centers, bases)
    return backend.xp.sum(chunk.unflatten_batch(cluster_scatters), axis=1)


def compute_pooled_scatter(partition: Partition, centers: Centers, basis: Array | None = None) -> Array:
    """Return the within-cluster scatter of `X`, or of `X @ basis`. For a batch, return one per item."""
    backend, soft_assignments = partition.backend, partition.soft_assignments

    def reduce_chunk(chunk: Partition) -> Array:
        if chunk.soft_assignments is not None:
            return _compute_soft_pooled_scatter(chunk, centers, basis)
        residuals = partition.add_batch_axis(
            compute_weighted_residuals(backend, chunk.to_row_view(), centers)
        )
        return backend.compute_gram(residuals if basis is None else residuals @ basis)

    if partition.batch_size:
        return reduce_chunk(partition)
    elements_per_row = partition.n_features + (0 if soft_assignments is None else soft_assignments.shape[1])
    cache_count = 1 + elements_per_row // _COLUMNS_PER_CACHE
    return partition.reduce_chunks(reduce_chunk, iadd, elements_per_row, cache_count)


def should_split_products(data: Data) -> bool:
    """Return whether a device kernel forms the pooled scatter from float16 products, on tensor cores.

    Checking the result takes about 50 launches, which a small input doesn't repay.
    """
    backend = data.backend
    if not (backend.kernels and isinstance(data, Partition) and data.is_low_precision):
        return False
    if data.batch_size or data.soft_assignments is not None:
        return False
    is_large = data.n_rows > _MAX_FLOAT64_ROWS or data.n_rows * data.n_features**2 > _MAX_FLOAT64_PRODUCTS
    return is_large and compute_split_scatter.has_kernel(detach_backend(backend))


def compute_float32_scatter(partition: Partition, centers: Centers) -> tuple[Array, ...]:
    """Return the pooled scatter from float32 products that are summed in float64, and its exact diagonal."""
    backend, n_features = partition.backend, partition.n_features

    def reduce_chunk(chunk: Partition) -> tuple[Array, ...]:
        residuals, squares = compute_float32_residuals(backend, chunk.to_row_view(), centers)
        return backend.astype(backend.compute_gram(residuals)), squares

    cache_count = 1 + n_features // _COLUMNS_PER_CACHE
    return partition.reduce_chunks(reduce_chunk, lambda a, b: tuple(map(iadd, a, b)), n_features, cache_count)


def compute_cluster_scatters(partition: Partition, centers: Centers, bases: Array | None = None) -> Array:
    """Return each cluster's scatter, of shape (K, D, D), by batched products over padded segments of rows."""
    backend, xp = partition.backend, partition.backend.xp
    row_count, n_clusters, n_features = partition.n_rows, partition.n_clusters, partition.n_features
    if not row_count:
        return backend.zeros(n_clusters, n_features, n_features)
    if partition.soft_assignments is not None:
        reduce_chunk = partial(compute_soft_cluster_scatters, centers=centers, bases=bases)
        if partition.batch_size:
            return reduce_chunk(partition)
        return partition.reduce_chunks(reduce_chunk, iadd, n_features)
    segment_length = 32 if is_symbolic(row_count) else max(2, min(1024, row_count // (2 * n_clusters)))
    segments = make_segments(backend, partition.codes, n_clusters, segment_length)

    def reduce_segments(segment_slice: slice) -> Array:
        sorted_indices = segments.starts[segment_slice, None] + backend.arange(segment_length)
        codes = segments.clusters[segment_slice]
        is_row = xp.reshape(sorted_indices < segments.stops[segment_slice, None], (-1,))  # False for padding
        row_indices = backend.take(segments.order, xp.where(is_row, xp.reshape(sorted_indices, (-1,)), 0))
        view = partition.select_rows(row_indices).to_row_view()
        residuals = compute_weighted_residuals(backend, view, centers) * backend.astype(is_row)[:, None]
        residuals = xp.reshape(residuals, (codes.shape[0], segment_length, n_features))
        segment_bases = None if bases is None else backend.take(bases, codes)
        return backend.segment_sum(compute_scatter(residuals, segment_bases), codes, n_clusters)

    elements_per_segment = n_features * max(segment_length, n_features)
    chunk_size = backend.get_chunk_size(elements_per_segment, 4)
    segment_slices = split_into_slices(segments.clusters.shape[0], chunk_size)
    return backend.reduce_chunks(reduce_segments, segment_slices, iadd, chunk_size * elements_per_segment)
