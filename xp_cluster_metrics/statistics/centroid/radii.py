"""Reductions over distances from rows to centroids. Each is a second pass over the rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ...backends import Backend
from ...backends.arrays import Array, detach
from ...backends.operations.padded_segments import PaddedSegments, should_use_padded_segments
from ...backends.operations.radii import compute_radius_gradient, sum_unsorted_radii
from ...backends.operations.residuals import compute_squared_residuals, sum_radii
from ...backends.operations.row_view import Centers, should_use_atomics
from ...data.data import Partition
from ..autodiff import attach_custom_vjp, materialize_rows, select_kernel_backend
from ..clusters import clusters, reduce_scaled_rows
from ..context import Context
from ..distances import (
    Points,
    center_points,
    compute_squared_distances,
    count_elements_per_row,
    select_sample_origin,
    split_for_products,
)
from ..moments import Moments, compute_moments, moments
from ..statistic import statistic
from .nearest_centroid import find_best_centroids


def _compute_radius_sums(partition: Partition, cluster_moments: Moments) -> Array:
    backend, view = partition.backend, partition.to_row_view()
    centers = cluster_moments.get_centers(partition)
    if should_use_atomics(view) and sum_unsorted_radii.has_kernel(backend):
        return sum_unsorted_radii(backend, view, centers, False).radii
    if should_use_padded_segments(backend, view) and not sum_radii.has_kernel(backend):
        residual_norms = backend.xp.sqrt(backend.xp.sum(detach(cluster_moments.squares), axis=1))
        return PaddedSegments(backend, view).sum_radii(centers, residual_norms)
    return sum_radii(backend, view, centers)


def _compute_radius_sums_with_custom_vjp(
    partition: Partition, cluster_moments: Moments, kernel_backend: Backend
) -> Array:
    """The gradient includes that through the centroids, so `partition` must hold all rows."""
    partition = materialize_rows(partition)
    detached, counts, scale = partition.detach(kernel_backend), cluster_moments.counts, cluster_moments.scale
    centers = cluster_moments.map_arrays(detach).get_centers(detached)
    template = detached.replace(X=None, scale=scale)
    sums = sum_unsorted_radii(kernel_backend, detached.replace(scale=scale).to_row_view(), centers, True)

    def compute_vjp(X: Array, grad_radii: Array) -> Array:
        view = template.replace(X=X).to_row_view()
        gradient = compute_radius_gradient(kernel_backend, view, centers, counts, sums.directions, grad_radii)
        return gradient if scale is None else gradient / scale

    def recompute_outputs(partition: Partition) -> tuple[Array]:
        recomputed = compute_moments(partition)
        return (_compute_radius_sums(partition.replace(scale=recomputed.scale), recomputed),)

    return attach_custom_vjp(partition, kernel_backend, [sums.radii], compute_vjp, recompute_outputs)[0]


@statistic(moments, needs_rows=True)
def radius_sums(context: Context) -> Array:
    """Return, per cluster, the sum of the distances from its rows to its centroid."""
    cluster_moments, data = moments(context), context.data
    is_differentiable_partition = context.backend.is_differentiable and isinstance(data, Partition)
    if is_differentiable_partition and (partition := data.gather_rows()).soft_assignments is None:
        kernel_backend = select_kernel_backend(context.backend, sum_unsorted_radii, partition.X)
        if kernel_backend:
            return data.add_batch_axis(
                _compute_radius_sums_with_custom_vjp(partition, cluster_moments, kernel_backend)
            )
    sums = reduce_scaled_rows(context, lambda partition: _compute_radius_sums(partition, cluster_moments))
    return data.add_batch_axis(sums)


@statistic(clusters, needs_rows=True)
def total_radius(context: Context) -> Array:
    """Return the sum of the distances from all rows to the overall mean."""
    xp, stats, batch_size = context.xp, clusters(context), context.data.batch_size
    mean, item_count = stats.overall_mean, batch_size or 1
    anchors, offsets, squares = (
        xp.reshape(x, (item_count, -1)) for x in (mean.anchor, mean.offset, stats.ssw + stats.ssb)
    )
    overall_moments = moments(context)._replace(anchors=anchors, offsets=offsets, squares=squares)

    def reduce_partition(partition: Partition) -> Array:
        one_cluster_per_item = partition.replace(
            codes=partition.codes // stats.n_clusters, n_clusters=item_count
        )
        return _compute_radius_sums(one_cluster_per_item, overall_moments)

    sums = reduce_scaled_rows(context, reduce_partition)
    return sums if batch_size else sums[0]


@statistic(moments, needs_rows=True, syncs=True)
def max_radius(context: Context) -> Array:
    """Return the maximum distance from a row to the centroid of its cluster."""
    backend, xp = context.backend, context.xp
    centers = Centers(moments(context).anchors, moments(context).offsets)

    def reduce_chunk(chunk: Partition) -> Array:
        return xp.max(compute_squared_residuals(backend, chunk.to_row_view(), centers))

    def reduce_partition(partition: Partition) -> Array:
        return partition.reduce_chunks(reduce_chunk, xp.maximum, partition.n_features)

    return backend.sqrt(reduce_scaled_rows(context, reduce_partition, xp.maximum))


def reduce_centered_chunks[T](
    partition: Partition,
    cluster_moments: Moments,
    reduce_chunk: Callable[[Partition, Points, Points], T],
    merge: Callable[[T, T], T],
) -> T:
    """Merge `reduce_chunk(chunk, points, centroids)` over row chunks. Both `Points` have the same origin."""
    backend, anchors, offsets = partition.backend, cluster_moments.anchors, cluster_moments.offsets
    if partition.batch_size:  # a batch is a single chunk, and uses differences, which need no origin
        points = Points(partition.unflatten_batch(partition.gather_values()), None, None, None)
        return reduce_chunk(partition, points, Points(anchors, offsets, None, None))
    origin = select_sample_origin(partition)
    centroids = split_for_products(
        backend, center_points(backend, origin, anchors, offsets), partition.n_rows
    )

    def center_and_reduce(chunk: Partition) -> T:
        return reduce_chunk(chunk, center_points(backend, origin, chunk.gather_values()), centroids)

    elements_per_row = count_elements_per_row(backend, centroids, backend.count_stored_per_row(partition.X))
    cache_count = 1 if elements_per_row < 1024 else 4
    return partition.reduce_chunks(center_and_reduce, merge, elements_per_row, cache_count)


class OtherCentroidRatios(NamedTuple):
    ratio_sums: Array
    """Per cluster, the sum over its rows of (distance to its centroid) / (distance to the nearest other)."""
    min_squared_distance: Array
    """The minimum squared distance from a row to another cluster's centroid."""


