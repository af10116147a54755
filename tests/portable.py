"""A pytest plugin, `-p tests.portable`, that runs any suite without kernels."""

import pytest

import xp_cluster_metrics as xcm


@pytest.fixture(autouse=True)
def disable_kernels():
    with xcm.config(kernels="portable"):
        yield
