"""Compile the launches of every registered Triton kernel without a GPU, and check the generated code.

The launches are recorded from the real launchers, so Triton itself derives each signature. They cover the
self-test cases and `make_extra_cases`. Requires that TRITON_INTERPRET is not 1, and so runs outside pytest.
"""

import argparse
import re
from collections import defaultdict
from itertools import cycle, product, starmap
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from tests.support import compile_shortlists
from tests.support.kernels import get_kernel_set
from xp_cluster_metrics.backends.backend import make_backend
from xp_cluster_metrics.backends.libraries.torch import TorchBackend
from xp_cluster_metrics.backends.operations.moments import CentralMoments
from xp_cluster_metrics.backends.operations.row_view import Centers, RowView
from xp_cluster_metrics.backends.operations.scatter import Float32Hint
from xp_cluster_metrics.settings import DEFAULTS

ARCHITECTURES = (80, 89, 90)
INT64_EXTENT = 2**31  # Triton passes a stride or a row count as int64 from this value on
ATOMIC_TYPES = {
    "count_kernel": "integer",
    "residuals_kernel": "float",
    "unsorted_radii_kernel": "float",
    "block_errors_kernel": "float",
}
"""The only kernels that may use atomics."""
SEARCH_OPERATION = "find_shortlists"
"""Its launcher reads the results of its kernels, so `compile_shortlists` lists their signatures."""


class Launch(NamedTuple):
    operation_name: str
    kernel: Any
    arguments: tuple
    options: dict


