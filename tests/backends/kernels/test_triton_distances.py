"""The distance kernels and the sync-free silhouette, against NumPy's sweep in float64."""

import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import Cost, simulate_accelerator
from tests.support.helpers import make_blobs, to_floats
from tests.support.kernels import TRITON_DEVICE, record_launcher_calls, to_triton_device

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux"),
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered"),  # the interpreter uses NumPy
]


@pytest.fixture
def launcher_calls(monkeypatch):
    return record_launcher_calls(monkeypatch, "triton")


def compute_with_gradient(features, labels, **options):
    features = features.detach().requires_grad_()
    score = xcm.silhouette_index(features, torch.tensor(labels, device=features.device), **options)
    return float(score.detach()), torch.autograd.grad(score, features)[0].double().cpu()


def assert_silhouette_matches(X, labels, dtype=torch.float32, has_mixed_scales=False, **options):
    features = torch.tensor(X, device=TRITON_DEVICE).to(dtype)
    # The sweep's gradient cancels at mixed scales, where the portable differences are the reference.
    with simulate_accelerator() if has_mixed_scales else nullcontext():
        expected, expected_gradient = compute_with_gradient(features.double().cpu(), labels, **options)
    with xcm.config(kernels="triton"):
        actual, gradient = compute_with_gradient(features, labels, **options)
    tolerance = 1e-9 if dtype == torch.float64 else 1e-5
    assert actual == pytest.approx(expected, rel=tolerance)
    max_error = max(tolerance, torch.finfo(dtype).eps) * expected_gradient.abs().max()
    assert (gradient - expected_gradient).abs().max() <= max_error


def make_hard_input(kind, n_features=18):
    X, labels = make_blobs(70, n_features, 3)
    if kind == "near duplicates":
        X[40:60] = X[:20] * (1 + 1e-6)
    elif kind == "duplicates":
        X[40:60] = X[:20]
    elif kind == "distant clusters":
        X += 1e5 * labels[:, None]
    elif kind == "mixed scales":
        X *= np.array([1e-30, 1e-30, 1e30])[labels, None]
    else:
        X = {"offset": X + 1e5, "tiny": X * 1e-36, "huge": X / np.abs(X).max() * 1e35}[kind]
    return X, labels


@pytest.mark.parametrize(
    "kind", ["near duplicates", "duplicates", "distant clusters", "mixed scales", "offset", "tiny", "huge"]
)
def test_hard_float32_input(launcher_calls, kind):
    assert_silhouette_matches(*make_hard_input(kind), has_mixed_scales=kind == "mixed scales", n_clusters=3)
    assert {"summarize_distances", "compute_distance_gradient"} <= set(launcher_calls)


@pytest.mark.parametrize(
    ("dtype", "scale", "n_features", "metric"),
    [
        (torch.float64, 1e200, 18, "euclidean"),
        (torch.float64, 1e-200, 2, "euclidean"),
        (torch.float64, 1, 3, "manhattan"),
        (torch.float32, 1, 1, "euclidean"),
        (torch.float32, 1, 34, "manhattan"),
        (torch.float32, 1, 130, "euclidean"),
        (torch.float16, 1, 18, "euclidean"),
        (torch.bfloat16, 1e-20, 18, "euclidean"),
    ],
)
def test_dtypes_and_feature_counts(dtype, scale, n_features, metric):
    X, labels = make_blobs(40, n_features, 9)
    assert_silhouette_matches(X * scale, labels, dtype, n_clusters=9, metric=metric)


@pytest.mark.parametrize("cluster_weight", [1.0, 1e-60])
@pytest.mark.parametrize("n_clusters", [None, 9])
def test_weights_noise_and_empty_clusters(n_clusters, cluster_weight):
    X, labels = make_blobs(60, 18, 4)
    X[labels == 0] = np.nan
    weights = np.random.default_rng(0).integers(0, 9, 60) / 4 * np.where(labels == 1, cluster_weight, 1)
    options = {"n_clusters": n_clusters, "noise_label": 0, "sample_weight": weights, "average": "cluster"}
    assert_silhouette_matches(X, 2 * labels, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.int64])
def test_other_metrics_use_the_kernel(launcher_calls, dtype):
    X, labels = make_blobs(60, 18, 3)
    features = torch.tensor(10 * X, device=TRITON_DEVICE).to(dtype).T.contiguous().T
    metrics = ["SI", "DI", "DHI", "MRI"]
    with xcm.config(kernels="triton"):
        actual = to_floats(xcm.evaluate(features, labels, metrics=metrics))
    assert actual == pytest.approx(xcm.evaluate(features.cpu().numpy(), labels, metrics=metrics), rel=1e-5)
    assert launcher_calls == ["summarize_distances"]


def test_sampled_silhouette_uses_the_query_kernel(launcher_calls):
    X, labels = make_blobs(150, 18, 3)
    assert_silhouette_matches(X, labels, sample_size=9, random_state=0, sample_weight=1 + labels)
    assert launcher_calls == ["sum_query_distances"]


def test_loss_does_not_sync_and_saves_no_matrix():
    X, labels = to_triton_device(*make_blobs(128, 2, 3))
    saved_counts = []

    def record_count(tensor):
        saved_counts.append(tensor.numel())
        return tensor

    with (
        xcm.config(kernels="triton"),
        torch.autograd.graph.saved_tensors_hooks(record_count, lambda tensor: tensor),
        Cost() as cost,
    ):
        xcm.silhouette_index(X.requires_grad_(), labels, n_clusters=3).backward()
    assert not cost.syncs and max(saved_counts) <= X.numel()
