"""Without `n_clusters`, a device call tries the sync-free code, and still raises and warns as on the CPU."""

from itertools import product

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import Cost, use_portable_device_path
from tests.support.helpers import corrupt_labels, make_blobs, record_outcome
from tests.support.kernels import to_triton_device

X, LABELS = make_blobs(60, 3, 4)
X = X.astype(np.float32)
CLASSES = corrupt_labels(LABELS)
DISTANT_POINTS = np.where(LABELS[:, None] > 1, 1e9 * LABELS[:, None], X).astype(np.float32)
CASES = {
    "regular": (X, LABELS, {}),
    "unused labels": (X, 5 * LABELS + 2, {}),
    "negative labels": (X, LABELS - 2, {}),
    "huge labels": (X, LABELS * 2**40, {}),
    "noise": (X, LABELS - 1, {"noise_label": -1}),
    "all noise": (X, LABELS * 0, {"noise_label": 0}),
    "ignored class": (X, LABELS, {"ignore_index": 2}),
    "one cluster": (X, LABELS * 0, {}),
    "one cluster, strict": (X, LABELS * 0, {"force_finite": False}),
    "NaN": (np.where(X[3, 1] == X, np.nan, X), LABELS, {}),
    "singular": (X[:, [0, 1, 1]], LABELS, {}),
    "equal centroids": (np.r_[X[:30], X[:30]], np.arange(60) // 30, {}),
    "distant constant clusters": (DISTANT_POINTS, LABELS, {}),
    "zero row": (X * (np.arange(60) > 0)[:, None], LABELS, {}),
    "one cluster per row": (X, np.arange(60), {}),
    "underflow": (np.random.default_rng(0).normal(size=(60, 9)).astype(np.float32) * 1e-30, LABELS, {}),
}


def evaluate_metric(name, inputs, options):
    return xcm.evaluate(*inputs, metrics=name, **options)[name]


@pytest.mark.parametrize("case", CASES)
def test_outcome_equals_that_on_the_host(case):
    features, labels, options = CASES[case]
    inputs = features, labels, CLASSES
    for name in ("MSEI", "CHI", "DBI", "LDRI", "KDI", "ARI", "NMI"):
        expected, expected_warnings = record_outcome(evaluate_metric, name, inputs, options)
        with use_portable_device_path():
            actual, actual_warnings = record_outcome(
                evaluate_metric, name, list(map(torch.tensor, inputs)), options
            )
        assert actual_warnings == expected_warnings, name
        assert actual == (
            expected
            if isinstance(expected, str)
            else pytest.approx(expected, rel=1e-6, abs=1e-20, nan_ok=True)
        ), name


@pytest.mark.triton
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_silhouette_outcome_equals_that_on_the_host(case, distance):
    features, labels, options = CASES[case]
    inputs, options = (features, labels, CLASSES), options | {"metric": distance}
    expected, expected_warnings = record_outcome(evaluate_metric, "SI", inputs, options)
    with xcm.config(kernels="triton"):
        actual, actual_warnings = record_outcome(evaluate_metric, "SI", to_triton_device(*inputs), options)
    assert actual_warnings == expected_warnings
    assert actual == (expected if isinstance(expected, str) else pytest.approx(expected, abs=1e-6))


LABEL_FORMS = {
    "integers": torch.tensor,
    "column": lambda labels: torch.tensor(labels[:, None]),
    "bool": lambda labels: torch.tensor(labels > 1),
    "floats": lambda labels: torch.tensor(labels).float(),
    "NumPy": lambda labels: labels,
    "NumPy bool": lambda labels: labels > 1,
    "NumPy floats": lambda labels: labels.astype(float),
}
IRREGULAR_LABEL_FORMS = {
    f"{library} with {value}": lambda labels, to_array=to_array, value=value: to_array(
        np.where(labels == 1, value, labels)
    )
    for value in (0.5, -0.5, np.nan, np.inf, 1e30)
    for library, to_array in (("torch", torch.tensor), ("NumPy", np.asarray))
}


@pytest.mark.parametrize("form", LABEL_FORMS)
@use_portable_device_path()
def test_regular_input_reads_no_single_value(form):
    inputs = torch.tensor(X), LABEL_FORMS[form](LABELS), LABEL_FORMS[form](CLASSES)
    with Cost() as cost:
        xcm.evaluate(*inputs, metrics=["CHI", "DBI", "DRI", "ARI"])
    assert set(cost.syncs) <= (
        {"aten.lift_fresh.default"} if "NumPy" in form else set()
    )  # the labels' upload


@pytest.mark.parametrize("form", LABEL_FORMS | IRREGULAR_LABEL_FORMS)
def test_each_form_of_labels_has_the_outcome_of_the_host(form):
    labels = (LABEL_FORMS | IRREGULAR_LABEL_FORMS)[form](LABELS)
    noise_options = [{"noise_label": x} for x in (0, True, -1, 0.5, -0.5, np.nan)]
    for name, options in product(("CHI", "ARI"), ({}, {"ignore_index": 1}, *noise_options)):
        for labelings in ((labels, torch.tensor(CLASSES)), (torch.tensor(CLASSES), labels)):
            inputs = torch.tensor(X), *labelings
            expected, expected_warnings = record_outcome(evaluate_metric, name, inputs, options)
            with use_portable_device_path():
                actual, actual_warnings = record_outcome(evaluate_metric, name, inputs, options)
            assert actual_warnings == expected_warnings, (name, options)
            assert actual == (expected if isinstance(expected, str) else pytest.approx(expected, rel=1e-6)), (
                name,
                options,
            )


@use_portable_device_path(working_memory=2**30)
def test_a_few_large_labels_cost_no_more_than_compact_ones():
    features, byte_counts = torch.tensor(np.tile(X, 40)), []
    for labels in (LABELS, 1000 * LABELS):
        with Cost() as cost:
            xcm.davies_bouldin_index(features, torch.tensor(labels))
        byte_counts.append(cost.bytes)
    assert byte_counts[1] <= 2 * byte_counts[0]
