"""The state management of `torchmetrics.Metric`, implemented for a state that is an `Accumulator`."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any, NoReturn

import torch
import torchmetrics
from torchmetrics.utilities.distributed import gather_all_tensors

from .. import distributed
from ..accumulator import Accumulator
from . import checkpoints

# The states that torchmetrics' wrappers and collections see, with their defaults. `MetricCollection` compares
# states in this order to form compute groups, and NaN fails that comparison before the accumulator is
# serialized.
_EXPORTED_STATES = {
    "compute_group_guard": torch.full((), torch.nan, device="cpu"),
    "serialized_accumulator": torch.zeros(0, dtype=torch.uint8, device="cpu"),
}


def _reject_wrapper_sync(states: torch.Tensor) -> NoReturn:
    """Raise when called as the exported states' `dist_reduce_fx`. Pickles of `Running` name this function."""
    raise RuntimeError("A Running wrapper of this metric can't be synced. Its compute() merges the ranks.")


class AccumulatorMetric(torchmetrics.Metric):
    """A metric whose state is `self.accumulator`, so that casts can't round it and its shape may vary.

    The `Running` wrapper reads a metric through its registered states, so a serialized copy of the
    accumulator is registered as one. It is computed only when it is read.
    """

    full_state_update = False
    compute_group_guard = _EXPORTED_STATES["compute_group_guard"]
    _holds_running_window = False

    def __init__(self, accumulator: Accumulator, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.accumulator = accumulator
        self.unsynced: Accumulator | None = None
        self.saves_state = False
        self._register_exported_states()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Add the exported states and the checkpoint key, which pickles of earlier releases lack."""
        super().__setstate__(state)
        self._register_exported_states()
        self._register_checkpoint_key()

    def __hash__(self) -> int:
        """Hash by identity. `Metric.__hash__` would serialize the accumulator."""
        return object.__hash__(self)

    def _register_exported_states(self) -> None:
        for name, default in _EXPORTED_STATES.items():
            self._defaults[name] = default
            self._reductions[name] = _reject_wrapper_sync
            self._persistent[name] = False

    @contextmanager
    def _hide_exported_states(self) -> Iterator[None]:
        """Restrict the methods of `Metric` to the states that a subclass added with `add_state`."""
        try:
            for name in _EXPORTED_STATES:
                del self._defaults[name], self._reductions[name]
            yield
        finally:
            self._register_exported_states()

    @property
    def serialized_accumulator(self) -> torch.Tensor:
        """`metric_state` as a tensor of bytes. Values below 256 survive a cast to any float dtype."""
        buffer = io.BytesIO()
        torch.save(self.metric_state, buffer)
        return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()

    @serialized_accumulator.setter
    def serialized_accumulator(self, value: torch.Tensor) -> None:
        """Reject the state that `MetricCollection` assigns from the first member of a compute group."""
        raise ValueError(
            f"{type(self).__name__} can't share its state with another metric. Remove it from "
            "compute_groups. To share one state, use ClusteringScore(['ARI', 'NMI', ...])."
        )

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        """Merge one batch of a `Running` window. An unused window entry holds the empty default."""
        with self._hide_exported_states():
            super()._reduce_states(incoming_state)
        self._holds_running_window = True
        serialized = incoming_state["serialized_accumulator"]
        if serialized.numel():
            buffer = io.BytesIO(serialized.to("cpu", torch.uint8).numpy().tobytes())
            batch = self._load_accumulator(torch.load(buffer, map_location="cpu", weights_only=True))
            self.accumulator.merge(batch.to(torch.zeros(0, device=self.device)))

    @property
    def metric_state(self) -> dict[str, Any]:
        return self.accumulator.state_dict()

    def _load_accumulator(self, state: Mapping[str, Any]) -> Accumulator:
        accumulator = self.accumulator.clone_empty()
        accumulator.load_state_dict(state)
        return accumulator

    def _validate_not_synced(self) -> None:
        if self._is_synced:
            raise RuntimeError("The metric is synced. Call unsync() before changing its state.")

    def _record_update(self) -> None:
        self._computed, self._update_count = None, self.update_count + 1

    def merge_state(self, incoming_state: Any) -> None:
        """Add the samples of another instance with the same metrics, or of its `metric_state`."""
        self._validate_not_synced()
        if isinstance(incoming_state, AccumulatorMetric):
            incoming_state = incoming_state.metric_state
        if not isinstance(incoming_state, Mapping):
            raise ValueError(
                f"incoming_state must be a {type(self).__name__} of xp_cluster_metrics or its metric_state, "
                f"got {type(incoming_state)}."
            )
        self.accumulator.merge(self._load_accumulator(incoming_state))
        self._record_update()

    def reset(self) -> None:
        with self._hide_exported_states():
            super().reset()
        self.accumulator, self.unsynced = self.unsynced or self.accumulator, None
        self.accumulator.reset()
        self._holds_running_window = False

    def _apply(self, fn: Any, exclude_state: Any = "") -> torch.nn.Module:
        """Move the accumulators if `fn` changes the device. A change of dtype is not applied to them."""
        for accumulator in filter(None, (self.accumulator, self.unsynced)):
            output = accumulator._output_backend
            source = torch.zeros(0, device=output.device if output.library == "torch" else "cpu")
            if (destination := fn(source)).device != source.device:
                accumulator.to(destination.float())
        with self._hide_exported_states():
            return super()._apply(fn, exclude_state)

    def sync(self, *args: Any, **kwargs: Any) -> None:
        with self._hide_exported_states():
            super().sync(*args, **kwargs)

    def _sync_dist(self, dist_sync_fn: Any = gather_all_tensors, process_group: Any = None) -> None:
        if dist_sync_fn is not gather_all_tensors:
            raise make_dist_sync_fn_error()
        group = process_group or self.process_group
        self.accumulator, self.unsynced = distributed.all_reduce(self.accumulator, group), self.accumulator
        super()._sync_dist(dist_sync_fn, group)

    def unsync(self, should_unsync: bool = True) -> None:
        super().unsync(should_unsync)
        if should_unsync and self.unsynced is not None:
            self.accumulator, self.unsynced = self.unsynced, None

    @contextmanager
    def sync_context(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Like `Metric.sync_context`, but restore the local state if the body, such as `compute`, raises."""
        was_synced = self._is_synced
        try:
            with super().sync_context(*args, **kwargs):
                yield
        except BaseException:
            self.unsync(self._is_synced and not was_synced)
            if self._holds_running_window:  # `Running.compute` calls `reset` only on success
                self.reset()
            raise

    def persistent(self, mode: bool = False) -> None:
        with self._hide_exported_states():
            super().persistent(mode)
        self.saves_state = mode
        self._register_checkpoint_key()

    def _register_checkpoint_key(self) -> None:
        self._modules.pop(checkpoints.MODULE_NAME, None)
        if self.saves_state:
            self.add_module(checkpoints.MODULE_NAME, checkpoints.ExtraStateKey())

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.saves_state:
            rank_states = checkpoints.make_rank_states(self.accumulator, self.process_group, self._is_synced)
            destination[prefix + checkpoints.KEY] = rank_states

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        legacy_state = state_dict.pop(prefix + checkpoints.LEGACY_KEY, None)
        rank_states = state_dict.pop(prefix + checkpoints.KEY, None)
        states = None if legacy_state is None else [legacy_state]
        if isinstance(rank_states, Mapping):  # `set_model_state_dict` passes a placeholder for a missing key
            merges_ranks = self.sync_on_compute and self.distributed_available_fn()
            states = checkpoints.select_local_states(rank_states, self.process_group, merges_ranks)
        if states is not None:
            self._validate_not_synced()
            restored = [self._load_accumulator(state) for state in states] or [self.accumulator.clone_empty()]
            self.accumulator = reduce(Accumulator.merge, restored)
            self._record_update()
        with self._hide_exported_states():
            super()._load_from_state_dict(state_dict, prefix, *args)


def make_dist_sync_fn_error() -> ValueError:
    return ValueError("dist_sync_fn can't be used: the state isn't a tensor. Pass process_group instead.")
