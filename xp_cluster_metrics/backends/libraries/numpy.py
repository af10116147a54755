"""NumPy's primitives: cache-sized chunks on worker threads, and the fastest call for each."""

import math
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np

from .. import threads
from ..arrays import Array, get_library, to_host
from ..backend import BYTES_PER_ELEMENT, ArrayInfo, Backend, Extreme
from ..operations.operation import SelfTestCase, operation

MAX_ONE_HOT_SEGMENTS = 12  # up to here, a product with a dense one-hot matrix beats a sparse one
_CACHE_ELEMENTS = 2**18
_MIN_SPARSE_ELEMENTS = 2**14  # up to here, building a sparse matrix costs more than it saves
_ONE_HOT = np.eye(MAX_ONE_HOT_SEGMENTS)


def is_column_major(x: np.ndarray) -> bool:
    return x.shape[0] > 64 and x.shape[1] > 4 and x.strides[0] == x.itemsize


def compact_columns(x: Any) -> Any:
    """Copy a column-major chunk to an odd column stride. At a power of two, its columns share a cache set."""
    if type(x) is not np.ndarray or x.ndim != 2 or not is_column_major(x):
        return x
    compact = np.empty((x.shape[1], (x.shape[0] // 16 + 1 | 1) * 16), x.dtype).T[: x.shape[0]]
    compact[...] = x
    return compact


@cache
def _get_float16_table() -> np.ndarray:
    return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@operation(lambda backend: [SelfTestCase((np.r_[0:0x7C01:7, 0x8000:0xFC01:7].astype(np.uint16),), 0)])
def widen_float16(backend: Backend, bits: np.ndarray) -> np.ndarray:
    """Return the float32 values of float16 bit patterns. NumPy's own conversion is slower than a lookup."""
    return _get_float16_table().take(bits, mode="wrap")


def _widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


class _HalfPrecisionView:
    """16-bit floats that are converted to float32 when indexed. NumPy has no bfloat16."""

    dtype = np.dtype(np.float32)

    def __init__(self, bits: np.ndarray, widen: Callable[[np.ndarray], np.ndarray]) -> None:
        self.bits, self.widen, self.shape = bits, widen, bits.shape

    def __getitem__(self, key: Any) -> np.ndarray:
        return self.widen(compact_columns(self.bits[key]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[...]


class NumpyBackend(Backend):
    library = "numpy"
    supports_in_place = True
    is_accelerator = False
    max_difference_features = 1

    @staticmethod
    def inspect_array(x: Array) -> ArrayInfo:
        return ArrayInfo(np, None, True, np.float64, np.int64)

    def asarray(self, x: Any, dtype: Any = None) -> Array:
        return np.asarray(to_host(x), dtype)

    def to_result(self, x: Array, dtype: Any) -> Array:
        return np.asarray(x, dtype)[()]

    def astype(self, x: Array, dtype: Any = None, *, copy: bool = False) -> Array:
        dtype = dtype or np.float64
        # A membership matrix may be SciPy's, whose `astype` has no `order`.
        return x.astype(dtype, "C") if copy else x.astype(dtype, copy=False)

    def copy(self, x: Array) -> Array:
        return x.copy()

    def full(self, shape: tuple[int, ...], value: Any, dtype: Any = None) -> Array:
        x = np.empty(shape, dtype or np.float64)
        x.fill(value)
        return x

    def get_chunk_size(self, elements_per_row: int, cache_count: int = 1) -> int:
        element_count = min(self.working_memory // BYTES_PER_ELEMENT // 2, _CACHE_ELEMENTS * cache_count)
        return max(1, element_count // max(1, elements_per_row))

    def limit_blas_threads(self, enabled: bool = True) -> AbstractContextManager[Any]:
        return threads.limit_blas_threads() if enabled else nullcontext()

    def for_each_chunk[T, R](
        self,
        function: Callable[[T], R],
        chunks: Iterable[T],
        consume: Callable[[R], Any],
        elements_per_chunk: int,
        chunks_per_task: int = 1,
        uses_blas: bool = True,
    ) -> None:
        max_task_count = max(1, self.working_memory // (max(1, elements_per_chunk) * BYTES_PER_ELEMENT))
        threads.for_each_chunk(function, chunks, consume, max_task_count, chunks_per_task, uses_blas)

    def view_features(self, X: Array) -> Array:
        if type(X) not in (np.ndarray, _HalfPrecisionView):
            if get_library(X) == "torch" and X.dtype == (torch := sys.modules["torch"]).bfloat16:
                return _HalfPrecisionView(to_host(X.detach().view(torch.uint16)), _widen_bfloat16)
            X = to_host(X)
        if X.dtype == np.float16:
            return _HalfPrecisionView(X.view(np.uint16), partial(widen_float16, self))
        return X

    def divide_rows(self, x: Array, divisors: Array) -> Array:
        return np.divide(x, divisors[:, None], out=x)

    def replace_zeros_with_one(self, x: Array) -> Array:
        return x + (x == 0)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return x.clip(low, high)

    def sqrt_in_place(self, x: Array) -> Array:
        return np.sqrt(x, out=x)

    def compute_squared_norms(self, x: Array) -> Array:
        prefers_einsum = x.shape[-1] <= 24 or x.strides[-1] > x.itemsize  # `vecdot` calls BLAS once per row
        return np.einsum("...i,...i->...", x, x) if prefers_einsum else np.vecdot(x, x)

    def sum_squares(self, x: Array) -> Array:
        flat = x.ravel()
        return np.einsum("i,i", flat, flat)  # twice as fast as `vdot` on integers

    def sum_weighted_rows(self, weights: Array, x: Array) -> Array:
        return np.einsum("...i,...ij->...j", weights, x)  # a BLAS call would leave its threads spinning

    def compute_inner_products(self, a: Array, b: Array) -> Array:
        # Given one array twice, NumPy computes half the products and mirrors them, which is slow.
        return a @ (b.copy() if a is b and a.shape[1] < 512 else b).T

    def compute_gram(self, x: Array) -> Array:
        return x.mT @ x  # NumPy calls BLAS's symmetric product

    def _invert_upper(self, matrices: Array) -> Array:
        order = matrices.shape[-1]
        if order <= 32:
            return np.linalg.inv(matrices)
        # Recurse on halves: `inv` ignores the zeros, and SciPy's routine would start a second thread pool.
        a, b = slice(0, order // 2), slice(order // 2, order)
        inverse = np.zeros_like(matrices)
        inverse[..., a, a], inverse[..., b, b] = (self._invert_upper(matrices[..., x, x]) for x in (a, b))
        inverse[..., a, b] = -inverse[..., a, a] @ matrices[..., a, b] @ inverse[..., b, b]
        return inverse

    def take(self, x: Array, indices: Array | slice) -> Array:
        # `take` is faster than indexing, but first copies a strided array whole.
        is_contiguous = type(x) is np.ndarray and x.flags.c_contiguous
        return x.take(indices, axis=0) if is_contiguous and not isinstance(indices, slice) else x[indices]

    def take_submatrix(self, x: Array, row_indices: Array, column_indices: Array) -> Array:
        return x[row_indices[:, None], column_indices]

    def take_along_rows(self, x: Array, column_indices: Array) -> Array:
        if not x.flags.c_contiguous:
            return super().take_along_rows(x, column_indices)
        return x.take(column_indices + np.arange(0, x.size, x.shape[1])[:, None])

    def gather_per_row(self, x: Array, column_indices: Array) -> Array:
        return x[np.arange(len(x)), column_indices]

    def find_smallest_k(self, x: Array, k: int) -> Array:
        return np.argpartition(x, k - 1, axis=1)[:, :k]

    def flatnonzero(self, mask: Array) -> Array:
        return np.flatnonzero(mask)

    def argsort_codes(self, codes: Array, code_count: int) -> Array:
        if code_count <= 2**16:
            return codes.astype(np.uint16).argsort(kind="stable")  # a radix sort
        index_bits = len(codes).bit_length()
        return np.sort(codes << index_bits | np.arange(len(codes))) & (1 << index_bits) - 1  # a SIMD sort

    def fill_diagonal(self, x: Array, value: float, offset: int = 0) -> Array:
        diagonal = x.diagonal(offset)
        diagonal.setflags(write=True)
        diagonal.fill(value)
        return x

    def scatter_add_in_place(self, totals: Array, codes: Array, values: Array) -> Array:
        np.add.at(totals, codes, values)
        return totals

    def increment_counts(self, counts: Array, codes: Array) -> Array:
        return self.scatter_add_in_place(counts.copy(), codes, 1)

    def segment_sum(self, values: Array, codes: Array, segment_count: int) -> Array:
        if values.dtype.kind != "f":
            return super().segment_sum(values, codes, segment_count)
        row_count, shape = len(codes), (segment_count, *values.shape[1:])
        column_count = math.prod(values.shape[1:])
        values = values.reshape(row_count, column_count)
        is_small = values.size <= _MIN_SPARSE_ELEMENTS
        if column_count == 1:
            sums = np.bincount(codes, values[:, 0], segment_count)
        elif segment_count <= MAX_ONE_HOT_SEGMENTS and (column_count >= 32 or is_small):
            sums = _ONE_HOT[:segment_count].take(codes, axis=1).astype(values.dtype, copy=False).dot(values)
        elif is_small:
            flat_indices = (codes[:, None] * column_count + np.arange(column_count)).ravel()
            sums = np.bincount(flat_indices, values.ravel(), segment_count * column_count)
        else:
            from scipy.sparse import csc_array

            ones = np.ones(row_count, values.dtype)
            sums = csc_array((ones, codes, np.arange(row_count + 1)), (segment_count, row_count)) @ values
        return sums.astype(values.dtype, copy=False).reshape(shape)

    def segment_count(self, codes: Array, segment_count: int, weights: Array | None = None) -> Array:
        if weights is None:
            return np.bincount(codes, minlength=segment_count)
        return self.segment_sum(weights, codes, segment_count)

    def segment_extreme(
        self, values: Array, codes: Array, segment_count: int, extreme: Extreme, identity: Any
    ) -> Array:
        extremes = np.full(segment_count, identity, values.dtype)
        getattr(np, extreme + "imum").at(extremes, codes, values)
        return extremes
