"""Cluster the Wine data that scikit-learn bundles, choose K, and look at the result."""

from sklearn.cluster import KMeans
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale

import xp_cluster_metrics as xcm

wine = load_wine()
X, cultivars = scale(wine.data), wine.target_names[wine.target]
candidates = {k: KMeans(k, n_init=10, random_state=0).fit_predict(X) for k in range(2, 9)}

comparison = xcm.compare(X, candidates, metrics=["MSEI", "DRI", "CHI", "DBI", "SI", "ARS"], y_true=cultivars)
print(comparison, end="\n\n")

labels = candidates[comparison.best["SI"]]
print(f"Mean squared error index: {xcm.mean_squared_error_index(X, labels):.3f}")
print(f"Det-ratio index: {xcm.det_ratio_index(X, labels):.3f}", end="\n\n")
print(xcm.cluster_report(X, labels, cultivars))
