"""Metrics of the ranks at which a query's relevant candidates are retrieved, as in information retrieval."""

from typing import Any, Unpack

from ..backends import Backend
from ..backends.arrays import Array
from ..data.validation import as_count
from ..declaration import get_context, metric
from ..options import Features, Labels, NeighborDistance, NeighborOptions, QueryAverage
from ..statistics.neighbors.schedule import Cutoff
from ..statistics.neighbors.scores import make_query_statistic
from ..statistics.neighbors.search import Neighbors
from ..statistics.statistic import Statistic
from .neighbors import (
    average_scores,
    compute_average_precision,
    compute_recall,
    select_hits,
    validate_options,
)


def _validate_optional_k(k: int | None, **_: Any) -> None:
    as_count(k, "k")


def _make_average_precision_statistic(k: int | None) -> Statistic:
    return make_query_statistic(compute_average_precision, "last_hit" if k is None else int(k))


def _compute_reciprocal_rank(backend: Backend, neighbors: Neighbors, cutoff: Cutoff) -> Array:
    hits, ranks = select_hits(backend, neighbors, cutoff)
    return backend.xp.max(hits / ranks, axis=1)


def _make_reciprocal_rank_statistic(k: int | None) -> Statistic:
    return make_query_statistic(_compute_reciprocal_rank, "first_hit" if k is None else int(k))


def _compute_ndcg(backend: Backend, neighbors: Neighbors, k: int) -> Array:
    xp, (hits, ranks) = backend.xp, select_hits(backend, neighbors, k)
    gains = xp.sum(hits / xp.log2(ranks + 1), axis=1)
    discounts = 1 / xp.log2(backend.astype(backend.arange(2, k + 2)))
    ideal_hit_counts = xp.where(neighbors.relevant_counts < k, neighbors.relevant_counts, k)
    ideal_gains = backend.take(xp.cumulative_sum(discounts, include_initial=True), ideal_hit_counts)
    # Rounding can make the ratio exceed 1.
    return backend.clip(gains / backend.replace_zeros_with_one(ideal_gains), 0.0, 1.0)


@metric(
    "neighbour",
    better="higher",
    bounds=(0, 1),
    fallback=0.0,
    needs=lambda k, **_: [_make_average_precision_statistic(k)],
    also=("mAP", "mAP@k"),
    check=_validate_optional_k,
    differentiable=False,
)
def mean_average_precision(
    X: Features,
    y_pred: Labels,
    *,
    k: int | None = None,
    metric: NeighborDistance = "euclidean",
    average: QueryAverage = "sample",
    **options: Unpack[NeighborOptions],
) -> Array:
    """Mean average precision over the whole ranking, or over its first k entries: mAP, or mAP@k.

    The mean over rows of the sum of h_i (h_1 + ... + h_i) / i, over R. R counts the candidates with the row's
    label, and h_i is 1 if the i-th nearest neighbor has it. The divisor is R for any k, as in pytrec_eval.
    `map_at_r` stops at rank R, and is another number. Rows with no other candidate of their label are left
    out of the mean. Of equally near neighbors, those of other labels come first.

    Higher is better. The range is [0, 1]. It is undefined if every row is left out, and the fallback is 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        k: the last rank in the sum, or None for the whole ranking.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        average: "sample" takes the mean over rows, and "cluster" the mean of the labels' means. None gives
            each row's value, and NaN for a row that is left out.

    Source: Manning, Raghavan and Schütze (2008), "Introduction to information retrieval".

    >>> round(float(mean_average_precision([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1])), 3)
    0.767
    """
    context = get_context(y_pred)
    return average_scores(context, _make_average_precision_statistic(k)(context, metric), average)


