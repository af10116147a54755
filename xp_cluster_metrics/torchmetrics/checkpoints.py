"""The entry of a metric in a module's `state_dict`: `{"rank_0_of_2": (key-value pairs of the state)}`.

`torch.distributed.checkpoint` (DCP) flattens nested dicts, loads only the keys that the destination has, and
saves one copy of a key that several ranks have. So the state is a tuple, which DCP loads as one value, under
a rank-specific key. The key includes the world size, so that DCP raises instead of loading a subset of ranks.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ..accumulator import Accumulator
from ..errors import warn

MODULE_NAME = "rank_states"
KEY = f"{MODULE_NAME}._extra_state"
LEGACY_KEY = "accumulator"

type RankStates = Mapping[str, tuple[tuple[str, Any], ...]]


class ExtraStateKey(torch.nn.Module):
    """A submodule that declares `KEY`, whose value its parent saves and loads.

    `set_model_state_dict` restores the prefixes of DDP and `torch.compile` only for parameters, buffers and
    classes that override `get_extra_state`. It then requires the key, so only a persistent metric has this.
    """

    def get_extra_state(self) -> None:
        return None

    def _save_to_state_dict(self, *args: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any) -> None:
        pass


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _format_rank_key(rank: int | None = None) -> str:
    """Return the key of a global `rank`, by default that of this process."""
    if not _is_distributed():
        return "rank_0_of_1"
    return f"rank_{dist.get_rank() if rank is None else rank}_of_{dist.get_world_size()}"


def make_rank_states(accumulator: Accumulator, group: Any, is_synced: bool) -> RankStates:
    """Return the entry of this rank. A synced state is attributed to the first rank of `group` alone."""
    state = tuple(accumulator.state_dict().items())
    if not is_synced:
        return {_format_rank_key(): state}
    first_rank, *other_ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    empty_state = tuple(accumulator.clone_empty().state_dict().items())
    empty_states = {_format_rank_key(rank): empty_state for rank in other_ranks}
    return {_format_rank_key(first_rank): state} | empty_states


def select_local_states(rank_states: RankStates, group: Any, merges_ranks: bool) -> list[dict[str, Any]]:
    """Return the states that this rank loads, so that no sample is counted twice if `merges_ranks`.

    A rank loads the state that it saved. If there is none, the first rank of `group` loads all the states.
    """
    if (local_key := _format_rank_key()) in rank_states:
        return [dict(rank_states[local_key])]
    if not rank_states:
        raise ValueError(
            f"Invalid state_dict: {KEY!r} must hold the state of at least one rank, but is empty."
        )
    saved_world_size = int(next(iter(rank_states)).rpartition("_")[2])
    if len(rank_states) < saved_world_size:
        warn(
            f"The checkpoint holds the metric states of {len(rank_states)} of {saved_world_size} ranks. To "
            "save the samples of all ranks, call state_dict() inside metric.sync_context(), or use "
            "torch.distributed.checkpoint.",
            UserWarning,
        )
    if merges_ranks and _is_distributed() and dist.get_rank(group) != 0:
        return []
    return [dict(state) for state in rank_states.values()]
