"""Rows sorted by cluster and split into blocks, and the loop over the tiles of distances between blocks."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

from ..._support.progress import show_progress
from ...backends.arrays import Array, split_into_slices, to_host
from ...backends.operations.segment_sums import sum_columns_by_cluster
from ...backends.operations.tile_summary import (
    TileRequest,
    TileSide,
    TileSummary,
    get_tile_element_count,
    summarize_tile,
)
from .distance_function import DistanceFunction


class Block(NamedTuple):
    """Consecutive sorted rows: one or more complete clusters, or part of a cluster too large for one tile."""

    row_slice: slice
    cluster_slice: slice
    is_first_block: bool
    """Whether the block contains the first row of its clusters."""
    is_last_block: bool
    """Whether the block contains the last row of its clusters."""
    points: Array
    codes: Array
    """Cluster codes relative to `cluster_slice.start`."""
    weights: Array | None
    cluster_sizes: tuple[int, ...]
    """The number of the block's rows in each of its clusters."""

    @property
    def first_row(self) -> int:
        """The index of the block's first row, which is the key of per-block state."""
        return self.row_slice.start

    @property
    def n_rows(self) -> int:
        return self.row_slice.stop - self.row_slice.start

    @property
    def n_clusters(self) -> int:
        return len(self.cluster_sizes)


class Tile:
    """The distances from block `a` to block `b`. The matrix and its summary are computed on first access."""

    def __init__(
        self, tiles: "Tiles", a: Block, b: Block, distance_function: DistanceFunction | None = None
    ) -> None:
        self.distance_function = distance_function or tiles.distance_function
        self.backend, self.a, self.b = tiles.backend, a, b
        self.is_summarized, self.needs_extremes = tiles.is_summarized, tiles.needs_extremes
        self.is_diagonal, self.has_same_clusters = a is b, a.cluster_slice == b.cluster_slice

    @cached_property
    def distances(self) -> Array:
        return self.distance_function.compute_tile(self.a.points, self.b.points, is_diagonal=self.is_diagonal)

    @cached_property
    def within_mask(self) -> Array:
        """True for pairs of rows in the same cluster. Valid only if `has_same_clusters`."""
        return self.a.codes[:, None] == self.b.codes

    @cached_property
    def summary(self) -> TileSummary:
        a, b = (TileSide(x.points, x.codes, x.weights, x.cluster_sizes) for x in (self.a, self.b))
        is_manhattan = self.distance_function.distance == "manhattan"
        sqeuclidean = self.distance_function._replace(distance="sqeuclidean")
        compute_squares = partial(sqeuclidean.compute_tile, a.points, b.points, is_diagonal=self.is_diagonal)
        request = TileRequest(
            a, b, is_manhattan, self.has_same_clusters, self.needs_extremes, compute_squares
        )
        return summarize_tile(self.backend, request)

    @property
    def sides(self) -> list[tuple[Block, Block]]:
        """The `(block, other)` orientations of the tile. By symmetry, an off-diagonal tile has two."""
        return [(self.a, self.b)] if self.is_diagonal else [(self.a, self.b), (self.b, self.a)]

    def get_oriented_distances(self, block: Block) -> Array:
        """Return the distances with the rows of `block` along axis 0."""
        return self.distances if block is self.a else self.distances.T

    def sum_by_cluster(self, block: Block) -> Array:
        """Return, per row of `block`, its weighted distance sum to each cluster of the other block."""
        backend, other = self.backend, self.b if block is self.a else self.a
        if self.is_summarized:
            return backend.astype(self.summary.row_sums if block is self.a else self.summary.column_sums)
        distances = self.get_oriented_distances(block)
        sums = sum_columns_by_cluster(backend, distances, other.codes, other.n_clusters, other.weights)
        return backend.astype(sums)

    def compute_min_between(self) -> Array:
        """Return, per row of `a`, the smallest distance to a row of another cluster."""
        if self.is_summarized:
            return self.summary.closest
        xp, distances = self.backend.xp, self.distances
        if self.has_same_clusters:
            distances = xp.where(self.within_mask, xp.inf, distances)
        return xp.min(distances, axis=1)

    def compute_max_within(self) -> Array:
        """Return, per row of `a`, the largest distance within its cluster. Requires `has_same_clusters`."""
        if self.is_summarized:
            return self.summary.farthest
        xp, distances = self.backend.xp, self.distances
        if self.a.n_clusters > 1:
            distances = xp.where(self.within_mask, distances, 0.0)
        return xp.max(distances, axis=1)


