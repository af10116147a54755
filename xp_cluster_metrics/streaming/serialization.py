"""Saves an accumulator's state as a flat, versioned dict, and validates and loads such a dict."""

import math
from collections.abc import Mapping
from typing import Any

from ..backends import get_backend, select_compute_backend
from ..backends.arrays import FLOAT64_EPS, Array, get_dtype_kind, get_dtype_name, is_array, to_host
from ..backends.selection import get_host_backend
from ..data.data import Data
from ..data.host_labels import encode_on_host
from ..data.labels import Categorical, LabelIndex, make_label_array
from ..data.table import Table
from ..data.validation import make_csr_array, split_matrix
from ..statistics.context import Plan
from ..statistics.contingency.table import table
from ..statistics.moments import Moments, cluster_factors, column_squares, moments, pooled_factor
from .item_means import make_item_state
from .item_streams import make_stream_state
from .kept_rows import KeptRows
from .label_serialization import deserialize_labels, serialize_labels
from .legacy import migrate_state_dict
from .schema import DenseSizes, StateSchema
from .state import AccumulatorState, concatenate_kept_rows, has_extreme_values, move_state

FORMAT_VERSION = 3


def save_state(state: AccumulatorState) -> dict[str, Any]:
    """Return the entries of a compacted `state`. Arrays are copied, to the host unless they are tensors."""
    if state.streams:
        return {"streams.shape": list(state.batch_shape)} | {
            f"streams.{index}.{key}": value
            for index, stream in enumerate(state.streams)
            for key, value in save_state(stream).items()
        }
    data, cluster_labels = state.data, serialize_labels(state.cluster_index.labels.tolist())
    state_dict = {
        "n_rows": data.n_rows,
        "n_features": data.n_features,
        "total_weight": data.total_weight,
        "weight_eps": data.weight_eps,
        "counted_weight": state.not_ignored_weight,
        "predates_y_true": state.predates_y_true or None,
    }
    sections: dict[str, dict[str, Any]] = {}
    with data.backend.enter_compute_context():
        if state.moments:
            arrays = state.moments._asdict()
            sections["moments"] = {
                "unit": arrays.pop("scale") or 1.0,
                **arrays,
                "labels": cluster_labels,
                "rounding": data.eps,
                "valid": data.is_valid,
            }
        for counts, (_, n_clusters), classes, clusters in state.tables:
            sections["table"] = {
                "counts": counts,
                "cells": None if classes is None else classes * n_clusters + clusters,
                "classes": serialize_labels(state.class_index.labels.tolist()),
                "labels": cluster_labels,
                "valid": data.is_valid,
            }
        if state.item_totals is not None:
            sections["items"] = {"totals": state.item_totals}
        if state.codebook_size:
            sections["codebook"] = {"size": state.codebook_size, "totals": state.codebook_totals}
        if state.kept_rows:
            sections["rows"] = _save_kept_rows(concatenate_kept_rows(state))
        for section, entries in sections.items():
            state_dict |= {f"{section}.{key}": value for key, value in entries.items()}
        return {
            key: data.output_backend.copy_for_checkpoint(value) if is_array(value) else value
            for key, value in state_dict.items()
            if value is not None
        }


def _save_kept_rows(kept_rows: KeptRows) -> dict[str, Any]:
    def serialize_labeling(labeling: Categorical) -> list[Any]:
        categories = serialize_labels(labeling.categories.tolist())
        return list(map(categories.__getitem__, labeling.codes.tolist()))

    X, y_pred, y_true, weights, groups = kept_rows
    return {
        **split_matrix(X),
        "dtype": get_dtype_name(X),
        "labels": serialize_labeling(y_pred),
        "classes": y_true and serialize_labeling(y_true),
        "groups": groups and serialize_labeling(groups),
        "weights": get_host_backend().full(y_pred.shape, 1.0) if weights is None else weights,
    }


