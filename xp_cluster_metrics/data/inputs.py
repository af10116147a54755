"""The caller's inputs, converted to arrays of matching shapes. This module validates shapes, not values."""

import math
import sys
from typing import Any, NamedTuple

from ..backends import get_backend
from ..backends.arrays import Array, get_dtype_kind
from . import validation
from .codebook import as_centroid_array, validate_centroids
from .constant_labels import make_constant_labels
from .soft import Soft

PER_ROW_FIELDS = ("X", "y_pred", "y_true", "sample_weight", "groups")


class Inputs(NamedTuple):
    """The arrays of a call, and the options that determine which of their rows are scored."""

    uses_X: bool
    X: Any = None
    y_pred: Any = None
    y_true: Any = None
    n_clusters: int | None = None
    n_classes: int | None = None
    noise_label: Any = None
    sample_weight: Any = None
    ignore_index: Any = None
    batch_dims: int | None = None
    contingency: Any = None
    is_default_noise_label: bool = False
    """Whether `noise_label` is the metric's default rather than an argument of the caller."""
    precomputed: bool = False
    in_batch: bool = False
    """Whether the rows belong to batch items. An item with no rows to score gets NaN and doesn't raise."""
    batch_size: int = 0
    """The number of batch items that are concatenated along the row axis, or 0 for an unbatched problem."""
    reference: Any = None
    scores_y_true: bool = False
    """Whether the metrics score `y_true`. `y_pred` then only marks noise, or is `y_true` itself."""
    groups: Any = None
    centroids: Any = None
    assigns_nearest: bool = False
    """Whether the caller passed `centroids` without `y_pred`, which then holds placeholders."""

    def validate(self) -> "Inputs":
        """Return the inputs as arrays of matching shapes, with any batch axes flattened into the row axis."""
        if self.y_pred is None and self.centroids is not None:
            return self._add_placeholder_labels().validate()
        inputs = self if self.batch_dims is None else self.flatten_batch()[0]
        X = validation.as_features(inputs.X, inputs.precomputed) if inputs.uses_X else None
        y_pred = validation.as_labels(inputs.y_pred, inputs.y_pred_name, None if X is None else X.shape[0])
        row_count = y_pred.shape[0]
        y_true = None if inputs.y_true is None else validation.as_labels(inputs.y_true, "y_true", row_count)
        noise_label, weights, ignore_index = inputs.noise_label, inputs.sample_weight, inputs.ignore_index
        if ignore_index is not None and y_true is None:
            raise ValueError(
                f"ignore_index={ignore_index!r} is a label of y_true, which is None. For y_pred, pass "
                "noise_label."
            )
        n_clusters = _resolve_label_count(y_pred, inputs.n_clusters, "n_clusters")
        n_classes = _resolve_label_count(y_true, inputs.n_classes, "n_classes")
        centroids = inputs.centroids
        if centroids is not None and X is not None:
            centroids = validate_centroids(centroids, X, n_clusters, inputs.in_batch)
            n_clusters = int(centroids.shape[-2])
        if noise_label is not None:
            noise_label = validation.as_scalar_label(noise_label, "noise_label")
        if weights is not None:
            weights = validation.as_weights(weights, row_count)
        if ignore_index is not None:
            ignore_index = validation.as_scalar_label(ignore_index, "ignore_index")
        groups = None if inputs.groups is None else validation.as_labels(inputs.groups, "groups", row_count)
        return inputs._replace(
            X=X,
            y_pred=y_pred,
            y_true=y_true,
            n_clusters=n_clusters,
            n_classes=n_classes,
            noise_label=noise_label,
            sample_weight=weights,
            ignore_index=ignore_index,
            centroids=centroids,
            groups=groups,
        )

    def _add_placeholder_labels(self) -> "Inputs":
        if self.noise_label is not None:
            raise ValueError(
                f"noise_label={self.noise_label!r} is a label of y_pred, which is None. To drop rows from "
                "the error to the nearest centroids, give them a sample_weight of 0."
            )
        return self.assign_constant_labels()._replace(assigns_nearest=True)

    def assign_constant_labels(self) -> "Inputs":
        """Return the inputs with 0 as every row's `y_pred`. With a `noise_label`, keep their `y_pred`."""
        if self.noise_label is not None:
            if self.y_pred is None:
                raise validation.make_missing_noise_labels_error(self.noise_label)
            return self
        X, y_pred = make_constant_labels(self.X, self.batch_dims)
        return self._replace(X=X, y_pred=y_pred)

    def flatten_batch(self) -> tuple["Inputs", tuple[int, ...]]:
        """Return the inputs with the batch items concatenated along the row axis, and the batch shape."""
        if self.y_pred is None and self.centroids is not None:
            return self._add_placeholder_labels().flatten_batch()
        batch_dims = validation.as_batch_dims(self.batch_dims)
        if self.contingency is not None:
            return self._flatten_contingency_batch(batch_dims)
        y_pred = validation.as_label_array(self.y_pred, self.y_pred_name)
        label_shape = tuple(y_pred.shape)
        arrays: dict[str, Any] = {"y_pred": y_pred}
        if batch_dims >= max(1, len(label_shape)):
            raise ValueError(f"batch_dims={batch_dims} leaves no axis of rows in {_describe_y_pred(y_pred)}.")
        if not batch_dims and self._has_single_row_axis(label_shape):
            return self._replace(batch_dims=None), ()
        for name in (
            ("y_true", "sample_weight", "groups", "X") if self.uses_X else ("y_true", "sample_weight")
        ):
            if (value := getattr(self, name)) is not None:
                convert = (
                    validation.as_label_array if name in ("y_true", "groups") else validation.as_real_array
                )
                arrays[name] = convert(value, name)
        for name, array in arrays.items():
            if tuple(array.shape[:-1] if name == "X" else array.shape) != label_shape:
                raise _make_shape_mismatch_error(name, array, y_pred)
            arrays[name] = _flatten_leading_axes(array, len(label_shape))
        if self.centroids is not None and batch_dims:
            arrays["centroids"] = _flatten_centroid_batch(self.centroids, label_shape[:batch_dims])
        return self._replace(batch_dims=None, **arrays), label_shape[:batch_dims]

    def _has_single_row_axis(self, label_shape: tuple[int, ...]) -> bool:
        """Return whether the labels are a vector. Shape (N, 1) is one unless X or a `Soft` has both axes."""
        if label_shape[1:] != (1,):
            return len(label_shape) < 2
        soft_labelings = [
            validation.as_label_array(y, "labels") for y in (self.y_pred, self.y_true) if type(y) is Soft
        ]
        if any(len(y.shape) > 1 for y in soft_labelings):
            return False
        X = validation.as_real_array(self.X, "X") if isinstance(self.X, (list, tuple)) else self.X
        return getattr(X, "ndim", 2) == 2

    def _flatten_contingency_batch(self, batch_dims: int) -> tuple["Inputs", tuple[int, ...]]:
        tables = validation.as_real_array(self.contingency, "contingency")
        if tables.ndim != batch_dims + 2:
            raise ValueError(
                f"contingency must have batch_dims={batch_dims} batch axes followed by (classes, clusters), "
                f"got shape {tuple(tables.shape)}."
            )
        flat_tables = _flatten_leading_axes(tables, batch_dims) if batch_dims else tables
        return self._replace(batch_dims=None, contingency=flat_tables), tuple(tables.shape[:batch_dims])

    def slice_rows(self, row_slice: slice) -> "Inputs":
        """Return the inputs restricted to `row_slice`. They must already be validated."""
        if row_slice.stop - row_slice.start == self.y_pred.shape[0]:
            return self
        sliced_arrays = {}
        for name in PER_ROW_FIELDS:
            if (array := getattr(self, name)) is not None:
                sliced_arrays[name] = array[row_slice, :] if name == "X" else array[row_slice]
        return self._replace(**sliced_arrays)

    def slice_items(self, item_slice: slice, rows_per_item: int, is_batched: bool) -> "Inputs":
        """Return the validated inputs of these batch items. Unless `is_batched`, there must be only one."""
        start, stop, centroids = item_slice.start, item_slice.stop, self.centroids
        if centroids is not None and centroids.ndim == 3:
            centroids = centroids[item_slice if is_batched else start, ...]
        inputs = self.slice_rows(slice(start * rows_per_item, stop * rows_per_item))
        return inputs._replace(batch_size=stop - start if is_batched else 0, centroids=centroids)

    @property
    def y_pred_name(self) -> str:
        """The argument that `y_pred` was passed as, for error messages."""
        return "y_true" if self.scores_y_true and self.noise_label is None else "y_pred"

    @property
    def is_lazy_array(self) -> bool:
        """Whether any of the per-row inputs is a Dask array."""
        dask = sys.modules.get("dask.array")
        arrays = (self.X, self.y_pred, self.y_true, self.sample_weight)
        return dask is not None and any(map(isinstance, arrays, [dask.Array] * len(arrays)))

    @property
    def is_soft(self) -> bool:
        return type(self.y_pred) is Soft or type(self.y_true) is Soft

    @property
    def has_static_sizes(self) -> bool:
        """Whether the numbers of clusters and classes are known without reading the labels."""
        is_n_classes_static = self.y_true is None or self.n_classes is not None or type(self.y_true) is Soft
        has_cluster_count = self.n_clusters is not None or self.centroids is not None
        return is_n_classes_static and (has_cluster_count or type(self.y_pred) is Soft)


