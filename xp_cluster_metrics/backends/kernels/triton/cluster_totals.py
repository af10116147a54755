"""Kernels that reduce the per-cluster moments over all clusters."""

import torch
import triton
import triton.language as tl

from ...arrays import FLOAT64_EPS, Array, ceil_divide
from ...backend import Backend
from ...libraries.torch_autograd import requires_gradient
from ...operations import cluster_totals as operations
from ...operations import moments as moment_operations
from ...operations.cluster_totals import ClusterTotals
from ...operations.moments import CentralMoments, OverallMean
from ..launch_plan import allocate_floats
from .launch import ELEMENTWISE_THREADS, KERNELS, MAX_SERIAL_ELEMENTS, launch_kernel

_ROUNDING_FACTOR = tl.constexpr((4 * FLOAT64_EPS) ** 2)  # a power of two, and so exact in float32
_MAX_SUMMED_ROWS = tl.constexpr(operations.MAX_SUMMED_ROWS)
_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 64
_MEAN_ROWS, _MEAN_COLUMNS = 128, 8


@triton.jit(do_not_specialize=["n_clusters", "square_count"])
def totals_kernel(  # type: ignore[no-untyped-def]
    counts, n_clusters, squares, square_count, total_weight, within_squares, nonempty_count, is_finite,
    THREADS: tl.constexpr,
):  # fmt: skip
    weights = tl.zeros((THREADS,), tl.float64)
    nonempty = tl.zeros((THREADS,), tl.float64)
    errors = tl.zeros((THREADS,), tl.float64)
    start = 0
    while start < square_count:
        indices = start + tl.arange(0, THREADS)
        count = tl.load(counts + indices, indices < n_clusters, 0.0)
        weights += count
        nonempty += (count > 0).to(tl.float64)
        errors += tl.load(squares + indices, indices < square_count, 0.0)
        start += THREADS
    weight, error = tl.sum(weights, 0), tl.sum(errors, 0)
    tl.store(total_weight, weight)
    tl.store(nonempty_count, tl.sum(nonempty, 0))
    tl.store(within_squares, error)
    tl.store(is_finite, (error < float("inf")) | (weight == 0))


@KERNELS.register(operations.sum_cluster_totals)
def sum_cluster_totals(backend: Backend, counts: Array, squares: Array) -> ClusterTotals:
    if counts.ndim > 1 or len(counts) > MAX_SERIAL_ELEMENTS:
        return operations.sum_cluster_totals.portable(backend, counts, squares)
    is_finite = torch.empty((), dtype=torch.bool, device=backend.device)
    out = ClusterTotals._make([*(allocate_floats(backend) for _ in range(3)), is_finite])
    errors = squares.detach() if squares.numel() <= MAX_SERIAL_ELEMENTS else squares.detach().sum(1)
    launch_kernel(
        totals_kernel, (1,),
        counts.contiguous(), len(counts), errors.contiguous(), errors.numel(), *out,
        THREADS=ELEMENTWISE_THREADS,
    )  # fmt: skip
    if not backend.is_differentiable:
        return out
    # `counts` requires a gradient if it is summed from differentiable soft assignments.
    total_weight = counts.sum() if requires_gradient(counts) else out.total_weight
    return out._replace(total_weight=total_weight, within_squares=squares.sum())


