"""The registry of metrics, from which the interfaces, the reference page and the tests are derived."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ._support.spelling import find_similar_names, get_name_stem

Family = Literal["centroid", "pairwise", "external", "neighbour", "label_free"]


@dataclass(frozen=True, eq=False)
class Metric:
    """The static properties of a metric."""

    name: str
    alias: str | None
    family: Family
    better: Literal["higher", "lower"] | None
    bounds: tuple[float, float]
    fallback: float | None
    inputs: tuple[str, ...]
    options: Mapping[str, Any]
    """The metric-specific options, with their defaults."""
    choices: Mapping[str, tuple[Any, ...]]
    """The allowed values of each option that is annotated with a `Literal`."""
    check: Callable[..., None] | None
    """Validates the remaining `options`, and raises if a value is invalid."""
    needs: Callable[..., Sequence[Any]]
    """Returns the statistics that the formula reads, given values of `options`."""
    formula: Callable[..., Any]
    differentiable: bool
    is_monotone: Callable[..., bool]
    """Returns whether splitting a cluster never worsens the score, so that K is chosen at the elbow."""
    noise_label: int | None
    needs_n_clusters: bool
    log_form: tuple[str, Mapping[str, Any]] | None
    """The metric and options that give the logarithm of the score, which doesn't overflow or underflow."""

    is_retrieval: bool = False
    """Whether it scores an embedding against classes, so that `evaluate` gives it `y_true` if present."""

    @property
    def monotone(self) -> bool:
        return self.is_monotone(**self.options)

    def __repr__(self) -> str:
        return f"Metric({self.name}, alias={self.alias}, better={self.better}, bounds={self.bounds})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_name, (self.name,)


_K_SUFFIX = re.compile(r"@(\d+)$")


def parse_name_options(key: str) -> dict[str, int]:
    """Return the options that a metric name encodes, such as `{"k": 5}` for "recall@5"."""
    return {"k": int(match[1])} if "@" in key and (match := _K_SUFFIX.search(key)) else {}


class UnknownMetricError(KeyError, ValueError):
    __str__ = ValueError.__str__


class Registry(Mapping[str, Metric]):
    """Metrics by name or alias, in any case. Iteration gives each name once.

    A final "_index" or "_score" and the separators between words are optional, unless two metrics would then
    have the same name.
    """

    def __init__(self) -> None:
        self._by_name: dict[str, Metric] = {}
        self._by_spelling: dict[str, tuple[str, Metric]] = {}
        self._by_stem: dict[str, dict[Metric, str]] = {}
        """The metrics that a stem may refer to, each with a spelling of it that has that stem."""

    def add(self, metric: Metric, *spellings: str) -> None:
        self._by_name[metric.name] = metric
        self._by_spelling |= {spelling.lower(): (spelling, metric) for spelling in (metric.name, *spellings)}
        for spelling in (metric.name, *spellings):
            stem = get_name_stem(spelling.removesuffix("_at_k").removesuffix("@k"))
            self._by_stem.setdefault(stem, {}).setdefault(metric, spelling)

    def __getitem__(self, key: str) -> Metric:
        spelling = (_K_SUFFIX.sub("@k", key) if "@" in str(key) else str(key)).lower()
        if entry := self._by_spelling.get(spelling):
            _, metric = entry
            return metric
        candidates = self._by_stem.get(get_name_stem(spelling), {})
        if len(candidates) == 1:
            return next(iter(candidates))
        if candidates:
            names = " or ".join(repr(metric.name) for metric in candidates)
            raise UnknownMetricError(f"The metric name {key!r} is ambiguous. Did you mean {names}?")
        stems = find_similar_names(get_name_stem(spelling.removesuffix("@k")), self._by_stem)
        suggestions = {metric: name for stem in stems for metric, name in self._by_stem[stem].items()}
        names = " or ".join(map(repr, suggestions.values()))
        hint = f"Did you mean {names}?" if names else "See xcm.METRICS."
        raise UnknownMetricError(f"There is no metric {key!r}. {hint}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


METRICS = Registry()


def _by_name(name: str) -> Metric:
    """Return a registered metric. Existing pickles refer to this function, so it must keep its name."""
    return METRICS[name]
