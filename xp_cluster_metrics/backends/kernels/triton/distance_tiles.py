"""How a kernel computes a tile of distances between rows that are sorted by cluster.

A tile takes the first of these methods under which none of its pairs cancels, underflows or overflows:

1. Float16 products of the centered and scaled rows, x = high + low. Half-precision rows need only `high`.
2. Products of the rows relative to the tile's first column, in three TF32 products or in float64.
3. Float64 differences of the unscaled rows.

Float64 rows start at 2. With few features or the Manhattan distance, differences replace 1 and 2.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...arrays import Array, ceil_divide, fits_float32
from ...backend import Backend
from ...operations.distance_matrix import DistanceMatrix
from ...operations.distances import TRUSTED_FLOAT32, TRUSTED_FLOAT64
from .launch import launch_kernel

_MAX_DIFFERENCE_FEATURES = 16
_PRODUCT_DEPTH = 32  # tensor cores truncate when they accumulate, so they sum only this many features
_PREPARED_ROWS = 64
_MIN_FLOAT32_WEIGHT = 2.0**-40  # relative to the largest weight
_MIN_FLOAT32_SQUARE = 2.0**-80  # the low parts of a smaller square could underflow


@triton.jit
def compute_row_stride(n_features, DEPTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Rows are padded with zeros to a multiple of DEPTH, so their loads are aligned and need no mask."""
    return tl.cdiv(n_features, DEPTH).to(tl.int64) * DEPTH  # so that offsets of int32 indices can't overflow


