"""The types, defaults and help text of the arguments that metrics share."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict, get_args

from .registry import Family, Metric

type Features = Any
"""An (N, D) array of any library, a nested list, a data frame or a SciPy sparse matrix."""
type Labels = Any
"""An (N,) array of any library, a list or a series, of integers, booleans, strings or categories; or
`Soft` assignments."""
type MetricChoice = str | Iterable[str] | Mapping[str, Mapping[str, Any] | None]
Distance = Literal["euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", "l2", "l1", "cityblock"]
NeighborDistance = Literal[Distance, "inner_product"]
Average = Literal["sample", "cluster"]
QueryAverage = Literal[Average, None]
type Reference = tuple[Features, Labels] | tuple[Features, Labels, Labels]
AverageMethod = Literal["arithmetic", "geometric", "min", "max"]

DISTANCE_SPELLINGS = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}


class DataOptions(TypedDict, total=False):
    n_clusters: int | None
    noise_label: Any
    sample_weight: Any
    batch_dims: int | None


class UndefinedOptions(TypedDict, total=False):
    force_finite: bool
    finite_value: float | None


class Options(DataOptions, UndefinedOptions, total=False):
    pass


class PairwiseOptions(Options, total=False):
    progress: bool


class LabelFreeOptions(UndefinedOptions, total=False):
    sample_weight: Any
    batch_dims: int | None


class UniformityOptions(LabelFreeOptions, total=False):
    progress: bool


class SearchOptions(TypedDict, total=False):
    reference: Reference | None
    groups: Labels


class NeighborOptions(PairwiseOptions, SearchOptions, total=False):
    pass


class LabelOptions(Options, total=False):
    contingency: Any
    n_classes: int | None
    ignore_index: Any


class MetricOptions(UndefinedOptions, total=False):
    """Every option that doesn't describe the data."""

    average: QueryAverage
    average_method: AverageMethod
    background: Any
    beta: float
    between: Literal[1, 2, 3, 4, 5, 6]
    center: bool
    centroids: Any
    drop_degenerate: bool
    k: int | None
    log: bool
    match: Literal["iou", "count"]
    metric: NeighborDistance
    n_features: int | None
    per_sample: bool
    random_state: Any
    sample_size: int | None
    shrinkage: float | Literal["auto"] | None
    t: float
    temperature: float | None
    top: int
    use_modified: bool
    use_normalized: bool
    within: Literal[1, 2, 3, 4]


class CompareOptions(MetricOptions, LabelOptions, SearchOptions, total=False):
    pass


class EvaluateOptions(CompareOptions, PairwiseOptions, total=False):
    pass


class AccumulatorOptions(MetricOptions, total=False):
    reference: Reference | None
    progress: bool


_COMMON_DEFAULTS = {
    "n_clusters": None,
    "noise_label": None,
    "sample_weight": None,
    "batch_dims": None,
    "force_finite": True,
    "finite_value": None,
}
SHARED_DEFAULTS: dict[Family, dict[str, Any]] = {
    "centroid": _COMMON_DEFAULTS,
    "pairwise": {**_COMMON_DEFAULTS, "progress": False},
    "label_free": {**_COMMON_DEFAULTS, "progress": False},
    "neighbour": {**_COMMON_DEFAULTS, "progress": False, "reference": None, "groups": None},
    "external": {"contingency": None, "n_classes": None, "ignore_index": None, **_COMMON_DEFAULTS},
}

CLASS_DEFAULTS = {"n_classes": None, "ignore_index": None}
"""The options that describe `y_true`. Every metric takes them in an interface that has a `y_true`."""

RETURNS_ARRAY = (
    "A 0-d array in the library and on the device of the data; with `batch_dims`, one entry per item."
)
_HELP = {
    "contingency": "a (classes, clusters) table of counts, dense or sparse, in place of the labels.",
    "n_classes": "like `n_clusters`, for `y_true`.",
    "n_clusters": "declares that the labels lie in [0, n_clusters). Most metrics then run without a host\n"
    "        sync and can be traced. Without a sync, invalid input gives NaN.",
    "ignore_index": "the rows with this true label are excluded. If that is all of them, the score is NaN.",
    "batch_dims": "for multidimensional labels, the number of leading axes that index batch items. Each\n"
    "        item gets a score, and the other axes are pooled. `X` has the labels' shape and then D.",
    "noise_label": "the rows with this predicted label are excluded.",
    "sample_weight": "a weight for each row, where w counts as w copies of the row. The neighbor\n"
    "        metrics reject it.",
    "force_finite": "if True, the default, an undefined score warns and returns the fallback. If False, it\n"
    "        raises `UndefinedMetricError`.",
    "finite_value": "a value to return in place of the fallback, with no warning.",
    "reference": "(X_reference, labels_reference), such as a gallery or a training set. Neighbors are then\n"
    "        searched among its rows instead of the other rows of `X`. With `groups`, it has a third\n"
    '        element, groups_reference. With metric="precomputed", X_reference is None and `X` holds the\n'
    "        (queries, reference) distances, of any sign.",
    "groups": "an id per row, such as a camera or a sample id. A candidate that has both the label and the\n"
    "        group of a query is excluded from its ranking.",
    "progress": "True shows a progress bar, which needs the `progress` extra.",
}


_LABEL_FREE_HELP = _HELP | {
    "batch_dims": "the number of leading axes of `X` that index batch items. Each item gets a score, and\n"
    "        the other axes before the last are pooled.",
}


def list_function_options(metric: Metric) -> list[str]:
    """Return the shared options of the metric's function. One of X alone takes none that describe labels."""
    if metric.family != "label_free":
        return list(SHARED_DEFAULTS[metric.family])
    (options_type,) = get_args(metric.formula.__annotations__["options"])
    return [name for name in SHARED_DEFAULTS[metric.family] if name in options_type.__optional_keys__]


def format_shared_help(metric: Metric) -> str:
    descriptions = _LABEL_FREE_HELP if metric.family == "label_free" else _HELP
    lines = [f"    {name}: {descriptions[name]}" for name in list_function_options(metric)]
    if metric.family == "label_free":
        lines += [
            "",
            "`evaluate` also takes labels, with their `n_clusters`, `noise_label` and `ignore_index`.",
        ]
    return "\n".join(["Shared options:", *lines, "", "Returns:", f"    {RETURNS_ARRAY}"])
