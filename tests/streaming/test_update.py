"""The accuracy of incremental moment updates, for batches of mixed precision and extreme scales."""

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.accumulators import copy_via_merge
from tests.support.helpers import make_blobs, to_floats

X, Y_PRED = make_blobs(96, 3, 8)


@pytest.mark.parametrize("options", [{}, {"n_clusters": 900}, {"noise_label": 1}], ids=str)
def test_incremental_float32_updates(options):
    """Clusters appear late and drift, and row 0 is an outlier. A batch with NaN must be a no-op."""
    features, labels = make_blobs(600, 3, 6)
    labels[:200] %= 3
    features = (features + 1e3 + np.linspace(0, 20, 600)[:, None]).astype(np.float32)
    features[0] += 1e5
    metrics = ["CHI", "sd_scatter_index"]
    accumulator = xcm.Accumulator(metrics, **options)
    with xcm.config(kernels="numba"):
        for row_indices in np.split(np.arange(600), 6):
            accumulator.update(features[row_indices], labels[row_indices])
            with pytest.raises(ValueError, match="NaN"):
                accumulator.update(
                    np.where(labels[row_indices, None] == 0, np.nan, features[row_indices]),
                    labels[row_indices] * 2,
                )
    expected = xcm.evaluate(features.astype(np.float64), labels, metrics=metrics, **options)
    assert accumulator.compute() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("kernels", ["numba", "portable"])
@pytest.mark.parametrize(
    ("first_value", "weight"), [(0.0, None), (1e-280, None), (1e8, 1e-20), (1e12, 1e-30)]
)
def test_float32_batch_after_a_first_row_of_extreme_scale_or_weight(kernels, first_value, weight):
    features, accumulator = X.astype(np.float32), xcm.Accumulator("SSEI")
    first_row = np.full((1, 3), first_value)
    weights = np.append(weight or 1.0, np.ones(len(X)))
    with xcm.config(kernels=kernels):
        accumulator.update(torch.tensor(first_row), [0], sample_weight=weight and [weight])
        accumulator.update(torch.tensor(features), Y_PRED)
    expected = xcm.evaluate(
        np.vstack([first_row, features]), np.append(0, Y_PRED), metrics="SSEI", sample_weight=weights
    )
    assert to_floats(accumulator.compute()) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("kernels", ["portable", "numba"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_drifting_stream_that_starts_with_outliers(kernels, dtype):
    features, labels = make_blobs(40_000, 3, 4)
    features += np.linspace(0, 1e3, 40_000)[:, None]
    features[:4] = 1e7
    metrics = ["MSEI", "CHI", "sd_scatter_index"]
    features = features.astype(dtype)
    accumulator = xcm.Accumulator(metrics, n_clusters=4)
    with xcm.config(kernels=kernels):
        for i, row_indices in enumerate(np.split(np.arange(40_000), 100)):
            accumulator.update(features[row_indices], labels[row_indices])
            if i == 50:
                with pytest.raises(ValueError, match="NaN"):
                    accumulator.update(features[row_indices] * np.nan, labels[row_indices])
                accumulator = copy_via_merge(accumulator)
    assert accumulator.compute() == pytest.approx(xcm.evaluate(features, labels, metrics=metrics), rel=1e-10)


@pytest.mark.parametrize("is_float32_first", [True, False])
def test_singularity_threshold_uses_the_lowest_precision_of_any_batch(is_float32_first):
    features = np.c_[X, X @ [0.3, 0.7, 1.1]] + 1e3
    batches = [(features[:45].astype(np.float32), Y_PRED[:45]), (features[45:], Y_PRED[45:])]
    accumulator = xcm.Accumulator("LDRI", force_finite=False)
    for batch in batches if is_float32_first else batches[::-1]:
        accumulator.update(*batch)
    with pytest.raises(xcm.UndefinedMetricError):
        accumulator.compute()
