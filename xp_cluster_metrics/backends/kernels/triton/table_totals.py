"""Kernels that reduce a dense table of integer counts. One program handles one batch item.

The cells of a large table are first summed in parallel, by strips of `_BLOCK` rows.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ...operations import table_totals as operations
from ...operations.table_totals import Entropies, Margins
from ..launch_plan import allocate_floats
from .launch import KERNELS, MAX_SERIAL_ELEMENTS, launch_kernel

_BLOCK, _VECTOR_BLOCK = tl.constexpr(32), tl.constexpr(256)
_MAX_LABEL_COUNT = MAX_SERIAL_ELEMENTS // _BLOCK.value
_SHAPE_AND_STRIDE_ARGUMENTS = ["item_stride", "row_stride", "column_stride", "n_classes", "n_clusters"]


@triton.jit
def _load_block(table, row_stride, column_stride, row_count, column_count, first_row, first_column):  # type: ignore[no-untyped-def]
    i, j = (first_row + tl.arange(0, _BLOCK))[:, None], (first_column + tl.arange(0, _BLOCK))[None, :]
    return tl.load(table + i * row_stride + j * column_stride, (i < row_count) & (j < column_count), 0)


@triton.jit
def _load_vector(vector, length, start, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    return tl.load(vector + start + tl.arange(0, SIZE), start + tl.arange(0, SIZE) < length, 0)


@triton.jit
def _store_row_sums(table, row_stride, column_stride, row_count, column_count, out):  # type: ignore[no-untyped-def]
    """Store the sum of each row in `out`, and return the total."""
    total = tl.zeros((_BLOCK,), tl.int64)
    i = 0
    while i < row_count:
        sums = tl.zeros((_BLOCK, _BLOCK), tl.int64)
        j = 0
        while j < column_count:
            sums += _load_block(table, row_stride, column_stride, row_count, column_count, i, j)
            j += _BLOCK
        row_sums = tl.sum(sums, 1)
        tl.store(out + i + tl.arange(0, _BLOCK), row_sums, i + tl.arange(0, _BLOCK) < row_count)
        total += row_sums
        i += _BLOCK
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=_SHAPE_AND_STRIDE_ARGUMENTS)
def margins_kernel(  # type: ignore[no-untyped-def]
    tables, item_stride, row_stride, column_stride, n_classes, n_clusters, classes, clusters, totals,
):  # fmt: skip
    item = tl.program_id(0).to(tl.int64)
    table = tables + item * item_stride
    _store_row_sums(table, row_stride, column_stride, n_classes, n_clusters, classes + item * n_classes)
    total = _store_row_sums(
        table, column_stride, row_stride, n_clusters, n_classes, clusters + item * n_clusters
    )
    tl.store(totals + item, total)


@triton.jit
def _compute_terms(counts, totals, IS_ENTROPY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return `counts * ln(totals / counts)` if `IS_ENTROPY`, and otherwise the squares of `counts`."""
    if IS_ENTROPY:  # with Kahan's form of `log1p`, which the interpreter lacks
        x = (totals - counts).to(tl.float64) / tl.maximum(counts, 1).to(tl.float64)
        rounded = (1.0 + x) - 1.0
        log = tl.where(rounded == 0, x, tl.log(1.0 + x) * (x / tl.where(rounded == 0, 1.0, rounded)))
        terms = counts.to(tl.float64) * log
    else:
        terms = counts * counts
    return terms


@triton.jit
def _sum_margin_terms(sizes, size_count, total, IS_ENTROPY: tl.constexpr):  # type: ignore[no-untyped-def]
    sums = tl.zeros((_VECTOR_BLOCK,), tl.float64 if IS_ENTROPY else tl.int64)
    start = 0
    while start < size_count:
        sums += _compute_terms(_load_vector(sizes, size_count, start, _VECTOR_BLOCK), total, IS_ENTROPY)
        start += _VECTOR_BLOCK
    return tl.sum(sums, 0)


