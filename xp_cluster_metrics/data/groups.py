"""The `groups` option: an id per row, which excludes the candidates with a query's label and group."""

from typing import Any

import numpy as np

from ..backends.arrays import HostArray, to_host
from .data import Partition
from .labels import Categorical, are_comparable, find_label_indices


def get_row_groups(partition: Partition) -> Categorical:
    """Return the group of each row of `partition`, in the order of its rows."""
    groups: Any = partition.groups
    return Categorical(groups.codes[to_host(partition.get_row_indices())], groups.categories)


def encode_exclusion_keys(
    queries: Partition, query_codes: Any, candidates: Partition
) -> tuple[HostArray, HostArray, int]:
    """Return a key per query, a key per candidate, and the key count. Equal keys mean equal label and group.

    `query_codes` holds the labels of the queries in the encoding of `candidates`.
    """
    query_groups, candidate_groups = get_row_groups(queries), get_row_groups(candidates)
    query_group, candidate_group = query_groups.categories.item(0), candidate_groups.categories.item(0)
    if not are_comparable(query_group, candidate_group):
        raise TypeError(
            f"groups and groups_reference have ids of different types, such as {query_group!r} and "
            f"{candidate_group!r}. Use one type for both."
        )
    code_map = find_label_indices(candidate_groups.categories, query_groups.categories)
    group_codes = np.concatenate([code_map[query_groups.codes], candidate_groups.codes])
    label_codes = np.concatenate([to_host(query_codes), to_host(candidates.codes)], dtype=np.int64)
    distinct_keys, keys = np.unique(label_codes * (group_codes.max() + 1) + group_codes, return_inverse=True)
    return keys[: queries.n_rows], keys[queries.n_rows :], len(distinct_keys)
