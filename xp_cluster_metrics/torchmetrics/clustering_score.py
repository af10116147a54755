"""Any metric of this library by name, as a `torchmetrics.Metric` or a `MetricCollection`."""

import math
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, cast

import torch
import torchmetrics

from .._support.optional_imports import require_extra
from ..accumulator import Accumulator
from ..data.sharding.shared_reference import load_with_shared_reference
from ..data.sharding.torch_distributed import all_gather_results, load_replicated_rows
from ..engine.requests import is_positional_pair, make_positional_pair_error, make_requests
from ..options import CLASS_DEFAULTS, SHARED_DEFAULTS, MetricChoice, Reference
from ..registry import METRICS, parse_name_options
from ..streaming.codebook_totals import accepts_centroids
from .accumulator_metric import AccumulatorMetric, make_dist_sync_fn_error
from .forward_step import ForwardStep

_METRIC_KEYWORDS = (
    "compute_with_cache",
    "dist_sync_on_step",
    "distributed_available_fn",
    "process_group",
    "sync_on_compute",
)
_STATE_KEYWORDS = ("keep_rows", "batch_reduction")  # those of `Accumulator` that `evaluate` doesn't accept


def _has_metric_reading_X(metrics: MetricChoice) -> bool:
    names = [metrics] if isinstance(metrics, str) else metrics
    return any("X" in METRICS[name].inputs for name in names)


def _reject_positional_pair[F: Callable[..., None]](update: F) -> F:
    """Make `update` raise for a positional `(X, y_pred)` without y_true if no metric reads X."""

    @wraps(update)  # `MetricCollection` filters keywords by the signature
    def wrapper(self: "ClusteringScore", *args: Any, **kwargs: Any) -> None:
        if is_positional_pair(args, kwargs) and not (
            self._collection_reads_X or _has_metric_reading_X(self.metrics)
        ):
            raise make_positional_pair_error()
        update(self, *args, **kwargs)

    return cast(F, wrapper)


