"""Labelings that are stored on the host, as codes and categories."""

from collections.abc import Sequence
from typing import Any

from ..backends import concatenate_batches
from ..backends.selection import get_host_backend
from .labels import Categorical, LabelIndex, encode_labeling


def encode_on_host(labels: Any, name: str) -> Categorical:
    """Return a copy of `labels` as host codes and categories. `name` is used in error messages."""
    codes, _, categories = encode_labeling(get_host_backend(), labels, name)
    return Categorical(codes.copy(), categories, is_compact=True)


def concatenate_labelings(labelings: Sequence[Any]) -> Categorical:
    """Return `labelings` as one, with codes assigned in the sorted order of the labels."""
    labels = {label for labeling in labelings for label in labeling.categories.tolist()}
    index, codes = LabelIndex.from_labels(sorted(labels)), []
    for labeling in labelings:
        _, category_codes = index.add_labels(labeling.categories)
        codes.append(category_codes.take(labeling.codes))
    return Categorical(concatenate_batches(get_host_backend(), codes), index.labels)
