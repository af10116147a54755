"""The state of an accumulator with `batch_reduction="none"`: one pooled state, a stream, per batch item."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ..backends.arrays import Array
from ..data.data import Data
from ..data.inputs import Inputs
from ..errors import NoRowsError, combine_warnings
from .batch_summary import BatchSummary
from .state import AccumulatorState
from .update import PendingUpdate


def make_stream_state(streams: Sequence[AccumulatorState], batch_shape: tuple[int, ...]) -> AccumulatorState:
    """Return the state that holds `streams`, which must share a backend."""
    first = streams[0]
    data = Data(backend=first.data.backend, output_backend=first.data.output_backend, n_rows=0, n_clusters=0)
    return AccumulatorState(
        data, dense_sizes=first.dense_sizes, streams=tuple(streams), batch_shape=batch_shape
    )


def summarize_streams(
    inputs: Inputs, batch_shape: tuple[int, ...], summarize_item: Callable[[Inputs], BatchSummary]
) -> BatchSummary:
    """Return the summary of validated `inputs`, whose rows are those of the items in order."""
    inputs, item_count = inputs._replace(in_batch=False), math.prod(batch_shape)
    rows_per_item = inputs.y_pred.shape[0] // item_count
    summaries = tuple(
        summarize_item(inputs.slice_items(slice(i, i + 1), rows_per_item, is_batched=False))
        for i in range(item_count)
    )
    return BatchSummary(make_stream_state([x.state for x in summaries], batch_shape), streams=summaries)


def pair_streams(
    old_state: AccumulatorState | None, batch: BatchSummary
) -> list[tuple[AccumulatorState | None, BatchSummary]]:
    """Return each stream of `old_state` with its part of `batch`. Without streams, return the one pair."""
    if not batch.state.streams:
        return [(old_state, batch)]
    summaries = batch.streams or [BatchSummary(stream) for stream in batch.state.streams]
    if old_state is None:
        return [(None, summary) for summary in summaries]
    if old_state.batch_shape != batch.state.batch_shape:
        raise ValueError(
            f"The batch axes have shape {batch.state.batch_shape}, but the previous batches had "
            f"{old_state.batch_shape}. With batch_reduction='none', item i of every update is one stream."
        )
    return list(zip(old_state.streams, summaries, strict=True))


class PendingStreamUpdate:
    """A `PendingUpdate` for each stream, so that a batch that raises for one item modifies no stream."""

    def __init__(self, old_state: AccumulatorState | None, batch: BatchSummary) -> None:
        self.updates = [PendingUpdate(*pair) for pair in pair_streams(old_state, batch)]
        self.batch_shape = batch.state.batch_shape

    def commit(self) -> AccumulatorState:
        return make_stream_state([update.commit() for update in self.updates], self.batch_shape)


def _mask_empty_stream(stream: AccumulatorState, scores: dict[str, Array]) -> dict[str, Array]:
    """Return NaN for `scores` if updates without a sync masked every row of `stream`."""
    statistic, output = stream.moments or next(iter(stream.tables), None), stream.data.output_backend
    if stream.data.is_valid is None or statistic is None or statistic.counts is None:
        return scores
    has_scored_rows = output.asarray(stream.data.backend.xp.any(statistic.counts > 0))
    return {key: output.xp.where(has_scored_rows, score, math.nan) for key, score in scores.items()}


def score_streams(
    state: AccumulatorState, keys: Iterable[str], score_stream: Callable[[AccumulatorState], dict[str, Array]]
) -> dict[str, Array]:
    """Return the scores as arrays with the batch shape. A stream with no scored rows gives NaN."""
    output, stream_scores = state.data.output_backend, []
    with combine_warnings():
        for stream in state.streams:
            scores = {}
            if stream.data.n_rows:
                with suppress(NoRowsError):
                    scores = _mask_empty_stream(stream, score_stream(stream))
            stream_scores.append(scores)
    with output.enter_compute_context():
        xp, nan = output.xp, output.full((), math.nan)
        return {
            key: xp.reshape(
                xp.stack([output.asarray(x.get(key, nan)) for x in stream_scores]), state.batch_shape
            )
            for key in keys
        }