def _describe_y_pred(y_pred: Any) -> str:
    if type(y_pred) is Soft:
        return f"y_pred, whose shape is {y_pred.shape} before the last axis, of clusters"
    return f"y_pred, whose shape is {tuple(y_pred.shape)}"


def _make_shape_mismatch_error(name: str, array: Any, y_pred: Any) -> ValueError:
    suffix = ", followed by one axis of features" if name == "X" else ""
    message = f"{name} has shape {tuple(array.shape)}, but must match {_describe_y_pred(y_pred)}{suffix}."
    row_axis_count = len(array.shape) - (name == "X")
    # A floating-point labeling with one extra axis probably holds logits or probabilities.
    if abs(len(y_pred.shape) - row_axis_count) == 1:
        labeling = y_pred if len(y_pred.shape) > row_axis_count else array if name == "y_true" else None
        if hasattr(labeling, "dtype") and get_dtype_kind(labeling) == "f":
            message += f" {validation.LOGITS_HINT} The clusters must be the last axis of q."
    return ValueError(message)


def _resolve_label_count(labels: Any, declared_count: Any, option_name: str) -> int | None:
    """Return the validated `declared_count`, or the number of columns if `labels` is `Soft`."""
    label_count = None if declared_count is None else validation.as_count(declared_count, option_name)
    if type(labels) is not Soft:
        return label_count
    column_count = labels.q.shape[-1]
    if label_count not in (None, column_count):
        raise ValueError(
            f"{option_name} is {label_count}, but the soft assignments have {column_count} columns."
        )
    return column_count


def _flatten_centroid_batch(value: Any, batch_shape: tuple[int, ...]) -> Array:
    """Return `centroids` as (K, D) if all items share them, and otherwise as (items, K, D)."""
    centroids = as_centroid_array(value)
    if centroids.ndim <= 2:
        return centroids
    if tuple(centroids.shape[:-2]) != batch_shape:
        raise ValueError(
            f"centroids must have shape (K, D), or the batch axes {batch_shape} followed by (K, D), got "
            f"{tuple(centroids.shape)}."
        )
    return _flatten_leading_axes(centroids, len(batch_shape))


def _flatten_leading_axes(x: Array, axis_count: int) -> Array:
    if type(x) is Soft:
        return Soft(_flatten_leading_axes(x.q, axis_count))
    backend = get_backend(x)
    with backend.enter_compute_context():
        return backend.xp.reshape(x, (math.prod(x.shape[:axis_count]), *x.shape[axis_count:]))
