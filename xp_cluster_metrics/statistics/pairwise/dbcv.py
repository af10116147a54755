"""The sparseness and separation of clusters under the mutual reachability distance, for DBCV.

Tiles are reduced on the device. The spanning trees, which take O(N) memory, are stored on the host.
"""

import math
from collections.abc import Callable
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from ...backends.arrays import Array, HostArray, split_into_slices, to_host
from ...backends.operations.distances import prefers_differences
from ...backends.operations.spanning_trees import Edges, compute_spanning_trees, should_use_prim
from ...data.data import Data, Partition
from ..context import Context
from ..statistic import statistic
from .distance_function import DistanceFunction, distance_setup
from .sample_weights import require_integer_weights
from .tiles import Block, Tile, Tiles


class Density(NamedTuple):
    """One entry per cluster of more than one row. Empty if there are fewer than two such clusters."""

    labels: list
    counts: Array
    sparseness: Array
    separation: Array


def _deduplicate_rows(distance_function: DistanceFunction) -> Partition:
    """Return each cluster's distinct rows, weighted by multiplicity, in an order set by their values."""
    backend, partition = distance_function.backend, distance_function.partition
    xp, random_directions = backend.xp, np.random.default_rng(0).uniform(1, 2, (2, partition.n_features))
    directions = backend.asarray(random_directions, backend.float_dtype)

    def project_chunk(chunk: Partition) -> list[HostArray]:
        values = chunk.gather_values()
        if distance_function.distance == "precomputed":
            values = xp.sort(values, axis=1)  # the order of the columns depends on the order of the rows
        return [np.stack([to_host(backend.sum_each_row(values * x)) for x in xp.unstack(directions)])]

    projections = partition.reduce_chunks(project_chunk, iadd, backend.count_stored_per_row(partition.X))
    order = np.lexsort([*np.hstack(projections), to_host(partition.codes)])
    sorted_rows = partition.select_rows(backend.asarray(order, backend.int_dtype))
    previous_rows = partition.select_rows(backend.asarray(np.roll(order, 1), backend.int_dtype))

    def compare_with_previous(row_slice: slice) -> HostArray:
        a, b = (distance_function.load_points(x.select_rows(row_slice)) for x in (sorted_rows, previous_rows))
        return to_host(distance_function.compute_paired_distances(a, b)) > 0

    chunk_size = backend.get_chunk_size(distance_function.elements_per_point)
    row_slices = split_into_slices(partition.n_rows, chunk_size)
    is_new_value = np.concatenate(list(map(compare_with_previous, row_slices)))
    is_first_occurrence = is_new_value | (np.diff(to_host(sorted_rows.codes), prepend=-1) > 0)
    weights = None if sorted_rows.weights is None else to_host(sorted_rows.weights)
    multiplicities = np.bincount(np.cumsum(is_first_occurrence) - 1, weights)
    distinct_rows = sorted_rows.filter_rows(backend.asarray(is_first_occurrence))
    return distinct_rows.replace(weights=backend.asarray(multiplicities, backend.float_dtype))


def _reduce_rows_to_host(
    tiles: Tiles,
    reduce_side: Callable[[Block, Block, Array], list[Array]],
    accumulate: Callable,
    *,
    within: bool,
    progress: bool,
) -> None:
    """Sweep the distances within clusters if `within`, and else those between clusters.

    For each side of each tile, `reduce_side(block, other, distances)` returns arrays with one value per row
    of `block`. They are copied to the host and passed to `accumulate(block.row_slice, *arrays)`.
    """
    backend, xp = tiles.backend, tiles.backend.xp
    pending: list[tuple[slice, Array]] = []
    results_per_sync = backend.get_chunk_size(4 * tiles.block_size) if backend.is_accelerator else 1

    def reduce_tile(tile: Tile) -> list[Array]:
        distances = tile.distances
        if tile.has_same_clusters and tile.a.n_clusters > 1:
            distances = xp.where(tile.within_mask == within, distances, math.inf)
        results = (reduce_side(a, b, distances if a is tile.a else distances.T) for a, b in tile.sides)
        return [xp.stack(list(map(backend.astype, arrays))) for arrays in results]

    def flush_pending() -> None:
        host_results = to_host(xp.concat([result for _, result in pending], axis=1))
        for row_slice, result in pending:
            accumulate(row_slice, *host_results[:, : result.shape[1]])
            host_results = host_results[:, result.shape[1] :]
        pending.clear()

    def enqueue_results(a: Block, b: Block, results: list[Array]) -> None:
        pending.extend(zip((a.row_slice, b.row_slice), results, strict=False))
        if len(pending) >= results_per_sync:
            flush_pending()

    tiles.sweep(lambda: tiles.iterate_pairs(within, not within), reduce_tile, enqueue_results, progress)
    if pending:
        flush_pending()


