"""Metrics built on entropies and mutual information, in nats unless the definition says bits."""

from math import inf, log
from typing import Unpack

from ..backends.arrays import Array
from ..declaration import get_context, metric
from ..options import AverageMethod, LabelOptions, Labels
from ..statistics.context import Context
from ..statistics.contingency.entropies import entropies
from ..statistics.contingency.expected_mi import expected_entropy
from ..statistics.contingency.table import equal_partitions, has_integer_counts
from .pair_counting import check_beta, validate_integer_counts


def _compute_mean_entropy(context: Context, method: AverageMethod) -> Array:
    xp, entropy = context.xp, entropies(context)
    if method == "arithmetic":
        return (entropy.true + entropy.pred) / 2
    if method == "geometric":
        return context.backend.sqrt(entropy.true * entropy.pred)
    return (
        xp.minimum(entropy.true, entropy.pred) if method == "min" else xp.maximum(entropy.true, entropy.pred)
    )


def _compute_explained_fraction(context: Context, entropy: Array, conditional_entropy: Array) -> Array:
    """Return the fraction of `entropy` that the other labeling explains, or 1 if `entropy` is 0."""
    fraction = 1 - conditional_entropy / context.backend.replace_zeros_with_one(entropy)
    return context.xp.where(fraction < 0, 0.0, fraction)


@metric("external", "MIS", better="higher", needs=[entropies], monotone=True)
def mutual_info_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """How much a row's cluster tells about its class, in nats.

    The sum over classes c and clusters k of p_ck ln(p_ck / (p_c p_k)), where p_c, p_k and p_ck are the
    fractions of the rows in class c, in cluster k and in both.

    Higher is better. The range is [0, inf). It is defined for any rows. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Shannon (1948), as in scikit-learn.

    >>> round(float(mutual_info_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.693
    """
    return entropies(get_context(y_pred)).mutual


@metric(
    "external",
    "NMIS",
    better="higher",
    needs=[entropies, equal_partitions],
    bounds=(0, 1),
    fallback=0.0,
    monotone=lambda average_method: average_method == "min",
    also=("NMI",),
)
def normalized_mutual_info_score(
    y_true: Labels = None,
    y_pred: Labels = None,
    *,
    average_method: AverageMethod = "arithmetic",
    **options: Unpack[LabelOptions],
) -> Array:
    """The mutual information of classes and clusters, scaled so that a perfect match scores 1.

    MI / average(H_true, H_pred), where MI is the mutual information of the two labelings and H_true and
    H_pred are their entropies.

    Higher is better. The range is [0, 1]. Equal partitions score 1, and any others with an average entropy
    of 0 score 0, so it is never undefined (the fallback is 0, but is not used). It rises by chance with the
    number of clusters; `adjusted_mutual_info_score` corrects for that.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.
        average_method: how to average the two entropies: "arithmetic", "geometric", "min" or "max".

    Source: Vinh, Epps and Bailey (2010), "Information theoretic measures for clusterings comparison:
    variants, properties, normalization and correction for chance".

    >>> round(float(normalized_mutual_info_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.8
    """
    context = get_context(y_pred)
    context.set_special_case(equal_partitions(context), 1.0)
    mean_entropy = _compute_mean_entropy(context, average_method)
    return entropies(context).mutual / context.backend.replace_zeros_with_one(mean_entropy)


@metric(
    "external",
    "AMIS",
    better="higher",
    needs=[expected_entropy, equal_partitions, has_integer_counts],
    bounds=(-inf, 1),
    fallback=0.0,
    also=("AMI",),
)
def adjusted_mutual_info_score(
    y_true: Labels = None,
    y_pred: Labels = None,
    *,
    average_method: AverageMethod = "arithmetic",
    **options: Unpack[LabelOptions],
) -> Array:
    """The mutual information of classes and clusters, corrected for chance.

    (MI - E) / (average(H_true, H_pred) - E), where MI is the mutual information of the two labelings, E is
    its exact mean over all shuffles of one of them, and H_true and H_pred are their entropies.

    Higher is better. The range is (-inf, 1]. It is undefined with average_method="min" when one labeling
    puts all rows apart, unless the partitions are equal, which scores 1; the fallback is 0. Random labels
    score about 0, whatever the number of clusters.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.
        average_method: how to average the two entropies: "arithmetic", "geometric", "min" or "max".

    Source: Vinh, Epps and Bailey (2010), "Information theoretic measures for clusterings comparison:
    variants, properties, normalization and correction for chance".

    >>> round(float(adjusted_mutual_info_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.571
    """
    context = get_context(y_pred)
    validate_integer_counts(context)
    context.set_special_case(equal_partitions(context), 1.0)
    xp = context.xp
    entropy, conditional, expected = expected_entropy(context)
    mean_entropy = _compute_mean_entropy(context, average_method)
    denominator = xp.where(entropy == 0, 1.0, mean_entropy - entropy + expected)
    ratio = context.divide(expected - conditional, denominator, "one labeling has only single rows")
    return xp.where(ratio > 1, 1.0, ratio)


