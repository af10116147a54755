"""The backward pass of sums over pairwise distances. It recomputes the tiles unless they were cached."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

from ...backends import Backend
from ...backends.arrays import Array, HostArray, split_into_slices
from ...backends.operations.distance_matrix import SumGradients
from ...backends.operations.distance_sums import RowSums
from ...backends.operations.distances import divide_where_positive
from ...backends.operations.ranges import compute_max_abs
from ...data.data import Partition
from ..autodiff import attach_custom_vjp
from ..context import Context
from ..distances import Points, center_points
from .distance_function import distance_setup
from .tiles import Block, Tile, Tiles


def _compute_manhattan_tile_vjp(tile: Tile, grad_distances: Array) -> list[Array]:
    backend, xp, a, b = tile.backend, tile.backend.xp, tile.a.points, tile.b.points
    grad_a_chunks, grad_b = [], 0.0
    for row_slice in split_into_slices(a.shape[0], backend.get_chunk_size(b.shape[0] * b.shape[1])):
        grad_differences = xp.sign(a[row_slice, None, :] - b) * grad_distances[row_slice, :, None]
        grad_a_chunks.append(xp.sum(grad_differences, axis=1))
        grad_b = grad_b - xp.sum(grad_differences, axis=0)
    grad_a = xp.concat(grad_a_chunks)
    return [grad_a] if tile.is_diagonal else [grad_a, grad_b]


def _get_max_cancellation(partition: Partition) -> float:
    """Return the factor by which a product in `float_dtype` may amplify rounding in a gradient."""
    if not partition.backend.has_float64:
        return 2.0**10
    return 2.0**30 if partition.is_low_precision else 2.0**20


def _add_pair_gradients(tile: Tile, grad_sides: list[Array], coefficients: Array, mask: Array) -> list[Array]:
    """Add to `grad_sides` the terms of the pairs in `mask`, computed from their differences."""
    backend, a, b = tile.backend, tile.a.points, tile.b.points
    flat_indices = backend.flatnonzero(mask)
    for pair_slice in split_into_slices(flat_indices.shape[0], backend.get_chunk_size(a.shape[1])):
        indices = flat_indices[pair_slice]
        a_indices, b_indices = indices // b.shape[0], indices % b.shape[0]
        differences = backend.astype(backend.take(a, a_indices)) - backend.take(b, b_indices)
        terms = differences * backend.take_flat(coefficients, indices)[:, None]
        grad_sides = list(
            map(backend.scatter_add_in_place, grad_sides, (a_indices, b_indices), (terms, -terms))
        )
    return grad_sides


def _compute_tile_vjp(tile: Tile, grad_distances: Array) -> list[Array]:
    """Return the gradient of the points of each of `tile.sides`. A zero distance contributes no gradient."""
    backend, xp, distance = tile.backend, tile.backend.xp, tile.distance_function.distance
    if distance == "manhattan":
        return _compute_manhattan_tile_vjp(tile, grad_distances)
    origin, is_close = backend.select_origin(tile.a.points), None

    def center_sides(dtype: Any) -> list[Points]:
        cast_origin = backend.astype(origin, dtype)
        return [center_points(backend, cast_origin, block.points, dtype=dtype) for block, _ in tile.sides]

    # The gradient of point i is the sum over j of coefficients[i, j] * (x_i - x_j).
    if distance == "euclidean":
        sides = center_sides(tile.distances.dtype)
        coefficients, min_distance = divide_where_positive(backend, grad_distances, tile.distances)
        # Cancellation in the products amplifies rounding by the ratio of a point's norm to its distances.
        max_norm, check = xp.sqrt(xp.max(sides[0].squared_norms)), tile.distance_function.check_or_defer
        is_low_precision = tile.distances.dtype != backend.float_dtype
        if not (is_low_precision and check(max_norm < 2**6 * min_distance)):
            sides = center_sides(backend.float_dtype) if is_low_precision else sides
            threshold = max_norm / _get_max_cancellation(tile.distance_function.partition)
            if not check(threshold <= min_distance):
                is_close = (tile.distances < threshold) & (tile.distances > 0)
    else:
        sides = center_sides(backend.float_dtype)
        coefficients = 2 * grad_distances if distance == "sqeuclidean" else grad_distances
    centered = [side.centered for side in sides]
    coefficients = backend.astype(coefficients, centered[0].dtype)

    def compute_grad_points(points: Array, matrix: Array, other_points: Array) -> Array:
        row_totals = backend.matmul(matrix, xp.ones_like(other_points[:, :1]))
        return row_totals * points - backend.matmul(matrix, other_points)

    matrix = coefficients if is_close is None else xp.where(is_close, 0.0, coefficients)
    grad_sides = list(map(compute_grad_points, centered, (matrix, matrix.T), centered[::-1]))
    return grad_sides if is_close is None else _add_pair_gradients(tile, grad_sides, coefficients, is_close)


def _compute_grad_rows(
    tiles: Tiles, compute_grad_distances: Callable[[Tile], Array], query_indices: Array | None = None
) -> Array:
    """Return the gradient of all rows, given a function that returns the gradient of a tile's distances.

    If `query_indices` is None, the sweep covers the upper triangle, so `compute_grad_distances` must add the
    gradients of both directions of each pair. Otherwise it covers those rows against all rows.
    """
    backend, xp, distance_function = tiles.backend, tiles.backend.xp, tiles.distance_function
    query_blocks = []
    if query_indices is not None:
        queries = distance_function.partition.select_rows(query_indices)
        query_blocks = tiles.make_query_blocks(distance_function._replace(partition=queries))
    grads_by_block: dict[int, Array] = {}

    def reduce_tile(tile: Tile) -> list[Array]:
        return _compute_tile_vjp(tile, compute_grad_distances(tile))

    def accumulate(a: Block, b: Block, grad_sides: list[Array]) -> None:
        for key, grad_points in zip((id(a), id(b)), grad_sides, strict=False):
            if key in grads_by_block:
                grads_by_block[key] = grads_by_block[key] + grad_points
            else:
                grads_by_block[key] = backend.astype(grad_points)

    def concatenate_grads(blocks: list[Block]) -> Array:
        return xp.concat([grads_by_block[id(block)] for block in blocks])

    iterate_pairs = (lambda: product(query_blocks, tiles.blocks)) if query_blocks else tiles.iterate_pairs
    with backend.limit_blas_threads():
        tiles.sweep(iterate_pairs, reduce_tile, accumulate)
    grad_rows = tiles.restore_order(concatenate_grads(tiles.blocks))
    if query_blocks:
        return backend.scatter_add_in_place(grad_rows, query_indices, concatenate_grads(query_blocks))
    return grad_rows


def _attach_vjp_to_rows(
    context: Context, tiles: Tiles, outputs: Sequence[Array], backward: Callable[..., Array]
) -> tuple[Array, ...]:
    """Return `outputs` as functions of the normalized rows, whose gradient is `backward(*grad_outputs)`."""
    setup = distance_setup(context, tiles.distance_function.distance)
    partition = setup.normalize_partition(context.data.gather_rows())
    return attach_custom_vjp(
        partition, tiles.backend, outputs, lambda _, *grad_outputs: backward(*grad_outputs)
    )


def make_sum_gradients(
    backend: Backend, counts: Array, nearest_codes: Array, *grad_outputs: Array
) -> SumGradients:
    """`grad_outputs` are the gradients of the first three fields of `RowSums`."""
    grad_intra_cluster, grad_inter_cluster, grad_nearest = grad_outputs
    nearest_weights = backend.take(counts, nearest_codes)  # zero only if no other cluster has rows
    grad_nearest_sums = grad_inter_cluster + grad_nearest / backend.replace_zeros_with_one(nearest_weights)
    return SumGradients(grad_intra_cluster, grad_inter_cluster, grad_nearest_sums, nearest_codes)


def _compute_row_sums_vjp(
    tiles: Tiles, query_indices: Array | None, nearest_codes: Array, *grad_outputs: Array
) -> Array:
    """Return the gradient of all rows, given those of the `RowSums` of all rows or of `query_indices`."""
    backend, xp, partition = tiles.backend, tiles.backend.xp, tiles.distance_function.partition
    codes = partition.codes if query_indices is None else backend.take(partition.codes, query_indices)
    gradients = make_sum_gradients(backend, partition.compute_cluster_weights(), nearest_codes, *grad_outputs)
    if query_indices is None:
        codes = backend.take(codes, tiles.sort_order)
        gradients = SumGradients._make(backend.take(x, tiles.sort_order) for x in gradients)
    # Dividing by the largest gradient keeps the values within the range of float32.
    max_grad = compute_max_abs(backend, xp.concat(grad_outputs))
    grad_scale = backend.replace_zeros_with_one(max_grad)

    def compute_grad_sums(block: Block, other: Block) -> Array:
        """Return the scaled gradient of the sum from each row of `block` to each cluster of `other`."""
        other_codes = backend.arange(other.cluster_slice.start, other.cluster_slice.stop)
        row_slice = block.row_slice
        return gradients.select_by_cluster(backend, row_slice, codes[row_slice], other_codes) / grad_scale

    def compute_factors(block: Block, other: Block, dtype: Any) -> tuple[Array, Array]:
        """Return `(grad_sums, membership)`. The distances' gradient is `grad_sums @ membership.T`."""
        membership = backend.astype(other.codes[:, None] == backend.arange(other.n_clusters), dtype)
        if other.weights is not None:
            membership = membership * backend.astype(other.weights, dtype)[:, None]
        return backend.astype(compute_grad_sums(block, other), dtype), membership

    def compute_grad_distances(tile: Tile) -> Array:
        is_euclidean = tiles.distance_function.distance == "euclidean"
        dtype = tile.distances.dtype if is_euclidean else backend.float_dtype
        left, right = compute_factors(tile.a, tile.b, dtype)
        if query_indices is None:  # add the direction from `b` to `a` in the same matrix product
            grad_sums, membership = (
                (left, right) if tile.is_diagonal else compute_factors(tile.b, tile.a, dtype)
            )
            left, right = xp.concat([left, membership], axis=1), xp.concat([right, grad_sums], axis=1)
        return backend.matmul(left, right.T)

    return _compute_grad_rows(tiles, compute_grad_distances, query_indices) * grad_scale


