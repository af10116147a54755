"""The configuration of an accumulator, which determines what its state holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..settings import exceeds_working_memory
from ..statistics.context import Plan
from ..statistics.contingency.table import table
from ..statistics.moments import cluster_factors, moments

SETTING_NAMES = ("n_clusters", "n_classes", "noise_label", "ignore_index", "batch_dims")
"""The parameters of `Accumulator` that apply to all its metrics. Each is also an attribute."""


class DenseSizes(NamedTuple):
    """The numbers of labels, if labels are used directly as codes. None if a `LabelIndex` assigns codes."""

    n_clusters: int | None = None
    n_classes: int | None = None


class StateSchema(NamedTuple):
    """The parts that an accumulator's state must hold, and the settings that their shapes depend on."""

    plan: Plan
    keeps_rows: bool
    n_clusters: int | None
    n_classes: int | None
    noise_label: Any
    ignore_index: Any
    item_metric_count: int
    """The number of metrics that are averaged over batch items. It is 0 unless `batch_dims >= 1`."""
    has_retrieval: bool
    """Whether there is a retrieval metric, which scores `y_true` if the batches have one."""
    has_streams: bool = False
    """Whether the state holds a pooled state per batch item, for `batch_reduction="none"`."""

    @property
    def has_static_sizes(self) -> bool:
        """Whether the shapes in the state are known in advance, so that an update needs no host sync."""
        return bool(self.n_clusters and self.n_classes and not self.keeps_rows)

    def select_dense_sizes(self, n_features: int, on_cpu: bool) -> DenseSizes:
        """Return the declared sizes, unless a row per declared cluster would exceed the working memory."""
        if not self.plan.statistics:
            return DenseSizes()
        elements_per_cluster = (
            (self.n_classes or 1) * table.is_in(self.plan)
            + 2 * n_features * moments.is_in(self.plan)
            + n_features**2 * cluster_factors.is_in(self.plan)
        )
        if exceeds_working_memory((self.n_clusters or 1) * elements_per_cluster, on_cpu=on_cpu):
            return DenseSizes(n_classes=1 if self.n_classes == 1 else None)
        return DenseSizes(self.n_clusters, self.n_classes)


def make_constructor_arguments(requests: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments that construct an accumulator with these `requests` and `attributes`."""
    metrics = {key: {**request.metric_options, **request.shared_options} for key, request in requests.items()}
    settings = {name: attributes.get(name) for name in SETTING_NAMES}
    batch_reduction = attributes.get("batch_reduction", "mean")
    return {"metrics": metrics, "keep_rows": True, "batch_reduction": batch_reduction, **settings}
