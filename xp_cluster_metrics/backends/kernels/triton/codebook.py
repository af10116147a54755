"""The kernels for the error against given centroids. Each program takes a block of rows and of centroids."""

import torch
import triton
import triton.language as tl

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ...operations import codebook as operations
from ...operations.codebook import CodebookErrors, ErrorGradients
from ...operations.row_view import Centers, RowView, should_use_atomics
from ...operations.segment_sums import get_privatized_copy_count
from ..launch_plan import allocate_floats
from .launch import ELEMENTWISE_THREADS, KERNELS, allows_float_atomics, launch_kernel, make_contiguous
from .row_blocks import (
    allocate_gradient,
    get_row_block_grid,
    get_row_block_shape,
    load_residuals,
    load_weights,
    make_row_arguments,
)


@triton.jit(do_not_specialize=["row_count", "n_clusters", "copy_count"])
def block_errors_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_count, codes, weights,
    n_clusters, copy_count, residual_sums, block_totals,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write the error and the weight of each block. A centroid that isn't finite makes the error infinite."""
    block = tl.program_id(0).to(tl.int64)
    row_indices = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask = row_indices < row_count
    clusters, weight = tl.load(codes + row_indices, row_mask, 0), load_weights(weights, row_indices, row_mask)
    errors = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
    first_column = 0
    while first_column < n_features:
        columns = first_column + tl.arange(0, BLOCK_COLUMNS)
        column_mask = (columns < n_features)[None, :]
        residual = load_residuals(
            X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
            clusters, columns,
        )  # fmt: skip
        weighted = residual * weight[:, None]
        centroid_mask = (row_indices < n_clusters)[:, None] & column_mask
        centroid = tl.load(points + row_indices[:, None] * n_features + columns[None, :], centroid_mask, 0.0)
        errors += tl.where(tl.abs(centroid) < float("inf"), weighted * residual, float("inf"))
        if copy_count > 0:
            sum_row_indices = block % copy_count * n_clusters + clusters
            sum_indices = sum_row_indices[:, None] * n_features + columns[None, :]
            tl.atomic_add(residual_sums + sum_indices, weighted, row_mask[:, None] & column_mask, "relaxed")
        first_column += BLOCK_COLUMNS
    tl.store(block_totals + 2 * block, tl.sum(tl.sum(errors, 1), 0))
    tl.store(block_totals + 2 * block + 1, tl.sum(weight, 0))


@triton.jit(do_not_specialize=["block_count"])
def error_totals_kernel(  # type: ignore[no-untyped-def]
    block_totals, block_count, squared_error, total_weight, mean_error, is_finite, THREADS: tl.constexpr,
):  # fmt: skip
    errors, weights = tl.zeros((THREADS,), tl.float64), tl.zeros((THREADS,), tl.float64)
    start = 0
    while start < block_count:
        blocks = start + tl.arange(0, THREADS)
        errors += tl.load(block_totals + 2 * blocks, blocks < block_count, 0.0)
        weights += tl.load(block_totals + 2 * blocks + 1, blocks < block_count, 0.0)
        start += THREADS
    error, weight = tl.sum(errors, 0), tl.sum(weights, 0)
    tl.store(squared_error, error)
    tl.store(total_weight, weight)
    tl.store(mean_error, error / tl.where(weight == 0, 1.0, weight))
    tl.store(is_finite, error < float("inf"))


@KERNELS.register(operations.sum_codebook_errors, is_allowed=allows_float_atomics)
def sum_codebook_errors(
    backend: Backend, view: RowView, centroids: Array, with_residual_sums: bool
) -> tuple[CodebookErrors, Array | None]:
    if centroids.ndim > 2 or (with_residual_sums and not should_use_atomics(view)):
        return operations.sum_codebook_errors.portable(backend, view, centroids, with_residual_sums)
    row_count, block_shape = len(view.codes), get_row_block_shape(view.X.shape[1], 1024)
    block_count = ceil_divide(max(row_count, view.n_clusters), block_shape["BLOCK_ROWS"])
    copy_count = get_privatized_copy_count(backend, row_count, view.n_clusters) if with_residual_sums else 0
    residual_sums = backend.zeros(copy_count, *centroids.shape) if with_residual_sums else None
    block_totals = allocate_floats(backend, block_count, 2)
    launch_kernel(
        block_errors_kernel, (block_count,),
        *make_row_arguments(backend, view, Centers(centroids)), view.n_clusters, copy_count,
        block_totals if residual_sums is None else residual_sums, block_totals, **block_shape,
    )  # fmt: skip
    is_finite = torch.empty((), dtype=torch.bool, device=backend.device)
    errors = CodebookErrors._make([*(allocate_floats(backend) for _ in range(3)), is_finite])
    launch_kernel(error_totals_kernel, (1,), block_totals, block_count, *errors, THREADS=ELEMENTWISE_THREADS)
    return errors, residual_sums


@triton.jit(do_not_specialize=["row_count", "n_clusters", "copy_count"])
def codebook_gradients_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_count, codes, weights,
    n_clusters, copy_count, residual_sums, total_weight, grad_error, grad_mean, grad_centroids, grad_X,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    row_indices = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    column_mask = (columns < n_features)[None, :]
    out_indices = row_indices[:, None] * n_features + columns[None, :]
    factor = tl.zeros((), tl.float64)
    if grad_error is not None:
        factor += 2 * tl.load(grad_error)
    if grad_mean is not None:
        divisor = tl.load(total_weight)
        factor += 2 * tl.load(grad_mean) / tl.where(divisor == 0, 1.0, divisor)
    if grad_X is not None:
        row_mask = row_indices < row_count
        residual = load_residuals(
            X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
            tl.load(codes + row_indices, row_mask, 0), columns,
        )  # fmt: skip
        gradient = residual * factor * load_weights(weights, row_indices, row_mask)[:, None]
        tl.store(grad_X + out_indices, gradient.to(grad_X.dtype.element_ty), row_mask[:, None] & column_mask)
    if grad_centroids is not None:
        mask = (row_indices < n_clusters)[:, None] & column_mask
        sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
        copy = tl.zeros((), tl.int64)
        while copy < copy_count:
            sums += tl.load(residual_sums + copy * n_clusters * n_features + out_indices, mask, 0.0)
            copy += 1
        tl.store(grad_centroids + out_indices, (-factor * sums).to(grad_centroids.dtype.element_ty), mask)


@KERNELS.register(operations.compute_codebook_gradients)
def compute_codebook_gradients(
    backend: Backend,
    view: RowView,
    centroids: Array,
    total_weight: Array,
    grad_errors: ErrorGradients,
    residual_sums: Array | None,
    with_X_gradient: bool,
) -> tuple[Array | None, Array | None]:
    if centroids.ndim > 2:
        return operations.compute_codebook_gradients.portable(
            backend, view, centroids, total_weight, grad_errors, residual_sums, with_X_gradient
        )
    grad_centroids = None if residual_sums is None else centroids.new_empty(centroids.shape)
    grad_X = allocate_gradient(backend, view) if with_X_gradient else None
    copy_count, sums = 0 if residual_sums is None else len(residual_sums), make_contiguous(residual_sums)
    block_shape = get_row_block_shape(view.X.shape[1])
    grid = get_row_block_grid(max(len(view.codes), view.n_clusters), view.X.shape[1], block_shape)
    launch_kernel(
        codebook_gradients_kernel, grid,
        *make_row_arguments(backend, view, Centers(centroids)), view.n_clusters, copy_count, sums,
        total_weight, *grad_errors, grad_centroids, grad_X, **block_shape,
    )  # fmt: skip
    return grad_centroids, grad_X
