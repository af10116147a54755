"""Kernels that form the pooled scatter on tensor cores, and the gradient of its log-determinants.

A float32 value is split into float16 parts, x = high + low, whose three largest products keep 22 bits.
Tensor cores truncate when they accumulate, so they sum only `_STEP_ROWS` products. Those sums are added in
float32 for `_GROUP_ROWS` rows, and then in float64.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from ...arrays import Array, ceil_divide, split_into_slices
from ...backend import Backend
from ...operations import scatter as operations
from ...operations.row_view import Centers, RowView
from ...operations.scatter import Float32Hint
from ..launch_plan import allocate_floats
from .launch import KERNELS, TARGET_PROGRAM_COUNT, get_dot_block_size, launch_kernel
from .row_blocks import (
    allocate_gradient,
    get_row_block_grid,
    get_row_block_shape,
    load_residuals,
    load_weights,
    make_row_arguments,
)

_SPLIT_NORM = 2.0**15  # each column is scaled to this norm, so no value overflows float16
_STEP_ROWS, _GROUP_ROWS = 32, 1024
_PRODUCT_ROWS, _PRODUCT_DEPTH = 64, 16


@triton.jit(do_not_specialize=["row_count"])
def split_residuals_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_count, codes, weights,
    scales, out_high, out_low, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    row_indices = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    row_mask = row_indices < row_count
    x = load_residuals(
        X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
        tl.load(codes + row_indices, row_mask, 0), columns,
    )  # fmt: skip
    if weights is not None:
        x *= tl.sqrt(load_weights(weights, row_indices, row_mask))[:, None]
    scaled = (x * tl.load(scales + columns, columns < n_features, 0.0)[None, :]).to(tl.float32)
    high = scaled.to(tl.float16)
    out_indices = row_indices[:, None] * n_features + columns[None, :]
    mask = row_mask[:, None] & (columns < n_features)[None, :]
    tl.store(out_high + out_indices, high, mask)
    tl.store(out_low + out_indices, (scaled - high.to(tl.float32)).to(tl.float16), mask)


@triton.jit(do_not_specialize=["row_count"])
def gram_kernel(  # type: ignore[no-untyped-def]
    values, low_values, row_count, n_features, is_skipped, totals,
    BLOCK: tl.constexpr, STEP_ROWS: tl.constexpr, GROUP_ROWS: tl.constexpr,
):  # fmt: skip
    """Add to the upper triangle of a copy of `totals`. `values` is float64, or float16 with low parts."""
    if tl.program_id(0) > tl.program_id(1):
        return
    if is_skipped is not None:  # noqa: SIM102 (Triton resolves only this form at compile time)
        if tl.load(is_skipped):
            return
    i, j = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    i_mask, j_mask, copy_index = i < n_features, j < n_features, tl.program_id(2).to(tl.int64)
    out = totals + (copy_index * n_features + i[:, None]) * n_features + j[None, :]
    first_row = copy_index * GROUP_ROWS
    while first_row < row_count:
        sums = tl.zeros((BLOCK, BLOCK), tl.float64 if low_values is None else tl.float32)
        for step in range(0, GROUP_ROWS, STEP_ROWS):
            row_indices = first_row + step + tl.arange(0, STEP_ROWS)
            a_indices = row_indices[None, :] * n_features + i[:, None]
            b_indices = row_indices[:, None] * n_features + j[None, :]
            a_mask = (row_indices < row_count)[None, :] & i_mask[:, None]
            b_mask = (row_indices < row_count)[:, None] & j_mask[None, :]
            a, b = tl.load(values + a_indices, a_mask, 0.0), tl.load(values + b_indices, b_mask, 0.0)
            if low_values is None:
                sums = tl.dot(a, b, sums, input_precision="ieee", out_dtype=tl.float64)
            else:
                corrections = tl.dot(a, tl.load(low_values + b_indices, b_mask, 0.0))
                corrections = tl.dot(tl.load(low_values + a_indices, a_mask, 0.0), b, corrections)
                sums += tl.dot(a, b, corrections)
        mask = i_mask[:, None] & j_mask[None, :]
        tl.store(out, tl.load(out, mask, 0.0) + sums.to(tl.float64), mask)
        first_row += tl.num_programs(2) * GROUP_ROWS


class _GramAccumulator:
    """Sums the Gram matrices of chunks of rows. Each program adds to a copy of its own, without atomics."""

    def __init__(self, backend: Backend, view: RowView, max_block: int) -> None:
        self.backend, self.view, self.n_features = backend, view, view.X.shape[1]
        self.block = get_dot_block_size(self.n_features, max_block)
        self.block_count = ceil_divide(self.n_features, self.block)
        copy_count = ceil_divide(2 * TARGET_PROGRAM_COUNT, self.block_count * (self.block_count + 1))
        copy_count = min(copy_count, ceil_divide(len(view.codes), _GROUP_ROWS))
        self.totals = backend.zeros(copy_count, self.n_features, self.n_features)

    def iterate_chunks(self) -> Iterator[RowView]:
        chunk_size = self.backend.get_chunk_size(self.n_features) * 4
        for row_slice in split_into_slices(len(self.view.codes), chunk_size):
            yield self.view.select_rows(self.backend, row_slice)

    def add_rows(self, values: Array, low_values: Array | None, is_skipped: Array | None) -> None:
        launch_kernel(
            gram_kernel, (self.block_count, self.block_count, len(self.totals)),
            values, low_values, len(values), self.n_features, is_skipped, self.totals,
            BLOCK=self.block, STEP_ROWS=_STEP_ROWS, GROUP_ROWS=_GROUP_ROWS,
            num_warps=8 if self.block > 64 else 4, num_stages=2 if low_values is None else 3,
        )  # fmt: skip

    def compute_total(self) -> Array:
        upper = self.totals.sum(0)
        return upper.triu() + upper.triu(1).T


@KERNELS.register(operations.compute_split_scatter)
def compute_split_scatter(backend: Backend, view: RowView, centers: Centers, column_norms: Array) -> Array:
    gram, scales = _GramAccumulator(backend, view, max_block=128), _SPLIT_NORM / column_norms
    n_features, block_shape = gram.n_features, get_row_block_shape(gram.n_features)
    for chunk in gram.iterate_chunks():
        high, low = view.X.new_empty((2, len(chunk.codes), n_features), dtype=torch.float16)
        launch_kernel(
            split_residuals_kernel, get_row_block_grid(len(high), n_features, block_shape),
            *make_row_arguments(backend, chunk, centers), scales, high, low, **block_shape,
        )  # fmt: skip
        gram.add_rows(high, low, None)
    return gram.compute_total() / scales / scales[:, None]


@triton.jit
def _multiply_residuals(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask, clusters,
    matrix, columns, depth, inverse_norms, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Return `residuals[:, :depth] @ matrix[:depth, columns]`. With `inverse_norms`, `matrix` is float32."""
    product = tl.zeros((row_indices.shape[0], columns.shape[0]), matrix.dtype.element_ty)
    start = 0
    while start < depth:
        k = start + tl.arange(0, BLOCK_DEPTH)
        x = load_residuals(
            X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
            clusters, k,
        )  # fmt: skip
        if X.dtype.element_ty.primitive_bitwidth < 32:
            # Triton 3.6 can't compile a float64 product whose operand it can trace to such a load.
            x = tl.sum(x[:, :, None], 2)
        mask = (k < n_features)[:, None] & (columns < n_features)[None, :]
        block = tl.load(matrix + k[:, None] * n_features + columns[None, :], mask, 0.0)
        if inverse_norms is None:
            product = tl.dot(x, block, product, input_precision="ieee", out_dtype=tl.float64)
        else:
            scaled = (x * tl.load(inverse_norms + k, k < n_features, 0.0)[None, :]).to(tl.float32)
            product += tl.dot(scaled, block, input_precision="tf32x3")
        start += BLOCK_DEPTH
    return product.to(tl.float64)


