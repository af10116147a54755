"""Selection, self-test and fallback of device kernels under kernels="auto", tested with Triton's set."""

import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import xp_cluster_metrics as xcm
from tests.support.device_cost import Cost
from tests.support.helpers import corrupt_labels, make_blobs, to_floats
from tests.support.kernels import (
    COMMON_DEVICE_OPERATIONS,
    TRITON_DEVICE,
    allow_triton_on_cpu,
    get_kernel_set,
    get_self_test_results,
    inject_triton_fault,
    make_output_fault,
    raise_build_error,
    record_launcher_calls,
    record_self_tests,
    reset_self_test_results,
    restrict_triton_kernels,
    round_to_float32,
    skip_triton_self_tests,
    to_triton_device,
)
from xp_cluster_metrics.backends import get_backend, select_compute_backend
from xp_cluster_metrics.backends.kernels import kernel_set
from xp_cluster_metrics.backends.operations.counting import count_pairs
from xp_cluster_metrics.backends.operations.residuals import sum_radii, sum_residuals
from xp_cluster_metrics.backends.operations.row_view import Centers, RowView

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux"), pytest.mark.triton]
X, LABELS = make_blobs(70, 3, 3)
INPUTS = X, LABELS, corrupt_labels(LABELS)
METRIC_BY_OPERATION = {
    "sum_residuals": "MSEI",
    "sum_radii": "DBI",
    "count_pairs_in_range": "ARS",
    "summarize_distances": "SI",
}
# The index of an output tensor among the arguments of each operation's kernel.
OUTPUT_INDICES = {"sum_residuals": -1, "sum_radii": -1, "count_pairs_in_range": -4, "summarize_distances": -1}


@pytest.fixture
def untested_kernels():
    """A few of Triton's kernels are selected, also for CPU tensors, and no self-test has run yet."""
    with (
        allow_triton_on_cpu(),
        restrict_triton_kernels(*METRIC_BY_OPERATION, "compute_residual_gradient"),
        reset_self_test_results("triton"),
    ):
        yield


def assert_scores_match_numpy(*metrics):
    actual = xcm.evaluate(*to_triton_device(*INPUTS), metrics=metrics)
    assert to_floats(actual) == pytest.approx(xcm.evaluate(*INPUTS, metrics=metrics), rel=1e-9)


