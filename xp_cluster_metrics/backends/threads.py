"""Worker threads for NumPy chunks and Numba kernels, both of which release the GIL.

Chunk boundaries depend only on shapes, and results are consumed in order, so scores are bitwise identical for
any number of threads.
"""

import _thread
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache, partial
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any, NamedTuple

from .._support.locks import call_with_lock

_is_in_worker = ContextVar("in_worker", default=False)


class _BlasLibraries(NamedTuple):
    """threadpoolctl's `LibController` of each BLAS library, by the scope of its thread count."""

    shared: list[Any]
    per_thread: list[Any]


@cache
def _get_blas_libraries() -> _BlasLibraries:
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
    per_thread = blas.select(internal_api="mkl", threading_layer="openmp").lib_controllers
    return _BlasLibraries(
        [library for library in blas.lib_controllers if library not in per_thread], per_thread
    )


def _set_thread_count(library: Any, thread_count: int) -> None:
    # For OpenBLAS, `set_num_threads` ignores every thread but the one that set a limit first, and takes a
    # lock by `with`, which Ctrl-C can leave held (see `locks`). Other controllers have no such wrapper.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(thread_count)


def _limit_thread_counts(libraries: list[Any], saved_counts: dict[Any, int]) -> None:
    """Set each library to 1 thread. A count of 1 is not saved: it may be another thread's temporary one."""
    for library in libraries:
        if (thread_count := library.num_threads) not in (1, None):
            saved_counts[library] = thread_count
            _set_thread_count(library, 1)


def _restore_thread_counts(saved_counts: dict[Any, int]) -> None:
    """Undo `_limit_thread_counts`, except where another thread has since set a newer count. Idempotent."""
    for library, thread_count in saved_counts.items():
        if library.num_threads == 1:
            _set_thread_count(library, thread_count)
    saved_counts.clear()


class _Task:
    """A future built from plain locks, since Ctrl-C can deadlock a `concurrent.futures` pool."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function, self.claim_lock, self.completion_lock = function, threading.Lock(), threading.Lock()
        self.outcome: list[Any] = []
        self.completion_lock.acquire()

    def run(self) -> None:
        """Run the task, unless another thread has claimed it."""
        if self.claim_lock.acquire(blocking=False):
            try:
                self.outcome.append(self.function())
            except Exception as error:
                self.outcome.append(error)
            finally:
                self.completion_lock.release()

    def wait_for_result(self) -> Any:
        self.completion_lock.acquire()
        if isinstance(self.outcome[0], Exception):
            raise self.outcome.pop()
        return self.outcome.pop()


class _Pool:
    """The worker threads, and a limit of one BLAS thread that lasts while any caller is registered."""

    def __init__(self) -> None:
        core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        thread_limit = os.environ.get("OMP_NUM_THREADS", "")  # torchrun, joblib and Dask set it
        self.thread_count = (
            max(1, min(core_count, int(thread_limit))) if thread_limit.isdigit() else core_count
        )
        self.tasks: SimpleQueue[_Task] = SimpleQueue()
        self.worker_count = 0
        self.lock = threading.RLock()
        self.callers: set[object] = set()
        self.saved_counts: dict[Any, int] = {}

    def _run_worker(self) -> None:
        _limit_thread_counts(_get_blas_libraries().per_thread, {})
        while True:
            self.tasks.get().run()

    def submit_task(self, task: _Task) -> None:
        """Queue `task`. The caller must hold `lock`, as for `limit_blas` and `restore_blas`."""
        self.tasks.put(task)
        if self.worker_count < self.thread_count - 1:
            _thread.start_new_thread(self._run_worker, ())  # `Thread.start` uses `with lock`; see `locks`
            self.worker_count += 1

    def limit_blas(self, caller: object) -> None:
        self.callers.add(caller)
        _limit_thread_counts(_get_blas_libraries().shared, self.saved_counts)

    def restore_blas(self, caller: object) -> None:
        self.callers.discard(caller)
        if not self.callers:
            _restore_thread_counts(self.saved_counts)


_pool = _Pool()


def _reset_pool_after_fork() -> None:
    global _pool
    _restore_thread_counts(_pool.saved_counts)
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool_after_fork)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread inside this context, so that it doesn't compete with the worker threads."""
    pool, caller = _pool, object()
    if pool.thread_count == 1:
        yield
        return
    saved_per_thread_counts: dict[Any, int] = {}

    def restore_blas() -> None:
        _restore_thread_counts(saved_per_thread_counts)
        call_with_lock(pool.lock, pool.restore_blas, caller)

    try:
        _limit_thread_counts(_get_blas_libraries().per_thread, saved_per_thread_counts)
        call_with_lock(pool.lock, pool.limit_blas, caller)
        yield
    finally:
        try:
            restore_blas()
        except BaseException:  # such as Ctrl-C, which must not leave the process with one thread
            restore_blas()
            raise


def for_each_chunk[T, R](
    function: Callable[[T], R],
    chunks: Iterable[T],
    consume: Callable[[R], Any],
    max_task_count: int,
    chunks_per_task: int,
    uses_blas: bool,
) -> None:
    """Call `consume(function(chunk))` in order, with at most `max_task_count` tasks running at once."""
    pool, chunks = _pool, iter(chunks)
    first_chunks = list(islice(chunks, chunks_per_task + 1))
    chunks = chain(first_chunks, chunks)
    if (
        len(first_chunks) <= chunks_per_task
        or min(max_task_count, pool.thread_count) == 1
        or _is_in_worker.get()
    ):
        for chunk in chunks:
            consume(function(chunk))
        return

    def process_chunks(task_chunks: list[T]) -> list[R]:
        _is_in_worker.set(True)
        return [function(chunk) for chunk in task_chunks]

    # If memory allows a task per thread, queue more tasks than threads, so that no worker idles.
    max_pending_count = 3 * pool.thread_count if max_task_count >= pool.thread_count else max_task_count
    pending: deque[_Task] = deque()
    with limit_blas_threads() if uses_blas else nullcontext():
        try:
            while (task_chunks := list(islice(chunks, chunks_per_task))) or pending:
                if task_chunks:
                    pending.append(_Task(partial(copy_context().run, process_chunks, task_chunks)))
                    call_with_lock(pool.lock, pool.submit_task, pending[-1])
                if len(pending) >= max_pending_count or not task_chunks:
                    # Instead of blocking on the oldest task, run the tasks that no worker has claimed.
                    for task in pending:
                        if pending[0].completion_lock.locked():
                            task.run()
                    for result in pending.popleft().wait_for_result():
                        consume(result)
        finally:
            for task in pending:
                task.claim_lock.acquire(blocking=False)
