"""Metrics as losses, under autograd and under tracers."""

import gc
import weakref
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import xp_cluster_metrics as xcm
from tests.reference import pairwise as reference
from tests.support.helpers import (
    call_metric,
    compute_score_or_none,
    list_metric_names,
    list_variants,
    make_blobs,
)
from xp_cluster_metrics.statistics.pairwise import gradient as pairwise_gradient

X, Y = make_blobs(30, 2, 3, seed=2)
DIFFERENTIABLE_VARIANTS = [
    (name, options) for name, options in list_variants() if xcm.METRICS[name].differentiable
]
needs_dynamo = pytest.mark.skipif(torch.__version__ < "2.13", reason="tracing needs torch 2.13")
DIRECTION = np.random.default_rng(0).normal(size=X.shape)


def estimate_derivative(name, data=X, direction=DIRECTION, **options):
    """Return the derivative along `direction`, by central differences."""
    return (
        compute_score_or_none(name, data + 1e-6 * direction, Y, **options)
        - compute_score_or_none(name, data - 1e-6 * direction, Y, **options)
    ) / 2e-6


def compute_gradient(name, data, labels, to_array=torch.tensor, **options):
    leaf = to_array(data).requires_grad_()
    call_metric(name, leaf, to_array(labels), **options).backward()
    return leaf.grad.cpu().numpy()


@pytest.mark.parametrize(("name", "options"), DIFFERENTIABLE_VARIANTS, ids=str)
def test_torch_gradient_matches_finite_differences(torch_backend, name, options):
    for shared_options in (
        {},
        {"sample_weight": np.arange(30) % 4 + 0.0, "noise_label": 7, "n_clusters": 5, "finite_value": 0},
    ):
        with xcm.config(working_memory=2**14):
            actual = np.sum(
                compute_gradient(name, X, Y, torch_backend.to_array, **options, **shared_options) * DIRECTION
            )
        assert actual == pytest.approx(
            estimate_derivative(name, **options, **shared_options), rel=1e-5, abs=1e-7
        )


@pytest.mark.parametrize("name", ["SI", "DI", "point_biserial_index"])
def test_gradient_through_precomputed_distances(name):
    leaf = torch.tensor(X, requires_grad=True)
    call_metric(
        name, torch.cdist(leaf, leaf, compute_mode="donot_use_mm_for_euclid_dist"), Y, metric="precomputed"
    ).backward()
    assert np.sum(leaf.grad.numpy() * DIRECTION) == pytest.approx(estimate_derivative(name), rel=1e-5)
    assert compute_score_or_none(
        name, reference.compute_distances(X), Y, metric="precomputed"
    ) == pytest.approx(compute_score_or_none(name, X, Y))


def test_gradient_of_a_sampled_silhouette():
    options = {"sample_size": 9, "random_state": 0}
    assert np.sum(compute_gradient("SI", X, Y, **options) * DIRECTION) == pytest.approx(
        estimate_derivative("SI", **options), rel=1e-5
    )


@pytest.mark.parametrize(("name", "options"), DIFFERENTIABLE_VARIANTS, ids=str)
def test_gradients_are_finite_at_duplicates_and_zero_at_a_fallback(torch_backend, name, options):
    options = {"finite_value": -7.0, "n_clusters": 30, **options}
    data, labels = np.r_[X[:20], X[:10]], np.r_[Y[:28], 3, 4]
    for case in ((data, labels), (data, labels * 0), (data * 0, labels), (X, np.arange(30)), (X[Y], Y)):
        if name == "uniformity" and not case[0].any():
            continue  # a row of zeros is invalid input
        gradient = compute_gradient(name, *case, torch_backend.to_array, **options)
        assert np.isfinite(gradient).all()
        assert compute_score_or_none(name, *case, **options) is not None or not gradient.any()


def test_non_differentiable_metrics_return_detached_scores():
    for name in set(list_metric_names("pairwise")) - {name for name, _ in DIFFERENTIABLE_VARIANTS}:
        assert not call_metric(name, torch.tensor(X, requires_grad=True), Y).requires_grad


def test_silhouette_saves_no_square_array_for_the_backward_pass():
    data, labels = make_blobs(2000, 4, 500)
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_sizes.append(x.numel()) or x, lambda x: x):
        xcm.silhouette_index(torch.tensor(data, requires_grad=True), labels).backward()
    assert 0 < sum(saved_sizes) < 50 * 2000


