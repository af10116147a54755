"""`compare` does not select a candidate that improves its score by labeling many rows as noise."""

import pickle

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.support.helpers import corrupt_labels, make_blobs

X, Y_PRED = make_blobs(60, 2, 3, separation=4)
Y_TRUE = corrupt_labels(Y_PRED)
ALL_NOISE = np.full(60, -1)


def mark_outer_rows_as_noise(scored_count, features=X, labels=Y_PRED):
    """Label all but the `scored_count` rows nearest their centroids as noise, which improves most scores."""
    centroid_distances = np.linalg.norm(features - xcm.centroids(features, labels)[labels], axis=1)
    return np.where(np.argsort(np.argsort(centroid_distances)) < scored_count, labels, -1)


NOISY_CANDIDATES = {
    "all": Y_PRED,
    "most": mark_outer_rows_as_noise(57),
    "half": mark_outer_rows_as_noise(30),
    "few": mark_outer_rows_as_noise(12),
    "none": ALL_NOISE,
}
NOISE_BIASED_METRICS = ["SI", "DBI", "MSEI"]


def test_best_candidate_has_enough_coverage(backend):
    candidates = {name: backend.to_array(labels) for name, labels in NOISY_CANDIDATES.items()}
    comparison = xcm.compare(backend.to_array(X), candidates, metrics=NOISE_BIASED_METRICS, noise_label=-1)
    assert comparison.best == dict.fromkeys(NOISE_BIASED_METRICS, "most")
    assert comparison.coverage == pytest.approx({"all": 1, "most": 0.95, "half": 0.5, "few": 0.2, "none": 0})
    is_scored = NOISY_CANDIDATES["few"] >= 0
    assert comparison.scores["SI"]["few"] == pytest.approx(
        compute_reference("silhouette_index", X[is_scored], Y_PRED[is_scored]), abs=1e-4
    )


@pytest.mark.parametrize(
    ("min_coverage", "best"), [(1, "all"), (0.96, "all"), (0.5, "half"), (0.3, "half"), (0, "few")]
)
def test_min_coverage(min_coverage, best):
    comparison = xcm.compare(
        X, NOISY_CANDIDATES, metrics=NOISE_BIASED_METRICS, noise_label=-1, min_coverage=min_coverage
    )
    assert comparison.best == dict.fromkeys(NOISE_BIASED_METRICS, best)


@pytest.mark.parametrize("min_coverage", [-0.1, 1.5, np.nan])
def test_min_coverage_outside_the_unit_interval_raises(min_coverage):
    with pytest.raises(ValueError, match="min_coverage"):
        xcm.compare(X, NOISY_CANDIDATES, noise_label=-1, min_coverage=min_coverage)


def test_min_coverage_is_relative_to_the_maximum_coverage():
    comparison = xcm.compare(
        X,
        {n: mark_outer_rows_as_noise(n) for n in (30, 28, 20)},
        metrics=NOISE_BIASED_METRICS,
        noise_label=-1,
    )
    assert comparison.best == dict.fromkeys(NOISE_BIASED_METRICS, 28)


def test_min_coverage_applies_to_external_metrics():
    candidates = {"all": Y_PRED, "correct rows only": np.where(Y_PRED == Y_TRUE, Y_PRED, -1)}
    comparison = xcm.compare(None, candidates, y_true=Y_TRUE, metrics=["ARS", "ACC"], noise_label=-1)
    assert (
        comparison.best == {"ARS": "all", "ACC": "all"} and comparison.scores["ARS"]["correct rows only"] == 1
    )
    assert comparison.coverage == pytest.approx({"all": 1, "correct rows only": np.mean(Y_PRED == Y_TRUE)})


