"""Process settings and shared fixtures. A test that takes `backend` runs on each of `BACKENDS`.

A backend that is not installed fails. Only those that need a GPU are skipped, with the reason.
"""

import os

# These are read when the libraries load. Idle OpenMP and OpenBLAS threads must sleep instead of busy-waiting,
# which takes cores from the other xdist workers. The thread counts keep their defaults.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # XLA's compile time far exceeds its run time

import gc
import sys
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.backend_matrix import BACKENDS, make_backend_param
from tests.support.guarded_interpreter import check_interpreter_bounds

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "cupy_on_cpu" in sys.modules:
    import_module("tests.support.simulated_solvers").register_solvers()


@cache
def _get_skip_reason(backend_name):
    if backend_name.startswith("cuda") and not torch.cuda.is_available():
        return "torch sees no CUDA device"
    if backend_name == "cupy" and not (find_spec("cupy") and import_module("cupy").cuda.is_available()):
        return "CuPy is not installed, or sees no CUDA device"
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "triton: runs on a GPU if there is one, else in the interpreter")


def pytest_collection_finish():
    gc.freeze()  # later collections skip the imported modules and the collected test items
    gc.set_threshold(200_000)  # tracers allocate millions of long-lived objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") or "cuda-triton" in item.name:
        pytest.importorskip("triton", minversion="3.6")


@pytest.fixture(autouse=True, scope="session")
def populate_doctest_namespace(doctest_namespace):
    doctest_namespace["ClusteringMetric"] = xcm.ClusteringMetric


@pytest.fixture(autouse=True)
def interpreter_bounds(request):
    """In Triton's interpreter, fail the test on an out-of-bounds read or write."""
    is_interpreted = request.node.get_closest_marker("triton") and os.environ.get("TRITON_INTERPRET") == "1"
    # The interpreter computes with NumPy, which warns of the NaN that a GPU produces silently.
    with (
        check_interpreter_bounds() if is_interpreted else nullcontext(),
        np.errstate(all="ignore") if is_interpreted else nullcontext(),
    ):
        yield


def _activate_backend(backend):
    if reason := _get_skip_reason(backend.name):
        pytest.skip(reason)
    with xcm.config(kernels=backend.kernels):
        yield backend


@pytest.fixture(params=list(map(make_backend_param, BACKENDS)))
def backend(request):
    yield from _activate_backend(request.param)


@pytest.fixture(params=[make_backend_param(backend) for backend in BACKENDS if backend.is_torch])
def torch_backend(request):
    yield from _activate_backend(request.param)
