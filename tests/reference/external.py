"""The external metrics. The conventions for trivial and equal labelings are tested separately."""

from fractions import Fraction
from itertools import permutations
from math import comb, exp, log, sqrt

import numpy as np


def make_contingency_table(y_true, y_pred):
    return [
        [int(np.sum((y_true == a) & (y_pred == b))) for b in np.unique(y_pred)] for a in np.unique(y_true)
    ]


def count_pairs(counts):
    """Return the pair counts yy, yn, ny and nn of the table `counts`, as exact integers."""
    joint_pairs = sum(comb(n, 2) for row in counts for n in row)
    class_pairs, cluster_pairs = (
        sum(comb(sum(line), 2) for line in lines) for lines in (counts, zip(*counts, strict=True))
    )
    return (
        joint_pairs,
        class_pairs - joint_pairs,
        cluster_pairs - joint_pairs,
        comb(sum(map(sum, counts)), 2) - class_pairs - cluster_pairs + joint_pairs,
    )


def _compute_ari(yy, yn, ny, nn):
    expected_pairs = Fraction((yy + yn) * (yy + ny), yy + yn + ny + nn)
    return (yy - expected_pairs) / (Fraction(2 * yy + yn + ny, 2) - expected_pairs)


def _compute_phi(yy, yn, ny, nn):
    return (yy * nn - yn * ny) / sqrt((yy + yn) * (yy + ny) * (nn + yn) * (nn + ny))


PAIR_COUNT_FORMULAS = {
    "rand_score": lambda yy, yn, ny, nn: (yy + nn) / (yy + yn + ny + nn),
    "adjusted_rand_score": _compute_ari,
    "fowlkes_mallows_score": lambda yy, yn, ny, nn: yy / sqrt((yy + yn) * (yy + ny)),
    "precision_score": lambda yy, yn, ny, nn: yy / (yy + ny),
    "recall_score": lambda yy, yn, ny, nn: yy / (yy + yn),
    "f_measure_score": lambda yy, yn, ny, nn, beta=1: yy / (yy + (beta**2 * yn + ny) / (1 + beta**2)),
    "czekanowski_dice_score": lambda yy, yn, ny, nn: 2 * yy / (2 * yy + yn + ny),
    "jaccard_score": lambda yy, yn, ny, nn: yy / (yy + yn + ny),
    "kulczynski_score": lambda yy, yn, ny, nn: (yy / (yy + ny) + yy / (yy + yn)) / 2,
    "phi_score": _compute_phi,
    "hubert_gamma_score": _compute_phi,
    "mc_nemar_score": lambda yy, yn, ny, nn: (yn - ny) / sqrt(yn + ny),
    "rogers_tanimoto_score": lambda yy, yn, ny, nn: (yy + nn) / (yy + nn + 2 * (yn + ny)),
    "russel_rao_score": lambda yy, yn, ny, nn: yy / (yy + yn + ny + nn),
    "sokal_sneath1_score": lambda yy, yn, ny, nn: yy / (yy + 2 * (yn + ny)),
    "sokal_sneath2_score": lambda yy, yn, ny, nn: (yy + nn) / (yy + nn + (yn + ny) / 2),
    "tau_score": lambda yy, yn, ny, nn: (yy + nn - yn - ny) / sqrt((yy + yn + ny + nn) * (yn + ny + nn)),
    "gamma_score": lambda yy, yn, ny, nn: 2 * (yy + nn) / (yy + yn + ny + nn) - 1,
    "gplus_score": lambda yy, yn, ny, nn: (yn + ny) / (yy + yn + ny + nn),
}


def __getattr__(name):
    if name not in PAIR_COUNT_FORMULAS:
        raise AttributeError(name)
    return lambda y_true, y_pred, **options: PAIR_COUNT_FORMULAS[name](
        *count_pairs(make_contingency_table(y_true, y_pred)), **options
    )


def compute_entropy(*labelings):
    probabilities = np.unique(np.column_stack(labelings), axis=0, return_counts=True)[1] / len(labelings[0])
    return -np.sum(probabilities * np.log(probabilities))


def compute_mean_entropy(y_true, y_pred, method):
    a, b = compute_entropy(y_true), compute_entropy(y_pred)
    return {"arithmetic": (a + b) / 2, "geometric": sqrt(a * b), "min": min(a, b), "max": max(a, b)}[method]


def mutual_info_score(y_true, y_pred):
    return compute_entropy(y_true) + compute_entropy(y_pred) - compute_entropy(y_true, y_pred)


