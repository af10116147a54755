"""Scores over the rows of all ranks of a `torch.distributed` group.

Every rank must make the same calls in the same order. All get the same result, or raise the same error.
"""

import copy
from collections.abc import Mapping
from functools import reduce
from typing import Any, Unpack

from .accumulator import Accumulator
from .backends import get_backend
from .backends.arrays import Array, detach
from .data.data import Data
from .data.inputs import Inputs
from .data.sharding.differentiable_gather import all_gather_with_gradient, gather_samples
from .data.sharding.shared_reference import load_with_shared_reference
from .data.sharding.torch_distributed import RankData, all_gather_results
from .engine.execution import score_requests
from .engine.requests import group_requests, make_requests
from .evaluation import reject_positional_pair
from .options import EvaluateOptions, MetricChoice

__all__ = ["all_reduce", "evaluate"]


@reject_positional_pair
def evaluate(
    X: Any = None,
    y_pred: Any = None,
    y_true: Any = None,
    *,
    metrics: MetricChoice,
    group: Any = None,
    **options: Unpack[EvaluateOptions],
) -> dict[str, Array]:
    """Run `xp_cluster_metrics.evaluate` on the rows of all ranks, without gradients.

    Each rank passes its local rows. A rank with none passes X of shape (0, D) and empty labels. With
    `batch_dims` above 0, each rank scores its own batch items, and the scores are concatenated along the
    first axis in rank order. So are the per-query values of `average=None`.
    """
    return score_across_ranks(X, y_pred, y_true, metrics, options, group)


def score_across_ranks(
    X: Any,
    y_pred: Any,
    y_true: Any,
    metrics: MetricChoice,
    options: Mapping[str, Any],
    group: Any,
    *,
    keep_gradient: bool = False,
) -> dict[str, Array]:
    """Implement `evaluate`. With `keep_gradient`, the scores are differentiable in this rank's inputs.

    If any rank passes `keep_gradient`, the ranks exchange their samples instead of their statistics.
    """
    metric_requests = {}

    def describe_call() -> tuple[str, bool]:
        metric_requests.update(make_requests(metrics, options))
        metric_options = {
            key: (request.metric.name, {**request.metric_options, "random_state": None, "centroids": None})
            for key, request in metric_requests.items()
        }
        data_options = [
            (
                list(members),
                inputs.noise_label,
                inputs.ignore_index,
                inputs.batch_dims,
                [
                    value is None
                    for value in (inputs.y_true, inputs.groups, inputs.reference, inputs.centroids)
                ],
                inputs.y_pred is None,
            )
            for inputs, members in group_requests(metric_requests, X, y_pred, y_true)
        ]
        return repr([metric_options, data_options]), keep_gradient

    descriptions, gradient_flags = zip(*all_gather_results(group, describe_call), strict=True)
    if len(set(descriptions)) > 1:
        raise ValueError("The ranks asked for different metrics or options. All must make the same call.")
    batched_requests = {
        key: request for key, request in metric_requests.items() if request.shared_options["batch_dims"]
    }
    pooled_requests = {
        key: request for key, request in metric_requests.items() if key not in batched_requests
    }
    load_rows = gather_samples if any(gradient_flags) else RankData

    def load_data(inputs: Inputs) -> Data:
        if inputs.reference is None:
            return load_rows(group, inputs)
        return load_with_shared_reference(load_rows, group, inputs)

    scores = score_requests(pooled_requests, X, y_pred, y_true, load_data)
    if batched_requests:

        def score_local_items() -> dict[str, Array]:
            scores.update(score_requests(batched_requests, X, y_pred, y_true))
            return dict(scores)

        rank_scores = (all_gather_with_gradient if keep_gradient else all_gather_results)(
            group, score_local_items
        )
        for key in batched_requests:
            backend = get_backend(detach(scores[key]))
            with backend.enter_compute_context():
                scores[key] = backend.xp.concat([backend.asarray(part[key]) for part in rank_scores])
    return {key: scores[key] for key in metric_requests}


def all_reduce(accumulator: Accumulator, group: Any = None) -> Accumulator:
    """Return a new accumulator that merges those of all ranks. `accumulator` is not modified."""
    rank_accumulators = all_gather_results(
        group, lambda: copy.copy(accumulator).move_to_device_of(accumulator.clone_empty())
    )
    return (
        accumulator.clone_empty()
        .merge(reduce(Accumulator.merge, rank_accumulators))
        .move_to_device_of(accumulator)
    )
