"""Search of all candidates for one chunk of queries at a time: any k and any ties, in bounded memory."""

from collections.abc import Callable

from ...backends.arrays import Array, split_into_slices
from ...backends.backend import BYTES_PER_ELEMENT
from ...backends.operations.top_k import select_smallest_k
from .exact_tiles import ExactTiles
from .search import Neighbors, Search, SearchRows


def _select_nearest(search: Search, queries: SearchRows, distances: Array, neighbor_count: int) -> Array:
    """Return the indices of each query's nearest candidates, in any order.

    Among candidates tied with the k-th distance, misses are selected before hits, and then lower indices
    first, which agrees with `Search.order_neighbors`.
    """
    backend, xp, candidate_count = search.backend, search.backend.xp, distances.shape[1]
    column_indices = backend.arange(candidate_count)
    distances = search.mask_excluded(queries, distances, column_indices)
    nearest = select_smallest_k(backend, distances, neighbor_count)
    kth_columns = backend.astype(xp.argmax(nearest.values, axis=1, keepdims=True), backend.int_dtype)
    kth_distances, kth_indices = (
        backend.take_along_rows(x, kth_columns) for x in (nearest.values, nearest.indices)
    )
    margins = search.compute_tie_margins(queries, kth_distances, kth_indices)
    is_hit = queries.codes[:, None] == search.candidates.codes
    keys = xp.where(is_hit, column_indices + candidate_count, column_indices)
    keys = xp.where(distances <= kth_distances + margins, keys, 2 * candidate_count)
    keys = xp.where(distances < kth_distances - margins, -1, keys)
    return backend.find_smallest_k(keys, neighbor_count)


def scan_all_candidates[T](
    search: Search,
    query_indices: Array,
    neighbor_count: int,
    score_neighbors: Callable[[Neighbors], T],
    progress: bool,
) -> list[T]:
    """Return `score_neighbors(neighbors)` for each chunk of `query_indices`."""
    backend, tiles, candidate_count = search.backend, ExactTiles(search), search.candidates.n_rows
    elements_per_point = search.distance_function.elements_per_point
    candidate_slices = split_into_slices(candidate_count, backend.get_chunk_size(elements_per_point, 8))

    def score_chunk(indices: Array) -> T:
        queries = search.queries.select_rows(indices)
        distances = backend.xp.concat(list(map(tiles.bind_queries(queries), candidate_slices)), axis=1)
        candidate_indices = _select_nearest(search, queries, distances, neighbor_count)
        distances = backend.take_along_rows(distances, candidate_indices)
        return score_neighbors(search.order_neighbors(indices, distances, candidate_indices, neighbor_count))

    max_element_count = min(backend.working_memory // BYTES_PER_ELEMENT // 2, backend.get_chunk_size(1, 8))
    chunk_size = max(1, max_element_count // max(candidate_count, elements_per_point, 8 * neighbor_count))
    return tiles.map_queries(score_chunk, query_indices, chunk_size, candidate_count, progress)
