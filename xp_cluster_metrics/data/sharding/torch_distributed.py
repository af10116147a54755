"""The rows of a `torch.distributed` group, whose ranks each hold one partition, or each hold all rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch.distributed as dist

from ...backends import Backend
from ...backends.arrays import Array, HostArray, get_library, is_sparse, to_host
from ..data import Data, Partition
from ..groups import get_row_groups
from ..host_labels import concatenate_labelings
from ..inputs import Inputs
from ..preparation import prepare_partition
from .schema import (
    PartitionSchema,
    combine_schemas,
    concatenate_scored_indices,
    describe_partition,
    recode_partition,
)


def _map_arrays(value: Any, convert: Callable[[Array], Array]) -> Any:
    """Apply `convert` to each array in a nested structure of lists, tuples and dicts."""
    if isinstance(value, (list, tuple)):
        elements = [_map_arrays(element, convert) for element in value]
        return value._make(elements) if hasattr(value, "_make") else type(value)(elements)
    if isinstance(value, dict):
        return {key: _map_arrays(element, convert) for key, element in value.items()}
    return convert(value) if get_library(value) else value


def all_gather_results[T](group: Any, compute: Callable[[], T]) -> list[T]:
    """Return the result of `compute()` from each rank, with its arrays on the host.

    If `compute` raises on any rank, every rank raises the error of the lowest such rank.
    """
    local_error = None
    try:
        message: tuple[Any, Any] = None, _map_arrays(compute(), to_host)
    except Exception as error:  # send the error, or the other ranks would block in the collective
        error_type = next((cls for cls in (TypeError, ValueError) if isinstance(error, cls)), RuntimeError)
        local_error, message = error, (error_type, str(error))
    messages: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(messages, message, group=group)
    for rank, (error_type, payload) in enumerate(messages):
        if error_type is not None:
            raise error_type(f"On rank {rank}: {payload}") from local_error
    return [payload for _, payload in messages]


def _concatenate_rank_results[T](group: Any, backend: Backend, compute: Callable[[], list[T]]) -> list[T]:
    """Concatenate the lists that `compute()` returns on all ranks, and move their arrays to `backend`."""
    return [
        _map_arrays(x, backend.asarray) for results in all_gather_results(group, compute) for x in results
    ]


class RankData(Data):
    has_rows = True

    def __init__(self, group: Any, inputs: Inputs) -> None:
        def prepare_local_partition() -> PartitionSchema:
            if inputs.contingency is not None:
                raise TypeError("contingency can't be combined across ranks. Pass each rank's labels.")
            self._local_partition = prepare_partition(
                inputs.validate(), requires_sync=True, allow_table=False, gradient=False
            )
            return describe_partition(self._local_partition)

        schemas = all_gather_results(group, prepare_local_partition)
        global_schema = combine_schemas(schemas)
        self._first_local_row = sum(schema.n_rows for schema in schemas[: dist.get_rank(group)])
        partition = recode_partition(self._local_partition, global_schema)
        self._group, self._local_partition = group, partition
        self._gathered_partition: Partition | None = None
        super().__init__(
            backend=partition.backend,
            output_backend=partition.output_backend,
            **global_schema.to_data_fields(),
        )

    def _gather_results[T](self, compute: Callable[[], list[T]]) -> list[T]:
        return _concatenate_rank_results(self._group, self.backend, compute)

    def reduce[T](self, function: Callable[[Partition], T], merge: Callable[[T, T], T]) -> T:
        partition = self._local_partition
        return reduce(merge, self._gather_results(lambda: [function(partition)] if partition.n_rows else []))

    def broadcast[T](self, value: T) -> T:
        return all_gather_results(self._group, lambda: value)[0]

    def get_local_rows(self) -> tuple[Partition, int]:
        return self._local_partition, self._first_local_row

    def get_scored_indices(self) -> tuple[Array, int]:
        """Index the inputs of all ranks, concatenated in rank order."""
        results = self._gather_results(lambda: [self._local_partition.get_scored_indices()])
        return concatenate_scored_indices(self.backend, results)

    def _gather_groups(self) -> Any:
        if self._local_partition.groups is None:
            return None
        return concatenate_labelings(self.reduce(lambda partition: [get_row_groups(partition)], list.__add__))

    def gather_rows(self) -> Partition:
        backend, xp = self.backend, self.backend.xp

        def extract_arrays(partition: Partition) -> list[tuple[Array, ...]]:
            if is_sparse(partition.X):
                raise TypeError("Pairwise metrics across ranks need dense X. Pass X.toarray().")
            X = partition.gather_values(xp.float32 if self.fits_float32 else None)
            weights = partition.weights
            weights = backend.full((partition.n_rows,), 1.0) if weights is None else weights
            return [(X, partition.codes, weights)]

        if self._gathered_partition is None:
            X, codes, weights = map(xp.concat, zip(*self.reduce(extract_arrays, list.__add__), strict=True))
            self._gathered_partition = self._local_partition.replace(
                X=X,
                codes=codes,
                class_codes=None,
                groups=self._gather_groups(),
                weights=None if self.weight_eps is None else weights,
                row_indices=None,
                n_rows=self.n_rows,
                eps=self.eps,
            )
        return self._gathered_partition

    def compute_query_sums[T](
        self,
        query_indices: HostArray,
        compute_sums: Callable[[Partition, Partition], Array],
        finalize: Callable[[HostArray, Array], T],
    ) -> list[T]:
        """Split the queries equally among the ranks, regardless of which rank holds their rows."""
        indices_by_rank = np.array_split(query_indices, dist.get_world_size(self._group))
        local_indices, partition = indices_by_rank[dist.get_rank(self._group)], self.gather_rows()
        return self._gather_results(
            lambda: partition.compute_query_sums(local_indices, compute_sums, finalize)
        )


@dataclass(kw_only=True, eq=False)
class ReplicatedPartition(Partition):
    """Rows that every rank of `group` holds. Each rank takes an equal part of them as its queries."""

    group: Any

    def get_local_rows(self) -> tuple[Partition, int]:
        rank, world_size = dist.get_rank(self.group), dist.get_world_size(self.group)
        start, stop = (self.n_rows * index // world_size for index in (rank, rank + 1))
        has_all_rows = stop - start == self.n_rows
        local_rows = self if has_all_rows else self.select_rows(self.backend.arange(start, stop))
        return local_rows, start

    def reduce_local_results[T](self, compute: Callable[[], T], merge: Callable[[T, T], T]) -> T:
        has_local_rows = self.get_local_rows()[0].n_rows > 0
        results = _concatenate_rank_results(
            self.group, self.backend, lambda: [compute()] if has_local_rows else []
        )
        return reduce(merge, results)


def load_replicated_rows(group: Any, inputs: Inputs) -> Data:
    partition = prepare_partition(inputs.validate(), requires_sync=True, gradient=False)
    return ReplicatedPartition(**vars(partition), group=group)
