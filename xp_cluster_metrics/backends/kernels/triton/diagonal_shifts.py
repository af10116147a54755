"""Kernels that adjust a scatter matrix within its rounding error, so that it is positive definite."""

import triton
import triton.language as tl

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ...operations import scatter as operations
from ...operations.moments import CentralMoments
from ...operations.scatter import MIN_NOISE_FLOOR, NoiseFloor
from ..launch_plan import allocate_floats
from .launch import KERNELS, MAX_SERIAL_ELEMENTS, from_bits, launch_kernel, to_bits

_BLOCK_ROWS, _BLOCK_COLUMNS = 8, 128


@triton.jit
def _copy_with_diagonal(matrix, order, i, diagonal, factor, out, BLOCK_COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Write rows `i` of a square matrix times `factor` to `out`, with `diagonal` on the diagonal."""
    start = 0
    while start < order:
        j = (start + tl.arange(0, BLOCK_COLUMNS))[None, :]
        mask = (i < order)[:, None] & (j < order)
        x = tl.load(matrix + i[:, None] * order + j, mask, 0.0)
        tl.store(out + i[:, None] * order + j, tl.where(i[:, None] == j, diagonal[:, None], factor * x), mask)
        start += BLOCK_COLUMNS


@triton.jit(do_not_specialize=["fraction_bits"])
def shrink_kernel(matrix, order, fraction_bits, out, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    i = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    diagonal = tl.load(matrix + i * (order + 1), i < order, 0.0)
    diagonal = tl.where(diagonal == 0, 1.0, diagonal)
    _copy_with_diagonal(matrix, order, i, diagonal, 1 - from_bits(fraction_bits), out, BLOCK_COLUMNS)


@KERNELS.register(operations.shrink_off_diagonal)
def shrink_off_diagonal(backend: Backend, matrices: Array, fraction: float) -> Array:
    if matrices.ndim > 2:
        return operations.shrink_off_diagonal.portable(backend, matrices, fraction)
    out = allocate_floats(backend, *matrices.shape)
    launch_kernel(
        shrink_kernel, (ceil_divide(len(out), _BLOCK_ROWS),),
        matrices.contiguous(), len(out), to_bits(fraction), out,
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["n_clusters", "mean_bits", "diagonal_bits", "minimum_bits"])
def noise_floor_kernel(  # type: ignore[no-untyped-def]
    scatter, counts, anchors, offsets, cluster_sse, n_clusters, n_features, mean_bits, diagonal_bits,
    minimum_bits, out_floor, out_shifted, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    squared_means = tl.zeros((BLOCK_ROWS,), tl.float64)
    start = 0
    while start < n_clusters:
        clusters = (start + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
        has_spread = tl.load(cluster_sse + clusters, clusters < n_clusters, 0.0) > 0
        indices = clusters[:, None] * n_features + i[None, :]
        mask = has_spread[:, None] & (i < n_features)[None, :]
        centroids = tl.load(anchors + indices, mask, 0.0) + tl.load(offsets + indices, mask, 0.0)
        squared_means += tl.sum(
            tl.load(counts + clusters, has_spread, 0.0)[:, None] * centroids * centroids, 0
        )
        start += BLOCK_COLUMNS
    diagonal = tl.load(scatter + i * (n_features + 1), i < n_features, 0.0)
    floor = (
        from_bits(mean_bits) * squared_means + from_bits(diagonal_bits) * diagonal + from_bits(minimum_bits)
    )
    tl.store(out_floor + i, floor, i < n_features)
    _copy_with_diagonal(scatter, n_features, i, diagonal + floor, 1.0, out_shifted, BLOCK_COLUMNS)


@KERNELS.register(operations.add_noise_floor)
def add_noise_floor(
    backend: Backend, scatter: Array, moments: CentralMoments, mean_fraction: float, diagonal_fraction: float
) -> NoiseFloor:
    if scatter.ndim > 2 or len(moments.counts) * _BLOCK_ROWS > MAX_SERIAL_ELEMENTS:
        return operations.add_noise_floor.portable(
            backend, scatter, moments, mean_fraction, diagonal_fraction
        )
    out = NoiseFloor(allocate_floats(backend, len(scatter)), allocate_floats(backend, *scatter.shape))
    cluster_sse = moments.squares if moments.squares.shape[1] == 1 else moments.squares.sum(1)
    launch_kernel(
        noise_floor_kernel, (ceil_divide(len(scatter), _BLOCK_ROWS),),
        *(x.contiguous() for x in (scatter, moments.counts, moments.anchors, moments.offsets, cluster_sse)),
        *moments.anchors.shape, *map(to_bits, (mean_fraction, diagonal_fraction, MIN_NOISE_FLOOR)), *out,
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS,
    )  # fmt: skip
    return out
