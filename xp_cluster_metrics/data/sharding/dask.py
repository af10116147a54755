"""Dask arrays: one task per block of rows, and a tree reduction of the results on Dask's scheduler."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate, pairwise
from operator import add
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from ...backends import get_backend, select_compute_backend
from ...backends.arrays import Array, HostArray, detach, fits_float32, get_eps, get_library, to_host
from ...settings import Settings, config
from ..data import Data, Partition
from ..inputs import PER_ROW_FIELDS, Inputs
from ..labels import Categorical
from ..preparation import prepare_partition
from ..soft import Soft
from .schema import (
    PartitionSchema,
    combine_schemas,
    concatenate_scored_indices,
    describe_partition,
    recode_partition,
)

_FAN_IN = 4


def _resolve_chunk_sizes(array: Any) -> Any:
    has_unknown_shape = get_library(array) == "dask" and np.isnan(array.shape).any()
    return array.copy().compute_chunk_sizes() if has_unknown_shape else array


def _move_labels_to_host(labels: Any) -> Any:
    if type(labels) is Soft:
        return Soft(to_host(labels.q))
    return labels if isinstance(labels, Categorical) else to_host(labels)


def _split_into_row_blocks(inputs: Inputs) -> list[dict[str, Any]]:
    """Return the delayed inputs of each block. All are split at the same rows, and never by column."""
    arrays = {name: getattr(inputs, name) for name in PER_ROW_FIELDS if getattr(inputs, name) is not None}
    primary_array = next(array for array in arrays.values() if get_library(array) == "dask")
    if primary_array.ndim == 2 and len(primary_array.chunks[1]) > 1:
        elements_per_block = primary_array.chunksize[0] * primary_array.chunksize[1]
        primary_array = primary_array.rechunk((max(1, elements_per_block // primary_array.shape[1]), -1))
    row_counts, blocks_by_name = primary_array.chunks[0], {}
    for name, array in arrays.items():
        if get_library(array) == "dask":
            array = da.rechunk(array, (row_counts, -1)[: array.ndim])
            blocks_by_name[name] = array.to_delayed().ravel().tolist()
        else:
            array = detach(array) if name == "X" else _move_labels_to_host(array)
            bounds = pairwise(accumulate(row_counts, initial=0))
            blocks_by_name[name] = [dask.delayed(array[start:stop], traverse=False) for start, stop in bounds]
    blocks = zip(*blocks_by_name.values(), strict=True)
    return [dict(zip(blocks_by_name, block, strict=True)) for block in blocks]


class _Task(NamedTuple):
    """Converts blocks to partitions on a worker, and calls `function` on them under the caller's settings."""

    function: Callable[..., Any]
    options: Inputs
    """The inputs without their per-row arrays, which each block supplies."""
    settings: Settings
    global_schema: PartitionSchema | None

    def run(self, *blocks: dict[str, Any]) -> Any:
        with config(**self.settings._asdict()):
            block_inputs = (self.options._replace(**block).validate() for block in blocks)
            partitions = [prepare_partition(x, requires_sync=True, allow_table=False) for x in block_inputs]
            with partitions[0].backend.enter_compute_context():
                if self.global_schema:
                    partitions = [recode_partition(partition, self.global_schema) for partition in partitions]
                return self.function(*partitions)

    def to_delayed(self) -> Any:
        """Return a delayed `run`. The task is a single graph node, so its closure is serialized only once."""
        call_task = dask.delayed(lambda run, *blocks: run(*blocks))
        return partial(call_task, dask.delayed(self.run, traverse=False))


def _build_reduction_tree[T](nodes: list[Any], merge: Callable[[T, T], T]) -> Any:
    merge_nodes = dask.delayed(lambda *results: reduce(merge, results), traverse=False)
    while len(nodes) > 1:
        nodes = [merge_nodes(*nodes[start : start + _FAN_IN]) for start in range(0, len(nodes), _FAN_IN)]
    return nodes[0]


def _compute_query_sums(
    local_indices: HostArray, compute_sums: Callable, query_partition: Partition, target_partition: Partition
) -> Array:
    backend = query_partition.backend
    queries = query_partition.select_rows(backend.asarray(local_indices, backend.int_dtype))
    return compute_sums(queries, target_partition)


class DaskData(Data):
    has_rows = True

    def __init__(self, inputs: Inputs) -> None:
        arrays = {name: _resolve_chunk_sizes(getattr(inputs, name)) for name in PER_ROW_FIELDS}
        inputs = inputs._replace(**arrays).validate()
        X = inputs.X
        meta_array = getattr(inputs.y_pred if X is None else X, "_meta", None)
        output_backend = get_backend(meta_array)
        self._options = inputs._replace(
            X=None, y_pred=None, y_true=None, sample_weight=None, centroids=detach(inputs.centroids)
        )
        self._all_blocks = _split_into_row_blocks(inputs)
        # The schemas are computed without X, whose blocks may be expensive to compute.
        label_options = self._options._replace(uses_X=False)
        describe_block = _Task(describe_partition, label_options, output_backend.settings, None).to_delayed()
        schemas = dask.compute(*(describe_block({**block, "X": None}) for block in self._all_blocks))
        self._nonempty_blocks = [
            (block, schema.n_rows)
            for block, schema in zip(self._all_blocks, schemas, strict=True)
            if schema.n_rows
        ]
        self._global_schema = combine_schemas(list(schemas), inputs.y_pred, inputs.y_true)
        if X is not None:
            self._global_schema = self._global_schema._replace(
                n_features=X.shape[1], eps=get_eps(X), fits_float32=fits_float32(X)
            )
        backend = select_compute_backend(output_backend, meta_array, 0)
        super().__init__(
            backend=backend, output_backend=output_backend, **self._global_schema.to_data_fields()
        )

    def _make_task(self, function: Callable[..., Any]) -> Any:
        return _Task(function, self._options, self.backend.settings, self._global_schema).to_delayed()

    def reduce[T](self, function: Callable[[Partition], T], merge: Callable[[T, T], T]) -> T:
        task = self._make_task(function)
        return _build_reduction_tree([task(block) for block, _ in self._nonempty_blocks], merge).compute()

    def get_scored_indices(self) -> tuple[Array, int]:
        results = dask.compute(*map(self._make_task(Partition.get_scored_indices), self._all_blocks))
        return concatenate_scored_indices(self.backend, results)

    def compute_query_sums[T](
        self,
        query_indices: HostArray,
        compute_sums: Callable[[Partition, Partition], Array],
        finalize: Callable[[HostArray, Array], T],
    ) -> list[T]:
        """Compute one chunk of queries at a time, so that the scheduler can release the other blocks."""
        results, start = [], 0
        for query_block, row_count in self._nonempty_blocks:
            is_in_block = (query_indices >= start) & (query_indices < start + row_count)
            for chunk_indices in self.split_queries(query_indices[is_in_block]):
                task = self._make_task(partial(_compute_query_sums, chunk_indices - start, compute_sums))
                block_sums = [task(query_block, target_block) for target_block, _ in self._nonempty_blocks]
                results.append(finalize(chunk_indices, _build_reduction_tree(block_sums, add).compute()))
            start += row_count
        return results
