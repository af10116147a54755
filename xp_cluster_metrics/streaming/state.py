"""The merged statistics of an accumulator, and functions that move, compact and reset them."""

from typing import Any, NamedTuple

from ..backends import Backend
from ..backends.arrays import FLOAT64_EPS, Array, get_dtype_kind, is_array
from ..data.data import Data
from ..data.labels import LabelIndex
from ..data.table import Table
from ..statistics.contingency.table import merge_tables
from ..statistics.moments import Moments
from ..statistics.scatter.cholesky import compress_factor
from .kept_rows import KeptRows, concatenate_rows
from .schema import DenseSizes

_UNDERFLOW_THRESHOLD = 2.0**-200  # products of smaller float64 values can underflow


class SpareCapacity(NamedTuple):
    """Preallocated zero rows after the moments, so that adding a cluster doesn't copy the existing ones."""

    buffers: dict[str, Array]
    anchors: Array
    """The view of `buffers` that the moments hold. If they hold another array, the buffers are stale."""


class AccumulatorState(NamedTuple):
    """The merged statistics of one or more batches."""

    data: Data
    moments: Moments | None = None
    tables: tuple[Table, ...] = ()
    """Partial contingency tables to be summed. Merging is deferred until its cost is amortized."""
    kept_rows: tuple[KeptRows, ...] = ()
    cluster_index: LabelIndex = LabelIndex.from_labels()
    """The code of each cluster label. It is empty if `dense_sizes.n_clusters` is set."""
    class_index: LabelIndex = LabelIndex.from_labels()
    item_totals: Array = None
    """With `batch_dims`, per metric: the sum of the defined scores, their count, and the undefined count."""
    not_ignored_weight: Array = None
    """With `ignore_index`, the total weight of the rows that are not ignored, including noise."""
    dense_sizes: DenseSizes = DenseSizes()
    spare_capacity: SpareCapacity | None = None
    has_extreme_values: bool = False
    """Whether the moments were rescaled or hold values whose squares could underflow."""
    predates_y_true: bool = False
    """Whether the state was loaded from format 1 or 2, in which retrieval metrics scored `y_pred`."""


def move_state(
    state: AccumulatorState, backend: Backend, output: Backend, *, copy: bool = False
) -> AccumulatorState:
    """Return the state on `backend`, with results on `output`. Kept rows move only when they are read."""
    data = state.data
    if not copy and backend.shares_arrays_with(data.backend):
        return state._replace(data=data.replace(backend=backend, output_backend=output))

    def move_array(array: Array | None, dtype: Any = None) -> Array | None:
        if array is None:
            return None
        dtype = dtype or (backend.float_dtype if get_dtype_kind(array) == "f" else backend.int_dtype)
        return backend.astype(backend.asarray(array, dtype), dtype, copy=True)  # a view may be read-only

    def move_table(table: Table) -> Table:
        counts, classes, clusters = map(move_array, (table.counts, table.classes, table.clusters))
        return Table(counts, table.shape, classes, clusters)

    with backend.enter_compute_context():
        valid = move_array(data.is_valid, backend.xp.bool)
        total_weight = move_array(data.total_weight) if is_array(data.total_weight) else data.total_weight
        return state._replace(
            data=data.replace(
                backend=backend, output_backend=output, is_valid=valid, total_weight=total_weight
            ),
            moments=state.moments and state.moments.map_arrays(move_array),
            item_totals=move_array(state.item_totals),
            not_ignored_weight=move_array(state.not_ignored_weight),
            spare_capacity=None,
            tables=tuple(map(move_table, state.tables)),
        )


def move_kept_rows(state: AccumulatorState) -> AccumulatorState:
    """Return the state with its kept rows concatenated on its current device."""
    if not state.kept_rows:
        return state
    return state._replace(kept_rows=(concatenate_kept_rows(state),))