@pytest.mark.parametrize("name", ["MSEI", "DBI", "LDRI", "SI", "DI", "RankMe", "uniformity"])
def test_jax_grad(name):
    with jax.enable_x64(True):
        gradient = jax.grad(lambda data: call_metric(name, data, jax.numpy.asarray(Y)))(jax.numpy.asarray(X))
    assert np.sum(np.asarray(gradient) * DIRECTION) == pytest.approx(estimate_derivative(name), rel=1e-5)


def test_the_centroid_family_under_jax_jit():
    def compute_loss(data, labels):
        scores = xcm.evaluate(
            data,
            labels,
            labels // 2,
            metrics=[*list_metric_names("centroid"), "ARS", "NMIS"],
            n_clusters=4,
            n_classes=2,
        )
        return scores["log_det_ratio_index"] + scores["davies_bouldin_index"], scores

    traced = jax.jit(jax.grad(compute_loss, has_aux=True))
    gradient, scores = traced(X, Y)
    assert {key: float(x) for key, x in scores.items()} == pytest.approx(compute_loss(X, Y)[1], rel=1e-4)
    assert np.sum(np.asarray(gradient) * DIRECTION) == pytest.approx(
        estimate_derivative("LDRI") + estimate_derivative("DBI"), rel=1e-3
    )
    assert np.isnan(list(traced(X, Y + 2)[1].values())).all()
    with pytest.raises(ValueError, match="Pass n_clusters"):
        jax.jit(xcm.calinski_harabasz_index)(X, Y)


@needs_dynamo
def test_the_centroid_family_compiles_as_one_graph():
    names = list_metric_names("centroid")

    def compute_scores(data, labels):
        return xcm.evaluate(data, labels, metrics=names, n_clusters=4, noise_label=-1)

    compiled, leaf = (
        torch.compile(compute_scores, fullgraph=True, backend="aot_eager"),
        torch.tensor(X, requires_grad=True),
    )
    actual = compiled(leaf, torch.tensor(Y))
    assert {key: x.item() for key, x in actual.items()} == pytest.approx(compute_scores(X, Y))
    actual["calinski_harabasz_index"].backward()
    assert np.sum(leaf.grad.numpy() * DIRECTION) == pytest.approx(estimate_derivative("CHI"), rel=1e-5)
    assert all(x.isnan() for x in compiled(leaf, torch.tensor(Y + 2)).values())


@needs_dynamo
def test_untraceable_calls_work_through_graph_breaks():
    accumulator = xcm.Accumulator(["CHI"])

    @torch.compile(backend="eager")
    def run_step(data, labels):
        accumulator.update(data, labels)
        return xcm.silhouette_index(data * 2, labels) + xcm.calinski_harabasz_index(data, labels)

    assert run_step(torch.tensor(X), torch.tensor(Y)).item() == pytest.approx(
        compute_score_or_none("SI", X, Y) + compute_score_or_none("CHI", X, Y)
    )
    assert accumulator.compute()["CHI"].item() == pytest.approx(compute_score_or_none("CHI", X, Y))


def test_torch_func_transforms():
    def compute_score(data):
        return xcm.calinski_harabasz_index(data, torch.tensor(Y), n_clusters=3)

    assert np.sum(torch.func.grad(compute_score)(torch.tensor(X)).numpy() * DIRECTION) == pytest.approx(
        estimate_derivative("CHI"), rel=1e-5
    )
    batched_scores = torch.func.vmap(compute_score)(torch.tensor(np.stack([X, X + DIRECTION])))
    assert batched_scores.tolist() == pytest.approx(
        [compute_score_or_none("CHI", X, Y), compute_score_or_none("CHI", X + DIRECTION, Y)]
    )


