"""The per-cluster table of `cluster_report`."""

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.reference.pairwise import compute_distances, compute_silhouettes
from tests.support.helpers import corrupt_labels, make_blobs

X, Y_PRED = make_blobs(200, 6, 4, separation=5)
Y_TRUE = corrupt_labels(Y_PRED)


def test_report_matches_the_reference(backend):
    string_labels = np.array(["d", "c", "b", "a"])[Y_PRED]
    report = xcm.cluster_report(backend.to_array(X), string_labels, backend.to_array(Y_TRUE), noise_label="b")
    distance_matrix = compute_distances(X)
    is_cluster_c, is_scored = string_labels == "c", string_labels != "b"
    assert report.labels == ["a", "c", "d"] and report["size"]["c"] == 50
    assert report["spread"]["c"] == pytest.approx(
        distance_matrix[is_cluster_c][:, is_cluster_c].sum() / (50 * 49), rel=1e-5
    )
    assert report["silhouette"]["c"] == pytest.approx(
        compute_silhouettes(X[is_scored], string_labels[is_scored])[is_cluster_c[is_scored]].mean(), rel=1e-5
    )
    assert report["nearest"]["c"] == min(
        "ad", key=lambda other: distance_matrix[is_cluster_c][:, string_labels == other].mean()
    )
    assert (report["class"]["c"], report["purity"]["c"]) == (
        1,
        pytest.approx(np.mean(Y_TRUE[is_cluster_c] == 1)),
    )
    assert str(report).split()[:7] == ["cluster", *report.to_frame().columns]


def test_report_of_one_cluster():
    assert "undefined" in str(xcm.cluster_report(X, Y_PRED * 0))
