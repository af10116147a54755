"""Kernels over the rows of X. `launch_plan` describes their segments."""

from typing import Any

import cupy
from cupyx import jit

from ...arrays import Array
from ...backend import Backend
from ...operations import residuals as operations
from ...operations.residuals import ResidualSums
from ...operations.row_view import Centers, RowView
from ...operations.segment_sums import Segments
from ..launch_plan import sum_segment_radii, sum_segment_residuals
from .launch import KERNELS, compile_rawkernel, flatten_with_strides, launch_kernel

_WARP_SIZE = 32
_FULL_WARP_MASK = 0xFFFFFFFF
_BLOCK_THREADS = 128
_SEGMENT_LENGTH = 256  # short, since one thread reads a column of the whole segment


def _make_row_arguments(X: Array, segments: Segments, weights: Array | None) -> tuple[Any, ...]:
    weights = cupy.broadcast_to(cupy.ones(1), segments.order.shape) if weights is None else weights
    return *flatten_with_strides(X), X.shape[1], *segments, weights


@compile_rawkernel
def moments_kernel(
    X: Array, row_stride: int, column_stride: int, n_features: int, order: Array, clusters: Array,
    starts: Array, stops: Array, weights: Array, anchors: Array, counts: Array, sums: Array, squares: Array,
) -> None:  # fmt: skip
    """Each thread sums one column of one segment, so that the reads of adjacent threads coalesce."""
    thread = cupy.int64(jit.blockIdx.x) * jit.blockDim.x + jit.threadIdx.x
    segment = thread // n_features
    column = thread % n_features
    if segment < clusters.size:
        anchor = anchors[clusters[segment] * n_features + column]
        count = cupy.float64(0)
        total = cupy.float64(0)
        square = cupy.float64(0)
        for sorted_index in range(starts[segment], stops[segment]):
            weight = weights[sorted_index]
            residual = cupy.float64(X[order[sorted_index] * row_stride + column * column_stride]) - anchor
            count += weight
            total += weight * residual
            square += weight * residual * residual
        sums[thread] = total
        squares[thread] = square
        if column == 0:
            counts[segment] = count


def _launch_moments(
    X: Array, segments: Segments, weights: Array | None, anchors: Array, out: ResidualSums
) -> None:
    arguments = *_make_row_arguments(X, segments, weights), cupy.ascontiguousarray(anchors), *out
    launch_kernel(moments_kernel, len(segments.clusters) * X.shape[1], _BLOCK_THREADS, *arguments)


@KERNELS.register(operations.sum_residuals)
def sum_residuals(backend: Backend, view: RowView, anchors: Array | None, per_feature: bool) -> ResidualSums:
    return sum_segment_residuals(backend, view, anchors, per_feature, _launch_moments, _SEGMENT_LENGTH)


@compile_rawkernel
def radii_kernel(
    X: Array, row_stride: int, column_stride: int, n_features: int, order: Array, clusters: Array,
    starts: Array, stops: Array, weights: Array, points: Array, offsets: Array, threads_per_row: int,
    sums: Array,
) -> None:  # fmt: skip
    """Each warp sums one segment. `threads_per_row` of its threads, a power of two, share each row."""
    thread = cupy.int64(jit.blockIdx.x) * jit.blockDim.x + jit.threadIdx.x
    segment = thread // _WARP_SIZE
    lane = thread % _WARP_SIZE
    row_lane = lane % threads_per_row
    if segment < clusters.size:
        center_start = clusters[segment] * n_features
        stop = stops[segment]
        total = cupy.float64(0)
        for first_index in range(starts[segment], stop, _WARP_SIZE // threads_per_row):
            sorted_index = first_index + lane // threads_per_row
            square = cupy.float64(0)
            if sorted_index < stop:
                row_start = order[sorted_index] * row_stride
                for column in range(row_lane, n_features, threads_per_row):
                    residual = cupy.float64(X[row_start + column * column_stride])
                    residual -= points[center_start + column]
                    residual -= offsets[center_start + column]
                    square += residual * residual
            lane_mask = 1
            while lane_mask < threads_per_row:
                square += jit.shfl_xor_sync(_FULL_WARP_MASK, square, lane_mask)
                lane_mask *= 2
            if sorted_index < stop and row_lane == 0:
                total += weights[sorted_index] * cupy.sqrt(square)
        lane_mask = 1
        while lane_mask < _WARP_SIZE:
            total += jit.shfl_xor_sync(_FULL_WARP_MASK, total, lane_mask)
            lane_mask *= 2
        if lane == 0:
            sums[segment] = total


def _launch_radii(
    X: Array, segments: Segments, weights: Array | None, points: Array, offsets: Array, out: Array
) -> None:
    threads_per_row = min(_WARP_SIZE, 1 << (X.shape[1] - 1).bit_length())
    centers = map(cupy.ascontiguousarray, (points, offsets))
    arguments = *_make_row_arguments(X, segments, weights), *centers, threads_per_row, out
    launch_kernel(radii_kernel, len(segments.clusters) * _WARP_SIZE, _BLOCK_THREADS, *arguments)


@KERNELS.register(operations.sum_radii)
def sum_radii(backend: Backend, view: RowView, centers: Centers) -> Array:
    return sum_segment_radii(backend, view, centers, _launch_radii)
