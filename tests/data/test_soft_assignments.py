"""Soft assignments match their definition: each cluster has a weighted copy of each row."""

import dask.array as da
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from scipy.special import softmax

import xp_cluster_metrics as xcm
from tests.support.device_cost import Cost, measure_saved_bytes
from tests.support.helpers import (
    call_metric,
    corrupt_labels,
    get_plan,
    list_metric_names,
    make_blobs,
    to_floats,
)

SOFT_METRICS = [
    name
    for name in list_metric_names()
    if not any(get_plan(name).get_traits(x) for x in ("needs_rows", "needs_integer_counts"))
]
SYNC_FREE_METRICS = [name for name in SOFT_METRICS if not get_plan(name).syncs]
X, Y_PRED = make_blobs(60, 2, 3)
Y_TRUE = corrupt_labels(Y_PRED)
LOGITS = np.random.default_rng(0).normal(size=(60, 3)) + 2 * np.eye(3)[Y_PRED]
ASSIGNMENTS = softmax(LOGITS, axis=1)


def compute_expected_scores(features, assignments, y_true=Y_TRUE, sample_weight=1, **options):
    n_clusters = assignments.shape[1]
    weights = (assignments.T * sample_weight).T.ravel()
    repeated_inputs = (
        features.repeat(n_clusters, 0),
        np.tile(np.arange(n_clusters), len(assignments)),
        y_true.repeat(n_clusters),
    )
    return xcm.evaluate(
        *repeated_inputs, sample_weight=weights, **{"n_clusters": n_clusters, "finite_value": -7} | options
    )


def approx_scores(expected, tolerance=1e-9):
    return pytest.approx(expected, rel=tolerance, abs=tolerance / 100, nan_ok=True)


@pytest.mark.parametrize("drops_labels", [False, True])
def test_scores_match_the_definition(backend, drops_labels):
    (features, rounded_features), (assignments, rounded_assignments) = (
        backend.cast(x, "float64" if backend.has_float64 else "float32") for x in (X + 50, ASSIGNMENTS)
    )
    options = (
        {"sample_weight": np.arange(60) % 4 / 2, "noise_label": 1, "ignore_index": 2} if drops_labels else {}
    )
    for metrics in (SYNC_FREE_METRICS, SOFT_METRICS):
        actual = xcm.evaluate(
            features, xcm.Soft(assignments), backend.to_array(Y_TRUE), metrics=metrics, n_classes=3, **options
        )
        assert to_floats(actual) == approx_scores(
            compute_expected_scores(rounded_features, rounded_assignments, metrics=metrics, **options),
            1e-9 if backend.has_float64 else 1e-4,
        )


@pytest.mark.parametrize(
    "kind", ["one-hot far apart", "constant clusters", "nearly hard", "far groups", "huge"]
)
@pytest.mark.parametrize("working_memory", [None, 2**12])
def test_ill_conditioned_inputs(backend, kind, working_memory):
    if not backend.has_float64 or (backend.avoids_sync and kind == "far groups"):
        pytest.skip("the documented accuracy is lower for this backend and input")
    one_hot = np.eye(4)[Y_PRED]
    metrics = [x for x in SYNC_FREE_METRICS if x in list_metric_names("centroid") and x != "ksq_detw_index"]
    features, assignments = {
        "one-hot far apart": (X + 1e6 * np.eye(3, 2)[Y_PRED], one_hot),
        "constant clusters": (np.array([[0.1, 7], [0.3, 1e3], [5, 2]])[Y_PRED], one_hot),
        "nearly hard": (X + 1e5 * np.eye(3, 2)[Y_PRED], softmax(30 * one_hot, axis=1)),
        "far groups": (
            X + 1e6 * (Y_PRED == 0)[:, None],
            np.where(Y_PRED[:, None] == 0, one_hot, np.c_[0 * Y_PRED, ASSIGNMENTS]),
        ),
        "huge": (X * 1e150, ASSIGNMENTS),
    }[kind]
    with xcm.config(working_memory=working_memory):
        actual = xcm.evaluate(
            backend.to_array(features),
            xcm.Soft(backend.to_array(assignments)),
            metrics=metrics,
            finite_value=-7,
        )
    assert to_floats(actual) == approx_scores(
        compute_expected_scores(features, assignments, metrics=metrics), 1e-8
    )


