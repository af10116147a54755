"""Metrics built on centroids and squared errors."""

from math import inf
from typing import Any, Unpack

from ..backends.arrays import Array
from ..declaration import get_context, metric
from ..options import Features, Labels, Options
from ..statistics.centroid.codebook_errors import codebook_errors
from ..statistics.centroid.midpoints import midpoint_densities
from ..statistics.centroid.radii import other_centroid_ratios, radius_sums, total_radius
from ..statistics.centroid.separation import (
    centroid_distance_sums,
    farthest_centroid_distances,
    nearest_centroid_distances,
    overlap_ratios,
)
from ..statistics.centroid.variances import between_column_squares, variance_norms
from ..statistics.clusters import clusters, validate_column_scale
from ..statistics.context import Context
from ..statistics.moments import column_squares
from ..statistics.statistic import Statistic

ONE_CLUSTER = "there is only one cluster"
NO_SPREAD_WITHIN = "every row equals its centroid"
NO_SPREAD_BETWEEN = "all centroids coincide"
NO_SPREAD = "all rows are equal"
ONE_CLUSTER_PER_SAMPLE = "every cluster is a single row"
TOO_FEW_ROWS = "there are no more rows than clusters (a weight counts as rows)"


def require_non_singleton_cluster(context: Context, counts: Array, spread: Array) -> None:
    """Make the score undefined with one cluster per sample, where it would be the best possible.

    `counts` are the clusters' weights, and `spread` is zero if each cluster is a single point.
    """
    xp = context.xp
    has_multiple_samples = xp.max(counts, axis=-1) > 1
    if context.data.weight_eps:  # only integer-valued weights count as several samples
        has_multiple_samples = has_multiple_samples & xp.all(counts == xp.round(counts), axis=-1)
    context.require(has_multiple_samples | (spread != 0), ONE_CLUSTER_PER_SAMPLE)


def _require_non_singleton_cluster(context: Context) -> None:
    require_non_singleton_cluster(context, clusters(context).counts, clusters(context).ssw)


def _compute_mean_squares(context: Context) -> tuple[Array, Array]:
    """Return SSB and SSW, each divided by its degrees of freedom."""
    stats = clusters(context)
    within_dof = stats.n - stats.k
    if context.data.weight_eps:  # fractional weights that should sum to K may differ from it by rounding
        tolerance = stats.n * max(context.data.weight_eps, 8 * context.backend.eps, 2.0**-34)
        within_dof = context.xp.where((within_dof <= tolerance) & (within_dof < 0.5), 0.0, within_dof)
    between = context.divide(stats.ssb, stats.k - 1, ONE_CLUSTER)
    return between, context.divide(stats.ssw, within_dof, TOO_FEW_ROWS)


def _compute_min_squared_separation(context: Context) -> Array:
    """Return the minimum squared distance between two centroids, and require it to exist and be positive."""
    xp = context.xp
    context.require(clusters(context).k > 1, ONE_CLUSTER)
    minimum = xp.min(nearest_centroid_distances(context), axis=-1)
    return context.require_positive(xp.where(minimum == inf, 0.0, minimum), "two centroids coincide")


def _compute_max_separation(context: Context) -> Array:
    """Return the maximum distance between two centroids."""
    return context.backend.sqrt(context.xp.max(farthest_centroid_distances(context), axis=-1))


def _compute_sd_scatter(context: Context) -> Array:
    norms = variance_norms(context)
    return context.divide(clusters(context).compute_mean(norms.per_cluster), norms.overall, NO_SPREAD)


def _list_error_statistics(centroids: Any) -> list[Statistic]:
    return [clusters if centroids is None else codebook_errors]


def _uses_cluster_means(centroids: Any) -> bool:
    return centroids is None


@metric("centroid", "SSEI", better="lower", needs=_list_error_statistics, monotone=_uses_cluster_means)
def sum_squared_error_index(
    X: Features, y_pred: Labels = None, *, centroids: Any = None, **options: Unpack[Options]
) -> Array:
    """The total squared distance from the rows to their centroids: k-means' inertia.

    The sum over rows of the squared Euclidean distance to the centroid (the mean) of the row's cluster.

    Lower is better. The range is [0, inf). It is defined for any rows. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster. With `centroids` it may be omitted, for each row's nearest centroid.
        centroids: a codebook of shape (K, D), which replaces the clusters' means. The labels then lie in
            [0, K), and gradients reach it too. With `batch_dims`, it may have the batch axes first.

    Source: the objective of k-means, which is `inertia_` in scikit-learn's KMeans.

    >>> round(float(sum_squared_error_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    1.0
    >>> float(sum_squared_error_index([[0], [1], [4], [5]], centroids=[[0], [3]]))
    6.0
    """
    context = get_context(y_pred)
    if centroids is not None:
        return codebook_errors(context).squared_error
    stats = clusters(context)
    return stats.unscale_squares(stats.ssw)


