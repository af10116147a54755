"""Kernels for the moments of a training batch, whose time is dominated by the number of launches.

A batch is too small to amortize a sort, so its residuals are added by atomics, as in the portable form. Each
cluster has a row of `totals`: its count, the sums of its residuals, and the sums of their squares. Adjacent
rows add to different copies of the totals, which limits contention.
"""

import torch
import triton
import triton.language as tl

from ...arrays import Array, ceil_divide
from ...backend import Backend
from ...operations import moments as operations
from ...operations.moments import AnchoredMoments, CentralMoments
from ...operations.row_view import RowView, should_use_atomics
from ...operations.segment_sums import PRIVATIZED_COPY_COUNT, get_privatized_copy_count
from ..launch_plan import allocate_floats
from .launch import (
    ELEMENTWISE_THREADS,
    KERNELS,
    allows_float_atomics,
    launch_kernel,
    load_float64,
    make_contiguous,
)
from .row_blocks import get_row_block_grid, get_row_block_shape, load_weights

_MAX_COPY_COUNT = tl.constexpr(PRIVATIZED_COPY_COUNT)


@triton.jit(do_not_specialize=["row_count", "entry_count"])
def initialize_totals_kernel(  # type: ignore[no-untyped-def]
    codes, row_count, anchor_indices, totals, entry_count, THREADS: tl.constexpr,
):  # fmt: skip
    """Zero `totals`, and store the index of one row of each cluster in the batch. Any write may win."""
    indices = tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS)
    tl.store(totals + indices, 0.0, indices < entry_count)
    tl.store(anchor_indices + tl.load(codes + indices, indices < row_count, 0), indices, indices < row_count)


@triton.jit
def _load_or_zero(array, indices, mask):  # type: ignore[no-untyped-def]
    if array is None:  # noqa: SIM108 (Triton compiles both branches of an expression)
        values = tl.zeros(indices.shape, tl.float64)
    else:
        values = tl.load(array + indices, mask, 0.0)
    return values


@triton.jit
def _load_anchors(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, anchor_indices, counts, anchors, clusters, has_rows, columns,
    mask,
):  # fmt: skip
    """Return the anchors of `clusters`. A cluster that has none yet gets the row at its `anchor_indices`."""
    result = _load_or_zero(anchors, clusters[:, None] * n_features + columns[None, :], mask)
    if counts is not None or anchors is None:
        is_new = has_rows & (_load_or_zero(counts, clusters, has_rows) == 0)
        row_indices = tl.load(anchor_indices + clusters, is_new, 0)
        flat_indices = row_indices[:, None] * row_stride + columns[None, :] * column_stride
        result = tl.where(is_new[:, None], load_float64(X, flat_indices, mask & is_new[:, None]), result)
    return result


@triton.jit(do_not_specialize=["row_count", "n_clusters", "copy_count"])
def residuals_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, codes, weights, row_count, n_clusters, copy_count,
    anchor_indices, counts, anchors, offsets, totals,
    PER_FEATURE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    row_indices = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1).to(tl.int64) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    row_mask = row_indices < row_count
    mask = row_mask[:, None] & (columns < n_features)[None, :]
    clusters, weight = tl.load(codes + row_indices, row_mask, 0), load_weights(weights, row_indices, row_mask)
    x = load_float64(X, row_indices[:, None] * row_stride + columns[None, :] * column_stride, mask)
    x -= _load_anchors(
        X, row_stride, column_stride, n_features, anchor_indices, counts, anchors, clusters, row_mask,
        columns, mask,
    )  # fmt: skip
    x -= _load_or_zero(offsets, clusters[:, None] * n_features + columns[None, :], mask)
    weighted = x if weights is None else x * weight[:, None]
    cluster_stride = 1 + n_features + (n_features if PER_FEATURE else 1)
    cluster_totals = totals + (row_indices % copy_count * n_clusters + clusters) * cluster_stride
    count_mask = row_mask & (tl.full((BLOCK_ROWS,), tl.program_id(1), tl.int32) == 0)
    tl.atomic_add(cluster_totals, weight, count_mask, sem="relaxed")
    sums = cluster_totals[:, None] + 1 + columns[None, :]
    tl.atomic_add(sums, weighted, mask, sem="relaxed")
    if PER_FEATURE:
        tl.atomic_add(sums + n_features, weighted * x, mask, sem="relaxed")
    else:
        tl.atomic_add(cluster_totals + 1 + n_features, tl.sum(weighted * x, 1), row_mask, sem="relaxed")