@metric("external", "HS", better="higher", needs=[entropies], bounds=(0, 1), monotone=True)
def homogeneity_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """How close each cluster comes to holding a single class.

    1 - H(class given cluster) / H(class), where H(class) is the entropy of the classes and H(class given
    cluster) is what remains of it once the cluster is known. It is 1 if there is one class.

    Higher is better. The range is [0, 1]. It is defined for any rows. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Rosenberg and Hirschberg (2007), "V-measure: a conditional entropy-based external cluster
    evaluation measure".

    >>> round(float(homogeneity_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    1.0
    """
    context = get_context(y_pred)
    entropy = entropies(context)
    return _compute_explained_fraction(context, entropy.true, entropy.true_conditional)


@metric("external", "CS", better="higher", needs=[entropies], bounds=(0, 1))
def completeness_score(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """How close each class comes to lying in a single cluster.

    1 - H(cluster given class) / H(cluster), where H(cluster) is the entropy of the clusters and H(cluster
    given class) is what remains of it once the class is known.

    Higher is better. The range is [0, 1]. It is defined for any rows. Putting all rows in one cluster
    scores 1, so read it together with `homogeneity_score`.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Rosenberg and Hirschberg (2007), "V-measure: a conditional entropy-based external cluster
    evaluation measure".

    >>> round(float(completeness_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.667
    """
    context = get_context(y_pred)
    entropy = entropies(context)
    return _compute_explained_fraction(context, entropy.pred, entropy.pred_conditional)


@metric(
    "external",
    "VMS",
    better="higher",
    needs=[entropies],
    bounds=(0, 1),
    check=check_beta,
    monotone=lambda beta: beta == 0,
)
def v_measure_score(
    y_true: Labels = None, y_pred: Labels = None, *, beta: float = 1.0, **options: Unpack[LabelOptions]
) -> Array:
    """The weighted harmonic mean of homogeneity and completeness.

    (1 + beta) h c / (beta h + c), where h is `homogeneity_score` (each cluster holds one class) and c is
    `completeness_score` (each class lies in one cluster). It is 0 if the denominator is.

    Higher is better. The range is [0, 1]. It is defined for any rows. With beta=1 it equals
    `normalized_mutual_info_score`, and like it rises by chance with the number of clusters.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.
        beta: the weight of completeness relative to homogeneity: any finite number from 0 up.

    Source: Rosenberg and Hirschberg (2007), "V-measure: a conditional entropy-based external cluster
    evaluation measure".

    >>> round(float(v_measure_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.8
    """
    context = get_context(y_pred)
    entropy = entropies(context)
    homogeneity = _compute_explained_fraction(context, entropy.true, entropy.true_conditional)
    completeness = _compute_explained_fraction(context, entropy.pred, entropy.pred_conditional)
    denominator = context.backend.replace_zeros_with_one(beta * homogeneity + completeness)
    return (1 + beta) * homogeneity * completeness / denominator


@metric("external", better="lower", needs=[entropies])
def variation_of_information(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The information that the classes and the clusters do not share, in nats.

    H_true + H_pred - 2 MI, where H_true and H_pred are the entropies of the two labelings and MI is their
    mutual information.

    Lower is better. The range is [0, inf). It is defined for any rows. It is a true distance between
    partitions: 0 only for equal ones, and at most ln(N) for N rows.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Meila (2003), "Comparing clusterings by the variation of information".

    >>> round(float(variation_of_information([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.347
    """
    entropy = entropies(get_context(y_pred))
    return entropy.true_conditional + entropy.pred_conditional


@metric("external", "VIS", better="lower", needs=[entropies])
def variation_of_information_score(
    y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]
) -> Array:
    """The information that the classes and the clusters do not share, in bits.

    `variation_of_information` divided by ln(2).

    Lower is better. The range is [0, inf). It is defined for any rows.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Meila (2003), in the unit of permetrics 2.2.0.

    >>> round(float(variation_of_information_score([0, 0, 1, 1], [0, 0, 1, 2])), 3)
    0.5
    """
    entropy = entropies(get_context(y_pred))
    return (entropy.true_conditional + entropy.pred_conditional) / log(2)


@metric("external", "EnS", better="lower", needs=[entropies], monotone=True)
def entropy_score(y_true: Labels = None, y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """How uncertain a row's class remains once its cluster is known, in bits.

    The mean over clusters, weighted by their sizes, of the base-2 entropy of the classes within the
    cluster.

    Lower is better. The range is [0, inf). It is defined for any rows. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters.

    Args:
        y_true: each row's class.
        y_pred: each row's cluster.

    Source: Zhao and Karypis (2001), "Criterion functions for document clustering", without their division
    by the log of the number of classes.

    >>> round(float(entropy_score([0, 0, 1, 1], [0, 0, 0, 1])), 3)
    0.689
    """
    return entropies(get_context(y_pred)).true_conditional / log(2)


@metric("external", better="higher", needs=[entropies], bounds=(1, inf), monotone=True)
def cluster_perplexity(y_pred: Labels = None, **options: Unpack[LabelOptions]) -> Array:
    """The effective number of clusters, or of codebook entries in use.

    exp(H), where H is the entropy of the cluster sizes: minus the sum of p_k ln(p_k), with p_k the fraction
    of the rows in cluster k. K clusters of equal size score K.

    Higher is better. The range is [1, inf). It is defined for any rows. It improves whenever a cluster is
    split, and says nothing about how well the clusters fit the data.

    Args:
        y_pred: each row's cluster.

    Source: the exponential of the entropy of Shannon (1948).

    >>> round(float(cluster_perplexity([4, 4, 9, 9])), 3)
    2.0
    """
    context = get_context(y_pred)
    return context.xp.exp(entropies(context).pred)
