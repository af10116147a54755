"""Metrics of how often a row's nearest neighbors share its label, for evaluating embeddings."""

from math import inf
from numbers import Real
from typing import Any, Unpack

from ..backends import Backend
from ..backends.arrays import Array
from ..data.validation import as_count
from ..declaration import get_context, metric
from ..options import Features, Labels, NeighborDistance, NeighborOptions, QueryAverage
from ..statistics.context import Context
from ..statistics.neighbors.schedule import Cutoff
from ..statistics.neighbors.scores import QueryResults, make_query_statistic
from ..statistics.neighbors.search import Neighbors, sort_rows_by
from ..statistics.statistic import Statistic


def validate_options(k: int, top: int = 1, temperature: float | None = None, **_: Any) -> None:
    for name, count in (("k", k), ("top", top)):
        if as_count(count, name) is None:
            raise ValueError(f"{name} must be a positive integer, got None.")
    if temperature is not None and not (isinstance(temperature, Real) and temperature > 0):
        raise ValueError(f"temperature must be a positive number or None, got {temperature!r}.")


def average_scores(
    context: Context, results: QueryResults, average: QueryAverage, include_all: bool = False
) -> Array:
    """Return the mean score, or one per input row. Unless `include_all`, queries with R = 0 are omitted."""
    backend, xp, n_clusters = context.backend, context.xp, context.data.n_clusters
    scores, is_included = backend.astype(results.scores), (results.relevant_counts > 0) | include_all
    if average is None:
        scored_indices, row_count = context.data.get_scored_indices()
        scores = xp.where(is_included, scores, xp.nan)
        return backend.put(backend.full((row_count,), xp.nan), scored_indices, scores)
    totals = backend.segment_sum(xp.where(is_included, scores, 0.0), results.codes, n_clusters)
    counts = backend.segment_sum(backend.astype(is_included), results.codes, n_clusters)
    if average == "cluster":
        totals, counts = totals / backend.replace_zeros_with_one(counts), backend.astype(counts > 0)
    return context.divide(xp.sum(totals), xp.sum(counts), "no row has a candidate neighbor with its label")


def select_hits(backend: Backend, neighbors: Neighbors, cutoff: Cutoff) -> tuple[Array, Array]:
    """Return 1 for each hit up to the rank `cutoff` and 0 for the other entries, and the entries' ranks."""
    hits, ranks = neighbors.hits, neighbors.ranks
    if isinstance(cutoff, int):
        entry_count = min(cutoff, hits.shape[1])
        ranks = ranks[:, :entry_count]
        hits = hits[:, :entry_count] & (ranks <= cutoff)
    elif cutoff == "R":
        hits = hits & (ranks <= backend.astype(neighbors.relevant_counts)[:, None])
    return backend.astype(hits), ranks


def _count_hits(backend: Backend, neighbors: Neighbors, cutoff: Cutoff) -> Array:
    hits, _ = select_hits(backend, neighbors, cutoff)
    return backend.xp.sum(hits, axis=1)


def _divide_by_r(backend: Backend, values: Array, neighbors: Neighbors) -> Array:
    return values / backend.astype(backend.replace_zeros_with_one(neighbors.relevant_counts))


def _compute_precision(backend: Backend, neighbors: Neighbors, k: int) -> Array:
    return _count_hits(backend, neighbors, k) / k


def _has_hit(backend: Backend, neighbors: Neighbors, k: int) -> Array:
    return _count_hits(backend, neighbors, k) > 0


def compute_recall(backend: Backend, neighbors: Neighbors, cutoff: Cutoff) -> Array:
    """Return the fraction of each query's R hits that are within `cutoff`. At R, it equals the precision."""
    return _divide_by_r(backend, _count_hits(backend, neighbors, cutoff), neighbors)


def compute_average_precision(backend: Backend, neighbors: Neighbors, cutoff: Cutoff) -> Array:
    xp, (hits, ranks) = backend.xp, select_hits(backend, neighbors, cutoff)
    if neighbors.distances is None:  # the misses are omitted, so entry i is hit number i + 1
        hit_numbers = backend.astype(backend.arange(1, hits.shape[1] + 1))
    else:
        hit_numbers = xp.cumulative_sum(hits, axis=1)
    return _divide_by_r(backend, xp.sum(hits * hit_numbers / ranks, axis=1), neighbors)


