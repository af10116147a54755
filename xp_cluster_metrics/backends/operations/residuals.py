"""Each row minus the center of its cluster, and the reductions and gradients of those residuals."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..arrays import Array, get_dtype_kind
from ..backend import Backend
from .operation import FLOAT32_TOLERANCE, FLOAT64_TOLERANCE, SelfTestCase, operation
from .row_view import Centers, RowView, make_hard_views, reduce_by_cluster
from .segment_sums import sum_rows_by_cluster


def subtract_points(backend: Backend, x: Array, points: Array) -> Array:
    """Return stored values minus points of `float_dtype`. Floats are promoted without a cast's copy."""
    return (x if get_dtype_kind(x) == "f" else backend.astype(x)) - points


def _make_residual_cases(backend: Backend, tolerance: float = FLOAT64_TOLERANCE) -> Iterator[SelfTestCase]:
    return (SelfTestCase((view, centers), tolerance) for view, centers in make_hard_views(backend))


@operation(_make_residual_cases)
def compute_residuals(backend: Backend, view: RowView, centers: Centers | None) -> Array:
    """Return each row minus its cluster's center, if there are any, as a new dense array of `float_dtype`."""
    if centers is None:
        return backend.astype(view.gather(backend), copy=True)
    residuals = subtract_points(backend, view.gather(backend), backend.take(centers.points, view.codes))
    return residuals if centers.offsets is None else residuals - backend.take(centers.offsets, view.codes)


@operation(_make_residual_cases)
def compute_weighted_residuals(backend: Backend, view: RowView, centers: Centers) -> Array:
    """Return the residuals times the square roots of the weights. Their Gram matrix is the scatter."""
    residuals = compute_residuals(backend, view, centers)
    return residuals if view.weights is None else residuals * backend.xp.sqrt(view.weights)[:, None]


@operation(lambda backend: _make_residual_cases(backend, FLOAT32_TOLERANCE))
def compute_float32_residuals(backend: Backend, view: RowView, centers: Centers) -> tuple[Array, Array]:
    """Return the weighted residuals in float32, and each feature's sum of squares before that rounding."""
    residuals = compute_weighted_residuals(backend, view, centers)
    return backend.astype(residuals, backend.xp.float32), backend.compute_squared_norms(residuals.T)


@operation(_make_residual_cases)
def compute_squared_residuals(backend: Backend, view: RowView, centers: Centers) -> Array:
    """Return each row's squared distance to its cluster's center."""
    return backend.compute_squared_norms(compute_residuals(backend, view, centers))


class ResidualSums(NamedTuple):
    """Weighted sums per cluster, about its anchor."""

    counts: Array
    sums: Array
    squares: Array
    """Of shape (K, D) if per feature, else (K, 1)."""


def sum_residuals_in_chunks(
    backend: Backend,
    view: RowView,
    anchors: Array | None,
    per_feature: bool,
    sum_chunk: Callable[[Backend, RowView, Array | None, bool], tuple[Array, ...]],
    reads_in_place: bool = False,
) -> ResidualSums:
    """Apply the chunking of `sum_residuals` to `sum_chunk`, which has that operation's signature."""

    def reduce_chunk(chunk: RowView, clusters: slice) -> tuple[Array, ...]:
        return sum_chunk(backend, chunk, None if anchors is None else anchors[clusters, :], per_feature)

    return ResidualSums._make(reduce_by_cluster(backend, view, reduce_chunk, view.X.shape[1], reads_in_place))


def _sum_chunk_residuals(
    backend: Backend, chunk: RowView, anchors: Array | None, per_feature: bool
) -> ResidualSums:
    residuals = compute_residuals(backend, chunk, None if anchors is None else Centers(anchors))
    squares = residuals * residuals if per_feature else backend.compute_squared_norms(residuals)[:, None]
    if chunk.weights is not None:
        residuals, squares = residuals * chunk.weights[:, None], squares * chunk.weights[:, None]
    return ResidualSums(
        backend.astype(backend.segment_count(chunk.codes, chunk.n_clusters, chunk.weights)),
        sum_rows_by_cluster(backend, residuals, chunk.codes, chunk.n_clusters),
        sum_rows_by_cluster(backend, squares, chunk.codes, chunk.n_clusters),
    )


def _make_sum_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for view, centers in make_hard_views(backend):
        yield SelfTestCase((view, centers.points, view.weights is not None))


@operation(_make_sum_cases)
def sum_residuals(backend: Backend, view: RowView, anchors: Array | None, per_feature: bool) -> ResidualSums:
    """Return each cluster's sums about its anchor, or about the origin if `anchors` is None."""
    return sum_residuals_in_chunks(backend, view, anchors, per_feature, _sum_chunk_residuals)


def sum_radii_in_chunks(
    backend: Backend,
    view: RowView,
    centers: Centers,
    sum_chunk: Callable[[Backend, RowView, Centers], Array],
    reads_in_place: bool = False,
) -> Array:
    """Apply the chunking of `sum_radii` to `sum_chunk`, which has that operation's signature."""

    def reduce_chunk(chunk: RowView, clusters: slice) -> tuple[Array]:
        return (sum_chunk(backend, chunk, centers.select_clusters(clusters)),)

    # With sparse rows, the pass over the dense centers is the greater cost of a chunk.
    unstored_count = max(0, view.X.shape[1] - backend.count_stored_per_row(view.X))
    return reduce_by_cluster(backend, view, reduce_chunk, 1 + unstored_count, reads_in_place)[0]


def _sum_chunk_radii(backend: Backend, chunk: RowView, centers: Centers) -> Array:
    radii = backend.sqrt(compute_squared_residuals(backend, chunk, centers))
    radii = radii if chunk.weights is None else radii * chunk.weights
    return backend.segment_sum(radii, chunk.codes, chunk.n_clusters)


@operation(_make_residual_cases)
def sum_radii(backend: Backend, view: RowView, centers: Centers) -> Array:
    """Return each cluster's weighted sum of distances to its center."""
    return sum_radii_in_chunks(backend, view, centers, _sum_chunk_radii)


def _make_gradient_cases(backend: Backend) -> Iterator[SelfTestCase]:
    random = np.random.default_rng(2)
    for view, centers in make_hard_views(backend):
        is_float32, (n_clusters, n_features) = view.weights is None, centers.points.shape
        factors = backend.asarray(random.normal(size=(n_clusters, 1 if is_float32 else n_features)))
        shifts = backend.asarray(random.normal(size=(n_clusters, n_features)))
        yield SelfTestCase(
            (view, centers, factors, shifts), FLOAT32_TOLERANCE if is_float32 else FLOAT64_TOLERANCE
        )


@operation(_make_gradient_cases)
def compute_residual_gradient(
    backend: Backend, view: RowView, centers: Centers, factors: Array, shifts: Array
) -> Array:
    """Return `weight * (residual * factors[code] + shifts[code])` for each row."""
    gradient = compute_residuals(backend, view, centers)
    gradient *= backend.take(factors, view.codes)
    gradient += backend.take(shifts, view.codes)
    return gradient if view.weights is None else gradient * view.weights[:, None]
