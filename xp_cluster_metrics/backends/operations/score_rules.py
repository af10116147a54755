"""The rules for special, undefined, overflowing and invalid scores, applied without a host sync."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import and_
from typing import NamedTuple

from ..arrays import Array, detach
from ..backend import Backend
from .operation import SelfTestCase, operation


@operation(lambda backend: [SelfTestCase((backend.eye(3) + 2, backend.eye(3) > 0, 0.1), 0)])
def fill_masked(backend: Backend, x: Array, mask: Array, value: float) -> Array:
    """Return `x` with `value` where `mask`, which broadcasts to `x`, is True."""
    return backend.xp.where(mask, value, x)


class ScoreRules(NamedTuple):
    """Each array has the shape of the score, or broadcasts to it. A later rule overrides an earlier one."""

    max_magnitude: float
    """The score is clipped to this magnitude."""
    positive_values: tuple[Array, ...]
    """Unless all of these are positive, and all `conditions` hold, the score is `fallback`."""
    conditions: tuple[Array, ...]
    fallback: float
    is_special: Array | None
    """Where this holds, the score is `special_value`."""
    special_value: float
    has_scored_rows: Array | None
    """Where this is False, the score is `fallback`."""
    validity: tuple[Array, ...]
    """Unless all of these hold, the score is NaN."""


class RuledScore(NamedTuple):
    value: Array
    is_unchanged: Array | None
    """Whether no rule replaced the formula's value, so that its gradient applies."""
    is_regular: Array | None
    """Whether the score is finite, and needs no warning or error."""


def _make_rule_cases(backend: Backend) -> Iterator[SelfTestCase]:
    def make_comparable(score: RuledScore) -> RuledScore:
        return score._replace(value=backend.xp.where(backend.xp.isnan(score.value), -7.0, score.value))

    true, false = (backend.full((), flag, backend.xp.bool) for flag in (True, False))
    tiny, zero = backend.full((), backend.min_divisor), backend.zeros()
    rules = ScoreRules(1e30, (tiny, tiny), (true,), 0.1, false, 1 / 3, true, (true,))
    for value, changes in (
        (0.7, {}),
        (-math.inf, {}),
        (0.7, {"positive_values": (tiny, zero)}),
        (0.7, {"conditions": (false,), "is_special": true}),
        (0.7, {"has_scored_rows": false, "is_special": true}),
        (0.7, {"validity": (false,)}),
    ):
        yield SelfTestCase((backend.full((), value), rules._replace(**changes), True), 0, make_comparable)


@operation(_make_rule_cases, has_gradient=False)
def apply_score_rules(backend: Backend, value: Array, rules: ScoreRules, needs_flags: bool) -> RuledScore:
    """Return the score after the `rules`. The flags of the result may be None unless `needs_flags`."""
    xp, magnitude = backend.xp, rules.max_magnitude
    score = value if magnitude == math.inf else backend.clip(value, -magnitude, magnitude)
    conditions = [*rules.conditions, *(x > 0 for x in rules.positive_values)]
    if rules.is_special is not None:
        score = xp.where(rules.is_special, rules.special_value, score)
        conditions = [reduce(and_, conditions) | rules.is_special] if conditions else []
    if rules.has_scored_rows is not None:
        conditions.append(rules.has_scored_rows)
    masks = []
    for flags, replacement in ((conditions, rules.fallback), (rules.validity, math.nan)):
        if flags:
            masks.append(reduce(and_, flags))
            score = xp.where(masks[-1], score, replacement)
    if not needs_flags:
        return RuledScore(score, None, None)
    is_regular = reduce(and_, masks, xp.abs(detach(score)) < magnitude)
    is_unchanged = is_regular if rules.is_special is None else is_regular & ~rules.is_special
    return RuledScore(score, is_unchanged, is_regular)
