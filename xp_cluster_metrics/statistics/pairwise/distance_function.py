"""Distances between rows: the choice of scale and precision, and the computation of one tile."""

import math
from operator import or_
from typing import NamedTuple

from ...backends import Backend
from ...backends.arrays import FLOAT64_EPS, Array, detach, split_into_slices
from ...backends.operations.distances import (
    TRUSTED_FLOAT64,
    TRUSTED_FOR_TIES,
    compute_difference_distances,
    compute_manhattan_distances,
    prefers_differences,
)
from ...data.data import Data, Partition, compute_safe_scale
from ..context import Context
from ..distances import (
    Points,
    center_points,
    compute_product_distances,
    compute_squared_distances,
    correct_cancellation,
)
from ..statistic import statistic
from . import precomputed
from .tight_groups import has_tight_groups, recompute_tight_groups

# Unit vectors whose squared distance is below this differ only by rounding, and count as parallel.
PARALLEL_TOLERANCE = (4 * FLOAT64_EPS) ** 2


def has_zero_rows(partition: Partition) -> Array:
    """Return whether any row is a zero vector, as a 0-d array."""
    backend = partition.backend

    def reduce_chunk(chunk: Partition) -> Array:
        return backend.xp.any(chunk.find_zero_rows())

    return partition.reduce_chunks(reduce_chunk, or_, backend.count_stored_per_row(partition.X))


