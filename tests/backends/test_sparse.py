"""SciPy sparse inputs give the scores of their dense equivalents, without being densified."""

import numpy as np
import pytest
import scipy.sparse
import sklearn.metrics

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.reference.pairwise import compute_silhouettes
from tests.support.entry_points import CHI_ENTRY_POINTS, update_and_compute
from tests.support.helpers import (
    approx_score,
    compute_score_or_none,
    list_variants,
    make_blobs,
    measure_peak_mib,
    to_floats,
)

X, Y_PRED = make_blobs(60, 3, 4, separation=3)


@pytest.mark.parametrize(("name", "options"), list_variants("centroid", "pairwise"), ids=str)
def test_sparse_equals_dense(name, options):
    features, labels = make_blobs(90, 6, 3)
    features[np.random.default_rng(0).random(features.shape) < 0.4] = 0
    features[:, 0] += 1e4 * (options.get("metric") != "cosine")
    features[3], features[5:7] = features[4], 0
    options = {"sample_weight": np.arange(90) % 3 + 1, "noise_label": -1, **options}
    labels[10:14] = -1
    with xcm.config(working_memory=2**17):
        assert compute_score_or_none(
            name, scipy.sparse.csr_matrix(features), labels, **options
        ) == approx_score(compute_score_or_none(name, features, labels, **options), name, 1e-8)


def test_sparse_features_are_never_densified():
    features = scipy.sparse.random_array((2000, 50_000), density=4e-4, format="csr", rng=0)
    labels = np.arange(2000) % 4
    metrics = {"CHI": None, "DBI": None, "SI": None, "silhouette_index": {"metric": "cosine"}, "DI": None}
    assert measure_peak_mib(lambda: xcm.evaluate(features, labels, metrics=metrics)) < 100


def test_offset_column_does_not_increase_silhouette_memory():
    """Distances that suffer cancellation are recomputed pair by pair, which would raise the peak memory."""
    features = scipy.sparse.random_array((400, 300), density=0.05, random_state=0).toarray()
    labels = np.arange(400) % 4
    unshifted, shifted = (scipy.sparse.csr_array(np.c_[features, x + labels / 8]) for x in (0, 1e6))
    assert compute_score_or_none("SI", shifted, labels) == pytest.approx(
        compute_score_or_none("SI", unshifted.toarray(), labels), abs=1e-9
    )
    unshifted_peak = measure_peak_mib(lambda: compute_score_or_none("SI", unshifted, labels))
    assert measure_peak_mib(lambda: compute_score_or_none("SI", shifted, labels)) < 2 * unshifted_peak


def make_sparse_with_duplicates(dtype, layout):
    """Return a matrix with repeated indices, whose sums saturate in bool and overflow in 8-bit integers."""
    rng = np.random.default_rng(0)
    values = rng.integers(60, 120, 480).astype(dtype)
    column_indices = rng.integers(5, size=480)
    if layout == "coo":
        return scipy.sparse.coo_array((values, (np.arange(480) // 8, column_indices)), shape=(60, 5))
    if layout == "csc":
        return scipy.sparse.csc_array((values, rng.integers(60, size=480), np.arange(6) * 96), (60, 5))
    return getattr(scipy.sparse, layout)((values, column_indices, np.arange(61) * 8), shape=(60, 5))


@pytest.mark.parametrize("layout", ["csr_array", "csr_matrix", "csc", "coo"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.float32])
def test_duplicate_entries_are_summed_as_in_toarray(dtype, layout):
    sparse = make_sparse_with_duplicates(dtype, layout)
    dense, original_values = sparse.toarray().astype(np.float64), sparse.data.copy()
    metrics = ["mean_squared_error_index", "davies_bouldin_index", "det_ratio_index", "silhouette_index"]
    expected = pytest.approx({name: compute_reference(name, dense, Y_PRED) for name in metrics}, rel=1e-5)
    assert xcm.evaluate(sparse, Y_PRED, metrics=metrics) == expected
    assert update_and_compute(xcm.Accumulator(metrics, keep_rows=True), sparse, Y_PRED) == expected
    for metric in ("cosine", "manhattan"):
        actual = xcm.silhouette_samples(sparse, Y_PRED, metric=metric)
        assert actual == pytest.approx(compute_silhouettes(dense, Y_PRED, metric), abs=1e-5)
    assert np.array_equal(sparse.data, original_values)


@pytest.mark.parametrize("entry_point", CHI_ENTRY_POINTS)
def test_duplicate_entries_at_every_entry_point(entry_point):
    sparse = make_sparse_with_duplicates(np.uint8, "csr_array")
    expected = compute_reference("calinski_harabasz_index", sparse.toarray().astype(np.float64), Y_PRED)
    assert to_floats(CHI_ENTRY_POINTS[entry_point](sparse, Y_PRED)) == pytest.approx(
        {"CHI": expected}, rel=1e-5
    )


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_duplicate_entries_in_a_contingency_table(dtype):
    table = make_sparse_with_duplicates(dtype, "csr_array")
    expected = sklearn.metrics.mutual_info_score(None, None, contingency=table.toarray().astype(np.int64))
    assert xcm.mutual_info_score(contingency=table) == pytest.approx(expected)
