"""Top-k search on tiles of rounded distances. It keeps extra candidates and recomputes near ties exactly."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._support.locks import call_with_lock
from ...backends.arrays import Array, split_into_slices
from ...backends.operations.top_k import TopK, merge_top_k, select_smallest_k, update_top_k
from ..context import Context
from ..pairwise.distance_function import PARALLEL_TOLERANCE, distance_setup
from ..pairwise.sweep import Reducer, sweep
from ..pairwise.tiles import Block, Tile, Tiles
from .device_search import iterate_device_shortlists, should_search_on_device
from .schedule import Schedule, get_top_k_capacity, schedule
from .search import Search, Shortlists, sort_rows_by


class TopKCandidates:
    """For each block of queries, the `capacity` smallest distances so far and their candidate indices."""

    def __init__(self, candidate_tiles: Tiles, query_blocks: list[Block], capacity: int) -> None:
        self.candidate_tiles, self.backend, self.capacity = candidate_tiles, candidate_tiles.backend, capacity
        self.query_blocks = query_blocks
        self.top_k_by_block: dict[int, Any] = {block.first_row: None for block in query_blocks}
        self.results_per_row = 0 if update_top_k.has_kernel(self.backend) else capacity
        self.locks = {key: threading.RLock() for key in self.top_k_by_block}

    def reduce_tile(self, tile: Tile, is_symmetric: bool) -> list[TopK]:
        """Return the top k of the rows of `tile.a` and, if `is_symmetric`, of `tile.b`.

        A kernel updates `top_k_by_block` directly, and then the returned list is empty.
        """
        backend, distances = self.backend, tile.distances
        sides = tile.sides if is_symmetric else [(tile.a, tile.b)]
        if not update_top_k.has_kernel(backend):
            return [
                select_smallest_k(backend, tile.get_oriented_distances(block), self.capacity, other.first_row)
                for block, other in sides
            ]

        def update_block(block: Block, other: Block) -> None:
            key, by_rows = block.first_row, block is tile.a
            self.top_k_by_block[key] = update_top_k(
                backend, self.top_k_by_block[key], distances, by_rows, self.capacity, other.first_row
            )

        for block, other in sides:  # safe on worker threads, since no score depends on the order of updates
            call_with_lock(self.locks[block.first_row], update_block, block, other)
        return []

    def accumulate(self, a: Block, b: Block, result: list[TopK]) -> None:
        for key, top_k in zip((a.first_row, b.first_row), result, strict=False):
            previous = self.top_k_by_block[key]
            self.top_k_by_block[key] = merge_top_k(self.backend, previous, top_k, self.capacity)

    def _get_error_bounds(self, search: Search, query_slice: slice) -> tuple[float, Array]:
        """Return bounds on the relative and the absolute error of the stored distances of these queries."""
        if self.candidate_tiles.distance_function.use_float32 or not self.backend.has_float64:
            relative_error = 1e-4 if self.backend.rounds_to_tf32() else 2e-5
            absolute_error = 2.0**-110  # from underflow
        else:
            relative_error, absolute_error = 1e-9, 0.0
        if (query_norms := search.queries.norms) is not None:  # an inner product can cancel
            max_products = query_norms[query_slice, None] * self.backend.xp.max(search.candidates.norms)
            return 0.0, relative_error * max_products + absolute_error
        if search.distance_function.distance == "cosine":
            absolute_error = max(4 * PARALLEL_TOLERANCE, absolute_error)
        return relative_error, absolute_error

    def make_shortlists(
        self, search: Search, block: Block, row_slice: slice, needs_exact_distances: bool
    ) -> Shortlists:
        """Return the shortlists of the queries at `row_slice` within `block`."""
        backend, xp = self.backend, self.backend.xp
        top_k = self.top_k_by_block[block.first_row]
        distances, candidate_indices = top_k.values[row_slice, :], top_k.indices[row_slice, :]
        distances, candidate_indices = (
            x[:, : self.capacity] for x in sort_rows_by(backend, distances, distances, candidate_indices)
        )
        stored_distance = self.candidate_tiles.distance_function.distance
        if stored_distance != search.distance_function.distance:
            # Convert Euclidean distances to squared ones, or squared ones between unit vectors to cosine.
            distances = distances * distances if stored_distance == "euclidean" else distances / 2
        (query_count, column_count), first_query = distances.shape, block.first_row + row_slice.start
        query_slice = slice(first_query, first_query + query_count)
        relative_error, absolute_error = self._get_error_bounds(search, query_slice)
        lower_bounds = ((distances[:, -1:] - absolute_error) * (1 - relative_error))[:, 0]
        if self.capacity == search.candidates.n_rows:
            lower_bounds = xp.full_like(lower_bounds, xp.inf)

        # Recompute both distances of each adjacent pair that rounding could have put in the wrong order.
        is_near_tie = distances[:, 1:] <= distances[:, :-1] * (1 + relative_error) + absolute_error
        is_forced = backend.full((query_count, 1), needs_exact_distances, xp.bool)
        ties_with_previous = xp.concat([is_forced, is_near_tie], axis=1)
        ties_with_next = xp.concat([is_near_tie, is_forced], axis=1)
        flat_indices = backend.flatnonzero(ties_with_previous | ties_with_next | is_forced)
        if flat_indices.shape[0]:
            exact_distances = search.compute_exact_distances(
                flat_indices // column_count + first_query, backend.take_flat(candidate_indices, flat_indices)
            )
            flat_distances = backend.put(xp.reshape(distances, (-1,)), flat_indices, exact_distances)
            distances = xp.reshape(flat_distances, distances.shape)
        return Shortlists(query_slice, distances, candidate_indices, lower_bounds)


class TopKReducer(Reducer):
    """The top-k search within the sweep that other pairwise statistics share."""

    needs_only_ranking = True

    def __init__(self, context: Context, tiles: Tiles, distance: str, can_skip_tiles: bool) -> None:
        super().__init__(context, tiles, distance, can_skip_tiles)
        local_schedule: Any = schedule(context, distance)
        capacity = get_top_k_capacity(local_schedule.shortlist_size, tiles.sorted_partition.n_rows)
        self.top_k = TopKCandidates(tiles, tiles.blocks, capacity)
        self.results_per_row = self.top_k.results_per_row

    @staticmethod
    def is_applicable(context: Context, distance: str) -> bool:
        local_schedule = schedule(context, distance)
        if local_schedule is None or not local_schedule.shortlisted:
            return False
        search = local_schedule.top_k_search
        return search.queries is search.candidates and not should_search_on_device(search)

    def reduce_tile(self, tile: Tile) -> list[TopK]:
        return self.top_k.reduce_tile(tile, is_symmetric=True)

    def accumulate(self, a: Block, b: Block, result: list[TopK]) -> None:
        self.top_k.accumulate(a, b, result)


def _sweep_queries(context: Context, distance: str, search: Search, shortlist_size: int) -> TopKCandidates:
    """Run the top-k search for queries that are not the same rows as their candidates."""
    setup, candidates = distance_setup(context, distance), search.candidates.partition
    # As one cluster, the candidates keep their order and fill their blocks.
    candidates = candidates.replace(codes=candidates.codes * 0, n_clusters=1)
    query_function, candidate_function = (
        setup.make_distance_function(partition).simplify_for_ranking()
        for partition in (search.queries.partition, candidates)
    )
    if query_function.distance == "cosine":  # it has zero rows
        candidate_function = candidate_function._replace(distance="cosine")
    tiles = Tiles(candidate_function, is_lazy=True)
    query_blocks = tiles.make_query_blocks(query_function)
    top_k = TopKCandidates(tiles, query_blocks, get_top_k_capacity(shortlist_size, candidates.n_rows))
    tiles.sweep(
        lambda: ((a, b) for b in map(tiles.load_block, tiles.blocks) for a in query_blocks),
        partial(top_k.reduce_tile, is_symmetric=False),
        top_k.accumulate,
        context.progress,
        results_per_row=top_k.results_per_row,
        tile_count=len(query_blocks) * len(tiles.blocks),
    )
    return top_k


def map_shortlists[T](
    context: Context,
    distance: str,
    local_schedule: Schedule,
    needs_exact_distances: bool,
    function: Callable[[Shortlists], T],
) -> list[T]:
    """Return `function(shortlists)` for consecutive chunks of the queries of `local_schedule.top_k_search`.

    This is the only source of shortlists. Each has at least `shortlist_size + 1` entries, or all candidates.
    """
    search = local_schedule.top_k_search
    if should_search_on_device(search):
        return list(map(function, iterate_device_shortlists(search, local_schedule.shortlist_size + 1)))
    if TopKReducer.is_applicable(context, distance):
        top_k = sweep(context, distance)[TopKReducer].top_k
    else:
        top_k = _sweep_queries(context, distance, search, local_schedule.shortlist_size)
    chunk_size = search.backend.get_chunk_size(4 * top_k.capacity, 4)
    chunks = [
        (block, row_slice)
        for block in top_k.query_blocks
        for row_slice in split_into_slices(block.n_rows, chunk_size)
    ]
    return search.backend.map_chunks(
        lambda chunk: function(top_k.make_shortlists(search, *chunk, needs_exact_distances)),
        chunks,
        4 * chunk_size * top_k.capacity,
    )