def _compute_integer_power(x: Array, exponent: int) -> Array:
    """Return `x ** exponent` by repeated squaring, which is several times as fast as `pow`."""
    result = x
    for bit in bin(exponent)[3:]:
        result = result * result
        if bit == "1":
            result *= x
    return result


def _compute_core_distances(tiles: Tiles, dimension: int, progress: bool) -> HostArray:
    """Return each row's `mean(d ** -dimension) ** (-1 / dimension)` over its within-cluster distances `d`.

    To avoid overflow, each sum is stored relative to its largest term, as in a log-sum-exp.
    """
    xp, partition = tiles.backend.xp, tiles.sorted_partition
    minima, sums = np.full(partition.n_rows, math.inf), np.zeros(partition.n_rows)

    def reduce_side(_: Block, other: Block, distances: Array) -> list[Array]:
        distances = xp.where(distances == 0, math.inf, distances)
        tile_minima = xp.min(distances, axis=1)
        ratios = xp.where(tile_minima == math.inf, 0.0, tile_minima)[:, None] / distances
        return [tile_minima, _compute_integer_power(ratios, dimension) @ other.weights]

    def accumulate(row_slice: slice, tile_minima: HostArray, tile_sums: HostArray) -> None:
        new_minima = np.minimum(minima[row_slice], tile_minima)
        old_scales = np.nan_to_num(new_minima / minima[row_slice]) ** dimension
        tile_scales = np.nan_to_num(new_minima / tile_minima) ** dimension
        sums[row_slice] = sums[row_slice] * old_scales + tile_sums * tile_scales
        minima[row_slice] = new_minima

    with np.errstate(all="ignore"):
        _reduce_rows_to_host(tiles, reduce_side, accumulate, within=True, progress=progress)
        term_counts = np.maximum(to_host(partition.compute_cluster_weights()) - 1, 1)[
            to_host(partition.codes)
        ]
        core_distances = np.where(sums > 0, minima * (sums / term_counts) ** (-1 / dimension), 0.0)
        mantissas, exponents = np.frexp(core_distances)
    # Core distances break ties between edges, so quantize them to remove differences caused by rounding.
    mantissa_bits = 40 if tiles.backend.has_float64 else 20
    return np.ldexp(np.round(np.ldexp(mantissas, mantissa_bits)), exponents - mantissa_bits)


def _compute_reachability(
    xp: Any, core_distances: Array, block: Block, other: Block, distances: Array
) -> Array:
    row_cores, column_cores = core_distances[block.row_slice, None], core_distances[other.row_slice]
    return xp.maximum(xp.maximum(distances, column_cores), row_cores)


def _find_min_outgoing_edges(
    tiles: Tiles, core_distances: HostArray, components: HostArray, progress: bool
) -> Edges:
    """Return each row's smallest edge to another component of its cluster; infinite if none exists."""
    backend, xp, row_count = tiles.backend, tiles.backend.xp, len(core_distances)
    device_cores = backend.asarray(core_distances, backend.float_dtype)
    device_components = backend.asarray(components, backend.int_dtype)
    # Axis 0 is the reachability, the smaller core distance, the distance, and the index of the target row.
    best_edges = np.full((4, row_count), math.inf)

    def reduce_side(block: Block, other: Block, distances: Array) -> list[Array]:
        is_same_component = device_components[block.row_slice, None] == device_components[other.row_slice]
        distances = xp.where(is_same_component, math.inf, distances)
        keys = _compute_reachability(xp, device_cores, block, other, distances)
        min_keys = [xp.min(keys, axis=1)]
        min_cores = xp.minimum(device_cores[block.row_slice, None], device_cores[other.row_slice])
        for tie_breakers in (min_cores, distances):
            keys = xp.where(keys == min_keys[-1][:, None], tie_breakers, math.inf)
            min_keys.append(xp.min(keys, axis=1))
        return [*min_keys, xp.argmin(keys, axis=1) + other.first_row]

    def accumulate(row_slice: slice, *tile_edges: HostArray) -> None:
        # Compare the three keys lexicographically. Targets arrive in ascending order, so a tie keeps the old.
        new, old = np.array(tile_edges), best_edges[:, row_slice]
        is_less, is_equal = new < old, new == old
        is_better = is_less[0] | is_equal[0] & (is_less[1] | is_equal[1] & is_less[2])
        best_edges[:, row_slice] = np.where(is_better, new, old)

    _reduce_rows_to_host(tiles, reduce_side, accumulate, within=True, progress=progress)
    reachability, min_core, distance, targets = best_edges
    sources, targets = np.arange(row_count), np.where(targets < math.inf, targets, 0).astype(np.int64)
    return Edges(reachability, min_core, distance, np.minimum(targets, sources), np.maximum(targets, sources))


