"""The optimal one-to-one matching of classes to clusters, solved on the host from the nonzero cells."""

from typing import Any, NamedTuple

import numpy as np

from ...backends.arrays import Array, to_host
from ..context import Context
from ..statistic import statistic
from .overlap import foreground
from .table import coo_table, margins


class HostTable(NamedTuple):
    """The nonzero cells of the contingency table in coordinate format, and its margins, as NumPy arrays."""

    counts: np.ndarray
    classes: np.ndarray
    clusters: np.ndarray
    class_sizes: np.ndarray
    cluster_sizes: np.ndarray

    def select_cells(self, mask: np.ndarray) -> "HostTable":
        """Return the cells where `mask` is True. The margins are unchanged."""
        return self._replace(
            counts=self.counts[mask], classes=self.classes[mask], clusters=self.clusters[mask]
        )


@statistic(coo_table, margins, on_host=True)
def host_table(context: Context) -> HostTable:
    entries, sizes = coo_table(context), margins(context)
    counts, class_sizes, cluster_sizes = (
        to_host(x).astype(np.float64) for x in (entries.counts, sizes.classes, sizes.clusters)
    )
    class_codes, cluster_codes = to_host(entries.classes), to_host(entries.clusters)
    return HostTable(counts, class_codes, cluster_codes, class_sizes, cluster_sizes).select_cells(counts > 0)


def _find_dominant_cells(gains: np.ndarray, class_codes: np.ndarray, cluster_codes: np.ndarray) -> np.ndarray:
    """Return a mask of the cells whose gain is at least the sum of the second-best in their row and column.

    There is an optimal matching that contains all of these cells.
    """
    second_best_sums, is_best_in_both = np.zeros(len(gains)), np.ones(len(gains), bool)
    for codes in (class_codes, cluster_codes):
        best_gains, second_best_gains = np.zeros((2, codes.max() + 1))
        best_indices = np.zeros(codes.max() + 1, int)
        np.maximum.at(best_gains, codes, gains)
        tied_indices = np.flatnonzero(gains == best_gains[codes])
        best_indices[codes[tied_indices]] = tied_indices
        is_best = best_indices[codes] == np.arange(len(gains))
        np.maximum.at(second_best_gains, codes, gains * ~is_best)
        second_best_sums += second_best_gains[codes]
        is_best_in_both &= is_best
    return is_best_in_both & (gains >= second_best_sums)


def _solve_assignment(gains: np.ndarray, class_codes: np.ndarray, cluster_codes: np.ndarray) -> np.ndarray:
    """Return a mask of the cells in a matching that maximizes the total gain."""
    from scipy.optimize import linear_sum_assignment
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    row_indices, column_indices = (
        np.cumsum(np.bincount(codes) > 0)[codes] - 1 for codes in (class_codes, cluster_codes)
    )
    if row_indices.max() > column_indices.max():
        row_indices, column_indices = column_indices, row_indices
    row_count, column_count = row_indices.max() + 1, column_indices.max() + 1
    if row_count * column_count <= max(2**20, 8 * len(gains)):
        gain_matrix = np.zeros((row_count, column_count))
        gain_matrix[row_indices, column_indices] = gains
        _, matched_columns = linear_sum_assignment(gain_matrix, maximize=True)
        return matched_columns[row_indices] == column_indices
    # Each row gets a dummy column with zero gain, so that a full matching exists. The costs are rounded to
    # integers, because rounding errors in their differences can make the solver loop forever.
    scale = 1.0 if np.all(gains == gains.round()) else 2.0**36 / gains.max()
    gains, dummy_indices = np.round(gains * scale), np.arange(row_count)
    costs = gains.max() + 1 - np.append(gains, np.zeros(row_count))
    edge_rows = np.append(row_indices, dummy_indices).astype(np.int32)
    edge_columns = np.append(column_indices, column_count + dummy_indices).astype(np.int32)
    _, matched_columns = min_weight_full_bipartite_matching(csr_array((costs, (edge_rows, edge_columns))))
    return matched_columns[row_indices] == column_indices


