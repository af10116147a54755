"""Candidate clusterings for the tests of `compare` and its plots."""

from sklearn.cluster import KMeans


def make_kmeans_candidates(X):
    """Return the k-means labels of `X` for 1 to 9 clusters, by cluster count."""
    return {k: KMeans(k, n_init=3, random_state=0).fit_predict(X) for k in range(1, 10)}
