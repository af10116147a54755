"""Sample weights, and dropping rows: by index if the backend can sync, and by a zero weight otherwise."""

from typing import Any

from ..backends.arrays import Array
from .coding import make_label_fields
from .data import Partition
from .labels import EncodedLabels


def attach_weights(partition: Partition, sample_weight: Array) -> Partition:
    """Return `partition` with the weights and their total. Without a sync, bad weights clear `is_valid`."""
    backend, xp = partition.backend, partition.backend.xp
    weights = backend.asarray(sample_weight, backend.float_dtype)
    partition = partition.replace(weights=weights)
    is_valid = partition.reduce_per_item(xp.all, (weights >= 0) & xp.isfinite(weights))
    if backend.can_sync and not bool(xp.all(is_valid)):
        raise ValueError(
            "sample_weight has negative, NaN or infinite entries. A weight is a number of copies of its row."
        )
    total_weight = compute_total_weight(partition, None)
    if not partition.weight_eps:  # integer weights are summed as integers, which can overflow
        fits_int = backend.fits_int(total_weight)
        if not backend.can_sync:
            if partition.X is None or partition.class_codes is not None:
                is_valid = is_valid & fits_int
        elif not bool(xp.all(fits_int) if partition.batch_size else fits_int):
            partition = partition.replace(weight_eps=backend.eps)
    return partition.replace(total_weight=total_weight, is_valid=None if backend.can_sync else is_valid)


def compute_total_weight(partition: Partition, row_mask: Array | None) -> Any:
    """Return the total weight of the rows in `row_mask`: a float, or an array if batched or sync-free."""
    backend, xp, weights = partition.backend, partition.backend.xp, partition.weights
    if weights is None and row_mask is None:
        return backend.full((partition.batch_size,), partition.n_rows // partition.batch_size)
    if weights is None:
        total_weight = backend.astype(partition.reduce_per_item(xp.count_nonzero, row_mask))
    else:
        masked_weights = weights if row_mask is None else xp.where(row_mask, weights, 0)
        total_weight = partition.reduce_per_item(xp.sum, masked_weights)
    return float(total_weight) if backend.can_sync and not partition.batch_size else total_weight


def filter_rows_and_codes(partition: Partition, row_mask: Array) -> Partition:
    """Return the rows in `row_mask`, without the cluster and class codes that none of them uses."""
    partition, backend = partition.filter_rows(row_mask), partition.backend
    clusters = EncodedLabels(partition.codes, partition.n_clusters, partition.cluster_labels)
    clusters = clusters.remove_unused_codes(backend)
    classes = None
    if partition.class_codes is not None:
        classes = EncodedLabels(partition.class_codes, partition.n_classes, partition.class_labels)
        classes = classes.remove_unused_codes(backend)
    return partition.replace(**make_label_fields(clusters, classes))


def mask_by_zero_weight(partition: Partition, row_mask: Array | None) -> Partition:
    """Set the weights outside `row_mask` to zero, without changing any shape.

    Each zero-weight row is replaced by the first scored row of its batch item, so its values are never read.
    """
    backend, xp, weights = partition.backend, partition.backend.xp, partition.weights
    if row_mask is not None:
        weights = backend.astype(row_mask) if weights is None else xp.where(row_mask, weights, 0)
    if weights is None or not partition.n_rows:
        return partition
    scored_mask = weights > 0
    if partition.X is not None:
        batched_mask = partition.unflatten_batch(scored_mask)
        first_offsets = xp.argmax(backend.astype(batched_mask, xp.int8), axis=1, keepdims=True)
        batched_indices = partition.unflatten_batch(backend.arange(partition.n_rows))
        first_indices = batched_indices[:, :1] + backend.astype(first_offsets, backend.int_dtype)
        row_indices = xp.reshape(xp.where(batched_mask, batched_indices, first_indices), (-1,))
        codes = backend.take(partition.codes, row_indices)
        partition = partition.replace(row_indices=row_indices, codes=codes)
    has_scored_rows = partition.reduce_per_item(xp.any, scored_mask)
    return partition.replace(weights=xp.where(scored_mask, weights, 0), has_scored_rows=has_scored_rows)
