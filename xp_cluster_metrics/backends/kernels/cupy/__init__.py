"""Fused kernels for CuPy arrays, which `cupyx.jit` translates to CUDA.

All arrays are flat, so one build serves every layout. In this dialect a Python float is a float32, and a
variable keeps the type of its first value.
"""

from . import counting, residuals
from .launch import KERNELS

__all__ = ["KERNELS"]
