"""Conversion of metric names and options to requests, and grouping of the requests that share inputs."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from ..backends.arrays import get_dtype_kind
from ..data import validation
from ..data.inputs import Inputs
from ..data.soft import Soft
from ..options import CLASS_DEFAULTS, DISTANCE_SPELLINGS, SHARED_DEFAULTS, MetricChoice
from ..registry import METRICS, Metric, parse_name_options
from ..statistics.context import Plan
from ..statistics.statistic import combine_plans, make_plan

DEFAULT_PLANS: dict[str, Plan] = {}
"""The plan of each metric under its default options, by metric name. Most calls use these."""


class Request(NamedTuple):
    """A metric with all its options."""

    metric: Metric
    metric_options: Mapping[str, Any]
    shared_options: Mapping[str, Any]
    """The options that all metrics of the family accept, such as `sample_weight`."""
    plan: Plan
    prefers_y_true: bool = False
    """Whether the metric scores `y_true` instead of `y_pred` when both are passed."""

    @property
    def is_per_query(self) -> bool:
        """Whether the result has one value per input row, as with `average=None`."""
        return self.metric_options.get("average", "sample") is None

    def replace_shared_options(self, **options: Any) -> "Request":
        """Return a copy with these shared options replaced. Options that the family lacks are ignored."""
        return self._replace(
            shared_options={name: options.get(name, x) for name, x in self.shared_options.items()}
        )


def make_unknown_option_error(name: str, function_name: str, valid_names: Iterable[str]) -> TypeError:
    valid_names = list(valid_names)
    if (
        name in ("noise_label", "ignore_index")
        and "sample_weight" in valid_names
        and "n_clusters" not in valid_names
    ):
        return TypeError(
            f"{function_name} takes no {name}, since it has no labels. To drop rows by their labels, call "
            f"evaluate(X, y_pred, y_true, {name}=...)."
        )
    if name == "ignore_index":
        return TypeError(
            f"{function_name} takes no ignore_index, since it has no y_true. To drop rows by y_pred, pass "
            "noise_label. To drop them by y_true, call evaluate(X, y_pred, y_true, ignore_index=...)."
        )
    matches = difflib.get_close_matches(name, valid_names, 1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"The options are {', '.join(valid_names)}."
    return TypeError(f"{function_name} has no option {name!r}. {hint}")


def make_request(metric: Metric, options: Mapping[str, Any], *, accepts_y_true: bool = False) -> Request:
    """Validate the options of one metric. Set `accepts_y_true` if the calling interface has a `y_true`."""
    metric_options: dict[str, Any] = {}
    shared_options = SHARED_DEFAULTS[metric.family] | (CLASS_DEFAULTS if accepts_y_true else {})
    for name, value in options.items():
        if name not in metric.options and name not in shared_options:
            raise make_unknown_option_error(name, metric.name, [*metric.options, *shared_options])
        if name in metric.choices:
            validation.validate_choice(value, name, metric.choices[name])
        if name == "metric":
            value = DISTANCE_SPELLINGS.get(value, value)
        (shared_options if name in shared_options else metric_options)[name] = value
    finite_value = shared_options["finite_value"]
    if finite_value is not None and not isinstance(finite_value, Real):
        raise TypeError(f"finite_value must be a number, got {finite_value!r}.")
    if not metric_options:
        return Request(metric, metric.options, shared_options, DEFAULT_PLANS[metric.name])
    metric_options = {**metric.options, **metric_options}
    if metric.check:
        metric.check(**metric_options)
    plan = make_plan(metric.needs(**metric_options), metric_options.get("metric"))
    return Request(metric, metric_options, shared_options, plan)


def make_requests(
    metrics: MetricChoice, options: Mapping[str, Any], *, ranks_clusterings: bool = False
) -> dict[str, Request]:
    """Return one request per key of `metrics`.

    Each metric receives the `options` that it accepts, overridden by any per-metric options in `metrics`.
    The retrieval metrics score `y_true` if it is passed, unless `ranks_clusterings` is set.
    """
    names = [metrics] if isinstance(metrics, str) else metrics
    overrides_by_key = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names)
    if not overrides_by_key:
        raise ValueError("metrics is empty. Name at least one, such as 'CHI' or 'ARS'.")
    requests, valid_names = {}, ["progress"]
    for key, overrides in overrides_by_key.items():
        metric, name_options = METRICS[key], parse_name_options(key)
        accepted_names = [*metric.options, *SHARED_DEFAULTS[metric.family], *CLASS_DEFAULTS]
        valid_names += accepted_names
        if overrides and any(overrides.get(name, value) != value for name, value in name_options.items()):
            raise ValueError(f"{key!r} has its k in its name, but was given k={overrides['k']}.")
        metric_options = {name: options[name] for name in accepted_names if name in options}
        metric_options |= {**name_options, **(overrides or {})}
        request = make_request(metric, metric_options, accepts_y_true=True)
        if ranks_clusterings and metric.family == "label_free":
            raise ValueError(
                f"{key!r} scores X alone, so it can't rank clusterings. Call {metric.name}(X) instead."
            )
        if ranks_clusterings and request.is_per_query:
            raise ValueError(f"average=None gives {key!r} a value per query, which can't rank clusterings.")
        requests[key] = request._replace(prefers_y_true=metric.is_retrieval and not ranks_clusterings)
    coordinate_keys = [key for key, x in requests.items() if x.metric.family in ("centroid", "label_free")]
    if coordinate_keys and options.get("metric") == "precomputed":
        raise ValueError(
            f"{', '.join(coordinate_keys)} can't be computed from precomputed distances. Remove them from "
            "metrics."
        )
    for name in options:
        if name not in valid_names:
            raise make_unknown_option_error(name, "This choice of metrics", dict.fromkeys(valid_names))
    k = options.get("k")
    if "k" in options and all(request.metric_options.get("k") != k for request in requests.values()):
        raise ValueError(f"k={k!r} applies to none of {list(requests)}: each has its own k or none.")
    return requests


def make_missing_labels_error(name: str) -> ValueError:
    return ValueError(
        f"{name} needs X and one labeling, but y_pred is None. To score the classes, pass them as the "
        "labels: y_pred=classes."
    )


def make_missing_n_clusters_error(name: str) -> ValueError:
    return ValueError(f"{name} needs n_clusters, the number of possible labels.")


def _infer_shape(x: Any) -> tuple[int, ...]:
    if isinstance(x, (list, tuple, range)):
        return (len(x), *_infer_shape(x[0])) if x else (0,)
    return tuple(getattr(x, "shape", ()))


def validate_first_argument(X: Any, y_pred: Any) -> None:
    """Raise ValueError if X looks like labels.

    Label metrics never read X, so a call with `(preds, target)` would otherwise silently score the target.
    """
    shape, label_shape = _infer_shape(X), _infer_shape(y_pred)
    is_label_column = shape == (*label_shape, 1) and hasattr(X, "dtype") and get_dtype_kind(X) != "f"
    if type(X) is Soft or len(shape) == 1 or (shape and shape == label_shape) or is_label_column:
        raise ValueError(
            "The first argument is X, the data, but it looks like labels, and y_true is None. Pass labelings "
            "by keyword: y_pred=..., y_true=..."
        )


def make_positional_pair_error() -> ValueError:
    return ValueError(
        "The first argument is X, which none of these metrics reads, and y_true is None, so the call is "
        "ambiguous with (scores, target). Pass labelings by keyword: y_pred=..., y_true=..."
    )


def is_positional_pair(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call of `(X, y_pred, y_true)` passes X and y_pred by position, and no y_true."""
    y_true = args[2] if len(args) > 2 else kwargs.get("y_true")
    return len(args) >= 2 and args[0] is not None and args[1] is not None and y_true is None


