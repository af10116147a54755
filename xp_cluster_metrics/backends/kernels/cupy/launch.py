"""What the CuPy kernels share: their set, their compilation and their launch."""

import warnings
from collections.abc import Callable
from typing import Any

import cupy
from cupyx import jit

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ..kernel_set import KernelSet


def _can_self_test(backend: Backend) -> bool:
    with backend.enter_compute_context():
        return not cupy.cuda.get_current_stream().is_capturing()


KERNELS = KernelSet("cupy", _can_self_test)


def compile_rawkernel(function: Callable[..., None]) -> Any:
    """Apply `jit.rawkernel`. CuPy warns about any decorator without "rawkernel" in its name."""
    with warnings.catch_warnings():  # CuPy warns that `jit` is experimental; the self-test covers that
        warnings.simplefilter("ignore", FutureWarning)
        return jit.rawkernel()(function)


def flatten_with_strides(x: Array) -> tuple[Any, ...]:
    """Return a flat view of the memory that `x` spans, then its strides in elements.

    `x` is copied only if a stride is negative or misaligned.
    """
    if any(stride < 0 or stride % x.itemsize for stride in x.strides):
        x = x.copy(order="C")
    strides = [stride // x.itemsize for stride in x.strides]
    extent = 1 + sum((count - 1) * stride for count, stride in zip(x.shape, strides, strict=True))
    return cupy.ndarray((extent,), x.dtype, x.data), *strides


def launch_kernel(kernel: Any, thread_count: int, threads_per_block: int, *arguments: Any) -> None:
    """Launch with flattened arrays and int64 scalars. A contiguous array is not copied."""
    kernel_arguments = (cupy.int64(x) if isinstance(x, int) else x.reshape(-1) for x in arguments)
    kernel[ceil_divide(thread_count, threads_per_block), threads_per_block](*kernel_arguments)
