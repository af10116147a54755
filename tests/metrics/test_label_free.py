"""The label-free family: accuracy on collapsed embeddings, and every interface with and without labels."""

import pickle

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import torch

import xp_cluster_metrics as xcm
from tests.reference import label_free as reference
from tests.support.helpers import corrupt_labels, make_blobs, measure_peak_mib, to_floats
from xp_cluster_metrics.scorer import clustering_scorer
from xp_cluster_metrics.torchmetrics import ClusteringScore, score_collection

NAMES = ["effective_rank", "uniformity"]
X, Y_PRED = make_blobs(60, 5, 3)
Y_TRUE = corrupt_labels(Y_PRED)
NOISE = np.random.default_rng(0).normal(size=(600, 96))
EMBEDDINGS = {
    "full rank": NOISE + 1,
    "rank 6": (NOISE[:, :6] + 1) @ NOISE[:6],
    "decaying spectrum": NOISE * np.logspace(0, -14, 96) @ np.linalg.qr(NOISE[:96]).Q,
    "zero columns": NOISE * (np.arange(96) < 5),
    "fewer rows than columns": NOISE[:30, :4] @ NOISE[:4],
    "one direction": NOISE + 1e5,
    "tight groups": NOISE[np.arange(600) % 5] + 1e-4 * NOISE,
}
TOLERANCES = {"float64": 1e-9, "float32": 1e-5}


def approx_scores(data, names=NAMES):
    return pytest.approx({name: getattr(reference, name)(data) for name in names}, rel=1e-9)


@pytest.mark.parametrize("case", EMBEDDINGS)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_effective_rank_of_collapsed_embeddings(case, dtype):
    data = EMBEDDINGS[case].astype(dtype)
    for center in (False, True):
        expected = reference.effective_rank(data.astype(float), center=center)
        accumulator = xcm.Accumulator("RankMe", center=center)
        for batch in np.split(data, [1, 20]):
            accumulator.update(batch)
        actual = [xcm.effective_rank(data, center=center), accumulator.compute()["RankMe"]]
        assert actual == pytest.approx([expected] * 2, rel=TOLERANCES[dtype])


@pytest.mark.parametrize("case", EMBEDDINGS)
@pytest.mark.parametrize(
    ("dtype", "kernels"), [("float64", "portable"), ("float32", "portable"), ("float32", "numba")]
)
def test_uniformity_of_collapsed_embeddings(case, dtype, kernels):
    data = EMBEDDINGS[case][:150].astype(dtype)
    for t in (1e-4, 2, 2000):
        with xcm.config(kernels=kernels, working_memory=2**19):
            actual = xcm.uniformity(data, t=t)
        expected = reference.uniformity(data.astype(float), t=t)
        assert actual == pytest.approx(expected, rel=TOLERANCES[dtype], abs=0)


def test_a_collapse_worsens_both_scores():
    full, collapsed = (xcm.evaluate(data, metrics=NAMES) for data in (NOISE, NOISE[:, :3] @ NOISE[:3]))
    assert full["effective_rank"] > 90 and collapsed["effective_rank"] < 3
    assert full["uniformity"] < collapsed["uniformity"]
    assert xcm.evaluate(NOISE[[0] * 9], metrics=NAMES) == {"effective_rank": 1, "uniformity": 0}


def test_labels_only_select_the_rows():
    for labels in ({}, {"y_pred": Y_PRED}, {"y_true": Y_TRUE}, {"y_pred": xcm.Soft(np.eye(3)[Y_PRED])}):
        assert xcm.evaluate(X, metrics=NAMES, **labels) == approx_scores(X)
    assert xcm.evaluate(X, y_true=Y_TRUE, metrics=NAMES, ignore_index=1) == approx_scores(X[Y_TRUE != 1])
    actual = xcm.evaluate(X, Y_PRED, Y_TRUE, metrics=NAMES, noise_label=0, ignore_index=1)
    assert actual == approx_scores(X[(Y_PRED != 0) & (Y_TRUE != 1)])


