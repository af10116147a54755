"""The ranks of the marked entries of each row, from the whole row."""

from collections.abc import Iterator

from ..arrays import Array
from ..backend import Backend
from .operation import SelfTestCase, make_codes, operation
from .threshold_counts import count_up_to_thresholds


def _make_rank_cases(backend: Backend) -> Iterator[SelfTestCase]:
    values = backend.astype(make_codes(backend, 60, 7, 90)) - 20  # with ties and both signs
    is_hit = backend.xp.reshape(backend.arange(7 * 90), (7, 90)) % 3 == 0
    values = backend.xp.where(values > 30, backend.xp.inf, backend.xp.where(is_hit, -values, values))
    for hit_count, max_rank in ((40, 90), (40, 25), (3, 90)):
        yield SelfTestCase((values, is_hit, hit_count, max_rank), 0)


@operation(_make_rank_cases)
def find_hit_ranks(backend: Backend, values: Array, is_hit: Array, hit_count: int, max_rank: int) -> Array:
    """Return the ranks, from 1, of each row's `hit_count` smallest hits. Among equal values, hits come last.

    Ranks above `max_rank`, and those after a row's last finite hit, are infinite. `values` has `float_dtype`.
    A kernel may treat adjacent floats as equal.
    """
    xp = backend.xp
    limits = xp.sort(xp.where(is_hit, values, xp.inf), axis=1, stable=False)[:, :hit_count]
    miss_counts = count_up_to_thresholds(backend, xp.where(is_hit, xp.inf, values), limits)
    ranks = backend.astype(miss_counts + backend.arange(1, hit_count + 1))
    return xp.where((limits < xp.inf) & (ranks <= max_rank), ranks, xp.inf)
