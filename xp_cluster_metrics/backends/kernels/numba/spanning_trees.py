"""The kernel of Prim's algorithm."""

import numpy as np
from numpy import ndarray

from ...arrays import Array, HostArray
from ...backend import Backend
from ...operations import spanning_trees as operations
from ...operations.spanning_trees import Edges
from .distances import compute_distances_from
from .jit import KERNELS, compile_exact, compile_exact_allocating


@compile_exact
def _get_sort_key(
    edges: ndarray, nodes: ndarray, parents: ndarray, j: int
) -> tuple[float, float, float, int, int]:
    """Return the fields of `Edges` for the edge from node `j` to the tree."""
    return edges[0, j], edges[1, j], edges[2, j], min(nodes[j], parents[j]), max(nodes[j], parents[j])


@compile_exact_allocating
def grow_tree_kernel(
    columns: ndarray,
    cores: ndarray,
    nodes: ndarray,
    edges: ndarray,
    parents: ndarray,
    remaining_count: int,
    step_count: int,
    distance_index: int,
) -> None:
    """Run up to `step_count` steps of Prim's algorithm, and reorder the arrays in place.

    The first `remaining_count` entries are outside the tree, and the next one was added to it last. `edges`
    holds the reachability, the smaller core distance and the distance of each entry's best edge to the tree.
    """
    distances = np.empty(remaining_count)
    for newest in range(remaining_count, max(0, remaining_count - step_count), -1):
        compute_distances_from(columns[:, newest].copy(), columns, distance_index == 2, distances[:newest])
        newest_node, argmin = nodes[newest], 0
        for j in range(newest):
            distance = np.sqrt(distances[j]) if distance_index == 0 else distances[j]
            reachability = max(distance, cores[j], cores[newest])
            if reachability <= edges[0, j]:
                edge = reachability, min(cores[j], cores[newest]), distance, newest_node
                if edge < (edges[0, j], edges[1, j], edges[2, j], parents[j]):
                    edges[0, j], edges[1, j], edges[2, j], parents[j] = edge
            if edges[0, j] <= edges[0, argmin] and (
                _get_sort_key(edges, nodes, parents, j) < _get_sort_key(edges, nodes, parents, argmin)
            ):
                argmin = j
        last = newest - 1
        for d in range(len(columns)):
            columns[d, argmin], columns[d, last] = columns[d, last], columns[d, argmin]
        for d in range(3):
            edges[d, argmin], edges[d, last] = edges[d, last], edges[d, argmin]
        cores[argmin], cores[last] = cores[last], cores[argmin]
        nodes[argmin], nodes[last] = nodes[last], nodes[argmin]
        parents[argmin], parents[last] = parents[last], parents[argmin]


@KERNELS.register(operations.compute_spanning_trees)
def compute_spanning_trees(
    backend: Backend, points: Array, codes: Array, core_distances: HostArray, distance: str
) -> Edges:
    distance_index = ("euclidean", "sqeuclidean", "manhattan").index(distance)

    def compute_tree(row_slice: slice) -> Edges:
        node_count = row_slice.stop - row_slice.start
        nodes, parents = np.arange(row_slice.start, row_slice.stop), np.zeros(node_count, np.int64)
        columns, cores = points[row_slice].T.copy(), core_distances[row_slice].copy()
        best_edges, step_count = np.full((3, node_count), np.inf), max(1, 2**24 // node_count)
        for remaining_count in range(node_count - 1, 0, -step_count):  # Ctrl-C is handled between the calls
            grow_tree_kernel(
                columns, cores, nodes, best_edges, parents, remaining_count, step_count, distance_index
            )
        ends = np.minimum(nodes, parents), np.maximum(nodes, parents)
        return Edges._make(x[:-1] for x in (*best_edges, *ends))

    return operations.concatenate_trees(codes, compute_tree)
