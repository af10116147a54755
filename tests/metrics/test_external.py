"""Label comparison: scikit-learn's values, huge counts, sparse tables and matching."""

import inspect
import pickle
from decimal import Decimal

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import sklearn.metrics.cluster as sklearn_metrics
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import make_scorer
from sklearn.model_selection import cross_val_score

import xp_cluster_metrics as xcm
import xp_cluster_metrics.sklearn as drop_in
from tests.reference import external as reference
from tests.support.helpers import (
    approx_score,
    compute_score_or_none,
    corrupt_labels,
    list_metric_names,
    make_blobs,
    measure_peak_mib,
)

X, Y = make_blobs()
Y_TRUE = corrupt_labels(Y)
EXTERNAL_DROP_IN_NAMES = [
    name for name in drop_in.__all__ if "labels_pred" in inspect.signature(getattr(drop_in, name)).parameters
]


def generate_labeling_pairs():
    rng = np.random.default_rng(0)
    for row_count in (2, 3, 7, 40, 300):
        labelings = [
            np.zeros(row_count, int),
            np.arange(row_count),
            *(rng.integers(k, size=row_count) for k in (2, 5, 30)),
        ]
        labelings.append(np.arange(row_count) == 0)
        yield from ((a, b) for a in labelings for b in labelings)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("name", EXTERNAL_DROP_IN_NAMES)
def test_agrees_with_scikit_learn(name):
    for y_true, y_pred in generate_labeling_pairs():
        is_same_partition = len(set(zip(y_true, y_pred, strict=True))) == len(set(y_true)) == len(set(y_pred))
        expects_best_score = is_same_partition and name in (
            "fowlkes_mallows_score",
            "adjusted_mutual_info_score",
        )
        expected = 1.0 if expects_best_score else getattr(sklearn_metrics, name)(y_true, y_pred)
        assert getattr(drop_in, name)(y_true, y_pred) == pytest.approx(expected, abs=1e-9), (y_true, y_pred)


def test_the_drop_in_has_scikit_learns_names_and_signatures():
    # scikit-learn 1.10 removed entropy.
    common_names = set(drop_in.__all__) - {"clustering_scorer", "entropy"}
    assert common_names == set(sklearn_metrics.__all__) - {"consensus_score"}
    for name in common_names - {"expected_mutual_information"}:
        actual, expected = (
            inspect.signature(getattr(module, name)).parameters.values()
            for module in (drop_in, sklearn_metrics)
        )
        assert [(parameter.name, parameter.kind, parameter.default) for parameter in actual] == [
            (parameter.name, parameter.kind, parameter.default) for parameter in expected
        ]


@pytest.mark.parametrize("name", ["silhouette_score", "calinski_harabasz_score", "davies_bouldin_score"])
def test_drop_in_internal_scores(name):
    actual = getattr(drop_in, name)(torch.tensor(X, requires_grad=True), labels=torch.tensor(Y))
    assert type(actual) is float and actual == pytest.approx(getattr(sklearn_metrics, name)(X, Y)) == getattr(
        xcm, name
    )(X, Y)
    for labels in (Y * 0, np.arange(len(Y))):
        with pytest.raises(ValueError, match=f"Number of labels is {len(set(labels))}"):
            getattr(drop_in, name)(X, labels)


def test_drop_in_scorers_and_helper_functions():
    scorers = (
        pickle.loads(pickle.dumps(make_scorer(module.adjusted_rand_score)))
        for module in (drop_in, sklearn_metrics)
    )
    actual, expected = (
        cross_val_score(KMeans(4, n_init=1, random_state=0), X, Y_TRUE, scoring=scorer, cv=2)
        for scorer in scorers
    )
    assert actual == pytest.approx(expected)
    table = drop_in.contingency_matrix(Y_TRUE, Y, sparse=True)
    assert (table != sklearn_metrics.contingency_matrix(Y_TRUE, Y, sparse=True)).nnz == 0
    assert (
        drop_in.contingency_matrix(torch.tensor(Y_TRUE), torch.tensor(Y), eps=0.5).tolist()
        == (table.toarray() + 0.5).tolist()
    )
    assert drop_in.mutual_info_score(None, None, contingency=table) == pytest.approx(
        sklearn_metrics.mutual_info_score(Y_TRUE, Y)
    )
    assert drop_in.expected_mutual_information(table, 90) == pytest.approx(
        sklearn_metrics.expected_mutual_information(table, 90)
    )
    assert drop_in.entropy(Y) == pytest.approx(reference.compute_entropy(Y))
    assert drop_in.silhouette_samples(X, Y) == pytest.approx(sklearn_metrics.silhouette_samples(X, Y))
    assert drop_in.adjusted_rand_score([], []) == 1.0


