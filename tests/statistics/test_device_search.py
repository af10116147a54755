"""The neighbor metrics through the Triton search give the values of the CPU's."""

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.helpers import make_blobs, to_floats
from tests.support.kernels import record_launcher_calls, to_triton_device

pytestmark = pytest.mark.triton
X, LABELS = make_blobs(90, 5, 4, separation=0.7)
INPUTS = {"offset": X + 1e4, "grid": np.round(X), "copies": X[np.arange(90) % 7]}


@pytest.mark.parametrize(
    ("case", "metric"),
    [("offset", "euclidean"), ("grid", "cosine"), ("grid", "inner_product"), ("copies", "euclidean")],
)
@pytest.mark.parametrize("has_reference", [False, True])
def test_scores_and_neighbors(case, metric, has_reference, monkeypatch):
    def run_search(features, labels):
        reference = (features[30:], labels[30:]) if has_reference else None
        queries = slice(30 if has_reference else None)
        metrics = ["precision@3", "knn_accuracy"]
        scores = xcm.evaluate(
            features[queries],
            labels[queries],
            metrics=metrics,
            metric=metric,
            reference=reference,
            noise_label=None if metric == "euclidean" else 2,
        )
        neighbors = xcm.nearest_neighbors(
            features[queries], 3, reference=reference and reference[0], metric=metric
        )
        return to_floats(scores), neighbors.indices.tolist()

    features, operation_names = INPUTS[case].astype(np.float32), record_launcher_calls(monkeypatch, "triton")
    expected_scores, expected_indices = run_search(features, LABELS)
    with xcm.config(kernels="triton"):
        actual_scores, actual_indices = run_search(*to_triton_device(features, LABELS))
    assert actual_scores == pytest.approx(expected_scores, rel=1e-6) and actual_indices == expected_indices
    assert operation_names.count("find_shortlists") == 2
