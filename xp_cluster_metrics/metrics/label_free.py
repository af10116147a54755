"""Metrics of X alone, which show a collapse of an embedding that the clustering scores reward."""

import math
from numbers import Real
from typing import Unpack

from ..backends.arrays import FLOAT64_EPS, Array, detach
from ..data.validation import validate_choice
from ..declaration import get_context, metric
from ..options import Features, LabelFreeOptions, UniformityOptions
from ..statistics.pairwise.potential import log_mean_potential
from ..statistics.scatter.spectrum import singular_values
from .centroid import NO_SPREAD


def _validate_center(center: bool) -> None:
    validate_choice(center, "center", (False, True))


def _validate_t(t: float) -> None:
    if isinstance(t, bool) or not isinstance(t, Real):
        raise TypeError(f"t must be a number, got {t!r}.")
    if not 0 < t < math.inf:
        raise ValueError(f"t must be positive and finite, got {t!r}.")


@metric(
    "label_free",
    "RankMe",
    better="higher",
    needs=[singular_values],
    bounds=(1, math.inf),
    fallback=0.0,
    check=_validate_center,
)
def effective_rank(X: Features, *, center: bool = False, **options: Unpack[LabelFreeOptions]) -> Array:
    """The number of dimensions that the rows use, as a real number.

    exp(-sum of p * ln p), where p is each singular value of X divided by the sum of all of them.

    Higher is better. The range is [1, inf). It is undefined when X is all zeros, or with `center` when all
    rows are equal; the fallback is 0. It never exceeds the rank of X.

    Args:
        X: the data, of shape (N, D).
        center: if True, the mean row is subtracted first.

    Source: Roy and Vetterli (2007), "The effective rank: a measure of effective dimensionality"; Garrido et
    al. (2023), "RankMe", without the 1e-7 that they add to p.

    >>> round(float(effective_rank([[1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0]])), 3)
    2.0
    """
    context = get_context(X)
    xp, values = context.xp, singular_values(context, bool(center))
    # Smaller values are rounding errors, whose singular vectors would add noise to the gradient.
    values = xp.where(values > 8 * FLOAT64_EPS * xp.max(detach(values)), values, 0.0)
    fractions = context.divide(values, xp.sum(values), NO_SPREAD if center else "X is all zeros")
    return xp.exp(-xp.sum(fractions * xp.log(context.backend.replace_zeros_with_one(fractions))))


@metric(
    "label_free",
    better="lower",
    needs=[log_mean_potential],
    bounds=(-math.inf, 0),
    fallback=0.0,
    check=_validate_t,
)
def uniformity(X: Features, *, t: float = 2.0, **options: Unpack[UniformityOptions]) -> Array:
    """How evenly the directions of the rows cover the unit sphere.

    ln of the mean, over pairs of rows, of exp(-t * squared distance) between the rows scaled to unit length.

    Lower is better. The range is (-inf, 0]. It is undefined for a single row; the fallback is 0. Rows of one
    direction score 0, and random directions in many dimensions about -2 * t. A row of zeros is an error.

    Args:
        X: the data, of shape (N, D).
        t: a positive number. The larger it is, the more the closest pairs dominate.

    Source: Wang and Isola (2020), "Understanding contrastive representation learning through alignment and
    uniformity on the hypersphere".

    >>> round(float(uniformity([[3, 0], [0, 5]])), 3)
    -4.0
    """
    context = get_context(X)
    log_mean, pair_weight = log_mean_potential(context, float(t))
    context.require(context.backend.full((), pair_weight) > 0, "there is only one row")
    return log_mean
