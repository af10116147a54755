"""Process-level behavior: imports, threads, forks and read-only installations."""

import multiprocessing
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import threadpoolctl

import xp_cluster_metrics as xcm
from tests.support.child_processes import run_script
from tests.support.helpers import make_blobs

PACKAGE_DIRECTORY = Path(xcm.__file__).parent
X, LABELS = make_blobs(40_000, 32, 12)
LARGE_INPUT_SETUP = """
import numpy as np, xp_cluster_metrics as xcm
random = np.random.default_rng(0)
X, labels = random.normal(size=(70_000, 40)), random.integers(9, size=70_000)
"""


def compute_scores(_=None):
    return xcm.evaluate(X, LABELS, metrics=["CHI", "DBI", "DRI"])


def test_small_inputs_import_no_optional_package():
    code = """
import sys, numpy as np, xp_cluster_metrics as xcm, xp_cluster_metrics.sklearn
optional_packages = {"torch", "cupy", "numba", "scipy", "pandas", "matplotlib", "sklearn", "jax", "dask"}
indices = np.arange(150)
xcm.evaluate(np.random.rand(150, 4), indices % 3, indices % 2, metrics=["MSEI", "DRI", "SI", "ARS"])
xcm.calinski_harabasz_index(np.random.rand(256, 128), np.arange(256) % 10)
print(sorted(optional_packages & set(sys.modules)))
"""
    assert run_script(code).strip() == "[]"


def test_large_inputs_work_without_optional_packages():
    block_imports = (
        "import sys; sys.modules.update(dict.fromkeys(['numba', 'torch', 'cupy', 'jax', 'pandas']))"
    )
    output = run_script(block_imports + LARGE_INPUT_SETUP + "print(xcm.mean_squared_error_index(X, labels))")
    assert float(output) == pytest.approx(40, rel=0.01)


def test_scores_are_bitwise_independent_of_the_thread_count():
    code = f"""{LARGE_INPUT_SETUP}
print(xcm.evaluate(X, labels, metrics=["CHI", "DBI"]), xcm.silhouette_index(X[:5000, :3], labels[:5000]))
"""
    assert run_script(code, OMP_NUM_THREADS="1") == run_script(code, OMP_NUM_THREADS="2")


def test_concurrent_calls_agree_and_restore_thread_counts():
    initial_libraries = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compute_scores, range(8))) == [compute_scores()] * 8
    final_counts = {
        library["filepath"]: library["num_threads"] for library in threadpoolctl.threadpool_info()
    }
    assert all(final_counts[library["filepath"]] == library["num_threads"] for library in initial_libraries)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_child_computes_the_same_scores():
    expected = compute_scores()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(compute_scores).get(timeout=120) == expected


def test_numba_kernels_run_without_a_writable_cache_directory(tmp_path):
    """Regular files occupy the paths of the cache directories. Unlike permissions, this also stops root."""
    package_copy, home = tmp_path / PACKAGE_DIRECTORY.name, tmp_path / "home"
    shutil.copytree(PACKAGE_DIRECTORY, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
    (package_copy / "backends" / "kernels" / "numba" / "__pycache__").touch()
    home.touch()
    code = f"""{LARGE_INPUT_SETUP}
import sys
xcm.mean_squared_error_index(X, labels)
print(sys.modules["xp_cluster_metrics.backends.kernels.numba"].__file__)
"""
    module_path = run_script(code, tmp_path, HOME=str(home), XDG_CACHE_HOME=str(home), NUMBA_CACHE_DIR="")
    assert module_path.startswith(str(tmp_path))
