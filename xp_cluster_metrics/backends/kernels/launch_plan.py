"""What the Triton and CuPy launchers share: how they divide the work, and how they add partial sums.

Rows are read in segments that belong to one cluster. A segment is summed in registers and written to its own
output row, so there are no atomics to contend for at small K, and no shared table to outgrow at large K.

Labels are counted with integer atomics, whose sums don't depend on their order. Adjacent threads add to
different copies of the table, and a thread adds a run of equal pairs at once, which limits contention.
"""

from collections.abc import Callable

from ..arrays import Array, ceil_divide
from ..backend import Backend
from ..operations.residuals import ResidualSums, sum_radii_in_chunks, sum_residuals_in_chunks
from ..operations.row_view import Centers, RowView
from ..operations.segment_sums import Segments, make_segments

COUNT_THREADS = 512  # per block, each with its own run of equal pairs
_COUNT_BLOCKS = 2048  # enough to fill a large GPU
_MIN_LABELS_PER_THREAD = 8
_MAX_COPIED_ENTRIES = 2**20  # in all copies of the table together, which should stay in the L2 cache
_MAX_TABLE_COPIES = 1024
_RADIUS_SEGMENT_LENGTH = 256


def allocate_floats(backend: Backend, *shape: int) -> Array:
    return backend.xp.empty(shape, dtype=backend.float_dtype, device=backend.device)


def _make_row_segments(backend: Backend, view: RowView, max_length: int) -> tuple[Segments, Array | None]:
    """Return segments whose `order` indexes X, and the weights in that order."""
    segments = make_segments(backend, view.codes, view.n_clusters, max_length, avoid_sync=True)
    weights = None if view.weights is None else backend.astype(backend.take(view.weights, segments.order))
    if view.indices is not None:
        segments = segments._replace(order=backend.take(view.indices, segments.order))
    return segments, weights


def _fill_missing_points(backend: Backend, view: RowView, points: Array | None) -> Array:
    return backend.zeros(view.n_clusters, view.X.shape[1]) if points is None else backend.astype(points)


def sum_segment_residuals(
    backend: Backend,
    view: RowView,
    anchors: Array | None,
    per_feature: bool,
    launch: Callable[[Array, Segments, Array | None, Array, ResidualSums], None],
    max_length: int,
) -> ResidualSums:
    """Implement `sum_residuals`. `launch(X, segments, weights, anchors, out)` writes each segment's sums."""

    def sum_chunk(
        backend: Backend, chunk: RowView, anchors: Array | None, per_feature: bool
    ) -> tuple[Array, ...]:
        segments, weights = _make_row_segments(backend, chunk, max_length)
        shape = segments.clusters.shape[0], chunk.X.shape[1]
        out = ResidualSums._make(allocate_floats(backend, *x) for x in (shape[:1], shape, shape))
        if shape[0]:
            launch(chunk.X, segments, weights, _fill_missing_points(backend, chunk, anchors), out)
        out = out if per_feature else out._replace(squares=backend.sum_each_row(out.squares)[:, None])
        return tuple(backend.segment_sum(x, segments.clusters, chunk.n_clusters) for x in out)

    return sum_residuals_in_chunks(backend, view, anchors, per_feature, sum_chunk, reads_in_place=True)


def sum_segment_radii(
    backend: Backend,
    view: RowView,
    centers: Centers,
    launch: Callable[[Array, Segments, Array | None, Array, Array, Array], None],
) -> Array:
    """Implement `sum_radii`. `launch(X, segments, weights, points, offsets, out)` sums each segment."""

    def sum_chunk(backend: Backend, chunk: RowView, centers: Centers) -> Array:
        segments, weights = _make_row_segments(backend, chunk, _RADIUS_SEGMENT_LENGTH)
        out = allocate_floats(backend, segments.clusters.shape[0])
        if out.shape[0]:
            offsets = _fill_missing_points(backend, chunk, centers.offsets)
            launch(chunk.X, segments, weights, backend.astype(centers.points), offsets, out)
        return backend.segment_sum(out, segments.clusters, chunk.n_clusters)

    return sum_radii_in_chunks(backend, view, centers, sum_chunk, reads_in_place=True)


def count_into_table_copies(
    backend: Backend,
    classes: Array,
    clusters: Array,
    shape: tuple[int, int],
    launch: Callable[[Array, Array, int, int, Array], None],
) -> Array:
    """Implement `count_pairs_in_range`.

    `launch(classes, clusters, blocks_per_item, labels_per_block, tables)` adds to `tables`, which has the
    shape (batch, copies, C, K).
    """
    (batch_size, row_count), entry_count = classes.shape, shape[0] * shape[1]
    if not batch_size * row_count * entry_count:
        return backend.zeros(batch_size, *shape, dtype=backend.int_dtype)
    # Zeroing and summing the copies must stay cheap beside reading the labels.
    limits = (
        _MAX_TABLE_COPIES,
        _MAX_COPIED_ENTRIES // (batch_size * entry_count),
        row_count // (16 * entry_count),
    )
    copy_count = max(1, min(limits))
    labels_per_thread = max(
        _MIN_LABELS_PER_THREAD, ceil_divide(batch_size * row_count, _COUNT_BLOCKS * COUNT_THREADS)
    )
    labels_per_block = labels_per_thread * COUNT_THREADS
    tables = backend.zeros(batch_size, copy_count, *shape, dtype=backend.int_dtype)
    launch(classes, clusters, ceil_divide(row_count, labels_per_block), labels_per_block, tables)
    return tables[:, 0, ...] if copy_count == 1 else backend.xp.sum(tables, axis=1)
