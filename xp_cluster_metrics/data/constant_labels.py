"""One cluster for all rows, which lets a metric of X alone use the statistics of labeled data."""

from typing import Any

import numpy as np

from ..backends import get_backend
from ..backends.arrays import Array, detach, get_library
from . import validation


def make_constant_labels(value: Any, batch_dims: Any) -> tuple[Array, Array]:
    """Return the argument X as an array, and the label 0 for each of its rows."""
    if batch_dims is None:
        X = validation.as_features(value)
    else:
        X, batch_dims = validation.as_real_array(value, "X"), validation.as_batch_dims(batch_dims)
        if X.ndim < batch_dims + 2:
            raise ValueError(
                f"X must have batch_dims={batch_dims} batch axes followed by (rows, features), got shape "
                f"{tuple(X.shape)}."
            )
    if get_library(X) == "dask":  # its row count may be unknown
        return X, np.zeros_like(X[..., 0], dtype=np.int64)
    backend = get_backend(detach(X))
    with backend.enter_compute_context():
        return X, backend.zeros(*X.shape[:-1], dtype=backend.int_dtype)
