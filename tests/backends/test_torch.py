"""Behavior specific to torch: TF32 matrix products, the default compiler and Apple GPUs."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import xp_cluster_metrics as xcm
from tests.support.device_cost import Cost
from tests.support.helpers import compute_score_or_none, make_blobs
from xp_cluster_metrics.backends import get_backend
from xp_cluster_metrics.backends.libraries.torch import _supports_float64


class Tf32Emulation(TorchDispatchMode):
    """Truncates the operands of float32 matrix products to TF32's 11 bits, which a CPU doesn't do."""

    def __init__(self):
        super().__init__()
        self.product_dtypes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if str(op).startswith(("aten.mm", "aten.bmm", "aten.mv")):
            self.product_dtypes.append(args[0].dtype)
            if args[0].dtype == torch.float32:
                args = [(x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in args]
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "n_clusters"), [("SI", 2), ("SI", 30), ("DHI", 7), ("LDRI", 4), ("DBI", 1500)]
)
def test_tf32_keeps_float32_accuracy_without_float64_products(name, n_clusters):
    X, labels = make_blobs(3000, 64, n_clusters, separation=0.5)
    X, initial_precision = (X + 100).astype(np.float32), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with xcm.config(kernels="portable"), Tf32Emulation() as emulation:
            actual = compute_score_or_none(name, torch.tensor(X), torch.tensor(labels))
    finally:
        torch.set_float32_matmul_precision(initial_precision)
    assert torch.float32 in emulation.product_dtypes
    assert actual == pytest.approx(compute_score_or_none(name, X.astype(np.float64), labels), rel=3e-6)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="tracing needs torch 2.13")
def test_inductor_matches_eager_loss_and_gradient(monkeypatch):
    from torch._inductor import config

    # Skip the slow probe of the CPU's vector instructions, the precompiled headers and the worker pool.
    monkeypatch.setattr(config.cpp, "vec_isa_ok", False)
    monkeypatch.setattr(config, "cpp_cache_precompile_headers", False)
    monkeypatch.setattr(config, "compile_threads", 1)
    X, labels = map(torch.tensor, make_blobs())

    def compute_loss(X):
        return sum(xcm.evaluate(X, labels, metrics=["MSEI", "XBI"], n_clusters=4).values())

    expected, actual = (
        (loss := function(X.requires_grad_()), *torch.autograd.grad(loss, X))
        for function in (compute_loss, torch.compile(compute_loss, fullgraph=True))
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="tracing needs torch 2.13")
def test_compiled_function_may_compute_n_clusters():
    X, labels = map(torch.tensor, make_blobs())
    compute_score = torch.compile(
        lambda X: xcm.mean_squared_error_index(X, labels, n_clusters=labels.max() + 1), backend="eager"
    )
    torch.testing.assert_close(compute_score(X.requires_grad_()), xcm.mean_squared_error_index(X, labels))


def test_int64_segment_extremes_use_no_scatter_on_mps(monkeypatch):
    values, codes = torch.tensor([5, 2**40, 3, 7]), torch.tensor([2, 0, 2, 0])
    backend = get_backend(values)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    with Cost() as cost:
        assert backend.segment_extreme(values, codes, 3, "max", 0).tolist() == [2**40, 0, 5]
    assert not cost.atomics


def test_an_out_of_memory_error_is_not_cached_as_a_lack_of_float64():
    device = torch.device("cpu", 7)  # no other test has cached its result
    with (
        patch.object(torch, "ones", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        _supports_float64(device)
    assert _supports_float64(device)
