"""If Numba is unusable, the library warns once and returns the scores of the NumPy path."""

import json
import pkgutil
import warnings
from functools import cache
from importlib import import_module
from unittest.mock import patch

import numba
import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.child_processes import run_script
from tests.support.helpers import corrupt_labels, make_blobs
from tests.support.kernels import get_kernel_set, reset_self_test_results, wrap_launcher
from xp_cluster_metrics.backends import selection
from xp_cluster_metrics.backends.kernels import numba as numba_kernels

MODULE_BY_KERNEL = {
    name: module
    for info in pkgutil.iter_modules(numba_kernels.__path__)
    for module in [import_module(f"{numba_kernels.__name__}.{info.name}")]
    for name, function in vars(module).items()
    if name.endswith("_kernel") and hasattr(function, "py_func")
}
X, LABELS = make_blobs(700)
X_32D, LABELS_32D = make_blobs(600, 32)
LARGE_X, LARGE_LABELS = make_blobs(2**17)


@numba.njit
def fail_to_compile(*arguments):
    return arguments.missing_attribute


def compute_streamed_scores():
    accumulator = xcm.Accumulator(["CHI", "LDRI"])
    for row_slice in (slice(300), slice(300, None)):
        accumulator.update(X_32D[row_slice].astype("float16"), LABELS_32D[row_slice])
    return accumulator.compute()


def compute_gradient(loss):
    features = torch.tensor(X_32D, requires_grad=True)
    loss(features, LABELS_32D).backward()
    return features.grad[0, :4].tolist()


# Together, these calls use every kernel.
WORKLOADS = [
    lambda: xcm.evaluate(
        LARGE_X, LARGE_LABELS, corrupt_labels(LARGE_LABELS), metrics=["CHI", "DBI", "DRI", "ARS"]
    ),
    lambda: xcm.evaluate(X, LABELS, metrics=["SI", "DI", "point_biserial_index", "DBCV", "precision@5"]),
    lambda: xcm.evaluate(X[:200], LABELS[:200], metrics="c_index"),
    lambda: xcm.evaluate(X_32D, LABELS_32D, metrics={"SI": None, "DHI": {"metric": "manhattan"}}),
    lambda: xcm.evaluate(X, np.arange(700) // 2, metrics="SI"),
    lambda: xcm.evaluate(LARGE_X[:1000], LARGE_LABELS[:1000], metrics="SI", metric="manhattan"),
    lambda: xcm.evaluate(
        y_pred=LABELS, y_true=corrupt_labels(LABELS), metrics="ARS", sample_weight=LABELS + 1
    ),
    lambda: xcm.evaluate(np.asfortranarray(X_32D), LABELS_32D, metrics="CHI"),
    lambda: xcm.mean_average_precision(X, np.arange(700) // 5),
    lambda: xcm.mean_average_precision(X, np.arange(700) // 35),
    lambda: xcm.mean_average_precision(X, LABELS),
    lambda: xcm.uniformity(X_32D.astype("float32")),
    compute_streamed_scores,
    lambda: compute_gradient(xcm.mean_squared_error_index),
    lambda: compute_gradient(xcm.silhouette_index),
]


@cache
def compute_portable_result(workload):
    with xcm.config(kernels="portable"):
        return workload()


@cache
def list_called_kernels(workload):
    """Run `workload` with working kernels, check its result, and return the kernels that it calls."""
    called_kernels = set()

    def make_recorder(name, kernel):
        return lambda *arguments: called_kernels.add(name) or kernel(*arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, module in MODULE_BY_KERNEL.items():
            monkeypatch.setattr(module, name, make_recorder(name, getattr(module, name)))
        assert workload() == pytest.approx(compute_portable_result(workload), rel=1e-6)
    return called_kernels


@pytest.fixture(autouse=True)
def select_numba_at_any_size():
    with reset_self_test_results("numba"), patch.object(selection, "_MIN_NUMBA_ELEMENTS", 0):
        yield


def test_every_module_with_a_launcher_has_a_discovered_kernel():
    launcher_modules = {kernel.launcher.__module__ for kernel in get_kernel_set("numba").kernels.values()}
    assert launcher_modules == {module.__name__ for module in MODULE_BY_KERNEL.values()}


@pytest.mark.parametrize("name", MODULE_BY_KERNEL)
def test_compile_failure_falls_back_with_one_warning(name, monkeypatch):
    workload = next((workload for workload in WORKLOADS if name in list_called_kernels(workload)), None)
    assert workload, f"No entry of WORKLOADS calls {name}."
    monkeypatch.setattr(MODULE_BY_KERNEL[name], name, fail_to_compile)
    with pytest.warns(RuntimeWarning, match="Numba kernels failed.*TypingError") as caught:
        for _ in range(2):
            assert workload() == pytest.approx(compute_portable_result(workload), rel=1e-6)
    assert len(caught) == 1


def test_neighbor_search_continues_after_a_failure_between_tiles(monkeypatch):
    features, labels = make_blobs(1500, 3, 4)
    with xcm.config(kernels="portable"):
        expected = xcm.precision_at_k(features, labels, k=7)
    successes = iter([True] * 3)

    def fail_after_three_calls(launcher, *arguments):
        return launcher(*arguments) if next(successes, False) else fail_to_compile()

    wrap_launcher(monkeypatch, "numba", "update_top_k", fail_after_three_calls)
    with xcm.config(working_memory=2**22), pytest.warns(RuntimeWarning, match="Numba.*TypingError"):
        assert xcm.precision_at_k(features, labels, k=7) == pytest.approx(expected)


def test_invalid_input_does_not_disable_numba():
    features = X_32D.copy()
    features[5, 5] = np.nan
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError):
        xcm.silhouette_index(features, LABELS_32D)
    assert not get_kernel_set("numba").results


@pytest.mark.parametrize("cause", ["NUMBA_DISABLE_JIT", "ImportError", "OSError"])
def test_import_failure_falls_back_unless_numba_is_required(cause, tmp_path):
    environment = {}
    if cause == "NUMBA_DISABLE_JIT":
        environment[cause] = "1"
    else:
        (tmp_path / "numba.py").write_text(f"raise {cause}('libllvmlite.so is missing')")
    code = f"""
import json, sys, warnings, numpy as np, xp_cluster_metrics as xcm
sys.path.insert(0, {str(tmp_path)!r})
X, labels = np.random.default_rng(0).normal(size=(2000, 64)), np.arange(2000) % 5

def compute_scores(kernels):
    with xcm.config(kernels=kernels):
        return [xcm.davies_bouldin_index(X, labels), xcm.silhouette_index(X[:900, :3], labels[:900])]

with warnings.catch_warnings(record=True, action="always") as caught:
    assert np.allclose(compute_scores("auto"), compute_scores("portable"), rtol=1e-9, atol=0)
try:
    compute_scores("numba")
except (ImportError, OSError) as error:
    print(json.dumps([repr(error), *(repr(warning.message) for warning in caught)]))
"""
    error, warning = json.loads(run_script(code, **environment))
    assert cause in error and cause in warning and warning.startswith("RuntimeWarning")
