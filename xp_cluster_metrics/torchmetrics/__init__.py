"""Clustering metrics for torchmetrics, `MetricCollection`, Lightning and DDP.

`ClusteringScore` takes any metric of this library by name. The other classes have the names and signatures of
`torchmetrics.clustering`, and accept the keywords of `ClusteringScore`. The functions have the names and
signatures of `torchmetrics.functional.clustering`.
"""

from .._support.optional_imports import require_extra

with require_extra("torchmetrics", "xp_cluster_metrics.torchmetrics"):
    from .classes import (
        AdjustedMutualInfoScore,
        AdjustedRandScore,
        CalinskiHarabaszScore,
        ClusterAccuracy,
        CompletenessScore,
        DaviesBouldinScore,
        DunnIndex,
        FowlkesMallowsIndex,
        HomogeneityScore,
        MutualInfoScore,
        NormalizedMutualInfoScore,
        RandScore,
        VMeasureScore,
    )
    from .clustering_score import ClusteringScore, score_collection
    from .functional import (
        adjusted_mutual_info_score,
        adjusted_rand_score,
        calinski_harabasz_score,
        cluster_accuracy,
        completeness_score,
        davies_bouldin_score,
        dunn_index,
        fowlkes_mallows_index,
        homogeneity_score,
        mutual_info_score,
        normalized_mutual_info_score,
        rand_score,
        v_measure_score,
    )

__all__ = [
    "AdjustedMutualInfoScore",
    "AdjustedRandScore",
    "CalinskiHarabaszScore",
    "ClusterAccuracy",
    "ClusteringScore",
    "CompletenessScore",
    "DaviesBouldinScore",
    "DunnIndex",
    "FowlkesMallowsIndex",
    "HomogeneityScore",
    "MutualInfoScore",
    "NormalizedMutualInfoScore",
    "RandScore",
    "VMeasureScore",
    "adjusted_mutual_info_score",
    "adjusted_rand_score",
    "calinski_harabasz_score",
    "cluster_accuracy",
    "completeness_score",
    "davies_bouldin_score",
    "dunn_index",
    "fowlkes_mallows_index",
    "homogeneity_score",
    "mutual_info_score",
    "normalized_mutual_info_score",
    "rand_score",
    "score_collection",
    "v_measure_score",
]
