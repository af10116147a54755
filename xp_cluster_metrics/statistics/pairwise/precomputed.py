"""Access to a precomputed distance matrix. Entries are validated when they are gathered."""

from ...backends.arrays import Array, detach
from ...backends.operations.ranges import compute_max_abs
from ...data.data import Data, Partition


def validate_matrix(data: Data, distance: str | None) -> None:
    """Raise if `distance` is "precomputed" and X is not a local square matrix with a zero diagonal."""
    if distance != "precomputed" or data.reference is not None:  # `prepare_reference` validates that shape
        return
    if not isinstance(data, Partition):
        raise ValueError(
            "With metric='precomputed', X must be a single in-memory array, not a chunked or distributed one."
        )
    backend, xp, X = data.backend, data.backend.xp, data.X
    if X.shape[0] != X.shape[1]:
        raise ValueError(f"With metric='precomputed', X must be square, got shape {tuple(X.shape)}.")
    if not data.n_rows:
        return
    row_indices = data.get_row_indices()
    diagonal_max = float(compute_max_abs(backend, X[row_indices, row_indices]))
    first_row = gather_distances(data.select_rows(backend.arange(1)), data)
    first_row_max = float(xp.max(detach(first_row)))
    # Rounding error is relative to the distances, or to 1 if they were computed as `1 - similarity`.
    tolerance = max(min(100 * data.eps, 1e-5) * first_row_max, min(100 * data.eps, 0.1))
    if not diagonal_max <= tolerance:
        raise ValueError(
            "With metric='precomputed', X must have a zero diagonal, got an entry of magnitude "
            f"{diagonal_max:g}. Pass distances, not similarities, and set the diagonal to zero if it holds "
            "rounding errors."
        )


def _validate_entries(
    partition: Partition, distances: Array, row_indices: Array, column_indices: Array
) -> Array:
    """Validate a submatrix of X, and return it as floats with the entries from X's diagonal set to 0."""
    backend, xp = partition.backend, partition.backend.xp
    distances = backend.astype(distances)
    if bool(xp.any(partition.X[row_indices, row_indices] != 0)):
        distances = xp.where(row_indices[:, None] == column_indices, 0.0, distances)
    if not (bool(xp.min(distances) >= 0) and bool(xp.max(distances) < xp.inf)):
        raise ValueError(
            "With metric='precomputed', X must hold distances, but it has negative, NaN or infinite entries. "
            "To rank by negated similarities, pass reference=(None, labels, ids) and groups=ids."
        )
    return distances


def gather_distances(chunk: Partition, partition: Partition) -> Array:
    """Return the distances from the rows of `chunk` to those of `partition`.

    `chunk.get_row_indices()` must index the full matrix, so select the chunk by index, not by a slice of X.
    """
    distances = chunk.gather_stored_rows()
    if partition.row_indices is not None:
        distances = chunk.backend.xp.take(distances, partition.row_indices, axis=1)
    return _validate_entries(partition, distances, chunk.get_row_indices(), partition.get_row_indices())


def gather_query_tile(queries: Partition, column_indices: Array, is_square: bool) -> Array:
    """Return columns of the rows of `queries`. Unless `is_square`, they index a reference set."""
    backend, row_indices = queries.backend, queries.get_row_indices()
    distances = backend.take_submatrix(queries.X, row_indices, column_indices)
    if is_square:
        return _validate_entries(queries, distances, row_indices, column_indices)
    distances = backend.astype(distances)
    if not bool(backend.xp.all(backend.xp.isfinite(distances))):
        raise ValueError(
            "With metric='precomputed', X has NaN or infinite entries. To exclude candidates, pass groups."
        )
    return distances


def gather_symmetric_tile(partition: Partition, row_indices: Array, column_indices: Array) -> Array:
    """Return a submatrix of `(X + X.T) / 2`. Raise if X is not approximately symmetric there."""
    backend, xp = partition.backend, partition.backend.xp

    def gather_submatrix(i: Array, j: Array) -> Array:
        return _validate_entries(partition, backend.take_submatrix(partition.X, i, j), i, j)

    distances = gather_submatrix(row_indices, column_indices)
    transposed = gather_submatrix(column_indices, row_indices).T
    asymmetry = float(xp.max(xp.abs(distances - transposed)))
    if asymmetry > 1e-3 * float(xp.max(distances)):
        raise ValueError(
            "With metric='precomputed', this metric needs a symmetric X, but X and X.T differ by "
            f"{asymmetry:g}. Pass (X + X.T) / 2."
        )
    return (distances + transposed) / 2