@needs_dynamo
def test_traced_and_constant_inputs_mix():
    expected, weights = compute_score_or_none("CHI", X, Y), np.ones(30)
    for labels in (Y, Y.tolist()):
        score = partial(xcm.calinski_harabasz_index, y_pred=labels, n_clusters=3, sample_weight=weights)
        assert torch.compile(score, fullgraph=True, backend="eager")(torch.tensor(X)).item() == pytest.approx(
            expected
        )
    score_labels = partial(xcm.calinski_harabasz_index, X, n_clusters=3)
    assert torch.vmap(score_labels)(torch.tensor(Y[None])).item() == pytest.approx(expected)
    assert float(jax.jit(score_labels)(Y)) == pytest.approx(expected, rel=1e-5)
    assert np.isnan(jax.jit(partial(xcm.calinski_harabasz_index, y_pred=Y + 2**32, n_clusters=3))(X))
    with pytest.raises(ValueError, match="Pass n_clusters"):
        jax.jit(partial(xcm.centroids, y_pred=Y))(X)


@pytest.mark.parametrize("name", ["CHI", "LDRI", "sd_scatter_index"])
def test_custom_vjps_support_second_derivatives(name):
    score = partial(call_metric, name, y_pred=Y[:14], sample_weight=1.0 + np.arange(14) % 3)
    leaf = torch.tensor(X[:14], requires_grad=True)
    assert torch.autograd.gradgradcheck(score, leaf, fast_mode=True)


@pytest.mark.parametrize("name", ["MSEI", "LDRI", "SI"])
def test_labels_may_change_before_the_backward_pass(name):
    leaf, labels = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    loss = call_metric(name, leaf, labels)
    labels.zero_()
    assert torch.autograd.grad(loss, leaf)[0].numpy() == pytest.approx(compute_gradient(name, X, Y))


@pytest.mark.parametrize("scale", [1e-20, 1e-25])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_tiny_float32_clusters_beside_ordinary_ones(torch_backend, scale, metric):
    data, labels = make_blobs(80, 20, 4)
    data = np.where(labels[:, None] < 2, scale * data, data).astype(np.float32)
    results = []
    for x in (data, data.astype(np.float64)):
        leaf = torch_backend.to_array(x).requires_grad_()
        (score := xcm.silhouette_index(leaf, labels, metric=metric)).backward()
        results.append((score, leaf.grad.double()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-9), (np.float32, 1e-5)])
@pytest.mark.parametrize("case", ["outlier", "near duplicates", "distant clusters"])
def test_silhouette_gradient_is_accurate_where_products_cancel(torch_backend, case, dtype, tolerance):
    data, labels = make_blobs(60, 16, 4)
    if case == "outlier":
        data[0] *= 1e13
    elif case == "near duplicates":
        data[:2] = 1e-13 * data[2:4]
    else:
        data[labels == 0] += 1e12
    data = data.astype(dtype)
    leaf = torch.tensor(data, dtype=torch.float64, requires_grad=True)
    distances = torch.cdist(leaf, leaf, compute_mode="donot_use_mm_for_euclid_dist")
    xcm.silhouette_index(distances, labels, metric="precomputed").backward()
    expected = leaf.grad.numpy()
    actual = compute_gradient("silhouette_index", data, labels, torch_backend.to_array)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


VMAP_METRICS = ["MSEI", "DBI", "LDRI", "scott_symons_index"]


@pytest.mark.parametrize(
    ("names", "is_compiled"),
    [
        *(([name], False) for name in VMAP_METRICS),
        pytest.param(
            VMAP_METRICS, True, marks=needs_dynamo
        ),  # one graph, so shared statistics are traced once
    ],
    ids=str,
)
def test_gradients_pass_through_vmap(names, is_compiled):
    batch, labels = torch.tensor(np.stack([X, X**2])), torch.tensor(Y)

    def compute_loss(data):
        if is_compiled:
            return sum(xcm.evaluate(data, labels, metrics=names, n_clusters=3).values())
        return call_metric(names[0], data, labels, n_clusters=3)

    def compute_total(batch):
        return torch.vmap(compute_loss)(batch).sum()

    expected = torch.stack([torch.func.grad(compute_loss)(data) for data in batch])
    torch.testing.assert_close(torch.func.grad(compute_total)(batch), expected)
    function = torch.compile(compute_total, fullgraph=True, backend="eager") if is_compiled else compute_total
    torch.testing.assert_close(torch.autograd.grad(function(batch.requires_grad_()), batch)[0], expected)