def load_state(state_dict: Mapping[str, Any], schema: StateSchema) -> AccumulatorState | None:
    """Return the validated state on the backend of the saved arrays, or None if it has no batches."""
    try:
        state_dict = migrate_state_dict(state_dict, schema)
        has_content = any(key == "n_rows" or "." in key for key in state_dict)
        if state_dict["has_batches"] and not has_content:
            raise _make_invalid_state_error(
                "'has_batches' is True, but there are no statistics or rows. torch.distributed.checkpoint "
                "loads only the keys of the state that it overwrites, so give it (state_dict(),), a tuple, "
                "under a different key on each rank"
            )
        if not has_content:
            return None
        if schema.has_streams:
            return _load_streams(state_dict, schema)
        state = (_load_item_state if schema.item_metric_count else _load_pooled_state)(state_dict, schema)
        state = _load_codebook_totals(state_dict, state)
        return state._replace(predates_y_true=bool(state_dict.get("predates_y_true")))
    except KeyError as error:
        raise _make_invalid_state_error(f"the key {error.args[0]!r} is missing") from None
    except (TypeError, IndexError, AttributeError) as error:
        raise _make_invalid_state_error(str(error)) from error


def _make_invalid_state_error(reason: str) -> ValueError:
    return ValueError(f"Invalid state_dict: {reason}.")


def _has_section(state_dict: Mapping[str, Any], section: str) -> bool:
    prefix = f"{section}."
    return any(key.startswith(prefix) for key in state_dict)


def _load_streams(state_dict: Mapping[str, Any], schema: StateSchema) -> AccumulatorState:
    """Return the state of an accumulator with a pooled state per batch item."""
    batch_shape = tuple(state_dict["streams.shape"])
    entries_by_index: dict[str, dict[str, Any]] = {}
    for key, value in state_dict.items():
        if key.startswith("streams.") and key != "streams.shape":
            index, _, name = key.removeprefix("streams.").partition(".")
            entries_by_index.setdefault(index, {})[name] = value
    if not 0 < math.prod(batch_shape) == len(entries_by_index):
        raise _make_invalid_state_error(
            f"'streams.shape' is {list(batch_shape)}, but there are keys of {len(entries_by_index)} streams"
        )
    stream_entries = [entries_by_index[str(index)] for index in range(len(entries_by_index))]
    streams = [_load_codebook_totals(x, _load_pooled_state(x, schema)) for x in stream_entries]
    # An empty stream is loaded on the host, so the stream with the most rows determines the backend.
    data = max(streams, key=lambda stream: stream.data.n_rows).data
    return make_stream_state([move_state(x, data.backend, data.output_backend) for x in streams], batch_shape)


def _load_codebook_totals(state_dict: Mapping[str, Any], state: AccumulatorState) -> AccumulatorState:
    """Return `state` with the section "codebook" of `state_dict`, if it has one."""
    if not _has_section(state_dict, "codebook"):
        return state
    centroid_count, backend = state_dict["codebook.size"], state.data.backend
    if type(centroid_count) is not int or centroid_count < 1:
        raise _make_invalid_state_error(f"'codebook.size' must be a positive integer, got {centroid_count!r}")
    if state.item_totals is not None:
        return state._replace(codebook_size=centroid_count)
    with backend.enter_compute_context():
        totals = backend.copy(backend.asarray(state_dict["codebook.totals"], backend.float_dtype))
    _validate_shape(totals, (2,), "codebook.totals")
    if not backend.is_traced and state.data.is_valid is None and not (to_host(totals) >= 0).all():
        raise _make_invalid_state_error(f"'codebook.totals' must be non-negative, got {to_host(totals)}")
    return state._replace(codebook_size=centroid_count, codebook_totals=totals)


def _load_item_state(state_dict: Mapping[str, Any], schema: StateSchema) -> AccumulatorState:
    """Return the state of an accumulator that averages scores over batch items."""
    backend = get_backend(state_dict["items.totals"], avoid_sync=schema.has_static_sizes)
    with backend.enter_compute_context():
        item_totals = backend.copy(backend.asarray(state_dict["items.totals"], backend.float_dtype))
    _validate_shape(item_totals, (schema.item_metric_count, 3), "items.totals")
    if not backend.is_traced:
        _sum_non_negative(to_host(item_totals)[:, 1:], "items.totals")
    return make_item_state(backend, item_totals)


