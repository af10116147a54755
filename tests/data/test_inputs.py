"""The supported types, dtypes and memory layouts of inputs, and the error message for each invalid input."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch

import xp_cluster_metrics as xcm
from tests.support.helpers import compute_score_or_none, list_metric_names, make_blobs, to_floats
from xp_cluster_metrics.backends import get_backend, select_compute_backend

X, Y_PRED = make_blobs(60, 3, 3)
X = X.round(2)
METRIC_NAMES = ["CHI", "DBI", "DRI", "SI", "ARS"]
EXPECTED_SCORES = xcm.evaluate(X, Y_PRED, Y_PRED // 2, metrics=METRIC_NAMES)
STRING_LABELS = np.array(["ant", "bee", "cow"])[Y_PRED]


def copy_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kernels", ["portable", "numba"])
@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        copy_read_only,
        np.matrix,
        np.ma.array,
        pd.DataFrame,
        pl.DataFrame,
        scipy.sparse.coo_matrix,
        lambda x: x.astype(">f8"),
        lambda x: x.astype(object),
        lambda x: x.astype(np.longdouble),
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.repeat(2, 1)[:, ::2],
        lambda x: pd.DataFrame(x).astype("Float64"),
        lambda x: torch.tensor(x.T.copy()).T,
        lambda x: torch.nn.Parameter(torch.tensor(x)),
    ],
)
def test_supported_feature_types(convert, kernels):
    with xcm.config(kernels=kernels):
        assert to_floats(
            xcm.evaluate(convert(X), Y_PRED, Y_PRED // 2, metrics=METRIC_NAMES)
        ) == pytest.approx(EXPECTED_SCORES, rel=1e-12)


@pytest.mark.parametrize(
    "labels",
    [
        Y_PRED.tolist(),
        Y_PRED[:, None],
        Y_PRED * 1e3 - 5,
        (Y_PRED * 127 - 128).astype(np.int8),
        Y_PRED.astype(np.uint64) + np.uint64(2**64 - 3),
        np.array([-(2**63), 0, 2**63 - 1])[Y_PRED],
        [[-1, 2**63, 2**63 + 1][label] for label in Y_PRED],
        Y_PRED * 1e300,
        Y_PRED.astype("datetime64[D]"),
        STRING_LABELS,
        STRING_LABELS.tolist(),
        STRING_LABELS.astype("S"),
        STRING_LABELS.astype("T"),
        pd.Series(STRING_LABELS, index=np.arange(60)[::-1]),
        pd.Categorical(STRING_LABELS, ["cow", "unused", "ant", "bee"]),
        pd.Series(Y_PRED, dtype="Int64"),
        pd.DataFrame({"label": Y_PRED}),
        pl.Series(STRING_LABELS).cast(pl.Categorical),
        torch.tensor(Y_PRED, dtype=torch.uint16),
        torch.tensor(Y_PRED, dtype=torch.bfloat16),
    ],
)
def test_supported_label_types(labels):
    assert to_floats(xcm.evaluate(X, labels, Y_PRED // 2, metrics=METRIC_NAMES)) == pytest.approx(
        EXPECTED_SCORES, rel=1e-12
    )


def test_inputs_are_not_modified():
    features, labels, weights = X.copy(), Y_PRED.copy(), np.ones(60)
    options = {"sample_weight": weights, "finite_value": 0, "n_clusters": int(Y_PRED.max()) + 1}
    xcm.evaluate(
        features, labels, labels, metrics=list_metric_names("centroid", "pairwise", "external"), **options
    )
    xcm.evaluate(features, labels, metrics=list_metric_names("neighbour"))
    assert (features == X).all() and (labels == Y_PRED).all() and (weights == 1).all()


@pytest.mark.parametrize("name", ["MSEI", "DRI", "SI", "DBCVI", "c_index"])
@pytest.mark.parametrize(
    ("features", "labels", "options", "message"),
    [
        (np.where(X[9, 1] == X, np.nan, X), Y_PRED, {}, "X contains NaN"),
        (np.where(X[9, 1] == X, -np.inf, X).astype(np.float32), Y_PRED, {}, "X contains NaN or infinity"),
        (np.ma.masked_greater(X, 1), Y_PRED, {}, "masked"),
        (pd.DataFrame(X).assign(city="Oslo"), Y_PRED, {}, "column 'city'"),
        (pd.DataFrame(X).assign(code="12"), Y_PRED, {}, "column 'code'"),
        (pl.DataFrame(X).with_columns(day=pl.date(2020, 1, 1)), Y_PRED, {}, "column 'day'"),
        (pd.DataFrame(X).astype("Float64").mask(X > 1), Y_PRED, {}, "missing|NaN"),
        (X.astype(str), Y_PRED, {}, "real numbers"),
        (X * 1j, Y_PRED, {}, "real numbers"),
        ([[1, 2], [3]], [0, 1], {}, "could not be read"),
        (X[:, 0], Y_PRED, {}, "reshape"),
        (X[:, :0], Y_PRED, {}, "no columns"),
        (X[:0], Y_PRED[:0], {}, "no rows"),
        (None, Y_PRED, {}, "X is required"),
        (X, Y_PRED[1:], {}, "59 entries for 60 rows"),
        (X, np.eye(3)[Y_PRED], {}, "argmax"),
        (X, Y_PRED / 2, {}, "fractional"),
        (X, np.where(Y_PRED, Y_PRED, np.nan), {}, "missing"),
        (X, [None, *STRING_LABELS[1:]], {}, "missing"),
        (X, [np.nan, *STRING_LABELS[1:]], {}, "missing"),
        (X, pd.array([pd.NA, *STRING_LABELS[1:]], "string"), {}, "missing"),
        (X, [1, "1"] * 30, {}, "mixes labels"),
        (X, Y_PRED, {"n_clusters": 2}, "label 2, outside"),
        (X, Y_PRED - 2, {"n_clusters": 3}, "label -2, outside"),
        (X, STRING_LABELS, {"n_clusters": 3}, "label 'ant', outside"),
        (X, Y_PRED, {"n_clusters": 2.5}, "positive integer"),
        (X, STRING_LABELS, {"noise_label": -1}, "can't match"),
        (X, Y_PRED, {"noise_label": [-1]}, "one label"),
        (X, Y_PRED, {"sample_weight": Y_PRED - 1}, "negative"),
        (X, Y_PRED, {"sample_weight": Y_PRED * 0}, "no rows"),
        (X, Y_PRED, {"sample_weight": [1]}, "sample_weight has 1 entries"),
        (X, Y_PRED, {"n_cluster": 3}, "Did you mean 'n_clusters'"),
        (X, Y_PRED, {"finite_value": "0"}, "must be a number"),
    ],
)
def test_errors_name_the_cause(name, features, labels, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compute_score_or_none(name, features, labels, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["chii"]}, "Did you mean 'CHI'"),
        ({"metrics": []}, "empty"),
        ({"metrics": ["ARS"]}, "y_true is None"),
        ({"metrics": ["CHI"], "metric": "cosine"}, "no option 'metric'"),
        ({"metrics": {"SI": {"metric": "chebyshev"}}}, "metric must be one of"),
        ({"metrics": {"DI": {"metric": "cosine", "use_modified": True}}}, "centroids"),
    ],
)
def test_invalid_metric_requests_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xcm.evaluate(X, Y_PRED, **options)


@pytest.mark.parametrize("settings", [{"kernels": "cuda"}, {"working_memory": 0}, {"working_memory": "1GB"}])
def test_invalid_settings_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))), xcm.config(**settings):
        pass


@pytest.mark.parametrize("kernels", ["portable", "numba"])
def test_every_float16_value_is_read_exactly(kernels):
    X = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, 16)
    with xcm.config(kernels=kernels):
        view = select_compute_backend(get_backend(X), X, 0).view_features(X)
    np.testing.assert_array_equal(view[:, ::-1], X.astype(np.float32)[:, ::-1], strict=True)


@pytest.mark.parametrize("kernels", ["portable", "numba"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_column_major_features(kernels, dtype):
    features, labels = make_blobs(4200, 19, 5)
    features, metrics = features.astype(dtype), ["CHI", "DBI", "LDRI"]
    with xcm.config(kernels=kernels):
        actual = xcm.evaluate(np.asfortranarray(features), labels, metrics=metrics)
    assert actual == pytest.approx(xcm.evaluate(features, labels, metrics=metrics), rel=1e-6)