def _find_min_edge_per_group(edges: Edges, groups: HostArray) -> HostArray:
    """Return the index of the smallest edge of each group, where edge `i` is in group `groups[i]`."""
    order = np.lexsort([*edges[::-1], groups])
    return order[np.diff(groups[order], prepend=-1) > 0]


def _find_component_roots(successors: HostArray) -> HostArray:
    """Return, per node, the smallest node on the cycle that it reaches, which identifies its component."""
    minima = np.arange(len(successors))
    for _ in range(len(successors).bit_length()):
        minima, successors = np.minimum(minima, minima[successors]), successors[successors]
    return minima[successors]


def _build_spanning_trees(tiles: Tiles, core_distances: HostArray, progress: bool) -> Edges:
    """Return each cluster's minimum spanning tree, by a kernel for Prim's algorithm or else by Boruvka's.

    Boruvka's algorithm runs on all clusters at once. Each sweep at least halves a cluster's components.
    """
    backend, distance_function, partition = tiles.backend, tiles.distance_function, tiles.sorted_partition
    if should_use_prim(backend, distance_function.elements_per_point, distance_function.distance):
        points = distance_function.load_points(partition)
        return compute_spanning_trees(
            backend, points, partition.codes, core_distances, distance_function.distance
        )
    row_count = len(core_distances)
    trees = Edges._make([*np.empty((3, 0)), *np.empty((2, 0), np.int64)])
    components = np.arange(row_count)
    while np.count_nonzero(np.bincount(components)) > partition.n_clusters:
        edges = _find_min_outgoing_edges(tiles, core_distances, components, progress)
        sources = _find_min_edge_per_group(edges, components)
        sources = sources[edges.reachability[sources] < math.inf]
        targets = edges.low[sources] + edges.high[sources] - sources
        successors = np.arange(row_count)
        successors[components[sources]] = components[targets]
        components = _find_component_roots(successors)[components]
        # Two components may select the same edge.
        _, unique_indices = np.unique(edges.low[sources] * row_count + edges.high[sources], return_index=True)
        sources = sources[unique_indices]
        trees = Edges._make(np.append(old, new[sources]) for old, new in zip(trees, edges, strict=True))
    return trees


def _find_internal_nodes(trees: Edges, core_distances: HostArray, multiplicities: HostArray) -> HostArray:
    """Return a mask of the nodes whose degree exceeds 1 once the duplicate rows are attached as leaves.

    The parent of a row's duplicates is the denser end of the row's smallest edge to a node with a smaller
    core distance, if that node is within the row's core distance. Otherwise it is the row itself.
    """
    row_count, is_low_sparser = len(core_distances), core_distances[trees.low] > core_distances[trees.high]
    sparser_ends, denser_ends = np.where(is_low_sparser, (trees.low, trees.high), (trees.high, trees.low))
    edge_indices = _find_min_edge_per_group(trees, sparser_ends)
    reachability = trees.reachability[edge_indices]
    is_within_core = reachability == core_distances[sparser_ends[edge_indices]]
    edge_indices = edge_indices[is_within_core & (trees.min_core[edge_indices] < reachability)]
    parents = np.arange(row_count)
    parents[sparser_ends[edge_indices]] = denser_ends[edge_indices]
    degrees = np.bincount(np.append(trees.low, trees.high), minlength=row_count)
    return degrees + np.bincount(parents, multiplicities - 1, row_count) > 1


def _compute_cluster_maxima(values: HostArray, codes: HostArray, n_clusters: int) -> HostArray:
    """Return the maximum of each cluster's `values`, or -inf for a cluster that has none."""
    maxima = np.full(n_clusters, -math.inf)
    np.maximum.at(maxima, codes, values)
    return maxima


