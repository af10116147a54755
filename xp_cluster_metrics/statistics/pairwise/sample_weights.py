"""The cluster code and weight of every scored row, and the weights of rows and pairs in a mean."""

from operator import add
from typing import NamedTuple

from ...backends.arrays import Array
from ...data.data import Data, Partition
from ..context import Context
from ..statistic import statistic


class SampleWeights(NamedTuple):
    codes: Array
    weights: Array
    counts: Array
    """Each cluster's total weight."""
    intra_cluster_weights: Array
    """Per row, its cluster's weight minus `min(weight, 1)`, so integer weights act as duplicate rows."""


def _list_codes_and_weights(partition: Partition) -> list[tuple[Array, Array]]:
    """Return `[(codes, weights)]`, so that adding the results of several partitions lists them in order."""
    if partition.weights is None:
        return [(partition.codes, partition.backend.full((partition.n_rows,), 1.0))]
    return [(partition.codes, partition.weights)]


@statistic(syncs=True, needs_rows=True)
def sample_weights(context: Context) -> SampleWeights:
    backend, xp, n_clusters = context.backend, context.xp, context.data.n_clusters
    parts = context.data.reduce(_list_codes_and_weights, add)
    codes, weights = parts[0] if len(parts) == 1 else map(xp.concat, zip(*parts, strict=True))
    counts = backend.segment_sum(weights, codes, n_clusters)
    counts_per_row = backend.take(counts, codes)
    if not context.data.weight_eps:
        return SampleWeights(codes, weights, counts, counts_per_row - 1)
    # Subtracting a weight that dominates its cluster's total would cancel, so the other weights are summed.
    is_dominant = weights > 0.75 * counts_per_row
    non_dominant_sums = backend.segment_sum(xp.where(is_dominant, 0.0, weights), codes, n_clusters)
    other_weights = xp.where(is_dominant, backend.take(non_dominant_sums, codes), counts_per_row - weights)
    return SampleWeights(codes, weights, counts, other_weights + xp.where(weights > 1, weights - 1, 0.0))


@statistic(sample_weights)
def row_fractions(context: Context, average: str) -> Array:
    """Return each row's coefficient in a mean over rows ("sample") or of cluster means ("cluster")."""
    samples = sample_weights(context)
    weights = samples.weights
    if average == "cluster":
        weights = weights / context.backend.take(samples.counts, samples.codes)
    return weights / context.xp.sum(weights)


@statistic(row_fractions)
def pairs_within(context: Context) -> Array:
    """Return the total weight of each cluster's ordered pairs of rows.

    A pair's weight is the first row's fraction of the total weight times the second row's weight, since a
    product of two weights could underflow.
    """
    samples = sample_weights(context)
    pair_weights = row_fractions(context, "sample") * samples.intra_cluster_weights
    return context.backend.segment_sum(pair_weights, samples.codes, samples.counts.shape[0])


def require_integer_weights(data: Data, computation: str) -> int:
    """Return the sum of the weights, and raise unless all are integers. `computation` is for the message."""
    if data.weight_eps is None or not data.n_rows:
        return data.n_rows
    xp = data.backend.xp
    weights = xp.concat([weights for _, weights in data.reduce(_list_codes_and_weights, add)])
    if not bool(xp.all(weights == xp.round(weights))):
        raise ValueError(
            f"sample_weight must hold whole numbers: {computation} is not defined for fractions of a row."
        )
    return int(xp.sum(weights))
