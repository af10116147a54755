"""Exact scores over a stream of batches, in memory that doesn't grow with the number of rows."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Literal, Self, Unpack, cast

from ._support.locks import call_with_lock
from .backends import Backend, get_backend, select_compute_backend
from .backends.arrays import Array, HostArray, disable_tracing, is_compiling
from .backends.selection import get_host_backend
from .data.inputs import Inputs
from .data.labels import find_code
from .data.soft import Soft
from .data.validation import as_batch_dims, as_count, as_scalar_label, validate_choice
from .engine.execution import DataLoader, make_context, validate_data
from .engine.requests import (
    Request,
    group_requests,
    is_positional_pair,
    make_inputs,
    make_missing_n_clusters_error,
    make_positional_pair_error,
    make_requests,
    validate_first_argument,
    validate_soft_support,
)
from .errors import NoRowsError, suppress_warnings, warn
from .options import AccumulatorOptions, Features, Labels, MetricChoice, Reference
from .statistics.contingency.table import has_integer_counts
from .statistics.neighbors.scores import SAMPLE_WEIGHT_ERROR_MESSAGE
from .statistics.statistic import combine_plans
from .streaming.batch_summary import BatchSummary, summarize_batch
from .streaming.cluster_sizes import compute_cluster_sizes
from .streaming.codebook_totals import validate_centroid_usage
from .streaming.item_means import compute_item_means, summarize_item_scores
from .streaming.item_streams import PendingStreamUpdate, pair_streams, score_streams, summarize_streams
from .streaming.label_serialization import deserialize_label, serialize_label, serialize_labels
from .streaming.legacy import migrate_configuration, migrate_pickle
from .streaming.schema import SETTING_NAMES, DenseSizes, StateSchema, make_constructor_arguments
from .streaming.serialization import FORMAT_VERSION, load_state, save_state
from .streaming.state import (
    AccumulatorState,
    attach_labels,
    compact_state,
    has_replayed_updates,
    move_kept_rows,
    move_state,
    reuse_state_buffers,
    wait_for_state,
    zero_state_in_place,
)
from .streaming.state_scores import make_kept_row_requests, score_kept_rows, score_merged_statistics
from .streaming.update import PendingUpdate

_DATA_OPTION_NAMES = (*SETTING_NAMES, "sample_weight", "groups", "contingency")


def _validate_streamable(
    key: str, request: Request, n_clusters: int | None, is_batched: bool, ignores_rows: bool
) -> None:
    for name in _DATA_OPTION_NAMES:
        if request.shared_options.get(name) is not None:
            raise TypeError(
                f"{name} can't be set for {key!r} here: an accumulator's metrics share their rows, and "
                "weights and groups go to update()."
            )
    if request.metric_options.get("centroids") is not None:
        raise TypeError(f"centroids can't be set for {key!r} here. Pass each step's codebook to update().")
    if request.metric.needs_n_clusters and n_clusters is None:
        raise make_missing_n_clusters_error(repr(key))
    if request.is_per_query and ignores_rows:
        raise ValueError(
            f"average=None gives {key!r} one value per stored row, so an accumulator can't combine it with "
            "ignore_index or batch_dims >= 1, which discard rows. Use evaluate()."
        )
    has_reference = request.shared_options.get("reference") is not None
    if request.metric_options.get("metric") == "precomputed" and not (is_batched or has_reference):
        raise ValueError(
            f"{key!r} can't be streamed with metric='precomputed': the distances between the rows of "
            "different batches are unknown. Distances to a reference can be, if the constructor has it."
        )


def _hold_lock[F: Callable[..., Any]](method: F) -> F:
    """Make `method` run with the accumulator's lock held, and after the device work of earlier calls."""

    def call_in_stream_order(self: "Accumulator", *args: Any, **kwargs: Any) -> Any:
        self._stream = wait_for_state(self._state or self._zeroed_state, self._stream)
        result = method(self, *args, **kwargs)
        if self._stream is None:
            self._stream = wait_for_state(self._state, None)
        return result

    @wraps(method)
    def wrapper(self: "Accumulator", *args: Any, **kwargs: Any) -> Any:
        return call_with_lock(self._lock, call_in_stream_order, self, *args, **kwargs)

    return cast(F, wrapper)


