"""Detects each library's arrays, without importing any library that the caller has not imported."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, Literal

import array_api_compat as compat
import numpy as np

type Array = Any
HostArray = np.ndarray
Library = Literal["numpy", "torch", "cupy", "jax", "dask", "standard"]

FLOAT64_EPS = 2.0**-52
FLOAT32_EPS = 2.0**-23
_LOW_PRECISION_EPS = {"float32": FLOAT32_EPS, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_SMALL_INTEGER_DTYPES = ("bool", "int8", "uint8", "int16", "uint16")
_DTYPE_KINDS = {"bfloat": "f", "float": "f", "int": "i", "uint": "i", "bool": "b"}


def get_library(x: Any) -> Library | None:
    """Return the library of `x`: "standard" for any other Array API library, None for lists and frames."""
    if isinstance(x, (np.ndarray, np.generic)):
        return "numpy"
    if (torch := sys.modules.get("torch")) is not None and isinstance(x, torch.Tensor):
        return "torch"
    if x is None or isinstance(x, (list, tuple, int, float)):
        return None
    if compat.is_cupy_array(x):
        return "cupy"
    if compat.is_jax_array(x):
        return "jax"
    if compat.is_dask_array(x):
        return "dask"
    return "standard" if hasattr(x, "__array_namespace__") else None


def is_sparse(x: Any) -> bool:
    return not isinstance(x, np.ndarray) and hasattr(x, "tocsr")


def is_array(x: Any) -> bool:
    return get_library(x) is not None


def is_compilable(x: Any) -> bool:
    """Return whether `torch.compile` can trace this package's operations on `x`."""
    return get_library(x) == "torch"


def is_cuda_tensor(x: Any) -> bool:
    return get_library(x) == "torch" and x.is_cuda


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_compiling()


def is_symbolic(count: Any) -> bool:
    """Return whether a size is dynamic under `torch.export`. Comparing it would restrict its range."""
    return type(count).__name__ == "SymInt"


def disable_tracing[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function` so that `torch.compile` breaks its graph and calls it eagerly."""
    return sys.modules["torch"].compiler.disable(function)


def detach(x: Array) -> Array:
    """Return `x` detached from the autograd graph."""
    if x is None or type(x) is np.ndarray:
        return x
    library = get_library(x)
    if library == "torch":
        return x.detach() if x.dtype.is_floating_point else x
    return sys.modules["jax"].lax.stop_gradient(x) if library == "jax" else x


def is_traced(x: Array) -> bool:
    """Return whether the values of `x` can't be read, as under a compiler or on the `meta` device."""
    library = get_library(x)
    if library == "torch":
        torch = sys.modules["torch"]
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
        if torch.compiler.is_compiling() or x.is_meta or torch.jit.is_tracing() or is_wrapped(x):
            return True
        # `make_fx` records real tensors, so a value read from one would become a constant of the graph.
        has_mode = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
        is_recording = has_mode and torch.fx.experimental.proxy_tensor.get_proxy_mode() is not None
        return is_recording or isinstance(x, torch._subclasses.FakeTensor)
    if library == "jax":
        return isinstance(detach(x), sys.modules["jax"].core.Tracer)
    if library == "standard":
        return not x.__array_namespace__().__array_namespace_info__().capabilities()["data-dependent shapes"]
    return False


def to_host(x: Any) -> HostArray:
    """Return `x` as a NumPy array, without a copy if it is already in host memory."""
    if type(x) is np.ndarray:
        return x
    library = get_library(x)
    if library == "torch":
        torch = sys.modules["torch"]
        with torch._C._DisableFuncTorch():  # otherwise no tensor can be read inside `torch.func.grad`
            return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    if library == "cupy":
        return x.get()
    return np.from_dlpack(x, device="cpu") if library == "standard" else np.asarray(detach(x))


def get_dtype_name(x: Array) -> str:
    return x.dtype.type.__name__ if isinstance(x.dtype, np.dtype) else str(x.dtype).rpartition(".")[2]


def get_dtype_kind(x: Array) -> str:
    """Return "f" for floats, "i" for integers, "b" for booleans and "" otherwise, in any library."""
    if isinstance(x.dtype, np.dtype) and x.dtype.kind in "fiub":
        return x.dtype.kind.replace("u", "i")
    return _DTYPE_KINDS.get(get_dtype_name(x).rstrip("0123456789"), "")


def get_eps(x: Array) -> float:
    """Return the machine epsilon of a float dtype, and that of float64 for any other dtype."""
    return _LOW_PRECISION_EPS.get(get_dtype_name(x), FLOAT64_EPS)


def fits_float32(x: Array) -> bool:
    name = get_dtype_name(x)
    return name in _LOW_PRECISION_EPS or name in _SMALL_INTEGER_DTYPES


def may_round_as_float(x: Array, has_float64: bool) -> bool:
    """Return whether `x` has an integer dtype with more bits than the widest float's significand."""
    suffixes = ("64", "longlong") if has_float64 else ("32", "64")
    return get_dtype_kind(x) == "i" and get_dtype_name(x).endswith(suffixes)


def unwrap_tensor(x: Array, name: str) -> Array:
    """Return a regular tensor for the result of a functional collective. Raise TypeError for a DTensor."""
    subclass = type(x).__name__
    if subclass == "DTensor":
        raise TypeError(
            f"{name} is a DTensor. Pass {name}.full_tensor(), or pass {name}.to_local() to "
            "xp_cluster_metrics.distributed.evaluate."
        )
    return x.clone() if subclass == "AsyncCollectiveTensor" else x  # `wait()` would drop the gradient


def require_version(library: str, min_version: tuple[int, ...]) -> None:
    installed_version = import_module(library).__version__
    if tuple(int(part) for part in installed_version.split(".")[:2]) < min_version:
        required_version = ".".join(map(str, min_version))
        raise ImportError(
            f"xp_cluster_metrics needs {library} {required_version} or later, "
            f"but {installed_version} is installed."
        )


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def split_into_slices(count: int, max_size: int) -> list[slice]:
    """Split `range(count)` into consecutive slices of at most `max_size`, as evenly as possible."""
    if is_symbolic(count) or is_symbolic(max_size) or count <= max_size:
        return [slice(0, count)]
    slice_count = ceil_divide(count, max_size)
    return [slice(count * i // slice_count, count * (i + 1) // slice_count) for i in range(slice_count)]


def get_sample_stride(row_count: int) -> int:
    """Return the stride that selects about 64 of the rows, or all of them if their number is symbolic."""
    return 1 if is_symbolic(row_count) else max(1, row_count // 64)
