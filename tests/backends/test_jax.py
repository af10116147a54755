"""The JAX backend with sharded arrays, and with integers that exceed its default of 32 bits."""

import math
from functools import partial

import jax
import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.child_processes import run_script
from tests.support.helpers import make_blobs

X, Y_PRED = make_blobs()


def test_jax_arrays_sharded_over_devices():
    code = """
import jax, numpy as np, xp_cluster_metrics as xcm
from jax.sharding import Mesh, NamedSharding, PartitionSpec

rng = np.random.default_rng(0)
y_pred, y_true, weights = rng.integers(3, size=(3, 40))
X = (rng.normal(size=(40, 4)) + 2 * y_pred[:, None]).astype(np.float32)
mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
metrics = ["MSEI", "DRI", "ARS", "ACC", "SI"]

def shard_array(x, axes):
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*axes)))

def compute_results(X, y_pred, y_true, weights):
    accumulator = xcm.Accumulator(metrics, n_clusters=3, n_classes=3, keep_rows=True)
    for _ in range(2):
        accumulator.update(X, y_pred, y_true, sample_weight=weights)
    return [
        *xcm.evaluate(X, y_pred, y_true, metrics=metrics, sample_weight=weights).values(),
        *accumulator.compute().values(),
        xcm.centroids(X, y_pred),
        xcm.silhouette_samples(X, y_pred),
        xcm.contingency_matrix(y_true, y_pred),
    ]

expected_results = compute_results(X, y_pred, y_true, weights)
for feature_axes, label_axes in [(["a", "b"], ["a"]), ([None, "b"], []), ([], [("a", "b")])]:
    vectors = [shard_array(x, label_axes) for x in (y_pred, y_true, weights)]
    results = compute_results(shard_array(X, feature_axes), *vectors)
    for actual, expected in zip(results, expected_results, strict=True):
        assert isinstance(actual, jax.Array)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)

actual = jax.jit(lambda X: xcm.calinski_harabasz_index(X, y_pred, n_clusters=3))(shard_array(X, ["a"]))
np.testing.assert_allclose(actual, xcm.calinski_harabasz_index(X, y_pred), rtol=1e-4)
"""
    run_script(code, XLA_FLAGS="--xla_force_host_platform_device_count=4", JAX_PLATFORMS="cpu")


def test_label_above_int32_does_not_wrap_into_range():
    labels = np.where(np.arange(90) == 0, 2**32, Y_PRED)
    compute_score = jax.jit(lambda features: xcm.mean_squared_error_index(features, labels, n_clusters=4))
    assert math.isnan(compute_score(X.astype(np.float32)))


def test_constant_int64_features_are_not_clipped_under_jit():
    compute_score = partial(xcm.mean_squared_error_index, np.arange(90)[:, None] * 2**32, n_clusters=4)
    assert float(jax.jit(compute_score)(Y_PRED)) == pytest.approx(compute_score(Y_PRED), rel=1e-4)


def test_counts_beyond_int32_are_nan_under_jit():
    counts = np.array([2_000_000_000, 1, 5, 1_000_000_000], np.int32)
    labels = (np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]))
    static_sizes = {"n_classes": 2, "n_clusters": 2}
    assert np.isnan(jax.jit(lambda x: xcm.purity_score(contingency=x))(counts.reshape(2, 2)))
    assert np.isnan(jax.jit(lambda x: xcm.purity_score(*labels, sample_weight=x, **static_sizes))(counts))


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_traced_features_with_numpy_soft_assignments(transform):
    assignments = 0.6 * np.eye(4)[Y_PRED] + 0.1

    def compute_score(assignments):
        return transform(lambda X: xcm.mean_squared_error_index(X, xcm.Soft(assignments)))(X)

    expected = compute_score(jax.numpy.asarray(assignments))
    np.testing.assert_allclose(compute_score(assignments), expected, rtol=1e-5, atol=1e-7)
