"""The variances of single columns, within and between clusters."""

from typing import NamedTuple

from ...backends.arrays import Array, detach
from ..clusters import clusters
from ..context import Context
from ..moments import column_squares
from ..statistic import statistic


class VarianceNorms(NamedTuple):
    """The Euclidean norms of vectors of column variances."""

    per_cluster: Array
    overall: Array


@statistic(clusters, column_squares, rejects_underflow=True)
def between_column_squares(context: Context) -> Array:
    """Return the diagonal of the between-cluster scatter matrix."""
    stats = clusters(context)
    return context.backend.sum_weighted_rows(stats.counts, stats.centered_centroids**2)


@statistic(between_column_squares)
def variance_norms(context: Context) -> VarianceNorms:
    backend, xp, stats, squares = context.backend, context.xp, clusters(context), column_squares(context)
    variances = (between_column_squares(context) + xp.sum(squares, axis=-2)) / stats.n[..., None]
    # A norm of variances sums fourth powers of X, which overflow unless they are scaled.
    scale = backend.replace_zeros_with_one(xp.max(detach(variances), axis=-1, keepdims=True))
    per_cluster = backend.compute_norms(stats.divide_by_counts(squares) / scale[..., None]) * scale
    return VarianceNorms(per_cluster, backend.compute_norms(variances / scale) * scale[..., 0])
