"""Clustering metrics for NumPy, PyTorch and CuPy arrays, computed on the device where the data is."""

import importlib as _importlib
import typing as _typing

from .accumulator import Accumulator
from .array_results import (
    best_matching,
    centroids,
    contingency_matrix,
    pair_confusion_matrix,
    scatter_matrices,
    silhouette_samples,
)
from .clustering_metric import ClusteringMetric
from .comparison import Comparison, compare
from .data.soft import Soft
from .errors import UndefinedMetricError, UndefinedMetricWarning
from .evaluation import evaluate
from .metrics.centroid import (
    ball_hall_index,
    banfeld_raftery_index,
    beale_index,
    calinski_harabasz_index,
    davies_bouldin_index,
    hartigan_index,
    log_ss_ratio_index,
    mean_squared_error_index,
    pbm_index,
    r_squared_index,
    ratkowsky_lance_index,
    s_dbw_index,
    sd_scatter_index,
    sd_separation_index,
    sum_squared_error_index,
    wemmert_gancarski_index,
    xie_beni_index,
)
from .metrics.determinant import (
    det_ratio_index,
    ksq_detw_index,
    log_det_ratio_index,
    scott_symons_index,
    trace_wib_index,
)
from .metrics.information import (
    adjusted_mutual_info_score,
    cluster_perplexity,
    completeness_score,
    entropy_score,
    homogeneity_score,
    mutual_info_score,
    normalized_mutual_info_score,
    v_measure_score,
    variation_of_information,
    variation_of_information_score,
)
from .metrics.label_free import effective_rank, uniformity
from .metrics.neighbors import (
    connectivity_index,
    knn_accuracy,
    map_at_r,
    precision_at_k,
    r_precision,
    recall_at_k,
)
from .metrics.overlap import (
    bcubed_f_score,
    bcubed_precision,
    bcubed_recall,
    cluster_usage,
    matched_iou_score,
    mean_best_overlap,
)
from .metrics.pair_counting import (
    adjusted_rand_score,
    czekanowski_dice_score,
    f_measure_score,
    fowlkes_mallows_score,
    gamma_score,
    gplus_score,
    hubert_gamma_score,
    jaccard_score,
    kulczynski_score,
    mc_nemar_score,
    phi_score,
    precision_score,
    rand_score,
    recall_score,
    rogers_tanimoto_score,
    russel_rao_score,
    sokal_sneath1_score,
    sokal_sneath2_score,
    tau_score,
)
from .metrics.pairwise import (
    baker_hubert_gamma_index,
    c_index,
    density_based_clustering_validation_index,
    duda_hart_index,
    dunn_index,
    g_plus_index,
    generalized_dunn_index,
    mcclain_rao_index,
    point_biserial_index,
    silhouette_index,
    tau_index,
)
from .metrics.ranking import mean_average_precision, mean_reciprocal_rank, ndcg_at_k, retrieval_recall_at_k
from .metrics.set_matching import (
    clustering_accuracy,
    normalized_clustering_accuracy,
    pair_sets_index,
    purity_score,
)
from .neighbor_search import nearest_neighbors
from .registry import METRICS
from .report import ClusterReport, cluster_report
from .settings import config

if _typing.TYPE_CHECKING:
    from . import plot as plot
else:  # hidden from type checkers, which would accept any misspelled name

    def __getattr__(name: str) -> object:
        """Import `plot` on first use, since matplotlib is optional and slow to import."""
        if name == "plot":
            return _importlib.import_module(".plot", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


calinski_harabasz_score = calinski_harabasz_index
davies_bouldin_score = davies_bouldin_index
silhouette_score = silhouette_index

__version__ = "0.2.0"
__all__ = [
    "METRICS",
    "Accumulator",
    "ClusterReport",
    "ClusteringMetric",
    "Comparison",
    "Soft",
    "UndefinedMetricError",
    "UndefinedMetricWarning",
    "adjusted_mutual_info_score",
    "adjusted_rand_score",
    "baker_hubert_gamma_index",
    "ball_hall_index",
    "banfeld_raftery_index",
    "bcubed_f_score",
    "bcubed_precision",
    "bcubed_recall",
    "beale_index",
    "best_matching",
    "c_index",
    "calinski_harabasz_index",
    "calinski_harabasz_score",
    "centroids",
    "cluster_perplexity",
    "cluster_report",
    "cluster_usage",
    "clustering_accuracy",
    "compare",
    "completeness_score",
    "config",
    "connectivity_index",
    "contingency_matrix",
    "czekanowski_dice_score",
    "davies_bouldin_index",
    "davies_bouldin_score",
    "density_based_clustering_validation_index",
    "det_ratio_index",
    "duda_hart_index",
    "dunn_index",
    "effective_rank",
    "entropy_score",
    "evaluate",
    "f_measure_score",
    "fowlkes_mallows_score",
    "g_plus_index",
    "gamma_score",
    "generalized_dunn_index",
    "gplus_score",
    "hartigan_index",
    "homogeneity_score",
    "hubert_gamma_score",
    "jaccard_score",
    "knn_accuracy",
    "ksq_detw_index",
    "kulczynski_score",
    "log_det_ratio_index",
    "log_ss_ratio_index",
    "map_at_r",
    "matched_iou_score",
    "mc_nemar_score",
    "mcclain_rao_index",
    "mean_average_precision",
    "mean_best_overlap",
    "mean_reciprocal_rank",
    "mean_squared_error_index",
    "mutual_info_score",
    "ndcg_at_k",
    "nearest_neighbors",
    "normalized_clustering_accuracy",
    "normalized_mutual_info_score",
    "pair_confusion_matrix",
    "pair_sets_index",
    "pbm_index",
    "phi_score",
    "point_biserial_index",
    "precision_at_k",
    "precision_score",
    "purity_score",
    "r_precision",
    "r_squared_index",
    "rand_score",
    "ratkowsky_lance_index",
    "recall_at_k",
    "recall_score",
    "retrieval_recall_at_k",
    "rogers_tanimoto_score",
    "russel_rao_score",
    "s_dbw_index",
    "scatter_matrices",
    "scott_symons_index",
    "sd_scatter_index",
    "sd_separation_index",
    "silhouette_index",
    "silhouette_samples",
    "silhouette_score",
    "sokal_sneath1_score",
    "sokal_sneath2_score",
    "sum_squared_error_index",
    "tau_index",
    "tau_score",
    "trace_wib_index",
    "uniformity",
    "v_measure_score",
    "variation_of_information",
    "variation_of_information_score",
    "wemmert_gancarski_index",
    "xie_beni_index",
]
