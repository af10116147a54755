"""The kernel that counts each row's entries up to its thresholds, without sorting the entries."""

import numpy as np
from numpy import ndarray

from ...arrays import Array
from ...backend import Backend
from ...operations import threshold_counts as operations
from .jit import KERNELS, as_input, compile_exact, compile_exact_allocating

_MAX_COMPARED_THRESHOLDS = 24  # up to here, a vectorized pass per threshold is faster than table lookups


@compile_exact
def compare_with_thresholds_kernel(x: ndarray, thresholds: ndarray, counts: ndarray) -> None:
    for i in range(len(x)):
        row = x[i]
        for j in range(thresholds.shape[1]):
            threshold, count = thresholds[i, j], 0
            for column in range(row.size):
                count += row[column] <= threshold
            counts[i, j] = count


@compile_exact
def _find_buckets(values: ndarray, minimum: float, scale: float, last_bucket: int, buckets: ndarray) -> None:
    """Map `values` to buckets in [0, last_bucket], by a non-decreasing function."""
    for j in range(values.size):
        buckets[j] = np.int32(min(max((values[j] - minimum) * scale + 1.0, 0.0), float(last_bucket)))


@compile_exact_allocating
def count_by_buckets_kernel(x: ndarray, thresholds: ndarray, counts: ndarray) -> None:
    """Look up each entry in a table of equal-width buckets, and bisect only the thresholds in its bucket."""
    column_count, one = x.shape[1], np.uint64(1)
    entries, buckets = np.empty(column_count), np.empty(max(thresholds.shape[1], column_count), np.uint32)
    starts, histogram = np.empty(column_count + 6, np.uint32), np.empty(thresholds.shape[1] + 1, np.int64)
    for i in range(len(x)):
        row, finite_count = x[i], int(np.searchsorted(thresholds[i], np.inf))
        counts[i, finite_count:] = column_count
        if not finite_count:
            continue
        limits, maximum, entry_count = thresholds[i, :finite_count], thresholds[i, finite_count - 1], 0
        for j in range(column_count):  # drop the entries above all thresholds, without a branch
            entries[np.uint64(entry_count)] = row[j]
            entry_count += row[j] <= maximum
        last_bucket = max(4, min(32 * finite_count, entry_count))
        scale = (last_bucket - 2) / (maximum - limits[0])
        scale = scale if 0 < scale < np.inf else 1.0
        _find_buckets(limits, limits[0], scale, last_bucket, buckets)
        starts[: last_bucket + 2], histogram[:finite_count] = 0, 0
        for j in range(finite_count):
            starts[buckets[j] + 1] += 1
        for j in range(last_bucket + 1):
            starts[j + 1] += starts[j]
        _find_buckets(entries[:entry_count], limits[0], scale, last_bucket, buckets)
        for j in range(entry_count):
            low, high = np.uint64(starts[buckets[j]]), np.uint64(starts[np.uint64(buckets[j]) + one])
            while high - low > one:
                middle = (low + high) >> one
                low, high = (middle, high) if limits[middle] < entries[j] else (low, middle)
            # `low` is in bounds, because no entry exceeds the last threshold.
            histogram[low + np.uint64(limits[low] < entries[j])] += 1
        total = 0
        for j in range(finite_count):
            total += histogram[j]
            counts[i, j] = total


@KERNELS.register(operations.count_up_to_thresholds)
def count_up_to_thresholds(backend: Backend, x: Array, thresholds: Array) -> Array:
    counts, is_short = np.empty(thresholds.shape, np.int64), thresholds.shape[1] <= _MAX_COMPARED_THRESHOLDS
    kernel = compare_with_thresholds_kernel if is_short else count_by_buckets_kernel
    kernel(as_input(x), as_input(thresholds), counts)
    return counts
