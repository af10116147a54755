"""Helpers that select the kernels for small inputs, and observe or replace their launches."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from unittest.mock import patch

import numpy as np
import torch

import xp_cluster_metrics as xcm
from xp_cluster_metrics.backends import get_backend, select_compute_backend, selection
from xp_cluster_metrics.backends.arrays import to_host
from xp_cluster_metrics.backends.kernels import kernel_set
from xp_cluster_metrics.backends.kernels.kernel_set import load_kernel_set
from xp_cluster_metrics.backends.operations.counting import count_pairs_in_range
from xp_cluster_metrics.engine import speculation

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
"""The device of the Triton tests. Kernels on CPU tensors run in Triton's interpreter."""
COMMON_DEVICE_OPERATIONS = ["sum_residuals", "sum_radii", "count_pairs_in_range"]
"""The operations that have both a Triton kernel and a CuPy kernel."""


def get_kernel_set(set_name):
    return load_kernel_set(set_name, is_required=True)


def to_triton_device(*arrays):
    return [torch.tensor(x, device=TRITON_DEVICE) for x in arrays]


def get_triton_backend():
    """Return a backend that launches the Triton kernels without their self-tests."""
    example = torch.zeros(0, device=TRITON_DEVICE)
    with xcm.config(kernels="triton"):
        return select_compute_backend(get_backend(example), example, 0)


@contextmanager
def allow_triton_on_cpu():
    """Let kernels="auto" select Triton for CPU tensors too."""
    with patch.object(selection, "_TRITON_DEVICE_TYPES", ("cuda", "cpu")), allow_speculation_on_cpu():
        yield


def allow_speculation_on_cpu():
    return patch.object(speculation, "is_computed_on_host", lambda x: False)


@contextmanager
def select_kernels_at_any_size():
    """Make kernels="auto" select the device kernels for every input, including CPU tensors."""
    with allow_triton_on_cpu(), patch.object(selection, "MIN_SORTED_ELEMENTS", 1):
        yield


def restrict_triton_kernels(*operation_names):
    """Return a context in which only these operations have a Triton kernel."""
    kernels = get_kernel_set("triton").kernels
    return patch.dict(kernels, {name: kernels[name] for name in operation_names}, clear=True)


def reset_self_test_results(set_name):
    """Return a context in which no kernel of the set has passed or failed yet, as in a new process."""
    return patch.dict(get_kernel_set(set_name).results, clear=True)


def get_self_test_results(set_name):
    """Return whether each tested device kernel passed, by operation name."""
    return {name: passed for (_, name), passed in get_kernel_set(set_name).results.items()}


def skip_triton_self_tests(*operation_names):
    """Record these kernels as passed. Requires `reset_self_test_results`, which undoes this."""
    device = str(torch.zeros(0, device=TRITON_DEVICE).device)
    get_kernel_set("triton").results.update({(device, name): True for name in operation_names})


def record_self_tests(monkeypatch):
    """Return a list to which each self-test appends the name of its operation."""
    operation_names, run_self_test = [], kernel_set.matches_portable_form

    def record_and_run(backend, operation, launcher):
        operation_names.append(operation.name)
        return run_self_test(backend, operation, launcher)

    monkeypatch.setattr(kernel_set, "matches_portable_form", record_and_run)
    return operation_names


def wrap_launcher(monkeypatch, set_name, operation_name, wrapper):
    """Replace each call `launcher(*arguments)` of a kernel with `wrapper(launcher, *arguments)`."""
    kernels = get_kernel_set(set_name).kernels
    kernel = kernels[operation_name]
    monkeypatch.setitem(kernels, operation_name, replace(kernel, launcher=partial(wrapper, kernel.launcher)))


def record_launcher_calls(monkeypatch, set_name):
    """Return a list to which each call of a launcher of the set appends the name of its operation."""
    operation_names = []

    def record_and_call(operation_name, launcher, *args, **kwargs):
        operation_names.append(operation_name)
        return launcher(*args, **kwargs)

    for name in list(get_kernel_set(set_name).kernels):
        wrap_launcher(monkeypatch, set_name, name, partial(record_and_call, name))
    return operation_names


def intercept_triton_launches(hook):
    """Return a context in which `hook(launch, arguments)` replaces each launch. `launch()` performs it."""
    from triton import JITFunction, knobs
    from triton.runtime.interpreter import InterpretedFunction

    function_class = InterpretedFunction if knobs.runtime.interpret else JITFunction
    run = function_class.run

    def call_hook(function, *arguments, **options):
        return hook(partial(run, function, *arguments, **options), arguments)

    return patch.object(function_class, "run", call_hook)


def inject_triton_fault(monkeypatch, operation_name, fault, launch_index=0):
    """Call `fault(launch, arguments)` instead of launch number `launch_index` of the operation's launcher."""

    def call_with_fault(launcher, *args, **kwargs):
        launch_indices = count()

        def dispatch_launch(launch, arguments):
            return fault(launch, arguments) if next(launch_indices) == launch_index else launch()

        with intercept_triton_launches(dispatch_launch):
            return launcher(*args, **kwargs)

    wrap_launcher(monkeypatch, "triton", operation_name, call_with_fault)


def raise_build_error(launch, arguments):
    raise RuntimeError("Failed to find C compiler.")


def make_output_fault(argument_index, corrupt):
    """Return a fault that launches the kernel, then applies `corrupt` in place to one of its arguments."""

    def launch_and_corrupt(launch, arguments):
        launch()
        corrupt(arguments[argument_index])

    return launch_and_corrupt


def round_to_float32(tensor):
    tensor.copy_(tensor.float())


def make_label_pairs(dtype, batch_size, row_count, table_shape):
    """Return skewed classes and clusters, including labels below and above the range of `table_shape`.

    In an unsigned `dtype`, the negative labels wrap to large values.
    """
    random, shape = np.random.default_rng(0), (batch_size, row_count)
    classes, clusters = (random.integers(-2, min(label_count + 2, 127), shape) for label_count in table_shape)
    is_dominant_pair = random.random(shape) < 0.6
    return np.where(is_dominant_pair, 1, classes).astype(dtype), np.where(
        is_dominant_pair, 0, clusters
    ).astype(dtype)


def assert_pair_counts(backend, classes, clusters, table_shape):
    """Compare `count_pairs_in_range` with a Python loop."""
    expected = np.zeros((len(classes), *table_shape), np.int64)
    for table, *labelings in zip(
        expected, to_host(classes).tolist(), to_host(clusters).tolist(), strict=True
    ):
        for class_label, cluster_label in zip(*labelings, strict=True):
            if 0 <= class_label < table_shape[0] and 0 <= cluster_label < table_shape[1]:
                table[int(class_label), int(cluster_label)] += 1
    actual = count_pairs_in_range(backend, classes, clusters, table_shape)
    np.testing.assert_array_equal(to_host(actual), expected, strict=True)
