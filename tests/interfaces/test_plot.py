"""The silhouette, contingency and sweep plots."""

import pickle
from itertools import pairwise

import matplotlib
import numpy as np
import pytest

import xp_cluster_metrics as xcm
from tests.support.candidates import make_kmeans_candidates
from tests.support.helpers import compute_score_or_none, make_blobs
from xp_cluster_metrics import plot

matplotlib.use("agg")
X, Y_PRED = make_blobs(200, 6, 4, separation=5)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plot.plt.close("all")


def get_texts(labels):
    return [label.get_text() for label in labels]


def test_plots_accept_every_backend_and_do_not_parse_labels_as_mathtext(backend):
    string_labels = np.array(["$a^$", r"\b", "_c", "d"])[Y_PRED]
    left, right = plot.plt.subplots(1, 2)[1]
    assert plot.silhouette(backend.to_array(X), string_labels, ax=left) is left
    assert plot.contingency(backend.to_array(Y_PRED), string_labels, ax=right) is right
    left.figure.canvas.draw()
    assert (
        get_texts(left.get_yticklabels()) == get_texts(right.get_xticklabels()) == ["$a^$", r"\b", "_c", "d"]
    )
    assert (right.images[0].get_array() == np.eye(4)).all()
    assert left.lines[1].get_xdata()[0] == pytest.approx(compute_score_or_none("SI", X, Y_PRED), abs=1e-5)


def test_plots_downsample_large_inputs():
    features, labels = make_blobs(200_000, 4, 500)
    ax = plot.silhouette(features, labels, metric="cosine")
    assert sum(len(path.vertices) for path in ax.collections[0].get_paths()) < 20_000
    assert len(ax.get_yticks()) <= 60
    assert plot.contingency(labels, labels // 2).images[0].get_array().shape == (300, 250)


def test_sweep_marks_the_best_candidate():
    comparison = xcm.compare(X, make_kmeans_candidates(X), metrics=["SI", "MSEI"])
    panels = comparison.plot()
    assert [panel.get_title() for panel in panels] == ["SI (higher is better)", "MSEI (elbow)"]
    assert [panel.lines[1].get_xdata()[0] for panel in panels] == [4, 4]
    shared_ax = comparison.plot(ax=plot.plt.subplots()[1])
    assert get_texts(shared_ax.get_legend().get_texts()) == ["SI", "MSEI"]


def test_sweep_marks_weak_elbows_and_excluded_candidates():
    features = make_blobs(200, 2, 1)[0]
    candidates = make_kmeans_candidates(features) | {10: np.where(np.arange(200) < 50, Y_PRED, -1)}
    (panel,) = xcm.compare(features, candidates, metrics="MSEI", noise_label=-1).plot()
    assert panel.get_title() == "MSEI (weak elbow)"
    assert [list(line.get_xdata()) for line in panel.lines if line.get_marker() == "x"] == [[10]]


def test_silhouette_rejects_sample_size():
    with pytest.raises(TypeError, match="sample_size"):
        plot.silhouette(X, Y_PRED, sample_size=5)


@pytest.mark.parametrize("figure_size", [None, (5, 4)])
@pytest.mark.parametrize("label_format", ["{}", "{}_card_$payment^$_was_not_updated_after_the_transfer"])
def test_tick_labels_do_not_overlap(figure_size, label_format):
    features, labels = make_blobs(770, 4, 77)
    string_labels = np.array([label_format.format(k) for k in labels])
    for plot_function, first_input in ((plot.silhouette, features), (plot.contingency, string_labels)):
        ax = plot_function(
            first_input,
            string_labels,
            ax=figure_size and plot.plt.subplots(figsize=figure_size, layout="constrained")[1],
        )
        ax.figure.canvas.draw()
        for tick_labels in (ax.get_yticklabels(), ax.get_xticklabels())[
            : 1 + (plot_function is plot.contingency)
        ]:
            assert len(tick_labels) == 77 if figure_size is None else len(tick_labels) > 5
            assert not any(
                a.get_window_extent().overlaps(b.get_window_extent()) for a, b in pairwise(tick_labels)
            )


def test_zooming_shows_omitted_tick_labels():
    labels = np.arange(500)
    ax = plot.contingency(labels, labels)
    ax.set_xlim(99.5, 109.5)
    assert get_texts(ax.get_xticklabels()) == list(map(str, range(100, 110)))


def test_the_contingency_plot_pools_masks_and_ignores_a_class():
    masks = np.arange(24).reshape(2, 3, 4) % 3
    ax = xcm.plot.contingency(masks, masks, batch_dims=0, ignore_index=0)
    assert ax.images[0].get_array().tolist() == [[1, 0], [0, 1]]


def test_sweep_title_names_a_distance_that_differs_from_the_requested_metric():
    comparison = xcm.compare(X, make_kmeans_candidates(X), y_true=Y_PRED, metric="cosine")
    assert comparison.plot()[1].get_title() == "CHI, euclidean (higher is better)"


def test_pickled_figures_name_the_module_of_the_release():
    figure = xcm.plot.contingency(["a", "b"], [0, 1]).figure
    assert b"xp_cluster_metrics.plot_ticks" in pickle.dumps(figure)
