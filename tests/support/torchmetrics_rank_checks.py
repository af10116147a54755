"""Checks of the torchmetrics classes that each of two gloo ranks runs. See `gloo_ranks.py`."""

import warnings
from contextlib import nullcontext
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchmetrics.clustering as reference
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torchmetrics.wrappers import Running

import xp_cluster_metrics as xcm
import xp_cluster_metrics.torchmetrics as xtm
from tests.support.helpers import make_blobs
from xp_cluster_metrics.statistics.neighbors import scores as query_scores

WORLD_SIZE = 2
X, LABELS = map(torch.tensor, make_blobs(60, 3, 3))
RANK_SLICES = [slice(0, 20), slice(20, 60)]
EXPECTED_CHI = xcm.calinski_harabasz_index(X, LABELS)


def assert_local_gradient(metric, function, features, labels, local_slice):
    features = features.clone().requires_grad_()
    actual = metric(features[local_slice], labels[local_slice])
    expected = function(features, labels)
    torch.testing.assert_close(actual, expected)
    actual_gradient, expected_gradient = (torch.autograd.grad(x, features)[0] for x in (actual, expected))
    torch.testing.assert_close(actual_gradient[local_slice], expected_gradient[local_slice])


def check_gradient(rank):
    local_slice, options = RANK_SLICES[rank], {"dist_sync_on_step": True}
    features = X[local_slice].clone().requires_grad_()
    scores = [
        module.CalinskiHarabaszScore(**options)(features, LABELS[local_slice]) for module in (xtm, reference)
    ]
    torch.testing.assert_close(*(torch.autograd.grad(x, features) for x in scores), rtol=1e-4, atol=1e-5)

    for indices in (local_slice, [slice(0), slice(60)][rank]):
        metric = xtm.DaviesBouldinScore(**options)
        assert_local_gradient(metric, xcm.davies_bouldin_index, X, LABELS, indices)
        torch.testing.assert_close(metric.compute(), xcm.davies_bouldin_index(X, LABELS))
    assert_local_gradient(
        xtm.CalinskiHarabaszScore(noise_label="c", **options),
        lambda features, labels: xcm.calinski_harabasz_index(features, labels, noise_label="c"),
        X.bfloat16(),
        ["abc"[label] for label in LABELS],
        local_slice,
    )
    assert_local_gradient(
        xtm.CalinskiHarabaszScore(**options),
        xcm.calinski_harabasz_index,
        X,
        xcm.Soft(X.softmax(dim=1)),
        local_slice,
    )
    assert_local_gradient(
        xtm.CalinskiHarabaszScore(batch_dims=1, **options),
        lambda features, labels: xcm.calinski_harabasz_index(features, labels, batch_dims=1).mean(),
        X.view(3, 20, 3),
        LABELS.view(3, 20),
        [slice(0, 1), slice(1, 3)][rank],
    )

    score = xtm.CalinskiHarabaszScore(**options)(features.detach() if rank else features, LABELS[local_slice])
    assert score.requires_grad == (rank == 0)
    torch.testing.assert_close(score, EXPECTED_CHI)


def check_errors(rank):
    features, labels = X[RANK_SLICES[rank]], LABELS[RANK_SLICES[rank]]
    with pytest.raises(ValueError, match="On rank 1: X contains NaN"):
        xtm.CalinskiHarabaszScore(dist_sync_on_step=True)(features * torch.nan if rank else features, labels)

    metric = xtm.CalinskiHarabaszScore(force_finite=False)
    metric.update(features[labels == 0], labels[labels == 0])
    with pytest.raises(xcm.UndefinedMetricError):
        metric.compute()
    metric.update(features[labels != 0], labels[labels != 0])
    torch.testing.assert_close(metric.compute(), EXPECTED_CHI)

    with metric.sync_context():
        for method in (metric, metric.update):
            with pytest.raises(RuntimeError, match="unsync"):
                method(features, labels)
        with pytest.raises(RuntimeError, match="unsync"):
            metric.merge_state(metric.metric_state)
    with pytest.raises(ValueError, match="dist_sync_fn"):
        metric.sync(dist_sync_fn=lambda tensor, group: [tensor])
    torch.testing.assert_close(metric.compute(), EXPECTED_CHI)


def check_running(rank):
    running = Running(xtm.CalinskiHarabaszScore(), window=2)
    features, labels = X[RANK_SLICES[rank]], LABELS[RANK_SLICES[rank]]
    for batch in [(features, labels.flip(0)), *zip(features.chunk(2), labels.chunk(2), strict=True)]:
        running.update(*batch)
    torch.testing.assert_close(running.compute(), EXPECTED_CHI)
    with pytest.raises(RuntimeError, match="compute"):
        running.sync()


