"""The silhouette without syncs, by its portable form, against the sweep."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import Cost, make_meta_inputs, simulate_accelerator
from tests.support.helpers import make_blobs

DISTANCES = ["euclidean", "manhattan", "cosine", "sqeuclidean"]
X, LABELS = make_blobs(50, 5, 4)


def compute_with_gradient(X, labels, compute_score=xcm.silhouette_index, **options):
    features = torch.tensor(X, requires_grad=True)
    value = compute_score(features, torch.as_tensor(labels), **options)
    return float(value.detach()), torch.autograd.grad(value.sum(), features)[0].numpy()


def assert_matches_sweep(actual, X, labels, tolerance=1e-9, **options):
    score, gradient = compute_with_gradient(X, labels, **options)
    assert float(actual[0]) == pytest.approx(score, rel=tolerance)
    np.testing.assert_allclose(actual[1], gradient, rtol=0, atol=tolerance * np.abs(gradient).max())


@pytest.mark.parametrize(
    ("metric", "dtype", "scale"),
    [
        *((metric, np.float32, scale) for metric in DISTANCES for scale in (1e-30, 1e30)),
        ("euclidean", np.float64, 1e-200),
        ("euclidean", np.float64, 1e200),
        ("manhattan", np.float64, 1),
    ],
)
def test_options_match_the_sweep(metric, dtype, scale):
    features, labels = (X * scale).astype(dtype), 2 * LABELS
    features[10], features[LABELS == 0], labels[0] = features[11], np.nan, 7
    features[0] = scale
    options = {"metric": metric, "n_clusters": 9, "noise_label": 0}
    options |= {"average": "cluster" if scale < 1 else "sample", "sample_weight": torch.arange(1, 51) % 5 / 2}
    tensors = torch.tensor(features), torch.tensor(labels)
    with simulate_accelerator(), Cost() as cost:
        xcm.silhouette_index(*tensors, **options)
    assert not cost.syncs
    with simulate_accelerator():
        actual = compute_with_gradient(features, labels, **options)
    tolerance = 1e-5 if dtype is np.float32 else 1e-9
    assert_matches_sweep(actual, features.astype(float), labels, tolerance, **options)


def make_cancelling_input(case, n_clusters):
    """Return float32 data, too large for differences, in which half of the clusters nearly coincide."""
    features, labels = make_blobs(1024, 128, n_clusters)
    is_affected = labels < n_clusters // 2
    if case == "duplicates":
        features[is_affected] = features[0]
    elif case == "parallel":
        features[is_affected] = np.round(4 * features[0]) * (1 + np.arange(is_affected.sum()) % 29)[:, None]
    elif case == "concentric":
        for label in range(n_clusters // 2):
            features[labels == label] -= features[labels == label].mean(0)
        features[~is_affected] *= 100
        features[np.argmax(~is_affected)] = 0
    else:
        features[is_affected] *= 1e-13
    return features.astype(np.float32), labels


@pytest.mark.parametrize(
    ("metric", "case", "n_clusters"),
    [
        ("cosine", "duplicates", 40),
        ("cosine", "parallel", 40),
        ("sqeuclidean", "tiny", 8),
        ("sqeuclidean", "concentric", 40),
    ],
)
def test_closed_form_of_clusters_that_nearly_coincide(metric, case, n_clusters):
    features, labels = make_cancelling_input(case, n_clusters)
    with simulate_accelerator():
        actual = compute_with_gradient(features, labels, n_clusters=200, metric=metric)
    if metric == "sqeuclidean":
        assert_matches_sweep(actual, features.astype(float), labels, 1e-5, metric=metric)
    else:  # equal clusters tie as the nearest, so the gradient isn't unique
        assert actual[0] == pytest.approx(xcm.silhouette_index(features, labels, metric=metric), abs=1e-6)
        assert np.isfinite(actual[1]).all()


@pytest.mark.triton
def test_closed_form_is_nan_or_recomputed_if_the_nearest_cluster_is_uncertain():
    features, labels = make_cancelling_input("tiny", 100)
    tensors = [
        torch.tensor(x, device="cuda" if torch.cuda.is_available() else "cpu") for x in (features, labels)
    ]
    with xcm.config(kernels="triton"):
        assert xcm.silhouette_index(*tensors, n_clusters=100, metric="sqeuclidean").isnan()
        actual = xcm.silhouette_index(*tensors, metric="sqeuclidean")
    expected = xcm.silhouette_index(features.astype(float), labels, metric="sqeuclidean")
    assert float(actual) == pytest.approx(expected, abs=1e-5)


def test_float64_closed_form_keeps_its_precision_checks():
    labels = np.arange(400) % 40
    features = np.random.default_rng(0).normal(size=(400, 5)) + 1e12 * X[labels // 2]
    with simulate_accelerator(), xcm.config(working_memory=2**22):
        score = xcm.silhouette_index(torch.tensor(features), labels, n_clusters=40, metric="sqeuclidean")
    assert float(score) == pytest.approx(
        xcm.silhouette_index(features, labels, metric="sqeuclidean"), rel=1e-9
    )


@pytest.mark.parametrize("metric", DISTANCES)
@pytest.mark.parametrize("kernels", ["portable", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")  # the interpreter uses NumPy
def test_invalid_and_undefined_input(metric, kernels):
    def compute_score(X, labels, **options):
        features = torch.tensor(X[:12], device="cuda" if torch.cuda.is_available() else "cpu").float()
        with simulate_accelerator(), xcm.config(kernels=kernels):
            return float(xcm.silhouette_index(features, labels[:12], n_clusters=12, metric=metric, **options))

    assert np.isnan(compute_score(X, LABELS + 20))
    for value in (np.nan, np.inf):
        assert np.isnan(compute_score(np.where(np.arange(50)[:, None] == 3, value, X), LABELS))
    assert compute_score(X, 0 * LABELS + 2) == compute_score(X, 0 * LABELS, noise_label=0) == -1
    assert compute_score(X, np.arange(12)) == 0
    assert compute_score(X, np.arange(12), sample_weight=np.full(12, 1.5), finite_value=-2) == -2


def test_compiles_to_one_graph():
    compiled = torch.compile(xcm.silhouette_index, fullgraph=True, backend="eager")
    assert_matches_sweep(compute_with_gradient(X, LABELS, compiled, n_clusters=5), X, LABELS)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_jax_jit_without_float64(metric):
    def compute_score(X, labels):
        return xcm.silhouette_index(X, labels, n_clusters=5, metric=metric)

    features = (X + 1e3 * (metric == "euclidean") * LABELS[:, None]).astype(np.float32)
    with jax.enable_x64(False), xcm.config(working_memory=2**18):
        actual = jax.jit(jax.value_and_grad(compute_score))(jnp.asarray(features), jnp.asarray(LABELS))
    assert_matches_sweep(actual, features.astype(float), LABELS, 1e-5, metric=metric)


def test_batch_items_do_not_sync():
    features, labels, _ = make_meta_inputs(64, 4)
    with Cost() as cost:
        scores = xcm.silhouette_index(features.view(2, 32, 4), labels.view(2, 32), n_clusters=8, batch_dims=1)
    assert scores.shape == (2,) and not cost.syncs


def test_large_input_without_kernels_uses_the_sweep():
    features, labels = torch.tensor(X), torch.tensor(LABELS)
    with simulate_accelerator(), xcm.config(kernels="portable", working_memory=2**16), Cost() as cost:
        score = xcm.silhouette_index(features, labels, n_clusters=9)
    assert cost.syncs and float(score) == pytest.approx(xcm.silhouette_index(X, LABELS), rel=1e-9)
