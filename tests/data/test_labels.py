"""Encoding of categorical labels and of labels that are Python objects."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn.metrics
import torch

import xp_cluster_metrics as xcm
from tests.support.helpers import compute_score_or_none, corrupt_labels, make_blobs
from xp_cluster_metrics.backends.arrays import to_host

X, Y_PRED = make_blobs(60, 3, 4, separation=3)
Y_TRUE = corrupt_labels(Y_PRED)


CLUSTER_NAMES, CLASS_NAMES = ["9", "10", "two", "1"], ["low", "medium", "high"]
CATEGORICALS = {
    "Categorical": lambda labels, categories: pd.Categorical(labels, categories=categories),
    "Series": lambda labels, categories: pd.Series(
        pd.Categorical(labels, categories=categories, ordered=True)
    ),
    "Index": lambda labels, categories: pd.CategoricalIndex(labels, categories=categories),
    "frame": lambda labels, categories: pd.DataFrame(
        {"label": pd.Categorical(labels, categories=categories)}
    ),
    "Enum": lambda labels, categories: pl.Series(labels, dtype=pl.Enum(categories)),
}


def make_categorical(kind, codes, categories):
    """Return the labels `categories[codes]` in a categorical type that also has an unused category."""
    return CATEGORICALS[kind]([categories[i] for i in codes], [categories[0], "unused", *categories[1:]])


def compute_centroids(codes):
    return np.array([X[code == Y_PRED].mean(axis=0) for code in codes])


@pytest.mark.parametrize("kind", CATEGORICALS)
def test_centroids_are_in_category_order(kind):
    labels = make_categorical(kind, Y_PRED, CLUSTER_NAMES)
    assert xcm.centroids(X, labels) == pytest.approx(compute_centroids(range(4)))
    assert xcm.centroids(X, labels, noise_label="10") == pytest.approx(compute_centroids([0, 2, 3]))
    assert xcm.centroids(X, labels, sample_weight=Y_PRED != 2) == pytest.approx(compute_centroids([0, 1, 3]))
    assert xcm.centroids(da.from_array(X, 25), labels) == pytest.approx(compute_centroids(range(4)))


def test_centroids_are_in_category_order_on_every_backend(backend):
    actual = xcm.centroids(backend.to_array(X), make_categorical("Series", Y_PRED, CLUSTER_NAMES))
    assert to_host(actual) == pytest.approx(compute_centroids(range(4)), abs=1e-5)


@pytest.mark.parametrize("kind", CATEGORICALS)
def test_contingency_matrix_is_in_category_order(kind):
    y_true = make_categorical(kind, Y_TRUE, CLASS_NAMES)
    y_pred = make_categorical(kind, Y_PRED, CLUSTER_NAMES)
    expected = sklearn.metrics.cluster.contingency_matrix(Y_TRUE, Y_PRED).tolist()
    assert xcm.contingency_matrix(y_true, y_pred).tolist() == expected
    assert xcm.contingency_matrix(y_true, Y_PRED, sparse=True).toarray().tolist() == expected


@pytest.mark.parametrize("kind", CATEGORICALS)
def test_matching_and_report_are_in_category_order(kind):
    y_true = make_categorical(kind, Y_TRUE, CLASS_NAMES)
    y_pred = make_categorical(kind, Y_PRED, CLUSTER_NAMES)
    expected_matching = [
        (CLUSTER_NAMES[k], CLASS_NAMES[c]) for k, c in xcm.best_matching(Y_TRUE, Y_PRED).items()
    ]
    assert list(xcm.best_matching(y_true, y_pred).items()) == expected_matching
    report = xcm.cluster_report(X, y_pred, y_true)
    code_report = xcm.cluster_report(X, Y_PRED, Y_TRUE)
    assert report.labels == CLUSTER_NAMES
    assert list(report["spread"].values()) == pytest.approx(list(code_report["spread"].values()))
    assert list(report["nearest"].values()) == [CLUSTER_NAMES[k] for k in code_report["nearest"].values()]
    assert list(report["class"].values()) == [CLASS_NAMES[c] for c in code_report["class"].values()]


def test_integer_categories_keep_their_order():
    categories = [3, 0, 2, 1]
    labels = pd.Categorical(Y_PRED, categories=categories)
    assert xcm.centroids(X, labels) == pytest.approx(compute_centroids(categories))
    assert xcm.centroids(X, labels, noise_label=0) == pytest.approx(compute_centroids([3, 2, 1]))
    # With n_clusters, row k is the centroid of label k.
    assert xcm.centroids(X, labels, n_clusters=4) == pytest.approx(compute_centroids(range(4)))


@pytest.mark.parametrize("kind", CATEGORICALS)
def test_missing_category_raises(kind):
    with pytest.raises((ValueError, TypeError), match="missing"):
        xcm.centroids(X, CATEGORICALS[kind]([None, *(CLUSTER_NAMES[i] for i in Y_PRED[1:])], CLUSTER_NAMES))


def test_unused_category_is_not_a_label():
    labels = pd.Categorical(Y_PRED, [0, 7, 1, 2, 3])
    assert compute_score_or_none("CHI", X, labels, n_clusters=4) == pytest.approx(
        compute_score_or_none("CHI", X, Y_PRED)
    )


class Orderable:
    def __lt__(self, other):
        return id(self) < id(other)


@pytest.mark.parametrize(
    "wrap", [torch.tensor, np.array, lambda x: torch.tensor([x]), lambda x: (torch.tensor(x), 1)]
)
def test_object_labels_compare_by_value(wrap):
    column = np.fromiter(map(wrap, Y_PRED.tolist()), object)
    assert xcm.adjusted_rand_score(Y_TRUE, pd.Series(column)) == xcm.adjusted_rand_score(Y_TRUE, Y_PRED)


def test_categories_of_tensors_compare_by_value():
    labels = pd.Categorical.from_codes(Y_PRED, pd.Index(np.fromiter(torch.arange(4), object)))
    expected = xcm.calinski_harabasz_index(X, Y_PRED, noise_label=1)
    accumulator = xcm.Accumulator("CHI", noise_label=1)
    accumulator.update(X, labels)
    assert accumulator.compute()["CHI"] == pytest.approx(expected)


def test_labels_that_hash_by_identity_raise():
    with pytest.raises(TypeError, match="compare by value"):
        xcm.adjusted_rand_score([0, 1], [Orderable(), Orderable()])
