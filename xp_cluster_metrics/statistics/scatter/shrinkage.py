"""The between-cluster scatter B, whitened by the shrunk within-cluster scatter S = (1 - a) W + a mu I.

mu is trace(W) / D. All matrices are divided by mu first, so that S is (1 - a) W + a I.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from ...backends.arrays import Array, detach, is_symbolic
from ...backends.operations.residuals import compute_weighted_residuals
from ...backends.operations.row_view import Centers
from ...data.data import Partition
from ..clusters import clusters, reduce_scaled_rows
from ..context import Context
from ..moments import moments, pooled_factor
from ..statistic import statistic
from .cholesky import factorize_scatter
from .det_ratio import LogRatio, compute_log_ratio
from .determinants import Whitened
from .matrices import compute_scatter
from .within import compute_within_scatter

type Shrinkage = float | Literal["auto"]

_SOLVER_STEP_COUNT = 3
"""Each step of iterative refinement multiplies the squared error by about eps**2 / shrinkage."""


class _SpanningSet(NamedTuple):
    """Fewer than D vectors that span the residuals, of shape (..., vector_count, D)."""

    vectors: Array
    is_within_factor: bool
    """Whether W is `vectors.mT @ vectors`, which is false for soft assignments."""


def _find_spanning_set(context: Context) -> _SpanningSet | None:
    """Return a `_SpanningSet`, or None if the D x D scatter matrix must be used."""
    backend, data, cluster_moments = context.backend, context.data, moments(context)
    if (within_factor := pooled_factor(context)) is not None:
        return _SpanningSet(within_factor, True) if within_factor.shape[-2] < data.n_features else None
    if is_symbolic(data.n_rows) or data.n_rows >= data.n_features * (data.batch_size or 1):
        return None
    soft_rows = data.X if isinstance(data, Partition) and data.soft_assignments is not None else None
    if soft_rows is not None and backend.is_differentiable and not backend.supports_custom_vjp(soft_rows):
        return None  # `_compute_span_basis` couldn't reject second derivatives
    centers = Centers(cluster_moments.anchors, cluster_moments.offsets)
    origin = clusters(context).overall_mean.anchor

    def compute_spanning_set(partition: Partition) -> _SpanningSet:
        if partition.soft_assignments is None:
            residuals = compute_weighted_residuals(backend, partition.to_row_view(), centers)
            return _SpanningSet(partition.add_batch_axis(residuals), True)
        return _SpanningSet(
            partition.add_batch_axis(backend.to_dense(partition.gather_values())) - origin, False
        )

    def merge_spanning_sets(first: _SpanningSet, second: _SpanningSet) -> _SpanningSet:
        return first._replace(vectors=context.xp.concat([first.vectors, second.vectors]))

    return reduce_scaled_rows(context, compute_spanning_set, merge_spanning_sets)


class _ReducedScatter(NamedTuple):
    """The part of the computation that is independent of the shrinkage."""

    matrix: Array
    """A symmetric matrix of order min(N, D) with the nonzero eigenvalues of W / mu."""
    compute_in_basis: Callable[[Array], Array]
    """Returns `basis.mT @ matrix @ basis` from the rows, without the rounding errors of `matrix`."""
    between_factor: Array
    """M such that M'M is B / mu. Without `within_factor`, it is in the coordinates of `matrix`."""
    within_factor: Array | None
    """If set, R such that R'R is W / mu, and `matrix` is RR'."""


def _compress_between_factor(context: Context, max_cluster_count: int) -> Array:
    """Return a factor of B from the largest `max_cluster_count` clusters. The others must be empty.

    The rows of `Clusters.between_factor` are linearly dependent only up to rounding errors, which a tiny
    shrinkage amplifies. A Householder reflection turns that dependency into a row of exact zeros.
    """
    backend, xp, stats = context.backend, context.xp, clusters(context)
    indices = xp.argsort(-detach(stats.counts), axis=-1)[..., :max_cluster_count]
    take = backend.take_batched if context.data.batch_size else backend.take
    factor = take(stats.between_factor, indices)
    fractions = take((stats.counts / backend.replace_zeros_with_one(stats.n)[..., None])[..., None], indices)
    null_vector = backend.sqrt(fractions)
    reflected = factor - null_vector / (1 + null_vector[..., :1, :]) * factor[..., :1, :]
    return xp.where(backend.arange(indices.shape[-1])[:, None] > 0, reflected, 0.0)


def _compute_span_basis(context: Context, vectors: Array) -> Array:
    """Return orthonormal columns that span the rows of `vectors`, with a gradient of zero.

    The score is invariant to rotations, so its gradient lies in the span. Second derivatives would omit the
    directions outside it, so they raise.
    """
    backend, xp = context.backend, context.xp
    basis = xp.linalg.qr(detach(vectors).mT)[0]
    if not backend.supports_custom_vjp(vectors):
        return basis
    return backend.apply_custom_vjp((vectors,), (basis,), lambda x, _: (xp.zeros_like(x),), None)[0]


