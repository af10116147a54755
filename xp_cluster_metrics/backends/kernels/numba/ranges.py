"""Kernels for the ranges of labels and features, and for float16 input."""

import numpy as np
from numpy import ndarray

from ...arrays import Array
from ...backend import Backend
from ...libraries import numpy as numpy_library
from ...libraries import numpy_overrides
from ...operations import ranges as operations
from .jit import KERNELS, as_input, compile_exact, compile_fastmath, is_readable_in_place


@compile_exact
def max_abs_kernel(bits: ndarray) -> int:
    """Return the bits of the largest absolute value. Without the sign bit, NaN sorts above infinity."""
    maximum, magnitude_mask = bits.dtype.type(0), bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    for i in range(bits.size):
        maximum = max(maximum, bits.dtype.type(bits[i] & magnitude_mask))
    return maximum


@KERNELS.register(operations.compute_max_abs)
def compute_max_abs(backend: Backend, x: Array) -> Array:
    if not is_readable_in_place(x):
        return operations.compute_max_abs.portable(backend, x)
    bits = x.reshape(-1).view(f"u{x.itemsize}")
    return np.float64(bits.dtype.type(max_abs_kernel(as_input(bits))).view(x.dtype))


@compile_fastmath
def label_range_kernel(values: ndarray) -> tuple[int, int]:
    low = high = values[0]
    for i in range(values.size):
        low = values[i] if values[i] < low else low
        high = values[i] if values[i] > high else high
    return low, high


@KERNELS.register(operations.compute_label_range)
def compute_label_range(backend: Backend, labels: Array) -> tuple[int, int]:
    if labels.dtype != np.int64:
        return numpy_overrides.compute_label_range(backend, labels)
    return numpy_overrides.compute_range_in_chunks(
        backend, labels, lambda chunk: label_range_kernel(as_input(chunk))
    )


@compile_exact
def widen_float16_kernel(bits: ndarray, out: ndarray) -> None:
    """Convert float16 bit patterns to float32 bit patterns."""
    for i in range(bits.size):
        magnitude, sign = np.int32(bits[i] & 0x7FFF), np.uint32(bits[i] & 0x8000)
        normal = np.uint32((magnitude << 13) + (0x70000000 if magnitude >= 0x7C00 else 0x38000000))
        subnormal = np.float32(np.float32(magnitude) * np.float32(2.0**-24)).view(np.uint32)
        out[i] = (sign << 16) | (subnormal if magnitude < 0x400 else normal)


@KERNELS.register(numpy_library.widen_float16)
def widen_float16(backend: Backend, bits: np.ndarray) -> np.ndarray:
    out = np.empty(bits.shape, np.float32)
    widen_float16_kernel(as_input(bits).reshape(-1), out.reshape(-1).view(np.uint32))
    return out
