"""Each row's sums of distances to the clusters, reduced to `RowSums` in O(N) memory for any cluster count."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from operator import iadd
from typing import NamedTuple

from ...backends import Backend
from ...backends.arrays import Array, HostArray, to_host
from ...backends.operations.distance_matrix import sum_query_distances
from ...backends.operations.distance_sums import RowSums, split_cluster_sums
from ...backends.operations.segment_sums import sum_columns_by_cluster
from ...data.data import Partition
from ..clusters import clusters
from ..context import Context
from ..statistic import statistic
from . import gradient, precomputed
from .distance_function import DistanceSetup, distance_setup
from .distance_summary import (
    MATRIX_DISTANCES,
    distance_summary,
    has_summary_kernel,
    magnitude,
    make_distance_matrix,
)
from .sample_weights import row_fractions, sample_weights
from .subquadratic_sums import compute_closed_form_sums, compute_manhattan_sums, should_sort_columns
from .sweep import Reducer, sweep
from .tiles import Block, Tile, Tiles


def reduce_cluster_sums(
    backend: Backend, sums: Array, cluster_weights: Array, codes: Array, first_code: int = 0
) -> RowSums:
    """Reduce the (rows, clusters) `sums` of rows with these `codes`. Column 0 is cluster `first_code`."""
    column_weights = cluster_weights[first_code : first_code + sums.shape[1]]
    result = split_cluster_sums(backend, sums, column_weights, codes - first_code)
    return result._replace(nearest_cluster=result.nearest_cluster + first_code)


def merge_row_sums(backend: Backend, a: RowSums, b: RowSums) -> RowSums:
    """Merge the sums from the same rows to two disjoint sets of clusters."""
    return RowSums(
        a.intra_cluster + b.intra_cluster,
        a.inter_cluster + b.inter_cluster,
        backend.xp.minimum(a.nearest, b.nearest),
        backend.xp.where(b.nearest < a.nearest, b.nearest_cluster, a.nearest_cluster),
    )


def concatenate_row_sums(backend: Backend, chunks: Sequence[RowSums]) -> RowSums:
    return chunks[0] if len(chunks) == 1 else RowSums._make(map(backend.xp.concat, zip(*chunks, strict=True)))


class RowSumsReducer(Reducer):
    """Accumulates the `RowSums` of each block, keyed by `Block.first_row`."""

    needs_only_summary = True

    def __init__(self, context: Context, tiles: Tiles, distance: str, can_skip_tiles: bool) -> None:
        super().__init__(context, tiles, distance, can_skip_tiles)
        self.cluster_weights = tiles.sorted_partition.compute_cluster_weights()
        self.block_sums: dict[int, RowSums] = {}
        self.partial_sums: dict[int, Array] = {}
        """The sums to a cluster that has several blocks, until its last block has been added."""

    @staticmethod
    def is_applicable(context: Context, distance: str) -> bool:
        """Return False if a faster algorithm applies, the sums are cached, or X has several partitions.

        Several partitions are never gathered for this statistic.
        """
        return (
            distance in MATRIX_DISTANCES
            and not has_summary_kernel(context, distance)
            and not should_sort_columns(context.data, distance)
            and row_sums.make_key(distance) not in context.cache
            and isinstance(context.data, Partition)
        )

    def _reduce_sums(self, block: Block, other: Block, sums: Array) -> RowSums:
        codes = block.codes + block.cluster_slice.start
        return reduce_cluster_sums(self.backend, sums, self.cluster_weights, codes, other.cluster_slice.start)

    def reduce_tile(self, tile: Tile) -> list[Array | RowSums]:
        """Return, per side, `RowSums` if the other block has complete clusters, and else the partial sums."""

        def reduce_side(block: Block, other: Block) -> Array | RowSums:
            sums = tile.sum_by_cluster(block)
            has_complete_clusters = other.is_first_block and other.is_last_block
            return self._reduce_sums(block, other, sums) if has_complete_clusters else sums

        return [reduce_side(block, other) for block, other in tile.sides]

    def accumulate(self, a: Block, b: Block, result: list[Array | RowSums]) -> None:
        for block, other, sums in zip((a, b), (b, a), result, strict=False):
            key = block.first_row
            if not isinstance(sums, RowSums):
                self.partial_sums[key] = sums if other.is_first_block else self.partial_sums[key] + sums
                if not other.is_last_block:
                    continue
                sums = self._reduce_sums(block, other, self.partial_sums.pop(key))
            previous = self.block_sums.get(key)
            self.block_sums[key] = sums if previous is None else merge_row_sums(self.backend, previous, sums)


def _compute_by_sorted_columns(context: Context) -> RowSums:
    setup = distance_setup(context, "manhattan")
    distance_function = setup.make_distance_function(context.data.gather_rows())
    backend, partition = distance_function.backend, distance_function.partition
    cluster_weights = partition.compute_cluster_weights()
    partial_results = (
        reduce_cluster_sums(backend, sums, cluster_weights, partition.codes, first_code)
        for first_code, sums in compute_manhattan_sums(distance_function)
    )
    result = reduce(partial(merge_row_sums, backend), partial_results)
    if context.backend.is_differentiable:
        return gradient.attach_row_sums_vjp(context, Tiles(distance_function), None, result)
    return result


def _compute_by_sweep(context: Context, distance: str) -> RowSums:
    reducer = sweep(context, distance)[RowSumsReducer]
    tiles = reducer.tiles
    block_sums = [reducer.block_sums[block.first_row] for block in tiles.blocks]
    result = RowSums._make(map(tiles.restore_order, concatenate_row_sums(tiles.backend, block_sums)))
    if context.backend.is_differentiable:
        return gradient.attach_row_sums_vjp(context, tiles, None, result)
    return result


@statistic(sweep, sample_weights, clusters, distance_summary, reducer=RowSumsReducer)
def row_sums(context: Context, distance: str) -> RowSums:
    backend = context.backend
    if distance in ("cosine", "sqeuclidean"):
        if not backend.can_sync:
            magnitude(context)  # validates X
        cluster_weights = sample_weights(context).counts
        chunks = compute_closed_form_sums(
            context, distance, lambda sums, codes: reduce_cluster_sums(backend, sums, cluster_weights, codes)
        )
        return concatenate_row_sums(backend, chunks)
    if backend.can_sync and should_sort_columns(context.data, distance):
        return _compute_by_sorted_columns(context)
    if not backend.can_sync or has_summary_kernel(context, distance):
        return distance_summary(context, distance).sums
    if RowSumsReducer.is_applicable(context, distance):
        return _compute_by_sweep(context, distance)
    return compute_query_row_sums(context, distance, to_host(backend.arange(context.data.n_rows)))


def _sum_precomputed_distances(queries: Partition, partition: Partition) -> Array:
    """Like `_sum_query_distances`. It reads only the queries' rows of X, so X need not be symmetric."""
    backend, codes, n_clusters = partition.backend, partition.codes, partition.n_clusters

    def reduce_chunk(chunk: Partition) -> list[Array]:
        distances = precomputed.gather_distances(chunk, partition)
        return [sum_columns_by_cluster(backend, distances, codes, n_clusters, partition.weights)]

    return backend.xp.concat(queries.reduce_chunks(reduce_chunk, iadd, partition.n_features, 4))


