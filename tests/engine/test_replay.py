"""Repeated calls give the eager results from CUDA graphs. Without a GPU, the graphs are simulated."""

import contextvars
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import xp_cluster_metrics as xcm
from tests.support.helpers import (
    call_metric,
    corrupt_labels,
    list_metric_names,
    list_variants,
    make_blobs,
    record_outcome,
)
from tests.support.kernels import TRITON_DEVICE, to_triton_device
from tests.support.simulated_graphs import simulate_graphs
from xp_cluster_metrics.backends import cuda_graphs
from xp_cluster_metrics.engine import replay

pytestmark = pytest.mark.triton
HAS_GPU = TRITON_DEVICE == "cuda"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="torch sees no CUDA device")


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Capture a call after its first run. Return a list to which each replay appends its graph."""
    graphs, replay_graph = [], cuda_graphs.Graph.replay
    monkeypatch.setattr(cuda_graphs.Graph, "replay", lambda *a: graphs.append(a[0]) or replay_graph(*a))
    monkeypatch.setattr(replay, "_entries", {})
    monkeypatch.setattr(replay, "_MIN_CALLS_BEFORE_CAPTURE", 1)
    with nullcontext() if HAS_GPU else simulate_graphs(), xcm.config(cuda_graphs="always"):
        yield graphs


def make_inputs(seed=0, row_count=90, dtype=torch.float32):
    X, labels = make_blobs(row_count, 3, 4, seed=seed)
    X, y_pred, y_true = to_triton_device(X, labels, corrupt_labels(labels, seed=seed))
    return X.to(dtype), y_pred, y_true


def assert_replays_match(function, replays, replay_count=1, **input_options):
    """Call `function` on new inputs each time, and compare all results afterwards with eager ones."""
    inputs = [make_inputs(seed, **input_options) for seed in range(4)]
    actual = [function(*x) for x in inputs[:-1]]
    replays.clear()
    actual.append(function(*inputs[-1]))
    assert len(replays) == replay_count
    with xcm.config(cuda_graphs="never"):
        torch.testing.assert_close(actual, [function(*x) for x in inputs], rtol=2e-5, atol=1e-6)
    assert len(replays) == replay_count


@pytest.mark.parametrize("name", list_metric_names())
@pytest.mark.parametrize("declares_counts", [True, False], ids=["declared", "inferred"])
def test_every_metric_matches_its_eager_score(name, declares_counts):
    """A metric that syncs must not reach a capture."""
    options = {"n_clusters": 4} if declares_counts or xcm.METRICS[name].needs_n_clusters else {}
    has_y_true = "y_true" in xcm.METRICS[name].inputs
    options |= {"n_classes": 3} if declares_counts and has_y_true else {}
    for seed in range(2):
        X, y_pred, y_true = make_inputs(seed)
        actual = call_metric(name, y_true if has_y_true else X, y_pred, **options)
    with xcm.config(cuda_graphs="never"):
        expected = call_metric(name, y_true if has_y_true else X, y_pred, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-9)
    assert all(entry.remaining_calls < np.inf for entry in replay._entries.values()), "A capture failed."


CALLS = {
    "declared": lambda X, y, _: xcm.davies_bouldin_index(X, y, n_clusters=4),
    "inferred": lambda X, y, _: xcm.log_det_ratio_index(X, y),
    "silhouette": lambda X, y, _: xcm.silhouette_index(X, y, n_clusters=4),
    "strided": lambda X, y, _: xcm.calinski_harabasz_index(X.T.contiguous().T[::2], y[::2], n_clusters=4),
    "weights and noise": lambda X, y, t: xcm.calinski_harabasz_index(
        X, y, n_clusters=4, noise_label=1, sample_weight=t + 0.5
    ),
    "soft": lambda X, *_: xcm.calinski_harabasz_index(X, xcm.Soft(X.softmax(1))),
    "soft labels": lambda X, _, t: xcm.normalized_mutual_info_score(t, xcm.Soft(X.softmax(1)), n_classes=3),
    "centroids": lambda X, y, _: xcm.mean_squared_error_index(X, y, centroids=2 * X[:4]),
    "batch": lambda X, y, _: xcm.calinski_harabasz_index(
        X.view(2, -1, 3), y.view(2, -1), batch_dims=1, n_clusters=4
    ),
    "several metrics": lambda X, y, t: xcm.evaluate(X, y, t, metrics=["NMI", "CHI", "ARI", "MSEI"]),
    "one of several metrics": lambda X, y, t: xcm.evaluate(X, y, t, metrics=["NMI", "CHI", "DBI"])["DBI"],
}


@pytest.mark.parametrize("case", CALLS)
def test_scores(case, replays):
    assert_replays_match(CALLS[case], replays)


@pytest.mark.parametrize("case", CALLS)
def test_gradients(case, replays):
    def compute_gradient(X, y_pred, y_true):
        scores = CALLS[case](X.requires_grad_(), y_pred, y_true)
        loss = sum(scores.values()) if isinstance(scores, dict) else scores.log().sum()
        return torch.autograd.grad(loss, X)

    assert_replays_match(compute_gradient, replays, replay_count=3 if case == "several metrics" else 2)


@pytest.mark.parametrize(("name", "options"), list_variants("centroid"), ids=str)
def test_every_centroid_gradient_matches_the_eager_one(name, options):
    def compute_gradient(X, y_pred, _):
        score = call_metric(name, X.requires_grad_(), y_pred, n_clusters=4, **options)
        return torch.autograd.grad(score, X) if score.requires_grad else score

    actual = [compute_gradient(*make_inputs(seed)) for seed in range(2)][-1]
    with xcm.config(cuda_graphs="never"):
        torch.testing.assert_close(actual, compute_gradient(*make_inputs(1)), rtol=2e-5, atol=1e-6)
    assert all(entry.remaining_calls < np.inf for entry in replay._entries.values()), "A capture failed."


def test_each_score_has_its_own_backward_pass(replays):
    def compute_gradients(X, y_pred, _):
        scores = xcm.evaluate(
            X.requires_grad_(), y_pred, metrics={"CHI": {}, "DBI": {"noise_label": 1}}, n_clusters=4
        )
        return [torch.autograd.grad(score, X) for score in scores.values()]

    assert_replays_match(compute_gradients, replays, replay_count=3)


def test_weights_stay_outside_the_autograd_graph(replays):
    def compute_gradient(X, y_pred, _):
        weights = X.requires_grad_()[:, 0].sigmoid()
        weights.sum().backward()  # this frees their graph
        xcm.calinski_harabasz_index(X, y_pred, n_clusters=4, sample_weight=weights).backward()
        return X.grad

    assert_replays_match(compute_gradient, replays, replay_count=2)


def test_a_scaled_float16_loss_does_not_underflow(replays):
    def compute_gradient(X, y_pred, _):
        X = (X * 1e-3).requires_grad_()
        return torch.autograd.grad(2.0**14 * xcm.mean_squared_error_index(X, y_pred, n_clusters=4), X)

    assert_replays_match(compute_gradient, replays, replay_count=2, dtype=torch.float16)


def test_backward_passes_after_other_calls_and_changes_to_the_labels(replays):
    def compute_gradients(X, y_pred, y_true):
        X, labels, losses = X.requires_grad_(), y_pred.clone(), []
        for factor in (1, 3):
            losses.append(xcm.davies_bouldin_index(X * factor + X.flip(0), labels, n_clusters=4))
            labels.copy_(y_true)
        return [torch.autograd.grad(loss, X, retain_graph=True) for loss in (*losses, losses[0])]

    assert_replays_match(compute_gradients, replays, replay_count=5)


def test_second_derivatives(replays):
    def compute_hessian_product(X, y_pred, _):
        loss = xcm.calinski_harabasz_index(X.requires_grad_(), y_pred, n_clusters=4)
        (gradient,) = torch.autograd.grad(loss, X, create_graph=True)
        return torch.autograd.grad((gradient * X.detach().sin()).sum(), X)

    assert_replays_match(compute_hessian_product, replays, dtype=torch.float64)


def test_activation_checkpointing_is_not_replayed(replays):
    def compute_gradient(X, y_pred, y_true):
        loss = checkpoint(CALLS["declared"], X.requires_grad_(), y_pred, y_true, use_reentrant=False)
        return torch.autograd.grad(loss, X)

    assert_replays_match(compute_gradient, replays, replay_count=0)


def test_a_graph_from_inference_mode_is_reused_in_other_modes(replays):
    inputs = make_inputs()
    with torch.inference_mode():
        expected = CALLS["declared"](*map(torch.clone, inputs))
    actual = CALLS["declared"](*inputs)
    assert len(replays) == 1 and not actual.is_inference() and actual.item() == pytest.approx(expected.item())


def test_replay_is_off_by_default(replays):
    for _ in range(3):
        contextvars.Context().run(CALLS["declared"], *make_inputs())
    assert not replays and not replay._entries


def test_options_are_part_of_the_key():
    X, y_pred, _ = make_inputs()
    for noise_label in (0, 0, 1, 1, 0):
        actual = xcm.mean_squared_error_index(X, y_pred, n_clusters=4, noise_label=noise_label)
        expected = xcm.mean_squared_error_index(X.cpu().numpy(), y_pred.tolist(), noise_label=noise_label)
        assert actual.item() == pytest.approx(expected)
    with pytest.raises(ValueError, match="n_clusters"):
        xcm.mean_squared_error_index(X, y_pred, n_clusters=4.0, noise_label=0)


@pytest.mark.parametrize("change", ["more labels", "fewer labels", "negative labels", "one cluster", "NaN"])
def test_inferred_counts_do_not_change_the_outcome_of_other_input(change, replays):
    X, y_pred, _ = make_inputs()
    xcm.calinski_harabasz_index(X, y_pred)
    inputs = {
        "more labels": (X, y_pred + 4 * (X[:, 0] > 0)),
        "fewer labels": (X, y_pred // 2),
        "negative labels": (X, y_pred - 4 * (X[:, 0] > 0)),
        "one cluster": (X, y_pred * 0),
        "NaN": (X.log(), y_pred),
    }[change]
    actual, actual_warnings = record_outcome(xcm.calinski_harabasz_index, *inputs)
    assert len(replays) == 1
    with xcm.config(cuda_graphs="never"):
        expected, expected_warnings = record_outcome(xcm.calinski_harabasz_index, *inputs)
    assert actual == pytest.approx(expected) and actual_warnings == expected_warnings


def test_invalid_input_gives_nan_and_does_not_affect_the_next_call():
    X, y_pred, y_true = make_inputs()
    expected = CALLS["declared"](X, y_pred, y_true).item()
    assert CALLS["declared"](X, y_pred + 1, y_true).isnan()
    assert CALLS["declared"](X, y_pred, y_true).item() == pytest.approx(expected)


def test_a_graph_keeps_no_argument_alive(replays):
    inputs = make_inputs()
    references = list(map(weakref.ref, inputs))
    for _ in range(2):
        CALLS["several metrics"](*inputs)
    del inputs
    gc.collect()
    assert replays and all(reference() is None for reference in references)


def test_only_idle_graphs_are_evicted(monkeypatch, replays):
    def count_replays(row_count):
        replays.clear()
        for _ in range(8):
            CALLS["declared"](*make_inputs(row_count=row_count))
        return len(replays)

    monkeypatch.setattr(replay, "_MAX_FUNCTION_COUNT", 1)
    monkeypatch.setattr(replay, "_MIN_IDLE_SECONDS", 1e6)
    assert [count_replays(40), count_replays(50), count_replays(40)] == [7, 0, 8]
    monkeypatch.setattr(replay, "_MIN_IDLE_SECONDS", 0)
    assert count_replays(60) == 7


def test_in_auto_mode_nothing_is_captured_while_an_unknown_thread_runs(replays):
    inputs, stop = make_inputs(), threading.Event()
    thread = threading.Thread(target=lambda: stop.wait())
    thread.start()
    with xcm.config(cuda_graphs="auto"), patch.object(threading, "enumerate", lambda: [thread]):
        for _ in range(3):
            CALLS["declared"](*inputs)
    stop.set()
    thread.join()
    assert not replays


def test_the_threads_of_a_data_loader_allow_a_capture():
    from torch.utils.data._utils.pin_memory import _pin_memory_loop

    assert cuda_graphs._is_capture_safe(threading.Thread(target=_pin_memory_loop))
    assert not cuda_graphs._is_capture_safe(threading.main_thread())


@needs_gpu
def test_threads_share_a_graph(replays):
    def score_repeatedly(seed):
        inputs = make_inputs(seed)
        with xcm.config(cuda_graphs="always"):
            return torch.stack([CALLS["declared"](*inputs) for _ in range(200)])

    with xcm.config(cuda_graphs="never"):
        expected = [CALLS["declared"](*make_inputs(seed)).expand(200) for seed in range(4)]
    CALLS["declared"](*make_inputs())
    with ThreadPoolExecutor(4) as executor:
        torch.testing.assert_close(list(executor.map(score_repeatedly, range(4))), expected)
    assert len(replays) == 800


@needs_gpu
def test_other_streams_and_the_callers_capture_run_eagerly(replays):
    inputs, graph = make_inputs(), torch.cuda.CUDAGraph()
    CALLS["declared"](*inputs)
    with torch.cuda.graph(graph):
        score = CALLS["declared"](*inputs)
    inputs[0][:, 0] *= 5
    graph.replay()
    assert not replays
    torch.testing.assert_close(score, CALLS["declared"](*inputs))


@needs_gpu
def test_capture_and_replay_do_not_sync_or_draw_random_numbers(replays):
    inputs, random_state = make_inputs(), torch.cuda.get_rng_state()
    with xcm.config(cuda_graphs="never"):
        CALLS["declared"](*inputs)
    with cuda_graphs._forbid_syncs():
        for _ in range(3):
            CALLS["declared"](*inputs)
    assert len(replays) == 2 and torch.equal(random_state, torch.cuda.get_rng_state())


@needs_gpu
def test_a_sync_fails_a_capture_and_leaves_the_device_usable(replays):
    inputs = make_inputs()
    with pytest.raises(RuntimeError, match="synchronizing"):
        cuda_graphs.capture_graph(lambda X: [X * X.sum().item()], inputs[:1], xcm.settings.DEFAULTS)
    assert torch.randn(3, device="cuda").isfinite().all() and not torch.cuda.get_sync_debug_mode()
    assert_replays_match(CALLS["declared"], replays)


@needs_gpu
def test_inputs_beyond_half_the_working_memory_are_not_captured(replays):
    with xcm.config(working_memory=2**20):
        assert_replays_match(CALLS["declared"], replays, replay_count=0, row_count=2**15)
