"""Exact rank statistics of within-cluster distances among between-cluster distances, in bounded memory.

The range of distances is split into bins that fit in memory, and a first sweep counts each tile's distances
in each bin. Each bin is then collected from the tiles that contribute to it, and sorted. Distances equal to a
bin's upper edge are only counted, so ties cannot make a bin too large. Totals are Python integers, which
cannot overflow.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import compress, pairwise, starmap
from operator import le, lt
from typing import NamedTuple

import numpy as np

from ..._support.progress import show_progress
from ...backends import Backend
from ...backends.arrays import Array, HostArray, ceil_divide, split_into_slices, to_host
from ...backends.operations.top_k import compress_masked
from ...data.data import Data, Partition, combine_masks
from ..context import Context
from ..statistic import statistic
from .distance_function import distance_setup
from .sample_weights import require_integer_weights
from .tiles import Block, Tile, Tiles

_ALWAYS_ALLOWED_ROW_COUNT = 25_000  # up to this many rows are accepted with any `working_memory`
_MAX_BIN_COUNT = 16
_BYTES_PER_PAIR = 20  # a float64, its sorted copy, and a margin for uneven bins
_WITHIN, _BETWEEN = 0, 1  # the two kinds of pair, as indices


class Ranks(NamedTuple):
    within_count: Array
    """The number of pairs of rows in the same cluster."""
    between_count: Array
    """The number of pairs of rows in different clusters."""
    concordant_count: Array
    """The number of (within, between) combinations in which the within distance is strictly smaller."""
    discordant_count: Array
    """The number of combinations in which the within distance is strictly larger."""
    sum_excess: Array
    """The sum of the within distances minus the sum of the `within_count` smallest distances."""
    sum_range: Array
    """The sum of the `within_count` largest distances minus the sum of the `within_count` smallest."""


def _validate_data(data: Data, _: str | None) -> None:
    _validate_size(require_integer_weights(data, "the ranking of pairs"), data.backend)


def _validate_size(sample_count: float, backend: Backend) -> None:
    row_count = int(sample_count)
    required_bytes = row_count * (row_count - 1) // 2 * _BYTES_PER_PAIR // _MAX_BIN_COUNT
    if row_count > _ALWAYS_ALLOWED_ROW_COUNT and required_bytes > backend.working_memory:
        raise ValueError(
            f"C-index, Gamma, G+ and Tau rank every pair of rows. For {row_count:,} rows that needs "
            f"xcm.config(working_memory={required_bytes}), which is {required_bytes / 2**30:,.1f} GiB. "
            f"Set that, score a random sample of at most {_ALWAYS_ALLOWED_ROW_COUNT:,} rows, or use "
            "point_biserial_index, which has no limit."
        )


def _repeat_rows_by_weight(partition: Partition) -> Partition:
    """Return an unweighted partition in which each row occurs as often as its integer weight."""
    if partition.weights is None:
        return partition
    backend = partition.backend
    row_indices = np.repeat(np.arange(partition.n_rows), to_host(partition.weights).astype(np.int64))
    return partition.replace(weights=None).select_rows(backend.asarray(row_indices, backend.int_dtype))


def _estimate_bin_edges(tiles: Tiles, bin_count: int, exact_ties: bool) -> list[float]:
    """Return -inf, the distinct quantiles of a sample of the distances, and inf."""
    backend, partition, distance_function = tiles.backend, tiles.sorted_partition, tiles.distance_function
    if bin_count == 1:
        return [-math.inf, math.inf]

    def load_points(indices: HostArray) -> Array:
        chunk = partition.select_rows(backend.asarray(indices, backend.int_dtype))
        return distance_function.load_points(chunk)

    rows_per_side = min(128, tiles.block_size)
    index_pairs = np.random.default_rng(0).integers(partition.n_rows, size=(32, 2, rows_per_side))
    sample = [
        to_host(
            distance_function.compute_tile(
                load_points(a_indices), load_points(b_indices), exact_ties=exact_ties
            )
        )
        for a_indices, b_indices in index_pairs
    ]
    quantiles = np.quantile(sample, np.arange(1, bin_count) / bin_count, method="lower")
    return [-math.inf, *np.unique(quantiles).tolist(), math.inf]


def _compute_distances_and_masks(tile: Tile, exact_ties: bool) -> tuple[Array, dict[int, Array | None]]:
    """Return the tile's distances, and a mask for each kind of pair in it. A mask of None selects all."""
    distances = tile.distance_function.compute_tile(
        tile.a.points, tile.b.points, is_diagonal=tile.is_diagonal, exact_ties=exact_ties
    )
    if not tile.is_diagonal:
        return distances, {_WITHIN if tile.has_same_clusters else _BETWEEN: None}
    indices = tile.backend.arange(distances.shape[0])
    is_upper = indices[:, None] < indices
    if tile.a.n_clusters == 1:
        return distances, {_WITHIN: is_upper}
    return distances, {_WITHIN: is_upper & tile.within_mask, _BETWEEN: is_upper & ~tile.within_mask}


