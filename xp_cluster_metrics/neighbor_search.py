"""The exact nearest-neighbor search of the neighbor metrics, as a public function."""

from typing import NamedTuple, get_args

from .backends import Backend
from .backends.arrays import Array, disable_tracing, is_compiling
from .backends.selection import get_host_backend
from .data import validation
from .data.inputs import Inputs
from .engine.execution import make_context
from .metrics.neighbors import validate_options
from .options import DISTANCE_SPELLINGS, Features, NeighborDistance
from .statistics.neighbors.scores import make_query_statistic
from .statistics.neighbors.search import Neighbors
from .statistics.statistic import make_plan


class NearestNeighbors(NamedTuple):
    """Arrays of shape (queries, k), nearest first."""

    distances: Array
    indices: Array


def _get_distances(_: Backend, neighbors: Neighbors, k: int) -> Array:
    return neighbors.distances[:, :k]


def _get_indices(_: Backend, neighbors: Neighbors, k: int) -> Array:
    return neighbors.indices[:, :k]


def _make_constant_labels(X: Array) -> Array:
    """Return one label for all rows, so that ties are broken by index alone."""
    return get_host_backend().zeros(X.shape[0], dtype=int)


def nearest_neighbors(
    X: Features,
    k: int,
    *,
    reference: Features = None,
    metric: NeighborDistance = "euclidean",
    progress: bool = False,
) -> NearestNeighbors:
    """Return the exact `distances` and `indices` of each row's k nearest neighbors, without gradients.

    Both have shape (N, k), nearest first, in the library and on the device of X. Among equal distances, the
    lower index comes first.

    Args:
        X: the queries, of shape (N, D), or with metric="precomputed" the (N, N) distances.
        k: the number of neighbors.
        reference: the (M, D) rows to search. By default, each row's neighbors are the other rows of X.
        metric: the distance: "euclidean", "sqeuclidean", "cosine", "manhattan", "precomputed", or
            "inner_product", whose negative is the distance.
        progress: True shows a progress bar, which needs the `progress` extra.

    >>> distances, indices = nearest_neighbors([[0], [1], [3]], k=1)
    >>> distances.tolist(), indices.tolist()
    ([[1.0], [1.0], [2.0]], [[1], [0], [1]])
    """
    if is_compiling():
        return disable_tracing(nearest_neighbors)(X, k, reference=reference, metric=metric, progress=progress)
    validate_options(k)
    validation.validate_choice(metric, "metric", get_args(NeighborDistance))
    distance, is_precomputed = DISTANCE_SPELLINGS.get(metric, metric), metric == "precomputed"
    X = validation.as_features(X, is_precomputed)
    if not X.shape[0]:
        raise ValueError(f"X has no rows: its shape is {tuple(X.shape)}.")
    if reference is not None:
        if is_precomputed:
            raise ValueError("nearest_neighbors can't combine metric='precomputed' with reference.")
        try:
            reference = validation.as_features(reference)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In reference, which must be features without labels: {error}") from None
        reference = reference, _make_constant_labels(reference)
    needs = [make_query_statistic(x, int(k), detail="distances") for x in (_get_distances, _get_indices)]
    inputs = Inputs(True, X, _make_constant_labels(X), reference=reference, precomputed=is_precomputed)
    context = make_context(inputs, make_plan(needs, distance), progress=progress, gradient=False)
    with context.backend.enter_compute_context():
        distances, indices = (statistic(context, distance).scores for statistic in needs)
        output_backend = context.data.output_backend
        return NearestNeighbors(
            output_backend.to_result(distances, output_backend.float_dtype),
            output_backend.to_result(indices, output_backend.int_dtype),
        )
