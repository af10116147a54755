"""Formats columns of results as text or as a data frame."""

from collections.abc import Mapping, Sequence
from typing import Any


def escape_label(label: Any) -> str:
    """Return `str(label)` with newlines and other non-printable characters escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(label))


def format_number(value: Any) -> str:
    if not isinstance(value, float):
        return escape_label(value)
    if value != value:
        return "undefined"
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e9 else f"{value:.5g}"


def format_table(columns: Sequence[tuple[str, Sequence[str]]]) -> str:
    """Return a text table of (title, entries) columns. All but the first are right-aligned."""
    aligned_columns = []
    for i, (title, entries) in enumerate(columns):
        texts = [escape_label(title), *entries]
        max_length = max(map(len, texts))
        aligned_columns.append([text.rjust(max_length) if i else text.ljust(max_length) for text in texts])
    return "\n".join("  ".join(row).rstrip() for row in zip(*aligned_columns, strict=True))


def make_frame(index: Sequence[Any], name: str, columns: Mapping[str, Sequence[Any]]) -> Any:
    import pandas as pd

    return pd.DataFrame(columns, pd.Index(index, name=name, tupleize_cols=False))
