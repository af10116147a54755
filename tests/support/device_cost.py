"""Counts what torch operations would cost on a device, using `meta` or CPU tensors. Nothing is timed."""

import math
import os
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import xp_cluster_metrics as xcm
from tests.support.kernels import allow_speculation_on_cpu, get_kernel_set, intercept_triton_launches
from xp_cluster_metrics.backends.backend import make_backend
from xp_cluster_metrics.backends.libraries.torch import TorchBackend
from xp_cluster_metrics.backends.operations import padded_segments
from xp_cluster_metrics.data import data, preparation

SYNCING_OPERATORS = (
    "_local_scalar_dense",
    "check_errors",
    "eigh",
    "svd",
    "aten.nonzero",
    "bincount",
    "unique",
    "lift_fresh",
)
NON_LAUNCHING_OPERATORS = ("empty", "_local_scalar", "unsafe_view")
ATOMIC_OPERATORS = ("aten.index_add", "aten.scatter")
GATHER_OPERATORS = ("aten.index_select", "aten.gather", "aten.index.")


def _count_bytes(tree):
    """Return the byte count of each tensor in `tree`. A broadcast axis counts as one element."""
    tensors = [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
    return [
        x.element_size()
        * math.prod(extent for extent, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors
    ]


class Cost(TorchDispatchMode):
    """Records the `launches`, the host syncs (`syncs`), the `bytes` read and written, and the `atomics`."""

    def __init__(self):
        super().__init__()
        self.launches, self.syncs, self.bytes, self.atomics = [], [], 0, 0
        self.max_atomics_per_element = 0
        """The maximum, over all scatters of whole rows, of the mean atomic count per output element."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), str(op)
        if any(operator in name for operator in SYNCING_OPERATORS):
            self.syncs.append(name)
        if op.is_view or any(operator in name for operator in NON_LAUNCHING_OPERATORS):
            return result
        self.launches.append(name)
        input_bytes, output_bytes = _count_bytes(args), sum(_count_bytes(result))
        if name.startswith(GATHER_OPERATORS):  # a source smaller than the output is read once, then cached
            self.bytes += output_bytes + input_bytes[1] + min(input_bytes[0], output_bytes)
        elif name.startswith(ATOMIC_OPERATORS):
            self.bytes += sum(input_bytes[1:])
            self.atomics += max(x.numel() for x in args[1:] if isinstance(x, torch.Tensor))
            if result.ndim > 1 and result.shape[-1] > 1 and result.numel():
                atomics_per_element = args[3].numel() / result.numel()
                self.max_atomics_per_element = max(self.max_atomics_per_element, atomics_per_element)
        else:
            self.bytes += output_bytes + (0 if "_like" in name else sum(input_bytes))
        return result


def _is_skipped(arguments):
    """Return whether this is a launch of the float64 refinement, which exits at once on regular input."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    has_flag = any(x.dtype == torch.bool and not x.ndim for x in tensors)
    return has_flag and tensors[-1].dtype == torch.float64 and tensors[-1].ndim > 1


def measure_cost_with_kernels(call):
    """Return the `Cost` of `call()`. A Triton kernel doesn't run: it counts as one pass over its tensors."""
    kernel_set = get_kernel_set("triton")

    def count_launch(launch, arguments):
        cost.bytes += 0 if _is_skipped(arguments) else sum(_count_bytes(arguments))
        cost.launches.append("kernel")

    def select_triton_backend(backend, x, *_, **__):
        info = TorchBackend.inspect_array(x)._replace(is_differentiable=backend.is_differentiable)
        return make_backend(TorchBackend, info, backend.settings, True, kernel_set)

    with (
        intercept_triton_launches(count_launch),
        patch.dict(os.environ, TRITON_INTERPRET="1"),  # lets kernels="triton" accept CPU and meta tensors
        patch.object(preparation, "select_compute_backend", select_triton_backend),
        patch.object(data, "select_compute_backend", select_triton_backend),
        xcm.config(kernels="triton"),
        Cost() as cost,
    ):
        call()
    return cost


def count_interpreted_cost(call):
    """Return the launches and syncs of `call()`, whose Triton kernels run. A copy to NumPy is a sync."""

    def count_launch(launch, arguments):
        cost.launches.append("kernel")
        with _disable_current_modes(), patch.object(torch.Tensor, "numpy", to_numpy):
            return launch()

    def count_copy(tensor, **options):
        cost.syncs.append("numpy")
        return to_numpy(tensor, **options)

    to_numpy = torch.Tensor.numpy
    with (
        intercept_triton_launches(count_launch),
        patch.object(torch.Tensor, "numpy", count_copy),
        xcm.config(kernels="triton"),
        Cost() as cost,
    ):
        call()
    return cost


def make_meta_inputs(row_count, n_features, dtype=torch.float32):
    """Return X and two labelings on the `meta` device."""
    labelings = torch.empty(2, row_count, dtype=torch.int64, device="meta")
    return torch.empty(row_count, n_features, device="meta", dtype=dtype), *labelings


def measure_saved_bytes(call):
    """Return the number of bytes that autograd saves during `call()`."""
    tensors_by_storage = {}

    def record_tensor(tensor):
        tensors_by_storage[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        call()
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors_by_storage.values())


@contextmanager
def simulate_accelerator():
    """Make the library treat CPU tensors as device tensors."""
    inspect_array = TorchBackend.inspect_array
    inspect_as_device_array = staticmethod(lambda x: inspect_array(x)._replace(on_cpu=False))
    with patch.object(TorchBackend, "inspect_array", inspect_as_device_array), allow_speculation_on_cpu():
        yield


def pad_segments_at_any_size():
    """Return a context in which small inputs on an accelerator use padded segments, as large ones do."""
    return patch.object(padded_segments, "MIN_PADDED_ELEMENTS", 1)


@contextmanager
def use_portable_device_path(working_memory=2**18):
    """Run the portable code of a GPU on CPU tensors, in small chunks. Also usable as a decorator."""
    with simulate_accelerator(), xcm.config(kernels="portable", working_memory=working_memory):
        yield
