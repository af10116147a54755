"""The entropies of two labelings, in nats."""

from ...backends.arrays import Array
from ...backends.operations.table_totals import (
    Entropies,
    compute_dense_entropies,
    compute_entropy_terms,
    compute_marginal_entropy,
    make_entropies,
)
from ..context import Context
from ..statistic import statistic
from .table import coo_table, margins, nonzero_counts, table


def _should_use_histogram(context: Context, true_entropy: Array, pred_entropy: Array) -> bool:
    """Return whether to compute the joint entropy from a histogram of the table's counts.

    That is faster for a large table, which has few distinct counts. The conditional entropies are then
    differences of entropies, which cancel if either entropy is tiny.
    """
    backend, xp, contingency = context.backend, context.xp, table(context)
    counts, cell_count = contingency.counts, contingency.shape[0] * contingency.shape[1]
    is_large = cell_count > 2**14 and counts.ndim == 2
    if not (is_large and counts.dtype == backend.int_dtype and backend.can_sync and backend.has_float64):
        return False
    is_accurate = xp.minimum(true_entropy, pred_entropy) > 1e-3
    return bool(is_accurate & (xp.max(margins(context).classes) <= cell_count))


def _compute_joint_entropy_by_histogram(context: Context, total: Array) -> Array:
    backend, xp, counts, sizes = context.backend, context.xp, table(context).counts, margins(context)
    bin_count = int(xp.max(sizes.classes)) + 1
    counts_above_one = counts[counts > 1]  # most cells have a count of 0 or 1
    histogram = backend.astype(backend.segment_count(counts_above_one, bin_count))
    singleton_count = nonzero_counts(context).cell_count - counts_above_one.shape[0]
    singleton_sum = backend.astype(singleton_count) * xp.log(total)
    terms = histogram * compute_entropy_terms(backend, backend.arange(bin_count), sizes.total)
    return (singleton_sum + xp.sum(terms)) / total


@statistic(coo_table, nonzero_counts)
def entropies(context: Context) -> Entropies:
    backend, xp, sizes, contingency = context.backend, context.xp, margins(context), table(context)
    is_large = contingency.counts.ndim == 2 and contingency.shape[0] * contingency.shape[1] > 2**10
    skips_empty_cells = is_large and backend.can_sync and not backend.is_differentiable
    if contingency.classes is None and not skips_empty_cells:
        return compute_dense_entropies(backend, contingency.counts, sizes)
    total = backend.astype(sizes.total)
    true, pred = (compute_marginal_entropy(backend, x, sizes.total) for x in (sizes.classes, sizes.clusters))
    if _should_use_histogram(context, true, pred):
        cell_count, class_count, cluster_count = nonzero_counts(context)
        joint = _compute_joint_entropy_by_histogram(context, total)
        true_conditional = xp.where(cell_count == cluster_count, 0.0, xp.clip(joint - pred, 0.0, true))
        pred_conditional = xp.where(cell_count == class_count, 0.0, xp.clip(joint - true, 0.0, pred))
    else:
        entries = coo_table(context)
        pred_conditional, true_conditional = (
            xp.sum(compute_entropy_terms(backend, entries.counts, backend.take(x, codes))) / total
            for x, codes in ((sizes.classes, entries.classes), (sizes.clusters, entries.clusters))
        )
    return make_entropies(backend, true, pred, true_conditional, pred_conditional)
