"""Inputs, timing and Markdown tables."""

import signal
import time
import tracemalloc
import warnings

import numpy as np
import torch


def make_blobs(row_count, n_features, n_clusters, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(n_clusters, size=row_count)
    X = random.standard_normal((row_count, n_features), np.float32)
    X += random.standard_normal((n_clusters, n_features), np.float32)[labels]
    return X.astype(dtype, copy=False), labels


def make_labelings(row_count, n_clusters, seed=0):
    """Return classes, and clusters that copy them on 70% of the rows."""
    random = np.random.default_rng(seed)
    y_true = random.integers(n_clusters, size=row_count)
    return y_true, np.where(
        random.random(row_count) < 0.7, y_true, random.integers(n_clusters, size=row_count)
    )


def _synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # waits for the whole device, including CuPy's streams


def measure_ms(call, budget_seconds=0.5, slow_seconds=1.5, is_warm=True):
    """Return the minimum time of the repetitions of `call` that fit in `budget_seconds`.

    A call that exceeds `slow_seconds` is timed once, or twice if not `is_warm`, since it may have compiled.
    """
    durations = []
    time.sleep(budget_seconds / 5)  # lets the previous library's threads stop busy-waiting
    with warnings.catch_warnings(action="ignore"):
        while len(durations) < 3 or sum(durations[1:]) < budget_seconds:
            _synchronize()
            start = time.perf_counter()
            call()
            _synchronize()
            durations.append(time.perf_counter() - start)
            if min(durations) > slow_seconds and (len(durations) > 1 or is_warm):
                break
    return 1e3 * min(durations)


class CallTimeout(BaseException):
    """Not an `Exception`, so that a peer's error handling can't catch it."""


def _raise_timeout(*_):
    raise CallTimeout


def find_fastest(calls, budget_seconds=0.5, timeout_seconds=600.0):
    """Return the name and the time in ms of the fastest of `calls`, skipping those that reject the input.

    A call is interrupted after `timeout_seconds` or three times the best time, and that limit is its time.
    """
    ms_by_name = {}
    signal.signal(signal.SIGALRM, _raise_timeout)
    for name, call in calls.items():
        limit_seconds = min([timeout_seconds, *(0.05 + 3 * ms / 1e3 for ms in ms_by_name.values())])
        try:
            signal.setitimer(signal.ITIMER_REAL, limit_seconds)
            best_ms = measure_ms(call, 0, 0)
            signal.setitimer(signal.ITIMER_REAL, 0)
            if best_ms < 3e3 * budget_seconds + 30:
                best_ms = min(best_ms, measure_ms(call, budget_seconds, 3 * budget_seconds))
            ms_by_name[name] = best_ms
        except CallTimeout:
            ms_by_name[name] = 1e3 * limit_seconds
        except (ValueError, TypeError, RuntimeError, IndexError, ZeroDivisionError):
            signal.setitimer(signal.ITIMER_REAL, 0)
    return min(ms_by_name.items(), key=lambda item: item[1], default=None)


def measure_peak_mib(call, device="cpu"):
    """Return the peak memory that `call` allocates, excluding its input."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - initial_bytes) / 2**20
    tracemalloc.start()
    with warnings.catch_warnings(action="ignore"):
        call()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 2**20


def format_value(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def format_ratio(ratio):
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def print_header(title, *column_names):
    print(f"\n### {title}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def print_row(*values):
    print("| " + " | ".join(map(format_value, values)) + " |", flush=True)
