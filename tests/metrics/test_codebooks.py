"""MSEI and SSEI against the `centroids` that the caller passes."""

import dask.array as da
import numpy as np
import pytest
import torch
from pytest import approx
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

import xp_cluster_metrics as xcm
from tests.support.device_cost import count_interpreted_cost, use_portable_device_path
from tests.support.kernels import to_triton_device
from xp_cluster_metrics.backends.arrays import to_host

MSEI, SSEI = xcm.mean_squared_error_index, xcm.sum_squared_error_index


def make_problem(row_count=40, centroid_count=7, n_features=3, batch_shape=(), offset=0.0):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(*batch_shape, row_count, n_features)) + offset
    centroids = rng.normal(size=(*batch_shape, centroid_count, n_features)) + offset
    return X, rng.integers(1, centroid_count, size=(*batch_shape, row_count)), centroids


def compute_squared_distances(X, centroids):
    return ((X[..., :, None, :] - centroids[..., None, :, :]) ** 2).sum(-1)


def make_assignments(mode, labels, distances):
    """Return the `y_pred` of `mode`, and the equivalent assignment matrix."""
    identity = np.eye(distances.shape[-1])
    if mode == "soft":
        assignments = 0.75 * identity[labels] + 0.25 * identity[1]  # cluster 0 is empty
        return xcm.Soft(assignments), assignments
    return (labels, identity[labels]) if mode == "assigned" else (None, identity[distances.argmin(-1)])


def convert_labels(y_pred, to_array):
    if y_pred is None:
        return None
    return xcm.Soft(to_array(y_pred.q)) if isinstance(y_pred, xcm.Soft) else to_array(y_pred)


@pytest.mark.parametrize("mode", ["assigned", "nearest", "soft"])
@pytest.mark.parametrize("layout", ["single", "shared", "per_item"])
def test_weighted_error_far_from_the_origin(backend, mode, layout):
    dtype, offset, tolerance = ("float64", 1e8, 1e-9) if backend.has_float64 else ("float32", 1e3, 1e-5)
    X, labels, centroids = make_problem(batch_shape=() if layout == "single" else (2,), offset=offset)
    X_array, X = backend.cast(X, dtype)
    centroid_array, centroids = backend.cast(centroids[0] if layout == "shared" else centroids, dtype)
    distances, weights = compute_squared_distances(X, centroids), labels % 3 / 2
    y_pred, assignments = make_assignments(mode, labels, distances)
    actual = MSEI(
        X_array,
        convert_labels(y_pred, lambda x: backend.to_array(x.astype(dtype) if x.dtype == float else x)),
        centroids=centroid_array,
        sample_weight=backend.cast(weights, dtype)[0],
        batch_dims=None if layout == "single" else 1,
    )
    assert to_host(actual) == approx(
        np.average((assignments * distances).sum(-1), -1, weights), rel=tolerance
    )