@metric(
    "neighbour",
    better="higher",
    bounds=(0, 1),
    fallback=0.0,
    needs=lambda k, **_: [_make_reciprocal_rank_statistic(k)],
    also=("MRR", "MRR@k"),
    check=_validate_optional_k,
    differentiable=False,
)
def mean_reciprocal_rank(
    X: Features,
    y_pred: Labels,
    *,
    k: int | None = None,
    metric: NeighborDistance = "euclidean",
    average: QueryAverage = "sample",
    **options: Unpack[NeighborOptions],
) -> Array:
    """The mean of 1 / the rank of the nearest neighbor that has the row's label: MRR, or MRR@k.

    A row scores 0 if that rank is above k. Rows with no other candidate of their label are left out of the
    mean. Of equally near neighbors, those of other labels come first.

    Higher is better. The range is [0, 1]. It is undefined if every row is left out, and the fallback is 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        k: the last rank that counts, or None for the whole ranking.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        average: "sample" takes the mean over rows, and "cluster" the mean of the labels' means. None gives
            each row's value, and NaN for a row that is left out.

    Source: Voorhees (1999), "The TREC-8 question answering track report".

    >>> round(float(mean_reciprocal_rank([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1])), 3)
    0.75
    """
    context = get_context(y_pred)
    return average_scores(context, _make_reciprocal_rank_statistic(k)(context, metric), average)


@metric(
    "neighbour",
    better="higher",
    bounds=(0, 1),
    fallback=0.0,
    needs=lambda k, **_: [make_query_statistic(_compute_ndcg, int(k))],
    also=("nDCG", "nDCG@k"),
    check=validate_options,
    differentiable=False,
)
def ndcg_at_k(
    X: Features,
    y_pred: Labels,
    *,
    k: int = 10,
    metric: NeighborDistance = "euclidean",
    average: QueryAverage = "sample",
    **options: Unpack[NeighborOptions],
) -> Array:
    """Normalized discounted cumulative gain of a row's k nearest neighbors: nDCG@k.

    The mean over rows of the sum, for i up to k, of h_i / log2(i + 1), over the same sum for the best
    possible ranking. h_i is 1 if the i-th nearest neighbor has the row's label. Rows with no other candidate
    of their label are left out of the mean. Of equally near neighbors, those of other labels come first.

    Higher is better. The range is [0, 1]. It is undefined if every row is left out, and the fallback is 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        k: the number of neighbors.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        average: "sample" takes the mean over rows, and "cluster" the mean of the labels' means. None gives
            each row's value, and NaN for a row that is left out.

    Source: Järvelin and Kekäläinen (2002), "Cumulated gain-based evaluation of IR techniques".

    >>> round(float(ndcg_at_k([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1], k=2)), 3)
    0.677
    """
    context = get_context(y_pred)
    return average_scores(context, make_query_statistic(_compute_ndcg, int(k))(context, metric), average)


@metric(
    "neighbour",
    better="higher",
    bounds=(0, 1),
    fallback=0.0,
    needs=lambda k, **_: [make_query_statistic(compute_recall, int(k))],
    also=("retrieval_recall@k",),
    check=validate_options,
    differentiable=False,
)
def retrieval_recall_at_k(
    X: Features,
    y_pred: Labels,
    *,
    k: int = 1,
    metric: NeighborDistance = "euclidean",
    average: QueryAverage = "sample",
    **options: Unpack[NeighborOptions],
) -> Array:
    """The fraction of the candidates with a row's label that are among its k nearest neighbors.

    The mean over rows of (h_1 + ... + h_k) / R. R counts the candidates with the row's label, and h_i is 1 if
    the i-th nearest neighbor has it. MTEB and torchmetrics call this recall; `recall_at_k` is their hit rate.
    Rows with no other candidate of their label are left out of the mean. Of equally near neighbors, those of
    other labels come first.

    Higher is better. The range is [0, 1]. It is undefined if every row is left out, and the fallback is 0.

    Args:
        X: the data, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        y_pred: each row's class or cluster.
        k: the number of neighbors.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        average: "sample" takes the mean over rows, and "cluster" the mean of the labels' means. None gives
            each row's value, and NaN for a row that is left out.

    Source: Manning, Raghavan and Schütze (2008), "Introduction to information retrieval".

    >>> round(float(retrieval_recall_at_k([[0], [1], [3], [4], [9]], [0, 0, 0, 1, 1], k=2)), 3)
    0.7
    """
    context = get_context(y_pred)
    return average_scores(context, make_query_statistic(compute_recall, int(k))(context, metric), average)
