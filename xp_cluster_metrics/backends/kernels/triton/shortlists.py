"""The neighbor search, which keeps a few scores per group of gallery rows and stores no tile."""

import math
from typing import Any, NamedTuple

import torch

from ...arrays import FLOAT32_EPS, FLOAT64_EPS, Array, ceil_divide, split_into_slices
from ...backend import Backend
from ...operations import shortlists as operations
from ...operations.product_search import concatenate_parts, concatenate_top_k
from ...operations.search_frame import (
    COORDINATE_LIMIT,
    QUERY_NORM,
    UNDERFLOW_ERROR,
    Candidates,
    Points,
    SearchDistance,
    SearchFrame,
)
from ...operations.shortlists import SearchSteps, Shortlists
from ...operations.top_k import TopK, merge_top_k
from . import shortlist_kernels as kernels
from .launch import ELEMENTWISE_THREADS, KERNELS, get_dot_block_size, launch_kernel

_GALLERY_TILE: int = kernels.GALLERY_TILE.value
_KEYS_PER_PROGRAM: int = kernels.KEYS_PER_PROGRAM.value
_BLOCK_ELEMENTS = 2048


class Precision(NamedTuple):
    """The dtypes, tiles and error bounds of one stage."""

    coordinate_dtype: torch.dtype
    score_dtype: torch.dtype
    query_tile: int
    max_block_columns: int
    coordinate_limit: float
    flush_limit: float
    """Smaller coordinates are rounded to zero."""
    coordinate_eps: float
    score_eps: float
    keys_per_candidate: int
    """A query is uncertified if 4 of its k nearest rows are in one of the n groups, with a probability below
    k**4 / (24 n**3). That is about 1e-5 for k = 10 in the first stage."""

    def get_block_columns(self, n_features: int) -> int:
        return get_dot_block_size(n_features, self.max_block_columns)

    def get_padded_features(self, n_features: int) -> int:
        return n_features + -n_features % self.get_block_columns(n_features)

    def get_absolute_error(self, n_features: int) -> float:
        return 2 * self.flush_limit * math.sqrt(n_features)


HALF_PRECISION = Precision(
    torch.float16, torch.float32, 128, 64, 2.0**15, 2.0**-14, 2.0**-10, FLOAT32_EPS, 48
)
DOUBLE_PRECISION = Precision(
    torch.float64, torch.float64, 64, 16, COORDINATE_LIMIT, UNDERFLOW_ERROR, FLOAT64_EPS, FLOAT64_EPS, 192
)


class _PreparedRows(NamedTuple):
    coordinates: Array
    score_terms: Array
    relative_errors: Array