def test_lists_sparse_matrices_and_batches():
    for data in (X.tolist(), scipy.sparse.csr_array(X)):
        assert xcm.evaluate(data, metrics=NAMES) == approx_scores(X)
    batched = X.reshape(2, 3, 10, 5)
    assert xcm.evaluate(batched, metrics=NAMES, batch_dims=0) == approx_scores(X)
    scores = xcm.evaluate(batched, metrics=NAMES, batch_dims=1)
    assert {name: x[1] for name, x in scores.items()} == approx_scores(X[30:])
    accumulator = xcm.Accumulator(NAMES, batch_dims=1)
    accumulator.update(batched)
    assert accumulator.compute() == pytest.approx({name: x.mean() for name, x in scores.items()})


def test_dask_arrays():
    lazy = da.from_array(X, (25, 3))
    assert xcm.evaluate(lazy[lazy[:, 0] > 0], metrics=NAMES[0]) == approx_scores(X[X[:, 0] > 0], NAMES[:1])
    with pytest.raises(TypeError, match="Dask"):
        xcm.uniformity(lazy)


@pytest.mark.parametrize(
    ("other_metrics", "labels", "options"),
    [
        ([], {}, {}),
        ([], {"y_true": Y_TRUE}, {"ignore_index": 1}),
        (["CHI"], {"y_pred": Y_PRED}, {"noise_label": 0, "n_clusters": 4}),
        (["ARI"], {"y_pred": Y_PRED, "y_true": Y_TRUE}, {}),
        (["recall@1"], {"y_true": Y_TRUE}, {}),
        (["recall@1"], {"y_true": Y_TRUE}, {"n_clusters": 2}),
    ],
)
def test_merged_and_restored_accumulators_match_one_call(other_metrics, labels, options):
    metrics = [*NAMES, *other_metrics]
    accumulators = [xcm.Accumulator(metrics, keep_rows=True, center=True, **options) for _ in range(2)]
    for accumulator, row_slice in zip(accumulators, (slice(25), slice(25, None)), strict=True):
        accumulator.update(X[row_slice], **{name: y[row_slice] for name, y in labels.items()})
    merged = pickle.loads(pickle.dumps(accumulators[0])).merge(accumulators[1])
    expected = xcm.evaluate(X, metrics=metrics, center=True, **labels, **options)
    assert merged.compute() == pytest.approx(expected, rel=1e-9)


def test_weighted_stream_on_every_backend(backend):
    accumulator, weights = xcm.Accumulator("RankMe", n_clusters=1), np.arange(60) % 3
    for row_slice in (slice(30), slice(30, None)):
        accumulator.update(backend.to_array(X[row_slice]), sample_weight=backend.to_array(weights[row_slice]))
    expected = reference.effective_rank(X.repeat(weights, axis=0))
    assert float(accumulator.compute()["RankMe"]) == pytest.approx(
        expected, rel=1e-9 if backend.has_float64 else 1e-5
    )


def test_torchmetrics_without_labels():
    for score in (ClusteringScore(NAMES, keep_rows=True), score_collection(NAMES, keep_rows=True)):
        score.update(torch.tensor(X[:25]))
        assert to_floats(score(torch.tensor(X[25:]))) == approx_scores(X[25:])
        assert to_floats(score.compute()) == approx_scores(X)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("shape", [(4, 9), (9, 9), (30, 3)])
def test_effective_rank_gradient(shape, center):
    leaf = torch.tensor(NOISE[: shape[0], : shape[1]], requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: xcm.effective_rank(x, center=center), leaf, fast_mode=True)


@pytest.mark.parametrize("case", ["rank 6", "zero columns", "one direction"])
def test_float32_gradients_of_collapsed_embeddings(case):
    data = torch.tensor(EMBEDDINGS[case][:250], dtype=torch.float32, requires_grad=True)
    assert torch.autograd.grad(xcm.effective_rank(data), data)[0].isfinite().all()
    squares = torch.pdist(torch.nn.functional.normalize(data.double())) ** 2
    (expected,), (actual,) = (
        torch.autograd.grad(loss, data) for loss in ((-2 * squares).logsumexp(0), xcm.uniformity(data))
    )
    assert (actual - expected).norm() < 1e-5 * expected.norm()


