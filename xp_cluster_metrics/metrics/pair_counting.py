"""Metrics that count pairs of rows, by whether they share a class and whether they share a cluster."""

from math import inf
from typing import Unpack

from ..backends.arrays import Array
from ..declaration import get_context, metric
from ..options import LabelOptions, Labels
from ..statistics.context import Context
from ..statistics.contingency.pair_counts import Pairs, pair_counts
from ..statistics.contingency.table import has_integer_counts, margins
from ..statistics.statistic import Statistic

PAIR_STATISTICS: list[Statistic] = [pair_counts, has_integer_counts]

ONE_ROW = "a single row has no pairs"
NO_PAIRS = "every class and cluster is a single row"
NO_TRUE_PAIRS = "every class is a single row"
NO_PREDICTED_PAIRS = "every cluster is a single row"


def check_beta(beta: float) -> None:
    if not 0 <= beta < inf:
        raise ValueError(f"beta must be a non-negative number, got {beta!r}.")


def validate_integer_counts(context: Context) -> None:
    """Reject float counts that are not integer-valued, or whose total is too large to count pairs."""
    if (is_integer_valued := has_integer_counts(context)) is not None:
        context.validate_or_defer(
            is_integer_valued,
            "Pair counts and corrections for chance are undefined for fractions of a row. "
            "Pass integer values as sample_weight or contingency.",
        )
        max_total = context.backend.max_float**0.24  # a product of two pair counts grows as total**4
        context.validate_or_defer(
            margins(context).total < max_total,
            f"sample_weight or contingency sums to over {max_total:.0e}, too many to count pairs.",
        )


def _get_pair_counts(context: Context, score_if_equal: float | None = 1.0) -> Pairs:
    """Return the pair counts. Equal partitions score `score_if_equal`, even where the formula is 0 / 0."""
    validate_integer_counts(context)
    pairs = pair_counts(context)
    if score_if_equal is not None:
        context.set_special_case(pairs.fn + pairs.fp == 0, score_if_equal)
    return pairs


def _compute_pair_correlation(context: Context) -> Array:
    pairs = _get_pair_counts(context)
    tp, fn, fp, tn = pairs.tp, pairs.fn, pairs.fp, pairs.tn
    denominator = context.xp.sqrt((tp + fn) * (fp + tn)) * context.xp.sqrt((tp + fp) * (fn + tn))
    return context.divide(tp * tn - fn * fp, denominator, "a labeling has one group, or only single rows")


