"""The accepted values of `noise_label`, and the results for inputs in which every row is noise."""

import collections
import warnings

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.support.accumulators import copy_via_merge, copy_via_state_dict
from tests.support.entry_points import ARRAY_FUNCTIONS, CHI_ENTRY_POINTS
from tests.support.helpers import (
    call_metric,
    compute_score_or_none,
    corrupt_labels,
    list_metric_names,
    make_blobs,
    select_first_input,
    to_floats,
)
from xp_cluster_metrics.backends.arrays import to_host
from xp_cluster_metrics.torchmetrics import ClusteringScore

X, Y_PRED = make_blobs(60, 2, 3, separation=4)
Y_TRUE = corrupt_labels(Y_PRED)
ALL_NOISE = np.full(60, -1)
STRING_LABELS = np.array(["ant", "bee", "cow"])[Y_PRED]
SELECTED_METRICS = ["MSEI", "CHI", "DBI", "DRI", "SI", "ARS", "NMIS", "ACC"]
METRICS_WITHOUT_N_CLUSTERS = [name for name in list_metric_names() if name != "cluster_usage"]


COLLECTIONS = {
    "list": [0, 1],
    "range": range(1),
    "frozenset": frozenset([0, 1]),
    "dict": {0: "noise"},
    "keys": {0: "noise"}.keys(),
    "deque": collections.deque([0]),
    "iterator": iter([0, 1]),
    "array": np.array([0, 1]),
    "tensor": torch.tensor([0, 1]),
    "pandas": pd.Index([0, 1]),
    "polars": pl.Series([0, 1]),
}


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_collection_as_noise_label_raises(kind):
    options = {"noise_label": COLLECTIONS[kind]}
    for entry_point in (CHI_ENTRY_POINTS | ARRAY_FUNCTIONS).values():
        with pytest.raises(TypeError, match="noise_label"):
            entry_point(X, Y_PRED, **options)
    for function in (xcm.adjusted_rand_score, xcm.contingency_matrix, xcm.best_matching):
        with pytest.raises(TypeError, match="noise_label"):
            function(Y_TRUE, Y_PRED, **options)
    with pytest.raises(TypeError, match="noise_label"):
        xcm.calinski_harabasz_index(da.from_array(X), Y_PRED, **options)


def test_collection_as_noise_label_raises_on_every_backend(backend):
    with pytest.raises(TypeError, match="noise_label"):
        xcm.calinski_harabasz_index(
            backend.to_array(X), backend.to_array(Y_PRED), n_clusters=4, noise_label=range(2)
        )


@pytest.mark.parametrize(
    "noise_label", [2, 2.0, np.uint8(2), np.array(2), torch.tensor(2), "cow", np.str_("cow")]
)
def test_noise_label_accepts_every_scalar_type(noise_label):
    labels = STRING_LABELS if isinstance(noise_label, str) else Y_PRED
    expected = {"CHI": compute_reference("calinski_harabasz_index", X[Y_PRED != 2], Y_PRED[Y_PRED != 2])}
    for entry_point in CHI_ENTRY_POINTS.values():
        assert to_floats(entry_point(X, labels, noise_label=noise_label)) == pytest.approx(expected)


def test_string_noise_label():
    assert compute_score_or_none("CHI", X, STRING_LABELS, noise_label="bee") == pytest.approx(
        compute_score_or_none("CHI", X[Y_PRED != 1], Y_PRED[Y_PRED != 1])
    )


def test_str_noise_label_with_bytes_labels_raises():
    with pytest.raises(TypeError, match="can't match"):
        compute_score_or_none("CHI", X, STRING_LABELS.astype("S"), noise_label="bee")


def test_a_timestamp_as_noise_label_matches_or_raises():
    labels = pd.Series(pd.date_range("2020-01-01", periods=3, unit="ns")[Y_PRED])
    expected = pytest.approx(xcm.calinski_harabasz_index(X, Y_PRED, noise_label=0))
    assert xcm.calinski_harabasz_index(X, labels.dt.as_unit("s"), noise_label=labels.min()) == expected
    assert xcm.calinski_harabasz_index(X, labels, noise_label=labels.to_numpy().min()) == expected
    with pytest.raises(TypeError, match="can't match"):
        xcm.calinski_harabasz_index(X, labels, noise_label=labels.min())


