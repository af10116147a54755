"""Hand-written vector-Jacobian products as `torch.autograd` functions."""

from collections.abc import Callable
from typing import Any

import torch

from ..arrays import Array, disable_tracing, is_compiling, is_traced
from ..backend import FIRST_DERIVATIVES_ONLY


def requires_gradient(x: Array) -> bool:
    """Return whether reverse mode, forward mode or a `torch.func` transform may differentiate `x`."""
    if x.requires_grad and torch.is_grad_enabled():
        return True
    if not x.dtype.is_floating_point:
        return False
    # Under `vmap`, a tensor doesn't say whether the batch that it belongs to requires a gradient.
    if is_compiling():
        return torch._C._are_functorch_transforms_active()
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
    return is_wrapped or torch.autograd.forward_ad.unpack_dual(x).tangent is not None


class CustomVjp(torch.autograd.Function):
    """Implements `Backend.apply_custom_vjp`."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *inputs: Array) -> tuple[Array, ...]:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)  # each zero gradient would cost a launch
        outputs, ctx.compute_vjp, ctx.differentiable_forward = arguments
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Array | None) -> tuple[Array | None, ...]:
        if is_compiling():  # a compiled function has called `backward`
            return disable_tracing(CustomVjp.backward)(ctx, *grad_outputs)
        inputs = ctx.saved_tensors
        compute_vjp, differentiable_forward = ctx.compute_vjp, ctx.differentiable_forward
        if not torch._C._autograd._get_current_graph_task_keep_graph():  # autograd frees only saved tensors
            ctx.compute_vjp = ctx.differentiable_forward = None
        grads = [grad for grad in grad_outputs if grad is not None]
        if not grads:
            return (None,) * (1 + len(inputs))
        create_graph = torch.is_grad_enabled()
        is_batched = any(
            (is_traced(grad) and not grad.is_meta) or torch._C._functorch.is_legacy_batchedtensor(grad)
            for grad in grads
        )
        if differentiable_forward and (create_graph or is_batched):
            with torch.enable_grad():
                # One input may depend on another, and a view separates their partial derivatives.
                inputs = [x.view_as(x).requires_grad_() for x in inputs]
                pairs = zip(differentiable_forward(*inputs), grad_outputs, strict=True)
                outputs = [output for output, grad in pairs if grad is not None]
                return None, *torch.autograd.grad(
                    outputs, inputs, grads, create_graph=create_graph, allow_unused=True
                )
        if is_batched:
            raise NotImplementedError(FIRST_DERIVATIVES_ONLY)
        if create_graph:
            return None, *_NonDifferentiable.apply(compute_vjp, *inputs, *grad_outputs)
        return None, *compute_vjp(*inputs, *grad_outputs)


class _NonDifferentiable(torch.autograd.Function):
    """Raises in its backward pass. `once_differentiable` would return zero for a derivative in `x`."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., tuple[Array, ...]], *arrays: Array) -> tuple[Array, ...]:
        return function(*arrays)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Array) -> None:
        raise NotImplementedError(FIRST_DERIVATIVES_ONLY)
