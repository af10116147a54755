"""One call of `forward`: add a batch to the accumulator, and score that batch alone."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from .. import distributed
from ..accumulator import Accumulator
from ..engine.replay import score_requests_with_replay
from ..engine.requests import make_requests
from ..errors import NoRowsError
from ..options import MetricChoice


class ForwardStep:
    """Replaces the accumulator in `update` and `compute` during `forward`.

    Args:
        accumulator: receives the batch.
        metrics, options: those of the accumulator, as for `evaluate`.
        is_differentiable: whether any rank may need a gradient.
        syncs_ranks: whether the batches of all ranks of `group` are scored together.
    """

    def __init__(
        self,
        accumulator: Accumulator,
        metrics: MetricChoice,
        options: Mapping[str, Any],
        *,
        is_differentiable: bool,
        syncs_ranks: bool,
        group: Any,
    ) -> None:
        self.accumulator, self.metrics, self.options = accumulator, metrics, options
        self.is_differentiable, self.syncs_ranks, self.group = is_differentiable, syncs_ranks, group
        self.inputs: tuple[Any, Any, Any] | None = None
        self.sample_weight = self.groups = self.centroids = None
        self.has_streams = accumulator.batch_reduction == "none"
        # `evaluate` neither averages the items nor pools an item over the ranks, so an accumulator does that.
        needs_accumulator = accumulator.batch_dims and (syncs_ranks or not self.has_streams)
        self.step_accumulator = accumulator.clone_empty() if needs_accumulator else None

    def update(
        self, *, X: Any, y_pred: Any, y_true: Any, sample_weight: Any, groups: Any, centroids: Any
    ) -> None:
        if self.inputs is not None:
            raise RuntimeError("forward scores one batch, but the subclass's update added a second one.")
        if self.has_streams and self.syncs_ranks and self.is_differentiable:
            raise ValueError("With batch_reduction='none', dist_sync_on_step can't be differentiable.")
        destination = self.step_accumulator or self.accumulator
        destination.update(
            X=X, y_pred=y_pred, y_true=y_true, sample_weight=sample_weight, groups=groups, centroids=centroids
        )
        if self.step_accumulator:
            self.accumulator.merge(self.step_accumulator)
        self.centroids = centroids
        self.inputs, self.sample_weight, self.groups = (X, y_pred, y_true), sample_weight, groups

    def compute(self) -> dict[str, Any]:
        """Return the scores of the batch, which are NaN if it has no samples."""
        try:
            if self.step_accumulator:
                return self._score_step_accumulator(self.step_accumulator)
            return self._score_batch(self.options)
        except NoRowsError:
            return dict.fromkeys(make_requests(self.metrics, self.options), math.nan)

    def _score_batch(self, options: Mapping[str, Any]) -> dict[str, Any]:
        options = {**options, "sample_weight": self.sample_weight}
        if self.groups is not None:
            options["groups"] = self.groups
        if self.centroids is not None:
            options["centroids"] = self.centroids
        X, y_pred, y_true = self.inputs or (None, None, None)
        if self.syncs_ranks:
            return distributed.score_across_ranks(
                X, y_pred, y_true, self.metrics, options, self.group, keep_gradient=self._requires_gradient()
            )
        if self.inputs is None:
            raise NoRowsError("The subclass's update added no batch.")
        return score_requests_with_replay(make_requests(self.metrics, options), X, y_pred, y_true)

    def _requires_gradient(self) -> bool:
        arrays = (getattr(value, "q", value) for value in self.inputs or ())  # `Soft` holds its tensor as `q`
        tensors = filter(torch.is_tensor, (*arrays, self.centroids))
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    def _score_step_accumulator(self, accumulator: Accumulator) -> dict[str, Any]:
        """Return the scores of `accumulator`. A mean over the defined items gets its gradient attached."""
        if self.syncs_ranks:
            accumulator = distributed.all_reduce(accumulator, self.group)
        results = accumulator.compute()
        if self.is_differentiable and (self.syncs_ranks or self._requires_gradient()):
            fallback = self.options.get("finite_value")
            options = {**self.options, "finite_value": math.nan if fallback is None else fallback}
            for key, scores in self._score_batch(options).items():
                if torch.is_tensor(scores):
                    mean = scores.nansum() / (~scores.isnan()).sum().clamp(min=1)
                    results[key] = results[key] + (mean - mean.detach()).nan_to_num()
        return results
