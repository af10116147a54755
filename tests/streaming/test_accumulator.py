"""`Accumulator` gives the scores of a single call for any split into batches, on every backend."""

import io
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.accumulators import copy_via_state_dict, make_accumulator
from tests.support.helpers import corrupt_labels, list_metric_names, make_blobs, measure_peak_mib, to_floats
from xp_cluster_metrics.backends.arrays import get_library

X, Y_PRED = make_blobs(240, 2, 6, separation=3)
X, Y_TRUE, WEIGHTS = X + 1e3, corrupt_labels(Y_PRED), np.arange(240) % 3
ROW_METRICS = [
    "davies_bouldin_index",
    "pbm_index",
    "wemmert_gancarski_index",
    "s_dbw_index",
    *list_metric_names("pairwise"),
]
MERGEABLE_METRICS = [
    name for name in list_metric_names("centroid", "pairwise", "external") if name not in ROW_METRICS
]
SELECTED_METRICS = ["MSEI", "DRI", "ARS"]
# Two batches are empty, and clusters first appear in late batches.
BATCHES = np.split(np.argsort(-Y_PRED, stable=True), [0, 1, 4, 50, 50, 130, 133])


def add_batches(accumulator, batches=BATCHES, to_array=np.asarray, labels=Y_PRED, features=X):
    for row_indices in batches:
        accumulator.update(
            to_array(features[row_indices]), to_array(labels[row_indices]), to_array(Y_TRUE[row_indices])
        )
    return accumulator


@pytest.mark.parametrize("static_sizes", [{}, {"n_clusters": 8, "n_classes": 4}, {"n_clusters": 60}])
def test_merged_batches_match_a_single_call(backend, static_sizes):
    features = X if backend.has_float64 else (X - 1e3).astype(np.float32)
    metrics = [
        name for name in list_metric_names("centroid", "pairwise", "external") if name != "cluster_usage"
    ]
    accumulators = [
        xcm.Accumulator(metrics, keep_rows=True, noise_label=2, finite_value=0, **static_sizes)
        for _ in range(3)
    ]
    for i, row_indices in enumerate(BATCHES):
        accumulators[1 + i % 2].update(
            *(backend.to_array(x[row_indices]) for x in (features, Y_PRED, Y_TRUE)),
            sample_weight=backend.to_array(WEIGHTS[row_indices]),
        )
    actual = accumulators[0].merge(accumulators[1]).merge(accumulators[2]).compute()
    expected = xcm.evaluate(
        features, Y_PRED, Y_TRUE, metrics=metrics, noise_label=2, finite_value=0, sample_weight=WEIGHTS
    )
    assert to_floats(actual) == pytest.approx(expected, rel=1e-9 if backend.has_float64 else 1e-3)
    assert {get_library(score) for score in actual.values()} == {get_library(backend.to_array(Y_PRED))}


@pytest.mark.parametrize("name", ROW_METRICS)
def test_metrics_that_need_rows_require_keep_rows(name):
    with pytest.raises(ValueError, match=f"^{name} .*keep_rows=True"):
        xcm.Accumulator(["CHI", name])


def test_string_labels_are_aligned_across_batches():
    string_labels = np.array(list("fbdace"))[Y_PRED]
    assert add_batches(xcm.Accumulator(SELECTED_METRICS), labels=string_labels).compute() == pytest.approx(
        xcm.evaluate(X, string_labels, Y_TRUE, metrics=SELECTED_METRICS)
    )


@pytest.mark.parametrize("power", [-700, 700])
def test_extreme_scales_with_a_batch_of_zeros(power):
    features = (X - 1e3) * (Y_PRED != 5)[:, None] * 2.0 ** Y_PRED[:, None]
    actual = add_batches(xcm.Accumulator(["CHI", "DRI"]), features=np.ldexp(features, power)).compute()
    assert actual == pytest.approx(xcm.evaluate(features, Y_PRED, metrics=["CHI", "DRI"]))