@metric("centroid", "MSEI", better="lower", needs=_list_error_statistics, monotone=_uses_cluster_means)
def mean_squared_error_index(
    X: Features, y_pred: Labels = None, *, centroids: Any = None, **options: Unpack[Options]
) -> Array:
    """The mean squared distance from a row to its cluster's centroid.

    SSW / N, where SSW is the sum of squared distances from the rows to their cluster's centroid and N is
    the number of rows.

    Lower is better. The range is [0, inf). It is defined for any rows. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster. With `centroids` it may be omitted, for each row's nearest centroid.
        centroids: a codebook of shape (K, D), which replaces the clusters' means. The labels then lie in
            [0, K), and gradients reach it too. With `batch_dims`, it may have the batch axes first.

    Source: the definition in permetrics.

    >>> round(float(mean_squared_error_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.25
    >>> float(mean_squared_error_index([[0], [1], [4], [5]], [0, 0, 1, 1], centroids=[[0], [3]]))
    1.5
    """
    context = get_context(y_pred)
    if centroids is not None:
        return codebook_errors(context).mean_error
    stats = clusters(context)
    return stats.unscale_squares(stats.ssw / stats.n)


@metric("centroid", "BHI", better="lower", needs=[clusters], monotone=lambda per_sample: not per_sample)
def ball_hall_index(
    X: Features, y_pred: Labels, *, per_sample: bool = False, **options: Unpack[Options]
) -> Array:
    """The squared error of the average cluster.

    SSW / K, where SSW is the sum of squared distances from the rows to their cluster's centroid and K is
    the number of clusters.

    Lower is better. The range is [0, inf). It is defined for any rows, except that `per_sample` gives NaN
    for one cluster per sample. Without `per_sample`, it improves whenever a cluster is split, so compare
    clusterings that have the same number of clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        per_sample: True to divide each cluster's squared error by its number of rows before averaging, as
            the R package clusterCrit does. The default is False.

    Source: Ball and Hall (1965), "ISODATA: a novel method of data analysis and pattern classification".

    >>> round(float(ball_hall_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.5
    """
    context = get_context(y_pred)
    stats = clusters(context)
    if per_sample:
        _require_non_singleton_cluster(context)
    errors = stats.divide_by_counts(stats.cluster_sse) if per_sample else stats.cluster_sse
    return stats.unscale_squares(stats.compute_mean(errors))


@metric("centroid", "CHI", better="higher", needs=[clusters], fallback=0.0, also=("calinski_harabasz_score",))
def calinski_harabasz_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """The variance between clusters over the variance within them.

    (SSB / (K - 1)) / (SSW / (N - K)), for N rows in K clusters. SSW is the sum of squared distances from
    the rows to their cluster's centroid, and SSB the sum of squared distances from each row's centroid to
    the overall mean.

    Higher is better. The range is [0, inf). It is undefined for a single cluster, when N <= K, or when
    every row equals its centroid; the fallback is 0. It favors round, compact clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Calinski and Harabasz (1974), "A dendrite method for cluster analysis".

    >>> round(float(calinski_harabasz_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    32.0
    """
    context = get_context(y_pred)
    between, within = _compute_mean_squares(context)
    return context.divide(between, within, NO_SPREAD_WITHIN)


@metric("centroid", "BI", better="lower", needs=[clusters], fallback=1e10)
def beale_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """The variance within clusters over the variance between them.

    (SSW / (N - K)) / (SSB / (K - 1)), for N rows in K clusters. SSW is the sum of squared distances from
    the rows to their cluster's centroid, and SSB the sum of squared distances from each row's centroid to
    the overall mean.

    Lower is better. The range is [0, inf). It is undefined for a single cluster, when N <= K, or when all
    centroids coincide; the fallback is 1e+10. It is the reciprocal of `calinski_harabasz_index`.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: the formula documented by permetrics. It is not the F test of Beale (1969) for splitting a
    cluster.

    >>> round(float(beale_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.031
    """
    context = get_context(y_pred)
    between, within = _compute_mean_squares(context)
    _require_non_singleton_cluster(context)
    return context.divide(within, between, NO_SPREAD_BETWEEN)


