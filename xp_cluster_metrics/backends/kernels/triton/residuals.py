"""Kernels over the rows of X. `launch_plan` describes their segments."""

import triton
import triton.language as tl

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ...operations import residuals as operations
from ...operations.residuals import ResidualSums
from ...operations.row_view import Centers, RowView
from ...operations.segment_sums import Segments
from ..launch_plan import allocate_floats, sum_segment_radii, sum_segment_residuals
from .launch import KERNELS, launch_kernel, load_float64
from .row_blocks import (
    allocate_gradient,
    get_row_block_grid,
    get_row_block_shape,
    load_residuals,
    load_weights,
    make_row_arguments,
)

_SEGMENT_LENGTH = 1024


@triton.jit
def moments_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, order, clusters, starts, stops, weights, anchors,
    counts, sums, squares,
    WEIGHTED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    segment = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    column_mask = columns < n_features
    anchor = tl.load(anchors + tl.load(clusters + segment) * n_features + columns, column_mask, 0.0)
    count = tl.zeros((BLOCK_ROWS,), tl.float64)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
    square = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
    start, stop = tl.load(starts + segment), tl.load(stops + segment)
    while start < stop:
        sorted_indices = start + tl.arange(0, BLOCK_ROWS)
        row_mask = sorted_indices < stop
        mask = row_mask[:, None] & column_mask[None, :]
        row = tl.load(order + sorted_indices, row_mask, 0)
        x = load_float64(X, row[:, None] * row_stride + columns[None, :] * column_stride, mask)
        residual = tl.where(mask, x - anchor[None, :], 0.0)
        if WEIGHTED:
            weight = tl.load(weights + sorted_indices, row_mask, 0.0)
            weighted = residual * weight[:, None]
        else:
            weight = row_mask.to(tl.float64)
            weighted = residual
        count += weight
        total += weighted
        square += weighted * residual
        start += BLOCK_ROWS
    tl.store(sums + segment * n_features + columns, tl.sum(total, 0), column_mask)
    tl.store(squares + segment * n_features + columns, tl.sum(square, 0), column_mask)
    tl.store(counts + segment, tl.sum(count, 0), tl.program_id(1) == 0)


def _launch_moments(
    X: Array, segments: Segments, weights: Array | None, anchors: Array, out: ResidualSums
) -> None:
    block_shape = get_row_block_shape(X.shape[1])
    launch_kernel(
        moments_kernel, (len(segments.clusters), ceil_divide(X.shape[1], block_shape["BLOCK_COLUMNS"])),
        X, *X.stride(), X.shape[1], *segments, out.counts if weights is None else weights,
        anchors.contiguous(), *out, WEIGHTED=weights is not None, **block_shape,
    )  # fmt: skip


@KERNELS.register(operations.sum_residuals)
def sum_residuals(backend: Backend, view: RowView, anchors: Array | None, per_feature: bool) -> ResidualSums:
    return sum_segment_residuals(backend, view, anchors, per_feature, _launch_moments, _SEGMENT_LENGTH)


@triton.jit
def radii_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, order, clusters, starts, stops, weights, points, offsets,
    sums,
    WEIGHTED: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    segment = tl.program_id(0).to(tl.int64)
    center_start = tl.load(clusters + segment) * n_features
    total = tl.zeros((BLOCK_ROWS,), tl.float64)
    start, stop = tl.load(starts + segment), tl.load(stops + segment)
    while start < stop:
        sorted_indices = start + tl.arange(0, BLOCK_ROWS)
        row_mask = sorted_indices < stop
        row = tl.load(order + sorted_indices, row_mask, 0)
        square = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
        first_column = 0
        while first_column < n_features:
            columns = (first_column + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
            column_mask = columns < n_features
            mask = row_mask[:, None] & column_mask[None, :]
            x = load_float64(X, row[:, None] * row_stride + columns[None, :] * column_stride, mask)
            x -= tl.load(points + center_start + columns, column_mask, 0.0)[None, :]
            x -= tl.load(offsets + center_start + columns, column_mask, 0.0)[None, :]
            residual = tl.where(mask, x, 0.0)
            square += residual * residual
            first_column += BLOCK_COLUMNS
        radius = tl.sqrt(tl.sum(square, 1))
        if WEIGHTED:
            radius *= tl.load(weights + sorted_indices, row_mask, 0.0)
        total += radius
        start += BLOCK_ROWS
    tl.store(sums + segment, tl.sum(total, 0))


def _launch_radii(
    X: Array, segments: Segments, weights: Array | None, points: Array, offsets: Array, out: Array
) -> None:
    launch_kernel(
        radii_kernel, (len(segments.clusters),),
        X, *X.stride(), X.shape[1], *segments, out if weights is None else weights,
        points.contiguous(), offsets.contiguous(), out,
        WEIGHTED=weights is not None, **get_row_block_shape(X.shape[1]),
    )  # fmt: skip


@KERNELS.register(operations.sum_radii)
def sum_radii(backend: Backend, view: RowView, centers: Centers) -> Array:
    return sum_segment_radii(backend, view, centers, _launch_radii)


@triton.jit(do_not_specialize=["row_count"])
def gradient_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_count, codes, weights,
    factors, shifts, out, PER_FEATURE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write the gradient, or if `factors` is None the residuals times the square roots of the weights."""
    row_indices = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    row_mask = row_indices < row_count
    clusters = tl.load(codes + row_indices, row_mask, 0)
    mask = row_mask[:, None] & (columns < n_features)[None, :]
    x = load_residuals(
        X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask, clusters,
        columns,
    )  # fmt: skip
    weight = load_weights(weights, row_indices, row_mask)[:, None]
    if factors is None:
        x *= tl.sqrt(weight)
    else:
        center_indices = clusters[:, None] * n_features + columns[None, :]
        if PER_FEATURE:
            x *= tl.load(factors + center_indices, mask, 0.0)
        else:
            x *= tl.load(factors + clusters, row_mask, 0.0)[:, None]
        x = (x + tl.load(shifts + center_indices, mask, 0.0)) * weight
    tl.store(out + row_indices[:, None] * n_features + columns[None, :], x.to(out.dtype.element_ty), mask)


def _launch_per_element(
    backend: Backend, view: RowView, centers: Centers, factors: Array | None, shifts: Array | None, out: Array
) -> Array:
    (row_count, n_features), block_shape = out.shape, get_row_block_shape(out.shape[1])
    launch_kernel(
        gradient_kernel, get_row_block_grid(row_count, n_features, block_shape),
        *make_row_arguments(backend, view, centers), factors, shifts, out,
        PER_FEATURE=factors is not None and factors.shape[1] > 1, **block_shape,
    )  # fmt: skip
    return out


@KERNELS.register(operations.compute_weighted_residuals)
def compute_weighted_residuals(backend: Backend, view: RowView, centers: Centers) -> Array:
    out = allocate_floats(backend, len(view.codes), view.X.shape[1])
    return _launch_per_element(backend, view, centers, None, None, out)


@KERNELS.register(operations.compute_residual_gradient)
def compute_residual_gradient(
    backend: Backend, view: RowView, centers: Centers, factors: Array, shifts: Array
) -> Array:
    out = allocate_gradient(backend, view)
    return _launch_per_element(backend, view, centers, factors.contiguous(), shifts.contiguous(), out)
