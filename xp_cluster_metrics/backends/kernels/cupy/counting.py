"""The kernel that counts pairs of labels. `launch_plan` describes its copies of the table."""

import cupy
from cupyx import jit

from ...arrays import Array
from ...backend import Backend
from ...operations import counting as operations
from ..launch_plan import COUNT_THREADS, count_into_table_copies
from .launch import KERNELS, compile_rawkernel, flatten_with_strides, launch_kernel


@compile_rawkernel
def count_kernel(
    classes: Array, class_batch_stride: int, class_stride: int, clusters: Array, cluster_batch_stride: int,
    cluster_stride: int, row_count: int, blocks_per_item: int, labels_per_block: int, tables: Array,
    copy_count: int, n_classes: int, n_clusters: int,
) -> None:  # fmt: skip
    """Add the pair counts to `tables`, which is uint64 because CUDA's 64-bit atomic add is unsigned."""
    block = cupy.int64(jit.blockIdx.x)
    item = block // blocks_per_item
    start = block % blocks_per_item * labels_per_block
    copy_index = (block * jit.blockDim.x + jit.threadIdx.x) % copy_count
    table_start = (item * copy_count + copy_index) * n_classes * n_clusters
    run_entry = cupy.int64(0)  # each thread adds a run of equal pairs with one atomic
    run_length = cupy.int64(0)
    for i in range(start + jit.threadIdx.x, min(start + labels_per_block, row_count), jit.blockDim.x):
        y_true = cupy.int64(classes[item * class_batch_stride + i * class_stride])
        y_pred = cupy.int64(clusters[item * cluster_batch_stride + i * cluster_stride])
        if y_true >= 0 and y_true < n_classes and y_pred >= 0 and y_pred < n_clusters:
            entry = y_true * n_clusters + y_pred
            if run_length > 0 and entry != run_entry:
                jit.atomic_add(tables, table_start + run_entry, cupy.uint64(run_length))
                run_length = cupy.int64(0)
            run_entry = entry
            run_length += 1
    if run_length > 0:
        jit.atomic_add(tables, table_start + run_entry, cupy.uint64(run_length))


def _launch_counts(
    classes: Array, clusters: Array, blocks_per_item: int, labels_per_block: int, tables: Array
) -> None:
    launch_kernel(
        count_kernel, len(classes) * blocks_per_item * COUNT_THREADS, COUNT_THREADS,
        *flatten_with_strides(classes), *flatten_with_strides(clusters), classes.shape[1],
        blocks_per_item, labels_per_block, tables.view(cupy.uint64), *tables.shape[1:],
    )  # fmt: skip


@KERNELS.register(operations.count_pairs_in_range)
def count_pairs_in_range(backend: Backend, classes: Array, clusters: Array, shape: tuple[int, int]) -> Array:
    return count_into_table_copies(backend, classes, clusters, shape, _launch_counts)
