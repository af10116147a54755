"""Building a `Partition` from `Inputs`: select the backends, encode labels, drop rows, validate weights."""

from dataclasses import replace
from operator import and_
from typing import Any

from ..backends import Backend, get_backend, select_compute_backend
from ..backends.arrays import (
    Array,
    HostArray,
    detach,
    fits_float32,
    get_dtype_kind,
    get_eps,
    is_compiling,
    is_sparse,
    is_traced,
    may_round_as_float,
)
from ..settings import exceeds_working_memory
from .codebook import make_codebook
from .coding import (
    compute_masks,
    encode_labelings,
    make_label_fields,
    use_labels_as_codes,
    validate_label_ranges,
    wrap_codes,
)
from .contingency import count_labels, should_count_labels
from .data import Partition, combine_masks, compute_safe_scale
from .host_labels import encode_on_host
from .inputs import Inputs
from .labels import Categorical
from .soft import Soft
from .soft_assignments import attach_soft_assignments, replace_soft_with_zeros
from .validation import make_inexact_integer_error
from .weights import attach_weights, compute_total_weight, filter_rows_and_codes, mask_by_zero_weight


def prepare_partition(
    inputs: Inputs,
    *,
    requires_sync: bool = False,
    gradient: bool = True,
    allow_table: bool = True,
) -> Partition:
    """Return validated inputs as a partition, which may have no rows.

    With `requires_sync`, every cluster of X has rows. With `allow_table`, a contingency table may replace
    the codes.
    """
    inputs = inputs if gradient else _detach_inputs(inputs)
    X, output_backend, backend = _select_backends(inputs, requires_sync)
    row_count, weights = inputs.y_pred.shape[0], inputs.sample_weight
    fields: dict[str, Any] = {
        "backend": backend,
        "output_backend": output_backend,
        "batch_size": inputs.batch_size,
    }
    fields.update(n_rows=row_count, total_weight=row_count)
    if X is not None:
        fields.update(
            X=backend.view_features(X), n_features=X.shape[1], eps=get_eps(X), fits_float32=fits_float32(X)
        )
    if inputs.groups is not None:
        fields["groups"] = encode_on_host(inputs.groups, "groups")
    if weights is not None:
        fields["weight_eps"] = get_eps(weights) if get_dtype_kind(weights) == "f" else 0.0
    with backend.enter_compute_context():
        if X is not None and inputs.centroids is not None:
            fields["codebook"] = make_codebook(
                backend, inputs.centroids, inputs.assigns_nearest, inputs.noise_label
            )
        is_soft = inputs.is_soft
        hard_inputs = replace_soft_with_zeros(backend, inputs) if is_soft else inputs
        allow_table = allow_table and not is_soft
        if not backend.can_sync and hard_inputs.has_static_sizes:
            partition = _build_sync_free_partition(hard_inputs, fields, allow_table)
        else:
            partition = _build_encoded_partition(hard_inputs, fields, requires_sync, allow_table)
        if partition.table is not None:
            return partition
        if is_soft:
            partition = attach_soft_assignments(partition, inputs)
        if inputs.scores_y_true:
            partition = partition.replace(
                codes=partition.class_codes,
                n_clusters=partition.n_classes,
                cluster_labels=partition.class_labels,
            )
        if X is not None:
            partition = validate_integer_features(partition)
        if inputs.batch_size:
            return _combine_batch_items(partition)
        if backend.is_differentiable and partition.has_scored_rows is not None:
            return _detach_if_empty(partition)
        return partition


def _detach_inputs(inputs: Inputs) -> Inputs:
    y_pred, y_true = (Soft(detach(y.q)) if type(y) is Soft else y for y in (inputs.y_pred, inputs.y_true))
    return inputs._replace(
        X=detach(inputs.X), y_pred=y_pred, y_true=y_true, centroids=detach(inputs.centroids)
    )


def _has_oversized_codebook(inputs: Inputs) -> bool:
    """Return whether an array with a row per declared label would exceed both X and the working memory."""
    label_count = max(inputs.n_clusters or 1, inputs.n_classes or 1)
    if is_compiling() or inputs.centroids is not None or label_count <= inputs.y_pred.shape[0]:
        return False
    return exceeds_working_memory(label_count * (1 if inputs.X is None else inputs.X.shape[1]), on_cpu=False)


def should_avoid_sync(inputs: Inputs) -> bool:
    """Return whether an accelerator should use the labels as codes, if the plan needs no sync."""
    return inputs.has_static_sizes and not _has_oversized_codebook(inputs)


