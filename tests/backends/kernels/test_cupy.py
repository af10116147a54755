"""CuPy's kernels against the portable form, and the self-test that enables them under kernels="auto"."""

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.helpers import corrupt_labels, make_blobs, to_floats
from tests.support.kernels import (
    COMMON_DEVICE_OPERATIONS,
    assert_pair_counts,
    get_self_test_results,
    make_label_pairs,
    record_launcher_calls,
    record_self_tests,
    reset_self_test_results,
    select_kernels_at_any_size,
    wrap_launcher,
)
from xp_cluster_metrics.backends import get_backend, select_compute_backend, selection
from xp_cluster_metrics.backends.operations.residuals import sum_radii, sum_residuals
from xp_cluster_metrics.backends.operations.row_view import Centers, RowView
from xp_cluster_metrics.backends.operations.segment_sums import find_cluster_rows

pytestmark = pytest.mark.gpu

X, LABELS = make_blobs(70, 3, 3)
INPUTS, METRICS = (X, LABELS, corrupt_labels(LABELS)), ["CHI", "DBI", "ARS"]
ALL_PASSED = dict.fromkeys(COMMON_DEVICE_OPERATIONS, True)


@pytest.fixture
def kernel_backend(cupy):
    """The backend with CuPy's kernels, which is selected for inputs of any size during the test."""
    with select_kernels_at_any_size():
        example = cupy.zeros(0)
        yield select_compute_backend(get_backend(example), example, 1)


@pytest.fixture
def launcher_calls(kernel_backend, monkeypatch):
    """The names of the operations whose launchers are called after their self-tests."""
    assert all(kernel_backend.kernels[name].is_enabled(kernel_backend) for name in COMMON_DEVICE_OPERATIONS)
    return record_launcher_calls(monkeypatch, "cupy")


def assert_scores_match_numpy(to_array, **options):
    actual = xcm.evaluate(*map(to_array, INPUTS), metrics=METRICS, **options)
    assert to_floats(actual) == pytest.approx(xcm.evaluate(*INPUTS, metrics=METRICS, **options), rel=1e-9)
    return actual


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8"])
@pytest.mark.parametrize(("row_count", "n_features", "n_clusters"), [(900, 1, 3), (100, 67, 4), (50, 6, 60)])
def test_residual_and_radius_sums(kernel_backend, launcher_calls, dtype, row_count, n_features, n_clusters):
    features, codes = make_blobs(row_count, n_features, n_clusters)
    offset = {"float32": 1e4, "float64": 1e11}.get(dtype, 30)
    features = kernel_backend.asarray((features.T + offset).astype(dtype)).T
    codes, indices = kernel_backend.asarray(codes), kernel_backend.asarray(np.arange(row_count)[::-2])
    anchors = kernel_backend.astype(features[find_cluster_rows(kernel_backend, codes, n_clusters)])

    def compute_sums(backend, view, offsets):
        per_feature = offsets is None
        return *sum_residuals(backend, view, anchors, per_feature), sum_radii(
            backend, view, Centers(anchors, offsets)
        )

    for view, offsets in (
        (RowView(features, None, codes, None, n_clusters), None),
        (RowView(features, indices, codes[indices], indices / 7, n_clusters), anchors * 0 + 0.1),
    ):
        float64_view = view._replace(X=kernel_backend.astype(features))
        actual_sums = compute_sums(kernel_backend, view, offsets)
        expected_sums = compute_sums(get_backend(features), float64_view, offsets)
        for actual, expected in zip(actual_sums, expected_sums, strict=True):
            np.testing.assert_allclose(actual.get(), expected.get(), rtol=1e-11, atol=1e-11, strict=True)
    assert launcher_calls == ["sum_residuals", "sum_radii"] * 2


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64"])
def test_pair_counts_for_every_integer_dtype(kernel_backend, launcher_calls, dtype):
    classes, clusters = map(kernel_backend.asarray, make_label_pairs(dtype, 2, 700, (3, 4)))
    assert_pair_counts(kernel_backend, classes, clusters, (3, 4))
    assert launcher_calls == ["count_pairs_in_range"]


