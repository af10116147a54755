"""Imports of optional packages, which name the extra to install when they fail."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs the {extra!r} extra ({error}). In a clone, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
