"""The ranks of each query's hits among all candidates, for scores that read nothing about the misses."""

import math
from collections.abc import Callable
from itertools import pairwise

from ...backends import Backend
from ...backends.arrays import Array, to_host
from ...backends.operations.hit_ranks import find_hit_ranks
from ...backends.operations.threshold_counts import count_up_to_thresholds
from ...backends.operations.top_k import select_smallest_k
from .exact_tiles import ExactTiles
from .search import Neighbors, Search, SearchRows

_MIN_HITS_TO_DISCARD = 64  # with fewer hits per query, discarding some saves less time than it takes
_MIN_HIT_FRACTION_TO_SORT = 1 / 12  # with more hits, sorting whole rows is faster than counting the misses


def _add_tie_margins(search: Search, queries: SearchRows, distances: Array, indices: Array) -> Array:
    limits = distances + search.compute_tie_margins(queries, distances, indices)
    return search.backend.xp.where(limits < search.backend.xp.inf, limits, distances)  # the sum can overflow


def _find_hit_limits(
    search: Search, queries: SearchRows, distances: Array, candidate_slice: slice, hit_count: int
) -> Array:
    """Return the largest distances that tie with up to `hit_count` nearest hits, padded with infinity."""
    backend, xp = search.backend, search.backend.xp
    indices = backend.arange(candidate_slice.start, candidate_slice.stop)
    is_hit = queries.codes[:, None] == search.candidates.codes[candidate_slice]
    distances = search.mask_excluded(queries, xp.where(is_hit, distances, xp.inf), indices)
    if distances.shape[1] > hit_count:
        distances, indices, _ = select_smallest_k(backend, distances, hit_count, candidate_slice.start)
    return _add_tie_margins(search, queries, distances, indices)


def _discard_late_hits(
    backend: Backend, limits: Array, miss_counts: Array, max_rank: int
) -> tuple[Array, Array]:
    """Return `limits` and `miss_counts` without the hits whose rank already exceeds `max_rank`."""
    xp = backend.xp
    is_retained = miss_counts <= max_rank - backend.arange(1, limits.shape[1] + 1)
    column_count = max(1, int(xp.count_nonzero(xp.any(is_retained, axis=0))))
    return xp.where(is_retained, limits, xp.inf)[:, :column_count], miss_counts[:, :column_count]


def _split_candidates(search: Search, queries: SearchRows, column_count: int) -> tuple[list[slice], ...]:
    """Return slices of the candidates before, within and after the range that holds all hits of `queries`."""
    xp, candidates = search.backend.xp, search.candidates
    is_known = queries.codes < candidates.partition.n_clusters
    code_range = xp.stack([xp.min(queries.codes), xp.max(xp.where(is_known, queries.codes, -1)) + 1])
    start, stop = to_host(xp.searchsorted(candidates.codes, code_range)).tolist()
    return tuple(
        [slice(x, min(x + column_count, end)) for x in range(begin, end, column_count)]
        for begin, end in pairwise([0, min(start, stop), stop, candidates.n_rows])
    )


def _rank_by_sorting(
    tiles: ExactTiles, queries: SearchRows, hit_count: int, max_rank: int | None, column_count: int
) -> tuple[Array, Array]:
    """Return the hit mask and the ranks, from each query's distances to all candidates at once."""
    search = tiles.search
    backend, xp, candidates = search.backend, search.backend.xp, search.candidates
    compute_tile, is_hit = tiles.bind_queries(queries), queries.codes[:, None] == candidates.codes

    def compute_hit_tile(candidate_slice: slice) -> Array:
        indices = backend.arange(candidate_slice.start, candidate_slice.stop)
        distances = search.mask_excluded(queries, compute_tile(candidate_slice), indices)
        return xp.where(
            is_hit[:, candidate_slice], _add_tie_margins(search, queries, distances, indices), distances
        )

    before, within, after = _split_candidates(search, queries, column_count)
    values = xp.concat(
        [*map(compute_tile, before), *map(compute_hit_tile, within), *map(compute_tile, after)], axis=1
    )
    ranks = find_hit_ranks(backend, values, is_hit, hit_count, max_rank or candidates.n_rows)
    return ranks < xp.inf, ranks