def validate_soft_support(name: str, plan: Plan) -> None:
    if plan.get_traits("needs_rows") or plan.get_traits("needs_integer_counts"):
        raise TypeError(
            f"{name} needs one label for each row, and not Soft assignments. Pass their argmax, or choose a "
            "metric that takes them, such as MSEI, CHI, LDRI or NMI."
        )


def _select_labelings(request: Request, y_pred: Any, y_true: Any) -> tuple[Any, Any, bool]:
    """Return the y_pred and y_true that a metric of X reads, and whether it scores y_true."""
    name, noise_label = request.metric.name, request.shared_options["noise_label"]
    if request.prefers_y_true and y_true is not None:
        if noise_label is None:
            return y_true, y_true, True
        if y_pred is None:
            raise validation.make_missing_noise_labels_error(noise_label)
        return y_pred, y_true, True
    needs_labels = request.metric.family != "label_free" and request.metric_options.get("centroids") is None
    if y_pred is None and y_true is not None and needs_labels:
        raise make_missing_labels_error(name)
    if request.shared_options.get("ignore_index") is None:
        return y_pred, None, False
    if type(y_true) is Soft:
        raise TypeError(
            f"ignore_index drops whole samples for {name}, so y_true can't be Soft. Pass its argmax, or "
            "give ignore_index to the label metrics alone: metrics={'NMI': {'ignore_index': ...}}."
        )
    return y_pred, y_true, False


