"""Public functions that return arrays or mappings instead of scores, such as centroids and tables."""

import math
from typing import Any, NamedTuple, Unpack

from .backends.arrays import Array, HostArray, get_dtype_kind, to_host
from .data.contingency import make_sparse_table
from .data.inputs import Inputs
from .data.soft import Soft
from .data.validation import as_count
from .engine.execution import make_context
from .engine.requests import (
    Request,
    make_inputs,
    make_request,
    make_unknown_option_error,
    validate_soft_support,
)
from .metrics.pair_counting import PAIR_STATISTICS, validate_integer_counts
from .metrics.pairwise import require_two_clusters
from .options import DataOptions, Distance, Features, Labels, PairwiseOptions
from .registry import METRICS
from .statistics.clusters import clusters
from .statistics.context import Context
from .statistics.contingency.matching import host_table, match_labels
from .statistics.contingency.pair_counts import ordered_pairs, pair_counts
from .statistics.contingency.table import coo_table, margins, table
from .statistics.pairwise.silhouettes import silhouettes
from .statistics.scatter.within import within_scatter
from .statistics.statistic import Statistic, make_plan


class ScatterMatrices(NamedTuple):
    """Sums of outer products, each (D, D)."""

    within: Array
    between: Array
    total: Array


def open_array_context(needs: list[Statistic], options: DataOptions, **inputs: Any) -> Context:
    for name in options.keys() - DataOptions.__annotations__.keys():
        raise make_unknown_option_error(name, "This function", DataOptions.__annotations__)
    if "X" not in inputs and inputs["y_true"] is None and inputs.get("contingency") is None:
        raise ValueError("y_true is None. Pass both labelings.")
    if Soft in (type(inputs["y_pred"]), type(inputs.get("y_true"))):
        validate_soft_support("This function", make_plan(needs))
    return make_context(Inputs("X" in inputs, **inputs, **options), make_plan(needs))


def _index_rows_by_label(
    context: Context, values: Array, counts: Array, labels: Any, label_count: int | None, fill_value: Any
) -> Array:
    """Reorder `values`, which has one row per code, to have one row per label.

    The result covers the labels in [0, label_count), with `fill_value` for unused ones. If `label_count` is
    None, it covers only the labels that occur.
    """
    backend = context.backend
    if label_count is None and not backend.can_sync:
        raise ValueError("The number of rows in the result can't be known under a trace. Pass n_clusters.")
    if labels is None:
        return context.xp.where(counts[:, None] > 0, values, fill_value)
    used_codes = backend.flatnonzero(counts > 0)
    values = backend.take(values, used_codes)
    if label_count is None:
        return values
    row_indices = backend.take(backend.asarray(labels.astype(int), backend.int_dtype), used_codes)
    return backend.put(
        backend.full((label_count, values.shape[1]), fill_value, values.dtype), row_indices, values
    )


def centroids(X: Features, y_pred: Labels, **options: Unpack[DataOptions]) -> Array:
    """Return the (K, D) cluster means, in sorted label order or in the order of a categorical's categories.

    It takes `n_clusters`, `noise_label` and `sample_weight`, as the metrics do. With `n_clusters`, row k is
    the centroid of label k, and NaN if that cluster is empty.

    >>> centroids([[4], [0], [1], [5]], ["b", "a", "a", "b"]).tolist()
    [[0.5], [4.5]]
    """
    context = open_array_context([clusters], options, X=X, y_pred=y_pred)
    n_clusters = as_count(options.get("n_clusters"), "n_clusters")
    with context.backend.enter_compute_context():
        if not context.data.n_rows:
            return context.to_result(
                context.backend.full((n_clusters or 0, context.data.n_features), math.nan)
            )
        summary = clusters(context)
        means = (summary.moments.anchors + summary.moments.offsets) * summary.scale
        labels = context.data.cluster_labels
        means = _index_rows_by_label(context, means, summary.counts, labels, n_clusters, math.nan)
        return context.to_result(means)