def get_row_constants(n_features: int, block_columns: int = 64) -> dict[str, Any]:
    """Return the `constexpr` arguments of the kernels that loop over the columns of a block of rows."""
    block_columns = get_dot_block_size(n_features, block_columns)
    return {
        "N_FEATURES": n_features,
        "BLOCK_ROWS": min(64, _BLOCK_ELEMENTS // block_columns),
        "BLOCK_COLUMNS": block_columns,
    }


def get_prepare_constants(
    precision: Precision, n_features: int, distance: SearchDistance, is_gallery: bool
) -> dict[str, Any]:
    # Tensor cores add blocks of at least 4 exact products to the accumulator, and truncate each operand and
    # the sum. The constant covers the rest of the score. float64 norms have the error of a float64 product.
    product_error = math.expm1((1.5 * n_features + 16) * precision.score_eps + (n_features + 8) * FLOAT64_EPS)
    absolute_error = precision.get_absolute_error(n_features)
    if distance == "inner_product":  # add the rounding of the query; the kernel measures that of the gallery
        product_error += precision.coordinate_eps / 2 + absolute_error / QUERY_NORM
    return get_row_constants(n_features, precision.max_block_columns) | {
        "IS_GALLERY": is_gallery,
        "DISTANCE": distance,
        "PADDED_FEATURES": precision.get_padded_features(n_features),
        "COORDINATE_LIMIT": precision.coordinate_limit,
        "FLUSH_LIMIT": precision.flush_limit,
        "ABSOLUTE_ERROR": absolute_error / 2,  # the bound uses twice this, which covers its float32 rounding
        "PRODUCT_ERROR": product_error,
    }


def get_search_constants(precision: Precision, n_features: int) -> dict[str, Any]:
    """Return the `constexpr` arguments and the compiler options of `group_minima_kernel`."""
    return {
        "PADDED_FEATURES": precision.get_padded_features(n_features),
        "QUERY_TILE": precision.query_tile,
        "BLOCK_COLUMNS": precision.get_block_columns(n_features),
        "num_warps": 8,
        "num_stages": 3,
    }


def _get_point_arguments(points: Points) -> tuple[Any, ...]:
    return points.values, *points.values.stride(), points.factors


def compute_row_factors(backend: Backend, x: Array) -> Array:
    factors, constants = x.new_empty(len(x), 2, dtype=torch.float64), get_row_constants(x.shape[1])
    grid = (ceil_divide(len(x), constants["BLOCK_ROWS"]),)
    launch_kernel(kernels.row_factors_kernel, grid, x, *x.stride(), len(x), factors, **constants)
    return factors


def measure_pairs(
    backend: Backend, queries: Points, gallery: Points, indices: Array, distance: SearchDistance
) -> Array:
    distances = indices.new_empty(indices.shape, dtype=torch.float64)
    constants = get_row_constants(queries.values.shape[1])
    launch_kernel(
        kernels.measure_kernel, (ceil_divide(indices.numel(), constants["BLOCK_ROWS"]),),
        *_get_point_arguments(queries), *_get_point_arguments(gallery),
        indices.to(_get_index_dtype(gallery)).contiguous(), indices.numel(), indices.shape[1], distances,
        DISTANCE=distance, **constants,
    )  # fmt: skip
    return distances


def _get_index_dtype(gallery: Points) -> torch.dtype:
    return torch.int32 if len(gallery.values) < 2**31 else torch.int64


def _prepare_rows(
    frame: SearchFrame,
    precision: Precision,
    points: Points,
    row_slice: slice,
    *,
    permutation: Array | None = None,
    query_terms: Array | None = None,
) -> _PreparedRows:
    """Round a slice of the gallery's `permutation`, or a slice of the queries and fill in `query_terms`."""
    x, row_count, is_gallery = points.values, row_slice.stop - row_slice.start, permutation is not None
    constants = get_prepare_constants(precision, x.shape[1], frame.distance, is_gallery)
    padded_count = row_count + -row_count % (_GALLERY_TILE if is_gallery else precision.query_tile)
    prepared = _PreparedRows(
        x.new_empty(padded_count, constants["PADDED_FEATURES"], dtype=precision.coordinate_dtype),
        x.new_empty(padded_count, dtype=precision.score_dtype),
        x.new_empty(padded_count, dtype=torch.float64),
    )
    launch_kernel(
        kernels.prepare_kernel, (padded_count // constants["BLOCK_ROWS"],),
        *_get_point_arguments(points), permutation, row_slice.start, row_count,
        frame.origin.contiguous(), frame.inverse_scale,
        prepared.coordinates, prepared.score_terms, query_terms, prepared.relative_errors, **constants,
    )  # fmt: skip
    return prepared


def _count_programs(precision: Precision, tile_count: int, count: int) -> int:
    """Return the number of programs per query tile. Together they keep at least `count` rows of the chunk."""
    for_collisions = ceil_divide(precision.keys_per_candidate * max(count - 16, 8), _KEYS_PER_PROGRAM)
    for_index_bits = ceil_divide(tile_count, 2 ** (kernels.INDEX_BITS - 1))
    return int(min(tile_count, max(for_collisions, for_index_bits)))


def _search_chunk(
    precision: Precision,
    queries: _PreparedRows,
    gallery: _PreparedRows,
    query_count: int,
    gallery_slice: slice,
    permutation: Array,
    program_count: int,
    count: int,
) -> tuple[TopK, Array]:
    """Return the lowest keys with their gallery rows, and each query's lowest key that a group evicted."""
    keys = queries.score_terms.new_empty(query_count, program_count * _KEYS_PER_PROGRAM)
    evicted_minima = keys.new_empty(query_count, program_count)
    launch_kernel(
        kernels.group_minima_kernel, (ceil_divide(query_count, precision.query_tile), program_count),
        queries.coordinates, gallery.coordinates, queries.score_terms, gallery.score_terms,
        query_count, len(gallery.coordinates) // _GALLERY_TILE, keys, evicted_minima,
        **get_search_constants(precision, queries.coordinates.shape[1]),
    )  # fmt: skip
    count = min(count, gallery_slice.stop - gallery_slice.start)
    keys, key_columns = keys.topk(count, largest=False, sorted=False)
    indices = permutation.new_empty(keys.shape)
    launch_kernel(
        kernels.decode_kernel, (ceil_divide(keys.numel(), ELEMENTWISE_THREADS),),
        keys, key_columns, keys.numel(), program_count, permutation, gallery_slice.start, indices,
        THREADS=ELEMENTWISE_THREADS,
    )  # fmt: skip
    return TopK(keys, indices), evicted_minima.amin(1)


def select_candidates(
    backend: Backend, frame: SearchFrame, queries: Points, gallery: Points, count: int, use_float64: bool
) -> Candidates:
    precision = DOUBLE_PRECISION if use_float64 else HALF_PRECISION
    (query_count, n_features), gallery_count = queries.values.shape, len(gallery.values)
    row_bytes = precision.get_padded_features(n_features) * precision.coordinate_dtype.itemsize + 16
    # Random groups make the collision rate independent of the gallery's order, and of the other stage.
    generator = torch.Generator(backend.device).manual_seed(int(use_float64))
    permutation = torch.randperm(
        gallery_count, generator=generator, dtype=_get_index_dtype(gallery), device=backend.device
    )
    query_terms = queries.values.new_empty(query_count, dtype=torch.float64)
    top_k, thresholds, relative_error = None, None, backend.zeros()
    rows_per_chunk = max(_GALLERY_TILE, backend.working_memory // 2 // row_bytes)
    for gallery_slice in split_into_slices(gallery_count, rows_per_chunk):
        b = _prepare_rows(frame, precision, gallery, gallery_slice, permutation=permutation)
        program_count = _count_programs(precision, len(b.coordinates) // _GALLERY_TILE, count)
        query_bytes = (
            row_bytes + program_count * _KEYS_PER_PROGRAM * precision.score_dtype.itemsize + 24 * count
        )
        queries_per_chunk = max(precision.query_tile, backend.working_memory // 2 // query_bytes)
        parts, evicted_parts, error_parts = [], [], [relative_error[None], b.relative_errors]
        for query_slice in split_into_slices(query_count, queries_per_chunk):
            a = _prepare_rows(frame, precision, queries, query_slice, query_terms=query_terms)
            chunk_count = query_slice.stop - query_slice.start
            part, evicted = _search_chunk(
                precision, a, b, chunk_count, gallery_slice, permutation, program_count, count
            )
            parts.append(part)
            evicted_parts.append(evicted)
            error_parts.append(a.relative_errors)
        del a, b  # before the next chunk is allocated
        if frame.distance != "inner_product":
            relative_error = torch.cat(error_parts).amax()
        chunk_top_k, evicted = concatenate_top_k(backend, parts), concatenate_parts(backend, evicted_parts)
        top_k = chunk_top_k if top_k is None else merge_top_k(backend, top_k, chunk_top_k, count)
        thresholds = evicted if thresholds is None else torch.minimum(thresholds, evicted)
    assert top_k is not None
    thresholds = torch.minimum(thresholds, top_k.values.amax(1)).double()
    key_error = 2 ** (kernels.INDEX_BITS + 1) * precision.score_eps  # the index replaced the lowest bits
    thresholds = torch.sub(thresholds, thresholds.abs(), alpha=key_error)
    return Candidates(
        top_k.indices, thresholds, query_terms, relative_error, precision.get_absolute_error(n_features)
    )


_STEPS = SearchSteps(compute_row_factors, select_candidates, measure_pairs)


@KERNELS.register(operations.find_shortlists)
def find_shortlists(
    backend: Backend, queries: Array, gallery: Array, k: int, distance: SearchDistance
) -> Shortlists:
    # float16 scores need a wider gap than float32 scores between the k-th and the last row of a shortlist.
    return operations.search_in_stages(backend, _STEPS, queries, gallery, k, k + 16 + k // 2, distance)
