"""One sweep over the upper triangle of the distance matrix, shared by all reducers in the plan."""

from functools import partial
from typing import Any

from ..context import Context
from ..statistic import statistic
from .distance_function import distance_setup
from .tiles import Block, Tile, Tiles


class Reducer:
    """Accumulates one statistic over the tiles. The statistic names the subclass in its `reducer` trait."""

    needs_only_summary = False
    """Whether it uses only `Tile.sum_by_cluster`, `compute_min_between` and `compute_max_within`."""
    needs_extremes = False
    """Whether it uses `Tile.compute_min_between` or `compute_max_within`."""
    needs_between_tiles = True
    """Whether it needs the tiles between different clusters."""
    allows_float32 = True
    """Whether distances with float32 accuracy suffice."""
    needs_only_ranking = False
    """Whether it accepts any increasing function of the distances, and the tiles in any order."""
    results_per_row = 0
    """The number of values per row that `reduce_tile` returns, if that can exceed one per cluster."""

    def __init__(self, context: Context, tiles: Tiles, distance: str, can_skip_tiles: bool) -> None:
        """`can_skip_tiles` is True if no other reducer would compute a between-cluster tile anyway."""
        self.tiles, self.backend, self.xp = tiles, tiles.backend, tiles.backend.xp

    @staticmethod
    def is_applicable(context: Context, distance: str) -> bool:
        """Return False if the statistic is computed without the sweep for this input."""
        return True

    def reduce_tile(self, tile: Tile) -> Any:
        """Reduce a tile while it is in cache. Runs on any thread."""

    def accumulate(self, a: Block, b: Block, result: Any) -> None:
        """Merge a result of `reduce_tile`. Runs on the calling thread, in `Tiles.iterate_pairs` order."""


@statistic(distance_setup)
def sweep(context: Context, distance: str) -> dict[type[Reducer], Any]:
    """Run the plan's reducers over all tiles, and return them by class."""
    planned_classes = dict.fromkeys(context.plan.get_traits("reducer", distance).values())
    classes = [cls for cls in planned_classes if cls.is_applicable(context, distance)]
    between_reducer_count = sum(cls.needs_between_tiles for cls in classes)
    distance_function = distance_setup(context, distance).make_distance_function(
        context.data.gather_rows(), allow_float32=all(cls.allows_float32 for cls in classes)
    )
    needs_only_ranking = all(cls.needs_only_ranking for cls in classes)
    tiles = Tiles(
        distance_function.simplify_for_ranking() if needs_only_ranking else distance_function,
        needs_only_summary=all(cls.needs_only_summary for cls in classes),
        needs_extremes=any(cls.needs_extremes for cls in classes),
    )
    if context.backend.is_differentiable and not tiles.backend.is_accelerator:
        tiles.enable_cache(tiles.backend.working_memory // 32, between=True)  # for the backward pass
    reducers = [cls(context, tiles, distance, can_skip_tiles=between_reducer_count == 1) for cls in classes]

    def reduce_tile(tile: Tile) -> list[Any]:
        return [reducer.reduce_tile(tile) for reducer in reducers]

    def accumulate(a: Block, b: Block, results: list[Any]) -> None:
        for reducer, result in zip(reducers, results, strict=True):
            reducer.accumulate(a, b, result)

    iterate_by_groups = partial(tiles.iterate_pairs, between=between_reducer_count > 0)
    iterate_pairs = tiles.iterate_by_diagonals if needs_only_ranking else iterate_by_groups
    results_per_row = max(reducer.results_per_row for reducer in reducers)
    # During training, BLAS threads would compete with the model's threads for the cores.
    with tiles.backend.limit_blas_threads(context.backend.is_differentiable):
        tiles.sweep(iterate_pairs, reduce_tile, accumulate, context.progress, results_per_row)
    return dict(zip(classes, reducers, strict=True))
