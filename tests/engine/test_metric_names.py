"""Short metric names, and the suggestions for unknown ones."""

import pytest

import xp_cluster_metrics as xcm

AMBIGUOUS_NAMES = {"tau", "gamma", "gplus", "g_plus", "precision", "recall"}


def test_a_name_without_its_suffix_is_accepted_unless_it_is_ambiguous():
    for name, metric in xcm.METRICS.items():
        short_name = name.removesuffix("_index").removesuffix("_score")
        if short_name in AMBIGUOUS_NAMES:
            with pytest.raises(ValueError, match=f"ambiguous.*'{name}'"):
                xcm.METRICS[short_name]
        elif name != "variation_of_information_score":  # its short name is another metric's full name
            assert xcm.METRICS[short_name] is metric


def test_scores_have_the_keys_that_were_passed():
    aliases = {"Davies-Bouldin": "DBI", "v_measure": "VMS", "adjusted rand index": "ARS", "mcnemar": "MNS"}
    inputs = [[0], [1], [4], [6]], [0, 0, 1, 1], [0, 1, 1, 1]
    expected = xcm.evaluate(*inputs, metrics=aliases.values())
    assert xcm.evaluate(*inputs, metrics=list(aliases)) == {key: expected[x] for key, x in aliases.items()}


@pytest.mark.parametrize("name", ["BIC", "AUC", "FID", "PSI", "LISI", "CKA", "foo_index", "score", ""])
def test_an_unrelated_name_gets_no_suggestion(name):
    with pytest.raises(ValueError, match=r"See xcm\.METRICS"):
        xcm.METRICS[name]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("MSE", "MSEI"), ("dunnn", "dunn_index"), ("silhoutte", "silhouette_index"), ("recal@5", "recall_at_k")],
)
def test_a_misspelled_name_gets_a_suggestion(name, expected):
    with pytest.raises(ValueError, match=f"Did you mean .*'{expected}'"):
        xcm.METRICS[name]
