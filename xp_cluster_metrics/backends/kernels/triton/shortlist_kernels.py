"""The kernels of the neighbor search. `search_frame` defines the coordinates and the scores.

`group_minima_kernel` divides the gallery into groups, and keeps the three lowest scores of each group in
registers. A key is a score whose lowest `INDEX_BITS` bits hold the row's index in its group.
"""

import triton
import triton.language as tl

from ...operations import search_frame
from .launch import load_float64

GALLERY_TILE = tl.constexpr(128)
GROUPS_PER_PROGRAM = tl.constexpr(64)  # two adjacent rows of each tile are in the same group
KEYS_PER_PROGRAM = tl.constexpr(3 * 64)
INDEX_BITS = 8

_INDEX_MASK, _SCORE_MASK = tl.constexpr(2**INDEX_BITS - 1), tl.constexpr(-(2**INDEX_BITS))
_QUERY_NORM = tl.constexpr(search_frame.QUERY_NORM)
_SCORE_LIMIT = tl.constexpr(search_frame.SCORE_LIMIT)


@triton.jit
def _load_block(X, row_offsets, columns, column_stride, mask):  # type: ignore[no-untyped-def]
    return load_float64(X, row_offsets[:, None] + columns.to(tl.int64)[None, :] * column_stride, mask)


@triton.jit
def _normalize_block(x, factors, row_indices, row_mask):  # type: ignore[no-untyped-def]
    first = tl.load(factors + 2 * row_indices, row_mask, 0.0)
    return x * first[:, None] * tl.load(factors + 2 * row_indices + 1, row_mask, 0.0)[:, None]


