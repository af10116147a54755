"""Statistics derived from the moments alone: sums of squares, and centroids relative to the overall mean."""

import math
from collections.abc import Callable
from functools import cached_property
from operator import add
from typing import Any

from ..backends import Backend, get_backend
from ..backends.arrays import FLOAT64_EPS, Array, detach, split_into_slices
from ..backends.operations.cluster_totals import (
    are_totals_finite,
    compute_between_squares,
    compute_squared_rounding_errors,
    count_nonempty_clusters,
    sum_cluster_totals,
    zero_if_rounding_error,
)
from ..backends.operations.moments import OverallMean, center_centroids, compute_overall_mean
from ..backends.operations.score_rules import fill_masked
from ..data.data import Partition
from .autodiff import select_kernel_backend
from .context import Context
from .distances import Points
from .moments import Moments, moments
from .statistic import statistic

_MIN_ACCURATE_SQUARE = 2.0**-1030  # a smaller subnormal float has too few significant bits


class Clusters:
    """Per-cluster statistics and their totals, computed lazily from the moments.

    Distances are in units of `scale`. An unused cluster code has a zero count, a zero squared error and a
    finite centroid. For a batch, every array has a leading batch axis.
    """

    def __init__(self, backend: Backend, moments: Moments, item_scales: Array | None = None) -> None:
        self.backend, self.moments, self.counts = backend, moments, moments.counts
        self.n_clusters, self.n_features = moments.anchors.shape[-2:]
        self.scale: Any = 1.0 if moments.scale is None else moments.scale
        self.scale = self.scale if item_scales is None else self.scale * item_scales
        self._is_unscaled = moments.scale is None and item_scales is None
        self.totals = sum_cluster_totals(backend, moments.counts, moments.squares)
        self.n = self.totals.total_weight
        """N: the total weight of the rows."""
        self.ssw = self.totals.within_squares
        """SSW: the within-cluster sum of squares."""

    @cached_property
    def k(self) -> Array:
        """K: the number of non-empty clusters, as a float."""
        precomputed = self.totals.nonempty_count
        return count_nonempty_clusters(self.backend, self.counts) if precomputed is None else precomputed

    @cached_property
    def cluster_sse(self) -> Array:
        """Each cluster's sum of squared distances to its centroid."""
        squares = self.moments.squares
        return squares[..., 0] if squares.shape[-1] == 1 else self.backend.xp.sum(squares, axis=-1)

    def unscale_squares(self, squares: Array) -> Array:
        """Convert squared distances from units of `scale` to the units of X."""
        return squares if self._is_unscaled else squares * self.scale * self.scale

    @cached_property
    def is_nonempty(self) -> Array:
        return self.counts > 0

    @cached_property
    def log_scale(self) -> Array:
        return self.backend.xp.log(self.backend.full((), 1.0) * self.scale)

    def divide_by_counts(self, sums: Array) -> Array:
        counts = self.backend.replace_zeros_with_one(self.counts)
        return sums / (counts if sums.ndim == counts.ndim else counts[..., None])

    def compute_mean(self, values: Array) -> Array:
        """Return the unweighted mean of per-cluster `values` over the non-empty clusters."""
        return self.backend.xp.sum(fill_masked(self.backend, values, self.counts == 0, 0.0), axis=-1) / self.k

    def mask_empty_clusters(self, distances: Array) -> Array:
        """Return the (points, clusters) `distances` with infinity in the columns of empty clusters."""
        if self.backend.can_sync and bool(self.backend.xp.all(self.is_nonempty)):
            return distances
        return self.backend.xp.where(self.is_nonempty[..., None, :], distances, math.inf)

    @cached_property
    def overall_mean(self) -> OverallMean:
        return compute_overall_mean(
            self.backend, self.counts, self.n, self.moments.anchors, self.moments.offsets
        )

    def center_centroids(self, dtype: Any) -> Array:
        """Return the centroids minus the overall mean, without caching them."""
        anchors, offsets = self.moments.anchors, self.moments.offsets
        return center_centroids(self.backend, anchors, offsets, self.overall_mean, dtype)

    @cached_property
    def centered_centroids(self) -> Array:
        """The centroids minus the overall mean."""
        return self.center_centroids(self.backend.float_dtype)

    @cached_property
    def squared_norms(self) -> Array:
        """The squared norms of `centered_centroids`."""
        precomputed = self.overall_mean.squared_norms
        if precomputed is None:
            return self.backend.compute_squared_norms(self.centered_centroids)
        return precomputed

    @cached_property
    def centroids(self) -> Points:
        return Points(self.moments.anchors, self.moments.offsets, self.centered_centroids, self.squared_norms)

    @cached_property
    def squared_rounding_errors(self) -> Array:
        """A bound on each centroid's squared rounding error. A squared distance within it counts as zero."""
        return compute_squared_rounding_errors(self.backend, self.moments.central)

    @cached_property
    def ssb(self) -> Array:
        """SSB: the between-cluster sum of squares, or 0 if it is within the centroids' rounding error."""
        backend, xp = self.backend, self.backend.xp
        kernel_backend = select_kernel_backend(backend, compute_between_squares, self.moments.offsets)
        # The hand-written gradient takes the counts as constants. Those of soft assignments may not be.
        if kernel_backend and not (backend.is_differentiable and get_backend(self.counts).is_differentiable):
            return self._compute_ssb_by_kernel(kernel_backend)
        ssb = xp.sum(self.counts * self.squared_norms, axis=-1)
        if backend.can_sync and bool(xp.all(ssb > 1e-9 * self.ssw)):
            return ssb
        return zero_if_rounding_error(backend, ssb, self.moments.central)

    def detach(self, kernel_backend: Backend) -> "Clusters":
        """Return the same statistics outside autograd, without computing the totals again."""
        if not self.backend.is_differentiable:
            return self
        detached = object.__new__(Clusters)
        # Skip the cached properties, which are the only instance attributes that are also in the class.
        vars(detached).update({name: x for name, x in vars(self).items() if name not in vars(Clusters)})
        detached.backend = kernel_backend
        detached.moments, detached.ssw = self.moments.map_arrays(detach), detach(self.ssw)
        detached.totals = self.totals._replace(within_squares=detached.ssw)
        return detached

    def _compute_ssb_by_kernel(self, kernel_backend: Backend) -> Array:
        backend, detached = self.backend, self.detach(kernel_backend)
        central, centered = detached.moments.central, detached.centered_centroids
        ssb = compute_between_squares(kernel_backend, central, centered)
        if not backend.is_differentiable:
            return ssb

        def compute_vjp(_: Array, grad_ssb: Array) -> tuple[Array]:
            return (centered * (central.counts * (2 * grad_ssb[..., None]))[..., None],)

        def recompute_outputs(offsets: Array) -> tuple[Array]:
            mean = compute_overall_mean(backend, central.counts, detached.n, central.anchors, offsets)
            return (compute_between_squares(backend, central, mean.centered),)

        return backend.apply_custom_vjp((self.moments.offsets,), (ssb,), compute_vjp, recompute_outputs)[0]

    @cached_property
    def between_factor(self) -> Array:
        """M, of shape (K, D), such that the between-cluster scatter matrix is M'M."""
        # Reading `centered_centroids` would cache a second (K, D) array.
        return self.backend.sqrt(self.counts)[..., None] * self.center_centroids(self.backend.float_dtype)


