"""The distances between centroids from a device kernel, with a hand-written gradient."""

from ...backends.arrays import Array, detach
from ...backends.operations.separation import Separation, reduce_centroid_pairs
from ..autodiff import select_kernel_backend
from ..clusters import Clusters

_MAX_DIFFERENCES = 2**31  # K²·D; above this, matrix products are faster despite their launches


def reduce_separation_by_kernel(stats: Clusters, radius_sums: Array) -> Separation | None:
    """Return the reductions, or None if no kernel applies. `distance_sums` gets no gradient."""
    backend, pair_count = stats.backend, stats.n_clusters**2
    kernel_backend = select_kernel_backend(backend, reduce_centroid_pairs, stats.moments.offsets)
    if not kernel_backend or stats.counts.ndim > 1:
        return None
    if pair_count * stats.n_features > _MAX_DIFFERENCES or pair_count > backend.get_chunk_size(1):
        return None
    detached = stats.detach(kernel_backend)
    central = detached.moments.central
    result = reduce_centroid_pairs(kernel_backend, central, detach(radius_sums))
    if not backend.is_differentiable:
        return result

    def compute_vjp(
        _offsets: Array,
        _radius_sums: Array,
        grad_nearest: Array | None,
        grad_farthest: Array | None,
        grad_overlap: Array | None,
    ) -> tuple[Array, Array | None]:
        # Each term lists the other clusters, and twice the gradient of the squared distances to them.
        terms, grad_radius_sums, xp = [], None, backend.xp
        for grad, squares, others in (
            (grad_nearest, result.nearest, result.nearest_cluster),
            (grad_farthest, result.farthest, result.farthest_cluster),
        ):
            if grad is not None:
                terms.append((others, xp.where((squares > 0) & (squares < xp.inf), 2 * grad, 0.0)))
        if grad_overlap is not None:
            grad_radii = grad_overlap * result.overlap_factor
            terms.append((result.overlap_cluster, -grad_radii * result.overlap * result.overlap_factor))
            grad_radii = backend.scatter_add(grad_radii, result.overlap_cluster, grad_radii)
            grad_radius_sums = detached.divide_by_counts(grad_radii)
        centered, grad_offsets = detached.centered_centroids, None
        for others, factors in terms:
            grad_pairs = factors[:, None] * (centered - backend.take(centered, others))
            gradient = backend.scatter_add(grad_pairs, others, -grad_pairs)
            grad_offsets = gradient if grad_offsets is None else grad_offsets + gradient
        return grad_offsets, grad_radius_sums

    def recompute_outputs(offsets: Array, radius_sums: Array) -> tuple[Array, ...]:
        recomputed = reduce_centroid_pairs(backend, central._replace(offsets=offsets), radius_sums)
        return recomputed.nearest, recomputed.farthest, recomputed.overlap

    nearest, farthest, overlap = backend.apply_custom_vjp(
        (stats.moments.offsets, radius_sums),
        (result.nearest, result.farthest, result.overlap),
        compute_vjp,
        recompute_outputs,
    )
    return result._replace(nearest=nearest, farthest=farthest, overlap=overlap)
