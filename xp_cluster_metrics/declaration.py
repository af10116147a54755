"""The decorator that registers a metric, and wraps its formula to validate inputs and share statistics."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Literal, TypedDict, Unpack, cast, get_args, get_origin

from .backends.arrays import Array
from .engine.replay import score_request_with_replay
from .engine.requests import DEFAULT_PLANS, make_missing_labels_error, make_request, make_unknown_option_error
from .options import format_shared_help, list_function_options
from .registry import METRICS, Family, Metric
from .statistics.context import Context
from .statistics.statistic import Statistic, make_plan

FUNCTIONS: dict[str, Callable[..., Array]] = {}


class Declaration(TypedDict, total=False):
    """The optional arguments of `metric`. `registry.Metric` documents them."""

    bounds: tuple[float, float]
    fallback: float
    check: Callable[..., None]
    differentiable: bool
    monotone: bool | Callable[..., bool]
    noise_label: int
    needs_n_clusters: bool
    is_retrieval: bool
    log_form: tuple[str, Mapping[str, Any]]
    also: tuple[str, ...]
    """Additional aliases of the metric."""


def get_context(y_pred: Any) -> Context:
    """Return the `Context`, which a formula receives in place of each array argument after validation."""
    return y_pred


def _make_public_function(spec: Metric) -> Callable[..., Array]:
    def call_internal_metric(X: Any, y_pred: Any = None, **options: Any) -> Array:
        if y_pred is None and "y_true" in options:
            raise make_missing_labels_error(spec.name)
        return score_request_with_replay(make_request(spec, options), X, y_pred, None)

    def call_external_metric(y_true: Any = None, y_pred: Any = None, **options: Any) -> Array:
        return score_request_with_replay(make_request(spec, options), None, y_pred, y_true)

    def call_label_metric(y_pred: Any = None, **options: Any) -> Array:
        return score_request_with_replay(make_request(spec, options), None, y_pred, None)

    def call_label_free_metric(X: Any, **options: Any) -> Array:
        valid_names = [*spec.options, *list_function_options(spec)]
        for name in options.keys() - valid_names:
            raise make_unknown_option_error(name, spec.name, valid_names)
        return score_request_with_replay(make_request(spec, options), X, None, None)

    wrappers: dict[str, Callable[..., Array]] = {
        "X": call_label_free_metric if spec.family == "label_free" else call_internal_metric,
        "y_true": call_external_metric,
        "y_pred": call_label_metric,
    }
    function = wraps(spec.formula)(wrappers[spec.inputs[0]])
    function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\n{format_shared_help(spec)}"
    return function


def metric[F: Callable[..., Array]](
    family: Family,
    alias: str | None = None,
    *,
    better: Literal["higher", "lower"] | None,
    needs: Sequence[Statistic] | Callable[..., Sequence[Statistic]],
    **declaration: Unpack[Declaration],
) -> Callable[[F], F]:
    """Declare a metric. `needs`, `monotone` and `check` may be functions of the metric's own options."""

    def register_metric(formula: F) -> F:
        code, monotone = formula.__code__, declaration.get("monotone", False)
        annotations = formula.__annotations__.items()
        spec = Metric(
            name=formula.__name__,
            alias=alias,
            family=family,
            better=better,
            bounds=declaration.get("bounds", (0, math.inf)),
            fallback=declaration.get("fallback"),
            inputs=code.co_varnames[: code.co_argcount],
            options=formula.__kwdefaults__ or {},
            choices={name: get_args(hint) for name, hint in annotations if get_origin(hint) is Literal},
            check=declaration.get("check"),
            needs=needs if callable(needs) else lambda **_: needs,
            formula=formula,
            differentiable=declaration.get("differentiable", family != "external"),
            is_monotone=monotone if callable(monotone) else lambda **_: monotone,
            noise_label=declaration.get("noise_label"),
            needs_n_clusters=declaration.get("needs_n_clusters", False),
            log_form=declaration.get("log_form"),
            is_retrieval=declaration.get("is_retrieval", family == "neighbour"),
        )
        METRICS.add(spec, alias or spec.name, *declaration.get("also", ()))
        DEFAULT_PLANS[spec.name] = make_plan(spec.needs(**spec.options), spec.options.get("metric"))
        FUNCTIONS[spec.name] = _make_public_function(spec)
        return cast(F, FUNCTIONS[spec.name])

    return register_metric
