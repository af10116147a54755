"""Accumulators with `centroids`, with `batch_reduction="none"`, and their cluster sizes."""

import numpy as np
import pytest
import torch
from pytest import approx

import xp_cluster_metrics as xcm
from tests.support.accumulators import copy_via_pickle, copy_via_torch_save
from tests.support.device_cost import use_portable_device_path
from xp_cluster_metrics.backends.arrays import to_host
from xp_cluster_metrics.torchmetrics import ClusteringScore, score_collection

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(3, 2, 20, 4)).astype("float32") + 100  # steps, levels, rows, features
CENTROIDS = RNG.normal(size=(3, 2, 6, 4)).astype("float32") + 100
LABELS, WEIGHTS = RNG.integers(5, size=(3, 2, 20)), RNG.integers(3, size=(3, 2, 20))
DISTANCES = ((FEATURES[..., None, :].astype(float) - CENTROIDS[:, :, None]) ** 2).sum(-1)
ERRORS = np.take_along_axis(DISTANCES, LABELS[..., None], -1)[..., 0]
PER_LEVEL = {"batch_dims": 1, "batch_reduction": "none"}


class DifferentiableScore(ClusteringScore):
    is_differentiable = True


def concatenate_steps(x):
    return np.concatenate(x, axis=1)


def reload_accumulator(accumulator):
    return copy_via_pickle(copy_via_torch_save(accumulator))


@pytest.mark.parametrize("n_clusters", [None, 6])
@pytest.mark.parametrize("is_nearest", [False, True])
def test_moving_codebook_per_level(backend, n_clusters, is_nearest):
    accumulator = xcm.Accumulator(["MSEI", "SSEI"], n_clusters=n_clusters, **PER_LEVEL)
    for step in zip(FEATURES, LABELS, WEIGHTS, CENTROIDS, strict=True):
        X, labels, weights, centroids = map(backend.to_array, step)
        accumulator = reload_accumulator(accumulator)
        accumulator.update(X, None if is_nearest else labels, sample_weight=weights, centroids=centroids)
    labels, errors = (DISTANCES.argmin(-1), DISTANCES.min(-1)) if is_nearest else (LABELS, ERRORS)
    scores, tolerance = accumulator.compute(), 1e-9 if backend.has_float64 else 1e-5
    assert to_host(scores["SSEI"]) == approx((errors * WEIGHTS).sum((0, 2)), rel=tolerance)
    assert to_host(scores["MSEI"]) == approx(np.average(errors, (0, 2), WEIGHTS), rel=tolerance)
    expected_sizes = (np.eye(6)[labels] * WEIGHTS[..., None]).sum((0, 2))
    assert to_host(accumulator.get_cluster_sizes()).tolist() == expected_sizes.tolist()


def test_other_metrics_ignore_the_centroids_and_merge():
    parts = [xcm.Accumulator(["MSEI", "CHI", "DBI"], noise_label=0, keep_rows=True) for _ in range(3)]
    for part, X, labels, centroids in zip(parts, FEATURES, LABELS, CENTROIDS, strict=True):
        part.update(X[0], labels[0] * 0, centroids=centroids[0])  # every row is noise
        part.update(X[0], labels[0], centroids=centroids[0])
    scores = parts[0].merge(parts[1]).merge(parts[2]).compute()
    X, labels = concatenate_steps(FEATURES)[0], concatenate_steps(LABELS)[0]
    expected = xcm.evaluate(X, labels, metrics=["CHI", "DBI"], noise_label=0)
    assert scores == approx(expected | {"MSEI": concatenate_steps(ERRORS)[0][labels != 0].mean()})


def test_soft_assignments_and_item_means():
    pooled, means = xcm.Accumulator("MSEI", batch_dims=0), xcm.Accumulator("MSEI", batch_dims=1)
    for X, centroids in zip(FEATURES, CENTROIDS, strict=True):
        pooled.update(X[0], xcm.Soft(np.full((20, 6), 1 / 6)), centroids=centroids[0])
        means.update(X, centroids=centroids)
    assert pooled.compute()["MSEI"] == approx(DISTANCES[:, 0].mean())
    assert pooled.get_cluster_sizes() == approx([10] * 6)
    assert reload_accumulator(means).compute()["MSEI"] == approx(DISTANCES.min(-1).mean())
    with pytest.raises(ValueError, match="batch_reduction"):
        means.get_cluster_sizes()


@pytest.mark.parametrize("options", [{"batch_dims": 0}, {"batch_dims": 1}, PER_LEVEL])
@pytest.mark.parametrize("order", [1, -1])
@use_portable_device_path()
def test_batches_with_and_without_centroids_do_not_mix(options, order):
    accumulator = xcm.Accumulator("MSEI", n_clusters=6, **options)
    X, labels = torch.tensor(FEATURES[0]), torch.tensor(LABELS[0])
    first, second = [None, torch.tensor(CENTROIDS[0, 0])][::order]
    accumulator.update(X, labels, centroids=first)
    with pytest.raises(ValueError, match="centroids"):
        reload_accumulator(accumulator).update(X, labels, centroids=second)
    expected = xcm.mean_squared_error_index(X, labels, centroids=second, batch_dims=options["batch_dims"])
    for _ in range(2):  # the second reset retains compatible buffers
        accumulator.reset()
        accumulator.update(X, labels, centroids=second)
        assert float(accumulator.compute()["MSEI"].mean()) == approx(float(expected.mean()))


