"""The sum of the decaying exponentials of a tile's entries."""

from collections.abc import Iterator

from ..arrays import Array
from ..backend import Backend
from .operation import FLOAT32_TOLERANCE, SelfTestCase, make_uniform, operation


def _make_exponential_cases(backend: Backend) -> Iterator[SelfTestCase]:
    xp = backend.xp
    x = backend.fill_diagonal(backend.astype(xp.abs(make_uniform(backend, 5, 300)), xp.float32), xp.inf)
    for rate, uses_expm1 in ((2.0, False), (2000.0, False), (1e-9, True), (2.0, True)):
        yield SelfTestCase((x, None, xp.min(x), rate, uses_expm1), FLOAT32_TOLERANCE)


@operation(_make_exponential_cases)
def sum_exponentials(
    backend: Backend, x: Array, weights: Array | None, minimum: Array, rate: float, uses_expm1: bool
) -> Array:
    """Return the weighted sum of `exp(rate * (minimum - x))`, or of `expm1`, where `x` is finite."""
    xp, exponents = backend.xp, minimum - x
    exponents *= rate
    terms = xp.expm1(xp.where(x == xp.inf, 0.0, exponents)) if uses_expm1 else xp.exp(exponents)
    return backend.astype(xp.sum(terms if weights is None else terms * weights))
