"""Reduces one batch to the statistics that are added to an accumulator's state."""

from typing import NamedTuple

from ..backends.arrays import FLOAT64_EPS, Array, get_eps
from ..backends.operations.moments import update_moments_welford
from ..backends.operations.segment_sums import find_cluster_rows
from ..backends.selection import MIN_SORTED_ELEMENTS
from ..data.data import Partition
from ..data.host_labels import encode_on_host
from ..data.inputs import Inputs
from ..data.preparation import prepare_partition
from ..data.soft import Soft
from ..data.table import Table
from ..statistics.context import Plan
from ..statistics.contingency.table import make_per_row_table, table
from ..statistics.moments import column_squares, get_max_single_pass_rows, moments, needs_factors
from .codebook_totals import add_codebook_totals, assign_nearest_labels
from .kept_rows import make_kept_rows
from .schema import DenseSizes, StateSchema
from .state import AccumulatorState, has_extreme_values

# Up to this many centroid elements, rewriting all the clusters costs less than the kernel launches that
# select those of the batch.
_MAX_FULL_REWRITE_ELEMENTS = 2**20


class RowClusters(NamedTuple):
    """The clusters of a batch, listed once per row, because finding the distinct ones needs a host sync."""

    codes: Array
    """The code of each row's cluster in the accumulated state."""
    moment_indices: Array
    """The index of each row's cluster in the moments of the batch."""


class BatchSummary(NamedTuple):
    """The statistics of one batch, and how its moments are added to the accumulated ones."""

    state: AccumulatorState
    row_clusters: RowClusters | None = None
    """If not None, only these clusters of the accumulated moments are updated."""
    incremental_partition: Partition | None = None
    """If not None, these rows are added by Welford's update, and `state.moments` is None."""
    per_feature: bool = False
    """Whether the squared errors of `incremental_partition` are needed for each feature."""
    streams: tuple["BatchSummary", ...] = ()
    """With `batch_reduction="none"`, the summary of each batch item."""


def summarize_batch(
    inputs: Inputs, schema: StateSchema, dense_sizes: DenseSizes, reads_y_true: bool, stores_y_true: bool
) -> BatchSummary:
    """Return the summary of validated `inputs` that have at least one row.

    `reads_y_true` is True if the contingency table or `ignore_index` needs `y_true`. `stores_y_true` is True
    if the kept rows include it.
    """
    if inputs.centroids is not None:
        inputs = assign_nearest_labels(inputs) if inputs.assigns_nearest else inputs
        n_clusters = inputs.n_clusters if type(inputs.y_pred) is Soft else schema.n_clusters
        pooled_inputs = inputs._replace(centroids=None, n_clusters=n_clusters)
        summary = summarize_batch(pooled_inputs, schema, dense_sizes, reads_y_true, stores_y_true)
        return summary._replace(state=add_codebook_totals(summary.state, inputs))
    plan = schema.plan
    if schema.keeps_rows:
        inputs = inputs._replace(y_pred=encode_on_host(inputs.y_pred, inputs.y_pred_name))
    has_declared_sizes = dense_sizes == (schema.n_clusters, schema.n_classes)
    requires_sync = (
        schema.keeps_rows or not has_declared_sizes or (inputs.is_soft and not schema.has_static_sizes)
    )
    partition = prepare_partition(
        inputs if reads_y_true else inputs._replace(y_true=None, n_classes=1, scores_y_true=False),
        requires_sync=requires_sync,
        gradient=False,
    )
    state = AccumulatorState(partition, dense_sizes=dense_sizes)
    with partition.backend.enter_compute_context():
        if schema.keeps_rows:
            if partition.n_rows:
                partition.compute_magnitude()  # raises ValueError if X contains NaN
            kept_rows = make_kept_rows(inputs, partition.output_backend, stores_y_true)
            state = state._replace(kept_rows=(kept_rows,) if kept_rows.X.shape[0] else ())
        if not plan.statistics:  # no array is indexed by label
            state = state._replace(data=partition.replace(cluster_labels=None, class_labels=None))
        if inputs.ignore_index is not None:
            state = state._replace(not_ignored_weight=partition.backend.zeros() + partition.total_weight)
        if partition.n_rows and table.is_in(plan):
            state = state._replace(tables=(_compute_batch_table(partition, plan),))
        if partition.n_rows and moments.is_in(plan):
            prefers_incremental = _should_update_incrementally(inputs, plan)
            is_incremental = prefers_incremental and _can_update_incrementally(partition)
            return _summarize_moments(state, partition, plan, is_incremental)
    return BatchSummary(state)


