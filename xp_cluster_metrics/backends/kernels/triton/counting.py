"""The kernel that counts pairs of labels. `launch_plan` describes its copies of the table."""

import triton
import triton.language as tl

from ...arrays import Array
from ...backend import Backend
from ...operations import counting as operations
from ..launch_plan import COUNT_THREADS, count_into_table_copies
from .launch import KERNELS, launch_kernel


@triton.jit(do_not_specialize=["blocks_per_item", "copy_count", "n_classes", "n_clusters"])
def count_kernel(  # type: ignore[no-untyped-def]
    classes, class_batch_stride, class_stride, clusters, cluster_batch_stride, cluster_stride, row_count,
    blocks_per_item, labels_per_block, tables, copy_count, n_classes, n_clusters,
    THREADS: tl.constexpr,
):  # fmt: skip
    block, threads = tl.program_id(0).to(tl.int64), tl.arange(0, THREADS)
    item, start = block // blocks_per_item, block % blocks_per_item * labels_per_block
    stop = tl.minimum(start + labels_per_block, row_count)
    table = tables + (item * copy_count + (block * THREADS + threads) % copy_count) * n_classes * n_clusters
    # Each thread adds a run of equal pairs with one atomic. The entry -1 stands for labels out of range.
    run_entry = tl.full((THREADS,), -1, tl.int64)
    run_length = tl.zeros((THREADS,), tl.int64)
    while start < stop:
        indices = start + threads
        mask = indices < stop
        y_true = tl.load(classes + item * class_batch_stride + indices * class_stride, mask, 0).to(tl.int64)
        y_pred = tl.load(clusters + item * cluster_batch_stride + indices * cluster_stride, mask, 0)
        y_pred = y_pred.to(tl.int64)
        mask = mask & (y_true >= 0) & (y_true < n_classes) & (y_pred >= 0) & (y_pred < n_clusters)
        entry = tl.where(mask, y_true * n_clusters + y_pred, -1)
        tl.atomic_add(table + run_entry, run_length, (entry != run_entry) & (run_entry >= 0), sem="relaxed")
        run_length = tl.where(entry == run_entry, run_length + 1, 1)
        run_entry = entry
        start += THREADS
    tl.atomic_add(table + run_entry, run_length, run_entry >= 0, sem="relaxed")


def _launch_counts(
    classes: Array, clusters: Array, blocks_per_item: int, labels_per_block: int, tables: Array
) -> None:
    launch_kernel(
        count_kernel, (len(classes) * blocks_per_item,),
        classes, *classes.stride(), clusters, *clusters.stride(), classes.shape[1],
        blocks_per_item, labels_per_block, tables, *tables.shape[1:], THREADS=COUNT_THREADS,
    )  # fmt: skip


@KERNELS.register(operations.count_pairs_in_range)
def count_pairs_in_range(backend: Backend, classes: Array, clusters: Array, shape: tuple[int, int]) -> Array:
    return count_into_table_copies(backend, classes, clusters, shape, _launch_counts)
