"""Cholesky factors of scatter matrices, refined until they are as accurate as the input rows."""

from collections.abc import Callable
from typing import NamedTuple

from ...backends.arrays import FLOAT64_EPS, Array, detach
from ...backends.backend import Backend
from ...backends.operations.scatter import shrink_off_diagonal
from ...backends.operations.score_rules import fill_masked
from .matrices import compute_scatter

_MIN_COLUMN_NORM = 2.0**-511  # a smaller one is the root of a subnormal square, which has too few digits


class CholeskyFactor(NamedTuple):
    upper: Array
    """R, such that the scatter is R'R."""
    is_nonsingular: Array
    """Whether the scatter exceeds the noise floor in every direction."""


def get_min_eigenvalue(backend: Backend, eps: float) -> float:
    """Return the smallest eigenvalue of the correlation matrix for which one pass is accurate enough."""
    return 0.1 if not backend.has_float64 else 1e-5 if eps == FLOAT64_EPS else 1e-9


def get_gram_error(backend: Backend, order: int) -> float:
    """Return a bound on the rounding error of a correlation matrix's eigenvalues."""
    return 4 * (order + 32) * backend.eps


def uses_two_passes(backend: Backend, eps: float) -> bool:
    """Return whether two unconditional passes replace `factorize_scatter`, for rows of precision `eps`."""
    return not backend.can_sync and backend.has_float64 and eps > FLOAT64_EPS


class TwoPassFactors(NamedTuple):
    """CholeskyQR2 of a matrix A = Q R1, with Q'Q = R2'R2. A zero column of A gets pivots of 1."""

    first: Array
    preconditioned: Array
    """Q."""
    second: Array
    squared_norms: Array
    """Those of the columns of A."""


def factorize_in_two_passes(backend: Backend, vectors: Array) -> TwoPassFactors:
    """Factorize `vectors` of any rank in few launches, and with no sync."""

    def factorize(gram: Array) -> Array:
        shrunk = shrink_off_diagonal(backend, gram, get_gram_error(backend, gram.shape[-1]))
        return backend.cholesky(shrunk, may_fail=False).mT

    gram = compute_scatter(detach(vectors))
    first = factorize(gram)
    preconditioned = backend.solve_upper(vectors, first)
    second = factorize(compute_scatter(preconditioned))
    return TwoPassFactors(first, preconditioned, second, backend.xp.linalg.diagonal(gram))


def factorize_scatter(
    backend: Backend,
    matrices: Array,
    compute_in_basis: Callable[[Array], Array] | None,
    eps: float,
    noise_floor: Array | None = None,
) -> CholeskyFactor:
    """Return the Cholesky factors of scatter `matrices`, by shifted CholeskyQR.

    `eps` is the precision of the input rows X, and `noise_floor` has one value per column.

    Forming X'X squares the condition number, which halves the accurate digits. If that is too few, a
    refinement pass calls `compute_in_basis(basis)` for the scatter of `X @ basis`. `basis` is the inverse of
    the previous factor, so that scatter is well conditioned. Without `compute_in_basis` there is one pass.
    """
    xp, upper, basis = backend.xp, None, None
    identity = backend.eye(matrices.shape[-1])
    rounding_error = get_gram_error(backend, matrices.shape[-1])
    min_eigenvalue = get_min_eigenvalue(backend, eps)
    # With syncs the loop ends at the first accurate pass, so allowing a third pass costs nothing.
    max_passes = 1 if compute_in_basis is None else 2 if backend.has_float64 and not backend.can_sync else 3
    floor_exceeds_rounding = backend.has_float64 and eps > FLOAT64_EPS  # the rounding error of one pass

    def is_above(matrices: Array, threshold: float) -> Array:
        """Return whether all eigenvalues of each matrix exceed `threshold`."""
        return backend.is_positive_definite(matrices - threshold * identity)

    for passes_left in reversed(range(max_passes)):
        column_norms = xp.sqrt(xp.linalg.diagonal(detach(matrices)))[..., None, :]
        divisors = xp.where(column_norms > _MIN_COLUMN_NORM, column_norms, 1.0)
        correlation = matrices / divisors / divisors.mT
        signal, shift = detach(correlation), rounding_error
        if noise_floor is not None and (backend.can_sync or not passes_left):
            floor_column = noise_floor[..., None]
            noise = floor_column * identity if basis is None else basis.mT @ (floor_column * basis)
            signal = signal - noise / divisors / divisors.mT
        if backend.can_sync and bool(xp.all(is_nonsingular := is_above(signal, min_eigenvalue))):
            passes_left, shift = 0, 0.0
        elif backend.can_sync or not passes_left:
            floor_includes_rounding = noise_floor is not None and basis is None and floor_exceeds_rounding
            is_nonsingular = is_above(signal, 0.0 if floor_includes_rounding else rounding_error)
            if noise_floor is not None and backend.has_float64 and passes_left:
                may_be_nonsingular = is_nonsingular
                if not floor_includes_rounding:
                    has_no_zero_column = xp.all(column_norms[..., 0, :] > 0, axis=-1)
                    may_be_nonsingular = is_above(signal, -rounding_error) & has_no_zero_column
                passes_left = passes_left if bool(xp.any(may_be_nonsingular)) else 0
            if not passes_left:
                shift = rounding_error * backend.astype(~is_nonsingular)[..., None, None]
        factor = backend.cholesky(correlation + shift * identity).mT
        factor = factor * (divisors if passes_left else column_norms)
        upper = factor if upper is None else factor @ upper
        if not passes_left or compute_in_basis is None:
            break
        upper = detach(upper)
        basis = backend.solve_upper(None, upper)
        matrices = compute_in_basis(basis)
    return CholeskyFactor(upper, is_nonsingular)


def compress_factor(backend: Backend, factor: Array, eps: float, max_row_count: int) -> Array:
    """Return `factor` if it has at most `max_row_count` rows, else a square R with the same Gram matrix."""
    if factor.shape[-2] <= max_row_count:
        return factor
    if uses_two_passes(backend, eps):
        factors = factorize_in_two_passes(backend, factor)
        return fill_masked(
            backend, factors.second @ factors.first, factors.squared_norms[..., None, :] == 0, 0.0
        )
    scatter = compute_scatter(factor)
    return factorize_scatter(
        backend, scatter, lambda basis: compute_scatter(factor, basis), FLOAT64_EPS
    ).upper
