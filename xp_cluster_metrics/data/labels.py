"""Encoding of labels of any type as codes 0, 1, 2, ..., in sorted order or in category order."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..backends import Backend, get_backend, select_compute_backend
from ..backends.arrays import (
    Array,
    HostArray,
    detach,
    get_dtype_kind,
    get_library,
    is_array,
    is_traced,
    to_host,
)
from ..backends.operations.ranges import compute_label_range
from .soft import Soft


@dataclass(frozen=True)
class Categorical:
    """Labels that are stored as indices into an array of categories."""

    codes: HostArray
    categories: HostArray
    is_compact: bool = False
    """Whether the codes are known to be in range, and unused ones need not be removed."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __getitem__(self, row_slice: slice) -> "Categorical":
        return Categorical(self.codes[row_slice], self.categories, self.is_compact)


class EncodedLabels(NamedTuple):
    codes: Array
    code_count: int
    """The number of codes, including codes that no row uses."""
    distinct_labels: Any = None
    """The label of each code, on the host. None if the labels were used as codes without being read."""

    def select_rows(self, backend: Backend, indices: Array | slice) -> "EncodedLabels":
        return EncodedLabels(backend.take(self.codes, indices), self.code_count, self.distinct_labels)

    def remove_unused_codes(self, backend: Backend) -> "EncodedLabels":
        """Return the same labels, with the codes renumbered so that every code is used."""
        # A strided sample often contains every code already, which avoids the full pass.
        sample_stride = self.codes.shape[0] // (32 * self.code_count + 2**10)
        for stride in (sample_stride, 1) if sample_stride > 1 else (1,):
            is_used = to_host(backend.segment_count(self.codes[::stride], self.code_count)) > 0
            if is_used.all():
                return self
        codes = backend.take(backend.asarray(is_used.cumsum() - 1, backend.int_dtype), self.codes)
        used_labels = (
            np.flatnonzero(is_used) if self.distinct_labels is None else self.distinct_labels[is_used]
        )
        return EncodedLabels(codes, int(is_used.sum()), used_labels)


class LabelIndex(NamedTuple):
    """Maps labels from many batches to codes, in order of first occurrence.

    It views the first `label_count` entries of an append-only dict, so adding a label copies nothing.
    """

    codes: dict[Any, int]
    label_count: int

    @classmethod
    def from_labels(cls, labels: Iterable[Any] = ()) -> "LabelIndex":
        codes = dict(zip(labels, itertools.count()))
        return cls(codes, len(codes))

    @property
    def labels(self) -> HostArray:
        return make_label_array(itertools.islice(self.codes, self.label_count))

    def add_labels(self, distinct_labels: HostArray) -> tuple["LabelIndex", HostArray]:
        """Return an index that also contains `distinct_labels`, and their codes in that index."""
        labels, codes = distinct_labels.tolist(), self.codes
        # Copy the dict if it may be shared, or if it was extended by an update that later raised.
        if not self.label_count or len(codes) != self.label_count:
            codes = dict(itertools.islice(codes.items(), self.label_count))
        if new_labels := [label for label in labels if label not in codes]:
            if codes and not are_comparable(known_label := next(iter(codes)), new_labels[0]):
                raise TypeError(
                    f"Labels of different types were given, such as {known_label!r} and {new_labels[0]!r}."
                )
            codes.update(zip(new_labels, itertools.count(len(codes))))
        index = LabelIndex(codes, len(codes))
        return index, np.fromiter(map(codes.__getitem__, labels), np.int64, len(labels))


def are_comparable(first: Any, second: Any) -> bool:
    """Return whether two labels can be ordered, and can therefore belong to the same labeling."""
    try:
        sorted([first, second])
    except TypeError:
        return False
    return True


def find_label_indices(known_labels: HostArray, labels: HostArray) -> HostArray:
    """Return the index of each label in `known_labels`. Unknown labels get indices from its length up."""
    _, indices = LabelIndex.from_labels(known_labels.tolist()).add_labels(labels)
    return indices


def make_label_array(labels: Iterable[Any]) -> HostArray:
    """Return the labels as an int64 array if that is lossless, and as an object array otherwise."""
    values = list(labels)
    if any(issubclass(label_type, np.generic) for label_type in set(map(type, values))):
        values = [label.item() if isinstance(label, np.generic) else label for label in values]
    fits_int64 = set(map(type, values)) <= {int} and max(map(abs, values), default=0) < 2**63
    return np.fromiter(values, np.int64 if fits_int64 else object, len(values))


def make_missing_label_error(name: str) -> ValueError:
    return ValueError(f"{name} has missing labels (NaN or None). Drop those rows, or give them a label.")


