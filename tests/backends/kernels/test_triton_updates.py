"""Triton's kernels for `Accumulator.update`: on a GPU if there is one, else in Triton's interpreter."""

import sys
import warnings

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import Cost, make_meta_inputs, measure_cost_with_kernels, simulate_accelerator
from tests.support.helpers import corrupt_labels, make_blobs, to_floats
from tests.support.kernels import (
    TRITON_DEVICE,
    allow_triton_on_cpu,
    get_self_test_results,
    inject_triton_fault,
    intercept_triton_launches,
    make_output_fault,
    raise_build_error,
    record_launcher_calls,
    reset_self_test_results,
    restrict_triton_kernels,
    round_to_float32,
    skip_triton_self_tests,
    to_triton_device,
)

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux"), pytest.mark.triton]
OPERATIONS = ["wrap_labels", "update_moments_welford"]
ALL_PASSED = dict.fromkeys(OPERATIONS, True)


@pytest.fixture(autouse=True)
def simulate_new_gpu_process():
    """The settings are the defaults, tensors are treated as CUDA tensors, and no self-test has run yet."""
    with (
        simulate_accelerator(),
        allow_triton_on_cpu(),
        reset_self_test_results("triton"),
        restrict_triton_kernels(*OPERATIONS),
    ):
        yield


@pytest.fixture
def launcher_calls(monkeypatch):
    return record_launcher_calls(monkeypatch, "triton")


@pytest.fixture
def tested_kernels():
    """Skips the self-tests, which are slow in the interpreter."""
    skip_triton_self_tests(*OPERATIONS)


def assert_updates_match_numpy(X, labels, metrics=("CHI", "ARS"), **options):
    """Compare three updates with one NumPy call on the same values in float64."""
    y_true = corrupt_labels(labels)
    accumulator = xcm.Accumulator(metrics, n_clusters=int(labels.max()) + 3, n_classes=3, **options)
    tensors = [torch.as_tensor(x, device=TRITON_DEVICE) for x in (X, labels, y_true)]
    for batch in zip(*(x.tensor_split(3) for x in tensors), strict=True):
        accumulator.update(*batch)
    expected = xcm.evaluate(tensors[0].double().cpu().numpy(), labels, y_true, metrics=metrics, **options)
    assert to_floats(accumulator.compute()) == pytest.approx(expected, rel=1e-9)


# The shapes have privatized copies with two row blocks, several column blocks, and tiny clusters. The dtype
# affects only how a value is loaded. CHI needs one sum of squares per cluster, the SD index one per feature.
@pytest.mark.parametrize(
    ("metric", "dtype", "row_count", "n_features", "n_clusters"),
    [
        ("CHI", torch.float64, 1700, 1, 3),
        ("sd_scatter_index", torch.float32, 800, 2, 3),
        ("CHI", torch.float32, 18, 131, 3),
        ("sd_scatter_index", torch.float64, 18, 131, 3),
        ("CHI", torch.float16, 97, 7, 40),
        ("sd_scatter_index", torch.bfloat16, 97, 7, 40),
        ("CHI", torch.uint8, 97, 7, 40),
    ],
)
def test_updates_match_numpy(
    tested_kernels, launcher_calls, metric, dtype, row_count, n_features, n_clusters
):
    X, labels = make_blobs(row_count, n_features, n_clusters)
    labels[: row_count // 3] %= 2  # the other clusters first occur in later batches
    drift = np.linspace(0, 9, row_count)[:, None] + {torch.float32: 1e4, torch.float64: 1e11}.get(dtype, 40)
    features = torch.tensor((X + drift).T, device=TRITON_DEVICE).to(dtype).T
    assert_updates_match_numpy(features, labels, [metric, "ARS"])
    assert get_self_test_results("triton") == ALL_PASSED and launcher_calls[-2:] == OPERATIONS


def test_constant_clusters_have_exactly_zero_error(tested_kernels, launcher_calls):
    labels, accumulator = np.arange(90) % 3, xcm.Accumulator("SSEI", n_clusters=3)
    for _ in range(2):
        accumulator.update(*to_triton_device(0.1 + 1e9 * labels[:, None] * np.ones(4), labels))
    assert float(accumulator.compute()["SSEI"]) == 0
    assert get_self_test_results("triton") == ALL_PASSED and set(launcher_calls) == set(OPERATIONS)


@pytest.mark.parametrize(
    ("input_index", "invalid_value", "dtype"),
    [(0, np.nan, "f4"), (0, np.inf, "f8"), (1, -1, "i1"), (1, 4, "u1"), (2, 2**32, "i8"), (2, 0.5, "f4")],
)
def test_invalid_batch_gives_nan(tested_kernels, launcher_calls, input_index, invalid_value, dtype):
    X, labels = make_blobs(40, 3, 4)
    batch, accumulator = [X, labels, labels], xcm.Accumulator(["CHI", "ARS"], n_clusters=4, n_classes=4)
    accumulator.update(*to_triton_device(*batch))
    batch[input_index] = batch[input_index].astype(dtype)
    batch[input_index][7] = invalid_value
    accumulator.update(*to_triton_device(*batch))
    assert accumulator.compute()["ARS" if input_index == 2 else "CHI"].isnan()
    assert get_self_test_results("triton") == ALL_PASSED and set(launcher_calls) == set(OPERATIONS)


def test_only_the_self_tests_sync():
    batch, accumulator = to_triton_device(*make_blobs(40)), xcm.Accumulator("CHI", n_clusters=4)
    accumulator.update(*batch)
    with Cost() as cost:
        accumulator.update(*batch)
    assert not cost.syncs and get_self_test_results("triton") == ALL_PASSED


@pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="the cost is counted on meta tensors")
@pytest.mark.parametrize(
    ("row_count", "n_features", "n_clusters"), [(4096, 128, 100), (8192, 768, 100), (256, 128, 1000)]
)
def test_update_takes_at_most_ten_launches(row_count, n_features, n_clusters):
    accumulator = xcm.Accumulator(["CHI", "NMIS", "ARS"], n_clusters=n_clusters, n_classes=100)
    batch = make_meta_inputs(row_count, n_features)
    _, cost = (measure_cost_with_kernels(lambda: accumulator.update(*batch)) for _ in range(2))
    assert cost.launches.count("kernel") == 4 and len(cost.launches) <= 10 and not cost.syncs