def assert_table_matches_labels(convert_table, tolerance):
    table = np.pad(reference.make_contingency_table(Y_TRUE, Y), 1)
    contingency, actual, expected = convert_table(table), {}, {}
    for name in list_metric_names("external"):
        score = compute_score_or_none(name, Y_TRUE, Y, n_clusters=table.shape[1])
        expected[name] = approx_score(score, name, tolerance)
        actual[name] = compute_score_or_none(name, None, None, contingency=contingency)
    assert actual == expected


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_contingency_array_gives_the_scores_of_its_labels(backend, dtype):
    tolerance = 1e-9 if backend.has_float64 else 1e-5
    assert_table_matches_labels(lambda table: backend.to_array(table.astype(dtype)), tolerance)


@pytest.mark.parametrize("convert_table", [scipy.sparse.csr_matrix, np.ndarray.tolist])
@pytest.mark.parametrize("kernels", ["auto", "portable", "numba"])
def test_a_sparse_or_nested_list_table_gives_the_scores_of_its_labels(convert_table, kernels):
    with xcm.config(kernels=kernels):
        assert_table_matches_labels(convert_table, 1e-9)


HUGE_TABLES = [
    [[4 * 10**9, 10**9], [10**9 + 1, 4 * 10**9]],
    [[10**10, 1], [2, 3]],
    [[5 * 10**9, 5 * 10**9 - 7, 0], [1, 0, 1]],
]


@pytest.mark.parametrize("table", HUGE_TABLES)
@pytest.mark.parametrize("to_array", [np.array, torch.tensor])
def test_ten_billion_rows(table, to_array):
    for name, formula in reference.PAIR_COUNT_FORMULAS.items():
        expected = float(formula(*reference.count_pairs(table)))
        assert compute_score_or_none(name, None, None, contingency=to_array(table)) == pytest.approx(
            expected, rel=1e-12, abs=1e-15
        ), name
    counts = np.array(table, object)
    joint_entropy, true_entropy, pred_entropy = (
        -sum(n * (Decimal(n) / counts.sum()).ln() for n in marginal if n)
        for marginal in (counts.flat, counts.sum(1), counts.sum(0))
    )
    for name, entropy in (
        ("HS", true_entropy),
        ("CS", pred_entropy),
        ("NMIS", (true_entropy + pred_entropy) / 2),
    ):
        assert compute_score_or_none(name, None, None, contingency=to_array(table)) == pytest.approx(
            float((true_entropy + pred_entropy - joint_entropy) / entropy), abs=1e-12
        )
    assert float(xcm.pair_confusion_matrix(contingency=to_array(table))[1, 1]) == pytest.approx(
        2 * reference.count_pairs(table)[0]
    )


def test_expected_mi_of_ten_billion_rows_is_the_chi_squared_limit():
    table = np.array(HUGE_TABLES[0])
    assert drop_in.expected_mutual_information(table, table.sum()) == pytest.approx(
        1 / (2 * table.sum()), rel=1e-3
    )


def test_pair_counts_beyond_32_bits_on_a_backend_without_int64():
    y_true, y_pred = np.arange(150_000) // 70_000, np.arange(150_000) // 40_000
    traced = jax.jit(lambda *labels: xcm.adjusted_rand_score(*labels, n_classes=3, n_clusters=4))
    assert float(traced(y_true, y_pred)) == pytest.approx(
        sklearn_metrics.adjusted_rand_score(y_true, y_pred), abs=1e-6
    )


