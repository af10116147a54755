"""Plots of a clustering. Each takes arrays of any backend and an optional `ax`, and returns the axes."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Unpack

import numpy as np

from ._support.optional_imports import require_extra
from .array_results import (
    compute_scored_silhouettes,
    decode_codes,
    open_array_context,
    open_silhouette_context,
)
from .backends.arrays import to_host
from .errors import UndefinedMetricError
from .options import DataOptions
from .plot_ticks import CHARACTER_WIDTH, LINE_HEIGHT, SMALL_FONT_SIZE, set_tick_labels, truncate_label
from .registry import METRICS
from .statistics.contingency.matching import host_table, match_labels
from .statistics.pairwise.sample_weights import sample_weights

with require_extra("plot", "Plotting"):
    import matplotlib.pyplot as plt
    from matplotlib.collections import PolyCollection
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

__all__ = ["contingency", "silhouette", "sweep"]

_MAX_LABEL_COUNT = 100  # a new figure grows to fit up to this many labels per axis
_PROFILE_POINTS = 4000  # per silhouette plot; more than its height in pixels
_MAX_IMAGE_SIZE = 300  # entries per axis of the contingency image


def _require_rows(row_count: int) -> None:
    if not row_count:
        raise UndefinedMetricError(
            "There is nothing to plot: every row is noise (y_pred equals noise_label)."
        )


def _get_or_create_axes(ax: Any, figure_size: tuple[float, float]) -> Any:
    return plt.subplots(figsize=figure_size, layout="constrained")[1] if ax is None else ax


def _compute_axis_inches(labels: Sequence[Any]) -> float:
    """Return the length of an axis that fits every label, or 0 if there are too many to show them all."""
    return 1.1 * len(labels) * LINE_HEIGHT * SMALL_FONT_SIZE / 72 if len(labels) <= _MAX_LABEL_COUNT else 0


def _compute_margin_inches(labels: Sequence[Any]) -> float:
    """Return the margin beside an axis that fits the longest label."""
    return max(len(truncate_label(label)) for label in labels) * CHARACTER_WIDTH * SMALL_FONT_SIZE / 72


def silhouette(X: Any, y_pred: Any, *, ax: Any = None, **options: Any) -> Any:
    """Plot each cluster's sorted silhouettes, in a band whose height is proportional to the cluster's size.

    Args:
        **options: those of `silhouette_samples`.
    """
    request, context = open_silhouette_context(X, y_pred, {"force_finite": False, **options}, gradient=False)
    _require_rows(context.data.n_rows)
    with context.backend.enter_compute_context():
        silhouettes = to_host(compute_scored_silhouettes(request, context))
        samples = sample_weights(context)
        codes, weights, counts = map(to_host, (samples.codes, samples.weights, samples.counts))
    order = np.lexsort([-silhouettes, codes])
    used_codes = np.flatnonzero(counts)
    n_clusters, cluster_weights, total_weight = len(used_codes), counts[used_codes], counts.sum()
    cumulative_weights, spacing = np.cumsum(weights[order]), total_weight * min(0.02, 0.2 / n_clusters)
    starts = (np.cumsum(counts) - counts)[used_codes]
    band_tops = starts + spacing * np.arange(n_clusters)
    outlines = []
    for start, band_top, cluster_weight in zip(starts, band_tops, cluster_weights, strict=True):
        steps = np.linspace(0, cluster_weight, 2 + math.ceil(_PROFILE_POINTS * cluster_weight / total_weight))
        sorted_indices = np.searchsorted(cumulative_weights, start + (steps[:-1] + steps[1:]) / 2)
        profile = silhouettes[order[sorted_indices.clip(max=len(order) - 1)]]
        outlines.append(np.c_[np.r_[0, profile.repeat(2), 0], band_top + steps.repeat(2)])
    labels = decode_codes(context.data.cluster_labels, used_codes)
    figure_height = max(min(8, 4 + n_clusters / 10), 1 + _compute_axis_inches(labels))
    ax = _get_or_create_axes(ax, (6.2 + _compute_margin_inches(labels), figure_height))
    colors = [f"C{i % 10}" for i in range(n_clusters)]
    ax.add_collection(PolyCollection(outlines, facecolors=colors, linewidths=0))
    mean = np.average(silhouettes, weights=weights)
    ax.axvline(0, color="0.5", linewidth=0.6)
    ax.axvline(mean, color="black", linestyle="--", linewidth=1, label=f"mean {mean:.3f}")
    largest_first, band_centers = np.argsort(-cluster_weights, stable=True), band_tops + cluster_weights / 2
    set_tick_labels(ax.yaxis, band_centers[largest_first], [labels[i] for i in largest_first])
    x_limits = min(silhouettes.min(), 0) - 0.03, max(silhouettes.max(), 0.1) + 0.03
    y_limits = band_tops[-1] + cluster_weights[-1] + spacing, -spacing
    ax.set(xlabel="silhouette", ylabel="cluster", xlim=x_limits, ylim=y_limits)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, borderaxespad=0)
    return ax


def sweep(comparison: Any, *, ax: Any = None) -> Any:
    """Plot each metric of a `Comparison` across its candidates, and circle the best candidate.

    A cross marks each candidate that `min_coverage` excluded.

    Args:
        ax: one axes per metric, as by default; or a single one, which shows several metrics scaled to [0, 1].
    """
    keys, names = list(comparison.scores), list(comparison.n_clusters)
    if ax is None:
        column_count = min(3, len(keys)) if len(keys) != 4 else 2
        row_count = -(-len(keys) // column_count)
        figure = plt.figure(figsize=(3.6 * column_count, 2.9 * row_count), layout="constrained")
        ax = np.array([figure.add_subplot(row_count, column_count, i + 1) for i in range(len(keys))])
    panels = np.ravel(ax).tolist()
    is_overlaid = len(panels) == 1 and len(keys) > 1
    if not is_overlaid and len(panels) < len(keys):
        raise ValueError(
            f"ax has {len(panels)} axes for {len(keys)} metrics. Pass one per metric, or a single one."
        )
    is_numeric = all(isinstance(name, Real) for name in names)
    x = np.array(names if is_numeric else range(len(names)), float)
    order = np.argsort(x)
    for key, panel in zip(keys, panels * len(keys) if is_overlaid else panels, strict=False):
        y, better = np.array(list(comparison.scores[key].values())), METRICS[key].better
        y[[name in comparison.undefined[key] for name in names] | np.isinf(y)] = np.nan
        finite_scores = y[~np.isnan(y)]
        if is_overlaid and finite_scores.size:
            y = y - finite_scores.min() if better != "lower" else finite_scores.max() - y
            y = y / (np.ptp(finite_scores) or 1)
        title = f"{key}, {comparison.other_distances[key]}" if key in comparison.other_distances else key
        (line,) = panel.plot(x[order], y[order], "o-" if is_numeric else "o", markersize=4, label=title)
        if comparison.best[key] is not None:
            i = names.index(comparison.best[key])
            color = line.get_color() if is_overlaid else "C3"
            panel.plot(x[i], y[i], "o", markersize=12, fillstyle="none", color=color)
        if indices := [names.index(name) for name in comparison.excluded.get(key, ())]:
            panel.plot(x[indices], y[indices], "x", markersize=9, color="0.3")
        if not is_overlaid:
            if key in comparison.by_elbow:
                rule = "weak elbow" if key in comparison.weak_elbows else "elbow"
            else:
                rule = f"{better} is better" if better else "no direction"
            panel.set_title(f"{title} ({rule})", fontsize=10)
            if finite_scores.size and 0 < 1e3 * finite_scores.min() < finite_scores.max():
                panel.set_yscale("log")
        panel.set_xlabel("K" if all(name == k for name, k in comparison.n_clusters.items()) else "candidate")
        if is_numeric:
            panel.xaxis.set_major_locator(MaxNLocator("auto", integer=not np.any(x % 1)))
        else:
            panel.set_xlim(-0.5, len(names) - 0.5)
            set_tick_labels(panel.xaxis, x.tolist(), names)
    if is_overlaid:
        panels[0].set_ylabel("score, from the worst (0) to the best (1)")
        panels[0].legend()
    return ax


def contingency(
    y_true: Any, y_pred: Any, *, ax: Any = None, ignore_index: Any = None, **options: Unpack[DataOptions]
) -> Any:
    """Plot classes against clusters, ordered so that the best matching lies on the diagonal.

    Color shows the fraction of the class. Small tables also show their counts. A new figure is sized to show
    up to 100 labels on each axis. If they don't all fit, some are hidden until you zoom in. It takes the
    options that describe the data, as `contingency_matrix` does.
    """
    context = open_array_context(
        [host_table], options, y_true=y_true, y_pred=y_pred, ignore_index=ignore_index
    )
    _require_rows(context.data.n_rows)
    with context.backend.enter_compute_context():
        table, data = host_table(context), context.data
    classes, clusters = match_labels(table)
    match_count = min(len(classes), len(clusters))
    class_order = np.argsort(classes[:match_count])
    classes[:match_count], clusters[:match_count] = classes[class_order], clusters[class_order]
    # Unmatched clusters are sorted by their most frequent class.
    majority_classes = np.zeros(len(table.cluster_sizes), np.int64)
    ascending = np.argsort(table.counts, stable=True)
    majority_classes[table.clusters[ascending]] = table.classes[ascending]
    unmatched = clusters[match_count:]
    clusters[match_count:] = unmatched[np.argsort(majority_classes[unmatched], stable=True)]
    # A table larger than the image is downsampled by max pooling.
    pixel_indices, shape = [], []
    for codes, order in ((table.classes, classes), (table.clusters, clusters)):
        ranks = np.zeros(order.max() + 1, np.int64)
        ranks[order] = np.arange(len(order))
        shape.append(min(len(order), _MAX_IMAGE_SIZE))
        pixel_indices.append(ranks[codes] * shape[-1] // len(order))
    fractions = np.zeros(shape)
    np.maximum.at(fractions, tuple(pixel_indices), table.counts / table.class_sizes[table.classes])
    x_labels = decode_codes(data.cluster_labels, clusters)
    y_labels = decode_codes(data.class_labels, classes)
    figure_width = max(5, _compute_axis_inches(x_labels)) + _compute_margin_inches(y_labels) + 2
    figure_height = max(5, _compute_axis_inches(y_labels)) + _compute_margin_inches(x_labels) + 0.7
    ax = _get_or_create_axes(ax, (figure_width, figure_height))
    extent = -0.5, len(clusters) - 0.5, len(classes) - 0.5, -0.5
    image = ax.imshow(fractions, cmap="Blues", vmin=0, aspect="auto", extent=extent, interpolation="nearest")
    geometry = {"aspect": max(20, min(len(y_labels), _MAX_LABEL_COUNT) // 2), "pad": 0.02}
    ax.figure.colorbar(image, ax=ax, label="share of the class", format=PercentFormatter(1), **geometry)
    if max(shape) <= 15:
        for i, j, count in zip(*pixel_indices, table.counts, strict=True):
            text = f"{count:.4g}" if count < 1e4 else EngFormatter(places=0, sep="")(count)
            color = "white" if fractions[i, j] > 0.55 * fractions.max() else "black"
            ax.text(j, i, text, ha="center", va="center", fontsize=8, color=color)
    set_tick_labels(ax.xaxis, range(len(x_labels)), x_labels)
    set_tick_labels(ax.yaxis, range(len(y_labels)), y_labels)
    ax.set(xlabel="cluster", ylabel="class")
    return ax
