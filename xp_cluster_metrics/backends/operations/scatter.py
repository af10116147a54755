"""The pooled within-cluster scatter on an accelerator: its products, its diagonal shifts and its gradient."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..arrays import Array, detach
from ..backend import Backend
from .moments import CentralMoments, make_moments
from .operation import FLOAT32_TOLERANCE, SelfTestCase, make_uniform, operation
from .residuals import compute_residuals, compute_weighted_residuals
from .row_view import Centers, RowView, make_hard_views

SPLIT_PRODUCT_ERROR = 2.0**-21
"""A bound on the error of an entry of `compute_split_scatter`, relative to the norms of its two columns."""
MIN_NOISE_FLOOR = 2.0**-500
"""Far below the floor of any float32 column that varies. It keeps a zero column's inverse finite."""


def _make_shift_cases(backend: Backend) -> Iterator[SelfTestCase]:
    yield SelfTestCase((make_uniform(backend, 40, 40) * backend.astype(backend.arange(40) != 3), 2.0**-20))


@operation(_make_shift_cases)
def shrink_off_diagonal(backend: Backend, matrices: Array, fraction: float) -> Array:
    """Return Gram matrices that are positive definite despite a relative rounding error below `fraction`.

    The entries off the diagonal lose that `fraction`, and zeros on it become 1. Unlike a shift of the
    diagonal, this leaves the identity matrix unchanged.
    """
    is_diagonal = backend.eye(matrices.shape[-1]) > 0
    return backend.xp.where(is_diagonal, backend.replace_zeros_with_one(matrices), matrices * (1 - fraction))


class NoiseFloor(NamedTuple):
    floor: Array
    """Per column, the scatter that rounding errors can produce."""
    shifted: Array
    """The scatter matrix plus `floor` on its diagonal, which is positive definite."""


def _make_floor_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for column_count in (1, 37):
        moments = make_moments(backend, [3.0, 0, 1] * 50, 0, 37)
        squares = moments.squares[:, :column_count] * backend.astype(moments.counts > 1)[:, None]
        yield SelfTestCase(
            (make_uniform(backend, 37, 37), moments._replace(squares=squares), 2.0**-46, 2.0**-40)
        )


@operation(_make_floor_cases)
def add_noise_floor(
    backend: Backend, scatter: Array, moments: CentralMoments, mean_fraction: float, diagonal_fraction: float
) -> NoiseFloor:
    """The floor is a fraction of the rows' squared centroids plus a fraction of the scatter's diagonal."""
    xp = backend.xp
    has_spread = xp.any(moments.squares > 0, axis=-1)  # a constant cluster has no rounding error
    counts = xp.where(has_spread, moments.counts, 0.0)
    squared_means = backend.sum_weighted_rows(counts, (moments.anchors + moments.offsets) ** 2)
    floor = mean_fraction * squared_means + diagonal_fraction * xp.linalg.diagonal(scatter) + MIN_NOISE_FLOOR
    return NoiseFloor(detach(floor), scatter + backend.eye(scatter.shape[-1]) * detach(floor)[..., None])


def _make_scatter_inputs(backend: Backend) -> Iterator[tuple[RowView, Centers, Array]]:
    """Yield self-test views, their centers, and the norms of their residuals' columns."""
    for view, centers in make_hard_views(backend):
        yield (
            view,
            centers,
            backend.compute_norms(compute_weighted_residuals.portable(backend, view, centers).T),
        )


def _add_max_magnitude(backend: Backend, x: Array) -> Array:
    """Shift `x`, so that a self-test's tolerance is relative to its largest absolute value."""
    return x + 2 * backend.xp.max(backend.xp.abs(x))


def _make_split_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for arguments in _make_scatter_inputs(backend):
        yield SelfTestCase(arguments, SPLIT_PRODUCT_ERROR, partial(_add_max_magnitude, backend))


@operation(_make_split_cases)
def compute_split_scatter(backend: Backend, view: RowView, centers: Centers, column_norms: Array) -> Array:
    """Return the pooled scatter, of which a kernel may keep only float32's digits.

    `column_norms` are the square roots of its diagonal, or 1 where that is zero.
    """
    return backend.compute_gram(compute_weighted_residuals(backend, view, centers))


def _make_refinement_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for view, centers, norms in _make_scatter_inputs(backend):
        shape = norms.shape[0], norms.shape[0]
        basis = backend.asarray(np.triu(np.random.default_rng(3).normal(size=shape)))
        for is_accurate in (False, True) if view.weights is None else (False,):
            flag = backend.full((), is_accurate, backend.xp.bool)
            arguments = view, centers, basis, make_uniform(backend, *shape), flag
            yield SelfTestCase(arguments, canonicalize=partial(_add_max_magnitude, backend))


@operation(_make_refinement_cases)
def refine_scatter(
    backend: Backend, view: RowView, centers: Centers, basis: Array, estimate: Array, is_accurate: Array
) -> Array:
    """Return `estimate` if it `is_accurate`, else the pooled scatter of `X @ basis`.

    `basis` is upper triangular. A kernel reads the flag on the device, and skips the products if it is set.
    """
    scatter = backend.compute_gram(compute_weighted_residuals(backend, view, centers) @ basis)
    return backend.xp.where(is_accurate, estimate, scatter)


class Float32Hint(NamedTuple):
    """Allows a kernel to multiply in float32, where `is_accurate` holds on the device."""

    is_accurate: Array
    column_norms: Array


def _make_gradient_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for view, centers, norms in _make_scatter_inputs(backend):
        order, is_float32 = norms.shape[0], view.weights is None
        matrix, shifts = make_uniform(backend, order, order), make_uniform(backend, 4, order)
        hint = Float32Hint(backend.full((), is_float32, backend.xp.bool), norms)
        for optional_hint in (hint, None) if is_float32 else (hint,):
            arguments = view, centers, matrix, shifts, backend.full((), -3.0), optional_hint
            tolerance = FLOAT32_TOLERANCE if is_float32 else 1e-9
            yield SelfTestCase(arguments, tolerance, partial(_add_max_magnitude, backend))


@operation(_make_gradient_cases)
def compute_scatter_gradient(
    backend: Backend,
    view: RowView,
    centers: Centers,
    matrix: Array,
    shifts: Array,
    factor: Array,
    hint: Float32Hint | None,
) -> Array:
    """Return `factor * weight * (shifts[code] - residual @ matrix)` for each row."""
    gradient = backend.take(shifts, view.codes) - compute_residuals(backend, view, centers) @ matrix
    return gradient * (factor if view.weights is None else factor * view.weights[:, None])