def test_soft_classes(backend):
    class_probabilities = softmax(LOGITS[:, :2] ** 2, axis=1)
    metrics = ["NMI", "ACC", "mBO"]
    for y_pred, assignments in (
        (xcm.Soft(backend.to_array(ASSIGNMENTS)), ASSIGNMENTS),
        (backend.to_array(Y_PRED), np.eye(3)[Y_PRED]),
    ):
        actual = xcm.evaluate(None, y_pred, xcm.Soft(backend.to_array(class_probabilities)), metrics=metrics)
        assert to_floats(actual) == approx_scores(
            xcm.evaluate(contingency=class_probabilities.T @ assignments, metrics=metrics),
            1e-9 if backend.has_float64 else 1e-4,
        )


@pytest.mark.parametrize("static_sizes", [{}, {"n_clusters": 3, "n_classes": 3}])
def test_accumulator_and_batch_dims(backend, static_sizes):
    tolerance = 1e-9 if backend.has_float64 else 2e-4
    metrics = SYNC_FREE_METRICS if static_sizes else [x for x in SYNC_FREE_METRICS if x != "cluster_usage"]
    accumulator = xcm.Accumulator(metrics, **static_sizes)
    for row_indices in np.split(np.arange(60), [2, 25]):
        accumulator.update(
            backend.to_array(X[row_indices]),
            xcm.Soft(backend.to_array(ASSIGNMENTS[row_indices])),
            backend.to_array(Y_TRUE[row_indices]),
        )
    assert to_floats(accumulator.compute()) == approx_scores(
        compute_expected_scores(X, ASSIGNMENTS, metrics=metrics), tolerance
    )
    features, assignments, y_true = (
        backend.to_array(x.reshape(2, 30, *x.shape[1:])) for x in (X, ASSIGNMENTS, Y_TRUE)
    )
    actual = xcm.evaluate(
        features, xcm.Soft(assignments), y_true, metrics=SYNC_FREE_METRICS, batch_dims=1, **static_sizes
    )
    for i, row_indices in enumerate(np.split(np.arange(60), 2)):
        assert to_floats({key: x[i] for key, x in actual.items()}) == approx_scores(
            compute_expected_scores(
                X[row_indices], ASSIGNMENTS[row_indices], Y_TRUE[row_indices], metrics=SYNC_FREE_METRICS
            ),
            tolerance,
        )


@pytest.mark.parametrize("name", [x for x in SYNC_FREE_METRICS if x != "cluster_usage"])
def test_gradients(torch_backend, name):
    def compute_score(features, assignments):
        return xcm.evaluate(features, xcm.Soft(assignments), Y_TRUE, metrics=name, finite_value=0)[name]

    leaves = [torch_backend.to_array(x).requires_grad_() for x in (X, LOGITS)]
    directions = (X[::-1], LOGITS[::-1])
    compute_score(leaves[0], leaves[1].softmax(1)).backward()
    directional_derivative = sum(
        0 if x.grad is None else np.sum(x.grad.cpu().numpy() * direction)
        for x, direction in zip(leaves, directions, strict=True)
    )
    perturbed_scores = [
        compute_score(X + step * directions[0], softmax(LOGITS + step * directions[1], axis=1))
        for step in (1e-6, -1e-6)
    ]
    assert directional_derivative == pytest.approx(
        (perturbed_scores[0] - perturbed_scores[1]) / 2e-6, rel=1e-5, abs=1e-7
    )
    for sharpness in (1e4, 740, 400):  # assignments underflow to 0 or almost to 0, and one cluster is empty
        assignments = torch_backend.to_array(softmax(sharpness * np.eye(4)[Y_PRED], axis=1)).requires_grad_()
        compute_score(leaves[0], assignments).backward()
        assert assignments.grad.isfinite().all() and (
            leaves[0].grad is None or leaves[0].grad.isfinite().all()
        )


def test_gradients_with_constant_features_and_through_a_contingency_table():
    assignments = torch.tensor(ASSIGNMENTS, requires_grad=True)
    assert torch.autograd.grad(xcm.mean_squared_error_index(X, xcm.Soft(assignments)), assignments)[0].any()
    scores = (
        xcm.mutual_info_score(xcm.Soft(assignments), xcm.Soft(assignments)),
        xcm.mutual_info_score(contingency=assignments.T @ assignments),
    )
    torch.testing.assert_close(*(torch.autograd.grad(x, assignments) for x in scores))


