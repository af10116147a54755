"""Host syncs and launch counts, checked on `meta` tensors everywhere, and on CUDA if there is a GPU."""

from contextlib import contextmanager

import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import Cost, make_meta_inputs
from tests.support.helpers import list_metric_names, list_sync_free_metric_names, make_blobs, to_floats

LABEL_COUNTS = {"n_clusters": 8, "n_classes": 8}
STREAMING_METRICS = ["CHI", "DRI", "NMIS", "ARS"]
SYNC_FREE_METRICS = list_sync_free_metric_names()


@pytest.mark.parametrize("name", SYNC_FREE_METRICS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_metric_does_not_sync_with_known_label_counts(name, dtype):
    X, y_pred, y_true = make_meta_inputs(4096, 16, dtype)
    option_sets = [{}, {"noise_label": -1, "sample_weight": X[:, 0]}]
    option_sets += [{"n_clusters": 50_000}] if name in list_metric_names("external") else []
    for options in option_sets:
        with Cost() as cost:
            score = xcm.evaluate(X, y_pred, y_true, metrics=name, **LABEL_COUNTS | options)[name]
        assert score.is_meta and score.shape == () and not cost.syncs


@pytest.mark.parametrize(
    ("name", "max_launches"),
    [("MSEI", 46), ("CHI", 86), ("DBI", 129), ("DRI", 195), ("ARS", 64), ("NMIS", 91)],
)
def test_launch_count_is_within_budget(name, max_launches):
    inputs = make_meta_inputs(4096, 16)
    with Cost() as cost:
        xcm.evaluate(*inputs, metrics=name, **LABEL_COUNTS)
    assert len(cost.launches) <= max_launches


@pytest.mark.parametrize(("n_clusters", "max_launches"), [(8, 67), (8192, 79)])
def test_update_is_within_launch_budget_and_does_not_sync(n_clusters, max_launches):
    X, y_pred, y_true = make_meta_inputs(256, 16)
    accumulator = xcm.Accumulator(["CHI", "NMIS", "ARS"], n_clusters=n_clusters, n_classes=8)
    accumulator.update(X.requires_grad_() * 2, y_pred, y_true)
    with Cost() as cost:
        accumulator.update(X, y_pred, y_true)
    assert len(cost.launches) <= max_launches
    with cost:
        assert not accumulator.compute()["CHI"].requires_grad
    assert not cost.syncs


@pytest.mark.parametrize(("name", "max_syncs"), [("CHI", 9), ("DRI", 10), ("ARS", 7), ("SI", 11)])
def test_sync_count_without_n_clusters_is_within_budget(name, max_syncs):
    X, labels = map(torch.tensor, make_blobs(400, 32, 4))
    with xcm.config(kernels="portable"), Cost() as cost:
        xcm.evaluate(X.float(), labels, labels, metrics=name)
    assert 0 < len(cost.syncs) <= max_syncs


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")


def make_cuda_inputs(seed=0):
    X, labels = (torch.tensor(x, device="cuda") for x in make_blobs(4096, 2, 8, seed))
    return X.float(), labels, labels // 2


@contextmanager
def raise_on_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("kernels", ["portable", "triton"])
@pytest.mark.parametrize("name", SYNC_FREE_METRICS)
def test_metric_does_not_sync_on_cuda(name, kernels):
    inputs, options = make_cuda_inputs(), {"metrics": name, "finite_value": 0, **LABEL_COUNTS}
    with xcm.config(kernels=kernels), raise_on_sync():
        actual = xcm.evaluate(*inputs, **options)
    expected = xcm.evaluate(*(x.cpu() for x in inputs), **options)
    assert to_floats(actual) == pytest.approx(to_floats(expected), rel=1e-5)


@pytest.mark.gpu
@needs_cuda
@pytest.mark.parametrize("kernels", ["portable", "triton"])
@pytest.mark.parametrize("n_clusters", [8, 8192])
def test_update_replays_as_a_cuda_graph(kernels, n_clusters):
    batches = [make_cuda_inputs(seed) for seed in range(4)]
    static_inputs = [x.clone() for x in batches[0]]
    graph, warmup_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    accumulator = xcm.Accumulator(STREAMING_METRICS, n_clusters=n_clusters, n_classes=8)
    with xcm.config(kernels=kernels):
        warmup_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warmup_stream), raise_on_sync():
            accumulator.update(*static_inputs)  # allocates the state
        torch.cuda.current_stream().wait_stream(warmup_stream)
        with torch.cuda.graph(graph):
            accumulator.update(*static_inputs)
    for batch in batches[1:]:
        for target, source in zip(static_inputs, batch, strict=True):
            target.copy_(source)
        graph.replay()
    all_inputs = (torch.cat(parts).cpu() for parts in zip(*batches, strict=True))
    expected = xcm.evaluate(*all_inputs, metrics=STREAMING_METRICS)
    assert to_floats(accumulator.compute()) == pytest.approx(to_floats(expected), rel=1e-5)
