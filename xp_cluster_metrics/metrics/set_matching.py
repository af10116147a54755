"""Metrics that pair clusters with classes."""

from typing import Unpack

from ..backends.arrays import Array
from ..declaration import get_context, metric
from ..options import LabelOptions, Labels
from ..statistics.contingency.matching import matched_overlap, matched_recall, matched_row_count
from ..statistics.contingency.table import equal_partitions, majority_counts, margins, nonzero_counts


@metric("external", "PuS", better="higher", needs=[majority_counts, margins], bounds=(0, 1), monotone=True)
def purity_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The fraction of rows that belong to their cluster's most common class.

    The sum over clusters of the number of rows in the cluster's most common class, divided by the number of
    rows. Several clusters may pick the same class.

    Higher is better. The range is [0, 1]. It is defined for any rows. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Zhao and Karypis (2001), "Criterion functions for document clustering".

    >>> round(float(purity_score([0, 0, 1, 1], [0, 0, 0, 1])), 3)
    0.75
    """
    context = get_context(y_pred)
    majority_total = context.xp.sum(context.backend.astype(majority_counts(context)), axis=-1)
    return majority_total / context.backend.astype(margins(context).total)


@metric("external", "ACC", better="higher", needs=[matched_row_count], bounds=(0, 1))
def clustering_accuracy(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The accuracy of the clusters after the best one-to-one matching with the classes.

    The largest fraction of rows that any one-to-one map from clusters to classes labels correctly. The
    numbers of clusters and classes may differ, and rows of an unmatched cluster count as wrong.

    Higher is better. The range is [0, 1]. It is defined for any rows. It is not corrected for chance: a
    single cluster scores the fraction of the largest class. `best_matching` returns the map.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: the ACC of the deep clustering literature. The matching is the assignment problem of Kuhn
    (1955).

    >>> round(float(clustering_accuracy([0, 0, 1, 1], [7, 7, 7, 3])), 3)
    0.75
    """
    context = get_context(y_pred)
    return matched_row_count(context) / context.backend.astype(margins(context).total)


@metric("external", better="higher", needs=[matched_recall, equal_partitions], bounds=(-1, 1), fallback=0.0)
def normalized_clustering_accuracy(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The mean recall of the classes after the best matching, rescaled so that guessing scores 0.

    (R - 1) / (C - 1), where C is the number of classes and R is the largest sum of their recalls under a
    one-to-one map from clusters to classes. A class's recall is the fraction of its rows in the cluster
    matched to it.

    Higher is better. The range is [-1, 1]. It is undefined for a single class, unless the partitions are
    equal, which scores 1; the fallback is 0. Every class counts equally, whatever its size.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Gagolewski (2025), "Normalised clustering accuracy: an asymmetric external cluster validity
    measure".

    >>> round(float(normalized_clustering_accuracy([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.5
    """
    context = get_context(y_pred)
    context.set_special_case(equal_partitions(context), 1.0)
    class_count = context.backend.astype(nonzero_counts(context).class_count)
    return context.divide(matched_recall(context) - 1, class_count - 1, "there is only one class")


@metric("external", better="higher", needs=[matched_overlap, equal_partitions], bounds=(0, 1), fallback=0.0)
def pair_sets_index(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The overlap of classes and clusters after the best one-to-one matching, corrected for chance.

    max(0, (S - E) / (max(C, K) - E)), for C classes and K clusters. A class and a cluster overlap by their
    shared rows over the size of the larger, and S is the greatest total overlap of a one-to-one matching.
    E, the chance level, pairs classes with clusters in order of size and sums the smaller one's fraction of
    the rows.

    Higher is better. The range is [0, 1]. Equal partitions score 1, even where the formula is 0 / 0, so it
    is never undefined (the fallback is 0, but is not used). Every class and cluster counts equally,
    whatever its size.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Rezaei and Fränti (2016), "Set matching measures for external cluster validity".

    >>> round(float(pair_sets_index([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.333
    """
    context = get_context(y_pred)
    context.set_special_case(equal_partitions(context), 1.0)
    matched, expected = matched_overlap(context)
    counts = nonzero_counts(context)
    max_overlap = context.backend.astype(context.xp.maximum(counts.class_count, counts.cluster_count))
    score = context.divide(matched - expected, max_overlap - expected, "both labelings have one group")
    return context.xp.where(score < 0, 0.0, score)
