"""Calls on one accumulator from several CUDA streams run in the order in which they were made."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import use_portable_device_path
from tests.support.helpers import make_blobs, to_floats
from xp_cluster_metrics.backends.libraries.torch import TorchBackend

X, LABELS = make_blobs(64, 3, 4)


@use_portable_device_path()
def test_each_call_passes_on_the_last_stream_and_the_state(monkeypatch):
    calls = []

    def record_call(backend, previous, list_arrays):
        calls.append((previous, list_arrays()))
        return len(calls)

    monkeypatch.setattr(TorchBackend, "wait_for_stream", record_call)
    accumulator, labels = xcm.Accumulator(["CHI", "ARI"], n_clusters=4, n_classes=4), torch.tensor(LABELS)
    for _ in range(2):
        accumulator.update(torch.tensor(X), labels, labels)
    accumulator.compute()
    assert [previous for previous, _ in calls] == [None, 1, 2]
    assert {(4, 3), (4, 4), ()} <= {tuple(x.shape) for x in calls[-1][1]}  # centroids, table, validity flag


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device")
def test_threads_on_different_streams():
    accumulator = xcm.Accumulator(["SSEI", "DRI"], n_clusters=4)

    def update_on_new_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            features, labels = torch.tensor(X, device="cuda"), torch.tensor(LABELS, device="cuda")
            for _ in range(25):
                torch.cuda._sleep(10**6)  # keeps this stream behind the host
                accumulator.update(features, labels)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_on_new_stream, range(4)))
    expected = xcm.evaluate(X, LABELS, metrics=["SSEI", "DRI"], sample_weight=[100] * 64)
    assert to_floats(accumulator.compute()) == pytest.approx(expected, rel=1e-9)
