"""JAX, eager or under its transformations."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from ..arrays import Array, detach, is_traced
from ..backend import FIRST_DERIVATIVES_ONLY, ArrayInfo, Backend, Extreme


def _replicate_array(x: Array) -> Array:
    """JAX can't gather or scatter along a mesh's explicit axes without an output sharding."""
    mesh = x.aval.sharding.mesh if isinstance(x, jax.Array) else None
    if not getattr(mesh, "explicit_axes", ()):
        return x
    return jax.sharding.reshard(x, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec()))


class JaxBackend(Backend):
    library = "jax"

    @staticmethod
    def inspect_array(x: Array) -> ArrayInfo:
        has_no_values, dtypes = is_traced(x), jnp.__array_namespace_info__().dtypes()
        # Under `jax.grad`, the detached value of a NumPy argument is not a JAX array.
        devices = [] if has_no_values else list(jnp.asarray(detach(x)).devices())
        return ArrayInfo(
            jnp,
            devices[0] if len(devices) == 1 else None,  # without a device, new arrays follow their operands
            bool(devices) and all(device.platform == "cpu" for device in devices),
            dtypes.get("float64", jnp.float32),
            dtypes.get("int64", jnp.int32),
            has_no_values,
            has_no_values,
            isinstance(x, jax.core.Tracer),
        )

    def enter_compute_context(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def asarray(self, x: Any, dtype: Any = None) -> Array:
        return super().asarray(_replicate_array(x), dtype)

    def view_features(self, X: Array) -> Array:
        return super().view_features(_replicate_array(X))

    def find_smallest_k(self, x: Array, k: int) -> Array:
        return jax.lax.top_k(-x, k)[1].astype(self.int_dtype)

    def put(self, x: Array, indices: Array, values: Array) -> Array:
        return x.at[indices].set(values)

    def scatter_add_in_place(self, totals: Array, codes: Array, values: Array) -> Array:
        return totals.at[codes].add(values)

    def segment_extreme(
        self, values: Array, codes: Array, segment_count: int, extreme: Extreme, identity: Any
    ) -> Array:
        return getattr(self.full((segment_count,), identity, values.dtype).at[codes], extreme)(values)

    def apply_custom_vjp(
        self,
        inputs: tuple[Array, ...],
        outputs: tuple[Array, ...],
        backward: Callable,
        differentiable_forward: Callable | None,
    ) -> tuple[Array, ...]:
        def compute_vjp(inputs: tuple[Array, ...], grad_outputs: tuple[Array, ...]) -> tuple[Array, ...]:
            if any(isinstance(array, jax.core.Tracer) for array in (*inputs, *grad_outputs)):
                raise NotImplementedError(FIRST_DERIVATIVES_ONLY)
            return backward(*inputs, *grad_outputs)

        function = jax.custom_vjp(lambda *_: outputs)
        function.defvjp(lambda *inputs: (outputs, inputs), compute_vjp)
        return function(*inputs)

    def call_with_checkpoint(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return (jax.checkpoint(function) if self.is_differentiable else function)(*arrays)