def scatter_matrices(X: Features, y_pred: Labels, **options: Unpack[DataOptions]) -> ScatterMatrices:
    """Return the within-cluster, between-cluster and total scatter matrices.

    It takes `n_clusters`, `noise_label` and `sample_weight`, as the metrics do.

    >>> scatter_matrices([[0], [1], [4], [5]], [0, 0, 1, 1]).within.tolist()
    [[1.0]]
    """
    context = open_array_context([within_scatter], options, X=X, y_pred=y_pred)
    with context.backend.enter_compute_context():
        if not context.data.n_rows:
            zeros = (context.backend.eye(context.data.n_features) * 0 for _ in range(3))
            return ScatterMatrices._make(map(context.to_result, zeros))
        summary, within = clusters(context), within_scatter(context)
        between = summary.between_factor.T @ summary.between_factor
        return ScatterMatrices._make(
            context.to_result(summary.unscale_squares(x)) for x in (within, between, within + between)
        )


def _convert_counts(context: Context, counts: Array) -> Array:
    """Return `counts` as a result. Invalid input that can't raise without a sync gives -1 in place of NaN."""
    dtype = None if get_dtype_kind(counts) == "f" else context.data.output_backend.int_dtype
    return context.to_result(counts, dtype, invalid=-1)


def _map_codes_to_indices(
    counts: Array, labels: HostArray | None, label_count: int | None
) -> tuple[HostArray, int]:
    """Return the index of each code along one axis of the contingency table, and the length of that axis."""
    is_used = to_host(counts) > 0
    if label_count and labels is not None:
        return labels.astype(int), label_count
    return is_used.cumsum() - 1, int(is_used.sum())


def contingency_matrix(
    y_true: Labels,
    y_pred: Labels,
    *,
    sparse: bool = False,
    n_classes: int | None = None,
    ignore_index: Any = None,
    **options: Unpack[DataOptions],
) -> Array:
    """Return the (classes, clusters) table of sample counts, in sorted label order.

    It takes `n_clusters`, `noise_label` and `sample_weight`, as the metrics do. With `n_classes` or
    `n_clusters`, that axis has an entry for every label in range. `sparse=True` gives a SciPy CSR array on
    the host.

    >>> contingency_matrix(["x", "x", "y"], [5, 9, 9]).tolist()
    [[1, 1], [0, 1]]
    """
    context = open_array_context(
        [host_table if sparse else margins],
        options,
        y_true=y_true,
        y_pred=y_pred,
        n_classes=n_classes,
        ignore_index=ignore_index,
    )
    backend, data = context.backend, context.data
    n_classes = as_count(n_classes, "n_classes")
    n_clusters = as_count(options.get("n_clusters"), "n_clusters")
    shape = n_classes or data.n_classes, n_clusters or data.n_clusters
    if not sparse and shape[0] * shape[1] > 2**31:
        raise ValueError(f"A dense table of shape {shape} needs over 16 GiB. Pass sparse=True.")
    with backend.enter_compute_context():
        if not data.n_rows:
            if sparse:
                return make_sparse_table([], [], [], shape)
            return _convert_counts(context, backend.zeros(*shape, dtype=backend.int_dtype))
        totals = margins(context)
        if sparse:
            coo = coo_table(context)
            class_indices, row_count = _map_codes_to_indices(totals.classes, data.class_labels, n_classes)
            cluster_indices, column_count = _map_codes_to_indices(
                totals.clusters, data.cluster_labels, n_clusters
            )
            indices = class_indices[to_host(coo.classes)], cluster_indices[to_host(coo.clusters)]
            return make_sparse_table(to_host(coo.counts), *indices, (row_count, column_count))
        counts = table(context).to_dense(backend)
        counts = _index_rows_by_label(context, counts, totals.classes, data.class_labels, n_classes, 0)
        counts = _index_rows_by_label(context, counts.T, totals.clusters, data.cluster_labels, n_clusters, 0)
        return _convert_counts(context, counts.T)


def pair_confusion_matrix(
    y_true: Labels = None,
    y_pred: Labels = None,
    *,
    contingency: Any = None,
    n_classes: int | None = None,
    ignore_index: Any = None,
    **options: Unpack[DataOptions],
) -> Array:
    """Return the 2x2 counts of ordered pairs of samples, with `y_true` on axis 0 and `y_pred` on axis 1.

    Index 0 counts the pairs with different labels, and index 1 those with the same label. The counts are
    integers, or floats if they are known to overflow. It takes the options that describe the data, as
    `rand_score` does.

    >>> pair_confusion_matrix([0, 0, 1, 1], [0, 0, 1, 2]).tolist()
    [[8, 0], [2, 2]]
    """
    context = open_array_context(
        PAIR_STATISTICS,
        options,
        y_true=y_true,
        y_pred=y_pred,
        contingency=contingency,
        n_classes=n_classes,
        ignore_index=ignore_index,
    )
    backend, xp = context.backend, context.xp
    with backend.enter_compute_context():
        if not context.data.n_rows:
            return _convert_counts(context, backend.zeros(2, 2, dtype=backend.int_dtype))
        validate_integer_counts(context)
        counts = ordered_pairs(context)
        fits_int = 2 * pair_counts(context).total < float(context.data.output_backend.max_int)
        if not backend.can_sync:
            context.mark_invalid_unless(fits_int)
        elif not bool(fits_int):
            counts = 2 * xp.stack(pair_counts(context))
        return _convert_counts(context, xp.reshape(xp.flip(counts[:4]), (2, 2)))


