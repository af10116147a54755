"""Computes scores from an accumulator's state: from its merged statistics, or from its kept rows."""

import math
from collections.abc import Mapping
from typing import Any

from ..backends import get_backend, select_compute_backend
from ..backends.arrays import Array
from ..engine.execution import DataLoader, compute_score, score_requests
from ..engine.requests import Request
from ..statistics.clusters import clusters
from ..statistics.context import Context, Plan
from ..statistics.contingency.table import table
from ..statistics.moments import moments
from ..statistics.statistic import combine_plans
from .codebook_totals import score_codebook_totals
from .kept_rows import KeptRows
from .state import AccumulatorState, attach_labels, compact_state, concatenate_kept_rows, move_state


def make_kept_row_requests(
    kept_rows: KeptRows, requests: Mapping[str, Request], noise_label: Any, ignore_index: Any
) -> dict[str, Request]:
    """Return `requests` with the shared options that are needed to score `kept_rows`."""
    # The ignored samples were removed from `kept_rows`, but a reference set may still have some.
    ignore_index = None if kept_rows.y_true is None else ignore_index
    options = {
        "noise_label": noise_label,
        "ignore_index": ignore_index,
        "sample_weight": kept_rows.weights,
        "groups": kept_rows.groups,
    }
    return {key: request.replace_shared_options(**options) for key, request in requests.items()}


def score_kept_rows(
    state: AccumulatorState,
    requests: Mapping[str, Request],
    noise_label: Any,
    ignore_index: Any,
    load_data: DataLoader | None,
) -> dict[str, Array]:
    """Return the scores of `requests` on the kept rows. They are NaN if every sample was ignored."""
    if not requests:
        return {}
    output = state.data.output_backend
    if not state.data.total_weight:
        return {key: output.to_result(output.full((), math.nan), output.float_dtype) for key in requests}
    kept_rows = concatenate_kept_rows(state)
    requests = make_kept_row_requests(kept_rows, requests, noise_label, ignore_index)
    scores = score_requests(requests, kept_rows.X, kept_rows.y_pred, kept_rows.y_true, load_data)
    return {key: output.to_result(score, output.float_dtype) for key, score in scores.items()}


def score_merged_statistics(
    state: AccumulatorState, requests: Mapping[str, Request], family: str, **options: Any
) -> dict[str, Array]:
    """Return the scores of the `requests` in `family`, with `options` overriding their shared options.

    The "external" family is scored from the contingency table, and the other families from the moments.
    """
    requests = {
        key: request.replace_shared_options(**options)
        for key, request in requests.items()
        if request.metric.family == family
    }
    if not requests:
        return {}
    if family == "centroid" and (scores := score_codebook_totals(state, requests)):
        other_requests = {key: request for key, request in requests.items() if key not in scores}
        return scores | score_merged_statistics(state._replace(codebook_totals=None), other_requests, family)
    plan, state_backend = combine_plans([request.plan for request in requests.values()]), state.data.backend
    with state_backend.enter_compute_context():
        example = state_backend.zeros(0)
    avoid_sync = not (plan.syncs or state_backend.can_sync)
    backend = select_compute_backend(get_backend(example, avoid_sync=avoid_sync), example, 0)
    state = attach_labels(state)
    state = state._replace(moments=None) if family == "external" else state._replace(tables=())
    state = compact_state(move_state(state, backend, state.data.output_backend))
    with backend.enter_compute_context():
        if family == "external" and state.not_ignored_weight is not None:
            total_weight = float(state.not_ignored_weight) if backend.can_sync else state.not_ignored_weight
            state = state._replace(data=state.data.replace(total_weight=total_weight))
        context = _make_context(state, plan)
        if backend.can_sync and not all(map(bool, context.validity)):
            return {key: context.to_result(backend.full((), math.nan)) for key in requests}
    return {key: compute_score(request, context) for key, request in requests.items()}


def _make_context(state: AccumulatorState, plan: Plan) -> Context:
    """Return a context without rows, whose cache holds the moments of `state`, or else its table."""
    backend, xp, data = state.data.backend, state.data.backend.xp, state.data
    cache_key = (moments if state.moments else table).make_key()
    statistic = state.moments or (state.tables and state.tables[0])
    if statistic and not backend.can_sync:
        data = data.replace(has_scored_rows=xp.any(statistic.counts > 0))
    elif not statistic or not bool(xp.any(statistic.counts > 0)):
        return Context(data.replace(n_rows=0), plan, {cache_key: None})
    elif state.moments:
        statistic = state.moments.select_clusters(backend, backend.flatnonzero(state.moments.counts > 0))
    context = Context(data, plan, {cache_key: statistic})
    if state.moments:
        clusters(context)  # marks the context invalid if a sync-free batch contained NaN
    return context
