"""Scores one clustering by several metrics."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Unpack, cast

from .backends.arrays import Array
from .engine.replay import score_requests_with_replay
from .engine.requests import is_positional_pair, make_positional_pair_error, make_requests
from .options import EvaluateOptions, Features, Labels, MetricChoice
from .registry import METRICS


def reject_positional_pair[F: Callable[..., Any]](function: F) -> F:
    """Make a function of `(X, y_pred, y_true, *, metrics)` reject `(X, y_pred)` if no metric reads X."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_positional_pair(args, kwargs) and (metrics := kwargs.get("metrics")) is not None:
            kwargs["metrics"] = metrics if isinstance(metrics, (str, Mapping)) else list(metrics)
            names = [metrics] if isinstance(metrics, str) else kwargs["metrics"]
            if names and not any("X" in METRICS[name].inputs for name in names):
                raise make_positional_pair_error()
        return function(*args, **kwargs)

    return cast(F, wrapper)


@reject_positional_pair
def evaluate(
    X: Features = None,
    y_pred: Labels = None,
    y_true: Labels = None,
    *,
    metrics: MetricChoice,
    **options: Unpack[EvaluateOptions],
) -> dict[str, Array]:
    """Score one clustering by several metrics, sharing the work that they have in common.

    Args:
        X: the data, of shape (N, D), if any metric needs it. Without it, pass the labels by keyword.
        y_pred: each row's cluster.
        y_true: each row's class. The retrieval metrics score it if it is given, and otherwise `y_pred`.
        metrics: names or aliases in any case, or a dict from them to options for that metric alone.
        **options: given to every metric that takes them. `noise_label` and `ignore_index` drop the same
            rows for all.

    Returns:
        The scores, under the keys given.
    """
    return score_requests_with_replay(make_requests(metrics, options), X, y_pred, y_true)