def check_divided_search(rank):
    """Each rank searches for half of the queries, except after a manual sync."""
    groups, local_slice = torch.arange(60) % 7, RANK_SLICES[rank]
    metrics = {"mAP": {"average": None}, "recall@2": None, "SI": None, "CHI": None}
    labels = torch.where(groups == 3, 9, LABELS)
    for sync_on_compute in (True, False):
        metric = xtm.ClusteringScore(metrics, keep_rows=True, noise_label=9, sync_on_compute=sync_on_compute)
        metric.update(X[local_slice], labels[local_slice], groups=groups[local_slice])
        for gallery in (None, (X[::2] + 0.5, LABELS[::2], groups[::2])):
            expected = xcm.evaluate(
                X, labels, metrics=metrics, noise_label=9, groups=groups, reference=gallery
            )
            with (
                nullcontext() if sync_on_compute else metric.sync_context(),
                patch.object(query_scores, "rank_hits", wraps=query_scores.rank_hits) as rank_hits,
            ):
                if sync_on_compute or rank == 0:
                    torch.testing.assert_close(metric.compute(reference=gallery), expected, equal_nan=True)
            query_count = sum(len(call.args[1]) for call in rank_hits.call_args_list)
            assert query_count == ([25, 26] if sync_on_compute else [51, 0])[rank]

    metric = xtm.ClusteringScore("precision@1", keep_rows=True)
    metric.update(X[:rank], LABELS[:rank])
    assert metric.compute(reference=(X, LABELS)) == 1
    for gallery, message in (
        ((X[rank::2], LABELS[rank::2]), "whole reference"),
        ((X[rank::2], LABELS[::2]), "whole reference"),  # shards with equal class sizes
        ((X, LABELS) if rank else None, "whole reference"),
        ((X[:0], LABELS[:0]) if rank else (X, LABELS), "On rank 1: In reference"),
        ((X * torch.nan if rank else X, LABELS), "On rank 1: In reference"),
    ):
        with pytest.raises(ValueError, match=message):
            metric.compute(reference=gallery)
    rounded_and_reversed = X.bfloat16().flip(0), LABELS.flip(0)
    assert metric.compute(reference=rounded_and_reversed if rank else (X, LABELS)) == 1


def make_model(indices=None, **options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), xtm.CalinskiHarabaszScore(**options))
    model[1].persistent(True)
    if indices is not None:
        model[1].update(X[indices], LABELS[indices])
    return model


def check_distributed_checkpoint(rank, directory):
    wrap, restored = torch.nn.parallel.DistributedDataParallel, make_model(slice(5))
    dcp.save(get_model_state_dict(wrap(make_model(RANK_SLICES[rank]))), checkpoint_id=directory / "local")
    state = get_model_state_dict(wrap(restored))
    dcp.load(state, checkpoint_id=directory / "local")
    set_model_state_dict(wrap(restored), state)
    torch.testing.assert_close(restored[1].compute(), EXPECTED_CHI)

    with restored[1].sync_context():
        dcp.save({"model": restored}, checkpoint_id=directory / "synced")
    restored = make_model()
    dcp.load({"model": restored}, checkpoint_id=directory / "synced")
    torch.testing.assert_close(restored[1].compute(), EXPECTED_CHI)


def check_torch_save(rank):
    def restore_from_rank_0(state, **options):
        states, restored = [state], make_model(slice(5), **options)
        dist.broadcast_object_list(states, src=0)
        restored.load_state_dict(states[0])
        return restored[1]

    model = make_model(RANK_SLICES[rank])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        metric = restore_from_rank_0(model.state_dict())
    assert ["1 of 2 ranks" in str(warning.message) for warning in caught] == [True] * rank
    torch.testing.assert_close(metric.compute(), xcm.calinski_harabasz_index(X[:20], LABELS[:20]))
    with model[1].sync_context():
        state = model.state_dict()
    torch.testing.assert_close(restore_from_rank_0(state).compute(), EXPECTED_CHI)


def check_single_process_checkpoint(state):
    for options in ({}, {"sync_on_compute": False}):
        restored = make_model(slice(5), **options)
        restored.load_state_dict(state)
        torch.testing.assert_close(restored[1].compute(), EXPECTED_CHI)


def check_loading_in_a_single_process(rank, directory):
    restored = make_model()
    with pytest.raises(dcp.CheckpointException, match="rank_0_of_1"):
        dcp.load(restored.state_dict(), checkpoint_id=directory / "local")
    dcp_to_torch_save(directory / "local", directory / f"{rank}.pt")
    restored.load_state_dict(torch.load(directory / f"{rank}.pt", weights_only=True))
    torch.testing.assert_close(restored[1].compute(), EXPECTED_CHI)


def run_checks(rank, store_path):
    directory = store_path.parent
    single_process_state = make_model(slice(60)).state_dict()
    dist.init_process_group("gloo", f"file://{store_path}", timedelta(seconds=120), WORLD_SIZE, rank)
    check_gradient(rank)
    check_errors(rank)
    check_running(rank)
    check_divided_search(rank)
    check_torch_save(rank)
    check_distributed_checkpoint(rank, directory)
    check_single_process_checkpoint(single_process_state)
    dist.barrier()
    dist.destroy_process_group()
    check_loading_in_a_single_process(rank, directory)
