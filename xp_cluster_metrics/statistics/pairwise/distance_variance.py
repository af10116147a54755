"""The sum of squared deviations of the pairwise distances, from which their variance follows."""

from operator import add
from typing import NamedTuple

from ...backends.arrays import Array
from ...data.data import Partition
from ..context import Context
from ..statistic import statistic
from . import gradient, precomputed
from .sample_weights import sample_weights
from .sweep import Reducer, sweep
from .tiles import Block, Tile, Tiles


class DistanceDeviations(NamedTuple):
    shift: float
    """An estimate of the mean distance, which is subtracted to avoid cancellation."""
    sum_squares: Array
    """The sum of `(distance - shift) ** 2` over ordered pairs of rows, weighted as in `pairs_within`."""


class DeviationReducer(Reducer):
    """Sums `(distance - shift) ** 2` over ordered pairs, including each row paired with itself."""

    allows_float32 = False

    def __init__(self, context: Context, tiles: Tiles, distance: str, can_skip_tiles: bool) -> None:
        super().__init__(context, tiles, distance, can_skip_tiles)
        partition, distance_function = tiles.sorted_partition, tiles.distance_function
        sample_indices = self.backend.arange(0, partition.n_rows, max(1, partition.n_rows // 32))
        sample = distance_function.load_points(partition.select_rows(sample_indices))
        pair_count = max(1, sample.shape[0] * (sample.shape[0] - 1))
        self.shift = (
            float(self.xp.sum(distance_function.compute_tile(sample, sample, is_diagonal=True))) / pair_count
        )
        self.sum_squares = self.backend.zeros()
        self.total_weight = float(self.xp.sum(partition.compute_cluster_weights()))

    def reduce_tile(self, tile: Tile) -> Array:
        squared_deviations = self.backend.astype(tile.distances) - self.shift
        squared_deviations *= squared_deviations
        if tile.a.weights is None:
            return self.xp.sum(squared_deviations) / self.total_weight
        return self.xp.sum((squared_deviations @ tile.b.weights) * (tile.a.weights / self.total_weight))

    def accumulate(self, a: Block, b: Block, result: Array) -> None:
        self.sum_squares = self.sum_squares + (result if a is b else 2 * result)


def _sum_precomputed_deviations(partition: Partition, shift: float, total_weight: float) -> Array:
    """Return `DeviationReducer.sum_squares` of a precomputed matrix, using differentiable operations."""
    backend = partition.backend

    def reduce_chunk(chunk: Partition) -> Array:
        squared_deviations = (precomputed.gather_distances(chunk, partition) - shift) ** 2
        row_weighted = chunk.apply_weights(squared_deviations / total_weight)
        return backend.xp.sum(partition.apply_weights(row_weighted.T))

    indexed_partition = partition.select_rows(backend.arange(partition.n_rows))
    return indexed_partition.reduce_chunks(reduce_chunk, add, partition.n_features)


@statistic(sweep, sample_weights, needs_gather=True, reducer=DeviationReducer)
def distance_deviations(context: Context, distance: str) -> DistanceDeviations:
    xp = context.xp
    reducer = sweep(context, distance)[DeviationReducer]
    weights = sample_weights(context).weights
    shift, sum_squares, total_weight = reducer.shift, reducer.sum_squares, reducer.total_weight
    if context.backend.is_differentiable and distance == "precomputed":
        sum_squares = _sum_precomputed_deviations(context.data.gather_rows(), shift, total_weight)
    elif context.backend.is_differentiable:
        sum_squares = gradient.attach_deviations_vjp(context, reducer.tiles, shift, total_weight, sum_squares)
    self_pair_weight = xp.sum(weights / total_weight * xp.where(weights < 1, weights, 1.0))
    return DistanceDeviations(shift, sum_squares - self_pair_weight * shift**2)
