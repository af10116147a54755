"""Calls that are repeated on CUDA tensors of the same shapes, replayed from a graph of the sync-free code.

A small call spends nearly all its time in Python and in launches, and a replay has neither. Without
`n_clusters`, the graph assumes the label counts of the call that it captured, as `speculation` does.
"""

import math
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple

from .._support.locks import call_with_lock
from ..backends import get_backend
from ..backends.arrays import Array, is_compiling, is_cuda_tensor
from ..data.preparation import should_avoid_sync
from ..data.soft import Soft
from ..settings import Settings, config, current
from ..statistics.moments import cluster_factors
from ..statistics.statistic import can_avoid_sync
from .execution import compute_score, make_context, score_request, score_requests
from .requests import Request, RequestGroup, group_requests
from .speculation import LabelCounts, infer_label_counts, score_with_label_counts

if TYPE_CHECKING:
    from ..backends.graphed_function import GraphedFunction

# The number of eager calls before a capture. It doubles when a graph is refused or dropped.
_MIN_CALLS_BEFORE_CAPTURE, _MAX_CALLS_BEFORE_CAPTURE = 8, 512
_MAX_FUNCTION_COUNT, _MAX_ENTRY_COUNT = 64, 1024
_MAX_DIFFERENTIABLE_SCORES = 4  # the backward graph of each repeats the forward pass of all
_MIN_IDLE_SECONDS = 1.0  # before a graph may be evicted for another


class _Call(NamedTuple):
    requests: Mapping[str, Request]
    X: Any
    y_pred: Any
    y_true: Any

    def map_arguments(self, function: Callable[[Any], Any]) -> "_Call":
        """Return the call with `function` applied to each array and option, or to the `q` of a `Soft`."""

        def convert(value: Any) -> Any:
            return Soft(function(value.q)) if type(value) is Soft else function(value)

        requests = {
            key: request._replace(
                metric_options={name: convert(x) for name, x in request.metric_options.items()},
                shared_options={name: convert(x) for name, x in request.shared_options.items()},
            )
            for key, request in self.requests.items()
        }
        return _Call(requests, convert(self.X), convert(self.y_pred), convert(self.y_true))

    def make_cache_key(self) -> tuple[tuple[Hashable, ...], list[Array]] | None:
        """Return a key for the settings and all but the values of the tensors, and the distinct tensors.

        Return None if an argument is neither a constant nor a CUDA tensor that a graph can take as input.
        """
        from ..backends.cuda_graphs import describe_tensor

        values = [self.X, self.y_pred, self.y_true]
        for key, request in self.requests.items():
            values += key, request.metric.name, request.prefers_y_true
            values += request.shared_options.values()
            values += request.metric_options.values()
        parts: list[Any] = [current.get()]
        tensors: list[Array] = []
        indices: dict[int, int] = {}
        for value in values:
            if value is None or type(value) in (str, bool):
                parts.append(value)
            elif description := describe_tensor(x := value.q if type(value) is Soft else value):
                if (index := indices.setdefault(id(x), len(tensors))) == len(tensors):
                    tensors.append(x)
                parts.append((type(value), index, description))
            elif isinstance(value, Number):
                parts.append((type(value), value))
            else:
                return None
        return tuple(parts), tensors


class _Placeholder(NamedTuple):
    """Stands for a tensor, so that a stored call keeps none alive."""

    input_index: int


def _score_without_sync(
    template: _Call, counts_by_group: dict[int, LabelCounts], settings: Settings, *tensors: Array
) -> list[Array]:
    """Return the scores of `template` on `tensors`, then whether `counts_by_group` held, if there are any."""
    call = template.map_arguments(lambda x: tensors[x.input_index] if type(x) is _Placeholder else x)
    with config(**settings._asdict()):  # a backward pass may run on another thread
        if not counts_by_group:
            return list(score_requests(*call).values())
        groups = group_requests(*call)
        scores, is_regular = score_with_label_counts(groups, counts_by_group, make_context, compute_score)
        return [*(scores[key] for key in call.requests), is_regular]


def _is_sync_free(group: RequestGroup) -> bool:
    """Return whether `group` needs no sync. Stacks of matrices are left out: torch may use MAGMA for them."""
    inputs, plan = group.inputs, group.plan
    has_matrix_stacks = cluster_factors.is_in(plan) or (inputs.batch_dims and plan.uses_matmul)
    if has_matrix_stacks or inputs.contingency is not None or (inputs.batch_dims and plan.syncs):
        return False
    return should_avoid_sync(inputs := inputs.validate()) and can_avoid_sync(plan, inputs)


