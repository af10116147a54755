"""Log-determinants of scatter matrices, and the test of whether they are singular."""

from functools import partial
from operator import add
from typing import NamedTuple

from ...backends import Backend
from ...backends.arrays import FLOAT64_EPS, Array, detach, split_into_slices
from ...backends.operations.scatter import Float32Hint
from ...data.data import Partition
from ..clusters import Clusters, clusters, reduce_scaled_rows, split_clusters, validate_column_scale
from ..context import Context
from ..moments import Moments, cluster_factors, moments
from ..statistic import statistic
from .cholesky import CholeskyFactor, factorize_scatter, get_min_eigenvalue, uses_two_passes
from .matrices import compute_cluster_scatters, compute_scatter, should_split_products
from .preconditioned import precondition_within_scatter
from .within import compute_within_scatter, factorize_in_float32, within_scatter


def compute_noise_floor(context: Context, diagonal: Array, squared_means: Array) -> Array:
    """Return, per column, the scatter that rounding errors in the input and in the arithmetic can produce.

    `diagonal` is the diagonal of the scatter matrix. Both errors scale with the column, so rescaling a
    column does not change which matrices count as singular.
    """
    n_features = diagonal.shape[-1]
    arithmetic_error = max(4 * (n_features + 32) * FLOAT64_EPS, n_features * context.backend.eps**2)
    if context.data.eps <= FLOAT64_EPS and context.backend.has_float64:
        # The refinement passes resolve far less than 2**-66. But standardizing collinear features whose mean
        # is 1e6 standard deviations leaves that much rounding error, which must not count as variance.
        arithmetic_error = max(2.0**-66, (4 * arithmetic_error) ** 2)
    return detach(context.data.eps**2 * (squared_means + diagonal) + arithmetic_error * diagonal)


def compute_log_det(backend: Backend, upper: Array) -> Array:
    """Return ln det(R'R) for the triangular factor R = `upper`."""
    return 2 * backend.xp.sum(backend.xp.log(backend.xp.linalg.diagonal(upper)), axis=-1)