class DistanceFunction(NamedTuple):
    """A distance between the rows of a partition, computed after dividing them by `partition.scale`."""

    partition: Partition
    distance: str
    use_float32: bool = False
    """Whether float32 arithmetic is accurate enough."""
    use_differences: bool = False
    """Whether to compute distances from differences even where a matrix product is faster."""
    use_tie_precision: bool = False
    """Whether distances from a matrix product must have nearly full float64 precision, to detect ties."""
    deferred_precision_flags: list[Array] | None = None
    """If not None, precision checks append a 0-d failure flag here instead of syncing. The caller recomputes
    flagged tiles in float64."""
    can_defer_checks: bool = True
    """If False, `deferred_precision_flags` is not used, because most tiles would fail their checks."""
    recenters_groups: bool = False
    """Whether a tight group of points gets a separate product, centered on it. Squares below the smallest
    normal float32 may then underflow."""

    @property
    def backend(self) -> Backend:
        return self.partition.backend

    @property
    def elements_per_point(self) -> int:
        """The mean number of values that `load_points` returns per row."""
        return 1 if self.distance == "precomputed" else self.backend.count_stored_per_row(self.partition.X)

    def simplify_for_ranking(self) -> "DistanceFunction":
        """Return a distance function that orders pairs the same way and takes fewer passes to compute."""
        if self.distance not in ("euclidean", "sqeuclidean", "cosine"):
            return self
        needs_cosine = self.distance == "cosine" and bool(has_zero_rows(self.partition))
        return self._replace(
            distance="cosine" if needs_cosine else "sqeuclidean",
            can_defer_checks=not (self.backend.is_accelerator and has_tight_groups(self.partition)),
            recenters_groups=True,
        )

    def check_or_defer(self, condition: Array) -> bool:
        """Return `bool(condition)`. If checks are deferred, record its failure flag and return True."""
        if self.deferred_precision_flags is None or not self.can_defer_checks:
            return bool(condition)
        self.deferred_precision_flags.append(~condition)
        return True

    def load_points(self, chunk: Partition) -> Array:
        """Return a copy of the rows of `chunk`, or their row indices if the distances are precomputed."""
        if self.distance == "precomputed":
            return chunk.get_row_indices()
        # Unit vectors rounded to float32 would lose the small angles.
        dtype = self.backend.xp.float32 if self.use_float32 and not chunk.unit_length else None
        return chunk.gather_values(dtype)

    def compute_tile(
        self, a: Array, b: Array, *, is_diagonal: bool = False, exact_ties: bool = False
    ) -> Array:
        """Return the matrix of distances from the points `a` to the points `b`.

        With `exact_ties`, equal differences give bitwise equal distances.
        """
        backend, is_manhattan = self.backend, self.distance == "manhattan"
        if self.distance == "inner_product":
            return self._compute_negated_products(a, b)
        if self.distance == "precomputed":
            distances = precomputed.gather_symmetric_tile(self.partition, a, b)
        elif exact_ties or self.use_differences or prefers_differences(backend, a.shape[1]):
            distances = compute_difference_distances(backend, a, b, is_manhattan)
        elif is_manhattan:
            distances = compute_manhattan_distances(backend, a, b)
        else:
            distances = self._compute_squares_by_product(a, b, is_diagonal)
        if self.distance == "cosine":
            a_terms, b_terms = (self._compute_zero_vector_terms(x, distances) for x in (a, b))
            distances = self._convert_to_cosine(distances + a_terms[:, None] + b_terms, exact_ties)
        distances = backend.fill_diagonal(distances, 0.0) if is_diagonal else distances
        return backend.sqrt_in_place(distances) if self.distance == "euclidean" else distances

    def compute_paired_distances(self, a: Array, b: Array) -> Array:
        """Return the exact, differentiable distance from each point `a[i]` to the point `b[i]`."""
        backend = self.backend
        if self.distance == "precomputed":
            return backend.astype(self.partition.X[a, b])
        if self.distance == "manhattan":
            return backend.sum_each_row(abs(a - b))
        if self.distance == "inner_product":
            return -backend.sum_each_row(a * b)
        squared_distances = backend.compute_squared_norms(a - b)
        if self.distance == "cosine":
            a_terms, b_terms = (self._compute_zero_vector_terms(x, squared_distances) for x in (a, b))
            return self._convert_to_cosine(squared_distances + a_terms + b_terms, exact_ties=False)
        return backend.sqrt(squared_distances) if self.distance == "euclidean" else squared_distances

    def _compute_negated_products(self, a: Array, b: Array) -> Array:
        """Return the negated inner products. With `use_differences`, equal rows give equal products."""
        backend, xp, negated = self.backend, self.backend.xp, -a
        if not self.use_differences:
            return backend.compute_inner_products(negated, b)
        row_slices = split_into_slices(a.shape[0], backend.get_chunk_size(b.shape[0] * b.shape[1]))
        return xp.concat([xp.sum(negated[row_slice, None, :] * b, axis=2) for row_slice in row_slices])

    def _compute_zero_vector_terms(self, points: Array, squared_distances: Array) -> Array:
        """Return 1 for each zero vector and 0 for other points, in the dtype of `squared_distances`.

        Adding these terms puts a zero vector at cosine distance 1 from every other row, as in scikit-learn.
        """
        return self.backend.astype(self.backend.compute_squared_norms(points) == 0, squared_distances.dtype)

    def _convert_to_cosine(self, squared_distances: Array, exact_ties: bool) -> Array:
        """Return cosine distances, given the squared distances between unit vectors.

        Normalizing rounds the rows, which separates parallel rows and breaks ties between equal angles. So
        tiny distances are set to 0, and with `exact_ties` the large ones are quantized.
        """
        xp = self.backend.xp
        if exact_ties and self.backend.has_float64:
            quantized = xp.round(squared_distances * 2.0**41) / 2.0**41
            squared_distances = xp.where(squared_distances > 2.0**-10, quantized, squared_distances)
        return xp.where(squared_distances < PARALLEL_TOLERANCE, 0.0, squared_distances) / 2

    def _compute_squares_by_product(self, a: Array, b: Array, is_diagonal: bool) -> Array:
        """Return squared Euclidean distances from a matrix product of the centered points."""
        backend, xp = self.backend, self.backend.xp
        # With few features, many pairs are close enough for a float32 product to cancel.
        use_float32 = not backend.has_float64 or (self.use_float32 and a.shape[1] > 4)
        if use_float32:
            # Rows are sorted by cluster, so centering at the block's mean keeps close pairs accurate.
            origin = backend.select_origin(a)
            left = center_points(backend, origin, a, dtype=xp.float32)
            # Smaller norms would underflow in float32.
            use_float32 = not backend.has_float64 or self.check_or_defer(xp.max(left.squared_norms) > 1e-24)
        if not use_float32:
            origin = backend.astype(backend.select_row_origin(a))  # keeps integer coordinates exact
            left = center_points(backend, origin, a)
        right = left if a is b else center_points(backend, origin, b, dtype=left.centered.dtype)
        diagonal_offset = 0 if is_diagonal else None
        if self.deferred_precision_flags is None or not self.can_defer_checks:
            return self._compute_checked_squares(left, right, diagonal_offset)
        squared_distances, _, has_cancellation = compute_product_distances(
            backend, left, right, diagonal_offset
        )
        self.deferred_precision_flags.append(has_cancellation)
        return squared_distances

    def _compute_checked_squares(self, left: Points, right: Points, diagonal: int | None) -> Array:
        """Return squared distances from a matrix product, after recomputing those that cancel in it."""
        backend = self.backend
        min_ratio = TRUSTED_FOR_TIES if self.use_tie_precision else TRUSTED_FLOAT64
        if not self.recenters_groups:
            return compute_squared_distances(backend, left, right, diagonal, min_ratio)
        squares, thresholds, has_cancellation = compute_product_distances(
            backend, left, right, diagonal, min_ratio
        )
        if not bool(has_cancellation):
            return squares

        def compute_submatrix(row_indices: Array, column_indices: Array) -> Array:
            a, b = backend.take(left.stored, row_indices), backend.take(right.stored, column_indices)
            return self._replace(recenters_groups=False)._compute_squares_by_product(a, b, is_diagonal=False)

        squares, thresholds = recompute_tight_groups(backend, squares, thresholds, compute_submatrix)
        if thresholds is None:
            return squares
        return correct_cancellation(backend, left, right, diagonal, squares, thresholds)


