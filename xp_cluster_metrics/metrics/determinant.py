"""Metrics built on the within-cluster (W), between-cluster (B) and total (T) scatter matrices."""

from functools import partial
from math import inf
from numbers import Real
from typing import Any, Literal, Unpack

from ..backends.arrays import Array, detach
from ..declaration import get_context, metric
from ..options import Features, Labels, Options
from ..statistics.clusters import clusters
from ..statistics.context import Context
from ..statistics.scatter.det_ratio import LogRatio, log_det_ratio, subspace_log_det_ratio
from ..statistics.scatter.determinants import Whitened, cluster_log_dets, compute_log_det, whitened
from ..statistics.scatter.shrinkage import Shrinkage, shrunk_log_det_ratio, shrunk_whitened
from ..statistics.scatter.subspace import whitened_subspace
from ..statistics.scatter.within import within_scatter
from ..statistics.statistic import Statistic
from .centroid import NO_SPREAD_WITHIN


def _validate_options(drop_degenerate: bool, shrinkage: Any) -> None:
    if shrinkage is None:
        return
    is_string = isinstance(shrinkage, str)
    is_number = isinstance(shrinkage, Real) and not isinstance(shrinkage, bool)
    if not (shrinkage == "auto" if is_string else is_number and 0 <= shrinkage <= 1):
        error_type = ValueError if is_string or is_number else TypeError
        raise error_type(f"shrinkage must be a number in [0, 1], 'auto' or None, got {shrinkage!r}.")
    if drop_degenerate:
        raise ValueError(
            f"shrinkage={shrinkage!r} and drop_degenerate=True are mutually exclusive. Pass only one of them."
        )


def _get_needs(drop_degenerate: bool, shrinkage: Shrinkage | None) -> list[Statistic]:
    if shrinkage:
        return [shrunk_log_det_ratio]
    return [subspace_log_det_ratio if drop_degenerate else log_det_ratio]


def _read_first_singular_item(context: Context, is_nonsingular: Array, values: Array) -> float:
    """Return the scalar `values`; in a batch, the entry of the first item whose scatter is singular."""
    item_index = (
        int(context.xp.argmin(context.backend.astype(is_nonsingular))) if context.data.batch_size else 0
    )
    return float(context.xp.reshape(detach(values), (-1,))[item_index])


def _get_sizes(context: Context, is_nonsingular: Array) -> tuple[int, int, int]:
    """Return N, D and K; in a batch, those of the first item whose scatter is singular."""
    stats, data = clusters(context), context.data
    read_item = partial(_read_first_singular_item, context, is_nonsingular)
    row_count = read_item(stats.n) if data.weight_eps is None else data.n_rows // (data.batch_size or 1)
    # In a batch, dropped samples remain as rows with zero weight.
    if data.batch_size and (weights := data.gather_rows().weights) is not None:
        row_count = read_item(context.xp.count_nonzero(data.unflatten_batch(weights), axis=1))
    return round(row_count), stats.n_features, round(read_item(stats.k))


def _describe_singular_scatter(context: Context, drop_degenerate: bool | None, is_nonsingular: Array) -> str:
    """Return the cause and the remedies. `drop_degenerate` is None if the metric lacks it and `shrinkage`."""
    row_count, feature_count, cluster_count = _get_sizes(context, is_nonsingular)
    cause = (
        f"the within-cluster scatter is singular, with N={row_count}, D={feature_count}, K={cluster_count}"
    )
    if (max_rank := row_count - cluster_count) < feature_count:
        remedy = f"score at least D + K = {feature_count + cluster_count} samples"
        if max_rank > 0:
            remedy += f", or reduce X to at most {max_rank} features"
    else:
        cause += ": within every cluster, a feature is constant or a combination of others"
        remedy = "remove those features from X"
        may_use_subspace = drop_degenerate is False and not context.data.batch_size
        if may_use_subspace and bool(whitened_subspace(context).is_nonsingular):
            remedy = "drop_degenerate=True scores the subspace that the data spans"
    if drop_degenerate is not None and _read_first_singular_item(
        context, is_nonsingular, clusters(context).ssw
    ):
        replacement = " instead of drop_degenerate" if drop_degenerate else ""
        remedy += f"; or pass shrinkage='auto'{replacement}, which regularizes the scatter"
    return f"{cause}; {remedy}"


def _describe_singular_cluster(context: Context, is_nonsingular: Array) -> str:
    row_count, feature_count, cluster_count = _get_sizes(context, is_nonsingular)
    return (
        f"a cluster's scatter is singular, with N={row_count}, D={feature_count}, K={cluster_count}; every "
        "cluster needs more than D samples, and no feature that is constant or a combination of others in it"
    )


