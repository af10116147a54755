"""Partitions that hold a contingency table instead of codes: the caller's, or one counted from the labels."""

from typing import Any

from ..backends import Backend, get_backend, select_compute_backend
from ..backends.arrays import Array, get_dtype_kind, is_sparse, is_symbolic, to_host
from ..backends.operations.counting import count_pairs_in_range
from . import validation
from .coding import MaskedCodes, find_dropped_codes, validate_label_ranges
from .data import Partition
from .inputs import Inputs
from .table import Table
from .weights import compute_total_weight

_MIN_ROWS_FOR_TABLE = 2**16
_LABEL_ARGUMENTS = (
    "y_true",
    "y_pred",
    "sample_weight",
    "noise_label",
    "ignore_index",
    "n_clusters",
    "n_classes",
)


def should_count_labels(partition: Partition, inputs: Inputs) -> bool:
    """Return whether to build the table first, and validate and drop labels in it instead of per row."""
    if inputs.uses_X or inputs.sample_weight is not None or partition.class_codes is None:
        return False
    entry_count = partition.n_classes * partition.n_clusters * (partition.batch_size or 1)
    if is_symbolic(partition.n_rows) or partition.n_rows < max(_MIN_ROWS_FOR_TABLE, 4 * entry_count):
        return False
    return "f" not in (get_dtype_kind(partition.codes), get_dtype_kind(partition.class_codes))


def _sum_tables(partition: Partition, tables: Array) -> Array:
    return partition.backend.xp.sum(tables, axis=(1, 2) if partition.batch_size else None)


def _replace_empty_tables(backend: Backend, counts: Array, has_rows: Array) -> Array:
    """Fill empty tables with ones, so that formulas stay finite. Their scores are replaced afterwards."""
    return backend.xp.where(has_rows[..., None, None], counts, 1)


def _remove_unused_labels(partition: Partition, tables: Array) -> tuple[Partition, Array]:
    backend, xp, used_labels = partition.backend, partition.backend.xp, {}
    is_used = xp.any(tables > 0, axis=0)
    for axis, name in ((1, "class_labels"), (2, "cluster_labels")):
        indices = backend.flatnonzero(xp.any(is_used, axis=2 - axis))
        tables = xp.take(tables, indices, axis=axis)
        used_labels[name] = getattr(partition, name)[to_host(indices)]
    return partition.replace(**used_labels, n_classes=tables.shape[1], n_clusters=tables.shape[2]), tables


def count_labels(partition: Partition, inputs: Inputs, unvalidated: MaskedCodes | None = None) -> Partition:
    """Return `partition` with a table instead of its codes, excluding `ignore_index` and `noise_label`.

    If the codes are `unvalidated` labels, the same pass validates them: a row that is out of range isn't
    counted, so the table's total is lower than expected.
    """
    backend, xp, shape = partition.backend, partition.backend.xp, (partition.n_classes, partition.n_clusters)
    tables = count_pairs_in_range(
        backend,
        partition.unflatten_batch(partition.class_codes),
        partition.unflatten_batch(partition.codes),
        shape,
    )
    ignored_code, noise_code = find_dropped_codes(partition, inputs)
    if ignored_code is not None:
        tables = xp.where(backend.arange(shape[0])[:, None] == ignored_code, 0, tables)
    tables_with_noise = tables
    if noise_code is not None:
        tables = xp.where(backend.arange(shape[1]) == noise_code, 0, tables)
    scored_counts = _sum_tables(partition, tables)

    if unvalidated:
        expected_counts = partition.n_rows // (partition.batch_size or 1)
        if unvalidated.scored_mask is not None:
            expected_counts = partition.reduce_per_item(xp.count_nonzero, unvalidated.scored_mask)
            partition = partition.replace(has_scored_rows=scored_counts > 0)
        partition = partition.replace(is_valid=scored_counts == expected_counts)
        if unvalidated.not_ignored_mask is not None and not inputs.in_batch:
            # The table's total may omit the noise, because `noise_label` can be outside [0, n_clusters).
            total_weight = compute_total_weight(partition, unvalidated.not_ignored_mask)
            partition = partition.replace(total_weight=total_weight)
    else:
        total_weight, row_count = float(xp.sum(tables_with_noise)), int(xp.sum(scored_counts))
        partition = partition.replace(total_weight=total_weight, n_rows=row_count)
        partition, tables = _remove_unused_labels(partition, tables)
        validate_label_ranges(inputs, partition.cluster_labels, partition.class_labels)

    counts = tables if partition.batch_size else tables[0, ...]
    if inputs.in_batch:  # a batch item that is all noise counts as empty
        counts = _replace_empty_tables(backend, counts, scored_counts > 0)
        is_host_scalar = backend.can_sync and not (partition.batch_size and partition.n_rows)
        total_weight = float(xp.sum(scored_counts)) if is_host_scalar else scored_counts
        partition = partition.replace(total_weight=total_weight)
    return partition.replace(table=Table(counts, tables.shape[1:]), codes=None, class_codes=None)


