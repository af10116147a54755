"""Reductions of a whole matrix of Euclidean or Manhattan distances, without a sync, and their gradient.

The portable forms use differences, which are exact without a check of values. They take O(N^2 D) elementwise
work, so they suit only traces and small inputs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..arrays import Array, is_symbolic, split_into_slices
from ..backend import Backend
from .distance_sums import RowSums, split_cluster_sums
from .operation import (
    FLOAT32_TOLERANCE,
    FLOAT64_TOLERANCE,
    SelfTestCase,
    make_codes,
    make_hard_clusters,
    make_uniform,
    operation,
)


class DistanceMatrix(NamedTuple):
    """The distances between the rows of X, which may be in any order."""

    X: Array
    codes: Array
    weights: Array | None
    counts: Array
    """The total weight of each cluster, which may be zero."""
    is_manhattan: bool


class DistanceSummary(NamedTuple):
    sums: RowSums
    closest: Array | None = None
    """Per row, the smallest distance to a row of another cluster."""
    farthest: Array | None = None
    """Per row, the largest distance within its cluster."""


def split_difference_chunks(backend: Backend, query_count: int, element_count: int) -> list[slice]:
    """Split the queries so that their differences to an X of `element_count` values fit in memory."""
    if is_symbolic(element_count):
        return [slice(0, query_count)]
    return split_into_slices(query_count, 2 * backend.get_chunk_size(element_count))


def _compute_distances(backend: Backend, X: Array, queries: Array, is_manhattan: bool) -> Array:
    """Return the distances in shape (rows, queries). A zero difference has a zero gradient."""
    xp, differences = backend.xp, backend.astype(X)[:, None, :] - backend.astype(queries)
    if is_manhattan:
        return xp.sum(xp.sign(differences) * differences, axis=2)  # JAX gives `abs` a slope of 1 at zero
    return backend.sqrt(backend.compute_squared_norms(differences))


def _sum_by_cluster(backend: Backend, matrix: DistanceMatrix, distances: Array) -> Array:
    weighted = distances if matrix.weights is None else distances * matrix.weights[:, None]
    return backend.segment_sum(weighted, matrix.codes, matrix.counts.shape[0]).T


def _make_matrices(backend: Backend) -> Iterator[tuple[DistanceMatrix, float]]:
    """Yield shuffled rows with an empty cluster, and the tolerance, for each method of a kernel."""
    for dtype, n_features, is_manhattan, is_weighted, cluster_sizes in (
        (np.float32, 37, False, False, (70, 1, 0, 125, 9)),
        (np.float16, 37, False, False, (30, 1, 0, 33)),
        (np.float64, 17, False, True, (64, 1, 0, 20)),
        (np.float32, 3, False, True, (30, 1, 0, 40)),
        (np.float32, 3, True, False, (30, 1, 0, 20)),
    ):
        X, codes, weights = make_hard_clusters(
            cluster_sizes, n_features, dtype if dtype != np.float16 else float
        )
        if dtype == np.float16:
            X = np.sin(X).astype(dtype)
        order = np.random.default_rng(0).permutation(len(X))
        counts = np.bincount(codes, weights if is_weighted else None)
        matrix = DistanceMatrix(
            backend.asarray(X[order]),
            backend.asarray(codes[order]),
            backend.asarray(weights[order]) if is_weighted else None,
            backend.asarray(counts, backend.float_dtype),
            is_manhattan,
        )
        yield matrix, FLOAT64_TOLERANCE if dtype is np.float64 else FLOAT32_TOLERANCE


def _make_summary_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for matrix, tolerance in _make_matrices(backend):
        yield SelfTestCase((matrix, matrix.weights is None), tolerance)


@operation(_make_summary_cases)
def summarize_distances(backend: Backend, matrix: DistanceMatrix, needs_extremes: bool) -> DistanceSummary:
    """Reduce each row's distances to all rows. With `needs_extremes`, every weight must be positive."""
    xp, (row_count, n_features) = backend.xp, matrix.X.shape

    def reduce_chunk(X: Array, queries: Array, codes: Array) -> tuple[Array, ...]:
        distances = _compute_distances(backend, X, queries, matrix.is_manhattan)
        sums = split_cluster_sums(backend, _sum_by_cluster(backend, matrix, distances), matrix.counts, codes)
        if not needs_extremes:
            return tuple(sums)
        is_within = matrix.codes[:, None] == codes
        closest = xp.min(xp.where(is_within, xp.inf, distances), axis=0)
        return *sums, closest, xp.max(xp.where(is_within, distances, 0.0), axis=0)

    X = backend.astype(matrix.X)
    chunks = [
        backend.call_with_checkpoint(reduce_chunk, X, X[row_slice, :], matrix.codes[row_slice])
        for row_slice in split_difference_chunks(backend, row_count, row_count * n_features)
    ]
    fields = [xp.concat(field) for field in zip(*chunks, strict=True)]
    return DistanceSummary(RowSums(*fields[:4]), *fields[4:])


