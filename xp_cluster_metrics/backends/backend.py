"""The immutable `Backend`: a namespace, a device, dtypes, primitives and a table of kernels.

Each primitive is written against the Array API standard here. A library's subclass overrides those that it
can do faster, or without a host sync.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import array_api_compat as compat
import numpy as np

from ..settings import CPU_MEMORY, DEVICE_MEMORY, Settings
from .arrays import (
    FLOAT32_EPS,
    FLOAT64_EPS,
    Array,
    Library,
    ceil_divide,
    detach,
    get_library,
    get_sample_stride,
    is_symbolic,
    is_traced,
    split_into_slices,
    to_host,
)

BYTES_PER_ELEMENT = 64  # a chunk has up to eight float64 temporaries of its own size
FIRST_DERIVATIVES_ONLY = (
    "With these options, the metric has first derivatives only, one at a time and outside a trace. "
    "Use .backward() or jax.grad."
)

Extreme = Literal["min", "max"]


class ArrayInfo(NamedTuple):
    """The properties of an array that determine its backend."""

    xp: Any
    device: Any
    on_cpu: bool
    float_dtype: Any
    int_dtype: Any
    is_traced: bool = False
    is_under_transform: bool = False
    is_differentiable: bool = False


@dataclass(frozen=True, eq=False)
class Backend:
    """Array primitives for one library and device. No primitive knows a statistic."""

    library: ClassVar[Library] = "standard"
    supports_in_place: ClassVar[bool] = False
    """Whether `put` and `scatter_add_in_place` write into their argument."""
    is_accelerator: ClassVar[bool] = True
    """True: minimize kernel launches, host syncs and atomic contention. False: minimize cache misses."""
    fuses_reductions: ClassVar[bool] = False
    """Whether a norm or a sum of squares allocates no temporary of its input's size."""
    max_difference_features: ClassVar[int] = 4
    """Up to this many features, distances from differences beat a matrix product, which often cancels."""
    overrides: ClassVar[dict[str, Callable[..., Any]]] = {}
    """This library's forms of operations, by name. They apply under every `kernels` setting."""

    xp: Any
    device: Any
    on_cpu: bool
    float_dtype: Any
    """The widest float dtype of the device, in which sums accumulate."""
    int_dtype: Any
    is_traced: bool
    """Whether arrays have no values to read, as under a compiler or on the `meta` device."""
    is_under_transform: bool
    """Whether a compiler or `vmap` records the operations, which rules out some in-place writes."""
    is_differentiable: bool
    settings: Settings
    avoid_sync: bool
    can_sync: bool
    """Whether values may decide a branch or a shape. If False, code masks with `where`."""
    has_float64: bool
    eps: float
    max_float: float
    max_int: int
    min_divisor: float
    """Dividing by less than this would overflow in a backward pass."""
    working_memory: int
    kernels: Mapping[str, Any]
    """The compiled kernels that override operations, by name."""

    @staticmethod
    def inspect_array(x: Array) -> ArrayInfo:
        xp, device = compat.array_namespace(x), compat.device(x)
        namespace_info, has_no_values = xp.__array_namespace_info__(), is_traced(x)
        dtypes = namespace_info.dtypes(device=device)
        on_cpu = bool(device == namespace_info.default_device())
        float_dtype, int_dtype = dtypes.get("float64", xp.float32), dtypes.get("int64", xp.int32)
        return ArrayInfo(xp, device, on_cpu, float_dtype, int_dtype, has_no_values, has_no_values)

    # Devices and precision

    def shares_arrays_with(self, other: "Backend") -> bool:
        return self.library == other.library and self.device == other.device

    def enter_compute_context(self) -> AbstractContextManager[Any]:
        """Suspend the caller's autocast, matmul precision, current device and floating-point warnings."""
        return np.errstate(all="ignore")

    def allow_in_place_writes(self) -> AbstractContextManager[Any]:
        """Return a context in which any array that this package created may be modified."""
        return nullcontext()

    def wait_for_stream(self, previous: Any, list_arrays: Callable[[], list[Array]]) -> Any:
        """Order the current stream after the one that last used some arrays, and keep their memory valid.

        `previous` is None, or what the last call for those arrays returned.
        """
        return None

    def has_float32_products(self) -> bool:
        """Return whether `matmul` is faster in float32, and keeps float32's accuracy."""
        return True

    def rounds_to_tf32(self) -> bool:
        """Return whether TF32 is enabled. The setting is process-wide, so we must not change it."""
        return False

    def fits_int(self, total: Any) -> Any:
        """Return whether a total, summed in floats, is below the largest integer despite its rounding."""
        return total < self.max_int * (1 - 2.0**-12)

    # Conversion and creation. A dtype defaults to `float_dtype`.

    def asarray(self, x: Any, dtype: Any = None) -> Array:
        """Move `x` to this backend from any library or device. Here `dtype=None` keeps the dtype."""
        if get_library(x) != self.library:
            x = self._convert_host_array(to_host(x), dtype)
        x = self.xp.asarray(x, device=self.device)
        return x if dtype is None else self.astype(x, dtype)

    def _convert_host_array(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        """Return a contiguous copy in a dtype that the device supports."""
        if not self.has_float64 and (
            x.dtype.kind == "f" or (dtype is not None and dtype == self.float_dtype)
        ):
            return np.array(x, np.float32, order="C")
        if x.dtype.kind in "iu" and self.max_int < 2**32:  # a label out of range must not wrap into range
            return np.array(np.clip(x, -self.max_int, self.max_int), np.int32, order="C")
        return np.array(x, x.dtype.newbyteorder("="), order="C")

    def to_result(self, x: Array, dtype: Any) -> Array:
        """Convert a score or statistic to the array type that the caller receives."""
        return self.asarray(x, dtype)

    def wrap_without_copy(self, x: Array) -> Array:
        """Like `asarray`, for an array that nothing else references, so that its memory may be shared."""
        return self.asarray(x)

    def copy_for_checkpoint(self, x: Array) -> Array:
        return np.array(to_host(x))

    def astype(self, x: Array, dtype: Any = None, *, copy: bool = False) -> Array:
        return self.xp.astype(x, self.float_dtype if dtype is None else dtype, copy=copy)

    def copy(self, x: Array) -> Array:
        return self.astype(x, x.dtype, copy=True)

    def full(self, shape: tuple[int, ...], value: Any, dtype: Any = None) -> Array:
        return self.xp.full(
            shape, value, dtype=self.float_dtype if dtype is None else dtype, device=self.device
        )

    def zeros(self, *shape: int, dtype: Any = None) -> Array:
        return self.xp.zeros(shape, dtype=self.float_dtype if dtype is None else dtype, device=self.device)

    def arange(self, *limits: int) -> Array:
        return self.xp.arange(*limits, dtype=self.int_dtype, device=self.device)

    def eye(self, order: int) -> Array:
        return self.xp.eye(order, dtype=self.float_dtype, device=self.device)

    # Chunks and threads

    def get_chunk_size(self, elements_per_row: int, cache_count: int = 1) -> int:
        """Return the rows per chunk that `working_memory` allows. NumPy also fits `cache_count` caches."""
        if is_symbolic(elements_per_row):
            return 1
        return max(1, self.working_memory // BYTES_PER_ELEMENT // max(1, elements_per_row))

    def limit_blas_threads(self, enabled: bool = True) -> AbstractContextManager[Any]:
        """Limit BLAS to one thread if `enabled`. Idle BLAS threads busy-wait and compete with the workers."""
        return nullcontext()

    def for_each_chunk[T, R](
        self,
        function: Callable[[T], R],
        chunks: Iterable[T],
        consume: Callable[[R], Any],
        elements_per_chunk: int,
        chunks_per_task: int = 1,
        uses_blas: bool = True,
    ) -> None:
        """Call `consume(function(chunk))` for each chunk. `function` may run on worker threads.

        `consume` runs on the calling thread, in order. `elements_per_chunk` bounds the parallelism by memory.
        """
        for chunk in chunks:
            consume(function(chunk))

    def map_chunks[T, R](
        self, function: Callable[[T], R], chunks: Iterable[T], elements_per_chunk: int
    ) -> list[R]:
        results: list[R] = []
        self.for_each_chunk(function, chunks, results.append, elements_per_chunk)
        return results

    def reduce_chunks[T, R](
        self,
        function: Callable[[T], R],
        chunks: list[T],
        merge: Callable[[R, R], R],
        elements_per_chunk: int,
        uses_blas: bool = True,
    ) -> R:
        if len(chunks) == 1:
            return function(chunks[0])
        totals: list[R] = []

        def accumulate(result: R) -> None:
            totals.append(merge(totals.pop(), result) if totals else result)

        self.for_each_chunk(function, chunks, accumulate, elements_per_chunk, 1, uses_blas)
        return totals[0]

    # Feature matrices, which are sparse on one backend

    def view_features(self, X: Array) -> Array:
        """Return X as this backend reads it, without a copy."""
        return X if self.is_differentiable else detach(X)

    def to_dense(self, x: Array) -> Array:
        return x

    def stack_rows(self, parts: list[Array]) -> Array:
        return self.xp.concat(parts)

    def count_stored_per_row(self, X: Array) -> int:
        """Return the mean number of values that a row of X holds in memory."""
        return int(X.shape[1])

    def sum_each_row(self, x: Array) -> Array:
        return self.xp.sum(x, axis=1)

    def compute_row_max_abs(self, x: Array) -> Array:
        return self.xp.max(self.xp.abs(detach(x)), axis=1)

    def divide_rows(self, x: Array, divisors: Array) -> Array:
        """Divide each row by its divisor. `x` may be overwritten."""
        return x / divisors[:, None]

    def select_origin(self, x: Array) -> Array:
        """Return a point near the mean of the rows, for `subtract_origin`."""
        sample = detach(x[:: get_sample_stride(x.shape[0]), :])
        return self.xp.sum(sample, axis=0) / sample.shape[0]

    def select_row_origin(self, x: Array) -> Array:
        """Return a point whose coordinates occur in `x`, so that integer values stay integers."""
        return x[0, :]

    def subtract_origin(self, x: Array, origin: Array) -> Array:
        return x - origin

    # Arithmetic with finite gradients

    def replace_zeros_with_one(self, x: Array) -> Array:
        """Return a safe divisor, for quotients that are masked afterwards where `x` is zero."""
        return self.xp.where(x == 0, 1, x)

    def where_promoted(self, condition: Array, a: Array, b: Array) -> Array:
        """Return `where` of floats of two precisions, without a separate cast."""
        return self.xp.where(condition, a, b)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return self.xp.where(x < low, low, self.xp.where(x > high, high, x))  # `xp.clip` syncs on CuPy

    def sqrt(self, x: Array) -> Array:
        """Return the square root, with a zero gradient at zero."""
        if not self.is_differentiable:
            return self.xp.sqrt(x)
        return self.xp.where(x == 0, 0.0, self.xp.sqrt(self.replace_zeros_with_one(x)))

    def sqrt_in_place(self, x: Array) -> Array:
        return self.xp.sqrt(x)

    def compute_squared_norms(self, x: Array) -> Array:
        """Return the sums of squares along the last axis."""
        return self.xp.sum(x * x, axis=-1)  # on a GPU, `vecdot` is a batch of tiny matrix products

    def compute_norms(self, x: Array) -> Array:
        return self.sqrt(self.compute_squared_norms(x))

    def sum_squares(self, x: Array) -> Array:
        """Return the sum of the squares of all entries, in the dtype of `x`."""
        return self.xp.sum(x * x, dtype=x.dtype)

    def sum_weighted_rows(self, weights: Array, x: Array) -> Array:
        return self.xp.sum(weights[..., None] * x, axis=-2)

    # Linear algebra that neither raises nor syncs

    def matmul(self, a: Array, b: Array) -> Array:
        """Return `a @ b`. Under TF32 it sums three products of split operands, which keeps 21 bits."""
        if a.dtype != self.xp.float32 or not self.rounds_to_tf32():
            return a @ b
        a_high, b_high = _round_to_tf32(detach(a)), _round_to_tf32(detach(b))
        return (a_high @ (b - b_high) + (a - a_high) @ b) + a_high @ b_high

    def compute_inner_products(self, a: Array, b: Array) -> Array:
        """Return the inner product of each row of `a` with each row of `b`."""
        return self.matmul(a, b.T)

    def compute_gram(self, x: Array) -> Array:
        """Return `x.mT @ x`. For a large matrix, only the blocks on and above the diagonal are multiplied."""
        xp, (row_count, column_count) = self.xp, x.shape[-2:]
        if x.ndim > 2 or column_count < 192 or is_symbolic(row_count) or row_count < 4 * column_count:
            return self.matmul(x.mT, x)
        if self.is_accelerator and row_count * column_count**2 <= 2**29:  # the blocks add 12 launches
            return self.matmul(x.mT, x)

        def compute_block_row(columns: slice) -> Array:
            padding = self.zeros(columns.stop - columns.start, columns.start, dtype=x.dtype)
            return xp.concat([padding, self.matmul(x[:, columns].T, x[:, columns.start :])], axis=1)

        column_slices = split_into_slices(column_count, ceil_divide(column_count, 3))
        upper = xp.concat(list(map(compute_block_row, column_slices)))
        indices = self.arange(column_count)
        return xp.where(indices[:, None] <= indices, upper, upper.T)

    def cholesky(self, matrices: Array, may_fail: bool = True) -> Array:
        """Return the lower factors. If `may_fail`, a failed factor has a diagonal that isn't positive."""
        try:
            return self.xp.linalg.cholesky(matrices.mT)  # symmetric, and LAPACK reads columns faster
        except np.linalg.LinAlgError:  # the error doesn't say which matrix failed
            if matrices.ndim == 2:
                return self.xp.full_like(matrices, self.xp.nan)
            return self.xp.stack([self.cholesky(matrix) for matrix in self.xp.unstack(matrices)])

    def is_positive_definite(self, matrices: Array) -> Array:
        return self.xp.all(self.xp.linalg.diagonal(self.cholesky(matrices)) > 0, axis=-1)

    def solve_upper(self, x: Array | None, upper: Array) -> Array:
        """Return `x @ inverse(upper)`, or the inverse if `x` is None, for nonsingular triangular matrices."""
        inverse = self._invert_upper(upper)
        return inverse if x is None else x @ inverse

    def _invert_upper(self, matrices: Array) -> Array:
        xp, indices, block_size = self.xp, self.arange(matrices.shape[-1]), 1
        if matrices.ndim == 2:
            return xp.linalg.inv(matrices)
        # A stack is inverted by matrix products alone, in diagonal blocks of doubling size.
        inverse = self.eye(indices.shape[0]) / xp.linalg.diagonal(matrices)[..., None]
        while block_size < indices.shape[0]:
            blocks = indices // block_size
            is_corner = (blocks[:, None] + 1 == blocks) & (blocks % 2 == 1)
            inverse = inverse - inverse @ xp.where(is_corner, matrices, 0.0) @ inverse
            block_size = 2 * block_size
        return inverse

    # Gathers. Indices are non-negative.

    def take(self, x: Array, indices: Array | slice) -> Array:
        """Return rows of `x`."""
        return x[indices, ...] if isinstance(indices, slice) else self.xp.take(x, indices, axis=0)

    def take_batched(self, x: Array, indices: Array) -> Array:
        """Return `take` per batch item: `x` is (batch, rows, columns), and `indices` is (batch, count)."""
        xp, (batch_size, row_count, column_count) = self.xp, x.shape
        flat_indices = xp.reshape(indices + self.arange(batch_size)[:, None] * row_count, (-1,))
        flat = self.take(xp.reshape(x, (-1, column_count)), flat_indices)
        return xp.reshape(flat, (*indices.shape, column_count))

    def take_flat(self, x: Array, flat_indices: Array) -> Array:
        """Return the entries at `flat_indices`, in the shape of `flat_indices`."""
        xp = self.xp
        entries = self.take(xp.reshape(x, (-1,)), xp.reshape(flat_indices, (-1,)))
        return xp.reshape(entries, flat_indices.shape)

    def take_submatrix(self, x: Array, row_indices: Array, column_indices: Array) -> Array:
        return self.xp.take(self.take(x, row_indices), column_indices, axis=1)

    def take_along_rows(self, x: Array, column_indices: Array) -> Array:
        return self.xp.take_along_axis(x, column_indices, axis=1)

    def gather_per_row(self, x: Array, column_indices: Array) -> Array:
        """Return one entry of each row."""
        return self.take_along_rows(x, column_indices[:, None])[:, 0]

    def find_smallest_k(self, x: Array, k: int) -> Array:
        """Return the column indices of each row's `k` smallest entries, in any order."""
        return self.astype(self.xp.argsort(x, axis=1, stable=False)[:, :k], self.int_dtype)

    def flatnonzero(self, mask: Array) -> Array:
        return self.astype(self.xp.nonzero(self.xp.reshape(mask, (-1,)))[0], self.int_dtype)

    def argsort_codes(self, codes: Array, code_count: int) -> Array:
        """Return the stable order that sorts codes in [0, code_count)."""
        keys = self.astype(codes, self.xp.int16) if code_count < 2**15 else codes  # fewer radix passes
        return self.astype(self.xp.argsort(keys, stable=True), self.int_dtype)

    def ravel_indices(self, row_indices: Array, column_indices: Array, column_count: int) -> Array:
        return row_indices * column_count + column_indices

    # Scatters and reductions by code

    def put(self, x: Array, indices: Array, values: Array) -> Array:
        """Return `x` with `values` at rows `indices`. At a repeated index, any of its values may win."""
        if self.supports_in_place:
            x[indices] = values
            return x
        sources = self.segment_extreme(self.arange(indices.shape[0]), indices, x.shape[0], "max", -1)
        is_written = self.xp.reshape(sources >= 0, (-1,) + (1,) * (x.ndim - 1))
        return self.xp.where(is_written, self.take(values, self.xp.where(sources < 0, 0, sources)), x)

    def copy_all_in_place(self, targets: list[Array], sources: list[Array]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target[...] = source

    def fill_diagonal(self, x: Array, value: float, offset: int = 0) -> Array:
        """Return `x`, which may be overwritten, with `value` at each (i, i + offset)."""
        is_diagonal = self.arange(offset, offset + x.shape[0])[:, None] == self.arange(x.shape[1])
        return self.xp.where(is_diagonal, value, x)

    def scatter_add_in_place(self, totals: Array, codes: Array, values: Array) -> Array:
        """Return `totals`, which may be overwritten, with each row of `values` added at its code."""
        return totals + self._scan_segments(values, codes, totals.shape[0], self.xp.add, 0)

    def scatter_add(self, totals: Array, codes: Array, values: Array) -> Array:
        return self.scatter_add_in_place(self.copy(totals), codes, values)

    def increment_counts(self, counts: Array, codes: Array) -> Array:
        """Return a new array: `counts` plus one at each code."""
        return self.scatter_add(
            counts, codes, self.xp.broadcast_to(self.full((1,), 1, counts.dtype), codes.shape)
        )

    def segment_sum(self, values: Array, codes: Array, segment_count: int) -> Array:
        """Return the sum of the rows of `values` for each code in [0, segment_count)."""
        totals = self.zeros(segment_count, *values.shape[1:], dtype=values.dtype)
        return self.scatter_add_in_place(totals, codes, values)

    def segment_count(self, codes: Array, segment_count: int, weights: Array | None = None) -> Array:
        """Return the number of occurrences of each code, or their total weight."""
        if weights is not None:
            return self.segment_sum(weights, codes, segment_count)
        return self.increment_counts(self.zeros(segment_count, dtype=self.int_dtype), codes)

    def segment_extreme(
        self, values: Array, codes: Array, segment_count: int, extreme: Extreme, identity: Any
    ) -> Array:
        """Return the minimum or maximum of each code's non-negative values; `identity` for an unused code."""
        return self._scan_segments(values, codes, segment_count, getattr(self.xp, extreme + "imum"), identity)

    def _scan_segments(
        self, values: Array, codes: Array, segment_count: int, combine: Callable, identity: Any
    ) -> Array:
        """Reduce by code with a sort and a Hillis-Steele scan, since the standard has no scatter."""
        xp, row_count, mask_shape = self.xp, codes.shape[0], (-1,) + (1,) * (values.ndim - 1)
        if not row_count:
            return self.full((segment_count, *values.shape[1:]), identity, values.dtype)
        order = self.argsort_codes(codes, segment_count)
        codes, values = self.take(codes, order), self.take(values, order)
        bounds = self.astype(xp.searchsorted(codes, self.arange(segment_count + 1)), self.int_dtype)
        lengths, shift = bounds[1:] - bounds[:-1], 1
        max_length = row_count if self.is_traced else int(xp.max(lengths))
        while shift < max_length:
            is_same = xp.reshape(codes[shift:] == codes[:-shift], mask_shape)
            tail = xp.where(is_same, combine(values[shift:, ...], values[:-shift, ...]), values[shift:, ...])
            values, shift = xp.concat([values[:shift, ...], tail]), 2 * shift
        totals = self.take(values, xp.where(lengths > 0, bounds[1:] - 1, 0))
        return xp.where(xp.reshape(lengths > 0, mask_shape), totals, identity)

    # Automatic differentiation

    def supports_custom_vjp(self, x: Array) -> bool:
        """Return whether only eager reverse mode tracks `x`, so that `apply_custom_vjp` can replace it."""
        return False

    def apply_custom_vjp(
        self,
        inputs: tuple[Array, ...],
        outputs: tuple[Array, ...],
        backward: Callable,
        differentiable_forward: Callable | None,
    ) -> tuple[Array, ...]:
        """Return `outputs` as functions of `inputs`, whose gradients are `backward(*inputs, *grad_outputs)`.

        None stands for a zero gradient. `differentiable_forward(*inputs)` recomputes the outputs under
        autograd, for higher derivatives.
        """
        return outputs

    def call_with_checkpoint(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Return `function(*arrays)`. A backward pass recomputes its temporaries instead of storing them."""
        return function(*arrays)


def _round_to_tf32(x: Array) -> Array:
    """Keep the 11 leading bits of float32 values, by Veltkamp's splitting."""
    scaled = x * (2.0**13 + 1)
    return scaled - (scaled - x)


def make_backend(
    backend_class: type[Backend],
    info: ArrayInfo,
    settings: Settings,
    avoid_sync: bool,
    kernel_set: Any = None,
) -> Backend:
    """Build a backend. With `avoid_sync`, the host never waits for an accelerator."""
    has_float64 = info.float_dtype != info.xp.float32
    max_float = sys.float_info.max if has_float64 else 2.0**128 - 2.0**104
    return backend_class(
        *info,
        settings=settings,
        avoid_sync=avoid_sync,
        can_sync=not info.is_traced and (info.on_cpu or not avoid_sync),
        has_float64=has_float64,
        eps=FLOAT64_EPS if has_float64 else FLOAT32_EPS,
        max_float=max_float,
        max_int=2**31 - 1 if info.int_dtype == info.xp.int32 else 2**63 - 1,
        min_divisor=max_float**-0.45,
        working_memory=settings.working_memory or (CPU_MEMORY if info.on_cpu else DEVICE_MEMORY),
        kernels={} if kernel_set is None else kernel_set.kernels,
    )
