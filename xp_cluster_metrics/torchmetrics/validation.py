"""Validation of the arguments that only the torchmetrics-compatible signatures have."""

import math
from numbers import Integral
from typing import Any

from ..backends import Backend, get_backend
from ..backends.arrays import Array, detach, get_dtype_kind, is_array
from ..data.validation import as_label_array


def validate_num_classes(num_classes: int) -> None:
    if not isinstance(num_classes, Integral) or num_classes < 1:
        raise ValueError(f"num_classes must be a positive integer, got {num_classes!r}.")


def validate_norm_order(p: float) -> None:
    if p != 2:
        raise ValueError(
            f"This Dunn index supports only p=2, the Euclidean norm, got p={p!r}. For Dunn's original index "
            "with another distance, use ClusteringScore('dunn_index', metric='manhattan', keep_rows=True)."
        )


def _is_one_hot(backend: Backend, labels: Array, axis: int) -> Array:
    xp, is_one = backend.xp, labels == 1
    one_counts = xp.count_nonzero(is_one, axis=axis)  # 0 for a padded sample
    is_mostly_one = 2 * xp.count_nonzero(one_counts) > math.prod(one_counts.shape)
    return xp.all(is_one | (labels == 0)) & xp.all(one_counts <= 1) & is_mostly_one


def _detect_one_hot(backend: Backend, preds: Array, target: Any, cluster_count: int) -> Array | None:
    """Return a 0-d flag for one-hot labels along axis 1 or the last axis, or None if the shape excludes it.

    An axis shorter than `cluster_count` is weaker evidence, so then both labelings must be one-hot.
    """
    flag = None
    for axis in {1, preds.ndim - 1} if preds.ndim > 1 else ():
        if 2 <= preds.shape[axis] <= cluster_count:
            preds_flag = _is_one_hot(backend, backend.asarray(preds), axis)
            target_flag = _is_one_hot(backend, backend.asarray(target), axis)
            has_full_axis = preds.shape[axis] == cluster_count
            axis_flag = preds_flag | target_flag if has_full_axis else preds_flag & target_flag
            flag = axis_flag if flag is None else flag | axis_flag
    return flag


def convert_accuracy_preds(
    preds: Any,
    target: Any,
    cluster_count: int,
    *,
    ignore_index: Any = None,
    noise_label: Any = None,
    allow_one_hot: bool = False,
    avoid_sync: bool = False,
) -> Any:
    """Return `preds` as labels, taking the argmax of scores of shape (N, cluster_count, ...).

    Scores without a maximum and one-hot labels raise ValueError. On an accelerator with `avoid_sync`, they
    become out-of-range labels instead, for which the metric is NaN. The metric checks everything else.
    """
    preds, target = as_label_array(preds, "preds"), as_label_array(target, "target")
    if not (is_array(preds) and get_dtype_kind(preds)):
        return preds
    backend, shape, target_shape = get_backend(preds, avoid_sync=avoid_sync), preds.shape, target.shape
    xp, has_numeric_target = backend.xp, is_array(target) and get_dtype_kind(target)
    is_invalid = None
    with backend.enter_compute_context():
        if (
            get_dtype_kind(preds) == "f"
            and target_shape
            and shape == (target_shape[0], cluster_count, *target_shape[1:])
        ):
            message = "preds has samples whose scores contain NaN or are all -inf, so they have no argmax."
            scores = detach(preds)
            preds, is_invalid = xp.argmax(scores, axis=1), ~(xp.max(scores, axis=1) > -xp.inf)
            if ignore_index is not None and has_numeric_target:
                is_invalid = is_invalid & (backend.asarray(target, backend.int_dtype) != ignore_index)
        elif shape == target_shape and 0 not in shape and has_numeric_target and not allow_one_hot:
            message = (
                f"preds and target have shape {tuple(shape)} and look one-hot. Pass their argmax. If they "
                "are masks of labels, flatten them."
            )
            is_invalid = _detect_one_hot(backend, preds, target, cluster_count)
        if is_invalid is None:
            return preds
        if not backend.can_sync:
            labels = preds if get_dtype_kind(preds) == "f" else backend.astype(preds, backend.int_dtype)
            return xp.where(is_invalid, -2 if noise_label == -1 else -1, labels)
        if bool(xp.any(is_invalid)):
            raise ValueError(message)
        return preds
