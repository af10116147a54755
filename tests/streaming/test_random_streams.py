"""Random sequences of updates, merges and copies give the scores of a single call, for each label type."""

import numpy as np
import pandas as pd
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.reference import compute_reference
from tests.support.accumulators import COPY_FUNCTIONS
from tests.support.helpers import corrupt_labels, make_blobs, to_floats
from xp_cluster_metrics.backends.arrays import to_host
from xp_cluster_metrics.torchmetrics import ClusteringScore

ANY_WEIGHT_METRICS = ["SSEI", "CHI", "LDRI", "sd_scatter_index", "NMIS", "ACC", "PuS", "cluster_perplexity"]
INTEGER_WEIGHT_METRICS = ["ARS", "AMIS"]
ROW_METRICS = ["SI", "DBI"]
INTEGER_DTYPES = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]


def to_random_integer_dtype(labels, rng):
    valid_dtypes = [
        dtype
        for dtype in INTEGER_DTYPES
        if all(np.iinfo(dtype).min <= x <= np.iinfo(dtype).max for x in labels)
    ]
    return np.array(labels, valid_dtypes[rng.integers(len(valid_dtypes))])


def to_random_string_container(labels, rng):
    return [labels, np.array(labels, str), pd.Series(labels, dtype=object)][rng.integers(3)]


def to_random_categorical(labels, rng):
    """The categories are the labels of this batch plus an unused one, in random order."""
    values = pd.Categorical(labels, categories=rng.permutation([*sorted(set(labels)), "unused"]))
    return pd.Series(values) if rng.random() < 0.5 else values


def make_dtype_converter(dtype):
    return lambda labels, _: np.array(labels, dtype)


# Each value is (cluster labels, noise label, function that converts the labels of a batch).
CODE_LABEL_KINDS = {
    "codes": ([0, 1, 2, 3], -1, make_dtype_converter(np.int64)),
    "bytes": ([0, 1, 2, 3], 255, make_dtype_converter(np.uint8)),
    "codes of mixed dtypes": ([0, 1, 2, 4], 255, to_random_integer_dtype),
    "codes as floats": ([0, 1, 2, 3], -1, make_dtype_converter(np.float32)),
}
LABEL_KINDS = CODE_LABEL_KINDS | {
    "negative": ([-9, -4, -2, 3], -5, make_dtype_converter(np.int64)),
    "gapped": ([7, 1000, 10**6, 2**62 + 1], 2**62, make_dtype_converter(np.int64)),
    "uint64": ([2**60, 2**60 + 1, 2**63 + 1, 2**64 - 1], 2**63 + 2, make_dtype_converter(np.uint64)),
    "mixed dtypes": ([3, 200, 2**60, 2**60 + 1], 2**60 + 2, to_random_integer_dtype),
    "bool": ([False, True], None, make_dtype_converter(bool)),
    "integer-valued floats": ([-3.0, 0.0, 2.0, 1e18], 7.0, make_dtype_converter(np.float64)),
    "strings": (["b", "10", "2", "a long name"], "noise", to_random_string_container),
    "categoricals": (["b", "10", "2", "a long name"], "noise", to_random_categorical),
}


def split_into_random_batches(codes, rng):
    """Return row indices per batch. Some have 0 or 1 rows, and most are sorted by code and lack labels."""
    sort_keys = rng.permutation(codes.max() + 1)[codes] + rng.choice([1.2, 1.2, 100]) * rng.random(len(codes))
    split_indices = rng.integers(len(codes), size=rng.integers(2, 6))
    return np.split(np.argsort(sort_keys), np.sort([*split_indices, split_indices[0] + rng.integers(2)]))


def check_random_stream(
    label_kind, has_static_sizes, seed, to_array=np.asarray, to_label_array=lambda x: x, tolerance=1e-9
):
    rng = np.random.default_rng([list(LABEL_KINDS).index(label_kind), has_static_sizes, seed])
    labels, noise_label, convert = LABEL_KINDS[label_kind]
    label_by_code, noise_code = [*labels, noise_label], len(labels)
    X, y_pred = make_blobs(64, 2, len(labels), seed=seed)
    X = X.astype(np.float32).astype(np.float64)
    y_true = corrupt_labels(y_pred, len(labels), seed)

    batches = split_into_random_batches([y_pred, y_true][rng.integers(2)], rng)
    options, keep_rows = {}, bool(rng.integers(2))
    if noise_label is not None and rng.random() < 0.7:
        options["noise_label"], is_noise = noise_label, rng.random(64) < 0.2
        y_pred = np.where(is_noise, noise_code, y_pred)
        y_true = np.where(is_noise, noise_code, y_true) if rng.random() < 0.7 else y_true
    if has_static_sizes:
        option_names = [["n_clusters"], ["n_classes"], *[["n_clusters", "n_classes"]] * 2][seed % 4]
        options |= {name: int(max(labels) + rng.choice([1, 1, 2, 40])) for name in option_names}
    weighting = rng.choice(["none", "integer", "fractional"])
    weights = rng.integers(4, size=64) if weighting == "integer" else rng.integers(24, size=64) / 8
    metrics = (
        ANY_WEIGHT_METRICS + INTEGER_WEIGHT_METRICS * (weighting != "fractional") + ROW_METRICS * keep_rows
    )

    accumulators = [xcm.Accumulator(metrics, keep_rows=keep_rows, **options) for _ in range(3)]
    for row_indices in batches:
        target_index = rng.integers(len(accumulators))
        is_weighted = weighting != "none" and rng.random() < 0.8
        weights[row_indices] = weights[row_indices] if is_weighted else 1
        labelings = [
            to_label_array(convert([label_by_code[i] for i in y[row_indices]], rng)) for y in (y_pred, y_true)
        ]
        batch_weights = to_array(weights[row_indices]) if is_weighted else None
        accumulators[target_index].update(to_array(X[row_indices]), *labelings, sample_weight=batch_weights)
        if rng.random() < 0.6:
            accumulators[target_index] = COPY_FUNCTIONS[rng.integers(len(COPY_FUNCTIONS))](
                accumulators[target_index]
            )
        if len(accumulators) > 1 and rng.random() < 0.25:
            other = accumulators.pop(rng.integers(len(accumulators)))
            accumulators[0].merge(other)
    for other in accumulators[1:]:
        accumulators[0].merge(other)

    is_scored = y_pred != noise_code
    expected = xcm.evaluate(
        X[is_scored], y_pred[is_scored], y_true[is_scored], metrics=metrics, sample_weight=weights[is_scored]
    )
    expected = pytest.approx(expected, rel=tolerance, abs=tolerance)
    assert to_floats(accumulators[0].compute()) == expected, (label_kind, seed, options, weighting)
    assert to_floats(COPY_FUNCTIONS[seed % len(COPY_FUNCTIONS)](accumulators[0]).compute()) == expected, (
        label_kind,
        seed,
        options,
    )


