"""The drop-in functions follow scikit-learn's keywords, configuration and return types."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
import sklearn.metrics.cluster as reference
import torch

import xp_cluster_metrics as xcm
from tests.support.helpers import corrupt_labels, make_blobs, measure_peak_mib
from xp_cluster_metrics import sklearn as drop_in

X, Y_PRED = make_blobs(80, 3, 4)
Y_TRUE = corrupt_labels(Y_PRED)
parametrize_silhouette_functions = pytest.mark.parametrize("name", ["silhouette_score", "silhouette_samples"])


@parametrize_silhouette_functions
@pytest.mark.filterwarnings("ignore:Could not adhere to working_memory")
@pytest.mark.parametrize(
    "keywords",
    [
        *({"working_memory": working_memory} for working_memory in (None, 0, 0.01, np.int64(3), 4096)),
        {"squared": True, "n_jobs": 1},
        {"squared": True, "metric": "l2"},
        {"squared": False},
    ],
    ids=str,
)
def test_silhouette_keywords(name, keywords):
    expected = getattr(reference, name)(X, Y_PRED, **keywords)
    assert getattr(drop_in, name)(X, Y_PRED, **keywords) == pytest.approx(expected)


@parametrize_silhouette_functions
def test_invalid_silhouette_keywords_raise(name):
    for working_memory in (-1, np.nan, np.inf, "1"):
        with pytest.raises(ValueError, match="working_memory"):
            getattr(drop_in, name)(X, Y_PRED, working_memory=working_memory)
    with pytest.raises(TypeError, match="squared"):
        getattr(drop_in, name)(X, Y_PRED, metric="cosine", squared=True)


@parametrize_silhouette_functions
def test_working_memory_limits_the_peak_in_mib(name):
    features, labels = make_blobs(2000, 40, 4)

    def measure_peak(**keywords):
        with xcm.config(kernels="portable"):
            return measure_peak_mib(lambda: getattr(drop_in, name)(features, labels, **keywords))

    limit_mib = measure_peak() / 2
    assert measure_peak(working_memory=2) < limit_mib < measure_peak(working_memory=512)
    with sklearn.config_context(working_memory=2):
        assert measure_peak() < limit_mib < measure_peak(working_memory=512)
    with xcm.config(working_memory=2**21):
        assert measure_peak() < limit_mib


@pytest.mark.parametrize("interface", ["spmatrix", "sparray"])
@pytest.mark.parametrize("labelings", [(Y_TRUE, Y_PRED), ([], [])], ids=["labels", "empty"])
@pytest.mark.parametrize("dtype", [np.int64, None])
def test_sparse_interface(interface, labelings, dtype):
    with sklearn.config_context(sparse_interface=interface):
        actual = drop_in.contingency_matrix(*labelings, sparse=True, dtype=dtype)
        expected = reference.contingency_matrix(*labelings, sparse=True, dtype=dtype)
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual.toarray(), expected.toarray(), strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.float32, float])
@pytest.mark.parametrize("eps", [None, 1, 0.25])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_eps_promotes_the_dtype_as_in_numpy(dtype, eps, convert):
    actual = drop_in.contingency_matrix(convert(Y_TRUE), convert(Y_PRED), eps=eps, dtype=dtype)
    expected = reference.contingency_matrix(Y_TRUE, Y_PRED, eps=eps, dtype=dtype)
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


@pytest.mark.parametrize("eps", [-1, np.nan, "1"])
def test_invalid_eps_raises(eps):
    with pytest.raises(ValueError, match="eps"):
        drop_in.contingency_matrix(Y_TRUE, Y_PRED, eps=eps)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_categoricals_are_sorted_by_value(library):
    categories = ["low", "medium", "high"]
    values = [categories[code] for code in Y_TRUE]
    if library == "pandas":
        labels = pd.Series(pd.Categorical(values, categories))
    else:
        labels = pl.Series(values, dtype=pl.Enum(categories))
    assert (
        drop_in.contingency_matrix(labels, Y_PRED).tolist()
        == reference.contingency_matrix(labels, Y_PRED).tolist()
    )


def test_empty_ranges():
    assert drop_in.rand_score(range(0), range(0)) == reference.rand_score(range(0), range(0))
