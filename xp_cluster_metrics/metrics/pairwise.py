"""Metrics built on the distances between all pairs of rows."""

from math import inf
from typing import Any, Literal, NamedTuple, Unpack

from ..backends.arrays import Array
from ..data.validation import as_count
from ..declaration import get_context, metric
from ..options import Average, Distance, Features, Labels, PairwiseOptions
from ..statistics.centroid.radii import max_radius, other_centroid_ratios, radius_sums
from ..statistics.centroid.separation import min_pooled_radius, nearest_centroid_distances
from ..statistics.clusters import clusters
from ..statistics.context import Context
from ..statistics.pairwise.dbcv import density
from ..statistics.pairwise.distance_function import distance_setup
from ..statistics.pairwise.distance_variance import distance_deviations
from ..statistics.pairwise.extremes import closest_pair, diameter
from ..statistics.pairwise.linkage import average_linkage, complete_linkage, hausdorff_linkage
from ..statistics.pairwise.ranks import Ranks, concordance, ranks
from ..statistics.pairwise.row_sums import cluster_sums
from ..statistics.pairwise.sample_weights import pairs_within, sample_weights
from ..statistics.pairwise.silhouettes import make_generator, mean_silhouette, sampled_silhouette
from ..statistics.statistic import Statistic
from .centroid import NO_SPREAD, ONE_CLUSTER, ONE_CLUSTER_PER_SAMPLE, require_non_singleton_cluster

_ZERO_DIAMETER = "no cluster has two different rows"
_ALL_DISTANCES_EQUAL = "all distances are equal"

# The statistics that `generalized_dunn_index` needs for each value of `between` and of `within`.
_SEPARATION_STATISTICS: dict[int, Statistic] = {
    1: closest_pair,
    2: complete_linkage,
    3: average_linkage,
    4: nearest_centroid_distances,
    5: min_pooled_radius,
    6: hausdorff_linkage,
}
_DIAMETER_STATISTICS: dict[int, list[Statistic]] = {
    1: [diameter],
    2: [cluster_sums, pairs_within],
    3: [clusters, radius_sums],
    4: [clusters, max_radius],
}


def require_two_clusters(context: Context) -> None:
    if context.data.n_clusters < 2:
        context.require(context.backend.full((), False, context.xp.bool), ONE_CLUSTER)
    elif not context.backend.can_sync:  # clusters may be empty
        context.require(context.xp.count_nonzero(sample_weights(context).counts) > 1, ONE_CLUSTER)


def _validate_silhouette_options(sample_size: int | None, random_state: Any, **_: Any) -> None:
    if sample_size:
        make_generator(random_state)
    as_count(sample_size, "sample_size")


def _validate_dunn_options(
    metric: str, use_modified: bool = False, between: int = 1, within: int = 1
) -> None:
    if metric != "euclidean" and (use_modified or between in (4, 5) or within > 2):
        variant = "use_modified=True" if use_modified else f"between={between}, within={within}"
        raise ValueError(
            f"The variant with {variant} uses centroids, so it needs metric='euclidean', not {metric!r}."
        )


def _validate_dbcv_options(metric: str, n_features: int | None) -> None:
    if as_count(n_features, "n_features") is None and metric == "precomputed":
        raise ValueError(
            "DBCV's core distance depends on the dimension. With metric='precomputed', pass n_features."
        )


def _rescale_centroid_distance(context: Context, distance: Array) -> Array:
    """Convert a distance from the scale of the centroids to the scale of the pairwise distances."""
    return distance * (clusters(context).scale / distance_setup(context, "euclidean").scale)


class _MeanDistances(NamedTuple):
    """The mean distances within and between clusters, and the total weights of those ordered pairs."""

    within: Array
    between: Array
    within_weight: Array
    between_weight: Array


