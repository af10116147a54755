"""Validation of the diagonal of a precomputed distance matrix."""

import numpy as np
import pytest
import sklearn.metrics

import xp_cluster_metrics as xcm
import xp_cluster_metrics.sklearn
from tests.reference import compute_reference
from tests.reference.pairwise import compute_distances, compute_silhouettes
from tests.support.helpers import make_blobs, to_floats

X, Y_PRED = make_blobs(60, 3, 4, separation=3)


def make_distance_matrices(dtype, max_diagonal, scale=1e-3):
    """Return the exact distance matrix, and a copy whose diagonal ranges from 0 to `max_diagonal`."""
    exact = (scale * compute_distances(X)).astype(dtype)
    return exact, exact + np.diag(max_diagonal * np.linspace(0, 1, 60)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_error_on_the_diagonal_is_treated_as_zero(backend, dtype):
    """scikit-learn accepts diagonal entries up to 100 * eps, regardless of the scale of the distances."""
    exact, rounded = make_distance_matrices(dtype, 99 * np.finfo(dtype).eps)
    sklearn.metrics.silhouette_score(rounded, Y_PRED, metric="precomputed")
    metrics = ["silhouette_index", "dunn_index", "duda_hart_index", "mcclain_rao_index", "c_index"]
    expected = {
        name: compute_reference(name, exact.astype(np.float64), Y_PRED, metric="precomputed")
        for name in metrics
    }
    actual = xcm.evaluate(
        backend.to_array(rounded), backend.to_array(Y_PRED), metrics=metrics, metric="precomputed"
    )
    assert to_floats(actual) == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_rounding_error_on_the_diagonal_at_other_entry_points():
    exact, rounded = make_distance_matrices(np.float32, 1e-6, scale=5e-3)
    expected = compute_silhouettes(exact.astype(np.float64), Y_PRED, "precomputed")
    options = {"metric": "precomputed"}
    assert xcm.silhouette_samples(rounded, Y_PRED, **options) == pytest.approx(expected, abs=1e-5)
    for actual in (
        xcm.sklearn.silhouette_score(rounded, Y_PRED, **options),
        xcm.compare(rounded, [Y_PRED], metrics="SI", **options).scores["SI"][0],
        np.mean(list(xcm.cluster_report(rounded, Y_PRED, **options)["silhouette"].values())),
    ):
        assert actual == pytest.approx(expected.mean(), abs=1e-5)


@pytest.mark.parametrize(("dtype", "max_diagonal"), [(np.float32, 1e-3), (np.float64, 1e-9), (np.int64, 1)])
def test_diagonal_above_rounding_error_raises(dtype, max_diagonal):
    with pytest.raises(ValueError, match="diagonal"):
        xcm.silhouette_index(
            make_distance_matrices(dtype, max_diagonal, scale=1)[1], Y_PRED, metric="precomputed"
        )
