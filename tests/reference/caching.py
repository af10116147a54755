"""Memoization, so that a reference value is computed once for all backends."""

import hashlib
import pickle
from functools import wraps


def cache_by_value(function):
    """Cache results by a digest of the arguments, which may be arrays. Callers must not modify a result."""
    results = {}

    @wraps(function)
    def call_cached(*args, **kwargs):
        key = hashlib.sha256(pickle.dumps((args, kwargs))).digest()
        if key not in results:
            results[key] = function(*args, **kwargs)
        return results[key]

    return call_cached
