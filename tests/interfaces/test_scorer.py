"""Scores in scikit-learn's model selection."""

import pickle

import numpy as np
import pytest
from sklearn.cluster import DBSCAN, AgglomerativeClustering, KMeans
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import xp_cluster_metrics as xcm
from tests.support.helpers import corrupt_labels, make_blobs
from xp_cluster_metrics import sklearn as drop_in
from xp_cluster_metrics.scorer import clustering_scorer

X, Y_PRED = make_blobs(200, 6, 4, separation=5)
FOLDS = KFold(2, shuffle=True, random_state=0)
KMEANS = KMeans(4, n_init=3, random_state=0)
FITTED_KMEANS = KMeans(4, n_init=3, random_state=0).fit(X)


@pytest.mark.filterwarnings("ignore:One or more of the test scores are non-finite")
@pytest.mark.parametrize("name", ["silhouette", "CHI", "DBI"])
@pytest.mark.parametrize("clusterer", [KMEANS, AgglomerativeClustering()], ids=["predict", "fit_predict"])
@pytest.mark.filterwarnings("ignore::xp_cluster_metrics.UndefinedMetricWarning")
def test_search_finds_k_and_ranks_undefined_scores_last(name, clusterer):
    scorer = pickle.loads(pickle.dumps(clustering_scorer(name)))
    search = GridSearchCV(clusterer, {"n_clusters": [1, 2, 4, 7]}, scoring=scorer, cv=FOLDS).fit(X)
    assert search.best_params_ == {"n_clusters": 4} and search.cv_results_["rank_test_score"][0] == 4
    assert scorer(search, X) == scorer(search.best_estimator_, X)


def test_the_training_labels_are_neither_used_nor_changed():
    clusterer = AgglomerativeClustering(4).fit(X)
    training_labels = clusterer.labels_.copy()
    shuffled = np.random.default_rng(0).permutation(X)
    assert clustering_scorer()(clusterer, shuffled) == pytest.approx(xcm.silhouette_index(X, training_labels))
    assert (clusterer.labels_ == training_labels).all()


def test_pipeline_is_scored_in_the_requested_space():
    inputs = X * [1, 100, 1, 1, 1, 1]
    inner_pipeline = make_pipeline(StandardScaler(), KMeans(4, n_init=3, random_state=0))
    pipeline = Pipeline([("nothing", "passthrough"), ("inner", inner_pipeline)]).fit(inputs)
    for space, features in (("transformed", inner_pipeline[0].transform(inputs)), ("input", inputs)):
        expected = xcm.silhouette_index(features, pipeline.predict(inputs), metric="manhattan")
        assert clustering_scorer(space=space, metric="manhattan")(pipeline, inputs) == pytest.approx(expected)


def test_classes_weights_and_noise():
    y_true, weights = corrupt_labels(Y_PRED), np.arange(200) % 3
    expected = xcm.adjusted_rand_score(y_true, FITTED_KMEANS.labels_, sample_weight=weights)
    assert clustering_scorer("ARI")(FITTED_KMEANS, X, y_true, sample_weight=weights) == pytest.approx(
        expected
    )
    with pytest.warns(xcm.UndefinedMetricWarning, match="noise"):
        assert np.isnan(clustering_scorer("DBCV")(DBSCAN(eps=1e-6).fit(X), X))


def test_invalid_arguments_raise_at_construction():
    with pytest.raises(ValueError, match="neither higher nor lower"):
        clustering_scorer("MNS")
    with pytest.raises(TypeError, match="dict of scorers"):
        clustering_scorer(["SI", "CHI"])
    for option in ("finite_value", "metrik", "sample_weight"):
        with pytest.raises(TypeError, match=option):
            clustering_scorer(**{option: 1})


@pytest.mark.parametrize(
    "name", [name for name, x in xcm.METRICS.items() if x.inputs == ("y_true", "y_pred")]
)
def test_every_score_of_two_labelings_works_in_make_scorer(name):
    y_true = corrupt_labels(Y_PRED)
    for module in (xcm, drop_in)[: 1 + hasattr(drop_in, name)]:
        score = make_scorer(getattr(module, name))(FITTED_KMEANS, X, y_true)
        assert isinstance(score, float) and score == pytest.approx(
            getattr(xcm, name)(y_true, FITTED_KMEANS.labels_)
        )


def test_a_dict_of_scorers_takes_weights():
    scoring = {name: clustering_scorer(name) for name in ("MSEI", "SI")}
    weights = 1 + np.arange(200) % 3
    search = GridSearchCV(KMEANS, {"n_clusters": [2, 4]}, scoring=scoring, refit="SI", cv=FOLDS)
    assert search.fit(X, sample_weight=weights).best_params_ == {"n_clusters": 4}


def test_a_neighbor_scorer_refits_with_the_weights():
    features = np.r_[np.arange(10), np.arange(10) + 100][:, None] / 20
    weights = np.full(20, 10)
    scorer = clustering_scorer("precision@3", noise_label=-1)
    search = GridSearchCV(DBSCAN(1), {"min_samples": [30]}, scoring=scorer, cv=[(np.arange(20),) * 2])
    with pytest.warns(UserWarning, match="unweighted"):
        assert search.fit(features, sample_weight=weights).best_score_ == 1