@pytest.mark.parametrize("label_kind", LABEL_KINDS)
def test_inferred_label_counts(label_kind):
    for seed in range(24):
        check_random_stream(label_kind, False, seed)


@pytest.mark.parametrize("label_kind", [*CODE_LABEL_KINDS, "bool"])
def test_static_label_counts(label_kind):
    for seed in range(32):
        check_random_stream(label_kind, True, seed)


@pytest.mark.parametrize("has_static_sizes", [False, True])
def test_random_streams_on_every_backend(backend, has_static_sizes):
    for seed, label_kind in enumerate(["bytes", "codes", "codes"], start=1):
        check_random_stream(
            label_kind,
            has_static_sizes,
            seed,
            backend.to_array,
            backend.to_array,
            1e-9 if backend.has_float64 else 1e-4,
        )


@pytest.mark.parametrize("label_kind", ["uint64", "categoricals"])
def test_host_labels_with_features_on_every_backend(backend, label_kind):
    check_random_stream(
        label_kind, False, 0, backend.to_array, tolerance=1e-9 if backend.has_float64 else 1e-4
    )


@pytest.mark.parametrize("noise_label", [-1, 2, 255])
@pytest.mark.parametrize("static_sizes", [{"n_classes": 5}, {"n_classes": 5, "n_clusters": 5}])
def test_batch_with_noise_rows_and_a_missing_class(backend, static_sizes, noise_label):
    batches = [
        np.array(x)
        for x in ([0, 1, 2, 3, 4], [0, 1, 3, 4, 4, noise_label], [noise_label, 0, 1, 2, 3], [noise_label, 4])
    ]
    accumulator = xcm.Accumulator(["ARS", "NMIS", "ACC"], noise_label=noise_label, **static_sizes)
    for labels in batches:
        accumulator.update(y_pred=backend.to_array(labels), y_true=backend.to_array(labels))
    assert to_floats(accumulator.compute()) == pytest.approx({"ARS": 1, "NMIS": 1, "ACC": 1}, abs=1e-6)


def test_torchmetrics_score_with_noise_rows():
    y_pred_batches = np.array([[0, 1, 2, 2], [255, 1, 2, 1], [0, 2, 255, 0]])
    y_true_batches = np.array([[0, 1, 2, 1], [255, 1, 2, 2], [0, 2, 255, 0]])
    metric = ClusteringScore("ARS", n_clusters=3, n_classes=3, noise_label=255)
    for y_pred, y_true in zip(y_pred_batches, y_true_batches, strict=True):
        metric(y_pred=torch.tensor(y_pred), y_true=torch.tensor(y_true))
    expected = compute_reference(
        "adjusted_rand_score", y_true_batches[y_pred_batches != 255], y_pred_batches[y_pred_batches != 255]
    )
    assert float(metric.compute()) == pytest.approx(expected)


@pytest.mark.parametrize("copy_accumulator", COPY_FUNCTIONS)
def test_int64_and_uint64_labels_stay_distinct(copy_accumulator):
    X, codes = make_blobs(60, 2, 6)
    labels = [-1, 2**62, 2**62 + 1, 2**63 + 1, 2**63 + 2, 2**64 - 1]  # the first and last have the same bits
    metrics = {"SI": "silhouette_index", "CHI": "calinski_harabasz_index"}
    accumulator = xcm.Accumulator([*metrics, "cluster_perplexity"], keep_rows=True)
    for row_mask, dtype in ((codes < 2, np.int64), (codes >= 2, np.uint64)):
        accumulator.update(X[row_mask], np.array([labels[i] for i in codes[row_mask]], dtype))
    expected = {key: compute_reference(name, X, codes) for key, name in metrics.items()} | {
        "cluster_perplexity": 6
    }
    assert accumulator.compute() == pytest.approx(expected, rel=1e-9)
    assert copy_accumulator(accumulator).compute() == pytest.approx(expected, rel=1e-9)


def test_uint64_labels_match_between_torch_and_numpy(torch_backend):
    X, codes = make_blobs(40, 2, 3)
    labels = np.array([5, 2**63 + 1, 2**63 + 2], np.uint64)[codes]
    accumulator = xcm.Accumulator(["SSEI", "SI"], keep_rows=True)
    accumulator.update(torch_backend.to_array(X[:20]), torch_backend.to_array(labels[:20]))
    accumulator.update(torch_backend.to_array(X[20:]), labels[20:])
    actual = [float(to_host(score)) for score in accumulator.compute().values()]
    assert actual == pytest.approx(
        [compute_reference(x, X, codes) for x in ("sum_squared_error_index", "silhouette_index")]
    )
