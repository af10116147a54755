"""Locking that releases the lock whenever a KeyboardInterrupt arrives.

On Python 3.14, `with lock:` handles signals after it acquires the lock and before it protects the body
(python/cpython#148874), so an interrupt there leaves the lock held.
"""

from collections.abc import Callable
from threading import RLock


def call_with_lock[**P, T](lock: RLock, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Return `function(*args, **kwargs)`, called while this thread holds `lock`."""
    try:
        lock.acquire()
        return function(*args, **kwargs)
    finally:
        # No Python call may precede the release: a pending signal is handled on entry to a function.
        try:  # noqa: SIM105
            lock.release()
        except RuntimeError:  # the interrupt arrived before `acquire` succeeded
            pass
