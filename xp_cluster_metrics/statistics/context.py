"""One call's cache of statistics, and the rules for undefined, overflowing and invalid results."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from ..backends.arrays import Array, detach
from ..backends.operations.score_rules import ScoreRules, apply_score_rules, fill_masked
from ..data.data import Data, combine_masks
from ..errors import UndefinedMetricError, UndefinedMetricWarning, warn
from ..registry import Metric

type Cause = str | Callable[[Array], str]
"""Why a score is undefined, or a function that builds that text from the failed condition."""


class Plan(NamedTuple):
    """The statistics that a call will read, so that one pass can compute several."""

    statistics: dict[tuple[str, str | None], Any]
    """Keyed by (name, distance). Each statistic is also listed under (name, None)."""
    syncs: bool
    uses_matmul: bool
    streaming: bool = False
    requires_sync: bool = False
    """Whether it syncs for every input. If not, `can_avoid_sync` may clear `syncs`."""

    def get_traits(self, trait: str, distance: str | None = None) -> dict[str, Any]:
        """Return the value of `trait` by statistic name, for the statistics of `distance` that set it."""
        values = {
            name: statistic.traits.get(trait)
            for (name, key_distance), statistic in self.statistics.items()
            if key_distance == distance
        }
        return {name: value for name, value in values.items() if value}


class Context:
    """Caches the statistics, and records the conditions under which the current formula is defined."""

    def __init__(
        self, data: Data, plan: Plan, cache: dict[tuple[Any, ...], Any] | None = None, progress: bool = False
    ) -> None:
        """`cache` holds precomputed statistics, by `Statistic.make_key`."""
        self.data, self.backend, self.xp = data, data.backend, data.backend.xp
        self.plan, self.cache, self.progress = plan, cache or {}, progress
        self.validity: tuple[Array, ...] = () if data.is_valid is None else (data.is_valid,)
        """The input checks that were deferred. Where one fails, every result of this context is invalid."""
        self.regularity: list[Array] | None = None
        """If not None, sync-free code appends flags here. Unless all hold, the caller repeats with syncs."""
        self._positive_values: list[Array] = []
        self._conditions: list[tuple[Array, Cause]] = []
        self._special_case: tuple[Array, float] | None = None
        self._is_valid_for_metric: Array | None = None
        self._underflow: Array | None = None

    def begin_formula(self, n_clusters: Any = None) -> None:
        """Reset the state that belongs to a single formula. The cached statistics remain."""
        self.n_clusters = None if n_clusters is None else int(n_clusters)
        """The caller's `n_clusters` option."""
        self._positive_values, self._conditions, self._special_case = [], [], None
        self._is_valid_for_metric, self._underflow = None, None

    def mark_invalid_unless(self, condition: Array) -> None:
        """Record an input check without a sync. Where it fails, every result of this context is invalid."""
        self.validity += (condition,)

    def validate_or_defer(self, condition: Array, message: str) -> None:
        """Raise `ValueError(message)` unless `condition` holds, for a check that only this metric needs.

        Without syncs, invalidate the metric's result instead.
        """
        # `data.is_valid` is set if an accumulator added batches without a sync, and so could not raise.
        if not self.backend.can_sync or self.data.is_valid is not None:
            self._is_valid_for_metric = combine_masks(self._is_valid_for_metric, condition)
        elif not bool(self.xp.all(condition)):
            raise ValueError(message)

    def get_validity(self) -> Array | None:
        """Return whether the input was valid for the last formula; None if invalid input raises."""
        return reduce(combine_masks, self.validity, self._is_valid_for_metric)

    def require(self, condition: Array, cause: Cause) -> None:
        """Make the metric undefined, because of `cause`, where `condition` is False."""
        self._conditions.append((condition, cause))

    def set_special_case(self, condition: Array, value: float) -> None:
        """Make the score `value` where `condition` is True, even if the formula is undefined there."""
        self._special_case = condition, value

    def require_positive(self, x: Array, cause: str, where: Array | None = None) -> Array:
        """Require `x > 0`, and return `x` with 1 in the other entries, which keeps gradients finite.

        If `where` is a mask, only the entries that it selects along the last axis must be positive.
        """
        if where is None and not self.backend.can_sync:
            self._positive_values.append(x)  # `finalize_score` compares all of them in one operation
            return fill_masked(self.backend, x, x <= 0, 1.0) if self.backend.is_differentiable else x
        is_positive = x > 0
        if where is None and not x.ndim and bool(is_positive):  # `finalize_score` would sync for it anyway
            return x
        condition = is_positive if where is None else self.xp.all(is_positive | ~where, axis=-1)
        self._conditions.append((condition, cause))
        return self.xp.where(is_positive, x, 1.0)

    def divide(self, numerator: Array, denominator: Array, cause: str, where: Array | None = None) -> Array:
        return numerator / self.require_positive(denominator, cause, where)

    def log(self, x: Array, cause: str, where: Array | None = None) -> Array:
        return self.xp.log(self.require_positive(x, cause, where))

    def exp(self, x: Array) -> Array:
        """Return `exp(x)`. Where that overflows the output dtype, return infinity with a zero gradient."""
        xp, max_exponent = self.xp, math.log(self.data.output_backend.max_float)
        overflow, self._underflow = x > max_exponent, x < -max_exponent
        return xp.where(overflow, xp.inf, xp.exp(xp.where(overflow, 0.0, x)))

    def finalize_score(
        self, metric: Metric, value: Array | None, force_finite: bool, finite_value: Any
    ) -> Array:
        """Return the formula's `value` after applying the special case, the fallback and the overflow limit.

        `value` is None if every row is noise.
        """
        xp, backend, data, conditions = self.xp, self.backend, self.data, self._conditions
        replacement = metric.fallback if finite_value is None else finite_value
        fallback = float(replacement) if force_finite and replacement is not None else math.nan
        if value is None:
            needs_gradient = backend.is_differentiable
            value = data.gather_rows().make_differentiable_zero() if needs_gradient else backend.zeros()
            conditions = [(backend.full((), not data.total_weight, xp.bool), "every row is noise")]
        if not backend.can_sync:
            limits_overflow = force_finite and metric.family != "external"
            return self._apply_rules(
                value, [condition for condition, _ in conditions], fallback, limits_overflow
            )
        if self._special_case is not None:
            is_special, special_value = self._special_case
            value = xp.where(is_special, special_value, value)
            conditions = [(condition | is_special, cause) for condition, cause in conditions]
        # A batch item with no rows gives NaN without a warning.
        is_defined = data.total_weight > 0 if data.batch_size else None
        if is_defined is None and not data.total_weight:
            return value
        for condition, cause in conditions:
            if not bool(condition if is_defined is None else xp.all(condition | ~is_defined)):
                if finite_value is None or not force_finite:
                    passed = condition if is_defined is None else condition | ~is_defined
                    description = cause if isinstance(cause, str) else cause(passed)
                    self._report_undefined(metric, description, force_finite, fallback)
                value = xp.where(condition, value, fallback)
                if is_defined is None:
                    return value
                is_defined = is_defined & condition
        return self._limit_to_float_range(metric, value, force_finite, is_defined)

    def _apply_rules(
        self, value: Array, conditions: list[Array], fallback: float, limits_overflow: bool
    ) -> Array:
        """Finalize a score without a sync. This includes the input checks of `to_result`."""
        is_special, special_value = self._special_case or (None, 0.0)
        rules = ScoreRules(
            max_magnitude=self.data.output_backend.max_float if limits_overflow else math.inf,
            positive_values=tuple(self._positive_values),
            conditions=tuple(conditions),
            fallback=fallback,
            is_special=is_special,
            special_value=float(special_value),
            has_scored_rows=self.data.has_scored_rows,
            validity=self._list_validity_masks(),
        )
        score = apply_score_rules(self.backend, value, rules, self.regularity is not None)
        if self.regularity is not None:
            self.regularity += (
                [score.is_regular] if self._underflow is None else [score.is_regular, ~self._underflow]
            )
        return score.value

    def _report_undefined(self, metric: Metric, cause: str, force_finite: bool, fallback: float) -> None:
        message = f"{metric.name} is undefined{' for some items' if self.data.batch_size else ''}: {cause}."
        if not force_finite:
            raise UndefinedMetricError(message)
        warn(f"{message} Returning {fallback:g}; pass finite_value to choose.", UndefinedMetricWarning)

    def _limit_to_float_range(
        self, metric: Metric, value: Array, force_finite: bool, item_mask: Array | None
    ) -> Array:
        """Warn of underflow, and replace overflow. In a batch, `item_mask` selects the defined scores."""
        xp, max_float, underflow = self.xp, self.data.output_backend.max_float, self._underflow
        if underflow is not None and bool(underflow if item_mask is None else xp.any(underflow & item_mask)):
            message = f"{metric.name} is too small for a float, and underflows."
            warn(f"{message} {_describe_remedy(metric)}", RuntimeWarning)
        detached = detach(value) if self.backend.is_differentiable else value
        if item_mask is None:
            has_overflow = value.ndim == 0 and abs(float(detached)) > max_float
        else:
            has_overflow = bool(xp.any((xp.abs(detached) > max_float) & item_mask))
        if not has_overflow:
            return value
        if force_finite:
            message = f"{metric.name} is too large for a float; returning the largest one."
            warn(f"{message} {_describe_remedy(metric)}", RuntimeWarning)
        limited = self._replace_overflow(value, max_float if force_finite else xp.inf)
        return limited if item_mask is None else xp.where(item_mask, limited, value)

    def _replace_overflow(self, value: Array, magnitude: float) -> Array:
        """Return `value` with `magnitude`, of the same sign, in entries that overflow the output dtype."""
        xp, overflow = self.xp, self.xp.abs(value) > self.data.output_backend.max_float
        return xp.where(overflow, xp.copysign(xp.full_like(value, magnitude), detach(value)), value)

    def to_result(self, value: Array, dtype: Any = None, invalid: float = math.nan) -> Array:
        """Return `value` in the caller's namespace and device, with `invalid` for invalid or empty input."""
        for mask in self._list_validity_masks():
            value = self.xp.where(mask, value, invalid)
        return self.data.output_backend.to_result(value, dtype or self.data.output_backend.float_dtype)

    def to_score(self, metric: Metric, value: Array | None, force_finite: bool, finite_value: Any) -> Array:
        """Return `to_result` of `finalize_score`."""
        score = self.finalize_score(metric, value, force_finite, finite_value)
        if self.backend.can_sync:
            return self.to_result(score)
        output_backend = self.data.output_backend  # `_apply_rules` has already applied the validity masks
        return output_backend.to_result(score, output_backend.float_dtype)

    def _list_validity_masks(self) -> tuple[Array, ...]:
        total_weight = self.data.total_weight
        if not hasattr(total_weight, "ndim"):  # a Python number, or a symbolic one under `torch.export`
            has_rows = None if total_weight else self.backend.full((), False, self.xp.bool)
        else:
            has_rows = total_weight > 0
        if has_rows is None and self._is_valid_for_metric is None:
            return self.validity
        return self.validity + tuple(x for x in (self._is_valid_for_metric, has_rows) if x is not None)


def _describe_remedy(metric: Metric) -> str:
    """Return the advice for a score that overflows or underflows."""
    if metric.log_form is None:
        return "Rescale X."
    name, options = metric.log_form
    return f"Use {', '.join(f'{key}={value}' for key, value in options.items()) or name}."
