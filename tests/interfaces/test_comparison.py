"""The scores, best candidates, elbows and table of `compare`."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.reference.pairwise import compute_distances
from tests.support.candidates import make_kmeans_candidates
from tests.support.helpers import compute_score_or_none, corrupt_labels, make_blobs

X, Y_PRED = make_blobs(200, 6, 4, separation=5)
Y_TRUE = corrupt_labels(Y_PRED)
KMEANS_CANDIDATES = make_kmeans_candidates(X)


@pytest.mark.parametrize(
    "options", [{}, {"metric": "manhattan", "noise_label": 1, "sample_weight": np.arange(200) % 3}]
)
def test_scores_match_evaluate(backend, options):
    metrics = ["SI", "DHI", "DI", "CHI", "ARS"]
    candidates = {
        "one": Y_PRED * 0,
        "true": Y_PRED,
        "strings": Y_TRUE.astype(str) if not options else Y_TRUE,
        "many": np.arange(200) % 70,
    }
    with xcm.config(working_memory=2**19):
        comparison = xcm.compare(backend.to_array(X), candidates, metrics=metrics, y_true=Y_TRUE, **options)
    for name, labels in candidates.items():
        expected = xcm.evaluate(X, labels, Y_TRUE, metrics=metrics, finite_value=np.nan, **options)
        assert {key: comparison.scores[key][name] for key in metrics} == pytest.approx(
            expected, rel=1e-9 if backend.has_float64 else 1e-4, nan_ok=True
        )


@pytest.mark.parametrize("convert", [np.float32, scipy.sparse.csr_array])
def test_tiles_are_computed_once_for_all_candidates(tile_calls, convert):
    comparison = xcm.compare(
        convert(X), {**KMEANS_CANDIDATES, 150: np.arange(200) % 150}, metrics=["SI", "mcclain_rao_index"]
    )
    assert len(tile_calls) == 1
    assert comparison.scores["SI"][5] == pytest.approx(
        compute_score_or_none("SI", X, KMEANS_CANDIDATES[5]), abs=1e-6
    )


def test_best_uses_direction_or_elbow_and_skips_undefined_scores():
    metrics = ["SI", "CHI", "DBI", "BI", "MSEI", "DRI", "RSI", "MNS"]
    comparison = xcm.compare(X, KMEANS_CANDIDATES, metrics=metrics, y_true=Y_PRED)
    assert comparison.best == {**dict.fromkeys(metrics, 4), "MNS": None}
    assert comparison.by_elbow == ("MSEI", "DRI", "RSI") and comparison.n_clusters == {
        k: k for k in KMEANS_CANDIDATES
    }
    assert np.isnan(comparison.scores["SI"][1]) and "only one cluster" in comparison.undefined["SI"][1]
    assert xcm.compare(X, KMEANS_CANDIDATES, metrics="SI", finite_value=9).best == {"SI": 4}
    assert xcm.compare(X, [Y_PRED * 0], metrics="SI").best == {"SI": None}
    equal_k_comparison = xcm.compare(X, [np.roll(Y_PRED, 1), Y_PRED, np.roll(Y_PRED, 2)], metrics="MSEI")
    assert equal_k_comparison.best == {"MSEI": 1} and not equal_k_comparison.by_elbow


def test_overflowing_determinants_are_still_ranked():
    features, labels = make_blobs(900, 60, 70, separation=1e4)
    comparison = xcm.compare(
        features, {"worse": np.r_[labels[1:3], labels[2:]], "true": labels}, metrics="DRI"
    )
    assert xcm.compare(features * 1e3, {"worse": labels[::-1], "true": labels}, metrics="KDI").best == {
        "KDI": "true"
    }
    assert comparison.best == {"DRI": "true"} and comparison.scores["DRI"] == {
        "worse": np.inf,
        "true": np.inf,
    }


def test_table_frame_and_errors(capsys):
    comparison = xcm.compare(
        X, pd.DataFrame({"a\nb": Y_PRED, "none": Y_PRED * 0}), metrics=["SI"], progress=True
    )
    assert "tile" in capsys.readouterr().err
    assert [line.split() for line in str(comparison).splitlines()[:3]] == [
        ["candidate", "K", "SI"],
        ["a\\nb", "4", f"{compute_score_or_none('SI', X, Y_PRED):.5g}", "*"],
        ["none", "1", "undefined"],
    ]
    assert comparison.to_frame().loc["a\nb", "SI"] == comparison.scores["SI"]["a\nb"]
    with pytest.raises(ValueError, match="Candidate 'short': y_pred has 5"):
        xcm.compare(X, {"fine": Y_PRED, "short": Y_PRED[:5]})


def test_all_noise_candidate_is_undefined():
    comparison = xcm.compare(
        X, {0.1: Y_PRED * 0 - 1, 0.5: Y_PRED}, metrics=["SI", "CHI", "DBCVI"], noise_label=-1
    )
    assert set(comparison.best.values()) == {0.5} and comparison.n_clusters == {0.1: 0, 0.5: 4}
    assert all(list(causes) == [0.1] for causes in comparison.undefined.values())


def test_precomputed_distances_with_centroid_metrics_raise():
    with pytest.raises(ValueError, match="CHI, DBI can't be computed from precomputed"):
        xcm.compare(
            compute_distances(X), KMEANS_CANDIDATES, metrics=["SI", "CHI", "DBI"], metric="precomputed"
        )


def test_y_true_is_used_or_reported_as_unused():
    assert list(xcm.compare(X, KMEANS_CANDIDATES).scores) == ["SI", "CHI", "DBI"]
    comparison = xcm.compare(X, KMEANS_CANDIDATES, y_true=Y_PRED)
    assert comparison.best == dict.fromkeys(["SI", "CHI", "DBI", "ARI"], 4) and "not used" not in str(
        comparison
    )
    assert xcm.compare(None, KMEANS_CANDIDATES, y_true=Y_PRED).best == {"ARI": 4}
    assert "y_true was not used" in str(xcm.compare(X, KMEANS_CANDIDATES, metrics="SI", y_true=Y_PRED))


def test_columns_with_another_distance_are_marked():
    comparison = xcm.compare(X, KMEANS_CANDIDATES, y_true=Y_PRED, metric="cosine")
    header = str(comparison).splitlines()[0].split()
    assert header[2:] == ["SI", "CHI", "(euclidean)", "DBI", "(euclidean)", "ARI"]
    assert "metric='cosine' did not apply to CHI, DBI." in str(comparison)
    assert not xcm.compare(X, KMEANS_CANDIDATES, metric="l2").other_distances


@pytest.mark.parametrize(
    ("cluster_counts", "edge"),
    [((2, 3, 4), "largest"), ((4, 5, 6), "smallest"), ((3, 4, 5), None), ((3, 4), None)],
)
def test_best_k_at_the_edge_of_the_range_is_reported(cluster_counts, edge):
    comparison = xcm.compare(X, {f"k={k}": KMEANS_CANDIDATES[k] for k in cluster_counts}, metrics="SI")
    assert comparison.at_edge.get("SI") == edge
    assert (f"SI: the best K, 4, is the {edge}" in str(comparison)) == bool(edge)


def test_precomputed_distances_are_compared_by_silhouette():
    features, labels = make_blobs(40)
    comparison = xcm.compare(
        np.linalg.norm(features[:, None] - features, axis=2), [labels], metric="precomputed"
    )
    assert comparison.scores == {"SI": {0: pytest.approx(xcm.silhouette_index(features, labels))}}


def test_concave_error_curve_has_no_elbow():
    candidates = {2: [0, 0, 0, 0, 1, 1], 3: [0, 0, 0, 0, 1, 2], 4: [0, 0, 3, 3, 1, 2]}
    comparison = xcm.compare([[0], [1], [50], [51], [100], [101]], candidates, metrics="SSEI")
    assert (comparison.best["SSEI"], comparison.by_elbow) == (4, ())


def make_nested_candidates():
    """Return six collinear blobs, ever closer, and labels that merge (K < 6) or split (K > 6) them."""
    labels = np.arange(120) % 6
    features = np.array([0, 900, 1200, 1300, 1340, 1360.0])[labels, None] + make_blobs(120, 2, 1)[0]
    merged = {k: np.minimum(labels, k - 1) for k in range(2, 7)}
    return features, merged | {
        k: np.where(np.arange(120) % 12 < k - 6, labels + 6, labels) for k in (7, 8, 11)
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("g_plus_index", {}),
        ("duda_hart_index", {}),
        ("mcclain_rao_index", {}),
        ("sd_scatter_index", {}),
        ("ball_hall_index", {"per_sample": True}),
    ],
)
def test_non_monotone_metrics_select_the_best_score(name, options):
    features, candidates = make_nested_candidates()
    expected = {k: compute_reference(name, features, labels, **options) for k, labels in candidates.items()}
    comparison = xcm.compare(features, candidates, metrics={name: options})
    assert comparison.best == {name: min(expected, key=expected.get)} and not comparison.by_elbow


def test_monotone_metrics_select_an_elbow():
    metrics = ["SSEI", "MSEI", "BHI", "RSI", "LSRI", "BRI", "LDRI"]
    assert list(xcm.compare(*make_nested_candidates(), metrics=metrics).by_elbow) == metrics


@pytest.mark.parametrize("n_features", [1, 2, 8, 40])
def test_the_elbow_of_noise_is_weak(n_features):
    features = make_blobs(300, n_features, 1)[0]
    metrics = ["MSEI", "RSI", "LDRI"]
    comparison = xcm.compare(features, make_kmeans_candidates(features), metrics=[*metrics, "CHI"])
    assert list(comparison.weak_elbows) == metrics
    assert "MSEI, RSI, LDRI: the elbow is too weak to trust" in str(comparison)


def test_the_elbow_of_planted_clusters_is_not_weak():
    for candidates in (KMEANS_CANDIDATES, {k: KMEANS_CANDIDATES[k] for k in (2, 4, 8)}):
        comparison = xcm.compare(X, candidates, metrics=["MSEI", "RSI", "DRI", "HS"], y_true=Y_PRED)
        assert len(comparison.by_elbow) == 4 and "weak" not in str(comparison)


def test_a_perfect_score_does_not_make_an_elbow_weak():
    candidates = {1: [0] * 6, 2: [0, 0, 0, 1, 1, 1], 3: [0, 0, 0, 1, 1, 2], 6: range(6)}
    for features in ([[0], [0], [0], [90], [90], [90]], [[0], [1], [2], [90], [91], [92]]):
        comparison = xcm.compare(features, candidates, metrics="MSEI")
        assert (comparison.best, comparison.weak_elbows) == ({"MSEI": 2}, ())
