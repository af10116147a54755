"""The kernels that rank each row's hits by sorting integer keys whose lowest bit marks a hit."""

import numpy as np
from numpy import ndarray

from ...arrays import Array, split_into_slices
from ...backend import Backend
from ...operations import hit_ranks as operations
from .jit import KERNELS, as_input, compile_exact, flip_negative_bits


@compile_exact
def encode_keys_kernel(values: ndarray, is_hit: ndarray, keys: ndarray) -> None:
    """Write integers in the order of `values`, apart from their lowest bit."""
    for i in range(len(values)):
        for j in range(values.shape[1]):
            bits = np.float64(values[i, j] + 0.0).view(np.int64)  # the sum turns -0.0 into 0.0
            is_marked = is_hit[i, j] & (values[i, j] < np.inf)
            keys[i, j] = (flip_negative_bits(bits) & -2) | np.int64(is_marked)


@compile_exact
def decode_ranks_kernel(keys: ndarray, max_rank: int, ranks: ndarray) -> None:
    for i in range(len(keys)):
        row, hit_count = ranks[i], 0
        for j in range(max_rank):
            if hit_count == row.size:
                break
            row[np.uint64(hit_count)] = j + 1
            hit_count += keys[i, j] & 1
        row[hit_count:] = np.inf


@KERNELS.register(operations.find_hit_ranks)
def find_hit_ranks(backend: Backend, values: Array, is_hit: Array, hit_count: int, max_rank: int) -> Array:
    row_count, column_count = values.shape
    ranks, max_rank = np.empty((row_count, hit_count)), min(max_rank, column_count)
    for row_slice in split_into_slices(row_count, backend.get_chunk_size(2 * column_count)):
        keys = np.empty(values[row_slice].shape, np.int64)
        encode_keys_kernel(as_input(values[row_slice]), as_input(is_hit[row_slice]), keys)
        if max_rank < column_count:
            keys.partition(max_rank, axis=1)
        keys[:, :max_rank].sort(axis=1)
        decode_ranks_kernel(keys, max_rank, ranks[row_slice])
    return ranks
