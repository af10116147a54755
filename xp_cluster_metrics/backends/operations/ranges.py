"""The ranges of labels and features."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..arrays import Array, detach, get_dtype_kind
from ..backend import Backend
from .operation import SelfTestCase, make_codes, make_uniform, operation


@operation(lambda backend: [SelfTestCase((0.5 - make_uniform(backend, 9, 5),), 0)])
def compute_max_abs(backend: Backend, x: Array) -> Array:
    """Return the largest absolute value in `float_dtype`, or NaN if `x` holds one."""
    x = detach(x) if get_dtype_kind(x) == "f" else backend.astype(x)
    return backend.astype(backend.xp.maximum(backend.xp.max(x), -backend.xp.min(x)))


@operation(lambda backend: [SelfTestCase((make_codes(backend, 2**30, 99) - 2**29,), 0)])
def compute_label_range(backend: Backend, labels: Array) -> tuple[int, int]:
    """Return the smallest and the largest label. This syncs."""
    return int(backend.xp.min(labels)), int(backend.xp.max(labels))


def _make_stacked_cases(backend: Backend) -> Iterator[SelfTestCase]:
    yield SelfTestCase(
        ([make_codes(backend, 99, 50) - 7, backend.astype(backend.arange(9), backend.xp.uint8)],), 0
    )


@operation(_make_stacked_cases)
def stack_label_ranges(backend: Backend, labelings: Sequence[Array]) -> Array:
    """Return the minimum and the maximum of each labeling as a row of one array, which one sync can read."""
    xp = backend.xp
    extremes = [
        backend.astype(reduce(x), backend.int_dtype) for x in labelings for reduce in (xp.min, xp.max)
    ]
    return xp.reshape(xp.stack(extremes), (-1, 2))


def _make_wrap_cases(backend: Backend) -> Iterator[SelfTestCase]:
    labels = np.random.default_rng(2).integers(-2, 9, (2, 2050))
    labels[0, :3] = 2**32 + 1, -(2**63), 2**63 - 1
    first, second = backend.asarray(labels[0]), backend.asarray(labels[1].astype(np.uint8))
    yield SelfTestCase(([first], [7]), 0)
    yield SelfTestCase(([first[1:1026], second[::2]], [5, 300]), 0)


@operation(_make_wrap_cases, has_gradient=False)
def wrap_labels(
    backend: Backend, labelings: Sequence[Array], label_counts: Sequence[int]
) -> tuple[Array, ...]:
    """Return one or two unvalidated labelings modulo their `label_counts`, then a mask of rows in range."""
    labelings = [x if get_dtype_kind(x) == "f" else backend.astype(x, backend.int_dtype) for x in labelings]
    codes = [
        backend.astype(x, backend.int_dtype) % count for x, count in zip(labelings, label_counts, strict=True)
    ]
    masks = [backend.astype(wrapped, x.dtype) == x for wrapped, x in zip(codes, labelings, strict=True)]
    return *codes, masks[0] if len(masks) == 1 else masks[0] & masks[1]