class ClusteringScore(AccumulatorMetric):
    """Exact epoch-level clustering metrics, without storing the embeddings.

    Args:
        metrics: one name, for a scalar that `self.log` accepts; or several, as for `evaluate`, for a dict.
            To log several with `self.log_dict`, use `score_collection`.
        **options: those of `torchmetrics.Metric` about syncing and caching, and those of `Accumulator`.
            Among them, `ignore_index` drops the samples with that true label. `batch_dims=0` pools labels of
            any shape; `batch_dims=1` scores each item of a batch separately, and both `forward` and
            `compute` then give the mean over the items that have a score. With `batch_reduction="none"`
            they give a score per item instead.

    Batches are `(X, y_pred, y_true)`. If no metric reads X, pass the labels by keyword:
    `score(y_pred=..., y_true=...)`.
    """

    is_differentiable = False
    _collection_reads_X = False
    _are_groups_for_other_members = False
    _are_centroids_for_other_members = False
    _forward_step: ForwardStep | None = None

    def __init__(self, metrics: MetricChoice, **options: Any) -> None:
        if options.pop("compute_on_cpu", False):
            raise ValueError("compute_on_cpu has no effect here. To move the state off the GPU, call .cpu().")
        if options.pop("dist_sync_fn", None) is not None:
            raise make_dist_sync_fn_error()
        # With a cached result, a rank without updates would skip the collective that the others block on.
        metric_keywords = {"compute_with_cache": False} | {
            name: options.pop(name) for name in _METRIC_KEYWORDS if name in options
        }
        metrics = metrics if isinstance(metrics, (str, dict)) else list(metrics)
        super().__init__(Accumulator(metrics, **options), **metric_keywords)
        self.metrics, self.single = metrics, metrics if isinstance(metrics, str) else None
        self.options = {name: value for name, value in options.items() if name not in _STATE_KEYWORDS}
        self.options |= {
            name: getattr(self.accumulator, name) for name in options.keys() & {"n_clusters", "n_classes"}
        }
        if self.single:
            declaration = METRICS[self.single]
            lower, upper = (bound if math.isfinite(bound) else None for bound in declaration.bounds)
            self.__dict__.update(  # `Metric.__setattr__` treats these as constants
                higher_is_better={"higher": True, "lower": False, None: None}[declaration.better],
                plot_lower_bound=lower,
                plot_upper_bound=upper,
            )

    @_reject_positional_pair
    def update(
        self,
        X: Any = None,
        y_pred: Any = None,
        y_true: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        centroids: Any = None,
    ) -> None:
        """Add a batch. `groups` is the option of the neighbor metrics, and `centroids` of MSEI and SSEI."""
        self._validate_not_synced()
        destination = self._forward_step or self.accumulator
        groups = None if self._are_groups_for_other_members else groups
        centroids = None if self._are_centroids_for_other_members else centroids
        destination.update(
            X=X, y_pred=y_pred, y_true=y_true, sample_weight=sample_weight, groups=groups, centroids=centroids
        )

    def get_cluster_sizes(self) -> torch.Tensor:
        """Return `Accumulator.get_cluster_sizes` of this rank, or of all ranks inside `sync_context()`."""
        sizes = self.accumulator.get_cluster_sizes()
        return sizes if torch.is_tensor(sizes) else torch.as_tensor(sizes, device=self.device)

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """Bypass the cache of `compute_with_cache` for a call with arguments, which it would ignore."""
        cached_compute = super()._wrap_compute(compute)

        @wraps(cached_compute)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not (args or kwargs):
                return cached_compute()
            self._computed = None
            try:
                return cached_compute(*args, **kwargs)
            finally:
                self._computed = None

        return wrapper

    def compute(self, *, reference: Reference | None = None) -> Any:
        """Return the score of all samples so far, or a dict of scores for several metrics.

        `reference` is the gallery of the neighbor metrics in this call, in place of the constructor's.
        """
        step = self._forward_step
        scores = {
            key: score if torch.is_tensor(score) else torch.as_tensor(score, device=self.device)
            for key, score in (step.compute() if step else self._compute_epoch(reference)).items()
        }
        return scores[self.single] if self.single else scores

    def _compute_epoch(self, reference: Reference | None) -> dict[str, Any]:
        """Score the accumulator. If `compute` synced it, each rank searches for a part of the queries."""
        if not (self._is_synced and self._to_sync and self.accumulator._has_neighbor_metric):
            return self.accumulator.compute(reference=reference)
        load_data = partial(load_with_shared_reference, load_replicated_rows, self.process_group)
        return self.accumulator._compute(reference, load_data)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call `update` once, and return the score of that batch alone, which is NaN if it is empty."""
        step = ForwardStep(
            self.accumulator,
            self.metrics,
            self.options,
            is_differentiable=self.is_differentiable,
            syncs_ranks=self.dist_sync_on_step and self.distributed_available_fn(),
            group=self.process_group,
        )
        update = partial(self.update, *args, **kwargs)
        try:
            self._forward_step, self._enable_grad = step, self.is_differentiable and torch.is_grad_enabled()
            if step.syncs_ranks:
                all_gather_results(step.group, update)  # invalid input on one rank raises on all
            else:
                update()
            with torch.set_grad_enabled(self._enable_grad):
                self._forward_cache = type(self).compute(self)  # `self.compute` would sync and cache
        finally:
            self._forward_step, self._enable_grad = None, False
        return self._forward_cache

    def plot(self, val: Any = None, ax: Any = None) -> tuple[Any, Any]:
        """Plot a result or a list of results, by default that of `compute`. Returns the figure and axes."""
        with require_extra("plot", "Plotting"):
            import matplotlib  # noqa: F401

        figure, ax = self._plot(val, ax)
        if type(self) is ClusteringScore:
            ax.set_ylabel(self.single or "score")
        return ax.figure if figure is None else figure, ax


def score_collection(
    metrics: MetricChoice, *, prefix: str | None = None, postfix: str | None = None, **options: Any
) -> torchmetrics.MetricCollection:
    """Return a `MetricCollection` with one `ClusteringScore` per metric, for Lightning's `log_dict`.

    A collection names the members of a list by their class, so a list can hold only one `ClusteringScore`.
    It can hold this collection beside other metrics. Each member has its own state, whereas one
    `ClusteringScore` of several metrics shares the work, and any stored rows, between them.

    Args:
        metrics: as for `evaluate`. The results have these names.
        prefix, postfix: added to each name, such as "val/".
        **options: those of `ClusteringScore`, passed to every metric that accepts them.

    >>> scores = score_collection(["ARI", "NMI"], prefix="val/")
    >>> scores.update(y_pred=torch.tensor([0, 0, 1, 2]), y_true=torch.tensor([0, 0, 1, 1]))
    >>> {name: round(float(score), 3) for name, score in scores.compute().items()}
    {'val/ARI': 0.571, 'val/NMI': 0.8}
    """
    common_keywords = {*_METRIC_KEYWORDS, "compute_on_cpu", "dist_sync_fn", *_STATE_KEYWORDS}
    metric_options = {name: value for name, value in options.items() if name not in common_keywords}
    requests, members = make_requests(metrics, metric_options), {}
    neighbor_keys = [key for key, request in requests.items() if request.metric.family == "neighbour"]
    codebook_keys = [key for key, request in requests.items() if accepts_centroids(request)]
    for key, request in requests.items():
        accepted_keywords = {
            *common_keywords,
            *CLASS_DEFAULTS,
            *request.metric.options,
            *SHARED_DEFAULTS[request.metric.family],
        }
        accepted_keywords -= parse_name_options(key).keys()
        shared_options = {name: value for name, value in options.items() if name in accepted_keywords}
        member_options = metrics[key] if isinstance(metrics, Mapping) else None
        members[key] = ClusteringScore(key, **{**shared_options, **(member_options or {})})
        members[key]._collection_reads_X = _has_metric_reading_X(requests.keys())
        members[key]._are_groups_for_other_members = bool(neighbor_keys) and key not in neighbor_keys
        members[key]._are_centroids_for_other_members = bool(codebook_keys) and key not in codebook_keys
    return torchmetrics.MetricCollection(members, prefix=prefix, postfix=postfix)
