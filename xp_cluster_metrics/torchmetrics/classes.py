"""The classes of `torchmetrics.clustering`, under their names and signatures."""

from typing import Any

from ..options import AverageMethod
from .clustering_score import ClusteringScore
from .validation import convert_accuracy_preds, validate_norm_order, validate_num_classes


class _LabelScore(ClusteringScore):
    """A score whose batches are `(preds, target)`."""

    def update(self, preds: Any, target: Any) -> None:  # type: ignore[override]
        """Add each sample's predicted cluster and true class."""
        super().update(y_pred=preds, y_true=target)

    def forward(self, preds: Any, target: Any) -> Any:
        """Add the batch, and return the score of that batch alone."""
        return super().forward(preds, target)


class _DataScore(ClusteringScore):
    """A score whose batches are `(data, labels)`."""

    is_differentiable = True

    def update(self, data: Any, labels: Any) -> None:  # type: ignore[override]
        """Add samples of shape (N, D), and their cluster labels."""
        super().update(X=data, y_pred=labels)

    def forward(self, data: Any, labels: Any) -> Any:
        """Add the batch, and return the score of that batch alone, with a gradient if `is_differentiable`."""
        return super().forward(data, labels)


class AdjustedMutualInfoScore(_LabelScore):
    """Mutual information, corrected for chance. See `xcm.adjusted_mutual_info_score`."""

    def __init__(self, average_method: AverageMethod = "arithmetic", **kwargs: Any) -> None:
        super().__init__("adjusted_mutual_info_score", average_method=average_method, **kwargs)
        self.average_method = average_method


class AdjustedRandScore(_LabelScore):
    """Agreement on pairs of samples, corrected for chance. See `xcm.adjusted_rand_score`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("adjusted_rand_score", **kwargs)


class CompletenessScore(_LabelScore):
    """The degree to which each class lies in a single cluster. See `xcm.completeness_score`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("completeness_score", **kwargs)


class FowlkesMallowsIndex(_LabelScore):
    """The geometric mean of pairwise precision and recall. See `xcm.fowlkes_mallows_score`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("fowlkes_mallows_score", **kwargs)


class HomogeneityScore(_LabelScore):
    """The degree to which each cluster contains a single class. See `xcm.homogeneity_score`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("homogeneity_score", **kwargs)


class MutualInfoScore(_LabelScore):
    """Mutual information in nats. See `xcm.mutual_info_score`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("mutual_info_score", **kwargs)


class NormalizedMutualInfoScore(_LabelScore):
    """Mutual information over the average entropy. See `xcm.normalized_mutual_info_score`."""

    def __init__(self, average_method: AverageMethod = "arithmetic", **kwargs: Any) -> None:
        super().__init__("normalized_mutual_info_score", average_method=average_method, **kwargs)
        self.average_method = average_method


class RandScore(_LabelScore):
    """The fraction of pairs of samples on which the labelings agree. See `xcm.rand_score`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("rand_score", **kwargs)


class VMeasureScore(_LabelScore):
    """The harmonic mean of homogeneity and completeness. See `xcm.v_measure_score`."""

    def __init__(self, beta: float = 1.0, **kwargs: Any) -> None:
        super().__init__("v_measure_score", beta=beta, **kwargs)
        self.beta = beta


class ClusterAccuracy(_LabelScore):
    """Accuracy after the best matching of clusters to classes. See `xcm.clustering_accuracy`.

    Both labelings lie in [0, num_classes), and may have any shape. `preds` may instead hold a floating-point
    score for each cluster along axis 1, of which the highest is taken. One-hot labels are rejected, unless
    `batch_dims` is passed to declare that they are masks.
    """

    _has_explicit_batch_dims = False

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        validate_num_classes(num_classes)
        defaults = {"n_clusters": num_classes, "n_classes": num_classes, "batch_dims": 0}
        super().__init__("clustering_accuracy", **(defaults | kwargs))
        self.num_classes, self._has_explicit_batch_dims = num_classes, "batch_dims" in kwargs

    def update(self, preds: Any, target: Any) -> None:  # type: ignore[override]
        """Add each sample's predicted cluster or cluster scores, and its true class."""
        labels = convert_accuracy_preds(
            preds,
            target,
            self.accumulator.n_clusters or self.num_classes,
            ignore_index=self.accumulator.ignore_index,
            noise_label=self.accumulator.noise_label,
            allow_one_hot=self._has_explicit_batch_dims,
            avoid_sync=self._forward_step is None,  # `forward` syncs anyway, to match clusters to classes
        )
        super().update(labels, target)


class CalinskiHarabaszScore(_DataScore):
    """The ratio of between-cluster to within-cluster variance. See `xcm.calinski_harabasz_index`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("calinski_harabasz_index", **kwargs)


class DaviesBouldinScore(_DataScore):
    """How much each cluster overlaps its most similar one. See `xcm.davies_bouldin_index`.

    Lower is better, so `higher_is_better` is False. It stores the rows until `reset`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("davies_bouldin_index", **{"keep_rows": True, **kwargs})


class DunnIndex(_DataScore):
    """The minimum distance between two centroids, divided by the maximum from a sample to its centroid.

    This is `xcm.generalized_dunn_index(between=4, within=4)`, and not Dunn's original, `xcm.dunn_index`. It
    stores the rows until `reset`. `p`, the order of the norm, must be 2. Unlike the torchmetrics class, it
    has no gradient.
    """

    is_differentiable = False

    def __init__(self, p: float = 2, **kwargs: Any) -> None:
        validate_norm_order(p)
        super().__init__("generalized_dunn_index", between=4, within=4, **{"keep_rows": True, **kwargs})
        self.p = p
