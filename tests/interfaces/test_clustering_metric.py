"""`ClusteringMetric` as programs written for permetrics use it."""

import inspect
import pickle

import numpy as np
import pytest
import torch

import xp_cluster_metrics as xcm
from tests.support.helpers import (
    compute_score_or_none,
    corrupt_labels,
    list_metric_names,
    make_blobs,
    select_first_input,
)
from xp_cluster_metrics import ClusteringMetric

X, Y_PRED = make_blobs(120, 2, 3, separation=3)
Y_TRUE = corrupt_labels(Y_PRED)


@pytest.mark.parametrize("name", [name for name in list_metric_names() if name != "cluster_usage"])
def test_every_calling_convention_gives_the_same_float(name):
    metric = xcm.METRICS[name]
    instance = ClusteringMetric(Y_TRUE, Y_PRED, torch.tensor(X))
    inputs = {key: {"X": X, "y_true": Y_TRUE, "y_pred": Y_PRED}[key] for key in metric.inputs[::-1]}
    key = metric.alias or name
    scores = [
        getattr(instance, name)(),
        getattr(ClusteringMetric(), key)(**inputs),
        getattr(ClusteringMetric, f"calculate_{name}")(*reversed(inputs.values())),
        instance.get_metric_by_name(key)[key],
    ]
    assert {type(score) for score in scores} == {float}
    assert set(scores) == {compute_score_or_none(name, select_first_input(name, X, Y_TRUE), Y_PRED)}
    function = getattr(xcm, name)
    assert pickle.loads(pickle.dumps(function)) is function and function.__doc__
    method = getattr(xcm.ClusteringMetric, function.__name__)
    assert pickle.loads(pickle.dumps(method)) is method
    assert list(inspect.signature(function).parameters)[: len(inputs)] == list(metric.inputs)


def test_fallback_precedence_is_call_then_instance_then_declaration():
    instance = ClusteringMetric(X=X, y_pred=Y_PRED * 0, finite_value=3.0)
    assert (instance.CHI(), instance.CHI(finite_value=4.0), instance.CHI(None, None, True, 5.0)) == (3, 4, 5)
    with pytest.warns(xcm.UndefinedMetricWarning):
        assert ClusteringMetric(X=X, y_pred=Y_PRED * 0).DBI() == 1e10
    raising_instance = ClusteringMetric(X=X, y_pred=Y_PRED * 0, force_finite=False)
    assert raising_instance.CHI(force_finite=True, finite_value=1.0) == 1
    with pytest.raises(ValueError, match="undefined"):
        raising_instance.CHI()


def test_permetrics_keywords():
    instance = ClusteringMetric(X=X, y_pred=np.array(["a", "b", "c"])[Y_PRED])
    assert instance.SI(multi_output=True, chunk_size=7) == pytest.approx(xcm.silhouette_samples(X, Y_PRED))
    assert instance.DHI(chunk_size=5000) == pytest.approx(xcm.duda_hart_index(X, Y_PRED))
    assert instance.DI(X, Y_PRED, True) == xcm.dunn_index(X, Y_PRED, use_modified=True)
    overall_score, cluster_scores = instance.DBCVI(return_type="both")
    assert list(cluster_scores) == ["a", "b", "c"] and cluster_scores == instance.DBCVI(
        return_type="per-cluster"
    )
    assert overall_score == instance.DBCVI() == pytest.approx(np.mean(list(cluster_scores.values())))


def test_several_metrics():
    instance = ClusteringMetric(Y_TRUE, Y_PRED, X, noise_label=2, n_classes=3)
    actual = instance.get_metrics_by_list_names(
        ["SI", "FS", "MSEI"], [{"multi_output": True}, {"beta": 2}, None]
    )
    assert list(actual) == ["SI", "FS", "MSEI"] and len(actual["SI"]) == 120
    assert actual["FS"] == xcm.f_measure_score(Y_TRUE[Y_PRED < 2], Y_PRED[Y_PRED < 2], beta=2)
    assert instance.get_metrics_by_dict({"MSEI": None, "ARS": {"y_true": Y_PRED}}) == {
        "MSEI": actual["MSEI"],
        "ARS": 1,
    }


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: ClusteringMetric(x=X),
        lambda: ClusteringMetric(X=X, y_pred=Y_PRED).CHI(finite_val=1),
        lambda: ClusteringMetric(X=X, y_pred=Y_PRED).CHI(multi_output=True),
        lambda: ClusteringMetric(X=X, y_pred=Y_PRED).CHI(y_true=Y_PRED),
        lambda: ClusteringMetric().CHI(X, X=X),
    ],
)
def test_invalid_keywords_raise(invalid_call):
    with pytest.raises(TypeError):
        invalid_call()


def test_support_has_all_of_permetrics_aliases(capsys):
    aliases = """BHI CHI XBI DBI BRI DRI KDI DI LDRI LSRI SI SSEI MSEI DHI BI RSI DBCVI HI
    MIS NMIS RaS ARS FMS HS CS VMS PrS ReS FS CDS HGS JS KS MNS PhS RTS RRS SS1S SS2S
    PuS EnS TauS GAS GPS"""
    assert set(aliases.split()) <= ClusteringMetric.get_support("all", verbose=False).keys()
    assert ClusteringMetric.get_support("DRI") == {"type": "max", "range": "[1, +inf)", "best": "unknown"}
    assert capsys.readouterr().out.startswith("DRI")
    with pytest.raises(ValueError, match="no metric"):
        ClusteringMetric.get_support("RMSE")


@pytest.mark.parametrize(
    ("alias", "method", "name"),
    [
        ("CI", "c_index", "c_index"),
        ("MRI", "mcclain_rao_index", "mcclain_rao_index"),
        ("GPI", "gplus_index", "g_plus_index"),
        ("GAI", "gamma_index", "baker_hubert_gamma_index"),
        ("TauI", "tau_index", "tau_index"),
        ("VIS", "variation_of_information_score", "variation_of_information_score"),
    ],
)
def test_names_added_by_permetrics_2_2(alias, method, name):
    inputs = (select_first_input(name, X, Y_TRUE), Y_PRED)
    instance = ClusteringMetric(Y_TRUE, Y_PRED, X)
    accumulator = xcm.Accumulator([alias, method], keep_rows=True)
    accumulator.update(X, Y_PRED, Y_TRUE)
    scores = [
        *(getattr(instance, key)() for key in (alias, method, name)),
        *(getattr(ClusteringMetric, f"calculate_{key}")(*inputs) for key in (method, name)),
        pickle.loads(pickle.dumps(getattr(ClusteringMetric, f"calculate_{method}")))(*inputs),
        *instance.get_metrics_by_list_names([alias, method]).values(),
        *xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=[alias, method]).values(),
        *accumulator.compute().values(),
    ]
    assert scores == pytest.approx([getattr(xcm, name)(*inputs)] * len(scores))
    for key in (alias, method, name):
        assert ClusteringMetric.get_support(key, verbose=False) == ClusteringMetric.SUPPORT[alias]
    if alias != "VIS":  # version 0.1.0 listed the others under their function names
        assert ClusteringMetric.SUPPORT[name] == ClusteringMetric.SUPPORT[alias]


def test_vis_is_in_bits_and_variation_of_information_in_nats():
    independent_halves = ClusteringMetric([0, 0, 1, 1], [0, 1, 0, 1])
    assert independent_halves.VIS() == pytest.approx(2)
    assert independent_halves.variation_of_information() == pytest.approx(2 * np.log(2))
