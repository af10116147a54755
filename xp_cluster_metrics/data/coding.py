"""Encoding of `y_pred` and `y_true` as codes, and the row masks of `ignore_index` and `noise_label`."""

from typing import Any, NamedTuple

from ..backends import Backend
from ..backends.arrays import Array, get_dtype_kind
from ..backends.operations.ranges import wrap_labels
from . import labels
from .data import Partition, combine_masks
from .inputs import Inputs
from .labels import EncodedLabels


class MaskedCodes(NamedTuple):
    """Unvalidated labels that serve as codes, and masks over the rows. A mask of None selects every row."""

    clusters: EncodedLabels
    classes: EncodedLabels | None
    not_ignored_mask: Array | None
    """True where `y_true != ignore_index`."""
    scored_mask: Array | None
    """True where `y_true != ignore_index` and `y_pred != noise_label`."""


def make_label_fields(clusters: EncodedLabels, classes: EncodedLabels | None) -> dict[str, Any]:
    """Return the fields of `Partition` that describe the two labelings."""
    fields = {
        "codes": clusters.codes,
        "n_clusters": clusters.code_count,
        "cluster_labels": clusters.distinct_labels,
    }
    if classes is not None:
        fields.update(
            class_codes=classes.codes, n_classes=classes.code_count, class_labels=classes.distinct_labels
        )
    return fields


def validate_label_ranges(inputs: Inputs, cluster_labels: Any, class_labels: Any) -> None:
    if inputs.n_clusters is not None:
        labels.validate_label_range(cluster_labels, inputs.n_clusters, "y_pred", inputs.centroids is not None)
    if inputs.n_classes is not None and class_labels is not None:
        labels.validate_label_range(class_labels, inputs.n_classes, "y_true")


def encode_labelings(
    backend: Backend, inputs: Inputs, remove_unused: bool
) -> tuple[EncodedLabels, EncodedLabels | None]:
    """Return `y_pred` and `y_true` encoded. `remove_unused` applies only if `inputs.uses_X`."""
    # Each unused code adds a row to every statistic, but finding unused codes takes a pass over the labels.
    row_count = inputs.y_pred.shape[0]
    if inputs.uses_X:
        compaction_threshold = 0 if remove_unused else min(max(32, inputs.n_clusters or 0), row_count // 8)
    else:
        compaction_threshold = max(128, int(row_count**0.5))
    clusters = labels.encode_labeling(backend, inputs.y_pred, inputs.y_pred_name, compaction_threshold)
    if inputs.y_true is None:
        return clusters, None
    return clusters, labels.encode_labeling(backend, inputs.y_true, "y_true", compaction_threshold)


def find_dropped_codes(partition: Partition, inputs: Inputs) -> tuple[Any, Any]:
    """Return the class code of `ignore_index` and the cluster code of `noise_label`; None if absent."""
    ignored_code = noise_code = None
    if inputs.ignore_index is not None:
        ignored_code = labels.find_code(inputs.ignore_index, partition.class_labels, "ignore_index")
    if inputs.noise_label is not None:
        option_name = None if inputs.is_default_noise_label else "noise_label"
        noise_code = labels.find_code(inputs.noise_label, partition.cluster_labels, option_name)
    return ignored_code, noise_code


def compute_masks(partition: Partition, inputs: Inputs) -> tuple[Array | None, Array | None]:
    """Return `not_ignored_mask` and `scored_mask`, as in `MaskedCodes`, from the codes of `partition`."""
    ignored_code, noise_code = find_dropped_codes(partition, inputs)
    not_ignored_mask = None if ignored_code is None else partition.class_codes != ignored_code
    not_noise_mask = None if noise_code is None else partition.codes != noise_code
    return not_ignored_mask, combine_masks(not_ignored_mask, not_noise_mask)


def use_labels_as_codes(backend: Backend, inputs: Inputs) -> MaskedCodes:
    """Return the labels as codes, without a host sync. They may be out of range."""

    def mask_out_label(codes: Array, label: Any, option_name: str) -> Array | None:
        if label is None:
            return None
        labels.validate_numeric_label(label, option_name)
        codes = codes if get_dtype_kind(codes) == "f" else backend.astype(codes, backend.int_dtype)
        return codes != label

    y_pred = labels.convert_to_codes(backend, inputs.y_pred, "y_pred")
    y_true = None if inputs.y_true is None else labels.convert_to_codes(backend, inputs.y_true, "y_true")
    not_ignored_mask = mask_out_label(y_true, inputs.ignore_index, "ignore_index")
    return MaskedCodes(
        EncodedLabels(y_pred, inputs.n_clusters or 1),
        None if y_true is None else EncodedLabels(y_true, inputs.n_classes or 1),
        not_ignored_mask,
        combine_masks(not_ignored_mask, mask_out_label(y_pred, inputs.noise_label, "noise_label")),
    )


def wrap_codes(
    backend: Backend, unvalidated: MaskedCodes
) -> tuple[EncodedLabels, EncodedLabels | None, Array]:
    """Return both labelings modulo their code counts, for safe indexing, and a mask of the rows in range."""
    clusters, classes = unvalidated.clusters, unvalidated.classes
    labelings = [labeling for labeling in (clusters, classes) if labeling]
    *codes, in_range_mask = wrap_labels(
        backend, [x.codes for x in labelings], [x.code_count for x in labelings]
    )
    wrapped_classes = None if classes is None else EncodedLabels(codes[1], classes.code_count)
    return EncodedLabels(codes[0], clusters.code_count), wrapped_classes, in_range_mask
