"""Matrices of distances, from differences or from a matrix product."""

from collections.abc import Iterator
from functools import reduce
from operator import iadd, imul
from typing import Any

from ..arrays import Array, detach, split_into_slices
from ..backend import Backend
from .operation import SelfTestCase, make_uniform, operation

# A squared distance from a matrix product is off by a few roundings of the squared norm. Below these
# fractions of that norm it has too few digits, and is recomputed from differences.
TRUSTED_FLOAT32, TRUSTED_FLOAT64 = 2.0**-3, 2.0**-14
TRUSTED_FOR_TIES = 2.0**-5  # in float64, where equal distances must agree within 5e-13


def _make_difference_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for n_features, is_manhattan in ((3, False), (9, False), (9, True)):
        yield SelfTestCase(
            (make_uniform(backend, 5, n_features), make_uniform(backend, 7, n_features), is_manhattan)
        )


@operation(_make_difference_cases)
def compute_difference_distances(backend: Backend, a: Array, b: Array, is_manhattan: bool) -> Array:
    """Return all Manhattan or squared Euclidean distances. Equal differences give equal distances."""
    xp = backend.xp
    if a.shape[1] <= 4:  # a reduction along so short an axis is slow
        differences = (a[:, j, None] - b[:, j] for j in range(a.shape[1]))
        return reduce(iadd, (xp.abs(x) if is_manhattan else imul(x, x) for x in differences))
    row_slices = split_into_slices(a.shape[0], backend.get_chunk_size(b.shape[0] * b.shape[1]))
    differences = (a[row_slice, None, :] - b for row_slice in row_slices)
    return xp.concat([xp.sum(xp.abs(x) if is_manhattan else x * x, axis=2) for x in differences])


def prefers_differences(backend: Backend, n_features: int) -> bool:
    """Return whether `compute_difference_distances` beats a matrix product at this number of features."""
    has_kernel = compute_difference_distances.has_kernel(backend)
    return n_features <= (16 if has_kernel else backend.max_difference_features)


@operation(lambda backend: [SelfTestCase((make_uniform(backend, 5, 9), make_uniform(backend, 7, 9)))])
def compute_manhattan_distances(backend: Backend, a: Array, b: Array) -> Array:
    """Return all Manhattan distances, where ties need not be exact."""
    return compute_difference_distances(backend, a, b, True)


def _make_centering_cases(backend: Backend) -> Iterator[SelfTestCase]:
    yield SelfTestCase((make_uniform(backend, 5, 9), make_uniform(backend, 9), backend.float_dtype))


@operation(_make_centering_cases)
def center_with_norms(backend: Backend, x: Array, origin: Array, dtype: Any) -> tuple[Array, Array]:
    """Return `x - origin` rounded to `dtype`, and the squared norms of its rows."""
    centered = backend.astype(backend.subtract_origin(x, origin), dtype)
    return centered, backend.compute_squared_norms(centered)


def _make_product_cases(backend: Backend) -> Iterator[SelfTestCase]:
    a, b = make_uniform(backend, 5, 9), make_uniform(backend, 7, 9)
    norms = backend.compute_squared_norms(a), backend.compute_squared_norms(b)
    for limit, diagonal in ((1e-3, None), (1e3, 1)):
        yield SelfTestCase((a, b, *norms, backend.full((5,), limit), diagonal))


@operation(_make_product_cases)
def compute_squares_by_product(
    backend: Backend, a: Array, b: Array, a_norms: Array, b_norms: Array, limits: Array, diagonal: int | None
) -> tuple[Array, Array]:
    """Return squared distances, infinite on the `diagonal`, and whether any is below its row's limit."""
    xp, a_norms, b_norms = backend.xp, a_norms[:, None], b_norms[:, None]
    left = xp.concat([-2 * a, a_norms, xp.ones_like(a_norms)], axis=1)  # so that the product adds the norms
    squares = backend.compute_inner_products(left, xp.concat([b, xp.ones_like(b_norms), b_norms], axis=1))
    squares = squares if diagonal is None else backend.fill_diagonal(squares, xp.inf, diagonal)
    return squares, xp.any(xp.min(detach(squares), axis=1) < limits)


def _make_division_cases(backend: Backend) -> Iterator[SelfTestCase]:
    yield SelfTestCase(
        (make_uniform(backend, 5, 7), backend.fill_diagonal(make_uniform(backend, 5, 7, seed=1), 0.0))
    )


@operation(_make_division_cases)
def divide_where_positive(backend: Backend, x: Array, distances: Array) -> tuple[Array, Array]:
    """Return `x / distances` in place, with 0 where a distance is 0, and the smallest positive distance."""
    distances = backend.xp.where(distances == 0, backend.xp.inf, distances)
    x /= distances
    return x, backend.xp.min(distances)