def test_contingency_table_too_large_to_be_dense():
    row_indices = np.random.default_rng(0).permutation(60_000)
    accumulator = xcm.Accumulator(["ARS", "NMIS"], n_classes=30_000)
    for batch in np.split(row_indices, 30):
        accumulator.update(y_true=batch // 2, y_pred=batch // 3)
    accumulator = pickle.loads(pickle.dumps(accumulator))
    assert accumulator.compute() == pytest.approx(
        xcm.evaluate(y_true=row_indices // 2, y_pred=row_indices // 3, metrics=["ARS", "NMIS"])
    )


def test_the_state_does_not_grow_or_alias():
    first = add_batches(xcm.Accumulator(MERGEABLE_METRICS, n_clusters=6))
    second = xcm.Accumulator(MERGEABLE_METRICS, n_clusters=6)
    state_before = first.state_dict()
    pickled_byte_count = len(pickle.dumps(add_batches(second.merge(first))))
    add_batches(add_batches(second.merge(first)))
    assert first.state_dict() == state_before
    assert len(pickle.dumps(second)) == pytest.approx(pickled_byte_count, abs=8)
    second.reset()
    with pytest.raises(ValueError, match="no rows"):
        second.compute()


@pytest.mark.parametrize(
    "batch",
    [
        (X * np.nan, Y_PRED, Y_TRUE),
        (X[:, :1], Y_PRED, Y_TRUE),
        (X, Y_PRED.astype(str), Y_TRUE),
        (X, Y_PRED + 9, Y_TRUE + 9),
        (X, Y_PRED, None),
        (X, Y_PRED, Y_TRUE[1:]),
    ],
)
def test_rejected_batch_leaves_the_state_unchanged(batch):
    accumulator = add_batches(xcm.Accumulator([*SELECTED_METRICS, "SI"], n_classes=3, keep_rows=True))
    state_before = accumulator.state_dict()
    with pytest.raises((ValueError, TypeError)):
        accumulator.update(*batch)
    assert accumulator.state_dict() == state_before


@pytest.mark.parametrize("fault", ["label", "nan"])
def test_invalid_batch_raises_or_gives_nan_if_sync_free(backend, fault):
    metrics = ["MSEI", "DRI", *(["ARS", "ACC"] if fault == "label" else [])]
    accumulator = add_batches(xcm.Accumulator(metrics, n_clusters=6, n_classes=3), to_array=backend.to_array)
    invalid_batch = {"labels": Y_PRED + 1} if fault == "label" else {"features": X * np.nan}
    invalid_batch["to_array"] = backend.to_array
    if backend.avoids_sync:
        add_batches(add_batches(accumulator, **invalid_batch), to_array=backend.to_array)
        for instance in (accumulator, copy_via_state_dict(accumulator)):
            assert np.isnan(list(to_floats(instance.compute()).values())).all()
    else:
        with pytest.raises(ValueError):
            add_batches(accumulator, **invalid_batch)


@pytest.mark.parametrize("to_resumed_array", [np.asarray, torch.tensor])
def test_state_resumes_on_another_backend_after_torch_save(backend, to_resumed_array):
    metrics, file = [*SELECTED_METRICS, "SI"], io.BytesIO()
    features = (X - 1e3).astype(np.float32)
    torch.save(
        add_batches(
            xcm.Accumulator(metrics, keep_rows=True), BATCHES[:4], backend.to_array, features=features
        ).state_dict(),
        file,
    )
    accumulator = xcm.Accumulator(metrics, keep_rows=True)
    accumulator.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    with xcm.config(kernels="auto" if backend.kernels == "triton" else None):  # Triton rejects CPU tensors
        actual = add_batches(
            pickle.loads(pickle.dumps(accumulator)), BATCHES[4:], to_resumed_array, features=features
        ).compute()
    assert to_floats(actual) == pytest.approx(
        xcm.evaluate(features, Y_PRED, Y_TRUE, metrics=metrics), rel=1e-5
    )


@pytest.mark.parametrize(
    "change",
    [
        {"version": 99},
        {"n_clusters": 7},
        {"metrics": ["x"]},
        {"moments.counts": [1]},
        {"moments.labels": None},
        {"moments.unit": None},
        {"n_rows": 0},
        {"total_weight": np.nan},
    ],
)
def test_incompatible_state_is_rejected(change):
    accumulator = add_batches(xcm.Accumulator(SELECTED_METRICS))
    state_before = accumulator.state_dict()
    with pytest.raises(ValueError, match="state"):
        accumulator.load_state_dict({key: x for key, x in (state_before | change).items() if x is not None})
    assert accumulator.state_dict() == state_before


def test_merging_different_metrics_raises():
    with pytest.raises(ValueError, match="metrics="):
        xcm.Accumulator(SELECTED_METRICS).merge(xcm.Accumulator(["CHI"]))


def test_nan_features_in_an_all_noise_batch_are_ignored(backend):
    accumulator = xcm.Accumulator(SELECTED_METRICS, n_clusters=6, n_classes=3, noise_label=-1)
    add_batches(accumulator, to_array=backend.to_array, features=X * np.nan, labels=Y_PRED * 0 - 1)
    actual = to_floats(add_batches(accumulator, to_array=backend.to_array, features=X - 1e3).compute())
    assert actual == pytest.approx(xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=SELECTED_METRICS), rel=1e-4)


def test_state_created_in_inference_mode_can_be_updated_outside_it(torch_backend):
    accumulator = xcm.Accumulator(SELECTED_METRICS, n_clusters=6, n_classes=3)
    with torch.inference_mode():
        add_batches(accumulator, BATCHES[:4], torch_backend.to_array)
    actual = to_floats(add_batches(accumulator, BATCHES[4:], torch_backend.to_array).compute())
    assert actual == pytest.approx(xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=SELECTED_METRICS))


