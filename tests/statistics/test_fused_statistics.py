"""Scores and gradients from the fused Triton statistics, against NumPy and autograd in float64."""

import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.helpers import (
    corrupt_labels,
    get_plan,
    list_sync_free_metric_names,
    make_blobs,
    to_floats,
)
from tests.support.kernels import record_launcher_calls, to_triton_device
from xp_cluster_metrics.statistics.scatter import matrices

scatter_kernels = pytest.importorskip("xp_cluster_metrics.backends.kernels.triton.scatter")
pytestmark = pytest.mark.triton
X, LABELS = make_blobs(60, 3, 4, seed=3)
X = (X + 100).astype(np.float32)
WEIGHTS = np.arange(60) % 3 + 0.5


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "options", [{}, {"noise_label": 2, "sample_weight": WEIGHTS}], ids=["plain", "weighted"]
)
def test_centroid_scores_with_unused_labels(dtype, options):
    features, names = X.astype(dtype), list_sync_free_metric_names("centroid")
    expected = xcm.evaluate(features, 2 * LABELS, metrics=names, **options)
    with xcm.config(kernels="triton"):
        actual = xcm.evaluate(*to_triton_device(features, 2 * LABELS), metrics=names, n_clusters=9, **options)
    assert to_floats(actual) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    "y_true", [corrupt_labels(LABELS), LABELS, LABELS * 0], ids=["noisy", "equal", "constant"]
)
@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_label_scores(y_true, batch_shape):
    labelings = [x.reshape(*batch_shape, -1) for x in (LABELS, y_true)]
    options = {
        "metrics": list_sync_free_metric_names("external"),
        "n_clusters": 40,
        "n_classes": 35,
        "finite_value": 0.1,
    }
    expected = xcm.evaluate(None, *labelings, batch_dims=len(batch_shape), **options)
    with xcm.config(kernels="triton"):
        actual = xcm.evaluate(None, *to_triton_device(*labelings), batch_dims=len(batch_shape), **options)
    for name, score in actual.items():
        assert score.tolist() == pytest.approx(expected[name].tolist(), rel=1e-12, abs=1e-14), name


def compute_derivatives(name, features, labels, kernels, order=1, **options):
    """Return the gradient, or for `order=2` the product of the Hessian and a fixed direction."""
    features, labels = to_triton_device(features, labels)
    features.requires_grad_()
    with xcm.config(kernels=kernels):
        score = xcm.evaluate(features, labels, metrics=name, **options)[name]
        (gradient,) = torch.autograd.grad(score, features, create_graph=order == 2)
        if order == 2:
            direction = torch.arange(features.numel(), device=features.device).view_as(features).sin()
            (gradient,) = torch.autograd.grad((gradient * direction).sum(), features)
    return gradient.double().cpu().numpy()


@pytest.mark.parametrize("name", ["MSEI", "CHI", "DBI", "XBI", "pbm_index", "sd_separation_index", "DRI"])
@pytest.mark.parametrize(
    ("order", "options"),
    [(1, {}), (1, {"n_clusters": 9, "noise_label": 2, "sample_weight": WEIGHTS}), (2, {"n_clusters": 9})],
    ids=["plain", "weighted", "hessian"],
)
def test_derivatives(name, order, options):
    actual = compute_derivatives(name, X, 2 * LABELS, "triton", order, **options)
    expected = compute_derivatives(name, X.astype(np.float64), 2 * LABELS, "portable", order, **options)
    assert np.linalg.norm(actual - expected) <= 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("n_clusters", [None, 4])
