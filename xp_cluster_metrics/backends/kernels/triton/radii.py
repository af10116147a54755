"""Kernels for the distances from unsorted rows to their centroids, and for their gradient."""

import triton
import triton.language as tl

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ...operations import radii as operations
from ...operations.radii import RadiusSums
from ...operations.row_view import Centers, RowView
from ...operations.segment_sums import get_privatized_copy_count
from .launch import KERNELS, allows_float_atomics, launch_kernel
from .row_blocks import (
    allocate_gradient,
    get_row_block_shape,
    load_residuals,
    load_weights,
    make_row_arguments,
)

_MAX_UNCOPIED_ROWS = 2**13  # up to here, summing copies of the totals costs more than contention does


@triton.jit
def _compute_radii(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask, clusters,
    BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    squares = tl.zeros(row_indices.shape, tl.float64)
    start = 0
    while start < n_features:
        x = load_residuals(
            X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
            clusters, start + tl.arange(0, BLOCK_COLUMNS),
        )  # fmt: skip
        squares += tl.sum(x * x, 1)
        start += BLOCK_COLUMNS
    return tl.sqrt(squares)


@triton.jit(do_not_specialize=["row_count", "n_clusters", "copy_count"])
def unsorted_radii_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_count, codes, weights,
    n_clusters, copy_count, totals,
    WITH_DIRECTIONS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each copy of `totals` holds the K sums of radii, and then the K·D sums of directions."""
    row_indices = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask = row_indices < row_count
    clusters, weight = tl.load(codes + row_indices, row_mask, 0), load_weights(weights, row_indices, row_mask)
    radii = _compute_radii(
        X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask, clusters,
        BLOCK_COLUMNS,
    )  # fmt: skip
    copy_totals = totals + row_indices % copy_count * n_clusters * (1 + n_features * WITH_DIRECTIONS)
    tl.atomic_add(copy_totals + clusters, weight * radii, row_mask, sem="relaxed")
    if WITH_DIRECTIONS:
        factors = (weight / tl.where(radii > 0, radii, 1.0))[:, None]
        direction_sums = (copy_totals + n_clusters + clusters * n_features)[:, None]
        start = 0
        while start < n_features:
            columns = start + tl.arange(0, BLOCK_COLUMNS)
            x = load_residuals(
                X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
                clusters, columns,
            )  # fmt: skip
            mask = row_mask[:, None] & (columns < n_features)[None, :]
            tl.atomic_add(direction_sums + columns[None, :], x * factors, mask, sem="relaxed")
            start += BLOCK_COLUMNS


@KERNELS.register(operations.sum_unsorted_radii, is_allowed=allows_float_atomics)
def sum_unsorted_radii(
    backend: Backend, view: RowView, centers: Centers, with_directions: bool
) -> RadiusSums:
    row_count, n_clusters, n_features = len(view.codes), view.n_clusters, view.X.shape[1]
    copy_count = get_privatized_copy_count(backend, row_count, n_clusters * (1 + 15 * with_directions))
    copy_count = copy_count if row_count > _MAX_UNCOPIED_ROWS else 1
    totals = backend.zeros(copy_count, n_clusters * (1 + n_features * with_directions))
    block_shape = get_row_block_shape(n_features, 512)
    launch_kernel(
        unsorted_radii_kernel, (ceil_divide(row_count, block_shape["BLOCK_ROWS"]),),
        *make_row_arguments(backend, view, centers), n_clusters, copy_count, totals,
        WITH_DIRECTIONS=int(with_directions), **block_shape,
    )  # fmt: skip
    totals = totals[0] if copy_count == 1 else totals.sum(0)
    return RadiusSums(
        totals[:n_clusters], totals[n_clusters:].view(n_clusters, -1) if with_directions else None
    )


@triton.jit(do_not_specialize=["row_count"])
def radius_gradient_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_count, codes, weights,
    counts, direction_sums, grad_radii, out, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    row_indices = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask = row_indices < row_count
    clusters = tl.load(codes + row_indices, row_mask, 0)
    radii = _compute_radii(
        X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask, clusters,
        BLOCK_COLUMNS,
    )  # fmt: skip
    factors = load_weights(weights, row_indices, row_mask) * tl.load(grad_radii + clusters)
    count = tl.load(counts + clusters)
    residual_factors = (factors / tl.where(radii > 0, radii, 1.0))[:, None]
    direction_factors = (factors / tl.where(count > 0, count, 1.0))[:, None]
    start = 0
    while start < n_features:
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        mask = row_mask[:, None] & (columns < n_features)[None, :]
        x = load_residuals(
            X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask,
            clusters, columns,
        )  # fmt: skip
        sums = tl.load(direction_sums + clusters[:, None] * n_features + columns[None, :], mask, 0.0)
        gradient = (x * residual_factors - sums * direction_factors).to(out.dtype.element_ty)
        tl.store(out + row_indices[:, None] * n_features + columns[None, :], gradient, mask)
        start += BLOCK_COLUMNS


@KERNELS.register(operations.compute_radius_gradient)
def compute_radius_gradient(
    backend: Backend, view: RowView, centers: Centers, counts: Array, direction_sums: Array, grad_radii: Array
) -> Array:
    out, block_shape = allocate_gradient(backend, view), get_row_block_shape(view.X.shape[1], 512)
    launch_kernel(
        radius_gradient_kernel, (ceil_divide(len(out), block_shape["BLOCK_ROWS"]),),
        *make_row_arguments(backend, view, centers),
        *(x.contiguous() for x in (counts, direction_sums, grad_radii)), out, **block_shape,
    )  # fmt: skip
    return out
