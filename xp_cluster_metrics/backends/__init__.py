"""Array primitives and kernels. Only this package and the input conversion refer to array libraries."""

from .backend import Backend
from .selection import concatenate_batches, get_backend, get_host_backend, select_compute_backend

__all__ = ["Backend", "concatenate_batches", "get_backend", "get_host_backend", "select_compute_backend"]
