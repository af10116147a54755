"""The metrics of pairwise distances."""

from itertools import combinations

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from tests.reference.caching import cache_by_value
from tests.reference.centroid import compute_centroid_distance, compute_mean_radius, pair_with_other_clusters


def compute_distances(X, metric="euclidean"):
    if metric == "precomputed":
        return X
    if metric != "cosine":
        return cdist(X, X, metric.replace("manhattan", "cityblock"))
    is_zero = ~X.any(axis=1)
    unit_vectors = X / np.where(is_zero, 1, np.linalg.norm(X, axis=1))[:, None]
    return np.where(is_zero[:, None] | is_zero, 1, cdist(unit_vectors, unit_vectors, "sqeuclidean") / 2) * (
        1 - np.eye(len(X))
    )


def make_cluster_masks(y):
    if len(set(y)) < 2:
        raise ArithmeticError
    return [y == label for label in np.unique(y)]


def split_pair_distances(X, y, metric):
    make_cluster_masks(y)
    i, j = np.triu_indices(len(y), 1)
    d = compute_distances(X, metric)[i, j]
    return d[y[i] == y[j]], d[y[i] != y[j]]


def compute_silhouettes(X, y, metric="euclidean"):
    d, masks, scores = compute_distances(X, metric), make_cluster_masks(y), np.zeros(len(y))
    for i in range(len(y)):
        if np.sum(y == y[i]) > 1:
            a = d[i, y == y[i]].sum() / (np.sum(y == y[i]) - 1)
            b = min(d[i, mask].mean() for mask in masks if not mask[i])
            scores[i] = (b - a) / max(a, b) if max(a, b) else 0
    return scores


def silhouette_index(X, y, metric="euclidean", average="sample"):
    scores = compute_silhouettes(X, y, metric)
    return (
        scores.mean()
        if average == "sample"
        else np.mean([scores[mask].mean() for mask in make_cluster_masks(y)])
    )


def dunn_index(X, y, metric="euclidean", use_modified=False):
    within, between = split_pair_distances(X, y, metric)
    if use_modified:
        between = [
            cdist(a, b.mean(0)[None]).min() for a, others in pair_with_other_clusters(X, y) for b in others
        ]
    return min(between) / within.max()


def generalized_dunn_index(X, y, metric="euclidean", between=1, within=1):
    d = compute_distances(X, metric)

    def compute_separation(a, b):
        block = d[a][:, b]
        if between == 4:
            return compute_centroid_distance(X[a], X[b])
        if between == 5:
            return (a.sum() * compute_mean_radius(X[a]) + b.sum() * compute_mean_radius(X[b])) / (
                a.sum() + b.sum()
            )
        hausdorff = max(block.min(0).max(), block.min(1).max())
        return {1: block.min(), 2: block.max(), 3: block.mean(), 6: hausdorff}[between]

    def compute_diameter(a):
        block = d[a][:, a]
        if within == 4:
            return cdist(X[a], X[a].mean(0)[None]).max()
        return {
            1: block.max(),
            2: block.sum() / max(1, a.sum() * (a.sum() - 1)) / 2,
            3: 2 * compute_mean_radius(X[a]),
        }[within]

    return min(compute_separation(a, b) for a, b in combinations(make_cluster_masks(y), 2)) / max(
        map(compute_diameter, make_cluster_masks(y))
    )


def duda_hart_index(X, y, metric="euclidean"):
    d = compute_distances(X, metric)
    return sum(d[a][:, a].mean() for a in make_cluster_masks(y)) / sum(
        d[a][:, ~a].mean() for a in make_cluster_masks(y)
    )


def mcclain_rao_index(X, y, metric="euclidean"):
    within, between = split_pair_distances(X, y, metric)
    return within.sum() / len(within) / between.mean()


def point_biserial_index(X, y, metric="euclidean"):
    within, between = split_pair_distances(X, y, metric)
    return np.corrcoef(np.r_[within, between], np.r_[0 * within, 0 * between + 1])[0, 1]


def c_index(X, y, metric="euclidean"):
    within, between = split_pair_distances(X, y, metric)
    ordered = np.sort(np.r_[within, between])
    min_sum, max_sum = ordered[: len(within)].sum(), ordered[len(between) :].sum()
    return (within.sum() - min_sum) / (max_sum - min_sum)


@cache_by_value
def count_concordant_pairs(X, y, metric):
    within, between = split_pair_distances(X, y, metric)
    concordant, discordant = (
        sum(int(np.sum(compare(d, between))) for d in within) for compare in (np.less, np.greater)
    )
    pair_count = len(within) + len(between)
    return concordant, discordant, len(within) * len(between), pair_count * (pair_count - 1) / 2


def baker_hubert_gamma_index(X, y, metric="euclidean"):
    concordant, discordant, _, _ = count_concordant_pairs(X, y, metric)
    return (concordant - discordant) / (concordant + discordant)


def g_plus_index(X, y, metric="euclidean"):
    _, discordant, _, all_combinations = count_concordant_pairs(X, y, metric)
    return discordant / all_combinations


def tau_index(X, y, metric="euclidean"):
    concordant, discordant, comparison_count, all_combinations = count_concordant_pairs(X, y, metric)
    return (concordant - discordant) / np.sqrt(comparison_count * all_combinations)


def build_kruskal_tree(reachability, core_distances, d):
    """Return the tree's edges. Break ties in reachability by the smaller core distance, then by distance."""
    components, tree = list(range(len(d))), []
    min_core_distances = np.minimum.outer(core_distances, core_distances)
    for i, j in sorted(
        combinations(range(len(d)), 2),
        key=lambda edge: (reachability[edge], min_core_distances[edge], d[edge]),
    ):
        if components[i] != components[j]:
            merged_component = components[j]
            components = [
                components[i] if component == merged_component else component for component in components
            ]
            tree.append((i, j))
    return tree


def density_based_clustering_validation_index(X, y, metric="euclidean", n_features=None):
    d, n_dimensions, core_distances = compute_distances(X, metric), n_features or X.shape[1], np.zeros(len(y))
    clusters = [
        np.flatnonzero(y == label) for label in np.unique(y) if label != -1 and np.sum(y == label) > 1
    ]
    for members in clusters:
        for i in members:
            others = d[i, members][d[i, members] > 0]
            if len(others):
                core_distances[i] = np.exp(
                    -(logsumexp(-n_dimensions * np.log(others)) - np.log(len(members) - 1)) / n_dimensions
                )
    reachability = np.maximum(d, np.maximum.outer(core_distances, core_distances))
    internal_nodes, sparseness = [], []
    for members in clusters:
        block = np.ix_(members, members)
        tree = build_kruskal_tree(reachability[block], core_distances[members], d[block])
        is_internal = np.bincount(np.ravel(tree)) > 1
        edges = [(i, j) for i, j in tree if is_internal[i] and is_internal[j]] or tree
        sparseness.append(max(reachability[block][edge] for edge in edges))
        internal_nodes.append(members[is_internal] if is_internal.any() else members)
    if len(clusters) < 2:
        raise ArithmeticError
    total = 0
    for k, members in enumerate(clusters):
        separation = min(
            reachability[np.ix_(internal_nodes[k], other)].min()
            for j, other in enumerate(internal_nodes)
            if j != k
        )
        total += len(members) * (separation - sparseness[k]) / max(separation, sparseness[k])
    return total / len(y)
