"""Label-free metrics. Like every reference they take the labels, which they don't read."""

import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import entr, logsumexp


def effective_rank(X, _=None, center=False):
    if center:
        X = X - X[0]  # exact for a large common offset
        X = X - X.mean(axis=0)
    singular_values = np.linalg.svd(X, compute_uv=False)
    return np.exp(entr(singular_values / singular_values.sum()).sum())


def uniformity(X, _=None, t=2):
    exponents = -t * pdist(X / np.linalg.norm(X, axis=1, keepdims=True), "sqeuclidean")
    if exponents.min() > -1:
        return np.log1p(np.expm1(exponents).mean())
    return logsumexp(exponents) - np.log(len(exponents))
