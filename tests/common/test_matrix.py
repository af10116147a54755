"""Every metric and variant, on every backend and dtype, against the naive reference."""

import array_api_compat
import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.support.backend_matrix import Backend, parametrize_backend
from tests.support.helpers import (
    approx_score,
    call_metric,
    compute_score_or_none,
    corrupt_labels,
    list_metric_names,
    list_sync_free_metric_names,
    list_variants,
    make_blobs,
    select_first_input,
)
from xp_cluster_metrics.backends.arrays import get_library, to_host

X, Y = make_blobs(64, 3, 4, seed=3, separation=1.5)
X = np.clip(100 + 20 * X, 0, 255)
Y_TRUE = corrupt_labels(Y)


def get_tolerance(backend, dtype):
    return 1e-4 if backend.name == "strict-no-float64" else 1e-9 if dtype == "float64" else 1e-5


@parametrize_backend(Backend.supports_dtype, dtype=["float64", "float32", "float16", "bfloat16", "uint8"])
@pytest.mark.parametrize("family", ["centroid", "pairwise", "neighbour", "label_free"])
def test_internal_scores_match_the_reference(backend, dtype, family):
    (data, stored), labels = backend.cast(X, dtype), backend.to_array(Y)
    actual, expected = {}, {}
    for name, options in list_variants(family):
        if (
            name.startswith("density")
            and options == {"metric": "manhattan"}
            and dtype in ("bfloat16", "uint8")
        ):
            continue  # tree edges also tie in distance, and the definition doesn't specify their order
        key, score = f"{name} {options}", compute_reference(name, stored, Y, **options)
        assert score is not None, key
        expected[key] = approx_score(score, name, get_tolerance(backend, dtype))
        actual[key] = compute_score_or_none(name, data, labels, **options)
    assert actual == expected


@pytest.mark.parametrize("label_dtype", ["int64", "uint8"])
def test_external_scores_match_the_reference(backend, label_dtype):
    y_true, y_pred = (backend.to_array(labels.astype(label_dtype)) for labels in (Y_TRUE, Y))
    actual, expected = {}, {}
    for name, options in list_variants("external"):
        key, score = f"{name} {options}", compute_reference(name, Y_TRUE, Y, **options)
        expected[key] = approx_score(score, name, 1e-9 if backend.has_float64 else 1e-5)
        actual[key] = compute_score_or_none(name, y_true, y_pred, **options)
    assert actual == expected


def test_results_are_scalars_on_the_input_device(backend):
    data, y_true, y_pred = map(backend.to_array, (X.astype(np.float32), Y_TRUE, Y))
    for name in list_metric_names():
        first_input = select_first_input(name, data, y_true)
        result = call_metric(name, first_input, y_pred)
        assert result.ndim == 0 and get_library(result) == get_library(first_input), name
        assert array_api_compat.device(result) == array_api_compat.device(first_input), name
        assert to_host(result).dtype == (np.float64 if backend.has_float64 else np.float32), name


@pytest.mark.parametrize("family", ["centroid", "pairwise", "external", "label_free"])
def test_weights_noise_and_empty_clusters_in_small_chunks(backend, family):
    """Setting `n_clusters` selects the sync-free path on the backends that have one."""
    weights, is_noise = np.arange(len(Y)) % 4, np.arange(len(Y)) % 7 == 3
    dtype = "float64" if backend.has_float64 else "float32"
    data, stored = backend.cast(np.where(is_noise[:, None], np.nan, X), dtype)
    y_true, y_pred = backend.to_array(Y_TRUE), backend.to_array(np.where(is_noise, -3, 2 * Y + 1))
    repeats = weights * ~is_noise
    options = {"n_clusters": 9, "noise_label": -3, "sample_weight": backend.to_array(weights)}
    options |= {"n_classes": 4} if family == "external" else {}
    actual, expected = {}, {}
    for name in list_metric_names(family):
        repeated_input = select_first_input(name, stored, Y_TRUE).repeat(repeats, 0)
        score = compute_reference(name, repeated_input, Y.repeat(repeats))
        if name == "density_based_clustering_validation_index":
            score *= repeats.sum() / weights.sum()
        expected[name] = approx_score(score, name, get_tolerance(backend, dtype))
        with xcm.config(working_memory=2**14):
            actual[name] = compute_score_or_none(
                name, select_first_input(name, data, y_true), y_pred, **options
            )
    assert actual == expected


