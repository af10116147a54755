"""Naive float64 NumPy implementations of every metric, written from the definitions."""

import numpy as np

from tests.reference import centroid, external, label_free, neighbors, pairwise
from tests.reference.caching import cache_by_value

_BEST_FOR_SINGLETONS = {
    f"{name}_index"
    for name in (
        "davies_bouldin",
        "xie_beni",
        "hartigan",
        "wemmert_gancarski",
        "sd_scatter",
        "duda_hart",
        "g_plus",
    )
}


def compute_reference(name, first_input, y_pred, **options):
    """Return the score, or None if it is undefined. `first_input` is X or y_true, as the metric requires."""
    return _compute_cached(name, np.asarray(first_input), np.asarray(y_pred), options)


@cache_by_value
def _compute_cached(name, first_input, y_pred, options):
    function = next(
        getattr(module, name)
        for module in (centroid, pairwise, external, neighbors, label_free)
        if hasattr(module, name)
    )
    has_best_score = name in _BEST_FOR_SINGLETONS or options.get("per_sample")
    if has_best_score and len(np.unique(y_pred)) == len(y_pred):
        return None
    try:
        with np.errstate(all="raise", under="ignore"):
            return float(function(first_input, y_pred, **options))
    except (ArithmeticError, ValueError):
        return None
