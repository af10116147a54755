"""The order in which a call validates its requests and computes their scores."""

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.entry_points import update_and_compute


@pytest.mark.filterwarnings("error::xp_cluster_metrics.UndefinedMetricWarning")
@pytest.mark.parametrize("entry_point", ["evaluate", "class", "accumulator", "compare"])
@pytest.mark.parametrize(
    ("invalid_metric", "row_count", "weight", "message"),
    [
        ("tau_index", 40_000, 1, "rows"),
        ("g_plus_index", 60, 1000, "rows"),
        ("c_index", 60, 0.5, "whole|fraction"),
        ("DBCVI", 60, 0.5, "whole|fraction"),
        ("ARS", 60, 0.37, "whole|fraction"),
    ],
)
def test_every_request_is_validated_before_any_score_is_computed(
    entry_point, invalid_metric, row_count, weight, message
):
    """CHI is undefined for constant features, so computing it first would raise UndefinedMetricError."""
    features = np.zeros((row_count, 1))
    labels = np.arange(row_count) % 2
    metrics = ["CHI", invalid_metric]
    weight_options = {"sample_weight": None if weight == 1 else np.full(row_count, weight)}
    options = {"metrics": metrics, "force_finite": False}
    with pytest.raises(ValueError, match=message) as caught:
        if entry_point == "evaluate":
            xcm.evaluate(features, labels, labels, **options, **weight_options)
        elif entry_point == "class":
            xcm.ClusteringMetric(labels, labels, features, False, **weight_options).get_metrics_by_list_names(
                metrics
            )
        elif entry_point == "accumulator":
            update_and_compute(
                xcm.Accumulator(keep_rows=True, **options), features, labels, labels, **weight_options
            )
        else:
            xcm.compare(features, [labels], y_true=labels, **options, **weight_options)
    assert not isinstance(caught.value, xcm.UndefinedMetricError)
