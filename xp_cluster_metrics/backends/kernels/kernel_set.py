"""A set of kernels from one compiler: registration, loading, the self-test and the fallback."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..._support.locks import call_with_lock
from ...errors import warn
from ..backend import Backend
from ..operations.operation import Operation
from .self_test import matches_portable_form

_lock = threading.RLock()
_loaded_sets: dict[str, "KernelSet | None"] = {}


@dataclass(eq=False)
class KernelSet:
    name: str
    """The compiler's package, and our subpackage whose `KERNELS` is this set."""
    can_self_test: Callable[[Backend], bool] | None = None
    """Returns whether the host may sync now. None for CPU kernels, which run without a self-test."""
    out_of_memory_error: type[Exception] = MemoryError
    """This error says nothing about a kernel, so it propagates to the caller."""
    kernels: dict[str, "Kernel"] = field(default_factory=dict)
    results: dict[tuple[str, str] | None, bool] = field(default_factory=dict)
    """Whether a kernel works, by device and operation. CPU kernels share one result, under None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return load_kernel_set, (self.name, True)

    def register[F: Callable[..., Any]](
        self, operation: Operation, *, is_allowed: Callable[[], bool] | None = None
    ) -> Callable[[F], F]:
        """Register the decorated launcher, which has the signature of `operation`, as its kernel."""

        def add_kernel(launcher: F) -> F:
            self.kernels[operation.name] = Kernel(self, operation, launcher, is_allowed)
            return launcher

        return add_kernel


@dataclass(frozen=True, eq=False)
class Kernel:
    """Runs a launcher in place of an operation, or falls back to the operation's form without kernels."""

    kernel_set: KernelSet
    operation: Operation
    launcher: Callable[..., Any]
    is_allowed: Callable[[], bool] | None

    def __call__(self, backend: Backend, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled(backend):
            return (backend.overrides.get(self.operation.name) or self.operation.portable)(
                backend, *args, **kwargs
            )
        try:
            return self.launcher(backend, *args, **kwargs)
        except Exception as error:  # each dtype and shape is compiled on first use, before any write
            if backend.settings.kernels != "auto" or isinstance(error, self.kernel_set.out_of_memory_error):
                raise
            reason = _describe_failure(error)
        # If this raises too, the input is invalid, and the kernel stays enabled.
        result = self.operation(replace(backend, kernels={}), *args, **kwargs)
        call_with_lock(_lock, self._disable, backend, reason)
        return result

    def is_enabled(self, backend: Backend) -> bool:
        """Return whether to launch the kernel. Run its self-test first, if that is pending and possible."""
        if (backend.is_differentiable and self.operation.has_gradient) or (
            self.is_allowed and not self.is_allowed()
        ):
            return False
        if backend.settings.kernels != "auto":
            return True
        results, can_self_test = self.kernel_set.results, self.kernel_set.can_self_test
        if can_self_test is None:
            return results.get(None, True)
        if (key := self._get_key(backend)) not in results and can_self_test(backend):
            call_with_lock(_lock, self._run_self_test, backend)
        return results.get(key, False)

    def _get_key(self, backend: Backend) -> tuple[str, str] | None:
        return (_get_device_name(backend), self.operation.name) if self.kernel_set.can_self_test else None

    def _run_self_test(self, backend: Backend) -> None:
        if (key := self._get_key(backend)) in self.kernel_set.results:  # another thread held the lock first
            return
        try:
            matches = matches_portable_form(backend, self.operation, self.launcher)
        except self.kernel_set.out_of_memory_error:
            raise
        except Exception as error:  # compilers and drivers raise many types
            return self._disable(backend, _describe_failure(error))
        if not matches:
            return self._disable(backend, "did not match the portable form")
        self.kernel_set.results[key] = True

    def _disable(self, backend: Backend, reason: str) -> None:
        key, name = self._get_key(backend), self.kernel_set.name
        if self.kernel_set.results.get(key) is not False:  # otherwise another thread has warned
            self.kernel_set.results[key] = False
            subject = f"kernel for {self.operation.name} on {backend.device}" if key else "kernels"
            _warn_of_fallback(f"The {name.title()} {subject} {reason}")


@lru_cache(maxsize=256)
def _get_device_name(backend: Backend) -> str:
    return str(backend.device)


def _describe_failure(error: Exception) -> str:
    last_line = str(error).strip().rpartition("\n")[2]  # a compiler quotes the source first
    return f"failed to build or run ({type(error).__name__}: {last_line[:200]})"


def _warn_of_fallback(cause: str) -> None:
    warn(
        f"{cause}, so the slower portable form runs instead. Scores are not affected. "
        "Use config(kernels='portable') to disable the kernels.",
        RuntimeWarning,
    )


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


def _import_kernel_set(name: str) -> None:
    if name not in _loaded_sets:
        try:
            _loaded_sets[name] = (
                import_module(f".{name}", __package__).KERNELS if _is_installed(name) else None
            )
        except Exception as error:
            _loaded_sets[name] = None
            _warn_of_fallback(f"The {name.title()} kernels {_describe_failure(error)}")


def load_kernel_set(name: str, is_required: bool = False) -> KernelSet | None:
    """Return a set, or None if it is unusable. An import error warns once, or propagates if `is_required`."""
    if is_required:
        return _loaded_sets.get(name) or import_module(f".{name}", __package__).KERNELS
    if name not in _loaded_sets:
        call_with_lock(_lock, _import_kernel_set, name)
    kernel_set = _loaded_sets[name]
    return kernel_set if kernel_set and kernel_set.results.get(None, True) else None
