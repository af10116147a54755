"""The public interfaces behind one signature, `function(X, y_pred, **options)`."""

import xp_cluster_metrics as xcm
from xp_cluster_metrics.torchmetrics import ClusteringScore


def update_and_compute(accumulator, *batch, **options):
    accumulator.update(*batch, **options)
    return accumulator.compute()


# Each function returns {"CHI": score}.
CHI_ENTRY_POINTS = {
    "function": lambda X, y, **options: {"CHI": xcm.calinski_harabasz_index(X, y, **options)},
    "evaluate": lambda X, y, **options: xcm.evaluate(X, y, metrics=["CHI"], **options),
    "class": lambda X, y, **options: {"CHI": xcm.ClusteringMetric(X=X, y_pred=y, **options).CHI()},
    "accumulator": lambda X, y, **options: update_and_compute(xcm.Accumulator(["CHI"], **options), X, y),
    "torchmetrics": lambda X, y, **options: update_and_compute(ClusteringScore(["CHI"], **options), X, y),
    "compare": lambda X, y, **options: {
        "CHI": xcm.compare(X, [y], metrics="CHI", **options).scores["CHI"][0]
    },
}
ARRAY_FUNCTIONS = {
    "centroids": xcm.centroids,
    "samples": xcm.silhouette_samples,
    "report": xcm.cluster_report,
}
