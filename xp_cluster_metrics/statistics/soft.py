"""Moments, scatter matrices and counts of soft assignments, by matrix products that cost O(N K D).

Products about a common origin cancel for tight clusters that are far from it. To avoid that, a row's
dominant (largest) assignment uses its residual from that cluster, and only its minor (other) assignments use
its residual from the origin. Intermediate arrays have a leading batch axis, of length 1 for unbatched input.
"""

from functools import partial
from typing import NamedTuple

from ..backends import Backend
from ..backends.arrays import Array, detach, get_sample_stride, split_into_slices
from ..backends.operations.moments import CentralMoments
from ..backends.operations.row_view import Centers
from ..data.data import Partition


def _compute_weighted_assignments(partition: Partition) -> Array:
    """Return the soft assignments times the sample weights, of shape (batch, rows, clusters)."""
    assignments = partition.backend.astype(partition.soft_assignments)
    return partition.unflatten_batch(partition.apply_weights(assignments))


def _gather_batched_rows(partition: Partition) -> Array:
    """Return the scored rows as a dense array of shape (batch, rows, features)."""
    return partition.unflatten_batch(partition.backend.to_dense(partition.gather_values()))


def _is_nonempty(backend: Backend, counts: Array) -> Array:
    """Return whether `counts` are safe divisors. NaN gives True, so that it propagates to the result."""
    return ~(counts <= backend.min_divisor)


def _select_origin(backend: Backend, X: Array) -> Array:
    """Return a point near each item's mean. In a constant column it has exactly that column's value."""
    first_row, sample = detach(X[:, :1, :]), detach(X[:, :: get_sample_stride(X.shape[1]), :])
    return first_row + backend.xp.mean(sample - first_row, axis=1, keepdims=True)


def _split_dominant_assignments(backend: Backend, assignments: Array) -> tuple[Array, Array, Array]:
    """Return each row's most probable cluster, and `assignments` masked to it and to the other clusters."""
    xp = backend.xp
    dominant_codes = backend.astype(xp.argmax(detach(assignments), axis=2), backend.int_dtype)
    is_dominant = dominant_codes[..., None] == backend.arange(assignments.shape[2])
    return dominant_codes, xp.where(is_dominant, assignments, 0.0), xp.where(is_dominant, 0.0, assignments)


def _is_accurate(partition: Partition, uncentered_squares: Array, central_squares: Array) -> bool:
    """Return False if too many digits canceled in `central_squares`. Without syncs, return True."""
    backend = partition.backend
    max_cancellation = 2.0**28 if partition.is_low_precision else 2.0**17 if backend.has_float64 else 2.0**6
    if not backend.can_sync:
        return True
    return bool(backend.xp.all(uncentered_squares <= max_cancellation * central_squares))


