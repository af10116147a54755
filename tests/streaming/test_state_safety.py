"""An accumulator's state stays consistent under concurrent calls, interrupts and copies."""

import copy
import linecache
import sys
import threading
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.accumulators import copy_via_merge, copy_via_pickle, copy_via_state_dict
from tests.support.helpers import corrupt_labels, make_blobs, to_floats

PACKAGE_DIRECTORY = str(Path(xcm.__file__).parent)
X, Y_PRED = make_blobs(96, 3, 8)
Y_TRUE = corrupt_labels(Y_PRED)
# These read the moments, the table and the stored rows, respectively. Each changes if a row is lost.
STATE_METRICS = ["SSEI", "MNS", "mcclain_rao_index"]


def approx_expected_scores(row_indices, metrics=STATE_METRICS):
    return pytest.approx(
        xcm.evaluate(X[row_indices], Y_PRED[row_indices], Y_TRUE[row_indices], metrics=metrics), rel=1e-9
    )


def add_rows(accumulator, row_indices=slice(None), to_array=np.asarray):
    accumulator.update(to_array(X[row_indices]), to_array(Y_PRED[row_indices]), to_array(Y_TRUE[row_indices]))
    return accumulator


def run_concurrently(*tasks):
    """Run each task on a separate thread, with a minimal switch interval to provoke races."""
    errors = []
    barrier = threading.Barrier(len(tasks))
    previous_interval = sys.getswitchinterval()

    def run_task(task):
        barrier.wait()
        try:
            task()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run_task, args=(task,), daemon=True) for task in tasks]
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(timeout=120)
            assert not thread.is_alive(), "deadlock"
    finally:
        sys.setswitchinterval(previous_interval)
    assert not errors


@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor])
@pytest.mark.parametrize("static_sizes", [{}, {"n_clusters": 8, "n_classes": 3}])
@pytest.mark.parametrize("metrics", [["SSEI", "MNS"], ["LDRI", *STATE_METRICS]])
def test_updates_from_several_threads(metrics, static_sizes, to_array):
    accumulator = xcm.Accumulator(metrics, keep_rows=True, **static_sizes)
    batches = np.split(np.tile(np.argsort(Y_PRED, stable=True), 2), 48)  # later batches add clusters
    run_concurrently(
        *(
            lambda i=i: [add_rows(accumulator, row_indices, to_array) for row_indices in batches[i::4]]
            for i in range(4)
        )
    )
    assert to_floats(accumulator.compute()) == approx_expected_scores(np.concatenate(batches), metrics)


def test_threads_that_each_add_new_labels():
    features, labels = make_blobs(800, 2, 400)
    string_labels = labels.astype(str)
    accumulator = xcm.Accumulator(["SSEI", "cluster_perplexity"])
    batches = np.split(np.argsort(labels), 80)
    run_concurrently(
        *(
            lambda i=i: [accumulator.update(features[x], string_labels[x]) for x in batches[i::4]]
            for i in range(4)
        )
    )
    expected = {"SSEI": xcm.sum_squared_error_index(features, labels), "cluster_perplexity": 400}
    assert accumulator.compute() == pytest.approx(expected, rel=1e-9)


def test_reads_during_updates_and_merges_see_complete_batches():
    row_indices, observed_scores = np.arange(24), []
    accumulator, other = (
        add_rows(xcm.Accumulator(STATE_METRICS, keep_rows=True), row_indices) for _ in range(2)
    )
    batch_sse = accumulator.compute()["SSEI"]

    readers = [lambda instance: instance, copy_via_state_dict, copy.deepcopy, copy_via_merge]
    run_concurrently(
        lambda: [add_rows(accumulator, row_indices) for _ in range(10)],
        lambda: [accumulator.merge(other) for _ in range(10)],
        *(
            lambda read=read: [observed_scores.append(read(accumulator).compute()) for _ in range(4)]
            for read in readers
        ),
    )
    assert accumulator.compute() == approx_expected_scores(np.tile(row_indices, 21))
    for scores in observed_scores:
        assert scores == approx_expected_scores(np.tile(row_indices, round(scores["SSEI"] / batch_sse)))


