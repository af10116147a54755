"""Computing a statistic outside autograd, on the fastest backend, and attaching a hand-written gradient."""

from collections.abc import Callable, Sequence

from ..backends import Backend
from ..backends.arrays import Array
from ..backends.operations.operation import Operation
from ..backends.operations.residuals import compute_residual_gradient
from ..backends.selection import detach_backend
from ..data.data import Partition


def materialize_rows(partition: Partition) -> Partition:
    """Return `partition` with only its scored rows in X, so that a gradient has one row per row of X."""
    if partition.row_indices is None:
        return partition
    return partition.replace(X=partition.gather_stored_rows(), row_indices=None)


def detach_for_custom_vjp(partition: Partition) -> tuple[Partition, Partition] | None:
    """Return `partition` with its scored rows gathered, and a detached version; or None to use autograd.

    Autograd is bypassed only for a faster backend: NumPy on the CPU, or a device backend with kernels.
    """
    backend = partition.backend
    if partition.soft_assignments is not None or not backend.supports_custom_vjp(partition.X):
        return None
    kernel_backend = partition.select_detached_backend(partition.n_rows * partition.n_features)
    if kernel_backend.shares_arrays_with(backend) and not compute_residual_gradient.has_kernel(
        kernel_backend
    ):
        return None
    partition = materialize_rows(partition)
    return partition, partition.detach(kernel_backend)


def select_kernel_backend(backend: Backend, operation: Operation, x: Array) -> Backend | None:
    """Return the backend on which a device kernel of `operation` can process `x` outside autograd, if any.

    If `backend` is differentiable, the caller must attach a custom gradient to the results.
    """
    if not (backend.kernels and backend.is_accelerator):
        return None
    if backend.is_differentiable and not backend.supports_custom_vjp(x):
        return None
    kernel_backend = detach_backend(backend)
    return kernel_backend if operation.has_kernel(kernel_backend) else None


def attach_custom_vjp(
    partition: Partition,
    kernel_backend: Backend,
    outputs: Sequence[Array],
    compute_vjp: Callable[..., Array],
    recompute_outputs: Callable[[Partition], tuple[Array, ...]] | None = None,
) -> tuple[Array, ...]:
    """Return `outputs` as functions of the partition's X, whose gradient is `compute_vjp(X, *grad_outputs)`.

    `outputs` and `compute_vjp` use the arrays of `kernel_backend`. `recompute_outputs` repeats the forward
    pass under autograd, for higher derivatives. The closures receive X from autograd instead of capturing
    it, so that activation checkpointing can free X until the backward pass.
    """
    backend, template = partition.backend, partition.replace(X=None)
    shapes = [output.shape for output in outputs]

    def run_backward(X: Array, *grad_outputs: Array | None) -> tuple[Array]:
        with kernel_backend.enter_compute_context():
            converted = (
                kernel_backend.zeros(*shape)
                if grad is None
                else kernel_backend.asarray(grad, kernel_backend.float_dtype)
                for grad, shape in zip(grad_outputs, shapes, strict=True)
            )
            gradient = compute_vjp(kernel_backend.view_features(X), *converted)
            return (backend.astype(backend.wrap_without_copy(gradient), X.dtype),)

    def run_forward(X: Array) -> tuple[Array, ...]:
        with backend.enter_compute_context():
            return recompute_outputs(template.replace(X=X)) if recompute_outputs else ()

    X = partition.X if partition.is_unscaled and partition.row_indices is None else partition.gather_values()
    outputs = tuple(backend.astype(backend.wrap_without_copy(output)) for output in outputs)
    return backend.apply_custom_vjp((X,), outputs, run_backward, run_forward if recompute_outputs else None)
