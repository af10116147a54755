"""`batch_dims` scores each batch item separately or pools all of them, also with `ignore_index`."""

import pickle
import warnings
from functools import cache

import jax
import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.accumulators import copy_via_merge, copy_via_pickle, copy_via_state_dict
from tests.support.device_cost import Cost
from tests.support.helpers import (
    corrupt_labels,
    list_metric_names,
    list_sync_free_metric_names,
    list_variants,
    make_blobs,
    to_floats,
)
from xp_cluster_metrics.backends.arrays import get_library, to_host
from xp_cluster_metrics.torchmetrics import ClusteringScore

COPY_FUNCTIONS = [copy_via_state_dict, copy_via_pickle, copy_via_merge]
STATIC_SIZES = {"n_clusters": 6, "n_classes": 4}
SYNC_FREE_METRICS = list_sync_free_metric_names()


def make_image_batch(dtype="float64"):
    """Return X, y_pred, y_true and weights for five images of 4 by 10 pixels.

    Item 0 is regular, item 1 lacks a cluster, item 2 has one cluster, item 3 is far from the origin, and
    item 4 has zero total weight.
    """
    X, y_pred = (np.stack(x) for x in zip(*(make_blobs(40, 2, 4, seed) for seed in range(5)), strict=True))
    y_pred[1][y_pred[1] == 2], y_pred[2] = 5, 1
    X[3] += 1e3
    y_true = np.stack([corrupt_labels(y) for y in y_pred])
    weights = np.tile(1.0 + np.arange(40) % 3, (5, 1))
    weights[:, 0] = weights[4] = 0
    X[weights == 0] = np.nan
    return X.astype(dtype).reshape(5, 4, 10, 2), *(x.reshape(5, 4, 10) for x in (y_pred, y_true, weights))


def evaluate_each_item(X, y_pred, y_true, weights, **options):
    def evaluate_item(i):
        flat_inputs = X[i].reshape(-1, X.shape[-1]), y_pred[i].ravel(), y_true[i].ravel()
        if weights is not None and not weights[i].any():
            return dict.fromkeys(options["metrics"], np.nan)
        return xcm.evaluate(
            *flat_inputs, sample_weight=None if weights is None else weights[i].ravel(), **options
        )

    item_scores = [evaluate_item(i) for i in range(len(y_pred))]
    return {key: [x[key] for x in item_scores] for key in item_scores[0]}


def assert_scores_close(actual, expected, tolerance=1e-9):
    for key, values in expected.items():
        assert to_host(actual[key]).tolist() == pytest.approx(
            values, rel=tolerance, abs=tolerance / 10, nan_ok=True
        ), key


@cache
def compute_expected_scores(family, dtype, **options):
    return evaluate_each_item(
        *make_image_batch(dtype),
        metrics=list_metric_names(family),
        finite_value=-7,
        **STATIC_SIZES,
        **options,
    )


@pytest.mark.parametrize("family", ["centroid", "external"])
def test_batched_scores_match_separate_calls(backend, family):
    dtype = "float64" if backend.has_float64 else "float32"
    ignore_options = {"ignore_index": 1} if family == "external" else {}
    *inputs, weights = map(backend.to_array, make_image_batch(dtype))
    metrics = [name for name in list_metric_names(family) if name in SYNC_FREE_METRICS]
    actual = xcm.evaluate(
        *inputs,
        metrics=metrics,
        sample_weight=weights,
        batch_dims=1,
        finite_value=-7,
        noise_label=3,
        **STATIC_SIZES,
        **ignore_options,
    )
    assert {get_library(x) for x in actual.values()} == {get_library(inputs[0])}
    expected = compute_expected_scores(family, dtype, noise_label=3, **ignore_options)
    assert_scores_close(
        actual, {key: expected[key] for key in metrics}, 1e-9 if backend.has_float64 else 2e-4
    )


