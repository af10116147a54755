"""Accuracy, singularity and scale of the centroid family."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import use_portable_device_path
from tests.support.helpers import (
    assert_matches_reference,
    compute_score_or_none,
    list_metric_names,
    make_blobs,
    measure_peak_mib,
    to_floats,
)
from xp_cluster_metrics.backends.operations import row_view
from xp_cluster_metrics.statistics import moments

X, Y = make_blobs(400, 5, 4)


def compute_exact_det_ratio(data, labels):
    def compute_determinant(matrix):
        determinant = 1
        for i in range(len(matrix)):
            determinant *= matrix[i, i]
            matrix[i + 1 :] -= np.outer(matrix[i + 1 :, i] / matrix[i, i], matrix[i])
        return determinant

    def compute_scatter(points):
        centered = points - points.sum(0) / len(points)
        return centered.T @ centered

    points = np.vectorize(Fraction, [object])(data)
    return float(
        compute_determinant(compute_scatter(points))
        / compute_determinant(sum(compute_scatter(points[labels == k]) for k in set(labels)))
    )


@pytest.mark.parametrize("case", ["ill-conditioned", "far apart", "mixed units"])
def test_det_ratio_against_exact_arithmetic(case):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]
    data = {
        "ill-conditioned": (X * np.logspace(0, -5.5, 5)) @ rotation,
        "far apart": make_blobs(400, 5, 4, separation=1e8)[0],
        "mixed units": X * np.logspace(-90, 90, 5),
    }[case][:80]
    assert xcm.det_ratio_index(data, Y[:80]) == pytest.approx(compute_exact_det_ratio(data, Y[:80]), rel=1e-9)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", ["DRI", "LDRI", "trace_wib_index", "KDI", "scott_symons_index"])
def test_variance_within_rounding_error_is_singular_in_any_units(name, dtype):
    units = np.array([1, 64, 1, 1 / 64, 1, 8])
    for dependent_column in (X @ [0.1, 0.2, 0.3, -0.4, 0.7], np.full(400, 0.3), 0.7 * Y):
        assert compute_score_or_none(name, (np.c_[X, dependent_column] * units).astype(dtype), Y) is None
    assert (
        compute_score_or_none(name, (np.c_[X, np.sin(np.arange(400))] * units).astype(dtype), Y) is not None
    )


@pytest.mark.parametrize("name", ["DRI", "LDRI", "trace_wib_index"])
def test_drop_degenerate(backend, name):
    centered = X - X.mean(1, keepdims=True)
    padded = np.c_[np.zeros(400), centered / centered.std(1, keepdims=True), np.full(400, 7.1)].astype(
        np.float32
    )
    actual = compute_score_or_none(name, backend.to_array(padded), backend.to_array(Y), drop_degenerate=True)
    assert actual == pytest.approx(
        compute_score_or_none(name, padded[:, 1:5], Y), rel=1e-3 if backend.name.endswith("float64") else 1e-5
    )
    assert (
        compute_score_or_none(name, backend.to_array(np.c_[X, Y]), backend.to_array(Y), drop_degenerate=True)
        is None
    )


def test_drop_degenerate_keeps_nonsingular_directions_with_distant_clusters():
    data = make_blobs(400, 5, 4, separation=1e7)[0]
    actual = compute_score_or_none("LDRI", np.c_[data, np.ones(400)], Y, drop_degenerate=True)
    assert actual == pytest.approx(compute_score_or_none("LDRI", data, Y), rel=1e-9)


def test_overflow_is_not_the_fallback():
    data, labels = make_blobs(900, 60, 70, separation=1e4)
    with pytest.warns(RuntimeWarning, match="log_det_ratio_index"):
        assert xcm.det_ratio_index(data, labels) == np.finfo(float).max
    assert xcm.det_ratio_index(data, labels, force_finite=False) == np.inf
    with pytest.warns(RuntimeWarning, match="too small.*log=True"):
        assert xcm.ksq_detw_index(data * 1e-9, labels) == 0


def test_undefined_results():
    with pytest.warns(xcm.UndefinedMetricWarning, match="only one cluster") as caught:
        assert xcm.davies_bouldin_index(X, Y * 0) == 1e10
    assert caught[0].filename == __file__
    assert xcm.davies_bouldin_index(X, Y * 0, finite_value=5) == 5
    with pytest.raises(xcm.UndefinedMetricError, match="only one cluster"):
        xcm.davies_bouldin_index(X, Y * 0, force_finite=False, finite_value=5)


@pytest.mark.parametrize("name", ["DBI", "XBI", "BI", "LSRI", "sd_separation_index"])
def test_the_same_rows_in_another_order_have_the_same_centroid(name):
    assert compute_score_or_none(name, np.r_[X, X[::-1]], np.arange(800) // 400) is None


@pytest.mark.parametrize("kernels", ["portable", "numba"])
def test_an_outlier_as_the_first_row(kernels):
    data, labels = np.random.default_rng(0).normal(size=(300_000, 1)), np.zeros(300_000, int)
    data[0], weights = 1e9, np.r_[1e-30, np.ones(299_999)]
    with xcm.config(kernels=kernels):
        assert xcm.mean_squared_error_index(data, labels, sample_weight=weights) == pytest.approx(
            data[1:].var(), rel=1e-11
        )


@pytest.mark.parametrize("kernels", ["portable", "numba"])
@pytest.mark.parametrize("shape", [(70_000, 9, 7), (3000, 700, 300)])
def test_threaded_chunks(kernels, shape):
    data, labels = make_blobs(*shape)
    for layout in (data.astype(np.float32), np.asfortranarray(data)):
        with xcm.config(kernels=kernels):
            for name in ("calinski_harabasz_index", "sd_scatter_index", "pbm_index"):
                assert_matches_reference(name, layout, labels, 1e-6 if layout.itemsize == 4 else 1e-9)


def test_memory_with_many_clusters():
    data, labels = make_blobs(12_000, 2, 6000)
    with xcm.config(working_memory=2**23):
        assert (
            measure_peak_mib(
                lambda: xcm.evaluate(data, labels, metrics=["CHI", "DBI", "wemmert_gancarski_index"])
            )
            < 10
        )
    data, labels = make_blobs(100_000, 2, 50_000)
    assert measure_peak_mib(lambda: xcm.calinski_harabasz_index(data, labels)) < 20


def test_a_memory_map_is_never_copied(tmp_path):
    data, labels = make_blobs(100_000, 64, 20)
    np.save(tmp_path / "X.npy", data)
    mapped, options = (
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        {"metrics": ["CHI", "DBI", "DRI"], "noise_label": 0},
    )
    with xcm.config(working_memory=2**22):
        assert measure_peak_mib(lambda: xcm.evaluate(mapped, labels, **options)) < 10
        assert xcm.evaluate(mapped, labels, **options) == xcm.evaluate(data, labels, **options)


def test_evaluate_computes_the_moments_once(monkeypatch):
    calls, compute_moments = [], moments.compute_moments
    monkeypatch.setattr(
        moments,
        "compute_moments",
        lambda *args, **kwargs: calls.append(1) or compute_moments(*args, **kwargs),
    )
    joint_scores = xcm.evaluate(X, Y, metrics=list_metric_names("centroid"), finite_value=0)
    assert len(calls) == 1
    xcm.evaluate(X, Y, metrics={"CHI": None, "SI": {"metric": "sqeuclidean"}})
    calls.pop()
    assert len(calls) == 1
    assert joint_scores == pytest.approx(
        {name: getattr(xcm, name)(X, Y, finite_value=0) for name in joint_scores}, rel=1e-12
    )


def test_autocast_and_matmul_precision_do_not_affect_scores():
    data, metrics = (
        torch.tensor(make_blobs(200, 40, 4)[0], dtype=torch.float32, requires_grad=True),
        ["DBI", "LDRI", "SI"],
    )
    expected = to_floats(xcm.evaluate(data, Y[:200], metrics=metrics))
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", dtype=torch.bfloat16):
            assert to_floats(xcm.evaluate(data, Y[:200], metrics=metrics)) == pytest.approx(
                expected, rel=1e-6
            )
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_distant_singleton_does_not_make_float32_singular():
    data, labels = np.r_[X, np.full((1, 5), 1e9)].astype(np.float32), np.r_[Y, 9]
    assert compute_score_or_none("KDI", data, labels) == pytest.approx(
        compute_score_or_none("KDI", data[:-1], Y) * 25 / 16
    )


def test_variance_just_above_rounding_error_is_nonsingular():
    plane = X[:, :2]
    nearly_collinear = np.c_[plane[:, 0], plane[:, 0] + 3e-7 * plane[:, 1]]
    for options in ({}, {"drop_degenerate": True}):
        assert compute_score_or_none("DRI", nearly_collinear, Y, **options) == pytest.approx(
            compute_score_or_none("DRI", plane, Y), rel=1e-7
        )


@pytest.mark.parametrize("name", ["DBI", "XBI", "HI", "pbm_index", "sd_separation_index"])
@pytest.mark.parametrize("scale", [1, 1e-12, 1e13, 1e30])
def test_tiled_centroid_distances_with_unused_codes(name, scale):
    data, labels = make_blobs(2400, 128, 140)
    data, labels = (data * scale).astype(np.float32), labels + 3 * (labels > 60)
    expected = compute_score_or_none(name, data.astype(np.float64), np.unique(labels, return_inverse=True)[1])
    with xcm.config(working_memory=2**18):
        assert compute_score_or_none(name, data, labels, n_clusters=150) == pytest.approx(expected, rel=3e-6)


def test_tiled_centroid_distances_match_the_reference():
    with xcm.config(working_memory=2**12):
        for name in ("davies_bouldin_index", "hartigan_index", "pbm_index", "sd_separation_index"):
            assert_matches_reference(name, *make_blobs(200, 3, 23))


@pytest.mark.parametrize("name", ["DBI", "XBI", "HI"])
@pytest.mark.parametrize("distance", [1e-22, 1e-25, 1e-40])
def test_a_centroid_distance_whose_square_underflows_in_float32(name, distance):
    data, labels = np.random.default_rng(0).normal(size=(260, 128)).astype(np.float32), np.arange(260) // 2
    data[:4] = distance * np.array([0, 0.1, 1, 1.2])[:, None]
    assert compute_score_or_none(name, data, labels) == pytest.approx(
        compute_score_or_none(name, data.astype(np.float64), labels), rel=1e-5
    )


def test_sums_too_large_for_the_cache_are_computed_in_cluster_order(monkeypatch):
    data, labels = make_blobs(300, 256, 40)
    expected = xcm.evaluate(data, labels, metrics=["CHI", "sd_scatter_index"])
    monkeypatch.setattr(row_view, "_MAX_CACHED_SUMS", 1)
    with xcm.config(working_memory=2**20):
        assert xcm.evaluate(data, labels, metrics=list(expected)) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("outlier", [1e3, 1e13])
def test_sync_free_s_dbw_is_nan_only_if_rounding_can_change_a_count(outlier):
    data, labels = np.random.default_rng(0).normal(size=(400, 2)), np.arange(400) % 4
    data[0], labels[0] = outlier, 4
    with use_portable_device_path():
        actual = float(xcm.s_dbw_index(torch.tensor(data), torch.tensor(labels), n_clusters=5))
    expected = np.nan if outlier > 1e10 else xcm.s_dbw_index(data, labels)
    assert actual == pytest.approx(expected, rel=1e-9, nan_ok=True)
