"""The functions of `torchmetrics.functional.clustering`, under their names and signatures.

Label scores take `(preds, target)`, the reverse of the `(y_true, y_pred)` of the top-level functions.
"""

from typing import Any

import torch

from ..evaluation import evaluate
from ..options import AverageMethod
from .validation import convert_accuracy_preds, validate_norm_order, validate_num_classes


def _compute_score(name: str, **arguments: Any) -> torch.Tensor:
    score = evaluate(metrics=name, **arguments)[name]
    return score if torch.is_tensor(score) else torch.as_tensor(score)


def adjusted_mutual_info_score(
    preds: Any, target: Any, average_method: AverageMethod = "arithmetic"
) -> torch.Tensor:
    """Mutual information, corrected for chance. See `xcm.adjusted_mutual_info_score`."""
    return _compute_score(
        "adjusted_mutual_info_score", y_pred=preds, y_true=target, average_method=average_method
    )


def adjusted_rand_score(preds: Any, target: Any) -> torch.Tensor:
    """Agreement on pairs of samples, corrected for chance. See `xcm.adjusted_rand_score`."""
    return _compute_score("adjusted_rand_score", y_pred=preds, y_true=target)


def calinski_harabasz_score(data: Any, labels: Any) -> torch.Tensor:
    """The ratio of between-cluster to within-cluster variance. See `xcm.calinski_harabasz_index`."""
    return _compute_score("calinski_harabasz_index", X=data, y_pred=labels)


def cluster_accuracy(preds: Any, target: Any, num_classes: int) -> torch.Tensor:
    """Accuracy after the best matching of clusters to classes, for the inputs of `ClusterAccuracy`."""
    validate_num_classes(num_classes)
    labels = convert_accuracy_preds(preds, target, num_classes)
    return _compute_score(
        "clustering_accuracy",
        y_pred=labels,
        y_true=target,
        n_clusters=num_classes,
        n_classes=num_classes,
        batch_dims=0,
    )


def completeness_score(preds: Any, target: Any) -> torch.Tensor:
    """The degree to which each class lies in a single cluster. See `xcm.completeness_score`."""
    return _compute_score("completeness_score", y_pred=preds, y_true=target)


def davies_bouldin_score(data: Any, labels: Any) -> torch.Tensor:
    """How much each cluster overlaps its most similar one. See `xcm.davies_bouldin_index`."""
    return _compute_score("davies_bouldin_index", X=data, y_pred=labels)


def dunn_index(data: Any, labels: Any, p: float = 2) -> torch.Tensor:
    """The centroid-based index of `DunnIndex`, and not `xcm.dunn_index`. `p` must be 2."""
    validate_norm_order(p)
    return _compute_score("generalized_dunn_index", X=data, y_pred=labels, between=4, within=4)


def fowlkes_mallows_index(preds: Any, target: Any) -> torch.Tensor:
    """The geometric mean of pairwise precision and recall. See `xcm.fowlkes_mallows_score`."""
    return _compute_score("fowlkes_mallows_score", y_pred=preds, y_true=target)


def homogeneity_score(preds: Any, target: Any) -> torch.Tensor:
    """The degree to which each cluster contains a single class. See `xcm.homogeneity_score`."""
    return _compute_score("homogeneity_score", y_pred=preds, y_true=target)


def mutual_info_score(preds: Any, target: Any) -> torch.Tensor:
    """Mutual information in nats. See `xcm.mutual_info_score`."""
    return _compute_score("mutual_info_score", y_pred=preds, y_true=target)


def normalized_mutual_info_score(
    preds: Any, target: Any, average_method: AverageMethod = "arithmetic"
) -> torch.Tensor:
    """Mutual information over the average entropy. See `xcm.normalized_mutual_info_score`."""
    return _compute_score(
        "normalized_mutual_info_score", y_pred=preds, y_true=target, average_method=average_method
    )


def rand_score(preds: Any, target: Any) -> torch.Tensor:
    """The fraction of pairs of samples on which the labelings agree. See `xcm.rand_score`."""
    return _compute_score("rand_score", y_pred=preds, y_true=target)


def v_measure_score(preds: Any, target: Any, beta: float = 1.0) -> torch.Tensor:
    """The harmonic mean of homogeneity and completeness. See `xcm.v_measure_score`."""
    return _compute_score("v_measure_score", y_pred=preds, y_true=target, beta=beta)
