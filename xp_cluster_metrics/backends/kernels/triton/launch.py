"""What the Triton kernels share: their set, their launch and their loads."""

import struct
from typing import Any

import torch
import triton
import triton.language as tl

from ...arrays import Array, require_version
from ...backend import Backend
from ..kernel_set import KernelSet

require_version("triton", (3, 6))

ELEMENTWISE_THREADS = 1024  # per program, in a kernel that handles one label or value per thread
MAX_SERIAL_ELEMENTS = 2**17  # one program reads this many in about the time of ten launches
TARGET_PROGRAM_COUNT = 264  # two for each multiprocessor of a large GPU


def _can_self_test(backend: Backend) -> bool:
    if backend.device.type != "cuda":
        return True
    with torch.cuda.device(backend.device):  # in debug mode 2, every sync is an error
        return not torch.cuda.is_current_stream_capturing() and torch.cuda.get_sync_debug_mode() != 2


KERNELS = KernelSet("triton", _can_self_test, torch.OutOfMemoryError)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch on the device of the first argument. Triton itself would use the current device."""
    with torch.cuda.device(arguments[0].get_device()):  # -1 in the interpreter, which selects no device
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # the default differs between versions


@triton.jit
def load_float64(X, offsets, mask):  # type: ignore[no-untyped-def]
    x = tl.load(X + offsets, mask, 0.0)
    if X.dtype.element_ty.primitive_bitwidth < 32:
        x = x.to(tl.float32)
    return x.to(tl.float64)


def get_dot_block_size(n_features: int, max_size: int) -> int:
    """Return a block size for the feature axis: a power of two from 16, for `tl.dot`, up to `max_size`."""
    return int(min(max_size, max(16, triton.next_power_of_2(n_features))))


def make_contiguous(x: Array | None) -> Array | None:
    return x if x is None else x.contiguous()


def allows_float_atomics() -> bool:
    """Float atomics make the last bits vary between runs."""
    return not torch.are_deterministic_algorithms_enabled()


def to_bits(x: float) -> int:
    """Return a float64 argument for `from_bits`. Triton would round a Python float to float32."""
    return struct.unpack("q", struct.pack("d", x))[0]


@triton.jit
def from_bits(bits):  # type: ignore[no-untyped-def]
    return bits.to(tl.int64).to(tl.float64, bitcast=True)