def compact_state(state: AccumulatorState) -> AccumulatorState:
    """Return the state as it is saved and scored: with one table, and at most D rows in `within_root`."""
    backend, moments, tables = state.data.backend, state.moments, state.tables
    with backend.enter_compute_context():
        if moments and moments.within_root is not None:
            within_factor = compress_factor(backend, moments.within_root, FLOAT64_EPS, state.data.n_features)
            moments = moments._replace(within_root=within_factor)
        if len(tables) > 1 or (tables and tables[0].classes is not None):
            tables = (merge_tables(backend, *tables),)
    return state._replace(moments=moments, tables=tables)


def zero_state_in_place(state: AccumulatorState) -> AccumulatorState | None:
    """Zero and return `state` if a captured CUDA graph may write to its buffers. Otherwise return None."""
    backend, moments, valid = state.data.backend, state.moments, state.data.is_valid
    optional_buffers = (
        *(moments.get_arrays().values() if moments else ()),
        *(table.counts for table in state.tables),
        state.item_totals,
        state.not_ignored_weight,
    )
    buffers = [buffer for buffer in optional_buffers if buffer is not None]
    is_reusable = all(table.classes is None for table in state.tables) and not (moments and moments.scale)
    if backend.can_sync or valid is None or not (backend.supports_in_place and is_reusable and buffers):
        return None
    with backend.enter_compute_context(), backend.allow_in_place_writes():
        for buffer in (*buffers, valid):
            backend.copy_all_in_place([buffer], [backend.full(buffer.shape, buffer is valid, buffer.dtype)])
    return state


def has_replayed_updates(state: AccumulatorState) -> bool:
    """Return whether a CUDA graph replay has written to `state` since `zero_state_in_place`."""
    backend, xp = state.data.backend, state.data.backend.xp
    statistic = state.moments or next(iter(state.tables), None)
    counts = statistic.counts if statistic else state.item_totals
    with backend.enter_compute_context():
        return not backend.is_traced and bool(xp.any(counts > 0) | xp.logical_not(state.data.is_valid))


def reuse_state_buffers(state: AccumulatorState, batch_data: Data) -> AccumulatorState | None:
    """Return an empty state in the buffers of the zeroed `state`, or None if the batch can't use them."""
    data, batch_backend = state.data, batch_data.backend
    is_compatible = (
        data.backend.shares_arrays_with(batch_backend) and data.n_features == batch_data.n_features
    )
    if not is_compatible or batch_backend.can_sync:
        return None
    return state._replace(data=data.replace(n_rows=0, total_weight=0, eps=FLOAT64_EPS, weight_eps=None))


def attach_labels(state: AccumulatorState) -> AccumulatorState:
    """Return the state with the labels of its two indices copied to `data`, where a batch has its labels."""
    cluster_labels = None if state.dense_sizes.n_clusters else state.cluster_index.labels
    class_labels = None if state.dense_sizes.n_classes else state.class_index.labels
    return state._replace(data=state.data.replace(cluster_labels=cluster_labels, class_labels=class_labels))


def concatenate_kept_rows(state: AccumulatorState) -> KeptRows:
    """Return the kept rows as one batch, on the output backend if it has float64, else the compute one."""
    data = state.data
    return concatenate_rows(
        state.kept_rows, data.output_backend if data.output_backend.has_float64 else data.backend
    )


def has_extreme_values(moments: Moments | None, backend: Backend) -> bool:
    """Return whether float64 moments were rescaled, or hold a value whose square could underflow."""
    if moments is None or not (backend.can_sync and backend.has_float64):
        return False
    if moments.scale is not None:
        return True
    xp = backend.xp
    magnitudes = map(xp.abs, (moments.counts, moments.anchors, moments.offsets))
    return any(bool(xp.any((values < _UNDERFLOW_THRESHOLD) & (values > 0))) for values in magnitudes)


def wait_for_state(state: AccumulatorState | None, previous_stream: Any) -> Any:
    """Order the current device stream after the last use of `state`. See `Backend.wait_for_stream`."""
    if state is None:
        return previous_stream

    def list_arrays(value: Any) -> list[Array]:
        if isinstance(value, tuple):
            return [array for field in value for array in list_arrays(field)]
        return [value] if is_array(value) else []

    data = state.data
    return data.backend.wait_for_stream(
        previous_stream, lambda: list_arrays((state, data.is_valid, data.total_weight))
    )