def _rank_by_counting(
    tiles: ExactTiles, queries: SearchRows, hit_count: int, max_rank: int | None, column_count: int
) -> tuple[Array, Array]:
    """Return the hit mask and the ranks, by sorting only the hits and counting the misses up to each."""
    search = tiles.search
    backend, xp, candidates = search.backend, search.backend.xp, search.candidates
    compute_tile = tiles.bind_queries(queries)
    before, hit_slices, after = _split_candidates(search, queries, column_count)
    limits = backend.full((queries.n_rows, 1), xp.inf)
    for candidate_slice in hit_slices:
        distances = compute_tile(candidate_slice)
        new_limits = _find_hit_limits(search, queries, distances, candidate_slice, hit_count)
        limits = xp.sort(xp.concat([limits, new_limits], axis=1), axis=1, stable=False)
        limits = limits[:, : min(hit_count, limits.shape[1])]

    miss_counts = backend.zeros(*limits.shape, dtype=backend.int_dtype)
    for candidate_slice in reversed(hit_slices):
        if candidate_slice is not hit_slices[-1]:  # reuse the last tile, which is often the only one
            distances = compute_tile(candidate_slice)
        distances = xp.where(queries.codes[:, None] == candidates.codes[candidate_slice], xp.inf, distances)
        miss_counts += count_up_to_thresholds(backend, distances, limits)
    for candidate_slice in before + after:
        miss_counts += count_up_to_thresholds(backend, compute_tile(candidate_slice), limits)
        if max_rank is not None and limits.shape[1] > _MIN_HITS_TO_DISCARD:
            limits, miss_counts = _discard_late_hits(backend, limits, miss_counts, max_rank)
    return limits < xp.inf, backend.astype(miss_counts + backend.arange(1, limits.shape[1] + 1))


def rank_hits[T](
    search: Search,
    query_indices: Array,
    hit_count: int,
    score_neighbors: Callable[[Neighbors], T],
    progress: bool,
    max_rank: int | None,
) -> list[T]:
    """Return `score_neighbors` of each query's first `hit_count` hits, for each chunk of `query_indices`.

    Hits whose rank exceeds `max_rank` may be omitted.
    """
    backend, tiles = search.backend, ExactTiles(search)
    elements_per_point = search.distance_function.elements_per_point
    # A device's chunk size has no cache limit, so it must be reduced to leave room for the hits.
    element_count = backend.get_chunk_size(2 if backend.is_accelerator else 1, 4)
    candidate_count = search.candidates.n_rows
    if find_hit_ranks.has_kernel(backend) and hit_count >= _MIN_HIT_FRACTION_TO_SORT * candidate_count:
        # A row's distances, or its hits' ranks and scores, need a third or two thirds of a tile's memory
        # per element. The rows stay allocated while their tiles are computed, so the tiles are smaller.
        rank_chunk = _rank_by_sorting
        elements_per_query, tile_element_count = max(candidate_count, 2 * hit_count) // 3, element_count // 4
    else:
        rank_chunk = _rank_by_counting
        elements_per_query, tile_element_count = hit_count, element_count
    chunk_size = max(
        1, min(math.isqrt(element_count) // 2, element_count // max(elements_per_query, elements_per_point))
    )
    column_count = max(
        1, tile_element_count // max(min(chunk_size, query_indices.shape[0]), elements_per_point)
    )

    def score_chunk(indices: Array) -> T:
        queries = search.queries.select_rows(indices)
        hits, ranks = rank_chunk(tiles, queries, hit_count, max_rank, column_count)
        return score_neighbors(Neighbors(hits, ranks, backend.take(search.relevant_counts, indices)))

    return tiles.map_queries(score_chunk, query_indices, chunk_size, element_count // chunk_size, progress)
