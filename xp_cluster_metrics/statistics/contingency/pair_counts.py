"""Counts of pairs of rows, by whether they share a class and whether they share a cluster."""

import math
from typing import Any, NamedTuple

from ...backends.arrays import Array, is_symbolic
from ...backends.operations.table_totals import count_ordered_pairs
from ..context import Context
from ..statistic import statistic
from .table import margins, table


class Pairs(NamedTuple):
    """A positive is a pair that shares a cluster, and it is true if the pair shares a class too."""

    tp: Array
    fn: Array
    fp: Array
    tn: Array
    fn_minus_fp: Array
    """Subtracted as integers, so it is exact even if `fn` and `fp` are too large to be exact as floats."""
    total: Array


def _count_ordered_pairs(context: Context, dtype: Any) -> Array:
    return count_ordered_pairs(context.backend, table(context).counts, margins(context), dtype)


@statistic(margins)
def ordered_pairs(context: Context) -> Array:
    """Return twice the fields of `Pairs`, stacked, as integers that wrap around on overflow."""
    return _count_ordered_pairs(context, context.backend.int_dtype)


@statistic(ordered_pairs)
def pair_counts(context: Context) -> Pairs:
    backend, xp, data = context.backend, context.xp, context.data
    ordered = backend.astype(ordered_pairs(context))
    modulus = 2.0 * (backend.max_int + 1)
    if backend.can_sync:
        max_total = float(xp.max(margins(context).total))
    elif data.has_rows and data.weight_eps is None and not is_symbolic(data.n_rows):
        max_total = data.n_rows
    else:
        max_total = math.inf
    if max_total >= (modulus / 2) ** 0.5:
        # The integer counts are exact modulo `modulus`. Recover the overflow counts from a float estimate.
        overflow_counts = xp.round((_count_ordered_pairs(context, backend.float_dtype) - ordered) / modulus)
        ordered = ordered + modulus * overflow_counts
    unordered = ordered / 2
    return Pairs._make(unordered[i, ...] for i in range(6))
