"""Kernels over per-cluster moments."""

from typing import Any

import numpy as np
from numpy import ndarray

from ...arrays import Array, fits_float32
from ...backend import Backend
from ...operations import moments as operations
from ...operations.moments import CentralMoments, MergedCentroids, OverallMean
from ...operations.residuals import ResidualSums
from ...operations.row_view import RowView
from ...operations.segment_sums import find_cluster_rows
from .jit import KERNELS, as_input, compile_exact, compile_fastmath
from .residuals import compute_residual, sum_chunk_residuals


@compile_fastmath
def central_moments_kernel(
    counts: ndarray, sums: ndarray, squares: ndarray, central_squares: ndarray
) -> None:
    for k in range(counts.size):
        inverse_count, squared_norm = 1 / counts[k] if counts[k] else 0.0, 0.0
        for j in range(sums.shape[1]):
            sums[k, j] = sums[k, j] / counts[k] if inverse_count else 0.0
            squared_norm += sums[k, j] * sums[k, j]
        for j in range(squares.shape[1]):
            squared_mean = squared_norm if squares.shape[1] == 1 else sums[k, j] ** 2
            central_squares[k, j] = abs(squares[k, j] - counts[k] * squared_mean)


@KERNELS.register(operations.convert_to_central_moments)
def convert_to_central_moments(backend: Backend, totals: ResidualSums) -> tuple[Array, Array]:
    central_squares = np.empty(totals.squares.shape)
    central_moments_kernel(*totals, central_squares)
    return totals.sums, central_squares


@compile_exact
def merge_centroids_kernel(
    first: tuple[ndarray, ...],
    second: tuple[ndarray, ...],
    anchors: ndarray,
    offsets: ndarray,
    corrections: ndarray,
) -> None:
    first_counts, first_anchors, first_offsets = first
    second_counts, second_anchors, second_offsets = second
    for k in range(len(anchors)):
        count = first_counts[k]
        fraction = second_counts[k] / (count + second_counts[k]) if second_counts[k] else 0.0
        factor = np.sqrt(count * fraction)
        new_anchor, new_offset = second_anchors[k], second_offsets[k]
        old_anchor = first_anchors[k] if count > 0 else new_anchor
        old_offset = first_offsets[k] if count > 0 else new_offset
        for j in range(anchors.shape[1]):
            step = (new_anchor[j] - old_anchor[j]) + (new_offset[j] - old_offset[j])
            anchors[k, j], offsets[k, j] = old_anchor[j], old_offset[j] + fraction * step
            corrections[k, j] = factor * step


@KERNELS.register(operations.merge_centroids)
def merge_centroids(backend: Backend, first: CentralMoments, second: CentralMoments) -> MergedCentroids:
    merged = MergedCentroids._make(np.empty(first.anchors.shape) for _ in range(3))
    inputs = (tuple(map(as_input, (x.counts, x.anchors, x.offsets))) for x in (first, second))
    merge_centroids_kernel(*inputs, *merged)
    return merged


@KERNELS.register(operations.update_moments_welford)
def update_moments_welford(backend: Backend, moments: CentralMoments, view: RowView) -> CentralMoments:
    if not fits_float32(view.X):  # rounding `anchors + offsets` below would lose digits of float64 rows
        return operations.update_moments_welford.portable(backend, moments, view)
    anchors = moments.anchors
    if np.count_nonzero(moments.counts) < len(moments.counts):
        new_anchors = view.select_rows(backend, find_cluster_rows(backend, view.codes, view.n_clusters))
        anchors = np.where(moments.counts[:, None] > 0, anchors, new_anchors.gather(backend))
    totals = sum_chunk_residuals(backend, view, anchors + moments.offsets, moments.squares.shape[1] > 1)
    totals = totals._replace(counts=moments.counts + totals.counts)
    steps, increments = convert_to_central_moments(backend, totals)
    return CentralMoments(
        totals.counts, anchors, np.add(steps, moments.offsets, out=steps), moments.squares + increments
    )


def _collapse_broadcast(anchors: np.ndarray) -> np.ndarray:
    """Return one row if all clusters share it, so that the broadcast is not copied."""
    return as_input(anchors if anchors.strides[0] else anchors[:1])


@compile_exact
def _center_coordinate(anchor: float, mean_anchor: float, offset: float, mean_offset: float) -> float:
    return ((anchor - mean_anchor) + offset) - mean_offset


@compile_fastmath
def overall_mean_kernel(
    fractions: ndarray, anchors: ndarray, offsets: ndarray, mean: ndarray, squared_norms: ndarray
) -> int:
    """Return the index of the anchor that `mean` is relative to. `anchors` may be one broadcast row."""
    max_count_index = np.argmax(fractions) % len(anchors)
    for k in range(fractions.size):
        anchor = anchors[k % len(anchors)]
        for j in range(mean.size):
            mean[j] += fractions[k] * compute_residual(anchor[j], anchors[max_count_index, j], -offsets[k, j])
    for k in range(fractions.size):
        anchor, squared_norm = anchors[k % len(anchors)], 0.0
        for j in range(mean.size):
            squared_norm += (
                _center_coordinate(anchor[j], anchors[max_count_index, j], offsets[k, j], mean[j]) ** 2
            )
        squared_norms[k] = squared_norm
    return int(max_count_index)


@KERNELS.register(operations.compute_overall_mean)
def compute_overall_mean(
    backend: Backend, counts: Array, total_weight: Array, anchors: Array, offsets: Array
) -> OverallMean:
    if counts.ndim > 1:
        return operations.compute_overall_mean.portable(backend, counts, total_weight, anchors, offsets)
    fractions = counts / total_weight
    offset, squared_norms = np.zeros(anchors.shape[1]), np.empty(len(fractions))
    max_count_index = overall_mean_kernel(
        as_input(fractions), _collapse_broadcast(anchors), as_input(offsets), offset, squared_norms
    )
    return OverallMean(anchors[max_count_index, None], offset[None], squared_norms=squared_norms)


@compile_exact
def center_centroids_kernel(
    anchors: ndarray, offsets: ndarray, mean_anchor: ndarray, mean_offset: ndarray, out: ndarray
) -> None:
    for k in range(len(out)):
        anchor = anchors[k % len(anchors)]
        for j in range(mean_offset.size):
            out[k, j] = _center_coordinate(anchor[j], mean_anchor[j], offsets[k, j], mean_offset[j])


@KERNELS.register(operations.center_centroids)
def center_centroids(
    backend: Backend, anchors: Array, offsets: Array, mean: OverallMean, dtype: Any
) -> Array:
    if mean.centered is not None:
        return backend.astype(mean.centered, dtype)
    out = np.empty(offsets.shape, dtype)
    center_centroids_kernel(
        _collapse_broadcast(anchors), *map(as_input, (offsets, mean.anchor[0], mean.offset[0])), out
    )
    return out