def _compute_mean_distances(context: Context, distance: str) -> _MeanDistances:
    xp = context.xp
    counts = sample_weights(context).counts
    sums = cluster_sums(context, distance)
    within_sum, between_sum = xp.sum(sums.intra_cluster), xp.sum(sums.inter_cluster)
    require_two_clusters(context)
    require_non_singleton_cluster(context, counts, within_sum)
    within_weight = context.require_positive(xp.sum(pairs_within(context)), ONE_CLUSTER_PER_SAMPLE)
    total_count = xp.sum(counts)
    pairs_between = counts / total_count * (total_count - counts)
    between_weight = context.require_positive(xp.sum(pairs_between), ONE_CLUSTER)
    return _MeanDistances(
        within_sum / within_weight, between_sum / between_weight, within_weight, between_weight
    )


def _require_ranks(context: Context, distance: str) -> Ranks:
    """Return `ranks`, and make the metric undefined unless there are pairs within and between clusters."""
    require_two_clusters(context)
    pair_ranks = ranks(context, distance)
    context.require(pair_ranks.within_count > 0, ONE_CLUSTER_PER_SAMPLE)
    return pair_ranks


def compute_cluster_validities(
    context: Context, distance: str, n_features: int | None
) -> tuple[list[Any], Array, Array]:
    """Return the labels, sizes and DBCV validities of the clusters that have more than one row."""
    labels, counts, sparseness, separation = density(context, distance, n_features or context.data.n_features)
    context.require(context.xp.any(counts > 0), "fewer than two clusters have more than one row")
    maxima = context.xp.maximum(separation, sparseness)
    validities = context.divide(
        separation - sparseness, maxima, "two clusters are the same point", counts > 0
    )
    return labels, counts, validities


@metric(
    "pairwise",
    "SI",
    better="higher",
    needs=lambda sample_size, **_: [sampled_silhouette if sample_size else mean_silhouette],
    bounds=(-1, 1),
    fallback=-1.0,
    check=_validate_silhouette_options,
    also=("silhouette", "silhouette_score"),
)
def silhouette_index(
    X: Features,
    y_pred: Labels,
    *,
    metric: Distance = "euclidean",
    average: Average = "sample",
    sample_size: int | None = None,
    random_state: Any = None,
    **options: Unpack[PairwiseOptions],
) -> Array:
    """How much closer the rows are to their own cluster than to the next nearest one.

    The mean over rows of (b - a) / max(a, b), where a is the row's mean distance to the other rows of its
    cluster and b is its smallest mean distance to the rows of another cluster. A row alone in its cluster
    scores 0.

    Higher is better. The range is [-1, 1]. It is undefined for a single cluster; the fallback is -1. With
    Euclidean distances the time grows with the square of the number of rows; `sample_size` reduces it.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.
        average: "sample" for the mean over rows, or "cluster" for the mean of the clusters' means.
        sample_size: a positive number of rows to draw and score, each against all the rows, which gives an
            unbiased estimate. None scores every row.
        random_state: the seed of that draw: an integer, a NumPy Generator or RandomState, or None.

    Source: Rousseeuw (1987), "Silhouettes: a graphical aid to the interpretation and validation of cluster
    analysis".

    >>> round(float(silhouette_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.746
    """
    context = get_context(y_pred)
    require_two_clusters(context)
    if context.data.weight_eps:
        # A row with a non-integer weight above 1 would count as its own neighbor, and score 1.
        (_, weights, counts, _), xp = sample_weights(context), context.xp
        has_shared_cluster = xp.count_nonzero(weights) > xp.count_nonzero(counts)
        has_integer_counts = xp.all(counts == xp.round(counts))
        context.require(has_shared_cluster | has_integer_counts | xp.all(counts <= 1), ONE_CLUSTER_PER_SAMPLE)
    if sample_size:  # bypass the cache, so that each call draws a new sample
        return sampled_silhouette.compute(context, metric, average, sample_size, random_state)
    return mean_silhouette(context, metric, average)