def _multiply_in_chunks(backend: Backend, left: Array, right: Array) -> Array:
    """Return `left @ right`. On the CPU, row chunks of a tall `left` run on the worker threads."""
    if backend.is_accelerator or left.ndim > 2 or left.shape[0] <= 64:
        return left @ right
    chunk_size = backend.get_chunk_size(left.shape[-1])
    row_slices = split_into_slices(left.shape[0], chunk_size // 2 + 1)
    products = backend.map_chunks(lambda row_slice: left[row_slice, :] @ right, row_slices, chunk_size)
    return backend.xp.concat(products)


class Whitened(NamedTuple):
    """The change of coordinates that makes the within-cluster scatter W the identity."""

    is_nonsingular: Array
    """Whether W is nonsingular. If not, the other fields are placeholders."""
    basis: Array
    """`X @ basis` is X in the whitened coordinates. From `whitened`, it is upper triangular."""
    between_factor: Array
    """Z such that Z'Z is the between-cluster scatter in the whitened coordinates."""
    float32_hint: Float32Hint | None = None
    """Whether float32 products were accurate enough, if a device kernel tried them."""


def whiten(backend: Backend, within_factor: CholeskyFactor, between_factor: Array) -> Whitened:
    upper, is_nonsingular = within_factor.upper, within_factor.is_nonsingular
    if backend.is_accelerator or not bool(backend.xp.all(is_nonsingular)):
        upper = backend.xp.where(is_nonsingular[..., None, None], upper, backend.eye(upper.shape[-1]))
    basis = backend.solve_upper(None, upper)
    return Whitened(is_nonsingular, basis, _multiply_in_chunks(backend, between_factor, basis))


def compute_within_floor(context: Context, cluster_moments: Moments, diagonal: Array, counts: Array) -> Array:
    """Return the noise floor of W from its `diagonal`. `counts` rows of each cluster add rounding error."""
    squared_centroids = (cluster_moments.anchors + cluster_moments.offsets) ** 2
    squared_means = context.backend.sum_weighted_rows(counts, squared_centroids)
    return compute_noise_floor(context, diagonal, squared_means)


def factorize_within_scatter(
    context: Context, cluster_moments: Moments, counts: Array
) -> tuple[CholeskyFactor, Array]:
    """Return the Cholesky factor of W, and its noise floor."""
    within = within_scatter(context)
    # If `cluster_moments.within` is set, X is float32 or lower and one float64 pass is accurate enough. X is
    # also large, and without syncs a refinement pass would always run, so skip it.
    compute_in_basis = partial(compute_within_scatter, context) if cluster_moments.within is None else None
    diagonal = context.xp.linalg.diagonal(within)
    validate_column_scale(context, diagonal, cluster_moments.offsets)
    noise_floor = compute_within_floor(context, cluster_moments, diagonal, counts)
    factor = factorize_scatter(context.backend, within, compute_in_basis, context.data.eps, noise_floor)
    return factor, noise_floor


def _whiten_if_well_conditioned(
    context: Context, stats: Clusters, upper: Array, inverse: Array, counts: Array
) -> Whitened | None:
    """Whiten by the Cholesky factor `upper` of W, or return None if W may be singular or need refinement.

    The norm of the factor's `inverse` gives a lower bound on the smallest eigenvalue of W.
    """
    backend = context.backend
    diagonal = backend.compute_squared_norms(upper.mT)
    noise_floor = compute_within_floor(context, stats.moments, diagonal, counts)
    thresholds = noise_floor + get_min_eigenvalue(backend, context.data.eps) * diagonal
    is_well_conditioned = context.xp.sum(thresholds * backend.compute_squared_norms(inverse)) < 0.5
    if not bool(is_well_conditioned):
        return None
    between_factor = _multiply_in_chunks(backend, stats.between_factor, inverse)
    return Whitened(is_well_conditioned, inverse, between_factor)


def whiten_in_float32(context: Context, counts: Array) -> Whitened | None:
    """Whiten by float32 products. Return None unless they are accurate enough and W is well conditioned."""
    factors = factorize_in_float32(context)
    return factors and _whiten_if_well_conditioned(context, clusters(context), *factors, counts)


def _whiten_without_refinement(context: Context, stats: Clusters, counts: Array) -> Whitened | None:
    """Whiten by a single Cholesky factorization, which suffices for most W. Return None if it does not."""
    backend, xp = context.backend, context.xp
    upper = backend.cholesky(within_scatter(context)).mT
    if not bool(xp.all(xp.linalg.diagonal(upper) > 0)):
        return None
    return _whiten_if_well_conditioned(context, stats, upper, backend.solve_upper(None, upper), counts)


def _whiten_preconditioned(context: Context, stats: Clusters) -> Whitened:
    backend, preconditioned = context.backend, precondition_within_scatter(context)
    is_nonsingular, scatter = backend.is_positive_definite(preconditioned.signal), preconditioned.scatter
    # A singular scatter gives finite placeholders, and so a finite gradient, which the fallback then masks.
    scatter = context.xp.where(is_nonsingular[..., None, None], scatter, backend.eye(stats.n_features))
    basis = backend.solve_upper(preconditioned.basis, backend.cholesky(scatter, may_fail=False).mT)
    return Whitened(is_nonsingular, basis, stats.between_factor @ basis, preconditioned.float32_hint)


def _has_too_few_rows(context: Context, stats: Clusters) -> bool:
    """Return True if W is known to be singular because N - K < D."""
    backend, data, within_factor = context.backend, context.data, stats.moments.within_root
    if not backend.can_sync or backend.is_differentiable or data.batch_size:
        return False
    if data.has_rows and data.weight_eps:  # with soft assignments, a row adds to the rank in several clusters
        return False
    row_count = data.n_rows if within_factor is None else within_factor.shape[0] + stats.n_clusters
    # The first comparison usually fails, which saves the sync in the second.
    return row_count - stats.n_clusters < stats.n_features and row_count - int(stats.k) < stats.n_features


@statistic(within_scatter)
def whitened(context: Context) -> Whitened:
    backend, xp, stats, data = context.backend, context.xp, clusters(context), context.data
    if _has_too_few_rows(context, stats):
        return Whitened(backend.full((), False, xp.bool), backend.eye(1), backend.zeros(1, 1))
    if (uses_two_passes(backend, data.eps) and stats.moments.within is None) or should_split_products(data):
        return _whiten_preconditioned(context, stats)
    # A constant cluster adds no rounding error to W.
    counts = xp.where(stats.cluster_sse > 0, stats.counts, 0.0)
    if data.eps > FLOAT64_EPS and (whitening := whiten_in_float32(context, counts)):
        return whitening
    may_skip_refinement = backend.can_sync and backend.has_float64 and not data.batch_size
    if may_skip_refinement and (whitening := _whiten_without_refinement(context, stats, counts)):
        return whitening
    within_factor, _ = factorize_within_scatter(context, stats.moments, counts)
    return whiten(backend, within_factor, stats.between_factor)


class ClusterLogDets(NamedTuple):
    is_nonsingular: Array
    """Whether the scatter matrix W_k of every cluster is nonsingular."""
    total: Array
    """The sum of n_k ln det(W_k / n_k)."""


def _compute_cluster_covariances(
    context: Context, chunk_moments: Moments, cluster_slice: slice, bases: Array | None
) -> Array:
    """Return the covariances of the clusters in `cluster_slice`, and the identity for an empty cluster."""
    backend, counts = context.backend, chunk_moments.counts[:, None, None]

    def reduce_partition(partition: Partition) -> Array:
        centers = chunk_moments.get_centers(partition)
        return compute_cluster_scatters(partition.select_clusters(cluster_slice), centers, bases)

    if chunk_moments.cluster_roots is not None:
        scatters = compute_scatter(chunk_moments.cluster_roots, bases)
    else:
        scatters = reduce_scaled_rows(context, reduce_partition)
    covariances = scatters / backend.replace_zeros_with_one(counts)
    return context.xp.where(counts > 0, covariances, backend.eye(scatters.shape[-1]))


@statistic(
    clusters,
    cluster_factors,
    uses_matmul=True,
    rejects_underflow=True,
    elements_per_item=lambda n, k, d: 4 * k * d * d,
)
def cluster_log_dets(context: Context) -> ClusterLogDets:
    """Process the clusters in chunks, so that the K covariance matrices are not all in memory at once."""
    backend, xp, stats, data = context.backend, context.xp, clusters(context), context.data
    is_nonsingular, total = backend.full((), True, xp.bool), stats.ssw * 0
    if backend.can_sync and data.has_rows and not (data.batch_size or data.weight_eps):
        row_counts = data.reduce(lambda x: x.replace(weights=None).compute_cluster_weights(), add)
        is_nonsingular = ~xp.any(stats.is_nonempty & (row_counts <= stats.n_features))
    for cluster_slice in split_clusters(context, backend.get_chunk_size(stats.n_features**2, 4)):
        if backend.can_sync and not bool(is_nonsingular):
            break
        chunk_moments = moments(context).select_clusters(backend, cluster_slice)
        counts, anchors, offsets = chunk_moments.counts, chunk_moments.anchors, chunk_moments.offsets
        compute_in_basis = partial(_compute_cluster_covariances, context, chunk_moments, cluster_slice)
        covariances = compute_in_basis(None)
        variances = xp.linalg.diagonal(covariances)
        validate_column_scale(context, variances, offsets[:, None, :])
        means = xp.where(counts[:, None] > 0, anchors + offsets, 0.0)
        noise_floor = compute_noise_floor(context, variances, means**2)
        factors = factorize_scatter(backend, covariances, compute_in_basis, data.eps, noise_floor)
        upper = xp.where(factors.is_nonsingular[:, None, None], factors.upper, backend.eye(stats.n_features))
        is_nonsingular = is_nonsingular & xp.all(data.add_batch_axis(factors.is_nonsingular), axis=-1)
        total = total + xp.sum(data.add_batch_axis(counts * compute_log_det(backend, upper)), axis=-1)
    return ClusterLogDets(is_nonsingular, total)
