"""Per-cluster counts, centroids and squared errors, computed in one pass over X and mergeable.

A centroid is stored as an anchor, which is one of the cluster's own rows, plus a small offset. Residuals
from the anchor are exact or nearly so however far the cluster is from the origin, and exactly zero where
it is constant.
"""

import enum
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ..backends import Backend
from ..backends.arrays import FLOAT64_EPS, Array, detach, is_symbolic
from ..backends.operations.moments import (
    AnchoredMoments,
    CentralMoments,
    center_sums,
    compute_anchored_moments,
    merge_central_moments,
)
from ..backends.operations.padded_segments import PaddedSegments, should_use_padded_segments
from ..backends.operations.residuals import (
    compute_residual_gradient,
    compute_weighted_residuals,
    sum_residuals,
)
from ..backends.operations.row_view import Centers, should_use_atomics
from ..data.data import Partition, compute_safe_scale
from .autodiff import attach_custom_vjp, detach_for_custom_vjp
from .context import Context, Plan
from .scatter.cholesky import compress_factor, factorize_scatter
from .scatter.matrices import compute_cluster_scatters, compute_pooled_scatter, should_split_products
from .soft import compute_soft_moments, expand_to_weighted_rows
from .statistic import Mergeable, statistic

_MAX_CANCELLATION = 2.0**10  # the largest ratio of the squares about an anchor to those about the centroid
_MAX_FACTOR_ASPECT = 4  # a factor grows to this many rows per column before it is compressed to a square


class Moments(NamedTuple):
    """The field names up to `within_root` are keys of the saved state."""

    counts: Array
    anchors: Array
    offsets: Array
    squares: Array
    """Squared errors: (K, D) if they were requested per feature, else (K, 1)."""
    cluster_roots: Array | None = None
    """Per cluster, R such that its scatter is R'R. Set only by an accumulator, which can't reread rows."""
    within_root: Array | None = None
    """R, with any number of rows, such that the pooled scatter is R'R. Set only by an accumulator."""
    scale: Any = None
    """The power of two that X was divided by, if any."""
    within: Array | None = None
    """The pooled scatter, if the same pass computed it."""

    @property
    def central(self) -> CentralMoments:
        return CentralMoments(self.counts, self.anchors, self.offsets, self.squares)

    def get_cluster_arrays(self) -> dict[str, Array]:
        """Return the fields that have a row per cluster, by name."""
        arrays = self.central._asdict()
        return arrays if self.cluster_roots is None else arrays | {"cluster_roots": self.cluster_roots}

    def get_arrays(self) -> dict[str, Array]:
        """Return the fields that an accumulator stores, by name."""
        arrays = self.get_cluster_arrays()
        return arrays if self.within_root is None else arrays | {"within_root": self.within_root}

    def select_clusters(self, backend: Backend, clusters: Array | slice) -> "Moments":
        selected = {name: backend.take(x, clusters) for name, x in self.get_cluster_arrays().items()}
        return self._replace(**selected)

    def map_arrays(self, function: Callable[[Array], Array]) -> "Moments":
        return Moments(**{name: function(x) for name, x in self.get_arrays().items()}, scale=self.scale)

    def rescale(self, scale: Any) -> "Moments":
        if (factor := (self.scale or 1.0) / (scale or 1.0)) == 1:
            return self
        scaled = self.map_arrays(lambda x: x * factor)
        return scaled._replace(counts=self.counts, squares=scaled.squares * factor, scale=scale)

    def get_centers(self, partition: Partition) -> Centers:
        """Return the centroids. For low-precision X one float holds enough digits, which saves a gather."""
        backend = partition.backend
        # For a device kernel on a small batch, the addition is a launch that costs more than the gather.
        is_launch_bound = (
            backend.kernels and backend.is_accelerator and should_use_atomics(partition.to_row_view())
        )
        if partition.is_low_precision and not is_launch_bound:
            return Centers(self.anchors + self.offsets)
        return Centers(self.anchors, self.offsets)


def get_common_scale(first: Moments, second: Moments) -> Any:
    scale = max(first.scale or 1.0, second.scale or 1.0)
    return None if scale == 1 else scale