def _compute_nonsingular[T: (LogRatio, Whitened)](
    context: Context,
    variants: tuple[Statistic[[], T], Statistic[[], T], Statistic[[Shrinkage], T]],
    drop_degenerate: bool,
    shrinkage: Shrinkage | None,
) -> T:
    """Return the full-space, subspace or shrunk statistic in `variants`, and require a nonsingular W."""
    full_space, subspace, shrunk = variants
    if shrinkage:
        result = shrunk(context, "auto" if shrinkage == "auto" else float(shrinkage))
        context.require(result.is_nonsingular, NO_SPREAD_WITHIN)
        return result
    result = (subspace if drop_degenerate else full_space)(context)
    context.require(
        result.is_nonsingular, partial(_describe_singular_scatter, context, bool(drop_degenerate))
    )
    return result


_LOG_RATIO_VARIANTS = log_det_ratio, subspace_log_det_ratio, shrunk_log_det_ratio
_WHITENING_VARIANTS = whitened, whitened_subspace, shrunk_whitened


@metric(
    "centroid",
    "DRI",
    better="higher",
    needs=_get_needs,
    check=_validate_options,
    bounds=(1, inf),
    fallback=-1e10,
    monotone=True,
    log_form=("log_det_ratio_index", {}),
)
def det_ratio_index(
    X: Features,
    y_pred: Labels,
    *,
    drop_degenerate: bool = False,
    shrinkage: float | Literal["auto"] | None = None,
    **options: Unpack[Options],
) -> Array:
    """The scatter of all the data over the scatter within clusters, as a ratio of determinants.

    det(T) / det(W), where the within-cluster scatter matrix W sums the outer products of the rows' offsets
    from their centroids, and the total scatter matrix T those of their offsets from the overall mean.

    Higher is better. The range is [1, inf). It is undefined when W is singular, as with a constant column
    or fewer rows than columns plus clusters; the fallback is -1e+10. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters. If it overflows, use
    `log_det_ratio_index`.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        drop_degenerate: True to work in the subspace that the data spans, so that constant columns and
            layer-normalized embeddings get a score. The default is False.
        shrinkage: a number a in [0, 1] replaces W by (1 - a) W + a (trace(W) / D) I, and leaves the scatter
            between clusters unchanged. "auto" estimates a by oracle approximating shrinkage (Chen et al.,
            2010). The score is then defined unless W is 0, and depends on the columns' units. It excludes
            `drop_degenerate`. The default is None.

    Source: Friedman and Rubin (1967), "On some invariant criteria for grouping data".

    >>> round(float(det_ratio_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    17.0
    """
    context = get_context(y_pred)
    return context.exp(_compute_nonsingular(context, _LOG_RATIO_VARIANTS, drop_degenerate, shrinkage).value)


@metric(
    "centroid",
    "LDRI",
    better="higher",
    needs=_get_needs,
    check=_validate_options,
    fallback=-1e10,
    monotone=True,
)
def log_det_ratio_index(
    X: Features,
    y_pred: Labels,
    *,
    drop_degenerate: bool = False,
    shrinkage: float | Literal["auto"] | None = None,
    **options: Unpack[Options],
) -> Array:
    """The log of the determinant ratio, times the number of rows.

    N ln(det(T) / det(W)) for N rows, where the within-cluster scatter matrix W sums the outer products of
    the rows' offsets from their centroids, and the total scatter matrix T those of their offsets from the
    overall mean.

    Higher is better. The range is [0, inf). It is undefined when W is singular, as with a constant column
    or fewer rows than columns plus clusters; the fallback is -1e+10. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        drop_degenerate: True to work in the subspace that the data spans, so that constant columns and
            layer-normalized embeddings get a score. The default is False.
        shrinkage: a number a in [0, 1] replaces W by (1 - a) W + a (trace(W) / D) I, and leaves the scatter
            between clusters unchanged. "auto" estimates a by oracle approximating shrinkage (Chen et al.,
            2010). The score is then defined unless W is 0, and depends on the columns' units. It excludes
            `drop_degenerate`. The default is None.

    Source: Scott and Symons (1971), "Clustering methods based on likelihood ratio criteria".

    >>> round(float(log_det_ratio_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    11.333
    """
    context = get_context(y_pred)
    return (
        clusters(context).n
        * _compute_nonsingular(context, _LOG_RATIO_VARIANTS, drop_degenerate, shrinkage).value
    )