def _compute_sparseness(
    trees: Edges,
    is_internal: HostArray,
    core_distances: HostArray,
    codes: HostArray,
    multiplicities: HostArray,
    n_clusters: int,
) -> HostArray:
    """Return each cluster's heaviest edge between internal nodes or, if there is none, its heaviest edge."""
    edge_codes, is_internal_edge = codes[trees.low], is_internal[trees.low] & is_internal[trees.high]
    internal_weights = trees.reachability[is_internal_edge]
    internal_maxima = _compute_cluster_maxima(internal_weights, edge_codes[is_internal_edge], n_clusters)
    # The edge to a duplicate weighs the row's core distance.
    has_duplicates = multiplicities > 1
    all_weights = np.append(trees.reachability, core_distances[has_duplicates])
    all_codes = np.append(edge_codes, codes[has_duplicates])
    overall_maxima = _compute_cluster_maxima(all_weights, all_codes, n_clusters)
    return np.where(internal_maxima < 0, overall_maxima, internal_maxima)


def _compute_min_between_reachability(tiles: Tiles, core_distances: HostArray, progress: bool) -> HostArray:
    """Return each row's smallest reachability to a row of another cluster."""
    backend, xp = tiles.backend, tiles.backend.xp
    device_cores = backend.asarray(core_distances, backend.float_dtype)
    minima = np.full(len(core_distances), math.inf)

    def reduce_side(block: Block, other: Block, distances: Array) -> list[Array]:
        return [xp.min(_compute_reachability(xp, device_cores, block, other, distances), axis=1)]

    def accumulate(row_slice: slice, tile_minima: HostArray) -> None:
        np.minimum(minima[row_slice], tile_minima, out=minima[row_slice])

    _reduce_rows_to_host(tiles, reduce_side, accumulate, within=False, progress=progress)
    return minima


def _validate_data(data: Data, _: str | None) -> None:
    require_integer_weights(data, "DBCV's spanning tree")


@statistic(distance_setup, on_host=True, needs_gather=True, validate=_validate_data)
def density(context: Context, distance: str, dimension: int) -> Density:
    setup, output_backend, progress = distance_setup(context, distance), context.backend, context.progress
    distance_function = setup.make_distance_function(context.data.gather_rows(), allow_float32=False)
    partition = distance_function.partition
    backend, xp = partition.backend, partition.backend.xp
    has_several_rows = partition.compute_cluster_weights() > 1
    if int(xp.count_nonzero(has_several_rows)) < 2:
        return Density([], output_backend.zeros(0), output_backend.zeros(0), output_backend.zeros(0))
    partition = partition.filter_rows(xp.take(has_several_rows, partition.codes)).remove_unused_codes()
    partition = _deduplicate_rows(distance_function._replace(partition=partition))
    n_clusters = partition.n_clusters
    codes, multiplicities = to_host(partition.codes), to_host(partition.weights)

    # Each tile is read many times, so on the CPU it must fit in the cache.
    max_block_size = 320 if backend.on_cpu else partition.n_rows
    tiles = Tiles(distance_function._replace(partition=partition), max_block_size=max_block_size)
    if not (prefers_differences(backend, distance_function.elements_per_point) or backend.is_accelerator):
        tiles.enable_cache(backend.working_memory * 0.75, between=False)
    core_distances = _compute_core_distances(tiles, dimension, progress)
    trees = _build_spanning_trees(tiles, core_distances, progress)
    is_internal = _find_internal_nodes(trees, core_distances, multiplicities)
    sparseness = _compute_sparseness(trees, is_internal, core_distances, codes, multiplicities, n_clusters)

    # If a cluster has no internal node, all its rows count for the separation.
    is_internal |= (np.bincount(codes, is_internal, n_clusters) == 0)[codes]
    internal_rows = partition.filter_rows(backend.asarray(is_internal))
    tiles = Tiles(distance_function._replace(partition=internal_rows), max_block_size=max_block_size)
    row_separations = _compute_min_between_reachability(tiles, core_distances[is_internal], progress)
    separation = -_compute_cluster_maxima(-row_separations, codes[is_internal], n_clusters)

    host_arrays = np.bincount(codes, multiplicities), sparseness, separation
    arrays = (output_backend.asarray(x, output_backend.float_dtype) for x in host_arrays)
    return Density(np.asarray(partition.cluster_labels).tolist(), *arrays)