@metric("centroid", "RSI", better="higher", needs=[clusters], bounds=(0, 1), fallback=0.0, monotone=True)
def r_squared_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """The fraction of the data's variance that the clusters explain.

    SSB / (SSB + SSW). SSW is the sum of squared distances from the rows to their cluster's centroid, and
    SSB the sum of squared distances from each row's centroid to the overall mean.

    Higher is better. The range is [0, 1]. It is undefined when all rows are equal; the fallback is 0. It
    improves whenever a cluster is split, so compare clusterings that have the same number of clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: the R squared of analysis of variance, as in permetrics.

    >>> round(float(r_squared_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.941
    """
    context = get_context(y_pred)
    stats = clusters(context)
    return context.divide(stats.ssb, stats.ssb + stats.ssw, NO_SPREAD)


@metric(
    "centroid", "LSRI", better="higher", needs=[clusters], bounds=(-inf, inf), fallback=-1e10, monotone=True
)
def log_ss_ratio_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """The log of the ratio of the between-cluster to the within-cluster sum of squares.

    ln(SSB / SSW). SSW is the sum of squared distances from the rows to their cluster's centroid, and SSB
    the sum of squared distances from each row's centroid to the overall mean.

    Higher is better. The range is (-inf, inf). It is undefined for a single cluster, when all centroids
    coincide, or when every row equals its centroid; the fallback is -1e+10. It improves whenever a cluster
    is split, so compare clusterings that have the same number of clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Hartigan (1975), "Clustering Algorithms", as in the R package clusterCrit.

    >>> round(float(log_ss_ratio_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    2.773
    """
    context = get_context(y_pred)
    stats = clusters(context)
    context.require(stats.k > 1, ONE_CLUSTER)
    return context.log(context.divide(stats.ssb, stats.ssw, NO_SPREAD_WITHIN), NO_SPREAD_BETWEEN)


@metric("centroid", "BRI", better="lower", needs=[clusters], bounds=(-inf, inf), fallback=1e10, monotone=True)
def banfeld_raftery_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """The log variance of each cluster, weighted by its size and summed.

    The sum over clusters k of n_k ln(ss_k / n_k), where n_k is the cluster's number of rows and ss_k the
    sum of their squared distances to its centroid.

    Lower is better. The range is (-inf, inf). It is undefined when a cluster has a single row, or only
    equal rows; the fallback is 1e+10. It improves whenever a cluster is split, so compare clusterings that
    have the same number of clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Banfield and Raftery (1993), "Model-based Gaussian and non-Gaussian clustering".

    >>> round(float(banfeld_raftery_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    -5.545
    """
    context = get_context(y_pred)
    stats = clusters(context)
    cause = "a cluster has a single row, or only equal ones"
    log_variances = context.log(stats.divide_by_counts(stats.cluster_sse), cause, stats.is_nonempty)
    return context.xp.sum(stats.counts * (log_variances + 2 * stats.log_scale[..., None]), axis=-1)


@metric("centroid", "XBI", better="lower", needs=[nearest_centroid_distances], fallback=1e10)
def xie_beni_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """The spread within clusters, relative to the distance between the two closest centroids.

    The mean squared distance from a row to its cluster's centroid, divided by the smallest squared distance
    between two centroids.

    Lower is better. The range is [0, inf). It is undefined for a single cluster, for one cluster per sample,
    or when two centroids coincide; the fallback is 1e+10. The R package clusterCrit calls this formula
    Ray-Turi, and gives the name Xie-Beni to another.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Xie and Beni (1991), "A validity measure for fuzzy clustering".

    >>> round(float(xie_beni_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.016
    """
    context = get_context(y_pred)
    min_squared_distance = _compute_min_squared_separation(context)
    _require_non_singleton_cluster(context)
    return clusters(context).ssw / clusters(context).n / min_squared_distance