def _get_tile_key(a: Block, b: Block) -> tuple[int, int]:
    return a.first_row, b.first_row


def _count_tile_pairs(a: Block, b: Block) -> tuple[int, int]:
    """Return a tile's numbers of within-cluster and between-cluster pairs."""
    if a is b:
        within_count = sum(math.comb(cluster_size, 2) for cluster_size in a.cluster_sizes)
        return within_count, math.comb(a.n_rows, 2) - within_count
    pair_count = a.n_rows * b.n_rows
    return (pair_count, 0) if a.cluster_slice == b.cluster_slice else (0, pair_count)


def _count_distances_by_bin(tiles: Tiles, edges: list[float], exact_ties: bool) -> HostArray:
    """Return counts of shape (bins, 2, tiles, kinds).

    Along axis 1, index 0 counts the distances strictly inside a bin, and index 1 those at its upper edge.
    """
    backend, xp = tiles.backend, tiles.backend.xp
    comparisons = [(le, edges[0]), *((compare, edge) for edge in edges[1:] for compare in (lt, le))]
    is_finite = [math.isfinite(edge) for _, edge in comparisons]
    tile_counts: list[Array] = []

    def reduce_tile(tile: Tile) -> Array:
        counts = [backend.zeros(sum(is_finite), dtype=backend.int_dtype)] * 2
        distances, masks = _compute_distances_and_masks(tile, exact_ties)
        for kind, mask in masks.items():
            below_masks = (
                combine_masks(mask, compare(distances, edge))
                for compare, edge in compress(comparisons, is_finite)
            )
            counts[kind] = xp.stack(
                [backend.astype(xp.count_nonzero(x), backend.int_dtype) for x in below_masks]
            )
        return xp.stack(counts, axis=1)

    # An infinite edge needs no sweep: all distances are below inf, and none is below -inf.
    pair_counts = list(starmap(_count_tile_pairs, tiles.iterate_pairs()))
    cumulative_counts = np.multiply.outer([edge == math.inf for _, edge in comparisons], pair_counts)
    if any(is_finite):
        with backend.limit_blas_threads():  # so that a tile is bitwise identical in every sweep
            tiles.sweep(tiles.iterate_pairs, reduce_tile, lambda a, b, counts: tile_counts.append(counts))
        cumulative_counts[is_finite] = to_host(xp.stack(tile_counts, axis=1))
    return np.diff(cumulative_counts, axis=0).reshape(-1, 2, len(pair_counts), 2)


def _iterate_bin_counts(tiles: Tiles, edges: list[float], exact_ties: bool) -> Iterator[HostArray]:
    """Yield each bin's counts. The bins per sweep are limited, since each has counts for every tile."""
    for start in range(0, len(edges) - 1, _MAX_BIN_COUNT):
        yield from _count_distances_by_bin(tiles, edges[start : start + _MAX_BIN_COUNT + 1], exact_ties)


def _collect_bin(tiles: Tiles, low: float, high: float, counts: HostArray, exact_ties: bool) -> list[Array]:
    """Return the sorted within and between distances in (low, high), given their (tiles, kinds) `counts`."""
    backend, xp = tiles.backend, tiles.backend.xp
    chunks_by_kind = {kind: [backend.zeros(0)] for kind in (_WITHIN, _BETWEEN)}
    counts_by_tile = dict(zip(starmap(_get_tile_key, tiles.iterate_pairs()), counts.tolist(), strict=True))

    def iterate_contributing_pairs() -> Iterator[tuple[Block, Block]]:
        return ((a, b) for a, b in tiles.iterate_pairs() if any(counts_by_tile[_get_tile_key(a, b)]))

    def reduce_tile(tile: Tile) -> dict[int, Array]:
        distances, masks = _compute_distances_and_masks(tile, exact_ties)
        tile_counts = counts_by_tile[_get_tile_key(tile.a, tile.b)]
        is_inside = (distances > low) & (distances < high)
        return {
            kind: compress_masked(backend, distances, combine_masks(mask, is_inside), tile_counts[kind])
            for kind, mask in masks.items()
        }

    def accumulate(a: Block, b: Block, result: dict[int, Array]) -> None:
        for kind, distances in result.items():
            chunks_by_kind[kind].append(distances)

    tiles.sweep(iterate_contributing_pairs, reduce_tile, accumulate)
    # Popping frees the chunks before the sort allocates its copy.
    return [xp.sort(xp.concat(chunks_by_kind.pop(kind)), stable=False) for kind in (_WITHIN, _BETWEEN)]