def _is_vote_correct(
    backend: Backend, neighbors: Neighbors, k: int, temperature: float | None, top: int
) -> Array:
    """Return whether each query's label has a vote and is among the `top` labels. Ties count against it."""
    xp = backend.xp
    hits, codes, distances = (x[:, :k] for x in (neighbors.hits, neighbors.codes, neighbors.distances))
    votes, has_hit = backend.astype(distances < inf), xp.any(hits, axis=1)
    if temperature is not None:
        # Votes are relative to that of the nearest hit, so that it neither overflows nor underflows.
        hit_distances = xp.min(xp.where(hits, distances, backend.max_float), axis=1, keepdims=True)
        votes = xp.exp(backend.clip((hit_distances - distances) / temperature, -inf, 60))
    hit_totals = xp.sum(xp.where(hits, votes, 0.0), axis=1, keepdims=True)
    # Sum each query's votes by label: after sorting, each run of equal codes is one segment.
    codes, votes = sort_rows_by(backend, codes, codes, votes)
    is_new_label = backend.astype(codes[:, 1:] != codes[:, :-1], backend.int_dtype)
    segments = xp.cumulative_sum(is_new_label, axis=1, dtype=backend.int_dtype, include_initial=True)
    segments = xp.reshape(segments + backend.arange(hits.shape[0])[:, None] * k, (-1,))
    label_totals = backend.segment_sum(xp.reshape(votes, (-1,)), segments, segments.shape[0])
    is_at_least_hit_total = xp.reshape(label_totals, hits.shape) >= hit_totals * (1 - 64 * backend.eps)
    return has_hit & (xp.count_nonzero(is_at_least_hit_total, axis=1) <= top)


def _make_vote_statistic(k: int, temperature: float | None, top: int) -> Statistic:
    return make_query_statistic(_is_vote_correct, int(k), temperature, int(top), detail="distances")


def _sum_reciprocal_miss_ranks(backend: Backend, neighbors: Neighbors, k: int) -> Array:
    is_miss = ~neighbors.hits[:, :k] & (neighbors.distances[:, :k] < inf)
    return backend.xp.sum(backend.astype(is_miss) / neighbors.ranks[:, :k], axis=1)


@metric(
    "neighbour",
    better="higher",
    bounds=(0, 1),
    fallback=0.0,
    needs=lambda k, **_: [make_query_statistic(_compute_precision, int(k))],
    also=("precision@k",),
    check=validate_options,
    differentiable=False,
)
def precision_at_k(
    X: Features,
    y_pred: Labels,
    *,
    k: int = 1,
    metric: NeighborDistance = "euclidean",
    average: QueryAverage = "sample",
    **options: Unpack[NeighborOptions],
) -> Array:
    """The fraction of a row's k nearest neighbors that have its label.

    The mean over rows of (h_1 + ... + h_k) / k, where h_i is 1 if the i-th nearest neighbor has the row's
    label. Rows with no other candidate of their label are left out of the mean. Of equally near neighbors,
    those of other labels come first.

    Higher is better. The range is [0, 1]. It is undefined if every row is left out, and the fallback is 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        k: the number of neighbors.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        average: "sample" takes the mean over rows, and "cluster" the mean of the labels' means. None gives
            each row's value, and NaN for a row that is left out.

    Source: Musgrave, Belongie and Lim (2020), "A metric learning reality check".

    >>> round(float(precision_at_k([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1], k=2)), 3)
    0.6
    """
    context = get_context(y_pred)
    results = make_query_statistic(_compute_precision, int(k))(context, metric)
    return average_scores(context, results, average)


@metric(
    "neighbour",
    better="higher",
    bounds=(0, 1),
    fallback=0.0,
    needs=lambda k, **_: [make_query_statistic(_has_hit, int(k))],
    also=("recall@k", "hit_rate@k", "CMC@k"),
    check=validate_options,
    differentiable=False,
)
def recall_at_k(
    X: Features,
    y_pred: Labels,
    *,
    k: int = 1,
    metric: NeighborDistance = "euclidean",
    average: QueryAverage = "sample",
    **options: Unpack[NeighborOptions],
) -> Array:
    """How often any of a row's k nearest neighbors has its label: Recall@K, CMC@K or the hit rate.

    The fraction of the rows with a neighbor of their own label among their k nearest. Rows with no other
    candidate of their label are left out of the mean. Of equally near neighbors, those of other labels come
    first. For the fraction of the relevant candidates that are retrieved, see `retrieval_recall_at_k`.

    Higher is better. The range is [0, 1]. It is undefined if every row is left out, and the fallback is 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        k: the number of neighbors.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        average: "sample" takes the mean over rows, and "cluster" the mean of the labels' means. None gives
            each row's value, and NaN for a row that is left out.

    Source: Song et al. (2016), "Deep metric learning via lifted structured feature embedding".

    >>> round(float(recall_at_k([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1], k=2)), 3)
    0.8
    """
    context = get_context(y_pred)
    results = make_query_statistic(_has_hit, int(k))(context, metric)
    return average_scores(context, results, average)