@metric("centroid", "HI", better="lower", needs=[nearest_centroid_distances], fallback=1e10)
def hartigan_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """How well each cluster fits its own centroid, compared with the nearest other centroid.

    The sum over clusters k of ss_k / (ss_k + n_k * d_k^2), where n_k is the cluster's number of rows, ss_k
    the sum of their squared distances to its centroid, and d_k the distance from that centroid to the
    nearest other one.

    Lower is better. The range is [0, inf). It is undefined for a single cluster, for one cluster per sample,
    or when a cluster of equal rows lies on another cluster's centroid; the fallback is 1e+10. Each cluster
    adds at most 1.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: the definition in permetrics. It is not the rule of Hartigan (1975) for adding a cluster.

    >>> round(float(hartigan_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.031
    """
    context = get_context(y_pred)
    xp, stats, nearest = context.xp, clusters(context), nearest_centroid_distances(context)
    context.require(stats.k > 1, ONE_CLUSTER)
    _require_non_singleton_cluster(context)
    errors_about_nearest = stats.cluster_sse + stats.counts * xp.where(nearest == inf, 0.0, nearest)
    cause = "a cluster with no spread lies on another centroid"
    return xp.sum(context.divide(stats.cluster_sse, errors_about_nearest, cause, stats.is_nonempty), axis=-1)


@metric(
    "centroid",
    "DBI",
    better="lower",
    needs=[overlap_ratios, nearest_centroid_distances],
    fallback=1e10,
    also=("davies_bouldin_score",),
)
def davies_bouldin_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """How much each cluster overlaps the one that it is hardest to tell from, on average.

    The mean over clusters k of the largest (r_k + r_j) / d_kj over the other clusters j, where r_k is the
    mean distance from cluster k's rows to its centroid and d_kj is the distance between the two centroids.

    Lower is better. The range is [0, inf). It is undefined for a single cluster, for one cluster per sample,
    or when two centroids coincide; the fallback is 1e+10. It favors round, compact clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Davies and Bouldin (1979), "A cluster separation measure".

    >>> round(float(davies_bouldin_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.25
    """
    context = get_context(y_pred)
    _compute_min_squared_separation(context)  # called for the conditions that it requires
    _require_non_singleton_cluster(context)
    return clusters(context).compute_mean(overlap_ratios(context))


@metric(
    "centroid", better="higher", needs=[total_radius, radius_sums, farthest_centroid_distances], fallback=0.0
)
def pbm_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """How much the clusters tighten the data, times how far apart their centroids reach.

    ((E_T / E_W) * d_max / K)^2, where E_T is the sum of distances from the rows to the overall mean, E_W
    the sum of distances to their own centroids, d_max the largest distance between two centroids, and K the
    number of clusters.

    Higher is better. The range is [0, inf). It is undefined for a single cluster, or when every row equals
    its centroid; the fallback is 0. It grows with the square of the data's scale.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Pakhira, Bandyopadhyay and Maulik (2004), "Validity index for crisp and fuzzy clusters".

    >>> round(float(pbm_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    64.0
    """
    context = get_context(y_pred)
    stats, within = clusters(context), context.xp.sum(radius_sums(context), axis=-1)
    context.require(stats.k > 1, ONE_CLUSTER)
    radius_ratio = context.divide(total_radius(context), within, NO_SPREAD_WITHIN)
    return (radius_ratio * _compute_max_separation(context) / stats.k * stats.scale) ** 2


@metric("centroid", better="higher", needs=[between_column_squares], bounds=(0, 1), fallback=0.0)
def ratkowsky_lance_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """How much of the average column's variance the clusters explain, with a penalty for their number.

    sqrt(R / K), where R is the mean over columns of the column's between-cluster sum of squares divided by
    its total sum of squares, and K is the number of clusters.

    Higher is better. The range is [0, 1]. It is undefined when a column is constant; the fallback is 0.
    Every column counts equally, whatever its units.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Ratkowsky and Lance (1978), "A criterion for determining the number of groups in a
    classification".

    >>> round(float(ratkowsky_lance_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.686
    """
    context = get_context(y_pred)
    xp, between = context.xp, between_column_squares(context)
    total = between + xp.sum(column_squares(context), axis=-2)
    validate_column_scale(context, total, clusters(context).centered_centroids)
    context.require(xp.all(total > 0, axis=-1), "a column is constant")
    explained_fractions = between / context.backend.replace_zeros_with_one(total)
    return context.backend.sqrt(xp.mean(explained_fractions, axis=-1) / clusters(context).k)