def test_concurrent_mutual_merges_do_not_deadlock():
    a, b = (add_rows(xcm.Accumulator(["MSEI", "NMIS"])) for _ in range(2))
    run_concurrently(lambda: [a.merge(b) for _ in range(15)], lambda: [b.merge(a) for _ in range(15)])
    assert [a.compute(), b.compute()] == [approx_expected_scores(slice(None), ["MSEI", "NMIS"])] * 2


def test_merging_with_itself_counts_each_row_twice():
    accumulator = add_rows(xcm.Accumulator(STATE_METRICS, keep_rows=True))
    run_concurrently(lambda: accumulator.merge(accumulator))
    assert accumulator.compute() == approx_expected_scores(np.tile(np.arange(96), 2))


def run_with_interrupt(action, interrupt_at):
    """Run `action`, interrupt it after `interrupt_at` lines of the package, and return the executed count."""
    line_count, previous_trace = 0, sys.gettrace()

    def trace_line(frame, event, _):
        nonlocal line_count
        path = frame.f_code.co_filename
        if not path.startswith(PACKAGE_DIRECTORY):
            return None
        # Raising on a `with` line would skip `__exit__`, which a real signal doesn't.
        if event == "line" and not linecache.getline(path, frame.f_lineno).lstrip().startswith("with "):
            line_count += 1
            if line_count == interrupt_at:
                raise KeyboardInterrupt
        return trace_line

    sys.settrace(trace_line)
    try:
        action()
    except KeyboardInterrupt:
        assert line_count == interrupt_at
    finally:
        sys.settrace(previous_trace)
    return line_count


def check_interrupts(create_accumulator, action, initial_indices, added_indices, metrics, trial_count):
    """Interrupt `action` at many lines. It must add all `added_indices` or none, and not block updates."""
    followup_indices = np.arange(0, 96, 5)
    outcomes = [initial_indices, np.r_[initial_indices, added_indices]]
    expected_after_interrupt, expected_after_followup = (
        [approx_expected_scores(np.r_[x, extra_indices], metrics) for x in outcomes]
        for extra_indices in (followup_indices[:0], followup_indices)
    )
    run_with_interrupt(partial(action, create_accumulator()), None)  # warm-up: fills the caches
    line_count = run_with_interrupt(partial(action, create_accumulator()), None)
    # Sample the last quarter more densely, since the state is written there.
    all_lines, final_lines = (
        np.linspace(1, line_count, trial_count),
        np.linspace(0.75 * line_count, line_count, trial_count),
    )
    for interrupt_at in np.unique(np.r_[all_lines, final_lines].astype(int)):
        accumulator = create_accumulator()
        run_with_interrupt(partial(action, accumulator), interrupt_at)
        scores = to_floats(accumulator.compute())
        assert scores in expected_after_interrupt, (interrupt_at, line_count)
        # An update on another thread blocks if the interrupt left a lock held.
        run_concurrently(partial(add_rows, accumulator, followup_indices))
        assert (
            to_floats(accumulator.compute())
            == expected_after_followup[expected_after_interrupt.index(scores)]
        ), (interrupt_at, line_count)


@pytest.mark.parametrize("method", ["update", "merge"])
@pytest.mark.parametrize(
    ("metrics", "options", "is_initial"),
    [
        (["LDRI", *STATE_METRICS], {"keep_rows": True}, Y_PRED % 2 == 1),
        (["SSEI", "MNS"], {"n_clusters": 8, "n_classes": 3}, np.arange(96) < 60),
    ],
    ids=["new labels", "known labels"],
)
def test_interrupted_update_or_merge_is_atomic(metrics, options, is_initial, method):
    initial_indices = np.flatnonzero(is_initial)
    added_indices = np.flatnonzero(~is_initial)
    other = add_rows(xcm.Accumulator(metrics, **options), added_indices)
    action = (
        partial(add_rows, row_indices=added_indices)
        if method == "update"
        else lambda accumulator: accumulator.merge(other)
    )
    check_interrupts(
        lambda: add_rows(other.clone_empty(), initial_indices),
        action,
        initial_indices,
        added_indices,
        metrics,
        trial_count=30,
    )
    assert other.compute() == approx_expected_scores(added_indices, metrics)


