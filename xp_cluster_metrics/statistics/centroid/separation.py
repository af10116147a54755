"""Per-cluster reductions over the distances between centroids. One pass computes all that the plan needs."""

import math
from collections.abc import Callable
from itertools import combinations_with_replacement
from typing import NamedTuple

from ...backends import Backend
from ...backends.arrays import FLOAT64_EPS, Array, detach, split_into_slices
from ..clusters import clusters
from ..context import Context
from ..distances import Points, compute_squared_distances, count_elements_per_row, split_for_products
from ..statistic import Statistic, statistic
from .fused_separation import reduce_separation_by_kernel
from .nearest_centroid import BestCentroids, SortKey, find_best_centroids, get_squares
from .radii import radius_sums


def _replace_inf_with_zero(backend: Backend, squares: Array) -> Array:
    return backend.xp.where(squares == math.inf, 0.0, squares)


def _prepare_centroids(context: Context) -> Points:
    """Return the centroids in float32, which is twice as fast, if its range and an error of 1e-6 suffice."""
    backend, xp, stats = context.backend, context.xp, clusters(context)
    # With few features many distances are short, and a float32 product would cancel on them.
    is_large = stats.n_features >= 16 and stats.n_clusters**2 * stats.n_features > 2**21
    if (
        context.data.eps > FLOAT64_EPS
        and is_large
        and backend.has_float32_products()
        and bool(xp.all((stats.squared_norms > 2.0**-60) & (stats.squared_norms < 2.0**100)))
    ):
        centered = stats.center_centroids(xp.float32)
        squared_norms = backend.astype(stats.squared_norms, xp.float32)
        return Points(stats.moments.anchors, stats.moments.offsets, centered, squared_norms)
    return stats.centroids


class _TileReduction(NamedTuple):
    compute_terms: Callable[[Array, slice, slice], Array]
    """Maps a tile of squared distances, and its row and column slices, to the values to reduce."""
    reduce: Callable[..., Array]
    merge: Callable[[Array, Array], Array]


def _reduce_upper_triangle(context: Context, radii: Array) -> dict[str, Array]:
    """Reduce each upper-triangular tile along both axes. Requires syncs, no gradient and no batch."""
    backend, xp, stats = context.backend, context.xp, clusters(context)
    centroids = _prepare_centroids(context)
    tile_size, has_empty_clusters = math.isqrt(backend.get_chunk_size(1)), not bool(xp.all(stats.is_nonempty))
    radius_scale = backend.replace_zeros_with_one(xp.max(radii))  # keeps the radii in float32's range

    def compute_finite_squares(squares: Array, *_: slice) -> Array:
        return _replace_inf_with_zero(backend, squares)

    def compute_distances(squares: Array, *_: slice) -> Array:
        return backend.astype(xp.sqrt(_replace_inf_with_zero(backend, squares)))

    def compute_overlap_ratios(squares: Array, a: slice, b: slice) -> Array:
        a_radii, b_radii = (backend.astype(radii[x] / radius_scale, squares.dtype) for x in (a, b))
        ratios = a_radii[:, None] + b_radii
        ratios /= xp.sqrt(squares)
        return ratios

    reductions: list[tuple[Statistic, _TileReduction]] = [
        (nearest_centroid_distances, _TileReduction(lambda squares, *_: squares, xp.min, xp.minimum)),
        (farthest_centroid_distances, _TileReduction(compute_finite_squares, xp.max, xp.maximum)),
        (centroid_distance_sums, _TileReduction(compute_distances, xp.sum, xp.add)),
        (overlap_ratios, _TileReduction(compute_overlap_ratios, xp.max, xp.maximum)),
    ]
    planned = {output.name: reduction for output, reduction in reductions if output.is_in(context.plan)}
    totals: dict[str, dict[int, Array]] = {name: {} for name in planned}

    def reduce_tile(tile_slices: tuple[slice, slice]) -> list[tuple[str, int, Array]]:
        """Return (statistic name, first cluster code, reduced values) for each reduction and axis."""
        a, b = tile_slices
        a_centroids, results = centroids.slice_rows(a), []
        b_centroids, diagonal = (a_centroids, 0) if a == b else (centroids.slice_rows(b), None)
        squares = compute_squared_distances(backend, a_centroids, b_centroids, diagonal)
        if has_empty_clusters:
            squares = xp.where(stats.is_nonempty[a, None] & stats.is_nonempty[b], squares, math.inf)
        starts_and_axes = [(b.start, 0)] if a == b else [(a.start, 1), (b.start, 0)]
        for name, reduction in planned.items():
            terms = reduction.compute_terms(squares, a, b)
            for start, axis in starts_and_axes:
                results.append((name, start, backend.astype(reduction.reduce(terms, axis=axis))))
        return results

    def accumulate(results: list[tuple[str, int, Array]]) -> None:
        for name, start, values in results:
            previous = totals[name].get(start)
            totals[name][start] = values if previous is None else planned[name].merge(previous, values)

    tiles = combinations_with_replacement(split_into_slices(stats.n_clusters, tile_size), 2)
    backend.for_each_chunk(reduce_tile, tiles, accumulate, tile_size**2)
    outputs = {name: xp.concat(list(by_start.values())) for name, by_start in totals.items()}
    return {name: x * radius_scale if name == overlap_ratios.name else x for name, x in outputs.items()}


