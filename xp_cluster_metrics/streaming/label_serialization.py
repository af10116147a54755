"""Converts labels to and from the built-in types that `torch.load(weights_only=True)` accepts.

Numbers and strings are stored unchanged. Any other label is stored as `{type tag: constructor arguments}`.
"""

import datetime
import sys
import uuid
from collections.abc import Callable, Iterable
from importlib import import_module
from numbers import Number
from pathlib import PurePath
from typing import Any

_PRIMITIVE_TYPES = {type(None), bool, int, float, str}

_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *elements: elements,
    "frozenset": lambda *elements: frozenset(elements),
    "bytes": bytes.fromhex,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "uuid": uuid.UUID,
    "path": PurePath,
    "pandas.Timestamp": lambda text: import_module("pandas").Timestamp(text),
    "pandas.Timedelta": lambda nanoseconds: import_module("pandas").Timedelta(nanoseconds),
    "pandas.Period": lambda ordinal, freq: import_module("pandas").Period(ordinal=ordinal, freq=freq),
    "pandas.Interval": lambda *fields: import_module("pandas").Interval(*fields),
}


def _decompose_label(label: Any) -> tuple[str, Iterable[Any]]:
    """Return the key in `_CONSTRUCTORS` and the constructor arguments for a non-primitive `label`."""
    if pandas := sys.modules.get("pandas"):
        if isinstance(label, pandas.Timestamp):
            return "pandas.Timestamp", [label.isoformat()]
        if isinstance(label, pandas.Timedelta):
            return "pandas.Timedelta", [label.value]
        if isinstance(label, pandas.Period):
            return "pandas.Period", [label.ordinal, label.freqstr]
        if isinstance(label, pandas.Interval):
            return "pandas.Interval", [label.left, label.right, label.closed]
    match label:
        case tuple():
            return "tuple", label
        case frozenset():
            return "frozenset", label
        case bytes():
            return "bytes", [label.hex()]
        case datetime.datetime():
            return "datetime", [label.isoformat()]
        case datetime.date():
            return "date", [label.isoformat()]
        case datetime.time():
            return "time", [label.isoformat()]
        case datetime.timedelta():
            return "timedelta", [label.days, label.seconds, label.microseconds]
        case uuid.UUID():
            return "uuid", [label.hex]
        case PurePath():
            return "path", [str(label)]
    raise TypeError(
        f"An accumulator can't save labels of type {type(label).__name__}, such as {label!r:.60}. "
        "Convert them to integers or strings."
    )


def serialize_label(label: Any) -> Any:
    """Return a built-in value that `deserialize_label` converts back to a label equal to `label`."""
    if type(label) in _PRIMITIVE_TYPES:
        return label
    if isinstance(label, str):  # a subclass, such as a string enum
        return str.__str__(label)
    if isinstance(label, Number) and not isinstance(label, complex):
        number: Any = label
        return int(number) if number % 1 == 0 else float(number)
    tag, arguments = _decompose_label(label)
    return {tag: serialize_labels(arguments)}


def deserialize_label(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, arguments),) = value.items()
    return _CONSTRUCTORS[tag](*deserialize_labels(arguments))


def serialize_labels(labels: Iterable[Any]) -> list[Any]:
    labels = list(labels)
    return labels if set(map(type, labels)) <= _PRIMITIVE_TYPES else list(map(serialize_label, labels))


def deserialize_labels(values: Iterable[Any]) -> list[Any]:
    return list(map(deserialize_label, values))