@triton.jit(do_not_specialize=["row_count"])
def row_factors_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, row_count, factors,
    N_FEATURES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask = i < row_count
    magnitudes = tl.full((BLOCK_ROWS,), 2.0**-1022, tl.float64)
    for start in range(0, N_FEATURES, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        x = _load_block(
            X, i * row_stride, columns, column_stride, row_mask[:, None] & (columns < N_FEATURES)[None, :]
        )
        magnitudes = tl.maximum(magnitudes, tl.max(tl.abs(x), 1))
    first = 1.0 / magnitudes
    squared_norms = tl.zeros((BLOCK_ROWS,), tl.float64)
    for start in range(0, N_FEATURES, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        x = _load_block(
            X, i * row_stride, columns, column_stride, row_mask[:, None] & (columns < N_FEATURES)[None, :]
        )
        x *= first[:, None]
        squared_norms += tl.sum(x * x, 1)
    second = 1.0 / tl.sqrt(tl.where(squared_norms == 0, 1.0, squared_norms))
    tl.store(factors + 2 * i, first, row_mask)
    tl.store(factors + 2 * i + 1, tl.where(squared_norms == 0, 0.0, second), row_mask)


@triton.jit(do_not_specialize=["first_row", "row_count"])
def prepare_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, factors, permutation, first_row, row_count, origin, inverse_scale,
    coordinates, score_terms, query_terms, relative_errors,
    IS_GALLERY: tl.constexpr, DISTANCE: tl.constexpr, N_FEATURES: tl.constexpr, PADDED_FEATURES: tl.constexpr,
    COORDINATE_LIMIT: tl.constexpr, FLUSH_LIMIT: tl.constexpr, ABSOLUTE_ERROR: tl.constexpr,
    PRODUCT_ERROR: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write rounded rows of the frame, padded with zeros, and each row's term of the score."""
    i = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    row_mask, sources, scale = i < row_count, first_row + i, tl.load(inverse_scale)
    if IS_GALLERY:
        sources = tl.load(permutation + sources, row_mask, 0).to(tl.int64)
    squared_norms = tl.zeros((BLOCK_ROWS,), tl.float64)
    squared_errors = tl.zeros((BLOCK_ROWS,), tl.float64)
    origin_products = tl.zeros((BLOCK_ROWS,), tl.float64)
    for start in range(0, PADDED_FEATURES, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        mask = row_mask[:, None] & (columns < N_FEATURES)[None, :]
        x = _load_block(X, sources * row_stride, columns, column_stride, mask)
        center = tl.load(origin + columns, columns < N_FEATURES, 0.0)[None, :]
        if DISTANCE == "inner_product" and not IS_GALLERY:
            x = _normalize_block(x, factors, sources, row_mask)
            origin_products += tl.sum(x * center, 1)
            x *= _QUERY_NORM
        else:
            if DISTANCE == "cosine":
                x = _normalize_block(x, factors, sources, row_mask)
            x = tl.where(mask, (x - center) * scale, 0.0)
            x = tl.minimum(tl.maximum(x, -COORDINATE_LIMIT), COORDINATE_LIMIT)
        rounded = tl.where(tl.abs(x) < FLUSH_LIMIT, 0.0, x)  # no subnormal number reaches a tensor core
        rounded = rounded.to(score_terms.dtype.element_ty).to(coordinates.dtype.element_ty)
        tl.store(coordinates + i[:, None] * PADDED_FEATURES + columns[None, :], rounded)
        widened = rounded.to(score_terms.dtype.element_ty).to(tl.float64)
        squared_norms += tl.sum(widened * widened, 1)
        squared_errors += tl.sum((widened - x) * (widened - x), 1)
    norms, errors = tl.sqrt(squared_norms), tl.sqrt(squared_errors)
    if DISTANCE == "inner_product":
        terms = tl.zeros((BLOCK_ROWS,), tl.float64)
        if IS_GALLERY:
            terms = (errors + norms * PRODUCT_ERROR + ABSOLUTE_ERROR) * (-2.02 * _QUERY_NORM)
            terms = tl.where(norms >= COORDINATE_LIMIT, -_SCORE_LIMIT, terms)
        else:
            tl.store(query_terms + sources, origin_products, row_mask)
    else:
        excess_errors = tl.maximum(errors - ABSOLUTE_ERROR, 0.0)
        tl.store(relative_errors + i, excess_errors / tl.maximum(norms - errors, FLUSH_LIMIT / 2))
        if not IS_GALLERY:
            tl.store(query_terms + sources, norms + errors, row_mask)
        elif DISTANCE == "cosine":  # a zero vector is a unit vector along an extra axis
            is_zero = tl.load(factors + 2 * sources + 1, row_mask, 0.0) == 0
            extra_coordinate = tl.minimum(scale, 2.0**40)
            squared_norms += tl.where(is_zero, extra_coordinate * extra_coordinate, 0.0)
        terms = squared_norms - squared_norms * PRODUCT_ERROR
    tl.store(score_terms + i, tl.where(row_mask, terms, _SCORE_LIMIT).to(score_terms.dtype.element_ty))


@triton.jit
def _convert_to_bits(x):  # type: ignore[no-untyped-def]
    return x.to(tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32, bitcast=True)


@triton.jit
def _insert_keys(scores, index, first, second, third):  # type: ignore[no-untyped-def]
    """Return the three lowest keys in order, and the evicted one."""
    keys = ((_convert_to_bits(scores) & _SCORE_MASK) | index).to(scores.dtype, bitcast=True)
    first, keys = tl.minimum(first, keys), tl.maximum(first, keys)
    second, keys = tl.minimum(second, keys), tl.maximum(second, keys)
    return first, second, tl.minimum(third, keys), tl.maximum(third, keys)


@triton.jit(do_not_specialize=["query_count", "tile_count"])
def group_minima_kernel(  # type: ignore[no-untyped-def]
    A, B, a_terms, b_terms, query_count, tile_count, keys, evicted_minima,
    PADDED_FEATURES: tl.constexpr, QUERY_TILE: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Program (i, p) of (., P) scores query tile i against the gallery tiles p, p + P, p + 2P and so on."""
    program, program_count = tl.program_id(1), tl.num_programs(1)
    i = tl.program_id(0).to(tl.int64) * QUERY_TILE + tl.arange(0, QUERY_TILE)
    j, columns = tl.arange(0, GALLERY_TILE), tl.arange(0, BLOCK_COLUMNS)
    a_block = A + i[:, None] * PADDED_FEATURES + columns[None, :]
    b_offsets = j[None, :] * PADDED_FEATURES + columns[:, None]
    query_terms = tl.load(a_terms + i)
    first = tl.full((QUERY_TILE, GROUPS_PER_PROGRAM), _SCORE_LIMIT, keys.dtype.element_ty)
    second, third = first, first
    evicted = tl.full((QUERY_TILE,), _SCORE_LIMIT, keys.dtype.element_ty)
    for step in tl.range(0, tl.cdiv(tile_count - program, program_count), flatten=True):
        first_row = (program + step * program_count).to(tl.int64) * GALLERY_TILE
        products = tl.zeros((QUERY_TILE, GALLERY_TILE), keys.dtype.element_ty)
        for start in range(0, PADDED_FEATURES, BLOCK_COLUMNS):
            a, b = tl.load(a_block + start), tl.load(B + (first_row * PADDED_FEATURES + start) + b_offsets)
            products = tl.dot(a, b, products, input_precision="ieee", out_dtype=keys.dtype.element_ty)
        scores = (query_terms[:, None] - 2 * products) + tl.load(b_terms + first_row + j)[None, :]
        even, odd = tl.split(tl.reshape(scores, (QUERY_TILE, GROUPS_PER_PROGRAM, 2)))
        first, second, third, even = _insert_keys(even, 2 * step, first, second, third)
        first, second, third, odd = _insert_keys(odd, 2 * step + 1, first, second, third)
        evicted = tl.minimum(evicted, tl.min(tl.minimum(even, odd), 1))
    row_mask, output_rows = i < query_count, i * program_count + program
    outputs = keys + output_rows[:, None] * KEYS_PER_PROGRAM + tl.arange(0, GROUPS_PER_PROGRAM)[None, :]
    tl.store(outputs, first, row_mask[:, None])
    tl.store(outputs + GROUPS_PER_PROGRAM, second, row_mask[:, None])
    tl.store(outputs + 2 * GROUPS_PER_PROGRAM, third, row_mask[:, None])
    tl.store(evicted_minima + output_rows, evicted, row_mask)


@triton.jit(do_not_specialize=["key_count", "program_count", "first_row"])
def decode_kernel(  # type: ignore[no-untyped-def]
    keys, key_columns, key_count, program_count, permutation, first_row, indices, THREADS: tl.constexpr,
):  # fmt: skip
    """Write the gallery row of each key, given its column in the output of `group_minima_kernel`."""
    i = tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS)
    mask = i < key_count
    index = _convert_to_bits(tl.load(keys + i, mask, 0.0)) & _INDEX_MASK
    column = tl.load(key_columns + i, mask, 0)
    tile = column // KEYS_PER_PROGRAM + (index >> 1) * program_count
    row = tile * GALLERY_TILE + 2 * (column % GROUPS_PER_PROGRAM) + (index & 1)
    tl.store(indices + i, tl.load(permutation + first_row + row, mask, 0), mask)


@triton.jit(do_not_specialize=["pair_count", "pairs_per_query"])
def measure_kernel(  # type: ignore[no-untyped-def]
    A, a_row_stride, a_column_stride, a_factors, B, b_row_stride, b_column_stride, b_factors,
    indices, pair_count, pairs_per_query, distances,
    DISTANCE: tl.constexpr, N_FEATURES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    pairs = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    pair_mask = pairs < pair_count
    i, j = pairs // pairs_per_query, tl.load(indices + pairs, pair_mask, 0).to(tl.int64)
    totals = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
    for start in range(0, N_FEATURES, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        mask = pair_mask[:, None] & (columns < N_FEATURES)[None, :]
        a = _load_block(A, i * a_row_stride, columns, a_column_stride, mask)
        b = _load_block(B, j * b_row_stride, columns, b_column_stride, mask)
        if DISTANCE == "inner_product":
            totals -= a * b
        elif DISTANCE == "cosine":
            a, b = _normalize_block(a, a_factors, i, pair_mask), _normalize_block(b, b_factors, j, pair_mask)
            differences = tl.where(a == b, 0.0, a - b)  # a fused multiply-add would round only one of them
            totals += differences * differences
        else:
            totals += (a - b) * (a - b)
    result = tl.sum(totals, 1)
    if DISTANCE == "cosine":
        is_zero_query = tl.load(a_factors + 2 * i + 1, pair_mask, 0.0) == 0
        has_zero_vector = is_zero_query | (tl.load(b_factors + 2 * j + 1, pair_mask, 0.0) == 0)
        result = tl.where(has_zero_vector, 1.0, result * 0.5)
    tl.store(distances + pairs, result, pair_mask)