@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor])
@pytest.mark.parametrize("working_memory", [None, 2**15, 2**10])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_scores_are_independent_of_working_memory(to_array, working_memory, dtype):
    *inputs, weights = make_image_batch(dtype)
    for family in ("centroid", "external", "pairwise")[: 2 + (working_memory is None)]:
        options = {"metrics": list_metric_names(family), "finite_value": -7, "batch_dims": 1, **STATIC_SIZES}
        with xcm.config(working_memory=working_memory):
            actual = xcm.evaluate(*map(to_array, inputs), sample_weight=to_array(weights), **options)
            actual |= xcm.evaluate(
                *map(to_array, inputs),
                sample_weight=to_array(weights),
                **options
                | {"metrics": [x for x in list_metric_names(family) if x in SYNC_FREE_METRICS] or "SI"},
            )
        assert_scores_close(
            actual, compute_expected_scores(family, dtype), 1e-9 if dtype == "float64" else 1e-5
        )


@pytest.mark.parametrize(
    ("name", "options"),
    [x for x in list_variants("centroid", "external") if x[0] != "cluster_usage"],
    ids=str,
)
def test_every_variant_with_string_labels(name, options):
    X, y_pred, y_true, _ = (x[[0, 1, 3]] for x in make_image_batch())
    X = np.nan_to_num(X)
    y_pred = np.array(list("uvwxyz"))[y_pred]
    options = {"metrics": {name: options}, "finite_value": -7}
    assert_scores_close(
        xcm.evaluate(X, y_pred.tolist(), y_true, batch_dims=1, **options),
        evaluate_each_item(X, y_pred, y_true, None, **options),
    )


def test_batch_items_of_very_different_scales():
    X, y_pred, y_true, _ = (x[[0, 0, 0]] for x in make_image_batch())
    X = np.nan_to_num(X) * np.array([1e-200, 1, 1e200])[:, None, None, None]
    options = {"metrics": ["CHI", "DRI", "BRI", "DBI"]}
    assert_scores_close(
        xcm.evaluate(X, y_pred, batch_dims=1, **options),
        evaluate_each_item(X, y_pred, y_true, None, **options),
    )


def test_ill_conditioned_and_singular_items_in_one_batch():
    X, y_pred = (np.stack([x] * 2) for x in make_blobs(90, 3, 3))
    X[0, :, 2], X[1, :, 2] = X[0, :, 0] + 1e-5 * X[0, :, 2], 1
    options = {"metrics": ["DRI", "scott_symons_index"], "finite_value": 0}
    assert_scores_close(
        xcm.evaluate(X, y_pred, batch_dims=1, **options),
        evaluate_each_item(X, y_pred, y_pred, None, **options),
    )


@pytest.mark.parametrize("name", SYNC_FREE_METRICS)
def test_launch_count_is_independent_of_batch_size_and_sync_free(name):
    def count_launches(batch_size):
        X = torch.empty(batch_size, 64, 4, device="meta")
        y = torch.empty(batch_size, 64, dtype=torch.int64, device="meta")
        ignore_options = {"ignore_index": 255} if name in list_metric_names("external") else {}
        options = {"batch_dims": 1, "noise_label": -1, **STATIC_SIZES, **ignore_options}
        with Cost() as cost:
            scores = xcm.evaluate(X, y, y, metrics=name, **options)[name]
        assert scores.shape == (batch_size,) and not cost.syncs
        return len(cost.launches)

    assert count_launches(32) == count_launches(2)


@pytest.mark.parametrize("name", ["MSEI", "LDRI", "DBI", "wemmert_gancarski_index", "SI"])
def test_gradients(torch_backend, name):
    X, y_pred, _, weights = make_image_batch()
    options = {"metrics": name, "finite_value": 0, "n_clusters": 6}
    leaf = torch_backend.to_array(X).requires_grad_()
    xcm.evaluate(leaf, y_pred, sample_weight=weights, batch_dims=1, **options)[name].nansum().backward()
    for i in range(4):
        item_leaf = torch_backend.to_array(X[i].reshape(-1, 2)).requires_grad_()
        xcm.evaluate(item_leaf, y_pred[i].ravel(), sample_weight=weights[i].ravel(), **options)[
            name
        ].backward()
        torch.testing.assert_close(leaf.grad[i].reshape(-1, 2), item_leaf.grad)
    assert not leaf.grad[4].any()