def _convert_counts(backend: Backend, counts: Array, axes: tuple[int, int] | None) -> tuple[Array, Array]:
    """Return `counts` on `backend`, and a validity flag. Integers become floats if their total overflows."""
    xp, float_counts = backend.xp, backend.asarray(counts, backend.float_dtype)
    is_valid = xp.all((float_counts >= 0) & xp.isfinite(float_counts), axis=axes)
    if get_dtype_kind(counts) == "f":
        return float_counts, is_valid
    fits_int = backend.fits_int(xp.sum(float_counts, axis=axes))
    if not backend.can_sync:
        return backend.asarray(counts, backend.int_dtype), is_valid & fits_int
    return backend.asarray(counts, backend.int_dtype) if bool(xp.all(fits_int)) else float_counts, is_valid


def prepare_contingency(inputs: Inputs, *, requires_sync: bool) -> Partition:
    """Validate the `contingency` argument, and return a partition that holds it."""
    for name in _LABEL_ARGUMENTS:
        if getattr(inputs, name) is not None:
            raise ValueError(f"contingency replaces the labels, so {name} can't be passed with it.")
    inputs = inputs if inputs.batch_dims is None else inputs.flatten_batch()[0]
    counts, coordinates = validation.as_real_array(inputs.contingency, "contingency"), []
    if counts.ndim != (3 if inputs.batch_size else 2) or 0 in counts.shape:
        hint = " For a batch of tables, pass batch_dims." if counts.ndim > 2 else ""
        raise ValueError(f"contingency must have shape (classes, clusters), got {tuple(counts.shape)}.{hint}")
    shape = counts.shape[-2], counts.shape[-1]
    if is_sparse(counts):
        entries = validation.as_canonical_csr(counts).tocoo()
        counts, coordinates = entries.data, [entries.row, entries.col]
    output_backend = get_backend(counts, avoid_sync=not requires_sync)
    backend = select_compute_backend(output_backend, counts, 0)
    with backend.enter_compute_context():
        axes = (1, 2) if inputs.batch_size else None
        counts, is_valid = _convert_counts(backend, counts, axes)
        has_rows = backend.xp.any(counts > 0, axis=axes)
        if backend.can_sync and not bool(backend.xp.all(is_valid)):
            raise ValueError(
                "contingency has negative, NaN or infinite entries. It must hold counts of rows."
            )
        if backend.can_sync and not inputs.in_batch and not bool(has_rows):
            raise ValueError("contingency counts no rows: all its entries are zero.")
        counts = _replace_empty_tables(backend, counts, has_rows) if inputs.in_batch else counts
        is_host_scalar = backend.can_sync and not inputs.batch_size
        return Partition(
            backend=backend,
            output_backend=output_backend,
            table=Table(counts, shape, *(backend.asarray(x, backend.int_dtype) for x in coordinates)),
            codes=None,
            n_rows=1,
            n_classes=shape[0],
            n_clusters=shape[1],
            weight_eps=0.0,  # the counts are weights, so `n_rows` doesn't bound their total
            total_weight=float(has_rows) if is_host_scalar else backend.astype(has_rows),
            is_valid=None if backend.can_sync else is_valid,
            batch_size=inputs.batch_size,
        )


def make_sparse_table(counts: Any, class_codes: Any, cluster_codes: Any, shape: tuple[int, int]) -> Any:
    from scipy.sparse import csr_array

    return csr_array((counts, (class_codes, cluster_codes)), shape=shape)
