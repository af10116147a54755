"""The contents and size of a saved state, and the migration of states from earlier releases."""

import copy
import ipaddress
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.distributed.checkpoint as checkpoint

import xp_cluster_metrics as xcm
from tests.support.accumulators import COPY_FUNCTIONS, make_accumulator
from tests.support.helpers import (
    compute_score_or_none,
    corrupt_labels,
    make_blobs,
    measure_peak_mib,
    to_floats,
)

RELEASED_DIRECTORY = Path(__file__).parent / "released"
X, Y_PRED = make_blobs(60, 2, 3)
Y_TRUE = corrupt_labels(Y_PRED)


@pytest.mark.parametrize("copy_accumulator", COPY_FUNCTIONS)
def test_sparse_samples_stay_sparse(copy_accumulator):
    features = scipy.sparse.random_array((200, 5000), density=0.002, format="csr", rng=0)
    accumulator = xcm.Accumulator("SI", keep_rows=True)
    accumulator.update(features, np.arange(200) % 3)
    assert len(pickle.dumps(copy_accumulator(accumulator))) < 2 * len(pickle.dumps(features))
    assert copy_accumulator(accumulator).compute() == pytest.approx(accumulator.compute())


def test_sparse_index_out_of_range_is_rejected():
    accumulator = xcm.Accumulator("SI", keep_rows=True)
    accumulator.update(scipy.sparse.csr_array(X), Y_PRED)
    state = accumulator.state_dict()
    state["rows.indices"][0] = 2
    with pytest.raises(ValueError):
        accumulator.load_state_dict(state)


@pytest.mark.parametrize("copy_accumulator", COPY_FUNCTIONS)
def test_huge_codebook_stores_only_the_labels_in_use(backend, copy_accumulator):
    codes, codebook_size = Y_PRED * 2**28, 2**30
    metrics = ["MSEI", "DRI", "ARI", "cluster_usage"]
    accumulator = xcm.Accumulator(metrics, n_clusters=codebook_size, n_classes=codebook_size)
    for row_slice in (slice(0, 2), slice(2, None)):
        accumulator.update(*(backend.to_array(x[row_slice]) for x in (X, codes, Y_TRUE)))
        accumulator = copy_accumulator(accumulator)
    expected = xcm.evaluate(X, codes, Y_TRUE, metrics=metrics, n_clusters=codebook_size)
    assert to_floats(accumulator.compute()) == pytest.approx(expected, rel=1e-4)
    actual = xcm.mean_squared_error_index(
        backend.to_array(X), backend.to_array(codes), n_clusters=codebook_size
    )
    assert float(actual) == pytest.approx(expected["MSEI"], rel=1e-4)
    with pytest.raises(ValueError, match="outside"):
        accumulator.update(
            backend.to_array(X), backend.to_array(codes + codebook_size), backend.to_array(Y_TRUE)
        )


def test_dense_and_indexed_states_merge_in_either_order():
    def accumulate_rows(row_slice, working_memory):
        accumulator = xcm.Accumulator(["CHI", "ARI"], n_clusters=5000, n_classes=3)
        with xcm.config(working_memory=working_memory):
            accumulator.update(X[row_slice], 4000 - Y_PRED[row_slice], Y_TRUE[row_slice])
        return accumulator

    expected = pytest.approx(xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=["CHI", "ARI"]))
    for first, second in ((2**10, None), (None, 2**10)):
        merged = accumulate_rows(slice(0, 25), first).merge(accumulate_rows(slice(25, None), second))
        assert merged.compute() == expected


