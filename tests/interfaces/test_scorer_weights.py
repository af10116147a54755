"""Sample weights in `clustering_scorer`, with and without scikit-learn's metadata routing."""

import pickle

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.cluster import DBSCAN, AgglomerativeClustering, KMeans
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import xp_cluster_metrics as xcm
from tests.support.helpers import make_blobs
from xp_cluster_metrics.scorer import clustering_scorer

X = make_blobs(90, 2, 3, seed=3, separation=5)[0]
WEIGHTS = np.random.default_rng(0).integers(2, 9, 90).astype(float)
TRAIN_EQUALS_TEST_SPLIT = [(np.arange(90), np.arange(90))]
KMEANS = KMeans(3, n_init=1, random_state=0)
DBSCAN_CLUSTERER = DBSCAN(0.7, min_samples=8)
PICKLED_BY_0_1_0 = (
    b"\x80\x04\x95i\x00\x00\x00\x00\x00\x00\x00\x8c\x19xp_cluster_metrics.scorer\x94\x8c\x10ClusteringScorer\x94\x93\x94"
    b")\x81\x94}\x94(\x8c\x04name\x94\x8c\x03CHI\x94\x8c\x05space\x94\x8c\x0btransformed\x94\x8c\x07options\x94}\x94ub."
)


class KeywordDBSCAN(DBSCAN):
    def fit(self, X, y=None, **fit_parameters):
        return super().fit(X, y, **fit_parameters)


@pytest.fixture
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def compute_expected(clusterer, fit_weights=WEIGHTS, score_weights=WEIGHTS, name="CHI"):
    fit_parameters = {} if fit_weights is None else {"sample_weight": fit_weights}
    labels = clone(clusterer).fit(X, **fit_parameters).labels_
    return pytest.approx(xcm.evaluate(X, labels, metrics=name, sample_weight=score_weights)[name])


def cross_validate_once(estimator, scoring, **metadata):
    results = cross_validate(
        estimator, X, scoring=scoring, cv=TRAIN_EQUALS_TEST_SPLIT, params=metadata, error_score="raise"
    )
    return results["test_score"][0]


def test_the_weights_change_the_dbscan_labels():
    assert (
        clone(DBSCAN_CLUSTERER).fit_predict(X)
        != clone(DBSCAN_CLUSTERER).fit_predict(X, sample_weight=WEIGHTS)
    ).any()


@pytest.mark.parametrize("clusterer", [KMEANS, DBSCAN_CLUSTERER], ids=["predict", "refit"])
@pytest.mark.parametrize("routing_enabled", [False, True])
@pytest.mark.parametrize("multi_metric", [False, True])
def test_a_search_uses_the_weights(clusterer, routing_enabled, multi_metric):
    scoring = clustering_scorer("CHI")
    scoring = {"score": scoring, "other": clustering_scorer("DBI")} if multi_metric else scoring
    with sklearn.config_context(enable_metadata_routing=routing_enabled):
        search = GridSearchCV(clusterer, {}, scoring=scoring, refit="score", cv=TRAIN_EQUALS_TEST_SPLIT)
        assert search.fit(X, sample_weight=WEIGHTS).best_score_ == compute_expected(clusterer)


@pytest.mark.parametrize("clusterer", [KMEANS, DBSCAN_CLUSTERER], ids=["predict", "refit"])
def test_weights_reach_a_pipeline_inside_a_nested_search(metadata_routing, clusterer):
    scorer = clustering_scorer("CHI")
    search = GridSearchCV(
        make_pipeline(FunctionTransformer(), clusterer), {}, scoring=scorer, cv=TRAIN_EQUALS_TEST_SPLIT
    )
    assert cross_validate_once(search, scorer, sample_weight=WEIGHTS) == compute_expected(clusterer)
    search.fit(X, sample_weight=WEIGHTS)
    assert search.score(X, sample_weight=WEIGHTS) == compute_expected(clusterer)


def test_a_fit_that_takes_any_keyword_gets_the_weights():
    clusterer = KeywordDBSCAN(**DBSCAN_CLUSTERER.get_params()).fit(X, sample_weight=WEIGHTS)
    assert clustering_scorer("CHI")(clusterer, X, sample_weight=WEIGHTS) == compute_expected(DBSCAN_CLUSTERER)