def _match_cells(table: HostTable, gains: np.ndarray) -> np.ndarray:
    """Return the indices of the cells in a matching that maximizes the total of `gains`."""
    matched, remaining = [], np.arange(len(gains))
    # The dominant cells match most labels of a good clustering, which leaves a small problem for the solver.
    while len(remaining):
        class_codes, cluster_codes = table.classes[remaining], table.clusters[remaining]
        remaining_gains = gains[remaining]
        is_dominant = _find_dominant_cells(remaining_gains, class_codes, cluster_codes)
        is_class_unmatched, is_cluster_unmatched = (
            np.bincount(codes, is_dominant)[codes] == 0 for codes in (class_codes, cluster_codes)
        )
        is_available = is_class_unmatched & is_cluster_unmatched
        if is_available.sum() > 0.9 * len(remaining):
            matched.append(remaining[_solve_assignment(remaining_gains, class_codes, cluster_codes)])
            break
        matched.append(remaining[is_dominant])
        remaining = remaining[is_available]
    return np.concatenate(matched)


def match_labels(table: HostTable) -> list[np.ndarray]:
    """Return the codes of the non-empty classes and clusters, with each matched pair at the same index."""
    matched = _match_cells(table, table.counts)
    # The unmatched classes and clusters have no rows in common, so every pairing of them is optimal.
    return [
        np.append(codes[matched], np.setdiff1d(np.flatnonzero(sizes), codes[matched]))
        for codes, sizes in ((table.classes, table.class_sizes), (table.clusters, table.cluster_sizes))
    ]


def _compute_max_total_gain(context: Context, gains: np.ndarray) -> Array:
    return context.backend.full((), float(gains[_match_cells(host_table(context), gains)].sum()))


@statistic(host_table)
def matched_row_count(context: Context) -> Array:
    """Return the maximum number of rows that a one-to-one matching labels correctly."""
    return _compute_max_total_gain(context, host_table(context).counts)


@statistic(host_table, foreground)
def matched_iou(context: Context, match: str, background: Any) -> Array:
    """Return the total IoU of the matching that maximizes the total "iou" or row "count", as `match` says."""
    table = host_table(context)
    is_foreground = to_host(foreground(context, background))[table.classes]
    if not is_foreground.any():
        return context.backend.zeros()
    table = table.select_cells(is_foreground)
    unions = table.class_sizes[table.classes] + table.cluster_sizes[table.clusters] - table.counts
    gains = ious = table.counts / unions
    if match == "count":  # the IoUs only break ties: scaled, their total is below the resolution of a count
        resolution = 1.0 if np.all(table.counts % 1 == 0) else 1e-9 * table.counts.max()
        gains = table.counts + ious * resolution / (2 * len(table.class_sizes))
    return context.backend.full((), float(ious[_match_cells(table, gains)].sum()))


@statistic(host_table)
def matched_recall(context: Context) -> Array:
    """Return the maximum sum of the classes' recalls under a one-to-one matching."""
    table = host_table(context)
    return _compute_max_total_gain(context, table.counts / table.class_sizes[table.classes])


@statistic(host_table)
def matched_overlap(context: Context) -> tuple[Array, float]:
    """Return the maximum sum of count / max(class size, cluster size) in a matching, and its chance level."""
    table = host_table(context)
    max_sizes = np.maximum(table.class_sizes[table.classes], table.cluster_sizes[table.clusters])
    class_sizes, cluster_sizes = (
        np.sort(sizes[sizes > 0])[::-1] for sizes in (table.class_sizes, table.cluster_sizes)
    )
    pair_count = min(len(class_sizes), len(cluster_sizes))
    expected = np.minimum(class_sizes[:pair_count], cluster_sizes[:pair_count]).sum() / class_sizes.sum()
    return _compute_max_total_gain(context, table.counts / max_sizes), float(expected)