@statistic(clusters, needs_rows=True, uses_matmul=True, elements_per_item=lambda n, k, d: n * k * d)
def other_centroid_ratios(context: Context) -> OtherCentroidRatios:
    backend, xp, stats = context.backend, context.xp, clusters(context)
    centers = Centers(moments(context).anchors, moments(context).offsets)

    def reduce_chunk(chunk: Partition, points: Points, centroids: Points) -> OtherCentroidRatios:
        squares = compute_squared_distances(backend, points.detach(), centroids.detach())
        if backend.can_sync and not (backend.is_differentiable or chunk.batch_size):
            squared_radii = backend.gather_per_row(squares, chunk.codes)
        else:
            squared_radii = compute_squared_residuals(backend, chunk.to_row_view(), centers)
        codes = chunk.unflatten_batch(chunk.codes % stats.n_clusters) if chunk.batch_size else chunk.codes
        other_squares = xp.where(
            codes[..., None] == backend.arange(stats.n_clusters), math.inf, stats.mask_empty_clusters(squares)
        )
        nearest_squares, nearest_indices = find_best_centroids(backend, points, centroids, other_squares)
        divisors = xp.sqrt(backend.replace_zeros_with_one(xp.reshape(nearest_squares, (-1,))))
        ratios = backend.sqrt(squared_radii) / divisors
        is_zero = nearest_squares <= backend.take_flat(stats.squared_rounding_errors, nearest_indices)
        min_square = xp.min(xp.where(is_zero, 0.0, nearest_squares), axis=-1)
        ratio_sums = backend.segment_sum(chunk.apply_weights(ratios), chunk.codes, chunk.n_clusters)
        return OtherCentroidRatios(xp.reshape(ratio_sums, stats.counts.shape), min_square)

    def merge(a: OtherCentroidRatios, b: OtherCentroidRatios) -> OtherCentroidRatios:
        return OtherCentroidRatios(
            a.ratio_sums + b.ratio_sums, xp.minimum(a.min_squared_distance, b.min_squared_distance)
        )

    def reduce_partition(partition: Partition) -> OtherCentroidRatios:
        return reduce_centered_chunks(partition, stats.moments, reduce_chunk, merge)

    result = reduce_scaled_rows(context, reduce_partition, merge)
    if not backend.can_sync:
        context.mark_invalid_unless(~xp.isnan(result.min_squared_distance))
    return result
