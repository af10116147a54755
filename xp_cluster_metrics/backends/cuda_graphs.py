"""Capture and replay of torch's CUDA graphs, without effects on the caller's streams, threads or graphs.

All graphs of a device share one memory pool and their input buffers. That is safe because each is replayed
on the default stream under `LOCK`, between a copy of its inputs and a copy of its outputs.
"""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from ..settings import DEVICE_MEMORY, Settings
from .arrays import Array, is_traced

LOCK = threading.RLock()

type TensorFunction = Callable[..., Sequence[Array]]

# During a capture, a sync or a random number on the GPU raises in any other thread. The threads that these
# modules start use neither.
_CAPTURE_SAFE_THREAD_MODULES = (
    "IPython.",
    "ipykernel.",
    "multiprocessing.queues",
    "tensorboard.",
    "torch._inductor.",
    "torch.utils.data.",
    "tqdm.",
    "wandb.",
)


def describe_tensor(x: Any) -> Hashable:
    """Return the properties of `x` that a graph depends on, or None unless it can be an input of one.

    A scalar can't: options read it on the host.
    """
    if type(x) in (torch.Tensor, torch.nn.Parameter) and x.ndim and x.layout is torch.strided:
        return x.shape, x.dtype, x.get_device(), x.requires_grad and torch.is_grad_enabled()
    return None


def _is_default_stream(x: Array) -> bool:
    return torch._C._cuda_getCurrentRawStream(x.get_device()) == 0


def can_replay(tensors: Sequence[Array]) -> bool:
    """Return whether `tensors` are on one device, and nothing observes or alters this thread's operations.

    Only the default stream qualifies, and so never a capture by the caller.
    """
    return not (
        len({x.get_device() for x in tensors}) > 1
        or is_traced(tensors[0])
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        # Activation checkpointing requires that a recomputation save the same tensors.
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
        or torch.are_deterministic_algorithms_enabled()
        or torch.is_anomaly_enabled()
    ) and _is_default_stream(tensors[0])


def _is_capture_safe(thread: threading.Thread) -> bool:
    module = getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")
    return module.startswith(_CAPTURE_SAFE_THREAD_MODULES)


def can_capture(settings: Settings) -> bool:
    other_threads = set(threading.enumerate()) - {threading.current_thread()}
    return (
        (settings.cuda_graphs == "always" or all(map(_is_capture_safe, other_threads)))
        and torch.version.hip is None
        and torch.cuda.get_allocator_backend() == "native"
        and torch.backends.cuda.preferred_linalg_library().name != "Magma"  # it syncs
    )


class Graph(NamedTuple):
    cuda_graph: Any
    inputs: Sequence[Array]
    outputs: Sequence[Array]

    def replay(self, tensors: Sequence[Array]) -> list[Array]:
        """Return copies of the outputs for these inputs. The caller must hold `LOCK`."""
        for buffer, x in zip(self.inputs, tensors, strict=True):
            buffer.copy_(x.detach() if x.requires_grad else x)
        self.cuda_graph.replay()
        return [x.clone() for x in self.outputs]


@contextmanager
def _forbid_syncs() -> Iterator[None]:
    """Raise RuntimeError before a sync, which would invalidate a capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class GraphPool:
    """The memory of one device's graphs. It is kept until the process exits."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        # torch reuses 32 streams of each priority, and one that a caller had would share cuBLAS's workspace.
        self.stream = torch.cuda.Stream(device, priority=-2)
        self.buffers: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
        self.reserved_bytes = 0
        self.first_graph = self._record_graph(lambda: [torch.zeros((), device=device)], ())
        """Keeps `handle` valid while there is no other graph."""

    def _record_graph(self, function: TensorFunction, inputs: Sequence[Array]) -> Graph:
        # `torch.cuda.graph` would sync the device, and empty the allocator's cache.
        cuda_graph, reserved_before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device)
        with torch.cuda.stream(self.stream), _forbid_syncs():
            cuda_graph.capture_begin(self.handle, capture_error_mode="thread_local")
            try:
                return Graph(cuda_graph, inputs, function(*inputs))
            finally:
                cuda_graph.capture_end()
                self.reserved_bytes += torch.cuda.memory_reserved(self.device) - reserved_before

    def _count_allocated_bytes(self) -> int:
        return torch.cuda.memory_stats(self.device)["allocated_bytes.all.allocated"]

    def _get_byte_limit(self, settings: Settings) -> int:
        total_memory = torch.cuda.get_device_properties(self.device).total_memory
        return min((settings.working_memory or DEVICE_MEMORY) // 2, total_memory // 64)

    def capture(self, function: TensorFunction, tensors: Sequence[Array], settings: Settings) -> Graph | None:
        max_bytes = self._get_byte_limit(settings) - self.reserved_bytes - sum(x.nbytes for x in tensors)
        if max_bytes <= 0:
            raise MemoryError("The inputs exceed the limit for graphs.")
        keys = [(i, x.shape, x.dtype) for i, x in enumerate(tensors)]
        available_bytes = max_bytes - sum(x.nbytes for key, x in self.buffers.items() if key not in keys)
        if available_bytes <= 0:
            return None
        inputs = [
            self.buffers.setdefault(key, torch.empty(x.shape, dtype=x.dtype, device=x.device)).copy_(x)
            for key, x in zip(keys, tensors, strict=True)
        ]
        allocated_before = self._count_allocated_bytes()
        function(*inputs)  # this compiles and self-tests the kernels, which a capture can't
        # The total of all allocations bounds their peak. It is 0 if the allocator's cache is turned off.
        if not 0 < (required_bytes := self._count_allocated_bytes() - allocated_before) <= max_bytes:
            raise MemoryError("The temporaries exceed the limit for graphs.")
        return self._record_graph(function, inputs) if required_bytes <= available_bytes else None


_get_pool = cache(GraphPool)


def capture_graph(function: TensorFunction, tensors: Sequence[Array], settings: Settings) -> Graph | None:
    """Return the graph of `function` for inputs like `tensors`, or None if other graphs hold too much memory.

    The caller must hold `LOCK`.

    Raises:
        MemoryError: if the graph would exceed the memory limit without any other.
        RuntimeError: if `function` syncs, or the device is out of memory.
    """
    with torch.inference_mode(False), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        return _get_pool(tensors[0].device).capture(function, tensors, settings)
