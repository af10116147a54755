"""A table of per-cluster statistics, for finding poorly separated clusters."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ._support.formatting import format_number, format_table, make_frame
from .array_results import compute_scored_silhouettes, decode_codes, open_silhouette_context
from .backends.arrays import to_host
from .backends.selection import get_host_backend
from .data.labels import encode_labeling
from .data.validation import as_labels
from .options import Distance, Features, Labels
from .statistics.contingency.table import build_table
from .statistics.pairwise.distance_function import distance_setup
from .statistics.pairwise.row_sums import row_sums
from .statistics.pairwise.sample_weights import pairs_within, sample_weights


@dataclass(frozen=True, repr=False)
class ClusterReport:
    """The result of `cluster_report`. Printing it gives a table, and `report["size"]` a column by label."""

    labels: list[Any]
    columns: dict[str, list[Any]]

    def __getitem__(self, column: str) -> dict[Any, Any]:
        return dict(zip(self.labels, self.columns[column], strict=True))

    def to_frame(self) -> Any:
        """Return a pandas frame with a row per cluster."""
        return make_frame(self.labels, "cluster", self.columns)

    def __repr__(self) -> str:
        columns = {"cluster": self.labels, **self.columns}
        return format_table([(title, list(map(format_number, column))) for title, column in columns.items()])


def _compute_weighted_modes(
    codes: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each code that occurs, the value with the largest total weight, and that weight."""
    backend, shape = get_host_backend(), (int(codes.max()) + 1, int(values.max()) + 1)
    table = build_table(backend, codes, values, weights, shape).to_coo(backend)
    totals, codes, values = table.counts, table.classes, table.clusters
    order = np.lexsort([-totals, codes])
    mode_indices = order[np.diff(codes[order], prepend=-1) > 0]
    return values[mode_indices], totals[mode_indices]


def cluster_report(
    X: Features,
    y_pred: Labels,
    y_true: Labels = None,
    *,
    metric: Distance = "euclidean",
    noise_label: Any = None,
    sample_weight: Any = None,
    progress: bool = False,
) -> ClusterReport:
    """Describe each cluster, under its own label, from one sweep over the distances.

    The columns are `size`; `spread`, the mean distance between two of its rows; its mean `silhouette`; and
    `nearest`, the nearest other cluster for most of its rows. With `y_true` there are also its most frequent
    `class`, and `purity`, the fraction of its rows in that class.
    """
    options = {
        "metric": metric,
        "noise_label": noise_label,
        "sample_weight": sample_weight,
        "progress": progress,
    }
    request, context = open_silhouette_context(
        X, y_pred, options | {"finite_value": np.nan}, pairs_within, gradient=False
    )
    distance, cluster_labels = request.metric_options["metric"], context.data.cluster_labels
    scored_indices, row_count = context.data.get_scored_indices()
    classes = None
    if y_true is not None:
        classes = encode_labeling(get_host_backend(), as_labels(y_true, "y_true", row_count), "y_true")
    if not context.data.n_rows:
        titles = ["size", "spread", "silhouette", "nearest"] + ["class", "purity"] * (classes is not None)
        return ClusterReport([], {title: [] for title in titles})
    with context.backend.enter_compute_context():
        silhouettes = to_host(compute_scored_silhouettes(request, context))
        pair_counts = to_host(pairs_within(context))
        sums, samples = row_sums(context, distance), sample_weights(context)
        intra_cluster_sums, nearest_clusters = to_host(sums.intra_cluster), to_host(sums.nearest_cluster)
        codes, weights, counts = map(to_host, (samples.codes, samples.weights, samples.counts))
    distance_sums = np.bincount(codes, weights / counts.sum() * intra_cluster_sums)
    spread = distance_sums / np.where(pair_counts > 0, pair_counts, np.inf)
    columns = {
        "size": (counts if np.any(counts % 1) else counts.astype(np.int64)).tolist(),
        "spread": (spread * distance_setup(context, distance).output_scale).tolist(),
        "silhouette": (np.bincount(codes, weights * silhouettes) / counts).tolist(),
        "nearest": [None],
    }
    if len(counts) > 1:
        nearest_codes, _ = _compute_weighted_modes(codes, nearest_clusters, weights)
        columns["nearest"] = decode_codes(cluster_labels, nearest_codes)
    if classes is not None:
        class_codes, totals = _compute_weighted_modes(codes, classes.codes[to_host(scored_indices)], weights)
        columns |= {
            "class": decode_codes(classes.distinct_labels, class_codes),
            "purity": (totals / counts).tolist(),
        }
    return ClusterReport(decode_codes(cluster_labels, np.arange(len(counts))), columns)
