"""Validation of device inputs: labels that can't be read, label counts as arrays, and float8 features."""

import array_api_strict as strict
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.device_cost import use_portable_device_path
from tests.support.helpers import corrupt_labels, make_blobs, to_floats


@pytest.mark.parametrize("dtype", [torch.int64, torch.int16, torch.uint8])
@pytest.mark.parametrize("noise_label", [None, 2, 100])
@use_portable_device_path()
def test_many_labels_are_counted_and_validated_without_a_sync(dtype, noise_label):
    y_pred = np.random.default_rng(0).integers(5, size=2**16 + 64)
    y_true = corrupt_labels(y_pred)
    if noise_label is not None:
        y_pred[::9] = noise_label
    options = {"metrics": ["ARS", "NMIS"], "noise_label": noise_label, "n_clusters": 6, "n_classes": 3}
    expected = xcm.evaluate(None, y_pred, y_true, **options)
    labelings = [torch.tensor(x).to(dtype) for x in (y_pred, y_true)]
    assert to_floats(xcm.evaluate(None, *labelings, **options)) == pytest.approx(expected, rel=1e-12)
    accumulator = xcm.Accumulator(**options)
    accumulator.update(None, *labelings)
    assert to_floats(accumulator.compute()) == pytest.approx(expected, rel=1e-12)
    for labeling_index, invalid_label in ((0, 6), (1, 3), (0, 99)):
        invalid_labelings = [x.clone() for x in labelings]
        invalid_labelings[0][1] = 0  # row 1 must not be noise
        invalid_labelings[labeling_index][1] = invalid_label
        assert xcm.evaluate(None, *invalid_labelings, **options)["ARS"].isnan()


@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor, jnp.asarray, strict.asarray])
def test_label_counts_may_be_scalar_arrays(to_array):
    X, labels = make_blobs()
    label_counts = {"n_clusters": to_array(5), "n_classes": to_array(4)}
    expected = xcm.evaluate(X, labels, labels, metrics=["CHI", "ARS"])
    assert xcm.evaluate(X, labels, labels, metrics=list(expected), **label_counts) == expected
    assert xcm.centroids(X, labels, n_clusters=to_array(5)).shape == (5, 3)
    assert xcm.contingency_matrix(labels, labels, **label_counts).shape == (4, 5)
    assert xcm.Accumulator("CHI", n_clusters=to_array(5)).n_clusters == 5
    for invalid_count in (5.0, [5], 0, True):
        with pytest.raises(ValueError, match="positive integer"):
            xcm.calinski_harabasz_index(X, labels, n_clusters=to_array(invalid_count))


def test_float8_error_suggests_bfloat16():
    with pytest.raises(TypeError, match=r"float8.*bfloat16"):
        xcm.calinski_harabasz_index(torch.ones(4, 2).to(torch.float8_e4m3fn), [0, 0, 1, 1])