@triton.jit(do_not_specialize=["n_clusters"])
def overall_mean_kernel(  # type: ignore[no-untyped-def]
    counts, total_weight, anchors, offsets, n_clusters, n_features, mean_anchor, mean_offset, centered,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each program handles a few columns of all clusters, so no program needs another's results."""
    columns = tl.program_id(0).to(tl.int64) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    column_mask, block = columns < n_features, tl.arange(0, BLOCK_ROWS).to(tl.int64)
    max_count, max_count_index = tl.full((), -1.0, tl.float64), tl.zeros((), tl.int64)
    start = 0
    while start < n_clusters:
        count = tl.load(counts + start + block, start + block < n_clusters, -1.0)
        max_count_index = tl.where(
            tl.max(count, 0) > max_count, start + tl.argmax(count, 0).to(tl.int64), max_count_index
        )
        max_count = tl.maximum(max_count, tl.max(count, 0))
        start += BLOCK_ROWS
    origin = tl.load(anchors + max_count_index * n_features + columns, column_mask, 0.0)[None, :]
    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
    start = 0
    while start < n_clusters:
        indices = (start + block)[:, None] * n_features + columns[None, :]
        mask = (start + block < n_clusters)[:, None] & column_mask[None, :]
        fractions = tl.load(counts + start + block, start + block < n_clusters, 0.0) / tl.load(total_weight)
        centroids = (tl.load(anchors + indices, mask, 0.0) - origin) + tl.load(offsets + indices, mask, 0.0)
        sums += fractions[:, None] * centroids
        start += BLOCK_ROWS
    mean = tl.sum(sums, 0)[None, :]
    tl.store(mean_anchor + columns[None, :], origin, column_mask[None, :])
    tl.store(mean_offset + columns[None, :], mean, column_mask[None, :])
    start = 0
    while start < n_clusters:
        indices = (start + block)[:, None] * n_features + columns[None, :]
        mask = (start + block < n_clusters)[:, None] & column_mask[None, :]
        centroids = (tl.load(anchors + indices, mask, 0.0) - origin) + tl.load(offsets + indices, mask, 0.0)
        tl.store(centered + indices, centroids - mean, mask)
        start += BLOCK_ROWS


@KERNELS.register(moment_operations.compute_overall_mean)
def compute_overall_mean(
    backend: Backend, counts: Array, total_weight: Array, anchors: Array, offsets: Array
) -> OverallMean:
    if counts.ndim > 1 or len(counts) * _MEAN_COLUMNS > MAX_SERIAL_ELEMENTS:
        return moment_operations.compute_overall_mean.portable(
            backend, counts, total_weight, anchors, offsets
        )
    n_clusters, n_features = anchors.shape
    out = [allocate_floats(backend, row_count, n_features) for row_count in (1, 1, n_clusters)]
    launch_kernel(
        overall_mean_kernel, (ceil_divide(n_features, _MEAN_COLUMNS),),
        counts.contiguous(), total_weight, anchors.contiguous(), offsets.contiguous(), n_clusters, n_features,
        *out, BLOCK_ROWS=_MEAN_ROWS, BLOCK_COLUMNS=_MEAN_COLUMNS,
    )  # fmt: skip
    return OverallMean(*out)


@triton.jit
def reduce_rows(  # type: ignore[no-untyped-def]
    matrix, row_indices, row_mask, column_count, SQUARE: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Return the sums, or the sums of squares, of some rows of a contiguous float64 matrix."""
    total = tl.zeros(row_indices.shape, tl.float64)
    start = 0
    while start < column_count:
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        mask = row_mask[:, None] & (columns < column_count)[None, :]
        x = tl.load(matrix + row_indices[:, None] * column_count + columns[None, :], mask, 0.0)
        total += tl.sum(x * x if SQUARE else x, 1)
        start += BLOCK_COLUMNS
    return total


@triton.jit
def compute_rounding_errors(  # type: ignore[no-untyped-def]
    count, offsets, squares, n_features, square_count, clusters, mask, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """As `operations.compute_squared_rounding_errors`."""
    cluster_sse = reduce_rows(squares, clusters, mask, square_count, False, BLOCK_COLUMNS)
    squared_offsets = reduce_rows(offsets, clusters, mask, n_features, True, BLOCK_COLUMNS)
    mean_squares = cluster_sse / tl.where(count == 0, 1.0, count) + squared_offsets
    return tl.minimum(tl.maximum(count, 1.0), _MAX_SUMMED_ROWS) * _ROUNDING_FACTOR * mean_squares


@triton.jit(do_not_specialize=["n_clusters", "square_count"])
def between_squares_kernel(  # type: ignore[no-untyped-def]
    counts, offsets, squares, centered, n_clusters, n_features, square_count, partial_sums,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    clusters = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mask = clusters < n_clusters
    count = tl.load(counts + clusters, mask, 0.0)
    squared_norms = reduce_rows(centered, clusters, mask, n_features, True, BLOCK_COLUMNS)
    errors = compute_rounding_errors(
        count, offsets, squares, n_features, square_count, clusters, mask, BLOCK_COLUMNS
    )
    tl.store(partial_sums + 2 * tl.program_id(0), tl.sum(count * squared_norms, 0))
    tl.store(partial_sums + 2 * tl.program_id(0) + 1, tl.sum(count * errors, 0))


@KERNELS.register(operations.compute_between_squares)
def compute_between_squares(backend: Backend, moments: CentralMoments, centered: Array) -> Array:
    if centered.ndim > 2:
        return operations.compute_between_squares.portable(backend, moments, centered)
    partial_sums = allocate_floats(backend, ceil_divide(len(centered), _BLOCK_ROWS), 2)
    launch_kernel(
        between_squares_kernel, (len(partial_sums),),
        *(x.contiguous() for x in (moments.counts, moments.offsets, moments.squares, centered)),
        *centered.shape, moments.squares.shape[1], partial_sums,
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS,
    )  # fmt: skip
    between_squares, threshold = partial_sums.sum(0)
    return between_squares.masked_fill(between_squares <= threshold, 0.0)
