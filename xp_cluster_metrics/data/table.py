"""The contingency table of classes by clusters, in dense or coordinate (COO) format."""

from typing import NamedTuple

from ..backends.arrays import Array
from ..backends.backend import Backend
from ..backends.operations.counting import count_pairs


class Table(NamedTuple):
    """A contingency table. Its counts are integers, unless the weights are floats."""

    counts: Array
    """Shape (classes, clusters) in dense format. In COO format, one count per entry, which may be zero."""
    shape: tuple[int, int]
    classes: Array = None
    """The class code of each COO entry, or None in dense format."""
    clusters: Array = None
    """The cluster code of each COO entry, or None in dense format."""

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes of `counts` other than the batch axis."""
        return (-2, -1) if self.classes is None else (-1,)

    def to_coo(self, backend: Backend) -> "Table":
        """Return the table in COO format. The zeros of a dense table are omitted if the backend can sync."""
        if self.classes is not None:
            return self
        counts, n_clusters = backend.xp.reshape(self.counts, (-1,)), self.shape[1]
        if backend.can_sync:
            flat_indices = backend.flatnonzero(counts != 0)
            counts = backend.take(counts, flat_indices)
        else:
            flat_indices = backend.arange(counts.shape[0])
        class_codes = flat_indices // n_clusters
        return Table(counts, self.shape, class_codes, flat_indices - class_codes * n_clusters)

    def to_dense(self, backend: Backend) -> Array:
        if self.classes is None:
            return self.counts
        return count_pairs(backend, self.classes, self.clusters, self.counts, self.shape)
