"""SciPy CSR features, at a cost proportional to the stored entries. Every other array is NumPy's."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from ..arrays import Array, split_into_slices
from ..backend import Backend
from ..operations import distances, ranges, residuals
from ..operations.residuals import ResidualSums
from ..operations.row_view import Centers, RowView
from . import numpy_overrides
from .numpy import NumpyBackend


def _expand_row_indices(x: csr_array) -> np.ndarray:
    """Return the row index of each stored entry."""
    return np.repeat(np.arange(x.shape[0]), np.diff(x.indptr))


class SparseBackend(NumpyBackend):
    max_difference_features = 0

    def has_float32_products(self) -> bool:
        return False  # SciPy adds a product's terms one by one, and is no faster in float32

    def asarray(self, x: Any, dtype: Any = None) -> Array:
        return x.astype(dtype or x.dtype, copy=False) if issparse(x) else super().asarray(x, dtype)

    def astype(self, x: Array, dtype: Any = None, *, copy: bool = False) -> Array:
        if issparse(x):
            return x.astype(dtype or np.float64, copy=copy)
        return super().astype(x, dtype, copy=copy)

    def view_features(self, X: Array) -> Array:
        return X

    def to_dense(self, x: Array) -> Array:
        return x.toarray() if issparse(x) else x

    def stack_rows(self, parts: list[Array]) -> Array:
        return vstack([csr_array(part) for part in parts], format="csr")

    def count_stored_per_row(self, X: Array) -> int:
        return X.nnz // X.shape[0] + 1 if issparse(X) else X.shape[1]

    def sum_each_row(self, x: Array) -> Array:
        return x.sum(axis=1)

    def compute_row_max_abs(self, x: Array) -> Array:
        return abs(x).max(axis=1).toarray().ravel()

    def divide_rows(self, x: Array, divisors: Array) -> Array:
        x.data /= np.repeat(divisors, np.diff(x.indptr))
        return x

    def select_origin(self, x: Array) -> Array:
        """Return zero except in the columns that most rows fill, so that centered rows stay sparse."""
        entry_counts = np.bincount(x.indices, minlength=x.shape[1])
        column_means = np.bincount(x.indices, x.data, x.shape[1]) / x.shape[0]
        return np.where(2 * entry_counts > x.shape[0], column_means, 0.0)

    def select_row_origin(self, x: Array) -> Array:
        return np.where(self.select_origin(x) != 0, x[:1].toarray()[0], 0)

    def subtract_origin(self, x: Array, origin: Array) -> Array:
        if not issparse(x):
            return np.asfortranarray(x - origin)  # otherwise SciPy would copy it for every product
        return x - csr_array(origin[None, :])[np.zeros(x.shape[0], int)] if origin.any() else x

    def compute_squared_norms(self, x: Array) -> Array:
        if issparse(x):
            return np.bincount(_expand_row_indices(x), x.data**2, x.shape[0])
        return super().compute_squared_norms(x)

    def compute_inner_products(self, a: Array, b: Array) -> Array:
        return self.to_dense(a @ b.T)


@ranges.compute_max_abs.override(SparseBackend)
def compute_max_abs(backend: Backend, x: Array) -> Array:
    return ranges.compute_max_abs.portable(backend, np.append(x.data, 0))


@distances.compute_difference_distances.override(SparseBackend)
def compute_difference_distances(backend: Backend, a: Array, b: Array, is_manhattan: bool) -> Array:
    result = np.empty((a.shape[0], b.shape[0]))
    for i in range(a.shape[0]):
        differences = b - a[np.full(b.shape[0], i)]
        result[i] = (abs(differences) if is_manhattan else differences.power(2)) @ np.ones(b.shape[1])
    return result


@distances.compute_manhattan_distances.override(SparseBackend)
def compute_manhattan_distances(backend: Backend, a: Array, b: Array) -> Array:
    """Compare each row of `a` with the columns of `b` that it fills. The other columns add their L1 norm."""
    b_columns, b_norms, b_entry_counts = b.tocsc(), abs(b).sum(axis=1), np.diff(b.indptr)
    result = np.empty((a.shape[0], b.shape[0]))
    for i, entries in enumerate(map(slice, a.indptr, a.indptr[1:])):
        overlap = b_columns[:, a.indices[entries]].toarray()
        remaining_norms = np.maximum(b_norms - np.abs(overlap).sum(axis=1), 0)
        remaining_norms *= np.count_nonzero(overlap, axis=1) < b_entry_counts
        result[i] = np.abs(overlap - a.data[entries]).sum(axis=1) + remaining_norms
    return result


@residuals.compute_residuals.override(SparseBackend)
def compute_residuals(backend: Backend, view: RowView, centers: Centers | None) -> Array:
    dense_view = view._replace(
        X=view.gather(backend).astype(np.float64).toarray(), indices=None, normalize=None
    )
    return numpy_overrides.compute_residuals(backend, dense_view, centers)


def _sum_chunk_residuals(
    backend: Backend, chunk: RowView, anchors: Array | None, per_feature: bool
) -> ResidualSums:
    """Stored entries add their own residuals. All zeros of a column have the residual `-anchor`."""
    x, n_clusters, n_features = chunk.gather(backend).astype(np.float64), chunk.n_clusters, chunk.X.shape[1]
    anchors = np.zeros((n_clusters, n_features)) if anchors is None else anchors
    weights = np.ones(x.shape[0]) if chunk.weights is None else chunk.weights
    row_indices = _expand_row_indices(x)
    flat_indices, entry_weights = chunk.codes[row_indices] * n_features + x.indices, weights[row_indices]

    def sum_entries(values: np.ndarray) -> np.ndarray:
        return np.bincount(flat_indices, values, anchors.size).reshape(anchors.shape)

    counts = np.bincount(chunk.codes, weights, n_clusters)
    zero_weights = counts[:, None] - sum_entries(entry_weights)
    differences = x.data - anchors.ravel()[flat_indices]
    squares = sum_entries(entry_weights * differences**2) + zero_weights * anchors**2
    sums = sum_entries(entry_weights * differences) - zero_weights * anchors
    return ResidualSums(counts, sums, squares if per_feature else squares.sum(axis=1, keepdims=True))


@residuals.sum_residuals.override(SparseBackend)
def sum_residuals(backend: Backend, view: RowView, anchors: Array | None, per_feature: bool) -> ResidualSums:
    return residuals.sum_residuals_in_chunks(backend, view, anchors, per_feature, _sum_chunk_residuals)


@residuals.compute_squared_residuals.override(SparseBackend)
def compute_squared_residuals(backend: Backend, view: RowView, centers: Centers) -> Array:
    """Use inner products, and make dense only the rows on which they cancel."""
    stored, codes = view.gather(backend).astype(np.float64), view.codes
    origin = backend.select_origin(stored)
    x = backend.subtract_origin(stored, origin)
    centroids = centers.points - origin + (0 if centers.offsets is None else centers.offsets)
    row_indices, norms = _expand_row_indices(x), backend.compute_squared_norms(x)
    products = np.bincount(row_indices, x.data * centroids[codes[row_indices], x.indices], len(codes))
    squares = norms - 2 * products + np.vecdot(centroids, centroids)[codes]
    inexact_indices = np.flatnonzero(squares < distances.TRUSTED_FLOAT64 * norms)
    for row_slice in split_into_slices(len(inexact_indices), backend.get_chunk_size(x.shape[1])):
        indices = inexact_indices[row_slice]
        chunk = RowView(stored, indices, codes[indices], None, view.n_clusters)
        squares[indices] = residuals.compute_squared_residuals.portable(backend, chunk, centers)
    return squares
