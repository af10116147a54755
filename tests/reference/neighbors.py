"""The neighbor metrics, from the complete ranking of every query's neighbors."""

import numpy as np

from tests.reference.caching import cache_by_value


def _compute_distances(query, candidates, metric):
    if metric == "cosine":
        norms = [np.linalg.norm(x, axis=-1, keepdims=True) for x in (query, candidates)]
        a, b = (x / np.where(norm > 0, norm, 1) for x, norm in zip((query, candidates), norms, strict=True))
        return np.where((norms[0] * norms[1])[:, 0] > 0, np.sum((a - b) ** 2, axis=1) / 2, 1.0)
    if metric == "inner_product":
        return -np.sum(query * candidates, axis=1)
    if metric == "manhattan":
        return np.abs(query - candidates).sum(axis=1)
    return np.sum((query - candidates) ** 2, axis=1) ** (0.5 if metric == "euclidean" else 1)


@cache_by_value
def _rank_neighbors(X, y, metric, reference, groups):
    """Return each query's (label matches, neighbor labels, distances), nearest neighbor first."""
    if reference is None and groups is None:
        groups = np.arange(len(X))
    candidates, labels, candidate_groups = (*(reference or (X, y)), groups)[:3]
    rankings = []
    for i, query in enumerate(X):
        distances = _compute_distances(query, candidates, metric)
        order = np.lexsort((labels, labels == y[i], [float(f"{x:.12e}") for x in distances.tolist()]))
        if groups is not None:
            order = order[(labels[order] != y[i]) | (candidate_groups[order] != groups[i])]
        rankings.append((labels[order] == y[i], labels[order], distances[order]))
    return rankings


def _average_scores(
    score_query, X, y, metric="euclidean", average="sample", reference=None, groups=None, all_queries=False
):
    """Average `score_query` over the queries that have a neighbor of their label, or over `all_queries`."""
    rankings = _rank_neighbors(X, y, metric, reference, groups)
    scores = np.array([score_query(*x) if all_queries or x[0].any() else np.nan for x in rankings], float)
    if average is None:
        return scores
    is_included, labels = ~np.isnan(scores), y if average == "cluster" else np.zeros(len(y))
    means = [float(scores[is_included & (labels == label)].mean()) for label in set(labels[is_included])]
    return sum(means) / len(means)


def precision_at_k(X, y, k=1, **options):
    return _average_scores(lambda hits, *_: hits[:k].sum() / k, X, y, **options)


def recall_at_k(X, y, k=1, **options):
    return _average_scores(lambda hits, *_: hits[:k].any(), X, y, **options)


def r_precision(X, y, **options):
    return _average_scores(lambda hits, *_: hits[: hits.sum()].mean(), X, y, **options)


def map_at_r(X, y, **options):
    def score_query(hits, *_):
        return sum(hits[: i + 1].mean() for i in range(hits.sum()) if hits[i]) / hits.sum()

    return _average_scores(score_query, X, y, **options)


def mean_average_precision(X, y, k=None, **options):
    def score_query(hits, *_):
        return sum(hits[: i + 1].mean() for i in np.flatnonzero(hits[:k])) / hits.sum()

    return _average_scores(score_query, X, y, **options)


def mean_reciprocal_rank(X, y, k=None, **options):
    return _average_scores(lambda hits, *_: hits[:k].any() / (hits.argmax() + 1), X, y, **options)


def ndcg_at_k(X, y, k=10, **options):
    def compute_gain(hits):
        return np.sum(1 / np.log2(np.flatnonzero(hits[:k]) + 2))

    return _average_scores(
        lambda hits, *_: compute_gain(hits) / compute_gain(np.sort(hits)[::-1]), X, y, **options
    )


def retrieval_recall_at_k(X, y, k=1, **options):
    return _average_scores(lambda hits, *_: hits[:k].sum() / hits.sum(), X, y, **options)


def knn_accuracy(X, y, k=20, temperature=0.07, top=1, metric="cosine", **options):
    def score_query(hits, labels, distances):
        if not hits[:k].any():
            return False
        query_label = labels[hits][0]
        log_weights = (distances[hits][0] - distances[:k]) / (temperature or np.inf)
        votes = {label: np.logaddexp.reduce(log_weights[labels[:k] == label]) for label in set(labels[:k])}
        return sum(vote >= votes[query_label] - 2.0**-46 for vote in votes.values()) <= top

    return _average_scores(score_query, X, y, metric, all_queries=True, **options)


def connectivity_index(X, y, k=10, **options):
    return len(X) * _average_scores(
        lambda hits, *_: np.sum(1 / (np.flatnonzero(~hits[:k]) + 1)), X, y, all_queries=True, **options
    )
