"""The kernel for the gradient of sums of distances. It recomputes the tiles, and stores no N x N matrix."""

import math

import torch
import triton
import triton.language as tl

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ...operations import distance_matrix as operations
from ...operations.distance_matrix import DistanceMatrix, SumGradients
from .distance_tiles import (
    compute_float64_tile,
    compute_row_stride,
    compute_scaled_tile,
    get_tile_constants,
    load_centered,
    load_differences,
    sort_points,
)
from .launch import KERNELS, launch_kernel

_BLOCK_ROWS = _BLOCK_COLUMNS = 64
_BLOCK_FEATURES = {"tf32x3": 128, "ieee": 32, "": 32}  # by PRECISION; each block recomputes the distances


@triton.jit
def _select_gradients(  # type: ignore[no-untyped-def]
    gradients, nearest_clusters, order, codes, weights, row_indices, other_indices,
):  # fmt: skip
    """Return the gradient of each distance within the sums of `row_indices`. The two indices broadcast."""
    source_indices, other_codes = tl.load(order + row_indices), tl.load(codes + other_indices).to(tl.int32)
    row_gradients = gradients + 3 * source_indices
    is_nearest = tl.load(nearest_clusters + source_indices).to(tl.int32) == other_codes
    selected = tl.where(is_nearest, tl.load(row_gradients + 2), tl.load(row_gradients + 1))
    is_member = tl.load(codes + row_indices).to(tl.int32) == other_codes
    selected = tl.where(is_member, tl.load(row_gradients), selected)
    if weights is not None:
        selected *= tl.load(weights + other_indices).to(selected.dtype)
    return selected


@triton.jit
def _compute_coefficients(  # type: ignore[no-untyped-def]
    gradients, nearest_clusters, order, codes, weights, i, j, distances, MANHATTAN: tl.constexpr,
):  # fmt: skip
    """Return the factor of each `x_i - x_j`, or of its sign, in the gradient of row i."""
    coefficients = _select_gradients(
        gradients, nearest_clusters, order, codes, weights, i[:, None], j[None, :]
    )
    coefficients += _select_gradients(
        gradients, nearest_clusters, order, codes, weights, j[None, :], i[:, None]
    )
    if not MANHATTAN:
        coefficients /= tl.where(distances > 0, distances, 1.0)
    return tl.where(distances > 0, coefficients, 0.0)


@triton.jit
def _add_differences(  # type: ignore[no-untyped-def]
    totals, coefficients, unit, points, scale, n_features, row_stride, i, j, first_feature,
    MANHATTAN: tl.constexpr,
):  # fmt: skip
    feature, features = first_feature, first_feature + tl.arange(0, totals.shape[1])
    while feature < tl.minimum(first_feature + totals.shape[1], n_features):
        differences = load_differences(points, row_stride, i, j, feature, scale)
        if MANHATTAN:
            terms = tl.where(differences > 0, coefficients, tl.where(differences < 0, -coefficients, 0.0))
        else:
            terms = coefficients * differences
        sums = (tl.sum(terms, 1) * unit * unit).to(totals.dtype)
        totals += tl.where(features[None, :] == feature, sums[:, None], 0.0)
        feature += 1
    return totals


