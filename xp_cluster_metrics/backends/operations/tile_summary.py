"""A tile of distances, reduced to its sums per cluster and its extremes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..backend import Backend
from .distances import compute_difference_distances, compute_manhattan_distances, prefers_differences
from .operation import FLOAT32_TOLERANCE, FLOAT64_TOLERANCE, SelfTestCase, make_hard_clusters, operation
from .segment_sums import sum_columns_by_cluster


class TileSide(NamedTuple):
    """Rows sorted by cluster, as one side of a tile."""

    points: Array
    codes: Array
    weights: Array | None
    cluster_sizes: tuple[int, ...]


class TileRequest(NamedTuple):
    a: TileSide
    b: TileSide
    is_manhattan: bool
    has_same_clusters: bool
    """Whether both sides hold the same clusters."""
    needs_extremes: bool
    compute_squares: Callable[[], Array]
    """Returns the squared Euclidean distances, for a form that leaves them to a matrix product."""


class TileSummary(NamedTuple):
    row_sums: Array
    """From each row of side `a` to each cluster of side `b`."""
    column_sums: Array
    """From each row of side `b` to each cluster of side `a`."""
    closest: Array | None = None
    """Per row of side `a`, the smallest distance to another cluster."""
    farthest: Array | None = None
    """Per row of side `a`, the largest distance within its cluster."""


def _make_tile_cases(backend: Backend) -> Iterator[SelfTestCase]:
    cluster_sizes = (70, 1, 20)
    for dtype, n_features, is_manhattan, is_diagonal in (
        (np.float32, 37, False, True),
        (np.float32, 37, False, False),
        (np.float64, 37, False, False),
        (np.float32, 3, False, False),
        (np.float32, 3, True, True),
    ):
        X, codes, weights = make_hard_clusters(cluster_sizes, n_features, dtype)
        a = b = TileSide(backend.asarray(X), backend.asarray(codes), backend.asarray(weights), cluster_sizes)
        if not is_diagonal:  # near duplicates of every third row, on which a matrix product cancels
            duplicates, codes = backend.asarray(X[1::3] * dtype(1 + 2**-20)), codes[1::3]
            b = TileSide(duplicates, backend.asarray(codes), None, tuple(np.bincount(codes).tolist()))
        compute_squares = partial(
            compute_difference_distances, backend, backend.astype(a.points), backend.astype(b.points), False
        )
        tile = TileRequest(a, b, is_manhattan, is_diagonal, True, compute_squares)
        yield SelfTestCase((tile,), FLOAT32_TOLERANCE if dtype is np.float32 else FLOAT64_TOLERANCE)


@operation(_make_tile_cases)
def summarize_tile(backend: Backend, tile: TileRequest) -> TileSummary:
    """Reduce a tile of Euclidean or Manhattan distances. Unlike a kernel, this form stores the tile."""
    xp, a, b = backend.xp, tile.a, tile.b
    if tile.is_manhattan:
        distances = compute_manhattan_distances(backend, a.points, b.points)
    else:
        distances = backend.sqrt_in_place(tile.compute_squares())
    row_sums = sum_columns_by_cluster(backend, distances, b.codes, len(b.cluster_sizes), b.weights)
    column_sums = sum_columns_by_cluster(backend, distances.T, a.codes, len(a.cluster_sizes), a.weights)
    if not tile.needs_extremes:
        return TileSummary(row_sums, column_sums)
    is_within = (a.codes[:, None] == b.codes) & tile.has_same_clusters
    closest = xp.min(xp.where(is_within, xp.inf, distances), axis=1)
    return TileSummary(row_sums, column_sums, closest, xp.max(xp.where(is_within, distances, 0.0), axis=1))


def get_tile_element_count(
    backend: Backend, n_features: int, is_summarized: bool, has_few_temporaries: bool
) -> int:
    """Return the number of distances in a tile. One that `is_summarized` by a kernel is never stored."""
    if backend.is_accelerator:
        return backend.get_chunk_size(1) * (4 if has_few_temporaries else 1)
    is_fused = is_summarized and prefers_differences(backend, n_features)
    is_sparse = not backend.max_difference_features
    return backend.get_chunk_size(1, 4 if is_fused or is_sparse or n_features > 32 else 1)