@metric("external", "RaS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0, also=("RI",))
def rand_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The fraction of pairs of rows on which the classes and the clusters agree.

    (TP + TN) / (TP + FP + FN + TN). TP counts the pairs of rows that share both a class and a cluster, FP
    those that share only a cluster, FN those that share only a class, and TN those that share neither.

    Higher is better. The range is [0, 1]. Equal partitions score 1, even where the formula is 0 / 0, so it
    is never undefined (the fallback is 0, but is not used). With many classes and clusters even random
    labels score near 1; `adjusted_rand_score` corrects for that.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Rand (1971), "Objective criteria for the evaluation of clustering methods".

    >>> round(float(rand_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.833
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    return context.divide(pairs.tp + pairs.tn, pairs.total, ONE_ROW)


@metric(
    "external", "ARS", better="higher", needs=PAIR_STATISTICS, bounds=(-0.5, 1), fallback=0.0, also=("ARI",)
)
def adjusted_rand_score(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The agreement of classes and clusters on pairs of rows, corrected for chance.

    2 (TP * TN - FN * FP) / ((TP + FN) (FN + TN) + (TP + FP) (FP + TN)). TP counts the pairs of rows that
    share both a class and a cluster, FP those that share only a cluster, FN those that share only a class,
    and TN those that share neither.

    Higher is better. The range is [-0.5, 1]. Equal partitions score 1, even where the formula is 0 / 0, so
    it is never undefined (the fallback is 0, but is not used). Random labels score about 0, whatever the
    number of clusters.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Hubert and Arabie (1985), "Comparing partitions".

    >>> round(float(adjusted_rand_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.571
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    tp, fn, fp, tn = pairs.tp, pairs.fn, pairs.fp, pairs.tn
    return context.divide(2 * (tp * tn - fn * fp), (tp + fn) * (fn + tn) + (tp + fp) * (fp + tn), ONE_ROW)


@metric("external", "FMS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0, also=("FMI",))
def fowlkes_mallows_score(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The geometric mean of precision and recall over pairs of rows.

    TP / sqrt((TP + FP) (TP + FN)). TP counts the pairs of rows that share both a class and a cluster, FP
    those that share only a cluster, and FN those that share only a class.

    Higher is better. The range is [0, 1]. Equal partitions score 1, and any others with TP = 0 score 0, so
    it is never undefined (the fallback is 0, but is not used). It is not corrected for chance.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Fowlkes and Mallows (1983), "A method for comparing two hierarchical clusterings".

    >>> round(float(fowlkes_mallows_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.707
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    squared_denominator = (pairs.tp + pairs.fn) * (pairs.tp + pairs.fp)
    return pairs.tp / context.xp.sqrt(context.backend.replace_zeros_with_one(squared_denominator))


@metric("external", "PrS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0)
def precision_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """Of the pairs of rows that share a cluster, the fraction that also share a class.

    TP / (TP + FP). TP counts the pairs of rows that share both a class and a cluster, and FP those that
    share only a cluster.

    Higher is better. The range is [0, 1]. It is undefined when every cluster is a single row, unless the
    partitions are equal, which scores 1; the fallback is 0. It counts pairs, unlike scikit-learn's
    classification metric of the same name.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: the definition in the R package clusterCrit.

    >>> round(float(precision_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    1.0
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    return context.divide(pairs.tp, pairs.tp + pairs.fp, NO_PREDICTED_PAIRS)


@metric("external", "ReS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0)
def recall_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """Of the pairs of rows that share a class, the fraction that also share a cluster.

    TP / (TP + FN). TP counts the pairs of rows that share both a class and a cluster, and FN those that
    share only a class.

    Higher is better. The range is [0, 1]. It is undefined when every class is a single row, unless the
    partitions are equal, which scores 1; the fallback is 0. It counts pairs, unlike scikit-learn's
    classification metric of the same name.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: the definition in the R package clusterCrit.

    >>> round(float(recall_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.5
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    return context.divide(pairs.tp, pairs.tp + pairs.fn, NO_TRUE_PAIRS)


@metric(
    "external", "FS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0, check=check_beta
)
def f_measure_score(
    y_true: Labels = None, y_pred: Labels = None, *, beta: float = 1.0, **options: Unpack[LabelOptions]
) -> Array:
    """The weighted harmonic mean of precision and recall over pairs of rows.

    (1 + beta^2) TP / ((1 + beta^2) TP + beta^2 FN + FP). TP counts the pairs of rows that share both a
    class and a cluster, FP those that share only a cluster, and FN those that share only a class.

    Higher is better. The range is [0, 1]. It is undefined when beta is 0 and every cluster is a single row,
    unless the partitions are equal, which scores 1; the fallback is 0.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.
        beta: how many times as much recall matters as precision: any finite number from 0 up.

    Source: van Rijsbergen (1979), "Information Retrieval", applied to pairs of rows.

    >>> round(float(f_measure_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.667
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    weighted_tp = (1 + beta**2) * pairs.tp
    return context.divide(weighted_tp, weighted_tp + beta**2 * pairs.fn + pairs.fp, NO_PREDICTED_PAIRS)


@metric("external", "CDS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0)
def czekanowski_dice_score(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The Dice overlap of the pairs of rows that share a class with those that share a cluster.

    2 TP / (2 TP + FN + FP). TP counts the pairs of rows that share both a class and a cluster, FP those
    that share only a cluster, and FN those that share only a class.

    Higher is better. The range is [0, 1]. Equal partitions score 1, even where the formula is 0 / 0, so it
    is never undefined (the fallback is 0, but is not used). It equals `f_measure_score` with beta=1.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Dice (1945), applied to pairs of rows.

    >>> round(float(czekanowski_dice_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.667
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    return context.divide(2 * pairs.tp, 2 * pairs.tp + pairs.fn + pairs.fp, NO_PAIRS)


@metric("external", "JS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0)
def jaccard_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The intersection over union of the pairs of rows that share a class and those that share a cluster.

    TP / (TP + FN + FP). TP counts the pairs of rows that share both a class and a cluster, FP those that
    share only a cluster, and FN those that share only a class.

    Higher is better. The range is [0, 1]. Equal partitions score 1, even where the formula is 0 / 0, so it
    is never undefined (the fallback is 0, but is not used). It counts pairs, unlike scikit-learn's
    classification metric of the same name.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Jaccard (1901), applied to pairs of rows.

    >>> round(float(jaccard_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.5
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    return context.divide(pairs.tp, pairs.tp + pairs.fn + pairs.fp, NO_PAIRS)


@metric("external", "KS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0)
def kulczynski_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The arithmetic mean of precision and recall over pairs of rows.

    (TP / (TP + FP) + TP / (TP + FN)) / 2. TP counts the pairs of rows that share both a class and a
    cluster, FP those that share only a cluster, and FN those that share only a class.

    Higher is better. The range is [0, 1]. It is undefined when every class or every cluster is a single
    row, unless the partitions are equal, which scores 1; the fallback is 0. A single cluster has full
    recall, so it scores at least 0.5.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Kulczynski's coefficient, as defined in the R package clusterCrit.

    >>> round(float(kulczynski_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.75
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    precision = context.divide(pairs.tp, pairs.tp + pairs.fp, NO_PREDICTED_PAIRS)
    return (precision + context.divide(pairs.tp, pairs.tp + pairs.fn, NO_TRUE_PAIRS)) / 2


@metric("external", "PhS", better="higher", needs=PAIR_STATISTICS, bounds=(-1, 1), fallback=0.0)
def phi_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The correlation, over pairs of rows, between sharing a class and sharing a cluster.

    (TP * TN - FN * FP) / sqrt((TP + FN) (TP + FP) (TN + FN) (TN + FP)). TP counts the pairs of rows that
    share both a class and a cluster, FP those that share only a cluster, FN those that share only a class,
    and TN those that share neither.

    Higher is better. The range is [-1, 1]. It is undefined when either labeling puts all rows together or
    all rows apart, unless the partitions are equal, which scores 1; the fallback is 0. It equals
    `hubert_gamma_score`.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Pearson's phi coefficient (the Matthews correlation), applied to pairs of rows.

    >>> round(float(phi_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.632
    """
    return _compute_pair_correlation(get_context(y_pred))


@metric("external", "HGS", better="higher", needs=PAIR_STATISTICS, bounds=(-1, 1), fallback=0.0)
def hubert_gamma_score(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """Hubert's normalized Gamma: the correlation between sharing a class and sharing a cluster.

    (TP * TN - FN * FP) / sqrt((TP + FN) (TP + FP) (TN + FN) (TN + FP)). TP counts the pairs of rows that
    share both a class and a cluster, FP those that share only a cluster, FN those that share only a class,
    and TN those that share neither.

    Higher is better. The range is [-1, 1]. It is undefined when either labeling puts all rows together or
    all rows apart, unless the partitions are equal, which scores 1; the fallback is 0. It equals
    `phi_score`.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Halkidi, Batistakis and Vazirgiannis (2001), "On clustering validation techniques".

    >>> round(float(hubert_gamma_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.632
    """
    return _compute_pair_correlation(get_context(y_pred))


@metric("external", "MNS", better=None, needs=PAIR_STATISTICS, bounds=(-inf, inf), fallback=0.0)
def mc_nemar_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """Whether the clusters tend to split classes (positive) or to merge them (negative).

    (FN - FP) / sqrt(FN + FP). FN counts the pairs of rows that share a class but not a cluster, and FP
    those that share a cluster but not a class.

    Neither direction is better. The range is (-inf, inf). Equal partitions score 0, even where the formula
    is 0 / 0, so it is never undefined (the fallback is 0, but is not used). A score of 0 means only that
    the two kinds of error balance.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: McNemar (1947), applied to pairs of rows.

    >>> round(float(mc_nemar_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    1.0
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context, score_if_equal=0.0)
    return context.divide(pairs.fn_minus_fp, context.xp.sqrt(pairs.fn + pairs.fp), ONE_ROW)


@metric("external", "RTS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0)
def rogers_tanimoto_score(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The agreement of classes and clusters on pairs of rows, with disagreements counted twice.

    (TP + TN) / (TP + TN + 2 (FN + FP)). TP counts the pairs of rows that share both a class and a cluster,
    FP those that share only a cluster, FN those that share only a class, and TN those that share neither.

    Higher is better. The range is [0, 1]. Equal partitions score 1, even where the formula is 0 / 0, so it
    is never undefined (the fallback is 0, but is not used). It ranks clusterings as `rand_score` does.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Rogers and Tanimoto (1960), applied to pairs of rows.

    >>> round(float(rogers_tanimoto_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.714
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    return context.divide(pairs.tp + pairs.tn, pairs.total + pairs.fn + pairs.fp, ONE_ROW)


@metric("external", "RRS", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0)
def russel_rao_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The fraction of all pairs of rows that are in both the same class and the same cluster.

    TP / P. TP counts the pairs of rows that share both a class and a cluster, and P counts all pairs.

    Higher is better. The range is [0, 1]. It is undefined for a single row; the fallback is 0. A perfect
    clustering scores below 1 unless there is one class, and putting all rows in one cluster scores just as
    high.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Russell and Rao (1940), applied to pairs of rows.

    >>> round(float(russel_rao_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.167
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context, score_if_equal=None)
    return context.divide(pairs.tp, pairs.total, ONE_ROW)


@metric("external", "SS1S", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0)
def sokal_sneath1_score(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The Jaccard score over pairs of rows, with disagreements counted twice.

    TP / (TP + 2 (FN + FP)). TP counts the pairs of rows that share both a class and a cluster, FP those
    that share only a cluster, and FN those that share only a class.

    Higher is better. The range is [0, 1]. Equal partitions score 1, even where the formula is 0 / 0, so it
    is never undefined (the fallback is 0, but is not used). It ranks clusterings as `jaccard_score` does.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Sokal and Sneath (1963), "Principles of Numerical Taxonomy", numbered as in clusterCrit.

    >>> round(float(sokal_sneath1_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.333
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    return context.divide(pairs.tp, pairs.tp + 2 * (pairs.fn + pairs.fp), NO_PAIRS)


@metric("external", "SS2S", better="higher", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=0.0)
def sokal_sneath2_score(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The agreement of classes and clusters on pairs of rows, with disagreements counted by half.

    (TP + TN) / (TP + TN + (FN + FP) / 2). TP counts the pairs of rows that share both a class and a
    cluster, FP those that share only a cluster, FN those that share only a class, and TN those that share
    neither.

    Higher is better. The range is [0, 1]. Equal partitions score 1, even where the formula is 0 / 0, so it
    is never undefined (the fallback is 0, but is not used). It ranks clusterings as `rand_score` does.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Sokal and Sneath (1963), "Principles of Numerical Taxonomy", numbered as in clusterCrit.

    >>> round(float(sokal_sneath2_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.909
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    agreements = pairs.tp + pairs.tn
    return context.divide(agreements, agreements + (pairs.fn + pairs.fp) / 2, ONE_ROW)


@metric("external", "TauS", better="higher", needs=PAIR_STATISTICS, bounds=(-1, inf), fallback=0.0)
def tau_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """Agreeing minus disagreeing pairs of rows, on the scale of permetrics' Tau.

    (TP + TN - FN - FP) / sqrt(P (P - TP)), where P counts all pairs. TP counts the pairs of rows that share
    both a class and a cluster, FP those that share only a cluster, FN those that share only a class, and TN
    those that share neither.

    Higher is better. The range is [-1, inf). It is undefined when there is one class and one cluster;
    the fallback is 0. It can exceed 1, and a perfect clustering has no fixed score.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: the definition in permetrics.

    >>> round(float(tau_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.73
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context, score_if_equal=None)
    denominator = context.xp.sqrt(pairs.total * (pairs.fn + pairs.fp + pairs.tn))
    return context.divide(
        pairs.tp + pairs.tn - pairs.fn - pairs.fp, denominator, "both labelings have one group"
    )


@metric("external", "GAS", better="higher", needs=PAIR_STATISTICS, bounds=(-1, 1), fallback=0.0)
def gamma_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The fraction of pairs of rows on which classes and clusters agree, minus that on which they differ.

    (TP + TN - FN - FP) / (TP + TN + FN + FP). TP counts the pairs of rows that share both a class and a
    cluster, FP those that share only a cluster, FN those that share only a class, and TN those that share
    neither.

    Higher is better. The range is [-1, 1]. Equal partitions score 1, even where the formula is 0 / 0, so it
    is never undefined (the fallback is 0, but is not used). It equals twice `rand_score`, minus 1.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: the definition in permetrics.

    >>> round(float(gamma_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.667
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context)
    return context.divide(pairs.tp + pairs.tn - pairs.fn - pairs.fp, pairs.total, ONE_ROW)


@metric("external", "GPS", better="lower", needs=PAIR_STATISTICS, bounds=(0, 1), fallback=1.0)
def gplus_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The fraction of pairs of rows on which the classes and the clusters disagree.

    (FN + FP) / P. FN counts the pairs of rows that share a class but not a cluster, FP those that share a
    cluster but not a class, and P all pairs.

    Lower is better. The range is [0, 1]. Equal partitions score 0, even where the formula is 0 / 0, so it
    is never undefined (the fallback is 1, but is not used). It equals 1 minus `rand_score`.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: the definition in permetrics.

    >>> round(float(gplus_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.167
    """
    context = get_context(y_pred)
    pairs = _get_pair_counts(context, score_if_equal=0.0)
    return context.divide(pairs.fn + pairs.fp, pairs.total, ONE_ROW)