@pytest.mark.parametrize("mode", ["assigned", "nearest", "soft"])
@pytest.mark.parametrize("to_array", [csr_array, lambda X: da.from_array(X, chunks=(15, -1))])
def test_sparse_and_lazy_features(mode, to_array):
    X, labels, centroids = make_problem(offset=1e7)
    distances = compute_squared_distances(X, centroids)
    y_pred, assignments = make_assignments(mode, labels, distances)
    assert SSEI(to_array(X), y_pred, centroids=centroids) == approx((assignments * distances).sum(), rel=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_nearest_is_exact_among_distant_groups_and_duplicates(dtype, scale):
    X, _, centroids = make_problem(600, 120, 16)
    separation = 1e4 if dtype == "float32" else 1e9
    X[::2] += separation
    centroids[::2] += separation
    centroids[-10:] = centroids[:10]
    X, centroids = (X * scale).astype(dtype), (centroids * scale).astype(dtype)
    expected = approx(cdist(X, centroids, "sqeuclidean").min(1).sum(), rel=1e-12, abs=0)
    assert SSEI(X, centroids=centroids) == expected
    with use_portable_device_path(2**22):
        assert float(SSEI(torch.tensor(X), centroids=torch.tensor(centroids))) == expected


def test_nearest_is_exact_if_float32_decides_most_rows():
    X, _, centroids = make_problem(3000, 200, 8)
    centroids[100:110] = centroids[:10] + 1e-8
    assert SSEI(X, centroids=centroids) == approx(cdist(X, centroids, "sqeuclidean").min(1).sum(), rel=1e-13)


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_noise_and_ignored_rows_with_a_large_codebook(backend, batch_shape):
    X, labels, centroids = make_problem(20, 3000, 6, batch_shape)
    errors = np.take_along_axis(compute_squared_distances(X, centroids), labels[..., None], -1)[..., 0]
    labels[..., :3], X[..., :5, :] = -1, np.nan
    y_true = np.broadcast_to(np.arange(20) >= 5, labels.shape).astype(int)
    y_true[..., :3] = 1
    dtype = "float64" if backend.has_float64 else "float32"
    X, centroids = backend.cast(X, dtype)[0], backend.cast(centroids, dtype)[0]
    options = {"noise_label": -1, "ignore_index": 0, "n_classes": 2, "batch_dims": len(batch_shape)}
    scores = xcm.evaluate(X, labels, y_true, metrics="MSEI", centroids=centroids, **options)
    assert to_host(scores["MSEI"]) == approx(errors[..., 5:].mean(-1), rel=1e-5)


def assert_gradients_match(
    mode, batch_shape, differentiable_names, compute_loss=MSEI, to_tensor=torch.tensor
):
    X, labels, centroids = make_problem(12, 5, batch_shape=batch_shape)
    y_pred, assignments = make_assignments(mode, labels, compute_squared_distances(X, centroids))
    tensors = {"X": to_tensor(X), "centroids": to_tensor(centroids), "assignments": to_tensor(assignments)}
    inputs = [tensors[name].requires_grad_() for name in differentiable_names]
    y_pred = xcm.Soft(tensors["assignments"]) if mode == "soft" else convert_labels(y_pred, to_tensor)
    actual = compute_loss(tensors["X"], y_pred, centroids=tensors["centroids"], batch_dims=len(batch_shape))
    distances = compute_squared_distances(tensors["X"], tensors["centroids"])
    expected = (tensors["assignments"] * distances).sum(-1).mean(-1)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in (actual, expected)))


@pytest.mark.parametrize("mode", ["assigned", "nearest", "soft"])
@pytest.mark.parametrize("batch_shape", [(), (2,)])
@pytest.mark.parametrize("names", [["X"], ["centroids"], ["X", "centroids"]])
def test_gradients(mode, batch_shape, names):
    assert_gradients_match(mode, batch_shape, names + ["assignments"] * (mode == "soft"))
    with use_portable_device_path():
        assert_gradients_match(mode, batch_shape, names)


@pytest.mark.parametrize("mode", ["assigned", "nearest"])
def test_compiles_without_n_clusters(mode):
    pytest.importorskip("torch", minversion="2.13")
    compiled = torch.compile(lambda *args, **kwargs: MSEI(*args, **kwargs), backend="eager", fullgraph=True)
    assert_gradients_match(mode, (2,) if mode == "assigned" else (), ["X", "centroids"], compiled)