def test_uniformity_stores_no_square_array():
    data, _ = make_blobs(2000, 8)
    with xcm.config(working_memory=2**22):
        assert measure_peak_mib(lambda: xcm.uniformity(data)) < 4


def test_undefined_scores():
    for score, cause in (
        (lambda: xcm.effective_rank(X * 0), "all zeros"),
        (lambda: xcm.effective_rank(X[[0] * 20], center=True), "all rows are equal"),
        (lambda: xcm.uniformity(X[:1]), "one row"),
    ):
        with pytest.warns(xcm.UndefinedMetricWarning, match=cause):
            assert score() == 0


def test_a_zero_row_is_rejected_unless_it_is_dropped():
    data, accumulator = np.r_[X, X[:1] * 0], xcm.Accumulator("uniformity", keep_rows=True)
    accumulator.update(data, sample_weight=np.arange(61) < 60)
    for function in (xcm.uniformity, accumulator.update):
        with pytest.raises(ValueError, match="row of zeros"):
            function(data)
    assert accumulator.compute() == approx_scores(X, NAMES[1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xcm.effective_rank(X, Y_PRED), "positional"),
        (lambda: xcm.effective_rank(X, noise_label=-1), "call evaluate"),
        (lambda: xcm.effective_rank(X, n_clusters=3), "no option"),
        (lambda: xcm.effective_rank(X, batch_dims=1), "batch axes"),
        (lambda: xcm.effective_rank(X * np.nan), "NaN"),
        (lambda: xcm.effective_rank(X[:0]), "no rows"),
        (lambda: xcm.uniformity(X * np.nan), "NaN"),
        (lambda: xcm.uniformity(X, t=0), "positive"),
        (lambda: xcm.evaluate(X, metrics=NAMES, noise_label=-1), "y_pred, which is None"),
        (lambda: xcm.evaluate(X, metrics=[*NAMES, "CHI"]), "y_pred"),
        (lambda: xcm.evaluate(X, Y_PRED, metrics=["RankMe", "SI"], metric="precomputed"), "precomputed"),
        (lambda: xcm.Accumulator("uniformity"), "keep_rows"),
        (lambda: xcm.compare(X, [Y_PRED], metrics=NAMES), "can't rank"),
        (lambda: clustering_scorer("uniformity"), "can't rank"),
    ],
)
def test_invalid_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_cluster_sizes_need_a_metric_that_reads_labels():
    accumulator = xcm.Accumulator("effective_rank")
    accumulator.update(X, Y_PRED)
    with pytest.raises(ValueError, match="reads y_pred"):
        accumulator.get_cluster_sizes()
    accumulator = xcm.Accumulator(["effective_rank", "MSEI"])
    accumulator.update(X, Y_PRED)
    assert accumulator.get_cluster_sizes().tolist() == np.bincount(Y_PRED).tolist()


def test_streams_accept_batched_soft_assignments():
    data = X.reshape(2, 30, 5)
    assignments = xcm.Soft(np.random.default_rng(0).dirichlet(np.ones(3), size=(2, 30)))
    metrics = ["MSEI", "effective_rank"]
    accumulator = xcm.Accumulator(metrics, batch_dims=1, batch_reduction="none")
    accumulator.update(data, assignments)
    expected = xcm.evaluate(data, assignments, metrics=metrics, batch_dims=1)
    for key, actual in accumulator.compute().items():
        np.testing.assert_allclose(actual, expected[key])


@pytest.mark.parametrize(("name", "scores_one_labeling"), [("NMI", False), ("CHI", True)])
@pytest.mark.parametrize("other_name", ["effective_rank", "kNN"])
def test_missing_y_pred_error_suggests_the_classes_only_for_metrics_of_X(
    name, scores_one_labeling, other_name
):
    with pytest.raises(ValueError, match="y_pred is None") as error:
        xcm.Accumulator([name, other_name], keep_rows=True).update(X, y_true=Y_TRUE)
    assert ("y_pred=classes" in str(error.value)) == scores_one_labeling
