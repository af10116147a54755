"""Whitening of low-precision X without a sync: a preconditioner, and then an exact factorization.

The Cholesky factor of W plus its rounding error always exists. In the coordinates that it defines, the
scatter is well conditioned unless W is singular, so one more factorization gives all digits.
"""

from typing import NamedTuple

from ...backends.arrays import Array, detach
from ...backends.operations.scatter import (
    SPLIT_PRODUCT_ERROR,
    Float32Hint,
    add_noise_floor,
    compute_split_scatter,
    refine_scatter,
)
from ..clusters import clusters
from ..context import Context
from .cholesky import get_gram_error
from .matrices import should_split_products
from .within import compute_within_scatter, is_float32_accurate, within_scatter


class Preconditioned(NamedTuple):
    basis: Array
    """Upper triangular."""
    scatter: Array
    """The within-cluster scatter of `X @ basis`."""
    signal: Array
    """It is positive definite if that scatter exceeds its noise floor in every direction."""
    float32_hint: Float32Hint | None = None


def _add_floor(context: Context, scatter: Array) -> tuple[Array, Array]:
    """Return the floor of `determinants.compute_within_floor`, and `scatter` with it on the diagonal."""
    backend, input_error = context.backend, context.data.eps**2
    diagonal_fraction = input_error + get_gram_error(backend, scatter.shape[-1])
    return add_noise_floor(
        backend, scatter, clusters(context).moments.central, input_error, diagonal_fraction
    )


def _precondition_by_split_products(context: Context) -> Preconditioned:
    """The second pass, in float64, is skipped on the device if the first is accurate enough."""
    backend, xp, moments = context.backend, context.xp, clusters(context).moments
    partition = context.data.gather_rows().replace(scale=moments.scale)
    identity = backend.eye(partition.n_features)
    view, centers = partition.to_row_view(), moments.get_centers(partition)
    exact_diagonal = xp.sum(moments.squares, axis=0)
    norms = xp.sqrt(backend.replace_zeros_with_one(exact_diagonal))
    products = compute_split_scatter(backend, view, centers, norms)
    product_norms = xp.sqrt(backend.replace_zeros_with_one(xp.linalg.diagonal(products)))
    correlation = products / product_norms / product_norms[:, None]
    inverse = backend.solve_upper(identity, backend.cholesky(correlation).mT)
    is_accurate = is_float32_accurate(backend, correlation, inverse, (product_norms / norms) ** 2)
    scatter = correlation * norms * norms[:, None]
    floor, shifted = _add_floor(context, scatter)
    shifted = shifted + identity * (len(identity) * SPLIT_PRODUCT_ERROR * exact_diagonal)
    basis = backend.solve_upper(identity, backend.cholesky(shifted, may_fail=False).mT)
    scatter = refine_scatter(backend, view, centers, basis, basis.mT @ scatter @ basis, is_accurate)
    signal = scatter - basis.mT @ (floor[:, None] * basis)
    return Preconditioned(basis, scatter, signal, Float32Hint(is_accurate, norms))


def precondition_within_scatter(context: Context) -> Preconditioned:
    backend = context.backend
    if should_split_products(context.data) and not backend.is_differentiable:
        return _precondition_by_split_products(context)
    _, shifted = _add_floor(context, detach(within_scatter(context)))
    identity = backend.eye(shifted.shape[-1])
    basis = backend.solve_upper(identity, backend.cholesky(shifted, may_fail=False).mT)
    scatter = compute_within_scatter(context, basis)
    # The scatter and its noise floor add up to the identity, so it exceeds the floor if it exceeds one half.
    return Preconditioned(basis, scatter, detach(scatter) - 0.5 * identity)
