"""Checks of `xp_cluster_metrics.distributed` that each of three gloo ranks runs. See `gloo_ranks.py`."""

from datetime import timedelta
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

import xp_cluster_metrics as xcm
from tests.support.helpers import corrupt_labels, list_metric_names, make_blobs, to_floats
from xp_cluster_metrics import distributed
from xp_cluster_metrics.statistics.neighbors import scores as query_scores
from xp_cluster_metrics.statistics.pairwise.distance_function import DistanceFunction
from xp_cluster_metrics.torchmetrics import ClusteringScore

WORLD_SIZE = 3
X, Y_PRED = make_blobs(150, 2, 5, separation=3)
X, Y_TRUE, WEIGHTS = X + 1e6, corrupt_labels(Y_PRED), np.arange(150) % 3


def check_scores(local_indices):
    tensors = [torch.tensor(x[local_indices]) for x in (X, Y_PRED, Y_TRUE)]
    string_labels = np.array(list("vwxyz"))[Y_PRED]
    actual = distributed.evaluate(*tensors, metrics=list_metric_names(), finite_value=0, n_clusters=5)
    assert all(isinstance(score, torch.Tensor) for score in actual.values())
    assert to_floats(actual) == pytest.approx(
        xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=list_metric_names(), finite_value=0, n_clusters=5), rel=1e-9
    )
    scores_by_rank = [None] * WORLD_SIZE
    dist.all_gather_object(scores_by_rank, to_floats(actual))
    assert scores_by_rank[0] == scores_by_rank[1] == scores_by_rank[2]

    metrics = {
        "CHI": None,
        "DBI": None,
        "ARS": None,
        "DI": None,
        "SI": {"metric": "cosine"},
        "silhouette_index": {"sample_size": 20, "random_state": 0},
    }
    options = {"metrics": metrics, "noise_label": "w"}
    actual = distributed.evaluate(
        (X - 1e6)[local_indices],
        string_labels[local_indices].tolist(),
        Y_TRUE[local_indices],
        sample_weight=WEIGHTS[local_indices],
        **options,
    )
    order = np.argsort(Y_PRED, stable=True)
    assert actual == pytest.approx(
        xcm.evaluate(
            (X - 1e6)[order], string_labels[order], Y_TRUE[order], sample_weight=WEIGHTS[order], **options
        )
    )


def check_communication_and_work_per_rank(local_indices):
    message_lengths = []
    all_gather_object = dist.all_gather_object
    compute_tile = DistanceFunction.compute_tile
    pair_counts = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dist,
            "all_gather_object",
            lambda outputs, x, **kwargs: (
                message_lengths.append(len(repr(x))) or all_gather_object(outputs, x, **kwargs)
            ),
        )
        patch.setattr(
            DistanceFunction,
            "compute_tile",
            lambda self, a, b, **kwargs: (
                pair_counts.append(len(a) * len(b)) or compute_tile(self, a, b, **kwargs)
            ),
        )
        distributed.evaluate(
            X[local_indices],
            Y_PRED[local_indices],
            Y_TRUE[local_indices],
            metrics=["CHI", "DRI", "DBI", "ARS"],
        )
        assert max(message_lengths) < 1500
        distributed.evaluate(X[local_indices], Y_PRED[local_indices], metrics=["SI"])
        assert sum(pair_counts) == 50 * 150


def check_errors(rank, local_indices):
    for invalid_arguments, error, message in [
        ({"X": X[local_indices] * np.nan}, ValueError, "On rank 2: X contains NaN"),
        ({"y_pred": Y_PRED[local_indices][1:]}, ValueError, "On rank 2: y_pred has"),
        ({"X": X[local_indices, :1]}, ValueError, "same number of columns"),
        ({"y_pred": Y_PRED[local_indices].astype(str)}, TypeError, "different types"),
        ({"metrics": ["nope"]}, ValueError, "On rank 2: There is no metric"),
        ({"metrics": ["SI"]}, ValueError, "different metrics"),
    ]:
        with pytest.raises(error, match=message):
            distributed.evaluate(
                **{"X": X[local_indices], "y_pred": Y_PRED[local_indices], "metrics": ["CHI", "SI"]}
                | (invalid_arguments if rank == 2 else {})
            )
    with pytest.raises(ValueError, match="no rows"):
        distributed.evaluate(X[:0], Y_PRED[:0], metrics=["CHI"])
    with pytest.raises(ValueError, match="n_clusters"):
        distributed.all_reduce(xcm.Accumulator(["CHI"], n_clusters=5 + rank))


def check_accumulators(rank, local_indices):
    metrics = ["CHI", "DRI", "NMIS", "SI"]
    expected = xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=metrics)
    accumulator = xcm.Accumulator(metrics, keep_rows=True)
    metric = ClusteringScore(metrics, keep_rows=True)
    for row_indices in np.array_split(local_indices, 3) if len(local_indices) else ():
        for target in (accumulator, metric):
            target.update(*(torch.tensor(x[row_indices]) for x in (X, Y_PRED, Y_TRUE)))
    for _ in range(2):  # a second reduction must not count any row twice
        assert to_floats(distributed.all_reduce(accumulator).compute()) == pytest.approx(expected, rel=1e-9)
        assert to_floats(metric.compute()) == pytest.approx(expected, rel=1e-9)
    assert ClusteringScore("CHI", dist_sync_on_step=True)(
        X[local_indices], Y_PRED[local_indices]
    ).item() == pytest.approx(expected["CHI"])
    group = dist.new_group([1, 2])
    if rank:
        actual = distributed.evaluate(X[local_indices], Y_PRED[local_indices], metrics=["SI"], group=group)
        row_indices = np.argsort(Y_PRED, stable=True)[40:]
        assert actual == pytest.approx(xcm.evaluate(X[row_indices], Y_PRED[row_indices], metrics=["SI"]))


