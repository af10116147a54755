"""The array libraries, devices and kernel settings on which the tests run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import product

import numpy as np
import pytest
import torch

from xp_cluster_metrics.backends.arrays import to_host


@dataclass(frozen=True)
class Backend:
    name: str
    to_array: Callable
    kernels: str = "portable"
    has_float64: bool = True
    avoids_sync: bool = False
    """Whether a call that sets `n_clusters` avoids host syncs, so that invalid input gives NaN."""

    @property
    def is_torch(self):
        return self.name.startswith(("torch", "cuda"))

    @property
    def needs_gpu(self):
        return self.name.startswith(("cuda", "cupy"))

    def supports_dtype(self, dtype):
        return {
            "float64": self.has_float64,
            "float16": not self.name.startswith("strict"),
            "bfloat16": self.is_torch,
        }.get(dtype, True)

    def cast(self, X, dtype):
        """Return `X` as an array of this backend in `dtype`, and its stored values as NumPy float64."""
        if dtype == "bfloat16":
            array = self.to_array(X.astype(np.float32)).bfloat16()
        else:
            array = self.to_array(X.astype(dtype))
        return array, to_host(array).astype(np.float64)


def _to_strict_array(device, x):
    xp = import_module("array_api_strict")
    needs_downcast = device == "no_float64" and np.asarray(x).dtype == np.float64
    return xp.asarray(np.array(x, np.float32 if needs_downcast else None), device=xp.Device(device))


def _to_tensor(device, x):
    return torch.tensor(np.array(x), device=device)


BACKENDS = [
    Backend("numpy", np.asarray),
    Backend("numpy-numba", np.asarray, kernels="numba"),
    Backend("torch", partial(_to_tensor, "cpu"), kernels="auto"),
    Backend("torch-portable", partial(_to_tensor, "cpu")),
    Backend("strict", partial(_to_strict_array, "device1"), avoids_sync=True),
    Backend(
        "strict-no-float64", partial(_to_strict_array, "no_float64"), has_float64=False, avoids_sync=True
    ),
    Backend("jax", lambda x: import_module("jax.numpy").asarray(x), kernels="auto", has_float64=False),
    Backend("cuda", partial(_to_tensor, "cuda"), avoids_sync=True),
    Backend("cuda-triton", partial(_to_tensor, "cuda"), kernels="triton", avoids_sync=True),
    Backend("cupy", lambda x: import_module("cupy").asarray(x), avoids_sync=True),
]


def make_backend_param(backend, *values):
    """Return a pytest parameter set of `backend` and `values`, marked `gpu` if the backend needs one."""
    return pytest.param(
        backend,
        *values,
        id="-".join([backend.name, *map(str, values)]),
        marks=[pytest.mark.gpu] if backend.needs_gpu else [],
    )


def parametrize_backend(is_supported, **axes):
    """Parametrize the `backend` fixture and `axes`, omitting the combinations that `is_supported` rejects."""
    cases = [make_backend_param(*case) for case in product(BACKENDS, *axes.values()) if is_supported(*case)]
    return pytest.mark.parametrize(["backend", *axes], cases, indirect=["backend"])


on_float64_backends = parametrize_backend(lambda backend: backend.has_float64)
