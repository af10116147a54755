"""The BLAS thread limit alongside other users of threadpoolctl, and locks under KeyboardInterrupt."""

import json

import pytest

from tests.support.child_processes import run_script

SETUP = """
import faulthandler, itertools, json, sys, threading, numpy as np, threadpoolctl, xp_cluster_metrics as xcm
from concurrent.futures import ThreadPoolExecutor
from xp_cluster_metrics.backends import threads

faulthandler.dump_traceback_later(120, exit=True)
blas = threadpoolctl.ThreadpoolController().select(user_api="blas")

def set_pool_size(thread_count):
    assert threads._pool.thread_count  # raises if the attribute is renamed
    threads._pool.thread_count = thread_count

def get_thread_count():
    return blas.lib_controllers[0].num_threads

def reset_thread_count():
    # threadpoolctl lets other threads set limits only after the thread that set one first has exited.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(blas.limit, limits=4).result()

set_pool_size(2)
reset_thread_count()
if get_thread_count() != 4:
    print("unsupported")
    sys.exit()
"""
# A and B are calls of this library, each on a separate thread. T and U are threadpoolctl limits on a third
# thread. An uppercase letter enters that context, and a lowercase letter exits it.
STEP_ORDERS = ["TAta", "TAat", "ATta", "TAtBab", "TABtab", "TAatBb", "TAtUau", "TAUaut"]
EXTERNAL_LIMITS = [1, 2]


def run_after_setup(code):
    output = run_script(SETUP + code).strip()
    if output == "unsupported":
        pytest.skip("BLAS has no process-wide thread count")
    return output


@pytest.fixture(scope="module")
def thread_counts():
    """For each order and limit: the thread counts on entering A and B, and the final count."""
    code = f"""
def run_step(step):
    if step.islower():
        contexts.pop(step.upper()).__exit__(None, None, None)
    else:
        contexts[step] = threads.limit_blas_threads() if step in "AB" else blas.limit(limits=external_limit)
        contexts[step].__enter__()
        if step in "AB":
            entry_counts.append(get_thread_count())

results = []
for order, external_limit in itertools.product({STEP_ORDERS}, {EXTERNAL_LIMITS}):
    reset_thread_count()
    assert get_thread_count() == 4
    contexts, entry_counts = dict(), []
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b, ThreadPoolExecutor(1) as external:
        for step in order:
            dict(A=a, B=b).get(step.upper(), external).submit(run_step, step).result()
        results.append((order, external_limit, entry_counts, get_thread_count()))
print(json.dumps(results))
"""
    return {(order, limit): counts for order, limit, *counts in json.loads(run_after_setup(code))}


@pytest.mark.parametrize("external_limit", EXTERNAL_LIMITS)
@pytest.mark.parametrize("order", STEP_ORDERS)
def test_overlapping_limits_restore_the_thread_count(thread_counts, order, external_limit):
    entry_counts, final_count = thread_counts[order, external_limit]
    assert set(entry_counts) == {1} and final_count == 4


def test_interrupt_after_any_acquire_leaves_no_lock_held():
    """No lock is taken by `with`, which can leak on Python 3.14. Each explicit `acquire` is interrupted."""
    run_after_setup("""
X, labels = np.random.default_rng(0).normal(size=(1200, 8)), np.arange(1200) % 3
lock_types = (type(threading.Lock()), type(threading.RLock()))

def compute_scores():
    with threads.limit_blas_threads():
        return xcm.evaluate(X, labels, metrics=["SI", "precision@3"])

def record_with_statements(frame, event, function):
    if event == "c_call" and function.__name__ in ("__enter__", "__exit__"):
        if isinstance(getattr(function, "__self__", None), lock_types):
            with_statements.add((frame.f_code.co_filename, frame.f_lineno))

def interrupt_after_acquire(frame, event, function):
    if event == "c_return" and function.__name__ == "acquire" and next(acquire_indices) == interrupt_index:
        raise KeyboardInterrupt

def limit_blas():
    with blas.limit(limits=3):
        return get_thread_count()

set_pool_size(1)  # import and compile first, without starting a worker
compute_scores()
set_pool_size(2)
with_statements = set()
sys.setprofile(record_with_statements)
expected = compute_scores()
sys.setprofile(None)
assert not with_statements, with_statements

for interrupt_index in itertools.count():
    acquire_indices = itertools.count()
    try:
        sys.setprofile(interrupt_after_acquire)
        compute_scores()
        sys.setprofile(None)
        break
    except KeyboardInterrupt:
        pass
    assert get_thread_count() == 4
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(compute_scores).result() == expected
        assert executor.submit(limit_blas).result() == 3
assert interrupt_index > 2
""")
