"""The samples that an accumulator stores for `keep_rows=True`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..backends import Backend, concatenate_batches
from ..backends.arrays import Array, detach, to_host
from ..backends.selection import get_host_backend
from ..data.host_labels import concatenate_labelings, encode_on_host
from ..data.inputs import Inputs
from ..data.labels import (
    Categorical,
    are_comparable,
    find_code,
    validate_label_range,
)


class KeptRows(NamedTuple):
    """A batch without its `ignore_index` samples. Noise samples are included, because DBCV counts them."""

    X: Array
    y_pred: Categorical
    y_true: Categorical | None
    """Stored only for the retrieval metrics."""
    weights: Any
    """The sample weights as a host array, or None if the batch is unweighted."""
    groups: Categorical | None = None

    @property
    def labelings(self) -> tuple[Categorical | None, ...]:
        return self.y_pred, self.y_true, self.groups


def make_kept_rows(inputs: Inputs, output: Backend, stores_y_true: bool) -> KeptRows:
    """Return a copy of validated `inputs`, whose `y_pred` must be a result of `encode_on_host`."""
    host, y_pred, X = get_host_backend(), inputs.y_pred, detach(inputs.X)
    y_true = None if inputs.y_true is None else encode_on_host(inputs.y_true, "y_true")
    weights = None if inputs.sample_weight is None else to_host(inputs.sample_weight).astype(float)
    groups = None if inputs.groups is None else encode_on_host(inputs.groups, "groups")
    if y_true is None:
        return KeptRows(output.copy(X), y_pred, None, weights, groups)
    not_ignored_mask = host.full(y_true.shape, True, bool)
    if inputs.ignore_index is not None:
        not_ignored_mask = y_true.codes != find_code(inputs.ignore_index, y_true.categories, "ignore_index")
    row_indices = host.flatnonzero(not_ignored_mask)
    y_pred, y_true = _select_labels(y_pred, row_indices), _select_labels(y_true, row_indices)
    if stores_y_true and inputs.n_classes is not None:
        validate_label_range(y_true.categories, inputs.n_classes, "y_true")
    X = output.take(X, output.asarray(row_indices, output.int_dtype))
    weights = None if weights is None else weights[row_indices]
    groups = groups and _select_labels(groups, row_indices)
    return KeptRows(X, y_pred, y_true if stores_y_true else None, weights, groups)


def _select_labels(labeling: Categorical, row_indices: Array) -> Categorical:
    """Return the labels at `row_indices`, without the categories that are then unused."""
    return encode_on_host(Categorical(labeling.codes[row_indices], labeling.categories), "labels")


def validate_compatible_rows(first: KeptRows, second: KeptRows) -> None:
    """Raise unless the two batches can be concatenated."""
    if (first.y_true is None) != (second.y_true is None):
        raise ValueError(
            "The retrieval metrics score y_true if it is given, and otherwise y_pred, but only some "
            "batches have a y_true. Pass it with every batch or with none."
        )
    if (first.groups is None) != (second.groups is None):
        raise ValueError("Only some batches have groups. Pass groups with every batch or with none.")
    for first_labeling, second_labeling in zip(first.labelings, second.labelings, strict=True):
        if first_labeling and second_labeling:
            first_label, second_label = first_labeling.categories.item(0), second_labeling.categories.item(0)
            if not are_comparable(first_label, second_label):
                raise TypeError(
                    f"Labels of different types were given, such as {first_label!r} and {second_label!r}."
                )


def concatenate_rows(batches: Sequence[KeptRows], backend: Backend) -> KeptRows:
    """Return `batches` as one batch on `backend`, with codes assigned in the sorted order of the labels."""
    host, weights, y_true, groups = get_host_backend(), None, None, None
    if any(batch.weights is not None and (batch.weights != 1).any() for batch in batches):
        batch_weights = [
            host.full(batch.y_pred.shape, 1.0) if batch.weights is None else batch.weights
            for batch in batches
        ]
        weights = host.stack_rows(batch_weights)
    with backend.enter_compute_context():
        X = concatenate_batches(backend, [batch.X for batch in batches])
    if batches[0].y_true is not None:
        y_true = concatenate_labelings([batch.y_true for batch in batches])
    if batches[0].groups is not None:
        groups = concatenate_labelings([batch.groups for batch in batches])
    return KeptRows(X, concatenate_labelings([batch.y_pred for batch in batches]), y_true, weights, groups)