def _make_query_cases(backend: Backend) -> Iterator[SelfTestCase]:
    for matrix, tolerance in _make_matrices(backend):
        yield SelfTestCase((matrix, matrix.X[::7, :]), tolerance)


@operation(_make_query_cases)
def sum_query_distances(backend: Backend, matrix: DistanceMatrix, queries: Array) -> Array:
    """Return the weighted sum of the distances from each query to each cluster."""
    X = backend.astype(matrix.X)
    distance_chunks = (
        _compute_distances(backend, X, queries[query_slice, :], matrix.is_manhattan)
        for query_slice in split_difference_chunks(backend, queries.shape[0], X.shape[0] * X.shape[1])
    )
    return backend.xp.concat([_sum_by_cluster(backend, matrix, chunk) for chunk in distance_chunks])


class SumGradients(NamedTuple):
    """The gradient of each row's weighted sum of distances to a cluster, by the kind of that cluster."""

    intra_cluster: Array
    inter_cluster: Array
    """For every other cluster but `nearest_cluster`."""
    nearest: Array
    nearest_cluster: Array

    def select_by_cluster(self, backend: Backend, row_slice: slice, codes: Array, clusters: Array) -> Array:
        """Return the gradients of the rows in `row_slice`, which have `codes`, for each of `clusters`."""
        intra_cluster, inter_cluster, nearest, nearest_cluster = (x[row_slice, None] for x in self)
        gradients = backend.xp.where(nearest_cluster == clusters, nearest, inter_cluster)
        return backend.xp.where(codes[:, None] == clusters, intra_cluster, gradients)


def _make_gradient_cases(backend: Backend) -> Iterator[SelfTestCase]:
    def add_row_norms(gradient: Array) -> Array:
        """An entry may cancel, so it is compared relative to the norm of its row."""
        gradient = backend.astype(gradient)
        return gradient + 2 * backend.compute_norms(gradient)[:, None]

    for matrix, tolerance in _make_matrices(backend):
        row_count = matrix.X.shape[0]
        gradients = (make_uniform(backend, row_count, seed=seed) for seed in range(3))
        arguments = matrix, SumGradients(*gradients, make_codes(backend, 4, row_count))  # type: ignore[call-arg]
        yield SelfTestCase(arguments, tolerance, add_row_norms)


@operation(_make_gradient_cases)
def compute_distance_gradient(backend: Backend, matrix: DistanceMatrix, gradients: SumGradients) -> Array:
    """Return the gradient of X. A zero distance contributes none."""
    xp, X, codes, weights = backend.xp, backend.astype(matrix.X), matrix.codes, matrix.weights
    row_count, n_features = X.shape

    def reduce_chunk(row_slice: slice) -> Array:
        outgoing = gradients.select_by_cluster(backend, row_slice, codes[row_slice], codes)
        incoming = gradients.select_by_cluster(backend, slice(None), codes, codes[row_slice]).T
        if weights is not None:
            outgoing, incoming = outgoing * weights, incoming * weights[row_slice, None]
        differences = X[row_slice, None, :] - X
        if matrix.is_manhattan:
            return backend.sum_weighted_rows(outgoing + incoming, xp.sign(differences))
        distances = backend.replace_zeros_with_one(backend.compute_norms(differences))
        return backend.sum_weighted_rows(outgoing + incoming, differences / distances[..., None])

    row_slices = split_difference_chunks(backend, row_count, row_count * n_features)
    return xp.concat([reduce_chunk(row_slice) for row_slice in row_slices])