def attach_row_sums_vjp(
    context: Context, tiles: Tiles, query_indices: HostArray | None, sums: RowSums
) -> RowSums:
    """Return the detached `sums`, of all rows or of `query_indices`, as differentiable functions of X."""
    backend = tiles.backend
    indices = None if query_indices is None else backend.asarray(query_indices, backend.int_dtype)
    nearest_codes = backend.asarray(sums.nearest_cluster, backend.int_dtype)
    backward = partial(_compute_row_sums_vjp, tiles, indices, nearest_codes)
    outputs = sums.intra_cluster, sums.inter_cluster, sums.nearest
    intra_cluster, inter_cluster, nearest = _attach_vjp_to_rows(context, tiles, outputs, backward)
    nearest_cluster = context.backend.asarray(sums.nearest_cluster, context.backend.int_dtype)
    return RowSums(intra_cluster, inter_cluster, nearest, nearest_cluster)


def attach_deviations_vjp(
    context: Context, tiles: Tiles, shift: float, total_weight: float, sum_squares: Array
) -> Array:
    """Return the detached `DeviationReducer.sum_squares` as a differentiable function of X."""

    def backward(grad_output: Array) -> Array:
        def compute_grad_distances(tile: Tile) -> Array:
            grad_distances = 4 * grad_output * (tile.distances - shift)
            if tile.a.weights is None:
                return grad_distances / total_weight
            return grad_distances * (tile.a.weights / total_weight)[:, None] * tile.b.weights

        return _compute_grad_rows(tiles, compute_grad_distances)

    (output,) = _attach_vjp_to_rows(context, tiles, [sum_squares], backward)
    return output


def attach_distances_vjp(
    partition: Partition, tiles: Tiles, output: Array, compute_grad_distances: Callable[[Tile], Array]
) -> Array:
    """Return the scalar `output` as a function of the rows of `partition`, given its gradient per tile."""

    def compute_vjp(_: Array, grad_output: Array) -> Array:
        return _compute_grad_rows(tiles, compute_grad_distances) * grad_output

    return attach_custom_vjp(partition, tiles.backend, [output], compute_vjp)[0]
