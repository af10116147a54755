"""Kernels that count pairs of labels."""

import numpy as np
from numpy import ndarray

from ...arrays import Array
from ...backend import Backend
from ...libraries.numpy_overrides import count_items_in_chunks, count_pairs_in_chunks
from ...operations import counting as operations
from .jit import KERNELS, as_input, compile_fastmath, compile_fastmath_allocating, prefetch

_CHUNK_CACHE_COUNT = 2  # the kernel would finish a smaller chunk before a worker thread wakes


@compile_fastmath_allocating
def _count_with_privatized_copies(classes: ndarray, clusters: ndarray, table: ndarray) -> None:
    """Add the pair counts to `table`, through 8 copies of each entry.

    Consecutive labels increment different copies, so that no increment waits for the previous store.
    """
    n_classes, n_clusters = np.uint64(table.shape[0]), np.uint64(table.shape[1])
    flat_indices, partial_counts = np.empty(512, np.uint32), np.zeros(8 * table.size + 8, np.int64)
    for start in range(0, classes.size, flat_indices.size):
        label_count = min(flat_indices.size, classes.size - start)
        flat_indices[label_count:] = 8 * table.size  # a spare entry, which also counts labels out of range
        for i in range(label_count):  # a separate loop from the increments, so that it vectorizes
            label_true = np.uint64(classes[np.uint64(start + i)])
            label_pred = np.uint64(clusters[np.uint64(start + i)])
            is_in_range = (label_true < n_classes) & (label_pred < n_clusters)
            entry = label_true * n_clusters + label_pred if is_in_range else n_classes * n_clusters
            flat_indices[i] = np.uint32(entry) * np.uint32(8) + np.uint32(i & 7)
        for group_start in range(0, label_count, 8):
            # Load the next block of labels while this one is counted.
            prefetch(classes, start + flat_indices.size + group_start)
            prefetch(clusters, start + flat_indices.size + group_start)
            for i in range(group_start, group_start + 8):
                partial_counts[flat_indices[np.uint64(i)]] += 1
    totals = table.reshape(-1)
    for k in range(totals.size):
        for copy_index in range(8):
            totals[k] += partial_counts[8 * k + copy_index]


@compile_fastmath
def count_pairs_kernel(classes: ndarray, clusters: ndarray, tables: ndarray) -> None:
    """Add each batch item's pair counts to its table. The unsigned range check rejects negative labels."""
    n_classes, n_clusters = np.uint64(tables.shape[1]), np.uint64(tables.shape[2])
    for item in range(len(tables)):
        table, item_classes, item_clusters = tables[item], classes[item], clusters[item]
        if table.size <= min(512, item_classes.size // 64):
            _count_with_privatized_copies(item_classes, item_clusters, table)
            continue
        for i in range(item_classes.size):
            if table.size > 2**20:  # the table doesn't fit in the cache
                later = np.uint64(min(i + 64, item_classes.size - 1))
                prefetch(table, np.uint64(item_classes[later]) * n_clusters + np.uint64(item_clusters[later]))
            label_true, label_pred = np.uint64(item_classes[i]), np.uint64(item_clusters[i])
            if label_true < n_classes and label_pred < n_clusters:
                table[label_true, label_pred] += 1


def _count_batch(classes: Array, clusters: Array, shape: tuple[int, int]) -> Array:
    tables = np.zeros((len(classes), *shape), np.int64)
    count_pairs_kernel(as_input(classes), as_input(clusters), tables)
    return tables


@KERNELS.register(operations.count_pairs_in_range)
def count_pairs_in_range(backend: Backend, classes: Array, clusters: Array, shape: tuple[int, int]) -> Array:
    return count_items_in_chunks(backend, classes, clusters, shape, _count_batch, _CHUNK_CACHE_COUNT)


@compile_fastmath
def weighted_pairs_kernel(classes: ndarray, clusters: ndarray, weights: ndarray, table: ndarray) -> None:
    n_classes, n_clusters = np.uint64(table.shape[0]), np.uint64(table.shape[1])
    for i in range(classes.size):
        label_true, label_pred = np.uint64(classes[i]), np.uint64(clusters[i])
        if label_true < n_classes and label_pred < n_clusters:
            table[label_true, label_pred] += weights[i]


def _count_chunk(
    class_codes: Array, cluster_codes: Array, weights: Array | None, shape: tuple[int, int]
) -> Array:
    if weights is None:
        return _count_batch(class_codes[None], cluster_codes[None], shape)[0]
    table = np.zeros(shape, weights.dtype)
    weighted_pairs_kernel(*map(as_input, (class_codes, cluster_codes, weights)), table)
    return table


@KERNELS.register(operations.count_pairs)
def count_pairs(
    backend: Backend, class_codes: Array, cluster_codes: Array, weights: Array | None, shape: tuple[int, int]
) -> Array:
    return count_pairs_in_chunks(
        backend, class_codes, cluster_codes, weights, shape, _count_chunk, _CHUNK_CACHE_COUNT
    )
