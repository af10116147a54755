"""The accuracy of cluster moments for float32 features."""

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.helpers import compute_score_or_none, make_blobs


@pytest.mark.parametrize("offset", [1e3, 1e5, 5e5, 9e5])
def test_float32_sum_of_squares_is_accurate_at_an_offset(offset):
    features, labels = make_blobs(20_000, 1, 2)
    features = (features + offset).astype(np.float32)
    expected = sum(features[labels == k].astype(float).var() * 10_000 for k in range(2))
    with xcm.config(kernels="portable"):
        assert compute_score_or_none("SSEI", features, labels) == pytest.approx(expected, rel=1e-6)
