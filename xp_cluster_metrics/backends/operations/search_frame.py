"""The coordinates in which a search computes approximate scores, and the bounds that the scores imply.

A row x becomes `clip((x - origin) * inverse_scale, -limit, limit)`, after normalization for the cosine
distance. Clipping never increases a Euclidean distance, so the bounds hold for any origin and scale. Both are
therefore estimated from a sample, with quantiles that ignore outliers.

The score of a pair is a lower bound, which includes the rounding error of the matrix product, on:

- for "sqeuclidean" and "cosine", the squared distance between the two rounded rows;
- for "inner_product", -2 times the product of the unrounded gallery row and the query, which is not centered
  but scaled to `QUERY_NORM`. A clipped gallery row has the score `-SCORE_LIMIT`.
"""

import math
from typing import Literal, NamedTuple

from ..arrays import Array, fits_float32, get_dtype_kind, get_sample_stride
from ..backend import Backend

SearchDistance = Literal["sqeuclidean", "cosine", "inner_product"]

QUERY_NORM = 2.0**10
SCORE_LIMIT = 2.0**120
COORDINATE_LIMIT = 2.0**40  # for float32 and float64; squared norms stay far below SCORE_LIMIT
UNDERFLOW_ERROR = 2.0**-40  # per coordinate; it covers underflow in float32 and float64 products
_TYPICAL_COORDINATE = 2.0**5  # float16 is normal from 2**-19 to 2**11 times this


class Points(NamedTuple):
    """Rows in their stored dtype."""

    values: Array
    factors: Array | None
    """If the rows are normalized: (N, 2). Multiplying by both in order gives a unit vector, without overflow.
    The second factor of a zero vector is 0."""

    def take(self, backend: Backend, indices: Array | slice) -> "Points":
        factors = None if self.factors is None else backend.take(self.factors, indices)
        return Points(backend.take(self.values, indices), factors)

    def load(self, backend: Backend) -> Array:
        """Return the rows in a float dtype: in `float_dtype` and normalized, if there are factors."""
        values = self.values if get_dtype_kind(self.values) == "f" else backend.astype(self.values)
        if self.factors is None:
            return values
        if backend.has_float64 and fits_float32(self.values):  # the product of the factors can't overflow
            return values * (self.factors[:, :1] * self.factors[:, 1:])
        return values * self.factors[:, :1] * self.factors[:, 1:]


class SearchFrame(NamedTuple):
    distance: SearchDistance
    origin: Array
    inverse_scale: Array
    """Shape (1,)."""


class Candidates(NamedTuple):
    """The gallery rows with the lowest scores, and the terms of the error bound."""

    indices: Array
    thresholds: Array
    """Per query, a lower bound on the score of every gallery row that is not in `indices`."""
    query_terms: Array
    """Per query, its norm in the frame. For "inner_product", the product of the origin and its unit
    vector."""
    relative_error: Array | float
    absolute_error: float
    """Rounding moved a row x of the frame by at most `relative_error * |x| + absolute_error`."""


def get_summation_error(backend: Backend, n_features: int) -> float:
    """Return twice the relative error bound of a norm or an inner product in `float_dtype`."""
    return (n_features + 8) * backend.eps


def get_smallest_normal(backend: Backend) -> float:
    return float(backend.xp.finfo(backend.float_dtype).smallest_normal)


def make_search_frame(backend: Backend, gallery: Points, distance: SearchDistance) -> SearchFrame:
    xp, row_count = backend.xp, gallery.values.shape[0]
    sample_slice = slice(0, row_count, get_sample_stride(row_count))
    sample = backend.astype(gallery.take(backend, sample_slice).load(backend))
    origin = xp.sort(sample, axis=0, stable=False)[sample.shape[0] // 2, :]
    radii = xp.sort(backend.compute_row_max_abs(sample - origin), stable=False)
    quantile = radii[sample.shape[0] * 7 // 8 :][:1]
    # Within these limits, a difference that overflows is clipped, and one that underflows is negligible.
    min_radius, max_radius = get_smallest_normal(backend) * 2.0**50, backend.max_float * 2.0**-50
    radius = backend.clip(xp.where(quantile == 0, radii[-1:], quantile), min_radius, max_radius)
    return SearchFrame(distance, origin, _TYPICAL_COORDINATE / radius)


def compute_bounds(backend: Backend, frame: SearchFrame, queries: Points, candidates: Candidates) -> Array:
    """Return, per query, a lower bound on the exact and the measured distance of every other gallery row."""
    xp, n_features, thresholds = backend.xp, queries.values.shape[1], candidates.thresholds
    summation_error = get_summation_error(backend, n_features)
    underflow_error = 2 * n_features * get_smallest_normal(backend)
    if frame.distance == "inner_product":
        assert queries.factors is not None
        centered = thresholds / (frame.inverse_scale * (2 * QUERY_NORM))
        errors = (xp.abs(centered) + xp.sum(xp.abs(frame.origin))) * (4 * summation_error)
        bounds = (centered - candidates.query_terms - errors) / backend.replace_zeros_with_one(
            queries.factors[:, 1]
        )
        bounds = bounds / queries.factors[:, 0] - underflow_error
        is_bounded = (thresholds > -SCORE_LIMIT / 2) & xp.isfinite(bounds)
        return xp.where(queries.factors[:, 1] == 0, 0.0, xp.where(is_bounded, bounds, -xp.inf))
    # By the triangle inequality, a gallery row at distance d from the query q has a norm of at most |q| + d.
    # So sqrt(threshold) <= d + relative_error * (2 |q| + d) + 2 absolute_error.
    relative_error = candidates.relative_error + 2 * summation_error
    roots = xp.sqrt(backend.clip(thresholds, 0.0, math.inf)) - 2 * candidates.absolute_error
    roots = (roots - candidates.query_terms * (2 * relative_error)) / (
        frame.inverse_scale * (1 + relative_error)
    )
    if frame.distance == "cosine":  # normalization rounds both unit vectors
        roots = (roots - 2 * summation_error) * math.sqrt(0.5)
    return backend.clip(roots * xp.abs(roots) - underflow_error, 0.0, backend.max_float)
