"""Kernels over each row's sums of distances to the clusters."""

import numpy as np
from numpy import ndarray

from ...arrays import Array
from ...backend import Backend
from ...operations import distance_sums as operations
from ...operations.distance_sums import RowSums
from .jit import KERNELS, as_input, compile_exact_allocating, compile_fastmath, get_ordered_bits, prefetch


@compile_fastmath
def split_rows_kernel(
    sums: ndarray, inverse_counts: ndarray, codes: ndarray, out: ndarray, nearest_cluster: ndarray
) -> None:
    """Write each row's intra-cluster sum, inter-cluster sum and nearest mean distance to `out`."""
    n_clusters, inf_bits = sums.shape[1], get_ordered_bits(np.inf)
    for i in range(len(sums)):
        row, code, total, min_bits, argmin = sums[i], codes[i], 0.0, inf_bits, n_clusters - 1
        for k in range(n_clusters):
            total += 0.0 if k == code else row[k]
            min_bits = min(min_bits, inf_bits if k == code else get_ordered_bits(row[k] * inverse_counts[k]))
        for k in range(n_clusters):
            is_nearest = (get_ordered_bits(row[k] * inverse_counts[k]) == min_bits) & (k != code)
            argmin = min(argmin, k if is_nearest else n_clusters)
        out[0, i] = row[code] if 0 <= code < n_clusters else 0.0
        out[1, i], out[2, i], nearest_cluster[i] = total, np.int64(min_bits).view(np.float64), argmin


@compile_fastmath
def split_columns_kernel(
    sums: ndarray, inverse_counts: ndarray, codes: ndarray, out: ndarray, nearest_cluster: ndarray
) -> None:
    """Like `split_rows_kernel`, for `sums` of shape (clusters, rows)."""
    intra_cluster, inter_cluster, nearest = out[0], out[1], out[2]
    for k in range(len(sums)):
        for i in range(codes.size):
            value, is_member = sums[k, i], codes[i] == k
            intra_cluster[i] += value if is_member else 0.0
            inter_cluster[i] += 0.0 if is_member else value
            if (value * inverse_counts[k] < nearest[i]) & (not is_member):
                nearest[i], nearest_cluster[i] = value * inverse_counts[k], k


@KERNELS.register(operations.split_cluster_sums)
def split_cluster_sums(backend: Backend, sums: Array, counts: Array, codes: Array) -> RowSums:
    out, nearest_cluster = np.zeros((3, len(sums))), np.zeros(len(sums), np.int64)
    intra_cluster, inter_cluster, nearest = out
    nearest.fill(np.inf)
    kernel, sums = (split_rows_kernel, sums) if sums.flags.c_contiguous else (split_columns_kernel, sums.T)
    kernel(as_input(sums), 1 / counts, as_input(codes), out, nearest_cluster)
    return RowSums(intra_cluster, inter_cluster, nearest, nearest_cluster)


@compile_exact_allocating
def column_distance_sums_kernel(
    values: ndarray, order: ndarray, codes: ndarray, weights: ndarray, sums: ndarray
) -> None:
    """Add each value's sum of distances to each cluster to `sums`, in one pass in ascending `order`.

    The distances to a cluster's larger values exceed those to its smaller values by the sum of the signed
    differences. That sum is computed about one of the cluster's values, its anchor, to avoid cancellation.
    """
    n_clusters = sums.shape[1]
    counts, anchors, offsets, preceding_weights, preceding_sums = np.zeros((5, n_clusters))
    for row in range(values.size):
        k = codes[row]
        if 0 <= k < n_clusters:
            anchors[k] = anchors[k] if counts[k] else values[row]
            counts[k] += weights[row]
            offsets[k] += weights[row] * (values[row] - anchors[k])
    last_value = np.float64(values[order[0]])
    for rank in range(order.size):
        row, prefetch_row = order[rank], order[min(rank + 8, order.size - 1)]
        for k in range(0, n_clusters, 8):
            prefetch(sums, prefetch_row * n_clusters + k)
        step, last_value = values[row] - last_value, np.float64(values[row])
        for k in range(n_clusters):
            preceding_sums[k] += step * preceding_weights[k]
            sums[row, k] += 2 * preceding_sums[k] + (counts[k] * (anchors[k] - last_value) + offsets[k])
        if 0 <= codes[row] < n_clusters:
            preceding_weights[codes[row]] += weights[row]


@KERNELS.register(operations.add_column_distance_sums)
def add_column_distance_sums(
    backend: Backend, sums: Array, values: Array, codes: Array, weights: Array
) -> Array:
    values, codes, weights = map(as_input, (values, codes, weights))
    column_distance_sums_kernel(values, np.argsort(values), codes, weights, sums)
    return sums