def merge_moments(backend: Backend, first: Moments, second: Moments, eps: float = FLOAT64_EPS) -> Moments:
    """Return the moments of the union of two disjoint sets of rows, the less precise of which has `eps`."""
    xp, scale, n_features = backend.xp, get_common_scale(first, second), first.anchors.shape[1]
    first, second = first.rescale(scale), second.rescale(scale)
    merged, corrections = merge_central_moments(backend, first.central, second.central)
    cluster_roots, within_root = first.cluster_roots, first.within_root
    if cluster_roots is not None:
        stacked = xp.concat([cluster_roots, second.cluster_roots, corrections[:, None, :]], axis=1)
        cluster_roots = compress_factor(backend, stacked, eps, n_features)
    if within_root is not None:
        max_row_count = _MAX_FACTOR_ASPECT * n_features if backend.can_sync else n_features
        stacked = xp.concat([within_root, second.within_root, corrections])
        within_root = compress_factor(backend, stacked, eps, max_row_count)
    return Moments(*merged, cluster_roots, within_root, scale)


class MomentsAlgorithm(enum.Enum):
    ORIGIN = enum.auto()
    """Sums about the origin, which need no anchors. Falls back to `ANCHORED` if they cancel."""
    ANCHORED = enum.auto()
    """Sums about one row of each cluster, by `sum_residuals`."""
    PADDED_SEGMENTS = enum.auto()
    """Anchored sums over sorted rows, for a device without a kernel. Can also compute the pooled scatter."""


def select_moments_algorithm(partition: Partition, with_scatter: bool) -> MomentsAlgorithm:
    backend = partition.backend
    if backend.is_accelerator:
        is_large = should_use_padded_segments(backend, partition.to_row_view())
        if is_large and (with_scatter or not sum_residuals.has_kernel(backend)):
            return MomentsAlgorithm.PADDED_SEGMENTS
    elif partition.is_low_precision and partition.is_unscaled and partition.n_rows > 4 * partition.n_clusters:
        return MomentsAlgorithm.ORIGIN
    return MomentsAlgorithm.ANCHORED


@lru_cache(maxsize=16)
def _make_origins(backend: Backend, shape: tuple[int, int]) -> Array:
    """Return read-only anchors at the origin, as a view of one zero."""
    return backend.xp.broadcast_to(backend.zeros(), shape)


def _sum_about_origin(partition: Partition, per_feature: bool) -> CentralMoments | None:
    """Return the moments from sums about the origin, or None if too many digits cancel in the squares."""
    backend, xp = partition.backend, partition.backend.xp
    totals = sum_residuals(backend, partition.to_row_view(), None, per_feature)
    result, uncentered_squares = center_sums(backend, totals, _make_origins(backend, totals.sums.shape))
    max_cancellation = 16 * _MAX_CANCELLATION
    # This first check always fails for an empty or single-row cluster.
    if bool(xp.all(uncentered_squares < max_cancellation * result.squares)):
        return result
    if partition.weights is None:  # a single row has no error, and so no cancellation
        has_several_rows = result.counts[:, None] > 1
        result = result._replace(squares=result.squares * has_several_rows)
        uncentered_squares = uncentered_squares * has_several_rows
    return result if bool(xp.all(uncentered_squares - max_cancellation * result.squares <= 0)) else None


def _sum_padded_segments(
    partition: Partition, anchors: Array | None, per_feature: bool, with_scatter: bool
) -> tuple[AnchoredMoments, Array | None]:
    """Return the moments, and the pooled scatter if `with_scatter`."""
    segments = PaddedSegments(partition.backend, partition.to_row_view())
    anchors = segments.select_anchors() if anchors is None else anchors
    totals, scatter = segments.sum_residuals(anchors, per_feature, with_scatter)
    result = center_sums(partition.backend, totals, anchors)
    if not with_scatter:
        return result, None
    offsets, counts = result.moments.offsets, result.moments.counts
    return result, scatter - (offsets * counts[:, None]).T @ offsets


def _is_in_safe_range(partition: Partition, result: AnchoredMoments) -> bool:
    """Return whether the squares show no NaN, overflow or underflow."""
    xp, has_float64 = partition.backend.xp, partition.backend.has_float64
    total = float(xp.sum(detach(result.uncentered_squares)))
    if partition.eps > FLOAT64_EPS or partition.unit_length:
        return total < xp.inf and has_float64
    return (
        2.0**-600 < total < 2.0**750
        and float(xp.max(xp.abs(result.moments.anchors))) < 2.0**340
        and has_float64
    )