def _make_fractional_label_error(name: str) -> ValueError:
    return ValueError(f"{name} has fractional or infinite values. For scores or logits, pass their argmax.")


def is_hashed_by_value(label_type: type) -> bool:
    """Return whether equal labels of this type have equal hashes. Tensors hash by identity."""
    is_container = hasattr(label_type, "shape") or issubclass(label_type, tuple)
    return issubclass(label_type, np.generic) or not (is_container or label_type.__hash__ is object.__hash__)


def _convert_to_value(label: Any, name: str) -> Any:
    """Return a label that hashes by value: a one-element array becomes a Python scalar."""
    if isinstance(label, tuple):
        return tuple(_convert_to_value(element, name) for element in label)
    if label is None or is_hashed_by_value(type(label)):
        return label
    if is_array(label) and math.prod(label.shape) == 1:
        return to_host(label).item()
    raise TypeError(
        f"{name} holds {type(label).__name__} objects such as {label!r:.60}, which don't compare by value. "
        "Pass one integer or string per sample."
    )


def _encode_objects(labels: HostArray, name: str) -> EncodedLabels:
    """Encode strings or objects by hashing. Sorting a million strings takes several times as long."""
    values = labels.tolist()
    if labels.dtype == object and not all(map(is_hashed_by_value, set(map(type, values)))):
        values = [_convert_to_value(label, name) for label in values]
    try:
        distinct_labels = list(dict.fromkeys(values))
        if any(label is None or (label == label) not in (True, np.True_) for label in distinct_labels):
            raise make_missing_label_error(name)
        distinct_labels.sort()
    except TypeError as error:
        type_names = ", ".join(sorted({type(value).__name__ for value in values}))
        raise TypeError(
            f"{name} mixes labels of types {type_names}. Use one type, with no missing values."
        ) from error
    if any(isinstance(label, Real) and label % 1 for label in distinct_labels):
        raise _make_fractional_label_error(name)
    code_by_label = {label: code for code, label in enumerate(distinct_labels)}
    codes = np.fromiter(map(code_by_label.__getitem__, values), np.int64, len(values))
    return EncodedLabels(codes, len(distinct_labels), make_label_array(distinct_labels))


def _encode_numbers(
    backend: Backend, labels: Array, dtype_kind: str, name: str, compaction_threshold: int
) -> EncodedLabels:
    """Encode by subtracting the minimum label, or by sorting if the labels span too large a range."""
    xp = backend.xp
    if dtype_kind == "f" and not bool(xp.all(xp.isfinite(labels) & (labels == xp.floor(labels)))):
        has_nan = bool(xp.any(xp.isnan(labels)))
        raise make_missing_label_error(name) if has_nan else _make_fractional_label_error(name)
    if dtype_kind != "f" and backend.library != "numpy":  # torch has few operations on unsigned integers
        signed_labels = backend.astype(labels, backend.int_dtype)
        if "uint" in str(labels.dtype) and bool(xp.any(signed_labels < 0)):
            return _encode_numbers(get_backend(None), to_host(labels), dtype_kind, name, compaction_threshold)
        labels = signed_labels
    minimum, maximum = compute_label_range(backend, labels)
    if maximum - minimum >= max(2**16, 2 * labels.shape[0]) or max(-minimum, maximum) >= backend.max_int:
        sorted_labels = xp.sort(labels, stable=False)
        differs_from_previous = sorted_labels[1:] != sorted_labels[:-1]
        distinct_labels = xp.concat([sorted_labels[:1], sorted_labels[1:][differs_from_previous]])
        codes = backend.astype(xp.searchsorted(distinct_labels, labels), backend.int_dtype)
        return EncodedLabels(codes, distinct_labels.shape[0], to_host(distinct_labels))
    codes, label_range = backend.astype(labels, backend.int_dtype), np.arange(minimum, maximum + 1)
    distinct_labels = label_range.astype(bool) if dtype_kind == "b" else label_range
    encoded = EncodedLabels(codes - minimum if minimum else codes, len(distinct_labels), distinct_labels)
    return (
        encoded
        if encoded.code_count <= max(2, compaction_threshold)
        else encoded.remove_unused_codes(backend)
    )


