"""How the kernels are compiled, and how their arguments are prepared."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from ..kernel_set import KernelSet

if numba.config.DISABLE_JIT:  # interpreted, the kernels would be very slow, and their intrinsics would raise
    raise ImportError("NUMBA_DISABLE_JIT is set, and the kernels must be compiled")


KERNELS = KernelSet("numba")


def _compile(fastmath: set[str], function: Callable[..., Any], allocates: bool = False) -> Callable[..., Any]:
    # Numba's runtime (`_nrt`) may update reference counts for every row, which doubles a short loop's time.
    options = {"nogil": True, "fastmath": fastmath, "error_model": "numpy", "_nrt": allocates}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # neither the package directory nor the user's cache directory is writable
        return numba.njit(**options)(function)


compile_exact = partial(_compile, set())
# Sums may be reordered and vectorized, but NaN and infinity must propagate: they reveal invalid input.
compile_fastmath = partial(_compile, {"reassoc", "contract"})
compile_exact_allocating = partial(compile_exact, allocates=True)
compile_fastmath_allocating = partial(compile_fastmath, allocates=True)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the element at flat `index` of a contiguous array. An index out of bounds is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        address = builder.bitcast(builder.gep(data, [arguments[1]]), pointer)
        builder.call(function, [address, int32(0), int32(3), int32(1)])  # for reading, into all data caches
        return context.get_dummy_value()

    return numba.void(array, index), generate_code


def as_input(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Return a contiguous, aligned, read-only view, so that each kernel compiles once per dtype."""
    view = np.ascontiguousarray(array, dtype or array.dtype.newbyteorder("="))
    view = view.view() if view.flags.aligned else view.copy()
    view.setflags(write=False)
    return view


def is_readable_in_place(X: Any) -> bool:
    is_contiguous = isinstance(X, np.ndarray) and X.flags.c_contiguous and X.flags.aligned
    return is_contiguous and X.dtype in (np.float32, np.float64)


def make_aligned_zeros(row_count: int, column_count: int) -> np.ndarray:
    """Return zeros that start on a cache line. Otherwise each vector store would touch two lines."""
    memory = np.zeros(row_count * column_count + 7)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % 64 // 8
    return memory[start : start + row_count * column_count].reshape(row_count, column_count)


@compile_exact
def get_ordered_bits(x: float) -> Any:
    """Return the bits of `x >= 0` as an int64. They sort as the floats do, and their minimum vectorizes."""
    return np.float64(x).view(np.int64)


@compile_exact
def flip_negative_bits(bits: int) -> int:
    """Map the bits of a float to an integer that sorts as the floats do. The map is its own inverse."""
    return bits ^ (bits >> 63 & 0x7FFF_FFFF_FFFF_FFFF)