@metric("centroid", better="higher", needs=[other_centroid_ratios], bounds=(0, 1), fallback=0.0)
def wemmert_gancarski_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """How much closer the rows are to their own centroid than to any other.

    The mean over clusters, weighted by their sizes, of max(0, 1 - R_k). R_k is the mean, over cluster k's
    rows, of the distance to their own centroid divided by the distance to the nearest other centroid.

    Higher is better. The range is [0, 1]. It is undefined for a single cluster, for one cluster per sample,
    or when a row lies on another cluster's centroid; the fallback is 0.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: the definition in the R package clusterCrit.

    >>> round(float(wemmert_gancarski_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.873
    """
    context = get_context(y_pred)
    xp, stats, ratios = context.xp, clusters(context), other_centroid_ratios(context)
    context.require(stats.k > 1, ONE_CLUSTER)
    context.require(ratios.min_squared_distance > 0, "a row lies on another cluster's centroid")
    _require_non_singleton_cluster(context)
    weighted_scores = stats.counts - ratios.ratio_sums
    return xp.sum(xp.where(weighted_scores < 0, 0.0, weighted_scores), axis=-1) / stats.n


@metric("centroid", better="lower", needs=[variance_norms], fallback=1e10)
def sd_scatter_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """The variance of the average cluster, relative to that of all the data.

    The mean over clusters k of norm(v_k) / norm(v), where v_k is the vector of cluster k's column variances
    (ddof=0), v is that of all the rows, and the norm is Euclidean.

    Lower is better. The range is [0, inf). It is undefined when all rows are equal, or for one cluster per
    sample; the fallback is 1e+10. It is the half of the SD index that ignores separation;
    `sd_separation_index` is the other.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Halkidi, Vazirgiannis and Batistakis (2000), "Quality scheme assessment in the clustering
    process".

    >>> round(float(sd_scatter_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.059
    """
    context = get_context(y_pred)
    scatter = _compute_sd_scatter(context)
    _require_non_singleton_cluster(context)
    return scatter


@metric(
    "centroid",
    better="lower",
    needs=[nearest_centroid_distances, farthest_centroid_distances, centroid_distance_sums],
    fallback=1e10,
)
def sd_separation_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """How close together, and how unevenly spaced, the centroids are.

    (d_max / d_min) times the sum over clusters k of 1 / S_k, where d_max and d_min are the largest and
    smallest distances between two centroids, and S_k is the sum of the distances from centroid k to the
    others.

    Lower is better. The range is [0, inf). It is undefined for a single cluster, or when two centroids
    coincide; the fallback is 1e+10. It is the half of the SD index that ignores spread; `sd_scatter_index`
    is the other.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Halkidi, Vazirgiannis and Batistakis (2000), "Quality scheme assessment in the clustering
    process".

    >>> round(float(sd_separation_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.5
    """
    context = get_context(y_pred)
    stats = clusters(context)
    ratio = _compute_max_separation(context) / context.xp.sqrt(_compute_min_squared_separation(context))
    reciprocal_sums = 1 / context.backend.replace_zeros_with_one(centroid_distance_sums(context))
    return ratio * stats.k * stats.compute_mean(reciprocal_sums) / stats.scale


@metric("centroid", better="lower", needs=[midpoint_densities], fallback=1e10)
def s_dbw_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """The spread within clusters plus the density of the rows between them.

    `sd_scatter_index` plus the mean, over pairs of clusters, of the density at the midpoint of their
    centroids divided by the larger density at either centroid. A density counts the two clusters' rows
    nearer than sqrt(V) / K, where V is the sum over the K clusters of the norm of their vector of column
    variances.

    Lower is better. The range is [0, inf). It is undefined for a single cluster, when all rows are equal,
    or when two clusters have no row that near either centroid; the fallback is 1e+10. That last case is
    usual in more than a few dimensions.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Halkidi and Vazirgiannis (2001), "Clustering validity assessment: finding the optimal
    partitioning of a data set".

    >>> round(float(s_dbw_index([[0], [1], [2], [6], [7], [8]], [0, 0, 0, 1, 1, 1])), 3)
    0.069
    """
    context = get_context(y_pred)
    k, densities = clusters(context).k, midpoint_densities(context)
    pair_count = context.require_positive(k * (k - 1) / 2, ONE_CLUSTER)
    context.require(densities.min_peak_density > 0, "two clusters have no row near either centroid")
    return _compute_sd_scatter(context) + densities.ratio_sum / pair_count