@metric(
    "pairwise",
    "DI",
    better="higher",
    needs=lambda metric, use_modified: [diameter, other_centroid_ratios if use_modified else closest_pair],
    fallback=0.0,
    check=_validate_dunn_options,
)
def dunn_index(
    X: Features,
    y_pred: Labels,
    *,
    metric: Distance = "euclidean",
    use_modified: bool = False,
    **options: Unpack[PairwiseOptions],
) -> Array:
    """The smallest separation between clusters over the largest cluster diameter.

    The smallest distance between two rows of different clusters, divided by the largest distance between
    two rows of the same cluster.

    Higher is better. The range is [0, inf). It is undefined for a single cluster, or when no cluster has
    two different rows; the fallback is 0. It depends on two pairs of rows, so one outlier can decide it.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.
        use_modified: True to take as the numerator the smallest distance from a row to another cluster's
            centroid, which needs metric="euclidean". The default is False.

    Source: Dunn (1974), "Well-separated clusters and optimal fuzzy partitions".

    >>> round(float(dunn_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    3.0
    """
    context = get_context(y_pred)
    require_two_clusters(context)
    if use_modified:
        centroid_distance = context.backend.sqrt(other_centroid_ratios(context).min_squared_distance)
        separation = _rescale_centroid_distance(context, centroid_distance)
    else:
        separation = closest_pair(context, metric)
    separation = context.xp.where(separation == inf, 0.0, separation)
    return context.divide(separation, diameter(context, metric), _ZERO_DIAMETER)


@metric(
    "pairwise",
    better="higher",
    needs=lambda metric, between, within: [
        distance_setup,
        _SEPARATION_STATISTICS[between],
        *_DIAMETER_STATISTICS[within],
    ],
    fallback=0.0,
    check=_validate_dunn_options,
    differentiable=False,
)
def generalized_dunn_index(
    X: Features,
    y_pred: Labels,
    *,
    metric: Distance = "euclidean",
    between: Literal[1, 2, 3, 4, 5, 6] = 1,
    within: Literal[1, 2, 3, 4] = 1,
    **options: Unpack[PairwiseOptions],
) -> Array:
    """Dunn's index, with a choice of how to measure the separation and the diameter of clusters.

    The smallest separation of two clusters, as `between` defines it, divided by the largest diameter of a
    cluster, as `within` defines it. The defaults give `dunn_index`.

    Higher is better. The range is [0, inf). It is undefined for a single cluster, or when no cluster has
    two different rows; the fallback is 0. The choices that use centroids need metric="euclidean". between=4
    with within=4 is torchmetrics' Dunn index.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.
        between: the separation of two clusters. 1: their closest pair of rows. 2: their farthest pair. 3: the
            mean over their pairs. 4: the distance between their centroids. 5: the mean distance from the
            rows of both to their own centroids. 6: the Hausdorff distance.
        within: the diameter of a cluster. 1: its farthest pair of rows. 2: half the mean distance over its
            pairs. 3: twice the mean distance from a row to its centroid. 4: the greatest distance from a
            row to its centroid.

    Source: Bezdek and Pal (1998), "Some new indexes of cluster validity".

    >>> round(float(generalized_dunn_index([[0], [1], [4], [5]], [0, 0, 1, 1], between=4, within=3)), 3)
    4.0
    """
    context = get_context(y_pred)
    xp = context.xp
    require_two_clusters(context)
    if between == 4:
        separation = _rescale_centroid_distance(context, xp.sqrt(xp.min(nearest_centroid_distances(context))))
    elif between == 5:
        separation = _rescale_centroid_distance(context, min_pooled_radius(context))
    else:
        separation = _SEPARATION_STATISTICS[between](context, metric)
    if within == 1:
        max_diameter = diameter(context, metric)
    elif within == 2:
        within_sums = cluster_sums(context, metric).intra_cluster
        max_diameter = xp.max(within_sums / context.backend.replace_zeros_with_one(pairs_within(context))) / 2
    elif within == 3:
        mean_radii = clusters(context).divide_by_counts(radius_sums(context))
        max_diameter = _rescale_centroid_distance(context, 2 * xp.max(mean_radii))
    else:
        max_diameter = _rescale_centroid_distance(context, max_radius(context))
    return context.divide(separation, max_diameter, _ZERO_DIAMETER)