@pytest.mark.parametrize("kernels", ["portable", "numba"])
@pytest.mark.parametrize("n_clusters", [5, 400, 4000])
def test_long_labelings(kernels, n_clusters):
    y_pred = np.random.default_rng(0).integers(n_clusters, size=1_200_000 if n_clusters < 1000 else 30_000)
    y_true = corrupt_labels(y_pred, n_clusters - 1)
    with xcm.config(kernels=kernels):
        actual = xcm.evaluate(y_true=y_true, y_pred=y_pred, metrics=["ARS", "NMIS"])
    assert list(actual.values()) == pytest.approx(
        [
            sklearn_metrics.adjusted_rand_score(y_true, y_pred),
            sklearn_metrics.normalized_mutual_info_score(y_true, y_pred),
        ],
        abs=1e-12,
    )


def test_two_hundred_thousand_classes():
    row_indices = np.arange(400_000)
    assert (
        measure_peak_mib(
            lambda: xcm.evaluate(
                y_true=row_indices // 2,
                y_pred=row_indices // 4,
                metrics=list_metric_names("external"),
                n_clusters=10**5,
            )
        )
        < 100
    )
    assert xcm.clustering_accuracy(row_indices // 2, row_indices // 4) == 0.5
    assert xcm.contingency_matrix(row_indices // 2, row_indices // 4, sparse=True).nnz == 200_000
    with pytest.raises(ValueError, match="sparse=True"):
        xcm.contingency_matrix(row_indices // 2, row_indices // 4)


@pytest.mark.parametrize(
    ("n_classes", "n_clusters", "row_count"), [(8, 5, 60), (40, 70, 300), (1500, 1300, 6000)]
)
@pytest.mark.parametrize("agreement", [0, 0.5])
def test_matching_is_optimal(n_classes, n_clusters, row_count, agreement):
    rng = np.random.default_rng(0)
    y_true = rng.integers(n_classes, size=row_count)
    y_pred = np.where(
        rng.random(row_count) < agreement, y_true % n_clusters, rng.integers(n_clusters, size=row_count)
    )
    for weights in (np.ones(row_count), rng.random(row_count)):
        table = xcm.contingency_matrix(y_true, y_pred, sample_weight=weights)
        optimum = table[scipy.optimize.linear_sum_assignment(table, maximize=True)].sum()
        assert xcm.clustering_accuracy(y_true, y_pred, sample_weight=weights) == pytest.approx(
            optimum / weights.sum(), abs=1e-9
        )
        matching = xcm.best_matching(y_true, y_pred, sample_weight=weights)
        assert len(set(matching.values())) == len(matching) == min(table.shape)
        assert weights[
            [
                matching.get(pred_label) == true_label
                for true_label, pred_label in zip(y_true, y_pred, strict=True)
            ]
        ].sum() == pytest.approx(optimum)


@pytest.mark.parametrize("labels", [[4], [4, 4, 4], [1, 2, 3], [1, 1, 2]])
def test_equal_partitions_get_the_best_score(labels):
    for name in set(list_metric_names("external")) - {
        "mutual_info_score",
        "russel_rao_score",
        "tau_score",
        "cluster_perplexity",
        "cluster_usage",
    }:
        assert compute_score_or_none(name, labels, [-label for label in labels]) == (
            xcm.METRICS[name].better == "higher"
        ), name


def test_fractional_weights():
    weights = np.full(len(Y), 0.37)
    assert compute_score_or_none("NMIS", Y_TRUE, Y, sample_weight=weights) == pytest.approx(
        compute_score_or_none("NMIS", Y_TRUE, Y)
    )
    for name in ("ARS", "AMIS"):
        with pytest.raises(ValueError, match="fractions of a row"):
            compute_score_or_none(name, Y_TRUE, Y, sample_weight=weights)


@pytest.mark.parametrize(
    "options",
    [
        {"contingency": [[1, -1]]},
        {"contingency": [1]},
        {"contingency": [[0]]},
        {"contingency": [[1]], "y_pred": [0]},
    ],
)
def test_invalid_contingency_tables_are_rejected(options):
    with pytest.raises(ValueError, match="contingency"):
        xcm.rand_score(**options)
