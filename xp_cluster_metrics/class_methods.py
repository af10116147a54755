"""Attaches a method, an alias and a class method for every metric. `class_methods.pyi` lists them."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from . import metrics  # noqa: F401 (it fills the registry)
from .declaration import FUNCTIONS
from .options import RETURNS_ARRAY, SHARED_DEFAULTS
from .registry import METRICS, Metric

_POSITIONAL_OPTIONS = {
    "SI": ("multi_output", "force_finite", "finite_value", "chunk_size"),
    "DHI": ("chunk_size", "force_finite", "finite_value"),
    "DBCVI": ("force_finite", "finite_value", "return_type"),
}
PERMETRICS_KEYWORDS: dict[str, Any] = {"multi_output": False, "chunk_size": None, "return_type": "global"}
PERMETRICS_NAMES = {"baker_hubert_gamma_index": "gamma_index", "g_plus_index": "gplus_index"}
"""The method names in permetrics, by function name, where the two differ."""


def make_method_signature(metric: Metric) -> Signature:
    """Return the metric function's signature, with optional data and permetrics' positional options."""
    leading_options = [name for name in ("use_modified", "use_normalized", "beta") if name in metric.options]
    positional = [
        *metric.inputs,
        *_POSITIONAL_OPTIONS.get(metric.alias or "", (*leading_options, "force_finite", "finite_value")),
    ]
    keywords = {**metric.options, **SHARED_DEFAULTS[metric.family]}
    instance_defaults = dict.fromkeys([*metric.inputs, "force_finite"])
    defaults = keywords | PERMETRICS_KEYWORDS | instance_defaults
    kinds = dict.fromkeys(positional, Parameter.POSITIONAL_OR_KEYWORD)
    names = dict.fromkeys([*positional, *keywords])
    return Signature(
        [Parameter(name, kinds.get(name, Parameter.KEYWORD_ONLY), default=defaults[name]) for name in names]
    )


class MetricMethods:
    def _call_metric(self, metric: Metric, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError


def _make_method(metric: Metric, signature: Signature) -> Callable[..., Any]:
    positional = [name for name, p in signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]

    def call_metric(self: MetricMethods, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(positional) or not kwargs.keys().isdisjoint(positional[: len(args)]):
            signature.bind(*args, **kwargs)  # raises the standard TypeError
        return self._call_metric(metric, dict(zip(positional, args, strict=False)) | kwargs)

    return call_metric


def _attach_methods(metric: Metric) -> None:
    signature = make_method_signature(metric)
    method: Any = _make_method(metric, signature)
    class_method: Any = lambda cls, *args, **kwargs: method(cls(), *args, **kwargs)  # noqa: E731
    docstring = (FUNCTIONS[metric.name].__doc__ or "").replace(RETURNS_ARRAY, "A Python float.")
    docstring = docstring.replace(f"{metric.name}(", f"ClusteringMetric.calculate_{metric.name}(")
    parameters = [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *signature.parameters.values()]
    for function, name in ((method, metric.name), (class_method, f"calculate_{metric.name}")):
        function.__name__, function.__qualname__ = name, f"MetricMethods.{name}"  # pickle resolves this
        function.__doc__ = docstring
        function.__signature__ = signature.replace(parameters=parameters)
    setattr(MetricMethods, metric.alias or metric.name, method)
    for name in (metric.name, PERMETRICS_NAMES.get(metric.name, metric.name)):
        setattr(MetricMethods, name, method)
        setattr(MetricMethods, f"calculate_{name}", classmethod(class_method))


for _metric in METRICS.values():
    _attach_methods(_metric)
