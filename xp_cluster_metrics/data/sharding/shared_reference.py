"""Checks that every rank of a `torch.distributed` group passed the same `reference`, in any row order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...backends.arrays import Array, HostArray, to_host
from ...backends.operations.operation import FLOAT64_TOLERANCE
from ..data import Data, Partition
from ..inputs import Inputs
from ..reference_set import prepare_reference
from .torch_distributed import all_gather_results

_DIRECTION_COUNT = 8
# Relative to the width of the projections' range. The ranges of two shards of a gallery differ by more.
_RANGE_TOLERANCE = 2.0**-5
# Relative to the projections' magnitude. Each rank may have computed its features in half precision.
_LOW_PRECISION_TOLERANCE = 2.0**-7


class _ReferenceSummary(NamedTuple):
    class_sizes: dict[Any, int]
    extremes: HostArray
    """The maxima and the negated minima of the rows' projections on fixed random directions."""
    tolerance: float


def _summarize_reference(reference: Any) -> _ReferenceSummary:
    backend, xp = reference.backend, reference.backend.xp
    counts = np.bincount(to_host(reference.codes), minlength=reference.n_clusters).tolist()
    class_sizes = {label: n for label, n in zip(reference.cluster_labels.tolist(), counts, strict=True) if n}
    host_directions = np.random.default_rng(0).standard_normal((reference.n_features, _DIRECTION_COUNT))
    directions = backend.asarray(host_directions / (4 * reference.n_features), backend.float_dtype)

    def project_chunk(chunk: Partition) -> Array:
        projections = chunk.gather_values() @ directions
        return xp.stack([xp.max(projections, axis=0), -xp.min(projections, axis=0)])

    elements_per_row = backend.count_stored_per_row(reference.X) + _DIRECTION_COUNT
    with backend.enter_compute_context():
        extremes = to_host(reference.reduce_chunks(project_chunk, xp.maximum, elements_per_row))
    rounding_tolerance = _LOW_PRECISION_TOLERANCE if reference.is_low_precision else FLOAT64_TOLERANCE
    tolerance = _RANGE_TOLERANCE * extremes.sum(axis=0).max() + rounding_tolerance * np.abs(extremes).max()
    return _ReferenceSummary(class_sizes, extremes, float(tolerance))


def _is_same_reference(a: _ReferenceSummary | None, b: _ReferenceSummary | None) -> bool:
    if a is None or b is None:
        return a is b
    tolerance = max(a.tolerance, b.tolerance)
    return a.class_sizes == b.class_sizes and np.allclose(a.extremes, b.extremes, rtol=0, atol=tolerance)


def load_with_shared_reference(load_data: Callable[[Any, Inputs], Data], group: Any, inputs: Inputs) -> Data:
    """Return `load_data(group, inputs)`. Raise on all ranks if their references are invalid or differ."""

    def summarize_local_reference() -> _ReferenceSummary | None:
        nonlocal inputs
        if inputs.reference is None:
            return None
        inputs, reference = prepare_reference(inputs)
        return _summarize_reference(reference)

    summaries = all_gather_results(group, summarize_local_reference)
    if not all(_is_same_reference(summaries[0], summary) for summary in summaries):
        row_counts = [summary and sum(summary.class_sizes.values()) for summary in summaries]
        raise ValueError(
            f"The ranks passed references with different features or labels, of {row_counts} rows. Every "
            "rank must pass the same whole reference."
        )
    return load_data(group, inputs)