@metric("pairwise", "DHI", better="lower", needs=[cluster_sums], fallback=1e10)
def duda_hart_index(
    X: Features, y_pred: Labels, *, metric: Distance = "euclidean", **options: Unpack[PairwiseOptions]
) -> Array:
    """The distances within clusters relative to those between them, with every cluster counting equally.

    The sum over clusters k of a_k, divided by the sum of b_k. a_k is the mean of cluster k's own distance
    matrix, zero diagonal included, and b_k is the mean distance from its rows to all the other rows.

    Lower is better. The range is [0, inf). It is undefined for a single cluster, for one cluster per sample,
    or when all rows are equal; the fallback is 1e+10.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.

    Source: the definition in permetrics. It is not the test of Duda and Hart (1973) for splitting a
    cluster.

    >>> round(float(duda_hart_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.125
    """
    context = get_context(y_pred)
    xp = context.xp
    counts = sample_weights(context).counts
    sums = cluster_sums(context, metric)
    require_two_clusters(context)
    require_non_singleton_cluster(context, counts, xp.sum(sums.intra_cluster))
    fractions = counts / xp.sum(counts)
    other_counts = context.backend.replace_zeros_with_one(xp.sum(counts) - counts)
    within_means = sums.intra_cluster / fractions / counts
    between_means = sums.inter_cluster / fractions / other_counts
    return context.divide(xp.sum(within_means), xp.sum(between_means), NO_SPREAD)


@metric("pairwise", "MRI", better="lower", needs=[cluster_sums, pairs_within], fallback=1e10)
def mcclain_rao_index(
    X: Features, y_pred: Labels, *, metric: Distance = "euclidean", **options: Unpack[PairwiseOptions]
) -> Array:
    """The mean distance within clusters over the mean distance between them.

    The mean distance over pairs of rows in the same cluster, divided by the mean distance over pairs of
    rows in different clusters.

    Lower is better. The range is [0, inf). It is undefined for a single cluster, when every cluster is a
    single row, or when all rows are equal; the fallback is 1e+10. Random labels score about 1.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.

    Source: McClain and Rao (1975), "CLUSTISZ: a program to test for the quality of clustering of a set of
    objects".

    >>> round(float(mcclain_rao_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.25
    """
    context = get_context(y_pred)
    means = _compute_mean_distances(context, metric)
    return context.divide(means.within, means.between, NO_SPREAD)


@metric(
    "pairwise",
    better="higher",
    needs=[cluster_sums, pairs_within, distance_deviations],
    bounds=(-1, 1),
    fallback=-1.0,
)
def point_biserial_index(
    X: Features, y_pred: Labels, *, metric: Distance = "euclidean", **options: Unpack[PairwiseOptions]
) -> Array:
    """How strongly the distance between two rows correlates with their being in different clusters.

    The Pearson correlation, over all pairs of rows, between their distance and an indicator that is 1 if
    they are in different clusters and 0 otherwise.

    Higher is better. The range is [-1, 1]. It is undefined for a single cluster, when every cluster is a
    single row, or when all distances are equal; the fallback is -1. The R package clusterCrit gives this
    name to another variant.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.

    Source: Milligan (1981), "A Monte Carlo study of thirty internal criterion measures for cluster
    analysis".

    >>> round(float(point_biserial_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    0.926
    """
    context = get_context(y_pred)
    xp = context.xp
    means = _compute_mean_distances(context, metric)
    shift, sum_squares = distance_deviations(context, metric)
    pair_weight = means.within_weight + means.between_weight
    within_fraction, between_fraction = means.within_weight / pair_weight, means.between_weight / pair_weight
    mean_distance = within_fraction * means.within + between_fraction * means.between
    variance = sum_squares / pair_weight - (mean_distance - shift) ** 2
    rounding_error = 8 * context.backend.eps * shift**2 / context.data.n_rows
    variance = xp.where(variance < rounding_error, 0.0, variance)
    variance_ratio = context.divide(within_fraction * between_fraction, variance, _ALL_DISTANCES_EQUAL)
    return (means.between - means.within) * xp.sqrt(variance_ratio)


