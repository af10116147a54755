"""The class-by-cluster contingency table: dense if it is small, and otherwise in coordinate (COO) format."""

from typing import NamedTuple

from ...backends import Backend
from ...backends.arrays import Array, get_dtype_kind, is_symbolic
from ...backends.operations.counting import count_pairs
from ...backends.operations.table_totals import Margins, sum_margins
from ...data.data import Partition
from ...data.table import Table
from ..context import Context, Plan
from ..soft import compute_soft_tables
from ..statistic import Mergeable, statistic

_MAX_DENSE_KERNEL_LABELS = 2048


def _has_dense_kernels(backend: Backend, weights: Array | None, shape: tuple[int, int]) -> bool:
    """Return whether kernels can reduce a dense table, in half the launches that the COO format takes."""
    if backend.can_sync or (weights is not None and get_dtype_kind(weights) == "f"):
        return False
    return max(shape) <= _MAX_DENSE_KERNEL_LABELS and sum_margins.has_kernel(backend)


def build_table(
    backend: Backend, class_codes: Array, cluster_codes: Array, weights: Array | None, shape: tuple[int, int]
) -> Table:
    """Return the contingency table of the codes. In COO format, each nonzero cell occurs once."""
    xp, (n_classes, n_clusters), row_count = backend.xp, shape, class_codes.shape[0]
    cell_count = n_classes * n_clusters
    fits_memory = cell_count * 32 <= max(backend.working_memory, 2**16)
    if fits_memory and (
        is_symbolic(row_count)
        or cell_count <= max(2**14, 4 * row_count)
        or _has_dense_kernels(backend, weights, shape)
    ):
        return Table(count_pairs(backend, class_codes, cluster_codes, weights, shape), shape)
    if cell_count > backend.max_int:
        raise ValueError(f"A table of {n_classes} classes by {n_clusters} clusters needs 64-bit integers.")
    flat_indices = class_codes * n_clusters + cluster_codes
    if weights is None:
        flat_indices = xp.sort(flat_indices, stable=False)
    else:
        order = xp.argsort(flat_indices, stable=True)
        flat_indices, weights = backend.take(flat_indices, order), backend.take(weights, order)
    is_boundary = backend.astype(flat_indices[1:] != flat_indices[:-1], backend.int_dtype)
    segment_ids = xp.cumulative_sum(is_boundary, dtype=backend.int_dtype, include_initial=True)[:row_count]
    segment_count = int(segment_ids[-1]) + 1 if backend.can_sync and row_count else row_count
    flat_indices = backend.segment_extreme(flat_indices, segment_ids, segment_count, "max", 0)
    counts = backend.segment_count(segment_ids, segment_count, weights)
    return Table(counts, shape, flat_indices // n_clusters, flat_indices % n_clusters)


def make_per_row_table(partition: Partition) -> Table:
    """Return a COO table with one entry per row. Integer weights stay integers, which keeps counts exact."""
    weights = partition.weights
    if weights is not None and not partition.weight_eps:
        weights = partition.backend.astype(weights, partition.backend.int_dtype)
    class_codes = partition.codes * 0 if partition.class_codes is None else partition.class_codes
    return Table(weights, (partition.n_classes, partition.n_clusters), class_codes, partition.codes)


def summarize_table(partition: Partition, plan: Plan) -> Table:
    backend, xp = partition.backend, partition.backend.xp
    if partition.table is not None:
        return partition.table
    if partition.soft_assignments is not None or partition.class_probabilities is not None:
        counts = compute_soft_tables(partition)
        return Table(counts if partition.batch_size else counts[0, ...], counts.shape[1:])
    weights, shape, class_codes, cluster_codes = make_per_row_table(partition)
    if partition.batch_size:
        counts = count_pairs(backend, class_codes, cluster_codes, weights, shape)
        counts = xp.reshape(counts, (partition.n_classes, partition.batch_size, -1))
        return Table(xp.permute_dims(counts, (1, 0, 2)), (partition.n_classes, counts.shape[2]))
    return build_table(backend, class_codes, cluster_codes, weights, shape)


def merge_tables(backend: Backend, *tables: Table) -> Table:
    """Return the sum of `tables`. The last one must have the most classes and the most clusters."""
    xp, shape = backend.xp, tables[-1].shape
    has_float_counts = any(summand.counts.dtype == backend.float_dtype for summand in tables)
    dtype = backend.float_dtype if has_float_counts else backend.int_dtype
    dense_counts, coo_arrays = [], []
    for summand in tables:
        if summand.classes is None and summand.shape == shape:
            dense_counts.append(backend.astype(summand.counts, dtype))
        else:
            entries = summand.to_coo(backend)
            coo_arrays.append((entries.classes, entries.clusters, backend.astype(entries.counts, dtype)))
    if not coo_arrays:
        return Table(sum(dense_counts), shape)
    class_codes, cluster_codes, counts = (xp.concat(parts) for parts in zip(*coo_arrays, strict=True))
    if not dense_counts:
        return build_table(backend, class_codes, cluster_codes, counts, shape)
    return Table(sum(dense_counts, count_pairs(backend, class_codes, cluster_codes, counts, shape)), shape)


table = Mergeable("table", summarize_table, merge_tables)


@statistic(table)
def margins(context: Context) -> Margins:
    """Return the sizes of the classes and of the clusters, and their total, in the dtype of the counts."""
    backend, xp = context.backend, context.xp
    counts, (n_classes, n_clusters), class_codes, cluster_codes = table(context)
    if class_codes is None:
        return sum_margins(backend, counts)
    class_sizes = backend.segment_sum(counts, class_codes, n_classes)
    cluster_sizes = backend.segment_sum(counts, cluster_codes, n_clusters)
    return Margins(class_sizes, cluster_sizes, xp.sum(class_sizes, axis=-1, dtype=counts.dtype))


@statistic(table)
def coo_table(context: Context) -> Table:
    """Return the table in COO format."""
    return table(context).to_coo(context.backend)


@statistic(margins)
def cell_margins(context: Context) -> tuple[Array, Array]:
    """Return the size of each cell's class and of its cluster, broadcastable with the table's counts."""
    take, contingency, sizes = context.backend.take, table(context), margins(context)
    if contingency.classes is None:
        return sizes.classes[..., None], sizes.clusters[..., None, :]
    return take(sizes.classes, contingency.classes), take(sizes.clusters, contingency.clusters)


class NonzeroCounts(NamedTuple):
    cell_count: Array
    class_count: Array
    cluster_count: Array


@statistic(margins)
def nonzero_counts(context: Context) -> NonzeroCounts:
    """Return the numbers of non-empty cells, classes and clusters."""
    count_nonzero, contingency, sizes = context.xp.count_nonzero, table(context), margins(context)
    if not context.data.batch_size:  # `count_nonzero` is several times faster without an axis
        return NonzeroCounts(*(count_nonzero(x) for x in (contingency.counts, sizes.classes, sizes.clusters)))
    return NonzeroCounts(
        count_nonzero(contingency.counts, axis=contingency.axes),
        count_nonzero(sizes.classes, axis=-1),
        count_nonzero(sizes.clusters, axis=-1),
    )


@statistic(nonzero_counts)
def equal_partitions(context: Context) -> Array:
    """Return whether the two labelings are equal up to a renaming of the labels."""
    cell_count, class_count, cluster_count = nonzero_counts(context)
    return (cell_count == class_count) & (cell_count == cluster_count)


@statistic(table, needs_integer_counts=True)
def has_integer_counts(context: Context) -> Array | None:
    """Return whether all float counts have integer values, or None if the counts have an integer dtype."""
    xp, contingency = context.xp, table(context)
    if get_dtype_kind(contingency.counts) != "f":
        return None
    return xp.all(contingency.counts == xp.round(contingency.counts), axis=contingency.axes)


@statistic(table)
def majority_counts(context: Context) -> Array:
    """Return, per cluster, the count of its most frequent class."""
    contingency = table(context)
    if contingency.classes is None:
        return context.xp.max(contingency.counts, axis=-2)
    n_clusters = contingency.shape[1]
    return context.backend.segment_extreme(contingency.counts, contingency.clusters, n_clusters, "max", 0)
