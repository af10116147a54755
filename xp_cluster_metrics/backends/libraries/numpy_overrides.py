"""NumPy's forms of operations. The Numba kernels reuse their chunking."""

from collections.abc import Callable
from functools import partial
from operator import iadd
from typing import Any

import numpy as np

from ..arrays import Array, split_into_slices
from ..backend import Backend, Extreme
from ..operations import counting, distances, ranges, residuals, segment_sums, top_k
from ..operations.row_view import Centers, RowView
from .numpy import MAX_ONE_HOT_SEGMENTS, NumpyBackend, compact_columns

_RANGE_CHUNK_SIZE = 2**19


@residuals.compute_residuals.override(NumpyBackend)
def compute_residuals(backend: Backend, view: RowView, centers: Centers | None) -> Array:
    stored = compact_columns(view.gather(backend))
    if centers is None:
        return np.array(stored, np.float64, order="C")
    x = centers.points.take(view.codes, axis=0, mode="clip")
    np.subtract(stored, x, out=x)
    return x if centers.offsets is None else np.subtract(x, centers.offsets.take(view.codes, axis=0), out=x)


@segment_sums.reduce_column_extremes.override(NumpyBackend)
def reduce_column_extremes(
    backend: Backend, values: Array, codes: Array, n_clusters: int, extreme: Extreme
) -> Array:
    if n_clusters == 1:
        return getattr(np, extreme)(values, axis=1, keepdims=True)
    cluster_starts = np.searchsorted(codes, np.arange(n_clusters))
    return getattr(np, extreme + "imum").reduceat(values, cluster_starts, axis=1)


@segment_sums.find_cluster_rows.override(NumpyBackend)
def find_cluster_rows(backend: Backend, codes: Array, n_clusters: int) -> Array:
    last_index = len(codes) - 1
    sample_stride = max(1, len(codes) // (32 * n_clusters + 2**9))  # a sample nearly always has every code
    for stride in (sample_stride, 1):
        indices = backend.full((n_clusters,), last_index, np.int64)
        indices[codes[::stride][::-1]] = np.arange(0, len(codes), stride)[::-1]
        if stride == 1 or indices.max() < last_index:
            break
    return indices


@segment_sums.make_membership_matrix.override(NumpyBackend)
def make_membership_matrix(backend: Backend, codes: Array, weights: Array, n_clusters: int) -> Any:
    if n_clusters <= MAX_ONE_HOT_SEGMENTS * len(codes):
        return segment_sums.make_membership_matrix.portable(backend, codes, weights, n_clusters)
    from scipy.sparse import csr_array

    column_indices = np.tile(np.arange(codes.shape[1]), len(codes))
    return csr_array((weights.ravel(), (codes.ravel(), column_indices)), (n_clusters, codes.shape[1]))


def compute_range_in_chunks(
    backend: Backend, labels: Array, compute_chunk_range: Callable[[Array], tuple[int, int]]
) -> tuple[int, int]:
    if len(labels) <= _RANGE_CHUNK_SIZE:
        return compute_chunk_range(labels)
    chunks = [labels[row_slice] for row_slice in split_into_slices(len(labels), _RANGE_CHUNK_SIZE)]
    return backend.reduce_chunks(
        compute_chunk_range, chunks, lambda a, b: (min(a[0], b[0]), max(a[1], b[1])), 1, uses_blas=False
    )


@ranges.compute_label_range.override(NumpyBackend)
def compute_label_range(backend: Backend, labels: Array) -> tuple[int, int]:
    return compute_range_in_chunks(backend, labels, lambda chunk: (int(chunk.min()), int(chunk.max())))


def count_pairs_in_chunks(
    backend: Backend,
    class_codes: Array,
    cluster_codes: Array,
    weights: Array | None,
    shape: tuple[int, int],
    count_chunk: Callable[..., Array],
    cache_count: int = 1,
) -> Array:
    def count_slice(row_slice: slice) -> Array:
        chunk_weights = None if weights is None else weights[row_slice]
        return count_chunk(class_codes[row_slice], cluster_codes[row_slice], chunk_weights, shape)

    # A chunk must have many more rows than the table has entries.
    chunk_size = max(backend.get_chunk_size(1, cache_count), 8 * shape[0] * shape[1])
    row_slices = split_into_slices(len(class_codes), chunk_size)
    return backend.reduce_chunks(count_slice, row_slices, iadd, chunk_size, uses_blas=False)


@counting.count_pairs.override(NumpyBackend)
def count_pairs(
    backend: Backend, class_codes: Array, cluster_codes: Array, weights: Array | None, shape: tuple[int, int]
) -> Array:
    def count_chunk(class_codes: Array, cluster_codes: Array, weights: Array | None, _: Any) -> Array:
        flat_indices = class_codes * shape[1]
        flat_indices += cluster_codes
        return backend.segment_count(flat_indices, shape[0] * shape[1], weights).reshape(shape)

    return count_pairs_in_chunks(backend, class_codes, cluster_codes, weights, shape, count_chunk)


def count_items_in_chunks(
    backend: Backend,
    classes: Array,
    clusters: Array,
    shape: tuple[int, int],
    count_chunk: Callable[..., Array],
    cache_count: int = 1,
) -> Array:
    chunk_size = backend.get_chunk_size(classes.shape[1], cache_count)
    tables: list[Array] = []
    backend.for_each_chunk(
        lambda item_slice: count_chunk(classes[item_slice], clusters[item_slice], shape),
        split_into_slices(len(classes), chunk_size),
        tables.append,
        chunk_size * classes.shape[1],
        uses_blas=False,
    )
    return np.concatenate(tables)


@counting.count_pairs_in_range.override(NumpyBackend)
def count_pairs_in_range(backend: Backend, classes: Array, clusters: Array, shape: tuple[int, int]) -> Array:
    count_chunk = partial(counting.count_pairs_in_range.portable, backend)
    return count_items_in_chunks(backend, classes, clusters, shape, count_chunk)


@distances.compute_difference_distances.override(NumpyBackend)
def compute_difference_distances(backend: Backend, a: Array, b: Array, is_manhattan: bool) -> Array:
    from scipy.spatial.distance import cdist

    return cdist(a, b, "cityblock" if is_manhattan else "sqeuclidean")


def compute_products(backend: Backend, a: Array, b: Array, diagonal: int | None) -> Array:
    """Return the inner products, with -inf on the `diagonal` so that those distances become infinite."""
    products = backend.compute_inner_products(a, b)
    return products if diagonal is None else backend.fill_diagonal(products, -np.inf, diagonal)


@distances.compute_squares_by_product.override(NumpyBackend)
def compute_squares_by_product(
    backend: Backend, a: Array, b: Array, a_norms: Array, b_norms: Array, limits: Array, diagonal: int | None
) -> tuple[Array, Array]:
    squares = compute_products(backend, a, b, diagonal)
    squares *= -2
    squares += a_norms[:, None]
    squares += b_norms
    return squares, (squares.min(axis=1) < limits).any()


@top_k.compress_masked.override(NumpyBackend)
def compress_masked(backend: Backend, x: Array, mask: Array, count: int) -> Array:
    # `take` is several times as fast as indexing by an irregular mask.
    return x.ravel() if count == x.size else x.take(np.flatnonzero(mask))
