"""The pooled within-cluster scatter matrix W, in full precision or from faster float32 products."""

from ...backends import Backend
from ...backends.arrays import Array
from ...data.data import Partition
from ..clusters import clusters, reduce_scaled_rows
from ..context import Context
from ..moments import moments, pooled_factor
from ..statistic import statistic
from .matrices import compute_float32_scatter, compute_pooled_scatter, compute_scatter

# float32 products are tried only if a sample's correlation matrix has no smaller eigenvalue.
_MIN_SAMPLE_EIGENVALUE = 1e-3
# The limit on the standard error of ln det W, well within the documented tolerance of 1e-5.
_MAX_LOG_DET_ERROR = 1.5e-6


def compute_within_scatter(context: Context, basis: Array | None = None) -> Array:
    """Return W, or the within-cluster scatter of `X @ basis`."""
    cluster_moments = moments(context)
    if cluster_moments.within is not None and basis is None:
        return cluster_moments.within
    if cluster_moments.within_root is not None:
        return compute_scatter(cluster_moments.within_root, basis)

    def reduce_partition(partition: Partition) -> Array:
        return compute_pooled_scatter(partition, cluster_moments.get_centers(partition), basis)

    return reduce_scaled_rows(context, reduce_partition)


@statistic(
    clusters, pooled_factor, uses_matmul=True, rejects_underflow=True, elements_per_item=lambda n, k, d: d * d
)
def within_scatter(context: Context) -> Array:
    return compute_within_scatter(context)


def _should_try_float32(context: Context) -> bool:
    """Return whether float32 products are supported, would be faster, and may be accurate enough."""
    backend, data, n_features = context.backend, context.data, context.data.n_features
    is_supported = (
        backend.can_sync
        and backend.has_float64
        and not backend.is_differentiable
        and isinstance(data, Partition)
        and data.soft_assignments is None
        and not data.batch_size
    )
    if not is_supported:
        return False
    is_large = n_features >= 32 and data.n_rows >= max(4 * n_features, 2**22 // n_features**2)
    if not (is_large and backend.has_float32_products()):
        return False
    if data.n_rows < 32 * n_features:  # checking a sample first would save too little time
        return True
    sample = data.gather_rows().select_rows(backend.arange(0, data.n_rows, data.n_rows // (2 * n_features)))
    scatter, _ = compute_float32_scatter(sample, moments(context).get_centers(sample))
    threshold = _MIN_SAMPLE_EIGENVALUE * backend.eye(n_features) * context.xp.linalg.diagonal(scatter)
    return bool(backend.is_positive_definite(scatter - threshold))


def factorize_in_float32(context: Context) -> tuple[Array, Array] | None:
    """Return the Cholesky factor of W and its inverse, or None if float32 products are unsuitable.

    The products supply the correlations, and the diagonal of W is computed exactly.
    """
    backend, xp = context.backend, context.xp
    if not _should_try_float32(context):
        return None
    partition = context.data.gather_rows()
    scatter, exact_diagonal = compute_float32_scatter(partition, moments(context).get_centers(partition))
    diagonal = xp.linalg.diagonal(scatter)
    if not bool(xp.all((diagonal > 2.0**-80) & (diagonal < 2.0**100))):
        return None
    column_norms, exact_norms = xp.sqrt(diagonal), xp.sqrt(exact_diagonal)
    correlation = scatter / column_norms / column_norms[:, None]
    upper = backend.cholesky(correlation).mT
    if not bool(xp.all(xp.linalg.diagonal(upper) > 0)):
        return None
    inverse = backend.solve_upper(None, upper)
    if not bool(is_float32_accurate(backend, correlation, inverse, diagonal / exact_diagonal)):
        return None
    return upper * exact_norms, inverse / exact_norms[:, None]


def is_float32_accurate(
    backend: Backend, correlation: Array, inverse_factor: Array, diagonal_ratios: Array
) -> Array:
    """Return whether ln det W is accurate, given the ratios of the products' diagonal to the exact one.

    The error on the diagonal estimates that elsewhere, and the inverse of `correlation` propagates it.
    """
    xp, sensitivity = backend.xp, backend.fill_diagonal(compute_scatter(inverse_factor.mT), 0.0) ** 2
    # An entry's partial sums, and so its rounding error, grow with its correlation. At zero correlation the
    # error is about a tenth of that on the diagonal.
    amplification = 2 * xp.sum(sensitivity * (correlation**2 + 0.01))
    mean_squared_error = xp.mean((diagonal_ratios - 1) ** 2) + 2.0**-56
    return amplification * mean_squared_error <= _MAX_LOG_DET_ERROR**2