def test_new_labels_do_not_copy_the_state():
    accumulator, features = xcm.Accumulator("CHI"), make_blobs(20_000, 64)[0]
    accumulator.update(features, np.arange(20_000) // 2)
    new_labels = iter(range(10_000, 20_000, 4))
    assert (
        measure_peak_mib(lambda: accumulator.update(features[:8], np.arange(8) // 2 + next(new_labels))) < 0.2
    )
    labels = np.r_[np.arange(20_000) // 2, np.arange(16) // 2 + 10_000]
    expected = xcm.calinski_harabasz_index(np.r_[features, features[:8], features[:8]], labels)
    assert accumulator.compute()["CHI"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metrics", "batch", "message"),
    [
        ("AMI", {"sample_weight": np.full(60, 0.3)}, "fractions"),
        ("DBCV", {"sample_weight": np.full(60, 0.3)}, "fractions"),
        ("ARI", {"sample_weight": np.full(60, 1e80)}, "too many"),
        ("c_index", {"sample_weight": np.full(60, 416)}, "rank every pair"),
        ("DRI", {"X": X * [1e200, 1e-200]}, "underflow"),
    ],
)
def test_update_rejects_a_batch_on_which_compute_would_fail(metrics, batch, message):
    accumulator = xcm.Accumulator(metrics, keep_rows=True)
    arrays = {"X": X, "y_pred": Y_PRED, "y_true": Y_TRUE}
    accumulator.update(**(arrays | {"X": X * [1, 1e-90]}))
    expected = accumulator.compute()
    with pytest.raises(ValueError, match=message):
        accumulator.update(**(arrays | batch))
    assert accumulator.compute() == expected


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({"metrics": "mBO", "background": "sky"}, Y_PRED, "can't match"),
        ({"metrics": "kNN", "reference": (X[:, :1], Y_PRED)}, Y_PRED, "columns"),
        ({"metrics": "kNN", "reference": (X, Y_PRED.astype(str))}, Y_PRED, "different types"),
        ({"metrics": "CHI"}, np.array([ipaddress.ip_address(1)] * 60), "can't save labels"),
    ],
)
def test_first_update_rejects_a_batch_on_which_compute_or_saving_would_fail(options, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xcm.Accumulator(keep_rows=True, **options).update(X, labels, labels)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint_restores_a_tuple_and_rejects_a_flat_state(tmp_path):
    saved, restored = xcm.Accumulator("CHI"), xcm.Accumulator("CHI")
    saved.update(torch.tensor(X), torch.tensor(Y_PRED))
    checkpoint.save({"flat": saved, "tuple": (saved.state_dict(),)}, checkpoint_id=tmp_path)
    with pytest.raises(BaseException, match=r"give it \(state_dict\(\),\)"):
        checkpoint.load({"flat": restored}, checkpoint_id=tmp_path)
    checkpoint.load(state := {"tuple": (restored.state_dict(),)}, checkpoint_id=tmp_path)
    restored.load_state_dict(*state["tuple"])
    assert restored.compute() == saved.compute()


def test_updates_do_not_change_a_saved_state(torch_backend):
    features, labels = torch_backend.to_array(X), torch_backend.to_array(Y_PRED)
    accumulator = make_accumulator("CHI", features, labels)
    state, restored = accumulator.state_dict(), accumulator.clone_empty()
    accumulator.update(features[:2] + 9, labels[:2])
    restored.load_state_dict(state)
    assert float(restored.compute()["CHI"]) == pytest.approx(compute_score_or_none("CHI", X, Y_PRED))


def test_updates_do_not_change_a_loaded_state():
    features, labels = torch.tensor(X), torch.tensor(Y_PRED)
    accumulator = make_accumulator("CHI", features, labels)
    state = accumulator.state_dict()
    accumulator.load_state_dict(state)
    accumulator.update(features[:2] + 9, labels[:2])
    accumulator.load_state_dict(state)
    assert float(accumulator.compute()["CHI"]) == pytest.approx(compute_score_or_none("CHI", X, Y_PRED))


def test_state_of_format_version_1_loads():
    accumulator = xcm.Accumulator(["MSEI", "DRI", "ARS", "SI", "scott_symons_index"], keep_rows=True)
    accumulator.load_state_dict(json.loads((RELEASED_DIRECTORY / "state_version_1.json").read_text()))
    expected = {"MSEI": 0.25, "DRI": 17, "ARS": 0, "SI": 47 / 63, "scott_symons_index": 4 * np.log(0.25)}
    assert accumulator.compute() == pytest.approx(expected)


def test_numpy_scalar_labels_are_saved_as_builtin_types():
    accumulator = xcm.Accumulator(["CHI"])
    accumulator.update(X, list(np.array(list("abcdef"))[Y_PRED]))
    assert {type(label) for label in accumulator.state_dict()["moments.labels"]} == {str}


def load_version_2(name, accumulator):
    """The file holds the `state_dict` of each accumulator below, as written by commit 5fbb5b1."""
    accumulator.load_state_dict(json.loads((RELEASED_DIRECTORY / "state_version_2.json").read_text())[name])
    return accumulator


def test_version_2_item_means_continue():
    accumulator = load_version_2("items", xcm.Accumulator("ARI", batch_dims=1))
    accumulator.update(y_pred=Y_PRED[None], y_true=Y_PRED[None])
    assert accumulator.compute()["ARI"] == pytest.approx((xcm.adjusted_rand_score(Y_TRUE, Y_PRED) + 1) / 2)


def test_version_2_after_an_all_ignored_batch_with_a_new_label():
    accumulator = load_version_2("ignored", xcm.Accumulator(["CHI", "ARI"], ignore_index=255))
    expected = {
        "CHI": xcm.calinski_harabasz_index(np.r_[X, X[:2]], np.r_[Y_PRED, 3, 3]),
        "ARI": xcm.adjusted_rand_score(Y_TRUE, Y_PRED),
    }
    assert pickle.loads(pickle.dumps(accumulator)).compute() == pytest.approx(expected)


def test_version_2_stored_rows_keep_scoring_y_pred_until_reset():
    accumulator = load_version_2("retrieval", xcm.Accumulator(["NMI", "MAP@R"], keep_rows=True))
    accumulator = pickle.loads(pickle.dumps(accumulator))
    with pytest.warns(UserWarning, match="score y_pred until reset"):
        accumulator.update(X + 0.1, Y_PRED, Y_TRUE)
    assert accumulator.compute()["MAP@R"] == pytest.approx(
        xcm.map_at_r(np.r_[X, X + 0.1], np.r_[Y_PRED, Y_PRED])
    )
    accumulator.reset()
    accumulator.update(X, Y_PRED, Y_TRUE)
    assert accumulator.compute()["MAP@R"] == pytest.approx(xcm.map_at_r(X, Y_TRUE))


def test_version_2_item_means_keep_scoring_y_pred():
    accumulator = load_version_2("retrieval_items", xcm.Accumulator("MAP@R", batch_dims=1))
    with pytest.warns(UserWarning, match="score y_pred until reset"):
        accumulator.update(X[None], Y_PRED[None], Y_TRUE[None])
    assert accumulator.compute()["MAP@R"] == pytest.approx(xcm.map_at_r(X, Y_PRED))


def test_version_2_collection_members_lack_the_options_of_y_true():
    accumulator = load_version_2("member", xcm.Accumulator("CHI", n_clusters=3, n_classes=3, ignore_index=9))
    accumulator.update(X + 1, Y_PRED, Y_TRUE)
    expected = xcm.calinski_harabasz_index(np.r_[X, X + 1], np.r_[Y_PRED, Y_PRED])
    assert pickle.loads(pickle.dumps(accumulator)).compute()["CHI"] == pytest.approx(expected)


# X, y_pred, y_true and weights. The pickles of release 0.1.0 contain the first eight rows.
PICKLED_INPUTS = (
    np.array([[0, 1], [2, 0], [1, 3], [9, 9], [7, 8], [8, 5], [40, 40], [3, 2], [6, 7], [0, 9], [1, 8.0]]),
    np.array([0, 0, 0, 1, 1, 1, -1, 0, 1, 2, 2]),
    np.array([0, 0, 1, 1, 1, 1, 0, 0, 0, 1, 0]),
    np.array([1, 2, 1, 1, 3, 1, 1, 2, 1, 2, 1]),
)


def approx_pickled_scores(row_count, metrics):
    *inputs, weights = (x[:row_count] for x in PICKLED_INPUTS)
    return pytest.approx(
        xcm.evaluate(*inputs, metrics=metrics, noise_label=-1, sample_weight=weights), rel=1e-9
    )


def test_accumulator_pickled_by_0_1_0_continues():
    metrics = {"MSEI": None, "DRI": None, "ARS": None, "SI": {"metric": "manhattan"}}
    accumulator = pickle.loads((RELEASED_DIRECTORY / "accumulator_0_1_0.pickle").read_bytes())
    assert accumulator.compute() == approx_pickled_scores(8, metrics)
    features, y_pred, y_true, weights = (x[8:] for x in PICKLED_INPUTS)
    accumulator.update(features, np.array(["b", "a", "c"])[y_pred], y_true, sample_weight=weights)
    blank = xcm.Accumulator(metrics, noise_label="noise", keep_rows=True)
    for instance in (accumulator, copy.deepcopy(accumulator), blank.merge(accumulator)):
        assert instance.compute() == approx_pickled_scores(11, metrics)


def test_torchmetrics_score_pickled_by_0_1_0_continues():
    metrics = ["CHI", "DRI", "NMIS"]
    metric = pickle.loads((RELEASED_DIRECTORY / "clustering_score_0_1_0.pickle").read_bytes())
    assert to_floats(metric.compute()) == approx_pickled_scores(8, metrics)
    metric.update(*(torch.tensor(x[8:]) for x in PICKLED_INPUTS))
    assert to_floats(metric.clone().compute()) == approx_pickled_scores(11, metrics)
    metric.reset()
    assert to_floats(metric(*map(torch.tensor, PICKLED_INPUTS))) == approx_pickled_scores(11, metrics)