@metric("pairwise", "CI", better="lower", needs=[ranks], bounds=(0, 1), fallback=1.0, differentiable=False)
def c_index(
    X: Features, y_pred: Labels, *, metric: Distance = "euclidean", **options: Unpack[PairwiseOptions]
) -> Array:
    """How near the distances within clusters come to being the smallest distances in the data.

    (S - S_min) / (S_max - S_min), where S is the sum of the distances of the P_w pairs of rows that share a
    cluster, and S_min and S_max are the sums of the P_w smallest and the P_w largest distances among all
    pairs.

    Lower is better. The range is [0, 1]. It is undefined for a single cluster, when every cluster is a
    single row, or when all distances are equal; the fallback is 1. It ranks every pair of rows, so it is
    slow on large data.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.

    Source: Hubert and Levin (1976).

    >>> round(float(c_index([[0], [3], [4], [6]], [0, 0, 1, 1])), 3)
    0.286
    """
    context = get_context(y_pred)
    pair_ranks = _require_ranks(context, metric)
    return context.divide(pair_ranks.sum_excess, pair_ranks.sum_range, _ALL_DISTANCES_EQUAL)


@metric(
    "pairwise",
    "GAI",
    better="higher",
    needs=[concordance],
    bounds=(-1, 1),
    fallback=-1.0,
    differentiable=False,
    also=("gamma_index",),
)
def baker_hubert_gamma_index(
    X: Features, y_pred: Labels, *, metric: Distance = "euclidean", **options: Unpack[PairwiseOptions]
) -> Array:
    """How consistently distances within clusters are smaller than distances between them.

    (s_plus - s_minus) / (s_plus + s_minus). Each distance within a cluster is compared with each distance
    between clusters: s_plus counts the times that the first is strictly smaller, and s_minus the times that
    it is strictly larger.

    Higher is better. The range is [-1, 1]. It is undefined for a single cluster, when every cluster is a
    single row, or when all distances are equal; the fallback is -1. It ranks every pair of rows, so it is
    slow on large data.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.

    Source: Baker and Hubert (1975), "Measuring the power of hierarchical cluster analysis".

    >>> round(float(baker_hubert_gamma_index([[0], [3], [4], [6]], [0, 0, 1, 1])), 3)
    0.429
    """
    context = get_context(y_pred)
    pair_ranks = _require_ranks(context, metric)
    s_plus, s_minus = pair_ranks.concordant_count, pair_ranks.discordant_count
    return context.divide(s_plus - s_minus, s_plus + s_minus, _ALL_DISTANCES_EQUAL)


@metric(
    "pairwise",
    "GPI",
    better="lower",
    needs=[concordance],
    bounds=(0, 1),
    fallback=1.0,
    differentiable=False,
    also=("gplus_index",),
)
def g_plus_index(
    X: Features, y_pred: Labels, *, metric: Distance = "euclidean", **options: Unpack[PairwiseOptions]
) -> Array:
    """How often a distance within a cluster is larger than a distance between clusters.

    s_minus / (P (P - 1) / 2), where P is the number of pairs of rows. Each distance within a cluster is
    compared with each distance between clusters: s_minus counts the times that the first is strictly
    larger.

    Lower is better. The range is [0, 1]. It is undefined for a single cluster, or for one cluster per sample;
    the fallback is 1. It ranks every pair of rows, so it is slow on large data.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.

    Source: Rohlf (1974), "Methods of comparing classifications".

    >>> round(float(g_plus_index([[0], [3], [4], [6]], [0, 0, 1, 1])), 3)
    0.133
    """
    context = get_context(y_pred)
    pair_ranks = _require_ranks(context, metric)
    pair_count = pair_ranks.within_count + pair_ranks.between_count
    comparison_count = pair_count * (pair_count - 1) / 2
    return pair_ranks.discordant_count / context.backend.replace_zeros_with_one(comparison_count)


