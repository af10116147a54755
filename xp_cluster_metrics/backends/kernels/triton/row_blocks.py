"""How a kernel reads a block of residuals from unsorted rows."""

from typing import Any

import torch
import triton
import triton.language as tl

from ...arrays import Array, ceil_divide, fits_float32
from ...backend import Backend
from ...operations.row_view import Centers, RowView
from .launch import load_float64, make_contiguous


def make_row_arguments(backend: Backend, view: RowView, centers: Centers) -> tuple[Any, ...]:
    """Return the leading arguments of `load_residuals`, then the row count, the codes and the weights."""
    view = view.materialize(backend)
    arrays = view.indices, centers.points, centers.offsets, view.codes, view.weights
    indices, points, offsets, codes, weights = map(make_contiguous, arrays)
    X = view.X
    return X, *X.stride(), X.shape[1], indices, points, offsets, len(view.codes), codes, weights


def allocate_gradient(backend: Backend, view: RowView) -> Array:
    dtype = torch.float32 if fits_float32(view.X) and view.normalize is None else backend.float_dtype
    return view.X.new_empty((len(view.codes), view.X.shape[1]), dtype=dtype)


def get_row_block_shape(n_features: int, element_count: int = 2048) -> dict[str, int]:
    """Return a block of about `element_count` values. A small one lets a small batch fill the device."""
    column_count = min(128, triton.next_power_of_2(n_features))
    return {"BLOCK_ROWS": min(256, element_count // column_count), "BLOCK_COLUMNS": column_count}


def get_row_block_grid(row_count: int, n_features: int, block_shape: dict[str, int]) -> tuple[int, int]:
    """Return the launch grid with one program per block of a (row_count, n_features) matrix."""
    row_block_count = ceil_divide(row_count, block_shape["BLOCK_ROWS"])
    return row_block_count, ceil_divide(n_features, block_shape["BLOCK_COLUMNS"])


@triton.jit
def load_residuals(  # type: ignore[no-untyped-def]
    X, row_stride, column_stride, n_features, indices, points, offsets, row_indices, row_mask, clusters,
    columns,
):  # fmt: skip
    """Return float64 residuals, which are zero outside the matrix. `indices` and `offsets` may be None."""
    mask = row_mask[:, None] & (columns < n_features)[None, :]
    if indices is not None:
        row_indices = tl.load(indices + row_indices, row_mask, 0)
    center_indices = clusters[:, None] * n_features + columns[None, :]
    x = load_float64(
        X, row_indices[:, None] * row_stride + columns[None, :].to(tl.int64) * column_stride, mask
    )
    x -= tl.load(points + center_indices, mask, 0.0)
    if offsets is not None:
        x -= tl.load(offsets + center_indices, mask, 0.0)
    return x


@triton.jit
def load_weights(weights, row_indices, row_mask):  # type: ignore[no-untyped-def]
    """Return the weights in float64: zero outside `row_mask`, and one inside it if `weights` is None."""
    if weights is None:
        result = row_mask.to(tl.float64)
    else:
        result = tl.load(weights + row_indices, row_mask, 0.0).to(tl.float64)
    return result
