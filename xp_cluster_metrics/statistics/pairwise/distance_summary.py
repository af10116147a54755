"""Row sums and extremes from one operation on the whole distance matrix, by a kernel or without a sync."""

import math

from ...backends import Backend, get_backend, select_compute_backend
from ...backends.arrays import Array, fits_float32, is_compilable, is_symbolic, is_traced
from ...backends.operations.distance_matrix import (
    DistanceMatrix,
    DistanceSummary,
    compute_distance_gradient,
    split_difference_chunks,
    summarize_distances,
)
from ...backends.operations.distance_sums import RowSums
from ...data.data import Partition, compute_safe_scale
from ...data.inputs import PER_ROW_FIELDS, Inputs
from ...data.preparation import should_avoid_sync
from ..autodiff import attach_custom_vjp, select_kernel_backend
from ..context import Context
from ..statistic import statistic
from .distance_function import distance_setup
from .gradient import make_sum_gradients
from .sample_weights import sample_weights

MATRIX_DISTANCES = ("euclidean", "manhattan")
"""The distances that `distance_summary` supports."""
# Above these numbers of chunks, the portable form is much slower than the sweep, which syncs.
_MAX_EAGER_CHUNKS, _MAX_COMPILED_CHUNKS = 2, 64
_MAX_MANHATTAN_ROWS = 2**15  # above this, sorting the columns can be much faster than the kernel


def _select_summary_backend(backend: Backend, X: Array) -> Backend | None:
    """Return the backend of the forward kernel, if it can run, and the backward kernel if that is needed."""
    if backend.is_differentiable and not select_kernel_backend(backend, compute_distance_gradient, X):
        return None
    return select_kernel_backend(backend, summarize_distances, X)


@statistic()
def has_summary_kernel(context: Context, distance: str) -> bool:
    """It is cached, so all statistics of a call agree even if the kernel fails and is disabled."""
    data = context.data
    is_supported = distance in MATRIX_DISTANCES and isinstance(data, Partition)
    return is_supported and _select_summary_backend(context.backend, data.gather_rows().X) is not None


def _count_chunks(backend: Backend, X: Array, batch_dims: int) -> int:
    """Return the number of chunks of the portable form, over all batch items."""
    item_count, row_count = math.prod(X.shape[:batch_dims]), math.prod(X.shape[batch_dims:-1])
    if is_symbolic(item_count * row_count):
        return 1
    return item_count * len(split_difference_chunks(backend, row_count, row_count * X.shape[-1]))


def _should_use_split_products(backend: Backend, inputs: Inputs) -> bool:
    """Return whether the closed forms are as accurate without syncs, and small enough to be as fast."""
    X, n_clusters = inputs.X, inputs.n_clusters or 1
    row_count, n_features = math.prod(X.shape[:-1]), X.shape[-1]
    elements_per_row = n_clusters + n_features if backend.has_float64 else n_clusters * n_features
    return fits_float32(X) and (
        is_symbolic(row_count) or row_count <= backend.get_chunk_size(elements_per_row)
    )


def should_sum_without_sync(inputs: Inputs, distance: str) -> bool:
    """Return whether `row_sums` should avoid syncs for validated `inputs`. A trace has no alternative."""
    if distance == "precomputed":
        return False
    if any(is_traced(getattr(inputs, name)) for name in PER_ROW_FIELDS):
        return True
    if not should_avoid_sync(inputs):
        return False
    X = inputs.X
    backend = select_compute_backend(get_backend(X, avoid_sync=True), X, 0)
    if backend.can_sync:
        return False
    if distance not in MATRIX_DISTANCES:
        return _should_use_split_products(backend, inputs)
    if _select_summary_backend(backend, X):
        return distance == "euclidean" or X.shape[0] <= _MAX_MANHATTAN_ROWS
    return _count_chunks(backend, X, 0) <= _MAX_EAGER_CHUNKS


def should_compile_sums(inputs: Inputs, distance: str) -> bool:
    """Return whether `torch.compile` should trace `row_sums` for unvalidated `inputs`, or break its graph."""
    X, batch_dims = inputs.X, inputs.batch_dims or 0
    if distance == "precomputed" or not is_compilable(X) or not isinstance(batch_dims, int) or not X.ndim:
        return False
    if distance not in MATRIX_DISTANCES:
        return _should_use_split_products(get_backend(X), inputs)
    return _count_chunks(get_backend(X), X, batch_dims) <= _MAX_COMPILED_CHUNKS


def make_distance_matrix(partition: Partition, counts: Array, distance: str) -> DistanceMatrix:
    X = partition.gather_stored_rows() if partition.is_unscaled else partition.gather_values()
    return DistanceMatrix(X, partition.codes, partition.weights, counts, distance == "manhattan")


@statistic()
def magnitude(context: Context) -> Array:
    """Return the largest absolute value in X without a sync. If it isn't finite, the input is invalid."""
    value = context.data.gather_rows().compute_magnitude()
    context.mark_invalid_unless(value < math.inf)
    return value


def _normalize_partition(context: Context, distance: str) -> Partition:
    backend, partition = context.backend, context.data.gather_rows()
    if backend.can_sync:
        return distance_setup(context, distance).normalize_partition(partition)
    max_abs = magnitude(context)
    if partition.fits_float32 and backend.has_float64:
        return partition
    return partition.replace(scale=compute_safe_scale(backend, backend.replace_zeros_with_one(max_abs)))


@statistic(distance_setup, sample_weights, magnitude, has_summary_kernel)
def distance_summary(context: Context, distance: str) -> DistanceSummary:
    """Return the summary at the scale of `distance_setup`, or at an unspecified scale without syncs."""
    backend, counts = context.backend, sample_weights(context).counts
    partition = _normalize_partition(context, distance)
    needs_extremes = any(x.needs_extremes for x in context.plan.get_traits("reducer", distance).values())
    kernel_backend = _select_summary_backend(backend, partition.X)
    if not (kernel_backend and backend.is_differentiable):
        return summarize_distances(backend, make_distance_matrix(partition, counts, distance), needs_extremes)
    matrix = make_distance_matrix(partition.detach(kernel_backend), counts, distance)
    summary = summarize_distances(kernel_backend, matrix, needs_extremes)
    template, (*outputs, nearest_cluster) = matrix._replace(X=None), summary.sums

    def compute_vjp(X: Array, *grad_outputs: Array) -> Array:
        gradients = make_sum_gradients(kernel_backend, counts, nearest_cluster, *grad_outputs)
        return compute_distance_gradient(kernel_backend, template._replace(X=X), gradients)

    outputs = [*attach_custom_vjp(partition, kernel_backend, outputs, compute_vjp), nearest_cluster]
    return summary._replace(sums=RowSums._make(outputs))