@metric(
    "pairwise",
    "TauI",
    better="higher",
    needs=[concordance],
    bounds=(-1, 1),
    fallback=-1.0,
    differentiable=False,
)
def tau_index(
    X: Features, y_pred: Labels, *, metric: Distance = "euclidean", **options: Unpack[PairwiseOptions]
) -> Array:
    """The rank correlation between being far apart and being in different clusters.

    (s_plus - s_minus) / sqrt(P_w P_b P (P - 1) / 2), where P_w, P_b and P count the pairs of rows within
    clusters, between clusters and in all. Each distance within a cluster is compared with each distance
    between clusters: s_plus counts the times that the first is strictly smaller, and s_minus the times that
    it is strictly larger.

    Higher is better. The range is [-1, 1]. It is undefined for a single cluster, or when every cluster is a
    single row; the fallback is -1. It ranks every pair of rows, so it is slow on large data.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.

    Source: Rohlf (1974), "Methods of comparing classifications".

    >>> round(float(tau_index([[0], [3], [4], [6]], [0, 0, 1, 1])), 3)
    0.274
    """
    context = get_context(y_pred)
    xp, pair_ranks = context.xp, _require_ranks(context, metric)
    s_plus, s_minus = pair_ranks.concordant_count, pair_ranks.discordant_count
    within_count, between_count = pair_ranks.within_count, pair_ranks.between_count
    pair_count = within_count + between_count
    denominator = xp.sqrt(within_count * between_count) * xp.sqrt(pair_count * (pair_count - 1) / 2)
    return context.divide(s_plus - s_minus, denominator, ONE_CLUSTER_PER_SAMPLE)


@metric(
    "pairwise",
    "DBCVI",
    better="higher",
    needs=[density],
    bounds=(-1, 1),
    fallback=0.0,
    check=_validate_dbcv_options,
    differentiable=False,
    noise_label=-1,
    also=("DBCV",),
)
def density_based_clustering_validation_index(
    X: Features,
    y_pred: Labels,
    *,
    metric: Distance = "euclidean",
    n_features: int | None = None,
    **options: Unpack[PairwiseOptions],
) -> Array:
    """DBCV: how much denser the clusters are inside than between them, whatever their shape.

    The sum over clusters of (n_k / N) (separation - sparseness) / max(separation, sparseness), where the
    cluster has n_k of the N rows. A row's core distance is mean(d^-D)^(-1/D) over its distances d to the
    rest of its cluster, for D columns; a zero distance adds 0 to the mean. The reachability of two rows is
    the largest of their distance and their core distances. In the cluster's minimum spanning tree on
    reachability, sparseness is the heaviest edge between inner (non-leaf) rows, and separation the least
    reachability from one of them to another cluster's inner row.

    Higher is better. The range is [-1, 1]. It is undefined when fewer than two clusters have more than one
    row, or when two clusters are the same point; the fallback is 0. The label -1 is noise by default. Noise
    and single-row clusters count in N only, which pulls the score towards 0. Ties between edges are broken
    by the smaller of an edge's two core distances, then by plain distance, so row order does not matter.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", or "precomputed" if X is an
            (N, N) matrix of distances.
        n_features: a positive integer to use as D, or None for the number of columns. It is required with
            metric="precomputed".

    Source: Moulavi, Jaskowiak, Campello, Zimek and Sander (2014), "Density-based clustering validation".

    >>> X = [[0], [1], [2], [3], [10], [11], [12], [13], [6], [40]]
    >>> y_pred = [0, 0, 0, 0, 1, 1, 1, 1, -1, -1]
    >>> round(float(density_based_clustering_validation_index(X, y_pred)), 3)
    0.693
    """
    context = get_context(y_pred)
    _, counts, validities = compute_cluster_validities(context, metric, n_features)
    return context.xp.sum(counts * validities) / context.data.total_weight