@statistic(clusters, pooled_factor, uses_matmul=True)
def reduced_scatter(context: Context) -> _ReducedScatter:
    backend, stats, spanning_set = context.backend, clusters(context), _find_spanning_set(context)
    # The square root of mu. It is 1 where W is 0, so that an undefined score has a finite gradient.
    scale = context.xp.sqrt(backend.replace_zeros_with_one(stats.ssw) / stats.n_features)[..., None, None]
    if spanning_set is not None and spanning_set.is_within_factor:
        factor = spanning_set.vectors / scale
        between_factor = _compress_between_factor(context, min(factor.shape[-2], stats.n_clusters)) / scale
        compute_gram = partial(compute_scatter, factor.mT)
        return _ReducedScatter(compute_gram(), compute_gram, between_factor, factor)
    if spanning_set is None:
        return _ReducedScatter(
            compute_within_scatter(context) / scale / scale,
            lambda basis: compute_within_scatter(context, basis / scale),
            stats.between_factor / scale,
            None,
        )
    projection = _compute_span_basis(context, spanning_set.vectors) / scale
    return _ReducedScatter(
        compute_within_scatter(context, projection),
        lambda basis: compute_within_scatter(context, projection @ basis),
        stats.between_factor @ projection,
        None,
    )


@statistic(reduced_scatter)
def oas_shrinkage(context: Context) -> Array:
    """Return the oracle approximating shrinkage of Chen et al. (2010), for N - K degrees of freedom."""
    xp, stats, matrix = context.xp, clusters(context), reduced_scatter(context).matrix
    order, feature_count = matrix.shape[-1], stats.n_features
    # The squared Frobenius norm of W / mu - I, which doesn't cancel if W is close to mu I.
    deviation = xp.sum((matrix - context.backend.eye(order)) ** 2, axis=(-2, -1)) + (feature_count - order)
    numerator = deviation + feature_count * (feature_count + 1.0)
    denominator = (stats.n - stats.k + 1) * deviation
    return numerator / xp.where(denominator > numerator, denominator, numerator)


def _invert_shrunk_factor(context: Context, shrinkage: Array) -> Array:
    """Return the inverse of the upper Cholesky factor of `(1 - shrinkage) * matrix + shrinkage * I`."""
    backend, scatter = context.backend, reduced_scatter(context)

    def compute_in_basis(basis: Array) -> Array:
        return (1 - shrinkage) * scatter.compute_in_basis(basis) + shrinkage * compute_scatter(basis)

    shrunk = (1 - shrinkage) * scatter.matrix + shrinkage * backend.eye(scatter.matrix.shape[-1])
    return backend.solve_upper(
        None, factorize_scatter(backend, shrunk, compute_in_basis, context.data.eps).upper
    )


def _whiten_by_ridge_regression(context: Context, R: Array, M: Array, shrinkage: Array) -> Array:
    """Return Z such that ZZ' is M inverse(S) M', for W = R'R, without a D x D matrix.

    With Y = M R' inverse((1 - a) RR' + a I) and E = M - (1 - a) Y R, that product is EE' / a + (1 - a) YY'.
    Unlike the Woodbury identity this is a sum of squares, and Y minimizes it, so an error in Y has only a
    second-order effect.
    """
    backend, xp = context.backend, context.xp
    # R is rank deficient only up to rounding errors, which a smaller ridge would fit.
    ridge = backend.clip(shrinkage, backend.eps**1.3, 1.0)
    inverse = _invert_shrunk_factor(context, ridge)
    coefficients, residuals = backend.zeros(), M
    for _ in range(_SOLVER_STEP_COUNT):
        coefficients = coefficients + (residuals @ R.mT - ridge * coefficients) @ inverse @ inverse.mT
        residuals = M - ((1 - ridge) * coefficients) @ R
    return xp.concat([residuals / xp.sqrt(shrinkage), backend.sqrt(1 - shrinkage) * coefficients], axis=-1)


@statistic(oas_shrinkage)
def shrunk_whitened(context: Context, shrinkage: Shrinkage) -> Whitened:
    """Whiten by S, for a nonzero `shrinkage`. Only `is_nonsingular` and `between_factor` are set.

    With fewer rows than features, `between_factor` is Z such that Z'Z has the nonzero eigenvalues of
    inverse(S) B, and its number of columns differs from D.
    """
    backend, scatter = context.backend, reduced_scatter(context)
    intensity = oas_shrinkage(context) if shrinkage == "auto" else backend.full((), shrinkage)
    intensity = intensity[..., None, None]
    if scatter.within_factor is None:
        factor = scatter.between_factor @ _invert_shrunk_factor(context, intensity)
    else:
        factor = _whiten_by_ridge_regression(
            context, scatter.within_factor, scatter.between_factor, intensity
        )
    return Whitened(clusters(context).ssw > 0, None, factor)


@statistic(shrunk_whitened)
def shrunk_log_det_ratio(context: Context, shrinkage: Shrinkage) -> LogRatio:
    return compute_log_ratio(context, shrunk_whitened(context, shrinkage))
