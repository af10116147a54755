"""Compares an override with the portable form of its operation, on that operation's self-test input."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import get_dtype_name, is_array, to_host
from ..backend import Backend
from ..operations.operation import Operation


def matches_portable_form(backend: Backend, operation: Operation, override: Callable[..., Any]) -> bool:
    """Return whether `override` is within the tolerance on every case of `operation`. This syncs."""
    backend = replace(backend, is_differentiable=False)
    portable_backend = replace(backend, kernels={})
    with backend.enter_compute_context():
        # Each form gets its own arguments, since it may overwrite them.
        cases = zip(
            operation.make_cases(portable_backend), operation.make_cases(portable_backend), strict=True
        )
        for case, reference_case in cases:
            actual = override(backend, *case.arguments)
            expected = operation.portable(
                portable_backend, *_widen_float32(backend, reference_case.arguments)
            )
            if case.canonicalize:
                actual, expected = case.canonicalize(actual), case.canonicalize(expected)
            if not _is_close(actual, expected, case.tolerance):
                return False
    return True


def _widen_float32(backend: Backend, value: Any) -> Any:
    """The portable form may compute in the dtype of its input, and its rounding must not fail a kernel."""
    if isinstance(value, tuple):
        fields = [_widen_float32(backend, field) for field in value]
        return value._make(fields) if hasattr(value, "_make") else tuple(fields)
    is_float32 = not isinstance(value, type) and is_array(value) and get_dtype_name(value) == "float32"
    return backend.astype(value) if is_float32 else value


def _is_close(actual: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(expected, tuple):
        return all(_is_close(a, b, tolerance) for a, b in zip(actual, expected, strict=True))
    if expected is None:
        return actual is None
    actual, expected = to_host(actual), to_host(expected)
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=tolerance, atol=0)
