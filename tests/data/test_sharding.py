"""Scoring rows that are sharded over `torch.distributed` ranks or Dask chunks."""

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import xp_cluster_metrics as xcm
from tests.support.child_processes import run_script
from tests.support.helpers import corrupt_labels, list_metric_names, make_blobs, measure_peak_mib

X, Y_PRED = make_blobs(200, 3, 5, seed=3)
X, Y_TRUE, WEIGHTS = X + 1e6, corrupt_labels(Y_PRED), np.arange(200) % 3
DASK_METRICS = [
    name for name in (*list_metric_names("centroid", "external"), "SI", "RankMe") if name != "cluster_usage"
]


def test_gloo_ranks(tmp_path):
    code = f"from tests.support.gloo_ranks import run_all_checks; run_all_checks({str(tmp_path)!r})"
    run_script(code, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("chunks", [(200, 3), (70, 2), (200, 1), ((0, 1, 150, 0, 49), (3,))])
def test_scores_are_independent_of_the_chunking(chunks):
    options = {"metrics": DASK_METRICS, "noise_label": 1, "finite_value": 0}
    expected = xcm.evaluate(X, Y_PRED, Y_TRUE, sample_weight=WEIGHTS, **options)
    actual = xcm.evaluate(
        da.from_array(X, chunks),
        da.from_array(Y_PRED, 33),
        Y_TRUE,
        sample_weight=da.from_array(WEIGHTS, 90),
        **options,
    )
    assert actual == pytest.approx(expected, rel=1e-9)


def test_dask_results_and_errors_match_numpy():
    features = da.from_array(X - 1e6, 60)
    string_labels = np.array(list("vwxyz"))[Y_PRED]
    is_scored = da.from_array(Y_PRED != 2, 60)
    assert xcm.centroids(features, string_labels) == pytest.approx(xcm.centroids(X - 1e6, Y_PRED))
    assert xcm.calinski_harabasz_index(features[is_scored], Y_PRED[Y_PRED != 2]) == pytest.approx(
        xcm.calinski_harabasz_index(X, Y_PRED, noise_label=2)
    )
    for options in ({"metric": "cosine"}, {"metric": "manhattan", "noise_label": 0}):
        assert xcm.silhouette_samples(features, Y_PRED, **options) == pytest.approx(
            xcm.silhouette_samples(X - 1e6, Y_PRED, **options), nan_ok=True
        )
    sampling_options = {"sample_size": 30, "random_state": 1}
    assert xcm.silhouette_index(features, Y_PRED, **sampling_options) == pytest.approx(
        xcm.silhouette_index(X, Y_PRED, **sampling_options)
    )
    with pytest.raises(ValueError, match="NaN"):
        xcm.mean_squared_error_index(da.where(features > 4, np.nan, features), Y_PRED)
    with pytest.raises(TypeError, match="Dask"):
        xcm.Accumulator(["CHI"]).update(features, Y_PRED)


@pytest.mark.parametrize("name", list_metric_names("pairwise")[1:])
def test_pairwise_metrics_other_than_silhouette_reject_dask_arrays(name):
    with pytest.raises(TypeError, match="only silhouette"):
        getattr(xcm, name)(da.from_array(X), Y_PRED)


def test_peak_memory_is_below_half_of_the_features():
    features = da.random.default_rng(0).random((40_000, 100), chunks=(1000, 100))
    labels = np.arange(40_000) % 7
    with dask.config.set(num_workers=2):
        peak_mib = measure_peak_mib(
            lambda: xcm.evaluate(features, labels, metrics=["DBI", "DRI", "SI"], sample_size=5)
        )
    assert peak_mib < features.nbytes / 2**20 / 2


def test_dask_cluster_with_worker_processes():
    options = {
        "metrics": ["CHI", "DBI", "DRI", "s_dbw_index", "scott_symons_index", "SI", "ARS"],
        "finite_value": 0,
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster),
    ):
        actual = xcm.evaluate(da.from_array(X, 60), da.from_array(Y_PRED, 45), Y_TRUE, **options)
    assert actual == pytest.approx(xcm.evaluate(X, Y_PRED, Y_TRUE, **options), rel=1e-9)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_non_contiguous_labels_on_dask(metric):
    actual = xcm.silhouette_index(da.from_array(X - 1e6, 60), Y_PRED * 3, metric=metric)
    assert actual == pytest.approx(xcm.silhouette_index(X - 1e6, Y_PRED, metric=metric))


def test_row_at_another_centroid_is_undefined_despite_rounding():
    features = da.from_array(np.array([4.0, 5, 0, 5, 3, 3, 4, 2, 6, 0, 1, 2])[:, None], 5)
    assert xcm.wemmert_gancarski_index(features, np.arange(12) % 2, finite_value=-7) == -7
