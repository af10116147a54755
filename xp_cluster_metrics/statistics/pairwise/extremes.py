"""The smallest distance between clusters, and the largest distance within a cluster."""

import math
from collections.abc import Iterable

from ...backends.arrays import Array, split_into_slices
from ...data.data import Partition
from ..context import Context
from ..statistic import statistic
from .distance_function import DistanceFunction, distance_setup
from .distance_summary import distance_summary, has_summary_kernel
from .sweep import Reducer, sweep
from .tiles import Block, Tile, Tiles

# A tile is skipped only if its lower bound exceeds the current minimum by this fraction. That is more than a
# tile's rounding error, so skipping never changes the result.
_SKIP_MARGIN = 1e-4


class FarthestReducer(Reducer):
    """Tracks each row's extreme distance. Tiles have rounding errors, so the extreme pair is recomputed."""

    needs_only_summary = needs_extremes = True
    needs_between_tiles = False

    def __init__(self, context: Context, tiles: Tiles, distance: str, can_skip_tiles: bool) -> None:
        super().__init__(context, tiles, distance, can_skip_tiles)
        self.row_maxima: dict[int, Array] = {}
        """Keyed by `Block.first_row`. `ClosestReducer` negates its distances, so it maximizes too."""

    def reduce_tile(self, tile: Tile) -> Array | None:
        return tile.compute_max_within() if tile.has_same_clusters else None

    def accumulate(self, a: Block, b: Block, result: Array | None) -> None:
        if result is not None:
            maxima, previous = self.backend.astype(result), self.row_maxima.get(a.first_row)
            self.row_maxima[a.first_row] = maxima if previous is None else self.xp.maximum(previous, maxima)

    @staticmethod
    def is_applicable(context: Context, distance: str) -> bool:
        """The kernel computes every distance, so it is used only if the plan needs those between clusters."""
        reducers = context.plan.get_traits("reducer", distance).values()
        is_kernel_needed = any(x.needs_between_tiles and x.needs_only_summary for x in reducers)
        return not (is_kernel_needed and has_summary_kernel(context, distance))

    def find_extreme_row(self) -> int | None:
        """Return the sorted index of one row of the extreme pair, or None if there is no pair."""
        xp = self.xp
        if not self.row_maxima:
            return None
        block_maxima = xp.stack([xp.max(maxima) for maxima in self.row_maxima.values()])
        first_row = list(self.row_maxima)[int(xp.argmax(block_maxima))]
        return first_row + int(xp.argmax(self.row_maxima[first_row]))


class ClosestReducer(FarthestReducer):
    needs_between_tiles = True

    def __init__(self, context: Context, tiles: Tiles, distance: str, can_skip_tiles: bool) -> None:
        super().__init__(context, tiles, distance, can_skip_tiles)
        backend = self.backend
        self.min_distance = math.inf
        self.should_skip_tiles = (
            can_skip_tiles
            and len(tiles.blocks) > 2
            and not backend.is_accelerator  # the host sync for a lower bound would cost more than the tile
            and tiles.distance_function.distance != "precomputed"
        )
        blocks = tiles.blocks if self.should_skip_tiles else []
        self.centers = {
            block.first_row: backend.astype(backend.select_origin(block.points)) for block in blocks
        }

    def _compute_lower_bound(self, a: Block, b: Block) -> float:
        """Return a lower bound on a tile's distances, from projections onto the line between the centers."""
        backend, xp, origin = self.backend, self.xp, self.centers[a.first_row]
        axis = self.centers[b.first_row] - origin
        if (axis_norm := float(backend.compute_squared_norms(axis)) ** 0.5) == 0:
            return 0.0
        a_projections = backend.subtract_origin(a.points, origin) @ (axis / axis_norm)
        b_projections = backend.subtract_origin(b.points, origin) @ (axis / axis_norm)
        bound = max(0.0, float(xp.min(b_projections) - xp.max(a_projections)))
        distance = self.tiles.distance_function.distance
        return {"sqeuclidean": bound**2, "cosine": bound**2 / 2}.get(distance, bound)

    def _exceeds_minimum(self, tile: Tile) -> bool:
        """Return True if no distance in `tile` can be below `min_distance`."""
        if self.min_distance == 0:
            return True
        return self._compute_lower_bound(tile.a, tile.b) > self.min_distance * (1 + _SKIP_MARGIN)

    def reduce_tile(self, tile: Tile) -> Array | None:
        if tile.has_same_clusters:
            return -tile.compute_min_between() if tile.a.n_clusters > 1 else None
        if self.should_skip_tiles and self._exceeds_minimum(tile):
            return None
        return -tile.compute_min_between()

    def accumulate(self, a: Block, b: Block, result: Array | None) -> None:
        super().accumulate(a, b, result)
        if self.should_skip_tiles and result is not None:
            self.min_distance = min(self.min_distance, -float(self.xp.max(result)))


