"""The minimum, over pairs of clusters, of their complete, average or Hausdorff linkage distance.

Only the cluster pairs of two groups of blocks are accumulated at a time, so no (K, K) array is stored.
"""

import math
from typing import Any

from ...backends.arrays import Array
from ...backends.backend import Extreme
from ...backends.operations.segment_sums import reduce_column_extremes, sum_columns_by_cluster
from ..context import Context
from ..statistic import statistic
from .sweep import Reducer, sweep
from .tiles import Block, Tile, Tiles


class CompleteLinkageReducer(Reducer):
    merge_function_name = "maximum"
    """The Array API function that merges the partial linkages from two tiles."""

    def __init__(self, context: Context, tiles: Tiles, distance: str, can_skip_tiles: bool) -> None:
        super().__init__(context, tiles, distance, can_skip_tiles)
        self.cluster_weights = tiles.sorted_partition.compute_cluster_weights()
        self.min_linkage = self.backend.full((), math.inf)
        self.partial_linkages: Array | None = None
        """The linkages between the clusters of the current two groups, over their tiles so far."""

    def reduce_columns(self, distances: Array, block: Block, extreme: Extreme) -> Array:
        """Return each row's `extreme` per cluster of `block`, whose rows are the columns of `distances`."""
        extremes = reduce_column_extremes(self.backend, distances, block.codes, block.n_clusters, extreme)
        return self.backend.astype(extremes)

    def compute_partial_linkages(self, tile: Tile) -> Any:
        row_maxima = self.reduce_columns(tile.distances, tile.b, "max")
        return self.reduce_columns(row_maxima.T, tile.a, "max").T

    def merge_partial_linkages(self, a: Block, b: Block, result: Any) -> None:
        merge, previous = getattr(self.xp, self.merge_function_name), self.partial_linkages
        self.partial_linkages = result if previous is None else merge(previous, result)

    def reduce_tile(self, tile: Tile) -> Any:
        is_single_cluster = tile.has_same_clusters and tile.a.n_clusters == 1
        return None if is_single_cluster else self.compute_partial_linkages(tile)

    def accumulate(self, a: Block, b: Block, result: Any) -> None:
        if result is None:
            return
        self.merge_partial_linkages(a, b, result)
        if a.is_last_block and b.is_last_block:
            linkages, self.partial_linkages = self.partial_linkages, None
            if a is b:
                linkages = self.backend.fill_diagonal(linkages, math.inf)
            self.min_linkage = self.xp.minimum(self.min_linkage, self.xp.min(linkages))


class AverageLinkageReducer(CompleteLinkageReducer):
    needs_only_summary = True
    merge_function_name = "add"

    def compute_partial_linkages(self, tile: Tile) -> Any:
        a, b = tile.a, tile.b
        row_means = tile.sum_by_cluster(a) / self.cluster_weights[b.cluster_slice]
        sums = sum_columns_by_cluster(self.backend, row_means.T, a.codes, a.n_clusters, a.weights).T
        return sums / self.cluster_weights[a.cluster_slice, None]


class HausdorffLinkageReducer(CompleteLinkageReducer):
    def __init__(self, context: Context, tiles: Tiles, distance: str, can_skip_tiles: bool) -> None:
        super().__init__(context, tiles, distance, can_skip_tiles)
        self.partial_minima: dict[int, Array] = {}
        """By `Block.first_row`, each row's smallest distance so far to each cluster of the other group."""

    def compute_partial_linkages(self, tile: Tile) -> Any:
        """Return, for the rows of each side, the smallest distance to each cluster of the other side."""
        a_minima = self.reduce_columns(tile.distances, tile.b, "min")
        return a_minima, self.reduce_columns(tile.distances.T, tile.a, "min")

    def merge_partial_linkages(self, a: Block, b: Block, result: Any) -> None:
        a_minima, b_minima = result
        for block, other, minima, is_side_a in ((a, b, a_minima, True), (b, a, b_minima, False)):
            key = block.first_row
            if other.is_first_block:
                self.partial_minima[key] = minima
            else:
                self.partial_minima[key] = self.xp.minimum(self.partial_minima[key], minima)
            if other.is_last_block:
                directed = self.reduce_columns(self.partial_minima.pop(key).T, block, "max")
                super().merge_partial_linkages(a, b, directed.T if is_side_a else directed)


def _get_min_linkage(context: Context, distance: str, reducer_class: type[Reducer]) -> Array:
    min_linkage = sweep(context, distance)[reducer_class].min_linkage
    return context.backend.asarray(min_linkage, context.backend.float_dtype)


@statistic(sweep, needs_gather=True, reducer=CompleteLinkageReducer)
def complete_linkage(context: Context, distance: str) -> Array:
    return _get_min_linkage(context, distance, CompleteLinkageReducer)


@statistic(sweep, needs_gather=True, reducer=AverageLinkageReducer)
def average_linkage(context: Context, distance: str) -> Array:
    return _get_min_linkage(context, distance, AverageLinkageReducer)


@statistic(sweep, needs_gather=True, reducer=HausdorffLinkageReducer)
def hausdorff_linkage(context: Context, distance: str) -> Array:
    return _get_min_linkage(context, distance, HausdorffLinkageReducer)
