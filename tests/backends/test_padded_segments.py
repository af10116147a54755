"""Scores and gradients of the portable device path, which sums padded segments of sorted rows."""

from functools import partial

import array_api_strict as strict
import jax
import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.common.test_device_budgets import CENTROID_DISTANCE_METRICS
from tests.support.device_cost import pad_segments_at_any_size, use_portable_device_path
from tests.support.helpers import (
    call_metric,
    compute_score_or_none,
    list_sync_free_metric_names,
    make_blobs,
    to_floats,
)


@pytest.fixture(autouse=True)
def use_padded_segments():
    with pad_segments_at_any_size():
        yield


def make_unbalanced_input(dtype, variant="baseline"):
    """Return X and labels with one dominant cluster and clusters of one and two rows."""
    X, labels = make_blobs(900, 5, 12, seed=4)
    labels[:3], labels[3:400] = [12, 13, 13], 0
    offset = 1e4 if dtype == np.float32 else 1e10
    if variant == "offset":
        X += offset
    elif variant == "two distant groups":
        X += offset * (labels % 2)[:, None]
    elif variant == "outlier":
        X[3] += offset
    elif variant == "collinear":
        X[:, 4] = X[:, 0] + 1e-4 * X[:, 4]
    return (X * {"huge": 1e30, "tiny": 1e-30}.get(variant, 1)).astype(dtype), labels


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "variant", ["baseline", "offset", "two distant groups", "outlier", "collinear", "huge", "tiny"]
)
@pytest.mark.parametrize(
    "extra_options", [{}, {"noise_label": 5}, {"sample_weight": np.arange(900) % 4 / 2}], ids=list
)
@use_portable_device_path()
def test_sync_free_centroid_metrics_match_numpy(dtype, variant, extra_options):
    X, labels = make_unbalanced_input(dtype, variant)
    names = list_sync_free_metric_names("centroid")
    metrics = {name: {"log": True} if name == "ksq_detw_index" else {} for name in names}
    if variant == "two distant groups":
        # The small eigenvalues of the between-cluster scatter are rounding error.
        del metrics["det_ratio_index"], metrics["log_det_ratio_index"]
    options = {"metrics": metrics, "finite_value": -7, **extra_options}
    expected = xcm.evaluate(X, labels, **options)
    for n_clusters in (16, None):
        actual = to_floats(
            xcm.evaluate(torch.tensor(X), torch.tensor(labels), **options, n_clusters=n_clusters)
        )
        for name, expected_score in expected.items():
            # An outlier at 1e10 gives the float64 scatter a condition number of 1e17.
            is_ill_conditioned = variant == "outlier" and name.startswith(
                ("det", "log_det", "trace", "ksq", "scott")
            )
            tolerance = 1e-5 if dtype == np.float32 or is_ill_conditioned else 1e-9
            assert actual[name] == pytest.approx(expected_score, rel=tolerance, abs=0), name


def compute_host_and_device_gradients(name, dtype):
    X, labels = make_unbalanced_input(np.float64 if dtype == torch.float64 else np.float32)

    def compute_gradient():
        features = torch.tensor(X).to(dtype).requires_grad_()
        call_metric(name, features, torch.tensor(labels), n_clusters=16).backward()
        return features.grad

    host_gradient = compute_gradient()
    with use_portable_device_path():
        return host_gradient, compute_gradient()


@pytest.mark.parametrize("name", ["MSEI", "LDRI", *CENTROID_DISTANCE_METRICS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_match_the_host_path(name, dtype):
    expected, actual = compute_host_and_device_gradients(name, dtype)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("name", ["MSEI", "DBI"])
def test_bfloat16_gradients_match_the_host_path(name):
    expected, actual = (x.float() for x in compute_host_and_device_gradients(name, torch.bfloat16))
    assert (actual - expected).abs().max() <= 0.02 * expected.abs().max()


@pytest.mark.parametrize("name", ["MSEI", "CHI", "DBI", "LDRI"])
@pytest.mark.parametrize("options", [{"noise_label": 0}, {"sample_weight": np.zeros(50)}])
@use_portable_device_path()
def test_batch_without_scored_rows_has_a_zero_gradient(name, options):
    X, labels = torch.tensor(make_blobs(50)[0], requires_grad=True), torch.zeros(50, dtype=torch.int64)
    soft_assignments = torch.full((50, 2), 0.5, requires_grad=True)
    call_metric(name, X, labels, n_clusters=3, **options).backward()
    if name != "DBI" and "sample_weight" in options:
        call_metric(name, X, xcm.Soft(soft_assignments), **options).backward()
        assert not soft_assignments.grad.any()
    assert not X.grad.any()


@pytest.mark.parametrize("noise_label", [None, 3])
@use_portable_device_path(working_memory=2**24)
def test_scatter_of_many_collinear_features_is_accurate(noise_label):
    """The scatter matrix is accumulated in float64, in the same pass as the moments."""
    X, labels = make_blobs(1500, 260, 5)
    X[:, 4] = X[:, 0] + 1e-3 * X[:, 4]
    X, options = (X + 100).astype(np.float32), {"n_clusters": 6, "noise_label": noise_label}
    actual = compute_score_or_none("LDRI", torch.tensor(X), torch.tensor(labels), **options)
    expected = compute_score_or_none("LDRI", X.astype(np.float64), labels, **options)
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("dtype", "group_offset"), [(np.float32, 1e5), (np.float64, 1e9), (np.float64, 1e14)]
)
@use_portable_device_path()
def test_distant_groups_of_clusters_give_a_correct_score_or_nan(dtype, group_offset):
    X, labels = make_blobs(600, 16, 60, separation=1)
    X = (X + group_offset * (labels % 2)[:, None]).astype(dtype)
    for name in CENTROID_DISTANCE_METRICS:
        expected, compute_score = (
            compute_score_or_none(name, X, labels),
            partial(call_metric, name, n_clusters=60),
        )
        actual = compute_score(torch.tensor(X), torch.tensor(labels)).item()
        assert actual == pytest.approx(expected, rel=1e-7) or (group_offset > 1e10 and np.isnan(actual))
        if dtype == np.float32 and name == "DBI":
            assert float(jax.jit(compute_score)(X, labels)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="tracing needs torch 2.13")
def test_padded_segments_compile_as_one_graph():
    X, labels = map(torch.tensor, make_unbalanced_input(np.float32))
    compute_score = partial(xcm.davies_bouldin_index, n_clusters=16)
    actual = torch.compile(compute_score, fullgraph=True, backend="eager")(X, labels)
    torch.testing.assert_close(actual, compute_score(X, labels))


def test_padded_segments_in_strict_jax_and_vmap():
    X, labels = make_unbalanced_input(np.float32)
    evaluate = partial(xcm.evaluate, metrics=["CHI", "DBI", "LDRI", "wemmert_gancarski_index"], n_clusters=16)
    expected = evaluate(X, labels)
    with xcm.config(working_memory=2**19):
        for device in ("device1", "no_float64"):
            inputs = (strict.asarray(x, device=strict.Device(device)) for x in (X, labels))
            assert to_floats(evaluate(*inputs)) == pytest.approx(expected, rel=1e-4)
        assert to_floats(jax.jit(evaluate)(X, labels)) == pytest.approx(expected, rel=1e-4)
        batched_scores = torch.vmap(evaluate)(torch.tensor(X)[None], torch.tensor(labels)[None])
        assert {name: x.item() for name, x in batched_scores.items()} == pytest.approx(expected, rel=1e-5)