@pytest.mark.parametrize(
    ("metrics", "options"), [(["CHI"], {"noise_label": 0}), (["LDRI"], {}), (["ARS"], {})]
)
def test_other_small_updates_need_no_welford_kernel(launcher_calls, metrics, options):
    assert_updates_match_numpy(*make_blobs(90), metrics, **options)
    assert set(launcher_calls) == {"wrap_labels"}


def test_deterministic_mode_disables_the_kernel_with_float_atomics(launcher_calls):
    torch.use_deterministic_algorithms(True)
    try:
        assert_updates_match_numpy(*make_blobs(90))
    finally:
        torch.use_deterministic_algorithms(False)
    assert set(launcher_calls) == {"wrap_labels"} and get_self_test_results("triton") == {"wrap_labels": True}


# In `update_moments_welford`, launch 0 selects the anchor rows, 1 sums the residuals, and 2 merges the sums.
@pytest.mark.parametrize(
    ("operation_name", "launch_index", "fault", "reason"),
    [
        ("wrap_labels", 0, raise_build_error, "C compiler"),
        (
            "wrap_labels",
            0,
            make_output_fault(-1, lambda is_in_range: is_in_range.fill_(True)),
            "did not match",
        ),
        ("update_moments_welford", 0, raise_build_error, "C compiler"),
        ("update_moments_welford", 0, make_output_fault(2, torch.Tensor.zero_), "did not match"),
        ("update_moments_welford", 1, make_output_fault(-1, round_to_float32), "did not match"),
        ("update_moments_welford", 2, make_output_fault(-2, lambda x: x.mul_(1 + 1e-7)), "did not match"),
    ],
)
def test_faulty_kernel_is_disabled_with_one_warning(monkeypatch, operation_name, launch_index, fault, reason):
    skip_triton_self_tests(*set(OPERATIONS) - {operation_name})
    inject_triton_fault(monkeypatch, operation_name, fault, launch_index)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_updates_match_numpy(*make_blobs(90))
    (warning,) = caught
    assert operation_name in str(warning.message) and reason in str(warning.message)
    assert get_self_test_results("triton") == ALL_PASSED | {operation_name: False}


@pytest.mark.gpu
@pytest.mark.skipif(TRITON_DEVICE != "cuda", reason="torch sees no CUDA device")
def test_cuda_graph_replays_the_kernels(launcher_calls):
    (X, labels), graph = make_blobs(4096, 128, 100), torch.cuda.CUDAGraph()
    X = X.astype(np.float32)  # this many float64 rows would be merged instead
    static_inputs, accumulator = to_triton_device(X, labels), xcm.Accumulator("CHI", n_clusters=100)
    accumulator.update(*static_inputs)
    launcher_calls.clear()
    with torch.cuda.graph(graph):
        accumulator.update(*static_inputs)
    static_inputs[0] *= 2
    graph.replay()
    expected = xcm.calinski_harabasz_index(np.vstack([X, 2 * X]), np.tile(labels, 2))
    assert launcher_calls == OPERATIONS
    assert float(accumulator.compute()["CHI"]) == pytest.approx(expected, rel=1e-9)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_tensor_subclasses_without_storage_never_reach_a_kernel(tested_kernels, launcher_calls):
    """A collective operation returns such a tensor, for which a kernel would receive a null pointer."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    def record_and_launch(launch, arguments):
        argument_types.update(map(type, arguments))
        launch()

    (X, labels), argument_types = make_blobs(40), set()
    features, label_tensor = to_triton_device(X, labels)
    accumulator = xcm.Accumulator(["CHI", "ARS"], n_clusters=4, n_classes=4)
    with intercept_triton_launches(record_and_launch):
        accumulator.update(features, AsyncCollectiveTensor(label_tensor), AsyncCollectiveTensor(label_tensor))
    expected = {"CHI": xcm.calinski_harabasz_index(X, labels), "ARS": 1}
    assert to_floats(accumulator.compute()) == pytest.approx(expected)
    assert get_self_test_results("triton") == ALL_PASSED and set(launcher_calls) == set(OPERATIONS)
    assert argument_types == {int, type(None), torch.Tensor}
