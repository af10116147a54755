"""Adapts a metric to the `scoring` parameter of scikit-learn, which is imported only when needed."""

import copy
import math
import sys
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, Literal, Self

from .data.validation import validate_choice
from .engine.execution import score_requests
from .engine.requests import make_requests, make_unknown_option_error
from .errors import UndefinedMetricError, UndefinedMetricWarning, warn
from .registry import METRICS


def get_sklearn_config(name: str, default: Any = None) -> Any:
    """Return scikit-learn's setting `name`, or `default` if the program has not imported scikit-learn."""
    sklearn = sys.modules.get("sklearn")
    return default if sklearn is None else sklearn.get_config().get(name, default)


def _unwrap_estimator(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Return the clusterer inside any searches and pipelines, and X as transformed for that clusterer."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if not hasattr(estimator, "steps"):
        return estimator, X
    *transformers, final_step = (step for _, step in estimator.steps)
    for step in transformers:
        if step not in (None, "passthrough"):
            X = step.transform(X)
    return _unwrap_estimator(final_step, X)


def _get_fit_weight_request(clusterer: Any) -> bool | str | None:
    """Return whether a search passes `sample_weight` to `clusterer.fit`, or the alias that it passes."""
    if get_sklearn_config("enable_metadata_routing") and hasattr(clusterer, "get_metadata_routing"):
        from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object

        routing = get_routing_for_object(clusterer)
        if isinstance(routing, MetadataRouter):
            return bool(routing.consumes("fit", ["sample_weight"]))
        return routing.fit.requests.get("sample_weight", False)
    parameters = signature(clusterer.fit if hasattr(clusterer, "fit") else clusterer.fit_predict).parameters
    return "sample_weight" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _predict_labels(clusterer: Any, X: Any, weights_by_alias: dict[str, Any]) -> Any:
    """Label X by `predict`, or else by a copy of `clusterer` that is fitted with the weights it requests."""
    if hasattr(clusterer, "predict"):
        return clusterer.predict(X)
    request = _get_fit_weight_request(clusterer)
    alias = request if isinstance(request, str) else "sample_weight"
    if isinstance(request, str) and alias not in weights_by_alias:
        raise ValueError(
            f"{type(clusterer).__name__} has no predict, so the scorer refits it, which needs the weights "
            f"{alias!r}. Call set_score_request(fit_sample_weight={alias!r}) on the scorer."
        )
    weights = None if request is False else weights_by_alias.get(alias)
    keywords = {} if weights is None else {"sample_weight": weights}
    # The fitted `labels_` describe the training rows, even if X has the same length, so refit a copy.
    clusterer = copy.deepcopy(clusterer)
    if hasattr(clusterer, "fit_predict"):
        return clusterer.fit_predict(X, **keywords)
    return clusterer.fit(X, **keywords).labels_


@dataclass(eq=False)
class ClusteringScorer:
    """The result of `clustering_scorer`."""

    name: str
    space: str
    options: dict[str, Any]
    # The arguments of `set_score_request`. Pickles from version 0.1.0 use the class-level default.
    _aliases: dict[str, bool | str | None] | None = field(default=None, repr=False)

    def __call__(
        self,
        estimator: Any,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        fit_sample_weight: Any = None,
    ) -> float:
        clusterer, X_transformed = _unwrap_estimator(estimator, X)
        weights_by_alias = self._index_weights(sample_weight, fit_sample_weight)
        labels = _predict_labels(clusterer, X_transformed, weights_by_alias)
        features = X if self.space == "input" else X_transformed
        if sample_weight is not None and not (
            self._supports_weights or get_sklearn_config("enable_metadata_routing")
        ):
            warn(f"{self.name} takes no sample_weight, so its score is unweighted.", UserWarning)
            sample_weight = None
        options = {**self.options, "force_finite": False, "sample_weight": sample_weight}
        try:
            requests = make_requests(self.name, options, ranks_clusterings=True)
            value = float(score_requests(requests, features, labels, y)[self.name])
        except UndefinedMetricError as error:
            warn(f"{error} This fold scores NaN.", UndefinedMetricWarning)
            return math.nan
        return value if METRICS[self.name].better == "higher" else -value

    def _index_weights(self, sample_weight: Any, fit_sample_weight: Any) -> dict[str, Any]:
        """Return the weights that a refit may use, by the name under which the search received them."""
        aliases = self._aliases if self._aliases and get_sklearn_config("enable_metadata_routing") else {}
        names = {parameter: alias for parameter, alias in aliases.items() if isinstance(alias, str)}
        weights_by_alias = {names.get("sample_weight", "sample_weight"): sample_weight}
        fit_alias = names.get("fit_sample_weight", "sample_weight")
        if fit_sample_weight is not None or fit_alias not in weights_by_alias:
            weights_by_alias[fit_alias] = fit_sample_weight
        is_declined = aliases.get("fit_sample_weight") is False
        return dict.fromkeys(weights_by_alias) if is_declined else weights_by_alias

    def _accept_sample_weight(self) -> bool:
        """Return True: a refit needs weights for any metric. scikit-learn calls this without routing."""
        return True

    @property
    def _supports_weights(self) -> bool:
        return METRICS[self.name].family != "neighbour"

    def get_metadata_routing(self) -> Any:
        """Return the `MetadataRequest` by which scikit-learn routes weights to this scorer."""
        from sklearn.utils.metadata_routing import MetadataRequest

        routing = MetadataRequest(owner=self)
        # With None, scikit-learn raises for weights that are neither requested nor declined.
        routing.score.requests.update(sample_weight=None, fit_sample_weight="sample_weight")
        if self._supports_weights:
            routing.score.add_auto_request("sample_weight")
        for parameter, alias in (self._aliases or {}).items():
            routing.score.add_request(param=parameter, alias=alias)
        return routing

    def set_score_request(self, **aliases: bool | str | None) -> Self:
        """Choose the metadata that scikit-learn routes to this scorer, and return the scorer.

        Args:
            **aliases: `sample_weight` weights the metric. `fit_sample_weight` weights the refit of a
                clusterer without `predict`. Each takes the name of a metadata argument, by default
                "sample_weight", or False for no weights.
        """
        if not get_sklearn_config("enable_metadata_routing"):
            raise RuntimeError("set_score_request needs sklearn.set_config(enable_metadata_routing=True).")
        request = self.get_metadata_routing().score
        for parameter, alias in aliases.items():
            if parameter not in request.requests:
                raise make_unknown_option_error(parameter, "set_score_request", request.requests)
            request.add_request(param=parameter, alias=alias)  # validates `alias`
        self._aliases = (self._aliases or {}) | aliases
        return self


def clustering_scorer(
    name: str = "silhouette", *, space: Literal["transformed", "input"] = "transformed", **options: Any
) -> ClusteringScorer:
    """Make a metric into the `scoring` of `GridSearchCV`, `cross_val_score` and the like.

    Greater is always better: a metric where lower is better, such as Davies-Bouldin, is negated. An
    undefined score, such as the silhouette of one cluster, is NaN with a warning, and ranks last.

    The held-out rows are labeled by the estimator's `predict`. If it has none, as with DBSCAN and
    agglomerative clustering, a copy of it is refitted on those rows. To fit and score on all N rows, which
    suits density-based methods, give the search `cv=[(np.arange(N), np.arange(N))]`.

    The `sample_weight` of the search's `fit` weights the metric, and that copy too if the estimator was
    fitted with it. Under metadata routing, the scorer's `set_score_request` selects other weights or none.

    A metric that improves with every added cluster, such as MSEI, picks the largest K; `compare` finds its
    elbow. With `noise_label`, most metrics reward labeling rows as noise; "DBCV" does not.

    Args:
        name: a metric's name or alias. One that compares with classes, such as "ARI", needs `fit(X, y)`.
        space: the features to score for a `Pipeline`. "transformed" is what its last step is given. "input"
            is what the pipeline is given, which keeps scores comparable when the search varies the
            earlier steps.
        **options: the metric's, such as `metric="cosine"`.

    >>> from sklearn.cluster import KMeans
    >>> X = [[0], [1], [4], [5]]
    >>> round(clustering_scorer("DBI")(KMeans(2, random_state=0).fit(X), X), 3)
    -0.25
    """
    if not isinstance(name, str):
        raise TypeError(
            f"A scorer has one metric, got {name!r}. For several, give the search a dict of scorers."
        )
    validate_choice(space, "space", ("transformed", "input"))
    if fallback_options := sorted(options.keys() & {"force_finite", "finite_value"}):
        raise TypeError(
            f"A scorer takes no {fallback_options[0]}: an undefined score is NaN, so that it ranks last."
        )
    if "sample_weight" in options:
        raise TypeError("Pass sample_weight to the search's fit(), which splits it with the rows.")
    if make_requests([name], options, ranks_clusterings=True)[name].metric.better is None:
        raise ValueError(f"{name} can't rank clusterings: neither higher nor lower is better.")
    return ClusteringScorer(name, space, options)
