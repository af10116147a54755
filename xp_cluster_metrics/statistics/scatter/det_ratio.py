"""ln(det T / det W), from the between-cluster scatter in whitened coordinates."""

from dataclasses import replace
from functools import partial
from operator import iadd
from typing import NamedTuple

from ...backends import Backend
from ...backends.arrays import FLOAT64_EPS, Array
from ...backends.operations.residuals import compute_weighted_residuals
from ...backends.operations.scatter import compute_scatter_gradient
from ...data.data import Partition
from ..autodiff import attach_custom_vjp, detach_for_custom_vjp, materialize_rows, select_kernel_backend
from ..clusters import clusters
from ..context import Context, Plan
from ..moments import moments
from ..statistic import statistic
from .cholesky import TwoPassFactors, factorize_in_two_passes, factorize_scatter, uses_two_passes
from .determinants import Whitened, compute_log_det, whitened
from .matrices import compute_scatter
from .subspace import whitened_subspace


class LogRatio(NamedTuple):
    is_nonsingular: Array
    """Whether W is nonsingular."""
    value: Array


def _can_add_identity(backend: Backend, trace: Array) -> bool:
    """Return whether I + A keeps enough digits of I, given the `trace` of A. False without syncs."""
    return backend.can_sync and bool(trace * backend.eps < 1e-10)


def _factorize_total_scatter(backend: Backend, Z: Array) -> TwoPassFactors:
    """Return `factorize_in_two_passes` for I + Z'Z, or for I + ZZ' if that is smaller."""
    xp, Z = backend.xp, Z.mT if Z.shape[-2] < Z.shape[-1] else Z
    identity = xp.broadcast_to(backend.eye(Z.shape[-1]), (*Z.shape[:-2], Z.shape[-1], Z.shape[-1]))
    return factorize_in_two_passes(backend, xp.concat([Z, identity], axis=-2))


def _sum_log_pivots(context: Context, factors: TwoPassFactors) -> Array:
    """Return the log ratio from the factors of `_factorize_total_scatter`."""
    xp, second_pivots = context.xp, context.xp.linalg.diagonal(factors.second)
    log_ratio = 2 * xp.sum(xp.log(xp.linalg.diagonal(factors.first) * second_pivots), axis=-1)
    if context.regularity is not None:  # with syncs, a ratio near 1 or a poor preconditioner gets more digits
        context.regularity += [log_ratio > 1e-8, xp.all(second_pivots > 1e-2)]
    return log_ratio


def compute_log_ratio(context: Context, whitening: Whitened) -> LogRatio:
    """Return ln det(I + Z'Z) for Z = `whitening.between_factor`. ZZ' replaces Z'Z if it is smaller."""
    backend, xp, Z = context.backend, context.xp, whitening.between_factor
    if uses_two_passes(backend, context.data.eps):
        factors = _factorize_total_scatter(backend, Z)
        return LogRatio(whitening.is_nonsingular, _sum_log_pivots(context, factors))
    Z = Z.mT if Z.shape[-2] < Z.shape[-1] else Z
    identity, gram = backend.eye(Z.shape[-1]), Z.mT @ Z
    diagonal = xp.linalg.diagonal(gram)
    if _can_add_identity(backend, xp.max(xp.sum(diagonal, axis=-1))):
        # Compute each squared pivot minus 1 directly, so that `log1p` is accurate for a ratio near 1.
        off_diagonal = backend.cholesky(identity + gram) * (1 - identity)
        pivots_minus_one = diagonal - backend.compute_squared_norms(off_diagonal)
        return LogRatio(whitening.is_nonsingular, xp.sum(xp.log1p(pivots_minus_one), axis=-1))
    factor = factorize_scatter(
        backend, identity + gram, lambda basis: compute_scatter(Z, basis) + basis.mT @ basis, FLOAT64_EPS
    )
    return LogRatio(whitening.is_nonsingular, compute_log_det(backend, factor.upper))


def _recompute_log_ratio(plan: Plan, partition: Partition) -> tuple[Array]:
    """Return the log ratio under autograd alone, for higher derivatives."""
    context = Context(partition.replace(backend=replace(partition.backend, kernels={})), plan)
    return (compute_log_ratio(context, whitened(context)).value,)