def test_dbcv_uses_its_default_noise_label():
    accumulator = add_batches(xcm.Accumulator(["DBCVI"], n_clusters=5, keep_rows=True), labels=Y_PRED - 1)
    assert accumulator.compute() == pytest.approx(xcm.evaluate(X, Y_PRED - 1, metrics=["DBCVI"]))


def test_final_jax_batch_does_not_round_the_stored_rows():
    features = np.r_[X[1:] + 1e7, np.float32(X[:1] + 1e7)]
    accumulator = xcm.Accumulator(["SI"], keep_rows=True)
    accumulator.update(features[:-1], Y_PRED[:-1])
    accumulator.update(jnp.asarray(features[-1:]), Y_PRED[-1:])
    assert float(accumulator.compute()["SI"]) == pytest.approx(
        xcm.silhouette_index(features, Y_PRED), rel=1e-6
    )


@pytest.mark.parametrize("to_array", [np.array, torch.tensor])
@pytest.mark.parametrize("static_sizes", [{}, {"n_clusters": 6, "n_classes": 3}])
def test_modifying_a_batch_after_update_does_not_change_the_state(to_array, static_sizes):
    metrics, batch = ["SI", "CHI", "ARS"], [to_array(x) for x in (X, Y_PRED, Y_TRUE)]
    accumulator = make_accumulator(metrics, *batch, keep_rows=True, **static_sizes)
    for array in batch:
        array[:50] = 0
    assert to_floats(accumulator.compute()) == pytest.approx(xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=metrics))


@pytest.mark.parametrize("name", ["MSEI", "cluster_perplexity"])
def test_update_memory_is_independent_of_the_known_label_count(name):
    def measure_update_peak(label_count):
        string_labels = [f"user {i}" for i in range(label_count)]
        accumulator = xcm.Accumulator([name])
        accumulator.update(np.zeros((label_count, 1)), y_pred=string_labels)
        batch = string_labels[:: label_count // 10]
        return measure_peak_mib(lambda: accumulator.update(np.ones((10, 1)), y_pred=batch))

    assert measure_update_peak(50_000) < measure_update_peak(100) + 0.05
