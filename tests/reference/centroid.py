"""The centroid and determinant metrics."""

from itertools import combinations

import numpy as np
from numpy.linalg import norm


def split_by_label(X, y):
    return [X[y == label] for label in np.unique(y)]


def compute_sse(cluster):
    return ((cluster - cluster[0] - (cluster - cluster[0]).mean(0)) ** 2).sum()


def compute_mean_radius(cluster):
    return norm(cluster - cluster.mean(0), axis=1).mean()


def compute_centroid_distance(a, b):
    return norm(a.mean(0) - b.mean(0))


def list_centroid_distances(X, y):
    centroids = [cluster.mean(0) for cluster in split_by_label(X, y)]
    return [norm(a - b) for a, b in combinations(centroids, 2)]


def pair_with_other_clusters(X, y):
    clusters = split_by_label(X, y)
    return [(cluster, [other for other in clusters if other is not cluster]) for cluster in clusters]


def compute_ssw(X, y):
    return sum(map(compute_sse, split_by_label(X, y)))


def compute_ssb(X, y):
    return sum(len(cluster) * compute_centroid_distance(cluster, X) ** 2 for cluster in split_by_label(X, y))


def compute_scatter(cluster):
    return (cluster - cluster.mean(0)).T @ (cluster - cluster.mean(0))


def compute_within_scatter(X, y):
    return sum(map(compute_scatter, split_by_label(X, y)))


def compute_log_det(matrix):
    scale = np.sqrt(np.diag(matrix))
    if np.linalg.eigvalsh(matrix / scale / scale[:, None])[0] < 1e-12:
        raise ArithmeticError
    return np.linalg.slogdet(matrix)[1]


def sum_squared_error_index(X, y):
    return compute_ssw(X, y)


def mean_squared_error_index(X, y):
    return compute_ssw(X, y) / len(X)


def ball_hall_index(X, y, per_sample=False):
    return np.mean(
        [compute_sse(cluster) / (len(cluster) if per_sample else 1) for cluster in split_by_label(X, y)]
    )


def calinski_harabasz_index(X, y):
    k = len(set(y))
    return (compute_ssb(X, y) / (k - 1)) / (compute_ssw(X, y) / (len(X) - k))


def beale_index(X, y):
    k = len(set(y))
    return (compute_ssw(X, y) / (len(X) - k)) / (compute_ssb(X, y) / (k - 1))


def r_squared_index(X, y):
    return compute_ssb(X, y) / compute_sse(X)


def log_ss_ratio_index(X, y):
    return np.log(compute_ssb(X, y) / compute_ssw(X, y))


def banfeld_raftery_index(X, y):
    return sum(len(cluster) * np.log(compute_sse(cluster) / len(cluster)) for cluster in split_by_label(X, y))


def xie_beni_index(X, y):
    return compute_ssw(X, y) / len(X) / min(list_centroid_distances(X, y)) ** 2


def hartigan_index(X, y):
    return sum(
        compute_sse(a) / min(compute_sse(a) + len(a) * compute_centroid_distance(a, b) ** 2 for b in others)
        for a, others in pair_with_other_clusters(X, y)
    )


def davies_bouldin_index(X, y):
    return np.mean(
        [
            max(
                (compute_mean_radius(a) + compute_mean_radius(b)) / compute_centroid_distance(a, b)
                for b in others
            )
            for a, others in pair_with_other_clusters(X, y)
        ]
    )


def pbm_index(X, y):
    within_radius_sum = sum(len(cluster) * compute_mean_radius(cluster) for cluster in split_by_label(X, y))
    return (
        len(X) * compute_mean_radius(X) / within_radius_sum * max(list_centroid_distances(X, y)) / len(set(y))
    ) ** 2


def ratkowsky_lance_index(X, y):
    between = sum(len(cluster) * (cluster.mean(0) - X.mean(0)) ** 2 for cluster in split_by_label(X, y))
    return np.sqrt(np.mean(between / np.diag(compute_scatter(X))) / len(set(y)))


def wemmert_gancarski_index(X, y):
    total = 0
    for cluster, others in pair_with_other_clusters(X, y):
        nearest_other_distances = np.min([norm(cluster - other.mean(0), axis=1) for other in others], axis=0)
        total += max(
            0, len(cluster) - np.sum(norm(cluster - cluster.mean(0), axis=1) / nearest_other_distances)
        )
    return total / len(X)


def sd_scatter_index(X, y):
    return np.mean([norm(cluster.var(0)) for cluster in split_by_label(X, y)]) / norm(X.var(0))


def sd_separation_index(X, y):
    ratio = max(list_centroid_distances(X, y)) / min(list_centroid_distances(X, y))
    return ratio * sum(
        1 / sum(compute_centroid_distance(a, b) for b in others)
        for a, others in pair_with_other_clusters(X, y)
    )


def s_dbw_index(X, y):
    clusters = split_by_label(X, y)
    density_radius = np.sqrt(sum(norm(cluster.var(0)) for cluster in clusters)) / len(clusters)
    ratios = []
    for a, b in combinations(clusters, 2):
        points = (a.mean(0) + b.mean(0)) / 2, a.mean(0), b.mean(0)
        midpoint_density, *centroid_densities = (
            int(np.sum(norm(np.vstack([a, b]) - point, axis=1) < density_radius)) for point in points
        )
        ratios.append(midpoint_density / max(centroid_densities))
    return sd_scatter_index(X, y) + sum(ratios) / len(ratios)


def compute_shrunk_scatters(X, y, shrinkage):
    """Return W and T after shrinkage."""
    W, T, feature_count = compute_within_scatter(X, y), compute_scatter(X), X.shape[1]
    if not shrinkage:
        return W, T
    mu = np.trace(W) / feature_count
    if shrinkage == "auto":
        mean_square = np.mean((W / mu) ** 2)
        divisor = (len(X) - len(set(y)) + 1) * (mean_square - 1 / feature_count)
        shrinkage = min(1, (mean_square + 1) / divisor) if divisor > 0 else 1
    shrunk = (1 - shrinkage) * W + shrinkage * mu * np.eye(feature_count)
    return shrunk, shrunk + (T - W)


def log_det_ratio_index(X, y, shrinkage=None):
    W, T = compute_shrunk_scatters(X, y, shrinkage)
    return len(X) * (compute_log_det(T) - compute_log_det(W))


def det_ratio_index(X, y, shrinkage=None):
    return np.exp(log_det_ratio_index(X, y, shrinkage) / len(X))


def ksq_detw_index(X, y, log=False, use_normalized=False):
    W = compute_within_scatter(X, y)
    determinant = np.exp(compute_log_det(W))
    if use_normalized:
        determinant = np.linalg.det((W - W.min()) / (W.max() - W.min()))
    return np.log(len(set(y)) ** 2 * determinant) if log else len(set(y)) ** 2 * determinant


def trace_wib_index(X, y, shrinkage=None):
    W, T = compute_shrunk_scatters(X, y, shrinkage)
    compute_log_det(W)
    return np.trace(np.linalg.solve(W, T - W))


def scott_symons_index(X, y):
    return sum(
        len(cluster) * compute_log_det(compute_scatter(cluster) / len(cluster))
        for cluster in split_by_label(X, y)
    )
