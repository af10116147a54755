"""`load_state_dict` rejects an incomplete or inconsistent state, and leaves the accumulator unchanged."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.accumulators import make_accumulator
from tests.support.entry_points import update_and_compute
from tests.support.helpers import corrupt_labels, make_blobs, to_floats
from xp_cluster_metrics.torchmetrics import ClusteringScore

X, Y_PRED = make_blobs(96, 3, 8)
Y_TRUE = corrupt_labels(Y_PRED)
# These read the moments, the table and the stored rows, respectively.
STATE_METRICS = ["SSEI", "MNS", "mcclain_rao_index"]
VERSION_1 = json.loads((Path(__file__).parent / "released/state_version_1.json").read_text())
KEY_PREFIXES = ["moments.", "table.", "rows."]
NON_NEGATIVE_KEYS = ["moments.counts", "moments.squares", "table.counts", "rows.weights"]
INVALID_VALUES = [-1.0, np.nan, np.inf]


def assert_state_is_rejected(accumulator, state):
    previous_scores = to_floats(accumulator.compute())
    with pytest.raises(ValueError):
        accumulator.load_state_dict(state)
    assert to_floats(accumulator.compute()) == previous_scores


def remove_keys(state, prefix):
    assert any(key.startswith(prefix) for key in state)
    return {key: x for key, x in state.items() if not key.startswith(prefix)}


def transform_array(state, key, transform):
    """Return `state` with `transform` applied to the array under `key`, which stays a list or a tensor."""
    values = transform(
        np.array(state[key], np.float64) if isinstance(state[key], list) else state[key].numpy()
    )
    return state | {key: values.tolist() if isinstance(state[key], list) else torch.tensor(values)}


def make_first_entry_setter(entry):
    return lambda values: np.r_[entry, values.ravel()[1:]].reshape(values.shape)


@pytest.fixture
def version_1_accumulator():
    """Return a non-empty accumulator with the metrics of the version 1 state."""
    return make_accumulator(VERSION_1["metrics"], X, Y_PRED, Y_TRUE, keep_rows=True)


@pytest.mark.parametrize(
    "prefix", [*KEY_PREFIXES, *NON_NEGATIVE_KEYS, "moments.within", "table.classes", "rows.X"]
)
def test_version_1_with_missing_keys(version_1_accumulator, prefix):
    assert_state_is_rejected(version_1_accumulator, remove_keys(VERSION_1, prefix))


@pytest.mark.parametrize(
    ("key", "entry"),
    [
        *itertools.product([*NON_NEGATIVE_KEYS, "moments.within", "moments.scatters"], INVALID_VALUES),
        *itertools.product(["moments.anchors", "moments.offsets", "rows.X"], [np.nan, np.inf]),
    ],
)
def test_version_1_with_an_invalid_value(version_1_accumulator, key, entry):
    assert_state_is_rejected(
        version_1_accumulator, transform_array(VERSION_1, key, make_first_entry_setter(entry))
    )


SPARSE_TABLE = {"table.counts": [2, 1, 1], "table.cells": [0, 1, 3]}
CORRUPTIONS = {
    "a negative count with a correct total": {"moments.counts": [-1.0, 5.0]},
    "a negative cell with correct totals": {"table.counts": [[3, 1], [-1, 1]]},
    "a negative weight with correct totals": {"rows.weights": [-1.0, 3.0, 1.0, 1.0]},
    "too many counts": {"moments.counts": [2.0, 1.0, 1.0]},
    "anchors with too many features": {"moments.anchors": [[0.0, 0.0], [4.0, 4.0]]},
    "ragged offsets": {"moments.offsets": [[0.5], []]},
    "a flat table": {"table.counts": [2, 1, 0, 1]},
    "flat rows": {"rows.X": [0.0, 1.0, 4.0, 5.0]},
    "too few rows": {"rows.X": [[0.0], [1.0], [4.0]]},
    "rows with more features than the moments": {"rows.X": [[0.0, 0.0], [1.0, 1.0], [4.0, 4.0], [5.0, 5.0]]},
    "too few labels": {"rows.labels": ["a", "a", "b"]},
    "too few weights": {"rows.weights": [2.0, 2.0]},
    "a repeated cluster in the moments": {"moments.labels": ["a", "a"]},
    "a repeated cluster in the table": {"table.labels": ["b", "b"]},
    "a repeated class": {"table.classes": [1, 1]},
    "a cell past the end": SPARSE_TABLE | {"table.cells": [0, 1, 4]},
    "a negative cell index": SPARSE_TABLE | {"table.cells": [-1, 1, 3]},
    "too few cells": SPARSE_TABLE | {"table.cells": [0, 1]},
    "more rows in the moments": {"moments.counts": [2.0, 3.0]},
    "more rows in the table": {"table.counts": [[2, 1], [0, 2]]},
    "more stored rows": {"rows.weights": [1.0, 1.0, 1.0, 2.0]},
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_inconsistent_version_1(version_1_accumulator, corruption):
    assert_state_is_rejected(version_1_accumulator, VERSION_1 | CORRUPTIONS[corruption])


@pytest.mark.parametrize("table", [{}, SPARSE_TABLE], ids=["dense", "sparse"])
def test_valid_version_1_loads(version_1_accumulator, table):
    version_1_accumulator.load_state_dict(VERSION_1 | table)
    expected = [0, 17, 0.25, 4 * np.log(0.25), 47 / 63]
    assert list(version_1_accumulator.compute().values()) == pytest.approx(expected)


@pytest.fixture(params=["lists", "tensors"])
def accumulator_and_state(request):
    static_sizes, to_array = (
        ({}, np.asarray) if request.param == "lists" else ({"n_clusters": 9}, torch.tensor)
    )
    source = xcm.Accumulator(STATE_METRICS, keep_rows=True, **static_sizes)
    source.update(to_array(X), to_array(Y_PRED), to_array(Y_TRUE), sample_weight=to_array(1 + Y_PRED % 3))
    return make_accumulator(
        STATE_METRICS, X[:40], Y_PRED[:40], Y_TRUE[:40], keep_rows=True, **static_sizes
    ), source.state_dict()


@pytest.mark.parametrize("prefix", KEY_PREFIXES)
def test_state_with_missing_keys(accumulator_and_state, prefix):
    accumulator, state = accumulator_and_state
    assert_state_is_rejected(accumulator, remove_keys(state, prefix))


@pytest.mark.parametrize("key", NON_NEGATIVE_KEYS)
def test_state_with_an_invalid_value(accumulator_and_state, key):
    accumulator, state = accumulator_and_state
    for entry in INVALID_VALUES:
        assert_state_is_rejected(accumulator, transform_array(state, key, make_first_entry_setter(entry)))


@pytest.mark.parametrize("key", NON_NEGATIVE_KEYS)
def test_state_with_a_truncated_array(accumulator_and_state, key):
    accumulator, state = accumulator_and_state
    assert_state_is_rejected(accumulator, transform_array(state, key, lambda values: values[:-1]))


@pytest.mark.parametrize("key", ["moments.counts", "table.counts", "rows.weights"])
def test_state_with_inconsistent_total_weights(accumulator_and_state, key):
    accumulator, state = accumulator_and_state
    assert_state_is_rejected(accumulator, transform_array(state, key, lambda values: 2 * values))


def test_empty_state_loads():
    accumulator = make_accumulator(STATE_METRICS, X, Y_PRED, Y_TRUE, keep_rows=True)
    accumulator.load_state_dict(accumulator.clone_empty().state_dict())
    batch = X[:40], Y_PRED[:40], Y_TRUE[:40]
    assert update_and_compute(accumulator, *batch) == pytest.approx(
        xcm.evaluate(*batch, metrics=STATE_METRICS), rel=1e-9
    )


def test_torchmetrics_merge_state_rejects_an_invalid_state():
    metric = ClusteringScore(["SSEI", "MNS"])
    metric.update(*map(torch.tensor, (X, Y_PRED, Y_TRUE)))
    with pytest.raises(ValueError):
        metric.merge_state(remove_keys(metric.metric_state, "table."))
    assert to_floats(metric.compute()) == pytest.approx(
        xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=["SSEI", "MNS"]), rel=1e-9
    )


def test_row_counts_that_differ_by_one_in_thousands_are_rejected():
    features, labels = make_blobs(5000)
    accumulator = make_accumulator(["CHI", "ARS"], features, labels, labels)
    state = accumulator.state_dict()
    state["moments.counts"][0] += 1
    with pytest.raises(ValueError, match="different rows"):
        accumulator.load_state_dict(state)


def test_duplicate_label_is_rejected():
    accumulator = make_accumulator("CHI", X, Y_PRED, n_clusters=8)
    with pytest.raises(ValueError, match="twice"):
        accumulator.load_state_dict(accumulator.state_dict() | {"moments.labels": [0, 1, 1, 3, 4, 5, 6, 7]})


def test_next_format_version_is_rejected():
    accumulator = make_accumulator("CHI", X, Y_PRED)
    state = accumulator.state_dict()
    with pytest.raises(ValueError, match="format version"):
        accumulator.load_state_dict(state | {"version": state["version"] + 1})