def _should_update_incrementally(inputs: Inputs, plan: Plan) -> bool:
    """Return whether `plan` and the form and size of `inputs` favor Welford's update over a merge."""
    if needs_factors(plan) or inputs.is_soft or inputs.sample_weight is not None:
        return False
    row_count, n_features = inputs.X.shape
    max_row_count = get_max_single_pass_rows(get_eps(inputs.X))
    return row_count <= max_row_count and row_count * n_features < MIN_SORTED_ELEMENTS


def _can_update_incrementally(partition: Partition) -> bool:
    """Return whether the backend of `partition` supports Welford's update for its rows."""
    backend = partition.backend
    fits_one_chunk = partition.n_rows <= backend.get_chunk_size(partition.n_features, 8)
    is_unweighted = partition.weights is None
    if not (fits_one_chunk and is_unweighted and backend.has_float64 and backend.supports_in_place):
        return False
    if not backend.can_sync:
        return True
    # If a host sync is allowed, float64 values must be inspected first, because they may need rescaling.
    return partition.fits_float32 and (backend.is_accelerator or update_moments_welford.has_kernel(backend))


def _compute_batch_table(partition: Partition, plan: Plan) -> Table:
    """Return the contingency table of the batch. A small or sync-free batch gets one COO entry per row."""
    has_hard_labels = partition.soft_assignments is None and partition.class_probabilities is None
    should_list_rows = partition.n_rows < 2**16 or not partition.backend.can_sync
    if has_hard_labels and partition.table is None and should_list_rows:
        return make_per_row_table(partition)
    return table.summarize(partition, plan)


def _summarize_moments(
    state: AccumulatorState, partition: Partition, plan: Plan, is_incremental: bool
) -> BatchSummary:
    """Return `state` with the moments of `partition`, or with `partition` itself if `is_incremental`."""
    backend, n_clusters, row_clusters = partition.backend, partition.n_clusters, None
    updates_all_clusters = n_clusters <= partition.n_rows or (
        is_incremental and n_clusters * partition.n_features <= _MAX_FULL_REWRITE_ELEMENTS
    )
    if partition.cluster_labels is None and partition.soft_assignments is None and not updates_all_clusters:
        # Recode each cluster as the index of one of its rows, so that the cost is independent of n_clusters.
        row_indices = backend.take(find_cluster_rows(backend, partition.codes, n_clusters), partition.codes)
        row_clusters = RowClusters(partition.codes, row_indices)
        partition = partition.replace(codes=row_indices, n_clusters=partition.n_rows)
    if is_incremental:
        return BatchSummary(state, row_clusters, partition, column_squares.is_in(plan))
    batch_moments = moments.summarize(partition, plan)
    if (has_scored_rows := partition.has_scored_rows) is not None:
        # If all the rows were dropped, one of them was used as a placeholder. Zero its contribution.
        batch_moments = batch_moments.map_arrays(lambda array: backend.xp.where(has_scored_rows, array, 0.0))
    can_underflow = partition.eps <= FLOAT64_EPS or partition.weight_eps is not None
    checks_underflow = can_underflow and bool(plan.get_traits("rejects_underflow"))
    is_extreme = checks_underflow and has_extreme_values(batch_moments, backend)
    return BatchSummary(state._replace(moments=batch_moments, has_extreme_values=is_extreme), row_clusters)
