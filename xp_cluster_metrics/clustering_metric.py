"""A replacement for permetrics' `ClusteringMetric`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from .array_results import compute_all_silhouettes, open_silhouette_context
from .backends.arrays import to_host
from .class_methods import PERMETRICS_KEYWORDS, MetricMethods, make_method_signature
from .data.validation import as_count, validate_choice
from .engine.execution import compute_score, make_context, score_request, score_requests
from .engine.requests import Request, make_inputs, make_request, make_unknown_option_error
from .metrics.pairwise import compute_cluster_validities
from .registry import METRICS, Metric, parse_name_options
from .settings import CPU_MEMORY, config, current

_INPUT_NAMES = ("X", "y_pred", "y_true")
# `SUPPORT` lists these by name as well as by alias, since version 0.1.0 had no alias for them.
_LISTED_BY_NAME = ("mcclain_rao_index", "c_index", "baker_hubert_gamma_index", "g_plus_index", "tau_index")


def _make_support_entry(metric: Metric) -> dict[str, str]:
    low, high = metric.bounds
    best = {"higher": high, "lower": low, None: math.inf}[metric.better]
    endpoints = "(-inf" if math.isinf(low) else f"[{low:g}", "+inf)" if math.isinf(high) else f"{high:g}]"
    direction = {"higher": "max", "lower": "min", None: "none"}[metric.better]
    return {
        "type": direction,
        "range": ", ".join(endpoints),
        "best": "unknown" if math.isinf(best) else f"{best:g}",
    }


class ClusteringMetric(MetricMethods):
    """Every metric as a method, under its name and its alias, returning a Python float.

    Data and options given to a method take precedence over those given here.

    Args:
        **options: `n_clusters`, `n_classes`, `noise_label`, `sample_weight`, `ignore_index` and `batch_dims`.
    """

    SUPPORT: ClassVar = {
        metric.alias or metric.name: _make_support_entry(metric) for metric in METRICS.values()
    }
    SUPPORT.update({name: _make_support_entry(METRICS[name]) for name in _LISTED_BY_NAME})

    def __init__(
        self,
        y_true: Any = None,
        y_pred: Any = None,
        X: Any = None,
        force_finite: bool = True,
        finite_value: float | None = None,
        **options: Any,
    ) -> None:
        data_options = (
            "n_clusters",
            "n_classes",
            "noise_label",
            "sample_weight",
            "ignore_index",
            "batch_dims",
        )
        for name in options.keys() - data_options:
            raise make_unknown_option_error(
                name, "ClusteringMetric", [*data_options, "force_finite", "finite_value"]
            )
        self.y_true, self.y_pred, self.X = y_true, y_pred, X
        self.force_finite, self.finite_value, self.options = force_finite, finite_value, options

    @staticmethod
    def get_support(name: str | None = None, verbose: bool = True) -> dict[str, Any]:
        """Return the direction, range and best value of one metric, or of "all"."""
        if name in (None, "all"):
            keys = list(ClusteringMetric.SUPPORT)
        else:
            keys = [METRICS[name].alias or METRICS[name].name]
        for key in keys if verbose else ():
            print(f"{key}: {ClusteringMetric.SUPPORT[key]}")
        return ClusteringMetric.SUPPORT if name in (None, "all") else ClusteringMetric.SUPPORT[keys[0]]

    def _make_request(self, metric: Metric, arguments: Mapping[str, Any]) -> Request:
        options = self.options | {"force_finite": self.force_finite, "finite_value": self.finite_value}
        overrides = {name: x for name, x in arguments.items() if x is not None or name not in options}
        return make_request(metric, options | overrides, accepts_y_true=True)

    def _call_metric(self, metric: Metric, arguments: dict[str, Any]) -> Any:
        inputs = {name: arguments.pop(name, None) for name in metric.inputs}
        X, y_pred, y_true = (
            getattr(self, name) if inputs.get(name) is None else inputs[name] for name in _INPUT_NAMES
        )
        if arguments.get("contingency") is not None:
            y_pred, y_true = inputs.get("y_pred"), inputs.get("y_true")
        permetrics_names = arguments.keys() & PERMETRICS_KEYWORDS.keys()
        if permetrics_names:
            permetrics_names &= make_method_signature(metric).parameters.keys()
        keywords = PERMETRICS_KEYWORDS | {name: arguments.pop(name) for name in permetrics_names}
        request = self._make_request(metric, arguments)
        validate_choice(keywords["return_type"], "return_type", ("global", "per-cluster", "both"))
        with config(working_memory=_get_working_memory(keywords["chunk_size"], y_pred)):
            if keywords["multi_output"]:
                options = {
                    name: x
                    for name, x in request.shared_options.items()
                    if x is not None and name != "n_classes"
                }
                options["metric"] = request.metric_options["metric"]
                return compute_all_silhouettes(*open_silhouette_context(X, y_pred, options, y_true=y_true))
            if keywords["return_type"] != "global":
                score, validities = _compute_validity_by_cluster(request, X, y_pred, y_true)
                return (score, validities) if keywords["return_type"] == "both" else validities
            return _to_python_scalars(score_request(request, X, y_pred, y_true))

    def get_metric_by_name(self, metric_name: str, paras: Mapping[str, Any] | None = None) -> dict[str, Any]:
        return self.get_metrics_by_dict({metric_name: paras})

    def get_metrics_by_list_names(
        self, list_metric_names: Iterable[str], list_paras: Iterable[Mapping[str, Any] | None] | None = None
    ) -> dict[str, Any]:
        names = list(list_metric_names)
        metric_options = [None] * len(names) if list_paras is None else list(list_paras)
        if len(metric_options) != len(names):
            raise ValueError(
                f"list_paras has {len(metric_options)} entries for {len(names)} metrics. "
                "Pass one entry per metric, or None."
            )
        return self.get_metrics_by_dict(dict(zip(names, metric_options, strict=True)))

    def get_metrics_by_dict(self, metrics_dict: Mapping[str, Mapping[str, Any] | None]) -> dict[str, Any]:
        """Return each metric's score. Those on the instance's data share statistics, as in `evaluate`."""
        calls = {
            key: (METRICS[key], {**parse_name_options(key), **(arguments or {})})
            for key, arguments in metrics_dict.items()
        }
        # A metric with any of these arguments is scored in a separate call.
        unshared_arguments = {*_INPUT_NAMES, "contingency", *PERMETRICS_KEYWORDS}
        requests = {
            key: self._make_request(metric, arguments)
            for key, (metric, arguments) in calls.items()
            if unshared_arguments.isdisjoint(arguments)
        }
        scores = score_requests(requests, self.X, self.y_pred, self.y_true)
        return {
            key: _to_python_scalars(scores[key]) if key in scores else self._call_metric(*call)
            for key, call in calls.items()
        }


def _to_python_scalars(value: Any) -> Any:
    """Return a score as a float, or with `batch_dims` as a list of floats."""
    return to_host(value).tolist()


def _get_working_memory(chunk_size: int | None, y_pred: Any) -> int | None:
    """Convert `chunk_size`, the rows of distances that permetrics stores at once, to a limit in bytes.

    Return None if that would not lower the current `working_memory`.
    """
    if as_count(chunk_size, "chunk_size") is None or not hasattr(y_pred, "__len__"):
        return None
    byte_count = max(2**22, 8 * int(chunk_size or 0) * len(y_pred))
    return byte_count if byte_count < (current.get().working_memory or CPU_MEMORY) else None


def _compute_validity_by_cluster(
    request: Request, X: Any, y_pred: Any, y_true: Any
) -> tuple[float, dict[Any, float]]:
    inputs = make_inputs(request, X, y_pred, y_true)
    context = make_context(inputs, request.plan, progress=request.shared_options["progress"])
    score = _to_python_scalars(compute_score(request, context))
    if not context.data.n_rows:
        return score, {}
    with context.backend.enter_compute_context():
        labels, _, validities = compute_cluster_validities(
            context, request.metric_options["metric"], request.metric_options["n_features"]
        )
    return score, dict(zip(labels, to_host(validities).tolist(), strict=True))
