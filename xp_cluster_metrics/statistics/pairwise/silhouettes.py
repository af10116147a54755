"""Each row's silhouette, their mean, and an unbiased estimate of that mean from a sample of the rows."""

import math
from typing import Any

import numpy as np

from ...backends import Backend
from ...backends.arrays import Array, HostArray, to_host
from ...backends.operations.distance_sums import RowSums
from ...backends.operations.score_rules import fill_masked
from ..clusters import clusters
from ..context import Context
from ..statistic import SyncFreeForm, statistic
from .distance_function import distance_setup
from .distance_summary import should_compile_sums, should_sum_without_sync
from .row_sums import compute_query_row_sums, row_sums
from .sample_weights import row_fractions, sample_weights


def _compute_silhouettes(backend: Backend, sums: RowSums, intra_cluster_weights: Array) -> Array:
    """Return `(b - a) / max(a, b)` per row, or 0 if the row is a singleton or there is no other cluster."""
    xp, is_undefined = backend.xp, (intra_cluster_weights <= 0) | (sums.nearest == math.inf)
    a = sums.intra_cluster / fill_masked(backend, intra_cluster_weights, is_undefined, math.inf)
    b = fill_masked(backend, sums.nearest, is_undefined, 0.0)
    maximum = xp.where(a > b, a, b)  # the backward pass of `xp.maximum` is slower
    return (b - a) / backend.replace_zeros_with_one(maximum)


@statistic(row_sums)
def silhouettes(context: Context, distance: str) -> Array:
    sums = row_sums(context, distance)
    return _compute_silhouettes(context.backend, sums, sample_weights(context).intra_cluster_weights)


@statistic(
    silhouettes, row_fractions, sync_free_form=SyncFreeForm(should_sum_without_sync, should_compile_sums)
)
def mean_silhouette(context: Context, distance: str, average: str) -> Array:
    return context.xp.sum(row_fractions(context, average) * silhouettes(context, distance))


def make_generator(random_state: Any) -> Any:
    is_legacy = isinstance(random_state, np.random.RandomState)
    return random_state if is_legacy else np.random.default_rng(random_state)


def _draw_systematic_sample(
    codes: HostArray, fractions: HostArray, sample_size: int, random_state: Any
) -> HostArray:
    """Return sorted row indices, evenly spaced along the cumulative `fractions` from a random offset.

    Rows are shuffled within clusters, so each cluster's number of draws is within 1 of its expected value.
    """
    generator = make_generator(random_state)
    order = generator.permutation(len(codes))
    order = order[np.argsort(codes[order], stable=True)]
    cumulative_fractions = np.cumsum(fractions[order], dtype=np.float64)
    thresholds = (generator.random() + np.arange(sample_size)) * (cumulative_fractions[-1] / sample_size)
    return np.sort(order[np.searchsorted(cumulative_fractions, thresholds, "right").clip(max=len(codes) - 1)])


@statistic(row_fractions, distance_setup, clusters, on_host=True)
def sampled_silhouette(
    context: Context, distance: str, average: str, sample_size: int, random_state: Any
) -> Array:
    """Return the mean silhouette of a sample that is drawn on the host and scored against all rows."""
    backend, samples = context.backend, sample_weights(context)
    fractions, row_count = row_fractions(context, average), samples.codes.shape[0]
    if sample_size >= row_count:
        sums = compute_query_row_sums(context, distance, np.arange(row_count))
        return context.xp.sum(fractions * _compute_silhouettes(backend, sums, samples.intra_cluster_weights))
    host_codes, host_fractions = to_host(samples.codes), to_host(fractions)
    row_indices = _draw_systematic_sample(host_codes, host_fractions, sample_size, random_state)
    row_indices = context.data.broadcast(row_indices)
    device_indices = backend.asarray(row_indices, backend.int_dtype)
    intra_cluster_weights = backend.take(samples.intra_cluster_weights, device_indices)
    sums = compute_query_row_sums(context, distance, row_indices)
    return context.xp.mean(_compute_silhouettes(backend, sums, intra_cluster_weights))
