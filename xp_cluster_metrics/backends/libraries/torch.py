"""PyTorch on any device, without host syncs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from ..arrays import Array, HostArray, get_library, is_compiling, is_traced, to_host
from ..backend import ArrayInfo, Backend, Extreme
from ..operations import distances, padded_segments, ranges, score_rules, segment_sums, threshold_counts
from .torch_autograd import CustomVjp, requires_gradient


@cache
def _supports_float64(device: torch.device) -> bool:
    """Return whether the device computes in float64. Some raise, and some substitute float32."""
    try:
        return bool(torch.ones((), dtype=torch.float64, device=device) + 2.0**-40 > 1)
    except torch.OutOfMemoryError:  # this says nothing about the device, and must not be cached
        raise
    except (TypeError, RuntimeError):
        return False


class TorchBackend(Backend):
    library = "torch"
    supports_in_place = fuses_reductions = True

    @staticmethod
    def inspect_array(x: Array) -> ArrayInfo:
        has_float64 = x.is_cpu or x.is_cuda or x.is_meta or (not x.is_mps and _supports_float64(x.device))
        float_dtype, has_no_values = torch.float64 if has_float64 else torch.float32, is_traced(x)
        is_under_transform = has_no_values and not x.is_meta
        return ArrayInfo(
            xp,
            x.device,
            x.is_cpu,
            float_dtype,
            torch.int64,
            has_no_values,
            is_under_transform,
            requires_gradient(x),
        )

    def enter_compute_context(self) -> AbstractContextManager[Any]:
        device_type = self.device.type
        has_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
        return torch.autocast(device_type, enabled=False) if has_autocast else nullcontext()

    def allow_in_place_writes(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()  # a tensor created in that mode can't be modified outside it

    def wait_for_stream(self, previous: Any, list_arrays: Callable[[], list[Array]]) -> Any:
        if self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return previous
        stream = torch.cuda.current_stream(self.device)
        if isinstance(previous, torch.cuda.Stream) and previous != stream:
            stream.wait_stream(previous)
            for x in list_arrays():
                if isinstance(x, torch.Tensor) and x.device == self.device:
                    x.record_stream(stream)  # once freed, it could be reused while this stream reads it
        return stream

    def _get_matmul_precision(self) -> str:
        engine = torch.backends.cuda if self.device.type == "cuda" else torch.backends.mkldnn
        return engine.matmul.fp32_precision

    def has_float32_products(self) -> bool:
        return self._get_matmul_precision() != "bf16"

    def rounds_to_tf32(self) -> bool:
        return not is_compiling() and self.has_float64 and self._get_matmul_precision() == "tf32"

    def asarray(self, x: Any, dtype: Any = None) -> Array:
        if get_library(x) != "torch" and not is_compiling():
            x = self._convert_host_array(to_host(x), dtype)
        x = torch.as_tensor(x, dtype=dtype, device=self.device)
        if self.kernels and type(x) is not torch.Tensor:  # a subclass may have no memory for a kernel to read
            return torch.empty(x.shape, dtype=x.dtype, device=self.device).copy_(x)
        return x

    def to_result(self, x: Array, dtype: Any) -> Array:
        if not (self.on_cpu and isinstance(x, (np.float64, HostArray))):
            return self.asarray(x, dtype)
        x = torch.from_numpy(np.array(x, order="C"))
        return x if x.dtype == dtype else x.to(dtype)

    def wrap_without_copy(self, x: Array) -> Array:
        if not (self.on_cpu and type(x) in (HostArray, np.float64)):
            return self.asarray(x)
        return torch.from_numpy(x if x.flags.writeable else np.array(x))

    def copy_for_checkpoint(self, x: Array) -> Array:
        return self.asarray(x).clone()

    def astype(self, x: Array, dtype: Any = None, *, copy: bool = False) -> Array:
        dtype = self.float_dtype if dtype is None else dtype
        return x if x.dtype == dtype and not copy else x.to(dtype, copy=copy)

    def where_promoted(self, condition: Array, a: Array, b: Array) -> Array:
        return torch.where(condition, a, b)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return x.clamp(low, high)

    def sqrt_in_place(self, x: Array) -> Array:
        return x.sqrt_()

    def compute_norms(self, x: Array) -> Array:
        return super().compute_norms(x) if self.is_differentiable else torch.linalg.vector_norm(x, dim=-1)

    def cholesky(self, matrices: Array, may_fail: bool = True) -> Array:
        factors, error_codes = torch.linalg.cholesky_ex(matrices)  # a failed factor holds finite garbage
        return factors.masked_fill(error_codes[..., None, None] != 0, torch.nan) if may_fail else factors

    def is_positive_definite(self, matrices: Array) -> Array:
        return torch.linalg.cholesky_ex(matrices.detach()).info == 0

    def solve_upper(self, x: Array | None, upper: Array) -> Array:
        x = self.eye(upper.shape[-1]) if x is None else x
        return torch.linalg.solve_triangular(upper, x, upper=True, left=False)

    def replace_zeros_with_one(self, x: Array) -> Array:
        return x.masked_fill(x == 0, 1)  # `where` would launch a kernel to create the scalar

    def take(self, x: Array, indices: Array | slice) -> Array:
        return x[indices] if isinstance(indices, slice) else x.index_select(0, indices)

    def take_along_rows(self, x: Array, column_indices: Array) -> Array:
        return x.gather(1, column_indices)  # `take_along_dim` would be recompiled for every shape

    def find_smallest_k(self, x: Array, k: int) -> Array:
        return x.topk(k, largest=False, sorted=False).indices

    def ravel_indices(self, row_indices: Array, column_indices: Array, column_count: int) -> Array:
        return torch.add(column_indices, row_indices, alpha=column_count)

    def copy_all_in_place(self, targets: list[Array], sources: list[Array]) -> None:
        torch._foreach_copy_(targets, sources)

    def fill_diagonal(self, x: Array, value: float, offset: int = 0) -> Array:
        if self.is_under_transform or x.requires_grad:
            return super().fill_diagonal(x, value, offset)
        x.diagonal(offset).fill_(value)
        return x

    def scatter_add_in_place(self, totals: Array, codes: Array, values: Array) -> Array:
        return totals.index_add_(0, codes, values)

    def scatter_add(self, totals: Array, codes: Array, values: Array) -> Array:
        return totals.index_add(0, codes, values)

    def increment_counts(self, counts: Array, codes: Array) -> Array:
        if self.is_under_transform or not self.has_float64:
            return super().increment_counts(counts, codes)
        return counts.scatter(0, codes, 1, reduce="add")

    def segment_sum(self, values: Array, codes: Array, segment_count: int) -> Array:
        totals = self.zeros(segment_count, *values.shape[1:], dtype=values.dtype)
        # `vmap` can't write batched values into an unbatched tensor.
        return totals.index_add(0, codes, values) if self.is_traced else totals.index_add_(0, codes, values)

    def segment_extreme(
        self, values: Array, codes: Array, segment_count: int, extreme: Extreme, identity: Any
    ) -> Array:
        if values.is_mps and values.dtype == torch.int64:  # MPS has no such scatter
            return super().segment_extreme(values, codes, segment_count, extreme, identity)
        extremes = self.full((segment_count,), identity, values.dtype)
        return extremes.scatter_reduce(0, codes, values, "a" + extreme)

    def supports_custom_vjp(self, x: Array) -> bool:
        is_eager = self.is_differentiable and not self.is_under_transform
        return is_eager and torch.autograd.forward_ad.unpack_dual(x).tangent is None

    def apply_custom_vjp(
        self,
        inputs: tuple[Array, ...],
        outputs: tuple[Array, ...],
        backward: Callable,
        differentiable_forward: Callable | None,
    ) -> tuple[Array, ...]:
        return CustomVjp.apply((outputs, backward, differentiable_forward), *inputs)

    def call_with_checkpoint(self, function: Callable[..., Array], *arrays: Array) -> Array:
        # `torch.func` doesn't support checkpoints.
        if not self.is_differentiable or (self.is_under_transform and not is_compiling()):
            return function(*arrays)
        return checkpoint(function, *arrays, use_reentrant=False, preserve_rng_state=False)


@segment_sums.sum_with_privatized_copies.override(TorchBackend)
def sum_with_privatized_copies(
    backend: Backend, values: Array, codes: Array, n_clusters: int, copy_count: int
) -> Array:
    if backend.is_under_transform or len(codes) % copy_count:
        return segment_sums.sum_with_privatized_copies.portable(
            backend, values, codes, n_clusters, copy_count
        )
    values = values.unflatten(0, (copy_count, -1))  # this saves the launches that build an index
    indices = codes.unflatten(0, (copy_count, -1))[..., None].expand_as(values)
    return values.new_zeros(copy_count, n_clusters, values.shape[2]).scatter_add_(1, indices, values).sum(0)


@padded_segments.sum_with_squares.override(TorchBackend)
def sum_with_squares(backend: Backend, x: Array) -> tuple[Array, Array]:
    variances, means = torch.var_mean(x, 1, correction=0)  # one read of `x` for both
    return means * x.shape[1], variances.addcmul(means, means) * x.shape[1]


@padded_segments.compute_scaled_differences.override(TorchBackend)
def compute_scaled_differences(backend: Backend, x: Array, points: Array, scales: Array) -> Array:
    if backend.is_under_transform or backend.is_differentiable or x.dtype != torch.float32:
        return padded_segments.compute_scaled_differences.portable(backend, x, points, scales)
    return torch.addcmul(-points / scales, x, 1 / scales, out=x)


@threshold_counts.count_up_to_thresholds.override(TorchBackend)
def count_up_to_thresholds(backend: Backend, x: Array, thresholds: Array) -> Array:
    if thresholds.shape[1] <= 4 or not backend.has_float64:  # MPS has no int64 scatter
        return threshold_counts.count_up_to_thresholds.portable(backend, x, thresholds)
    bins = torch.searchsorted(thresholds.contiguous(), x.contiguous())
    histogram = bins.new_zeros(len(x), thresholds.shape[1] + 1).scatter_(1, bins, 1, reduce="add")
    return histogram[:, :-1].cumsum(1)


@distances.compute_manhattan_distances.override(TorchBackend)
def compute_manhattan_distances(backend: Backend, a: Array, b: Array) -> Array:
    return torch.cdist(a, b, p=1.0)


@score_rules.fill_masked.override(TorchBackend)
def fill_masked(backend: Backend, x: Array, mask: Array, value: float) -> Array:
    return x.masked_fill(mask, value)


@ranges.compute_max_abs.override(TorchBackend)
def compute_max_abs(backend: Backend, x: Array) -> Array:
    if backend.on_cpu or not x.is_floating_point():
        return ranges.compute_max_abs.portable(backend, x)
    return backend.astype(torch.linalg.vector_norm(x.detach(), torch.inf))  # one read of `x` instead of two


@ranges.stack_label_ranges.override(TorchBackend)
def stack_label_ranges(backend: Backend, labelings: Sequence[Array]) -> Array:
    return torch.stack([extreme for x in labelings for extreme in torch.aminmax(x)]).view(-1, 2)