@metric(
    "neighbour",
    better="higher",
    bounds=(0, 1),
    fallback=0.0,
    needs=[make_query_statistic(compute_recall, "R")],
    differentiable=False,
)
def r_precision(
    X: Features,
    y_pred: Labels,
    *,
    metric: NeighborDistance = "euclidean",
    average: QueryAverage = "sample",
    **options: Unpack[NeighborOptions],
) -> Array:
    """The fraction of a row's R nearest neighbors that have its label, where R candidates have it.

    The mean over rows of (h_1 + ... + h_R) / R, where R counts the candidates with the row's label, and h_i
    is 1 if the i-th nearest neighbor has it. Rows with no other candidate of their label are left out of the
    mean. Of equally near neighbors, those of other labels come first.

    Higher is better. The range is [0, 1]. It is undefined if every row is left out, and the fallback is 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        average: "sample" takes the mean over rows, and "cluster" the mean of the labels' means. None gives
            each row's value, and NaN for a row that is left out.

    Source: Musgrave, Belongie and Lim (2020), "A metric learning reality check".

    >>> round(float(r_precision([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1])), 3)
    0.7
    """
    context = get_context(y_pred)
    results = make_query_statistic(compute_recall, "R")(context, metric)
    return average_scores(context, results, average)


@metric(
    "neighbour",
    better="higher",
    bounds=(0, 1),
    fallback=0.0,
    needs=[make_query_statistic(compute_average_precision, "R")],
    also=("MAP@R",),
    differentiable=False,
)
def map_at_r(
    X: Features,
    y_pred: Labels,
    *,
    metric: NeighborDistance = "euclidean",
    average: QueryAverage = "sample",
    **options: Unpack[NeighborOptions],
) -> Array:
    """Mean average precision over each row's R nearest neighbors: MAP@R.

    The mean over rows of the sum, for i up to R, of h_i (h_1 + ... + h_i) / i, over R. R counts the
    candidates with the row's label, and h_i is 1 if the i-th nearest neighbor has it. Rows with no other
    candidate of their label are left out of the mean. Of equally near neighbors, those of other labels come
    first.

    Higher is better. The range is [0, 1]. It is undefined if every row is left out, and the fallback is 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        average: "sample" takes the mean over rows, and "cluster" the mean of the labels' means. None gives
            each row's value, and NaN for a row that is left out.

    Source: Musgrave, Belongie and Lim (2020), "A metric learning reality check".

    >>> round(float(map_at_r([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1])), 3)
    0.65
    """
    context = get_context(y_pred)
    results = make_query_statistic(compute_average_precision, "R")(context, metric)
    return average_scores(context, results, average)


@metric(
    "neighbour",
    better="higher",
    bounds=(0, 1),
    fallback=0.0,
    needs=lambda k, temperature, top, **_: [_make_vote_statistic(k, temperature, top)],
    also=("kNN", "kNN@k"),
    check=validate_options,
    differentiable=False,
)
def knn_accuracy(
    X: Features,
    y_pred: Labels,
    *,
    k: int = 20,
    temperature: float | None = 0.07,
    top: int = 1,
    metric: NeighborDistance = "cosine",
    average: QueryAverage = "sample",
    **options: Unpack[NeighborOptions],
) -> Array:
    """The accuracy of a weighted vote among each row's k nearest neighbors, as in DINO.

    Each neighbor gives its label exp(-distance / temperature). A row scores 1 if its own label has a vote,
    and fewer than `top` other labels have as much or more. Of equally near neighbors, those of other labels
    come first.

    Higher is better. The range is [0, 1]. It is undefined if every row is noise, and the fallback is 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        k: the number of neighbors.
        temperature: a lower value gives the nearest neighbors more weight. None gives each neighbor one vote.
        top: the number of highest-voted labels that count as correct. 5 gives the top-5 accuracy.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        average: "sample" takes the mean over rows, and "cluster" the mean of the labels' means. None gives
            each row's value, and NaN for a row that is left out.

    Source: Caron et al. (2021), "Emerging properties in self-supervised vision transformers".

    >>> round(float(knn_accuracy([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1], k=2, metric="l1")), 3)
    0.6
    """
    context = get_context(y_pred)
    results = _make_vote_statistic(k, temperature, top)(context, metric)
    return average_scores(context, results, average, include_all=True)


@metric(
    "neighbour",
    better="lower",
    needs=lambda k, **_: [make_query_statistic(_sum_reciprocal_miss_ranks, int(k), detail="misses")],
    is_retrieval=False,
    check=validate_options,
    differentiable=False,
)
def connectivity_index(
    X: Features,
    y_pred: Labels,
    *,
    k: int = 10,
    metric: NeighborDistance = "euclidean",
    **options: Unpack[NeighborOptions],
) -> Array:
    """How often near neighbors are put in different clusters, the nearest counting most.

    The sum over rows, and over i up to k, of 1 / i where the i-th nearest neighbor has another label. Of
    equally near neighbors, those of other labels come first.

    Lower is better. The range is [0, inf). It is defined for any rows. One cluster scores 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        k: the number of neighbors.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.

    Source: Handl and Knowles (2005), "Exploiting the trade-off: the benefits of multiple objectives in data
    clustering".

    >>> round(float(connectivity_index([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1], k=2)), 3)
    3.0
    """
    context = get_context(y_pred)
    results = make_query_statistic(_sum_reciprocal_miss_ranks, int(k), detail="misses")(context, metric)
    return context.xp.sum(results.scores)
