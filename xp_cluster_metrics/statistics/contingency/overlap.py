"""The overlap between classes and clusters: intersection over union, and BCubed precision and recall."""

from typing import Any, NamedTuple

from ...backends.arrays import Array
from ...data.labels import find_code
from ..context import Context
from ..statistic import statistic
from .table import cell_margins, margins, table


@statistic(margins)
def foreground(context: Context, background: Any) -> Array:
    """Return a mask of the non-empty classes whose label is not `background`."""
    is_nonempty, data = margins(context).classes > 0, context.data
    code = None if background is None else find_code(background, data.class_labels, "background")
    return is_nonempty if code is None else is_nonempty & (context.backend.arange(data.n_classes) != code)


@statistic(cell_margins)
def best_overlaps(context: Context) -> Array:
    """Return each class's maximum intersection over union with any cluster."""
    backend, contingency = context.backend, table(context)
    counts, (class_sizes, cluster_sizes) = contingency.counts, cell_margins(context)
    unions = backend.astype(backend.replace_zeros_with_one(class_sizes + (cluster_sizes - counts)))
    ious = backend.astype(counts) / unions
    if contingency.classes is None:
        return context.xp.max(ious, axis=-1)
    return backend.segment_extreme(ious, contingency.classes, contingency.shape[0], "max", 0.0)


class BCubedScores(NamedTuple):
    recall: Array
    """The mean over rows of the fraction of the row's class that is in its cluster."""
    precision: Array
    """The mean over rows of the fraction of the row's cluster that is in its class."""


@statistic(cell_margins)
def bcubed_scores(context: Context) -> BCubedScores:
    backend, contingency = context.backend, table(context)
    counts, total = backend.astype(contingency.counts), backend.astype(margins(context).total)

    def compute_mean_fraction(sizes: Array) -> Array:
        fractions = counts / backend.astype(backend.replace_zeros_with_one(sizes))
        return context.xp.sum(counts * fractions, axis=contingency.axes) / total

    class_sizes, cluster_sizes = cell_margins(context)
    return BCubedScores(compute_mean_fraction(class_sizes), compute_mean_fraction(cluster_sizes))
