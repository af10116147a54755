"""Makes Triton's interpreter raise when a kernel reads or writes outside its tensor arguments.

Each launch copies the tensors into one arena, with guard bytes around each tensor and between its strided
elements. Every address is validated before the access, so a read fails even if its value is never used.
"""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

GUARD_BYTES = 2**14
GUARD_VALUE = 0xFF  # NaN in every float dtype, and -1 in every signed integer dtype


def _count_spanned_bytes(tensor):
    last_offset = sum(
        (extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return max(0, last_offset + 1) * tensor.element_size()


class Arena:
    """One buffer that holds `tensors`, which are guarded copies of a launch's arguments."""

    def __init__(self, arguments):
        aligned_byte_counts = [count + -count % 8 for count in map(_count_spanned_bytes, arguments)]
        starts = np.cumsum([GUARD_BYTES, *(count + GUARD_BYTES for count in aligned_byte_counts)]).tolist()
        self.buffer = torch.full((starts[-1],), GUARD_VALUE, dtype=torch.uint8)
        self.is_accessible = np.zeros(starts[-1], bool)
        self.tensors = []
        for argument, start in zip(arguments, starts, strict=False):
            element_size, shape, strides = argument.element_size(), argument.shape, argument.stride()
            byte_shape, byte_strides = (*shape, element_size), [*(x * element_size for x in strides), 1]
            np.lib.stride_tricks.as_strided(self.is_accessible[start:], byte_shape, byte_strides)[...] = True
            tensor = self.buffer.view(argument.dtype).as_strided(shape, strides, start // element_size)
            # A broadcast axis stores one element, and torch rejects writes that overlap.
            stored_slices = tuple(slice(None if stride else 1) for stride in strides)
            tensor[stored_slices].copy_(argument[stored_slices])
            self.tensors.append(tensor)

    def validate_addresses(self, addresses, mask, verb):
        offsets = addresses[np.broadcast_to(mask, addresses.shape)].astype(np.int64) - self.buffer.data_ptr()
        is_in_buffer = (offsets >= 0) & (offsets < len(self.is_accessible))
        if not (is_in_buffer.all() and self.is_accessible[offsets].all()):
            raise IndexError(f"The kernel {verb} out of bounds.")


@contextmanager
def check_interpreter_bounds():
    """Validate every load, store and atomic operation of the kernels that are launched in this context."""
    from triton.runtime import interpreter

    memory, arenas, launch = interpreter._interpreter, [], interpreter.GridExecutor.__call__
    patch_language, scopes_by_module = interpreter._patch_lang, {}

    def patch_language_once(function):
        """Triton patches its language again for each call of a device function, which is slow."""
        if function.__module__ not in scopes_by_module:
            scopes_by_module[function.__module__] = patch_language(function)
        return scopes_by_module[function.__module__]

    def launch_in_arena(executor, *arguments, **constants):
        scopes_by_module.clear()  # the previous launch has restored the language
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        arenas.append(arena := Arena(tensors))
        initial_values, arena_tensors = [x.clone() for x in arena.tensors], iter(arena.tensors)
        launch(
            executor,
            *tree_map_only(torch.Tensor, lambda _: next(arena_tensors), arguments),
            **constants,
        )
        arenas.pop()
        assert (arena.buffer.numpy()[~arena.is_accessible] == GUARD_VALUE).all()
        for tensor, initial, final in zip(tensors, initial_values, arena.tensors, strict=True):
            if not torch.equal(*(x.flatten().contiguous().view(torch.uint8) for x in (initial, final))):
                tensor.copy_(final)

    def patch_access(function_name, addresses_index, mask_index, verb):
        """`addresses_index` and `mask_index` select positional arguments of the interpreter's function."""
        access = getattr(memory, function_name)

        def validate_and_access(*arguments):
            arenas[-1].validate_addresses(arguments[addresses_index], arguments[mask_index], verb)
            return access(*arguments)

        return patch.object(memory, function_name, validate_and_access)

    with (
        patch.object(interpreter.GridExecutor, "__call__", launch_in_arena),
        patch.object(interpreter, "_patch_lang", patch_language_once),
        patch_access("load", 0, 1, "read"),
        patch_access("store", 0, 2, "wrote"),
        patch_access("atomic_rmw", 1, 3, "wrote"),
    ):
        yield