def _load_pooled_state(state_dict: Mapping[str, Any], schema: StateSchema) -> AccumulatorState:
    """Return the state of an accumulator that scores the rows of all batches together."""
    sections = _select_statistic_sections(state_dict, schema)
    cluster_index = class_index = LabelIndex.from_labels()
    if sections:
        cluster_index = _load_label_index(state_dict, f"{sections[0]}.labels")
    if len(sections) > 1 and state_dict["table.labels"] != state_dict["moments.labels"]:
        raise _make_invalid_state_error("'moments.labels' and 'table.labels' must be equal")
    if "table" in sections:
        class_index = _load_label_index(state_dict, "table.classes")
    dense_sizes = schema.select_dense_sizes(state_dict["n_features"], on_cpu=True)
    if sections:  # an empty list of labels means that the labels are used directly as codes
        dense_sizes = DenseSizes(
            None if cluster_index.label_count else schema.n_clusters,
            None if class_index.label_count else schema.n_classes,
        )
    array_keys = ("moments.counts", "table.counts", "rows.X")
    example = next((state_dict[key] for key in array_keys if key in state_dict), None)
    output = get_backend(example, avoid_sync=schema.has_static_sizes and all(dense_sizes))
    backend = select_compute_backend(output, example, 0)
    flag_keys = (f"{section}.valid" for section in sections)
    flags = [backend.asarray(state_dict[key], backend.xp.bool) for key in flag_keys if key in state_dict]
    total_weight = state_dict["total_weight"]
    data = Data(
        backend=backend,
        output_backend=output,
        n_rows=max(0, state_dict["n_rows"]),
        n_clusters=dense_sizes.n_clusters or cluster_index.label_count,
        n_classes=dense_sizes.n_classes or class_index.label_count,
        n_features=state_dict["n_features"],
        eps=float(state_dict["moments.rounding"]) if "moments" in sections else FLOAT64_EPS,
        weight_eps=state_dict.get("weight_eps"),
        total_weight=total_weight if backend.is_traced else float(total_weight),
        is_valid=flags[0] & flags[-1] if flags else None,
    )
    if not 0 < data.eps < 1:
        raise _make_invalid_state_error(f"'moments.rounding' must be in (0, 1), got {data.eps!r}")
    has_kept_rows = schema.keeps_rows and (data.n_rows > 0 or _has_section(state_dict, "rows"))
    with backend.enter_compute_context():
        loaded_moments = _load_moments(state_dict, data, schema.plan) if "moments" in sections else None
        state = AccumulatorState(
            data,
            loaded_moments,
            (_load_table(state_dict, data),) if "table" in sections else (),
            (_load_kept_rows(state_dict, data),) if has_kept_rows else (),
            cluster_index,
            class_index,
            dense_sizes=dense_sizes,
            has_extreme_values=has_extreme_values(loaded_moments, backend),
        )
        if schema.ignore_index is not None:
            not_ignored_weight = backend.asarray(state_dict["counted_weight"], backend.float_dtype)
            state = state._replace(not_ignored_weight=backend.copy(not_ignored_weight))
        if not backend.is_traced and (data.is_valid is None or bool(data.is_valid)):
            _validate_values(state, schema)
    return state


def _select_statistic_sections(state_dict: Mapping[str, Any], schema: StateSchema) -> list[str]:
    """Return which of the sections "moments" and "table" must be loaded from `state_dict`."""
    if not (n_rows := state_dict["n_rows"]) > 0:
        if _has_section(state_dict, "moments") or _has_section(state_dict, "table"):
            raise _make_invalid_state_error(f"'n_rows' must be positive if there are counts, got {n_rows!r}")
        return []
    sections = [statistic.name for statistic in (moments, table) if statistic.is_in(schema.plan)]
    # Format 2 counted ignored rows in the moments and the kept rows, so those can exist without a table.
    is_table_optional = schema.ignore_index is not None and (schema.keeps_rows or "moments" in sections)
    if is_table_optional and not _has_section(state_dict, "table"):
        return [section for section in sections if section != "table"]
    return sections


