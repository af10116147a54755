"""The kernel that reduces a matrix of distances. A program keeps the results of its rows in registers."""

import torch
import triton
import triton.language as tl

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ...operations import distance_matrix as operations
from ...operations.distance_matrix import DistanceMatrix, DistanceSummary
from ...operations.distance_sums import RowSums
from .distance_tiles import (
    SortedPoints,
    compute_float64_tile,
    compute_scaled_tile,
    get_tile_constants,
    sort_points,
)
from .launch import KERNELS, TARGET_PROGRAM_COUNT, launch_kernel

_BLOCK_ROWS, _BLOCK_COLUMNS = 128, 64


@triton.jit
def _reduce_tile(  # type: ignore[no-untyped-def]
    state, distances, unit, pair_mask, row_codes, row_mask, j, tile_start, tile_stop, column_stop,
    codes, weights, stops, counts, query_sums, query_count, query_offsets, needs_extremes,
):  # fmt: skip
    """Add `distances * unit` to `state`. `partial_sums` are those to the unfinished cluster."""
    partial_sums, intra_cluster, inter_cluster, nearest, nearest_cluster, closest, farthest = state
    column_codes = tl.load(codes + j).to(tl.int32)[None, :]
    if needs_extremes:
        is_within = row_codes[:, None] == column_codes
        minima = tl.min(tl.where(pair_mask & ~is_within, distances, float("inf")), 1)
        closest = tl.minimum(closest, minima.to(tl.float64) * unit)
        farthest = tl.maximum(farthest, tl.max(tl.where(is_within, distances, 0.0), 1).to(tl.float64) * unit)
    if weights is not None:
        distances *= tl.load(weights + j).to(distances.dtype)[None, :]
    start = tile_start
    while start < tile_stop:
        cluster, stop = tl.load(codes + start).to(tl.int32), tl.minimum(tl.load(stops + start), column_stop)
        partial_sums += tl.sum(tl.where(column_codes == cluster, distances, 0.0), 1).to(tl.float64) * unit
        if stop <= tile_stop:
            if query_sums is None:
                is_member, count = row_codes == cluster, tl.load(counts + cluster)
                intra_cluster += tl.where(is_member, partial_sums, 0.0)
                inter_cluster += tl.where(is_member, 0.0, partial_sums)
                means = partial_sums * (1 / tl.where(count > 0, count, 1.0))
                is_nearer = means < tl.where(is_member, 0.0, tl.where(count > 0, nearest, 0.0))
                nearest = tl.where(is_nearer, means, nearest)
                nearest_cluster = tl.where(is_nearer, cluster, nearest_cluster)
            else:
                tl.store(
                    query_sums + cluster.to(tl.int64) * query_count + query_offsets, partial_sums, row_mask
                )
            partial_sums = tl.zeros_like(partial_sums)
        start = stop
    return partial_sums, intra_cluster, inter_cluster, nearest, nearest_cluster, closest, farthest


