"""The size limit of a dense `contingency_matrix`."""

import sys

import pytest

import xp_cluster_metrics as xcm
from tests.support.child_processes import run_script
from tests.support.helpers import corrupt_labels, make_blobs, measure_peak_mib

X, Y_PRED = make_blobs(60, 3, 4, separation=3)
Y_TRUE = corrupt_labels(Y_PRED)


def test_oversized_dense_table_raises_before_allocating(backend):
    """Allocating 1e14 entries would fail with an error other than the expected ValueError."""

    def assert_raises():
        with pytest.raises(ValueError, match="sparse=True"):
            xcm.contingency_matrix(
                backend.to_array(Y_TRUE), backend.to_array(Y_PRED), n_clusters=10**7, n_classes=10**7
            )

    assert measure_peak_mib(assert_raises) < 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_dense_table_just_over_the_limit_raises_before_allocating():
    run_script("""
import resource, numpy as np, xp_cluster_metrics as xcm
resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
y = np.arange(50_000)
for names in (["n_clusters"], ["n_classes"], ["n_clusters", "n_classes"]):
    options = dict.fromkeys(names, 50_000)
    y_true, y_pred = (y % 2 if name in names else y for name in ("n_classes", "n_clusters"))
    assert xcm.contingency_matrix(y_true, y_pred, sparse=True, **options).shape == (50_000, 50_000)
    try:
        xcm.contingency_matrix(y_true, y_pred, **options)
    except ValueError as error:
        assert "sparse=True" in str(error)
    else:
        raise AssertionError(f"No ValueError for {options}.")
""")
