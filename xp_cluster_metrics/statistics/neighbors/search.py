"""Queries and their candidate neighbors, exact distances between them, exclusions, and tie breaking."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...backends import Backend
from ...backends.arrays import Array, split_into_slices
from ...data.data import Partition
from ...data.groups import encode_exclusion_keys
from ...data.labels import find_label_indices
from ..context import Context
from ..pairwise.distance_function import DistanceFunction, distance_setup
from ..statistic import statistic


class Neighbors(NamedTuple):
    """The ranked candidates of a chunk of queries. Matrices have shape (queries, entries), nearest first.

    If `distances` is None, the misses are omitted. An entry that pads a row is no hit, at infinite distance.
    """

    hits: Array
    """Whether each entry has the query's label."""
    ranks: Array
    """The rank of each entry among all candidates, from 1, as floats that broadcast against `hits`."""
    relevant_counts: Array
    """R: per query, the number of candidates that have its label and are not excluded."""
    codes: Array = None
    distances: Array = None
    indices: Array = None


class Shortlists(NamedTuple):
    """Somewhat more than k candidates for each of a chunk of queries, including any excluded ones."""

    query_slice: slice
    distances: Array
    """Shape (queries, entries), in any order, as `Search.distance_function` defines them. They may be rounded
    if that can't change their order, unless exact distances were requested."""
    candidate_indices: Array
    lower_bounds: Array
    """Per query, a lower bound on the distance of every other candidate. Infinite if there is none."""


class SearchRows(NamedTuple):
    """The queries or the candidates of a search, sorted by label."""

    partition: Partition
    codes: Array
    """The labels in the candidates' encoding. A label that no candidate has gets an unused code."""
    keys: Array | None
    """A candidate is excluded for the queries that have its key. None if nothing is excluded."""
    norms: Array | None
    """The L2 norms of the rows, for the inner product only."""

    @property
    def n_rows(self) -> int:
        return self.partition.n_rows

    def select_rows(self, indices: Array | slice) -> "SearchRows":
        take = self.partition.backend.take
        codes, keys, norms = (
            x if x is None else take(x, indices) for x in (self.codes, self.keys, self.norms)
        )
        return SearchRows(self.partition.select_rows(indices), codes, keys, norms)


class Search(NamedTuple):
    """The queries of this process and their candidates, which are one object if they are the same rows."""

    queries: SearchRows
    candidates: SearchRows
    query_order: Array
    """The index of each sorted query among the scored rows of this process."""
    relevant_counts: Array
    max_excluded_count: int
    """The largest number of candidates that are excluded for one query."""
    has_reference: bool
    distance_function: DistanceFunction
    """Computes distances at full precision. Euclidean distances are left squared."""

    @property
    def backend(self) -> Backend:
        return self.distance_function.backend

    def compute_tie_margins(self, queries: SearchRows, distances: Array, candidate_indices: Array) -> Array:
        """Return the amount by which another distance may differ from each of `distances` and be tied."""
        backend, xp = self.backend, self.backend.xp
        tolerance = 5e-13 if backend.has_float64 else 2.0**-21  # this covers rounding errors only
        if queries.norms is None:
            return xp.where(distances < xp.inf, xp.abs(distances), 0.0) * tolerance
        return backend.take_flat(self.candidates.norms, candidate_indices) * (
            queries.norms[:, None] * tolerance
        )

    def mask_excluded(self, queries: SearchRows, distances: Array, candidate_indices: Array) -> Array:
        """Return `distances` with infinity for the candidates that are excluded for their query."""
        if queries.keys is None:
            return distances
        is_excluded = queries.keys[:, None] == self.backend.take_flat(self.candidates.keys, candidate_indices)
        return self.backend.xp.where(is_excluded, self.backend.xp.inf, distances)

    def compute_exact_distances(self, query_indices: Array, candidate_indices: Array) -> Array:
        """Return the distance from each `query_indices[i]` to `candidate_indices[i]`, from differences."""
        backend, distance_function = self.backend, self.distance_function

        def compute_chunk(pair_slice: slice) -> Array:
            a = distance_function.load_points(self.queries.partition.select_rows(query_indices[pair_slice]))
            b = distance_function.load_points(
                self.candidates.partition.select_rows(candidate_indices[pair_slice])
            )
            return distance_function.compute_paired_distances(a, b)

        chunk_size = backend.get_chunk_size(4 * distance_function.elements_per_point)
        pair_slices = split_into_slices(query_indices.shape[0], chunk_size)
        return backend.xp.concat(list(map(compute_chunk, pair_slices)))

    def order_neighbors(
        self, query_indices: Array | slice, distances: Array, candidate_indices: Array, neighbor_count: int
    ) -> Neighbors:
        """Return the `neighbor_count` nearest of each query's candidates, without the excluded ones.

        Among ties, hits come last, and otherwise lower indices first. The candidates are sorted by label.
        """
        backend, xp, candidate_count = self.backend, self.backend.xp, self.candidates.n_rows
        queries = self.queries.select_rows(query_indices)
        distances = self.mask_excluded(queries, distances, candidate_indices)
        distances, indices = sort_rows_by(backend, distances, distances, candidate_indices)
        tie_limits = distances + self.compute_tie_margins(queries, distances, indices)
        increments = backend.astype(distances[:, 1:] > tie_limits[:, :-1], backend.int_dtype)
        tie_ranks = xp.cumulative_sum(increments, axis=1, dtype=backend.int_dtype, include_initial=True)
        is_hit = backend.take_flat(self.candidates.codes, indices) == queries.codes[:, None]
        tie_keys = xp.where(is_hit, indices + candidate_count, indices)
        if 2 * candidate_count * indices.shape[1] < backend.max_int:
            (indices,) = sort_rows_by(backend, tie_ranks * (2 * candidate_count) + tie_keys, indices)
        else:
            tie_ranks, indices = sort_rows_by(backend, tie_keys, tie_ranks, indices)
            (indices,) = sort_rows_by(backend, tie_ranks, indices, stable=True)
        # Tied distances are not permuted with their indices, so that they stay in ascending order.
        distances, indices = distances[:, :neighbor_count], indices[:, :neighbor_count]
        codes = backend.take_flat(self.candidates.codes, indices)
        return Neighbors(
            hits=(codes == queries.codes[:, None]) & (distances < xp.inf),
            ranks=backend.astype(backend.arange(1, distances.shape[1] + 1))[None, :],
            relevant_counts=backend.take(self.relevant_counts, query_indices),
            codes=codes,
            distances=distances,
            indices=indices,
        )


