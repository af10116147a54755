"""The clustering functions of `sklearn.metrics.cluster`, under their names and signatures.

They also accept tensors and CuPy arrays. Scores are Python floats. scikit-learn is not imported.

The scores that compare two labelings work in `make_scorer`. It never passes X, so for silhouette and the
other internal metrics, use `clustering_scorer`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np

from . import array_results as arrays
from .backends import get_backend
from .backends.arrays import Array, is_array, is_sparse, to_host
from .engine.execution import compute_score, make_context
from .engine.requests import Request, make_inputs, make_request
from .evaluation import evaluate
from .options import AverageMethod, Distance
from .registry import METRICS
from .scorer import clustering_scorer, get_sklearn_config
from .settings import CPU_MEMORY, config, current
from .statistics.clusters import cluster_count
from .statistics.context import Context
from .statistics.contingency.expected_mi import compute_expected_conditional_entropy

__all__ = [
    "adjusted_mutual_info_score",
    "adjusted_rand_score",
    "calinski_harabasz_score",
    "clustering_scorer",
    "completeness_score",
    "contingency_matrix",
    "davies_bouldin_score",
    "entropy",
    "expected_mutual_information",
    "fowlkes_mallows_score",
    "homogeneity_completeness_v_measure",
    "homogeneity_score",
    "mutual_info_score",
    "normalized_mutual_info_score",
    "pair_confusion_matrix",
    "rand_score",
    "silhouette_samples",
    "silhouette_score",
    "v_measure_score",
]


def _are_empty(*labelings: Any) -> bool:
    return all(
        len(x) == 0 if isinstance(x, (list, tuple, range)) else getattr(x, "shape", None) == (0,)
        for x in labelings
    )


def _validate_non_negative(value: Any, name: str) -> None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be None or a finite, non-negative number, got {value!r}.")


def _score_labelings(name: str, labels_true: Any, labels_pred: Any, **options: Any) -> float:
    if _are_empty(labels_true, labels_pred):
        return 1.0
    return float(evaluate(None, labels_pred, labels_true, metrics=name, **options)[name])


def adjusted_mutual_info_score(
    labels_true: Any, labels_pred: Any, *, average_method: AverageMethod = "arithmetic"
) -> float:
    """Return the mutual information of two labelings, corrected for chance, as a float.

    With average_method="min", a labeling that puts all rows apart can make it 0 / 0. That gives 0 and a
    warning here, where scikit-learn's result depends on rounding.
    See `xp_cluster_metrics.adjusted_mutual_info_score`.

    >>> round(adjusted_mutual_info_score([0, 0, 1, 1], [0, 0, 1, 2]), 3)
    0.571
    """
    return _score_labelings("AMIS", labels_true, labels_pred, average_method=average_method)


def adjusted_rand_score(labels_true: Any, labels_pred: Any) -> float:
    """Return the agreement of two labelings on pairs of rows, corrected for chance, as a float.

    See `xp_cluster_metrics.adjusted_rand_score`.

    >>> round(adjusted_rand_score([0, 0, 1, 1], [0, 0, 1, 2]), 3)
    0.571
    """
    return _score_labelings("ARS", labels_true, labels_pred)


def completeness_score(labels_true: Any, labels_pred: Any) -> float:
    """Return how close each class comes to lying in a single cluster, as a float from 0 to 1.

    See `xp_cluster_metrics.completeness_score`.

    >>> round(completeness_score([0, 0, 1, 1], [0, 0, 1, 2]), 3)
    0.667
    """
    return _score_labelings("CS", labels_true, labels_pred)


def fowlkes_mallows_score(labels_true: Any, labels_pred: Any) -> float:
    """Return the geometric mean of precision and recall over pairs of rows, as a float.

    Two labelings that both put all rows apart are equal and score 1, where scikit-learn gives 0.
    See `xp_cluster_metrics.fowlkes_mallows_score`.

    >>> round(fowlkes_mallows_score([0, 0, 1, 1], [0, 0, 1, 2]), 3)
    0.707
    """
    return _score_labelings("FMS", labels_true, labels_pred)


def homogeneity_score(labels_true: Any, labels_pred: Any) -> float:
    """Return how close each cluster comes to holding a single class, as a float from 0 to 1.

    See `xp_cluster_metrics.homogeneity_score`.

    >>> round(homogeneity_score([0, 0, 1, 1], [0, 0, 1, 2]), 3)
    1.0
    """
    return _score_labelings("HS", labels_true, labels_pred)


def normalized_mutual_info_score(
    labels_true: Any, labels_pred: Any, *, average_method: AverageMethod = "arithmetic"
) -> float:
    """Return the mutual information of two labelings over their average entropy, as a float.

    `average_method` is "arithmetic", "geometric", "min" or "max".
    See `xp_cluster_metrics.normalized_mutual_info_score`.

    >>> round(normalized_mutual_info_score([0, 0, 1, 1], [0, 0, 1, 2]), 3)
    0.8
    """
    return _score_labelings("NMIS", labels_true, labels_pred, average_method=average_method)


def rand_score(labels_true: Any, labels_pred: Any) -> float:
    """Return the fraction of pairs of rows on which two labelings agree, as a float.

    See `xp_cluster_metrics.rand_score`.

    >>> round(rand_score([0, 0, 1, 1], [0, 0, 1, 2]), 3)
    0.833
    """
    return _score_labelings("RaS", labels_true, labels_pred)


def v_measure_score(labels_true: Any, labels_pred: Any, *, beta: float = 1.0) -> float:
    """Return the harmonic mean of homogeneity and completeness, as a float from 0 to 1.

    `beta` is the weight of completeness relative to homogeneity. See `xp_cluster_metrics.v_measure_score`.

    >>> round(v_measure_score([0, 0, 1, 1], [0, 0, 1, 2]), 3)
    0.8
    """
    return _score_labelings("VMS", labels_true, labels_pred, beta=beta)


def homogeneity_completeness_v_measure(
    labels_true: Any, labels_pred: Any, *, beta: float = 1.0
) -> tuple[float, ...]:
    """Return homogeneity, completeness and V-measure, as a tuple of three floats.

    `beta` is the weight of completeness in the V-measure. See `xp_cluster_metrics.v_measure_score`.

    >>> [round(x, 3) for x in homogeneity_completeness_v_measure([0, 0, 1, 1], [0, 0, 1, 2])]
    [1.0, 0.667, 0.8]
    """
    if _are_empty(labels_true, labels_pred):
        return 1.0, 1.0, 1.0
    scores = evaluate(None, labels_pred, labels_true, metrics=["HS", "CS", "VMS"], beta=beta)
    return tuple(map(float, scores.values()))


def mutual_info_score(labels_true: Any, labels_pred: Any, *, contingency: Any = None) -> float:
    """Return the mutual information of two labelings in nats, as a float.

    If `contingency`, a table of counts by class and cluster, is given, the labels are ignored.
    See `xp_cluster_metrics.mutual_info_score`.

    >>> round(mutual_info_score([0, 0, 1, 1], [0, 0, 1, 2]), 3)
    0.693
    """
    if contingency is not None:
        labels_true = labels_pred = None
    return float(evaluate(None, labels_pred, labels_true, metrics="MIS", contingency=contingency)["MIS"])


def entropy(labels: Any) -> float:
    """Return the entropy of a labeling in nats, as a float.

    An empty labeling gives 1.0. For its exponential, see `xp_cluster_metrics.cluster_perplexity`.

    >>> round(entropy([0, 0, 1, 1]), 3)
    0.693
    """
    if _are_empty(labels):
        return 1.0
    return math.log(evaluate(None, labels, metrics="cluster_perplexity")["cluster_perplexity"])


def expected_mutual_information(contingency: Any, n_samples: int) -> float:
    """Return the mean mutual information of random labelings with a table's class and cluster sizes.

    The result is a float, in nats. Raises ValueError unless `n_samples` is the sum of `contingency`.
    See `xp_cluster_metrics.adjusted_mutual_info_score`.

    >>> round(expected_mutual_information([[2, 0], [0, 2]], 4), 3)
    0.231
    """
    table = contingency if is_sparse(contingency) else to_host(contingency)
    class_sizes, cluster_sizes = (np.ravel(table.sum(axis=axis)) for axis in (1, 0))
    if class_sizes.sum() != n_samples:
        raise ValueError(f"n_samples is {n_samples}, but contingency counts {class_sizes.sum()} rows.")
    class_probabilities = class_sizes[class_sizes > 0] / n_samples
    class_entropy = float(-class_probabilities @ np.log(class_probabilities))
    return max(0.0, class_entropy - compute_expected_conditional_entropy(class_sizes, cluster_sizes))


def contingency_matrix(
    labels_true: Any,
    labels_pred: Any,
    *,
    eps: float | None = None,
    sparse: bool = False,
    dtype: Any = np.int64,
) -> Array:
    """Return the (classes, clusters) table of sample counts, in sorted label order.

    `dtype` is the type of the counts. `eps` is added to every cell. `sparse=True` gives a SciPy `csr_matrix`,
    or a `csr_array` if scikit-learn's `sparse_interface` is "sparray", and cannot be combined with `eps`.
    See `xp_cluster_metrics.contingency_matrix`.

    >>> contingency_matrix([0, 0, 1, 1], [0, 0, 1, 2]).tolist()
    [[2, 0, 0], [0, 1, 1]]
    """
    if eps is not None and sparse:
        raise ValueError(f"eps={eps!r} would make the table dense, so it can't be combined with sparse=True.")
    _validate_non_negative(eps, "eps")
    # As arrays, categorical series sort by value and not by the order of their categories.
    labelings = [
        np.asarray(x) if hasattr(x, "dtype") and not is_array(x) else x for x in (labels_true, labels_pred)
    ]
    table = (
        np.zeros((0, 0)) if _are_empty(*labelings) else arrays.contingency_matrix(*labelings, sparse=sparse)
    )
    dtype = np.dtype(dtype)
    if sparse:
        from scipy.sparse import csr_array, csr_matrix

        container = csr_array if get_sklearn_config("sparse_interface") == "sparray" else csr_matrix
        return container(table, dtype=dtype)
    backend = get_backend(table)
    if eps is None:
        return backend.astype(table, getattr(backend.xp, dtype.name))
    dtype_name = np.result_type(dtype, eps).name
    result_dtype = backend.float_dtype if dtype_name == "float64" else getattr(backend.xp, dtype_name)
    return backend.astype(table, result_dtype) + eps


def pair_confusion_matrix(labels_true: Any, labels_pred: Any) -> Array:
    """Return the 2x2 counts of ordered pairs of rows, by whether each labeling puts them together.

    Index 0 is apart and 1 is together, with `labels_true` on axis 0 and `labels_pred` on axis 1.
    See `xp_cluster_metrics.pair_confusion_matrix`.

    >>> pair_confusion_matrix([0, 0, 1, 1], [0, 0, 1, 2]).tolist()
    [[8, 0], [2, 2]]
    """
    if _are_empty(labels_true, labels_pred):
        return np.zeros((2, 2), np.int64)
    return arrays.pair_confusion_matrix(labels_true, labels_pred)


def _validate_cluster_count(context: Context) -> None:
    with context.backend.enter_compute_context():
        n_clusters = cluster_count(context)
    if not 1 < n_clusters < context.data.n_rows:
        # Callers match on the start of scikit-learn's message.
        raise ValueError(f"Number of labels is {n_clusters}. Valid values are 2 to n_samples - 1 (inclusive)")


def _score_clustering(request: Request, X: Any, labels: Any) -> float:
    context = make_context(make_inputs(request, X, labels, None), request.plan, gradient=False)
    _validate_cluster_count(context)
    return float(compute_score(request, context))


def calinski_harabasz_score(X: Any, labels: Any) -> float:
    """Return the variance between clusters over the variance within them, as a float.

    If every row equals its centroid, it warns and returns 0, where scikit-learn returns 1. Raises
    ValueError unless the N rows have 2 to N - 1 clusters. See `xp_cluster_metrics.calinski_harabasz_index`.

    >>> round(calinski_harabasz_score([[0], [1], [4], [5]], [0, 0, 1, 1]), 3)
    32.0
    """
    return _score_clustering(make_request(METRICS["CHI"], {}), X, labels)


def davies_bouldin_score(X: Any, labels: Any) -> float:
    """Return how much each cluster overlaps its most similar one, on average, as a float. Lower is better.

    Unlike scikit-learn's, it stays accurate at tiny scales and far from the origin, and if two centroids
    coincide it warns and returns 1e10. Raises ValueError unless the N rows have 2 to N - 1 clusters.
    See `xp_cluster_metrics.davies_bouldin_index`.

    >>> round(davies_bouldin_score([[0], [1], [4], [5]], [0, 0, 1, 1]), 3)
    0.25
    """
    return _score_clustering(make_request(METRICS["DBI"], {}), X, labels)


@contextmanager
def _apply_distance_keywords(metric: str, keywords: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Apply the keywords of `sklearn.metrics.pairwise_distances_chunked`, and yield the metric's options."""
    options = {"metric": metric, **keywords}
    options.pop("n_jobs", None)  # every core is used anyway
    if metric in ("euclidean", "l2") and options.pop("squared", False):
        options["metric"] = "sqeuclidean"
    mebibytes = options.pop("working_memory", None)
    _validate_non_negative(mebibytes, "working_memory")
    # scikit-learn's global setting only lowers the budget, since its default is four times ours.
    global_mebibytes = get_sklearn_config("working_memory", math.inf)
    if mebibytes is None and global_mebibytes < (current.get().working_memory or CPU_MEMORY) / 2**20:
        mebibytes = global_mebibytes
    with config(working_memory=None if mebibytes is None else int(max(1, float(mebibytes)) * 2**20)):
        yield options


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: Distance = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    **kwds: Any,
) -> float:
    """Return the mean silhouette of the rows, as a float from -1 to 1.

    Unlike in scikit-learn, `sample_size` scores the sample against all the rows, which is unbiased, and
    `metric` must be "euclidean", "sqeuclidean", "cosine", "manhattan" or "precomputed". `n_jobs` is
    ignored. `working_memory` is in MiB, and at least 1 MiB is used.
    See `xp_cluster_metrics.silhouette_index`.

    >>> round(silhouette_score([[0], [1], [4], [5]], [0, 0, 1, 1]), 3)
    0.746
    """
    with _apply_distance_keywords(metric, kwds) as options:
        options |= {"sample_size": sample_size, "random_state": random_state}
        return _score_clustering(make_request(METRICS["SI"], options), X, labels)


def silhouette_samples(X: Any, labels: Any, *, metric: Distance = "euclidean", **kwds: Any) -> Array:
    """Return each row's silhouette, from -1 to 1, as an array of shape (N,).

    Unlike in scikit-learn, `metric` must be "euclidean", "sqeuclidean", "cosine", "manhattan" or
    "precomputed", and the result is float64 for float32 X too. `kwds` are as in `silhouette_score`. Raises
    ValueError unless the N rows have 2 to N - 1 clusters. See `xp_cluster_metrics.silhouette_samples`.

    >>> silhouette_samples([[0], [1], [4], [5]], [0, 0, 1, 1]).round(2).tolist()
    [0.78, 0.71, 0.71, 0.78]
    """
    with _apply_distance_keywords(metric, kwds) as options:
        silhouette_request, context = arrays.open_silhouette_context(X, labels, options)
        _validate_cluster_count(context)
        return arrays.compute_all_silhouettes(silhouette_request, context)
