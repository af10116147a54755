"""Selection of each row's smallest entries, and of masked entries."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..arrays import Array
from ..backend import Backend
from .operation import SelfTestCase, make_uniform, operation


class TopK(NamedTuple):
    """At least each row's k smallest values, in any order, and their column indices."""

    values: Array
    indices: Array
    kernel_state: Any = None


def select_smallest_k(backend: Backend, x: Array, k: int, first_index: int = 0) -> TopK:
    """Return up to `k` entries of each row. Their column indices count from `first_index`."""
    indices = backend.find_smallest_k(x, min(k, x.shape[1]))
    return TopK(backend.take_along_rows(x, indices), indices + first_index)


def merge_top_k(backend: Backend, first: TopK | None, second: TopK, k: int) -> TopK:
    """Return the `k` smallest of both, in `float_dtype`."""
    xp, values = backend.xp, backend.astype(second.values)
    if first is None:
        return TopK(values, second.indices)
    merged = select_smallest_k(backend, xp.concat([first.values, values], axis=1), k)
    indices = xp.concat([first.indices, second.indices], axis=1)
    return TopK(merged.values, backend.take_along_rows(indices, merged.indices))


def _make_top_k_cases(backend: Backend) -> Iterator[SelfTestCase]:
    def sort_top_k(result: TopK) -> tuple[Array, Array]:
        order = backend.xp.argsort(result.values, axis=1)[:, :3]
        return backend.take_along_rows(result.values, order), backend.take_along_rows(result.indices, order)

    for by_rows in (True, False):
        yield SelfTestCase((None, make_uniform(backend, 70, 90), by_rows, 3, 100), 0, sort_top_k)
    yield SelfTestCase((None, make_uniform(backend, 70, 90) - 1.05, True, 3, 0), 0, sort_top_k)


@operation(_make_top_k_cases)
def update_top_k(
    backend: Backend, top_k: TopK | None, tile: Array, by_rows: bool, k: int, first_index: int
) -> TopK:
    """Merge the rows or the columns of a tile into `top_k`, which may be overwritten."""
    return merge_top_k(
        backend, top_k, select_smallest_k(backend, tile if by_rows else tile.T, k, first_index), k
    )


@operation(lambda backend: [SelfTestCase((make_uniform(backend, 5, 5), backend.eye(5) > 0, 5), 0)])
def compress_masked(backend: Backend, x: Array, mask: Array, count: int) -> Array:
    """Return `x[mask]` without a sync, given that it has `count` entries. A wrong count stays in bounds."""
    xp, entry_count = backend.xp, math.prod(x.shape)
    if count in (0, entry_count):
        return xp.reshape(x, (-1,)) if count else backend.zeros(0, dtype=x.dtype)
    dtype = xp.int32 if entry_count < 2**31 else backend.int_dtype
    running_counts = xp.cumulative_sum(backend.astype(xp.reshape(mask, (-1,))[:-1], dtype), dtype=dtype)
    flat_indices = xp.searchsorted(
        running_counts, xp.arange(1, count + 1, dtype=dtype, device=backend.device)
    )
    return backend.take_flat(x, backend.astype(flat_indices, backend.int_dtype))
