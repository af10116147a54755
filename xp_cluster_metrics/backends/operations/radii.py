"""Sums of distances to the centroids for a training step: without a sort, and with a fused gradient."""

from collections.abc import Iterator
from typing import NamedTuple

from ..arrays import Array
from ..backend import Backend
from .operation import FLOAT32_TOLERANCE, FLOAT64_TOLERANCE, SelfTestCase, make_uniform, operation
from .residuals import compute_residuals
from .row_view import Centers, RowView, make_hard_views
from .segment_sums import sum_rows_by_cluster


class RadiusSums(NamedTuple):
    """Weighted sums per cluster."""

    radii: Array
    directions: Array | None
    """Of the residuals at unit length. It is minus the gradient of `radii` in the center."""


def _compute_directions(backend: Backend, view: RowView, centers: Centers) -> tuple[Array, Array]:
    """Return the norms of the residuals, and the residuals at unit length or zero."""
    residuals = compute_residuals(backend, view, centers)
    radii = backend.compute_norms(residuals)
    return radii, residuals / backend.replace_zeros_with_one(radii)[:, None]


def _make_sum_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for view, centers in make_hard_views(backend):
        yield SelfTestCase((view, centers, view.weights is not None))


@operation(_make_sum_cases)
def sum_unsorted_radii(
    backend: Backend, view: RowView, centers: Centers, with_directions: bool
) -> RadiusSums:
    radii, directions = _compute_directions(backend, view, centers)
    if view.weights is not None:
        radii, directions = radii * view.weights, directions * view.weights[:, None]
    return RadiusSums(
        backend.segment_sum(radii, view.codes, view.n_clusters),
        sum_rows_by_cluster(backend, directions, view.codes, view.n_clusters) if with_directions else None,
    )


def _make_gradient_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for view, centers in make_hard_views(backend):
        counts, direction_sums = make_uniform(backend, 4), 3 * make_uniform(backend, *centers.points.shape)
        tolerance = FLOAT32_TOLERANCE if view.weights is None else FLOAT64_TOLERANCE
        yield SelfTestCase(
            (view, centers, counts, direction_sums, make_uniform(backend, 4, seed=1)), tolerance
        )


@operation(_make_gradient_cases)
def compute_radius_gradient(
    backend: Backend, view: RowView, centers: Centers, counts: Array, direction_sums: Array, grad_radii: Array
) -> Array:
    """Return the gradient of the rows, given that of `RadiusSums.radii`. The centers must be their means."""
    _, directions = _compute_directions(backend, view, centers)
    mean_directions = direction_sums / backend.replace_zeros_with_one(counts)[:, None]
    factors = backend.take(grad_radii, view.codes)
    factors = factors if view.weights is None else factors * view.weights
    return factors[:, None] * (directions - backend.take(mean_directions, view.codes))