@triton.jit
def _sum_copies(pointers, mask, has_copies, copy_stride):  # type: ignore[no-untyped-def]
    """Return the sum over the copies of the totals. The loop is unrolled, so that the loads overlap."""
    total = tl.load(pointers, mask, 0.0)
    if has_copies:
        for copy_index in tl.static_range(1, _MAX_COPY_COUNT):
            total += tl.load(pointers + copy_index * copy_stride, mask, 0.0)
    return total


@triton.jit(do_not_specialize=["n_clusters", "copy_count"])
def update_moments_kernel(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, n_clusters, copy_count, anchor_indices, totals,
    counts, anchors, offsets, squares, new_counts, new_anchors, new_offsets, new_squares, uncentered_squares,
    PER_FEATURE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write the updated moments.

    The squares in `totals` are about the old centroid. Subtracting the centroid's step times the sum of the
    residuals moves them to the new one.
    """
    clusters = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    cluster_mask = clusters < n_clusters
    cluster_stride = 1 + n_features + (n_features if PER_FEATURE else 1)
    cluster_totals, copy_stride = totals + clusters * cluster_stride, n_clusters * cluster_stride
    old_counts = _load_or_zero(counts, clusters, cluster_mask)
    batch_counts = _sum_copies(cluster_totals, cluster_mask, copy_count > 1, copy_stride)
    tl.store(new_counts + clusters, old_counts + batch_counts, cluster_mask)
    correction = tl.zeros((BLOCK_ROWS,), tl.float64)
    first_column = 0
    while first_column < n_features:
        columns = (first_column + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)
        mask = cluster_mask[:, None] & (columns < n_features)[None, :]
        flat_indices = clusters[:, None] * n_features + columns[None, :]
        sum_pointers = cluster_totals[:, None] + 1 + columns[None, :]
        sums = _sum_copies(sum_pointers, mask, copy_count > 1, copy_stride)
        step = sums / tl.where(batch_counts > 0, old_counts + batch_counts, 1.0)[:, None]
        anchor = _load_anchors(
            X, row_stride, column_stride, n_features, anchor_indices, counts, anchors, clusters,
            batch_counts > 0, columns, mask,
        )  # fmt: skip
        tl.store(new_anchors + flat_indices, anchor, mask)
        tl.store(new_offsets + flat_indices, _load_or_zero(offsets, flat_indices, mask) + step, mask)
        if PER_FEATURE:
            batch_squares = _sum_copies(sum_pointers + n_features, mask, copy_count > 1, copy_stride)
            increment = tl.abs(batch_squares - step * sums)
            tl.store(new_squares + flat_indices, _load_or_zero(squares, flat_indices, mask) + increment, mask)
            tl.store(uncentered_squares + flat_indices, batch_squares, mask)
        else:
            correction += tl.sum(step * sums, 1)
        first_column += BLOCK_COLUMNS
    if not PER_FEATURE:
        total_squares = _sum_copies(
            cluster_totals + 1 + n_features, cluster_mask, copy_count > 1, copy_stride
        )
        total_increment = tl.abs(total_squares - correction)
        old_squares = _load_or_zero(squares, clusters, cluster_mask)
        tl.store(uncentered_squares + clusters, total_squares, cluster_mask)
        tl.store(new_squares + clusters, old_squares + total_increment, cluster_mask)


def _add_rows(backend: Backend, old: CentralMoments, view: RowView, per_feature: bool) -> AnchoredMoments:
    """Return the `old` moments with the rows added. Its fields may be None, which stands for zeros."""
    X, n_clusters, codes = view.gather(backend), view.n_clusters, view.codes.contiguous()
    row_count, n_features = X.shape
    weights, old = make_contiguous(view.weights), CentralMoments._make(map(make_contiguous, old))
    center_shape, square_shape = (n_clusters, n_features), (n_clusters, n_features if per_feature else 1)
    shapes = (n_clusters,), center_shape, center_shape, square_shape
    new = CentralMoments._make(allocate_floats(backend, *shape) for shape in shapes)
    uncentered_squares = torch.empty_like(new.squares)
    # Copies cost no launch here, so they are made whenever they fit in the cache, in case one cluster has
    # most of the batch.
    fits_cache = row_count >= 256 and PRIVATIZED_COPY_COUNT * n_clusters * n_features <= 2**20
    copy_count = (
        PRIVATIZED_COPY_COUNT if fits_cache else get_privatized_copy_count(backend, row_count, n_clusters)
    )
    anchor_indices = codes.new_empty(n_clusters)
    totals = allocate_floats(backend, copy_count, n_clusters, 1 + n_features + square_shape[1])
    constants = {"PER_FEATURE": square_shape[1] > 1, **get_row_block_shape(n_features, 512)}
    launch_kernel(
        initialize_totals_kernel, (ceil_divide(max(row_count, totals.numel()), ELEMENTWISE_THREADS),),
        codes, row_count, anchor_indices, totals, totals.numel(), THREADS=ELEMENTWISE_THREADS,
    )  # fmt: skip
    launch_kernel(
        residuals_kernel, get_row_block_grid(row_count, n_features, constants),
        X, *X.stride(), n_features, codes, weights, row_count, n_clusters, copy_count, anchor_indices,
        old.counts, old.anchors, old.offsets, totals, **constants,
    )  # fmt: skip
    launch_kernel(
        update_moments_kernel, (ceil_divide(n_clusters, constants["BLOCK_ROWS"]),),
        X, *X.stride(), n_features, n_clusters, copy_count, anchor_indices, totals, *old, *new,
        uncentered_squares, **constants,
    )  # fmt: skip
    return AnchoredMoments(new, uncentered_squares)


@KERNELS.register(operations.update_moments_welford, is_allowed=allows_float_atomics)
def update_moments_welford(backend: Backend, moments: CentralMoments, view: RowView) -> CentralMoments:
    return _add_rows(backend, moments, view, moments.squares.shape[1] > 1).moments


@KERNELS.register(operations.compute_anchored_moments, is_allowed=allows_float_atomics)
def compute_anchored_moments(
    backend: Backend, view: RowView, anchors: Array | None, per_feature: bool
) -> AnchoredMoments:
    if not should_use_atomics(view):
        return operations.compute_anchored_moments.portable(backend, view, anchors, per_feature)
    return _add_rows(backend, CentralMoments(None, anchors, None, None), view, per_feature)


@triton.jit(do_not_specialize=["n_clusters"])
def merge_kernel(  # type: ignore[no-untyped-def]
    first_counts, first_anchors, first_offsets, first_squares, second_counts, second_anchors, second_offsets,
    second_squares, n_clusters, n_features, counts, anchors, offsets, squares, corrections,
    PER_FEATURE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    clusters = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    cluster_mask = clusters < n_clusters
    first_count = tl.load(first_counts + clusters, cluster_mask, 0.0)
    second_count = tl.load(second_counts + clusters, cluster_mask, 0.0)
    count = first_count + second_count
    fraction = (second_count / tl.where(count == 0, 1.0, count))[:, None]
    has_rows = (first_count > 0)[:, None]
    tl.store(counts + clusters, count, cluster_mask)
    increment = tl.zeros((BLOCK_ROWS,), tl.float64)
    start = 0
    while start < n_features:
        columns = (start + tl.arange(0, BLOCK_COLUMNS))[None, :]
        indices = clusters[:, None] * n_features + columns
        mask = cluster_mask[:, None] & (columns < n_features)
        new_anchor = tl.load(second_anchors + indices, mask, 0.0)
        new_offset = tl.load(second_offsets + indices, mask, 0.0)
        anchor = tl.where(has_rows, tl.load(first_anchors + indices, mask, 0.0), new_anchor)
        offset = tl.where(has_rows, tl.load(first_offsets + indices, mask, 0.0), new_offset)
        difference = (new_anchor - anchor) + (new_offset - offset)
        correction = tl.sqrt(first_count[:, None] * fraction) * difference
        tl.store(anchors + indices, anchor, mask)
        tl.store(offsets + indices, offset + fraction * difference, mask)
        tl.store(corrections + indices, correction, mask)
        if PER_FEATURE:
            summed = tl.load(first_squares + indices, mask, 0.0)
            summed += tl.load(second_squares + indices, mask, 0.0)
            tl.store(squares + indices, summed + correction * correction, mask)
        increment += tl.sum(correction * correction, 1)
        start += BLOCK_COLUMNS
    if not PER_FEATURE:
        total = tl.load(first_squares + clusters, cluster_mask, 0.0)
        total += tl.load(second_squares + clusters, cluster_mask, 0.0)
        tl.store(squares + clusters, total + increment, cluster_mask)


@KERNELS.register(operations.merge_central_moments)
def merge_central_moments(
    backend: Backend, first: CentralMoments, second: CentralMoments
) -> tuple[CentralMoments, Array]:
    n_clusters, n_features = first.anchors.shape
    merged = CentralMoments._make(allocate_floats(backend, *x.shape) for x in first)
    corrections, block_shape = torch.empty_like(merged.anchors), get_row_block_shape(n_features, 512)
    launch_kernel(
        merge_kernel, (ceil_divide(n_clusters, block_shape["BLOCK_ROWS"]),),
        *(x.contiguous() for x in (*first, *second)), n_clusters, n_features, *merged, corrections,
        PER_FEATURE=first.squares.shape[1] > 1, **block_shape,
    )  # fmt: skip
    return merged, corrections