def _sum_insertion_indices(backend: Backend, sorted_values: Array, queries: Array, side: str) -> int:
    """Return the sum of `searchsorted(sorted_values, queries, side=side)`, without overflow."""
    if not (queries.shape[0] and sorted_values.shape[0]):
        return 0
    xp = backend.xp
    chunk_size = min(backend.get_chunk_size(1), max(1, backend.max_int // sorted_values.shape[0]))
    return sum(
        int(xp.sum(xp.searchsorted(sorted_values, queries[chunk_slice], side=side)))
        for chunk_slice in split_into_slices(queries.shape[0], chunk_size)
    )


def _split_smallest(a: Array, b: Array, count: int) -> tuple[int, int]:
    """Return how many of the `count` smallest values of two sorted arrays are in `a`, and how many in `b`."""
    count = max(0, min(count, a.shape[0] + b.shape[0]))
    candidates = range(max(0, count - b.shape[0]), min(count, a.shape[0]))
    a_count = candidates.start + bisect_left(candidates, True, key=lambda i: bool(a[i] >= b[count - i - 1]))
    return a_count, count - a_count


@statistic(
    distance_setup, on_host=True, needs_gather=True, validate=_validate_data, validate_size=_validate_size
)
def ranks(context: Context, distance: str) -> Ranks:
    """Return the rank statistics. The concordance counts are valid only if `concordance` is in the plan."""
    partition = _repeat_rows_by_weight(context.data.gather_rows())
    tiles = Tiles(distance_setup(context, distance).make_distance_function(partition, allow_float32=False))
    backend, xp = tiles.backend, tiles.backend.xp
    needs_concordance = concordance.is_in(context.plan, distance)
    pair_count = math.comb(partition.n_rows, 2)
    within_count = sum(math.comb(cluster_size, 2) for cluster_size in tiles.cluster_sizes)
    between_count = pair_count - within_count
    bin_count = max(1, ceil_divide(pair_count * _BYTES_PER_PAIR, max(backend.working_memory, 2**20)))
    edges = _estimate_bin_edges(tiles, bin_count, exact_ties=needs_concordance)
    # The first two count the distances in the bins that have been processed.
    seen_count = seen_between_count = discordant_count = tie_count = 0
    # Sums are relative to the smallest distance, so that equal distances cancel exactly.
    min_distance = within_sum = smallest_sum = largest_sum = 0.0

    def sum_shifted(distances: Array) -> float:
        chunk_slices = split_into_slices(distances.shape[0], backend.get_chunk_size(1))
        return sum(float(xp.sum(distances[chunk_slice] - min_distance)) for chunk_slice in chunk_slices)

    bins = zip(pairwise(edges), _iterate_bin_counts(tiles, edges, exact_ties=needs_concordance), strict=True)
    shown_bins = show_progress(bins, len(edges) - 1, "sweep") if context.progress else bins
    for (low, high), (inside_counts, edge_counts) in shown_bins:
        within_inside, between_inside = inside_counts.sum(axis=0).tolist()
        within_at_edge, between_at_edge = edge_counts.sum(axis=0).tolist()
        # The counts suffice for a bin that has no within distance, and none of the smallest or largest.
        needs_values = bool(within_inside) or not within_count <= seen_count <= between_count - between_inside
        with backend.limit_blas_threads(len(edges) > 2):
            within, between = _collect_bin(tiles, low, high, inside_counts * needs_values, needs_concordance)
        edge_count = within_at_edge + between_at_edge
        if not seen_count:
            minima = [float(distances[0]) for distances in (within, between) if distances.shape[0]]
            min_distance = min(minima, default=high if edge_count else 0.0)

        if needs_concordance:
            smaller_count = _sum_insertion_indices(backend, between, within, "left")
            tie_count += _sum_insertion_indices(backend, between, within, "right") - smaller_count
            discordant_count += smaller_count
        tie_count += within_at_edge * between_at_edge
        discordant_count += within_inside * seen_between_count
        discordant_count += within_at_edge * (seen_between_count + between_inside)

        within_stop, between_stop = _split_smallest(within, between, within_count - seen_count)
        within_start, between_start = _split_smallest(within, between, between_count - seen_count)
        within_sum += sum_shifted(within)
        smallest_sum += sum_shifted(within[:within_stop]) + sum_shifted(between[:between_stop])
        largest_sum += sum_shifted(within[within_start:]) + sum_shifted(between[between_start:])
        seen_count += within_inside + between_inside
        if edge_count:
            shifted_edge = high - min_distance
            within_sum += shifted_edge * within_at_edge
            smallest_sum += shifted_edge * max(0, min(edge_count, within_count - seen_count))
            largest_sum += shifted_edge * max(0, min(edge_count, seen_count + edge_count - between_count))
        seen_count += edge_count
        seen_between_count += between_inside + between_at_edge
        del within, between  # free them before the next bin is collected

    concordant_count = within_count * between_count - discordant_count - tie_count
    within_sum = min(max(within_sum, smallest_sum), largest_sum)
    # A range this small is only the rounding error of a matrix product: all distances are equal.
    if not needs_concordance and largest_sum - smallest_sum <= 2**-36 * within_count * min_distance:
        largest_sum = smallest_sum
    sum_excess, sum_range = within_sum - smallest_sum, largest_sum - smallest_sum
    values = within_count, between_count, concordant_count, discordant_count, sum_excess, sum_range
    return Ranks._make(context.backend.full((), float(value)) for value in values)


@statistic(ranks)
def concordance(context: Context, distance: str) -> Ranks:
    """Return `ranks` with valid concordance counts, which require equal distances to tie exactly."""
    return ranks(context, distance)