def test_interrupted_update_of_tensors_is_atomic(torch_backend):
    initial_indices = np.arange(90)
    added_indices = np.arange(90, 96)
    metrics = ["SSEI", "MNS"]
    make_blank = xcm.Accumulator(metrics, n_clusters=8, n_classes=3).clone_empty
    action = partial(add_rows, row_indices=added_indices, to_array=torch_backend.to_array)
    check_interrupts(
        lambda: add_rows(make_blank(), initial_indices, torch_backend.to_array),
        action,
        initial_indices,
        added_indices,
        metrics,
        trial_count=15,
    )


@pytest.mark.parametrize("method", ["compute", "state_dict"])
def test_interrupted_read_leaves_the_state_unchanged(method):
    def create_accumulator():
        return add_rows(add_rows(xcm.Accumulator(STATE_METRICS, keep_rows=True), slice(60)), slice(60, None))

    row_indices = np.arange(96)
    check_interrupts(
        create_accumulator,
        lambda accumulator: getattr(accumulator, method)(),
        row_indices,
        row_indices[:0],
        STATE_METRICS,
        trial_count=15,
    )


COPY_FUNCTIONS = [copy.copy, copy.deepcopy, copy_via_pickle, copy_via_state_dict]


def test_copies_preserve_full_precision(backend):
    """The final NumPy batch makes the scores float64, even if the backend has no float64."""
    features = (X + 100).astype(np.float32)
    metrics = ["SSEI", "CHI", "DRI", "scott_symons_index", "NMIS"]
    accumulator = xcm.Accumulator(metrics)
    accumulator.update(
        *map(backend.to_array, (features, Y_PRED, Y_TRUE)),
        sample_weight=backend.to_array(np.float32(1 + X[:, 0] ** 2)),
    )
    accumulators = [copy_accumulator(accumulator) for copy_accumulator in COPY_FUNCTIONS] + [accumulator]
    for instance in accumulators:
        instance.update(features[:8], Y_PRED[:8], Y_TRUE[:8])
    assert [instance.compute() for instance in accumulators] == [
        pytest.approx(accumulator.compute(), rel=1e-13)
    ] * len(accumulators)


@pytest.mark.parametrize("copy_accumulator", COPY_FUNCTIONS, ids=["copy", "deepcopy", "pickle", "state_dict"])
def test_copies_keep_counts_beyond_32_bits(copy_accumulator):
    weights, accumulator = np.full(96, 2**29 + 1), xcm.Accumulator(["MNS", "NMIS"])
    accumulator.update(
        y_pred=jnp.asarray(Y_PRED), y_true=jnp.asarray(Y_TRUE), sample_weight=jnp.asarray(weights)
    )
    expected = xcm.evaluate(None, Y_PRED, Y_TRUE, metrics=["MNS", "NMIS"], sample_weight=weights + 1)
    assert add_rows(copy_accumulator(accumulator)).compute() == pytest.approx(expected, rel=1e-12)


def test_merge_uses_a_snapshot_of_the_source(monkeypatch):
    source, target = add_rows(xcm.Accumulator("CHI")), xcm.Accumulator("CHI")
    add_batch = target._add_batch

    def update_source_then_add(batch):
        """Simulate another thread that updates the source after `merge` has read it."""
        source.update(X[:2] + 9, Y_PRED[:2])
        add_batch(batch)

    monkeypatch.setattr(target, "_add_batch", update_source_then_add)
    assert target.merge(source).compute() == approx_expected_scores(slice(None), ["CHI"])
