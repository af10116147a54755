"""Full-precision distances from a chunk of queries to consecutive candidates."""

from collections.abc import Callable

from ..._support.progress import show_progress
from ...backends.arrays import Array, split_into_slices
from ..pairwise import precomputed
from .search import Search, SearchRows


class ExactTiles:
    """Computes the tiles of a search, for chunks of queries on worker threads."""

    def __init__(self, search: Search) -> None:
        self.search, self.backend = search, search.backend
        distance_function, candidates = search.distance_function, search.candidates.partition
        # Low-precision candidates are stored in float32, and cast to float64 one slice at a time.
        use_float32 = candidates.fits_float32 and candidates.is_unscaled
        self._storage_function = distance_function._replace(use_float32=use_float32)
        # A reference set can occupy most of the memory, so it is copied only within `working_memory`.
        copy_bytes = candidates.n_rows * distance_function.elements_per_point * (4 if use_float32 else 8)
        should_cache = not search.has_reference or copy_bytes <= self.backend.working_memory
        self._cached_points = None
        if should_cache:
            chunk_size = self.backend.get_chunk_size(distance_function.elements_per_point, 8)
            chunks = list(map(self._load_candidates, split_into_slices(candidates.n_rows, chunk_size)))
            self._cached_points = chunks[0] if len(chunks) == 1 else self.backend.stack_rows(chunks)

    def _load_candidates(self, candidate_slice: slice) -> Array:
        if self._cached_points is not None:
            return self.backend.take(self._cached_points, candidate_slice)
        return self._storage_function.load_points(
            self.search.candidates.partition.select_rows(candidate_slice)
        )

    def bind_queries(self, queries: SearchRows) -> Callable[[slice], Array]:
        """Return a function from a slice of the candidates to their distances from `queries`."""
        backend, distance_function = self.backend, self.search.distance_function
        query_points = distance_function.load_points(queries.partition)

        def compute_tile(candidate_slice: slice) -> Array:
            points = self._load_candidates(candidate_slice)
            if distance_function.distance == "precomputed":
                return precomputed.gather_query_tile(queries.partition, points, not self.search.has_reference)
            return backend.astype(distance_function.compute_tile(query_points, backend.astype(points)))

        return compute_tile

    def map_queries[T](
        self,
        function: Callable[[Array], T],
        query_indices: Array,
        chunk_size: int,
        elements_per_query: int,
        progress: bool,
    ) -> list[T]:
        """Return `function(chunk_indices)` for each chunk of `query_indices`."""
        query_slices = split_into_slices(query_indices.shape[0], chunk_size)
        return self.backend.map_chunks(
            lambda query_slice: function(query_indices[query_slice]),
            show_progress(query_slices, len(query_slices), "block") if progress else query_slices,
            chunk_size * elements_per_query,
        )