@triton.jit
def _sum_cell_terms(  # type: ignore[no-untyped-def]
    table, row_stride, column_stride, first_row, stop_row, column_count, row_sizes, IS_ENTROPY: tl.constexpr,
):  # fmt: skip
    sums = tl.zeros((_BLOCK, _BLOCK), tl.float64 if IS_ENTROPY else tl.int64)
    i = first_row
    while i < stop_row:
        totals = _load_vector(row_sizes, stop_row, i, _BLOCK)[:, None]
        j = 0
        while j < column_count:
            counts = _load_block(table, row_stride, column_stride, stop_row, column_count, i, j)
            sums += _compute_terms(counts, totals, IS_ENTROPY)
            j += _BLOCK
        i += _BLOCK
    return tl.sum(sums)


@triton.jit(do_not_specialize=_SHAPE_AND_STRIDE_ARGUMENTS)
def strips_kernel(  # type: ignore[no-untyped-def]
    tables, item_stride, row_stride, column_stride, n_classes, n_clusters, classes, clusters, out,
    IS_ENTROPY: tl.constexpr,
):  # fmt: skip
    """The grid and `out` have shape (items, orientations, strips). The second orientation is transposed."""
    item, orientation, start = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2) * _BLOCK
    table = tables + item * item_stride
    if orientation == 0:
        stop, sizes = tl.minimum(start + _BLOCK, n_classes), classes + item * n_classes
        total = _sum_cell_terms(table, row_stride, column_stride, start, stop, n_clusters, sizes, IS_ENTROPY)
    else:
        stop, sizes = tl.minimum(start + _BLOCK, n_clusters), clusters + item * n_clusters
        total = _sum_cell_terms(table, column_stride, row_stride, start, stop, n_classes, sizes, IS_ENTROPY)
    tl.store(out + (item * tl.num_programs(1) + orientation) * tl.num_programs(2) + tl.program_id(2), total)


@triton.jit
def _sum_table_terms(  # type: ignore[no-untyped-def]
    table, row_stride, column_stride, row_count, column_count, row_sizes, strip_sums, strip_count,
    IS_ENTROPY: tl.constexpr,
):  # fmt: skip
    """Return the sum of the `strip_sums`, or of the cells' terms if `strip_count` is 0."""
    stop = tl.where(strip_count == 0, row_count, 0)
    total = _sum_cell_terms(
        table, row_stride, column_stride, 0 * stop, stop, column_count, row_sizes, IS_ENTROPY
    )
    return total + tl.sum(_load_vector(strip_sums, strip_count, 0, _VECTOR_BLOCK), 0)


@triton.jit(do_not_specialize=[*_SHAPE_AND_STRIDE_ARGUMENTS, "strip_count"])
def pairs_kernel(  # type: ignore[no-untyped-def]
    tables, item_stride, row_stride, column_stride, n_classes, n_clusters, classes, clusters, totals,
    strip_sums, out, strip_count,
):  # fmt: skip
    item, item_count = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    n, class_sizes = tl.load(totals + item), classes + item * n_classes
    same_cell = _sum_table_terms(
        tables + item * item_stride, row_stride, column_stride, n_classes, n_clusters, class_sizes,
        strip_sums + item * strip_count, strip_count, False,
    )  # fmt: skip
    same_class = _sum_margin_terms(class_sizes, n_classes, n, False)
    same_cluster = _sum_margin_terms(clusters + item * n_clusters, n_clusters, n, False)
    tl.store(out + item, same_cell - n)
    tl.store(out + item + item_count, same_class - same_cell)
    tl.store(out + item + 2 * item_count, same_cluster - same_cell)
    tl.store(out + item + 3 * item_count, n * n - same_class - same_cluster + same_cell)
    tl.store(out + item + 4 * item_count, same_class - same_cluster)
    tl.store(out + item + 5 * item_count, n * n - n)


@triton.jit
def _compute_row_entropies(  # type: ignore[no-untyped-def]
    table, row_stride, column_stride, row_count, column_count, sizes, total, strip_sums, strip_count,
):  # fmt: skip
    """Return the entropy of the row label, and that of the column label given the row label."""
    marginal = _sum_margin_terms(sizes, row_count, total, True)
    conditional = _sum_table_terms(
        table, row_stride, column_stride, row_count, column_count, sizes, strip_sums, strip_count, True
    )
    return marginal / total.to(tl.float64), conditional / total.to(tl.float64)


