"""Concurrent and interrupted calls leave the worker pool and the BLAS thread count intact."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.child_processes import run_script


def test_concurrent_calls_restore_the_blas_thread_count():
    """The count is restored for every order in which the calls start and end, and after an exception."""
    run_script("""
import threading, numpy as np, scipy.linalg, threadpoolctl, xp_cluster_metrics as xcm

X, y = np.random.default_rng(0).normal(size=(7000, 24)), np.arange(7000) % 4
blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
blas.limit(limits=2)

def get_thread_counts():
    return [library["num_threads"] for library in blas.info()]

def compute_silhouette(row_count, delay):
    threading.Event().wait(delay)
    with xcm.config(kernels="portable"):
        xcm.silhouette_index(X[:row_count], y[:row_count])

expected = get_thread_counts()
schedules = [((5000, 0), (7000, 0.02)), ((7000, 0.02), (5000, 0)), ((3000, 0), (7000, 0.01))]
for main_arguments, thread_arguments in schedules:
    thread = threading.Thread(target=compute_silhouette, args=thread_arguments)
    thread.start()
    compute_silhouette(*main_arguments)
    thread.join()
    assert get_thread_counts() == expected, (get_thread_counts(), expected)

X = np.tile(X, (8, 1))
X[-1] = np.nan
try:
    with xcm.config(kernels="portable"):
        xcm.det_ratio_index(X, np.tile(y, 8))
except ValueError:
    assert get_thread_counts() == expected, (get_thread_counts(), expected)
else:
    raise AssertionError("No ValueError for NaN in X.")
""")


def test_concurrent_calls_are_bitwise_identical():
    X = np.random.default_rng(0).random((3000, 300), np.float32)
    labels = np.arange(3000) % 5
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(lambda _: float(xcm.silhouette_index(X, labels)), range(16)))) == 1


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_interrupts_leave_the_thread_pool_usable():
    run_script("""
import faulthandler, signal, threading, numpy as np, threadpoolctl, xp_cluster_metrics as xcm

def limit_blas():
    with threadpoolctl.threadpool_limits(1):
        xcm.det_ratio_index(X, y)

faulthandler.dump_traceback_later(120, exit=True)
rng = np.random.default_rng(0)
X, y = rng.normal(size=(3000, 100)), rng.integers(5, size=3000)
expected = xcm.det_ratio_index(X, y)
thread_info = threadpoolctl.threadpool_info()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in rng.uniform(1e-5, 3e-3, 1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        xcm.det_ratio_index(X, y)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
assert abs(xcm.det_ratio_index(X, y) / expected - 1) < 1e-9
other_thread = threading.Thread(target=limit_blas)  # blocks if the main thread still holds a lock
other_thread.start()
other_thread.join()
assert threadpoolctl.threadpool_info() == thread_info
""")
