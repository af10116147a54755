"""A kernel whose masks are arguments, so that a test can make it access memory out of bounds."""

import pytest

triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")


@triton.jit
def doubling_kernel(source, stride, target, load_count, store_count, add_count):
    indices = tl.arange(0, 8)
    values = tl.load(source + indices * stride, indices < load_count, 0.0)
    tl.store(target + indices, values, indices < store_count)
    tl.atomic_add(target + indices, values, indices < add_count)