def sort_rows_by(backend: Backend, keys: Array, *arrays: Array, stable: bool = False) -> list[Array]:
    """Return `arrays` with each row sorted by the same row of `keys`."""
    order = backend.astype(backend.xp.argsort(keys, axis=1, stable=stable), backend.int_dtype)
    return [backend.take_along_rows(x, order) for x in arrays]


def map_row_values(partition: Partition, function: Callable[[Array], Array]) -> Array:
    """Return the concatenated results of `function` on the values of each chunk of rows."""
    backend = partition.backend
    chunks = partition.reduce_chunks(
        lambda chunk: [function(chunk.gather_values())],
        list.__add__,
        backend.count_stored_per_row(partition.X),
    )
    return backend.xp.concat(chunks)


def _count_matches(backend: Backend, query_codes: Array, candidate_codes: Array, code_count: int) -> Array:
    """Return the number of candidates that have each query's code."""
    return backend.take(backend.segment_count(candidate_codes, code_count), query_codes)


def _recode_queries(queries: Partition, candidates: Partition) -> Array:
    """Return the queries' codes in the candidates' encoding. Other labels follow `candidates.n_clusters`."""
    backend, label_arrays = candidates.backend, (candidates.cluster_labels, queries.cluster_labels)
    code_map = find_label_indices(*label_arrays)  # type: ignore[arg-type]
    return backend.take(backend.asarray(code_map, backend.int_dtype), queries.codes)


def _make_keys(
    queries: Partition, query_codes: Array, candidates: Partition, has_reference: bool
) -> tuple[Any, Any, int]:
    """Return the exclusion keys of the queries and of the candidates, and the key count."""
    backend = candidates.backend
    if queries.groups is not None:
        query_keys, candidate_keys, key_count = encode_exclusion_keys(queries, query_codes, candidates)
        return *(backend.asarray(x, backend.int_dtype) for x in (query_keys, candidate_keys)), key_count  # type: ignore[return-value]
    if has_reference:
        return None, None, 0
    return queries.get_row_indices(), candidates.get_row_indices(), candidates.X.shape[0]


@statistic(distance_setup, needs_gather=True)
def local_search(context: Context, distance: str) -> Search | None:
    """Return the search for the queries that this process holds, or None if it holds none."""
    data, setup = context.data, distance_setup(context, distance)
    all_candidates, has_reference = data.reference or data.gather_rows(), data.reference is not None
    local_rows, first_row = data.get_local_rows()
    if not local_rows.n_rows:
        return None
    all_candidates = setup.make_distance_function(all_candidates).partition
    backend, xp = all_candidates.backend, all_candidates.backend.xp
    if has_reference:
        local_rows = setup.make_distance_function(local_rows).partition
    elif local_rows is data:
        local_rows = all_candidates
    else:
        local_rows = all_candidates.select_rows(backend.arange(first_row, first_row + local_rows.n_rows))
    query_order = backend.argsort_codes(local_rows.codes, local_rows.n_clusters)
    queries = local_rows.select_rows(query_order)
    candidates = queries if local_rows is all_candidates else all_candidates.sort_by_cluster()
    query_codes = _recode_queries(queries, candidates) if has_reference else queries.codes
    code_count = candidates.n_clusters + queries.n_clusters
    relevant_counts = _count_matches(backend, query_codes, candidates.codes, code_count)
    max_excluded_count = 0
    query_keys, candidate_keys, key_count = _make_keys(queries, query_codes, candidates, has_reference)
    if queries.groups is not None:
        excluded_counts = _count_matches(backend, query_keys, candidate_keys, key_count)
        relevant_counts, max_excluded_count = relevant_counts - excluded_counts, int(xp.max(excluded_counts))
    elif not has_reference:
        relevant_counts, max_excluded_count = relevant_counts - 1, 1

    def make_rows(partition: Partition, codes: Array, keys: Array | None) -> SearchRows:
        norms = map_row_values(partition, backend.compute_norms) if distance == "inner_product" else None
        return SearchRows(partition, codes, keys, norms)

    query_rows = make_rows(queries, query_codes, query_keys)
    is_self_search = candidates is queries
    return Search(
        queries=query_rows,
        candidates=query_rows if is_self_search else make_rows(candidates, candidates.codes, candidate_keys),
        query_order=query_order,
        relevant_counts=relevant_counts,
        max_excluded_count=max_excluded_count,
        has_reference=has_reference,
        distance_function=DistanceFunction(
            candidates,
            "sqeuclidean" if distance == "euclidean" else distance,
            use_tie_precision=True,
            use_differences=not backend.has_float64,
            recenters_groups=True,
        ),
    )
