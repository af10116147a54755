"""The total weight of each predicted label in an accumulator's state."""

import math
from typing import Any

from ..backends import Backend
from ..backends.arrays import Array
from ..backends.selection import get_host_backend
from ..errors import NoRowsError
from .schema import StateSchema
from .state import AccumulatorState, concatenate_kept_rows


def compute_cluster_sizes(state: AccumulatorState | None, schema: StateSchema) -> Array:
    """Implement `Accumulator.get_cluster_sizes`."""
    if schema.item_metric_count:
        raise ValueError(
            "With batch_reduction='mean', the accumulator stores scores and no labels. Pass "
            "batch_reduction='none' for the sizes per item, or batch_dims=0 to pool the items."
        )
    if state is None:
        if schema.has_streams:
            raise NoRowsError("The batch shape is unknown: call update() before get_cluster_sizes().")
        return get_host_backend().zeros(schema.n_clusters or 0)
    backend, output, streams = state.data.backend, state.data.output_backend, state.streams or (state,)
    label_count = schema.n_clusters or streams[0].codebook_size
    with backend.enter_compute_context():
        results = [_sum_label_weights(stream, schema) for stream in streams]
        indices_by_label = None
        if not label_count:
            used_labels = sorted({label for _, labels in results for label in labels or ()})
            indices_by_label = {label: index for index, label in enumerate(used_labels)}
            label_count = len(used_labels)
        stream_sizes = []
        for stream, (sizes, labels) in zip(streams, results, strict=True):
            if labels is not None:
                indices = [int(x) if indices_by_label is None else indices_by_label[x] for x in labels]
                sizes = _scatter_weights(backend, sizes, indices, label_count)
            is_valid = stream.data.is_valid
            stream_sizes.append(sizes if is_valid is None else backend.xp.where(is_valid, sizes, math.nan))
        stacked = backend.xp.reshape(backend.xp.stack(stream_sizes), (*state.batch_shape, label_count))
        return output.to_result(stacked, output.float_dtype)


def _scatter_weights(backend: Backend, weights: Array, indices: list[int], label_count: int) -> Array:
    if not indices:
        return backend.zeros(label_count)
    return backend.segment_sum(weights, backend.asarray(indices, backend.int_dtype), label_count)


def _sum_label_weights(state: AccumulatorState, schema: StateSchema) -> tuple[Array, list[Any] | None]:
    """Return the positive weights and their labels, or all weights and None if the labels are the codes."""
    backend, n_clusters = state.data.backend, state.data.n_clusters
    if state.moments:
        weights = state.moments.counts
    elif state.tables or not state.kept_rows:
        weights = backend.zeros(n_clusters)
        for table in state.tables:
            coo = table.to_coo(backend)
            weights = weights + backend.astype(backend.segment_count(coo.clusters, n_clusters, coo.counts))
    else:
        return _sum_kept_row_weights(state, schema)
    if state.dense_sizes.n_clusters:
        return weights, None
    used_codes = backend.flatnonzero(weights > 0)
    labels = state.cluster_index.labels[get_host_backend().asarray(used_codes)]
    return backend.take(weights, used_codes), labels.tolist()


def _sum_kept_row_weights(state: AccumulatorState, schema: StateSchema) -> tuple[Array, list[Any]]:
    host, backend, kept_rows = get_host_backend(), state.data.backend, concatenate_kept_rows(state)
    labels = kept_rows.y_pred.categories.tolist()
    row_weights = None if kept_rows.weights is None else host.asarray(kept_rows.weights, host.float_dtype)
    weights = host.segment_count(kept_rows.y_pred.codes, len(labels), row_weights)
    used_codes = [code for code, label in enumerate(labels) if weights[code] and label != schema.noise_label]
    return backend.asarray(weights[used_codes], backend.float_dtype), [labels[code] for code in used_codes]
