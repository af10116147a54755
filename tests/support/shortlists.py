"""Hard inputs for `find_shortlists`, and its contract checked against brute force."""

import numpy as np
import torch

from xp_cluster_metrics.backends.arrays import to_host
from xp_cluster_metrics.backends.operations.shortlists import find_shortlists

DISTANCES = ["sqeuclidean", "cosine", "inner_product"]


def make_hard_inputs(gallery_count=270, query_count=6, n_features=20):
    """Return, by name, queries, a gallery and whether every query must be certified for k = 3."""
    random = np.random.default_rng(0)
    x = torch.from_numpy(random.normal(size=(gallery_count, n_features)))
    codes = torch.arange(gallery_count) % 4
    outlier, zero_rows = x.clone(), x.clone()
    outlier[-1] *= 1e30
    zero_rows[1::3] = 0
    galleries = {
        "duplicates": (x[codes], False),
        "collapsed": (x[:1].expand(gallery_count, -1), False),
        "near_duplicates": (x[codes] + 1e-9 * x, False),
        "tight_clusters": ((x[codes] + 1e-4 * x).float(), True),
        "offset": ((x + 1e4).float(), True),
        "large_offset": (x + 1e11, False),
        "tiny": ((x * 1e-30).float(), True),
        "huge": ((x * 1e30).float(), True),
        "mixed_scales": (x * torch.logspace(-20, 20, gallery_count, dtype=x.dtype)[:, None], False),
        "outlier": (outlier.float(), True),
        "zero_rows": (zero_rows.float(), False),
        "float16": (x.half(), True),
        "bfloat16": (x.bfloat16(), True),
        "uint8": ((20 * x + 128).to(torch.uint8), True),
        "strided": (x.float().T.contiguous().T[:, 1::2], True),
    }
    return {name: (gallery[:query_count], gallery, flag) for name, (gallery, flag) in galleries.items()}


def compute_expected_distances(queries, gallery, distance):
    a, b = (np.asarray(to_host(x), np.longdouble) for x in (queries, gallery))
    if distance == "inner_product":
        return -(a @ b.T)
    if distance == "sqeuclidean":
        return ((a[:, None] - b) ** 2).sum(2)
    a_norms, b_norms = (np.sqrt((x * x).sum(1, keepdims=True)) for x in (a, b))
    a, b = a / np.where(a_norms == 0, 1, a_norms), b / np.where(b_norms == 0, 1, b_norms)
    return np.where((a_norms == 0) | (b_norms.T == 0), 1, ((a[:, None] - b) ** 2).sum(2) / 2)


def check_shortlists(backend, queries, gallery, k, distance):
    """Assert the contract, and return the mask of the certified queries."""
    with backend.enter_compute_context():
        distances, indices, bounds = map(to_host, find_shortlists(backend, queries, gallery, k, distance))
    expected = compute_expected_distances(queries, gallery, distance)
    (query_count, gallery_count), count = expected.shape, indices.shape[1]
    assert distances.shape == indices.shape == (query_count, count) and bounds.shape == (query_count,)
    assert min(k + 1, gallery_count) <= count <= gallery_count
    assert (indices >= 0).all() and (np.diff(np.sort(indices)) > 0).all()
    assert (np.lexsort((indices, distances)) == np.arange(count)).all()

    listed, eps = np.take_along_axis(expected, indices, 1), 32 * backend.eps
    tolerances = eps * np.abs(listed)
    if distance == "cosine":
        tolerances += eps * np.sqrt(listed) + eps**2
    elif distance == "inner_product":
        a, b = (np.abs(np.asarray(to_host(x), np.longdouble)) for x in (queries, gallery))
        tolerances = eps * np.take_along_axis(a @ b.T, indices, 1)
    assert (np.abs(distances - listed) <= tolerances).all()

    np.put_along_axis(expected, indices, np.inf, 1)
    assert (bounds <= expected.min(1)).all()
    assert count < gallery_count or np.isposinf(bounds).all()
    return distances[:, min(k, count) - 1] < bounds
