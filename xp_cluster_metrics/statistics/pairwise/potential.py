"""The mean Gaussian potential exp(-t * squared distance) between rows of unit length, in log space."""

import math
from operator import or_
from typing import NamedTuple

from ...backends import Backend
from ...backends.arrays import Array
from ...backends.operations.exponential_sums import sum_exponentials
from ...data.data import Data
from ..context import Context
from ..statistic import statistic
from .distance_function import distance_setup, has_zero_rows
from .gradient import attach_distances_vjp
from .tiles import Block, Tile, Tiles

_MIN_FLOAT32_T = 2.0**-20  # with a smaller t, an exponent could underflow
_MAX_FLOAT32_GRADIENT_T = 16.0  # the gradient's relative error is t times the distances' absolute error


class LogMean(NamedTuple):
    """The logarithm of a weighted mean, and the total weight. The logarithm is 0 if that weight is 0."""

    value: Array
    weight: float


class WeightedValues(NamedTuple):
    values: Array
    """Infinite for the entries of weight 0."""
    weights: Array | None
    """None if every finite entry has weight 1."""
    total_weight: float


def _compute_log_mean_exp(backend: Backend, weighted: WeightedValues, t: float) -> LogMean:
    """Return ln of the weighted mean of exp(-t * value), to a small relative error."""
    values, weights, total_weight = weighted
    if not total_weight:
        return LogMean(0.0, 0.0)
    minimum = backend.xp.min(values)

    def compute_mean(uses_expm1: bool) -> float:
        return float(sum_exponentials(backend, values, weights, minimum, t, uses_expm1)) / total_weight

    mean = compute_mean(uses_expm1=False)
    # The logarithm of a mean near 1, as in a collapsed embedding, would have few correct digits.
    log_mean = math.log(mean) if mean < 0.75 else math.log1p(compute_mean(uses_expm1=True))
    return LogMean(log_mean - t * float(minimum), total_weight)


def _compute_weighted_distances(tile: Tile, weight_scale: float) -> WeightedValues:
    """Return the tile's distances, with the weight of each ordered pair in units of `weight_scale ** 2`.

    A row of weight w is w copies, which form w * (w - 1) pairs among themselves.
    """
    backend, xp, a, b = tile.backend, tile.backend.xp, tile.a, tile.b
    if a.weights is None or b.weights is None:
        if not tile.is_diagonal:
            return WeightedValues(tile.distances, None, a.n_rows * b.n_rows)
        distances = backend.fill_diagonal(backend.copy(tile.distances), math.inf)
        return WeightedValues(distances, None, a.n_rows * (a.n_rows - 1))
    partner_weights = b.weights
    if tile.is_diagonal:
        is_same_row = backend.eye(a.n_rows) > 0
        partner_weights = xp.where(is_same_row, backend.clip(b.weights - 1, 0.0, math.inf), b.weights)
    weights = (a.weights / weight_scale)[:, None] * (partner_weights / weight_scale)
    distances = xp.where(weights > 0, backend.astype(tile.distances), math.inf)
    return WeightedValues(distances, weights, float(xp.sum(weights)))


def _validate_nonzero_rows(data: Data) -> None:
    if data.n_rows and bool(data.reduce(has_zero_rows, or_)):
        raise ValueError(
            "X has a row of zeros, which uniformity can't scale to unit length. Drop that row, or set its "
            "sample_weight to 0."
        )


@statistic(distance_setup, needs_gather=True, validate_rows=_validate_nonzero_rows)
def log_mean_potential(context: Context, t: float) -> LogMean:
    """Return ln of the mean potential over the pairs of rows, from one sweep over the upper triangle."""
    setup, partition = distance_setup(context, "cosine"), context.data.gather_rows()
    is_differentiable = context.backend.is_differentiable
    max_float32_t = _MAX_FLOAT32_GRADIENT_T if is_differentiable else 1 / _MIN_FLOAT32_T
    allow_float32 = _MIN_FLOAT32_T <= t <= max_float32_t
    distance_function = setup.make_distance_function(partition, allow_float32=allow_float32)
    tiles = Tiles(distance_function._replace(distance="sqeuclidean", recenters_groups=True))
    backend, xp, weights = tiles.backend, tiles.backend.xp, distance_function.partition.weights
    weight_scale = 1.0 if weights is None else float(xp.max(weights))
    tile_means: list[LogMean] = []

    def reduce_tile(tile: Tile) -> LogMean:
        return _compute_log_mean_exp(backend, _compute_weighted_distances(tile, weight_scale), t)

    def accumulate(a: Block, b: Block, mean: LogMean) -> None:
        if mean.weight:
            tile_means.append(mean if a is b else mean._replace(weight=2 * mean.weight))

    # During training, BLAS threads would compete with the model's threads for the cores.
    with backend.limit_blas_threads(is_differentiable):
        tiles.sweep(tiles.iterate_pairs, reduce_tile, accumulate, context.progress)
    tile_values = backend.asarray([-mean.value for mean in tile_means], backend.float_dtype)
    tile_weights = backend.asarray([mean.weight for mean in tile_means], backend.float_dtype)
    pair_weight = sum(mean.weight for mean in tile_means)
    log_mean, _ = _compute_log_mean_exp(backend, WeightedValues(tile_values, tile_weights, pair_weight), 1.0)
    if not is_differentiable:
        return LogMean(context.backend.full((), log_mean), pair_weight)

    def compute_grad_distances(tile: Tile) -> Array:
        distances, weights, _ = _compute_weighted_distances(tile, weight_scale)
        potentials = xp.exp(backend.astype(distances) * -t - log_mean)
        return (potentials if weights is None else potentials * weights) * (-2 * t / (pair_weight or 1.0))

    output = backend.full((), log_mean)
    normalized = setup.normalize_partition(partition)
    return LogMean(attach_distances_vjp(normalized, tiles, output, compute_grad_distances), pair_weight)
