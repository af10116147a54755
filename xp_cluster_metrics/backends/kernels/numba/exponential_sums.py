"""The kernel that sums float32 exponentials in one pass, by a polynomial that the compiler vectorizes."""

import math

import numpy as np
from numpy import float32, int32, ndarray

from ...arrays import Array
from ...backend import Backend
from ...operations import exponential_sums as operations
from .jit import KERNELS, as_input, compile_fastmath

_TERMS_PER_BLOCK = 256  # float32 sums at most this many terms, which limits its rounding error
_MIN_EXPONENT = float32(-100)  # the largest term is 1, so any below 2**-100 is negligible
# The Taylor coefficients of (2**r - 1) / r. For |r| <= 1/2, they leave a relative error below 2e-8.
_C1, _C2, _C3, _C4, _C5, _C6, _C7 = (float32(math.log(2) ** n / math.factorial(n)) for n in range(1, 8))


@compile_fastmath
def exponential_sum_kernel(x: ndarray, minimum: float32, base2_rate: float32, subtrahend: float32) -> float:
    """Return the sum of `2 ** (base2_rate * (minimum - x)) - subtrahend` over the finite entries of `x`."""
    total = 0.0
    for start in range(0, x.size, _TERMS_PER_BLOCK):
        block, power_sum, remainder_sum = x[start : start + _TERMS_PER_BLOCK], float32(0), float32(0)
        for j in range(block.size):
            exponent = (minimum - block[j]) * base2_rate
            exponent = exponent if exponent > _MIN_EXPONENT else _MIN_EXPONENT
            rounded = np.rint(exponent)
            r, power = exponent - rounded, int32((int32(rounded) + 127) << 23).view(float32)
            polynomial = _C1 + r * (_C2 + r * (_C3 + r * (_C4 + r * (_C5 + r * (_C6 + r * _C7)))))
            # Separate sums keep a remainder that is far below 1 from being rounded to the power of two.
            power_sum += power - subtrahend if block[j] < float32(np.inf) else float32(0)
            remainder_sum += power * r * polynomial if exponent > _MIN_EXPONENT else float32(0)
        total += np.float64(power_sum) + np.float64(remainder_sum)
    return total


@KERNELS.register(operations.sum_exponentials)
def sum_exponentials(
    backend: Backend, x: Array, weights: Array | None, minimum: Array, rate: float, uses_expm1: bool
) -> Array:
    if weights is not None or x.dtype != float32:
        return operations.sum_exponentials.portable(backend, x, weights, minimum, rate, uses_expm1)
    arguments = map(float32, (minimum, rate / math.log(2), uses_expm1))
    return np.float64(exponential_sum_kernel(as_input(x).reshape(-1), *arguments))