def test_only_the_invalid_item_is_nan_under_tracing():
    X, y_pred, y_true, _ = (x[:4] for x in make_image_batch())
    X = np.nan_to_num(X)
    options = {"metrics": ["CHI", "XBI", "NMI"], "finite_value": -7, **STATIC_SIZES}
    expected = evaluate_each_item(X, y_pred, y_true, None, **options)
    X[0, 1, 1], y_pred[1, 0, 0] = np.inf, 6
    expected = {
        key: [values[0] if key == "NMI" else np.nan, np.nan, *values[2:]] for key, values in expected.items()
    }

    def compute_scores(*inputs):
        return xcm.evaluate(*inputs, batch_dims=1, **options)

    assert_scores_close(jax.jit(compute_scores)(X, y_pred, y_true), expected, 2e-4)
    if torch.__version__ >= "2.13":
        assert_scores_close(
            torch.compile(compute_scores, fullgraph=True, backend="eager")(
                *map(torch.tensor, (X, y_pred, y_true))
            ),
            expected,
        )


@pytest.mark.parametrize("static_sizes", [{}, STATIC_SIZES])
def test_large_label_batches(backend, static_sizes):
    if backend.name in ("torch", "strict-no-float64", "jax", "cupy"):
        pytest.skip("another backend covers the same counting code")
    y_pred = np.random.default_rng(0).integers(6, size=(4, 2**14 + 1))
    y_true = np.stack([corrupt_labels(y, seed=i) for i, y in enumerate(y_pred)])
    y_true[:, ::5] = y_true[2] = 255
    options = {"metrics": ["ARI", "mBO"], "ignore_index": 255, "noise_label": 2, **static_sizes}
    actual = xcm.evaluate(None, backend.to_array(y_pred), backend.to_array(y_true), batch_dims=1, **options)
    assert_scores_close(actual, evaluate_each_item(y_pred[..., None], y_pred, y_true, None, **options))


def test_one_warning_per_call():
    X, y_pred = np.nan_to_num(make_image_batch()[0]), np.zeros((5, 4, 10), int)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        xcm.evaluate(X, y_pred, metrics=["CHI", "DBI", "DBCV"], batch_dims=1)
        xcm.calinski_harabasz_index(X, y_pred, batch_dims=2)
    assert [(x.category, x.filename) for x in caught] == [(xcm.UndefinedMetricWarning, __file__)] * 2
    with pytest.raises(xcm.UndefinedMetricError, match="one cluster"):
        xcm.calinski_harabasz_index(X, y_pred, batch_dims=1, force_finite=False)


