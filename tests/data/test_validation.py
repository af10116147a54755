"""Conversion and validation of masked arrays, vector columns, non-array objects and large integers."""

from decimal import Decimal
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.support.entry_points import ARRAY_FUNCTIONS, CHI_ENTRY_POINTS
from tests.support.helpers import corrupt_labels, make_blobs

X, Y_PRED = make_blobs(60, 3, 4, separation=3)
Y_TRUE = corrupt_labels(Y_PRED)
ENTRY_POINTS = CHI_ENTRY_POINTS | ARRAY_FUNCTIONS


def mask_one_entry(values):
    return np.ma.array(values, mask=np.arange(values.size).reshape(values.shape) == values.size - 2)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("sequence_type", [list, tuple])
def test_masked_entry_in_a_sequence_of_rows_raises(entry_point, sequence_type):
    for features in (mask_one_entry(X), [*X[:-1].tolist(), mask_one_entry(X)[-1]]):
        with pytest.raises(ValueError, match="mask"):
            ENTRY_POINTS[entry_point](sequence_type(features), Y_PRED)


def test_masked_entry_in_labels_weights_or_contingency_raises():
    column = list(mask_one_entry(Y_PRED[:, None]))
    for invalid_call in (
        partial(xcm.adjusted_rand_score, Y_TRUE, column),
        partial(xcm.adjusted_rand_score, column, Y_PRED),
        partial(xcm.calinski_harabasz_index, X, Y_PRED, sample_weight=column),
        partial(xcm.adjusted_rand_score, contingency=list(mask_one_entry(np.array([[5, 1], [2, 7]])))),
    ):
        with pytest.raises(ValueError, match="mask"):
            invalid_call()


def test_masked_arrays_without_masked_entries_are_accepted():
    actual = xcm.calinski_harabasz_index(list(np.ma.array(X, mask=False)), Y_PRED)
    assert actual == pytest.approx(compute_reference("calinski_harabasz_index", X, Y_PRED))


class AnnotatedMatrix:
    """Mimics AnnData: it has a shape but no dtype, and indexing it returns another `AnnotatedMatrix`."""

    def __init__(self, accessed_indices, row_count=60):
        self.accessed_indices, self.shape, self.X = accessed_indices, (row_count, 3), X[:row_count]

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError(index)
        self.accessed_indices.append(index)
        return AnnotatedMatrix(self.accessed_indices, 1)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("argument", ["X", "y_pred"])
def test_annotated_matrix_raises_without_being_iterated(entry_point, argument):
    accessed_indices = []
    with pytest.raises((TypeError, ValueError)):
        ENTRY_POINTS[entry_point](
            *(
                (AnnotatedMatrix(accessed_indices), Y_PRED)
                if argument == "X"
                else (X, AnnotatedMatrix(accessed_indices))
            )
        )
    assert len(accessed_indices) < 5


def test_boolean_n_clusters_raises():
    with pytest.raises(ValueError, match="positive integer"):
        xcm.mean_squared_error_index(X, Y_PRED * 0, n_clusters=True)


@pytest.mark.parametrize(
    "make_column",
    [
        lambda X: pd.Series(list(X)),
        lambda X: pd.Series(X.tolist()),
        lambda X: pd.Series(list(torch.tensor(X))),
        lambda X: pd.DataFrame({"embedding": list(X)}),
        lambda X: pl.Series(X.tolist()),
        lambda X: pl.Series(X),
        lambda X: pl.DataFrame({"embedding": X.tolist()}),
        lambda X: pl.DataFrame({"embedding": pl.Series(X)}),
    ],
)
def test_a_column_of_vectors_is_a_feature_matrix(make_column):
    assert float(xcm.davies_bouldin_index(make_column(X), Y_PRED)) == xcm.davies_bouldin_index(X, Y_PRED)


@pytest.mark.parametrize("vectors", [[[1.0, 2.0], None, [3.0, 4.0]], [[1.0, 2.0], [1.0], [3.0, 4.0]]])
@pytest.mark.parametrize("library", [pd, pl])
def test_missing_or_short_vector_raises(library, vectors):
    with pytest.raises(ValueError, match="missing or differ in length"):
        xcm.mean_squared_error_index(library.Series(vectors), [0, 0, 1])


LARGE_INTEGERS = np.array([[0], [1], [40], [41]]) + 2**60


@pytest.mark.parametrize(
    "features",
    [
        LARGE_INTEGERS,
        -LARGE_INTEGERS,
        LARGE_INTEGERS.astype(np.uint64),
        torch.tensor(LARGE_INTEGERS),
        da.from_array(LARGE_INTEGERS),
        [[value + 2**70] for value in range(4)],
        [[value, 0.5] for value in LARGE_INTEGERS[:, 0].tolist()],
        pd.Series([[value, 0.5] for value in LARGE_INTEGERS[:, 0].tolist()]),
        [[Decimal(value)] for value in LARGE_INTEGERS[:, 0].tolist()],
        pd.DataFrame({"a": LARGE_INTEGERS[:, 0], "b": 0.5}),
        pd.DataFrame({"a": LARGE_INTEGERS[:, 0]}, dtype="Int64"),
        pl.DataFrame({"a": LARGE_INTEGERS[:, 0], "b": [0.5] * 4}),
    ],
)
def test_integers_that_float64_would_round_raise(features):
    with pytest.raises(ValueError, match=r"above 2\*\*53"):
        xcm.mean_squared_error_index(features, [0, 0, 1, 1])


def test_large_integers_are_accepted_if_exact_or_dropped():
    assert xcm.mean_squared_error_index(np.array([[0], [2], [4], [6]]) << 60, [0, 0, 1, 1]) == 2.0**120
    assert xcm.mean_squared_error_index([[0], [2], [2**63 - 1]], [0, 0, -1], noise_label=-1) == 1


def test_counts_beyond_int64_do_not_wrap():
    table = np.array([[3, 1], [1, 3]]) * 2**61
    assert xcm.purity_score(contingency=table) == 0.75
    labels = {"y_true": [0, 0, 1, 1], "y_pred": [0, 1, 0, 1]}
    assert xcm.purity_score(**labels, sample_weight=table.ravel()) == 0.75
    accumulator = xcm.Accumulator("PuS")
    for _ in range(16):
        accumulator.update(**labels, sample_weight=table.ravel() // 8)
    assert accumulator.compute()["PuS"] == 0.75
