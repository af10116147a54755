"""The input of the operations that pass over X, and their shared chunking."""

from collections.abc import Callable, Iterator
from operator import iadd
from typing import NamedTuple

import numpy as np

from ..arrays import Array, is_symbolic, split_into_slices
from ..backend import Backend
from .operation import make_hard_clusters

# More sums than this fall out of the last-level cache, which costs more than reading long rows by cluster.
_MAX_CACHED_SUMS = 3 * 2**19


# Up to here, a device kernel adds unsorted rows by atomics, since a sort would take more launches.
MAX_ATOMIC_ROWS, MAX_ATOMIC_ELEMENTS = 2**17, 2**26


class RowView(NamedTuple):
    """Rows of X with their cluster codes. Selecting rows copies no features."""

    X: Array
    indices: Array | None
    """The rows to read in X, or None for all."""
    codes: Array
    weights: Array | None
    n_clusters: int
    normalize: Callable[[Array], Array] | None = None
    """Maps a float copy of stored rows, which it may overwrite, to the values that are scored."""

    def gather(self, backend: Backend) -> Array:
        """Return the rows. Unless they are normalized, they have the dtype of X and may share its memory."""
        x = self.X if self.indices is None else backend.take(self.X, self.indices)
        if self.normalize is None:
            return x
        return self.normalize(backend.astype(x[:, :], copy=self.indices is None))

    def materialize(self, backend: Backend) -> "RowView":
        """Return a view whose stored values are the ones to score, as a kernel requires."""
        if self.normalize is None:
            return self
        return self._replace(X=self.gather(backend), indices=None, normalize=None)

    def select_rows(self, backend: Backend, selection: Array | slice) -> "RowView":
        X, indices = self.X, self.indices
        if indices is not None:
            indices = backend.take(indices, selection)
        elif isinstance(selection, slice):
            X = backend.take(X, selection)
        else:
            indices = selection
        weights = None if self.weights is None else backend.take(self.weights, selection)
        return self._replace(X=X, indices=indices, codes=backend.take(self.codes, selection), weights=weights)


class Centers(NamedTuple):
    """A center per cluster: `points + offsets`. Two terms hold more digits than their sum would."""

    points: Array
    offsets: Array | None = None

    def select_clusters(self, clusters: slice) -> "Centers":
        return Centers(self.points[clusters, :], None if self.offsets is None else self.offsets[clusters, :])


def should_use_atomics(view: RowView) -> bool:
    row_count = view.codes.shape[0]
    if is_symbolic(row_count):
        return False
    return 0 < row_count <= MAX_ATOMIC_ROWS and row_count * view.X.shape[1] <= MAX_ATOMIC_ELEMENTS


def reduce_by_cluster(
    backend: Backend,
    view: RowView,
    reduce_chunk: Callable[[RowView, slice], tuple[Array, ...]],
    sums_per_cluster: int,
    reads_in_place: bool = False,
) -> tuple[Array, ...]:
    """Add up the per-cluster arrays that `reduce_chunk(chunk, clusters)` returns for chunks of the rows.

    The codes of a chunk count from `clusters.start`. If `reduce_chunk` `reads_in_place`, it allocates no
    temporaries, and the chunks can be much longer.
    """
    row_count, n_clusters = view.codes.shape[0], view.n_clusters
    all_clusters, sum_count = slice(0, n_clusters), n_clusters * sums_per_cluster
    stored_per_row = backend.count_stored_per_row(view.X)
    reads_in_place = reads_in_place and view.normalize is None
    # For a kernel, a row of few features costs nearly as much as one of 24.
    chunk_size = backend.get_chunk_size(
        *((max(24, stored_per_row), 8) if reads_in_place else (stored_per_row,))
    )
    elements_per_chunk = chunk_size * stored_per_row
    can_sort = backend.on_cpu and backend.can_sync
    if reads_in_place and not (can_sort and sum_count > _MAX_CACHED_SUMS and stored_per_row >= 256):
        # Make each chunk much larger than its sums, which are then its only memory.
        chunk_size = max(chunk_size, 32 * sum_count // stored_per_row) if backend.on_cpu else row_count
        elements_per_chunk = sum_count // 4
    if is_symbolic(row_count) or row_count <= chunk_size:
        return reduce_chunk(view.materialize(backend), all_clusters)

    row_slices = split_into_slices(row_count, chunk_size)
    if can_sort and 2 * sum_count > chunk_size * stored_per_row:
        return _reduce_sorted_chunks(backend, view, reduce_chunk, row_slices, elements_per_chunk)
    return backend.reduce_chunks(
        lambda row_slice: reduce_chunk(
            view.select_rows(backend, row_slice).materialize(backend), all_clusters
        ),
        row_slices,
        lambda totals, sums: tuple(map(iadd, totals, sums)),
        elements_per_chunk,
        uses_blas=not reads_in_place,
    )


def _reduce_sorted_chunks(
    backend: Backend,
    view: RowView,
    reduce_chunk: Callable[[RowView, slice], tuple[Array, ...]],
    row_slices: list[slice],
    elements_per_chunk: int,
) -> tuple[Array, ...]:
    """In cluster order a chunk has few clusters, so its sums are small and stay in cache."""
    sorted_view = view.select_rows(backend, backend.argsort_codes(view.codes, view.n_clusters))
    totals: list[Array] = []

    def reduce_slice(row_slice: slice) -> tuple[Array, tuple[Array, ...]]:
        chunk = sorted_view.select_rows(backend, row_slice).materialize(backend)
        start, stop = int(chunk.codes[0]), int(chunk.codes[-1]) + 1
        chunk = chunk._replace(codes=chunk.codes - start, n_clusters=stop - start)
        return backend.arange(start, stop), reduce_chunk(chunk, slice(start, stop))

    def accumulate(result: tuple[Array, tuple[Array, ...]]) -> None:
        clusters, sums = result
        previous = totals or [backend.zeros(view.n_clusters, *x.shape[1:]) for x in sums]
        totals[:] = [
            backend.put(total, clusters, backend.take(total, clusters) + x)
            for total, x in zip(previous, sums, strict=True)
        ]

    backend.for_each_chunk(reduce_slice, row_slices, accumulate, elements_per_chunk)
    return tuple(totals)


def make_hard_views(backend: Backend) -> Iterator[tuple[RowView, Centers]]:
    """Yield self-test views with centers. One cluster fills several segments, one is empty, one is a point.

    The first view is packed float32. The second is weighted, column-major float64 that is read by index.
    """
    random = np.random.default_rng(1)
    for dtype, n_features, cluster_sizes in (
        (np.float32, 5, (1100, 0, 1, 70)),
        (np.float64, 131, (40, 0, 1, 70)),
    ):
        X, codes, weights = make_hard_clusters(cluster_sizes, n_features, dtype)
        points = backend.asarray(X[np.cumsum(cluster_sizes) - 1], backend.float_dtype)
        order = random.permutation(len(X))
        if dtype is np.float32:
            view = RowView(backend.asarray(X[order]), None, backend.asarray(codes[order]), None, 4)
            yield view, Centers(points)
        else:
            indices, codes, weights = map(backend.asarray, (order[5:], codes[order[5:]], weights[order[5:]]))
            view = RowView(backend.asarray(X.T.copy()).T, indices, codes, weights, 4)
            yield view, Centers(points, backend.full(points.shape, 1 / 3))
