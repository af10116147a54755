"""Each cluster's minimum spanning tree on mutual reachability, by Prim's algorithm on the host."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..arrays import Array, HostArray, to_host
from ..backend import Backend
from .distances import prefers_differences
from .operation import SelfTestCase, make_uniform, operation


class Edges(NamedTuple):
    """Edges are ordered by these fields in turn, which makes the minimum spanning tree unique."""

    reachability: HostArray
    min_core: HostArray
    """The smaller core distance of the two ends."""
    distance: HostArray
    low: HostArray
    """The smaller row index of the two ends."""
    high: HostArray


def concatenate_trees(codes: HostArray, compute_tree: Callable[[slice], Edges]) -> Edges:
    """Concatenate `compute_tree` of each cluster's slice of the sorted `codes`."""
    bounds = np.searchsorted(codes, np.arange(codes[-1] + 2)).tolist()
    trees = (compute_tree(slice(start, stop)) for start, stop in pairwise(bounds))
    return Edges._make(map(np.concatenate, zip(*trees, strict=True)))


def _make_tree_cases(backend: Backend) -> Iterator[SelfTestCase]:
    def sort_edges(edges: Edges) -> Edges:
        return Edges._make(x[np.lexsort([edges.high, edges.low])] for x in edges)

    core_distances = to_host(make_uniform(backend, 31)) / 3
    for distance in ("euclidean", "sqeuclidean", "manhattan"):
        arguments = make_uniform(backend, 31, 3), backend.arange(31) // 15, core_distances, distance
        yield SelfTestCase(arguments, canonicalize=sort_edges)


@operation(_make_tree_cases)
def compute_spanning_trees(
    backend: Backend, points: Array, codes: Array, core_distances: HostArray, distance: str
) -> Edges:
    """Return the trees of rows sorted by cluster. `distance` is euclidean, sqeuclidean or manhattan."""
    points = to_host(points)

    def compute_tree(row_slice: slice) -> Edges:
        outside, newest = np.arange(row_slice.start + 1, row_slice.stop), row_slice.start
        best_edges, tree = np.full((5, len(outside)), np.inf), np.empty((5, len(outside)))
        for step in range(len(outside)):
            differences = np.abs(points[outside] - points[newest])
            distances = np.sum(differences if distance == "manhattan" else differences**2, axis=1)
            distances = np.sqrt(distances) if distance == "euclidean" else distances
            cores = core_distances[outside], core_distances[newest]
            ends = np.minimum(outside, newest), np.maximum(outside, newest)
            edges = np.stack(
                [np.maximum(distances, np.maximum(*cores)), np.minimum(*cores), distances, *ends]
            )
            deciding = np.argmax(edges != best_edges, axis=0)[None]
            best_edges = np.where(np.take_along_axis(edges < best_edges, deciding, axis=0), edges, best_edges)
            index = np.lexsort(best_edges[::-1])[0]
            tree[:, step], newest = best_edges[:, index], outside[index]
            outside, best_edges = np.delete(outside, index), np.delete(best_edges, index, axis=1)
        reachability, min_core, distances, low, high = tree
        return Edges(reachability, min_core, distances, low.astype(np.int64), high.astype(np.int64))

    return concatenate_trees(to_host(codes), compute_tree)


def should_use_prim(backend: Backend, n_features: int, distance: str) -> bool:
    """Return whether `compute_spanning_trees` beats Boruvka's algorithm on tiles from matrix products."""
    if distance in ("cosine", "precomputed") or not compute_spanning_trees.has_kernel(backend):
        return False
    return distance == "manhattan" or prefers_differences(backend, n_features)
