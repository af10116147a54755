"""The kernel that keeps each row's smallest distances in an oversized buffer, which is pruned when full."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import ndarray

from ...arrays import Array
from ...backend import Backend
from ...operations import top_k as operations
from ...operations.top_k import TopK
from .jit import KERNELS, as_input, compile_exact, compile_exact_allocating, flip_negative_bits


@compile_exact
def _prune_buffer(values: ndarray, indices: ndarray, k: int) -> tuple[int, float]:
    """Move at least the `k` smallest values to the front. Return their count and an upper bound on them.

    The bound is found by bisection, since counting vectorizes and sorting doesn't.
    """
    bits = values.view(np.int64)
    for j in range(bits.size):
        bits[j] = flip_negative_bits(bits[j])
    max_count = k + (values.size - k) // 4
    low = high = bits[0]
    for j in range(bits.size):
        low, high = min(low, bits[j]), max(high, bits[j])
    while low < high:
        middle, below_count = (low & high) + ((low ^ high) >> 1), 0  # the mean, without overflow
        for j in range(bits.size):
            below_count += bits[j] <= middle
        if below_count < k:
            low = middle + 1
        else:
            low, high = middle if below_count <= max_count else low, middle
    tie_capacity, fill_count = max_count, 0
    for j in range(bits.size):
        tie_capacity -= bits[j] < high
    for j in range(bits.size):
        value, is_tie = bits[j], (bits[j] == high) & (tie_capacity > 0)
        bits[fill_count], indices[fill_count] = flip_negative_bits(value), indices[j]
        fill_count, tie_capacity = fill_count + ((value < high) | is_tie), tie_capacity - is_tie
    values[fill_count:] = np.inf
    return fill_count, np.int64(flip_negative_bits(high)).view(np.float64)


@compile_exact_allocating
def update_top_k_kernel(
    tile: ndarray, by_rows: bool, k: int, first_index: int, buffers: tuple[ndarray, ...], limits: ndarray
) -> None:
    """Merge each row or column of `tile` into its buffer. A vectorized comparison rejects most entries."""
    values, indices, fill_counts, bounds = buffers
    column_count = tile.shape[1]
    words = np.zeros((column_count + 31) // 32 * 4, np.uint64)
    flags = words.view(np.uint8)
    for i in range(len(tile)):
        tile_row = tile[i]
        if by_rows:
            limit = limits[i]
            for j in range(column_count):
                flags[j] = tile_row[j] < limit
        else:
            for j in range(column_count):
                flags[j] = tile_row[j] < limits[j]
        for group in range(0, words.size, 4):
            if words[group] | words[group + 1] | words[group + 2] | words[group + 3]:
                for word in range(group, group + 4):
                    bits = words[word]
                    while bits:
                        j = 8 * word + int(np.int64(trailing_zeros(bits))) // 8
                        bits &= bits - np.uint64(1)
                        row, index = (i, j) if by_rows else (j, i)
                        if tile_row[j] < bounds[row]:
                            values[row, fill_counts[row]] = tile_row[j]
                            indices[row, fill_counts[row]] = first_index + index
                            fill_counts[row] += 1
                            if fill_counts[row] == values.shape[1]:
                                fill_counts[row], bounds[row] = _prune_buffer(values[row], indices[row], k)
                                limits[row] = bounds[row]


@KERNELS.register(operations.update_top_k)
def update_top_k(
    backend: Backend, top_k: TopK | None, tile: Array, by_rows: bool, k: int, first_index: int
) -> TopK:
    if top_k is None:
        shape = row_count, _ = tile.shape[not by_rows], k + max(16, k // 2)
        state = np.zeros(row_count, np.int64), np.full(row_count, np.inf)
        top_k = TopK(np.full(shape, np.inf), np.zeros(shape, np.int64), state)
    fill_counts, bounds = top_k.kernel_state
    limits = np.nextafter(bounds.astype(tile.dtype), np.inf)  # comparing in the tile's dtype is faster
    update_top_k_kernel(
        as_input(tile), by_rows, k, first_index, (top_k.values, top_k.indices, fill_counts, bounds), limits
    )
    return top_k