class DistanceSetup(NamedTuple):
    """The distance, scale and precision that all partitions of the data have in common."""

    name: str
    scale: float
    """The power of two that X is divided by."""
    allows_float32: bool
    work_estimate: int
    """The problem size by which the compute backend is selected."""

    @property
    def output_scale(self) -> float:
        """The factor that converts a computed distance to the units of X."""
        return self.scale * self.scale if self.name in ("sqeuclidean", "inner_product") else self.scale

    def normalize_partition(self, partition: Partition) -> Partition:
        """Return `partition` with its rows divided by `scale`, and at unit length for the cosine distance."""
        scale = None if self.scale == 1 else self.scale
        return partition.replace(scale=scale, unit_length=self.name == "cosine")

    def make_distance_function(self, partition: Partition, *, allow_float32: bool = True) -> DistanceFunction:
        """Return the distance function of the normalized rows, detached from autograd."""
        backend = partition.select_detached_backend(self.work_estimate)
        detached = self.normalize_partition(partition).detach(backend)
        use_float32 = allow_float32 and self.allows_float32 and backend.has_float32_products()
        return DistanceFunction(detached, self.name, use_float32)


def _has_tiny_values(partition: Partition) -> bool:
    """Return whether two rows could differ by so little that the squared difference underflows in float32."""
    backend, xp = partition.backend, partition.backend.xp

    def reduce_chunk(chunk: Partition) -> Array:
        magnitudes = xp.abs(backend.astype(detach(chunk.gather_stored_rows()), xp.float32))
        return xp.any((magnitudes < 2.0**-36) & (magnitudes > 0))

    return bool(partition.reduce_chunks(reduce_chunk, or_, partition.n_features))


def _compute_min_weight(partition: Partition) -> float:
    return 1.0 if partition.weights is None else float(partition.backend.xp.min(partition.weights))


def _select_scale(backend: Backend, distance: str, magnitude: float) -> float:
    """Return the power of two to divide X by, given its largest absolute value."""
    if distance == "cosine" or 2.0**-20 < magnitude < 2.0**20:
        return 1.0
    if distance == "sqeuclidean":
        # The variance of squared distances is a fourth power of X, so X is scaled to a magnitude near 1.
        _, exponent = math.frexp(magnitude)
        return math.ldexp(0.5, max(exponent, -1020 if backend.has_float64 else -120))
    return float(compute_safe_scale(backend, backend.full((), magnitude)))


def make_distance_setup(data: Data, distance: str) -> DistanceSetup:
    backend, datasets = data.backend, [data, data.reference] if data.reference else [data]
    work_estimate = data.n_rows * (data.reference or data).n_rows // 4
    if distance == "precomputed":
        return DistanceSetup(distance, 1.0, False, work_estimate)
    magnitude = max(
        dataset.reduce(lambda partition: float(partition.compute_magnitude()), max) for dataset in datasets
    )
    scale = _select_scale(backend, distance, magnitude)
    weights_fit_float32 = 2.0**-40 < data.total_weight / data.n_rows < 2.0**40
    if weights_fit_float32 and data.weight_eps:  # one cluster's weights may be far below the mean
        weights_fit_float32 = data.reduce(_compute_min_weight, min) > 2.0**-80
    values_fit_float32 = 2.0**-20 < magnitude < 2.0**40 and all(dataset.fits_float32 for dataset in datasets)
    allows_float32 = weights_fit_float32 and values_fit_float32
    if allows_float32 and distance in ("euclidean", "sqeuclidean") and backend.has_float32_products():
        allows_float32 = not any(dataset.reduce(_has_tiny_values, or_) for dataset in datasets)
    return DistanceSetup(distance, scale, allows_float32, work_estimate)


@statistic(syncs=True, needs_rows=True, validate=precomputed.validate_matrix)
def distance_setup(context: Context, distance: str) -> DistanceSetup:
    data = context.data
    if data.backend.is_differentiable:
        partition = data.gather_rows()
        data = partition.detach(partition.select_detached_backend(0))
    return make_distance_setup(data, distance)