def _reduce_row_chunks(context: Context, radii: Array) -> dict[str, Array]:
    """Reduce whole rows of the distance matrix, which supports tracing, gradients and batches.

    For a minimum or a maximum the matrix only selects a centroid, and that distance is then recomputed.
    """
    backend, xp, stats = context.backend, context.xp, clusters(context)
    needs_gradient = centroid_distance_sums.is_in(context.plan)
    operands = split_for_products(
        backend, stats.centroids if needs_gradient else stats.centroids.detach(), stats.n_clusters
    )
    centroids = stats.centroids._replace(split=operands.split)
    elements_per_row = count_elements_per_row(backend, operands, 0 if backend.can_sync else stats.n_features)
    needs_recomputation = operands.split is not None or backend.is_differentiable

    def slice_rows(points: Points, row_slice: slice) -> Points:
        return points if context.data.batch_size else points.slice_rows(row_slice)

    def find_best(squares: Array, row_slice: slice, key: SortKey = get_squares) -> BestCentroids:
        points = slice_rows(centroids, row_slice)
        return find_best_centroids(backend, points, centroids, detach(squares), key)

    def find_nearest(squares: Array, row_slice: slice) -> Array:
        if needs_recomputation:
            return find_best(squares, row_slice).squared_distances
        return xp.min(squares, axis=-1)

    def find_farthest(squares: Array, row_slice: slice) -> Array:
        farthest = find_best(squares, row_slice, lambda x, _: -_replace_inf_with_zero(backend, x))
        return _replace_inf_with_zero(backend, farthest.squared_distances)

    def sum_distances(squares: Array, _: slice) -> Array:
        return xp.sum(backend.sqrt(_replace_inf_with_zero(backend, squares)), axis=-1)

    def find_max_overlap(squares: Array, row_slice: slice) -> Array:
        def compute_keys(squares: Array, indices: Array) -> Array:
            keys = detach(radii)[..., row_slice, None] + backend.take_flat(detach(radii), indices)
            keys *= keys  # comparing squared ratios saves a square root per pair
            keys /= squares
            keys *= -1
            return keys

        best = find_best(squares, row_slice, compute_keys)
        summed_radii = radii[..., row_slice] + backend.take_flat(radii, best.indices)
        return summed_radii / xp.sqrt(backend.replace_zeros_with_one(best.squared_distances))

    reductions: list[tuple[Statistic, Callable[[Array, slice], Array]]] = [
        (nearest_centroid_distances, find_nearest),
        (farthest_centroid_distances, find_farthest),
        (centroid_distance_sums, sum_distances),
        (overlap_ratios, find_max_overlap),
    ]
    planned = {output.name: reduction for output, reduction in reductions if output.is_in(context.plan)}

    def reduce_chunk(row_slice: slice) -> list[Array]:
        squares = stats.mask_empty_clusters(
            compute_squared_distances(backend, slice_rows(operands, row_slice), operands, row_slice.start)
        )
        return [reduction(squares, row_slice) for reduction in planned.values()]

    chunk_size = stats.n_clusters if context.data.batch_size else backend.get_chunk_size(elements_per_row)
    row_slices = split_into_slices(stats.n_clusters, chunk_size)
    results = backend.map_chunks(reduce_chunk, row_slices, chunk_size * elements_per_row)
    outputs = {name: xp.concat([result[i] for result in results], axis=-1) for i, name in enumerate(planned)}
    if operands.split is not None:  # `find_best_centroids` returns NaN where its selection is uncertain
        for values in outputs.values():
            context.mark_invalid_unless(xp.all(~xp.isnan(values) | ~stats.is_nonempty) | (stats.k < 2))
    return outputs


