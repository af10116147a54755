"""Passes over many rows on a device, by sorting them into equally long segments of one cluster each.

A segment has one center and is summed by a plain reduction, so no element needs an atomic.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..arrays import Array, detach, is_symbolic, split_into_slices
from ..backend import Backend
from .operation import FLOAT32_TOLERANCE, SelfTestCase, make_uniform, operation
from .residuals import ResidualSums, subtract_points
from .row_view import Centers, RowView
from .segment_sums import make_segments

MIN_PADDED_ELEMENTS = 2**20  # below this, the launches of the sort cost more than the atomics


def should_use_padded_segments(backend: Backend, view: RowView) -> bool:
    row_count = view.codes.shape[0]
    if not backend.is_accelerator or is_symbolic(row_count):
        return False
    return row_count * view.X.shape[1] >= MIN_PADDED_ELEMENTS and row_count >= 16 * view.n_clusters


@operation(lambda backend: [SelfTestCase((make_uniform(backend, 3, 7, 2),))])
def sum_with_squares(backend: Backend, x: Array) -> tuple[Array, Array]:
    """Return the sums and the sums of squares along axis 1."""
    return backend.xp.sum(x, axis=1), backend.xp.sum(x * x, axis=1)


def _make_scaled_cases(backend: Backend) -> Iterator[SelfTestCase]:
    x = backend.astype(make_uniform(backend, 3, 7, 2) + 1000, backend.xp.float32)
    yield SelfTestCase(
        (x, make_uniform(backend, 3, 1, 2) + 998, make_uniform(backend, 3, 1, 1)), FLOAT32_TOLERANCE
    )


@operation(_make_scaled_cases)
def compute_scaled_differences(backend: Backend, x: Array, points: Array, scales: Array) -> Array:
    """Return `(x - points) / scales`, rounded to float32 last. `x` may be overwritten."""
    return backend.astype(subtract_points(backend, x, points) / scales, backend.xp.float32)


class _Chunk(NamedTuple):
    """A group of segments. A short segment is padded with copies of its last row."""

    values: Array
    """Of shape (segments, segment length, D)."""
    clusters: Array
    padding_counts: Array
    """Of shape (segments, 1)."""
    weights: Array | None
    """Zero for the padding."""


class PaddedSegments:
    def __init__(self, backend: Backend, view: RowView) -> None:
        self.backend, self.view, self.n_features = backend, view, view.X.shape[1]
        balanced_length = int((5 * view.codes.shape[0] / view.n_clusters) ** 0.5)  # padding versus overhead
        self.max_length = min(balanced_length, 1024, backend.get_chunk_size(self.n_features))
        self.order, _, self.starts, self.stops = make_segments(
            backend, view.codes, view.n_clusters, self.max_length
        )
        self.clusters = backend.take(view.codes, backend.take(self.order, self.stops - 1))
        self.distances_to_end = backend.astype(backend.arange(self.max_length, 0, -1))
        self.lengths = backend.astype(backend.clip(self.stops - self.starts, 0, self.max_length))

    def _select_sorted(self, sorted_indices: Array) -> RowView:
        """Return a view of the rows at `sorted_indices` of the order. Its codes are not selected."""
        view, take = self.view, self.backend.take
        indices = take(self.order, sorted_indices)
        return view._replace(
            indices=indices if view.indices is None else take(view.indices, indices),
            weights=None if view.weights is None else take(view.weights, indices),
        )

    def select_anchors(self) -> Array:
        """Return, per cluster, the median of three of its rows, which one outlier can't move."""
        backend, xp = self.backend, self.backend.xp
        segments = xp.searchsorted(self.clusters, backend.arange(self.view.n_clusters))
        segments = backend.clip(backend.astype(segments, backend.int_dtype), 0, self.clusters.shape[0] - 1)
        last = backend.take(self.stops, segments) - 1
        first = xp.minimum(backend.take(self.starts, segments), last)
        a, b, c = (
            detach(backend.astype(self._select_sorted(indices).gather(backend)))
            for indices in (first, (first + last) // 2, last)
        )
        return xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))

    def _iterate_chunks(self, fused_size_factor: int) -> Iterator[_Chunk]:
        """Fused reductions of float32 have few temporaries, so their chunks grow by `fused_size_factor`."""
        backend, xp, view = self.backend, self.backend.xp, self.view
        offsets, last_indices = backend.arange(self.max_length), self.stops[:, None] - 1
        padding_counts = self.max_length - self.lengths[:, None]
        is_plain_float32 = view.X.dtype == xp.float32 and view.weights is None and view.normalize is None
        size_factor = fused_size_factor if is_plain_float32 and backend.fuses_reductions else 1
        chunk_size = max(1, size_factor * backend.get_chunk_size(self.n_features) // self.max_length)
        if backend.is_differentiable:  # autograd would allocate a gradient of X's size for each chunk
            chunk_size = self.starts.shape[0]
        for segments in split_into_slices(self.starts.shape[0], chunk_size):
            sorted_indices = xp.minimum(self.starts[segments, None] + offsets, last_indices[segments, :])
            chunk, weights = self._select_sorted(xp.reshape(sorted_indices, (-1,))), None
            # Subtracting the padding afterwards would make its gradients cancel in X's dtype.
            if chunk.weights is not None or backend.is_differentiable:
                weights = self._mask_padding(padding_counts[segments, :], backend.float_dtype)
            if chunk.weights is not None:
                weights = weights * xp.reshape(chunk.weights, sorted_indices.shape)
            values = xp.reshape(chunk.gather(backend), (*sorted_indices.shape, self.n_features))
            yield _Chunk(values, self.clusters[segments], padding_counts[segments, :], weights)

    def _mask_padding(self, padding_counts: Array, dtype: Any) -> Array:
        """Return 0 for padding, and 1 for the other rows."""
        return self.backend.astype(self.distances_to_end > padding_counts, dtype)

    def sum_residuals(
        self, anchors: Array, per_feature: bool, with_scatter: bool
    ) -> tuple[ResidualSums, Array]:
        """Return the result of `sum_residuals`, and if `with_scatter` the pooled scatter about `anchors`."""
        backend, xp = self.backend, self.backend.xp
        n_clusters, n_features = self.view.n_clusters, self.n_features

        def reduce_chunk(chunk: _Chunk) -> tuple[Array, ResidualSums, Array]:
            x = subtract_points(backend, chunk.values, backend.take(anchors, chunk.clusters)[:, None, :])
            flat, scatter = xp.reshape(x, (-1, n_features)), None
            if chunk.weights is None:
                sums, squares = sum_with_squares(backend, x)
                last_rows, padding_sums = x[:, -1, :], x[:, -1, :] * chunk.padding_counts
                if with_scatter:
                    scatter = backend.compute_gram(flat) - padding_sums.T @ last_rows
                counts, sums, squares = None, sums - padding_sums, squares - padding_sums * last_rows
            else:
                weighted = x * chunk.weights[..., None]
                if with_scatter:
                    scatter = xp.reshape(weighted, (-1, n_features)).T @ flat
                counts, sums, squares = (xp.sum(y, axis=1) for y in (chunk.weights, weighted, weighted * x))
            squares = squares if per_feature else xp.sum(squares, axis=1, keepdims=True)
            return chunk.clusters, ResidualSums(counts, sums, squares), scatter

        is_unweighted = self.view.weights is None and not backend.is_differentiable
        if is_unweighted:
            initial_counts = backend.segment_sum(self.lengths, self.clusters, n_clusters)
        else:
            initial_counts = backend.zeros(n_clusters)
        totals = ResidualSums(
            initial_counts,
            backend.zeros(n_clusters, n_features),
            backend.zeros(n_clusters, n_features if per_feature else 1),
        )
        total_scatter: Array = 0.0 if with_scatter else None
        scatter_add = backend.scatter_add if backend.is_under_transform else backend.scatter_add_in_place
        for clusters, chunk_sums, scatter in map(reduce_chunk, self._iterate_chunks(5)):
            totals = ResidualSums._make(
                total if x is None else scatter_add(total, clusters, x)
                for total, x in zip(totals, chunk_sums, strict=True)
            )
            total_scatter = total_scatter + scatter if with_scatter else None
        return totals, total_scatter

    def sum_radii(self, centers: Centers, spreads: Array) -> Array:
        """Return the result of `sum_radii`. In units of its cluster's spread, a square is safe in float32."""
        backend, xp = self.backend, self.backend.xp
        use_float32 = centers.offsets is None and self.view.weights is None and not backend.is_differentiable
        scales = backend.replace_zeros_with_one(spreads) if use_float32 else xp.ones_like(spreads)

        def reduce_chunk(chunk: _Chunk) -> Array:
            points = backend.take(centers.points, chunk.clusters)[:, None, :]
            if use_float32:
                chunk_scales = backend.take(scales, chunk.clusters)[:, None, None]
                x = compute_scaled_differences(backend, chunk.values, points, chunk_scales)
            else:
                x = subtract_points(backend, chunk.values, points)
                if centers.offsets is not None:
                    x = x - backend.take(centers.offsets, chunk.clusters)[:, None, :]
            weights = (
                self._mask_padding(chunk.padding_counts, x.dtype) if chunk.weights is None else chunk.weights
            )
            return xp.sum(backend.compute_norms(x) * weights, axis=1)

        sums = backend.astype(xp.concat(list(map(reduce_chunk, self._iterate_chunks(7)))))
        return backend.segment_sum(sums, self.clusters, self.view.n_clusters) * scales