def make_inputs(request: Request, X: Any, y_pred: Any, y_true: Any) -> Inputs:
    """Return the arrays and options that `request` reads. `Inputs.validate` checks their shapes later."""
    metric, shared_options = request.metric, request.shared_options
    contingency = shared_options.get("contingency")
    noise_label, n_clusters = shared_options["noise_label"], shared_options["n_clusters"]
    uses_X, scores_y_true = "X" in metric.inputs, False
    if "y_true" in metric.inputs and y_true is None and contingency is None:
        raise ValueError(
            f"{metric.name} compares two labelings, but y_true is None. Pass y_true or contingency."
        )
    if uses_X:
        y_pred, y_true, scores_y_true = _select_labelings(request, y_pred, y_true)
    if metric.needs_n_clusters and n_clusters is None and contingency is None and type(y_pred) is not Soft:
        raise make_missing_n_clusters_error(metric.name)
    inputs = Inputs(
        uses_X=uses_X,
        X=X if uses_X else None,
        y_pred=y_pred,
        y_true=y_true,
        n_clusters=None if scores_y_true and noise_label is None else n_clusters,
        n_classes=None if uses_X and y_true is None else shared_options.get("n_classes"),
        noise_label=metric.noise_label if noise_label is None else noise_label,
        sample_weight=shared_options["sample_weight"],
        ignore_index=shared_options.get("ignore_index"),
        batch_dims=shared_options["batch_dims"],
        contingency=contingency,
        reference=shared_options.get("reference"),
        groups=shared_options.get("groups"),
        is_default_noise_label=noise_label is None and metric.noise_label is not None,
        precomputed=request.metric_options.get("metric") == "precomputed",
        scores_y_true=scores_y_true,
        centroids=request.metric_options.get("centroids"),
    )
    if metric.family == "label_free":
        inputs = inputs.assign_constant_labels()
    if inputs.is_soft:
        validate_soft_support(metric.name, request.plan)
    return inputs


class RequestGroup(NamedTuple):
    """Requests on the same inputs, which share their statistics."""

    inputs: Inputs
    requests: dict[str, Request]

    @property
    def plan(self) -> Plan:
        plans = [request.plan for request in self.requests.values()]
        return plans[0] if len(plans) == 1 else combine_plans(plans)


def _is_same_argument(a: Any, b: Any) -> bool:
    """Compare integers and strings by value, and everything else, such as arrays, by identity."""
    return a is b or (isinstance(a, (int, str)) and isinstance(b, (int, str)) and a == b)


def group_requests(requests: Mapping[str, Request], X: Any, y_pred: Any, y_true: Any) -> list[RequestGroup]:
    """Group the requests by their inputs.

    Groups that don't read X come first: they are cheap, so their errors are raised before expensive work.
    """
    if X is not None and y_true is None and not any("X" in x.metric.inputs for x in requests.values()):
        validate_first_argument(X, y_pred)
    groups: list[RequestGroup] = []
    for key, request in requests.items():
        inputs = make_inputs(request, X, y_pred, y_true)
        if matches := [group for group in groups if all(map(_is_same_argument, inputs, group.inputs))]:
            matches[0].requests[key] = request
        else:
            groups.insert(len(groups) if inputs.uses_X else 0, RequestGroup(inputs, {key: request}))
    return groups