def _reject_positional_pair[F: Callable[..., Any]](method: F) -> F:
    """Make `method` raise for a positional `(X, y_pred)` without y_true if no metric reads X."""

    @wraps(method)
    def wrapper(self: "Accumulator", *args: Any, **kwargs: Any) -> Any:
        if not self._uses_X and is_positional_pair(args, kwargs):
            raise make_positional_pair_error()
        return method(self, *args, **kwargs)

    return cast(F, wrapper)


class Accumulator:
    """Collects batches and scores all their rows together, exactly as one call on them would.

    It is thread-safe, and updates are atomic: a batch that raises or is interrupted is added either
    completely or not at all.

    Args:
        metrics: as for `evaluate`.
        n_clusters, n_classes: the labels lie in [0, n), so that `update` needs no GPU sync unless it
            stores rows. Without them, labels of any kind are discovered as they arrive.
        noise_label: rows with this predicted label are dropped.
        ignore_index: rows with this true label are dropped.
        batch_dims: for labels of several axes, such as masks; X then has their shape and one more axis. 0
            pools all the axes. With 1 or more, that many leading axes index items, each scored separately,
            and `compute` gives the mean over the items with a defined score. No rows are stored for that, so
            no metric needs `keep_rows`.
        batch_reduction: "none" pools item i of every update instead, and gives a score per item, such as
            per level of a residual quantizer. Every update must then have the same batch shape.
        keep_rows: store the rows, for metrics that need them, such as silhouette and Davies-Bouldin.
        **options: passed to every metric that accepts them.
    """

    def __init__(
        self,
        metrics: MetricChoice,
        *,
        n_clusters: int | None = None,
        n_classes: int | None = None,
        noise_label: Any = None,
        ignore_index: Any = None,
        batch_dims: int | None = None,
        batch_reduction: Literal["mean", "none"] = "mean",
        keep_rows: bool = False,
        **options: Unpack[AccumulatorOptions],
    ) -> None:
        self.n_clusters = as_count(n_clusters, "n_clusters")
        self.n_classes = as_count(n_classes, "n_classes")
        self.noise_label = as_scalar_label(noise_label, "noise_label")
        self._requests = make_requests(metrics, options)
        self.ignore_index = as_scalar_label(ignore_index, "ignore_index")
        self.batch_dims = None if batch_dims is None else as_batch_dims(batch_dims)
        validate_choice(batch_reduction, "batch_reduction", ("mean", "none"))
        if batch_reduction == "none" and not batch_dims:
            raise ValueError(f"batch_reduction='none' needs batch_dims >= 1, got batch_dims={batch_dims}.")
        self.batch_reduction = batch_reduction
        self._averages_items = bool(batch_dims) and batch_reduction == "mean"
        ignores_rows = bool(batch_dims) or ignore_index is not None
        for key, request in self._requests.items():
            _validate_streamable(key, request, self.n_clusters, self._averages_items, ignores_rows)
        pooled_requests = {} if self._averages_items else self._requests
        self._row_requests = {
            key: request for key, request in pooled_requests.items() if request.plan.get_traits("needs_rows")
        }
        """The requests that are scored from the kept rows."""
        self._merged_requests = {
            key: request for key, request in pooled_requests.items() if key not in self._row_requests
        }
        """The requests that are scored from the merged moments or contingency table."""
        if self._row_requests and not keep_rows:
            raise ValueError(
                f"{', '.join(self._row_requests)} can't be computed from merged statistics, without the "
                "rows. Pass keep_rows=True to store every row, or leave them out."
            )
        declarations = [request.metric for request in self._requests.values()]
        self._uses_X = any("X" in metric.inputs for metric in declarations)
        self._families = {metric.family for metric in declarations}
        self._has_neighbor_metric = "neighbour" in self._families
        self._keys_requiring_y_true = [
            key
            for key, request in self._requests.items()
            if ignore_index is not None or "y_true" in request.metric.inputs
        ]
        serialize_labels([self.noise_label, self.ignore_index])  # raises TypeError if they can't be saved
        default_noise_labels = {metric.noise_label for metric in declarations}
        self._uses_default_noise = self.noise_label is None and len(default_noise_labels) == 1
        merged_plan = combine_plans([request.plan for request in self._merged_requests.values()])
        self._schema = StateSchema(
            plan=merged_plan._replace(streaming=True),
            keeps_rows=bool(self._row_requests),
            n_clusters=self.n_clusters,
            n_classes=self.n_classes if self._keys_requiring_y_true else 1,
            noise_label=declarations[0].noise_label if self._uses_default_noise else self.noise_label,
            ignore_index=self.ignore_index,
            item_metric_count=len(self._requests) if self._averages_items else 0,
            has_streams=batch_reduction == "none",
            has_retrieval=any(request.prefers_y_true for request in self._requests.values()),
        )
        self._full_plan = combine_plans([request.plan for request in pooled_requests.values()])
        self._lock = threading.RLock()
        self._stream: Any = None
        self._state: AccumulatorState | None = None
        self._zeroed_state: AccumulatorState | None = None
        """The buffers that `reset` zeroed and retained, because a captured CUDA graph may write to them."""

    @_hold_lock
    def reset(self) -> None:
        """Discard all rows. A CUDA graph that captured `update` can still be replayed afterwards."""
        old_state, self._state = self._state or self._zeroed_state, None
        self._zeroed_state = old_state and zero_state_in_place(old_state)

    def _resolve_state(self) -> AccumulatorState | None:
        """Return the state, including updates by CUDA graph replays since `reset`. Requires the lock."""
        if self._zeroed_state and has_replayed_updates(self._zeroed_state):
            self._state, self._zeroed_state = self._zeroed_state, None
        return self._state

    @_reject_positional_pair
    def update(
        self,
        X: Features = None,
        y_pred: Labels = None,
        y_true: Labels = None,
        *,
        sample_weight: Any = None,
        groups: Labels = None,
        centroids: Any = None,
    ) -> None:
        """Add a batch. No gradient is kept, and a batch that raises leaves the state unchanged.

        X comes first, so without it, pass the labels by keyword: `update(y_pred=..., y_true=...)`.
        `groups` is the option of the neighbor metrics, and `centroids` is this step's codebook for MSEI and
        SSEI. Pass each with every batch or with none.
        """
        if is_compiling():
            return disable_tracing(self.update)(
                X, y_pred, y_true, sample_weight=sample_weight, groups=groups, centroids=centroids
            )
        self._validate_arguments(X, y_pred, y_true, sample_weight, centroids)
        if groups is not None:
            self._require_neighbor_metric("groups")
        predates_y_true = bool((state := self._state) and state.predates_y_true)
        if predates_y_true and y_true is not None:
            warn(
                "This state was loaded from format 1 or 2, so retrieval metrics score y_pred until reset().",
                UserWarning,
            )
        if self._averages_items:
            options = self._get_settings() | {"sample_weight": sample_weight, "groups": groups}
            requests = {
                key: request.replace_shared_options(**options) for key, request in self._requests.items()
            }
            if predates_y_true:
                requests = {key: request._replace(prefers_y_true=False) for key, request in requests.items()}
            return self._add_batch(
                BatchSummary(summarize_item_scores(requests, X, y_pred, y_true, centroids))
            )
        inputs, batch_shape = self._make_inputs(X, y_pred, y_true, sample_weight, groups, centroids)
        if inputs.y_pred.shape[0]:
            summarize = self._summarize_batch
            self._add_batch(
                summarize_streams(inputs, batch_shape, summarize) if batch_shape else summarize(inputs)
            )
        return None

    def _summarize_batch(self, inputs: Inputs) -> BatchSummary:
        batch = summarize_batch(
            inputs,
            self._schema,
            self._get_dense_sizes(inputs),
            reads_y_true=bool(self._keys_requiring_y_true),
            stores_y_true=self._schema.has_retrieval,
        )
        self._validate_batch(batch.state)
        return batch

    def _get_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTING_NAMES}

    def _get_dense_sizes(self, inputs: Inputs) -> DenseSizes:
        if state := self._state:
            return state.dense_sizes
        first_input = inputs.y_pred if inputs.X is None else inputs.X
        on_cpu = get_backend(first_input.q if type(first_input) is Soft else first_input).on_cpu
        return self._schema.select_dense_sizes(0 if inputs.X is None else inputs.X.shape[1], on_cpu)

    def _validate_arguments(
        self, X: Features, y_pred: Labels, y_true: Labels, sample_weight: Any, centroids: Any
    ) -> None:
        """Raise if an argument of `update` is missing, in the wrong position, or unsupported."""
        if X is not None and y_true is None and not self._uses_X:
            validate_first_argument(X, y_pred)
        if self._keys_requiring_y_true and y_true is None:
            keys = ", ".join(self._keys_requiring_y_true)
            raise ValueError(f"y_true is None, but needed for {keys}. Pass y_pred= and y_true=.")
        if centroids is not None:
            validate_centroid_usage(self._requests, y_pred, y_true)
        elif self._uses_X and y_pred is None and y_true is not None:
            for key, request in self._requests.items():
                if request.metric.family == "external":
                    raise ValueError(f"y_pred is None, but needed for {key}. Pass y_pred= and y_true=.")
                make_inputs(request.replace_shared_options(noise_label=self.noise_label), X, y_pred, y_true)
        if sample_weight is not None and self._has_neighbor_metric:
            raise ValueError(SAMPLE_WEIGHT_ERROR_MESSAGE)

    def _require_neighbor_metric(self, option_name: str) -> None:
        if not self._has_neighbor_metric:
            raise TypeError(
                f"{option_name} is an option of the neighbor metrics, but {list(self._requests)} has none."
            )

    def _make_inputs(
        self, X: Features, y_pred: Labels, y_true: Labels, sample_weight: Any, groups: Labels, centroids: Any
    ) -> tuple[Inputs, tuple[int, ...]]:
        """Return the arguments of `update` as validated inputs, and the shape of their batch axes."""
        reads_y_true = bool(self._keys_requiring_y_true) or self._schema.has_retrieval
        has_only_y_true = (
            self._schema.has_retrieval and y_pred is None and centroids is None and y_true is not None
        )
        has_constant_labels = "label_free" in self._families and (has_only_y_true or len(self._families) == 1)
        scores_y_true = has_only_y_true and not has_constant_labels
        inputs = Inputs(
            uses_X=self._uses_X,
            X=X,
            y_pred=y_true if scores_y_true else y_pred,
            y_true=y_true if reads_y_true else None,
            scores_y_true=scores_y_true,
            n_clusters=None if scores_y_true else self.n_clusters,
            n_classes=self.n_classes if reads_y_true else 1,
            noise_label=self._schema.noise_label,
            sample_weight=sample_weight,
            ignore_index=self.ignore_index,
            batch_dims=self.batch_dims,
            groups=groups,
            is_default_noise_label=self._uses_default_noise,
            centroids=centroids,
            in_batch=self._schema.has_streams,
        )
        inputs = inputs.assign_constant_labels() if has_constant_labels else inputs
        inputs, batch_shape = inputs.flatten_batch() if self.batch_dims else (inputs, ())
        inputs = inputs.validate()
        if inputs.is_lazy_array:
            raise TypeError("An accumulator doesn't accept Dask arrays. Pass it their computed blocks.")
        if inputs.is_soft:
            for key, request in self._requests.items():
                uses_y_true = request.metric.family == "external" or request.prefers_y_true
                if type(inputs.y_pred) is Soft or uses_y_true:
                    validate_soft_support(key, request.plan)
                if "X" in request.metric.inputs:
                    options = {"ignore_index": self.ignore_index, "batch_dims": self.batch_dims}
                    make_inputs(request.replace_shared_options(**options), X, y_pred, y_true)
        return inputs, batch_shape

    def _validate_batch(self, batch_state: AccumulatorState) -> None:
        """Raise now the errors that `compute` or `state_dict` would raise because of this batch alone."""
        data, state = batch_state.data, self._state
        for labels in (data.cluster_labels, data.class_labels):
            if labels is not None and labels.dtype == object:
                serialize_labels(labels.tolist())
        for request in self._requests.values():
            if (background := request.metric_options.get("background")) is not None:
                find_code(as_scalar_label(background, "background"), data.class_labels, "background")
        if not batch_state.kept_rows:
            return
        (kept_rows,) = batch_state.kept_rows
        for labeling in filter(None, kept_rows.labelings):
            serialize_labels(labeling.categories.tolist())
        # Only the first batch is checked against a reference set. Later batches are compared with the first.
        if not (state and state.data.n_rows):
            requests = make_kept_row_requests(
                kept_rows, self._row_requests, self.noise_label, self.ignore_index
            )
            with suppress(NoRowsError):
                for group in group_requests(requests, kept_rows.X, kept_rows.y_pred, kept_rows.y_true):
                    make_context(group.inputs, group.plan)
        # Precomputed distances are to the constructor's reference, so X need not be square.
        plans = [x.plan for x in self._requests.values() if x.metric_options.get("metric") != "precomputed"]
        with data.backend.enter_compute_context():
            validate_data(data, combine_plans(plans))

    @_hold_lock
    def _add_batch(self, batch: BatchSummary) -> None:
        """Add `batch` to the state, after moving the state to the backend of `batch` if necessary."""
        data, backend = batch.state.data, batch.state.data.backend
        with backend.enter_compute_context():
            old_state = (
                self._state
                or (self._zeroed_state and reuse_state_buffers(self._zeroed_state, batch.state))
                or self._resolve_state()
            )
            if old_state and not backend.shares_arrays_with(old_state.data.backend):
                old_state = move_state(old_state, backend, data.output_backend)
            if backend.can_sync and batch.state.item_totals is None:
                for old_stream, summary in pair_streams(old_state, batch):
                    self._validate_merged_state(old_stream, summary)
            self._commit_update(
                (PendingStreamUpdate if batch.state.streams else PendingUpdate)(old_state, batch)
            )

    def _validate_merged_state(self, old_state: AccumulatorState | None, batch: BatchSummary) -> None:
        """Raise now the errors that `compute` would raise for `old_state` and `batch` together."""
        batch_state, backend = batch.state, batch.state.data.backend
        states = [old_state, batch_state] if old_state else [batch_state]
        is_weighted = any(state.data.weight_eps is not None for state in states)
        if batch_state.kept_rows:
            sample_count = sum(
                state.data.total_weight if is_weighted else state.data.n_rows for state in states
            )
            for validate_size in self._full_plan.get_traits("validate_size").values():
                validate_size(sample_count, backend)
        families_to_check = ["centroid"] if any(state.has_extreme_values for state in states) else []
        if is_weighted and has_integer_counts.is_in(self._schema.plan):
            count_arrays = (table.counts for table in batch_state.tables if table.counts is not None)
            are_integers = all(bool(backend.xp.all(counts % 1 == 0)) for counts in count_arrays)
            max_safe_weight = 1e13 if backend.has_float64 else 1e9  # every metric accepts integers up to this
            if not are_integers or sum(state.data.total_weight for state in states) > max_safe_weight:
                families_to_check.append("external")
        if families_to_check:  # only the formulas can validate these rare inputs, so run them on a copy
            state_copy = old_state and move_state(
                old_state, backend, batch_state.data.output_backend, copy=True
            )
            trial_state = PendingUpdate(state_copy, batch).commit()
            with suppress_warnings():
                for family in families_to_check:
                    self._score_family(trial_state, family, force_finite=True)

    def _commit_update(self, update: PendingUpdate | PendingStreamUpdate) -> None:
        try:
            self._state, self._zeroed_state = update.commit(), None
        except BaseException:  # such as KeyboardInterrupt; repeat the commit, so that it is never partial
            self._state, self._zeroed_state = update.commit(), None
            raise

    def merge(self, other: "Accumulator") -> Self:
        """Add the rows of an accumulator of the same metrics to this one, in place."""
        self._validate_configuration(other._get_configuration(), "The other accumulator")
        if batch := other._copy_as_batch(self._state):
            self._add_batch(batch)
        return self

    @_hold_lock
    def _copy_as_batch(self, destination: AccumulatorState | None) -> BatchSummary | None:
        """Return a copy of the state that can be added to `destination`, or None if there is no state."""
        if not (state := self._resolve_state()):
            return None
        target_data = (destination or state).data
        state_copy = move_state(state, target_data.backend, target_data.output_backend, copy=True)
        return BatchSummary(attach_labels(state_copy))

    def compute(self, *, reference: Reference | None = None) -> dict[str, Array]:
        """Return the scores of all rows so far, keyed as in `metrics`, on the device of the last batch.

        `reference` is the gallery of the neighbor metrics in this call, in place of the constructor's.
        """
        return self._compute(reference, None)

    def _compute(self, reference: Reference | None, load_data: DataLoader | None) -> dict[str, Array]:
        if is_compiling():
            return disable_tracing(self._compute)(reference, load_data)
        row_requests = self._row_requests
        if reference is not None:
            self._require_neighbor_metric("reference")
            if self._averages_items:
                raise ValueError(
                    f"With batch_dims={self.batch_dims}, update() scores the items, so pass reference to the "
                    "constructor instead of compute()."
                )
            row_requests = {
                key: x.replace_shared_options(reference=reference) for key, x in row_requests.items()
            }
        scores = self._compute_scores(row_requests, load_data)
        return {key: scores[key] for key in self._requests}

    @_hold_lock
    def _compute_scores(
        self, row_requests: Mapping[str, Request], load_data: DataLoader | None
    ) -> dict[str, Array]:
        state = self._resolve_state()
        if state and state.item_totals is not None:
            return compute_item_means(state, self._requests)
        if state and state.streams:
            return score_streams(state, self._requests, partial(self._score_state, row_requests, load_data))
        return self._score_state(row_requests, load_data, state)

    def _score_state(
        self,
        row_requests: Mapping[str, Request],
        load_data: DataLoader | None,
        state: AccumulatorState | None,
    ) -> dict[str, Array]:
        allows_zero_weight = self.ignore_index is not None  # if every row is ignored, the scores are NaN
        if state is None or (
            state.data.backend.can_sync and not (state.data.total_weight or allows_zero_weight)
        ):
            raise NoRowsError("There are no rows to score: call update() with at least one before compute().")
        scores = self._score_family(state, "external")
        scores |= score_kept_rows(state, row_requests, self.noise_label, self.ignore_index, load_data)
        scores |= self._score_family(state, "label_free")
        return scores | self._score_family(state, "centroid")

    def _score_family(self, state: AccumulatorState, family: str, **options: Any) -> dict[str, Array]:
        return score_merged_statistics(
            state, self._merged_requests, family, n_clusters=self.n_clusters, **options
        )

    @_hold_lock
    def get_cluster_sizes(self) -> Array:
        """Return the total weight of each predicted label so far, on the device of the last batch.

        With `n_clusters` or `centroids`, entry k is that of label k. Otherwise the labels that occurred are
        in sorted order. With `batch_reduction="none"`, the batch axes come first.
        """
        if self._families == {"label_free"} and self.noise_label is None:
            raise ValueError(
                f"None of {list(self._requests)} reads y_pred, so the accumulator has no cluster sizes. Add "
                "a metric that does, such as MSEI."
            )
        return compute_cluster_sizes(self._resolve_state(), self._schema)

    def _get_configuration(self) -> dict[str, Any]:
        """Return the metrics and settings that must be equal for a state to be merged or loaded."""
        if self._averages_items:  # the state holds final scores, so the options and their order matter
            metrics = list(map(_describe_request, self._requests.values()))
        else:
            metrics = sorted({request.metric.name for request in self._requests.values()})
        return {
            "metrics": metrics,
            **self._get_settings(),
            "batch_dims": self.batch_dims or None,
            "batch_reduction": "none" if self._schema.has_streams else None,
        }

    def _validate_configuration(self, configuration: Mapping[str, Any], subject: str) -> None:
        for key, expected in self._get_configuration().items():
            if deserialize_label(actual := configuration.get(key)) != expected:
                raise ValueError(f"{subject} has {key}={actual!r}, but this accumulator has {expected!r}.")

    @_hold_lock
    def _serialize_state(self) -> dict[str, Any]:
        """Return the entries of `state_dict`, with host arrays not yet converted to lists."""
        configuration = {key: value for key, value in self._get_configuration().items() if value is not None}
        for key in configuration.keys() & {"noise_label", "ignore_index"}:
            configuration[key] = serialize_label(configuration[key])
        state = self._resolve_state()
        self._state = state and compact_state(state)  # so that this and a restored copy stay bitwise equal
        return {
            "version": FORMAT_VERSION,
            "has_batches": state is not None,
            **configuration,
            **(save_state(self._state) if self._state else {}),
        }

    def state_dict(self) -> dict[str, Any]:
        """Return a versioned copy of the state that `torch.load(weights_only=True)` accepts.

        Arrays are tensors if the batches were, and nested lists otherwise.
        """
        entries = self._serialize_state().items()
        return {key: value.tolist() if isinstance(value, HostArray) else value for key, value in entries}

    @_hold_lock
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state by a saved one, from any backend. It moves to the device of the next batch."""
        if state.get("version") not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"The state has format version {state.get('version')!r}; this release reads versions up to "
                f"{FORMAT_VERSION}."
            )
        self._validate_configuration(migrate_configuration(state, self._get_configuration()), "The state")
        self._state, self._zeroed_state = load_state(state, self._schema), None

    def __getstate__(self) -> dict[str, Any]:
        """Return the constructor arguments, the versioned state, and an empty array on the output device."""
        output, arguments = self._output_backend, make_constructor_arguments(self._requests, vars(self))
        with output.enter_compute_context():
            return {"arguments": arguments, "state": self._serialize_state(), "like": output.zeros(0)}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = migrate_pickle(pickled)
        Accumulator.__init__(self, **pickled["arguments"])
        self.load_state_dict(pickled["state"])
        if "like" in pickled:
            self._move_state(pickled["like"])

    @property
    def _output_backend(self) -> Backend:
        state = self._state or self._zeroed_state
        return state.data.output_backend if state else get_host_backend()

    @_hold_lock
    def _move_state(self, like: Array) -> None:
        if state := self._resolve_state():
            output = get_backend(like, avoid_sync=self._schema.has_static_sizes and all(state.dense_sizes))
            self._state = move_state(state, select_compute_backend(output, like, 0), output)

    @_hold_lock
    def to(self, like: Array) -> Self:
        """Move the state, including any kept rows, to the library and device of the array `like`."""
        if not get_backend(like).shares_arrays_with(self._output_backend):
            self._move_state(like)
            self._zeroed_state = None
        self._state = self._state and move_kept_rows(self._state)
        return self

    def clone_empty(self) -> Self:
        """Return a new accumulator with the same metrics and options, and no rows."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _lock=threading.RLock(), _state=None, _zeroed_state=None)
        return clone

    def move_to_device_of(self, other: "Accumulator") -> Self:
        """Move the state to the library and device of `other`, or to the host if `other` has no state."""
        output = other._output_backend
        with output.enter_compute_context():
            self._move_state(output.zeros(0))
        return self

    def __repr__(self) -> str:
        keys = list(self._requests)
        return f"Accumulator({keys}, n_clusters={self.n_clusters}, n_classes={self.n_classes})"


def _describe_request(request: Request) -> str:
    """Return the metric's name and options, as they are saved with `batch_dims >= 1`.

    `random_state` is omitted: every seed estimates the same score, and a generator's repr has its address.
    """
    options = {
        name: value.item() if getattr(value, "ndim", None) == 0 else value
        for name, value in request.metric_options.items()
        if name not in ("random_state", "centroids")
    }
    return f"{request.metric.name} {options}"
