"""The squared error of the rows against a codebook that the caller passed as `centroids`."""

from functools import partial
from operator import add
from typing import cast

from ...backends import Backend, get_backend
from ...backends.arrays import Array, detach, is_symbolic
from ...backends.operations.codebook import (
    CodebookErrors,
    ErrorGradients,
    are_centroids_finite,
    compute_codebook_gradients,
    make_codebook_errors,
    sum_codebook_errors,
)
from ...backends.operations.residuals import compute_squared_residuals, sum_residuals
from ...backends.operations.row_view import Centers
from ...data.codebook import Codebook, convert_to_centroid_indices
from ...data.data import Partition
from ..autodiff import detach_for_custom_vjp
from ..context import Context
from ..moments import summarize_moments
from ..statistic import make_plan, statistic
from .codebook_search import find_nearest_centroids

# Above these element counts, a codebook with more rows than X is reduced to the centroid of each row of X.
_MAX_CPU_CODEBOOK_ELEMENTS, _MAX_DEVICE_CODEBOOK_ELEMENTS = 2**14, 2**22


def _assign_centroids(partition: Partition, codebook: Codebook) -> Partition:
    """Return `partition` with the index of each row's centroid as its code, offset by K per batch item."""
    backend, centroid_count = partition.backend, codebook.centroids.shape[-2]
    codes, labels, item_count = partition.codes, partition.cluster_labels, partition.batch_size or 1
    if codebook.assigns_nearest:
        codes = find_nearest_centroids(partition, codebook.centroids)
    elif labels is None:
        return partition
    else:
        indices = backend.asarray(convert_to_centroid_indices(labels, centroid_count), backend.int_dtype)
        codes = backend.take(indices, codes % len(labels) if partition.batch_size else codes)
    if partition.batch_size:
        code_offsets = backend.arange(item_count)[:, None] * centroid_count
        codes = backend.xp.reshape(partition.unflatten_batch(codes) + code_offsets, (-1,))
    return partition.replace(codes=codes, n_clusters=item_count * centroid_count, cluster_labels=None)


def _is_codebook_oversized(partition: Partition) -> bool:
    max_element_count = (
        _MAX_CPU_CODEBOOK_ELEMENTS if partition.backend.on_cpu else _MAX_DEVICE_CODEBOOK_ELEMENTS
    )
    has_few_rows = not is_symbolic(partition.n_rows) and partition.n_rows < partition.n_clusters
    return has_few_rows and partition.n_clusters * partition.n_features > max_element_count


def _sum_row_weights(partition: Partition) -> Array:
    if partition.weights is not None:
        return partition.reduce_per_item(partition.backend.xp.sum, partition.weights)
    shape = (partition.batch_size,) if partition.batch_size else ()
    return partition.backend.zeros(*shape) + partition.n_rows // (partition.batch_size or 1)


def _sum_errors_by_row(partition: Partition, centroids: Array) -> CodebookErrors:
    """Return the totals by array operations, which autograd and compilers can trace."""
    backend = partition.backend
    centers = Centers(backend.xp.reshape(backend.astype(centroids), (-1, partition.n_features)))

    def reduce_chunk(chunk: Partition) -> Array:
        errors = compute_squared_residuals(backend, chunk.to_row_view(), centers)
        return chunk.reduce_per_item(backend.xp.sum, chunk.apply_weights(errors))

    if partition.batch_size:
        return make_codebook_errors(backend, reduce_chunk(partition), _sum_row_weights(partition))
    squared_error = partition.reduce_chunks(reduce_chunk, add, backend.count_stored_per_row(partition.X))
    return make_codebook_errors(backend, squared_error, _sum_row_weights(partition))


def _sum_errors_with_custom_vjp(
    partition: Partition, detached: Partition, centroids: Array
) -> CodebookErrors:
    """Compute on the `detached` partition, and attach hand-written gradients to X and `centroids`."""
    backend, kernel_backend = partition.backend, detached.backend
    centroids = backend.copy(centroids)  # a quantizer may update its codebook before the backward pass
    needs_X_gradient = get_backend(partition.X).is_differentiable
    with kernel_backend.enter_compute_context():
        errors, residual_sums = sum_codebook_errors(
            kernel_backend,
            detached.to_row_view(),
            kernel_backend.asarray(detach(centroids)),
            get_backend(centroids).is_differentiable,
        )
    # An X without a gradient is not an input of the autograd node, because its dtype may be an integer.
    inputs = (centroids, partition.X) if needs_X_gradient else (centroids,)
    if needs_X_gradient:  # the closures then receive X from autograd, so that checkpointing can free it
        partition, detached = partition.replace(X=None), detached.replace(X=None)

    def compute_vjp(*arguments: Array) -> tuple[Array | None, ...]:
        saved_inputs, grad_outputs = arguments[:-2], arguments[-2:]
        with kernel_backend.enter_compute_context():
            X = kernel_backend.view_features(saved_inputs[1]) if needs_X_gradient else detached.X
            gradients = compute_codebook_gradients(
                kernel_backend,
                detached.replace(X=X).to_row_view(),
                kernel_backend.asarray(detach(saved_inputs[0])),
                errors.total_weight,
                ErrorGradients._make(x if x is None else kernel_backend.asarray(x) for x in grad_outputs),
                residual_sums,
                needs_X_gradient,
            )
            return tuple(
                None if gradient is None else backend.astype(backend.wrap_without_copy(gradient), x.dtype)
                for gradient, x in zip(gradients, saved_inputs, strict=False)
            )

    def recompute_outputs(centroids: Array, X: Array = partition.X) -> tuple[Array, Array]:
        with backend.enter_compute_context():
            recomputed = _sum_errors_by_row(partition.replace(X=X), centroids)
        return recomputed.squared_error, recomputed.mean_error

    outputs = tuple(map(backend.wrap_without_copy, (errors.squared_error, errors.mean_error)))
    squared_error, mean_error = backend.apply_custom_vjp(inputs, outputs, compute_vjp, recompute_outputs)
    is_finite = None if backend.can_sync else errors.is_finite
    return CodebookErrors(
        squared_error, backend.wrap_without_copy(errors.total_weight), mean_error, is_finite
    )


