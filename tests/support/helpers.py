"""Test inputs, metric calls, assertions, and lists of the registered metrics and their variants."""

import tracemalloc
import warnings

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from xp_cluster_metrics.backends.arrays import to_host
from xp_cluster_metrics.engine.requests import make_request

DEFAULT_N_CLUSTERS = 9
UNDEFINED_SENTINEL = -12345.0
DISTANCES = ["sqeuclidean", "cosine", "manhattan"]
_NON_DEFAULT_VALUES = {
    "per_sample": [True],
    "log": [True],
    "use_normalized": [True],
    "use_modified": [True],
    "average": ["cluster"],
    "metric": DISTANCES,
    "between": [2, 3, 4, 5, 6],
    "within": [2, 3, 4],
    "k": [3],
    "temperature": [None],
    "top": [2],
    "center": [True],
    "t": [0.01, 50.0],
    "shrinkage": [0.2, "auto"],
    "match": ["count"],
    "background": [1],
    "beta": [2.0],
    "average_method": ["geometric", "min", "max"],
}


def list_metric_names(*families):
    return [name for name, metric in xcm.METRICS.items() if not families or metric.family in families]


def list_variants(*families):
    """Return (name, options) for each metric's defaults, and for each non-default value of each option."""
    variants = []
    for name in list_metric_names(*families):
        overrides = [
            {key: value} for key in xcm.METRICS[name].options for value in _NON_DEFAULT_VALUES.get(key, [])
        ]
        variants += [(name, options) for options in [{}, *overrides]]
    return variants


def get_plan(name, **options):
    return make_request(xcm.METRICS[name], options).plan


def list_sync_free_metric_names(*families):
    return [name for name in list_metric_names(*families) if not get_plan(name).syncs]


def reads_statistic(name, statistic):
    return any(key.endswith(f".{statistic}") for key, _ in get_plan(name).statistics)


def make_blobs(n_samples=90, n_features=3, n_clusters=4, seed=0, separation=2.0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(n_samples) % n_clusters
    centers = separation * rng.normal(size=(n_clusters, n_features))
    return centers[labels] + rng.normal(size=(n_samples, n_features)), labels


def corrupt_labels(labels, n_classes=3, seed=1):
    rng = np.random.default_rng(seed)
    return np.where(
        rng.random(len(labels)) < 0.7, labels % n_classes, rng.integers(n_classes, size=len(labels))
    )


def select_first_input(name, X, y_true):
    return X if "X" in xcm.METRICS[name].inputs else y_true


def call_metric(name, first_input, y_pred, **options):
    if xcm.METRICS[name].family == "label_free":
        if options.keys() & {"n_clusters", "noise_label"}:  # only `evaluate` has labels for these options
            return xcm.evaluate(first_input, y_pred, metrics=name, **options)[name]
        return getattr(xcm, xcm.METRICS[name].name)(first_input, **options)
    inputs = (first_input, y_pred) if len(xcm.METRICS[name].inputs) == 2 else (y_pred,)
    if xcm.METRICS[name].needs_n_clusters and "contingency" not in options:
        options = {"n_clusters": DEFAULT_N_CLUSTERS} | options
    return getattr(xcm, xcm.METRICS[name].name)(*inputs, **options)


def compute_score_or_none(name, first_input, y_pred, **options):
    """Return the score as a float, or None if it is undefined. NaN, which marks invalid input, is kept."""
    try:
        score = float(to_host(call_metric(name, first_input, y_pred, force_finite=False, **options)))
    except xcm.UndefinedMetricError:
        return None
    if np.isnan(score):  # a sync-free call can't raise, but it applies `finite_value`
        score = float(
            to_host(call_metric(name, first_input, y_pred, finite_value=UNDEFINED_SENTINEL, **options))
        )
    return None if score == UNDEFINED_SENTINEL else score


def approx_score(expected, name, tolerance=1e-9):
    """Apply `tolerance` relatively, and also absolutely for external scores and those bounded by 1."""
    metric = xcm.METRICS[name]
    is_bounded = metric.family == "external" or metric.bounds[1] == 1
    return (
        expected if expected is None else pytest.approx(expected, rel=tolerance, abs=tolerance * is_bounded)
    )


def assert_matches_reference(name, first_input, y_pred, tolerance=1e-9, to_array=np.asarray, **options):
    expected = compute_reference(
        name, first_input.astype(np.float64) if first_input.ndim == 2 else first_input, y_pred, **options
    )
    assert compute_score_or_none(name, to_array(first_input), to_array(y_pred), **options) == approx_score(
        expected, name, tolerance
    ), (name, options)


def to_floats(scores):
    return {key: float(to_host(score)) for key, score in scores.items()}


def measure_peak_mib(function):
    """Return the peak traced memory of `function()`, after one warm-up call."""
    function()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def record_outcome(function, *arguments):
    """Return the score of `function(*arguments)` or its error, and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            outcome = float(function(*arguments))
        except ValueError as error:
            outcome = str(error)
    return outcome, [str(warning.message) for warning in caught]