@triton.jit(do_not_specialize=["n_features", "row_count"])
def distance_gradient_kernel(  # type: ignore[no-untyped-def]
    points, high, low, norms, scale_pointer, n_features, row_count, order, codes, weights,
    nearest_clusters, gradients, normalized_gradients, max_gradient, out,
    MANHATTAN: tl.constexpr, PRECISION: tl.constexpr, TRUSTED_FRACTION: tl.constexpr,
    MIN_SQUARE: tl.constexpr, DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_FEATURES: tl.constexpr,
):  # fmt: skip
    """`normalized_gradients` are `gradients / max_gradient`, in the dtype of `points`."""
    i = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask, i = i < row_count, tl.minimum(i, row_count - 1)
    first_feature, scale = tl.program_id(1) * BLOCK_FEATURES, tl.load(scale_pointer)
    features, row_stride = first_feature + tl.arange(0, BLOCK_FEATURES), compute_row_stride(n_features, DEPTH)
    unit = tl.sqrt(tl.load(max_gradient)).to(scale.dtype)  # applied twice, since its square could overflow
    totals = tl.zeros((BLOCK_ROWS, BLOCK_FEATURES), scale.dtype)
    tile_start = 0
    while tile_start < row_count:
        j = tile_start + tl.arange(0, BLOCK_COLUMNS)
        column_mask, j = j < row_count, tl.minimum(j, row_count - 1)
        pair_mask = column_mask[None, :] & (i[:, None] != j[None, :])
        if weights is not None:  # rows of zero weight are copies of one row, and would cancel
            pair_mask &= (tl.load(weights + i) != 0)[:, None] | (tl.load(weights + j) != 0)[None, :]
        distances, is_accurate, is_local = compute_scaled_tile(
            points, high, low, norms, scale, n_features, i, j, tile_start, pair_mask,
            MANHATTAN, PRECISION, TRUSTED_FRACTION, MIN_SQUARE, DEPTH,
        )  # fmt: skip
        if is_accurate:
            coefficients = _compute_coefficients(
                normalized_gradients, nearest_clusters, order, codes, weights, i, j, distances, MANHATTAN
            )
            if PRECISION == "":
                totals = _add_differences(
                    totals, coefficients, unit, points, scale, n_features, row_stride, i, j, first_feature,
                    MANHATTAN,
                )  # fmt: skip
            else:  # about the origin of the distances, no pair cancels here either
                origin_index = tl.where(is_local, tile_start, row_count)
                a = (
                    load_centered(points, row_stride, i, origin_index, features, features < row_stride)
                    * scale
                )
                b = (
                    load_centered(points, row_stride, j, origin_index, features, features < row_stride)
                    * scale
                )
                products = tl.dot(coefficients, b, input_precision=PRECISION, out_dtype=scale.dtype)
                totals += (tl.sum(coefficients, 1)[:, None] * a - products) * unit * unit
        else:
            float64_distances = compute_float64_tile(points, n_features, i, j, pair_mask, MANHATTAN, DEPTH)
            float64_coefficients = _compute_coefficients(
                gradients, nearest_clusters, order, codes, weights, i, j, float64_distances, MANHATTAN
            )
            totals = _add_differences(
                totals, float64_coefficients, 1.0, points, tl.full((), 1.0, tl.float64), n_features,
                row_stride, i, j, first_feature, MANHATTAN,
            )  # fmt: skip
        tile_start += BLOCK_COLUMNS
    offsets = tl.load(order + i)[:, None] * n_features + features[None, :]
    tl.store(out + offsets, totals, row_mask[:, None] & (features < n_features)[None, :])


@KERNELS.register(operations.compute_distance_gradient)
def compute_distance_gradient(backend: Backend, matrix: DistanceMatrix, gradients: SumGradients) -> Array:
    (points, max_weight), constants = sort_points(backend, matrix), get_tile_constants(matrix)
    stacked = torch.stack(gradients[:3], 1)
    stacked = stacked if max_weight is None else stacked * max_weight
    max_gradient = torch.linalg.vector_norm(stacked, math.inf).clamp_min(torch.finfo(stacked.dtype).tiny)
    normalized = torch.div(stacked, max_gradient, out=points.points.new_empty(stacked.shape))
    out, block_features = points.points.new_empty(matrix.X.shape), _BLOCK_FEATURES[constants["PRECISION"]]
    launch_kernel(
        distance_gradient_kernel,
        (ceil_divide(points.row_count, _BLOCK_ROWS), ceil_divide(points.n_features, block_features)),
        *points, gradients.nearest_cluster.contiguous(), stacked, normalized, max_gradient, out, **constants,
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS, BLOCK_FEATURES=block_features,
        num_warps=8, num_stages=2,
    )  # fmt: skip
    return out
