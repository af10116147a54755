"""Validated rows with label codes and weights. Rows are read in chunks, and filtered or sorted by index."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from ..backends import Backend, get_backend, select_compute_backend
from ..backends.arrays import FLOAT64_EPS, Array, HostArray, detach, get_eps, is_symbolic, split_into_slices
from ..backends.operations.ranges import compute_max_abs
from ..backends.operations.row_view import RowView
from ..backends.selection import detach_backend
from .codebook import Codebook
from .labels import EncodedLabels
from .table import Table


@dataclass(kw_only=True, eq=False)
class Data:
    """Metadata of a whole data set. Subclasses also hold the rows, which an accumulator has discarded."""

    backend: Backend
    """The backend that computes the statistics."""
    output_backend: Backend
    """The backend of the returned results."""
    n_rows: int
    """The number of scored rows."""
    n_clusters: int
    """The number of cluster codes, including codes that no row uses."""
    cluster_labels: HostArray | None = None
    """The label of each code, or None if the labels were used as codes without being read."""
    n_classes: int = 1
    class_labels: HostArray | None = None
    n_features: int = 0
    eps: float = FLOAT64_EPS
    """The machine epsilon of the dtype in which X is stored."""
    fits_float32: bool = False
    weight_eps: float | None = None
    """The machine epsilon of the weights: 0 for integer weights, and None if there are no weights."""
    total_weight: Any = 1
    """The total weight of the rows, before noise was dropped."""
    is_valid: Array | None = None
    """Whether the labels and weights are valid. Set only if validation couldn't sync in order to raise."""
    has_scored_rows: Array | None = None
    """Whether any row is scored. Set only if dropped rows were masked instead of removed."""

    reference: "Partition | None" = None
    """The rows that are searched for neighbors, or None to search the scored rows."""
    groups: Any = None
    """The `groups` option, as a host `Categorical` with one entry per row of X, including dropped rows."""
    batch_size: int = 0
    """The number of batch items, or 0 if unbatched. The rows and the cluster codes are split equally among
    the items, and `total_weight`, `is_valid` and `has_scored_rows` have one entry per item."""
    item_scales: Array | None = None
    """The divisor that was applied to the rows of each batch item, or None if they weren't scaled."""
    has_rows = False

    @property
    def is_low_precision(self) -> bool:
        """Whether X has lower precision than `backend.float_dtype`."""
        return self.eps > self.backend.eps

    def unflatten_batch(self, x: Array) -> Array:
        """Split the first axis of `x`, of rows or clusters, into (items, n). Unbatched data has one item."""
        batch_size = self.batch_size or 1
        return self.backend.xp.reshape(x, (batch_size, x.shape[0] // batch_size, *x.shape[1:]))

    def add_batch_axis(self, x: Array) -> Array:
        """Return `unflatten_batch(x)` for batched data, and `x` unchanged otherwise."""
        return self.unflatten_batch(x) if self.batch_size else x

    def reduce_per_item(self, reduce: Callable[..., Array], x: Array) -> Array:
        """Apply `reduce` to the per-row array `x`, separately for each item if the data is batched."""
        return reduce(self.unflatten_batch(x), axis=1) if self.batch_size else reduce(x)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed. `dataclasses.replace` is several times slower."""
        updated = object.__new__(type(self))
        updated.__dict__.update(self.__dict__, **changes)
        assert len(updated.__dict__) == len(self.__dict__), f"Unknown field among {list(changes)}."
        return updated

    def reduce[T](self, function: Callable[["Partition"], T], merge: Callable[[T, T], T]) -> T:
        """Apply `function` to each non-empty partition, and `merge` the results in order."""
        raise NotImplementedError(
            "The rows were not stored. A statistic that reads them must declare needs_rows=True."
        )

    def gather_rows(self) -> "Partition":
        """Return all rows as a single partition."""
        raise NotImplementedError

    def get_local_rows(self) -> tuple["Partition", int]:
        """Return this process's part of the rows, and the index of the first one in `gather_rows()`."""
        return self.gather_rows(), 0

    def reduce_local_results[T](self, compute: Callable[[], T], merge: Callable[[T, T], T]) -> T:
        """Call `compute` in each process that has local rows, and `merge` the results in order."""
        return self.reduce(lambda _: compute(), merge)

    def get_scored_indices(self) -> tuple[Array, int]:
        """Return the indices of the scored rows in the input, and the number of input rows."""
        partition = self.gather_rows()
        return partition.get_row_indices(), partition.X.shape[0]

    def broadcast[T](self, value: T) -> T:
        """Return the `value` of rank 0 on every rank. In a single process, return `value`."""
        return value

    def compute_query_sums[T](
        self,
        query_indices: HostArray,
        compute_sums: Callable[["Partition", "Partition"], Array],
        finalize: Callable[[HostArray, Array], T],
    ) -> list[T]:
        """Return `finalize(chunk_indices, sums)` for each chunk of the sorted `query_indices`.

        `sums` is the total of `compute_sums(queries, partition)` over all partitions.
        """
        partition, backend = self.gather_rows(), self.backend
        results = []
        for chunk_indices in self.split_queries(query_indices):
            queries = partition.select_rows(backend.asarray(chunk_indices, backend.int_dtype))
            results.append(finalize(chunk_indices, compute_sums(queries, partition)))
        return results

    def split_queries(self, query_indices: HostArray) -> list[HostArray]:
        query_count, chunk_size = len(query_indices), self.backend.get_chunk_size(self.n_clusters, 8)
        if not query_count:
            return []
        return [query_indices[query_slice] for query_slice in split_into_slices(query_count, chunk_size)]


@dataclass(kw_only=True, eq=False)
class Partition(Data):
    """Rows that are held by this process, on one device."""

    X: Any = None
    codes: Array
    class_codes: Array | None = None
    soft_assignments: Array = None
    """Shape (rows, clusters). If it is set, `codes` holds only the first code of each row's batch item."""
    class_probabilities: Array = None
    weights: Array | None = None
    table: Table | None = None
    """The contingency table, if precomputed. The codes, weights and soft assignments are then None."""
    row_indices: Array | None = None
    """The index in X of each row, or None if no row was dropped or reordered."""
    scale: Any = None
    """A power of two that X is divided by if its squares would overflow or underflow."""
    unit_length: bool = False
    """Whether rows are normalized to unit length when they are read, for the cosine distance."""
    codebook: Codebook | None = None
    """The `centroids` option, if it was passed."""

    has_rows = True

    def reduce[T](self, function: Callable[["Partition"], T], merge: Callable[[T, T], T]) -> T:
        return function(self)

    def gather_rows(self) -> "Partition":
        return self

    def select_rows(self, indices: Array | slice) -> "Partition":
        take, X, row_indices = self.backend.take, self.X, self.row_indices
        if isinstance(indices, slice) and indices.stop - indices.start == self.n_rows:
            return self
        if row_indices is not None:
            row_indices = take(row_indices, indices)
        elif not isinstance(indices, slice):
            row_indices = indices
        elif X is not None:
            X = take(X, indices)
        soft_assignments, class_probabilities = self.soft_assignments, self.class_probabilities
        return self.replace(
            X=X,
            row_indices=row_indices,
            codes=take(self.codes, indices),
            class_codes=None if self.class_codes is None else take(self.class_codes, indices),
            weights=None if self.weights is None else take(self.weights, indices),
            soft_assignments=None if soft_assignments is None else take(soft_assignments, indices),
            class_probabilities=None if class_probabilities is None else take(class_probabilities, indices),
            n_rows=indices.stop - indices.start if isinstance(indices, slice) else indices.shape[0],
        )

    def filter_rows(self, row_mask: Array) -> "Partition":
        return self.select_rows(self.backend.flatnonzero(row_mask))

    def sort_by_cluster(self) -> "Partition":
        return self.select_rows(self.backend.argsort_codes(self.codes, self.n_clusters))

    def select_clusters(self, cluster_slice: slice) -> "Partition":
        start, stop = cluster_slice.start, cluster_slice.stop
        n_clusters = stop - start
        if n_clusters == self.n_clusters:
            return self
        if self.soft_assignments is not None:
            soft_assignments = self.soft_assignments[:, cluster_slice]
            return self.replace(soft_assignments=soft_assignments, n_clusters=n_clusters)
        selected = self.filter_rows((self.codes >= start) & (self.codes < stop))
        return selected.replace(codes=selected.codes - start, n_clusters=n_clusters, cluster_labels=None)

    def remove_unused_codes(self) -> "Partition":
        """Return the same rows, with the cluster codes renumbered so that every code is used."""
        if self.soft_assignments is not None:
            return self
        clusters = EncodedLabels(self.codes, self.n_clusters, self.cluster_labels)
        codes, n_clusters, cluster_labels = clusters.remove_unused_codes(self.backend)
        return self.replace(codes=codes, n_clusters=n_clusters, cluster_labels=cluster_labels)

    def select_detached_backend(self, element_count: int) -> Backend:
        """Return the backend for a computation of `element_count` elements on X without autograd."""
        X, backend = detach(self.X), self.backend
        if not backend.is_differentiable:
            return select_compute_backend(backend, X, element_count)
        if backend.kernels:
            return detach_backend(backend)
        detached_backend = get_backend(X, avoid_sync=backend.avoid_sync)
        # A training loop makes many calls, which amortize the startup cost of CPU kernels at any input size.
        return select_compute_backend(detached_backend, X, 2**30 if backend.on_cpu else element_count)

    def detach(self, backend: Backend) -> "Partition":
        """Return the same rows detached from autograd, on a `backend` from `select_detached_backend`."""
        if not self.backend.is_differentiable:
            return self if backend is self.backend else self.replace(backend=backend)
        # The caller may modify its labels before the backward pass reads them. Without syncs, the codes and
        # the weights are already new arrays.
        is_new = not self.backend.can_sync
        codes, weights, row_indices = (
            x if x is None else backend.asarray(x) if is_new else backend.copy(backend.asarray(x))
            for x in (self.codes, self.weights, self.row_indices)
        )
        X = backend.view_features(self.X)
        return self.replace(backend=backend, X=X, codes=codes, weights=weights, row_indices=row_indices)

    def compute_cluster_weights(self) -> Array:
        """Return the total weight of each cluster."""
        if self.table is not None:
            return self.backend.astype(self.backend.xp.sum(self.table.to_dense(self.backend), axis=-2))
        if self.soft_assignments is not None:
            return self.backend.xp.sum(self.apply_weights(self.backend.astype(self.soft_assignments)), axis=0)
        return self.backend.astype(self.backend.segment_count(self.codes, self.n_clusters, self.weights))

    def apply_weights(self, values: Array) -> Array:
        if self.weights is None:
            return values
        return values * (self.weights if values.ndim == 1 else self.weights[:, None])

    def make_differentiable_zero(self) -> Array:
        """Return a scalar 0 in the autograd graph of each differentiable input. Requires `n_rows == 0`."""
        X = None if self.X is None else self.gather_values()
        centroids = None if self.codebook is None else self.codebook.centroids[..., :0, :]
        arrays = (X, self.soft_assignments, self.class_probabilities, centroids)
        return sum(self.backend.xp.sum(x) for x in arrays if x is not None)

    def get_row_indices(self) -> Array:
        return self.backend.arange(self.n_rows) if self.row_indices is None else self.row_indices

    def gather_stored_rows(self) -> Array:
        """Return the rows in the dtype of X, without scaling or normalization."""
        return self.X[:, :] if self.row_indices is None else self.backend.take(self.X, self.row_indices)

    def gather_values(self, dtype: Any = None) -> Array:
        """Return the rows in a new floating-point array, with `scale` and `unit_length` applied."""
        values = self.backend.astype(self.gather_stored_rows(), dtype, copy=self.row_indices is None)
        return self._normalize_rows(values)

    def _normalize_rows(self, x: Array) -> Array:
        x = x if self.scale is None else x / self.scale
        if not self.unit_length:
            return x
        has_safe_squares = self.scale is None and self.fits_float32 and get_eps(x) == FLOAT64_EPS
        return _scale_to_unit_length(self.backend, x, has_safe_squares)

    @property
    def is_unscaled(self) -> bool:
        """Whether the stored values are scored as they are, without scaling or normalization."""
        return self.scale is None and not self.unit_length

    def to_row_view(self) -> RowView:
        normalize = None if self.is_unscaled else self._normalize_rows
        return RowView(self.X, self.row_indices, self.codes, self.weights, self.n_clusters, normalize)

    def reduce_chunks[T](
        self,
        function: Callable[["Partition"], T],
        merge: Callable[[T, T], T],
        elements_per_row: int,
        cache_count: int = 1,
    ) -> T:
        """Apply `function` to each chunk of rows, and `merge` the results in order.

        Chunks are sized by `Backend.get_chunk_size`, for temporaries with `elements_per_row` columns.
        """
        chunk_size = self.backend.get_chunk_size(elements_per_row, cache_count)
        if is_symbolic(self.n_rows) or self.n_rows <= chunk_size:
            return function(self)
        return self.backend.reduce_chunks(
            lambda row_slice: function(self.select_rows(row_slice)),
            split_into_slices(self.n_rows, chunk_size),
            merge,
            chunk_size * elements_per_row,
        )

    def find_zero_rows(self) -> Array:
        """Return a mask of the rows that are zero vectors, and therefore have no direction."""
        return self.backend.compute_row_max_abs(self.backend.astype(self.gather_stored_rows())) == 0

    def compute_magnitude(self) -> Array:
        """Return the largest absolute value in X. Raise ValueError for NaN or infinity if `can_sync`."""
        backend, xp = self.backend, self.backend.xp
        magnitude = self.reduce_chunks(
            lambda chunk: compute_max_abs(backend, chunk.gather_stored_rows()),
            xp.maximum,
            backend.count_stored_per_row(self.X),
            cache_count=4,
        )
        if backend.can_sync and not bool(xp.isfinite(magnitude)):
            raise ValueError("X contains NaN or infinity. Drop or fill those rows before scoring.")
        return magnitude


def combine_masks(a: Array | None, b: Array | None) -> Array | None:
    """Return the logical AND of two masks. None represents a mask that is true everywhere."""
    return b if a is None else a if b is None else a & b


def compute_safe_scale(backend: Backend, magnitude: Array) -> Array:
    """Return the power-of-two divisor nearest 1 that keeps sums of squares of `magnitude` in float range."""
    xp = backend.xp
    max_exponent, min_magnitude = (340.0, 2.0**-1020) if backend.has_float64 else (20.0, 2.0**-120)
    exponent = xp.floor(xp.log2(xp.where(magnitude > min_magnitude, magnitude, min_magnitude)))
    negative_excess = xp.where(exponent < -max_exponent, exponent + max_exponent, 0.0)
    return 2.0 ** xp.where(exponent > max_exponent, exponent - max_exponent, negative_excess)


def _scale_to_unit_length(backend: Backend, x: Array, has_safe_squares: bool) -> Array:
    """Divide each row by its L2 norm. Zero rows stay zero, and equal rows stay equal across chunks.

    `has_safe_squares` is true if no square of a value in `x` can overflow or underflow.
    """
    xp = backend.xp

    def divide_by_norms(rows: Array, squared_norms: Array) -> Array:
        return backend.divide_rows(rows, xp.sqrt(backend.replace_zeros_with_one(squared_norms)))

    if has_safe_squares or not backend.is_accelerator:  # on an accelerator, the range check would sync
        squared_norms, limit = backend.compute_squared_norms(x), backend.max_float**0.5
        if has_safe_squares or bool(xp.all((squared_norms < limit) & (squared_norms > 1 / limit))):
            return divide_by_norms(x, squared_norms)
    magnitudes = backend.replace_zeros_with_one(backend.compute_row_max_abs(x))
    x = backend.divide_rows(x, compute_safe_scale(backend, magnitudes))
    return divide_by_norms(x, backend.compute_squared_norms(x))
