"""The alias, direction, fallback and monotonicity that each metric declares."""

import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.helpers import (
    call_metric,
    compute_score_or_none,
    corrupt_labels,
    list_metric_names,
    make_blobs,
    select_first_input,
)

X, Y_PRED = make_blobs()
Y_TRUE = corrupt_labels(Y_PRED)


# The columns are name, alias, direction and fallback, copied from the definitions rather than the registry.
# As in 0.1.0, an external metric that is defined for any rows has no fallback.
DECLARATION_TABLE = """
    sum_squared_error_index                     SSEI    lower   -
    mean_squared_error_index                    MSEI    lower   -
    ball_hall_index                             BHI     lower   -
    calinski_harabasz_index                     CHI     higher  0
    beale_index                                 BI      lower   1e10
    r_squared_index                             RSI     higher  0
    log_ss_ratio_index                          LSRI    higher  -1e10
    banfeld_raftery_index                       BRI     lower   1e10
    xie_beni_index                              XBI     lower   1e10
    hartigan_index                              HI      lower   1e10
    davies_bouldin_index                        DBI     lower   1e10
    pbm_index                                   -       higher  0
    ratkowsky_lance_index                       -       higher  0
    wemmert_gancarski_index                     -       higher  0
    sd_scatter_index                            -       lower   1e10
    sd_separation_index                         -       lower   1e10
    s_dbw_index                                 -       lower   1e10
    det_ratio_index                             DRI     higher  -1e10
    log_det_ratio_index                         LDRI    higher  -1e10
    ksq_detw_index                              KDI     lower   1e10
    trace_wib_index                             -       higher  -1e10
    scott_symons_index                          -       lower   1e10
    silhouette_index                            SI      higher  -1
    dunn_index                                  DI      higher  0
    generalized_dunn_index                      -       higher  0
    duda_hart_index                             DHI     lower   1e10
    mcclain_rao_index                           MRI     lower   1e10
    point_biserial_index                        -       higher  -1
    c_index                                     CI      lower   1
    baker_hubert_gamma_index                    GAI     higher  -1
    g_plus_index                                GPI     lower   1
    tau_index                                   TauI    higher  -1
    density_based_clustering_validation_index   DBCVI   higher  0
    mutual_info_score                           MIS     higher  -
    normalized_mutual_info_score                NMIS    higher  0
    adjusted_mutual_info_score                  AMIS    higher  0
    homogeneity_score                           HS      higher  -
    completeness_score                          CS      higher  -
    v_measure_score                             VMS     higher  -
    rand_score                                  RaS     higher  0
    adjusted_rand_score                         ARS     higher  0
    fowlkes_mallows_score                       FMS     higher  0
    variation_of_information                    -       lower   -
    variation_of_information_score              VIS     lower   -
    entropy_score                               EnS     lower   -
    precision_score                             PrS     higher  0
    recall_score                                ReS     higher  0
    f_measure_score                             FS      higher  0
    czekanowski_dice_score                      CDS     higher  0
    jaccard_score                               JS      higher  0
    kulczynski_score                            KS      higher  0
    phi_score                                   PhS     higher  0
    hubert_gamma_score                          HGS     higher  0
    mc_nemar_score                              MNS     -       0
    rogers_tanimoto_score                       RTS     higher  0
    russel_rao_score                            RRS     higher  0
    sokal_sneath1_score                         SS1S    higher  0
    sokal_sneath2_score                         SS2S    higher  0
    tau_score                                   TauS    higher  0
    gamma_score                                 GAS     higher  0
    gplus_score                                 GPS     lower   1
    purity_score                                PuS     higher  -
    clustering_accuracy                         ACC     higher  -
    normalized_clustering_accuracy              -       higher  0
    pair_sets_index                             -       higher  0
    cluster_perplexity                          -       higher  -
    cluster_usage                               -       higher  -
    mean_best_overlap                           -       higher  -
    matched_iou_score                           -       higher  -
    bcubed_precision                            -       higher  -
    bcubed_recall                               -       higher  -
    precision_at_k                              -       higher  0
    recall_at_k                                 -       higher  0
    r_precision                                 -       higher  0
    map_at_r                                    -       higher  0
    mean_average_precision                      -       higher  0
    mean_reciprocal_rank                        -       higher  0
    ndcg_at_k                                   -       higher  0
    retrieval_recall_at_k                       -       higher  0
    knn_accuracy                                -       higher  0
    connectivity_index                          -       lower   -
    bcubed_f_score                              -       higher  -
    effective_rank                              RankMe  higher  0
    uniformity                                  -       lower   0
"""
EXPECTED_DECLARATIONS = {
    name: [None if field == "-" else field for field in fields]
    for name, *fields in map(str.split, DECLARATION_TABLE.strip().splitlines())
}


