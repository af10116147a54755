"""Reductions of a dense contingency table: its margins, its pair counts and its entropies."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, get_dtype_kind
from ..backend import Backend
from .operation import SelfTestCase, make_codes, operation


class Margins(NamedTuple):
    classes: Array
    clusters: Array
    total: Array


def _make_tables(backend: Backend) -> Iterator[Array]:
    """The second table is a strided view whose squares overflow int64, and which has an empty class."""
    yield make_codes(backend, 4, 2, 37, 70)
    yield backend.asarray(np.array([[2**33, 0, 1], [5, 0, 0], [1, 0, 2**40]], np.int64)).T


def _make_tables_with_margins(backend: Backend) -> Iterator[tuple[Array, Margins]]:
    """The last table has too many cells for one program of a kernel."""
    for table in (*_make_tables(backend), make_codes(backend, 4, 350, 390)):
        yield table, sum_margins.portable(backend, table)


@operation(lambda backend: (SelfTestCase((table,), 0) for table in _make_tables(backend)))
def sum_margins(backend: Backend, counts: Array) -> Margins:
    """Return the sums of a dense table, or of each table of a batch, in the dtype of `counts`."""
    xp, dtype = backend.xp, counts.dtype
    class_sizes = xp.sum(counts, axis=-1, dtype=dtype)
    return Margins(
        class_sizes, xp.sum(counts, axis=-2, dtype=dtype), xp.sum(class_sizes, axis=-1, dtype=dtype)
    )


def _make_pair_cases(backend: Backend) -> Iterator[SelfTestCase]:
    return (SelfTestCase((*pair, backend.int_dtype), 0) for pair in _make_tables_with_margins(backend))


@operation(_make_pair_cases)
def count_ordered_pairs(backend: Backend, counts: Array, margins: Margins, dtype: Any) -> Array:
    """Return tp, fn, fp, tn, fn - fp and the total, stacked, over ordered pairs. Integers wrap around.

    `counts` is a dense table, or the listed entries of one.
    """
    xp = backend.xp

    def sum_squares(x: Array) -> Array:
        x = backend.astype(x, dtype)
        if margins.total.ndim:  # a batch
            return xp.sum(xp.reshape(x * x, (x.shape[0], -1)), axis=1, dtype=dtype)
        return backend.sum_squares(x)

    # These three include the n pairs of a row with itself.
    same_cell, same_class, same_cluster = map(sum_squares, (counts, margins.classes, margins.clusters))
    n = backend.astype(margins.total, dtype)
    fn, fp, all_pairs = same_class - same_cell, same_cluster - same_cell, n * n
    return xp.stack([same_cell - n, fn, fp, all_pairs - same_class - fp, fn - fp, all_pairs - n])


def compute_entropy_terms(backend: Backend, counts: Array, totals: Array) -> Array:
    """Return `counts * ln(totals / counts)`. No term is negative, so their sum has no cancellation."""
    xp, float_counts = backend.xp, backend.astype(counts)
    if get_dtype_kind(counts) != "f":
        remainders = backend.astype(totals - counts)
        return float_counts * xp.log1p(remainders / backend.replace_zeros_with_one(float_counts))
    # A float count may be so small that the ratio, or its derivative, overflows.
    is_tiny = float_counts < backend.eps * totals + backend.min_divisor
    log_totals = xp.log(backend.replace_zeros_with_one(totals))
    log_differences = log_totals - xp.log(backend.replace_zeros_with_one(float_counts))
    log_ratios = xp.log1p((totals - float_counts) / xp.where(is_tiny, 1.0, float_counts))
    return float_counts * xp.where(is_tiny, log_differences, log_ratios)


class Entropies(NamedTuple):
    true: Array
    pred: Array
    true_conditional: Array
    """H(true | pred)."""
    pred_conditional: Array
    """H(pred | true)."""
    mutual: Array


def compute_marginal_entropy(backend: Backend, sizes: Array, total: Array) -> Array:
    terms = compute_entropy_terms(backend, sizes, total[..., None])
    return backend.xp.sum(terms, axis=-1) / backend.astype(total)


def make_entropies(
    backend: Backend, true: Array, pred: Array, true_conditional: Array, pred_conditional: Array
) -> Entropies:
    # Subtract from the smaller entropy, which bounds both the mutual information and its rounding error.
    mutual = backend.xp.where(true <= pred, true - true_conditional, pred - pred_conditional)
    return Entropies(
        true, pred, true_conditional, pred_conditional, backend.xp.where(mutual < 0, 0.0, mutual)
    )


def _make_entropy_cases(backend: Backend) -> Iterator[SelfTestCase]:
    return map(SelfTestCase, _make_tables_with_margins(backend))


@operation(_make_entropy_cases)
def compute_dense_entropies(backend: Backend, counts: Array, margins: Margins) -> Entropies:
    """Return the entropies of a dense table, or of each table of a batch, in nats."""
    total = backend.astype(margins.total)
    true, pred = (
        compute_marginal_entropy(backend, x, margins.total) for x in (margins.classes, margins.clusters)
    )
    true_conditional, pred_conditional = (
        backend.xp.sum(compute_entropy_terms(backend, counts, sizes), axis=(-2, -1)) / total
        for sizes in (margins.clusters[..., None, :], margins.classes[..., None])
    )
    return make_entropies(backend, true, pred, true_conditional, pred_conditional)
