"""Behavior specific to CuPy: atomics that round to float32, and arrays on a second device."""

import copy

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.support.accumulators import copy_via_pickle, copy_via_state_dict
from tests.support.helpers import compute_score_or_none, corrupt_labels, make_blobs, to_floats

pytestmark = pytest.mark.gpu

X, Y_PRED = make_blobs(18, 2, 3, separation=4)
Y_TRUE, WEIGHTS = corrupt_labels(Y_PRED), np.arange(18) % 3 + 1
STREAMING_METRICS = ["CHI", "DRI", "ARS"]
METRICS = [*STREAMING_METRICS, "SI"]
LABEL_COUNTS = [{}, {"n_clusters": 3, "n_classes": 3}]
FIRST_BATCH, SECOND_BATCH = slice(8), slice(8, None)


@pytest.mark.parametrize("scale", [1, 1e60, 1e-60])
@pytest.mark.parametrize("between", [2, 6])
def test_linkages_keep_float64_precision(cupy, between, scale):
    name = "generalized_dunn_index"
    actual = compute_score_or_none(name, cupy.asarray(X * scale), cupy.asarray(Y_PRED), between=between)
    assert actual == pytest.approx(compute_reference(name, X, Y_PRED, between=between), rel=1e-11)


@pytest.mark.parametrize("name", ["dunn_index", "density_based_clustering_validation_index"])
def test_other_extremes_keep_float64_precision(cupy, name):
    actual = compute_score_or_none(name, cupy.asarray(X), cupy.asarray(Y_PRED))
    assert actual == pytest.approx(compute_reference(name, X, Y_PRED), rel=1e-11)


def assert_scores_match_numpy(scores, metrics, **options):
    expected = xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=metrics, **options)
    assert to_floats(scores) == pytest.approx(expected, rel=1e-9)


def assert_scores_on_device(scores, device_id, **options):
    assert_scores_match_numpy(scores, METRICS, **options)
    assert {score.device.id for score in scores.values()} == {device_id}


def update_on_device(accumulator, to_device, device_id, row_slice):
    accumulator.update(*(to_device(device_id, x[row_slice]) for x in (X, Y_PRED, Y_TRUE)))
    return accumulator


@pytest.mark.parametrize("label_counts", LABEL_COUNTS)
def test_evaluate_on_the_second_device(to_device, label_counts):
    inputs = (to_device(1, x) for x in (X, Y_PRED, Y_TRUE))
    assert_scores_on_device(xcm.evaluate(*inputs, metrics=METRICS, **label_counts), 1)


@pytest.mark.parametrize("label_counts", LABEL_COUNTS)
@pytest.mark.parametrize("device_id", [0, 1])
def test_labels_and_weights_move_to_the_device_of_the_features(to_device, device_id, label_counts):
    features = to_device(device_id, X)
    y_pred, y_true, weights = (to_device(1 - device_id, x) for x in (Y_PRED, Y_TRUE, WEIGHTS))
    options = {"sample_weight": weights, **label_counts}
    for name in ("CHI", "SI"):
        score = xcm.evaluate(features, y_pred, metrics=name, **options)[name]
        expected = compute_score_or_none(name, X, Y_PRED, sample_weight=WEIGHTS)
        assert float(score) == pytest.approx(expected, rel=1e-9)
        assert score.device.id == device_id
    score = xcm.adjusted_rand_score(y_true, to_device(device_id, Y_PRED), **options)
    expected = compute_score_or_none("ARS", Y_TRUE, Y_PRED, sample_weight=WEIGHTS)
    assert float(score) == pytest.approx(expected, rel=1e-9)
    assert score.device.id == device_id
    accumulator = xcm.Accumulator(METRICS, keep_rows=True, **label_counts)
    accumulator.update(features, y_pred, y_true, sample_weight=weights)
    assert_scores_on_device(accumulator.compute(), device_id, sample_weight=WEIGHTS)


@pytest.mark.parametrize("label_counts", LABEL_COUNTS)
@pytest.mark.parametrize("device_ids", [(1, 1), (0, 1), (1, 0)])
def test_stored_rows_move_to_the_device_of_the_last_batch(to_device, device_ids, label_counts):
    accumulator = xcm.Accumulator(METRICS, keep_rows=True, **label_counts)
    update_on_device(accumulator, to_device, device_ids[0], FIRST_BATCH)
    update_on_device(accumulator, to_device, device_ids[1], SECOND_BATCH)
    assert_scores_on_device(accumulator.compute(), device_ids[1])


@pytest.mark.parametrize("label_counts", LABEL_COUNTS)
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, copy_via_pickle, copy_via_state_dict], ids=["copy", "pickle", "state"]
)
def test_accumulator_on_the_second_device_round_trips(to_device, clone, label_counts):
    for metrics in (STREAMING_METRICS, METRICS):
        accumulator = xcm.Accumulator(metrics, keep_rows=True, **label_counts)
        accumulator = clone(update_on_device(accumulator, to_device, 1, FIRST_BATCH))
        assert_scores_match_numpy(
            update_on_device(accumulator, to_device, 1, SECOND_BATCH).compute(), metrics
        )


@pytest.mark.parametrize("label_counts", LABEL_COUNTS)
@pytest.mark.parametrize("device_ids", [(1, 1), (0, 1), (1, 0)])
def test_accumulators_merge_across_devices(to_device, device_ids, label_counts):
    for metrics in (STREAMING_METRICS, METRICS):
        make_empty = xcm.Accumulator(metrics, keep_rows=True, **label_counts).clone_empty
        first = update_on_device(make_empty(), to_device, device_ids[0], FIRST_BATCH)
        second = update_on_device(make_empty(), to_device, device_ids[1], SECOND_BATCH)
        assert_scores_match_numpy(make_empty().merge(first).merge(second).compute(), metrics)


def test_array_results_compare_and_report_on_the_second_device(to_device):
    features, labels = to_device(1, X), to_device(0, Y_PRED)
    for function in (xcm.centroids, xcm.silhouette_samples):
        actual = function(features, labels)
        assert actual.device.id == 1 and actual.get() == pytest.approx(function(X, Y_PRED))
    comparison = xcm.compare(features, [labels], metrics="SI")
    assert comparison.scores["SI"][0] == pytest.approx(compute_score_or_none("SI", X, Y_PRED))
    expected_spread = xcm.cluster_report(X, Y_PRED)["spread"]
    assert xcm.cluster_report(features, labels)["spread"] == pytest.approx(expected_spread)


def test_error_names_cupyx_sparse_matrices():
    """The check reads only the module name of the type, so a stub class is sufficient."""
    matrix = type("csr_matrix", (), {"__module__": "cupyx.scipy.sparse._csr", "tocsr": None})()
    with pytest.raises(TypeError, match=r"cupyx sparse.*toarray"):
        xcm.calinski_harabasz_index(matrix, Y_PRED)
