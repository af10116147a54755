"""The scatter matrices in the subspace that the data spans. That subspace is computed on the host."""

from functools import partial

import numpy as np

from ...backends.arrays import FLOAT64_EPS, HostArray, to_host
from ..clusters import clusters
from ..context import Context
from ..statistic import statistic
from .cholesky import CholeskyFactor, factorize_scatter
from .determinants import Whitened, factorize_within_scatter, whiten, whiten_in_float32
from .within import compute_within_scatter, within_scatter


def _compute_within_factor(context: Context, cholesky_factor: CholeskyFactor, scale: HostArray) -> HostArray:
    """Return F such that F'F is W in units of `scale`, with errors below the noise floor."""
    backend, within = context.backend, within_scatter(context)
    if not backend.has_float64:
        return to_host(cholesky_factor.upper).astype(np.float64) / scale
    if context.data.eps <= FLOAT64_EPS:  # the floor is below the rounding of W, so all passes are needed
        refined = factorize_scatter(backend, within, partial(compute_within_scatter, context), FLOAT64_EPS)
        return to_host(refined.upper) / scale
    eigenvalues, eigenvectors = np.linalg.eigh(to_host(within) / scale / scale[:, None])
    return np.sqrt(eigenvalues.clip(0))[:, None] * eigenvectors.T


def _find_independent_columns(
    context: Context, cholesky_factor: CholeskyFactor, noise_floor: HostArray
) -> HostArray:
    """Return the indices of columns of X that determine all the others linearly, up to rounding error."""
    from scipy.linalg import qr

    scale = np.sqrt(np.where(noise_floor > 0, noise_floor, 1.0))
    between_factor = to_host(clusters(context).between_factor).astype(np.float64) / scale
    # Stack the factors of W and B, because the sum W + B would lose W to rounding if B is much larger.
    total_factor = np.vstack([_compute_within_factor(context, cholesky_factor, scale), between_factor])
    _, singular_values, singular_vectors = np.linalg.svd(total_factor, full_matrices=False)
    null_space = singular_vectors[singular_values <= max(1, 8 * FLOAT64_EPS * singular_values[0])]
    if not len(null_space):
        return np.arange(len(noise_floor))
    _, pivots = qr(null_space, mode="r", pivoting=True)
    return np.setdiff1d(np.arange(len(noise_floor)), pivots[: len(null_space)])


@statistic(within_scatter, on_host=True)
def whitened_subspace(context: Context) -> Whitened:
    backend, xp, stats = context.backend, context.xp, clusters(context)
    if context.data.eps > FLOAT64_EPS and (whitening := whiten_in_float32(context, stats.counts)):
        return whitening
    within = within_scatter(context)
    within_factor, noise_floor = factorize_within_scatter(context, stats.moments, stats.counts)
    if bool(within_factor.is_nonsingular):
        return whiten(backend, within_factor, stats.between_factor)
    independent = _find_independent_columns(context, within_factor, to_host(noise_floor).astype(np.float64))
    columns = backend.asarray(
        independent if len(independent) else np.arange(stats.n_features), backend.int_dtype
    )
    selection_matrix = xp.take(backend.eye(stats.n_features), columns, axis=1)
    subspace_factor = factorize_scatter(
        backend,
        backend.take_submatrix(within, columns, columns),
        lambda basis: compute_within_scatter(context, selection_matrix @ basis),
        context.data.eps,
        backend.take(noise_floor, columns),
    )
    return whiten(backend, subspace_factor, xp.take(stats.between_factor, columns, axis=1))