@triton.jit(do_not_specialize=["row_count"])
def transform_residuals_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_count, codes, weights,
    basis, is_skipped, out, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    if tl.load(is_skipped):
        return
    block_count = tl.cdiv(n_features, BLOCK_COLUMNS)  # adjacent programs read the same rows, from the cache
    row_indices = (tl.program_id(0) // block_count).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first_column, row_mask = tl.program_id(0) % block_count * BLOCK_COLUMNS, row_indices < row_count
    columns = first_column + tl.arange(0, BLOCK_COLUMNS)
    product = _multiply_residuals(
        X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
        tl.load(codes + row_indices, row_mask, 0), basis, columns,
        tl.minimum(first_column + BLOCK_COLUMNS, n_features), None, BLOCK_DEPTH,
    )  # fmt: skip
    product *= tl.sqrt(load_weights(weights, row_indices, row_mask))[:, None]
    mask = row_mask[:, None] & (columns < n_features)[None, :]
    tl.store(out + row_indices[:, None] * n_features + columns[None, :], product, mask)


def _launch_product(kernel: triton.KernelInterface, *arguments: Array) -> None:
    """Launch a kernel whose programs each write a block of the last argument."""
    row_count, n_features = arguments[-1].shape
    column_count = get_dot_block_size(n_features, 64)
    launch_kernel(
        kernel, (ceil_divide(row_count, _PRODUCT_ROWS) * ceil_divide(n_features, column_count),),
        *arguments, BLOCK_ROWS=_PRODUCT_ROWS, BLOCK_COLUMNS=column_count, BLOCK_DEPTH=_PRODUCT_DEPTH,
    )  # fmt: skip


@KERNELS.register(operations.refine_scatter)
def refine_scatter(
    backend: Backend, view: RowView, centers: Centers, basis: Array, estimate: Array, is_accurate: Array
) -> Array:
    gram, basis = _GramAccumulator(backend, view, max_block=64), basis.contiguous()
    for chunk in gram.iterate_chunks():
        values = allocate_floats(backend, len(chunk.codes), gram.n_features)
        row_arguments = make_row_arguments(backend, chunk, centers)
        _launch_product(transform_residuals_kernel, *row_arguments, basis, is_accurate, values)
        gram.add_rows(values, None, is_accurate)
    return torch.where(is_accurate, estimate, gram.compute_total())


@triton.jit(do_not_specialize=["row_count"])
def scatter_gradient_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_count, codes, weights,
    matrix, shifts, factor, is_accurate, scaled_matrix, inverse_norms, out,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    block_count = tl.cdiv(n_features, BLOCK_COLUMNS)
    row_indices = (tl.program_id(0) // block_count).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(0) % block_count * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    row_mask, column_mask = row_indices < row_count, columns < n_features
    clusters, mask = tl.load(codes + row_indices, row_mask, 0), row_mask[:, None] & column_mask[None, :]
    # Only one of the two products has a depth above zero.
    gradient = tl.load(shifts + clusters[:, None] * n_features + columns[None, :], mask, 0.0)
    float64_depth = n_features
    if is_accurate is not None:
        float64_depth = tl.where(tl.load(is_accurate), 0, n_features)
        product = _multiply_residuals(
            X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
            clusters, scaled_matrix, columns, n_features - float64_depth, inverse_norms, BLOCK_DEPTH,
        )  # fmt: skip
        gradient -= product * tl.load(inverse_norms + columns, column_mask, 0.0)[None, :]
    gradient -= _multiply_residuals(
        X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
        clusters, matrix, columns, float64_depth, None, BLOCK_DEPTH,
    )  # fmt: skip
    factors = (tl.load(factor) * load_weights(weights, row_indices, row_mask))[:, None]
    gradient = tl.where(factors == 0, 0.0, gradient * factors).to(out.dtype.element_ty)
    tl.store(out + row_indices[:, None] * n_features + columns[None, :], gradient, mask)


@KERNELS.register(operations.compute_scatter_gradient)
def compute_scatter_gradient(
    backend: Backend,
    view: RowView,
    centers: Centers,
    matrix: Array,
    shifts: Array,
    factor: Array,
    hint: Float32Hint | None,
) -> Array:
    out, matrix = allocate_gradient(backend, view), matrix.contiguous()
    float32_arguments: tuple[Array | None, ...] = (None, None, None)
    if hint:  # at unit column norms, the matrix and the residuals are within float32's range
        norms = hint.column_norms
        float32_arguments = hint.is_accurate, (matrix * norms * norms[:, None]).float(), 1 / norms
    row_arguments = make_row_arguments(backend, view, centers)
    _launch_product(
        scatter_gradient_kernel, *row_arguments, matrix, shifts.contiguous(), factor, *float32_arguments, out
    )
    return out
