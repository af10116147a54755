"""The choice of a search algorithm for each per-query score in a plan."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ...backends import Backend
from ...backends.arrays import Array
from ...data.data import Data
from ..context import Context
from ..statistic import statistic
from .duplicates import remove_redundant_duplicates
from .search import Neighbors, Search, local_search

type Cutoff = int | Literal["R", "first_hit", "last_hit"]
"""The last rank that a score reads."""
type Detail = Literal["hits", "misses", "distances"]
"""What a score reads: the ranks of the hits; also the misses; or also exact distances, codes and indices."""

_MAX_EXCLUSION_MARGIN = 128  # a query with more excluded neighbors than this needs a full scan


class QueryScore(NamedTuple):
    """The definition of a result that has one entry per query."""

    compute: Callable[[Backend, Neighbors], Array]
    cutoff: Cutoff
    detail: Detail

    @property
    def is_uncut(self) -> bool:
        """Whether it can read a hit at any rank."""
        return self.cutoff in ("first_hit", "last_hit")


class Schedule(NamedTuple):
    """The scores of a plan, by statistic name, divided by algorithm."""

    search: Search
    max_relevant_count: int
    """The largest R, but at least 1."""
    shortlisted: dict[str, QueryScore]
    """The scores that are computed from a top-k search."""
    scanned: dict[str, QueryScore]
    """The scores that need full-precision distances to all candidates."""
    top_k_search: Search
    """`search` without the candidates that can't affect the `shortlisted` scores."""
    neighbor_count: int
    """The number of neighbors that the `shortlisted` scores read."""
    shortlist_size: int
    """`neighbor_count` plus a margin for the candidates that `groups` excludes."""


def count_candidates(data: Data) -> int:
    """Return the number of samples that can be a query's neighbors."""
    return data.reference.n_rows if data.reference else data.n_rows - 1


def get_feasible_scores(context: Context, distance: str) -> dict[str, QueryScore]:
    """Return the plan's scores whose k is at most the number of candidates, by statistic name."""
    candidate_count = count_candidates(context.data)
    return {
        name: score
        for name, score in context.plan.get_traits("query_score", distance).items()
        if isinstance(score.cutoff, str) or score.cutoff <= candidate_count
    }


def count_read_entries(score: QueryScore, max_relevant_count: int) -> int:
    """Return the number of entries of `Neighbors` that `score` reads, if the misses are omitted."""
    if isinstance(score.cutoff, int):
        return score.cutoff
    return 1 if score.cutoff == "first_hit" else max_relevant_count


def get_top_k_capacity(neighbor_count: int, candidate_count: int) -> int:
    """Return the candidates to keep per query, with a margin for the query itself and for rounding errors."""
    return min(candidate_count, neighbor_count + 4 + neighbor_count // 16)


def fits_in_memory(neighbor_count: int, search: Search) -> bool:
    """Return whether a top-k search can hold `neighbor_count` neighbors for all queries."""
    capacity = get_top_k_capacity(neighbor_count, search.candidates.n_rows)
    required_bytes = 48 * search.queries.n_rows * capacity
    return capacity <= 32 or (required_bytes <= search.backend.working_memory and capacity <= 2048)


@statistic(local_search)
def schedule(context: Context, distance: str) -> Schedule | None:
    """Return the schedule for the queries that this process holds, or None if it holds none."""
    if (search := local_search(context, distance)) is None:
        return None
    scores = get_feasible_scores(context, distance)
    max_relevant_count = max(1, int(search.backend.xp.max(search.relevant_counts)))

    def can_use_top_k(score: QueryScore) -> bool:
        # Tiles require a symmetric precomputed matrix, which X need not be.
        if distance == "precomputed" or score.is_uncut:
            return False
        return fits_in_memory(count_read_entries(score, max_relevant_count), search)

    # Once the ranks of the hits must be counted, they serve every score that reads nothing else.
    counts_hit_ranks = any(score.detail == "hits" and not can_use_top_k(score) for score in scores.values())
    shortlisted = {
        name: score
        for name, score in scores.items()
        if can_use_top_k(score) and not (counts_hit_ranks and score.detail == "hits")
    }
    k = max((count_read_entries(score, max_relevant_count) for score in shortlisted.values()), default=0)
    padded_k = k + min(max(0, search.max_excluded_count - 1), _MAX_EXCLUSION_MARGIN)
    return Schedule(
        search=search,
        max_relevant_count=max_relevant_count,
        shortlisted=shortlisted,
        scanned={name: score for name, score in scores.items() if name not in shortlisted},
        top_k_search=remove_redundant_duplicates(search, k) if k else search,
        neighbor_count=k,
        shortlist_size=padded_k if fits_in_memory(padded_k, search) else k,
    )
