"""The kernel that reduces a tile of distances."""

from itertools import accumulate

import numpy as np
from numpy import ndarray

from ...backend import Backend
from ...operations import tile_summary as operations
from ...operations.distances import prefers_differences
from ...operations.tile_summary import TileRequest, TileSummary
from .distances import compute_distances_from
from .jit import KERNELS, as_input, compile_exact, compile_fastmath, get_ordered_bits


@compile_exact
def _compute_range(values: ndarray) -> tuple[float, float]:
    min_bits, max_bits = get_ordered_bits(np.inf), 0
    for j in range(values.size):
        bits = get_ordered_bits(values[j])
        min_bits, max_bits = min(min_bits, bits), max(max_bits, bits)
    return np.int64(min_bits).view(np.float64), np.int64(max_bits).view(np.float64)


@compile_fastmath
def _sum_small_clusters(
    row: ndarray,
    codes: ndarray,
    weights: ndarray,
    weight: float,
    is_manhattan: bool,
    column_sums: ndarray,
    sums: ndarray,
) -> None:
    for j in range(row.size):
        distance = row[j] if is_manhattan else np.sqrt(row[j])
        column_sums[j] += weight * distance
        row[j] = weights[j] * distance
    sums[:] = 0
    for j in range(row.size):
        sums[np.uint64(codes[j])] += row[j]


@compile_fastmath
def summarize_tile_kernel(
    a: ndarray,
    a_codes: ndarray,
    a_weights: ndarray,
    b_columns: ndarray,
    b_codes: ndarray,
    b_bounds: ndarray,
    b_weights: ndarray,
    is_manhattan: bool,
    has_same_clusters: bool,
    needs_extremes: bool,
    squares: ndarray,
    row_sums: ndarray,
    column_sums: ndarray,
    closest: ndarray,
    farthest: ndarray,
) -> None:
    """`squares` is the tile of squared distances, or a buffer for one row if `b_columns` is not empty."""
    for i in range(len(a_codes)):
        row = squares[0 if b_columns.size else i]
        if b_columns.size:
            compute_distances_from(a[i], b_columns, is_manhattan, row)
        code, weight = a_codes[i], a_weights[i]
        cluster_sums = column_sums[code]
        if needs_extremes:
            start, stop = (b_bounds[code], b_bounds[code + 1]) if has_same_clusters else (0, 0)
            closest[i] = min(_compute_range(row[:start])[0], _compute_range(row[stop:])[0])
            farthest[i] = _compute_range(row[start:stop])[1]
        if b_bounds.size * 8 > row.size:  # the clusters are too small for a vectorized loop each
            _sum_small_clusters(row, b_codes, b_weights, weight, is_manhattan, cluster_sums, row_sums[i])
            continue
        for k in range(b_bounds.size - 1):
            start, stop = np.uint64(b_bounds[k]), np.uint64(b_bounds[k + 1])
            total = row.dtype.type(0)
            if is_manhattan:
                for j in range(start, stop):
                    total += b_weights[j] * row[j]
                    cluster_sums[j] += weight * row[j]
            else:
                for j in range(start, stop):  # the square root's latency hides the additions
                    distance = np.sqrt(row[j])
                    total += b_weights[j] * distance
                    cluster_sums[j] += weight * distance
            row_sums[i, k] = total


@KERNELS.register(operations.summarize_tile)
def summarize_tile(backend: Backend, tile: TileRequest) -> TileSummary:
    a, b = tile.a, tile.b
    a_count, b_count = len(a.codes), len(b.codes)
    if tile.is_manhattan or prefers_differences(backend, a.points.shape[1]):
        points, b_columns, squares = a.points, b.points.T, np.empty((1, b_count), a.points.dtype)
    else:
        squares = tile.compute_squares()
        points = b_columns = squares[:0]
    dtype = squares.dtype
    a_weights, b_weights = (
        as_input(np.ones(len(side.codes), dtype) if side.weights is None else side.weights, dtype)
        for side in (a, b)
    )
    row_sums = np.empty((a_count, len(b.cluster_sizes)))
    column_sums = np.zeros((len(a.cluster_sizes), b_count), dtype)
    closest, farthest = np.zeros((2, a_count))
    summarize_tile_kernel(
        as_input(points), as_input(a.codes), a_weights,
        as_input(b_columns), as_input(b.codes), np.array([0, *accumulate(b.cluster_sizes)]), b_weights,
        tile.is_manhattan, tile.has_same_clusters, tile.needs_extremes,
        squares, row_sums, column_sums, closest, farthest,
    )  # fmt: skip
    closest, farthest = (x if tile.is_manhattan else np.sqrt(x) for x in (closest, farthest))
    return TileSummary(row_sums, backend.astype(column_sums).T, closest, farthest)
