"""Exact sums of each row's distances to each cluster, without the O(N^2 D) sweep over all pairs.

Squared Euclidean: the distances from x to cluster k sum to n_k |x - c_k|^2 + SSE_k, which costs O(N K D).
Cosine: the distance is half the squared distance between unit vectors, so the same closed form applies.
Manhattan: each column is sorted and summed cumulatively, which costs O(N D (log N + K)).
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import add, iadd

from ...backends.arrays import Array, detach, split_into_slices
from ...backends.operations.distance_sums import add_column_distance_sums
from ...data.data import Data, Partition
from ..centroid.nearest_centroid import find_best_centroids
from ..centroid.radii import reduce_centered_chunks
from ..clusters import Clusters, clusters
from ..context import Context
from ..distances import Points, compute_paired_distances, compute_squared_distances
from ..moments import compute_moments, merge_moments
from .distance_function import PARALLEL_TOLERANCE, DistanceFunction, distance_setup


def compute_closed_form_sums[T](
    context: Context, distance: str, reduce_sums: Callable[[Array, Array], T]
) -> list[T]:
    """Return `reduce_sums(sums, codes)` for each chunk of rows, where `sums` has shape (rows, clusters).

    `distance` is "cosine" or "sqeuclidean".
    """
    compute_sums = _compute_cosine_sums if distance == "cosine" else _compute_sqeuclidean_sums
    return compute_sums(context, reduce_sums)


def _compute_centroid_squares(
    summary: Clusters, chunk: Partition, points: Points, centroids: Points
) -> Array:
    """Return the squared distances from `points` to `centroids`.

    A split product can't be checked for cancellation. So the two entries of a row that its silhouette reads
    are recomputed by differences, and the others are rounded up so that none is falsely the nearest.
    """
    backend, xp = summary.backend, summary.backend.xp
    squares = compute_squared_distances(backend, points, centroids)
    if centroids.split is None:
        return squares
    cluster_codes, max_error = backend.arange(summary.n_clusters), centroids.split.max_error
    variances = detach(summary.divide_by_counts(summary.cluster_sse))
    is_member = chunk.codes[:, None] == cluster_codes
    nearest_squares, nearest_codes = find_best_centroids(
        backend,
        points,
        centroids,
        xp.where(is_member | ~summary.is_nonempty, xp.inf, detach(squares)),
        lambda candidate_squares, codes: candidate_squares + backend.take_flat(variances, codes),
        PARALLEL_TOLERANCE if chunk.unit_length else 0.0,
    )
    row_indices = backend.arange(chunk.n_rows)
    member_squares = compute_paired_distances(backend, points, centroids, row_indices, chunk.codes)
    # An uncertain selection, which is NaN, is harmless if the mean distance is far above the product's error.
    is_narrow = backend.take(variances < 1e6 * max_error, nearest_codes)
    is_replaced = (nearest_squares < xp.inf) | (xp.isnan(nearest_squares) & is_narrow)
    is_nearest = (nearest_codes[:, None] == cluster_codes) & is_replaced[:, None]
    squares = xp.where(is_nearest, nearest_squares[:, None], squares + 16 * max_error)
    return xp.where(is_member, member_squares[:, None], squares)


def _reduce_centroid_squares[T](
    partition: Partition, summary: Clusters, reduce_chunk: Callable[[Partition, Array], list[T]]
) -> list[T]:
    def reduce_points(chunk: Partition, points: Points, centroids: Points) -> list[T]:
        return reduce_chunk(chunk, _compute_centroid_squares(summary, chunk, points, centroids))

    return reduce_centered_chunks(partition, summary.moments, reduce_points, iadd)


def _compute_sqeuclidean_sums[T](context: Context, reduce_sums: Callable[[Array, Array], T]) -> list[T]:
    summary = clusters(context)
    scale_factor = 1.0  # without syncs, only ratios of the sums are used
    if context.backend.can_sync:
        scale_factor = (summary.scale / distance_setup(context, "sqeuclidean").scale) ** 2

    def reduce_chunk(chunk: Partition, squared_distances: Array) -> list[T]:
        sums = squared_distances * (summary.counts * scale_factor) + summary.cluster_sse * scale_factor
        return [reduce_sums(sums, chunk.codes)]

    def reduce_partition(partition: Partition) -> list[T]:
        return _reduce_centroid_squares(partition.replace(scale=summary.moments.scale), summary, reduce_chunk)

    return context.data.reduce(reduce_partition, iadd)


def _sum_zero_vector_weights(partition: Partition) -> Array:
    """Return the total weight of the zero vectors in each cluster."""
    backend = partition.backend

    def reduce_chunk(chunk: Partition) -> Array:
        weights = chunk.apply_weights(backend.astype(chunk.find_zero_rows()))
        return backend.segment_sum(weights, chunk.codes, partition.n_clusters)

    return partition.reduce_chunks(reduce_chunk, add, backend.count_stored_per_row(partition.X))


def _compute_cosine_sums[T](context: Context, reduce_sums: Callable[[Array, Array], T]) -> list[T]:
    backend, xp, data = context.backend, context.xp, context.data
    moments = data.reduce(
        lambda partition: compute_moments(partition.replace(unit_length=True)),
        partial(merge_moments, backend),
    )
    summary = Clusters(backend, moments)
    counts, cluster_sse = summary.counts, summary.cluster_sse
    squared_centroid_norms = backend.compute_squared_norms(moments.anchors + moments.offsets)
    squared_norm_sums = cluster_sse + counts * squared_centroid_norms
    has_zero_vectors = not backend.can_sync or bool(
        xp.any(detach(squared_norm_sums) < counts * (1 - 1024 * backend.eps))
    )
    zero_vector_weights = data.reduce(_sum_zero_vector_weights, add) if has_zero_vectors else None

    def reduce_chunk(chunk: Partition, squared_distances: Array) -> list[T]:
        sums = squared_distances * (counts / 2)
        sums += cluster_sse / 2
        if zero_vector_weights is not None:
            # A zero vector is at distance 1 from every other row, but half the squared distance is 1/2 to a
            # unit vector and 0 to another zero vector. Add the difference.
            if chunk.weights is None:
                self_weights = 1.0
            else:
                self_weights = xp.where(chunk.weights < 1, chunk.weights, 1.0)[:, None]
            is_member = backend.astype(chunk.codes[:, None] == backend.arange(counts.shape[0]))
            is_zero = backend.astype(chunk.find_zero_rows())[:, None]
            sums = sums + zero_vector_weights / 2 + is_zero * (counts / 2 - is_member * self_weights)
        # Parallel rows are at distance 0, even if rounding gave them different unit vectors.
        return [reduce_sums(xp.where(sums < PARALLEL_TOLERANCE * counts, 0.0, sums), chunk.codes)]

    def reduce_partition(partition: Partition) -> list[T]:
        return _reduce_centroid_squares(partition.replace(unit_length=True), summary, reduce_chunk)

    return data.reduce(reduce_partition, iadd)


def should_sort_columns(data: Data, distance: str) -> bool:
    """Return whether `compute_manhattan_sums` applies and is faster than a sweep over tiles."""
    if distance != "manhattan" or not isinstance(data, Partition) or not data.n_rows:
        return False
    # Tiles of sparse rows skip the zeros, so their cost is proportional to the density.
    density = data.backend.count_stored_per_row(data.X) / data.n_features
    return 32 * (data.n_clusters + 24) < data.n_rows * density


def compute_manhattan_sums(distance_function: DistanceFunction) -> Iterator[tuple[int, Array]]:
    """Yield `(first_code, sums)` for each range of clusters whose (rows, clusters) sums fit in memory."""
    backend, partition = distance_function.backend, distance_function.partition
    row_count = partition.n_rows
    points = backend.to_dense(distance_function.load_points(partition))
    weights = partition.apply_weights(backend.full((row_count,), 1.0))
    column_slices = split_into_slices(partition.n_features, max(4, partition.n_features // 8))

    def sum_columns(codes: Array, n_clusters: int, column_slice: slice) -> Array:
        sums = backend.zeros(row_count, n_clusters)
        for column in range(column_slice.start, column_slice.stop):
            sums = add_column_distance_sums(backend, sums, points[:, column], codes, weights)
        return sums

    max_cluster_count = max(1, backend.working_memory // (64 * row_count))
    for cluster_slice in split_into_slices(partition.n_clusters, max_cluster_count):
        first_code, n_clusters = cluster_slice.start, cluster_slice.stop - cluster_slice.start
        reduce_chunk = partial(sum_columns, partition.codes - first_code, n_clusters)
        element_count = row_count * n_clusters // 2
        sums = backend.reduce_chunks(reduce_chunk, column_slices, iadd, element_count, uses_blas=False)
        yield first_code, sums