def test_expected_declarations_cover_every_metric():
    assert set(EXPECTED_DECLARATIONS) == set(list_metric_names())


@pytest.mark.parametrize("name", EXPECTED_DECLARATIONS)
def test_alias_direction_and_fallback(name):
    (alias, better, fallback), metric = EXPECTED_DECLARATIONS[name], xcm.METRICS[name]
    assert (metric.alias, metric.better, metric.fallback) == (alias, better, fallback and float(fallback))
    assert xcm.METRICS[alias or name] is metric
    with pytest.warns(xcm.UndefinedMetricWarning):
        actual = call_metric(name, select_first_input(name, X, Y_TRUE), Y_PRED * 0, noise_label=0)
    assert float(actual) == pytest.approx(float(fallback or "nan"), nan_ok=True)


@pytest.mark.parametrize(
    "name", [name for name, (_, better, fallback) in EXPECTED_DECLARATIONS.items() if better and fallback]
)
def test_fallback_is_never_better_than_a_defined_score(name):
    """The inputs avoid two exceptions: scores below a chance level of 0, and KDI above 1e10."""
    metric = xcm.METRICS[name]
    sign = 1 if metric.better == "higher" else -1
    is_zero_chance_level = metric.fallback == 0 and metric.bounds[0] < 0
    features, labels = make_blobs(separation=5.0)
    for y_pred in [labels] if is_zero_chance_level else [labels, np.arange(90) % 3]:
        score = compute_score_or_none(name, select_first_input(name, features / 10, labels), y_pred)
        assert score is None or sign * metric.fallback <= sign * score


def generate_random_splits():
    """Yield X, y_true, y_pred, and y_pred with cluster 0 split at random, by a plane or by radius."""
    for seed in range(45):
        rng = np.random.default_rng(seed)
        features, labels = make_blobs(72, 2, 3, seed=seed, separation=rng.choice([0.3, 2, 10]))
        features *= rng.choice([0.1, 1, 5], 3)[labels, None]
        row_indices = np.flatnonzero(labels == 0)
        centered = features[row_indices] - features[row_indices].mean(axis=0)
        sort_keys = [rng.random(24), centered @ rng.normal(size=2), np.hypot(*centered.T)][seed % 3]
        split_labels = labels.copy()
        split_labels[row_indices[np.argsort(sort_keys)[: rng.integers(4, 21)]]] = 3
        yield features, corrupt_labels(labels, seed=seed), labels, split_labels


@pytest.mark.parametrize("name", [name for name in list_metric_names() if xcm.METRICS[name].monotone])
def test_splitting_a_cluster_never_worsens_a_monotone_metric(name):
    sign = {"higher": 1, "lower": -1}[xcm.METRICS[name].better]
    for features, y_true, *labelings in generate_random_splits():
        before, after = (
            compute_score_or_none(name, select_first_input(name, features, y_true), y) for y in labelings
        )
        assert sign * (after - before) >= -1e-9 * max(1, abs(before))
