"""Per-row counts of the entries that don't exceed each of the row's thresholds."""

from collections.abc import Iterator

from ..arrays import Array
from ..backend import Backend
from .operation import SelfTestCase, make_codes, operation


def _make_count_cases(backend: Backend) -> Iterator[SelfTestCase]:
    def make_values(column_count: int) -> Array:
        """Return rows with ties, both signs and infinities."""
        values = backend.astype(make_codes(backend, 60, 7, column_count)) - 20
        return backend.xp.where(values > 30, backend.xp.inf, values**3)

    for threshold_count in (1, 5, 70):
        yield SelfTestCase((make_values(90), backend.xp.sort(make_values(threshold_count), axis=1)), 0)


@operation(_make_count_cases)
def count_up_to_thresholds(backend: Backend, x: Array, thresholds: Array) -> Array:
    """Return the number of entries of `x[i]` that are at most `thresholds[i, j]`, for each i and j.

    Each row of `thresholds` is sorted. Both arrays have `float_dtype`, and may hold positive infinity.
    """
    xp, column_count = backend.xp, x.shape[1]
    if thresholds.shape[1] <= 4:
        columns = [
            xp.count_nonzero(x <= limits[:, None], axis=1) for limits in xp.unstack(thresholds, axis=1)
        ]
        return backend.astype(xp.stack(columns, axis=1), backend.int_dtype)
    # A binary search in every sorted row at once. The standard's `searchsorted` takes only one row.
    x, counts = xp.sort(x, axis=1, stable=False), backend.zeros(*thresholds.shape, dtype=backend.int_dtype)
    range_length = column_count + 1
    while range_length > 1:
        step = range_length // 2
        counts = xp.where(
            backend.take_along_rows(x, counts + (step - 1)) <= thresholds, counts + step, counts
        )
        range_length -= step
    return counts