def test_shapes():
    X, y_pred, y_true, _ = make_image_batch()
    X = np.nan_to_num(X)
    assert xcm.cluster_perplexity(y_pred, batch_dims=2).shape == (5, 4)
    assert xcm.rand_score(y_true[:0], y_pred[:0], batch_dims=1).shape == (0,)
    assert np.isnan(xcm.rand_score(y_true[:, :0], y_pred[:, :0], batch_dims=1)).all()
    flat_inputs = X.reshape(-1, 2), y_pred.ravel(), y_true.ravel()
    assert xcm.evaluate(X, y_pred, y_true, metrics=["SI", "ARI"], batch_dims=0) == xcm.evaluate(
        *flat_inputs, metrics=["SI", "ARI"], batch_dims=0
    )
    assert xcm.centroids(X, y_pred, batch_dims=0) == pytest.approx(xcm.centroids(*flat_inputs[:2]))
    assert (
        xcm.ClusteringMetric(y_true, y_pred, batch_dims=1).ARS()
        == xcm.adjusted_rand_score(y_true, y_pred, batch_dims=1).tolist()
    )
    tables = np.stack(
        [
            xcm.contingency_matrix(t, p, batch_dims=0, **STATIC_SIZES)
            for t, p in zip(y_true, y_pred, strict=True)
        ]
    )
    tables[1] = 0
    for name in ("ARI", "NMI", "ACC"):
        expected = np.where(
            np.arange(5) == 1, np.nan, xcm.evaluate(None, y_pred, y_true, metrics=name, batch_dims=1)[name]
        )
        assert_scores_close(xcm.evaluate(metrics=name, contingency=tables, batch_dims=1), {name: expected})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: xcm.rand_score(y, y), r"^(?!.*argmax).*batch_dims=1"),
        (lambda X, y: xcm.rand_score(y[:, 0, 0], X[:, 0, 0]), "argmax.*Soft"),
        (lambda X, y: xcm.mean_squared_error_index(X, y), "batch_dims"),
        (lambda X, y: xcm.mean_squared_error_index(X[:, :2], y, batch_dims=1), "X has shape"),
        (lambda X, y: xcm.rand_score(y.mT, y, batch_dims=1), "y_true has shape"),
        (lambda X, y: xcm.rand_score(y, y, batch_dims=3), "no axis of rows"),
        (lambda X, y: xcm.rand_score(y, y, batch_dims=-1), "batch_dims must"),
        (lambda X, y: xcm.rand_score(y, y, batch_dims=1, n_classes=2), "ignore_index"),
        (lambda X, y: xcm.mean_squared_error_index(X, y, batch_dims=1), "NaN"),
        (lambda X, y: xcm.centroids(X, y, batch_dims=1), "batch_dims=0"),
        (lambda X, y: xcm.cluster_perplexity(y, batch_dims=0, ignore_index=0), "noise_label"),
        (lambda X, y: xcm.rand_score(y, y, batch_dims=0, ignore_index="void"), "ignore_index='void'"),
        (lambda X, y: xcm.rand_score(y, y, batch_dims=0, ignore_index=[0, 1]), "one label"),
        (lambda X, y: xcm.cluster_usage(y, batch_dims=0), "n_clusters"),
        (lambda X, y: xcm.Accumulator("cluster_usage"), "n_clusters"),
        (lambda X, y: xcm.Accumulator("CHI", ignore_index=0).update(X, y), "y_true is None"),
    ],
)
def test_errors_name_the_remedy(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*make_image_batch()[:2])


@pytest.mark.parametrize("static_sizes", [{"n_clusters": 6}, STATIC_SIZES])
def test_ignore_index_drops_rows_before_their_range_is_checked(backend, static_sizes):
    y_pred = make_blobs()[1]
    y_true, is_ignored = corrupt_labels(y_pred), np.arange(90) % 4 == 0
    options = {"metrics": list_metric_names("external"), **static_sizes}
    labelings = (
        backend.to_array(np.where(is_ignored, -100, y_pred)),
        backend.to_array(np.where(is_ignored, 255, y_true)),
    )
    expected = xcm.evaluate(None, y_pred[~is_ignored], y_true[~is_ignored], **options)
    assert to_floats(xcm.evaluate(None, *labelings, ignore_index=255, **options)) == pytest.approx(
        expected, rel=1e-4
    )
    assert np.isnan(
        to_host(xcm.adjusted_rand_score(labelings[1] * 0, labelings[0], ignore_index=0, **static_sizes))
    )


@pytest.mark.parametrize("static_sizes", [{}, STATIC_SIZES])
@pytest.mark.parametrize("batch_dims", [0, 1])
def test_accumulator_averages_or_pools_batch_items(backend, static_sizes, batch_dims):
    *inputs, weights = make_image_batch("float32")
    inputs[2][0] = 1
    options = {"metrics": ["MSEI", "ARI", "mBO"], "batch_dims": batch_dims, "ignore_index": 1, **static_sizes}
    expected = {
        key: np.nanmean(x) for key, x in xcm.evaluate(*inputs, sample_weight=weights, **options).items()
    }
    accumulator = xcm.Accumulator(**options)
    accumulator.update(*(backend.to_array(x[:1]) for x in inputs), sample_weight=weights[:1])
    for restored in [copy(accumulator) for copy in COPY_FUNCTIONS]:
        restored.update(*(backend.to_array(x[1:]) for x in inputs), sample_weight=weights[1:])
        assert to_floats(restored.compute()) == pytest.approx(expected, rel=1e-4)


