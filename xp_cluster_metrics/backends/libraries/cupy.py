"""CuPy, on the device that holds the data."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import array_api_compat.cupy as xp
import cupy

from ..arrays import Array, get_library, require_version, to_host
from ..backend import ArrayInfo, Backend, Extreme

require_version("cupy", (14, 1))  # for 64-bit integers in `ufunc.at`


class _StreamUse(NamedTuple):
    stream: Any
    arrays: list[Array]
    """Allocated on another stream, whose memory pool would reuse them as soon as they were freed."""


class CupyBackend(Backend):
    library = "cupy"
    supports_in_place = True

    @staticmethod
    def inspect_array(x: Array) -> ArrayInfo:
        return ArrayInfo(xp, x.device, False, cupy.float64, cupy.int64)

    def enter_compute_context(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self.device.id)

    def wait_for_stream(self, previous: Any, list_arrays: Callable[[], list[Array]]) -> Any:
        stream = cupy.cuda.get_current_stream(self.device.id)
        if not isinstance(previous, _StreamUse):
            return _StreamUse(stream, [])
        if previous.stream.ptr == stream.ptr or stream.is_capturing():
            return previous
        previous.stream.synchronize()
        return _StreamUse(stream, list_arrays())

    def rounds_to_tf32(self) -> bool:
        return os.environ.get("CUPY_TF32", "0") != "0"

    def asarray(self, x: Any, dtype: Any = None) -> Array:
        if get_library(x) != "cupy" or x.device != self.device:  # two devices may lack peer access
            x = self._convert_host_array(to_host(x), dtype)
        with self.enter_compute_context():
            return cupy.asarray(x, dtype)

    def scatter_add_in_place(self, totals: Array, codes: Array, values: Array) -> Array:
        cupy.add.at(totals, codes, values)
        return totals

    def segment_extreme(
        self, values: Array, codes: Array, segment_count: int, extreme: Extreme, identity: Any
    ) -> Array:
        extremes = self.full((segment_count,), identity, values.dtype)
        # These atomics round float64 to float32. Non-negative floats are ordered as their bits are.
        dtype = cupy.int64 if values.dtype == cupy.float64 else values.dtype
        getattr(cupy, extreme + "imum").at(
            extremes.view(dtype), codes, cupy.ascontiguousarray(values).view(dtype)
        )
        return extremes
