"""Settings that select how scores are computed. They affect only the rounding of the results."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Literal, NamedTuple, get_args

Kernels = Literal["auto", "portable", "numba", "triton"]
CudaGraphs = Literal["auto", "always", "never"]

CPU_MEMORY = 2**28
DEVICE_MEMORY = 2**30


class Settings(NamedTuple):
    kernels: Kernels = "auto"
    working_memory: int | None = None
    cuda_graphs: CudaGraphs = "never"


DEFAULTS = Settings()
current: ContextVar[Settings] = ContextVar("xp_cluster_metrics", default=DEFAULTS)


@contextmanager
def config(
    *,
    kernels: Kernels | None = None,
    working_memory: int | None = None,
    cuda_graphs: CudaGraphs | None = None,
) -> Iterator[None]:
    """Change settings inside a `with` block, for the calling thread.

    Args:
        kernels: "auto" uses kernels where they are faster: Numba's on the host and Triton's for torch CUDA
            tensors, if those packages are installed, and CuPy's own. Each GPU kernel is self-tested against
            the portable form once per process and device; if it fails, it is disabled with a warning.
            "portable" uses array operations alone. "numba" and "triton" use those kernels for small
            inputs too, without the self-test.
        working_memory: bytes allowed for temporaries; by default 256 MiB on the CPU, 1 GiB on a device.
        cuda_graphs: "auto" replays a call on CUDA tensors from a CUDA graph, once it has been repeated with
            the same shapes and options. It captures no graph while another thread might be using the GPU.
            "always" captures then too, and "never", the default, neither captures nor replays. The first two
            are experimental.
    """
    for name, value, choices in (("kernels", kernels, Kernels), ("cuda_graphs", cuda_graphs, CudaGraphs)):
        if value is not None and value not in get_args(choices):
            raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}.")
    if working_memory is not None and not (
        isinstance(working_memory, Real) and 1 <= working_memory < float("inf")
    ):
        raise ValueError(f"working_memory must be a positive number of bytes, got {working_memory!r}.")
    outer_settings = current.get()
    byte_count = int(working_memory) if working_memory else outer_settings.working_memory
    token = current.set(
        Settings(kernels or outer_settings.kernels, byte_count, cuda_graphs or outer_settings.cuda_graphs)
    )
    try:
        yield
    finally:
        current.reset(token)


def exceeds_working_memory(element_count: int, *, on_cpu: bool) -> bool:
    """Return whether that many 8-byte elements exceed `working_memory`. Up to 64 KiB always fits."""
    working_memory = current.get().working_memory or (CPU_MEMORY if on_cpu else DEVICE_MEMORY)
    return 8 * element_count > max(working_memory, 2**16)
