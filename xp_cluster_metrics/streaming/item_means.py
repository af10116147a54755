"""The state of an accumulator with `batch_dims >= 1`: per metric, the sum and count of the items' scores."""

import math
from collections.abc import Mapping
from typing import Any

from ..backends import Backend
from ..backends.arrays import Array
from ..data.data import Data
from ..engine.execution import score_batch
from ..engine.requests import Request, group_requests
from ..errors import UndefinedMetricWarning, combine_warnings, warn
from .codebook_totals import count_centroids, set_centroids
from .state import AccumulatorState


def make_item_state(backend: Backend, item_totals: Array) -> AccumulatorState:
    valid = None if backend.can_sync else backend.full((), True, backend.xp.bool)
    data = Data(backend=backend, output_backend=backend, n_rows=0, n_clusters=0, is_valid=valid)
    return AccumulatorState(data, item_totals=item_totals)


def summarize_item_scores(
    requests: Mapping[str, Request], X: Any, y_pred: Any, y_true: Any, centroids: Any
) -> AccumulatorState:
    """Score each item of a batch, and return a state that holds the totals of those scores."""
    requests = {
        key: _set_nan_fallback(request) for key, request in set_centroids(requests, centroids).items()
    }
    with combine_warnings():
        groups = group_requests(requests, X, y_pred, y_true)
        results = [score_batch(group, gradient=False) for group in groups]
    backend, totals = results[-1].output_backend, {}
    xp = backend.xp
    with backend.enter_compute_context():
        for scores_by_key, validity, has_samples, _ in results:
            for key, scores in scores_by_key.items():
                scores = backend.asarray(scores, backend.float_dtype)
                is_defined = ~xp.isnan(scores)
                is_undefined = backend.asarray(has_samples) & ~is_defined
                score_sum = xp.sum(xp.where(is_defined, scores, 0.0))
                if validity[key] is not None:  # invalid input makes the sum NaN, instead of being skipped
                    score_sum = xp.where(xp.all(backend.asarray(validity[key])), score_sum, xp.nan)
                counts = (xp.sum(backend.astype(mask)) for mask in (is_defined, is_undefined))
                totals[key] = xp.stack([score_sum, *counts])
        state = make_item_state(backend, xp.stack([totals[key] for key in requests]))
    return state._replace(codebook_size=count_centroids(centroids))


def _set_nan_fallback(request: Request) -> Request:
    """Return a request that scores an undefined item as NaN, unless the caller set `finite_value`."""
    if request.shared_options["finite_value"] is None:
        return request.replace_shared_options(finite_value=math.nan)
    return request


def compute_item_means(state: AccumulatorState, requests: Mapping[str, Request]) -> dict[str, Array]:
    """Return each metric's mean over its defined items, or its fallback if all the items are undefined."""
    output, scores = state.data.output_backend, {}
    xp = output.xp
    with output.enter_compute_context(), combine_warnings():
        totals_per_metric = xp.unstack(output.asarray(state.item_totals, output.float_dtype))
        for (key, request), totals in zip(requests.items(), totals_per_metric, strict=True):
            score_sum, defined_count, undefined_count = xp.unstack(totals)
            fallback = math.nan
            if request.shared_options["finite_value"] is None and request.shared_options["force_finite"]:
                fallback = math.nan if request.metric.fallback is None else request.metric.fallback
                if output.can_sync and bool(undefined_count > 0):
                    _warn_of_undefined_items(key, int(undefined_count), int(defined_count), fallback)
            mean = score_sum / output.replace_zeros_with_one(defined_count)
            mean = output.clip(mean, -output.max_float, output.max_float)
            if not request.shared_options["force_finite"]:
                mean = xp.where(xp.isinf(score_sum), score_sum, mean)
            has_fallback = (undefined_count > 0) & ~xp.isnan(score_sum)
            replacement = xp.where(has_fallback, output.full((), fallback), xp.nan)
            scores[key] = output.to_result(xp.where(defined_count > 0, mean, replacement), output.float_dtype)
    return scores


def _warn_of_undefined_items(key: str, undefined_count: int, defined_count: int, fallback: float) -> None:
    outcome = "The mean leaves them out" if defined_count else f"Returning {fallback:g}"
    warn(
        f"{key} is undefined for {undefined_count} of {undefined_count + defined_count} items. {outcome}; "
        "pass finite_value to give them a score.",
        UndefinedMetricWarning,
    )
