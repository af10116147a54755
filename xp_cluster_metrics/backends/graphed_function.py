"""A sync-free function of CUDA tensors, whose forward and backward passes are replayed from CUDA graphs.

The graph of a backward pass repeats the forward pass. No graph then holds a value between its replays, so any
number of forward passes may precede their backward passes.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from .._support.locks import call_with_lock
from ..settings import Settings
from . import cuda_graphs
from .arrays import Array
from .cuda_graphs import LOCK, Graph, TensorFunction
from .libraries.torch_autograd import CustomVjp


def _compute_vjp(
    function: TensorFunction, score_index: int, input_indices: Sequence[int], *arguments: Array
) -> Sequence[Array | None]:
    """Return the gradients at `input_indices`. `arguments` are the function's, then the score's gradient."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [x.detach().requires_grad_(i in input_indices) for i, x in enumerate(arguments[:-1])]
        score, leaves = function(*inputs)[score_index], [inputs[i] for i in input_indices]
        return torch.autograd.grad(score, leaves, arguments[-1], allow_unused=True)


class _BackwardPass(NamedTuple):
    """The backward pass of one score. Its separate autograd node lets the caller differentiate it alone."""

    function: TensorFunction
    score_index: int
    input_indices: Sequence[int]
    """The arguments that the score has a gradient for."""
    graph: Graph

    def attach_to_score(self, score: Array, tensors: Sequence[Array]) -> Array:
        # The caller may modify its labels before the backward pass reads them.
        constants = [None if i in self.input_indices else x.detach().clone() for i, x in enumerate(tensors)]

        def merge_inputs(inputs: Sequence[Array]) -> list[Array]:
            remaining_inputs = iter(inputs)
            return [next(remaining_inputs) if x is None else x for x in constants]

        def compute_vjp(*arrays: Array) -> Sequence[Array | None]:
            arguments = [*merge_inputs(arrays[:-1]), arrays[-1]]
            if cuda_graphs.can_replay(arguments):
                return call_with_lock(LOCK, self.graph.replay, arguments)
            return _compute_vjp(self.function, self.score_index, self.input_indices, *arguments)

        def recompute_outputs(*inputs: Array) -> list[Array | None]:
            return [self.function(*merge_inputs(inputs))[self.score_index]]

        inputs = (tensors[i] for i in self.input_indices)
        return CustomVjp.apply(([score], compute_vjp, recompute_outputs), *inputs)[0]


class GraphedFunction(NamedTuple):
    forward_graph: Graph
    score_count: int
    """The function returns this many scores, and may append a flag that they are valid."""
    backward_passes: Sequence[_BackwardPass]

    def replay(self, tensors: Sequence[Array]) -> list[Array] | None:
        """Return the scores, or None if they are invalid. Reading the flag syncs."""
        outputs = call_with_lock(LOCK, self.forward_graph.replay, tensors)
        if not all(outputs[self.score_count :]):
            return None
        for backward in self.backward_passes:
            outputs[backward.score_index] = backward.attach_to_score(outputs[backward.score_index], tensors)
        return outputs[: self.score_count]


def capture_function(
    function: TensorFunction, tensors: Sequence[Array], scores: Sequence[Array], settings: Settings
) -> GraphedFunction | None:
    """Capture `function`, which returns arrays like `scores`. See `capture_graph` for None and the errors."""
    if not (forward_graph := cuda_graphs.capture_graph(function, tensors, settings)):
        return None
    backward_passes, input_indices = [], [i for i, x in enumerate(tensors) if x.requires_grad]
    for score_index, score in enumerate(scores):
        if score.requires_grad:
            compute_vjp = partial(_compute_vjp, function, score_index, input_indices)
            if not (
                graph := cuda_graphs.capture_graph(compute_vjp, [*tensors, torch.ones_like(score)], settings)
            ):
                return None
            gradients = {i: x for i, x in zip(input_indices, graph.outputs, strict=True) if x is not None}
            graph = graph._replace(outputs=list(gradients.values()))
            backward_passes.append(_BackwardPass(function, score_index, list(gradients), graph))
    return GraphedFunction(forward_graph, len(scores), backward_passes)
