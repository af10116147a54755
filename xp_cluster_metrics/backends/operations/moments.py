"""Per-cluster moments: centering sums, merging centroids, and Welford's update by a batch of rows."""

from collections.abc import Iterator
from operator import isub
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array, detach, get_dtype_kind
from ..backend import Backend
from .operation import SelfTestCase, make_hard_clusters, make_uniform, operation
from .residuals import ResidualSums, compute_residuals, sum_residuals
from .row_view import Centers, RowView, make_hard_views
from .segment_sums import find_cluster_rows, sum_rows_by_cluster


class CentralMoments(NamedTuple):
    """Per cluster: the weight, the centroid as `anchors + offsets`, and the squared errors about it."""

    counts: Array
    anchors: Array
    offsets: Array
    squares: Array


def make_moments(backend: Backend, counts: list[float], seed: int, n_features: int = 3) -> CentralMoments:
    """Return self-test moments whose centroids are far from the origin."""
    anchors, offsets, squares = (
        make_uniform(backend, len(counts), n_features, seed=seed + i) for i in range(3)
    )
    return CentralMoments(
        backend.asarray(np.array(counts), backend.float_dtype), anchors + 1e6, offsets, squares
    )


def _make_centering_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for column_count in (1, 3):
        counts = backend.astype(backend.arange(4))
        sums, squares = make_uniform(backend, 4, 3), 20 * make_uniform(backend, 4, column_count)
        yield SelfTestCase((ResidualSums(counts, sums * counts[:, None], squares * counts[:, None]),))


@operation(_make_centering_cases)
def convert_to_central_moments(backend: Backend, totals: ResidualSums) -> tuple[Array, Array]:
    """Return the mean residuals, and the sums of squares about them. `totals.sums` may be overwritten."""
    counts, means, squares = totals
    means /= backend.replace_zeros_with_one(counts)[:, None]
    squared_means = means * means if squares.shape[1] > 1 else backend.compute_squared_norms(means)[:, None]
    return means, backend.xp.abs(squares - counts[:, None] * squared_means)


class AnchoredMoments(NamedTuple):
    moments: CentralMoments
    uncentered_squares: Array
    """The sums of squares about the anchors, which bound the rounding error of `moments.squares`."""


def center_sums(backend: Backend, totals: ResidualSums, anchors: Array) -> AnchoredMoments:
    offsets, squares = convert_to_central_moments(backend, totals)
    return AnchoredMoments(CentralMoments(totals.counts, anchors, offsets, squares), totals.squares)


def _make_anchored_cases(backend: Backend) -> Iterator[SelfTestCase]:
    def remove_anchors(result: AnchoredMoments) -> tuple[Array, ...]:
        counts, anchors, offsets, squares = result.moments
        return counts, backend.xp.where(counts[:, None] > 0, anchors + offsets, 0.0), squares + 1e-3

    for view, centers in make_hard_views(backend):
        is_weighted = view.weights is not None
        yield SelfTestCase((view, None, is_weighted), canonicalize=remove_anchors)
        if not is_weighted:
            yield SelfTestCase((view, centers.points, False))


@operation(_make_anchored_cases)
def compute_anchored_moments(
    backend: Backend, view: RowView, anchors: Array | None, per_feature: bool
) -> AnchoredMoments:
    """Return the moments from one pass about `anchors`, or about any row of each cluster if that is None."""
    if anchors is None:
        indices = find_cluster_rows(backend, view.codes, view.n_clusters)
        anchor_view = view._replace(
            indices=indices if view.indices is None else backend.take(view.indices, indices)
        )
        anchors = detach(backend.to_dense(backend.astype(anchor_view.gather(backend))))
    return center_sums(backend, sum_residuals(backend, view, anchors, per_feature), anchors)


class MergedCentroids(NamedTuple):
    anchors: Array
    offsets: Array
    corrections: Array
    """Per cluster, the vector whose outer product is added to the two scatter matrices."""


def _make_merge_cases(backend: Backend) -> Iterator[SelfTestCase]:
    yield SelfTestCase((make_moments(backend, [3, 0, 0, 5], 0), make_moments(backend, [1, 2, 0, 0], 3)))


@operation(_make_merge_cases)
def merge_centroids(backend: Backend, first: CentralMoments, second: CentralMoments) -> MergedCentroids:
    """Return the centroids of two sets of rows together, by Chan, Golub and LeVeque's update."""
    xp, anchors, offsets, has_rows = backend.xp, first.anchors, first.offsets, first.counts[:, None] > 0
    if not (backend.can_sync and bool(xp.all(has_rows))):
        anchors, offsets = (
            xp.where(has_rows, anchors, second.anchors),
            xp.where(has_rows, offsets, second.offsets),
        )
    fractions = (second.counts / backend.replace_zeros_with_one(first.counts + second.counts))[:, None]
    differences = (second.anchors - anchors) + (second.offsets - offsets)
    corrections = backend.sqrt(first.counts[:, None] * fractions) * differences
    return MergedCentroids(anchors, offsets + fractions * differences, corrections)