@metric("centroid", better="higher", needs=_get_needs, check=_validate_options, fallback=-1e10, monotone=True)
def trace_wib_index(
    X: Features,
    y_pred: Labels,
    *,
    drop_degenerate: bool = False,
    shrinkage: float | Literal["auto"] | None = None,
    **options: Unpack[Options],
) -> Array:
    """The scatter between clusters, in units of the scatter within them.

    trace(inverse(W) B), where the within-cluster scatter matrix W sums the outer products of the rows'
    offsets from their centroids, and the between-cluster scatter matrix B those of each row's centroid from
    the overall mean.

    Higher is better. The range is [0, inf). It is undefined when W is singular, as with a constant column
    or fewer rows than columns plus clusters; the fallback is -1e+10. It improves whenever a cluster is
    split, so compare clusterings that have the same number of clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        drop_degenerate: True to work in the subspace that the data spans, so that constant columns and
            layer-normalized embeddings get a score. The default is False.
        shrinkage: a number a in [0, 1] replaces W by (1 - a) W + a (trace(W) / D) I, and leaves the scatter
            between clusters unchanged. "auto" estimates a by oracle approximating shrinkage (Chen et al.,
            2010). The score is then defined unless W is 0, and depends on the columns' units. It excludes
            `drop_degenerate`. The default is None.

    Source: Friedman and Rubin (1967), "On some invariant criteria for grouping data".

    >>> round(float(trace_wib_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    16.0
    """
    context = get_context(y_pred)
    whitening = _compute_nonsingular(context, _WHITENING_VARIANTS, drop_degenerate, shrinkage)
    return context.xp.sum(whitening.between_factor**2, axis=(-2, -1))


@metric(
    "centroid",
    "KDI",
    better="lower",
    needs=[whitened],
    fallback=1e10,
    log_form=("ksq_detw_index", {"log": True}),
)
def ksq_detw_index(
    X: Features,
    y_pred: Labels,
    *,
    log: bool = False,
    use_normalized: bool = False,
    **options: Unpack[Options],
) -> Array:
    """The determinant of the scatter within clusters, with a penalty for their number.

    K^2 det(W) for K clusters, where the within-cluster scatter matrix W sums the outer products of the
    rows' offsets from their centroids.

    Lower is better. The range is [0, inf). It is undefined when W is singular, as with a constant column or
    fewer rows than columns plus clusters; the fallback is 1e+10. With many columns it can overflow or
    underflow, so pass `log=True`. Either option can make the score negative.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.
        log: True to return the natural log of the score. The default is False.
        use_normalized: True to min-max scale the entries of W to [0, 1] first, as permetrics does. The
            default is False.

    Source: Marriott (1971), "Practical problems in a method of cluster analysis".

    >>> round(float(ksq_detw_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    4.0
    """
    context = get_context(y_pred)
    xp, stats, whitening = context.xp, clusters(context), whitened(context)
    context.require(whitening.is_nonsingular, partial(_describe_singular_scatter, context, None))
    sign, log_det = 1.0, -compute_log_det(context.backend, whitening.basis)
    log_det = log_det + 2 * stats.n_features * stats.log_scale
    if use_normalized:
        within = within_scatter(context)
        low, high = xp.min(within, axis=(-2, -1)), xp.max(within, axis=(-2, -1))
        value_range = context.require_positive(high - low, "all entries of W are equal")
        scaled = (within - low[..., None, None]) / value_range[..., None, None]
        is_defined = (whitening.is_nonsingular & (high > low))[..., None, None]
        sign, log_det = xp.linalg.slogdet(xp.where(is_defined, scaled, context.backend.eye(stats.n_features)))
        context.require(sign > 0 if log else sign != 0, "the scaled W has no positive determinant")
    log_score = 2 * xp.log(stats.k) + log_det
    return log_score if log else sign * context.exp(log_score)


@metric(
    "centroid", better="lower", needs=[cluster_log_dets], bounds=(-inf, inf), fallback=1e10, monotone=True
)
def scott_symons_index(X: Features, y_pred: Labels, **options: Unpack[Options]) -> Array:
    """The log determinant of each cluster's covariance, weighted by its size and summed.

    The sum over clusters k of n_k ln(det(C_k)), where n_k is the cluster's number of rows and C_k is their
    covariance matrix (ddof=0).

    Lower is better. The range is (-inf, inf). It is undefined when any C_k is singular, as when a cluster
    has no more rows than X has columns; the fallback is 1e+10. It improves whenever a cluster is split, so
    compare clusterings that have the same number of clusters.

    Args:
        X: the data, of shape (N, D).
        y_pred: each row's cluster.

    Source: Scott and Symons (1971), "Clustering methods based on likelihood ratio criteria".

    >>> round(float(scott_symons_index([[0], [1], [4], [5]], [0, 0, 1, 1])), 3)
    -5.545
    """
    context = get_context(y_pred)
    stats, log_dets = clusters(context), cluster_log_dets(context)
    context.require(log_dets.is_nonsingular, partial(_describe_singular_cluster, context))
    return log_dets.total + 2 * stats.n * stats.n_features * stats.log_scale