class Tiles:
    """The tiling of a partition's distance matrix. Every cluster code must have at least one row."""

    def __init__(
        self,
        distance_function: DistanceFunction,
        *,
        needs_only_summary: bool = False,
        needs_extremes: bool = False,
        max_block_size: int = 2**30,
        is_lazy: bool = False,
    ) -> None:
        """Sort the rows by cluster and split them into blocks.

        With `needs_only_summary`, callers use only a tile's sums and, with `needs_extremes`, its extremes, so
        a kernel need not store the distances. With `is_lazy`, blocks have no points until `load_block`.
        """
        backend, partition = distance_function.backend, distance_function.partition
        self.distance_function, self.backend = distance_function, backend
        self.needs_extremes, self._is_lazy = needs_extremes, is_lazy
        self.is_summarized = (
            needs_only_summary
            and distance_function.distance in ("euclidean", "manhattan")
            and summarize_tile.has_kernel(backend)
        )
        elements_per_point = distance_function.elements_per_point
        has_few_temporaries = needs_only_summary and distance_function.use_float32
        element_count = get_tile_element_count(
            backend, elements_per_point, self.is_summarized, has_few_temporaries
        )
        block_size = min(int(element_count**0.5), 2 * element_count // elements_per_point, max_block_size)
        self.block_size = max(8, block_size)
        self.sort_order = backend.argsort_codes(partition.codes, partition.n_clusters)
        self.sorted_partition = partition.select_rows(self.sort_order)
        cluster_sizes = backend.segment_count(partition.codes, partition.n_clusters)
        self.cluster_sizes: list[int] = to_host(cluster_sizes).tolist()
        self.groups = list(self._make_groups())
        self.blocks = [block for group in self.groups for block in group]
        self._tile_cache: dict[tuple[int, int], Tile] | None = None

    def _make_groups(self) -> Iterator[list[Block]]:
        """Yield groups of blocks. A group is one block of complete clusters, or all blocks of one cluster."""
        row_offsets, first_code = [0, *itertools.accumulate(self.cluster_sizes)], 0
        # A tile's sums have shape (rows, clusters), which limits the clusters per block.
        max_cluster_count = self.backend.get_chunk_size(self.block_size, 4)
        while first_code < len(self.cluster_sizes):
            start = row_offsets[first_code]
            fitting_cluster_count = bisect_right(row_offsets, start + self.block_size) - 1 - first_code
            stop_code = first_code + max(1, min(fitting_cluster_count, max_cluster_count))
            stop, cluster_slice, group = row_offsets[stop_code], slice(first_code, stop_code), []
            for relative_slice in split_into_slices(stop - start, self.block_size):
                row_slice = slice(start + relative_slice.start, start + relative_slice.stop)
                chunk = self.sorted_partition.select_rows(row_slice)
                is_first, is_last = row_slice.start == start, row_slice.stop == stop
                cluster_sizes = self.cluster_sizes[cluster_slice] if is_first and is_last else [chunk.n_rows]
                block = Block(
                    row_slice,
                    cluster_slice,
                    is_first_block=is_first,
                    is_last_block=is_last,
                    points=None if self._is_lazy else self.distance_function.load_points(chunk),
                    codes=chunk.codes - first_code,
                    weights=chunk.weights,
                    cluster_sizes=tuple(cluster_sizes),
                )
                group.append(block)
            yield group
            first_code = stop_code

    def load_block(self, block: Block) -> Block:
        """Return `block` with its points loaded."""
        chunk = self.sorted_partition.select_rows(block.row_slice)
        return block._replace(points=self.distance_function.load_points(chunk))

    def make_query_blocks(self, query_function: DistanceFunction) -> list[Block]:
        """Split the rows of `query_function`, unsorted, into blocks that share no cluster with `blocks`."""

        def make_block(row_slice: slice) -> Block:
            chunk = query_function.partition.select_rows(row_slice)
            return Block(
                row_slice,
                cluster_slice=slice(-1, 0),
                is_first_block=True,
                is_last_block=True,
                points=query_function.load_points(chunk),
                codes=chunk.codes * 0,
                weights=None,
                cluster_sizes=(chunk.n_rows,),
            )

        return list(map(make_block, split_into_slices(query_function.partition.n_rows, self.block_size)))

    def iterate_pairs(self, within: bool = True, between: bool = True) -> Iterator[tuple[Block, Block]]:
        """Yield the upper triangle's block pairs that have distances `within` or `between` clusters.

        Pairs are ordered by group, so each block is paired with all blocks of a cluster consecutively.
        """
        for group_index, group in enumerate(self.groups):
            if within or group[0].n_clusters > 1:
                yield from ((a, b) for i, a in enumerate(group) for b in group[i:])
            for other_group in self.groups[group_index + 1 :] if between else ():
                yield from ((a, b) for a in group for b in other_group)

    def iterate_by_diagonals(self) -> Iterator[tuple[Block, Block]]:
        """Yield the upper triangle's block pairs by diagonal, so that same-label pairs come first."""
        for offset in range(len(self.blocks)):
            yield from zip(self.blocks, self.blocks[offset:], strict=False)

    def enable_cache(self, max_bytes: float, between: bool) -> None:
        """Cache the tiles for repeated sweeps, if all of `iterate_pairs(between=...)` fit `max_bytes`."""
        element_count = sum(a.n_rows * b.n_rows for a, b in self.iterate_pairs(between=between))
        if 8 * element_count < max_bytes:
            self._tile_cache, self.is_summarized = {}, False

    def sweep[T](
        self,
        iterate_pairs: Callable[[], Iterable[tuple[Block, Block]]],
        reduce_tile: Callable[[Tile], T],
        accumulate: Callable[[Block, Block, T], Any],
        progress: bool = False,
        results_per_row: int = 0,
        tile_count: int | None = None,
    ) -> None:
        """Call `accumulate(a, b, reduce_tile(tile))` for each pair of blocks.

        `reduce_tile` runs on any thread while the tile is in cache. `accumulate` runs on the calling thread,
        in the order of the pairs. `results_per_row` is as in `Reducer`.
        """

        def reduce_pair(pair: tuple[Block, Block]) -> tuple[Block, Block, T]:
            a, b = pair
            tile = Tile(self, a, b)
            if self._tile_cache is not None:
                tile = self._tile_cache.setdefault((a.first_row, b.first_row), tile)
            return a, b, reduce_tile(tile)

        pairs = iterate_pairs()
        if progress:
            pairs = show_progress(pairs, tile_count or sum(1 for _ in iterate_pairs()), "tile")
        max_cluster_count = max(block.n_clusters for block in self.blocks)
        if not self.backend.is_accelerator or self._tile_cache is not None:
            # One task reduces several small tiles, unless their results are large.
            has_small_results = max_cluster_count <= 16 and results_per_row <= 32
            tiles_per_task = 4 if self.block_size <= 512 and has_small_results else 1
            result_count = 2 * self.block_size * min(results_per_row, self.block_size)  # for both sides
            self.backend.for_each_chunk(
                reduce_pair,
                pairs,
                lambda result: accumulate(*result),
                self.block_size**2 // 2 + tiles_per_task * result_count,
                tiles_per_task,
            )
            return
        elements_per_row = max(self.distance_function.elements_per_point, results_per_row, max_cluster_count)
        tiles_per_sync = max(1, self.backend.working_memory // 32 // (self.block_size * elements_per_row))
        pair_iterator = iter(pairs)
        while batch := list(itertools.islice(pair_iterator, tiles_per_sync)):
            results = self._reduce_with_deferred_checks(batch, reduce_tile)
            for (a, b), result in zip(batch, results, strict=True):
                accumulate(a, b, result)
            del results  # free them before the next batch is reduced

    def _reduce_with_deferred_checks[T](
        self, pairs: list[tuple[Block, Block]], reduce_tile: Callable[[Tile], T]
    ) -> list[T]:
        """Return `reduce_tile` of each pair's tile, with one host sync for all their precision checks.

        Tiles that fail a check are recomputed in float64. Those that fail again are recomputed with
        immediate checks, which correct each inaccurate distance.
        """
        results: dict[int, T] = {}
        pending_indices = list(range(len(pairs)))

        def reduce_pair(index: int, use_float32: bool, flags: list[Array] | None) -> T:
            distance_function = self.distance_function._replace(
                use_float32=use_float32, deferred_precision_flags=flags
            )
            return reduce_tile(Tile(self, *pairs[index], distance_function))

        starts_in_float32 = self.distance_function.use_float32
        can_retry_in_float64 = starts_in_float32 and self.backend.has_float64
        for use_float32 in (True, False) if can_retry_in_float64 else (starts_in_float32,):
            flags_by_index: dict[int, list[Array]] = {index: [] for index in pending_indices}
            for index in pending_indices:
                results[index] = reduce_pair(index, use_float32, flags_by_index[index])
            flags = [flag for index in pending_indices for flag in flags_by_index[index]]
            flag_indices = [index for index in pending_indices for _ in flags_by_index[index]]
            has_failed = to_host(self.backend.xp.stack(flags)).tolist() if flags else []
            pending_indices = sorted(set(itertools.compress(flag_indices, has_failed)))
        results |= {index: reduce_pair(index, False, None) for index in pending_indices}
        return [results[index] for index in range(len(pairs))]

    def restore_order(self, values: Array) -> Array:
        """Return per-row `values`, given in sorted order, in the original order of the rows."""
        return self.backend.put(self.backend.xp.empty_like(values), self.sort_order, values)