def test_coverage_is_a_fraction_of_the_total_weight():
    weights = np.where(NOISY_CANDIDATES["half"] >= 0, 40, np.arange(60) % 2)
    comparison = xcm.compare(X, NOISY_CANDIDATES, metrics="SI", noise_label=-1, sample_weight=weights)
    assert comparison.best == {"SI": "half"}
    assert comparison.coverage == pytest.approx(
        {name: weights[labels >= 0].sum() / weights.sum() for name, labels in NOISY_CANDIDATES.items()}
    )


def test_min_coverage_does_not_apply_to_dbcv():
    """DBCV penalizes noise in its formula, so its best candidate may be below `min_coverage`."""
    candidates = {"shuffled": np.roll(Y_PRED, 1), "half": NOISY_CANDIDATES["half"]}
    comparison = xcm.compare(X, candidates, metrics=["DBCVI", "SI"], noise_label=-1)
    assert comparison.best == {"DBCVI": "half", "SI": "shuffled"}


def test_elbow_ignores_candidates_with_low_coverage():
    features, labels = make_blobs(120, 4, 4, separation=8)
    candidates = {k: np.minimum(labels, k - 1) for k in (1, 2, 3, 4)}
    candidates |= {k: np.where(np.arange(120) < k - 4, np.arange(120) + 4, labels) for k in (5, 6, 12)}
    baseline = xcm.compare(features, candidates, metrics="MSEI")
    low_coverage_labels = np.where(labels < 2, mark_outer_rows_as_noise(20, features, labels), -1)
    comparison = xcm.compare(
        features, candidates | {"few": low_coverage_labels}, metrics="MSEI", noise_label=-1
    )
    assert comparison.best == baseline.best and list(comparison.by_elbow) == ["MSEI"]


def test_table_shows_coverage_only_if_rows_were_dropped():
    lines = str(xcm.compare(X, NOISY_CANDIDATES, metrics="SI", noise_label=-1)).splitlines()
    table_lines = lines[1 : 1 + len(NOISY_CANDIDATES)]
    notes = lines[1 + len(NOISY_CANDIDATES) :]
    assert [line.split()[0] for line in table_lines if "*" in line] == ["most"]
    assert "coverage" in lines[0] and any("cover" in note.lower() for note in notes)
    for options in ({}, {"noise_label": -1}, {"sample_weight": np.arange(60) % 7 / 10 + 1}):
        comparison = xcm.compare(X, {"a": Y_PRED, "b": Y_TRUE}, metrics="SI", **options)
        assert comparison.coverage == {"a": 1, "b": 1} and "cover" not in str(comparison).lower()


def test_table_marks_excluded_candidates_per_metric():
    comparison = xcm.compare(X, NOISY_CANDIDATES, metrics=["DBCV", "SI"], noise_label=-1)
    assert comparison.excluded == {"SI": ("half", "few", "none")}
    lines = str(comparison).splitlines()
    assert [line.split().count("x") for line in lines[1:6]] == [0, 0, 1, 1, 1] and "x excluded" in lines[6]
    comparison = xcm.compare(X, NOISY_CANDIDATES, metrics="SI", noise_label=-1, min_coverage=0)
    assert not comparison.excluded and "excluded" not in str(comparison)


def test_a_pickle_without_the_newer_attributes_can_be_printed():
    comparison = xcm.compare(X, NOISY_CANDIDATES, metrics="SI", noise_label=-1)
    del vars(comparison)["excluded"], vars(comparison)["weak_elbows"]
    restored = pickle.loads(pickle.dumps(comparison))
    assert (restored.excluded, restored.weak_elbows) == ({}, ()) and "most" in str(restored)


def test_coverage_equal_to_min_coverage_is_eligible():
    row_indices = np.arange(100)
    y_true = row_indices % 2
    candidates = {
        "most": np.where(row_indices < 80, row_indices % 3, -1),
        "least": np.where(row_indices < 72, y_true, -1),
    }
    assert 0.9 * 0.8 > 0.72  # the threshold rounds to slightly above the coverage
    comparison = xcm.compare(None, candidates, y_true=y_true, metrics="ARS", noise_label=-1)
    assert comparison.best["ARS"] == "least"