def get_max_single_pass_rows(eps: float) -> int:
    """Return how many rows can be summed sequentially, at input precision `eps`, without a second pass.

    If the anchor is an outlier, the error after n rows is up to n² roundings.
    """
    return 2**17 if eps > FLOAT64_EPS else 2**11


def _needs_second_pass(partition: Partition, result: AnchoredMoments, algorithm: MomentsAlgorithm) -> bool:
    """Return whether an outlier anchor canceled too many digits; without syncs, whether it could have."""
    backend = partition.backend
    if backend.can_sync and backend.has_float64:
        return bool(backend.xp.any(result.uncentered_squares > _MAX_CANCELLATION * result.moments.squares))
    if not partition.is_low_precision or partition.weight_eps:
        return True
    if algorithm is MomentsAlgorithm.PADDED_SEGMENTS or sum_residuals.has_kernel(backend):
        return False  # both sum by segments, which keeps the rounding error small
    rows_per_item = partition.n_rows // (partition.batch_size or 1)
    return is_symbolic(rows_per_item) or rows_per_item > get_max_single_pass_rows(partition.eps)


def compute_moments(
    partition: Partition, per_feature: bool = False, may_rescale: bool = True, with_scatter: bool = False
) -> Moments:
    """Return the moments of hard labels. `with_scatter` adds the pooled scatter, if that saves a pass."""
    backend = partition.backend
    # With fewer features, a second and better conditioned pass is cheap.
    with_scatter = (
        with_scatter
        and partition.is_low_precision
        and partition.weight_eps is None
        and partition.n_features >= 256
        and not is_symbolic(partition.n_rows)
        and partition.n_rows >= partition.n_features
    )
    algorithm = select_moments_algorithm(partition, with_scatter)
    if algorithm is MomentsAlgorithm.ORIGIN and (unanchored := _sum_about_origin(partition, per_feature)):
        return Moments(*unanchored)

    def run_pass(partition: Partition, anchors: Array | None = None) -> tuple[AnchoredMoments, Array | None]:
        if algorithm is MomentsAlgorithm.PADDED_SEGMENTS:
            return _sum_padded_segments(partition, anchors, per_feature, with_scatter)
        return compute_anchored_moments(backend, partition.to_row_view(), anchors, per_feature), None

    if may_rescale and not (backend.can_sync or partition.is_low_precision):
        partition = partition.replace(scale=compute_safe_scale(backend, partition.compute_magnitude()))
    result, within = run_pass(partition)
    if backend.can_sync and not _is_in_safe_range(partition, result):
        scale = float(compute_safe_scale(backend, partition.compute_magnitude()))
        if scale != 1 and not partition.unit_length:
            partition = partition.replace(scale=scale)
            result, within = run_pass(partition)
    if _needs_second_pass(partition, result, algorithm):
        result, within = run_pass(partition, detach(result.moments.anchors + result.moments.offsets))
    return Moments(*result.moments, scale=partition.scale, within=within)


def _compute_moments_with_custom_vjp(
    partition: Partition, detached: Partition, per_feature: bool, may_rescale: bool
) -> Moments:
    """Compute on the `detached` partition, and attach the hand-written gradient to `partition`."""
    kernel_backend, result = detached.backend, compute_moments(detached, per_feature, may_rescale)
    template = detached.replace(X=None, scale=result.scale)

    def compute_vjp(X: Array, grad_offsets: Array, grad_squares: Array) -> Array:
        scaled = template.replace(X=X)
        shifts = grad_offsets / kernel_backend.replace_zeros_with_one(result.counts)[:, None]
        gradient = compute_residual_gradient(
            kernel_backend, scaled.to_row_view(), result.get_centers(scaled), 2 * grad_squares, shifts
        )
        return gradient if result.scale is None else gradient / result.scale

    def recompute_outputs(partition: Partition) -> tuple[Array, ...]:
        recomputed = compute_moments(partition, per_feature, may_rescale)
        return recomputed.offsets, recomputed.squares

    counts, anchors = map(partition.backend.wrap_without_copy, (result.counts, result.anchors))
    offsets, squares = attach_custom_vjp(
        partition, kernel_backend, (result.offsets, result.squares), compute_vjp, recompute_outputs
    )
    return Moments(counts, anchors, offsets, squares, scale=result.scale)


