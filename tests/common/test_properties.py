"""Invariances, directions and bounds that every registered metric must have."""

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.helpers import (
    approx_score,
    assert_matches_reference,
    compute_score_or_none,
    corrupt_labels,
    list_metric_names,
    list_variants,
    make_blobs,
    select_first_input,
)

X, Y = make_blobs(120, 2, 3, separation=3)
Y_TRUE = corrupt_labels(Y)
SCALE_EXPONENTS = {
    "sum_squared": 2,
    "mean_squared": 2,
    "ball_hall": 2,
    "pbm": 2,
    "sd_separation": -1,
    "ksq_detw": 4,
}
LOG_SCALE_FACTORS = {"banfeld_raftery_index": 2 * len(X), "scott_symons_index": 4 * len(X)}


@pytest.mark.parametrize("name", list_metric_names())
def test_invariant_to_row_order_and_relabeling(name):
    first_input, order = select_first_input(name, X, Y_TRUE), np.random.default_rng(0).permutation(len(Y))
    renamed = np.array([8, 3, 5] if name == "cluster_usage" else [10**12, 3, -(10**15)])[Y]
    assert compute_score_or_none(name, first_input[order], renamed[order]) == approx_score(
        compute_score_or_none(name, first_input, Y), name, 1e-12
    )


@pytest.mark.parametrize("name", list_metric_names("centroid", "pairwise", "neighbour"))
@pytest.mark.parametrize("kernels", ["portable", "numba"])
def test_invariant_to_a_large_translation(name, kernels):
    for offset, dtype, tolerance in ((2.0**40, np.float64, 1e-9), (2.0**12, np.float32, 1e-5)):
        shifted = (X + offset).astype(dtype)
        options = {"metric": "euclidean"} if name == "knn_accuracy" else {}
        expected = compute_score_or_none(name, shifted.astype(np.float64) - offset, Y, **options)
        with xcm.config(kernels=kernels):
            assert compute_score_or_none(name, shifted, Y, **options) == approx_score(
                expected, name, tolerance
            )


@pytest.mark.filterwarnings("ignore:.*too (large|small) for a float")
@pytest.mark.parametrize("name", list_metric_names("centroid", "pairwise", "neighbour", "label_free"))
@pytest.mark.parametrize(
    ("exponent", "dtype"), [(-900, "f8"), (-200, "f8"), (480, "f8"), (1000, "f8"), (-110, "f4"), (110, "f4")]
)
def test_equivariant_to_extreme_scales(name, exponent, dtype):
    data = X.astype(dtype)
    with np.errstate(over="ignore"):
        expected = np.ldexp(
            compute_score_or_none(name, data, Y),
            exponent * SCALE_EXPONENTS.get(name.removesuffix("_index").removesuffix("_error"), 0),
        )
    expected += LOG_SCALE_FACTORS.get(name, 0) * exponent * np.log(2)
    assert compute_score_or_none(name, np.ldexp(data, exponent), Y) == approx_score(
        expected, name, 1e-9 if dtype == "f8" else 1e-5
    )


@pytest.mark.parametrize("name", list_metric_names("centroid", "pairwise", "neighbour", "external"))
def test_direction_and_bounds(name):
    metric, shuffled = xcm.METRICS[name], np.random.default_rng(0).permutation(Y)
    first_input = select_first_input(name, X, Y_TRUE)
    true_label_score, baseline_score = (
        compute_score_or_none(name, first_input, Y),
        compute_score_or_none(
            name, first_input, Y * 0 if name in ("cluster_perplexity", "cluster_usage") else shuffled
        ),
    )
    assert all(metric.bounds[0] <= score <= metric.bounds[1] for score in (true_label_score, baseline_score))
    assert metric.better in (None, "higher" if true_label_score > baseline_score else "lower")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kernels", ["portable", "numba"])
def test_random_shapes_in_small_chunks(seed, kernels):
    """Clusters may span several tiles or share one, and include singletons and duplicate rows."""
    rng = np.random.default_rng(seed)
    cluster_sizes = rng.choice([1, 2, 3, 9, 30], size=rng.integers(3, 7))
    labels = rng.permutation(np.repeat(np.arange(len(cluster_sizes) + 1), [*cluster_sizes, 25]))
    n_features = [1, 2, 5, 9, 20, 3][seed]
    data = (
        rng.normal(size=(len(labels), n_features))
        + 3 * rng.normal(size=(len(cluster_sizes) + 1, n_features))[labels]
    )
    data[:4] = data[4:8]
    with xcm.config(kernels=kernels, working_memory=2**15):
        for name, options in list_variants("centroid", "pairwise", "label_free"):
            if not (n_features == 1 and options.get("metric") == "cosine"):
                assert_matches_reference(name, data, labels, **options)
        for name, options in list_variants("external"):
            assert_matches_reference(name, corrupt_labels(labels), labels, **options)


@pytest.mark.parametrize("name", list_metric_names("centroid", "pairwise", "neighbour", "label_free"))
@pytest.mark.parametrize(("dtype", "n_features"), [("float32", 2), ("float32", 24), ("float64", 24)])
def test_tight_clusters_far_apart(name, dtype, n_features):
    data, labels = make_blobs(150, n_features, 5, separation=1.0)
    data[labels >= 3] += 1e4
    # The reference's determinants of the total scatter are accurate to 1e-5 only.
    tolerance = 1e-5 if dtype == "float32" or "det" in name or "trace" in name else 1e-9
    assert_matches_reference(name, data.astype(dtype), labels, tolerance)
