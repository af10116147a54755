"""The kernel that wraps labels into their range."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ...arrays import Array, ceil_divide, get_dtype_kind
from ...backend import Backend
from ...operations import ranges as operations
from .launch import ELEMENTWISE_THREADS, KERNELS, launch_kernel


@triton.jit
def _store_wrapped_labels(labels, label_count, codes, mask):  # type: ignore[no-untyped-def]
    """Store `labels` modulo `label_count` in `codes`, and return which labels were in range."""
    label = tl.load(labels, mask, 0).to(tl.int64)
    code = (label % label_count + label_count) % label_count  # in Triton, `%` has the sign of the dividend
    tl.store(codes, code, mask)
    return code == label


@triton.jit(do_not_specialize=["row_count", "first_count", "second_count"])
def wrap_kernel(  # type: ignore[no-untyped-def]
    first, first_stride, first_count, second, second_stride, second_count, row_count, codes, is_in_range,
    HAS_SECOND: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    indices = tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS)
    mask = indices < row_count
    is_valid = _store_wrapped_labels(first + indices * first_stride, first_count, codes + indices, mask)
    if HAS_SECOND:
        second_labels = second + indices * second_stride
        is_valid &= _store_wrapped_labels(second_labels, second_count, codes + row_count + indices, mask)
    tl.store(is_in_range + indices, is_valid, mask)


@KERNELS.register(operations.wrap_labels)
def wrap_labels(
    backend: Backend, labelings: Sequence[Array], label_counts: Sequence[int]
) -> tuple[Array, ...]:
    first, second, row_count = labelings[0], labelings[-1], len(labelings[0])
    if not (row_count and get_dtype_kind(first) == get_dtype_kind(second) == "i"):
        return operations.wrap_labels.portable(backend, labelings, label_counts)
    codes = first.new_empty((len(labelings), row_count), dtype=backend.int_dtype)
    is_in_range = first.new_empty(row_count, dtype=torch.bool)
    launch_kernel(
        wrap_kernel, (ceil_divide(row_count, ELEMENTWISE_THREADS),),
        first, *first.stride(), label_counts[0], second, *second.stride(), label_counts[-1], row_count,
        codes, is_in_range, HAS_SECOND=len(labelings) == 2, THREADS=ELEMENTWISE_THREADS,
    )  # fmt: skip
    return *codes, is_in_range
