"""Each row's sums of distances to the clusters: from one sorted feature, and reduced over the clusters."""

from collections.abc import Iterator
from typing import NamedTuple

from ..arrays import Array, detach
from ..backend import Backend
from .operation import SelfTestCase, make_codes, make_uniform, operation


class RowSums(NamedTuple):
    intra_cluster: Array
    """The weighted sum of distances to the row's own cluster."""
    inter_cluster: Array
    """The same to all other clusters."""
    nearest: Array
    """The smallest mean distance to another cluster."""
    nearest_cluster: Array


def _make_split_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for sums in (make_uniform(backend, 9, 4), make_uniform(backend, 4, 9).T):
        yield SelfTestCase((sums, make_uniform(backend, 4), make_codes(backend, 6, 9) - 1))


@operation(_make_split_cases)
def split_cluster_sums(backend: Backend, sums: Array, counts: Array, codes: Array) -> RowSums:
    """Reduce (rows, clusters) sums. A row's code may lie outside the columns of `sums`.

    Only the portable form accepts `counts` of zero, which occur only on an accelerator or in a trace.
    """
    xp, is_member = backend.xp, codes[:, None] == backend.arange(sums.shape[1])
    means = xp.where(is_member | (counts == 0), xp.inf, sums / backend.replace_zeros_with_one(counts))
    other_sums = xp.where(is_member, 0.0, sums)
    nearest_cluster = backend.astype(xp.argmin(detach(means), axis=1), backend.int_dtype)
    nearest = backend.gather_per_row(means, nearest_cluster)
    return RowSums(xp.sum(sums - other_sums, axis=1), xp.sum(other_sums, axis=1), nearest, nearest_cluster)


def _make_column_cases(backend: Backend) -> Iterator[SelfTestCase]:
    values, weights = make_uniform(backend, 40) + 1e6, make_uniform(backend, 40, seed=1)
    yield SelfTestCase((make_uniform(backend, 40, 3), values, make_codes(backend, 5, 40) - 1, weights))


@operation(_make_column_cases)
def add_column_distance_sums(
    backend: Backend, sums: Array, values: Array, codes: Array, weights: Array
) -> Array:
    """Add to `sums` each value's weighted sum of absolute differences to the values of each cluster.

    In sorted order, the sum over the preceding values grows by each step times their total weight.
    """
    xp, ascending = backend.xp, backend.astype(backend.xp.argsort(values, stable=False), backend.int_dtype)
    for order in (ascending, xp.flip(ascending)):
        sorted_values = backend.astype(backend.take(values, order))
        is_member = backend.take(codes, order)[:-1, None] == backend.arange(sums.shape[1])
        member_weights = xp.where(is_member, backend.take(weights, order)[:-1, None], 0.0)
        steps = xp.abs(sorted_values[1:] - sorted_values[:-1])[:, None]
        sorted_sums = xp.cumulative_sum(
            steps * xp.cumulative_sum(member_weights, axis=0), axis=0, include_initial=True
        )
        sums += backend.take(
            sorted_sums, backend.put(xp.empty_like(order), order, backend.arange(order.shape[0]))
        )
    return sums
