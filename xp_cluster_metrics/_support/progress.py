"""The progress bar, which needs the `progress` extra."""

from collections.abc import Iterable

from .optional_imports import require_extra


def show_progress[T](iterable: Iterable[T], total: int, unit: str) -> Iterable[T]:
    with require_extra("progress", "progress=True"):
        from tqdm.auto import tqdm

    return tqdm(iterable, total=total, unit=unit)
