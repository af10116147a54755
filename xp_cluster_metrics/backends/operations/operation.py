"""An operation: a portable function of a backend, which a library or a kernel may override."""

from collections.abc import Callable, Iterable
from functools import update_wrapper
from typing import Any, Concatenate, NamedTuple

import numpy as np

from ..arrays import Array
from ..backend import Backend

FLOAT64_TOLERANCE, FLOAT32_TOLERANCE = 1e-9, 1e-5  # the accuracy of scores, by the dtype of the input


class SelfTestCase(NamedTuple):
    """A small, hard input on which every override must match the portable form."""

    arguments: tuple[Any, ...]
    """Those after the backend."""
    tolerance: float = FLOAT64_TOLERANCE
    """Relative, for each entry of the result."""
    canonicalize: Callable[[Any], Any] | None = None
    """Maps a result that isn't unique, such as one in any order, to the form that is compared."""


class Operation[**P, T]:
    """Calls the backend's kernel for this operation, else its library's override, else the portable form."""

    def __init__(
        self,
        portable: Callable[Concatenate[Backend, P], T],
        make_cases: Callable[[Backend], Iterable[SelfTestCase]],
        has_gradient: bool,
    ) -> None:
        self.has_gradient = has_gradient
        self.name, self.portable, self.make_cases = portable.__name__, portable, make_cases
        update_wrapper(self, portable)

    def __call__(self, backend: Backend, /, *args: P.args, **kwargs: P.kwargs) -> T:
        function = backend.kernels.get(self.name) or backend.overrides.get(self.name) or self.portable
        return function(backend, *args, **kwargs)

    def __reduce__(self) -> str:
        return self.name  # pickle by reference, for Dask

    def has_kernel(self, backend: Backend) -> bool:
        """Return whether a call would run a kernel. This may run the kernel's self-test."""
        return self.name in backend.kernels and backend.kernels[self.name].is_enabled(backend)

    def override[F: Callable[..., Any]](self, backend_class: type[Backend]) -> Callable[[F], F]:
        """Register the decorated function as this operation's form in one library."""

        def register(function: F) -> F:
            backend_class.overrides = backend_class.overrides | {self.name: function}
            return function

        return register


def operation[**P, T](
    make_cases: Callable[[Backend], Iterable[SelfTestCase]], *, has_gradient: bool = True
) -> Callable[[Callable[Concatenate[Backend, P], T]], Operation[P, T]]:
    """Declare the decorated function as the portable form of an operation with this self-test input.

    Autograd can't see a kernel, so on a differentiable backend one runs only if `has_gradient` is False: no
    result has a gradient, or the launcher computes that result with array operations.
    """
    return lambda portable: Operation(portable, make_cases, has_gradient)


def make_uniform(backend: Backend, *shape: int, seed: int = 0) -> Array:
    """Return self-test values in [1, 2), whose sums don't cancel."""
    return backend.asarray(np.random.default_rng([seed, *shape]).uniform(1, 2, shape), backend.float_dtype)


def make_codes(backend: Backend, code_count: int, *shape: int, seed: int = 0) -> Array:
    """Return self-test codes in [0, code_count)."""
    return backend.asarray(
        np.random.default_rng([seed, *shape]).integers(code_count, size=shape), backend.int_dtype
    )


def make_hard_clusters(
    cluster_sizes: tuple[int, ...], n_features: int, dtype: type
) -> tuple[np.ndarray, ...]:
    """Return self-test rows, their sorted codes and their weights.

    The first cluster is at the origin. The others are tight and distant, and the last has near duplicates.
    """
    random, codes = np.random.default_rng(0), np.repeat(np.arange(len(cluster_sizes)), cluster_sizes)
    offset = 1e3 if dtype is np.float32 else 1e9
    centers = offset * random.uniform(1, 2, (len(cluster_sizes), n_features))
    centers[0] = 0
    X = centers[codes] + random.normal(size=(len(codes), n_features))
    X[-3:] = X[-6:-3] + 1e-3 * random.normal(size=(3, n_features))
    return X.astype(dtype), codes, random.integers(0, 12, len(codes)) / 4
