"""Kernels over matrices of distances."""

from typing import Any

import numpy as np
from numpy import ndarray

from ...arrays import Array
from ...backend import Backend
from ...libraries.numpy_overrides import compute_products
from ...operations import distances as operations
from .jit import KERNELS, as_input, compile_exact, compile_fastmath, get_ordered_bits


@compile_fastmath
def compute_distances_from(point: ndarray, columns: ndarray, is_manhattan: bool, out: ndarray) -> None:
    """Write the Manhattan or squared Euclidean distances from `point` to the first `out.size` points.

    `columns` holds the points transposed, with shape (features, points).
    """
    n_features, x, xs = point.size, point[0], columns[0]
    if n_features % 2:
        for j in range(out.size):
            out[j] = abs(x - xs[j]) if is_manhattan else (x - xs[j]) * (x - xs[j])
    else:
        y, ys = point[1], columns[1]
        for j in range(out.size):
            u, v = x - xs[j], y - ys[j]
            out[j] = abs(u) + abs(v) if is_manhattan else u * u + v * v
    for d in range(2 - n_features % 2, n_features, 2):
        x, y, xs, ys = point[d], point[d + 1], columns[d], columns[d + 1]
        if is_manhattan:
            for j in range(out.size):
                out[j] += abs(x - xs[j]) + abs(y - ys[j])
        else:
            for j in range(out.size):
                out[j] += (x - xs[j]) * (x - xs[j]) + (y - ys[j]) * (y - ys[j])


@compile_exact
def difference_distances_kernel(a: ndarray, columns: ndarray, is_manhattan: bool, out: ndarray) -> None:
    """Add the terms in feature order, so that each distance is bitwise equal to that of a scalar loop."""
    for i in range(len(a)):
        row = out[i]
        for d in range(len(columns)):
            x, xs = a[i, d], columns[d]
            for j in range(row.size):
                row[j] += abs(x - xs[j]) if is_manhattan else (x - xs[j]) * (x - xs[j])


@KERNELS.register(operations.compute_difference_distances)
def compute_difference_distances(backend: Backend, a: Array, b: Array, is_manhattan: bool) -> Array:
    out = np.zeros((len(a), len(b)), a.dtype)
    difference_distances_kernel(as_input(a), as_input(b.T), is_manhattan, out)
    return out


@compile_fastmath
def center_kernel(x: ndarray, origin: ndarray, centered: ndarray, norms: ndarray) -> None:
    for i in range(len(x)):
        norm = norms[i]
        for j in range(x.shape[1]):
            centered[i, j] = x[i, j] - origin[j]
            norm += centered[i, j] * centered[i, j]
        norms[i] = norm


@KERNELS.register(operations.center_with_norms)
def center_with_norms(backend: Backend, x: Array, origin: Array, dtype: Any) -> tuple[Array, Array]:
    centered, squared_norms = np.empty(x.shape, dtype), np.zeros(len(x), dtype)
    center_kernel(as_input(x), as_input(origin), centered, squared_norms)
    return centered, squared_norms


@compile_fastmath
def add_norms_kernel(products: ndarray, a_norms: ndarray, b_norms: ndarray, limits: ndarray) -> bool:
    is_below_limit = False
    for i in range(len(products)):
        row, norm, limit = products[i], a_norms[i], limits[i]
        for j in range(row.size):
            row[j] = (norm + b_norms[j]) - (row[j] + row[j])
            is_below_limit |= row[j] < limit
    return is_below_limit


@KERNELS.register(operations.compute_squares_by_product)
def compute_squares_by_product(
    backend: Backend, a: Array, b: Array, a_norms: Array, b_norms: Array, limits: Array, diagonal: int | None
) -> tuple[Array, Array]:
    squares = compute_products(backend, a, b, diagonal)
    return squares, add_norms_kernel(squares, *map(as_input, (a_norms, b_norms, limits)))


@compile_fastmath
def divide_kernel(x: ndarray, distances: ndarray) -> float:
    min_bits = inf_bits = get_ordered_bits(np.inf)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            distance = distances[i, j]
            x[i, j] = x[i, j] / distance if distance > 0 else x.dtype.type(0)
            min_bits = min(min_bits, get_ordered_bits(distance) if distance > 0 else inf_bits)
    return np.int64(min_bits).view(np.float64)


@KERNELS.register(operations.divide_where_positive)
def divide_where_positive(backend: Backend, x: Array, distances: Array) -> tuple[Array, Array]:
    return x, divide_kernel(x, as_input(distances))