@pytest.mark.parametrize(
    ("batch_size", "row_count", "table_shape"),
    [(1, 9001, (2, 2)), (3, 4097, (5, 1)), (9, 1, (2, 3)), (1, 600, (90, 400)), (2, 0, (2, 2))],
)
def test_pair_counts_for_any_shape_and_strides(
    kernel_backend, launcher_calls, monkeypatch, batch_size, row_count, table_shape
):
    from xp_cluster_metrics.backends.kernels.cupy import counting

    launches, launch_kernel = [], counting.launch_kernel
    monkeypatch.setattr(counting, "launch_kernel", lambda *args: launches.append(launch_kernel(*args)))
    labelings = make_label_pairs("int64", batch_size, 2 * row_count, table_shape)
    classes, clusters = map(kernel_backend.asarray, labelings)
    assert_pair_counts(kernel_backend, classes[:, ::-2], clusters.T.copy().T[:, :row_count], table_shape)
    assert len(launches) == (row_count > 0)


@pytest.mark.parametrize(
    "options", [{}, {"n_clusters": 5, "n_classes": 3}, {"n_clusters": 3, "n_classes": 3, "noise_label": 0}]
)
def test_scores_match_numpy(kernel_backend, launcher_calls, options):
    assert_scores_match_numpy(kernel_backend.asarray, **options)
    assert set(launcher_calls) >= {"sum_residuals", "sum_radii"}


def test_nan_features_are_detected(kernel_backend, launcher_calls):
    features = kernel_backend.asarray(np.where(np.arange(len(X))[:, None] == 9, np.nan, X).astype(np.float32))
    assert np.isnan(float(xcm.mean_squared_error_index(features, LABELS, n_clusters=3)))
    with pytest.raises(ValueError, match="NaN"):
        xcm.mean_squared_error_index(features, LABELS)
    assert launcher_calls


def test_self_tests_run_once_per_device(kernel_backend, to_device, monkeypatch):
    self_tests = record_self_tests(monkeypatch)
    with reset_self_test_results("cupy"):
        for device_id, expected_count in ((1, 3), (1, 3), (0, 6)):
            scores = assert_scores_match_numpy(lambda x, device_id=device_id: to_device(device_id, x))
            assert len(self_tests) == expected_count and scores["DBI"].device.id == device_id
        assert get_self_test_results("cupy") == ALL_PASSED


def test_build_failure_disables_only_that_kernel(kernel_backend, monkeypatch):
    from xp_cluster_metrics.backends.kernels.cupy import counting
    from xp_cluster_metrics.backends.kernels.cupy.launch import compile_rawkernel, launch_kernel

    def call_unsupported_builtin(*arguments):
        sorted(arguments)

    invalid_kernel = compile_rawkernel(call_unsupported_builtin)
    monkeypatch.setattr(counting, "launch_kernel", lambda _, *args: launch_kernel(invalid_kernel, *args))
    with (
        reset_self_test_results("cupy"),
        pytest.warns(RuntimeWarning, match="count_pairs_in_range.*failed") as caught,
    ):
        assert_scores_match_numpy(kernel_backend.asarray)
        assert_scores_match_numpy(kernel_backend.asarray)
        assert get_self_test_results("cupy") == ALL_PASSED | {"count_pairs_in_range": False}
    assert len(caught) == 1


def test_incorrect_kernel_is_disabled_with_one_warning(kernel_backend, monkeypatch):
    def ignore_weights(launcher, backend, view, centers):
        return launcher(backend, view._replace(weights=None), centers)

    wrap_launcher(monkeypatch, "cupy", "sum_radii", ignore_weights)
    with (
        reset_self_test_results("cupy"),
        pytest.warns(RuntimeWarning, match="sum_radii.*did not match") as caught,
    ):
        assert_scores_match_numpy(kernel_backend.asarray, sample_weight=1 + np.arange(len(LABELS)) % 3)
        assert_scores_match_numpy(kernel_backend.asarray)
    assert len(caught) == 1


def test_small_inputs_and_the_portable_setting_launch_no_kernel(kernel_backend, launcher_calls, monkeypatch):
    with xcm.config(kernels="portable"):
        assert_scores_match_numpy(kernel_backend.asarray)
    with monkeypatch.context() as patch:
        patch.setattr(selection, "MIN_SORTED_ELEMENTS", X.size + 1)
        assert_scores_match_numpy(kernel_backend.asarray)
    assert not launcher_calls