@statistic(clusters, uses_matmul=True, elements_per_item=lambda n, k, d: k * k * d)
def _distance_reductions(context: Context) -> dict[str, Array]:
    """Return the per-cluster reductions that the plan needs, by statistic name."""
    backend, xp, stats = context.backend, context.xp, clusters(context)
    needs_radii = overlap_ratios.is_in(context.plan)  # if not, the sums are only a placeholder
    sums = radius_sums(context) if needs_radii else stats.counts
    has_dense_gradient = backend.is_differentiable and centroid_distance_sums.is_in(context.plan)
    if not has_dense_gradient and (separation := reduce_separation_by_kernel(stats, sums)):
        statistics = (
            nearest_centroid_distances,
            farthest_centroid_distances,
            centroid_distance_sums,
            overlap_ratios,
        )
        values = separation.nearest, separation.farthest, separation.distance_sums, separation.overlap
        return {output.name: value for output, value in zip(statistics, values, strict=True)}
    radii = stats.divide_by_counts(sums) if needs_radii else sums
    if backend.can_sync and not (backend.is_differentiable or context.data.batch_size):
        outputs = _reduce_upper_triangle(context, radii)
    else:
        outputs = _reduce_row_chunks(context, radii)
    if (name := nearest_centroid_distances.name) in outputs:
        squares = xp.where(outputs[name] <= 2 * stats.squared_rounding_errors, 0.0, outputs[name])
        outputs[name] = xp.where(stats.is_nonempty, squares, math.inf)
    if (name := farthest_centroid_distances.name) in outputs:
        outputs[name] = xp.where(stats.is_nonempty, outputs[name], 0.0)
    return outputs


@statistic(_distance_reductions)
def nearest_centroid_distances(context: Context) -> Array:
    """Return each centroid's squared distance to the nearest other one.

    It is infinite if the cluster is empty, or if all other clusters are.
    """
    return _distance_reductions(context)[nearest_centroid_distances.name]


@statistic(_distance_reductions)
def farthest_centroid_distances(context: Context) -> Array:
    """Return each centroid's squared distance to the farthest one, or 0 if the cluster is empty."""
    return _distance_reductions(context)[farthest_centroid_distances.name]


@statistic(_distance_reductions)
def centroid_distance_sums(context: Context) -> Array:
    """Return the sum of each centroid's distances to the others."""
    return _distance_reductions(context)[centroid_distance_sums.name]


@statistic(_distance_reductions, radius_sums)
def overlap_ratios(context: Context) -> Array:
    """Return, per cluster i, the maximum over j of (r_i + r_j) / d_ij: mean radii over centroid distance."""
    return _distance_reductions(context)[overlap_ratios.name]


@statistic(clusters, radius_sums, syncs=True)
def min_pooled_radius(context: Context) -> Array:
    """Return the minimum, over pairs of clusters, of the mean distance from their rows to their centroids."""
    backend, xp, stats, sums = context.backend, context.xp, clusters(context), radius_sums(context)

    def reduce_chunk(row_slice: slice) -> Array:
        means = (sums[row_slice, None] + sums) / (stats.counts[row_slice, None] + stats.counts)
        return xp.min(backend.fill_diagonal(means, math.inf, row_slice.start))

    row_slices = split_into_slices(stats.n_clusters, backend.get_chunk_size(stats.n_clusters))
    return xp.min(xp.stack([reduce_chunk(row_slice) for row_slice in row_slices]))