def _compute_log_ratio_on_device(context: Context) -> LogRatio | None:
    """Like `_compute_log_ratio_on_cpu`, with one device kernel for the gradient. It needs no sync."""
    data, xp = context.data, context.xp
    if not (isinstance(data, Partition) and data.is_low_precision and data.soft_assignments is None):
        return None
    if not (backend := select_kernel_backend(context.backend, compute_scatter_gradient, data.X)):
        return None
    data = materialize_rows(data)
    detached, stats = data.detach(backend), clusters(context).detach(backend)
    detached_context = Context(
        detached, context.plan, {moments.make_key(): stats.moments, clusters.make_key(): stats}
    )
    detached_context.regularity = context.regularity
    whitening, template = whitened(detached_context), detached.replace(X=None)
    if backend.can_sync and not bool(whitening.is_nonsingular):
        return None
    basis, Z = whitening.basis, whitening.between_factor
    factors = _factorize_total_scatter(backend, Z)
    if backend.can_sync:
        value = compute_log_ratio(detached_context, whitening).value
    else:
        value = _sum_log_pivots(detached_context, factors)

    def compute_vjp(X: Array, grad_output: Array) -> Array:
        orthonormal, order = backend.solve_upper(factors.preconditioned, factors.second), min(Z.shape)
        solution = orthonormal[:-order, :] @ orthonormal[-order:, :].T
        solution = solution.T if Z.shape[0] < Z.shape[1] else solution  # Z (I + Z'Z)^-1
        right_factor, partition = solution @ basis.T, template.replace(X=X)
        shifts = right_factor / xp.sqrt(backend.clip(stats.counts, backend.min_divisor, xp.inf))[:, None]
        return compute_scatter_gradient(
            backend,
            partition.to_row_view(),
            stats.moments.get_centers(partition),
            basis @ Z.T @ right_factor,
            shifts,
            2 * grad_output,
            whitening.float32_hint,
        )

    recompute_outputs = partial(_recompute_log_ratio, context.plan)
    (output,) = attach_custom_vjp(data, backend, [value], compute_vjp, recompute_outputs)
    return LogRatio(whitening.is_nonsingular, output)


def _compute_log_ratio_on_cpu(context: Context) -> LogRatio | None:
    """Return the log ratio with a hand-written gradient, or None if autograd must compute the gradient.

    For a row x with weight w, centroid c and overall mean g, the gradient is
    2 w ((x - g) T^-1 - (x - c) W^-1). It is cheap to evaluate because T^-1 - W^-1 has a rank below K.
    """
    if not (context.backend.on_cpu and (partitions := detach_for_custom_vjp(context.data.gather_rows()))):
        return None
    partition, detached = partitions
    kernel_backend, xp = detached.backend, detached.backend.xp
    cache = {moments.make_key(): moments(context).map_arrays(kernel_backend.asarray)}
    detached_context = Context(detached, context.plan, cache)
    with kernel_backend.enter_compute_context(), kernel_backend.limit_blas_threads():
        stats, whitening = clusters(detached_context), whitened(detached_context)
        value = log_det_ratio(detached_context).value
    basis, Z = whitening.basis, whitening.between_factor
    if not whitening.is_nonsingular or stats.moments.scale is not None:
        return None
    if not _can_add_identity(kernel_backend, kernel_backend.sum_squares(Z)):
        return None

    def compute_vjp(_: Array, grad_output: Array) -> Array:
        is_low_rank = stats.n_clusters < stats.n_features
        gradient_dtype = xp.float32 if detached.fits_float32 else None
        with kernel_backend.limit_blas_threads():
            if is_low_rank:  # both branches compute Z (I + Z'Z)^-1, by the smaller system
                solution = xp.linalg.solve(kernel_backend.eye(stats.n_clusters) + Z @ Z.T, Z)
            else:
                solution = xp.linalg.solve(kernel_backend.eye(stats.n_features) + Z.T @ Z, Z.T).T
            # Their product is 2 * grad_output * (T^-1 - W^-1).
            left_factor, right_factor = basis @ Z.T, -2 * grad_output * solution @ basis.T
            product = None if is_low_rank else left_factor @ right_factor
            shifts = right_factor / xp.sqrt(kernel_backend.replace_zeros_with_one(stats.counts))[:, None]

            def compute_chunk_gradient(chunk: Partition) -> list[Array]:
                unweighted = chunk.to_row_view()._replace(weights=None)
                x = compute_weighted_residuals(
                    kernel_backend, unweighted, stats.moments.get_centers(detached)
                )
                x = x @ left_factor @ right_factor if is_low_rank else x @ product
                x -= kernel_backend.take(shifts, chunk.codes)
                return [kernel_backend.astype(chunk.apply_weights(x), gradient_dtype)]

            return xp.concat(detached.reduce_chunks(compute_chunk_gradient, iadd, 4 * stats.n_features))

    (output,) = attach_custom_vjp(
        partition, kernel_backend, [value], compute_vjp, partial(_recompute_log_ratio, context.plan)
    )
    return LogRatio(context.backend.full((), True, context.xp.bool), output)


@statistic(whitened)
def log_det_ratio(context: Context) -> LogRatio:
    may_use_custom_vjp = context.backend.is_differentiable and not context.data.batch_size
    if may_use_custom_vjp and (
        log_ratio := _compute_log_ratio_on_device(context) or _compute_log_ratio_on_cpu(context)
    ):
        return log_ratio
    return compute_log_ratio(context, whitened(context))


@statistic(whitened_subspace)
def subspace_log_det_ratio(context: Context) -> LogRatio:
    return compute_log_ratio(context, whitened_subspace(context))
