"""Kernels over the rows of X. An empty array stands for an absent argument.

Indices are unsigned, so that Numba omits its check for negative indices.
"""

from typing import Any

import numba
import numpy as np
from numpy import ndarray

from ...arrays import Array, fits_float32
from ...backend import Backend
from ...libraries.numpy import is_column_major
from ...operations import residuals as operations
from ...operations.residuals import ResidualSums
from ...operations.row_view import Centers, RowView
from .jit import (
    KERNELS,
    as_input,
    compile_exact,
    compile_fastmath,
    is_readable_in_place,
    make_aligned_zeros,
    prefetch,
)

# Empty arrays for X, indices, codes, weights, points and offsets.
_PLACEHOLDERS = [as_input(x) for x in (*np.empty((3, 0), np.int64), np.empty(0), *np.empty((2, 0, 0)))]


@compile_exact
def copy_columns_to_rows_kernel(source: ndarray, target: ndarray) -> None:
    """Copy column-major `source` eight columns at a time: more would evict each other from the cache."""
    row_count, column_count = source.shape
    for start in range(0, row_count, 4096):
        row_bounds = np.uint64(start), np.uint64(min(start + 4096, row_count))
        for first_column in range(0, column_count - 7, 8):
            for i in range(*row_bounds):
                for offset in range(8):
                    target[i, np.uint64(first_column + offset)] = source[i, np.uint64(first_column + offset)]
        for column in range(column_count // 8 * 8, column_count):
            for i in range(*row_bounds):
                target[i, column] = source[i, column]


def _make_arguments(backend: Backend, view: RowView, *centers: Array | None) -> list[np.ndarray]:
    """Return X, indices, codes, weights and `centers`. X is copied unless a kernel can read it in place."""
    view = view.materialize(backend)
    if not is_readable_in_place(view.X):
        x = np.asarray(view.gather(backend))
        dtype = np.float32 if fits_float32(x) else np.float64
        if is_column_major(x) and x.dtype == dtype and x.flags.aligned:
            source, x = x.view(), np.empty(x.shape, dtype)
            source.setflags(write=False)
            copy_columns_to_rows_kernel(source, x)
        view = view._replace(X=np.ascontiguousarray(x, dtype), indices=None)
    arguments = zip((view.X, view.indices, view.codes, view.weights, *centers), _PLACEHOLDERS, strict=False)
    return [placeholder if x is None else as_input(x) for x, placeholder in arguments]


@numba.njit(inline="always")
def _prefetch_and_get_index(X: ndarray, indices: ndarray, i: int) -> Any:
    """Return the index in X of the i-th row to read, and prefetch a later row.

    The interleaved reads of the centroids defeat the hardware prefetcher.
    """
    n_features = X.shape[1]
    if n_features >= 32:
        start = indices[min(i + 4, indices.size - 1)] * n_features if indices.size else i * n_features + 1024
        for j in range(0, n_features, 512 // np.finfo(X.dtype).bits):
            prefetch(X, start + j)
    return np.uint64(indices[i] if indices.size else i)


@compile_exact
def compute_residual(x: float, point: float, offset: float) -> float:
    """Return `(x - point) - offset`. It is compiled without fastmath, which could reorder the terms."""
    return (x - point) - offset


@compile_fastmath
def sum_residuals_kernel(
    X: ndarray,
    indices: ndarray,
    codes: ndarray,
    weights: ndarray,
    anchors: ndarray,
    totals: tuple[ndarray, ...],
) -> None:
    counts, sums, squares = totals
    for i in range(codes.size):
        row, k = _prefetch_and_get_index(X, indices, i), np.uint64(codes[i])
        weight = weights[i] if weights.size else 1.0
        counts[k] += weight
        if squares.shape[1] > 1:
            for j in range(X.shape[1]):
                residual = X[row, j] - (anchors[k, j] if anchors.size else 0.0)
                sums[k, j] += weight * residual
                squares[k, j] += weight * residual * residual
            continue
        square = 0.0
        if anchors.size:  # the compiler doesn't move this test out of the loop
            for j in range(X.shape[1]):
                residual = X[row, j] - anchors[k, j]
                sums[k, j] += weight * residual
                square += residual * residual
        else:
            for j in range(X.shape[1]):
                residual = np.float64(X[row, j])
                sums[k, j] += weight * residual
                square += residual * residual
        squares[k, 0] += weight * square


def sum_chunk_residuals(
    backend: Backend, chunk: RowView, anchors: Array | None, per_feature: bool
) -> ResidualSums:
    shape = chunk.n_clusters, chunk.X.shape[1]
    squares = make_aligned_zeros(*shape) if per_feature else np.zeros((chunk.n_clusters, 1))
    totals = np.zeros(chunk.n_clusters), make_aligned_zeros(*shape), squares
    sum_residuals_kernel(*_make_arguments(backend, chunk, anchors), totals)
    return ResidualSums(*totals)


@KERNELS.register(operations.sum_residuals)
def sum_residuals(backend: Backend, view: RowView, anchors: Array | None, per_feature: bool) -> ResidualSums:
    reads_in_place = is_readable_in_place(view.X)
    return operations.sum_residuals_in_chunks(
        backend, view, anchors, per_feature, sum_chunk_residuals, reads_in_place
    )


@compile_fastmath
def sum_radii_kernel(
    X: ndarray,
    indices: ndarray,
    codes: ndarray,
    weights: ndarray,
    points: ndarray,
    offsets: ndarray,
    sums: ndarray,
) -> None:
    for i in range(codes.size):
        row, k, square = _prefetch_and_get_index(X, indices, i), np.uint64(codes[i]), 0.0
        for j in range(X.shape[1]):
            square += compute_residual(X[row, j], points[k, j], offsets[k, j] if offsets.size else 0.0) ** 2
        sums[k] += (weights[i] if weights.size else 1.0) * np.sqrt(square)


def _sum_chunk_radii(backend: Backend, chunk: RowView, centers: Centers) -> Array:
    sums = np.zeros(chunk.n_clusters)
    sum_radii_kernel(*_make_arguments(backend, chunk, *centers), sums)
    return sums


@KERNELS.register(operations.sum_radii)
def sum_radii(backend: Backend, view: RowView, centers: Centers) -> Array:
    return operations.sum_radii_in_chunks(
        backend, view, centers, _sum_chunk_radii, is_readable_in_place(view.X)
    )


@compile_fastmath
def weighted_residuals_kernel(
    X: ndarray,
    indices: ndarray,
    codes: ndarray,
    weights: ndarray,
    points: ndarray,
    offsets: ndarray,
    out: ndarray,
    squares: ndarray,
) -> None:
    for i in range(codes.size):
        row, k = _prefetch_and_get_index(X, indices, i), np.uint64(codes[i])
        factor = np.sqrt(weights[i]) if weights.size else 1.0
        for j in range(X.shape[1]):
            offset = offsets[k, j] if offsets.size else 0.0
            residual = factor * compute_residual(X[row, j], points[k, j], offset)
            out[i, j] = residual
            if squares.size:
                squares[j] += residual * residual


@KERNELS.register(operations.compute_weighted_residuals)
def compute_weighted_residuals(backend: Backend, view: RowView, centers: Centers) -> Array:
    out = np.empty((len(view.codes), view.X.shape[1]))
    weighted_residuals_kernel(*_make_arguments(backend, view, *centers), out, np.empty(0))
    return out


@KERNELS.register(operations.compute_float32_residuals)
def compute_float32_residuals(backend: Backend, view: RowView, centers: Centers) -> tuple[Array, Array]:
    out, squares = np.empty((len(view.codes), view.X.shape[1]), np.float32), np.zeros(view.X.shape[1])
    weighted_residuals_kernel(*_make_arguments(backend, view, *centers), out, squares)
    return out, squares


@compile_fastmath
def residual_gradient_kernel(
    X: ndarray,
    indices: ndarray,
    codes: ndarray,
    weights: ndarray,
    points: ndarray,
    offsets: ndarray,
    factors: ndarray,
    shifts: ndarray,
    out: ndarray,
) -> None:
    for i in range(codes.size):
        row, k = _prefetch_and_get_index(X, indices, i), np.uint64(codes[i])
        weight = weights[i] if weights.size else 1.0
        for j in range(X.shape[1]):
            factor = factors[k, j] if factors.shape[1] > 1 else factors[k, 0]
            residual = compute_residual(X[row, j], points[k, j], offsets[k, j] if offsets.size else 0.0)
            out[i, j] = weight * (factor * residual + shifts[k, j])


@KERNELS.register(operations.compute_residual_gradient)
def compute_residual_gradient(
    backend: Backend, view: RowView, centers: Centers, factors: Array, shifts: Array
) -> Array:
    X, *arguments = _make_arguments(backend, view, *centers)
    out = np.empty((len(view.codes), X.shape[1]), X.dtype)
    residual_gradient_kernel(X, *arguments, as_input(factors), as_input(shifts), out)
    return out
