"""The squared error of the rows against given centroids, and its gradients, outside autograd."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..arrays import Array, detach
from ..backend import Backend
from .cluster_totals import are_totals_finite, sum_cluster_totals
from .moments import compute_anchored_moments
from .operation import FLOAT32_TOLERANCE, FLOAT64_TOLERANCE, SelfTestCase, make_uniform, operation
from .residuals import compute_residual_gradient
from .row_view import Centers, RowView, make_hard_views


class CodebookErrors(NamedTuple):
    """Weighted totals over the rows. Each is a scalar, or has one entry per batch item."""

    squared_error: Array
    total_weight: Array
    mean_error: Array
    is_finite: Array | None = None
    """Whether `squared_error` and all the centroids are finite, or None if that was not checked."""


def make_codebook_errors(backend: Backend, squared_error: Array, total_weight: Array) -> CodebookErrors:
    return CodebookErrors(
        squared_error, total_weight, squared_error / backend.replace_zeros_with_one(total_weight)
    )


def are_centroids_finite(backend: Backend, centroids: Array) -> Array:
    """Return whether a (K, D) codebook is finite; per item, if it has a batch axis."""
    return backend.xp.max(backend.xp.abs(detach(centroids)), axis=(-2, -1)) < math.inf


def _make_hard_codebooks(backend: Backend) -> Iterator[tuple[RowView, Array]]:
    for view, centers in make_hard_views(backend):
        yield view, backend.astype(centers.points + 4, view.X.dtype)


def _make_error_cases(backend: Backend) -> Iterator[SelfTestCase]:
    def sum_copies(result: tuple[CodebookErrors, Array | None]) -> tuple[CodebookErrors, Array | None]:
        errors, residual_sums = result
        return errors, None if residual_sums is None else backend.xp.sum(residual_sums, axis=0)

    for view, centroids in _make_hard_codebooks(backend):
        yield SelfTestCase((view, centroids, True), canonicalize=sum_copies)
    has_infinity = backend.arange(view.n_clusters)[:, None] == 1  # no row has this code
    invalid_centroids = backend.xp.where(has_infinity, math.inf, centroids)
    yield SelfTestCase((view, invalid_centroids, False), canonicalize=lambda result: result[0].is_finite)


@operation(_make_error_cases)
def sum_codebook_errors(
    backend: Backend, view: RowView, centroids: Array, with_residual_sums: bool
) -> tuple[CodebookErrors, Array | None]:
    """Return the totals, and if requested each centroid's weighted sum of residuals.

    `centroids` is (K, D), or (items, K, D) with the codes indexing its flattened leading axes. The sums have
    the shape (copies, n_clusters, D), and must be added over the first axis.
    """
    xp, cluster_shape = backend.xp, centroids.shape[:-1]
    anchors = xp.reshape(backend.astype(centroids), (view.n_clusters, -1))
    moments, squares = compute_anchored_moments(backend, view, anchors, False)
    totals = sum_cluster_totals(
        backend, xp.reshape(moments.counts, cluster_shape), xp.reshape(squares, (*cluster_shape, 1))
    )
    errors = make_codebook_errors(backend, totals.within_squares, totals.total_weight)
    errors = errors._replace(is_finite=are_totals_finite(totals) & are_centroids_finite(backend, centroids))
    return errors, (moments.offsets * moments.counts[:, None])[None, ...] if with_residual_sums else None


class ErrorGradients(NamedTuple):
    """The gradients with respect to the fields of `CodebookErrors`. None stands for zero."""

    squared_error: Array | None
    mean_error: Array | None


def _make_gradient_cases(backend: Backend) -> Iterator[SelfTestCase]:
    grad, total_weight = backend.full((), 0.3), backend.full((), 7.0)
    for view, centroids in _make_hard_codebooks(backend):
        is_float32, residual_sums = view.weights is None, make_uniform(backend, 3, *centroids.shape)
        grad_errors = ErrorGradients(None if is_float32 else grad, grad)
        arguments = view, centroids, total_weight, grad_errors, residual_sums, True
        yield SelfTestCase(arguments, FLOAT32_TOLERANCE if is_float32 else FLOAT64_TOLERANCE)


@operation(_make_gradient_cases)
def compute_codebook_gradients(
    backend: Backend,
    view: RowView,
    centroids: Array,
    total_weight: Array,
    grad_errors: ErrorGradients,
    residual_sums: Array | None,
    with_X_gradient: bool,
) -> tuple[Array | None, Array | None]:
    """Return the gradient of `centroids` if `residual_sums` is not None, and that of X if requested."""
    xp, grad_centroids, grad_X = backend.xp, None, None
    item_factors = 0.0 if grad_errors.squared_error is None else grad_errors.squared_error
    if grad_errors.mean_error is not None:
        item_factors = item_factors + grad_errors.mean_error / backend.replace_zeros_with_one(total_weight)
    factors = xp.broadcast_to(xp.expand_dims(item_factors, axis=-1), centroids.shape[:-1])
    factors = xp.reshape(2 * factors, (-1, 1))
    if residual_sums is not None:
        grad_centroids = xp.reshape(-factors * xp.sum(residual_sums, axis=0), centroids.shape)
    if with_X_gradient:
        points = xp.reshape(backend.astype(centroids), (view.n_clusters, -1))
        grad_X = compute_residual_gradient(backend, view, Centers(points), factors, xp.zeros_like(points))
    return grad_centroids, grad_X