@triton.jit(
    do_not_specialize=[
        "n_features",
        "row_count",
        "query_count",
        "n_clusters",
        "columns_per_program",
        "needs_extremes",
    ]
)
def distance_sums_kernel(  # type: ignore[no-untyped-def]
    points, high, low, norms, scale_pointer, n_features, row_count, order, codes, weights,
    stops, query_count, n_clusters, columns_per_program, needs_extremes,
    query_sums, counts, out_clusters, out,
    MANHATTAN: tl.constexpr, PRECISION: tl.constexpr, TRUSTED_FRACTION: tl.constexpr,
    MIN_SQUARE: tl.constexpr, DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Fill `out` and `out_clusters`; or else `query_sums`, of shape (column ranges, clusters, queries)."""
    query_indices = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask, i = query_indices < query_count, tl.minimum(query_indices, query_count - 1)
    if query_sums is None:
        row_codes = tl.load(codes + i).to(tl.int32)
    else:
        row_codes, i = tl.full(i.shape, -1, tl.int32), i + row_count
    range_index, scale = tl.program_id(1), tl.load(scale_pointer)
    query_offsets = range_index.to(tl.int64) * n_clusters * query_count + query_indices
    unit = 1 / scale.to(tl.float64)
    zeros, infinities = tl.zeros(i.shape, tl.float64), tl.full(i.shape, float("inf"), tl.float64)
    state = zeros, zeros, zeros, infinities, tl.zeros(i.shape, tl.int32), infinities, zeros
    tile_start = range_index * columns_per_program
    column_stop = tl.minimum(tile_start + columns_per_program, row_count)
    while tile_start < column_stop:
        tile_stop = tl.minimum(tile_start + BLOCK_COLUMNS, column_stop)
        j = tile_start + tl.arange(0, BLOCK_COLUMNS)
        column_mask, j = j < tile_stop, tl.minimum(j, tile_stop - 1)
        if weights is not None:  # rows of zero weight are copies of one row, and would cancel
            column_mask &= tl.load(weights + j) != 0
        pair_mask = column_mask[None, :] & (i[:, None] != j[None, :])
        distances, is_accurate, _ = compute_scaled_tile(
            points, high, low, norms, scale, n_features, i, j, tile_start, pair_mask,
            MANHATTAN, PRECISION, TRUSTED_FRACTION, MIN_SQUARE, DEPTH,
        )  # fmt: skip
        if is_accurate:
            state = _reduce_tile(
                state, distances, unit, pair_mask, row_codes, row_mask, j, tile_start, tile_stop, column_stop,
                codes, weights, stops, counts, query_sums, query_count, query_offsets, needs_extremes,
            )  # fmt: skip
        else:
            state = _reduce_tile(
                state, compute_float64_tile(points, n_features, i, j, pair_mask, MANHATTAN, DEPTH), 1.0,
                pair_mask, row_codes, row_mask, j, tile_start, tile_stop, column_stop,
                codes, weights, stops, counts, query_sums, query_count, query_offsets, needs_extremes,
            )  # fmt: skip
        tile_start = tile_stop
    if query_sums is None:
        out_indices = tl.load(order + i)
        tl.store(out_clusters + out_indices, state[4], row_mask)
        out_rows = out + out_indices * (3 + 2 * needs_extremes)
        tl.store(out_rows, state[1], row_mask)
        tl.store(out_rows + 1, state[2], row_mask)
        tl.store(out_rows + 2, state[3], row_mask)
        if needs_extremes:
            tl.store(out_rows + 3, state[5], row_mask)
            tl.store(out_rows + 4, state[6], row_mask)


def _launch_sums(
    matrix: DistanceMatrix,
    points: SortedPoints,
    query_count: int,
    range_count: int,
    *arrays: Array | None,
    needs_extremes: bool = False,
) -> None:
    """`arrays` are the last arguments of the kernel. The columns are split into `range_count` ranges."""
    stops = torch.searchsorted(points.codes, points.codes, right=True, out_int32=True)
    launch_kernel(
        distance_sums_kernel, (ceil_divide(query_count, _BLOCK_ROWS), range_count),
        *points, stops, query_count, len(matrix.counts), ceil_divide(points.row_count, range_count),
        int(needs_extremes), *arrays, **get_tile_constants(matrix),
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS, num_warps=8, num_stages=3,
    )  # fmt: skip


@KERNELS.register(operations.summarize_distances)
def summarize_distances(backend: Backend, matrix: DistanceMatrix, needs_extremes: bool) -> DistanceSummary:
    (points, max_weight), row_count = sort_points(backend, matrix), len(matrix.X)
    counts = matrix.counts.contiguous() if max_weight is None else matrix.counts / max_weight
    out = counts.new_empty(row_count, 5 if needs_extremes else 3)
    out_clusters = torch.empty_like(points.codes)
    _launch_sums(matrix, points, row_count, 1, None, counts, out_clusters, out, needs_extremes=needs_extremes)
    if max_weight is not None:
        out[:, :2].mul_(max_weight)
    intra_cluster, inter_cluster, nearest, *extremes = out.unbind(1)
    return DistanceSummary(RowSums(intra_cluster, inter_cluster, nearest, out_clusters), *extremes)


@KERNELS.register(operations.sum_query_distances)
def sum_query_distances(backend: Backend, matrix: DistanceMatrix, queries: Array) -> Array:
    if queries.dtype != matrix.X.dtype:  # ranks may store different dtypes
        matrix, queries = matrix._replace(X=backend.astype(matrix.X)), backend.astype(queries)
    points, max_weight = sort_points(backend, matrix, queries)
    query_count, n_clusters = len(queries), len(matrix.counts)
    range_count = min(  # few queries would leave most of the device idle
        ceil_divide(TARGET_PROGRAM_COUNT, ceil_divide(query_count, _BLOCK_ROWS)),
        ceil_divide(points.row_count, _BLOCK_COLUMNS),
        backend.get_chunk_size(query_count * n_clusters),
    )
    query_sums = backend.zeros(range_count, n_clusters, query_count)
    _launch_sums(matrix, points, query_count, range_count, query_sums, None, None, None)
    sums = query_sums.sum(0).T
    return sums if max_weight is None else sums * max_weight
