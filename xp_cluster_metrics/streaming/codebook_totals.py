"""The error against `centroids` in an accumulator. Each batch is scored against its own codebook."""

import math
from collections.abc import Mapping
from typing import Any, cast

from ..backends.arrays import Array
from ..backends.operations.codebook import make_codebook_errors
from ..data.codebook import Codebook, as_centroid_array
from ..data.inputs import Inputs
from ..data.preparation import prepare_partition
from ..engine.execution import compute_score
from ..engine.requests import Request
from ..statistics.centroid.codebook_errors import codebook_errors
from ..statistics.centroid.codebook_search import find_nearest_centroids
from ..statistics.context import Context
from ..statistics.statistic import make_plan
from .state import AccumulatorState

_PLAN = make_plan([codebook_errors])


def accepts_centroids(request: Request) -> bool:
    return "centroids" in request.metric.options


def validate_centroid_usage(requests: Mapping[str, Request], y_pred: Any, y_true: Any) -> None:
    """Raise unless `requests` can score a batch that has `centroids`."""
    if not any(map(accepts_centroids, requests.values())):
        raise TypeError(f"centroids is an option of MSEI and SSEI, but {list(requests)} has neither.")
    other_keys = [
        key
        for key, x in requests.items()
        if not (
            accepts_centroids(x)
            or x.metric.family == "label_free"
            or (x.prefers_y_true and y_true is not None)
        )
    ]
    if y_pred is None and other_keys:
        raise ValueError(
            f"y_pred is None, but needed for {', '.join(other_keys)}. Only MSEI and SSEI use the nearest "
            "centroids."
        )


def set_centroids(requests: Mapping[str, Request], centroids: Any) -> dict[str, Request]:
    """Return `requests`, with `centroids` as the option of those that accept it."""
    return {
        key: request._replace(metric_options={**request.metric_options, "centroids": centroids}, plan=_PLAN)
        if centroids is not None and accepts_centroids(request)
        else request
        for key, request in requests.items()
    }


def count_centroids(centroids: Any) -> int:
    """Return K for a `centroids` argument, or 0 if it is None."""
    return 0 if centroids is None else int(as_centroid_array(centroids).shape[-2])


def assign_nearest_labels(inputs: Inputs) -> Inputs:
    """Return validated `inputs` with the nearest centroid of each row in place of the placeholder labels."""
    unfiltered_inputs = inputs._replace(y_true=None, ignore_index=None, sample_weight=None)
    partition = prepare_partition(unfiltered_inputs, gradient=False)
    with partition.backend.enter_compute_context():
        labels = find_nearest_centroids(partition, cast(Codebook, partition.codebook).centroids)
    return inputs._replace(y_pred=labels, assigns_nearest=False)


def add_codebook_totals(state: AccumulatorState, inputs: Inputs) -> AccumulatorState:
    """Return the `state` of a batch with the totals of its validated `inputs` against their centroids."""
    inputs = inputs._replace(y_true=None) if inputs.ignore_index is None else inputs
    partition = prepare_partition(inputs, requires_sync=state.data.backend.can_sync, gradient=False)
    backend, xp = partition.backend, partition.backend.xp
    with backend.enter_compute_context():
        if partition.n_rows:
            context = Context(partition, _PLAN)
            errors = codebook_errors(context)
            totals = xp.stack([errors.squared_error, errors.total_weight])
            if (is_valid := context.get_validity()) is not None:
                totals = xp.where(is_valid, totals, math.nan)
            if partition.has_scored_rows is not None:
                totals = xp.where(partition.has_scored_rows, totals, 0.0)
        else:
            totals = backend.zeros(2)
    return state._replace(codebook_size=count_centroids(inputs.centroids), codebook_totals=totals)


def score_codebook_totals(state: AccumulatorState, requests: Mapping[str, Request]) -> dict[str, Array]:
    """Return the scores of the `requests` that accept centroids, if the batches of `state` had them."""
    if state.codebook_totals is None:
        return {}
    data, backend = state.data, state.data.backend
    with backend.enter_compute_context():
        errors = make_codebook_errors(backend, *backend.xp.unstack(backend.copy(state.codebook_totals)))
        if not backend.can_sync:
            data = data.replace(has_scored_rows=errors.total_weight != 0)
        elif not bool(errors.total_weight != 0):
            data = data.replace(n_rows=0)
    context = Context(data, _PLAN, {codebook_errors.make_key(): errors})
    # A formula tests only whether its `centroids` option is None, so the totals replace the codebooks.
    requests = set_centroids(requests, errors)
    return {key: compute_score(x, context) for key, x in requests.items() if accepts_centroids(x)}
