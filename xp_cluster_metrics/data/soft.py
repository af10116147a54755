"""Soft assignments: a probability for each row and cluster, instead of one label per row."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Soft:
    """Soft assignments, to pass as `y_pred` or `y_true`. Row i counts in cluster k with the weight q[i, k].

    Gradients reach `q`, so that a metric can be the loss of a clustering head.

    Args:
        q: of shape (N, K), with non-negative rows that sum to 1, such as `logits.softmax(-1)`.

    >>> from xp_cluster_metrics import cluster_perplexity
    >>> float(cluster_perplexity(Soft([[0.75, 0.25], [0.25, 0.75]])))
    2.0
    """

    q: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the equivalent hard labels: that of `q` without its last axis."""
        return tuple(self.q.shape[:-1])

    def __getitem__(self, row_slice: slice) -> "Soft":
        return Soft(self.q[row_slice, ...])
