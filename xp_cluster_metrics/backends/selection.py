"""Chooses the backend of an array, and the backend and kernels that compute on it."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..settings import DEFAULTS, Settings, current
from .arrays import Array, fits_float32, get_dtype_name, get_library, is_compiling, is_sparse
from .backend import ArrayInfo, Backend, make_backend
from .kernels.kernel_set import KernelSet, load_kernel_set
from .libraries import numpy_overrides  # noqa: F401 (it registers the overrides)
from .libraries.numpy import NumpyBackend

_MIN_NUMBA_ELEMENTS = 2**16  # less work than this doesn't amortize importing Numba
MIN_SORTED_ELEMENTS = 2**23  # below this, sorting the rows costs more launches than a device kernel saves
_TRITON_DEVICE_TYPES = ("cuda",)

_make_cached_backend: Callable[..., Backend] = lru_cache(maxsize=256)(make_backend)


@lru_cache(maxsize=64)
def _make_host_backend(
    backend_class: type[NumpyBackend], settings: Settings, kernel_set: KernelSet | None = None
) -> Backend:
    return make_backend(backend_class, backend_class.inspect_array(None), settings, False, kernel_set)


def get_host_backend() -> Backend:
    return _make_host_backend(NumpyBackend, current.get())


def get_backend(x: Any, *, avoid_sync: bool = False) -> Backend:
    """Return the backend of the library and device of `x`, where results belong. It has no kernels."""
    backend_class: type[Backend] = Backend
    match get_library(x):
        case "torch":
            from .libraries.torch import TorchBackend as backend_class

            if is_compiling():
                return make_backend(backend_class, backend_class.inspect_array(x), DEFAULTS, avoid_sync)
            return _make_cached_backend(
                backend_class, backend_class.inspect_array(x), current.get(), avoid_sync
            )
        case "cupy":
            from .libraries.cupy import CupyBackend as backend_class
        case "jax":
            from .libraries.jax import JaxBackend as backend_class
        case "numpy" | "dask" | None:
            return _make_host_backend(NumpyBackend, current.get())
    return make_backend(backend_class, backend_class.inspect_array(x), current.get(), avoid_sync)


def is_computed_on_host(x: Any) -> bool:
    """Return True if `x` is known to be computed on the host. This is cheaper than selecting its backend."""
    library = get_library(x)
    return x.is_cpu and current.get().kernels != "triton" if library == "torch" else library == "numpy"


def _select_kernel_set(backend: Backend, x: Array, element_count: int) -> KernelSet | None:
    choice = backend.settings.kernels
    if choice == "portable" or backend.library == "standard":
        return None
    if choice == "triton" and backend.library == "torch":
        if not x.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
            raise ValueError(
                f"kernels='triton' needs CUDA tensors or TRITON_INTERPRET=1, but got {x.device}."
            )
        return load_kernel_set("triton", is_required=True)
    if choice == "auto" and backend.library == "cupy" and element_count >= MIN_SORTED_ELEMENTS:
        return load_kernel_set("cupy")
    if choice == "auto" and backend.library == "torch" and backend.device.type in _TRITON_DEVICE_TYPES:
        torch = sys.modules["torch"]
        # Another subclass may have no memory for a kernel to read.
        if type(x) in (torch.Tensor, torch.nn.Parameter):
            return load_kernel_set("triton")
    if backend.is_differentiable:
        return None
    if backend.on_cpu and (choice == "numba" or (choice == "auto" and element_count >= _MIN_NUMBA_ELEMENTS)):
        return load_kernel_set("numba", is_required=choice == "numba")
    return None


def select_compute_backend(backend: Backend, x: Array, element_count: int) -> Backend:
    """Return the backend that computes on `x`, given its own `backend` and the work's `element_count`."""
    settings = backend.settings
    if backend.is_traced or (backend.kernels and backend.is_accelerator):
        return backend
    if backend.library == "numpy" and is_sparse(x):
        from .libraries.sparse import SparseBackend

        return _make_host_backend(SparseBackend, settings)
    kernel_set = _select_kernel_set(backend, x, element_count)
    if kernel_set and kernel_set.name != "numba":
        info = ArrayInfo(
            backend.xp,
            backend.device,
            on_cpu=False,  # in Triton's interpreter, CPU tensors take the code paths of device tensors
            float_dtype=backend.float_dtype,
            int_dtype=backend.int_dtype,
            is_differentiable=backend.is_differentiable,
        )
        make = _make_cached_backend if backend.library == "torch" else make_backend
        return make(type(backend), info, settings, backend.avoid_sync, kernel_set)
    if backend.is_differentiable or not backend.on_cpu:
        return backend
    if settings.kernels == "portable" or backend.library == "standard":
        return backend
    return _make_host_backend(NumpyBackend, settings, kernel_set)  # NumPy views a CPU tensor's memory


@lru_cache(maxsize=256)
def detach_backend(backend: Backend) -> Backend:
    """Return `backend` for arrays that are detached from autograd, so that all its kernels may run."""
    return replace(backend, is_differentiable=False) if backend.is_differentiable else backend


def concatenate_batches(backend: Backend, batches: list[Array]) -> Array:
    """Concatenate arrays of any libraries on `backend`. The result is sparse if any of them is."""
    if sparse_batches := list(filter(is_sparse, batches)):
        backend = select_compute_backend(get_host_backend(), sparse_batches[0], 0)
    if len(batches) == 1:
        return backend.asarray(batches[0])
    dtype = None
    if len(set(map(get_dtype_name, batches))) > 1:  # torch would promote int64 and float16 to float16
        dtype = backend.xp.float32 if all(map(fits_float32, batches)) else backend.float_dtype
    return backend.stack_rows([backend.asarray(batch, dtype) for batch in batches])
