"""Validation of `Soft` labelings. `noise_label` and `ignore_index` zero a column instead of dropping rows."""

from typing import Any

from ..backends import Backend
from ..backends.arrays import Array, detach, fits_float32, get_eps
from . import labels
from .data import Partition, combine_masks
from .inputs import Inputs
from .soft import Soft


def replace_soft_with_zeros(backend: Backend, inputs: Inputs) -> Inputs:
    """Return `inputs` with each `Soft` labeling replaced by the placeholder label 0 for every row."""
    zeros = backend.zeros(inputs.y_pred.shape[0], dtype=backend.int_dtype)
    if type(inputs.y_pred) is Soft:
        inputs = inputs._replace(y_pred=zeros, n_clusters=1, noise_label=None)
    if type(inputs.y_true) is Soft:
        inputs = inputs._replace(y_true=zeros, n_classes=1, ignore_index=None)
    return inputs


def attach_soft_assignments(partition: Partition, inputs: Inputs) -> Partition:
    """Add the `Soft` labelings of `inputs` to a partition that was built from `replace_soft_with_zeros`."""
    if type(inputs.y_pred) is Soft:
        partition, q = _validate_probabilities(partition, inputs.y_pred.q, "y_pred")
        q = _zero_label_column(partition.backend, q, inputs.noise_label, "noise_label")
        cluster_labels = None if partition.cluster_labels is None else labels.make_identity_labels(q.shape[1])
        partition = partition.replace(
            soft_assignments=q, n_clusters=q.shape[1], cluster_labels=cluster_labels
        )
    if type(inputs.y_true) is Soft:
        partition, q = _validate_probabilities(partition, inputs.y_true.q, "y_true")
        q = _zero_label_column(partition.backend, q, inputs.ignore_index, "ignore_index")
        class_labels = None if partition.class_labels is None else labels.make_identity_labels(q.shape[1])
        partition = partition.replace(class_probabilities=q, n_classes=q.shape[1], class_labels=class_labels)
    not_ignored_mask = None
    if partition.class_probabilities is not None and inputs.ignore_index is not None:
        not_ignored_mask = _find_rows_with_weight(partition, partition.class_probabilities)
        partition = _mark_empty_if_all_masked(partition, not_ignored_mask, keep_total_weight=False)
    if partition.soft_assignments is not None and inputs.noise_label is not None and partition.n_rows:
        not_noise_mask = _find_rows_with_weight(partition, partition.soft_assignments)
        scored_mask = combine_masks(not_ignored_mask, not_noise_mask)
        partition = _mark_empty_if_all_masked(partition, scored_mask, keep_total_weight=not inputs.in_batch)
    return partition


def _validate_probabilities(partition: Partition, input_q: Array, name: str) -> tuple[Partition, Array]:
    """Return `partition` with `weight_eps` and `is_valid` updated, and its rows of `input_q`."""
    backend, xp = partition.backend, partition.backend.xp
    dtype = xp.float32 if fits_float32(input_q) else backend.float_dtype
    q = backend.asarray(backend.view_features(input_q), dtype)
    q = q if partition.row_indices is None else backend.take(q, partition.row_indices)
    if partition.has_scored_rows is not None:  # masked rows are still present, and may hold invalid values
        q = xp.where(partition.apply_weights(xp.ones_like(q[:, :1])) > 0, q, 1 / q.shape[1])
    input_eps = get_eps(input_q)
    partition = partition.replace(weight_eps=max(partition.weight_eps or 0.0, input_eps))
    if not partition.n_rows:
        return partition, q
    is_valid = partition.reduce_per_item(xp.all, _find_normalized_rows(backend, q, input_eps))
    if not backend.can_sync:
        return partition.replace(is_valid=combine_masks(partition.is_valid, is_valid)), q
    if not bool(xp.all(is_valid)):
        raise ValueError(
            f"{name} is Soft, so it must be non-negative and sum to 1 along its last axis. For logits, pass "
            "their softmax, taken after any cast: logits.float().softmax(-1)."
        )
    return partition, q


def _find_normalized_rows(backend: Backend, q: Array, input_eps: float) -> Array:
    """Return a mask of the rows of `q` that are non-negative and sum to 1, up to rounding by `input_eps`."""
    xp, q = backend.xp, detach(q)
    # A float32 softmax may have been cast to float64, and the smallest spacing of float16 is 2**-24.
    tolerance = max(1e-5, 2 * input_eps) + q.shape[1] * 2.0**-24
    return (xp.min(q, axis=1) >= 0) & (xp.abs(xp.sum(q, axis=1, dtype=q.dtype) - 1) <= tolerance)


def _zero_label_column(backend: Backend, q: Array, label: Any, option_name: str) -> Array:
    if label is None:
        return q
    labels.validate_numeric_label(label, option_name)
    return backend.xp.where(backend.arange(q.shape[1]) == label, 0.0, q)


def _find_rows_with_weight(partition: Partition, q: Array) -> Array:
    return partition.apply_weights(partition.backend.xp.sum(detach(q), axis=1)) > 0


def _mark_empty_if_all_masked(partition: Partition, row_mask: Array, keep_total_weight: bool) -> Partition:
    """Mark the partition, or each batch item, as having no scored rows if `row_mask` selects none.

    `keep_total_weight` is for noise: with a positive `total_weight`, the score is the fallback and not NaN.
    """
    backend, total_weight = partition.backend, partition.total_weight
    has_rows = partition.reduce_per_item(backend.xp.any, row_mask)
    if backend.can_sync and not partition.batch_size:
        if bool(has_rows):
            return partition
        return partition.select_rows(slice(0, 0)).replace(total_weight=total_weight * keep_total_weight)
    return partition.replace(
        has_scored_rows=combine_masks(partition.has_scored_rows, has_rows),
        total_weight=total_weight if keep_total_weight else total_weight * backend.astype(has_rows),
    )