class CompileOnlyDriver:
    """Replaces Triton's CUDA driver. The architecture is also the device index, which keys Triton's cache."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def make_meta_tensor(*shape, dtype=torch.float64, strides=None):
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    return tensor if strides is None else torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def make_row_cases(dtype, n_features, strides, is_weighted):
    row_count, n_clusters, per_feature = 300, 4, is_weighted and n_features > 1
    X = make_meta_tensor(row_count, n_features, dtype=dtype, strides=strides)
    weights = make_meta_tensor(row_count) if is_weighted else None
    view = RowView(X, None, make_meta_tensor(row_count, dtype=torch.int64), weights, n_clusters)
    points = make_meta_tensor(n_clusters, n_features)
    centers = Centers(points, points if dtype == torch.float64 else None)
    factors = make_meta_tensor(n_clusters, n_features if per_feature else 1)
    moments = CentralMoments(make_meta_tensor(n_clusters), points, points, factors)
    yield "sum_residuals", (view, points, per_feature)
    yield "sum_radii", (view, centers)
    yield "compute_residual_gradient", (view, centers, factors, points)
    yield "sum_codebook_errors", (view, points, is_weighted)
    yield "compute_codebook_gradients", (view, points, points[0, 0], (points[0, 0], None), None, True)
    yield "update_moments_welford", (moments, view._replace(weights=None))
    if n_features == 768:  # the largest blocks of the matrix products
        matrix, flag = make_meta_tensor(n_features, n_features), make_meta_tensor(dtype=torch.bool)
        yield "compute_split_scatter", (view, centers, points[0])
        yield "refine_scatter", (view, centers, matrix, matrix, flag)
        yield (
            "compute_scatter_gradient",
            (view, centers, matrix, points, points[0, 0], Float32Hint(flag, points[0])),
        )


def make_extra_cases():
    """Yield (operation name, arguments) for the dtypes, strides and shapes that the self-tests lack."""
    yield from make_row_cases(torch.float16, 768, (INT64_EXTENT, INT64_EXTENT), is_weighted=False)
    yield from make_row_cases(torch.bfloat16, 3, (1, 300), is_weighted=True)
    yield from make_row_cases(torch.uint8, 20, (20, 1), is_weighted=False)
    yield from make_row_cases(torch.float32, 128, (128, 1), is_weighted=False)
    yield from make_row_cases(torch.float64, 1, (1, 1), is_weighted=True)
    for dtypes, stride in [
        ((torch.int64, torch.int64), 1),
        ((torch.uint8, torch.uint64), 2),
        ((torch.int16,), 1),
    ]:
        labelings = [make_meta_tensor(300, dtype=dtype, strides=(stride,)) for dtype in dtypes]
        yield "wrap_labels", (labelings, [5] * len(labelings))
    for dtypes, row_count, stride in [
        ((torch.uint8, torch.int32), INT64_EXTENT, INT64_EXTENT),
        ((torch.uint64, torch.bool), 1, 1),
    ]:
        labelings = (make_meta_tensor(1, row_count, dtype=x, strides=(row_count, stride)) for x in dtypes)
        yield "count_pairs_in_range", (*labelings, (5, 7))


def record_launches():
    """Call each launcher on its cases, and return the launches instead of running them."""
    kernel_set, launches = get_kernel_set("triton"), []
    cpu_backend, meta_backend = (
        make_backend(TorchBackend, TorchBackend.inspect_array(x)._replace(on_cpu=False), DEFAULTS, True)
        for x in (torch.zeros(0), make_meta_tensor(0))
    )
    calls = [
        (name, cpu_backend, case.arguments)
        for name, kernel in kernel_set.kernels.items()
        if name != SEARCH_OPERATION
        for case in kernel.operation.make_cases(cpu_backend)
    ]
    calls += [(name, meta_backend, arguments) for name, arguments in make_extra_cases()]

    def record_launch(kernel, *arguments, grid, warmup, **options):
        launches.append(Launch(operation_name, kernel, arguments, options))

    with patch.object(triton.JITFunction, "run", record_launch):
        for operation_name, backend, arguments in calls:
            launch_count = len(launches)
            kernel_set.kernels[operation_name].launcher(backend, *arguments)
            assert len(launches) > launch_count, f"The launcher of {operation_name} launched no kernel."
    assert {launch.operation_name for launch in launches} == kernel_set.kernels.keys() - {SEARCH_OPERATION}
    return launches


def compile_launch(launch, architecture):
    """Compile the kernel as this launch specializes it, check its PTX, and return its atomic types."""
    triton.runtime.driver.set_active(CompileOnlyDriver(architecture))
    binary = launch.kernel.run(*launch.arguments, grid=(1,), warmup=True, **launch.options)
    ptx, shared_memory, dtype = binary.asm["ptx"], binary.metadata.shared, launch.arguments[0].dtype
    print(
        f"sm_{architecture}", launch.kernel.__name__, dtype, launch.options, "shared memory:", shared_memory
    )
    assert f".target sm_{architecture}" in ptx
    assert binary.asm["cubin"] and shared_memory <= compile_shortlists.MAX_SHARED_MEMORY
    assert "tf32" not in ptx or dtype != torch.float64 or "gradient" in launch.kernel.__name__
    if "PRECISION" in launch.options:
        assert ("tf32" in ptx) == (launch.options["PRECISION"] == "tf32x3")
    atomics = re.findall(r"\b(?:atom|red)\.\S+", ptx)
    assert all(instruction.endswith("64") for instruction in atomics)
    return frozenset("float" if ".f64" in instruction else "integer" for instruction in atomics)


def get_specialization(launch):
    """Return the properties of a launch that select its compiled code, apart from memory alignment."""
    leaves = tree_leaves(launch.arguments)
    types = (x.dtype if torch.is_tensor(x) else x and (x == 1, x >= INT64_EXTENT) for x in leaves)
    return *types, *launch.options.items()


def assign_architectures(launches, architectures):
    """Pair the last launch of a kernel, which has the most features, with the next of `architectures`.

    The instructions and the shared memory of a matrix product depend on the architecture, so a kernel that
    has one is compiled for all of them, each with another input dtype if it has several.
    """
    if not re.search(r"tl\.dot|_multiply_|compute_scaled_tile", launches[0].kernel.src):
        return [(launches[-1], next(architectures))]
    last_by_dtype = {(x.arguments[0].dtype, x.options.get("PRECISION")): x for x in launches}
    return list(zip(cycle(last_by_dtype.values()), ARCHITECTURES))


def main():
    parser = argparse.ArgumentParser("python -m tests.support.compile_triton", description=__doc__)
    parser.add_argument(
        "--exhaustive",
        action="store_true",
        help="compile every launch for every architecture; by default one launch of each kernel",
    )
    is_exhaustive, launches_by_kernel, atomic_users = parser.parse_args().exhaustive, defaultdict(dict), []
    architectures = cycle(ARCHITECTURES)
    for launch in record_launches():
        launches_by_kernel[launch.kernel.__name__][get_specialization(launch)] = launch
    for launches_by_specialization in launches_by_kernel.values():
        launches = list(launches_by_specialization.values())
        targets = (
            product(launches, ARCHITECTURES)
            if is_exhaustive
            else assign_architectures(launches, architectures)
        )
        (atomic_types,) = set(starmap(compile_launch, targets))  # all builds of a kernel must agree
        atomic_users += [(launches[0].kernel.__name__, atomic_type) for atomic_type in atomic_types]
    for architecture in ARCHITECTURES if is_exhaustive else ARCHITECTURES[1:2]:  # the least shared memory
        compile_shortlists.compile_all(architecture)
    # Float atomics are not reproducible, so only a kernel that deterministic mode disables may have them.
    assert sorted(atomic_users) == sorted(ATOMIC_TYPES.items()), atomic_users


if __name__ == "__main__":
    main()
