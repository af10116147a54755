"""The singular values of X, from a small matrix that has the same Gram matrix."""

from functools import partial
from operator import add

from ...backends.arrays import Array
from ...backends.operations.residuals import compute_weighted_residuals
from ...data.data import Partition
from ..clusters import clusters, reduce_scaled_rows
from ..context import Context
from ..moments import moments, pooled_factor
from ..statistic import statistic
from .cholesky import factorize_scatter
from .matrices import compute_scatter
from .within import compute_within_scatter, factorize_in_float32

# Above this ratio of the extreme eigenvalues of a float64 Gram matrix, their roots keep 10 digits.
_MIN_EIGENVALUE_RATIO = 1e-6


@statistic(clusters, pooled_factor, syncs=True, uses_matmul=True)
def within_factor(context: Context) -> Array:
    """Return R, with at most a few rows per column, such that the within-cluster scatter is R'R."""
    backend, data = context.backend, context.data
    if (stored_factor := pooled_factor(context)) is not None:
        return stored_factor
    has_soft_assignments = isinstance(data, Partition) and data.soft_assignments is not None
    if data.n_rows <= 2 * data.n_features and not has_soft_assignments:
        get_centers = moments(context).get_centers

        def list_residuals(partition: Partition) -> list[Array]:
            view = partition.to_row_view()
            return [compute_weighted_residuals(partition.backend, view, get_centers(partition))]

        return context.xp.concat(reduce_scaled_rows(context, list_residuals, add))
    if data.is_low_precision and (factors := factorize_in_float32(context)):
        return factors[0]
    compute_in_basis = partial(compute_within_scatter, context)
    return factorize_scatter(backend, compute_in_basis(), compute_in_basis, data.eps).upper


@statistic(within_factor)
def singular_values(context: Context, center: bool) -> Array:
    """Return the singular values of X, or of X minus its mean, in any order and in units of the scale.

    The rows may belong to several clusters, as in an accumulator that also has metrics of `y_pred`.
    """
    backend, xp, stats = context.backend, context.xp, clusters(context)
    if center:
        between_factor = stats.between_factor
    else:
        between_factor = backend.sqrt(stats.counts)[:, None] * (stats.moments.anchors + stats.moments.offsets)
    factor = xp.concat([within_factor(context), between_factor])
    if backend.has_float64 and not backend.is_differentiable and factor.shape[0] > factor.shape[1]:
        eigenvalues = xp.linalg.eigvalsh(compute_scatter(factor))  # several times faster than `svdvals`
        if bool(xp.min(eigenvalues) > _MIN_EIGENVALUE_RATIO * xp.max(eigenvalues)):
            return xp.sqrt(eigenvalues)
    return xp.linalg.svdvals(factor)
