"""Calls on an accelerator that lack `n_clusters`, in two host syncs.

One sync reads the range of the labels, which lets the sync-free code run. Another reads whether all its
scores are regular. If not, the caller repeats the call with syncs, which raises, warns or refines as needed.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from ..backends import Backend, get_backend, select_compute_backend
from ..backends.arrays import (
    FLOAT64_EPS,
    Array,
    HostArray,
    get_dtype_name,
    get_eps,
    is_array,
    is_compiling,
    to_host,
)
from ..backends.operations.padded_segments import MIN_PADDED_ELEMENTS
from ..backends.operations.ranges import stack_label_ranges
from ..backends.operations.row_view import MAX_ATOMIC_ELEMENTS
from ..backends.selection import is_computed_on_host
from ..data.inputs import Inputs
from ..statistics.context import Context, Plan
from ..statistics.moments import cluster_factors
from ..statistics.statistic import can_avoid_sync
from .requests import Request, RequestGroup

_LABEL_DTYPES = ("int64", "int32", "int16", "int8", "uint8", "bool", "float64", "float32")
# Sync-free code computes with every label in the range, even if it doesn't occur, and with pairs of
# centroids.
_MAX_LABEL_COUNT, _MAX_TABLE_ENTRIES, _MAX_CENTROID_DIFFERENCES = 4096, 2**22, 2**30
_NEGLIGIBLE_LABEL_COUNT = 256

type LabelCounts = dict[str, Any]
"""Values for the `n_clusters` and `n_classes` that the caller omitted."""


def _can_read_range(backend: Backend, labels: Any) -> bool:
    """Return whether `labels` is a non-empty numeric vector or column, in NumPy or on the same device."""
    if not is_array(labels) or get_dtype_name(labels) not in _LABEL_DTYPES:
        return False
    if not labels.ndim or not labels.shape[0] or tuple(labels.shape[1:]) not in ((), (1,)):
        return False
    if type(labels) is HostArray:
        return True
    label_backend = get_backend(labels)
    return not label_backend.is_traced and label_backend.shares_arrays_with(backend)


def _read_ranges(backend: Backend, labelings: dict[int, Array]) -> dict[int, list[float]]:
    """Return the minimum and the maximum of each labeling. One sync reads all those on the device."""
    ranges = {key: [x.min().item(), x.max().item()] for key, x in labelings.items() if type(x) is HostArray}
    if device_labelings := {key: x for key, x in labelings.items() if key not in ranges}:
        with backend.enter_compute_context():
            stacked_ranges = to_host(stack_label_ranges(backend, list(device_labelings.values())))
        ranges.update(zip(device_labelings, stacked_ranges.tolist(), strict=True))
    return ranges


def _select_backend(inputs: Inputs, plan: Plan) -> Backend | None:
    """Return the backend of `inputs`, if sync-free code is as accurate for them and syncs would dominate."""
    primary = inputs.X if inputs.uses_X else inputs.y_pred
    if plan.requires_sync or is_computed_on_host(primary) or inputs.has_static_sizes or not is_array(primary):
        return None
    has_other_inputs = any(
        x is not None for x in (inputs.sample_weight, inputs.batch_dims, inputs.contingency, inputs.centroids)
    )
    if has_other_inputs or cluster_factors.is_in(plan) or is_compiling():
        return None
    output_backend = get_backend(primary)
    if output_backend.is_traced or not output_backend.has_float64:
        return None
    backend = select_compute_backend(output_backend, primary, 0)
    if backend.on_cpu or (plan.syncs and not backend.kernels):
        return None
    for labels in (inputs.y_pred,) if inputs.y_true is None else (inputs.y_pred, inputs.y_true):
        if not _can_read_range(backend, labels):
            return None
    if inputs.uses_X and not (primary.ndim == 2 and get_eps(primary) > FLOAT64_EPS):
        return None
    max_element_count = MAX_ATOMIC_ELEMENTS if backend.kernels else MIN_PADDED_ELEMENTS - 1
    return backend if math.prod(primary.shape) <= max_element_count else None


def _select_label_counts(group: RequestGroup, ranges: dict[int, list[float]]) -> LabelCounts | None:
    """Return the counts under which `group` needs no sync, or None if the labels can't serve as codes.

    `ranges` maps the `id` of each labeling to its minimum and maximum.
    """
    inputs = group.inputs
    counts: LabelCounts = {}
    for name, labels, dropped_label in (
        ("n_clusters", inputs.y_pred, inputs.noise_label),
        ("n_classes", inputs.y_true, inputs.ignore_index),
    ):
        if dropped_label is not None and not isinstance(dropped_label, Integral):
            return None  # dropping a fractional label would suppress its error
        if labels is not None:
            minimum, maximum = ranges[id(labels)]
            max_count = min(_MAX_LABEL_COUNT, max(_NEGLIGIBLE_LABEL_COUNT, labels.shape[0]))
            if (minimum < 0 and minimum != dropped_label) or not 0 <= maximum < max_count:
                return None
            counts[name] = int(maximum) + 1
    n_clusters = counts["n_clusters"]
    entry_count = n_clusters * (inputs.X.shape[1] if inputs.uses_X else counts.get("n_classes", 1))
    if entry_count > _MAX_TABLE_ENTRIES or (
        inputs.uses_X and n_clusters * entry_count > _MAX_CENTROID_DIFFERENCES
    ):
        return None
    counts = {name: count for name, count in counts.items() if getattr(inputs, name) is None}
    if group.plan.syncs and not can_avoid_sync(group.plan, inputs._replace(**counts).validate()):
        return None
    return counts


def infer_label_counts(groups: Sequence[RequestGroup]) -> dict[int, LabelCounts]:
    """Return the counts of the groups that suit speculation, by group index. If any may, this syncs once."""
    backends = [_select_backend(group.inputs, group.plan) for group in groups]
    if not (backend := next(filter(None, backends), None)):
        return {}
    selected = {i: groups[i] for i, x in enumerate(backends) if x and x.shares_arrays_with(backend)}
    labelings = {
        id(x): x
        for group in selected.values()
        for x in (group.inputs.y_pred, group.inputs.y_true)
        if x is not None
    }
    ranges = _read_ranges(backend, labelings)
    return {i: counts for i, group in selected.items() if (counts := _select_label_counts(group, ranges))}


def score_with_label_counts(
    groups: Sequence[RequestGroup],
    counts_by_group: dict[int, LabelCounts],
    make_context: Callable[[Inputs, Plan], Context],
    compute_score: Callable[[Request, Context], Array],
) -> tuple[dict[str, Array], Array]:
    """Return the scores of the groups in `counts_by_group`, and whether all are regular, without a sync.

    A label outside its count makes a score irregular.
    """
    scores: dict[str, Array] = {}
    flags: list[Array] = []
    for i, counts in counts_by_group.items():
        context = make_context(groups[i].inputs._replace(**counts), groups[i].plan)
        context.regularity = flags
        scores.update({key: compute_score(request, context) for key, request in groups[i].requests.items()})
    with context.backend.enter_compute_context():
        # `flags` is empty if every context was allowed to sync, and so has checked its scores itself.
        flags = flags or [context.backend.full((), True, context.xp.bool)]
        return scores, flags[0] if len(flags) == 1 else context.xp.all(context.xp.stack(flags))


def score_speculatively(
    groups: Sequence[RequestGroup],
    make_context: Callable[[Inputs, Plan], Context],
    compute_score: Callable[[Request, Context], Array],
) -> dict[str, Array]:
    """Return the scores of the `groups` for which this succeeds. The caller computes the others."""
    if not (counts_by_group := infer_label_counts(groups)):
        return {}
    scores, is_regular = score_with_label_counts(groups, counts_by_group, make_context, compute_score)
    return scores if to_host(is_regular) else {}
