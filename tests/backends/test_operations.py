"""Every override and kernel matches the portable form of its operation, and `Backend` stays small.

The parameters come from the registries, so a new operation, override or kernel needs no edit here.
"""

import dataclasses
import inspect
import pkgutil
from importlib import import_module
from importlib.util import find_spec

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

import xp_cluster_metrics as xcm
from tests.support.device_cost import simulate_accelerator
from tests.support.kernels import get_kernel_set, get_triton_backend, select_kernels_at_any_size
from xp_cluster_metrics import backends
from xp_cluster_metrics.backends import Backend, get_backend, get_host_backend, select_compute_backend
from xp_cluster_metrics.backends.kernels.self_test import matches_portable_form
from xp_cluster_metrics.backends.operations.operation import Operation
from xp_cluster_metrics.backends.operations.row_view import RowView


def import_backend_modules():
    """Import every module of `backends`, except those of an optional package that isn't installed."""
    missing_packages = {name for name in ("cupy", "triton") if not find_spec(name)}

    def import_submodules(package):
        for info in pkgutil.iter_modules(package.__path__):
            if info.name not in missing_packages:
                yield (module := import_module(f"{package.__name__}.{info.name}"))
                yield from import_submodules(module) if info.ispkg else ()

    return list(import_submodules(backends))


def list_subclasses(base):
    return [cls for child in base.__subclasses__() for cls in (child, *list_subclasses(child))]


def list_overrides(backend_class):
    """Return the names of the operations that `backend_class` overrides and doesn't inherit."""
    inherited = backend_class.__base__.overrides
    return [name for name, function in backend_class.overrides.items() if inherited.get(name) is not function]


def list_kernels(set_name):
    return list(get_kernel_set(set_name).kernels) if find_spec(set_name) else []


DECLARED_OPERATIONS = {
    value
    for module in import_backend_modules()
    for value in vars(module).values()
    if isinstance(value, Operation)
}
OPERATIONS = {operation.name: operation for operation in DECLARED_OPERATIONS}
BACKEND_CLASSES = {cls.__name__: cls for cls in list_subclasses(Backend)}
SPARSE_CLASS = BACKEND_CLASSES["SparseBackend"]
DENSE_OVERRIDES = [
    pytest.param(cls.library, name, marks=[pytest.mark.gpu] * (cls.library == "cupy"))
    for cls in BACKEND_CLASSES.values()
    if cls is not SPARSE_CLASS
    for name in list_overrides(cls)
]


def assert_kernel_matches_portable_form(backend, name):
    kernel = backend.kernels[name]
    assert kernel.operation is OPERATIONS[name]
    assert matches_portable_form(backend, kernel.operation, kernel.launcher)


def test_operation_names_are_unique():
    """Overrides and kernels are registered by name."""
    assert len(OPERATIONS) == len(DECLARED_OPERATIONS) > 0


@pytest.mark.parametrize("name", sorted(OPERATIONS))
def test_operation_has_self_test_cases(name):
    assert list(OPERATIONS[name].make_cases(get_host_backend()))


@pytest.mark.parametrize(
    "corrupt",
    [lambda x: x * (1 + 1e-8), lambda x: x * np.nan, lambda x: x[None]],
    ids=["value", "nan", "shape"],
)
def test_self_test_rejects_an_incorrect_override(corrupt):
    operation, backend = OPERATIONS["sum_radii"], get_host_backend()
    assert matches_portable_form(backend, operation, operation.portable)
    assert not matches_portable_form(backend, operation, lambda *args: corrupt(operation.portable(*args)))


@pytest.mark.parametrize(("library", "name"), DENSE_OVERRIDES)
def test_library_override_matches_portable_form(library, name, request):
    namespaces = {"numpy": np, "torch": torch, "jax": jnp}
    example = (namespaces.get(library) or request.getfixturevalue(library)).zeros(0)
    with simulate_accelerator():
        accelerator_backend = get_backend(example)
    for backend in {get_backend(example), accelerator_backend}:
        assert matches_portable_form(backend, OPERATIONS[name], backend.overrides[name])


@pytest.mark.parametrize("name", list_overrides(SPARSE_CLASS))
def test_sparse_override_matches_portable_form(name):
    """The override receives the features in CSR format, and the portable form receives them dense."""
    sparse_backend = select_compute_backend(get_host_backend(), csr_array((1, 1)), 0)

    def call_on_sparse_features(dense_backend, *arguments):
        if isinstance(view := arguments[0], RowView):
            arguments = view._replace(X=csr_array(view.X)), *arguments[1:]
        else:
            arguments = [csr_array(x) if np.ndim(x) == 2 else x for x in arguments]
        return sparse_backend.overrides[name](sparse_backend, *arguments)

    assert matches_portable_form(get_host_backend(), OPERATIONS[name], call_on_sparse_features)


@pytest.mark.parametrize("name", get_kernel_set("numba").kernels)
def test_numba_kernel_matches_portable_form(name):
    with xcm.config(kernels="numba"):
        backend = select_compute_backend(get_host_backend(), np.zeros(0), 0)
    assert_kernel_matches_portable_form(backend, name)


@pytest.mark.triton
@pytest.mark.parametrize("name", list_kernels("triton"))
def test_triton_kernel_matches_portable_form(name):
    assert_kernel_matches_portable_form(get_triton_backend(), name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", list_kernels("cupy"))
def test_cupy_kernel_matches_portable_form(cupy, name):
    example = cupy.zeros(0)
    with select_kernels_at_any_size():
        backend = select_compute_backend(get_backend(example), example, 1)
    assert_kernel_matches_portable_form(backend, name)


@pytest.mark.parametrize("example", [np.zeros(0), torch.zeros(0)], ids=["numpy", "torch"])
def test_backend_is_frozen(example):
    backend = get_backend(example)
    for field in dataclasses.fields(Backend):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(backend, field.name, None)


def test_backend_has_at_most_70_public_methods():
    assert len([name for name, _ in inspect.getmembers(Backend, callable) if not name.startswith("_")]) <= 70


def test_only_libraries_subclass_backend():
    packages = {cls.__module__.rpartition(".")[0] for cls in list_subclasses(Backend)}
    assert packages == {"xp_cluster_metrics.backends.libraries"}


def test_sparse_membership_matrix_can_be_cast():
    """`compare` casts it to the dtype of a tile. With this many clusters, NumPy's override returns CSR."""
    backend, codes = get_host_backend(), np.arange(200)[None, :]
    matrix = OPERATIONS["make_membership_matrix"](backend, codes, np.ones(codes.shape), 200)
    assert isinstance(matrix, csr_array) and backend.astype(matrix, np.float32).dtype == np.float32
