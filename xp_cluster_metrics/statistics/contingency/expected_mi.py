"""The expected conditional entropy of two random labelings with fixed margins, for the adjusted MI.

It depends only on the sizes of the classes and the clusters, so only those are copied to the host.
"""

from typing import NamedTuple

import numpy as np

from ...backends.arrays import Array, to_host
from ...backends.selection import get_host_backend
from ..context import Context
from ..statistic import statistic
from .entropies import entropies
from .table import margins

_MAX_WINDOW_LENGTH = 2**25  # the most values of one cell count to sum over; reached at about 1e13 rows
_TAIL_EXPONENT = 42.0  # terms outside the window sum to less than exp(-42), far below the rounding error


def _compute_windows(a: np.ndarray, b: np.ndarray, n: float) -> tuple[np.ndarray, np.ndarray]:
    """Return low and high bounds on the overlap of a class of `a` rows and a cluster of `b`, out of `n`.

    The overlap is hypergeometric. The bounds are Bernstein's, for the binomials that dominate it.
    """
    mean = a * b / n
    variance = np.minimum(np.minimum(a, n - a) * b * (n - b), np.minimum(b, n - b) * a * (n - a)) / n**2
    low = np.floor(mean - _TAIL_EXPONENT / 3 - np.sqrt(_TAIL_EXPONENT**2 / 9 + 2 * _TAIL_EXPONENT * variance))
    high = np.ceil(2 * mean - low)
    return np.maximum(low, np.maximum(a + b - n, 0)), np.minimum(high, np.minimum(a, b))


def _compute_expected_terms(
    a: np.ndarray, b: np.ndarray, n: float, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Return E[m ln(b / m)] for the overlap m in [low, high] of a class of `a` rows and a cluster of `b`."""
    a, b, low, high = a[:, None], b[:, None], low[:, None], high[:, None]
    m = low + np.arange((high - low).max() + 1)
    # Multiply the ratios of successive probabilities, then normalize. Log-gamma values of 1e10 would lose
    # five digits.
    ratios = np.maximum((a + 1 - m) * (b + 1 - m), 0)
    ratios[:, 1:] /= m[:, 1:] * (m[:, 1:] + (n - a - b))
    ratios[:, 0] = 1e-280  # avoids overflow, since the mode can be far more probable than `low`
    weights = np.cumprod(ratios, axis=1)
    terms = m * np.log1p(np.maximum(b - m, 0) / np.maximum(m, 1))
    return np.vecdot(weights, terms) / weights.sum(axis=1)


def compute_expected_conditional_entropy(class_sizes: np.ndarray, cluster_sizes: np.ndarray) -> float:
    """Return E[H(classes | clusters)] in nats, over all labelings that have these sizes."""
    backend, n = get_host_backend(), float(class_sizes.sum())
    (a, a_multiplicities), (b, b_multiplicities) = (
        np.unique(sizes[sizes > 0].astype(np.float64), return_counts=True)
        for sizes in (class_sizes, cluster_sizes)
    )
    multiplicities = np.outer(a_multiplicities, b_multiplicities).ravel()
    a, b = np.repeat(a, len(b)), np.tile(b, len(a))
    low, high = _compute_windows(a, b, n)
    if not np.max(high - low) <= _MAX_WINDOW_LENGTH:
        raise ValueError(
            f"sample_weight or contingency sums to {n:.3g} samples, too many to correct for chance. Use NMI."
        )
    order = np.argsort(low - high, stable=True)  # longest window first, so that a chunk needs little padding
    chunks, start = [], 0
    while start < len(order):
        chunk_size = backend.get_chunk_size(4 * int(high[order[start]] - low[order[start]] + 1))
        chunks.append(order[start : start + chunk_size])
        start += chunk_size

    def sum_chunk(indices: np.ndarray) -> float:
        terms = _compute_expected_terms(a[indices], b[indices], n, low[indices], high[indices])
        return float(np.sum(multiplicities[indices] * terms))

    totals: list[float] = []
    backend.for_each_chunk(
        sum_chunk, chunks, totals.append, backend.get_chunk_size(1), chunks_per_task=4, uses_blas=False
    )
    return sum(totals) / n


class ExpectedEntropy(NamedTuple):
    """Entropies of the labeling with the smaller entropy. This form does not cancel for tiny clusters."""

    entropy: Array
    conditional: Array
    """Its entropy conditional on the other labeling."""
    expected_conditional: Array
    """The mean of `conditional` over random labelings."""


@statistic(entropies, on_host=True)
def expected_entropy(context: Context) -> ExpectedEntropy:
    entropy = entropies(context)
    class_sizes, cluster_sizes = to_host(margins(context).classes), to_host(margins(context).clusters)
    if bool(entropy.true <= entropy.pred):
        expected = compute_expected_conditional_entropy(class_sizes, cluster_sizes)
        return ExpectedEntropy(entropy.true, entropy.true_conditional, context.backend.full((), expected))
    expected = compute_expected_conditional_entropy(cluster_sizes, class_sizes)
    return ExpectedEntropy(entropy.pred, entropy.pred_conditional, context.backend.full((), expected))
