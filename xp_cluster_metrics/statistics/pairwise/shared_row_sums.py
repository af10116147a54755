"""Row sums for several labelings of the same rows, from one sweep over the distances."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...backends.arrays import Array
from ...backends.operations.distance_sums import RowSums
from ...backends.operations.segment_sums import make_membership_matrix
from ...data.data import Partition
from ...data.labels import EncodedLabels
from .distance_function import make_distance_setup
from .row_sums import concatenate_row_sums, reduce_cluster_sums
from .tiles import Block, Tile, Tiles


class _Membership(NamedTuple):
    codes: Array
    """The clusters, of all labelings, that have rows in a block."""
    matrix: Array
    """The weight of each of the block's rows in each of those clusters, of shape (clusters, rows)."""


def compute_shared_row_sums(
    labelings: Mapping[int, Partition], distance: str, progress: bool
) -> dict[int, RowSums]:
    """Return, by key, the row sums of the labelings that can share a sweep.

    The other labelings are omitted, since a separate sweep is faster for them.
    """
    sums_by_key: dict[int, RowSums] = {}
    for keys in _group_by_memory(labelings):
        if len(keys) > 1:
            group = [labelings[key] for key in keys]
            with group[0].backend.enter_compute_context():
                sums_by_key |= zip(keys, _sweep_labelings(group, distance, progress), strict=True)
    return sums_by_key


def _group_by_memory(labelings: Mapping[int, Partition]) -> Iterator[list[int]]:
    """Yield groups of keys, such that the (N, K) sums of a group's labelings fit in the working memory."""
    keys: list[int] = []
    used_bytes = 0
    for key in sorted(labelings, key=lambda key: -labelings[key].n_clusters):
        labeling = labelings[key]
        required_bytes = 8 * labeling.X.shape[0] * labeling.n_clusters
        if used_bytes + required_bytes > labeling.backend.working_memory * 0.75:
            yield keys
            keys, used_bytes = [], 0
        keys.append(key)
        used_bytes += required_bytes
    yield keys


def _sweep_labelings(labelings: list[Partition], distance: str, progress: bool) -> Iterator[RowSums]:
    """Yield each labeling's row sums. Codes are offset so that the clusters of all labelings are distinct."""
    backend, row_count = labelings[0].backend, labelings[0].X.shape[0]
    xp = backend.xp
    code_offsets = list(itertools.accumulate((labeling.n_clusters for labeling in labelings), initial=0))
    code_count = code_offsets[-1]

    def scatter_to_all_rows(labeling: Partition, values: Array) -> Array:
        """Return one value per row of X. A row that `labeling` drops gets 0 as its code and its weight."""
        return backend.put(backend.zeros(row_count, dtype=values.dtype), labeling.get_row_indices(), values)

    codes = xp.stack([scatter_to_all_rows(x, x.codes) + code_offsets[i] for i, x in enumerate(labelings)])
    weights = xp.stack(
        [scatter_to_all_rows(x, x.apply_weights(backend.full((x.n_rows,), 1.0))) for x in labelings]
    )
    order = backend.flatnonzero(xp.any(weights > 0, axis=0))
    # Sort lexicographically by all labelings. If they are similar, each block then has few clusters.
    for labeling_codes in reversed(xp.unstack(codes)):
        order = backend.take(order, backend.argsort_codes(backend.take(labeling_codes, order), code_count))
    codes, weights = xp.take(codes, order, axis=1), xp.take(weights, order, axis=1)
    all_rows = labelings[0].replace(
        codes=order * 0, n_clusters=1, weights=None, row_indices=order, n_rows=order.shape[0]
    )
    setup = make_distance_setup(all_rows, distance)
    tiles = Tiles(setup.make_distance_function(all_rows))

    def make_membership(block: Block) -> _Membership:
        labels = EncodedLabels(xp.reshape(codes[:, block.row_slice], (-1,)), code_count)
        local_codes, n_clusters, used_codes = labels.remove_unused_codes(backend)
        local_codes = xp.reshape(local_codes, (len(labelings), -1))
        matrix = make_membership_matrix(backend, local_codes, weights[:, block.row_slice], n_clusters)
        if used_codes is None:
            return _Membership(backend.arange(n_clusters), matrix)
        return _Membership(backend.asarray(used_codes, backend.int_dtype), matrix)

    memberships = {block.first_row: make_membership(block) for block in tiles.blocks}
    block_sums = {block.first_row: backend.zeros(code_count, block.n_rows) for block in tiles.blocks}

    def sum_by_cluster(tile: Tile, other: Block) -> Array:
        distances = tile.get_oriented_distances(other)
        return backend.matmul(backend.astype(memberships[other.first_row].matrix, distances.dtype), distances)

    def reduce_tile(tile: Tile) -> list[Array]:
        return [sum_by_cluster(tile, other) for _, other in tile.sides]

    def accumulate(a: Block, b: Block, result: list[Array]) -> None:
        for block, other, sums in zip((a, b), (b, a), result, strict=False):
            key, used_codes = block.first_row, memberships[other.first_row].codes
            updated = backend.take(block_sums[key], used_codes) + backend.astype(sums)
            block_sums[key] = backend.put(block_sums[key], used_codes, updated)

    tiles.sweep(tiles.iterate_pairs, reduce_tile, accumulate, progress)
    inverse_order = backend.zeros(row_count, dtype=backend.int_dtype)
    inverse_order = backend.put(inverse_order, order, backend.arange(order.shape[0]))
    for i, labeling in enumerate(labelings):
        scale_factor = setup.scale / make_distance_setup(labeling, distance).scale
        cluster_weights = labeling.compute_cluster_weights()
        cluster_slice = slice(code_offsets[i], code_offsets[i + 1])
        labeling_codes = codes[i, :] - code_offsets[i]
        chunks = []
        for block in tiles.blocks:
            sums = block_sums[block.first_row][cluster_slice, :].T * scale_factor
            block_codes = labeling_codes[block.row_slice]
            chunks.append(reduce_cluster_sums(backend, sums, cluster_weights, block_codes))
        scored_indices = backend.take(inverse_order, labeling.get_row_indices())
        yield RowSums._make(backend.take(x, scored_indices) for x in concatenate_row_sums(backend, chunks))