def test_background_option_in_an_accumulator():
    y_pred = make_blobs()[1]
    y_true = np.array(["sky", "cat", "dog"])[corrupt_labels(y_pred)]
    accumulator = xcm.Accumulator(["mBO", "mIoU"], background="sky")
    for row_indices in np.array_split(np.argsort(y_true)[::-1], 4):
        accumulator.update(None, y_pred[row_indices], y_true[row_indices])
    assert accumulator.compute() == pytest.approx(
        xcm.evaluate(None, y_pred, y_true, metrics=["mBO", "mIoU"], background="sky")
    )
    with pytest.raises(ValueError, match="background"):
        xcm.Accumulator("mBO", batch_dims=1).merge(xcm.Accumulator("mBO", batch_dims=1, background=0))
    with pytest.warns(xcm.UndefinedMetricWarning, match="background"):
        assert np.isnan(xcm.mean_best_overlap([0, 0], [0, 1], background=0))


def test_torchmetrics_averages_over_the_batch():
    _, y_pred, y_true, _ = map(torch.tensor, make_image_batch())
    metric = ClusteringScore("ARI", batch_dims=1, ignore_index=0)
    expected = xcm.adjusted_rand_score(y_true, y_pred, batch_dims=1, ignore_index=0)
    for batch_slice in (slice(2), slice(2, 5)):
        torch.testing.assert_close(
            metric(y_pred=y_pred[batch_slice], y_true=y_true[batch_slice]), expected[batch_slice].nanmean()
        )
    torch.testing.assert_close(metric.compute(), expected.nanmean())


@pytest.mark.parametrize("static_sizes", [{}, STATIC_SIZES])
@pytest.mark.parametrize("internal_metrics", [[], ["MSEI"], ["SI"], ["MSEI", "SI"]], ids=str)
@pytest.mark.parametrize("noise_label", [None, 1])
def test_accumulator_whose_first_batch_is_all_ignored(backend, static_sizes, internal_metrics, noise_label):
    X, y_pred = make_blobs(40)
    X, y_true = X.astype("float32"), corrupt_labels(y_pred)
    y_true[:20] = 255
    options = {
        "metrics": ["ARI", "mBO", *internal_metrics],
        "ignore_index": 255,
        "noise_label": noise_label,
        **static_sizes,
    }
    accumulator = xcm.Accumulator(keep_rows=True, **options)
    for end in (20, 40):
        accumulator.update(*(backend.to_array(x[end - 20 : end]) for x in (X, y_pred, y_true)))
        expected = xcm.evaluate(X[:end], y_pred[:end], y_true[:end], **options)
        for restored in [accumulator] + [copy(accumulator) for copy in COPY_FUNCTIONS]:
            assert to_floats(restored.compute()) == pytest.approx(expected, rel=1e-4, nan_ok=True)


def test_batch_means_merge_despite_different_seeds_and_option_types():
    X, y_pred = (x[None] for x in make_blobs())
    first, second = (
        xcm.Accumulator(["SI", "mBO"], batch_dims=1, sample_size=20, random_state=seed, background=label)
        for seed, label in [(np.random.default_rng(0), np.int64(0)), (1, 0)]
    )
    first.update(X, y_pred, y_pred)
    assert second.merge(pickle.loads(pickle.dumps(first))).compute() == first.compute()