def test_gradients_under_jit_and_compile():
    metrics = ["MSEI", "LDRI", "XBI", "NMI"]

    def compute_loss(features, assignments, y_true):
        return sum(
            xcm.evaluate(features, xcm.Soft(assignments), y_true, metrics=metrics, n_classes=3).values()
        )

    leaves = [torch.tensor(x, requires_grad=True) for x in (X, ASSIGNMENTS)]
    expected_gradients = torch.autograd.grad(compute_loss(*leaves, Y_TRUE), leaves)
    for actual, expected in zip(
        jax.jit(jax.grad(compute_loss, (0, 1)))(X, ASSIGNMENTS, Y_TRUE), expected_gradients, strict=True
    ):
        assert np.asarray(actual) == pytest.approx(expected.numpy(), rel=1e-3, abs=1e-3)
    if torch.__version__ >= "2.13":
        compiled = torch.compile(compute_loss, fullgraph=True, backend="eager")
        torch.testing.assert_close(
            torch.autograd.grad(compiled(*leaves, torch.tensor(Y_TRUE)), leaves), expected_gradients
        )


@pytest.mark.parametrize("name", ["MSEI", "CHI", "XBI", "LDRI"])
def test_forward_pass_is_sync_free_and_saves_no_3d_tensor(name):
    features, assignments = (
        torch.empty(4096, column_count, device="meta", requires_grad=True) for column_count in (128, 256)
    )
    with Cost() as cost:
        saved_bytes = measure_saved_bytes(lambda: xcm.evaluate(features, xcm.Soft(assignments), metrics=name))
    assert not cost.syncs and saved_bytes < 4096 * 128 * 256


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_row_sums_with_rounding_error_are_accepted(dtype):
    assignments = (4 * torch.randn(50, 3000, generator=torch.Generator().manual_seed(0))).to(dtype).softmax(1)
    assert 1 < xcm.cluster_perplexity(xcm.Soft(assignments)) < 3000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xcm.mean_squared_error_index(X, xcm.Soft(LOGITS)), "softmax"),
        (lambda: xcm.mutual_info_score(xcm.Soft(ASSIGNMENTS * 1.001), Y_PRED), "sum to 1"),
        (lambda: xcm.cluster_perplexity(xcm.Soft(ASSIGNMENTS * np.nan)), "sum to 1"),
        (lambda: xcm.cluster_perplexity(xcm.Soft(ASSIGNMENTS[0])), r"\(rows, clusters\)"),
        (lambda: xcm.cluster_perplexity(xcm.Soft(ASSIGNMENTS[None])), "batch_dims"),
        (lambda: xcm.cluster_perplexity(xcm.Soft(ASSIGNMENTS), n_clusters=4), "3 columns"),
        (lambda: xcm.mean_squared_error_index(X[1:], xcm.Soft(ASSIGNMENTS)), "60 entries for 59"),
        (lambda: xcm.mean_squared_error_index(X * np.inf, xcm.Soft(ASSIGNMENTS)), "NaN or infinity"),
        (lambda: xcm.Accumulator("ARI").update(None, xcm.Soft(ASSIGNMENTS), Y_PRED), "argmax"),
        (lambda: xcm.pair_confusion_matrix(Y_PRED, xcm.Soft(ASSIGNMENTS)), "argmax"),
        (lambda: xcm.silhouette_samples(X, xcm.Soft(ASSIGNMENTS)), "argmax"),
        *(
            (lambda x=x: xcm.evaluate(X, xcm.Soft(ASSIGNMENTS), Y_PRED, metrics=x), "argmax")
            for x in ("DBI", "SI", "ARI", "AMI")
        ),
    ],
)
def test_invalid_inputs_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_array_results_and_supported_input_types():
    assert xcm.centroids(X.tolist(), xcm.Soft(ASSIGNMENTS.tolist())) == pytest.approx(
        ASSIGNMENTS.T @ X / ASSIGNMENTS.sum(0)[:, None]
    )
    assert xcm.contingency_matrix(Y_TRUE, xcm.Soft(ASSIGNMENTS)) == pytest.approx(
        np.eye(3)[Y_TRUE].T @ ASSIGNMENTS
    )
    expected = compute_expected_scores(X, ASSIGNMENTS, metrics=["CHI", "DRI"])
    for features in (scipy.sparse.csr_array(X), pd.DataFrame(X), da.from_array(X, chunks=25)):
        assert xcm.evaluate(
            features, xcm.Soft(pd.DataFrame(ASSIGNMENTS)), metrics=["CHI", "DRI"]
        ) == approx_scores(expected)
    assert xcm.compare(X, [xcm.Soft(ASSIGNMENTS), Y_PRED], metrics="CHI").scores["CHI"][0] == pytest.approx(
        expected["CHI"]
    )