def _load_label_index(state_dict: Mapping[str, Any], key: str) -> LabelIndex:
    labels = state_dict[key]
    index = LabelIndex.from_labels(deserialize_labels(labels))
    if index.label_count != len(labels):
        raise _make_invalid_state_error(
            f"{key!r} must not list a label twice, got {index.label_count} distinct among {len(labels)}"
        )
    return index


def _load_moments(state_dict: Mapping[str, Any], data: Data, plan: Plan) -> Moments:
    backend, n_clusters, n_features = data.backend, data.n_clusters, data.n_features
    shapes = {
        "counts": (n_clusters,),
        "anchors": (n_clusters, n_features),
        "offsets": (n_clusters, n_features),
        "squares": (n_clusters, n_features if column_squares.is_in(plan) else 1),
    }
    if cluster_factors.is_in(plan):
        shapes["cluster_roots"] = n_clusters, n_features, n_features
    if pooled_factor.is_in(plan):
        within_factor = state_dict["moments.within_root"]
        row_count = within_factor.shape[0] if is_array(within_factor) else len(within_factor)
        shapes["within_root"] = min(n_features, row_count), n_features
    arrays = {}
    for name, shape in shapes.items():
        arrays[name] = backend.copy(backend.asarray(state_dict[f"moments.{name}"], backend.float_dtype))
        _validate_shape(arrays[name], shape, f"moments.{name}")
    scale = state_dict["moments.unit"]
    if not 0 < scale < math.inf:
        raise _make_invalid_state_error(f"'moments.unit' must be positive and finite, got {scale!r}")
    return Moments(**arrays, scale=None if scale == 1 else scale)


