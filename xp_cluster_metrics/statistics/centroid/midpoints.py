"""The density of rows at the midpoint of two centroids, relative to that at the centroids, for S_Dbw."""

import math
from operator import add
from typing import NamedTuple

from ...backends.arrays import Array, split_into_slices
from ...backends.operations.residuals import compute_squared_residuals
from ...backends.operations.row_view import Centers
from ...data.data import Partition
from ..clusters import Clusters, clusters, reduce_scaled_rows, split_clusters
from ..context import Context
from ..distances import Points, compute_squared_distances, count_elements_per_row, split_for_products
from ..statistic import statistic
from .radii import reduce_centered_chunks
from .variances import variance_norms


def _count_rows_within_radius(
    partition: Partition, stats: Clusters, sources: slice, targets: slice, squared_radius: Array
) -> Array:
    """For each pair of a source and a target cluster, count the source's rows near each of three points.

    The result has shape (3, sources, targets), or (3, batch, sources, targets). The three points are the
    source centroid, the target centroid and their midpoint. A count is NaN if rounding could have changed it.
    """
    backend, xp = partition.backend, partition.backend.xp
    shape: tuple[int, ...]
    if partition.batch_size:
        target_moments, shape = stats.moments, (partition.batch_size, stats.n_clusters, stats.n_clusters)
        centroid_distances = compute_squared_distances(backend, stats.centroids, stats.centroids)
        source_centroids = stats.centroids.flatten_batch(backend)
    else:
        partition = partition.select_clusters(sources)
        target_moments = stats.moments.select_clusters(backend, targets)
        source_centroids = stats.centroids.slice_rows(sources)
        target_centroids = split_for_products(backend, stats.centroids.slice_rows(targets), stats.n_clusters)
        shape = source_centroids.squared_norms.shape[0], target_centroids.squared_norms.shape[0]
        if not partition.n_rows:
            return backend.zeros(3, *shape)
        chunk_size = backend.get_chunk_size(
            count_elements_per_row(backend, target_centroids, stats.n_features), 4
        )
        chunks = [source_centroids.slice_rows(x) for x in split_into_slices(shape[0], chunk_size)]
        centroid_distances = xp.concat(
            [compute_squared_distances(backend, chunk, target_centroids) for chunk in chunks]
        )
    centroid_distances = xp.reshape(centroid_distances, (-1, shape[-1]))
    source_centers = Centers(source_centroids.stored, source_centroids.correction)

    def reduce_chunk(chunk: Partition, points: Points, centroids: Points) -> Array:
        to_source = compute_squared_residuals(backend, chunk.to_row_view(), source_centers)[:, None]
        to_targets = xp.reshape(compute_squared_distances(backend, points, centroids), (-1, shape[-1]))
        # Apollonius' theorem gives the squared distance to the midpoint.
        to_midpoints = (to_source + to_targets) / 2 - backend.take(centroid_distances, chunk.codes) / 4
        threshold = squared_radius
        if chunk.batch_size:
            threshold = backend.take(squared_radius, chunk.codes // stats.n_clusters)[:, None]

        margin = None
        if centroids.split is not None:  # an error that is negligible beside the radius decides only ties
            max_error = centroids.split.max_error
            margin = xp.where((threshold > 0) & (threshold < 1e6 * max_error), 16 * max_error, 0.0)

        def count_rows(squared_distances: Array, margin: Array | None = None) -> Array:
            is_within = backend.astype(squared_distances < threshold)
            if margin is not None:
                is_within = xp.where(xp.abs(squared_distances - threshold) < margin, math.nan, is_within)
            weights = chunk.apply_weights(is_within)
            counts = backend.segment_sum(weights, chunk.codes, centroid_distances.shape[0])
            return xp.broadcast_to(counts, centroid_distances.shape)

        counts = [count_rows(to_source), count_rows(to_targets, margin), count_rows(to_midpoints, margin)]
        return xp.reshape(xp.stack(counts), (3, *shape))

    return reduce_centered_chunks(partition, target_moments, reduce_chunk, add)


class Densities(NamedTuple):
    """A density counts the rows of a pair of clusters near a point. The peak is at the denser centroid."""

    ratio_sum: Array
    """The sum over pairs of clusters of the midpoint density divided by the peak density."""
    min_peak_density: Array


@statistic(
    variance_norms, needs_rows=True, uses_matmul=True, elements_per_item=lambda n, k, d: max(n, k) * k * d
)
def midpoint_densities(context: Context) -> Densities:
    backend, xp, stats = context.backend, context.xp, clusters(context)
    squared_radius = xp.sum(variance_norms(context).per_cluster, axis=-1) / stats.k**2

    def count_neighbors(sources: slice, targets: slice) -> Array:
        def reduce_partition(partition: Partition) -> Array:
            return _count_rows_within_radius(partition, stats, sources, targets, squared_radius)

        return reduce_scaled_rows(context, reduce_partition)

    ratio_sum, min_peak_density = backend.zeros(), backend.full((), math.inf)
    if context.data.batch_size:
        cluster_slices = [slice(0, stats.n_clusters)]
    else:
        cluster_slices = split_clusters(context, max(1, int(backend.get_chunk_size(1) ** 0.5)))
    for i, a in enumerate(cluster_slices):
        for b in cluster_slices[i:]:
            a_counts = count_neighbors(a, b)
            b_counts = (a_counts if a == b else count_neighbors(b, a)).mT
            density_at_a = a_counts[0, ...] + b_counts[1, ...]
            density_at_b = a_counts[1, ...] + b_counts[0, ...]
            density_at_midpoint = a_counts[2, ...] + b_counts[2, ...]
            is_upper = backend.arange(a.start, a.stop)[:, None] < backend.arange(b.start, b.stop)
            is_pair = is_upper & stats.is_nonempty[..., a, None] & stats.is_nonempty[..., None, b]
            peak_density = xp.where(is_pair, xp.maximum(density_at_a, density_at_b), math.inf)
            ratios = xp.where(is_pair, density_at_midpoint, 0.0) / backend.replace_zeros_with_one(
                peak_density
            )
            ratio_sum = ratio_sum + xp.sum(ratios, axis=(-2, -1))
            certain_peaks = xp.where(xp.isnan(peak_density), math.inf, peak_density)
            min_peak_density = xp.minimum(min_peak_density, xp.min(certain_peaks, axis=(-2, -1)))
    if not backend.can_sync:  # a peak density of 0 makes the score undefined despite any NaN count
        context.mark_invalid_unless(~xp.isnan(ratio_sum) | (min_peak_density == 0))
    return Densities(ratio_sum, min_peak_density)