@triton.jit
def _select_scale(origin, minima, maxima, n_features, DEPTH: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the power of two that puts the largest centered magnitude in [2^14, 2^15), within float16."""
    magnitudes = tl.zeros((DEPTH,), tl.float32)
    for start in range(0, n_features, DEPTH):
        features = start + tl.arange(0, DEPTH)
        center = tl.load(origin + features, features < n_features, 0.0).to(tl.float32)
        below = center - tl.load(minima + features, features < n_features, 0.0).to(tl.float32)
        above = tl.load(maxima + features, features < n_features, 0.0).to(tl.float32) - center
        magnitudes = tl.maximum(magnitudes, tl.maximum(below, above))
    exponent = ((tl.max(magnitudes).to(tl.int32, bitcast=True) >> 23) & 255) - 127
    return ((tl.minimum(14 - exponent, 126) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["row_count", "n_features"])
def prepare_points_kernel(  # type: ignore[no-untyped-def]
    X, order, row_count, n_features, origin, minima, maxima, has_tiny_weights,
    points, high, low, norms, out_scale, BLOCK_ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Fill the fields of `SortedPoints`. The row at index `row_count` is the origin."""
    i = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_stride, source_indices = compute_row_stride(n_features, DEPTH), tl.load(order + i, i < row_count, 0)
    if minima is None:
        scale = tl.full((), 1.0, points.dtype.element_ty)
    else:
        scale = _select_scale(origin, minima, maxima, n_features, DEPTH)
    if has_tiny_weights is not None:  # a NaN scale sends every tile to float64
        scale = tl.where(tl.load(has_tiny_weights), float("nan"), scale)
    squared_norms, is_stored = tl.zeros((BLOCK_ROWS,), tl.float32), (i <= row_count)[:, None]
    for start in range(0, row_stride, DEPTH):
        features = (start + tl.arange(0, DEPTH))[None, :]
        center = tl.load(origin + features, features < n_features, 0.0).to(points.dtype.element_ty)
        x = tl.load(X + source_indices[:, None] * n_features + features, features < n_features, 0.0)
        x = tl.where((i < row_count)[:, None], x.to(points.dtype.element_ty), center)
        offsets = i[:, None] * row_stride + features
        tl.store(points + offsets, x, is_stored)
        if high is not None:
            scaled = (x - center) * scale
            squared_norms += tl.sum(scaled * scaled, 1)
            rounded = scaled.to(tl.float16)
            tl.store(high + offsets, rounded, is_stored)
            if low is not None:
                tl.store(low + offsets, (scaled - rounded.to(tl.float32)).to(tl.float16), is_stored)
    if high is not None:
        tl.store(norms + i, squared_norms, i <= row_count)
    if tl.program_id(0) == 0:
        tl.store(out_scale, scale)


class SortedPoints(NamedTuple):
    """The leading arguments of a kernel that computes tiles."""

    points: Array
    """In float32 or float64: the rows sorted by cluster, then any queries, then the origin of `high`."""
    high: Array | None
    low: Array | None
    norms: Array | None
    """The squared norms of `high + low`."""
    scale: Array
    """The power of two that multiplies the differences in every method but the last."""
    n_features: int
    row_count: int
    """Without the queries."""
    order: Array
    """The index in X of each sorted row."""
    codes: Array
    weights: Array | None
    """Divided by the largest weight."""


def get_tile_constants(matrix: DistanceMatrix) -> dict[str, Any]:
    """Return the `constexpr` arguments of `compute_scaled_tile`. An empty PRECISION selects differences."""
    is_float32 = fits_float32(matrix.X)
    uses_products = not matrix.is_manhattan and matrix.X.shape[1] > _MAX_DIFFERENCE_FEATURES
    return {
        "MANHATTAN": matrix.is_manhattan,
        "PRECISION": ("tf32x3" if is_float32 else "ieee") if uses_products else "",
        "TRUSTED_FRACTION": TRUSTED_FLOAT32 if is_float32 else TRUSTED_FLOAT64,
        "MIN_SQUARE": _MIN_FLOAT32_SQUARE if is_float32 else 0.0,
        "DEPTH": _PRODUCT_DEPTH if uses_products and is_float32 else _MAX_DIFFERENCE_FEATURES,
    }


def sort_points(
    backend: Backend, matrix: DistanceMatrix, queries: Array | None = None
) -> tuple[SortedPoints, Array | None]:
    """Return the prepared rows, and the largest weight if there are weights."""
    X, constants, (row_count, n_features) = matrix.X, get_tile_constants(matrix), matrix.X.shape
    dtype, is_half = torch.float32 if fits_float32(X) else torch.float64, X.element_size() == 2
    if not X.is_floating_point():
        X, is_half = X.to(dtype), False
    codes, order = torch.sort(matrix.codes, stable=True)
    weights = max_weight = has_tiny_weights = None
    if matrix.weights is not None:
        max_weight = matrix.weights.max()
        weights = matrix.weights[order] / max_weight
        if dtype == torch.float32:
            has_tiny_weights = ((weights > 0) & (weights < _MIN_FLOAT32_WEIGHT)).any()
    if queries is not None:
        X = torch.cat([X, queries.to(X.dtype)])
        order = torch.cat([order, backend.arange(row_count, len(X))])
    X, is_split = X.contiguous(), constants["PRECISION"] == "tf32x3"
    shape = len(X) + 1, ceil_divide(n_features, constants["DEPTH"]) * constants["DEPTH"]
    points, scale = X.new_empty(shape, dtype=dtype), X.new_empty((), dtype=dtype)
    high = X.new_empty(shape, dtype=torch.float16) if is_split else None
    low = X.new_empty(shape, dtype=torch.float16) if is_split and not is_half else None
    norms = points.new_empty(len(points)) if is_split else None
    # Centered half-precision rows would need a low part.
    origin = X.new_zeros(n_features) if low is None else X.mean(0)
    minima, maxima = torch.aminmax(X, dim=0) if dtype == torch.float32 else (None, None)
    launch_kernel(
        prepare_points_kernel, (ceil_divide(len(points), _PREPARED_ROWS),),
        X, order, len(X), n_features, origin, minima, maxima, has_tiny_weights,
        points, high, low, norms, scale, BLOCK_ROWS=_PREPARED_ROWS, DEPTH=constants["DEPTH"],
    )  # fmt: skip
    result = SortedPoints(points, high, low, norms, scale, n_features, row_count, order, codes, weights)
    return result, max_weight


@triton.jit
def _is_accurate(squares, limits, pair_mask):  # type: ignore[no-untyped-def]
    """Return whether every pair in `pair_mask` is finite and at least its limit."""
    is_in_range = (squares >= limits) & (squares < float("inf"))
    return tl.max((pair_mask & ~is_in_range).to(tl.int32)) == 0


@triton.jit
def _compute_split_squares(  # type: ignore[no-untyped-def]
    high, low, norms, row_stride, i, j, pair_mask, TRUSTED_FRACTION: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    a_norms, b_norms = tl.load(norms + i)[:, None], tl.load(norms + j)[None, :]
    squares = a_norms + b_norms
    for start in range(0, row_stride, DEPTH):
        features = start + tl.arange(0, DEPTH)
        a, b = i[:, None] * row_stride + features[None, :], j[None, :] * row_stride + features[:, None]
        a_high, b_high = tl.load(high + a), tl.load(high + b)
        if low is None:
            products = tl.dot(a_high, b_high)
        else:
            products = tl.dot(
                a_high, b_high, tl.dot(tl.load(low + a), b_high, tl.dot(a_high, tl.load(low + b)))
            )
        squares -= 2 * products  # Triton would merge a plain sum into the tensor cores' accumulator
    # Below a mean square of 1 per feature, the rounding of subnormal float16 values would matter.
    return squares, _is_accurate(squares, TRUSTED_FRACTION * (a_norms + b_norms) + row_stride, pair_mask)


@triton.jit
def load_centered(  # type: ignore[no-untyped-def]
    points, row_stride, row_indices, origin_index, features, feature_mask,
):  # fmt: skip
    x = tl.load(points + row_indices[:, None] * row_stride + features[None, :], feature_mask[None, :], 0.0)
    return x - tl.load(points + origin_index * row_stride + features, feature_mask, 0.0)[None, :]


@triton.jit
def _compute_local_squares(  # type: ignore[no-untyped-def]
    points, scale, row_stride, i, j, origin_index, pair_mask,
    PRECISION: tl.constexpr, TRUSTED_FRACTION: tl.constexpr, MIN_SQUARE: tl.constexpr,
):  # fmt: skip
    """Copies of the origin get a limit of zero, so a cluster of equal rows passes."""
    squares = tl.zeros(pair_mask.shape, scale.dtype)
    a_norms, a_floors = tl.zeros(i.shape, scale.dtype), tl.zeros(i.shape, scale.dtype)
    b_norms, b_floors = tl.zeros(j.shape, scale.dtype), tl.zeros(j.shape, scale.dtype)
    start = 0
    while start < row_stride:
        features = tl.multiple_of(start, 16) + tl.arange(0, 16)
        a = load_centered(points, row_stride, i, origin_index, features, features < row_stride)
        b = load_centered(points, row_stride, j, origin_index, features, features < row_stride)
        a_floors += tl.max(tl.where(a != 0, MIN_SQUARE, 0.0), 1)
        b_floors += tl.max(tl.where(b != 0, MIN_SQUARE, 0.0), 1)
        a, b = a * scale, b * scale
        squares -= 2 * tl.dot(a, tl.trans(b), input_precision=PRECISION, out_dtype=scale.dtype)
        a_norms += tl.sum(a * a, 1)
        b_norms += tl.sum(b * b, 1)
        start += 16
    squares += a_norms[:, None] + b_norms[None, :]
    a_limits, b_limits = TRUSTED_FRACTION * a_norms + a_floors, TRUSTED_FRACTION * b_norms + b_floors
    return squares, _is_accurate(squares, a_limits[:, None] + b_limits[None, :], pair_mask)


@triton.jit
def load_differences(points, row_stride, i, j, feature, scale):  # type: ignore[no-untyped-def]
    """Return one feature's scaled differences, in the dtype of `scale`."""
    a = tl.load(points + i * row_stride + feature).to(scale.dtype)
    b = tl.load(points + j * row_stride + feature).to(scale.dtype)
    return (a[:, None] - b[None, :]) * scale


@triton.jit
def _sum_differences(  # type: ignore[no-untyped-def]
    points, scale, n_features, row_stride, i, j, MANHATTAN: tl.constexpr,
):  # fmt: skip
    totals = tl.zeros((i.shape[0], j.shape[0]), scale.dtype)
    feature = 0
    while feature < n_features:
        differences = load_differences(points, row_stride, i, j, feature, scale)
        totals += tl.abs(differences) if MANHATTAN else differences * differences
        feature += 1
    return totals


@triton.jit
def _convert_to_distances(totals, pair_mask, MANHATTAN: tl.constexpr):  # type: ignore[no-untyped-def]
    totals = tl.where(pair_mask, totals, 0.0)
    return totals if MANHATTAN else tl.sqrt(tl.abs(totals))  # a tile with a negative square is discarded


@triton.jit
def compute_scaled_tile(  # type: ignore[no-untyped-def]
    points, high, low, norms, scale, n_features, i, j, first_column, pair_mask,
    MANHATTAN: tl.constexpr, PRECISION: tl.constexpr, TRUSTED_FRACTION: tl.constexpr,
    MIN_SQUARE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Return `scale` times the distances from rows `i` to rows `j`, with zeros outside `pair_mask`.

    Also return whether they are accurate, and whether their origin is the row at `first_column`.
    """
    row_stride, is_local = compute_row_stride(n_features, DEPTH), tl.full((), 1, tl.int1)
    if PRECISION == "":
        totals = _sum_differences(points, scale, n_features, row_stride, i, j, MANHATTAN)
        is_accurate = _is_accurate(totals, MIN_SQUARE, pair_mask)
    else:
        if high is None:
            totals, is_accurate = tl.zeros(pair_mask.shape, scale.dtype), is_local
        else:
            totals, is_accurate = _compute_split_squares(
                high, low, norms, row_stride, i, j, pair_mask, TRUSTED_FRACTION, DEPTH
            )
            is_local = is_accurate == 0
        if is_local:
            totals, is_accurate = _compute_local_squares(
                points,
                scale,
                row_stride,
                i,
                j,
                first_column,
                pair_mask,
                PRECISION,
                TRUSTED_FRACTION,
                MIN_SQUARE,
            )
    # A tile without pairs passes every check, but must not be multiplied by a NaN scale.
    return _convert_to_distances(totals, pair_mask, MANHATTAN), is_accurate & (scale > 0), is_local


@triton.jit
def compute_float64_tile(  # type: ignore[no-untyped-def]
    points, n_features, i, j, pair_mask, MANHATTAN: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Return the unscaled distances, where `compute_scaled_tile` is not accurate."""
    row_stride = compute_row_stride(n_features, DEPTH)
    totals = _sum_differences(points, tl.full((), 1.0, tl.float64), n_features, row_stride, i, j, MANHATTAN)
    return _convert_to_distances(totals, pair_mask, MANHATTAN)