def test_a_clusterer_fitted_without_weights_is_refitted_without_them(metadata_routing):
    for clusterer in (
        AgglomerativeClustering(3),
        clone(DBSCAN_CLUSTERER).set_fit_request(sample_weight=False),
    ):
        actual = cross_validate_once(clusterer, clustering_scorer("CHI"), sample_weight=WEIGHTS)
        assert actual == compute_expected(clusterer, fit_weights=None)


@pytest.mark.parametrize(("alias", "score_weights"), [(True, WEIGHTS), (False, None), ("other", WEIGHTS**2)])
def test_set_score_request_does_not_change_the_refit(metadata_routing, alias, score_weights):
    scorer = pickle.loads(pickle.dumps(clustering_scorer("CHI").set_score_request(sample_weight=alias)))
    metadata = {"sample_weight": WEIGHTS} | ({"other": score_weights} if alias == "other" else {})
    assert cross_validate_once(DBSCAN_CLUSTERER, scorer, **metadata) == compute_expected(
        DBSCAN_CLUSTERER, WEIGHTS, score_weights
    )


def test_the_refit_can_decline_the_weights(metadata_routing):
    scorer = clustering_scorer("CHI").set_score_request(fit_sample_weight=False)
    assert cross_validate_once(DBSCAN_CLUSTERER, scorer, sample_weight=WEIGHTS) == compute_expected(
        DBSCAN_CLUSTERER, None
    )
    with sklearn.config_context(enable_metadata_routing=False):
        assert scorer(DBSCAN_CLUSTERER, X, sample_weight=WEIGHTS) == compute_expected(DBSCAN_CLUSTERER)


def test_aliased_fit_weights_are_used_or_raise(metadata_routing):
    clusterer = clone(DBSCAN_CLUSTERER).set_fit_request(sample_weight="counts")
    scorer = clustering_scorer("CHI")
    with pytest.raises(ValueError, match="fit_sample_weight='counts'"):
        cross_validate_once(clusterer, scorer, counts=WEIGHTS)
    scorer.set_score_request(fit_sample_weight="counts")
    assert cross_validate_once(clusterer, scorer, counts=WEIGHTS) == compute_expected(
        DBSCAN_CLUSTERER, WEIGHTS, None
    )
    scorer = clustering_scorer("CHI").set_score_request(sample_weight="counts")
    assert cross_validate_once(clusterer, scorer, counts=WEIGHTS) == compute_expected(DBSCAN_CLUSTERER)


def test_an_unweighted_metric_must_decline_the_weights(metadata_routing):
    scorer = clustering_scorer("precision@3")
    with pytest.raises(UnsetMetadataPassedError, match="set_score_request"):
        cross_validate_once(DBSCAN_CLUSTERER, scorer, sample_weight=WEIGHTS)
    actual = cross_validate_once(
        DBSCAN_CLUSTERER, scorer.set_score_request(sample_weight=False), sample_weight=WEIGHTS
    )
    assert actual == compute_expected(DBSCAN_CLUSTERER, WEIGHTS, None, "precision@3")


def test_without_auto_requests_the_request_must_be_explicit(metadata_routing):
    clusterer = clone(KMEANS).set_fit_request(sample_weight=True)
    with sklearn.config_context(enable_metadata_auto_requests=False), pytest.raises(UnsetMetadataPassedError):
        cross_validate_once(clusterer, clustering_scorer("CHI"), sample_weight=WEIGHTS)


def test_invalid_requests_raise():
    scorer = clustering_scorer("CHI")
    with pytest.raises(RuntimeError, match="enable_metadata_routing"):
        scorer.set_score_request(sample_weight=True)
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(TypeError, match="sample_wieght"):
            scorer.set_score_request(sample_wieght=True)
        with pytest.raises(ValueError, match="alias"):
            scorer.set_score_request(sample_weight="not an identifier")
        assert cross_validate_once(KMEANS, scorer, sample_weight=WEIGHTS) == compute_expected(KMEANS)


def test_a_scorer_pickled_by_0_1_0_gets_the_weights(metadata_routing):
    scorer = pickle.loads(PICKLED_BY_0_1_0)
    assert cross_validate_once(DBSCAN_CLUSTERER, scorer, sample_weight=WEIGHTS) == compute_expected(
        DBSCAN_CLUSTERER
    )
