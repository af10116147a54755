"""`nearest_neighbors`: exact distances, ties by index, and the caller's array library."""

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import xp_cluster_metrics as xcm
from tests.support.helpers import make_blobs
from xp_cluster_metrics.backends.arrays import to_host

X = make_blobs(150, 20, 3)[0].astype(np.float32)
INPUTS = {"large offset": X + 1000, "grid": np.round(X[:, :3]), "copies": X[np.arange(150) % 2]}


def assert_neighbors_match(result, queries, gallery, metric, tolerance=1e-9):
    queries, candidates = queries.astype(float), (queries if gallery is None else gallery).astype(float)
    if metric == "inner_product":
        distances = -np.sum(queries[:, None] * candidates, axis=2)
    else:
        distances = cdist(queries, candidates, metric)
    if gallery is None:
        np.fill_diagonal(distances, np.inf)
    expected = np.argsort(distances, axis=1, stable=True)[:, : result.indices.shape[1]]
    np.testing.assert_array_equal(to_host(result.indices), expected)
    np.testing.assert_allclose(
        to_host(result.distances), np.take_along_axis(distances, expected, 1), tolerance
    )


@pytest.mark.parametrize("case", INPUTS)
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock", "inner_product"])
@pytest.mark.parametrize(("k", "working_memory"), [(5, None), (70, 2**18)])
def test_neighbors_are_exact_and_ties_are_broken_by_index(case, metric, k, working_memory):
    data = INPUTS[case]
    for queries, gallery in ((data, None), (data[:40], data[20:])):
        with xcm.config(working_memory=working_memory):
            result = xcm.nearest_neighbors(queries, k, reference=gallery, metric=metric)
        assert_neighbors_match(result, queries, gallery, metric)


def test_results_are_in_the_library_of_the_queries(backend):
    data = INPUTS["grid"]
    queries = backend.to_array(data[:40])
    result = xcm.nearest_neighbors(queries, 4, reference=data)
    assert all(type(x) is type(queries) and x.device == queries.device for x in result)
    assert_neighbors_match(result, data[:40], data, "euclidean", 1e-6)


def test_sparse_and_precomputed():
    assert_neighbors_match(
        xcm.nearest_neighbors(scipy.sparse.csr_array(X), 3, metric="cosine"), X, None, "cosine"
    )
    data = INPUTS["grid"]
    assert_neighbors_match(
        xcm.nearest_neighbors(cdist(data, data), 3, metric="precomputed"), data, None, "euclidean"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 150}, "k=150.*149"),
        ({"k": None}, "positive integer"),
        ({"metric": "dot"}, "inner_product"),
        ({"reference": X[:, :2]}, "2 columns"),
        ({"reference": X * np.nan}, "reference.*NaN"),
        ({"reference": (X, np.arange(150))}, "without labels"),
        ({"reference": X, "metric": "precomputed"}, "precomputed"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        xcm.nearest_neighbors(X, **{"k": 1} | options)
