"""Stands in for CUDA graphs on CPU tensors. It exercises the caching and the gradients, but not a capture."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.support.device_cost import Cost, use_portable_device_path
from xp_cluster_metrics.backends import cuda_graphs
from xp_cluster_metrics.engine import replay


def _simulate_capture(function, tensors, settings):
    """Return a graph that runs `function` again, and overwrites its outputs as a real one does."""

    def overwrite_outputs():
        with torch.inference_mode(False), torch.no_grad():
            for output, value in zip(outputs, function(*inputs), strict=True):
                if output is not None:
                    output.copy_(value)

    with torch.inference_mode(False), torch.no_grad():
        inputs = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        with Cost() as cost:
            outputs = [x if x is None else x.clone() for x in function(*inputs)]
    if cost.syncs:
        raise RuntimeError(f"The function syncs in {cost.syncs}.")
    return cuda_graphs.Graph(SimpleNamespace(replay=overwrite_outputs), inputs, outputs)


@contextmanager
def simulate_graphs():
    with (
        use_portable_device_path(working_memory=2**30),
        patch.object(replay, "is_cuda_tensor", torch.is_tensor),
        patch.object(cuda_graphs, "_is_default_stream", lambda x: True),
        patch.object(cuda_graphs, "capture_graph", _simulate_capture),
        patch.object(torch.cuda, "get_allocator_backend", lambda: "native"),
    ):
        yield
