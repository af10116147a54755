"""The `centroids` option: validation of its shape and values, and the centroid index of each label."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..backends import Backend, get_backend
from ..backends.arrays import Array, HostArray, detach, fits_float32, get_library, is_sparse, to_host
from ..backends.operations.codebook import are_centroids_finite
from . import validation


class Codebook(NamedTuple):
    """The centroids that the caller passed, on the compute backend."""

    centroids: Array
    """Of float32 or `float_dtype`. The shape is (K, D), or (items, K, D) if each batch item has its own."""
    assigns_nearest: bool
    """Whether each row belongs to its nearest centroid. The cluster codes are then placeholders."""
    has_noise_label: bool


def as_centroid_array(value: Any) -> Array:
    """Return `centroids` as a dense, real array that is held in memory."""
    centroids = validation.as_real_array(value, "centroids")
    if is_sparse(centroids):
        return centroids.toarray()
    return to_host(centroids) if get_library(centroids) == "dask" else centroids


def validate_centroids(value: Any, X: Array, n_clusters: Any, allows_item_axis: bool) -> Array:
    """Return `centroids` as an array. Raise unless its shape agrees with `X` and `n_clusters`."""
    centroids = as_centroid_array(value)
    shape = tuple(centroids.shape)
    if len(shape) not in (2, 2 + allows_item_axis) or shape[-1] != X.shape[1] or shape[-2] == 0:
        raise ValueError(
            f"centroids must have shape (K, {X.shape[1]}), with K >= 1 and the columns of X, got {shape}."
        )
    if n_clusters is not None and n_clusters != shape[-2]:
        raise ValueError(
            f"centroids has {shape[-2]} rows, but n_clusters, or the column count of Soft, is {n_clusters}."
        )
    if is_sparse(X) and get_backend(centroids).is_differentiable:
        raise TypeError("A gradient for centroids needs dense X. Pass X.toarray(), or detach centroids.")
    return centroids


def make_codebook(backend: Backend, centroids: Array, assigns_nearest: bool, noise_label: Any) -> Codebook:
    """Return the codebook on `backend`. Raise ValueError for NaN or infinity if `backend.can_sync`."""
    dtype = backend.xp.float32 if fits_float32(centroids) else backend.float_dtype
    # A view of a `torch.nn.Parameter` is a plain tensor, which `asarray` doesn't copy.
    centroids = backend.asarray(centroids[...] if backend.is_differentiable else detach(centroids), dtype)
    if backend.can_sync and not bool(backend.xp.all(are_centroids_finite(backend, centroids))):
        raise ValueError("centroids contains NaN or infinity.")
    return Codebook(centroids, assigns_nearest, noise_label is not None)


def convert_to_centroid_indices(distinct_labels: HostArray, centroid_count: int) -> HostArray:
    """Return the labels as integers. Those outside [0, centroid_count), of dropped rows only, become 0."""
    if distinct_labels.dtype.kind not in "fiub":
        distinct_labels = np.array([x if isinstance(x, Real) else 0 for x in distinct_labels], float)
    is_in_range = (distinct_labels >= 0) & (distinct_labels < centroid_count)
    return np.where(is_in_range, distinct_labels, 0).astype(np.int64)