def approx_fallbacks(metrics):
    fallback_by_name = {key: xcm.METRICS[key].fallback for key in metrics}
    return pytest.approx(
        {key: np.nan if x is None else x for key, x in fallback_by_name.items()}, nan_ok=True
    )


def assert_undefined(compute_scores, metrics):
    """Assert that `compute_scores(**options)` applies each policy for undefined results to all `metrics`."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", xcm.UndefinedMetricWarning)
        assert to_floats(compute_scores(finite_value=-7)) == dict.fromkeys(metrics, -7)
    with pytest.warns(xcm.UndefinedMetricWarning):
        assert to_floats(compute_scores()) == approx_fallbacks(metrics)
    with pytest.raises(xcm.UndefinedMetricError):
        compute_scores(force_finite=False)


@pytest.mark.parametrize("name", list_metric_names())
def test_all_noise_is_undefined_for_every_function(name):
    def compute_scores(**options):
        return {
            name: call_metric(name, select_first_input(name, X, Y_TRUE), ALL_NOISE, noise_label=-1, **options)
        }

    assert_undefined(compute_scores, [name])


def add_noise_batches(accumulator, to_array=np.asarray):
    for row_slice in (slice(25), slice(25, None)):
        accumulator.update(
            to_array(X[row_slice]), to_array(ALL_NOISE[row_slice]), to_array(Y_TRUE[row_slice])
        )
    return accumulator


def make_empty_accumulator(metrics, **options):
    return xcm.Accumulator(metrics, keep_rows=True, noise_label=-1, **options)


def make_torchmetric(metrics, **options):
    return ClusteringScore(metrics, keep_rows=True, noise_label=-1, **options)


def bind_evaluate(features, labels, noise_label=-1, **bound_options):
    return lambda metrics, **options: xcm.evaluate(
        features, labels, Y_TRUE, metrics=metrics, noise_label=noise_label, **bound_options, **options
    )


ALL_NOISE_ENTRY_POINTS = {
    "evaluate": bind_evaluate(X, ALL_NOISE),
    "static sizes": bind_evaluate(X, ALL_NOISE, n_clusters=3, n_classes=3),
    "weights": bind_evaluate(X, ALL_NOISE, sample_weight=np.arange(60) % 3),
    "strings": bind_evaluate(X, ["none"] * 60, "none"),
    "sparse": bind_evaluate(scipy.sparse.csr_array(X), ALL_NOISE),
    "dask": bind_evaluate(da.from_array(X, 30), da.from_array(ALL_NOISE, 30)),
    "class": lambda metrics, **options: xcm.ClusteringMetric(
        Y_TRUE, ALL_NOISE, X, noise_label=-1, **options
    ).get_metrics_by_list_names(metrics),
    "accumulator": lambda metrics, **options: add_noise_batches(
        make_empty_accumulator(metrics, **options)
    ).compute(),
    "accumulator with static sizes": lambda metrics, **options: add_noise_batches(
        make_empty_accumulator(metrics, n_clusters=3, n_classes=3, **options)
    ).compute(),
    "restored accumulator": lambda metrics, **options: copy_via_merge(
        copy_via_state_dict(add_noise_batches(make_empty_accumulator(metrics, **options)))
    ).compute(),
    "torchmetrics": lambda metrics, **options: add_noise_batches(
        make_torchmetric(metrics, **options), torch.tensor
    ).compute(),
    "torchmetrics forward": lambda metrics, **options: make_torchmetric(metrics, **options)(
        *map(torch.tensor, (X, ALL_NOISE, Y_TRUE))
    ),
}


@pytest.mark.parametrize("entry_point", ALL_NOISE_ENTRY_POINTS)
def test_all_noise_is_undefined_at_every_entry_point(entry_point):
    for metrics in (
        SELECTED_METRICS if entry_point == "dask" else METRICS_WITHOUT_N_CLUSTERS,
        ["MSEI"],
        ["ARS"],
        ["SI"],
    ):
        metrics = [
            name for name in metrics if entry_point != "weights" or name not in list_metric_names("neighbour")
        ]
        assert_undefined(
            lambda metrics=metrics, **options: ALL_NOISE_ENTRY_POINTS[entry_point](metrics, **options),
            metrics,
        )


def test_all_noise_is_undefined_on_every_backend(backend):
    features, labels, y_true = map(backend.to_array, (X, ALL_NOISE, Y_TRUE))
    assert_undefined(
        lambda **options: xcm.evaluate(
            features, labels, y_true, metrics=SELECTED_METRICS, noise_label=-1, **options
        ),
        SELECTED_METRICS,
    )
    assert_undefined(
        lambda **options: add_noise_batches(
            make_empty_accumulator(SELECTED_METRICS, **options), backend.to_array
        ).compute(),
        SELECTED_METRICS,
    )
    for score in xcm.evaluate(
        features, labels, y_true, metrics=SELECTED_METRICS, noise_label=-1, finite_value=0
    ).values():
        assert score.shape == () and (backend.name.startswith("numpy") or type(score) is type(features))


@pytest.mark.filterwarnings("ignore::xp_cluster_metrics.UndefinedMetricWarning")  # needs a host sync
def test_all_noise_with_static_sizes_on_every_backend(backend):
    metrics = ["MSEI", "CHI", "DRI", "ARS", "NMIS", "PuS", "cluster_perplexity"]
    for fallback_options, expected in (
        ({}, approx_fallbacks(metrics)),
        ({"finite_value": -7}, dict.fromkeys(metrics, -7)),
    ):
        options = {"n_clusters": 3, "n_classes": 3, **fallback_options}
        actual = xcm.evaluate(
            *map(backend.to_array, (X, ALL_NOISE, Y_TRUE)), metrics=metrics, noise_label=-1, **options
        )
        assert to_floats(actual) == expected
        assert (
            to_floats(
                add_noise_batches(make_empty_accumulator(metrics, **options), backend.to_array).compute()
            )
            == expected
        )


def test_accumulator_accepts_clusters_after_all_noise_batches():
    accumulator = copy_via_merge(
        copy_via_state_dict(add_noise_batches(make_empty_accumulator(SELECTED_METRICS)))
    )
    accumulator.update(X, Y_PRED, Y_TRUE)
    assert accumulator.compute() == pytest.approx(xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=SELECTED_METRICS))


@pytest.mark.parametrize("name", ["CHI", "DBI", "SI"])
def test_all_noise_has_zero_gradient(name):
    features = torch.tensor(X, requires_grad=True)
    call_metric(name, features, ALL_NOISE, noise_label=-1, finite_value=0).backward()
    assert not features.grad.any()


@pytest.mark.filterwarnings("ignore::xp_cluster_metrics.UndefinedMetricWarning")
def test_array_results_of_all_noise(backend):
    features, labels, y_true = map(backend.to_array, (X, ALL_NOISE, Y_TRUE))
    sample_scores = to_host(xcm.silhouette_samples(features, labels, noise_label=-1))
    assert sample_scores.shape == (60,) and np.isnan(sample_scores).all()
    assert tuple(xcm.centroids(features, labels, noise_label=-1).shape) == (0, 2)
    static_centroids = to_host(xcm.centroids(features, labels, noise_label=-1, n_clusters=4))
    assert static_centroids.shape == (4, 2) and np.isnan(static_centroids).all()
    assert xcm.best_matching(y_true, labels, noise_label=-1) == {}
    report = xcm.cluster_report(features, labels, y_true, noise_label=-1)
    assert report.labels == [] and report["silhouette"] == {} and report.to_frame().empty
    assert "size" in str(report)


@pytest.mark.parametrize("name", SELECTED_METRICS)
@pytest.mark.parametrize("noise_options", [{}, {"noise_label": -1}])
def test_empty_input_and_zero_total_weight_raise(name, noise_options):
    for row_slice, weights in ((slice(0), None), (slice(None), np.zeros(60))):
        with pytest.raises(ValueError) as caught:
            call_metric(
                name,
                select_first_input(name, X, Y_TRUE)[row_slice],
                Y_PRED[row_slice],
                sample_weight=weights,
                finite_value=0,
                **noise_options,
            )
        assert not isinstance(caught.value, xcm.UndefinedMetricError)
        accumulator = xcm.Accumulator([name], keep_rows=True, finite_value=0, **noise_options)
        with pytest.raises(ValueError):
            accumulator.update(X[row_slice], Y_PRED[row_slice], Y_TRUE[row_slice], sample_weight=weights)
            accumulator.compute()


def test_reset_discards_the_noise_rows():
    accumulator = add_noise_batches(make_empty_accumulator(SELECTED_METRICS, finite_value=0))
    accumulator.reset()
    with pytest.raises(ValueError, match="no rows"):
        accumulator.compute()
