"""Adds a batch to an accumulator's state atomically, at a cost proportional to the size of the batch."""

import math
from operator import iand
from typing import Any, NamedTuple, cast

from ..backends import Backend
from ..backends.arrays import Array, HostArray, get_dtype_kind
from ..backends.operations.moments import update_moments_welford
from ..data.data import Data, Partition, combine_masks
from ..data.labels import LabelIndex, make_identity_labels
from ..data.table import Table
from ..statistics.contingency.table import merge_tables
from ..statistics.moments import Moments, compute_moments, get_common_scale, merge_moments
from .batch_summary import BatchSummary
from .kept_rows import validate_compatible_rows
from .state import AccumulatorState, SpareCapacity

_MAX_UNMERGED_TABLES = 1024


class PendingWrite(NamedTuple):
    """An idempotent in-place write: `array[indices] = values`, then a scatter-add of any `increments`."""

    array: Array
    indices: Array
    values: Array
    increments: Array | None = None

    def apply(self, backend: Backend) -> None:
        backend.put(self.array, self.indices, self.values)
        if self.increments is not None:
            backend.scatter_add_in_place(self.array, self.indices, self.increments)


class PendingUpdate:
    """The sum of a state and a batch on the same backend. No array is modified until `commit`."""

    def __init__(self, old_state: AccumulatorState | None, batch: BatchSummary) -> None:
        batch_state, batch_data = batch.state, batch.state.data
        backend = self.backend = batch_data.backend
        self.writes: list[PendingWrite] = []
        self.copies_by_dtype: dict[Any, list[tuple[Array, Array]]] = {}
        """(destination, source) pairs. One kernel launch can copy several arrays of the same dtype."""
        self.validity_flags: tuple[Array, Array] | None = None
        """The `is_valid` flags of the state and the batch. `commit` ANDs the second into the first."""
        if old_state and bool(old_state.codebook_size) != bool(batch_state.codebook_size):
            raise ValueError(
                "Either every batch must have centroids or none, but the previous batches had "
                f"{'them' if old_state.codebook_size else 'none'}. Call reset() before changing that."
            )
        old_state = old_state or AccumulatorState(
            batch_data.replace(n_rows=0, total_weight=0, is_valid=None), dense_sizes=batch_state.dense_sizes
        )
        old_data = old_state.data
        if old_data.n_features != batch_data.n_features:
            raise ValueError(
                f"X has {batch_data.n_features} columns, but the previous batches had {old_data.n_features}."
            )
        kept_rows = old_state.kept_rows + batch_state.kept_rows
        predates_y_true = old_state.predates_y_true or batch_state.predates_y_true
        if predates_y_true:
            kept_rows = tuple(kept_batch._replace(y_true=None) for kept_batch in kept_rows)
        if old_state.kept_rows and batch_state.kept_rows:
            validate_compatible_rows(kept_rows[0], kept_rows[-1])

        old_sizes, batch_sizes = old_state.dense_sizes, batch_state.dense_sizes
        cluster_index, cluster_codes = _add_labels(
            old_state.cluster_index, old_sizes.n_clusters, batch_data.cluster_labels, batch_sizes.n_clusters
        )
        class_index, class_codes = _add_labels(
            old_state.class_index, old_sizes.n_classes, batch_data.class_labels, batch_sizes.n_classes
        )
        n_clusters = old_sizes.n_clusters or cluster_index.label_count
        n_classes = old_sizes.n_classes or class_index.label_count
        class_codes = None if class_codes is None else backend.asarray(class_codes, backend.int_dtype)
        cluster_codes = None if cluster_codes is None else backend.asarray(cluster_codes, backend.int_dtype)

        self.eps = max(old_data.eps, batch_data.eps)
        weight_epsilons = [eps for eps in (old_data.weight_eps, batch_data.weight_eps) if eps is not None]
        total_weight = old_data.total_weight + batch_data.total_weight
        data = Data(
            backend=backend,
            output_backend=batch_data.output_backend,
            n_rows=old_data.n_rows + batch_data.n_rows,
            n_classes=n_classes,
            n_clusters=n_clusters,
            n_features=batch_data.n_features,
            eps=self.eps,
            weight_eps=max(weight_epsilons, default=None),
            total_weight=total_weight,
            is_valid=self._combine_validity(old_data.is_valid, batch_data.is_valid),
        )
        batch_tables = batch_state.tables
        if isinstance(total_weight, (int, float)) and not backend.fits_int(total_weight):
            batch_tables = tuple(_convert_to_float_coo(backend, table) for table in batch_tables)
        self.spare_capacity = old_state.spare_capacity
        batch = _fall_back_to_batch_moments(old_state, batch)
        self.state = AccumulatorState(
            data,
            self._add_moments(old_state.moments, batch, n_clusters, cluster_codes),
            self._add_tables(
                old_state.tables, batch_tables, (n_classes, n_clusters), class_codes, cluster_codes
            ),
            kept_rows,
            cluster_index,
            class_index,
            item_totals=self._add_arrays(old_state.item_totals, batch_state.item_totals),
            not_ignored_weight=self._add_arrays(old_state.not_ignored_weight, batch_state.not_ignored_weight),
            dense_sizes=old_sizes,
            spare_capacity=self.spare_capacity,  # read after `_add_moments`, which may replace it
            has_extreme_values=old_state.has_extreme_values or batch_state.has_extreme_values,
            predates_y_true=predates_y_true,
            codebook_size=max(old_state.codebook_size, batch_state.codebook_size),
            codebook_totals=self._add_arrays(old_state.codebook_totals, batch_state.codebook_totals),
        )

    def commit(self) -> AccumulatorState:
        """Apply the pending writes and return the new state. Calling it again has no further effect."""
        with self.backend.allow_in_place_writes():
            for write in self.writes:
                write.apply(self.backend)
            for pairs in self.copies_by_dtype.values():
                destinations, sources = map(list, zip(*pairs, strict=True))
                self.backend.copy_all_in_place(destinations, sources)
            if self.validity_flags:
                iand(*self.validity_flags)
        return self.state

    def _schedule_write(self, array: Array, indices: Array | None, values: Array) -> Array:
        """Return the array that holds `values` after `commit`: at `indices`, or everywhere if that is None.

        In sync-free mode even a whole array is overwritten in place, so that a captured CUDA graph keeps
        updating the same memory.
        """
        backend = self.backend
        if not backend.supports_in_place:
            return values if indices is None else backend.put(array, indices, values)
        if indices is not None:
            self.writes.append(PendingWrite(array, indices, values))
        elif backend.can_sync or array.shape != values.shape:
            return values
        else:
            self.copies_by_dtype.setdefault(array.dtype, []).append((array, values))
        return array

    def _add_arrays(self, total: Array | None, increment: Array | None) -> Array | None:
        return increment if total is None else self._schedule_write(total, None, total + increment)

    def _combine_validity(self, old_valid: Array | None, batch_valid: Array | None) -> Array | None:
        if old_valid is None or batch_valid is None or not self.backend.supports_in_place:
            return combine_masks(old_valid, batch_valid)
        self.validity_flags = old_valid, batch_valid
        return old_valid

    def _grow_moments(self, old_moments: Moments, n_clusters: int) -> Moments:
        """Append empty clusters up to `n_clusters`. The capacity grows geometrically, as a list's does."""
        backend, spare, old_n_clusters = self.backend, self.spare_capacity, old_moments.counts.shape[0]
        if spare and spare.anchors is old_moments.anchors and n_clusters <= spare.buffers["counts"].shape[0]:
            buffers = spare.buffers
        else:
            capacity = max(n_clusters, old_n_clusters * 3 // 2) if backend.supports_in_place else n_clusters
            buffers = {
                name: backend.xp.concat([array, backend.zeros(capacity - old_n_clusters, *array.shape[1:])])
                for name, array in old_moments.get_cluster_arrays().items()
            }
        views = {name: buffer[:n_clusters, ...] for name, buffer in buffers.items()}
        self.spare_capacity = SpareCapacity(buffers, views["anchors"])
        return old_moments._replace(**views)

    def _add_moments(
        self, old_moments: Moments | None, batch: BatchSummary, n_clusters: int, codes: Array | None
    ) -> Moments | None:
        """Return the moments with `batch` added. `codes` maps its clusters to those of `old_moments`."""
        backend, batch_moments, row_clusters = self.backend, batch.state.moments, batch.row_clusters
        if not (batch_moments or batch.incremental_partition):
            return old_moments
        old_moments = old_moments or _make_empty_moments(batch)
        if n_clusters > old_moments.counts.shape[0]:
            old_moments = self._grow_moments(old_moments, n_clusters)
        if batch_moments:
            old_moments = old_moments.rescale(get_common_scale(old_moments, batch_moments))
        codes = row_clusters.codes if row_clusters else codes
        selected = old_moments if codes is None else old_moments.select_clusters(backend, codes)
        if batch_moments:
            merged = merge_moments(backend, selected, batch_moments, self.eps)
        else:
            merged = _update_moments_incrementally(selected, cast(Partition, batch.incremental_partition))
        if row_clusters:
            merged = merged.select_clusters(backend, row_clusters.moment_indices)
        arrays = {
            name: self._schedule_write(array, None if name == "within_root" else codes, getattr(merged, name))
            for name, array in old_moments.get_arrays().items()
        }
        return Moments(**arrays, scale=merged.scale)

    def _add_tables(
        self,
        old_tables: tuple[Table, ...],
        batch_tables: tuple[Table, ...],
        shape: tuple[int, int],
        class_codes: Array | None,
        cluster_codes: Array | None,
    ) -> tuple[Table, ...]:
        """Return the tables with `batch_tables` added. The codes map the batch's labels to the state's."""
        backend, xp = self.backend, self.backend.xp
        if not batch_tables:
            return old_tables
        batch_table = batch_tables[0] if len(batch_tables) == 1 else merge_tables(backend, *batch_tables)
        coo = batch_table.to_coo(backend)
        classes = coo.classes if class_codes is None else backend.take(class_codes, coo.classes)
        clusters = coo.clusters if cluster_codes is None else backend.take(cluster_codes, coo.clusters)
        if len(old_tables) == 1 and old_tables[0].classes is None and old_tables[0].shape == shape:
            dense_table = old_tables[0]
        elif not backend.can_sync:
            zero_table = Table(backend.zeros(*shape, dtype=backend.int_dtype), shape)
            dense_table = merge_tables(backend, *old_tables, zero_table)
        else:
            return _append_coo_table(backend, old_tables, Table(coo.counts, shape, classes, clusters))
        flat_counts = xp.reshape(dense_table.counts, (-1,))
        flat_indices = backend.ravel_indices(classes, clusters, shape[1])
        return (Table(xp.reshape(self._add_counts(flat_counts, flat_indices, coo.counts), shape), shape),)

    def _add_counts(self, flat_counts: Array, flat_indices: Array, increments: Array | None) -> Array:
        """Return `flat_counts` with `increments` added at `flat_indices`. None adds 1 at each index."""
        backend = self.backend
        if increments is not None:
            flat_counts = backend.astype(flat_counts) if get_dtype_kind(increments) == "f" else flat_counts
            increments = backend.astype(increments, flat_counts.dtype)
        max_copied_elements = 2**18 if backend.is_accelerator else 2**14
        if flat_counts.shape[0] <= max_copied_elements or not backend.supports_in_place:
            if increments is None:
                new_counts = backend.increment_counts(flat_counts, flat_indices)
            else:
                new_counts = backend.scatter_add(flat_counts, flat_indices, increments)
            return self._schedule_write(flat_counts, None, new_counts)
        if increments is None:
            increments = backend.full(flat_indices.shape, 1, flat_counts.dtype)
        old_counts = backend.take(flat_counts, flat_indices)
        self.writes.append(PendingWrite(flat_counts, flat_indices, old_counts, increments))
        return flat_counts


def _add_labels(
    index: LabelIndex, dense_size: int | None, labels: HostArray | None, batch_dense_size: int | None
) -> tuple[LabelIndex, HostArray | None]:
    """Return `index` with a batch's `labels` added, and their codes, or None if the mapping is the identity.

    `dense_size` and `batch_dense_size` are the matching fields of the state's and the batch's `DenseSizes`.
    """
    if labels is None and (dense_size or not batch_dense_size):
        return index, None
    labels = make_identity_labels(cast(int, batch_dense_size)) if labels is None else labels
    index, codes = (index, labels.astype(int)) if dense_size else index.add_labels(labels)
    has_all_labels = len(codes) == (dense_size or index.label_count)
    is_identity = has_all_labels and codes.tobytes() == make_identity_labels(len(codes)).tobytes()
    return index, None if is_identity else codes


def _append_coo_table(backend: Backend, tables: tuple[Table, ...], coo: Table) -> tuple[Table, ...]:
    """Return `tables` with `coo` appended. They are merged once the later ones outgrow the first."""
    shape = coo.shape
    counts = backend.full(coo.clusters.shape, 1, backend.int_dtype) if coo.counts is None else coo.counts
    # Copy the arrays, because they may be views of label buffers that the caller reuses.
    counts, classes, clusters = map(backend.copy, (counts, coo.classes, coo.clusters))
    tables = (*tables, Table(counts, shape, classes, clusters))
    merged_entry_count = shape[0] * shape[1] if tables[0].classes is None else tables[0].counts.shape[0]
    should_merge = len(tables) * counts.shape[0] > merged_entry_count or len(tables) > _MAX_UNMERGED_TABLES
    return (merge_tables(backend, *tables),) if should_merge else tables


def _convert_to_float_coo(backend: Backend, table: Table) -> Table:
    """Return `table` in COO format with float counts, for a total that would overflow the integer dtype."""
    coo = table.to_coo(backend)
    counts = backend.full(coo.clusters.shape, 1.0) if coo.counts is None else coo.counts
    return coo._replace(counts=backend.astype(counts))


def _fall_back_to_batch_moments(old_state: AccumulatorState, batch: BatchSummary) -> BatchSummary:
    """Return `batch` with its moments computed, if Welford's update can't be applied to `old_state`.

    That update supports neither rescaled moments nor weighted ones, whose counts can be almost zero.
    """
    partition = batch.incremental_partition
    if partition and old_state.moments and (old_state.moments.scale or old_state.data.weight_eps):
        batch_moments = compute_moments(partition, batch.per_feature, may_rescale=False)
        return BatchSummary(batch.state._replace(moments=batch_moments), batch.row_clusters)
    return batch


def _make_empty_moments(batch: BatchSummary) -> Moments:
    """Return moments with zero clusters, and with the fields and feature counts that `batch` needs."""
    backend, n_features = batch.state.data.backend, batch.state.data.n_features
    batch_moments = batch.state.moments
    if batch_moments is None:
        empty = backend.zeros(0, n_features)
        return Moments(backend.zeros(0), empty, empty, empty if batch.per_feature else empty[:, :1])
    within_factor = None
    if batch_moments.within_root is not None:
        within_factor = backend.zeros(0 if backend.can_sync else n_features, n_features)
    return batch_moments.select_clusters(backend, slice(0, 0))._replace(within_root=within_factor)


def _update_moments_incrementally(old_moments: Moments, partition: Partition) -> Moments:
    """Return the moments with `partition` added, in fewer operations than summarizing and merging it."""
    backend = partition.backend
    updated = update_moments_welford(backend, old_moments.central, partition.to_row_view())
    if backend.can_sync and not math.isfinite(backend.xp.sum(updated.squares)):
        # This raises only if the NaN is in `partition`, and not from an earlier sync-free batch.
        partition.compute_magnitude()
    return Moments(*updated)