@statistic(moments)
def clusters(context: Context) -> Clusters:
    data, flat_moments = context.data, moments(context)
    item_moments = flat_moments.map_arrays(data.unflatten_batch) if data.batch_size else flat_moments
    stats = Clusters(context.backend, item_moments, data.item_scales)
    if not (context.backend.can_sync and data.has_rows):  # X was not checked for NaN or infinity
        context.mark_invalid_unless(are_totals_finite(stats.totals))
    return stats


def validate_column_scale(context: Context, squares: Array, offsets: Array) -> None:
    """Reject X if a column's sum of `squares` underflows, for metrics that weight all columns equally.

    All columns are divided by the same scale, so a small one can underflow. A zero in `squares` is an
    underflow, and not a constant column, if the column's per-cluster `offsets` are tiny but nonzero.
    """
    xp = context.xp
    if context.data.eps > FLOAT64_EPS or not (context.backend.can_sync and context.backend.has_float64):
        return
    if bool(xp.any(is_small := squares < _MIN_ACCURATE_SQUARE)):
        has_tiny_offset = xp.any((offsets != 0) & (xp.abs(offsets) < 2.0**-500), axis=-2)
        context.validate_or_defer(
            ~(is_small & ((squares > 0) | has_tiny_offset)),
            "The squares of a column of X underflow: its variance is too small relative to the largest "
            "values in X, or sample_weight is too small. Standardize the columns, and scale sample_weight "
            "so that it counts rows.",
        )


def reduce_scaled_rows[T](
    context: Context, function: Callable[[Partition], T], merge: Callable[[T, T], T] = add
) -> T:
    """Call `Data.reduce` with the rows divided by the same scale as the moments."""
    scale = moments(context).scale
    if scale is None:
        return context.data.reduce(function, merge)
    return context.data.reduce(lambda partition: function(partition.replace(scale=scale)), merge)


def split_clusters(context: Context, max_cluster_count: int) -> list[slice]:
    """Split the cluster codes into slices of at most `max_cluster_count`.

    Selecting the rows of a slice needs a sync. Without syncs, or for a batch, return a single slice.
    """
    n_clusters = moments(context).counts.shape[0]
    can_split = context.backend.can_sync and not context.data.batch_size
    return split_into_slices(n_clusters, max_cluster_count if can_split else n_clusters)


@statistic(syncs=True, needs_rows=True)
def cluster_count(context: Context) -> int:
    """Return the number of non-empty clusters."""
    if not context.data.n_rows:
        return 0
    cluster_weights = context.data.reduce(Partition.compute_cluster_weights, add)
    return int(context.xp.count_nonzero(cluster_weights > 0))
