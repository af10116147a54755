"""One search for all neighbor scores in a plan. Each chunk of queries is scored as soon as it is searched."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ...backends.arrays import Array
from ...data.data import Data
from ...errors import TooFewSamplesError
from ..context import Context
from ..pairwise.distance_function import distance_setup
from ..pairwise.sweep import sweep
from ..statistic import Statistic, statistic
from .full_scan import scan_all_candidates
from .hit_ranks import rank_hits
from .schedule import Cutoff, Detail, QueryScore, Schedule, count_candidates, count_read_entries, schedule
from .search import Neighbors, Search, Shortlists
from .top_k import TopKReducer, map_shortlists

SAMPLE_WEIGHT_ERROR_MESSAGE = (
    "The neighbor metrics take no sample_weight. To drop samples, pass noise_label or ignore_index. To "
    "weight the queries, pass average=None and take a weighted mean of the result."
)

type Scores = dict[str, Array]
"""Arrays with one row per query, by statistic name."""


class QueryResults(NamedTuple):
    """Per scored row, in input order: its score, its label code and its R."""

    scores: Array
    codes: Array
    relevant_counts: Array


class _Scorer:
    """Computes the scores of a `Schedule`, in the order of its sorted queries."""

    def __init__(self, context: Context, distance: str, local_schedule: Schedule) -> None:
        self.context, self.distance, self.schedule = context, distance, local_schedule
        self.backend, self.xp = local_schedule.search.backend, local_schedule.search.backend.xp
        self.output_scale = distance_setup(context, distance).output_scale

    def score_neighbors(self, search: Search, scores: dict[str, QueryScore], neighbors: Neighbors) -> Scores:
        """Apply `scores` to `neighbors`, with distances in the units of X and indices into its rows."""
        if any(score.detail == "distances" for score in scores.values()):
            distances = neighbors.distances
            distances = self.xp.sqrt(distances) if self.distance == "euclidean" else distances
            indices = self.backend.take_flat(search.candidates.partition.get_row_indices(), neighbors.indices)
            neighbors = neighbors._replace(distances=distances * self.output_scale, indices=indices)
        return {name: score.compute(self.backend, neighbors) for name, score in scores.items()}

    def concatenate_chunks(self, chunks: list[Scores]) -> Scores:
        return {name: self.xp.concat([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def score_by_scan(self, search: Search, scores: dict[str, QueryScore], query_indices: Array) -> Scores:
        """Score the queries at `query_indices` from their full-precision distances to all candidates."""
        max_relevant_count, progress = self.schedule.max_relevant_count, self.context.progress
        hit_scores = {name: score for name, score in scores.items() if score.detail == "hits"}
        other_scores = {name: score for name, score in scores.items() if name not in hit_scores}
        entry_counts = {name: count_read_entries(score, max_relevant_count) for name, score in scores.items()}
        results: Scores = {}
        if hit_scores:
            entry_count = max(entry_counts[name] for name in hit_scores)
            max_rank = None if any(score.is_uncut for score in hit_scores.values()) else entry_count
            score_chunk = partial(self.score_neighbors, search, hit_scores)
            hit_count = min(entry_count, max_relevant_count)
            results |= self.concatenate_chunks(
                rank_hits(search, query_indices, hit_count, score_chunk, progress, max_rank)
            )
        if other_scores:
            entry_count = max(entry_counts[name] for name in other_scores)
            score_chunk = partial(self.score_neighbors, search, other_scores)
            results |= self.concatenate_chunks(
                scan_all_candidates(search, query_indices, entry_count, score_chunk, progress)
            )
        return results

    def score_by_shortlists(self) -> Scores:
        """Score all queries from their shortlists, and scan for those whose shortlist may be incomplete."""
        backend, xp = self.backend, self.xp
        search, scores = self.schedule.top_k_search, self.schedule.shortlisted

        def score_chunk(shortlists: Shortlists) -> tuple[Scores, Array]:
            query_slice, distances, candidate_indices, lower_bounds = shortlists
            neighbors = search.order_neighbors(
                query_slice, distances, candidate_indices, self.schedule.neighbor_count
            )
            queries, kth_distances = search.queries.select_rows(query_slice), neighbors.distances[:, -1:]
            margins = search.compute_tie_margins(queries, kth_distances, neighbors.indices[:, -1:])
            is_complete = ((kth_distances + margins)[:, 0] < lower_bounds) | (lower_bounds == xp.inf)
            return self.score_neighbors(search, scores, neighbors), is_complete

        needs_exact_distances = any(score.detail == "distances" for score in scores.values())
        chunks = map_shortlists(
            self.context, self.distance, self.schedule, needs_exact_distances, score_chunk
        )
        results = self.concatenate_chunks([chunk_scores for chunk_scores, _ in chunks])
        uncertain_indices = backend.flatnonzero(~xp.concat([is_complete for _, is_complete in chunks]))
        if not uncertain_indices.shape[0]:
            return results
        corrections = self.score_by_scan(search, scores, uncertain_indices)
        return {name: backend.put(results[name], uncertain_indices, corrections[name]) for name in results}

    def compute_results(self) -> dict[str, QueryResults]:
        backend, search = self.backend, self.schedule.search
        scores = self.score_by_shortlists() if self.schedule.shortlisted else {}
        scores |= self.score_by_scan(search, self.schedule.scanned, backend.arange(search.queries.n_rows))
        inverse_order = backend.argsort_codes(search.query_order, search.queries.n_rows)

        def restore_order(x: Array) -> Array:
            return self.context.backend.asarray(backend.take(x, inverse_order))

        codes, relevant_counts = map(restore_order, (search.queries.partition.codes, search.relevant_counts))
        return {name: QueryResults(restore_order(x), codes, relevant_counts) for name, x in scores.items()}


@statistic(sweep, schedule)
def _all_query_results(context: Context, distance: str) -> dict[str, QueryResults]:
    """Return the results of every feasible `QueryScore` in the plan. Each rank searches for its rows."""
    local_schedule: Any = schedule(context, distance)

    def concatenate_results(first: dict[str, QueryResults], second: dict[str, QueryResults]) -> Any:
        pairs = {name: zip(first[name], second[name], strict=True) for name in first}
        return {name: QueryResults._make(map(context.xp.concat, pairs[name])) for name in first}

    return context.data.reduce_local_results(
        lambda: _Scorer(context, distance, local_schedule).compute_results(), concatenate_results
    )


def _validate_unweighted(data: Data, _: str) -> None:
    if data.weight_eps is not None:
        raise ValueError(SAMPLE_WEIGHT_ERROR_MESSAGE)


def make_query_statistic(
    compute_score: Callable[..., Array], cutoff: Cutoff, *options: Any, detail: Detail = "hits"
) -> Statistic:
    """Return the statistic that computes `compute_score(backend, neighbors, cutoff, *options)` per query."""
    name = f"{compute_score.__module__}.{compute_score.__name__}{cutoff, *options}"
    score = QueryScore(
        lambda backend, neighbors: compute_score(backend, neighbors, cutoff, *options), cutoff, detail
    )

    @statistic(_all_query_results, query_score=score, reducer=TopKReducer, validate=_validate_unweighted)
    def query_results(context: Context, distance: str) -> QueryResults:
        if isinstance(cutoff, int) and cutoff > (candidate_count := count_candidates(context.data)):
            raise TooFewSamplesError(
                f"k={cutoff} is more than the {candidate_count} candidate neighbors per row, excluding noise."
            )
        return _all_query_results(context, distance)[name]

    query_results.name = name
    return query_results