def test_each_stream_matches_evaluate():
    metrics, options = ["CHI", "LDRI", "SI", "ARI", "cluster_usage"], {"n_clusters": 6, "noise_label": -1}
    labels = LABELS.copy()
    labels[:, 1] = -1
    accumulator = xcm.Accumulator(metrics, keep_rows=True, **options, **PER_LEVEL)
    for step in zip(FEATURES, labels, WEIGHTS, strict=True):
        part = accumulator.clone_empty()
        part.update(*step)
        accumulator.merge(reload_accumulator(part))
    arrays = map(concatenate_steps, (FEATURES, labels, WEIGHTS))
    for key, expected in xcm.evaluate(*arrays, metrics=metrics, batch_dims=1, **options).items():
        assert accumulator.compute()[key] == approx(expected, nan_ok=True)


@use_portable_device_path()
def test_a_stream_of_noise_gives_nan_without_a_sync():
    accumulator = xcm.Accumulator(["CHI", "cluster_usage"], n_clusters=6, noise_label=-1, **PER_LEVEL)
    accumulator.update(torch.tensor(FEATURES[0]), torch.tensor(LABELS[0] * [[1], [0]] - [[0], [1]]))
    assert [scores.isnan().tolist() for scores in accumulator.compute().values()] == [[False, True]] * 2


def test_an_invalid_batch_modifies_no_stream():
    accumulator = xcm.Accumulator("MSEI", n_clusters=6, **PER_LEVEL)
    accumulator.update(FEATURES[0], LABELS[0])
    expected = accumulator.state_dict()
    with pytest.raises(ValueError, match="NaN"):
        accumulator.update(FEATURES[0] * [[[1]], [[np.nan]]], LABELS[0])
    with pytest.raises(ValueError, match="batch axes"):
        accumulator.update(FEATURES[0, :1], LABELS[0, :1])
    assert accumulator.state_dict() == expected
    with pytest.raises(ValueError):
        xcm.Accumulator("MSEI", n_clusters=6, batch_dims=1).load_state_dict(expected)


def test_metrics_that_need_no_y_pred_accompany_the_nearest_centroids():
    metrics = ["MSEI", "effective_rank", "recall@1"]
    accumulator = xcm.Accumulator(metrics, keep_rows=True, **PER_LEVEL)
    for X, y_true in zip(FEATURES, LABELS, strict=True):
        accumulator.update(X, y_true=y_true, centroids=CENTROIDS[0])
    X, y_true = concatenate_steps(FEATURES), concatenate_steps(LABELS)
    expected = xcm.evaluate(X, y_true=y_true, metrics=metrics, centroids=CENTROIDS[0], batch_dims=1)
    assert accumulator.compute() == {key: approx(scores, rel=1e-5) for key, scores in expected.items()}


def test_unusable_arguments_raise():
    X, labels, centroids = FEATURES[0, 0], LABELS[0, 0], CENTROIDS[0, 0]
    with pytest.raises(TypeError, match="update"):
        xcm.Accumulator("MSEI", centroids=centroids)
    with pytest.raises(TypeError, match="has neither"):
        xcm.Accumulator("CHI").update(X, labels, centroids=centroids)
    with pytest.raises(ValueError, match="y_pred is None"):
        xcm.Accumulator(["MSEI", "CHI"]).update(X, centroids=centroids)
    with pytest.raises(ValueError, match="batch_dims"):
        xcm.Accumulator("MSEI", batch_reduction="none")
    with pytest.raises(ValueError, match="batch_reduction"):
        xcm.Accumulator("MSEI", batch_dims=1, batch_reduction="sum")


@pytest.mark.parametrize("name", ["MSEI", "cluster_perplexity", "SI"])
@pytest.mark.parametrize(("n_clusters", "expected"), [(None, [1, 5]), (5, [0, 1, 0, 0, 5])])
def test_cluster_sizes_from_each_kind_of_state(name, n_clusters, expected):
    accumulator = xcm.Accumulator(name, n_clusters=n_clusters, noise_label=-1, keep_rows=True)
    assert accumulator.get_cluster_sizes().tolist() == [0] * (n_clusters or 0)
    accumulator.update(X=FEATURES[0, 0, :3], y_pred=[4, -1, 4])
    accumulator.update(X=FEATURES[0, 0, :3], y_pred=[1, 4, 2], sample_weight=[1, 3, 0])
    accumulator.get_cluster_sizes()[:] = 0  # the result is a copy
    assert accumulator.get_cluster_sizes().tolist() == expected


def test_torchmetrics_forward_and_compute():
    collection = score_collection(["MSEI", "cluster_usage"], n_clusters=6, **PER_LEVEL)
    loss = DifferentiableScore("MSEI", batch_dims=1)
    for step, errors in enumerate(ERRORS):
        X, labels, centroids = (torch.tensor(x[step]) for x in (FEATURES, LABELS, CENTROIDS))
        assert collection(X, labels, centroids=centroids)["MSEI"].numpy() == approx(errors.mean(-1))
        assert loss(X, labels, centroids=centroids.requires_grad_()).requires_grad
    assert collection.compute()["MSEI"].numpy() == approx(ERRORS.mean((0, 2)))
    assert collection["cluster_usage"].get_cluster_sizes().tolist() == np.eye(6)[LABELS].sum((0, 2)).tolist()
    assert float(loss.compute()) == approx(ERRORS.mean())
