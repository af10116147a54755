"""Selection of the best candidate clustering from its scores: the coverage rule and the elbow rule."""

import math
from typing import Any, NamedTuple

from ..registry import Metric
from .requests import Request

_MIN_ELBOW_GAIN_RATIO = 2.0
"""On k-means of noise in 1 to 128 dimensions, the ratio of MSEI stays below 1.75. It exceeds 2 for 99% of the
elbows at a planted K, with centroids at least 5 standard deviations apart."""


class CandidateScore(NamedTuple):
    value: float
    cause: str | None
    """Why the score is undefined, or None if it is defined."""
    rank_key: float
    """The value by which candidates are ranked: higher is better, and NaN excludes the candidate."""
    coverage: float


class Selection(NamedTuple):
    best: Any
    """The name of the best candidate, or None."""
    excluded: tuple[Any, ...]
    """The names of the candidates whose coverage is too low."""
    is_elbow: bool = False
    is_weak_elbow: bool = False


def _find_elbow(curve: dict[int, float]) -> int | None:
    """Return the K whose rank key is highest above the chord from the smallest K to the largest, if any."""
    min_k, *interior_ks, max_k = sorted(curve)
    slope = (curve[max_k] - curve[min_k]) / (max_k - min_k)
    heights = {k: curve[k] - curve[min_k] - slope * (k - min_k) for k in interior_ks}
    elbow_k = max(heights, key=heights.__getitem__)
    return elbow_k if heights[elbow_k] > 0 else None


def _convert_to_log_scale(metric: Metric, curve: dict[int, float]) -> dict[int, float]:
    """Return minus the logarithm of each distance to the best possible score, for a bounded metric of X.

    Without cluster structure, that distance is a power of K, so the result is linear in ln K.
    """
    max_rank_key = metric.bounds[1] if metric.better == "higher" else -metric.bounds[0]
    if "X" not in metric.inputs or math.isinf(max_rank_key):
        return curve
    return {k: -math.log(max_rank_key - x) if x < max_rank_key else math.inf for k, x in curve.items()}


def _is_weak_elbow(curve: dict[int, float], elbow_k: int) -> bool:
    """Return whether the gain per ln K into `elbow_k` is too small relative to a later gain."""
    gains = {k: (x - curve[elbow_k]) / math.log(k / elbow_k) for k, x in curve.items() if k != elbow_k}
    previous_gain = gains[max(k for k in gains if k < elbow_k)]
    # A perfect score at a larger K, as with one cluster per sample, has an infinite gain and is ignored.
    later_gains = [gain for k, gain in gains.items() if k > elbow_k and math.isfinite(gain)]
    return previous_gain <= _MIN_ELBOW_GAIN_RATIO * max([0.0, *later_gains])


def select_best_candidate(
    request: Request, scores: dict[Any, CandidateScore], cluster_counts: dict[Any, int], min_coverage: float
) -> Selection:
    metric, max_coverage = request.metric, max(score.coverage for score in scores.values())
    penalizes_noise = metric.noise_label is not None
    threshold = 0 if penalizes_noise else min_coverage * max_coverage * (1 - 1e-12)
    excluded = tuple(name for name, score in scores.items() if score.coverage < threshold)
    rank_keys = {
        name: score.rank_key
        for name, score in scores.items()
        if name not in excluded and not math.isnan(score.rank_key)
    }
    if not rank_keys:
        return Selection(None, excluded)
    ranking = sorted(rank_keys, key=lambda name: (-rank_keys[name], cluster_counts[name]))
    best_by_k = {cluster_counts[name]: name for name in reversed(ranking)}
    curve = {k: rank_keys[name] for k, name in best_by_k.items()}
    uses_elbow_rule = metric.is_monotone(**request.metric_options) and len(curve) >= 3
    if not uses_elbow_rule or (elbow_k := _find_elbow(curve)) is None:
        return Selection(ranking[0], excluded)
    is_weak = _is_weak_elbow(_convert_to_log_scale(metric, curve), elbow_k)
    return Selection(best_by_k[elbow_k], excluded, is_elbow=True, is_weak_elbow=is_weak)