def _load_table(state_dict: Mapping[str, Any], data: Data) -> Table:
    backend, shape, counts = data.backend, (data.n_classes, data.n_clusters), state_dict["table.counts"]
    counts = counts if is_array(counts) else to_host(counts)
    dtype = backend.float_dtype if get_dtype_kind(counts) == "f" else backend.int_dtype
    counts = backend.copy(backend.asarray(counts, dtype))
    if "table.cells" not in state_dict:
        _validate_shape(counts, shape, "table.counts")
        return Table(counts, shape)
    flat_indices = backend.asarray(state_dict["table.cells"], backend.int_dtype)
    if counts.ndim != 1 or counts.shape != flat_indices.shape:
        raise _make_invalid_state_error(
            "'table.counts' and 'table.cells' must be 1-D and of equal length, got shapes "
            f"{tuple(counts.shape)} and {tuple(flat_indices.shape)}"
        )
    entry_count = data.n_classes * data.n_clusters
    if not backend.xp.all((flat_indices >= 0) & (flat_indices < entry_count)):
        minimum, maximum = int(backend.xp.min(flat_indices)), int(backend.xp.max(flat_indices))
        raise _make_invalid_state_error(
            f"'table.cells' must be in [0, {entry_count}), got values from {minimum} to {maximum}"
        )
    return Table(counts, shape, flat_indices // data.n_clusters, flat_indices % data.n_clusters)


def _load_kept_rows(state_dict: Mapping[str, Any], data: Data) -> KeptRows:
    def load_labeling(key: str) -> Categorical:
        return encode_on_host(make_label_array(deserialize_labels(state_dict[key])), f"state_dict[{key!r}]")

    dtype = state_dict["rows.dtype"].replace("bfloat16", "float32")
    weights = to_host(state_dict["rows.weights"]).astype(float)
    row_count = len(state_dict["rows.labels"])
    shape = row_count, data.n_features
    if "rows.indptr" in state_dict:
        csr_keys = ("rows.data", "rows.indices", "rows.indptr")
        values, indices, indptr = (to_host(state_dict[key]) for key in csr_keys)
        X = make_csr_array(values.astype(dtype), indices.astype(int), indptr.astype(int), shape)
    elif is_array(X := state_dict["rows.X"]):
        X = get_backend(X).copy(X)
    else:
        X = to_host(X).astype(dtype)
    y_pred = load_labeling("rows.labels")
    y_true, groups = (
        load_labeling(key) if key in state_dict else None for key in ("rows.classes", "rows.groups")
    )
    _validate_shape(X, shape, "rows.X")
    _validate_shape(weights, (row_count,), "rows.weights")
    for key, labeling in (("rows.classes", y_true), ("rows.groups", groups)):
        if labeling is not None:
            _validate_shape(labeling, (row_count,), key)
    return KeptRows(X, y_pred, y_true, weights, groups)


def _validate_shape(array: Array, expected: tuple[int, ...], key: str) -> None:
    if tuple(array.shape) != expected:
        raise _make_invalid_state_error(f"{key!r} must have shape {expected}, got {tuple(array.shape)}")


def _validate_finite(array: Array, key: str) -> None:
    values = to_host(array)
    if not (is_finite := get_host_backend().xp.isfinite(values)).all():
        raise _make_invalid_state_error(f"{key!r} must be finite, got {values[~is_finite].item(0)!r}")


def _sum_non_negative(array: Array, key: str) -> float:
    """Return the sum of `array`. Raise ValueError if an element is negative, NaN or infinite."""
    values = to_host(array)
    if not (is_valid := (values >= 0) & (values < math.inf)).all():
        raise _make_invalid_state_error(
            f"{key!r} must be non-negative and finite, got {values[~is_valid].item(0)!r}"
        )
    return float(values.sum())


def _validate_kept_rows(kept_rows: KeptRows, noise_label: Any) -> float:
    """Check the weights and the scored rows of X, and return the total weight of the scored rows."""
    X, y_pred, weights = kept_rows.X, kept_rows.y_pred, kept_rows.weights
    _sum_non_negative(weights, "rows.weights")
    is_noise = get_host_backend().asarray([label == noise_label for label in y_pred.categories.tolist()])
    scored_mask = ~is_noise[y_pred.codes] & (weights > 0)
    for name, array in split_matrix((to_host(X) if is_array(X) else X)[scored_mask]).items():
        _validate_finite(array, f"rows.{name}")
    return float(weights[scored_mask].sum())


def _validate_values(state: AccumulatorState, schema: StateSchema) -> None:
    """Raise ValueError if a loaded value is out of range, or the sections have different total weights."""
    data, has_ignore_index = state.data, schema.ignore_index is not None
    weight_sums = {}  # by key, the sums that must be equal
    if state.moments:
        weight_sums["moments.counts"] = _sum_non_negative(state.moments.counts, "moments.counts")
    for loaded_table in state.tables:
        table_sum = _sum_non_negative(loaded_table.counts, "table.counts")
        if not has_ignore_index:  # otherwise the table may count fewer rows than the moments
            weight_sums["table.counts"] = table_sum
    requires_positive_sum = bool(weight_sums) and data.is_valid is None
    if state.moments and data.is_valid is None:  # otherwise a sync-free batch may have added NaN
        _sum_non_negative(state.moments.squares, "moments.squares")
        for name, array in state.moments.get_arrays().items():
            _validate_finite(array, f"moments.{name}")
    for kept_rows in state.kept_rows:
        scored_weight = _validate_kept_rows(kept_rows, schema.noise_label)
        if moments.is_in(schema.plan) or (schema.plan.statistics and not has_ignore_index):
            weight_sums = (weight_sums or {"n_rows": 0.0}) | {"rows.weights": scored_weight}
    if state.not_ignored_weight is not None:
        _sum_non_negative(state.not_ignored_weight, "counted_weight")
    if not 0 <= data.total_weight < math.inf:
        raise _make_invalid_state_error(
            f"'total_weight' must be non-negative and finite, got {data.total_weight!r}"
        )
    minimum, maximum = min(weight_sums.values(), default=0.0), max(weight_sums.values(), default=0.0)
    if requires_positive_sum and not maximum > 0:
        raise _make_invalid_state_error(f"the counts must have a positive sum, got {weight_sums}")
    tolerance = 1e-5 if maximum < 2**24 else 1e-2  # a device without float64 rounds larger counts
    if not maximum - minimum <= tolerance * maximum:
        raise _make_invalid_state_error(f"its sections count different rows, with the sums {weight_sums}")
