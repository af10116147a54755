"""The portable steps of `find_shortlists`: a chunked matrix product, and distances of gathered rows."""

import math

from ..arrays import FLOAT32_EPS, Array, fits_float32, split_into_slices
from ..backend import Backend
from .search_frame import (
    COORDINATE_LIMIT,
    QUERY_NORM,
    SCORE_LIMIT,
    UNDERFLOW_ERROR,
    Candidates,
    Points,
    SearchDistance,
    SearchFrame,
    get_smallest_normal,
    get_summation_error,
)
from .top_k import TopK, merge_top_k, select_smallest_k


def concatenate_parts(backend: Backend, parts: list[Array]) -> Array:
    """Concatenate along the first axis. A single part is not copied."""
    return parts[0] if len(parts) == 1 else backend.xp.concat(parts)


def _split_rows(backend: Backend, x: Array) -> list[slice]:
    return split_into_slices(x.shape[0], backend.get_chunk_size(x.shape[1]))


def compute_row_factors(backend: Backend, x: Array) -> Array:
    """Return `Points.factors` for the rows of `x`."""
    xp, smallest_normal, parts = backend.xp, get_smallest_normal(backend), []
    for row_slice in _split_rows(backend, x):
        values = backend.astype(backend.take(x, row_slice))
        if backend.has_float64 and fits_float32(x):  # no square overflows or underflows
            first = backend.full((values.shape[0],), 1.0)
        else:
            first = 1 / backend.clip(
                backend.compute_row_max_abs(values), smallest_normal, 1 / smallest_normal
            )
            values = values * first[:, None]
        norms = backend.compute_norms(values)
        second = xp.where(norms == 0, 0.0, 1 / backend.replace_zeros_with_one(norms))
        parts.append(xp.stack([first, second], axis=1))
    return concatenate_parts(backend, parts)


def _get_product_error(backend: Backend, n_features: int, use_float64: bool) -> float:
    """Return a bound on the error of a score, relative to the sum of the magnitudes of its terms."""
    if use_float64:
        product_error = 2 * (n_features + 16) * backend.eps
    elif backend.rounds_to_tf32():  # the split operands keep 21 bits, and tensor cores truncate their sums
        product_error = (2 * n_features + 64) * FLOAT32_EPS
    else:
        product_error = (n_features + 16) * FLOAT32_EPS / 2
    return math.expm1(product_error + get_summation_error(backend, n_features))


def _transform_points(backend: Backend, frame: SearchFrame, points: Points) -> Array:
    centered = points.load(backend) - frame.origin
    return backend.clip(centered * frame.inverse_scale, -COORDINATE_LIMIT, COORDINATE_LIMIT)


def _append_column(backend: Backend, x: Array, column: Array, dtype: object) -> Array:
    """Return `x` and `column` in `dtype`, padded with zeros to a multiple of 4 columns for aligned loads."""
    padding = backend.zeros(x.shape[0], -(x.shape[1] + 1) % 4, dtype=dtype)
    return backend.xp.concat(
        [backend.astype(x, dtype), backend.astype(column[:, None], dtype), padding], axis=1
    )


def _compute_gallery_terms(
    backend: Backend, frame: SearchFrame, gallery: Points, x: Array, product_error: float
) -> Array:
    """Return the part of the score that depends only on the gallery row, whose coordinates are `x`."""
    xp, norms = backend.xp, backend.compute_norms(x)
    if frame.distance == "inner_product":
        errors = 2 * product_error * norms + UNDERFLOW_ERROR * math.sqrt(x.shape[1])
        return xp.where(norms > COORDINATE_LIMIT / 2, -SCORE_LIMIT, -2 * QUERY_NORM * errors)
    squared_norms = norms**2
    if gallery.factors is not None:  # a zero vector is a unit vector along an extra axis
        extra_square = backend.clip(frame.inverse_scale, 0.0, COORDINATE_LIMIT) ** 2
        squared_norms = xp.where(gallery.factors[:, 1] == 0, squared_norms + extra_square, squared_norms)
    return squared_norms * (1 - 2 * product_error)


def _prepare_queries(backend: Backend, frame: SearchFrame, queries: Points) -> tuple[Array, Array]:
    """Return -2 times the coordinates of the queries, and `Candidates.query_terms`."""
    if frame.distance == "inner_product":
        unit_vectors = queries.load(backend)
        return unit_vectors * (-2 * QUERY_NORM), backend.sum_each_row(unit_vectors * frame.origin)
    x = _transform_points(backend, frame, queries)
    return -2 * x, backend.compute_norms(x)


