"""Metrics of the overlap between classes and clusters, as in segmentation, and of codebook usage."""

from typing import Any, Literal, Unpack

from ..backends.arrays import Array
from ..data.validation import as_scalar_label
from ..declaration import get_context, metric
from ..options import LabelOptions, Labels
from ..statistics.context import Context
from ..statistics.contingency.matching import matched_iou
from ..statistics.contingency.overlap import bcubed_scores, best_overlaps, foreground
from ..statistics.contingency.table import nonzero_counts, table


def _check_background(background: Any, **_: Any) -> None:
    as_scalar_label(background, "background")


def _average_over_foreground(context: Context, total: Array, background: Any) -> Array:
    class_count = context.backend.astype(context.xp.count_nonzero(foreground(context, background), axis=-1))
    return context.divide(total, class_count, "there is no class but the background")


@metric(
    "external",
    better="higher",
    needs=[best_overlaps, foreground],
    bounds=(0, 1),
    also=("mBO",),
    check=_check_background,
)
def mean_best_overlap(
    y_true: Labels = None, y_pred: Labels = None, *, background: Any = None, **options: Unpack[LabelOptions]
) -> Array:
    """How well the best cluster covers each class: mBO, of object discovery.

    The mean over classes of the greatest IoU with any cluster. IoU is the number of rows in both, over the
    number in either. Several classes may pick the same cluster.

    Higher is better. The range is [0, 1]. It is defined for any rows outside the background, and is NaN if
    there are none.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.
        background: a class that is left out of the mean. Its rows still count in the clusters, as mBO is
            published; `ignore_index` would drop them.

    Source: Pont-Tuset et al. (2017), "Multiscale combinatorial grouping for image segmentation and object
    proposal generation".

    >>> round(float(mean_best_overlap([0, 0, 1, 1], [0, 0, 0, 1])), 3)
    0.583
    """
    context, background = get_context(y_pred), as_scalar_label(background, "background")
    ious = context.xp.where(foreground(context, background), best_overlaps(context), 0.0)
    return _average_over_foreground(context, context.xp.sum(ious, axis=-1), background)


@metric(
    "external", better="higher", needs=[matched_iou], bounds=(0, 1), also=("mIoU",), check=_check_background
)
def matched_iou_score(
    y_true: Labels = None,
    y_pred: Labels = None,
    *,
    match: Literal["iou", "count"] = "iou",
    background: Any = None,
    **options: Unpack[LabelOptions],
) -> Array:
    """The mean IoU of the classes, each with a cluster of its own.

    The mean over classes of the IoU with the cluster that a one-to-one map gives it. IoU is the number of
    rows in both, over the number in either. A class that gets no cluster scores 0.

    Higher is better. The range is [0, 1]. It is defined for any rows outside the background, and is NaN if
    there are none.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.
        match: the map has the greatest total "iou", or the greatest "count" of rows, as in unsupervised
            semantic segmentation. Of maps with equal counts, that with the greater IoU is taken.
        background: a class that is left out of the map and the mean. Its rows still count in the clusters.

    Source: Karazija, Laina and Rupprecht (2021), "ClevrTex: a texture-rich benchmark for unsupervised
    multi-object segmentation".

    >>> round(float(matched_iou_score([0, 0, 1, 1], [0, 0, 0, 0])), 3)
    0.25
    """
    context, background = get_context(y_pred), as_scalar_label(background, "background")
    return _average_over_foreground(context, matched_iou(context, match, background), background)


@metric("external", better="higher", needs=[bcubed_scores], bounds=(0, 1), monotone=True)
def bcubed_precision(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The mean over rows of the fraction of the row's cluster that has its class.

    The sum of n_ck^2 / b_k, over N, where n_ck counts the rows of class c in cluster k, and b_k those in k.

    Higher is better. The range is [0, 1]. It is defined for any rows. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Bagga and Baldwin (1998), "Algorithms for scoring coreference chains".

    >>> round(float(bcubed_precision([0, 0, 1, 1], [0, 0, 0, 1])), 3)
    0.667
    """
    return bcubed_scores(get_context(y_pred)).precision


@metric("external", better="higher", needs=[bcubed_scores], bounds=(0, 1))
def bcubed_recall(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The mean over rows of the fraction of the row's class that is in its cluster.

    The sum of n_ck^2 / a_c, over N, where n_ck counts the rows of class c in cluster k, and a_c those of c.

    Higher is better. The range is [0, 1]. It is defined for any rows.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Bagga and Baldwin (1998), "Algorithms for scoring coreference chains".

    >>> round(float(bcubed_recall([0, 0, 1, 1], [0, 0, 0, 1])), 3)
    0.75
    """
    return bcubed_scores(get_context(y_pred)).recall


@metric("external", better="higher", needs=[bcubed_scores], bounds=(0, 1))
def bcubed_f_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """BCubed precision and recall in one score.

    2 P R / (P + R), where P is `bcubed_precision` and R is `bcubed_recall`.

    Higher is better. The range is [0, 1]. It is defined for any rows.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Amigo et al. (2009), "A comparison of extrinsic clustering evaluation metrics based on formal
    constraints".

    >>> round(float(bcubed_f_score([0, 0, 1, 1], [0, 0, 0, 1])), 3)
    0.706
    """
    recall, precision = bcubed_scores(get_context(y_pred))
    return 2 * precision * recall / (precision + recall)


@metric("external", better="higher", needs=[nonzero_counts], bounds=(0, 1), needs_n_clusters=True)
def cluster_usage(y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The fraction of the clusters, or of a codebook's entries, that are in use.

    The number of labels that have a row, over `n_clusters`, which has to be given.

    Higher is better. The range is [0, 1]. It is defined for any rows.

    Args:
        y_pred: each row's cluster.

    Source: Yu et al. (2022), "Vector-quantized image modeling with improved VQGAN".

    >>> float(cluster_usage([0, 0, 3], n_clusters=8))
    0.25
    """
    context = get_context(y_pred)
    n_clusters = context.n_clusters or table(context).shape[1]
    return context.backend.astype(nonzero_counts(context).cluster_count) / n_clusters
