"""The declaration of a statistic: its dependencies, its traits, and how it is computed and merged."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Concatenate, NamedTuple, TypedDict, Unpack

from ..backends import Backend
from ..data.data import Data
from ..data.inputs import Inputs
from .context import Context, Plan


class SyncFreeForm(NamedTuple):
    """Selects the inputs for which a statistic that syncs avoids it. Each takes `(inputs, distance)`."""

    should_run: Callable[[Inputs, str], bool]
    """Receives the validated inputs of one unbatched problem."""
    should_compile: Callable[[Inputs, str], bool]
    """Receives the caller's inputs under `torch.compile`. False breaks the graph."""


class Traits(TypedDict, total=False):
    """The optional properties of a statistic, which the engine reads before computing it."""

    syncs: bool
    """It reads values from the device, so it can't be traced."""
    sync_free_form: SyncFreeForm
    """When neither it nor its dependencies sync, although they declare `syncs`."""
    on_host: bool
    """Its last step runs in NumPy or SciPy on the host. This implies `syncs`."""
    needs_rows: bool
    """It makes a separate pass over the rows, so an accumulator must store them."""
    needs_gather: bool
    """It needs all rows in a single partition."""
    uses_matmul: bool
    """It computes matrix products, in addition to the pass that computes the moments."""
    validate: Callable[[Data, Any], None]
    """Called as `validate(data, distance)` before any computation. It raises for unsupported input."""
    validate_rows: Callable[[Data], None]
    """Like `validate`, for a statistic of a metric that has no `metric` option."""
    validate_size: Callable[[float, Backend], None]
    """It raises if the sample count is too large. An accumulator calls it with its running total."""
    rejects_underflow: bool
    """A metric that reads it raises for a column whose squares underflow."""
    elements_per_item: Callable[[int, int, int], int]
    """Maps (N, K, D) to the element count of its temporaries per batch item, if that can exceed N * D."""
    needs_integer_counts: bool
    """It is undefined for fractional sample counts, such as those of soft assignments."""
    query_score: Any
    """How it is computed from each row's neighbors, in a search that several statistics share."""
    reducer: Any
    """The class that computes it from tiles of distances, in a sweep that several statistics share."""


class Statistic[**P, T]:
    """A function of a context and optional arguments, such as a distance. The context caches its results."""

    def __init__(
        self, compute: Callable[Concatenate[Context, P], T], requires: Sequence["Statistic"], traits: Traits
    ) -> None:
        self.compute, self.traits, self.__doc__ = compute, traits, compute.__doc__
        self.name = f"{compute.__module__}.{compute.__name__}"
        dependencies = dict.fromkeys(x for dependency in requires for x in dependency.with_dependencies)
        self.with_dependencies: list[Statistic] = [*dependencies, self]
        """Its transitive dependencies, followed by this statistic."""
        self.syncs = any(x.traits.get("syncs") or x.traits.get("on_host") for x in self.with_dependencies)

    def __call__(self, context: Context, /, *arguments: P.args, **_: P.kwargs) -> T:
        key = (self.name, *arguments)
        if key not in context.cache:
            context.cache[key] = self.compute(context, *arguments)  # type: ignore[call-arg]
        return context.cache[key]

    def make_key(self, *arguments: Any) -> tuple[Any, ...]:
        """Return the key of the result for `arguments` in `Context.cache`."""
        return (self.name, *arguments)

    def is_in(self, plan: Plan, distance: str | None = None) -> bool:
        return (self.name, distance) in plan.statistics


def statistic[**P, T](
    *requires: Statistic, **traits: Unpack[Traits]
) -> Callable[[Callable[Concatenate[Context, P], T]], Statistic[P, T]]:
    """Return a decorator that declares a statistic, which may read the statistics in `requires`."""
    return lambda compute: Statistic(compute, requires, traits)


class Mergeable[T](Statistic[[], T]):
    """A statistic that is computed per partition or per streamed batch, and then merged.

    `summarize(partition, plan)` computes it for one partition. `merge(backend, first, second)` combines the
    results of two disjoint sets of rows.
    """

    def __init__(self, name: str, summarize: Callable[..., T], merge: Callable[[Backend, T, T], T]) -> None:
        def compute(context: Context) -> T:
            return context.data.reduce(partial(summarize, plan=context.plan), partial(merge, context.backend))

        super().__init__(compute, (), {})
        self.name, self.summarize, self.merge = name, summarize, merge


def make_plan(needs: Sequence[Statistic], distance: str | None = None) -> Plan:
    """Return the plan for the statistics in `needs` and their transitive dependencies."""
    statistics = {
        (required.name, key_distance): required
        for need in needs
        for required in need.with_dependencies
        for key_distance in (None, distance)
    }
    uses_matmul = any(required.traits.get("uses_matmul") for required in statistics.values())
    requires_sync = any(need.syncs and "sync_free_form" not in need.traits for need in needs)
    return Plan(statistics, any(need.syncs for need in needs), uses_matmul, requires_sync=requires_sync)


def combine_plans(plans: Sequence[Plan]) -> Plan:
    statistics = {key: required for plan in plans for key, required in plan.statistics.items()}
    syncs, uses_matmul = any(plan.syncs for plan in plans), any(plan.uses_matmul for plan in plans)
    return Plan(statistics, syncs, uses_matmul, requires_sync=any(plan.requires_sync for plan in plans))


def can_avoid_sync(plan: Plan, inputs: Inputs, *, under_compile: bool = False) -> bool:
    """Return whether every statistic of `plan` runs without a sync for `inputs`. See `SyncFreeForm`."""
    if plan.requires_sync or not plan.syncs:
        return not plan.syncs
    for (_, distance), required in plan.statistics.items():
        form = required.traits.get("sync_free_form") if distance else None
        if form is not None:
            should_use_form = form.should_compile if under_compile else form.should_run
            if not should_use_form(inputs, distance):
                return False
    return True
