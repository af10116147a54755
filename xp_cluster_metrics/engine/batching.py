"""Per-item scores of a batch: several items per pass if the statistics support it, and one otherwise."""

import math
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

from ..backends import Backend, get_backend
from ..backends.arrays import Array, detach, is_compiling, is_symbolic, split_into_slices
from ..backends.backend import BYTES_PER_ELEMENT
from ..data.inputs import Inputs
from ..data.labels import encode_as_categorical
from ..data.soft import Soft
from ..data.validation import as_label_array
from ..errors import combine_warnings
from ..statistics.context import Plan
from .requests import Request, RequestGroup


class Scores(NamedTuple):
    """The per-item results of a batch, by request key."""

    values: dict[str, Array]
    validity: dict[str, Array | None]
    """Whether each item's input was valid. None if invalid input would have raised instead."""
    has_samples: Array | bool
    """Whether each item has at least one sample to score."""
    output_backend: Backend


def _encode_undeclared_labelings(inputs: Inputs) -> Inputs:
    """Encode each labeling whose `n_clusters` or `n_classes` is None, so that its label count is known."""
    encoded: dict[str, Any] = {}
    for name, label_count in (("y_pred", inputs.n_clusters), ("y_true", inputs.n_classes)):
        if label_count is None and (labels := getattr(inputs, name)) is not None:
            encoded[name] = encode_as_categorical(labels, name)
    return inputs._replace(**encoded)


def _compute_items_per_pass(inputs: Inputs, plan: Plan, backend: Backend, rows_per_item: int) -> int:
    """Return how many batch items fit in `working_memory`. Large items gain nothing from sharing a pass."""
    if inputs.contingency is not None:
        return inputs.contingency.shape[0]
    if is_symbolic(inputs.y_pred.shape[0]):
        return sys.maxsize
    n_clusters = inputs.n_clusters or len(inputs.y_pred.categories)
    if inputs.X is None:
        n_classes = 1 if inputs.y_true is None else inputs.n_classes or len(inputs.y_true.categories)
        table_entry_count = n_clusters * n_classes
        if not inputs.has_static_sizes and table_entry_count > 2**14 + 4 * rows_per_item:
            return 1  # the items use different labels, so a table over all labels would be mostly empty
        element_counts = [table_entry_count, rows_per_item // 4]
    else:
        n_features = inputs.X.shape[1]
        element_counts = [max(rows_per_item, n_clusters) * n_features]
        for count_elements in plan.get_traits("elements_per_item").values():
            element_counts.append(count_elements(rows_per_item, n_clusters, n_features))
    soft_labelings = [y for y in (inputs.y_pred, inputs.y_true) if type(y) is Soft]
    element_counts += [rows_per_item * y.q.shape[1] for y in soft_labelings]
    return max(1, backend.working_memory // BYTES_PER_ELEMENT // max(element_counts))


def _get_score_shape(request: Request, inputs: Inputs) -> tuple[int, ...]:
    """Return the shape of one item's score."""
    if not request.is_per_query:
        return ()
    return (math.prod(as_label_array(inputs.y_pred, "y_pred").shape[inputs.batch_dims :]),)


def score_items(group: RequestGroup, compute_scores: Callable[[Inputs], Scores]) -> Scores:
    """Return the scores of all batch items, as arrays with the batch shape.

    `compute_scores` is called once per pass, with several items or with one item as an unbatched problem.
    """
    (flat_inputs, batch_shape), plan, keys = group.inputs.flatten_batch(), group.plan, list(group.requests)
    tables, item_count = flat_inputs.contingency, math.prod(batch_shape)
    flat_inputs = flat_inputs._replace(in_batch=True)
    flat_inputs = flat_inputs.validate() if tables is None else flat_inputs
    primary_input = next(x for x in (tables, flat_inputs.X, flat_inputs.y_pred) if x is not None)
    backend = get_backend(detach(primary_input.q if type(primary_input) is Soft else primary_input))
    if not item_count:
        with backend.enter_compute_context():
            empty_values = {
                key: backend.zeros(*batch_shape, *_get_score_shape(request, group.inputs))
                for key, request in group.requests.items()
            }
            return Scores(empty_values, dict.fromkeys(keys), False, backend)
    rows_per_item = 1 if tables is not None else flat_inputs.y_pred.shape[0] // item_count
    items_per_pass = 1
    if rows_per_item and not (plan.syncs or flat_inputs.is_lazy_array):
        encoded_inputs = flat_inputs if tables is not None else _encode_undeclared_labelings(flat_inputs)
        items_per_pass = _compute_items_per_pass(encoded_inputs, plan, backend, rows_per_item)
        flat_inputs = encoded_inputs if items_per_pass > 1 else flat_inputs

    def select_items(item_slice: slice) -> Inputs:
        batch_size = 0 if items_per_pass == 1 else item_slice.stop - item_slice.start
        if tables is not None:
            contingency = tables[item_slice if batch_size else item_slice.start, ...]
            return flat_inputs._replace(contingency=contingency, batch_size=batch_size)
        return flat_inputs.slice_items(item_slice, rows_per_item, bool(batch_size))

    item_slices = split_into_slices(item_count, items_per_pass)
    with nullcontext() if is_compiling() else combine_warnings():
        pass_results = [compute_scores(select_items(item_slice)) for item_slice in item_slices]
    output_backend = pass_results[0].output_backend
    xp = output_backend.xp

    def concatenate_passes(pass_values: list[Any]) -> Array:
        """Return an array with the batch shape. Each pass has a value per item, or a scalar to broadcast."""
        if len(pass_values) == 1 and getattr(pass_values[0], "shape", None) == batch_shape:
            return pass_values[0]
        arrays = []
        for value, item_slice in zip(pass_values, item_slices, strict=True):
            is_bool = type(value) is bool
            array = output_backend.full((), value, xp.bool) if is_bool else output_backend.asarray(value)
            item_shape = array.shape if items_per_pass == 1 else ()  # `average=None` gives a vector
            arrays.append(xp.broadcast_to(array, (item_slice.stop - item_slice.start, *item_shape)))
        return xp.reshape(xp.concat(arrays), (*batch_shape, *item_shape))

    with output_backend.enter_compute_context():
        values = {key: concatenate_passes([result.values[key] for result in pass_results]) for key in keys}
        validity = {}
        for key in keys:
            flags = [result.validity[key] for result in pass_results]
            validity[key] = None if flags[0] is None else concatenate_passes(flags)
        has_samples = concatenate_passes([result.has_samples for result in pass_results])
        return Scores(values, validity, has_samples, output_backend)