SYNC_FREE_METRICS = list_sync_free_metric_names()
INVALID_INPUTS = {
    "label too large": (X, Y + 1, None),
    "negative label": (X, Y - 1, None),
    "fractional label": (X, Y + 0.5, None),
    "negative weight": (X, Y, Y - 1.0),
    "infinite feature": (np.where(X[5, 1] == X, np.inf, X), Y, None),
}


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_raises_or_gives_nan_when_sync_free(backend, case):
    data, y_pred, weights = (x if x is None else backend.to_array(x) for x in INVALID_INPUTS[case])
    y_true = backend.to_array(Y_TRUE)
    for name in SYNC_FREE_METRICS:
        is_external = xcm.METRICS[name].family == "external"
        if is_external and case == "infinite feature":
            continue
        options = {"n_clusters": 4, "sample_weight": weights} | ({"n_classes": 3} if is_external else {})
        arguments = name, select_first_input(name, data, y_true), y_pred
        if backend.avoids_sync:
            assert np.isnan(to_host(call_metric(*arguments, **options))), name
        else:
            with pytest.raises(ValueError):
                call_metric(*arguments, **options)
                pytest.fail(f"{name} did not raise ValueError.")


@pytest.mark.parametrize("case", ["one cluster", "singletons", "equal rows", "constant clusters"])
def test_degenerate_input(backend, case):
    points, pair_labels = X[:8].round(), np.arange(8) // 2
    data, labels = {
        "one cluster": (points, pair_labels * 0),
        "singletons": (points, np.arange(8)),
        "equal rows": (points * 0 + 3, pair_labels),
        "constant clusters": (points[pair_labels], pair_labels),
    }[case]
    inputs = backend.to_array(data), backend.to_array(labels)
    actual, expected = {}, {}
    for name in list_metric_names("centroid", "pairwise", "label_free"):
        score = compute_reference(name, data, labels)
        assert score is not None or xcm.METRICS[name].fallback is not None, name
        expected[name] = -7.0 if score is None else pytest.approx(score, rel=1e-4, abs=1e-6)
        actual[name] = float(to_host(call_metric(name, *inputs, n_clusters=9, finite_value=-7.0)))
    assert actual == expected


def test_array_valued_functions(backend):
    data, stored = backend.cast(X, "float32")
    labels, y_true = backend.to_array(5 - 2 * Y), backend.to_array(Y_TRUE)
    means = np.array([stored[k == Y].mean(0) for k in range(4)])
    within = (stored - means[Y]).T @ (stored - means[Y])
    assert to_host(xcm.centroids(data, labels)) == pytest.approx(means[::-1], rel=1e-5)
    padded_centroids = to_host(xcm.centroids(data, backend.to_array(Y + 1), n_clusters=6))
    assert (
        padded_centroids[1:5] == pytest.approx(means, rel=1e-5) and np.isnan(padded_centroids[[0, 5]]).all()
    )
    matrices = xcm.scatter_matrices(data, labels)
    assert to_host(matrices.within) == pytest.approx(within, rel=1e-4)
    assert to_host(matrices.total) == pytest.approx(np.cov(stored.T) * 63, rel=1e-4)
    table = np.histogram2d(Y_TRUE, Y, (3, 4))[0]
    assert (to_host(xcm.contingency_matrix(y_true, labels)) == table[:, ::-1]).all()
    padded_table = xcm.contingency_matrix(y_true, backend.to_array(Y + 1), n_classes=4, n_clusters=6)
    assert (to_host(padded_table) == np.pad(table, [(0, 1), (1, 1)])).all()
    assert to_host(xcm.pair_confusion_matrix(y_true, labels))[1, 1] == (table * (table - 1)).sum()
    silhouettes = to_host(xcm.silhouette_samples(data, labels, noise_label=5))
    assert np.isnan(silhouettes[Y == 0]).all()
    assert silhouettes[Y > 0].mean() == pytest.approx(
        compute_reference("silhouette_index", stored[Y > 0], Y[Y > 0]), abs=1e-5
    )


def test_host_labels_are_moved_to_the_backend_of_the_features(backend):
    data = backend.to_array(X)
    result = xcm.calinski_harabasz_index(data, [f"c{label}" for label in Y], sample_weight=[1] * len(Y))
    assert get_library(result) == get_library(data)
    assert float(to_host(result)) == pytest.approx(
        compute_reference("calinski_harabasz_index", X, Y), rel=1e-4
    )