@triton.jit(do_not_specialize=[*_SHAPE_AND_STRIDE_ARGUMENTS, "strip_count"])
def entropies_kernel(  # type: ignore[no-untyped-def]
    tables, item_stride, row_stride, column_stride, n_classes, n_clusters, classes, clusters, totals,
    strip_sums, out_true, out_pred, out_true_conditional, out_pred_conditional, out_mutual, strip_count,
):  # fmt: skip
    item = tl.program_id(0).to(tl.int64)
    table, total = tables + item * item_stride, tl.load(totals + item)
    true, pred_conditional = _compute_row_entropies(
        table, row_stride, column_stride, n_classes, n_clusters, classes + item * n_classes, total,
        strip_sums + 2 * item * strip_count, strip_count,
    )  # fmt: skip
    pred, true_conditional = _compute_row_entropies(
        table, column_stride, row_stride, n_clusters, n_classes, clusters + item * n_clusters, total,
        strip_sums + (2 * item + 1) * strip_count, strip_count,
    )  # fmt: skip
    mutual = tl.where(true <= pred, true - true_conditional, pred - pred_conditional)
    tl.store(out_true + item, true)
    tl.store(out_pred + item, pred)
    tl.store(out_true_conditional + item, true_conditional)
    tl.store(out_pred_conditional + item, pred_conditional)
    tl.store(out_mutual + item, tl.where(mutual < 0, 0.0, mutual))


def _is_supported(counts: Array) -> bool:
    has_integer_cells = counts.ndim >= 2 and counts.dtype == torch.int64
    return has_integer_cells and max(counts.shape[-2:]) <= _MAX_LABEL_COUNT


def _is_small(counts: Array) -> bool:
    return math.prod(max(count, _BLOCK.value) for count in counts.shape[-2:]) <= MAX_SERIAL_ELEMENTS


def _launch_per_table(
    kernel: Any, counts: Array, *arrays: Array, inner_grid: tuple[int, ...] = (), **constants: Any
) -> None:
    tables = counts if counts.ndim == 3 else counts[None]
    launch_kernel(
        kernel, (len(tables), *inner_grid),
        tables, *tables.stride(), *tables.shape[1:], *(x.contiguous() for x in arrays), num_warps=8,
        **constants,
    )  # fmt: skip


def _reduce_tables(kernel: Any, counts: Array, margins: Margins, *outputs: Array, is_entropy: bool) -> None:
    strip_sums, strip_count = outputs[0], 0  # a placeholder of the right dtype
    if not _is_small(counts):
        strip_count = ceil_divide(max(counts.shape[-2:]) if is_entropy else counts.shape[-2], _BLOCK.value)
        inner_grid = (2 if is_entropy else 1, strip_count)
        strip_sums = strip_sums.new_empty((*margins.total.shape, *inner_grid))
        _launch_per_table(
            strips_kernel, counts, margins.classes, margins.clusters, strip_sums,
            inner_grid=inner_grid, IS_ENTROPY=is_entropy,
        )  # fmt: skip
    _launch_per_table(kernel, counts, *margins, strip_sums, *outputs, strip_count=strip_count)


@KERNELS.register(operations.sum_margins)
def sum_margins(backend: Backend, counts: Array) -> Margins:
    if not (_is_supported(counts) and _is_small(counts)):
        return operations.sum_margins.portable(backend, counts)
    *batch_shape, n_classes, n_clusters = counts.shape
    out = Margins._make(counts.new_empty((*batch_shape, *shape)) for shape in ([n_classes], [n_clusters], []))
    _launch_per_table(margins_kernel, counts, *out)
    return out


@KERNELS.register(operations.count_ordered_pairs)
def count_ordered_pairs(backend: Backend, counts: Array, margins: Margins, dtype: Any) -> Array:
    if dtype != torch.int64 or not _is_supported(counts):
        return operations.count_ordered_pairs.portable(backend, counts, margins, dtype)
    out = counts.new_empty((6, *margins.total.shape))
    _reduce_tables(pairs_kernel, counts, margins, out, is_entropy=False)
    return out


@KERNELS.register(operations.compute_dense_entropies)
def compute_dense_entropies(backend: Backend, counts: Array, margins: Margins) -> Entropies:
    if not _is_supported(counts):
        return operations.compute_dense_entropies.portable(backend, counts, margins)
    out = Entropies._make(allocate_floats(backend, *margins.total.shape) for _ in Entropies._fields)
    _reduce_tables(entropies_kernel, counts, margins, *out, is_entropy=True)
    return out