def test_gradients_reach_soft_assignments_through_the_cluster_weights(n_clusters):
    names = [
        name
        for name in list_sync_free_metric_names("centroid")
        if not get_plan(name).get_traits("needs_rows")
    ]
    assignments, gradients = 0.1 + 0.6 * np.eye(4)[LABELS], {}
    for kernels in ("triton", "portable"):
        features, q = (x.requires_grad_() for x in to_triton_device(X.astype(np.float64), assignments))
        with xcm.config(kernels=kernels):
            scores = xcm.evaluate(features, xcm.Soft(q), metrics=names, n_clusters=n_clusters)
        gradients[kernels] = {
            name: torch.autograd.grad(score, (features, q), retain_graph=True)
            for name, score in scores.items()
        }
    torch.testing.assert_close(gradients["triton"], gradients["portable"], rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("name", ["CHI", "DBI", "LDRI"])
def test_an_undefined_score_has_a_zero_gradient(name):
    features = np.ones_like(X) * (name != "DBI") + X * (name == "DBI")
    assert not compute_derivatives(name, features, LABELS * (name != "DBI"), "triton", n_clusters=4).any()


@pytest.mark.parametrize("kernels", ["portable", "triton"])
@pytest.mark.parametrize("weight", [1e-30, 1e30])
def test_the_scale_of_the_weights_does_not_decide_whether_centroids_coincide(kernels, weight):
    features, labels = make_blobs(40, 3, 4)
    duplicated = np.r_[features[:20], features[:20][::-1]], np.arange(40) // 20
    for X, y in ((features, labels), duplicated):
        options = {"metrics": ["DBI", "XBI", "RSI"], "n_clusters": 4, "finite_value": -1.0}
        with warnings.catch_warnings(action="ignore"):
            expected = to_floats(xcm.evaluate(X, y, **options))
            X, y, weights = to_triton_device(X, y, np.full(40, weight))
            with xcm.config(kernels=kernels):
                actual = to_floats(xcm.evaluate(X, y, sample_weight=weights, **options))
        assert actual == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_davies_bouldin_of_nonfinite_input_is_nan(value):
    features, labels = make_blobs(40, 3, 4)
    features[2, 0] = value
    with xcm.config(kernels="triton"):
        assert xcm.davies_bouldin_index(*to_triton_device(features, labels), n_clusters=4).isnan()


def make_correlated_blobs(min_spread, n_clusters=3):
    """Return rotated float32 rows whose spreads fall from 1 to `min_spread`, in columns of unequal units."""
    rng = np.random.default_rng(0)
    features, labels = make_blobs(200, 6, n_clusters)
    rotation = np.linalg.qr(rng.normal(size=(6, 6)))[0]
    features = features * np.geomspace(1, min_spread, 6) @ rotation * np.geomspace(1e-12, 1e12, 6)
    return features.astype(np.float32), labels


@pytest.fixture(params=["float64", "split"])
def products(request):
    """Select the products of a small input, or those of a large one."""
    with (
        patch.object(matrices, "_MAX_FLOAT64_ROWS", 0 if request.param == "split" else 2**14),
        patch.object(scatter_kernels, "_GROUP_ROWS", 64),
    ):
        yield request.param


@pytest.mark.parametrize(("min_spread", "n_clusters"), [(1, 3), (1e-2, 9), (1e-5, 3)])
def test_det_ratio_at_any_condition(products, min_spread, n_clusters, monkeypatch):
    features, labels = make_correlated_blobs(min_spread, n_clusters)
    operation_names = record_launcher_calls(monkeypatch, "triton")
    expected = xcm.evaluate(features.astype(np.float64), labels, metrics=["DRI", "trace_wib_index"])
    with xcm.config(kernels="triton"):
        actual = xcm.evaluate(*to_triton_device(features, labels), metrics=list(expected), n_clusters=9)
    assert to_floats(actual) == pytest.approx(expected, rel=1e-5)
    assert ("compute_split_scatter" in operation_names) == (products == "split")
    units = np.geomspace(1e-12, 1e12, 6)
    gradient = compute_derivatives("LDRI", features, labels, "triton", n_clusters=9) * units
    expected = compute_derivatives("LDRI", features.astype(np.float64), labels, "portable") * units
    assert np.linalg.norm(gradient - expected) <= 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "column", [lambda x: 0, lambda x: 7, lambda x: x[:, 0] + x[:, 1]], ids=["zero", "constant", "sum"]
)
def test_singular_scatter_gives_the_fallback(products, column):
    features = X.copy()
    features[:, 2] = column(features)
    inputs = to_triton_device(features, LABELS)
    with xcm.config(kernels="triton"):
        assert xcm.det_ratio_index(*inputs, n_clusters=4, finite_value=-3) == -3
        accumulator = xcm.Accumulator("DRI", n_clusters=4, finite_value=-3)
        for batch in (slice(2), slice(2, None)):
            accumulator.update(*(x[batch] for x in inputs))
        assert accumulator.compute()["DRI"] == -3


@pytest.mark.parametrize(("min_spread", "is_refined"), [(1, False), (1e-3, True)])
def test_only_ill_conditioned_input_is_multiplied_in_float64(min_spread, is_refined, monkeypatch):
    totals, compute_total = [], scatter_kernels._GramAccumulator.compute_total
    monkeypatch.setattr(matrices, "_MAX_FLOAT64_ROWS", 0)
    monkeypatch.setattr(scatter_kernels, "_GROUP_ROWS", 64)
    monkeypatch.setattr(
        scatter_kernels._GramAccumulator,
        "compute_total",
        lambda self: totals.append(compute_total(self)) or totals[-1],
    )
    with xcm.config(kernels="triton"):
        xcm.det_ratio_index(*to_triton_device(*make_correlated_blobs(min_spread)))
    assert [bool(total.any()) for total in totals] == [True, is_refined]


def test_streamed_det_ratio_is_accurate_on_ill_conditioned_input():
    features, labels = make_correlated_blobs(1e-5)
    accumulator = xcm.Accumulator(["DRI", "CHI", "ratkowsky_lance_index"], n_clusters=5)
    with xcm.config(kernels="triton"):
        for batch in np.split(np.arange(200), [1, 4, 90]):
            accumulator.update(*to_triton_device(features[batch], labels[batch]))
        actual = to_floats(accumulator.compute())
    assert actual == pytest.approx(
        xcm.evaluate(features.astype(np.float64), labels, metrics=list(actual)), rel=1e-7
    )


def test_det_ratio_of_half_precision_rows(products):
    features = make_blobs(80, 3, 4)[0].astype(np.float16)
    labels = np.arange(80) % 4
    gradient = compute_derivatives("DRI", features, labels, "triton")
    expected = compute_derivatives("DRI", features.astype(np.float64), labels, "portable")
    assert np.linalg.norm(gradient - expected) <= 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("batch_shape", "n_classes", "n_clusters"),
    [((), 150, 200), ((), 70, 2000), ((), 2000, 70), ((2,), 390, 345)],
)
def test_large_tables_match_the_host(batch_shape, n_classes, n_clusters):
    rng = np.random.default_rng(0)
    y_true = rng.integers(n_classes, size=(*batch_shape, 3000))
    y_pred = (y_true + rng.geometric(0.02, size=y_true.shape)) % n_clusters
    options = {"metrics": ["ARI", "NMI", "homogeneity_score", "completeness_score", "PuS"], "ignore_index": 1}
    options |= {"batch_dims": len(batch_shape), "n_classes": n_classes, "n_clusters": n_clusters}
    expected = xcm.evaluate(y_pred=y_pred, y_true=y_true, **options)
    y_pred, y_true = to_triton_device(y_pred, y_true)
    with xcm.config(kernels="triton"):
        actual = xcm.evaluate(y_pred=y_pred, y_true=y_true, **options)
    for name, score in actual.items():
        np.testing.assert_allclose(score.cpu(), expected[name], rtol=1e-12, err_msg=name)