def test_codebook_may_change_before_the_backward_pass():
    X, labels, centroids = map(torch.tensor, make_problem())
    loss, expected = SSEI(X.requires_grad_(), labels, centroids=centroids), 2 * (X - centroids[labels])
    centroids += 1
    torch.testing.assert_close(torch.autograd.grad(loss, X)[0], expected)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`:FutureWarning")
def test_second_derivatives_and_forward_mode():
    X, labels, centroids = map(torch.tensor, make_problem(4, 3, 2))
    inputs = X.requires_grad_(), centroids.requires_grad_()
    assert torch.autograd.gradcheck(lambda X, C: SSEI(X, labels, centroids=C), inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda X, C: SSEI(X, labels, centroids=C), inputs, fast_mode=True)


@pytest.mark.parametrize("mode", ["assigned", "nearest"])
def test_jax_gradient_for_centroids_alone(mode):
    jax = pytest.importorskip("jax")
    X, labels, centroids = make_problem()
    y_pred, assignments = make_assignments(mode, labels, compute_squared_distances(X, centroids))
    compute_gradient = jax.jit(jax.grad(lambda C: SSEI(X, y_pred, centroids=C)))
    expected = 2 * (assignments.sum(0)[:, None] * centroids - assignments.T @ X)
    assert np.asarray(compute_gradient(jax.numpy.asarray(centroids))) == approx(expected, abs=1e-4)


@pytest.mark.triton
def test_launches_and_gradients_with_kernels():
    X, labels, centroids = make_problem()
    X, labels, centroids = to_triton_device(X.astype("float32"), labels, centroids.astype("float32"))
    inputs = X.requires_grad_(), torch.nn.Parameter(centroids)
    cost = count_interpreted_cost(lambda: torch.autograd.grad(MSEI(X, labels, centroids=inputs[1]), inputs))
    assert len(cost.launches) <= 12 and not cost.syncs
    with xcm.config(kernels="triton"):
        for names in (["X"], ["centroids"]):
            assert_gradients_match("nearest", (), names, to_tensor=lambda x: to_triton_device(x, x)[0])
        assert_gradients_match(
            "assigned", (2,), ["X", "centroids"], to_tensor=lambda x: to_triton_device(x, x)[0]
        )


def test_evaluate_applies_centroids_to_two_metrics():
    X, labels, centroids = make_problem()
    scores = xcm.evaluate(X, labels, metrics=["MSEI", "BHI"], centroids=centroids)
    assert scores == {"MSEI": MSEI(X, labels, centroids=centroids), "BHI": xcm.ball_hall_index(X, labels)}
    assert xcm.ClusteringMetric(X=X).SSEI(centroids=centroids) == SSEI(X, centroids=centroids)
    with pytest.raises(TypeError, match="centroids"):
        xcm.evaluate(X, labels, metrics="BHI", centroids=centroids)


def test_invalid_input_raises():
    X, labels, centroids = make_problem()
    for arguments, options, message in [
        ((X, labels + 1), {}, "row indices of centroids"),
        ((X, labels), {"n_clusters": 9}, "centroids has 7 rows"),
        ((X, labels), {"centroids": centroids[None]}, "centroids must have shape"),
        ((X[None], labels[None]), {"centroids": [centroids] * 2, "batch_dims": 1}, "batch axes"),
        ((X, labels), {"centroids": np.vstack([centroids, [np.inf] * 3])}, "centroids contains NaN"),
        ((X * np.nan,), {}, "X contains NaN"),
        ((X,), {"noise_label": -1}, "y_pred, which is None"),
    ]:
        with pytest.raises(ValueError, match=message):
            MSEI(*arguments, **{"centroids": centroids} | options)


@use_portable_device_path()
def test_invalid_input_gives_nan_without_a_sync():
    X, labels, centroids = map(torch.tensor, make_problem())
    assert MSEI(X, labels + 1, centroids=centroids).isnan()
    assert MSEI(X / 0, centroids=centroids).isnan()
    centroids[0, 0] = torch.inf  # no row has the label 0
    assert MSEI(X, labels, centroids=centroids).isnan()


@pytest.mark.parametrize("diverged_count", [1, 30])
@pytest.mark.parametrize("offset", [0.0, 1e5])
def test_diverged_codes_do_not_disturb_the_sync_free_search(diverged_count, offset):
    X, _, centroids = make_problem(200, 40, 16, offset=offset)
    centroids[:diverged_count] *= 1e14
    with use_portable_device_path():
        actual = MSEI(torch.tensor(X), centroids=torch.tensor(centroids))
    assert float(actual) == approx(compute_squared_distances(X, centroids).min(1).mean(), rel=1e-9)