@operation(_make_merge_cases)
def merge_central_moments(
    backend: Backend, first: CentralMoments, second: CentralMoments
) -> tuple[CentralMoments, Array]:
    """Return the moments of two sets of rows together, and the `corrections` of `merge_centroids`."""
    anchors, offsets, corrections = merge_centroids(backend, first, second)
    per_feature = first.squares.shape[1] > 1
    increments = (
        corrections * corrections if per_feature else backend.compute_squared_norms(corrections)[:, None]
    )
    squares = first.squares + second.squares + increments
    return CentralMoments(first.counts + second.counts, anchors, offsets, squares), corrections


def _make_welford_cases(backend: Backend) -> Iterator[SelfTestCase]:
    """The clusters are large, unused, new with one row, new with copies of one, absent, and distant."""
    for dtype, n_features, per_feature, max_size in (
        (np.float32, 128, False, 150),
        (np.float64, 131, True, 370),
    ):
        X, codes, _ = make_hard_clusters((max_size, 0, 1, 6, 0, 13), n_features, dtype)
        X[codes == 3] = X[max_size + 2]
        counts = np.array([40.0, 0, 0, 0, 7, 1])
        anchors = X[[0, 0, 0, 0, max_size, -1]] * (counts > 0)[:, None]
        offsets = np.outer(counts > 0, np.linspace(5, 7, n_features))
        squares = np.outer(counts, np.ones(n_features if per_feature else 1))
        arrays = (backend.asarray(x, backend.float_dtype) for x in (counts, anchors, offsets, squares))
        order = np.random.default_rng(1).permutation(len(codes))
        stored = backend.asarray(X[order].T).T if per_feature else backend.asarray(X[order])
        view = RowView(stored, None, backend.asarray(codes[order]), None, len(counts))
        yield SelfTestCase((CentralMoments._make(arrays), view), canonicalize=_zero_empty_anchors)


def _zero_empty_anchors(moments: CentralMoments) -> CentralMoments:
    return moments._replace(anchors=moments.anchors * (moments.counts[:, None] > 0))


@operation(_make_welford_cases)
def update_moments_welford(backend: Backend, moments: CentralMoments, view: RowView) -> CentralMoments:
    """Return the moments with the unweighted rows of `view` added. One of them anchors each new cluster."""
    xp, codes, X = backend.xp, view.codes, view.gather(backend)
    X = X if get_dtype_kind(X) == "f" else backend.astype(X)
    new_anchors = backend.put(backend.zeros(*moments.anchors.shape, dtype=X.dtype), codes, X)
    anchors = backend.where_promoted(moments.counts[:, None] > 0, moments.anchors, new_anchors)
    is_widest = X.dtype == backend.float_dtype
    centers = Centers(anchors, moments.offsets) if is_widest else Centers(anchors + moments.offsets)
    residuals = compute_residuals(backend, view, centers)
    counts = backend.increment_counts(moments.counts, codes)
    sums = sum_rows_by_cluster(backend, residuals, codes, view.n_clusters)
    steps = sums / backend.clip(counts, 1, xp.inf)[:, None]
    increments = residuals * (residuals - backend.take(steps, codes))
    if moments.squares.shape[1] > 1:
        squares = moments.squares + sum_rows_by_cluster(backend, increments, codes, view.n_clusters)
    else:
        squares = backend.scatter_add(moments.squares, codes, xp.sum(increments, axis=1, keepdims=True))
    return CentralMoments(counts, anchors, moments.offsets + steps, squares)


class OverallMean(NamedTuple):
    """The weighted mean of the centroids, as `anchor + offset`, and by-products of computing it."""

    anchor: Array
    offset: Array
    centered: Array | None = None
    """The centroids minus the mean."""
    squared_norms: Array | None = None
    """Those of `centered`."""


def _make_mean_cases(backend: Backend) -> Iterator[SelfTestCase]:
    counts, anchors, offsets, _ = make_moments(backend, [1, 5, 0, 2], 0)
    yield SelfTestCase(
        (counts, backend.full((), 8.0), anchors, offsets),
        canonicalize=lambda mean: (mean.anchor, mean.offset),
    )


@operation(_make_mean_cases)
def compute_overall_mean(
    backend: Backend, counts: Array, total_weight: Array, anchors: Array, offsets: Array
) -> OverallMean:
    """Return the mean of the centroids weighted by `counts`, anchored at the cluster of largest count."""
    fractions = counts / total_weight[..., None]
    max_count_index = backend.xp.argmax(fractions, axis=-1, keepdims=True)
    anchor = (backend.take if fractions.ndim == 1 else backend.take_batched)(anchors, max_count_index)
    centered = anchors - anchor
    centered += offsets
    offset = backend.sum_weighted_rows(fractions, centered)[..., None, :]
    return OverallMean(
        anchor, offset, centered - offset if backend.is_differentiable else isub(centered, offset)
    )


def _make_centroid_cases(backend: Backend) -> Iterator[SelfTestCase]:
    _, anchors, offsets, _ = make_moments(backend, [1, 5, 0, 2], 0)
    yield SelfTestCase(
        (anchors, offsets, OverallMean(anchors[1:2, :], offsets[:1, :] / 7), backend.float_dtype)
    )


@operation(_make_centroid_cases)
def center_centroids(
    backend: Backend, anchors: Array, offsets: Array, mean: OverallMean, dtype: Any
) -> Array:
    """Return the centroids minus `mean`, rounded to `dtype` afterwards."""
    centered = anchors - mean.anchor + offsets - mean.offset if mean.centered is None else mean.centered
    return backend.astype(centered, dtype)
