"""Fused loops for host arrays. Each processes one chunk on one thread; its launcher runs the threads.

Numba's own thread pools are not used: none of them is safe under both `fork` and concurrent callers.
"""

from . import (
    counting,
    distance_sums,
    distances,
    exponential_sums,
    hit_ranks,
    moments,
    ranges,
    residuals,
    spanning_trees,
    threshold_counts,
    tile_summary,
    top_k,
)
from .jit import KERNELS

__all__ = ["KERNELS"]
