"""Dense tables that count pairs of a class and a cluster."""

from collections.abc import Iterator
from functools import reduce
from operator import iadd

import numpy as np

from ..arrays import Array
from ..backend import Backend
from .operation import SelfTestCase, make_codes, make_uniform, operation


def _make_range_cases(backend: Backend) -> Iterator[SelfTestCase]:
    labels = np.random.default_rng(2).integers(-2, 9, (2, 2, 5001))
    labels[:, 1, 100:4000] = 3  # every thread adds to one entry
    labels[0, :, :3] = 2**32 + 1, -(2**63), 2**63 - 1  # in range if they were truncated or multiplied
    classes, clusters = map(backend.asarray, labels)
    yield SelfTestCase((classes, clusters, (5, 7)), 0)
    strided_bytes = backend.asarray(labels[1].astype(np.uint8).T).T
    yield SelfTestCase((classes[:, 1::2], strided_bytes[:, :-1:2], (3, 300)), 0)


def _count_per_item(backend: Backend, codes: Array, code_count: int, shift: int) -> Array:
    """Return how often each of `codes + shift` occurs in each item. `codes` may be overwritten."""
    xp, (batch_size, row_count) = backend.xp, codes.shape
    # Adjacent rows count into different copies of the table, so that their atomics don't serialize.
    max_copy_count = 1 if backend.on_cpu else max(1, min(64, row_count // code_count // 64))
    copy_count = next(count for count in range(max_copy_count, 0, -1) if row_count % count == 0)
    entry_count = batch_size * copy_count * code_count
    codes = xp.reshape(codes, (batch_size, -1, copy_count))
    codes += xp.reshape(backend.arange(shift, shift + entry_count, code_count), (batch_size, 1, copy_count))
    counts = backend.segment_count(xp.reshape(codes, (-1,)), entry_count)
    return xp.sum(xp.reshape(counts, (batch_size, copy_count, code_count)), axis=1)


@operation(_make_range_cases, has_gradient=False)
def count_pairs_in_range(backend: Backend, classes: Array, clusters: Array, shape: tuple[int, int]) -> Array:
    """Return a table per batch item for integer labels of shape (batch, rows). Skip labels out of range."""
    batch_size, row_count = classes.shape
    padded_height, padded_width = shape[0] + 2, shape[1] + 2

    def count_chunk(start: int) -> Array:
        # Labels out of range are counted in a border around the table.
        row_slice = slice(start, min(start + chunk_size, row_count))
        class_codes, cluster_codes = (
            backend.clip(backend.astype(labels[:, row_slice], backend.int_dtype), -1, count)
            for labels, count in zip((classes, clusters), shape, strict=True)
        )
        flat_indices = backend.ravel_indices(class_codes, cluster_codes, padded_width)
        return _count_per_item(backend, flat_indices, padded_height * padded_width, padded_width + 1)

    chunk_size = max(64, 2 * backend.get_chunk_size(batch_size) // 64 * 64)
    counts = reduce(iadd, map(count_chunk, range(0, max(1, row_count), chunk_size)))
    return backend.xp.reshape(counts, (batch_size, padded_height, padded_width))[:, 1:-1, 1:-1]


def _make_pair_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for weights in (None, make_uniform(backend, 200)):
        yield SelfTestCase(
            (make_codes(backend, 3, 200), make_codes(backend, 5, 200, seed=1), weights, (4, 5))
        )


@operation(_make_pair_cases)
def count_pairs(
    backend: Backend, class_codes: Array, cluster_codes: Array, weights: Array | None, shape: tuple[int, int]
) -> Array:
    """Return how often, or with what total weight, each pair of codes occurs."""
    if weights is None and count_pairs_in_range.has_kernel(backend):
        return count_pairs_in_range(backend, class_codes[None, :], cluster_codes[None, :], shape)[0, ...]
    flat_indices = backend.ravel_indices(class_codes, cluster_codes, shape[1])
    return backend.xp.reshape(backend.segment_count(flat_indices, shape[0] * shape[1], weights), shape)
