"""Other libraries' implementations of the metrics, as calls on (X, y_pred) or (y_true, y_pred)."""

from functools import partial

import genieclust
import hdbscan.validity
import permetrics
import sklearn.metrics as sklearn
import torch
import torchmetrics.functional.clustering as torchmetrics

import xp_cluster_metrics as xcm

validity, partitions = genieclust.cluster_validity, genieclust.compare_partitions

SHARED_NAMES = {
    "CHI": "calinski_harabasz_score",
    "DBI": "davies_bouldin_score",
    "MIS": "mutual_info_score",
    "NMIS": "normalized_mutual_info_score",
    "AMIS": "adjusted_mutual_info_score",
    "HS": "homogeneity_score",
    "CS": "completeness_score",
    "VMS": "v_measure_score",
    "RaS": "rand_score",
    "ARS": "adjusted_rand_score",
}
SKLEARN = {**SHARED_NAMES, "SI": "silhouette_score", "FMS": "fowlkes_mallows_score"}
TORCHMETRICS = {**SHARED_NAMES, "FMS": "fowlkes_mallows_index"}
GENIECLUST = {
    "SSEI": validity.negated_wcss_index,
    "MSEI": validity.negated_wcss_index,
    "BHI": validity.negated_ball_hall_index,
    "CHI": validity.calinski_harabasz_index,
    "DBI": validity.negated_davies_bouldin_index,
    "SI": validity.silhouette_index,
    "DI": validity.generalised_dunn_index,
    "generalized_dunn_index": validity.generalised_dunn_index,
    "MIS": partitions.mi_score,
    "NMIS": partitions.normalized_mi_score,
    "AMIS": partitions.adjusted_mi_score,
    "RaS": partitions.rand_score,
    "ARS": partitions.adjusted_rand_score,
    "FMS": partitions.fm_score,
    "ACC": partitions.normalized_pivoted_accuracy,
    "normalized_clustering_accuracy": partitions.normalized_clustering_accuracy,
    "pair_sets_index": partitions.pair_sets_index,
}
GENIECLUST["DI"] = GENIECLUST["generalized_dunn_index"] = partial(
    GENIECLUST["DI"], lowercase_d=1, uppercase_d=1
)


def make_peer_calls(name, first_input, y_pred, **options):
    """Return calls by library name. Tensors are created beforehand, so that conversion is not timed."""
    metric = xcm.METRICS[name]
    key, calls = metric.alias or metric.name, {}
    if key in SKLEARN:
        calls["scikit-learn"] = partial(getattr(sklearn, SKLEARN[key]), first_input, y_pred, **options)
    if options:
        return calls
    if key in permetrics.ClusteringMetric.SUPPORT:
        inputs = {"y_true" if metric.family == "external" else "X": first_input, "y_pred": y_pred}
        method = getattr(permetrics.ClusteringMetric(**inputs), key)
        calls["permetrics"] = partial(method, use_modified=False) if key == "DI" else method
    if y_pred.dtype.kind != "i":
        return calls
    if key in TORCHMETRICS:
        calls["torchmetrics"] = partial(
            getattr(torchmetrics, TORCHMETRICS[key]), *map(torch.tensor, (first_input, y_pred))
        )
    # genieclust's distance loops can't be interrupted, and a matrix product is faster above 64 features.
    if key in GENIECLUST and not (key == "SI" and first_input.shape[1] > 64):
        calls["genieclust"] = partial(GENIECLUST[key], first_input, y_pred)
    if "permetrics" in calls:  # it is rarely the fastest, so time it last, when the timeout is shortest
        calls["permetrics"] = calls.pop("permetrics")
    if key == "DBCVI":
        calls["hdbscan"] = partial(hdbscan.validity.validity_index, first_input.astype(float), y_pred)
    return calls