def normalized_mutual_info_score(y_true, y_pred, average_method="arithmetic"):
    return mutual_info_score(y_true, y_pred) / compute_mean_entropy(y_true, y_pred, average_method)


def adjusted_mutual_info_score(y_true, y_pred, average_method="arithmetic"):
    n, counts = len(y_true), np.array(make_contingency_table(y_true, y_pred))
    expected_mi = sum(
        m / n * log(n * m / (a * b)) * (comb(a, m) * comb(n - a, b - m) / comb(n, b))
        for a in counts.sum(1).tolist()
        for b in counts.sum(0).tolist()
        for m in range(1, min(a, b) + 1)
    )
    return (mutual_info_score(y_true, y_pred) - expected_mi) / (
        compute_mean_entropy(y_true, y_pred, average_method) - expected_mi
    )


def homogeneity_score(y_true, y_pred):
    return mutual_info_score(y_true, y_pred) / compute_entropy(y_true)


def completeness_score(y_true, y_pred):
    return mutual_info_score(y_true, y_pred) / compute_entropy(y_pred)


def v_measure_score(y_true, y_pred, beta=1):
    h, c = homogeneity_score(y_true, y_pred), completeness_score(y_true, y_pred)
    return (1 + beta) * h * c / (beta * h + c)


def variation_of_information(y_true, y_pred):
    return compute_entropy(y_true) + compute_entropy(y_pred) - 2 * mutual_info_score(y_true, y_pred)


def variation_of_information_score(y_true, y_pred):
    return variation_of_information(y_true, y_pred) / log(2)


def entropy_score(y_true, y_pred):
    return (compute_entropy(y_true, y_pred) - compute_entropy(y_pred)) / log(2)


def cluster_perplexity(_, y_pred):
    return exp(compute_entropy(y_pred))


def purity_score(y_true, y_pred):
    return np.max(make_contingency_table(y_true, y_pred), axis=0).sum() / len(y_true)


def maximize_matching(gains):
    gains = gains if len(gains) <= len(gains.T) else gains.T
    return max(
        gains[range(len(gains)), order].sum() for order in permutations(range(len(gains.T)), len(gains))
    )


def clustering_accuracy(y_true, y_pred):
    return maximize_matching(np.array(make_contingency_table(y_true, y_pred))) / len(y_true)


def normalized_clustering_accuracy(y_true, y_pred):
    counts = np.array(make_contingency_table(y_true, y_pred))
    return (maximize_matching(counts / counts.sum(1, keepdims=True)) - 1) / (len(counts) - 1)


def pair_sets_index(y_true, y_pred):
    counts = np.array(make_contingency_table(y_true, y_pred))
    a, b = counts.sum(1), counts.sum(0)
    expected_similarity = sum(map(min, sorted(a, reverse=True), sorted(b, reverse=True))) / len(y_true)
    return max(
        0,
        (maximize_matching(counts / np.maximum.outer(a, b)) - expected_similarity)
        / (max(counts.shape) - expected_similarity),
    )


def _compute_overlaps(y_true, y_pred, background):
    """Return the contingency counts and IoUs of every class except `background`."""
    counts, is_scored = np.array(make_contingency_table(y_true, y_pred)), np.unique(y_true) != background
    return counts[is_scored], (counts / (counts.sum(1, keepdims=True) + counts.sum(0) - counts))[is_scored]


def mean_best_overlap(y_true, y_pred, background=None):
    ious = _compute_overlaps(y_true, y_pred, background)[1]
    return float(ious.max(1).sum()) / len(ious)


def matched_iou_score(y_true, y_pred, match="iou", background=None):
    counts, ious = _compute_overlaps(y_true, y_pred, background)
    n_classes = len(counts)
    counts, ious = (x if n_classes <= len(x.T) else x.T for x in (counts, ious))
    matchings = ((range(len(counts)), order) for order in permutations(range(len(counts.T)), len(counts)))
    return float(max((counts[x].sum() * (match == "count"), ious[x].sum()) for x in matchings)[1]) / n_classes


def bcubed_precision(y_true, y_pred):
    return np.mean([np.mean(y_true[y_pred == k] == c) for c, k in zip(y_true, y_pred, strict=True)])


def bcubed_recall(y_true, y_pred):
    return bcubed_precision(y_pred, y_true)


def bcubed_f_score(y_true, y_pred):
    return 2 / (1 / bcubed_precision(y_true, y_pred) + 1 / bcubed_recall(y_true, y_pred))


def cluster_usage(_, y_pred, n_clusters=9):
    return len(set(y_pred)) / n_clusters
