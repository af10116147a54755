"""Shortlists on an accelerator, from an operation that stores no tile of distances in its kernel."""

from collections.abc import Iterator
from typing import get_args

from ...backends.arrays import Array, split_into_slices
from ...backends.operations.search_frame import SearchDistance
from ...backends.operations.shortlists import find_shortlists
from ...data.data import Partition
from ..pairwise.distance_function import PARALLEL_TOLERANCE
from .schedule import get_top_k_capacity
from .search import Search, Shortlists


def should_search_on_device(search: Search) -> bool:
    is_supported = search.distance_function.distance in get_args(SearchDistance)
    return is_supported and search.backend.is_accelerator and search.candidates.partition.scale is None


def _get_stored_rows(partition: Partition) -> tuple[Array, Array | None]:
    """Return the rows in any order, and the index in `partition` of each if that order differs.

    If `partition` only permutes X, this avoids copying it.
    """
    if partition.row_indices is None or partition.n_rows != partition.X.shape[0]:
        return partition.gather_stored_rows(), None
    backend = partition.backend
    return partition.X, backend.argsort_codes(partition.row_indices, partition.n_rows)


def iterate_device_shortlists(search: Search, neighbor_count: int) -> Iterator[Shortlists]:
    """Yield shortlists of at least `neighbor_count` exact distances, for consecutive chunks of queries."""
    backend, xp, distance = search.backend, search.backend.xp, search.distance_function.distance
    gallery, candidate_indices = _get_stored_rows(search.candidates.partition)
    is_self_search = search.queries is search.candidates
    queries = gallery if is_self_search else search.queries.partition.gather_stored_rows()
    result = find_shortlists(backend, queries, gallery, min(neighbor_count, gallery.shape[0]), distance)  # type: ignore[arg-type]
    order = search.queries.partition.row_indices if is_self_search and candidate_indices is not None else None
    capacity = get_top_k_capacity(neighbor_count, gallery.shape[0])
    chunk_size = backend.get_chunk_size(capacity)
    for row_slice in split_into_slices(queries.shape[0], chunk_size):
        distances, indices, bounds = (
            backend.take(x, row_slice if order is None else order[row_slice]) for x in result
        )
        if distances.shape[1] > capacity:  # the other entries served only to certify these
            bounds = xp.minimum(bounds, distances[:, capacity])
            distances, indices = distances[:, :capacity], indices[:, :capacity]
        if distance == "cosine":  # as in `DistanceFunction`, rows that are parallel but for rounding are tied
            distances = xp.where(distances < PARALLEL_TOLERANCE / 2, 0.0, distances)
            bounds = bounds - PARALLEL_TOLERANCE
        indices = indices if candidate_indices is None else backend.take_flat(candidate_indices, indices)
        yield Shortlists(row_slice, distances, indices, bounds)
