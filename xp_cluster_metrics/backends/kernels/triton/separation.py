"""Kernels for the distances between centroids: one writes their matrix, and one reduces its rows."""

import triton
import triton.language as tl

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ...operations import separation as operations
from ...operations.moments import CentralMoments
from ...operations.separation import Separation
from ..launch_plan import allocate_floats
from .cluster_totals import compute_rounding_errors
from .launch import KERNELS, launch_kernel

_PAIR_BLOCK, _PAIR_FEATURES = 16, 8
_REDUCED_ROWS, _REDUCED_COLUMNS = 4, 128


@triton.jit(do_not_specialize=["n_clusters"])
def centroid_distances_kernel(  # type: ignore[no-untyped-def]
    anchors, offsets, n_clusters, n_features, out, BLOCK: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    if tl.program_id(0) > tl.program_id(1):  # the mirrored block writes these too
        return
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    j = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    squares = tl.zeros((BLOCK, BLOCK, BLOCK_COLUMNS), tl.float64)
    start = 0
    while start < n_features:
        columns = (start + tl.arange(0, BLOCK_COLUMNS))[None, None, :]
        a, a_mask = i[:, None, None] * n_features + columns, (i < n_clusters)[:, None, None]
        b, b_mask = j[None, :, None] * n_features + columns, (j < n_clusters)[None, :, None]
        a_mask, b_mask = a_mask & (columns < n_features), b_mask & (columns < n_features)
        differences = tl.load(anchors + a, a_mask, 0.0) - tl.load(anchors + b, b_mask, 0.0)
        differences += tl.load(offsets + a, a_mask, 0.0) - tl.load(offsets + b, b_mask, 0.0)
        squares += differences * differences
        start += BLOCK_COLUMNS
    total, mask = tl.sum(squares, 2), (i < n_clusters)[:, None] & (j < n_clusters)[None, :]
    tl.store(out + i[:, None] * n_clusters + j[None, :], total, mask)
    if tl.program_id(0) < tl.program_id(1):
        tl.store(out + j[None, :] * n_clusters + i[:, None], total, mask)


@triton.jit
def _update_maximum(maxima, indices, values, start):  # type: ignore[no-untyped-def]
    """Return each row's running maximum and its first column, given a block of columns from `start`."""
    # With NaN in a row, `argmax` could return any column, including one from `n_clusters` on.
    values = tl.where(values > -float("inf"), values, -float("inf"))
    block_maxima = tl.max(values, 1)
    indices = tl.where(block_maxima > maxima, start + tl.argmax(values, 1).to(tl.int64), indices)
    return tl.maximum(maxima, block_maxima), indices


@triton.jit
def _invert_positive(x):  # type: ignore[no-untyped-def]
    return tl.where(x > 0, 1.0 / tl.where(x > 0, x, 1.0), 0.0)


@triton.jit(do_not_specialize=["n_clusters", "square_count"])
def separation_kernel(  # type: ignore[no-untyped-def]
    matrix, counts, offsets, squares, radius_sums, n_clusters, n_features, square_count,
    out_nearest, out_farthest, out_sums, out_overlap, out_nearest_cluster, out_farthest_cluster,
    out_overlap_cluster, out_overlap_factor,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mask = i < n_clusters
    count = tl.load(counts + i, mask, 0.0)
    radius = tl.load(radius_sums + i, mask, 0.0) * _invert_positive(count)
    negated_nearest = tl.full((BLOCK_ROWS,), -float("inf"), tl.float64)
    farthest = tl.zeros((BLOCK_ROWS,), tl.float64)
    overlap = tl.zeros((BLOCK_ROWS,), tl.float64)
    sums = tl.zeros((BLOCK_ROWS,), tl.float64)
    nearest_cluster = tl.zeros((BLOCK_ROWS,), tl.int64)
    farthest_cluster = tl.zeros((BLOCK_ROWS,), tl.int64)
    overlap_cluster = tl.zeros((BLOCK_ROWS,), tl.int64)
    start = 0
    while start < n_clusters:
        j = start + tl.arange(0, BLOCK_COLUMNS)
        other_count = tl.load(counts + j, j < n_clusters, 0.0)
        other_radius = tl.load(radius_sums + j, j < n_clusters, 0.0) * _invert_positive(other_count)
        is_pair = (count > 0)[:, None] & (other_count > 0)[None, :] & (i[:, None] != j[None, :])
        pair_squares = tl.load(matrix + i[:, None] * n_clusters + j[None, :], is_pair, 0.0)
        distances = tl.sqrt(pair_squares)
        ratios = (radius[:, None] + other_radius[None, :]) * _invert_positive(distances)
        negated = tl.where(is_pair, -pair_squares, -float("inf"))
        negated_nearest, nearest_cluster = _update_maximum(negated_nearest, nearest_cluster, negated, start)
        farthest, farthest_cluster = _update_maximum(farthest, farthest_cluster, pair_squares, start)
        overlap, overlap_cluster = _update_maximum(overlap, overlap_cluster, ratios, start)
        sums += tl.sum(distances, 1)
        start += BLOCK_COLUMNS
    errors = compute_rounding_errors(
        count, offsets, squares, n_features, square_count, i, mask, BLOCK_COLUMNS
    )
    has_overlap_cluster = (count > 0) & (tl.load(counts + overlap_cluster) > 0)
    overlap_square = tl.load(matrix + i * n_clusters + overlap_cluster, has_overlap_cluster, 0.0)
    tl.store(out_nearest + i, tl.where(-negated_nearest <= 2 * errors, 0.0, -negated_nearest), mask)
    tl.store(out_farthest + i, farthest, mask)
    tl.store(out_sums + i, sums, mask)
    tl.store(out_overlap + i, overlap, mask)
    tl.store(out_nearest_cluster + i, nearest_cluster, mask)
    tl.store(out_farthest_cluster + i, farthest_cluster, mask)
    tl.store(out_overlap_cluster + i, overlap_cluster, mask)
    tl.store(out_overlap_factor + i, _invert_positive(tl.sqrt(overlap_square)), mask)


@KERNELS.register(operations.reduce_centroid_pairs)
def reduce_centroid_pairs(backend: Backend, moments: CentralMoments, radius_sums: Array) -> Separation:
    counts, anchors, offsets, squares = (x.contiguous() for x in moments)
    n_clusters, n_features = anchors.shape
    matrix = allocate_floats(backend, n_clusters, n_clusters)
    block_count = ceil_divide(n_clusters, _PAIR_BLOCK)
    launch_kernel(
        centroid_distances_kernel, (block_count, block_count),
        anchors, offsets, n_clusters, n_features, matrix, BLOCK=_PAIR_BLOCK, BLOCK_COLUMNS=_PAIR_FEATURES,
    )  # fmt: skip
    out = Separation._make(
        counts.new_empty(n_clusters, dtype=backend.int_dtype if name.endswith("_cluster") else None)
        for name in Separation._fields
    )
    launch_kernel(
        separation_kernel, (ceil_divide(n_clusters, _REDUCED_ROWS),),
        matrix, counts, offsets, squares, radius_sums.contiguous(), n_clusters, n_features, squares.shape[1],
        *out, BLOCK_ROWS=_REDUCED_ROWS, BLOCK_COLUMNS=_REDUCED_COLUMNS,
    )  # fmt: skip
    return out