def expand_to_weighted_rows(partition: Partition) -> Partition:
    """Return hard labels with one weighted row per nonzero assignment. This is accurate, but slow."""
    backend, n_clusters = partition.backend, partition.soft_assignments.shape[1]
    weights = backend.xp.reshape(partition.apply_weights(backend.astype(partition.soft_assignments)), (-1,))
    flat_indices = backend.flatnonzero(detach(weights) > 0)
    without_assignments = partition.replace(soft_assignments=None, class_probabilities=None)
    expanded = without_assignments.select_rows(flat_indices // n_clusters)
    codes = expanded.codes + flat_indices % n_clusters
    return expanded.replace(codes=codes, weights=backend.take(weights, flat_indices))


class _SoftSums(NamedTuple):
    """Per item and cluster, the weighted sums of 1, of the residuals and of the squared residuals."""

    counts: Array
    sums: Array
    squares: Array


def compute_soft_moments(partition: Partition, per_feature: bool) -> CentralMoments | None:
    """Return the moments of the soft assignments, or None if a check shows that too many digits canceled."""
    backend, xp, n_features = partition.backend, partition.backend.xp, partition.n_features
    X, assignments = _gather_batched_rows(partition), _compute_weighted_assignments(partition)
    origin = _select_origin(backend, X)

    def multiply(a: Array, b: Array) -> Array:
        return a * b if per_feature else xp.sum(a * b, axis=2, keepdims=True)

    def concatenate_powers(residuals: Array) -> Array:
        return xp.concat(
            [xp.ones_like(residuals[..., :1]), residuals, multiply(residuals, residuals)], axis=2
        )

    def sum_powers(weights: Array, powers: Array) -> _SoftSums:
        totals = weights.mT @ powers
        return _SoftSums(totals[..., :1], totals[..., 1 : 1 + n_features], totals[..., 1 + n_features :])

    def center_sums(totals: _SoftSums, anchors: Array, squares_about_origin: Array) -> CentralMoments | None:
        is_nonempty = _is_nonempty(backend, totals.counts)
        counts, sums, squares = (xp.where(is_nonempty, total, 0.0) for total in totals)
        offsets = sums / backend.replace_zeros_with_one(counts)
        squares = xp.abs(squares - multiply(sums, offsets))
        if not _is_accurate(partition, xp.where(is_nonempty, squares_about_origin, 0.0), squares):
            return None
        batched = counts[..., 0], xp.broadcast_to(anchors, sums.shape), offsets, squares
        return CentralMoments(*(xp.reshape(x, (-1, *x.shape[2:])) for x in batched))

    if backend.can_sync:  # try the common origin alone, which needs half as many products
        totals = sum_powers(assignments, concatenate_powers(X - origin))
        if moments := center_sums(totals, origin, totals.squares):
            return moments
    anchor_indices = backend.astype(xp.argmax(detach(assignments), axis=1), backend.int_dtype)
    anchors = backend.take_batched(detach(X), anchor_indices)
    dominant_codes, dominant_weights, minor_weights = _split_dominant_assignments(backend, assignments)
    dominant = sum_powers(
        dominant_weights, concatenate_powers(X - backend.take_batched(anchors, dominant_codes))
    )
    minor = sum_powers(minor_weights, concatenate_powers(X - origin))
    shifts = anchors - origin  # moves the minor sums from the origin to the anchors
    totals = _SoftSums(
        dominant.counts + minor.counts,
        dominant.sums + (minor.sums - minor.counts * shifts),
        dominant.squares + (minor.squares + multiply(shifts, minor.counts * shifts - 2 * minor.sums)),
    )
    return center_sums(totals, anchors, minor.squares)


def compute_soft_scatter(partition: Partition, centers: Centers, basis: Array | None) -> Array | None:
    """Return each item's pooled scatter in `basis`, or None if a check shows too much cancellation."""
    backend, xp, X = partition.backend, partition.backend.xp, _gather_batched_rows(partition)
    dominant_codes, dominant_weights, minor_weights = _split_dominant_assignments(
        backend, _compute_weighted_assignments(partition)
    )
    origin, anchors = _select_origin(backend, X), partition.unflatten_batch(centers.points)
    residuals = X - backend.take_batched(anchors, dominant_codes)
    points, centroids = X - origin, anchors - origin
    if centers.offsets is not None:
        offsets = partition.unflatten_batch(centers.offsets)
        residuals = residuals - backend.take_batched(offsets, dominant_codes)
        centroids = centroids + offsets
    if basis is not None:
        residuals, points, centroids = residuals @ basis, points @ basis, centroids @ basis

    def compute_weighted_scatter(vectors: Array, weights: Array) -> Array:
        return vectors.mT @ (vectors * weights[..., None])

    point_scatter = compute_weighted_scatter(points, xp.sum(minor_weights, axis=2))
    cross_products = (minor_weights.mT @ points).mT @ centroids
    scatter = compute_weighted_scatter(residuals, xp.sum(dominant_weights, axis=2)) + (
        point_scatter
        - (cross_products + cross_products.mT)
        + compute_weighted_scatter(centroids, xp.sum(minor_weights, axis=1))
    )
    is_accurate = _is_accurate(partition, xp.linalg.diagonal(point_scatter), xp.linalg.diagonal(scatter))
    return scatter if is_accurate else None


def compute_soft_cluster_scatters(partition: Partition, centers: Centers, bases: Array | None) -> Array:
    """Return each cluster's scatter, of shape (K, D, D). It costs O(N K D^2), in chunks of clusters."""
    backend, xp, n_features = partition.backend, partition.backend.xp, partition.n_features
    X = _gather_batched_rows(partition)[:, None, ...]
    assignments = _compute_weighted_assignments(partition).mT
    anchors = partition.unflatten_batch(centers.points)
    offsets, bases = (None if x is None else partition.unflatten_batch(x) for x in (centers.offsets, bases))

    def compute_chunk(cluster_slice: slice, X: Array, assignments: Array) -> Array:
        residuals = X - anchors[:, cluster_slice, None, :]
        residuals = residuals if offsets is None else residuals - offsets[:, cluster_slice, None, :]
        residuals = residuals if bases is None else residuals @ bases[:, cluster_slice, ...]
        return residuals.mT @ (residuals * assignments[:, cluster_slice, :, None])

    chunk_size = backend.get_chunk_size(partition.n_rows * n_features)
    scatters = [
        backend.call_with_checkpoint(partial(compute_chunk, cluster_slice), X, assignments)
        for cluster_slice in split_into_slices(assignments.shape[1], chunk_size)
    ]
    return xp.reshape(xp.concat(scatters, axis=1), (-1, n_features, n_features))


def compute_soft_tables(partition: Partition) -> Array:
    """Return the counts of shape (batch, classes, clusters), if the classes or the clusters are soft."""
    counts = _sum_joint_probabilities(partition)
    return partition.backend.xp.where(_is_nonempty(partition.backend, counts), counts, 0.0)


def _sum_joint_probabilities(partition: Partition) -> Array:
    backend, xp, batch_size = partition.backend, partition.backend.xp, partition.batch_size or 1
    if partition.soft_assignments is None:
        class_weights = partition.apply_weights(backend.astype(partition.class_probabilities))
        counts = backend.segment_sum(class_weights, partition.codes, partition.n_clusters)
        return partition.unflatten_batch(counts).mT
    assignments = _compute_weighted_assignments(partition)
    if partition.class_probabilities is not None:
        return partition.unflatten_batch(backend.astype(partition.class_probabilities)).mT @ assignments
    if partition.class_codes is None:
        return xp.sum(assignments, axis=1, keepdims=True)
    item_offsets = backend.arange(batch_size)[:, None] * partition.n_classes
    class_codes = xp.reshape(partition.unflatten_batch(partition.class_codes) + item_offsets, (-1,))
    flat_assignments = xp.reshape(assignments, partition.soft_assignments.shape)
    counts = backend.segment_sum(flat_assignments, class_codes, batch_size * partition.n_classes)
    return partition.unflatten_batch(counts)