@pytest.mark.parametrize("name", ["MSEI", "DBI"])
def test_torch_func_grad_reads_constant_labels(name):
    labels = torch.tensor(Y)
    actual = torch.func.grad(lambda x: call_metric(name, x, labels))(torch.tensor(X))
    assert float((actual.numpy() * DIRECTION).sum()) == pytest.approx(estimate_derivative(name), rel=1e-5)


@needs_dynamo
@pytest.mark.parametrize("name", ["mean_squared_error_index", "log_det_ratio_index"])
def test_a_soft_loss_is_compiled_once_for_all_batch_sizes(name):
    graphs, function = [], getattr(xcm, name)
    torch.compiler.reset()
    loss = torch.compile(
        lambda x, soft_assignments: function(x, xcm.Soft(soft_assignments)),
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for row_count in (30, 27, 24):
        x, soft_assignments = (
            torch.tensor(X[:row_count]),
            torch.tensor(np.cos(X[:row_count] @ DIRECTION[:4].T)).softmax(1),
        )
        torch.testing.assert_close(loss(x, soft_assignments), function(x, xcm.Soft(soft_assignments)))
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["CHI", "LDRI", "SI"])
def test_a_loss_releases_its_input_after_backward(name):
    X, labels = map(torch.tensor, make_blobs())
    features = X.requires_grad_() * 1
    storage_ref, loss = weakref.ref(features.untyped_storage()), call_metric(name, features, labels)
    del features
    loss.backward(retain_graph=True)
    first_gradient = X.grad.clone()
    loss.backward()
    gc.collect()
    assert storage_ref() is None and torch.equal(X.grad, 2 * first_gradient)


def test_checkpointing_releases_the_input_of_a_centroid_loss():
    (X, labels), storage_refs = map(torch.tensor, make_blobs()), []

    def compute_loss(X):
        features = X * 1
        storage_refs.append(weakref.ref(features.untyped_storage()))
        return xcm.calinski_harabasz_index(features, labels)

    score = checkpoint(compute_loss, X.requires_grad_(), use_reentrant=False)
    gc.collect()
    assert storage_refs[0]() is None
    torch.testing.assert_close(torch.autograd.grad(score, X), torch.autograd.grad(compute_loss(X), X))


@pytest.mark.parametrize("name", ["SI", "DHI"])
def test_pairwise_losses_reject_higher_order_and_batched_gradients(name):
    data, labels = make_blobs(30)
    X, score = torch.tensor(data, requires_grad=True), lambda X: call_metric(name, X, labels)
    (gradient,) = torch.autograd.grad(score(X), X, create_graph=True)
    torch.testing.assert_close(gradient, *torch.autograd.grad(score(X), X))
    for differentiate in (
        lambda: (score(X) + gradient.square().sum()).backward(),
        lambda: torch.autograd.functional.vhp(score, X, X),
        lambda: torch.autograd.grad(score(X), X, X.new_ones(2), is_grads_batched=True),
        lambda: jax.grad(lambda x: (jax.grad(score)(x) ** 2).sum())(jax.numpy.asarray(data)),
        lambda: jax.jacrev(score)(jax.numpy.asarray(data)),
    ):
        with pytest.raises(NotImplementedError, match="first derivatives"):
            differentiate()


@pytest.mark.parametrize("metrics", [["SI", "DHI"], ["DHI", "SI"]])
def test_pairwise_losses_share_their_backward_sweep(metrics):
    X, labels = map(torch.tensor, make_blobs(30))
    with mock.patch.object(
        pairwise_gradient, "_compute_grad_rows", wraps=pairwise_gradient._compute_grad_rows
    ) as sweep:
        sum(xcm.evaluate(X.requires_grad_(), labels, metrics=metrics).values()).backward()
    assert sweep.call_count == 1


@needs_dynamo
@pytest.mark.parametrize("name", ["SI", "CHI"])
def test_a_compiled_step_that_calls_backward(name):
    X, labels = map(torch.tensor, make_blobs(30))
    function, gradients = getattr(xcm, xcm.METRICS[name].name), []

    def run_step(X):
        function(2 * X, labels).backward()

    torch.compiler.reset()
    for step_function in (run_step, torch.compile(run_step, backend="eager")):
        step_function(leaf := X.clone().requires_grad_())
        gradients.append(leaf.grad)
    torch.testing.assert_close(*gradients)