def _sum_query_distances(
    setup: DistanceSetup, progress: bool, queries: Partition, partition: Partition
) -> Array:
    """Return the weighted sum of each query's distances to each cluster's rows in `partition`."""
    if setup.name == "precomputed":
        return _sum_precomputed_distances(queries, partition)
    rows_by_side = [setup.make_distance_function(x).partition for x in (partition, queries)]
    backend = rows_by_side[0].backend
    if sum_query_distances.has_kernel(backend):
        counts = rows_by_side[0].compute_cluster_weights()
        matrix, query_matrix = (make_distance_matrix(x, counts, setup.name) for x in rows_by_side)
        return sum_query_distances(backend, matrix, query_matrix.X)
    compacted = partition.replace(cluster_labels=None).remove_unused_codes()
    tiles = Tiles(setup.make_distance_function(compacted), needs_only_summary=True)
    backend, query_blocks = tiles.backend, tiles.make_query_blocks(setup.make_distance_function(queries))
    sums_by_block: dict[int, list[Array]] = {block.first_row: [] for block in query_blocks}

    def accumulate(a: Block, b: Block, sums: Array) -> None:
        group_sums = sums_by_block[a.first_row]
        group_sums.append(sums if b.is_first_block else group_sums.pop() + sums)

    def reduce_tile(tile: Tile) -> Array:
        return tile.sum_by_cluster(tile.a)

    tiles.sweep(lambda: product(query_blocks, tiles.blocks), reduce_tile, accumulate, progress)
    sums = backend.xp.concat([backend.xp.concat(group_sums, axis=1) for group_sums in sums_by_block.values()])
    if compacted.cluster_labels is not None:  # some clusters have no rows in this partition
        used_codes = backend.asarray(compacted.cluster_labels, backend.int_dtype)
        sums = backend.put(backend.zeros(partition.n_clusters, queries.n_rows), used_codes, sums.T).T
    return partition.backend.asarray(sums, partition.backend.float_dtype)


def compute_query_row_sums(context: Context, distance: str, query_indices: HostArray) -> RowSums:
    """Return the `RowSums` of the rows at `query_indices` against all rows, without exploiting symmetry."""
    backend, samples = context.backend, sample_weights(context)
    if distance in ("cosine", "sqeuclidean"):
        indices = backend.asarray(query_indices, backend.int_dtype)
        return RowSums._make(backend.take(x, indices) for x in row_sums(context, distance))

    def reduce_chunk(row_indices: HostArray, sums: Array) -> RowSums:
        codes = backend.take(samples.codes, backend.asarray(row_indices, backend.int_dtype))
        return reduce_cluster_sums(backend, sums, samples.counts, codes)

    setup = distance_setup(context, distance)
    sum_distances = partial(_sum_query_distances, setup, context.progress)
    chunks = context.data.compute_query_sums(query_indices, sum_distances, reduce_chunk)
    result = concatenate_row_sums(backend, chunks)
    if not backend.is_differentiable or distance == "precomputed":
        return result
    tiles = Tiles(setup.make_distance_function(context.data.gather_rows()))
    return gradient.attach_row_sums_vjp(context, tiles, query_indices, result)


class ClusterSums(NamedTuple):
    """Per cluster, sums of distances over ordered pairs of rows, weighted as in `pairs_within`."""

    intra_cluster: Array
    inter_cluster: Array


@statistic(row_sums, row_fractions, needs_gather=True)
def cluster_sums(context: Context, distance: str) -> ClusterSums:
    backend, n_clusters = context.backend, context.data.n_clusters
    codes, fractions = sample_weights(context).codes, row_fractions(context, "sample")
    sums = row_sums(context, distance)
    return ClusterSums(
        backend.segment_sum(sums.intra_cluster * fractions, codes, n_clusters),
        backend.segment_sum(sums.inter_cluster * fractions, codes, n_clusters),
    )