def _sum_assigned_errors(partition: Partition, centroids: Array) -> CodebookErrors:
    backend = partition.backend
    if backend.supports_custom_vjp(centroids) and (partitions := detach_for_custom_vjp(partition)):
        return _sum_errors_with_custom_vjp(*partitions, centroids)
    if not backend.is_differentiable and sum_residuals.has_kernel(backend):
        return sum_codebook_errors(backend, partition.to_row_view(), centroids, False)[0]
    return _sum_errors_by_row(partition, centroids)


def _sum_hard_errors(partition: Partition, codebook: Codebook) -> CodebookErrors:
    partition = _assign_centroids(partition, codebook)
    backend, xp, centroids = partition.backend, partition.backend.xp, codebook.centroids
    is_oversized = _is_codebook_oversized(partition)
    if backend.is_differentiable and (is_oversized or partition.batch_size):
        centroids = backend.astype(centroids)  # autograd adds the gradients of the copies in this dtype
    if backend.is_differentiable and partition.has_scored_rows is not None and not partition.batch_size:
        centroids = xp.where(partition.has_scored_rows, centroids, detach(centroids))  # X may then hold NaN
    if is_oversized:
        flat_centroids = xp.reshape(centroids, (-1, partition.n_features))
        row_centroids = backend.take(flat_centroids, partition.codes % flat_centroids.shape[0])
        partition = partition.replace(codes=backend.arange(partition.n_rows), n_clusters=partition.n_rows)
        errors = _sum_assigned_errors(partition, partition.add_batch_axis(row_centroids))
        return errors._replace(is_finite=None)  # the unused centroids were not checked
    if partition.batch_size:
        centroids = xp.broadcast_to(centroids, (partition.batch_size, *centroids.shape[-2:]))
    return _sum_assigned_errors(partition, centroids)


def _sum_soft_errors(partition: Partition, codebook: Codebook) -> CodebookErrors:
    """Add each cluster's error about its mean to the error of that mean. Neither term cancels."""
    backend, xp = partition.backend, partition.backend.xp
    centroids = backend.astype(codebook.centroids)
    detached = partition.replace(X=detach(partition.X), soft_assignments=detach(partition.soft_assignments))
    moments = summarize_moments(detached, make_plan([])._replace(streaming=True)).rescale(None)
    counts, anchors, offsets, squares = map(partition.add_batch_axis, moments.central)
    mean_errors = backend.compute_squared_norms((anchors - detach(centroids)) + offsets)
    squared_error = xp.sum(squares[..., 0] + counts * mean_errors, axis=-1)
    if backend.is_differentiable:
        expanded_error = _expand_soft_error(partition, centroids)
        squared_error = squared_error + (expanded_error - detach(expanded_error))
    if not codebook.has_noise_label:
        return make_codebook_errors(backend, squared_error, _sum_row_weights(partition))
    row_weights = partition.apply_weights(xp.sum(backend.astype(partition.soft_assignments), axis=1))
    return make_codebook_errors(backend, squared_error, partition.reduce_per_item(xp.sum, row_weights))


def _expand_soft_error(partition: Partition, centroids: Array) -> Array:
    """Return the soft error from matrix products, for its gradient, which holds for empty clusters too."""
    backend, xp = partition.backend, partition.backend.xp
    X = partition.add_batch_axis(partition.gather_values())
    q = partition.add_batch_axis(partition.apply_weights(backend.astype(partition.soft_assignments)))
    origin = detach(X[..., :1, :])
    X, centroids = X - origin, centroids - origin
    row_terms = xp.sum(X * (X * xp.sum(q, axis=-1, keepdims=True) - 2 * (q @ centroids)), axis=(-2, -1))
    return row_terms + xp.sum(xp.sum(q, axis=-2) * backend.compute_squared_norms(centroids), axis=-1)


def _summarize_partition(partition: Partition) -> CodebookErrors:
    backend = partition.backend
    sum_errors = _sum_hard_errors if partition.soft_assignments is None else _sum_soft_errors
    errors = sum_errors(partition, cast(Codebook, partition.codebook))
    if backend.can_sync and not bool(backend.xp.all(errors.squared_error < backend.xp.inf)):
        partition.compute_magnitude()  # raises ValueError unless the cause is an overflow
    return errors


def _merge_errors(backend: Backend, first: CodebookErrors, second: CodebookErrors) -> CodebookErrors:
    squared_error = first.squared_error + second.squared_error
    return make_codebook_errors(backend, squared_error, first.total_weight + second.total_weight)


@statistic()
def codebook_errors(context: Context) -> CodebookErrors:
    """Return the weighted sum and mean of the squared distances from the rows to their given centroids."""
    backend = context.backend
    errors = context.data.reduce(_summarize_partition, partial(_merge_errors, backend))
    if not backend.can_sync:
        if (is_finite := errors.is_finite) is None:
            centroids = cast(Codebook, context.data.gather_rows().codebook).centroids
            is_finite = (errors.squared_error < backend.xp.inf) & are_centroids_finite(backend, centroids)
        context.mark_invalid_unless(is_finite)
    return errors