def test_error_for_batched_logits_names_the_remedy():
    X, y, *_ = make_image_batch()
    for call in (
        lambda: xcm.rand_score(y, X, batch_dims=1),
        lambda: xcm.rand_score(X, y, batch_dims=0),
        lambda: xcm.mean_squared_error_index(X, X, batch_dims=1),
    ):
        with pytest.raises(ValueError, match=r"argmax.*Soft"):
            call()
    with pytest.raises(ValueError, match="last axis, of clusters"):
        xcm.mutual_info_score(y, xcm.Soft(np.moveaxis(X, -1, 1)), batch_dims=1)


@pytest.mark.parametrize("name", ["mBO", "mIoU"])
def test_background_must_be_a_scalar(name):
    y = make_blobs()[1]
    with pytest.raises(TypeError, match="background must be one label"):
        xcm.Accumulator(name, background=[0, 1])
    scores = (xcm.evaluate(None, y, corrupt_labels(y), metrics=name, background=x) for x in (np.array(1), 1))
    assert next(scores) == next(scores)


@pytest.mark.parametrize(
    "drop_options", [{"ignore_index": 40}, {"noise_label": -1}, {"noise_label": 2}], ids=str
)
@pytest.mark.parametrize("static_sizes", [{}, {"n_clusters": 8, "n_classes": 41}], ids=list)
def test_dropped_labels_in_a_large_pooled_input(backend, drop_options, static_sizes):
    y_pred = np.random.default_rng(0).integers(6, size=2**16 + 3)
    y_true = corrupt_labels(y_pred)
    y_true[::5] = 40
    # y_pred is out of range only in the rows that are dropped.
    y_pred[::5] = {40: 99, -1: -1, 2: 2}[next(iter(drop_options.values()))]
    options = {"metrics": ["ARI", "AMI", "mBO", "ACC"], **static_sizes}
    expected = xcm.evaluate(
        None,
        *(x[(y_true != 40) & (y_pred != drop_options.get("noise_label"))] for x in (y_pred, y_true)),
        **options,
    )
    labels = backend.to_array(y_pred), backend.to_array(y_true)
    accumulator = xcm.Accumulator(**options, **drop_options)
    accumulator.update(None, *labels)
    for actual in (xcm.evaluate(None, *labels, **options, **drop_options), accumulator.compute()):
        assert to_floats(actual) == pytest.approx(expected, rel=1e-9 if backend.has_float64 else 1e-4)


@pytest.mark.parametrize("dtype", ["int64", "int16", "uint8"])
@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor, lambda x: x.astype(x.dtype.newbyteorder())])
@pytest.mark.parametrize(
    "drop_options", [{}, {"ignore_index": 0}, {"ignore_index": 120, "noise_label": 1}], ids=str
)
@pytest.mark.parametrize("rare_label", [None, 7, 100, -3])
def test_large_masks_with_a_rare_label_that_strided_sampling_misses(
    dtype, to_array, drop_options, rare_label
):
    y_pred = np.random.default_rng(0).integers(6, size=(4, 2**14 + 1))
    y_true = np.stack([corrupt_labels(y, seed=i) for i, y in enumerate(y_pred)])
    y_true[:, ::5] = y_true[2] = drop_options.get("ignore_index", 0)
    y_true[1, 1] = 1
    y_pred[1, 1] = y_true[3, 1] = rare_label or 0
    y_pred, y_true = y_pred.astype(dtype), y_true.astype(dtype)
    options = {
        "metrics": {"ARI": {}, "mBO": {"background": 2}, "ACC": {}},
        "finite_value": -7,
        **drop_options,
    }
    actual = xcm.evaluate(None, to_array(y_pred), to_array(y_true), batch_dims=1, **options)
    assert_scores_close(actual, evaluate_each_item(y_pred[..., None], y_pred, y_true, None, **options))
    if rare_label:
        with pytest.raises(ValueError, match="outside"):
            xcm.evaluate(None, to_array(y_pred), to_array(y_true), batch_dims=1, n_clusters=6, **options)


def test_per_query_scores_of_an_empty_batch_have_a_row_axis():
    X, labels = np.zeros((0, 5, 2)), np.zeros((0, 5), int)
    assert xcm.precision_at_k(X, labels, batch_dims=1, average=None).shape == (0, 5)
