"""Execution of requests: builds a `Context` from the inputs, and evaluates each metric's formula on it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from ..backends.arrays import Array, detach, disable_tracing, is_compiling
from ..data import load_lazy_data
from ..data.contingency import prepare_contingency
from ..data.data import Data
from ..data.inputs import Inputs
from ..data.preparation import prepare_partition
from ..data.reference_set import prepare_reference, validate_reference_labels
from ..errors import NoRowsError, TooFewSamplesError, combine_warnings
from ..statistics.context import Context, Plan
from ..statistics.statistic import can_avoid_sync
from .batching import Scores, score_items
from .requests import Request, RequestGroup, group_requests, make_inputs
from .speculation import score_speculatively

type DataLoader = Callable[[Inputs], Data]
"""Replaces `prepare_partition`, to score the rows of several ranks."""


def make_context(
    inputs: Inputs,
    plan: Plan,
    *,
    progress: bool = False,
    gradient: bool = True,
    load_data: DataLoader | None = None,
) -> Context:
    """Validate `inputs`, raise if `plan` doesn't support them, and return a context with an empty cache."""
    if inputs.batch_dims:
        raise ValueError(
            f"This function does not support batch_dims={inputs.batch_dims}. Pass batch_dims=0 to pool all "
            "samples, or call it once per batch item."
        )
    # The loader runs first, because only it can report an invalid reference to the other ranks.
    loaded_data, reference = load_data(inputs) if load_data else None, None
    if inputs.reference is not None:
        inputs, reference = prepare_reference(inputs)
    if loaded_data is not None:
        data = loaded_data
    elif inputs.contingency is not None:
        data = prepare_contingency(inputs, requires_sync=plan.syncs)
    elif inputs.is_lazy_array:
        if plan.get_traits("needs_gather"):
            raise TypeError(
                "Of the pairwise and neighbor metrics, only silhouette accepts Dask arrays. For the others, "
                "call .compute() on the inputs, or on a sample of their rows."
            )
        data = load_lazy_data(inputs)
    else:
        inputs = inputs.validate()
        plan = plan._replace(syncs=False) if plan.syncs and can_avoid_sync(plan, inputs) else plan
        data = prepare_partition(inputs, requires_sync=plan.syncs, gradient=gradient)
    if reference is not None:
        validate_reference_labels(data, reference)
    data.reference = reference
    may_be_empty = inputs.in_batch or inputs.ignore_index is not None
    if isinstance(data.total_weight, (int, float)) and not (data.total_weight or may_be_empty):
        raise NoRowsError("There are no rows to score: y_pred is empty, or every weight is zero.")
    if plan.syncs:
        with data.backend.enter_compute_context():
            validate_data(data, plan)
    return Context(data, plan, progress=progress)


def validate_data(data: Data, plan: Plan) -> None:
    """Raise if a statistic in `plan` can't be computed from `data`."""
    for (_, distance), statistic in plan.statistics.items():
        if distance and "validate" in statistic.traits:
            statistic.traits["validate"](data, distance)
    for validate_rows in plan.get_traits("validate_rows").values():
        validate_rows(data)


def compute_score(request: Request, context: Context, *, is_direct_call: bool = False) -> Array:
    """Evaluate the formula of `request`. `TooFewSamplesError` propagates only if `is_direct_call`."""
    metric, shared_options = request.metric, request.shared_options
    data, backend = context.data, context.backend
    # This package's worker threads run the passes over a large X. The matrix products between the passes are
    # too small to benefit from BLAS threads.
    has_cpu_products = context.plan.uses_matmul and data.has_rows and not backend.is_accelerator
    should_limit_blas = has_cpu_products and data.n_rows * data.n_features > 2**18 and data.n_features <= 1024
    with (
        backend.enter_compute_context(),
        backend.limit_blas_threads() if should_limit_blas else nullcontext(),
    ):
        context.begin_formula(shared_options["n_clusters"])
        score = backend.full((), backend.xp.nan) if request.is_per_query else None
        if data.n_rows:
            try:
                score = metric.formula(*[context] * len(metric.inputs), **request.metric_options)
            except TooFewSamplesError as error:
                if is_direct_call:
                    raise
                score = backend.zeros()
                context.require(score > 0, str(error).removesuffix("."))
            if not metric.differentiable and (metric.family != "external" or request.plan.syncs):
                score = detach(score)
        score = context.to_score(
            metric, score, shared_options["force_finite"], shared_options["finite_value"]
        )
        if request.is_per_query and score.ndim == 0:  # there are no scored rows, or too few for k
            return score + data.output_backend.zeros(data.get_scored_indices()[1])
        return score


def score_request(request: Request, X: Any, y_pred: Any, y_true: Any) -> Array:
    """Return the score of a single request, as a direct call of a metric function does."""
    if request.shared_options["batch_dims"]:
        return score_requests({"": request}, X, y_pred, y_true)[""]
    inputs = make_inputs(request, X, y_pred, y_true)
    if is_compiling() and not _is_traceable(inputs, request.plan):
        return disable_tracing(score_request)(request, X, y_pred, y_true)
    if scores := score_speculatively([RequestGroup(inputs, {"": request})], make_context, compute_score):
        return scores[""]
    context = make_context(inputs, request.plan, progress=request.shared_options.get("progress", False))
    return compute_score(request, context, is_direct_call=True)


def score_batch(group: RequestGroup, progress: bool = False, gradient: bool = True) -> Scores:
    """Return the score of each batch item, for each request in `group`."""

    def compute_scores(inputs: Inputs) -> Scores:
        context = make_context(inputs, group.plan, progress=progress, gradient=gradient)
        values, validity = {}, {}
        for key, request in group.requests.items():
            values[key] = compute_score(request, context)
            validity[key] = context.get_validity()
        return Scores(values, validity, context.data.total_weight > 0, context.data.output_backend)

    return score_items(group, compute_scores)


def _is_traceable(inputs: Inputs, plan: Plan) -> bool:
    has_int_counts = all(isinstance(x, (int, type(None))) for x in (inputs.n_clusters, inputs.n_classes))
    has_static_sizes = inputs.has_static_sizes or inputs.contingency is not None
    return has_int_counts and has_static_sizes and can_avoid_sync(plan, inputs, under_compile=True)


def score_requests(
    requests: Mapping[str, Request],
    X: Any,
    y_pred: Any,
    y_true: Any,
    load_data: DataLoader | None = None,
) -> dict[str, Array]:
    """Return the score of each request. Requests with the same inputs share their statistics."""
    groups, scores = group_requests(requests, X, y_pred, y_true), {}
    if is_compiling() and not all(_is_traceable(group.inputs, group.plan) for group in groups):
        return disable_tracing(score_requests)(requests, X, y_pred, y_true, load_data)
    progress = any(request.shared_options.get("progress") for request in requests.values())
    batched_groups = [group for group in groups if group.inputs.batch_dims]
    with combine_warnings() if batched_groups and not is_compiling() else nullcontext():
        for group in batched_groups:
            scores.update(score_batch(group, progress).values)
    if load_data is None:
        scores.update(score_speculatively(groups, make_context, compute_score))
    unbatched_groups = [group for group in groups if not group.requests.keys() <= scores.keys()]
    contexts = [
        make_context(group.inputs, group.plan, progress=progress, load_data=load_data)
        for group in unbatched_groups
    ]
    for group in unbatched_groups:
        context = contexts.pop(0)  # drop the list's reference, so that the statistics are freed after use
        scores.update({key: compute_score(request, context) for key, request in group.requests.items()})
    return {key: scores[key] for key in requests}