def check_batches_and_soft_assignments(rank, local_indices):
    soft_assignments = 0.1 + 0.5 * np.eye(5)[Y_PRED]
    options = {"metrics": ["CHI", "DRI", "NMI"], "ignore_index": 0}
    actual = distributed.evaluate(
        X[local_indices], xcm.Soft(soft_assignments[local_indices]), Y_TRUE[local_indices], **options
    )
    assert actual == pytest.approx(xcm.evaluate(X, xcm.Soft(soft_assignments), Y_TRUE, **options), rel=1e-9)
    images = X.reshape(5, 30, 2), Y_PRED.reshape(5, 30), Y_TRUE.reshape(5, 30)
    local_images = [x[[slice(2), slice(0), slice(2, 5)][rank]] for x in images]
    for batch_dims in (0, 1):
        expected = xcm.evaluate(*images, batch_dims=batch_dims, **options)
        metric = ClusteringScore(batch_dims=batch_dims, **options)
        metric.update(*map(torch.tensor, local_images))
        assert to_floats(metric.compute()) == pytest.approx({key: np.mean(x) for key, x in expected.items()})
        for key, scores in distributed.evaluate(*local_images, batch_dims=batch_dims, **options).items():
            assert scores == pytest.approx(expected[key])


def check_reference_set(rank, local_indices):
    options = {"metrics": ["recall@3", "MAP@R"], "reference": (X[::2] + 0.5, Y_PRED[::2])}
    assert distributed.evaluate(X[local_indices], Y_PRED[local_indices], **options) == pytest.approx(
        xcm.evaluate(X, Y_PRED, **options)
    )
    for features, reference, message in [
        (X, (X[rank::3], Y_PRED[rank::3]), "whole reference"),
        (X, (X[rank::3][:20], Y_PRED[:20]), "whole reference"),  # shards with equal class sizes
        (X, (X * np.nan if rank == 2 else X, Y_PRED), "On rank 2: In reference"),
        (X[:, :1] if rank == 2 else X, (X, Y_PRED), "On rank 2: In reference"),
    ]:
        with pytest.raises(ValueError, match=message):
            distributed.evaluate(
                features[local_indices], Y_PRED[local_indices], metrics="MAP@R", reference=reference
            )


def check_local_queries(local_indices):
    """Each rank searches for its rows alone, and all get the values of all queries in rank order."""
    order, groups = np.argsort(Y_PRED, stable=True), np.array(list("abc"))[np.arange(150) % 3]
    options = {"metrics": ["recall@3", "mAP"], "average": None, "noise_label": 3}
    for gallery in (None, (X[::2] + 0.5, Y_PRED[::2], groups[::2])):
        with patch.object(query_scores, "rank_hits", wraps=query_scores.rank_hits) as rank_hits:
            actual = distributed.evaluate(
                X[local_indices],
                Y_PRED[local_indices],
                groups=groups[local_indices],
                reference=gallery,
                **options,
            )
        query_count = sum(len(call.args[1]) for call in rank_hits.call_args_list)
        assert query_count == np.count_nonzero(Y_PRED[local_indices] != 3)
        expected = xcm.evaluate(X[order], Y_PRED[order], groups=groups[order], reference=gallery, **options)
        for key, values in expected.items():
            np.testing.assert_allclose(actual[key], values)


def check_codebooks(rank, local_indices):
    centroids = X[:5]
    for labels in (Y_PRED, None):
        local_labels = None if labels is None else labels[local_indices]
        actual = distributed.evaluate(X[local_indices], local_labels, metrics="MSEI", centroids=centroids)
        assert actual == pytest.approx(xcm.evaluate(X, labels, metrics="MSEI", centroids=centroids), rel=1e-9)
    features, score = (
        X.reshape(3, 2, 25, 2),
        ClusteringScore("SSEI", batch_dims=1, batch_reduction="none", dist_sync_on_step=True),
    )
    expected = xcm.sum_squared_error_index(
        np.concatenate(features, axis=1), centroids=centroids, batch_dims=1
    )
    assert score(torch.tensor(features[rank]), centroids=centroids).numpy() == pytest.approx(expected)
    assert score.compute().numpy() == pytest.approx(expected)


def run_checks(rank, store_path):
    dist.init_process_group("gloo", f"file://{store_path}", timedelta(seconds=120), WORLD_SIZE, rank)
    # The shards differ in row count and in labels, and that of rank 1 is empty.
    local_indices = np.split(np.argsort(Y_PRED, stable=True), [40, 40])[rank]
    check_scores(local_indices)
    check_communication_and_work_per_rank(local_indices)
    check_errors(rank, local_indices)
    check_accumulators(rank, local_indices)
    check_reference_set(rank, local_indices)
    check_local_queries(local_indices)
    check_batches_and_soft_assignments(rank, local_indices)
    check_codebooks(rank, local_indices)
    dist.barrier()  # older gloo can hang if it is destroyed while it frees the last collective's buffers
    dist.destroy_process_group()