@dataclass
class _Entry:
    """The state of one key."""

    calls_before_capture: int
    remaining_calls: float
    function: "GraphedFunction | None" = None
    last_use: float = 0.0

    def postpone_capture(self) -> None:
        self.calls_before_capture = min(2 * self.calls_before_capture, _MAX_CALLS_BEFORE_CAPTURE)
        self.function, self.remaining_calls = None, self.calls_before_capture


_entries: dict[Hashable, _Entry] = {}


def _add_entry(key: Hashable) -> _Entry:
    if len(_entries) >= _MAX_ENTRY_COUNT:
        for old_key, entry in list(_entries.items()):
            if not entry.function:
                _entries.pop(old_key, None)
    return _entries.setdefault(key, _Entry(_MIN_CALLS_BEFORE_CAPTURE, _MIN_CALLS_BEFORE_CAPTURE))


def _evict_idle_graphs() -> bool:
    """Drop the graphs that were unused for `_MIN_IDLE_SECONDS`, and return whether any was dropped."""
    deadline = time.monotonic() - _MIN_IDLE_SECONDS
    idle_entries = [
        entry for entry in list(_entries.values()) if entry.function and entry.last_use < deadline
    ]
    for entry in idle_entries:
        entry.postpone_capture()
    return bool(idle_entries)


def _capture_call(entry: _Entry, call: _Call, tensors: list[Array], scores: list[Array]) -> None:
    """Give `entry` a graph of `call`, which has just returned `scores`, or set when to try again."""
    from ..backends.cuda_graphs import can_capture
    from ..backends.graphed_function import capture_function

    entry.postpone_capture()
    settings = current.get()
    differentiable_count = sum(get_backend(score).is_differentiable for score in scores)
    if differentiable_count > _MAX_DIFFERENTIABLE_SCORES or not can_capture(settings):
        return
    groups = group_requests(*call)
    counts_by_group = infer_label_counts(groups)
    if len(counts_by_group) < len(groups) and not all(map(_is_sync_free, groups)):
        return
    placeholders = {id(x): _Placeholder(i) for i, x in enumerate(tensors)}
    template = call.map_arguments(lambda x: placeholders.get(id(x), x))
    function = partial(_score_without_sync, template, counts_by_group, settings)

    def capture_within_limits() -> "GraphedFunction | None":
        has_capacity = sum(bool(x.function) for x in list(_entries.values())) < _MAX_FUNCTION_COUNT
        return capture_function(function, tensors, scores, settings) if has_capacity else None

    graphed = capture_within_limits() or (capture_within_limits() if _evict_idle_graphs() else None)
    entry.function, entry.last_use = graphed, time.monotonic()


def _replay_or_score(call: _Call, score_eagerly: Callable[[], list[Array]]) -> list[Array]:
    from ..backends.cuda_graphs import LOCK, can_replay

    if not (key_and_tensors := call.make_cache_key()):
        return score_eagerly()
    key, tensors = key_and_tensors
    if not can_replay(tensors):
        return score_eagerly()
    entry = _entries.get(key) or _add_entry(key)
    if function := entry.function:
        entry.last_use = time.monotonic()
        if (scores := function.replay(tensors)) is not None:
            return scores
        entry.postpone_capture()
    scores = score_eagerly()  # only a call that raised no error counts
    entry.remaining_calls -= 1
    if entry.remaining_calls <= 0:
        try:
            call_with_lock(LOCK, _capture_call, entry, call, tensors, scores)
        except (MemoryError, RuntimeError):  # the call is too large, or has a sync that its plan doesn't show
            entry.remaining_calls = math.inf
    return scores


def _may_replay(X: Any, y_pred: Any) -> bool:
    if is_compiling() or current.get().cuda_graphs == "never":
        return False
    primary = y_pred if X is None else X
    return is_cuda_tensor(primary.q if type(primary) is Soft else primary)


def score_request_with_replay(request: Request, X: Any, y_pred: Any, y_true: Any) -> Array:
    """Return `score_request`, from a graph if there is one."""
    if not _may_replay(X, y_pred):
        return score_request(request, X, y_pred, y_true)
    call = _Call({"": request}, X, y_pred, y_true)
    return _replay_or_score(call, lambda: [score_request(request, X, y_pred, y_true)])[0]


def score_requests_with_replay(
    requests: Mapping[str, Request], X: Any, y_pred: Any, y_true: Any
) -> dict[str, Array]:
    """Return `score_requests`, from a graph if there is one."""
    if not _may_replay(X, y_pred):
        return score_requests(requests, X, y_pred, y_true)
    call = _Call(requests, X, y_pred, y_true)
    return dict(zip(requests, _replay_or_score(call, lambda: [*score_requests(*call).values()]), strict=True))