def _find_partner(
    distance_function: DistanceFunction,
    partition: Partition,
    point_chunks: Iterable[Array],
    row_index: int,
    is_closest: bool,
) -> int:
    """Return the index of the other row of the extreme pair. `point_chunks` hold the rows of `partition`."""
    backend, xp = partition.backend, partition.backend.xp
    # On an accelerator, differences avoid the host sync of a matrix product's precision check.
    float64_function = distance_function._replace(use_float32=False, use_differences=backend.is_accelerator)
    point = distance_function.load_points(partition.select_rows(slice(row_index, row_index + 1)))
    distances = xp.concat(
        [backend.astype(float64_function.compute_tile(point, x)[0, :]) for x in point_chunks]
    )
    is_same_cluster = partition.codes == partition.codes[row_index]
    if is_closest:
        return int(xp.argmax(xp.where(is_same_cluster, -math.inf, -distances)))
    return int(xp.argmax(xp.where(is_same_cluster, distances, -1.0)))


def _find_extreme_pair(context: Context, distance: str, is_closest: bool) -> tuple[int, int] | None:
    """Return the indices of the closest or the farthest pair among the scored rows, if there is one."""
    reducer_class = ClosestReducer if is_closest else FarthestReducer
    if reducer_class.is_applicable(context, distance):
        reducer = sweep(context, distance)[reducer_class]
        if (row_index := reducer.find_extreme_row()) is None:
            return None
        tiles, chunks = reducer.tiles, (block.points for block in reducer.tiles.blocks)
        partner = _find_partner(
            tiles.distance_function, tiles.sorted_partition, chunks, row_index, is_closest
        )
        return int(tiles.sort_order[row_index]), int(tiles.sort_order[partner])
    if is_closest and context.data.n_clusters < 2:
        return None
    summary, xp = distance_summary(context, distance), context.xp
    row_index = int(xp.argmin(summary.closest) if is_closest else xp.argmax(summary.farthest))
    function = distance_setup(context, distance).make_distance_function(context.data.gather_rows())
    partition = function.partition
    row_slices = split_into_slices(partition.n_rows, function.backend.get_chunk_size(partition.n_features))
    chunks = (function.load_points(partition.select_rows(row_slice)) for row_slice in row_slices)
    return row_index, _find_partner(function, partition, chunks, row_index, is_closest)


def _compute_extreme_distance(context: Context, distance: str, is_closest: bool) -> Array:
    """Return the extreme pair's distance, differentiably and on the backend of `context`."""
    if (pair := _find_extreme_pair(context, distance, is_closest)) is None:
        return context.backend.full((), math.inf)
    partition = distance_setup(context, distance).normalize_partition(context.data.gather_rows())
    distance_function = DistanceFunction(partition, distance)
    # A slice would select from a precomputed matrix without keeping the row's index.
    row_indices = context.backend.arange(partition.n_rows)
    a, b = (distance_function.load_points(partition.select_rows(row_indices[i : i + 1])) for i in pair)
    return distance_function.compute_paired_distances(a, b)[0]


@statistic(sweep, distance_summary, needs_gather=True, reducer=ClosestReducer)
def closest_pair(context: Context, distance: str) -> Array:
    """Return the smallest distance between rows of different clusters, or infinity for a single cluster."""
    return _compute_extreme_distance(context, distance, is_closest=True)


@statistic(sweep, distance_summary, needs_gather=True, reducer=FarthestReducer)
def diameter(context: Context, distance: str) -> Array:
    """Return the largest distance between rows of the same cluster."""
    return _compute_extreme_distance(context, distance, is_closest=False)
