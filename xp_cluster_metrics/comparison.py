"""Scores many clusterings of one data set, and selects the best one for each metric."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from ._support.formatting import escape_label, format_number, format_table, make_frame
from ._support.progress import show_progress
from .backends.selection import get_host_backend
from .data import validation
from .data.data import Partition
from .data.labels import encode_labeling
from .data.soft import Soft
from .engine.execution import compute_score, make_context
from .engine.ranking import CandidateScore, select_best_candidate
from .engine.requests import Request, group_requests, make_request, make_requests
from .errors import UndefinedMetricError
from .options import DISTANCE_SPELLINGS, CompareOptions, Features, Labels, MetricChoice
from .registry import METRICS
from .statistics.clusters import cluster_count
from .statistics.context import Context
from .statistics.pairwise.row_sums import row_sums
from .statistics.pairwise.shared_row_sums import compute_shared_row_sums
from .statistics.pairwise.subquadratic_sums import should_sort_columns


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Printing it gives a table."""

    scores: dict[str, dict[Any, float]]
    """By metric, then candidate. An undefined score is NaN."""
    best: dict[str, Any]
    """By metric, the candidate that it prefers; None if it has no direction or no defined score."""
    n_clusters: dict[Any, int]
    undefined: dict[str, dict[Any, str]]
    """By metric, then candidate, why a score is undefined."""
    by_elbow: tuple[str, ...]
    """The metrics whose `best` is an elbow and not the extreme score."""
    coverage: dict[Any, float]
    """By candidate, the fraction of the rows that are scored, which excludes noise."""
    min_coverage: float
    distance: str | None = None
    """The `metric=` argument, if any."""
    other_distances: dict[str, str] = field(default_factory=dict)
    """For each metric of X that `metric=` did not apply to, the distance that it used."""
    unused_y_true: bool = False
    """Whether `y_true` was given, but none of the chosen metrics compares with it."""
    weak_elbows: tuple[str, ...] = ()
    """The metrics in `by_elbow` whose elbow is no sharper than data without clusters can produce."""
    excluded: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """By metric, the candidates that `min_coverage` excluded. A metric that excluded none has no entry."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Older pickles lack these attributes, which have no class-level default.
        vars(self).update(
            {"coverage": {}, "min_coverage": 0.0, "other_distances": {}, "excluded": {}, **state}
        )

    @property
    def at_edge(self) -> dict[str, str]:
        """The metrics whose best K is the "smallest" or the "largest" of three or more values tried."""
        cluster_counts = sorted(set(self.n_clusters.values()) - {0})
        edges = (
            {cluster_counts[0]: "smallest", cluster_counts[-1]: "largest"} if len(cluster_counts) > 2 else {}
        )
        best_counts = {key: self.n_clusters[name] for key, name in self.best.items() if name is not None}
        return {key: edges[k] for key, k in best_counts.items() if k in edges}

    def to_frame(self) -> Any:
        """Return a pandas frame with a row per candidate and a column per metric."""
        columns = {key: list(scores.values()) for key, scores in self.scores.items()}
        return make_frame(list(self.n_clusters), "candidate", columns)

    def plot(self, ax: Any = None) -> Any:
        """See `xp_cluster_metrics.plot.sweep`."""
        from .plot import sweep

        return sweep(self, ax=ax)

    def __repr__(self) -> str:
        columns = [
            ("candidate", list(map(escape_label, self.n_clusters))),
            ("K", list(map(str, self.n_clusters.values()))),
        ]
        has_noise = any(fraction != 1 for fraction in self.coverage.values())
        if has_noise:
            columns.append(("coverage", [f"{fraction:.3g}" for fraction in self.coverage.values()]))
        for key, scores in self.scores.items():
            markers = dict.fromkeys(self.excluded.get(key, ()), " x")
            markers[self.best[key]] = " ^" if key in self.by_elbow else " *"
            entries = [format_number(x) + markers.get(name, "  ") for name, x in scores.items()]
            distance = f" ({self.other_distances[key]})" if key in self.other_distances else ""
            columns.append((f"{key}{distance}  ", entries))
        return "\n".join([format_table(columns), *self._format_notes(has_noise)])

    def _format_notes(self, has_noise: bool) -> list[str]:
        legend = ["* best score"]
        if self.by_elbow:
            legend.append("^ elbow: the score improves with K by itself")
        if self.excluded:
            legend.append("x excluded: coverage too low")
        notes = ["   ".join(legend)]
        if self.weak_elbows:
            notes.append(
                f"{', '.join(self.weak_elbows)}: the elbow is too weak to trust. Data without clusters can "
                "give one as sharp."
            )
        if has_noise:
            notes.append(
                f"coverage: the share of rows scored. Only candidates with at least {self.min_coverage:g} "
                "times the greatest can be best, except by DBCV, which counts noise itself."
            )
        if self.other_distances:
            notes.append(f"metric={self.distance!r} did not apply to {', '.join(self.other_distances)}.")
        if self.unused_y_true:
            notes.append("y_true was not used. To compare with it, add a metric such as 'ARI'.")
        for edge, direction in (("smallest", "fewer"), ("largest", "more")):
            if keys := [key for key, metric_edge in self.at_edge.items() if metric_edge == edge]:
                k = self.n_clusters[self.best[keys[0]]]
                advice = f" Try {direction} clusters too." if k > 2 else ""
                notes.append(f"{', '.join(keys)}: the best K, {k}, is the {edge} in the sweep.{advice}")
        notes += dict.fromkeys(cause for causes in self.undefined.values() for cause in causes.values())
        return notes


def _score_candidate(request: Request, context: Context, coverage: float) -> CandidateScore:
    metric, strict_options = request.metric, {**request.shared_options, "force_finite": False}
    try:
        value = ranked_value = float(compute_score(request._replace(shared_options=strict_options), context))
    except UndefinedMetricError as error:
        if not request.shared_options["force_finite"]:
            raise
        finite_value = request.shared_options["finite_value"]
        return CandidateScore(
            math.nan if finite_value is None else finite_value, str(error), math.nan, coverage
        )
    # Determinants grow geometrically and can overflow, so they are ranked by their logarithm.
    if metric.log_form and not request.metric_options.get("use_normalized"):
        log_name, log_options = metric.log_form
        options = {**request.metric_options, **strict_options, **log_options}
        log_request = make_request(METRICS[log_name], options, accepts_y_true=True)
        ranked_value = float(compute_score(log_request, context))
    rank_key = {"higher": ranked_value, "lower": -ranked_value, None: math.nan}[metric.better]
    return CandidateScore(value, None, rank_key, coverage)


def _compute_coverage(context: Context) -> float:
    """Return the fraction of the total weight that belongs to scored rows."""
    data, xp = context.data, context.xp
    if not data.n_rows or data.weight_eps is None:
        return data.n_rows / (data.total_weight or 1)
    scored_weight = data.reduce(
        lambda partition: float(xp.sum(partition.compute_cluster_weights())), float.__add__
    )
    tolerance = max(1024 * context.backend.eps, 2 * data.weight_eps)
    if math.isclose(scored_weight, data.total_weight, rel_tol=tolerance):
        return 1.0
    return scored_weight / data.total_weight


def _precompute_row_sums(contexts: list[Context], progress: bool) -> list[Context]:
    """Return copies of `contexts` whose caches hold the row sums that one shared sweep can compute."""
    caches: list[dict[Any, Any]] = [{} for _ in contexts]
    for distance in ("euclidean", "manhattan"):
        partitions = {
            i: context.data
            for i, context in enumerate(contexts)
            if row_sums.is_in(context.plan, distance)
            and isinstance(context.data, Partition)
            and context.data.n_rows
            and not should_sort_columns(context.data, distance)
        }
        for i, sums in compute_shared_row_sums(partitions, distance, progress).items():
            caches[i][row_sums.make_key(distance)] = sums
    return [
        Context(context.data, context.plan, context.cache | cache)
        for context, cache in zip(contexts, caches, strict=True)
    ]


def _find_other_distances(requests: Mapping[str, Request], distance: str | None) -> dict[str, str]:
    """Return the distance of each metric of X that does not use the requested `distance`."""
    if distance is None:
        return {}
    distances = {
        key: request.metric_options.get("metric", "euclidean")
        for key, request in requests.items()
        if "X" in request.metric.inputs
    }
    return {key: x for key, x in distances.items() if x != DISTANCE_SPELLINGS.get(distance, distance)}


def _get_default_metrics(X: Features, y_true: Labels, distance: str | None) -> list[str]:
    internal_metrics = ["SI"] if distance == "precomputed" else ["SI", "CHI", "DBI"]
    if y_true is None:
        return internal_metrics
    return ["ARI"] if X is None else [*internal_metrics, "ARI"]


def compare(
    X: Features,
    candidates: Mapping[Any, Labels] | Sequence[Labels],
    *,
    metrics: MetricChoice | None = None,
    y_true: Labels = None,
    min_coverage: float = 0.9,
    progress: bool = False,
    **options: Unpack[CompareOptions],
) -> Comparison:
    """Score many labelings of the same rows, computing the distances between rows once for all of them.

    Args:
        candidates: labelings by any name, such as K or a seed; or a sequence, named by index.
        metrics: as for `evaluate`. By default silhouette, Calinski-Harabasz and Davies-Bouldin ("SI", "CHI"
            and "DBI"), and with `y_true` the adjusted Rand index ("ARI") too. Precomputed distances leave
            out the two that need centroids.
        y_true: each row's class. The retrieval metrics still score each candidate.
        min_coverage: labeling rows as noise improves most scores, so a candidate can be best only if its
            coverage is at least this fraction of the highest coverage.
        **options: as for `evaluate`. The metrics based on centroids are Euclidean whatever `metric=` is, and
            the table marks them.
    """
    labelings = dict(candidates.items() if hasattr(candidates, "items") else enumerate(candidates))
    if not labelings:
        raise ValueError("candidates is empty. Pass at least one labeling, such as {3: labels}.")
    if not 0 <= min_coverage <= 1:
        raise ValueError(f"min_coverage must lie between 0 and 1, got {min_coverage!r}.")
    metrics = _get_default_metrics(X, y_true, options.get("metric")) if metrics is None else metrics
    requests = make_requests(metrics, options, ranks_clusterings=True)
    is_unbatched = all(request.shared_options["batch_dims"] is None for request in requests.values())
    X = validation.as_features(X) if X is not None and is_unbatched else X
    needs_class_labels = any(
        {**request.metric_options, **request.shared_options}.get(name) is not None
        for request in requests.values()
        for name in ("n_classes", "ignore_index", "background")
    )
    if y_true is not None and is_unbatched and not needs_class_labels and type(y_true) is not Soft:
        y_true = encode_labeling(get_host_backend(), validation.as_labels(y_true, "y_true"), "y_true").codes

    jobs, contexts = [], []
    for name, labels in labelings.items():
        for group in group_requests(requests, X, labels, y_true):
            jobs.append((name, group.requests))
            try:
                contexts.append(
                    make_context(
                        group.inputs, group.plan._replace(syncs=True, requires_sync=True), gradient=False
                    )
                )
            except (TypeError, ValueError) as error:
                raise type(error)(f"Candidate {name!r}: {error}") from None
    contexts = _precompute_row_sums(contexts, progress)

    results: dict[str, dict[Any, CandidateScore]] = {key: {} for key in requests}
    cluster_counts = dict.fromkeys(labelings, 0)
    for name, members in show_progress(jobs, len(jobs), "scoring") if progress else jobs:
        context = contexts.pop(0)  # so that its statistics are freed
        with context.backend.enter_compute_context():
            coverage, n_clusters = _compute_coverage(context), cluster_count(context)
        cluster_counts[name] = max(cluster_counts[name], n_clusters)
        for key, request in members.items():
            results[key][name] = _score_candidate(request, context, coverage)

    selections = {
        key: select_best_candidate(request, results[key], cluster_counts, min_coverage)
        for key, request in requests.items()
    }
    # Coverage is reported for the metrics to which `min_coverage` applies, if there are any.
    coverage_keys = [key for key in requests if requests[key].metric.noise_label is None] or list(requests)
    is_y_true_unused = y_true is not None and all(
        request.shared_options["ignore_index"] is None and "y_true" not in request.metric.inputs
        for request in requests.values()
    )
    return Comparison(
        scores={key: {name: x.value for name, x in scores.items()} for key, scores in results.items()},
        best={key: selection.best for key, selection in selections.items()},
        n_clusters=cluster_counts,
        undefined={
            key: {name: x.cause for name, x in scores.items() if x.cause} for key, scores in results.items()
        },
        by_elbow=tuple(key for key, selection in selections.items() if selection.is_elbow),
        coverage={name: min(results[key][name].coverage for key in coverage_keys) for name in labelings},
        min_coverage=min_coverage,
        distance=options.get("metric"),
        other_distances=_find_other_distances(requests, options.get("metric")),
        unused_y_true=is_y_true_unused,
        weak_elbows=tuple(key for key, selection in selections.items() if selection.is_weak_elbow),
        excluded={key: selection.excluded for key, selection in selections.items() if selection.excluded},
    )