def decode_codes(labels: HostArray | None, codes: HostArray) -> list[Any]:
    return (codes if labels is None else labels[codes]).tolist()


def best_matching(
    y_true: Labels = None,
    y_pred: Labels = None,
    *,
    contingency: Any = None,
    n_classes: int | None = None,
    ignore_index: Any = None,
    **options: Unpack[DataOptions],
) -> dict[Any, Any]:
    """Return the one-to-one map from predicted label to class that `clustering_accuracy` scores.

    It takes the options that describe the data, as that metric does. A cluster is omitted only if there are
    more clusters than classes. With `contingency`, the keys and values are its column and row indices.

    >>> best_matching(["cat", "cat", "dog"], [7, 7, 3])
    {3: 'dog', 7: 'cat'}
    """
    context = open_array_context(
        [host_table],
        options,
        y_true=y_true,
        y_pred=y_pred,
        contingency=contingency,
        n_classes=n_classes,
        ignore_index=ignore_index,
    )
    if not context.data.n_rows:
        return {}
    with context.backend.enter_compute_context():
        class_codes, cluster_codes = match_labels(host_table(context))
    order = cluster_codes[: len(class_codes)].argsort()
    cluster_labels = decode_codes(context.data.cluster_labels, cluster_codes[order])
    class_labels = decode_codes(context.data.class_labels, class_codes[order])
    return dict(zip(cluster_labels, class_labels, strict=True))


def open_silhouette_context(
    X: Any,
    y_pred: Any,
    options: dict[str, Any],
    *extra_needs: Statistic,
    gradient: bool = True,
    y_true: Any = None,
) -> tuple[Request, Context]:
    for name in options.keys() & {"average", "sample_size", "random_state"}:
        raise TypeError(f"{name} applies to the mean silhouette, not to each row's.")
    request = make_request(METRICS["SI"], options, accepts_y_true=y_true is not None)
    plan = make_plan([silhouettes, *extra_needs], request.metric_options["metric"])
    inputs = make_inputs(request, X, y_pred, y_true)
    return request, make_context(inputs, plan, progress=request.shared_options["progress"], gradient=gradient)


def compute_scored_silhouettes(request: Request, context: Context) -> Array:
    """Return the silhouette of each scored row, or the fallback if the silhouette is undefined."""
    require_two_clusters(context)
    values = silhouettes(context, request.metric_options["metric"]) if context.data.n_rows else None
    return context.finalize_score(
        request.metric, values, request.shared_options["force_finite"], request.shared_options["finite_value"]
    )


def compute_all_silhouettes(request: Request, context: Context) -> Array:
    """Return the silhouette of each input row, with NaN for the rows that were dropped."""
    backend = context.backend
    with backend.enter_compute_context():
        scored_indices, row_count = context.data.get_scored_indices()
        values = backend.full((row_count,), math.nan)
        if context.data.n_rows:
            values = backend.put(values, scored_indices, compute_scored_silhouettes(request, context))
        return context.to_result(values)


def silhouette_samples(
    X: Features, y_pred: Labels, *, metric: Distance = "euclidean", **options: Unpack[PairwiseOptions]
) -> Array:
    """Return each sample's silhouette, (b - a) / max(a, b).

    a is its mean distance to its own cluster, and b to the nearest other cluster. A sample alone in its
    cluster scores 0. Samples dropped as noise or for a zero weight get NaN. It takes the shared options of
    `silhouette_index`.

    >>> silhouette_samples([[4], [0], [1]], ["b", "a", "a"]).round(2).tolist()
    [0.0, 0.75, 0.67]
    """
    return compute_all_silhouettes(*open_silhouette_context(X, y_pred, {"metric": metric, **options}))