def assert_falls_back(operation_name, reason):
    """Assert that two calls give correct scores and one warning, which points at the caller's file."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_scores_match_numpy(METRIC_BY_OPERATION[operation_name])
    (warning,) = caught
    assert operation_name in str(warning.message) and reason in str(warning.message)
    assert warning.filename == __file__ and get_self_test_results("triton")[operation_name] is False


def skip_other_self_tests(operation_name):
    skip_triton_self_tests(*METRIC_BY_OPERATION.keys() - {operation_name})


def test_each_self_test_runs_once_on_first_use(untested_kernels, monkeypatch):
    self_tests = record_self_tests(monkeypatch)
    assert_scores_match_numpy("CHI")
    assert get_self_test_results("triton") == {"sum_residuals": True}
    assert_scores_match_numpy("DBI", "ARS", "SI", "DI")
    assert get_self_test_results("triton") == dict.fromkeys(METRIC_BY_OPERATION, True)
    launcher_calls = record_launcher_calls(monkeypatch, "triton")
    assert_scores_match_numpy("DBI", "ARS", "SI")
    assert sorted(self_tests) == sorted(set(launcher_calls)) == sorted(METRIC_BY_OPERATION)


@pytest.mark.parametrize("operation_name", METRIC_BY_OPERATION)
def test_build_failure_falls_back_unless_triton_is_required(untested_kernels, monkeypatch, operation_name):
    skip_other_self_tests(operation_name)
    inject_triton_fault(monkeypatch, operation_name, raise_build_error)
    assert_falls_back(operation_name, "C compiler")
    with xcm.config(kernels="triton"), pytest.raises(RuntimeError, match="C compiler"):
        assert_scores_match_numpy(METRIC_BY_OPERATION[operation_name])


@pytest.mark.parametrize("operation_name", METRIC_BY_OPERATION)
def test_self_test_rejects_one_incorrect_element(untested_kernels, monkeypatch, operation_name):
    def perturb_first_element(output):
        output.view(-1)[0] += 1e-3 * output.view(-1)[0] if output.is_floating_point() else 1

    skip_other_self_tests(operation_name)
    fault = make_output_fault(OUTPUT_INDICES[operation_name], perturb_first_element)
    inject_triton_fault(monkeypatch, operation_name, fault, int(operation_name == "summarize_distances"))
    assert_falls_back(operation_name, "did not match")


@pytest.mark.parametrize(
    "fault",
    [None, raise_build_error, make_output_fault(-1, lambda gradient: gradient.mul_(1.0001))],
    ids=["no fault", "build error", "incorrect output"],
)
def test_backward_kernel_has_a_self_test(untested_kernels, monkeypatch, recwarn, fault):
    skip_triton_self_tests("sum_residuals")
    features = torch.tensor(X, device=TRITON_DEVICE, requires_grad=True)
    if fault:
        inject_triton_fault(monkeypatch, "compute_residual_gradient", fault)
    xcm.sum_squared_error_index(features, LABELS).backward()
    assert features.grad.cpu().numpy() == pytest.approx(2 * (X - xcm.centroids(X, LABELS)[LABELS]), rel=1e-9)
    assert get_self_test_results("triton") == {"sum_residuals": True, "compute_residual_gradient": not fault}
    assert len(recwarn) == bool(fault)


def test_self_test_rejects_sums_with_float32_precision(untested_kernels, monkeypatch):
    inject_triton_fault(monkeypatch, "sum_residuals", make_output_fault(-1, round_to_float32))
    assert_falls_back("sum_residuals", "did not match")


def test_self_test_rejects_cancellation_in_matrix_products(untested_kernels, monkeypatch):
    from xp_cluster_metrics.backends.kernels.triton import distance_tiles

    monkeypatch.setattr(distance_tiles, "TRUSTED_FLOAT32", 0.0)
    assert_falls_back("summarize_distances", "did not match")


@pytest.mark.parametrize("operation_name", METRIC_BY_OPERATION)
def test_build_failure_after_the_self_test_falls_back(untested_kernels, monkeypatch, operation_name):
    skip_triton_self_tests(*METRIC_BY_OPERATION)
    inject_triton_fault(monkeypatch, operation_name, raise_build_error)
    with xcm.config(working_memory=2**12):  # splits the input into several chunks and tiles
        assert_falls_back(operation_name, "C compiler")


def test_out_of_memory_error_does_not_disable_a_kernel(untested_kernels, monkeypatch):
    def raise_out_of_memory(launch, arguments):
        raise torch.OutOfMemoryError

    for expected_results in ({}, {"sum_residuals": True}):  # during the self-test, then after it
        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
            inject_triton_fault(patch, "sum_residuals", raise_out_of_memory)
            assert_scores_match_numpy("MSEI")
        assert get_self_test_results("triton") == expected_results
        assert_scores_match_numpy("MSEI")


def test_only_the_self_tests_sync(untested_kernels):
    (features, clusters, classes), sync_counts = to_triton_device(*INPUTS), []
    for _ in range(2):
        with Cost() as cost:
            backend = select_compute_backend(get_backend(features), features, 1)
            view = RowView(features, None, clusters, None, 3)
            sum_residuals(backend, view, features[:3], False)
            sum_radii(backend, view, Centers(features[:3]))
            count_pairs(backend, classes, clusters, None, (3, 3))
        sync_counts.append(len(cost.syncs))
    assert sync_counts[0] > 0 and sync_counts[1] == 0
    assert get_self_test_results("triton") == dict.fromkeys(COMMON_DEVICE_OPERATIONS, True)


def test_only_tested_kernels_run_while_syncs_are_forbidden(untested_kernels, monkeypatch):
    skip_triton_self_tests("sum_residuals")
    launcher_calls = record_launcher_calls(monkeypatch, "triton")
    monkeypatch.setattr(get_kernel_set("triton"), "can_self_test", lambda backend: False)
    assert_scores_match_numpy("DBI", "ARS", "SI")
    assert set(launcher_calls) == {"sum_residuals"}
    assert get_self_test_results("triton") == {"sum_residuals": True}


@pytest.mark.gpu
@pytest.mark.skipif(TRITON_DEVICE != "cuda", reason="torch sees no CUDA device")
@pytest.mark.parametrize("is_tested", [False, True])
def test_graph_capture_runs_no_self_test(untested_kernels, is_tested):
    (features, labels), graph = to_triton_device(X, LABELS), torch.cuda.CUDAGraph()
    with xcm.config(kernels="auto" if is_tested else "portable"):
        xcm.mean_squared_error_index(features, labels, n_clusters=3)
    with torch.cuda.graph(graph):
        score = xcm.mean_squared_error_index(features, labels, n_clusters=3)
    features *= 2
    graph.replay()
    assert float(score) == pytest.approx(xcm.mean_squared_error_index(2 * X, LABELS), rel=1e-9)
    assert get_self_test_results("triton") == ({"sum_residuals": True} if is_tested else {})


def test_tracing_uses_no_kernel_and_no_self_test(untested_kernels):
    (features, labels), selected_backends = to_triton_device(X, LABELS), []

    def record_backend(x):
        selected_backends.append(select_compute_backend(get_backend(x), x, 1))
        return x

    make_fx(record_backend)(features)
    scores = torch.vmap(lambda x: xcm.mean_squared_error_index(x, labels, n_clusters=3))(features[None])
    assert float(scores[0]) == pytest.approx(xcm.mean_squared_error_index(X, LABELS), rel=1e-9)
    assert not selected_backends[0].kernels and not get_self_test_results("triton")


def test_concurrent_threads_run_one_self_test(untested_kernels, monkeypatch):
    features, barrier, launches = torch.tensor(X, device=TRITON_DEVICE), threading.Barrier(4), []

    def fail_after_delay(launch, arguments):
        launches.append(launch)
        time.sleep(0.1)
        raise_build_error(launch, arguments)

    def compute_score(_):
        barrier.wait()
        return float(xcm.mean_squared_error_index(features, LABELS))

    inject_triton_fault(monkeypatch, "sum_residuals", fail_after_delay)
    with pytest.warns(RuntimeWarning) as caught, ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(compute_score, range(4)))
    assert scores == pytest.approx([xcm.mean_squared_error_index(X, LABELS)] * 4, rel=1e-9)
    assert len(caught) == len(launches) == 1


@pytest.mark.parametrize(
    ("kernels", "element_count", "expects_triton"),
    [
        ("auto", 1, True),
        ("portable", 10**9, False),
        ("numba", 10**9, False),
        ("triton", 1, True),
    ],
)
def test_selection_depends_on_the_setting(kernels, element_count, expects_triton):
    features = torch.zeros(1, device=TRITON_DEVICE)
    with allow_triton_on_cpu(), xcm.config(kernels=kernels):
        backend = select_compute_backend(get_backend(features), features, element_count)
    assert (backend.kernels is get_kernel_set("triton").kernels) == expects_triton


def test_large_cpu_tensors_never_use_the_interpreter():
    features = torch.zeros(1)
    assert select_compute_backend(get_backend(features), features, 10**9).library == "numpy"


def test_missing_triton_falls_back_without_a_warning(untested_kernels, monkeypatch, recwarn):
    monkeypatch.setattr(kernel_set, "_loaded_sets", {})
    monkeypatch.setattr(kernel_set, "_is_installed", lambda package: False)
    assert_scores_match_numpy("DBI", "ARS", "SI")
    assert not get_self_test_results("triton") and not recwarn


def test_triton_import_error_warns_once(untested_kernels, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.warns(RuntimeWarning, match="Triton kernels failed") as caught,
    ):
        patch.setattr(kernel_set, "_loaded_sets", {})
        patch.setitem(sys.modules, "xp_cluster_metrics.backends.kernels.triton", None)
        assert_scores_match_numpy("DBI", "ARS", "SI")
    assert len(caught) == 1 and not get_self_test_results("triton")