@pytest.mark.parametrize("gap", [1, 1e3])
def test_float32_gradients_and_second_derivatives(gap):
    features, results_by_dtype = (X + gap * np.eye(3, 2)[Y_PRED]).astype(np.float32), []
    assignments = softmax(LOGITS * gap**0.5, axis=1).astype(np.float32)
    for dtype in (torch.float32, torch.float64):
        leaves = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in (features, assignments)]
        loss = xcm.calinski_harabasz_index(leaves[0], xcm.Soft(leaves[1]))
        gradients = torch.autograd.grad(loss, leaves, create_graph=True)
        results_by_dtype.append([loss, *gradients, *torch.autograd.grad(gradients[0].square().sum(), leaves)])
    for actual, expected in zip(*results_by_dtype, strict=True):
        assert (actual - expected).abs().max() <= 2e-5 * expected.abs().max()


def test_batch_items_with_one_row_are_pooled():
    features = X[:, None]
    assignments = xcm.Soft(ASSIGNMENTS[:, None])
    y_true = Y_TRUE[:, None]
    for metric, pooled, flat in [
        (xcm.mutual_info_score, (y_true, assignments), (Y_TRUE, xcm.Soft(ASSIGNMENTS))),
        (xcm.mutual_info_score, (assignments, y_true), (xcm.Soft(ASSIGNMENTS), Y_TRUE)),
        (xcm.mutual_info_score, (xcm.Soft(ASSIGNMENTS), y_true), (xcm.Soft(ASSIGNMENTS), Y_TRUE)),
        (xcm.mean_squared_error_index, (features.tolist(), y_true), (X, Y_TRUE)),
        (xcm.mean_squared_error_index, (X.tolist(), y_true), (X, Y_TRUE)),
    ]:
        assert metric(*pooled, batch_dims=0) == metric(*flat)


@pytest.mark.parametrize("working_memory", [None, 2**8])
def test_noise_label_and_ignore_index_may_drop_every_row(backend, working_memory):
    # The four batch items are: all noise, each row noise or ignored, all ignored, and no row dropped.
    y_true, y_pred = [[1, 2], [0, 1], [0, 0], [1, 2]], [[0, 0], [1, 0], [1, 2], [1, 2]]
    class_probabilities, assignments = (
        backend.to_array(np.eye(3, dtype="float32")[x]) for x in (y_true, y_pred)
    )
    options = {"metrics": "NMI", "ignore_index": 0, "noise_label": 0, "finite_value": -7}
    with xcm.config(working_memory=working_memory):
        batched_scores = xcm.evaluate(
            None, xcm.Soft(assignments), xcm.Soft(class_probabilities), batch_dims=1, **options
        )["NMI"]
    for i, (expected_batched, expected_unbatched) in enumerate(
        [(np.nan, -7), (np.nan, -7), (np.nan, np.nan), (1, 1)]
    ):
        assert float(batched_scores[i]) == pytest.approx(expected_batched, nan_ok=True)
        scores = xcm.evaluate(
            None, xcm.Soft(assignments[i, ...]), xcm.Soft(class_probabilities[i, ...]), **options
        )
        assert float(scores["NMI"]) == pytest.approx(expected_unbatched, nan_ok=True)


@pytest.mark.parametrize("name", ["NMI", "mBO", "homogeneity_score"])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_empty_table_is_nan_with_zero_gradient(name, batch_size):
    tables = torch.zeros(batch_size, 2, 3, requires_grad=True)
    scores = xcm.evaluate(
        metrics=[name, "ACC"][:batch_size], contingency=tables, batch_dims=1, force_finite=False
    )
    scores[name].nansum().backward()
    assert scores[name].isnan().all() and not tables.grad.any()


def test_score_matched_on_the_host_does_not_require_grad():
    assert not xcm.clustering_accuracy(
        Y_TRUE, xcm.Soft(torch.tensor(ASSIGNMENTS, requires_grad=True))
    ).requires_grad


@pytest.mark.parametrize("name", [name for name in SYNC_FREE_METRICS if "X" in xcm.METRICS[name].inputs])
def test_no_3d_tensor_is_saved_for_backward(name):
    row_count, n_clusters, n_features = 4096, 128, 64
    X, assignments = (
        torch.empty(row_count, column_count, device="meta", requires_grad=True)
        for column_count in (n_features, n_clusters)
    )
    assert (
        measure_saved_bytes(lambda: call_metric(name, X, xcm.Soft(assignments)))
        < 4 * row_count * n_clusters * n_features
    )