def encode_labeling(
    backend: Backend, labels: Array | Categorical, name: str, compaction_threshold: int = 0
) -> EncodedLabels:
    """Encode `labels` on their current device, and return the codes on `backend`.

    If there are at most `compaction_threshold` codes, unused ones may remain, which saves a pass.
    """
    if type(labels) is Soft:
        raise TypeError(f"{name} can't be Soft here. Pass its argmax.")
    if labels.shape[0] == 0:
        return EncodedLabels(backend.arange(0), 0, np.arange(0))
    if isinstance(labels, Categorical) and labels.is_compact:
        codes = backend.asarray(labels.codes, backend.int_dtype)
        return EncodedLabels(codes, len(labels.categories), labels.categories)
    if isinstance(labels, Categorical):
        codes, code_count, category_indices = encode_labeling(backend, labels.codes, name)
        return EncodedLabels(codes, code_count, labels.categories[category_indices])
    if type(labels) is not np.ndarray and is_traced(labels):
        count_option = "n_classes" if name == "y_true" else "n_clusters"
        raise ValueError(
            f"{name} can't be read while it is traced. Pass {count_option}, with labels in "
            f"[0, {count_option})."
        )
    if backend.library == "numpy":
        return _encode_array(backend, np.ascontiguousarray(to_host(labels)), name, compaction_threshold)
    label_backend = select_compute_backend(get_backend(detach(labels)), labels, labels.shape[0])
    with label_backend.enter_compute_context():
        labels = label_backend.asarray(detach(labels))
        encoded = _encode_array(label_backend, labels, name, compaction_threshold)
    return encoded._replace(codes=backend.asarray(encoded.codes, backend.int_dtype))


def _encode_array(backend: Backend, labels: Array, name: str, compaction_threshold: int) -> EncodedLabels:
    if dtype_kind := get_dtype_kind(labels):
        return _encode_numbers(backend, labels, dtype_kind, name, compaction_threshold)
    if isinstance(labels, np.ndarray) and labels.dtype.kind not in "cV":
        return _encode_objects(labels, name)
    raise TypeError(f"{name} must hold integers, booleans or strings, got {labels.dtype}.")


def encode_as_categorical(labels: Array | Categorical, name: str) -> Categorical:
    """Encode the labels of a whole batch once, so that slices of the result need no further encoding."""
    label_backend = get_backend(None if isinstance(labels, Categorical) else detach(labels))
    backend = select_compute_backend(label_backend, labels, 2 * labels.shape[0])
    with backend.enter_compute_context():
        codes, _, categories = encode_labeling(backend, labels, name, compaction_threshold=32)
        return Categorical(label_backend.wrap_without_copy(codes), categories, is_compact=True)


def make_identity_labels(label_count: int) -> HostArray:
    return np.arange(label_count)


def find_code(label: Any, distinct_labels: HostArray | None, option_name: str | None) -> Any:
    """Return the index of `label` in `distinct_labels`, or None if it is absent.

    If `distinct_labels` is None, labels are used as codes, so `label` is returned. If `option_name` is set,
    a `label` of an incomparable type raises a TypeError that names the option.
    """
    labels = [0] if distinct_labels is None else distinct_labels.tolist()
    if option_name and labels and not are_comparable(labels[0], label):
        raise TypeError(
            f"{option_name}={label!r} can't match labels such as {labels[0]!r}. Pass a value of their type."
        )
    if distinct_labels is None:
        return label
    return labels.index(label) if label in labels else None


def validate_numeric_label(label: Any, option_name: str) -> None:
    """Raise TypeError unless `label` can be compared with integer codes."""
    find_code(label, None, option_name)


def validate_label_range(distinct_labels: Any, label_count: int, name: str) -> None:
    """Raise ValueError unless every label is an integer in [0, label_count)."""
    count_option = "n_classes" if name == "y_true" else "n_clusters"
    drop_option = "ignore_index" if name == "y_true" else "noise_label"
    labels = distinct_labels
    if labels.size and labels.dtype.kind in "fiub":
        labels = labels.item(labels.argmin()), labels.item(labels.argmax())
    for label in labels:
        if not (isinstance(label, (int, Real)) and 0 <= label < label_count and label % 1 == 0):  # type: ignore[operator]
            raise ValueError(
                f"{name} has the label {label!r}, outside [0, {count_option}={label_count}). "
                f"Increase or omit {count_option}, or pass {drop_option} to drop these rows."
            )


def convert_to_codes(backend: Backend, labels: Array | Categorical, name: str) -> Array:
    """Return numeric labels on `backend` without reading them: as integers, or in `backend.float_dtype`."""
    labels = labels.categories[to_host(labels.codes)] if isinstance(labels, Categorical) else detach(labels)
    if not (dtype_kind := get_dtype_kind(labels)):
        count_option = "n_classes" if name == "y_true" else "n_clusters"
        raise TypeError(f"{name} must hold integers when {count_option} is given, got {labels.dtype}.")
    if dtype_kind == "i" and get_library(labels) == backend.library:
        return backend.asarray(labels)
    return backend.asarray(labels, backend.float_dtype if dtype_kind == "f" else backend.int_dtype)
