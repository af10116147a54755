"""Removal of duplicate candidates that can't be among any query's k nearest, for collapsed embeddings."""

from ...backends import Backend
from ...backends.arrays import Array, split_into_slices
from ...data.data import Partition
from ..pairwise.tight_groups import sample_rows
from .search import Search, map_row_values


def _hash_rows(partition: Partition) -> Array:
    """Return a pseudo-random projection of each row. Different rows may collide."""
    backend = partition.backend
    weights = backend.xp.sin(backend.astype(backend.arange(1, partition.X.shape[1] + 1)))
    return map_row_values(partition, lambda values: backend.sum_each_row(values * weights))


def _has_many_duplicates(partition: Partition) -> bool:
    xp = partition.backend.xp
    hashes = xp.sort(_hash_rows(sample_rows(partition, 512)), stable=False)
    return 8 * int(xp.count_nonzero(hashes[1:] == hashes[:-1])) > hashes.shape[0]


def _compare_adjacent_rows(partition: Partition) -> Array:
    """Return whether each row after the first differs from the previous row."""
    backend = partition.backend

    def compare_chunk(row_slice: slice) -> Array:
        values = partition.select_rows(slice(row_slice.start, row_slice.stop + 1)).gather_values()
        return backend.sum_each_row(abs(values[1:, :] - values[:-1, :])) != 0

    chunk_size = backend.get_chunk_size(backend.count_stored_per_row(partition.X))
    return backend.xp.concat(list(map(compare_chunk, split_into_slices(partition.n_rows - 1, chunk_size))))


def _compute_run_ids(backend: Backend, is_boundary: Array) -> Array:
    increments = backend.astype(is_boundary, backend.int_dtype)
    return backend.xp.cumulative_sum(increments, dtype=backend.int_dtype, include_initial=True)


def remove_redundant_duplicates(search: Search, k: int) -> Search:
    """Return a search with the same k nearest neighbors, and fewer candidates if many of them are equal.

    Among equal candidates, a query ranks the other labels first, in order, and excludes one key. So it is
    enough to keep k of each key, 2k of each label, and 3k in total.
    """
    backend, xp, candidates = search.backend, search.backend.xp, search.candidates
    if candidates.n_rows < 8 * k or not _has_many_duplicates(candidates.partition):
        return search
    order = backend.arange(candidates.n_rows)
    keys = candidates.codes if candidates.keys is None else candidates.keys
    for sort_keys in (keys, candidates.codes, _hash_rows(candidates.partition)):
        permutation = xp.argsort(backend.take(sort_keys, order), stable=True)
        order = backend.take(order, backend.astype(permutation, backend.int_dtype))
    codes, keys = backend.take(candidates.codes, order), backend.take(keys, order)
    is_new_point = _compare_adjacent_rows(candidates.partition.select_rows(order))
    is_new_label = is_new_point | (codes[1:] != codes[:-1])
    is_new_key = is_new_label | (keys[1:] != keys[:-1])
    retained_indices = backend.arange(candidates.n_rows)
    for is_boundary, limit in ((is_new_key, k), (is_new_label, 2 * k), (is_new_point, 3 * k)):
        run_ids = backend.take(_compute_run_ids(backend, is_boundary), retained_indices)
        run_starts = backend.astype(xp.searchsorted(run_ids, run_ids), backend.int_dtype)
        is_retained = backend.arange(run_ids.shape[0]) - run_starts < limit
        retained_indices = backend.take(retained_indices, backend.flatnonzero(is_retained))
    if 4 * retained_indices.shape[0] > 3 * candidates.n_rows:
        return search
    return search._replace(candidates=candidates.select_rows(xp.sort(backend.take(order, retained_indices))))
