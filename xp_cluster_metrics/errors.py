"""The library's exceptions and warnings."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_deferred_warnings: ContextVar[dict[str, type[Warning]] | None] = ContextVar(
    "deferred_warnings", default=None
)


class UndefinedMetricError(ValueError):
    """The input is valid, but the metric has no value on it, and `force_finite` is False."""


class NoRowsError(ValueError):
    """The input has no rows, or all sample weights are zero."""


class TooFewSamplesError(ValueError):
    """A formula needs more samples, such as k neighbors. Outside a direct call, its score is undefined."""


class UndefinedMetricWarning(UserWarning):
    """The input is valid, but the metric has no value on it, so its fallback was returned."""


@contextlib.contextmanager
def combine_warnings() -> Iterator[None]:
    """Collect the messages passed to `warn` in this context, and emit them as one warning on exit."""
    deferred: dict[str, type[Warning]] = {}
    token = _deferred_warnings.set(deferred)
    try:
        yield
    finally:
        _deferred_warnings.reset(token)
    if deferred:
        categories = list(deferred.values())
        category = UndefinedMetricWarning if UndefinedMetricWarning in categories else categories[0]
        warn(" ".join(deferred), category)


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Discard the messages passed to `warn` in this context, on this thread only."""
    token = _deferred_warnings.set({})
    try:
        yield
    finally:
        _deferred_warnings.reset(token)


def warn(message: str, category: type[Warning]) -> None:
    """Emit a warning that is attributed to the first stack frame outside this package."""
    if (deferred := _deferred_warnings.get()) is not None:
        deferred[message] = category
        return
    wrapper_prefixes = (os.path.splitext(path)[0] for path in (contextlib.__file__, functools.__file__))
    package_prefix = os.path.dirname(__file__) + os.sep
    warnings.warn(message, category, skip_file_prefixes=(package_prefix, *wrapper_prefixes))
