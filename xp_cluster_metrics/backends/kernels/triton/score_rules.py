"""The kernel that applies all rules to a scalar score, in place of about ten launches."""

import torch
import triton
import triton.language as tl

from ...arrays import Array, detach
from ...backend import Backend
from ...operations import score_rules as operations
from ...operations.score_rules import RuledScore, ScoreRules
from .launch import KERNELS, from_bits, launch_kernel, to_bits


@triton.jit
def _are_all_positive(pointers):  # type: ignore[no-untyped-def]
    result = tl.full((), 1, tl.int1)
    if pointers is not None:
        for i in tl.static_range(len(pointers)):
            result &= tl.load(pointers[i]).to(tl.float64) > 0
    return result


@triton.jit(do_not_specialize=["magnitude_bits", "fallback_bits", "special_bits"])
def score_rules_kernel(  # type: ignore[no-untyped-def]
    value, conditions, special_flag, row_flags, validity, magnitude_bits, fallback_bits, special_bits,
    out, out_is_unchanged, out_is_regular,
):  # fmt: skip
    score, magnitude = tl.load(value).to(tl.float64), from_bits(magnitude_bits)
    score = tl.where(score > magnitude, magnitude, tl.where(score < -magnitude, -magnitude, score))
    is_special = tl.full((), 0, tl.int1)
    if special_flag is not None:
        is_special = tl.load(special_flag).to(tl.int32) != 0
    is_defined = (_are_all_positive(conditions) | is_special) & _are_all_positive(row_flags)
    is_valid = _are_all_positive(validity)
    score = tl.where(is_special, from_bits(special_bits), score)
    score = tl.where(is_defined, score, from_bits(fallback_bits))
    is_regular = is_defined & is_valid & (tl.abs(score) < magnitude)
    tl.store(out, tl.where(is_valid, score, from_bits(tl.full((), 0x7FF8 << 48, tl.int64))))  # NaN
    tl.store(out_is_unchanged, is_regular & ~is_special)
    tl.store(out_is_regular, is_regular)


@KERNELS.register(operations.apply_score_rules)
def apply_score_rules(backend: Backend, value: Array, rules: ScoreRules, needs_flags: bool) -> RuledScore:
    conditions = *map(detach, rules.positive_values), *rules.conditions
    row_flags = () if rules.has_scored_rows is None else (rules.has_scored_rows,)
    arrays = value, rules.is_special, *conditions, *row_flags, *rules.validity
    if any(x is not None and x.ndim for x in arrays):  # a score per batch item
        return operations.apply_score_rules.portable(backend, value, rules, needs_flags)
    dtypes = backend.float_dtype, torch.bool, torch.bool
    out = RuledScore._make(torch.empty((), dtype=dtype, device=backend.device) for dtype in dtypes)
    launch_kernel(
        score_rules_kernel, (1,),
        detach(value), conditions or None, rules.is_special, row_flags or None, rules.validity or None,
        *map(to_bits, (rules.max_magnitude, rules.fallback, rules.special_value)), *out, num_warps=1,
    )  # fmt: skip
    if not backend.is_differentiable:
        return out
    return out._replace(value=torch.where(out.is_unchanged, value, out.value))