def _select_backends(inputs: Inputs, requires_sync: bool) -> tuple[Array, Backend, Backend]:
    """Return X, the backend of the results, and the backend that computes them.

    X determines the backends, or `y_pred` if X is None. If only another input is traced or requires a
    gradient, that input determines them instead, and X is converted to its library.
    """
    X, y_pred = inputs.X, inputs.y_pred
    avoid_sync = not requires_sync and should_avoid_sync(inputs)
    if X is not None:
        primary_array = X
    elif type(y_pred) is Categorical:
        primary_array = y_pred.codes
    else:
        primary_array = detach(y_pred.q if type(y_pred) is Soft else y_pred)
    output_backend = get_backend(primary_array, avoid_sync=avoid_sync)
    for value in (y_pred, inputs.y_true, inputs.sample_weight, inputs.centroids):
        array = value.q if type(value) is Soft else value
        if array is None or type(array) is HostArray or output_backend.is_traced or not is_traced(array):
            continue
        traced_backend = get_backend(array)
        if X is not None:  # a backend without 64-bit dtypes would clip large integers to int32
            would_clip = not traced_backend.has_float64 and may_round_as_float(X, has_float64=True)
            X = traced_backend.asarray(X, traced_backend.float_dtype if would_clip else None)
        is_differentiable = X is not None and get_backend(X).is_differentiable
        output_backend = replace(traced_backend, is_differentiable=is_differentiable)
    for value in (y_pred, inputs.y_true, inputs.centroids):
        if value is None or not (type(value) is Soft or value is inputs.centroids):
            continue
        input_backend = get_backend(value.q if type(value) is Soft else value, avoid_sync=avoid_sync)
        if input_backend.is_differentiable:
            if input_backend.library != output_backend.library:
                X, output_backend = None if X is None else input_backend.asarray(X), input_backend
            output_backend = replace(output_backend, is_differentiable=True)
    if requires_sync and not output_backend.can_sync:
        raise ValueError(
            "This metric reads array values on the host, so it can't be traced. Call it outside the trace."
        )
    element_count = y_pred.shape[0] * (2 if X is None else X.shape[1])
    backend = select_compute_backend(output_backend, primary_array, element_count)
    return X, output_backend, backend


def _set_weight_fields(
    partition: Partition, inputs: Inputs, not_ignored_mask: Array | None, scored_mask: Array | None
) -> Partition:
    """Return `partition` with its `weights` and its `total_weight`, which excludes ignored rows."""
    if inputs.sample_weight is not None:
        partition = attach_weights(partition, inputs.sample_weight)
    if not_ignored_mask is not None or inputs.batch_size:
        partition = partition.replace(total_weight=compute_total_weight(partition, not_ignored_mask))
    if inputs.in_batch and scored_mask is not None:  # a batch item that is all noise counts as empty
        scored_weight = compute_total_weight(partition, scored_mask)
        if isinstance(scored_weight, float):
            return partition if scored_weight else partition.replace(total_weight=0.0)
        # The weight of the noise can be omitted here, because only metrics that sync use it.
        return partition.replace(total_weight=scored_weight)
    return partition


def _build_sync_free_partition(inputs: Inputs, fields: dict[str, Any], allow_table: bool) -> Partition:
    """Return a partition that uses the labels as codes. `is_valid` says whether they are in range."""
    backend = fields["backend"]
    unvalidated = use_labels_as_codes(backend, inputs)
    partition = Partition(**fields, **make_label_fields(unvalidated.clusters, unvalidated.classes))
    if allow_table and should_count_labels(partition, inputs):
        return count_labels(partition, inputs, unvalidated)
    clusters, classes, in_range_mask = wrap_codes(backend, unvalidated)
    scored_mask = unvalidated.scored_mask
    partition = partition.replace(**make_label_fields(clusters, classes))
    partition = _set_weight_fields(partition, inputs, unvalidated.not_ignored_mask, scored_mask)
    valid_mask = in_range_mask if scored_mask is None else in_range_mask | ~scored_mask
    is_valid = combine_masks(partition.is_valid, partition.reduce_per_item(backend.xp.all, valid_mask))
    return mask_by_zero_weight(partition.replace(is_valid=is_valid), scored_mask)