def _select_from_product(backend: Backend, a: Array, b: Array, count: int, first_index: int) -> TopK:
    """Return the `count` smallest entries of each row of `a @ b.T`, computed a tile at a time."""
    # Besides a score, the selection may allocate a sort key and an index for each pair.
    tile_row_count = max(
        1, backend.working_memory // (b.shape[0] * (16 if a.dtype == backend.xp.float32 else 32))
    )
    parts = [
        select_smallest_k(backend, backend.compute_inner_products(a[row_slice, :], b), count, first_index)
        for row_slice in split_into_slices(a.shape[0], tile_row_count)
    ]
    return concatenate_top_k(backend, parts)


def concatenate_top_k(backend: Backend, parts: list[TopK]) -> TopK:
    values = concatenate_parts(backend, [part.values for part in parts])
    return TopK(values, concatenate_parts(backend, [part.indices for part in parts]))


def select_candidates(
    backend: Backend, frame: SearchFrame, queries: Points, gallery: Points, count: int, use_float64: bool
) -> Candidates:
    """Return the `count` lowest scores' rows, by products in float64 if `use_float64`, else in float32."""
    xp, n_features, top_k = backend.xp, queries.values.shape[1], None
    dtype = backend.float_dtype if use_float64 else xp.float32
    product_error = _get_product_error(backend, n_features, use_float64)
    for gallery_slice in _split_rows(backend, gallery.values):
        gallery_chunk = gallery.take(backend, gallery_slice)
        b = _transform_points(backend, frame, gallery_chunk)
        b = _append_column(
            backend, b, _compute_gallery_terms(backend, frame, gallery_chunk, b, product_error), dtype
        )
        parts, term_parts = [], []
        for query_slice in _split_rows(backend, queries.values):
            a, terms = _prepare_queries(backend, frame, queries.take(backend, query_slice))
            a = _append_column(backend, a, backend.full((a.shape[0],), 1, dtype), dtype)
            parts.append(_select_from_product(backend, a, b, count, gallery_slice.start))
            term_parts.append(terms)
        top_k = merge_top_k(backend, top_k, concatenate_top_k(backend, parts), count)
    assert top_k is not None
    thresholds, query_terms = xp.max(top_k.values, axis=1), concatenate_parts(backend, term_parts)
    if frame.distance != "inner_product":
        thresholds = thresholds + query_terms**2 * (1 - product_error)
    return Candidates(top_k.indices, thresholds, query_terms, 0.0, UNDERFLOW_ERROR * math.sqrt(n_features))


def measure_pairs(
    backend: Backend, queries: Points, gallery: Points, indices: Array, distance: SearchDistance
) -> Array:
    """Return the distance in `float_dtype` from each query to the gallery rows in its row of `indices`."""
    xp, (query_count, count), n_features = backend.xp, indices.shape, queries.values.shape[1]

    def measure_chunk(query_slice: slice, column_slice: slice) -> Array:
        query_chunk, chunk_indices = queries.take(backend, query_slice), indices[query_slice, column_slice]
        neighbors = gallery.take(backend, xp.reshape(chunk_indices, (-1,)))
        a = backend.astype(query_chunk.load(backend))[:, None, :]
        b = xp.reshape(neighbors.load(backend), (*chunk_indices.shape, n_features))
        if distance == "inner_product":
            return -xp.sum(a * b, axis=2)
        if query_chunk.factors is None or neighbors.factors is None:
            return xp.sum((a - b) ** 2, axis=2)  # unlike a squared norm, this is exact for small integers
        squared_distances = backend.compute_norms(a - b) ** 2
        is_zero_neighbor = xp.reshape(neighbors.factors[:, 1] == 0, chunk_indices.shape)
        return xp.where((query_chunk.factors[:, 1:] == 0) | is_zero_neighbor, 1.0, squared_distances / 2)

    pairs_per_chunk = 2 * backend.get_chunk_size(n_features)  # there are at most four temporaries
    column_slices, parts = split_into_slices(count, pairs_per_chunk), []
    for query_slice in split_into_slices(query_count, max(1, pairs_per_chunk // count)):
        blocks = [measure_chunk(query_slice, column_slice) for column_slice in column_slices]
        parts.append(blocks[0] if len(blocks) == 1 else xp.concat(blocks, axis=1))
    return concatenate_parts(backend, parts)