def _summarize_soft_assignments(partition: Partition, per_feature: bool, may_rescale: bool) -> Moments:
    backend = partition.backend
    if backend.can_sync:
        magnitude = backend.replace_zeros_with_one(partition.compute_magnitude())
        scale = float(compute_safe_scale(backend, magnitude))
        partition = partition if scale == 1 else partition.replace(scale=scale)
    elif may_rescale and not partition.is_low_precision:
        partition = partition.replace(scale=compute_safe_scale(backend, partition.compute_magnitude()))

    def reduce_chunk(chunk: Partition) -> Moments:
        if central := compute_soft_moments(chunk, per_feature):
            return Moments(*central)
        return compute_moments(expand_to_weighted_rows(chunk), per_feature)._replace(scale=None)

    if partition.batch_size:
        return reduce_chunk(partition)._replace(scale=partition.scale)
    elements_per_row = partition.n_features + partition.soft_assignments.shape[1]
    result = partition.reduce_chunks(reduce_chunk, partial(merge_moments, backend), elements_per_row, 4)
    return result._replace(scale=partition.scale)


def needs_factors(plan: Plan) -> bool:
    return pooled_factor.is_in(plan) or cluster_factors.is_in(plan)


def _add_factors(result: Moments, partition: Partition, plan: Plan) -> Moments:
    backend, centers = partition.backend, result.get_centers(partition)

    def factorize(compute_matrices: Callable[..., Array]) -> Array:
        compute_in_basis = partial(compute_matrices, partition, centers)
        return factorize_scatter(backend, compute_in_basis(), compute_in_basis, partition.eps).upper

    if cluster_factors.is_in(plan):
        result = result._replace(cluster_roots=factorize(compute_cluster_scatters))
    if not pooled_factor.is_in(plan):
        return result
    # Without syncs, the merge factorizes in any case, and a second factorization would add only launches.
    is_launch_bound = not backend.can_sync and partition.n_rows <= backend.get_chunk_size(
        partition.n_features
    )
    has_few_rows = partition.n_rows <= _MAX_FACTOR_ASPECT * partition.n_features
    if (is_launch_bound or has_few_rows) and partition.soft_assignments is None:
        residuals = compute_weighted_residuals(backend, partition.to_row_view(), centers)
        return result._replace(within_root=residuals)
    return result._replace(within_root=factorize(compute_pooled_scatter))


def summarize_moments(partition: Partition, plan: Plan) -> Moments:
    backend, per_feature = partition.backend, column_squares.is_in(plan)
    # Without a sync, separate batches can't choose a common scale.
    may_rescale = not (plan.streaming or partition.batch_size)
    needs_scatter = may_rescale and pooled_factor.is_in(plan)
    # With syncs or kernels, float32 products may suffice for the scatter, which is faster than one pass.
    with_scatter = needs_scatter and not (backend.can_sync or backend.kernels)
    # Split products take the scatter's exact diagonal from the per-feature squares.
    per_feature = per_feature or (needs_scatter and should_split_products(partition))
    if backend.is_differentiable and not with_scatter and (partitions := detach_for_custom_vjp(partition)):
        return _compute_moments_with_custom_vjp(*partitions, per_feature, may_rescale)
    if partition.soft_assignments is None:
        result = compute_moments(partition, per_feature, may_rescale, with_scatter)
    else:
        result = _summarize_soft_assignments(partition, per_feature, may_rescale)
    if plan.streaming and needs_factors(plan):
        return _add_factors(result, partition.replace(scale=result.scale), plan)
    return result


moments = Mergeable("moments", summarize_moments, merge_moments)


@statistic(moments)
def column_squares(context: Context) -> Array:
    """Return each cluster's squared error in each column."""
    return context.data.add_batch_axis(moments(context).squares)


@statistic(moments)
def pooled_factor(context: Context) -> Array | None:
    """Return `Moments.within_root`. An accumulator stores it only if its plan includes this statistic."""
    return moments(context).within_root


@statistic(moments)
def cluster_factors(context: Context) -> Array | None:
    """Return `Moments.cluster_roots`. An accumulator stores them only if its plan includes this statistic."""
    return moments(context).cluster_roots