def _build_encoded_partition(
    inputs: Inputs, fields: dict[str, Any], remove_unused: bool, allow_table: bool
) -> Partition:
    """Return a partition whose codes come from encoding the labels, which reads their values."""
    backend = fields["backend"]
    partition = Partition(**fields, **make_label_fields(*encode_labelings(backend, inputs, remove_unused)))
    not_ignored_mask = scored_mask = None
    if inputs.batch_size or inputs.noise_label is not None or inputs.ignore_index is not None:
        if allow_table and backend.can_sync and should_count_labels(partition, inputs):
            return count_labels(partition, inputs)
        not_ignored_mask, scored_mask = compute_masks(partition, inputs)
    if inputs.sample_weight is not None or scored_mask is not None or inputs.batch_size:
        partition = _set_weight_fields(partition, inputs, not_ignored_mask, scored_mask)
    has_label_counts = inputs.n_clusters is not None or inputs.n_classes is not None
    if not backend.can_sync or (inputs.batch_size and not has_label_counts):
        return mask_by_zero_weight(partition, scored_mask)
    filtered = partition if scored_mask is None else filter_rows_and_codes(partition, scored_mask)
    if has_label_counts:
        validate_label_ranges(inputs, filtered.cluster_labels, filtered.class_labels)
    if inputs.batch_size:
        return mask_by_zero_weight(partition, scored_mask)
    if filtered.weights is not None and not bool(backend.xp.all(filtered.weights > 0)):
        return filter_rows_and_codes(filtered, filtered.weights > 0)
    return filtered


def validate_integer_features(partition: Partition) -> Partition:
    """Raise ValueError if casting X to floats would round an integer. Without a sync, update `is_valid`."""
    backend, xp = partition.backend, partition.backend.xp
    if not partition.n_rows or not may_round_as_float(partition.X, backend.has_float64):
        return partition

    def is_cast_exact(chunk: Partition) -> Array:
        values = chunk.gather_stored_rows()
        values = values.data if is_sparse(values) else values
        is_equal = backend.astype(backend.astype(values), values.dtype) == values
        return chunk.reduce_per_item(xp.all, xp.all(is_equal, axis=-1))

    if partition.batch_size:
        is_valid = is_cast_exact(partition)
    else:
        is_valid = partition.reduce_chunks(is_cast_exact, and_, backend.count_stored_per_row(partition.X))
    if not backend.can_sync:
        return partition.replace(is_valid=combine_masks(partition.is_valid, is_valid))
    if not bool(xp.all(is_valid)):
        raise make_inexact_integer_error("X", backend.has_float64)
    return partition


def _detach_if_empty(partition: Partition) -> Partition:
    """Stop the gradient if no row is scored. Formulas then compute 0 / 0, whose gradient would be NaN."""
    xp, has_scored_rows = partition.backend.xp, partition.has_scored_rows
    arrays = {name: getattr(partition, name) for name in ("X", "soft_assignments", "class_probabilities")}
    return partition.replace(
        **{name: xp.where(has_scored_rows, x, detach(x)) for name, x in arrays.items() if x is not None}
    )


def _combine_batch_items(partition: Partition) -> Partition:
    """Return the batch as a single problem, in which each item has separate cluster codes and scale."""
    backend, xp = partition.backend, partition.backend.xp
    code_offsets = backend.arange(partition.batch_size)[:, None] * partition.n_clusters
    codes = xp.reshape(partition.unflatten_batch(partition.codes) + code_offsets, (-1,))
    partition = partition.replace(codes=codes, n_clusters=partition.batch_size * partition.n_clusters)
    X = None if partition.X is None else partition.unflatten_batch(partition.gather_stored_rows())
    if (has_scored_rows := partition.has_scored_rows) is not None:
        # An item with no scored rows gets placeholder rows: zero vectors of weight 1.
        if partition.weights is not None:
            weights = xp.where(has_scored_rows[:, None], partition.unflatten_batch(partition.weights), 1)
            partition = partition.replace(weights=xp.reshape(weights, (-1,)))
        X = None if X is None else xp.where(has_scored_rows[:, None, None], X, xp.zeros_like(X[:1, :1, :1]))
    if X is None:
        return partition
    if partition.codebook is None and (partition.eps <= backend.eps or not backend.has_float64):
        X = backend.astype(X)
        magnitudes = xp.max(xp.abs(detach(X)), axis=(1, 2))
        scales = compute_safe_scale(backend, backend.replace_zeros_with_one(magnitudes))
        if not (backend.can_sync and bool(xp.all(scales == 1))):
            X, partition = X / scales[:, None, None], partition.replace(item_scales=scales)
    return partition.replace(X=xp.reshape(X, (partition.n_rows, -1)), row_indices=None)
