"""After any accepted batch, an accumulator can be computed, saved and loaded. A rejected batch is a no-op."""

import datetime
import decimal
import enum
import uuid

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import xp_cluster_metrics as xcm
from tests.support.accumulators import copy_via_merge, copy_via_pickle, copy_via_torch_save
from tests.support.helpers import to_floats
from xp_cluster_metrics.errors import NoRowsError

pytestmark = pytest.mark.filterwarnings(
    "ignore::xp_cluster_metrics.UndefinedMetricWarning", "ignore:.* for a float"
)

Color = enum.StrEnum("Color", ["a", "b", "c", "d", "e", "f"])
LABEL_KINDS = {
    "int": list(range(6)),
    "str": list("abcdef"),
    "bytes": [b"a" * byte_count for byte_count in range(6)],
    "enum": list(Color),
    "date": [datetime.date(2020, 1, day) for day in range(1, 7)],
    "timestamp": list(pd.date_range("2020-01-01", periods=6, tz="UTC")),
    "timedelta": [datetime.timedelta(hours=hours) for hours in range(6)],
    "decimal": list(map(decimal.Decimal, range(6))),
    "uuid": [uuid.UUID(int=value) for value in range(6)],
    "tuple": [("run", value) for value in range(6)],
    "interval": list(pd.interval_range(0, 6)),
    "period": list(pd.period_range("2020-01", periods=6, freq="M")),
}
METRIC_NAMES = [
    *("MSEI", "CHI", "DRI", "scott_symons_index", "ratkowsky_lance_index"),
    *("ARI", "AMI", "NMI", "ACC", "mBO", "cluster_perplexity"),
    *("SI", "DBI", "DBCV", "c_index", "kNN@3", "MAP@R", "connectivity_index"),
]
FEATURE_CONVERTERS = [
    *[np.asarray, torch.tensor] * 3,
    lambda X: X.clip(-1e4, 1e4).astype(np.float16),
    lambda X: torch.tensor(X.clip(-1e4, 1e4)).bfloat16(),
    lambda X: torch.tensor(X.clip(-1e4, 1e4)).long(),
    scipy.sparse.csr_array,
]


def make_options(rng, label_kind):
    labels, options = LABEL_KINDS[label_kind], {}
    if label_kind == "tuple":  # `noise_label` and `ignore_index` reject tuples as collections
        return options
    if rng.random() < 0.4:
        options["noise_label"] = labels[5]
    if rng.random() < 0.4:
        options["ignore_index"] = labels[0]
    if label_kind == "int":
        for name in ("n_clusters", "n_classes"):
            if rng.random() < 0.5:
                options[name] = int(rng.choice([6, 50, 2**40]))
    return options


def make_batch(rng, labels):
    row_count = rng.choice([1, 2, 5, 20])
    X = rng.normal(size=(row_count, 2)) * rng.choice([1, 1e-200, 1e200], 2, p=[0.9, 0.07, 0.03])
    y_pred, y_true = (
        pd.Series([labels[i] for i in rng.choice(rng.choice(6, rng.integers(1, 5)), row_count)])
        for _ in range(2)
    )
    weights = None
    if rng.random() < 0.3:
        weights = rng.integers(3, size=row_count) * rng.choice([1, 1, 0, 0.3, 1e14, 1e80]).item()
        weights = weights.astype(int) * 2**61 if rng.random() < 0.1 and weights.max() < 3 else weights
    X = FEATURE_CONVERTERS[rng.integers(len(FEATURE_CONVERTERS))](X)
    return {"X": X, "y_pred": y_pred, "y_true": y_true, "sample_weight": weights}


def approx_scores_or_none(accumulator):
    try:
        return pytest.approx(to_floats(accumulator.compute()), rel=1e-6, abs=1e-9, nan_ok=True)
    except NoRowsError:
        return None


def assert_scores_equal(accumulator, expected, seed):
    if expected is None:
        assert approx_scores_or_none(accumulator) is None, seed
    else:
        assert to_floats(accumulator.compute()) == expected, seed


def check_random_stream(seed):
    rng = np.random.default_rng(seed)
    label_kind = "int" if seed % 2 else rng.choice(list(LABEL_KINDS))
    metrics = rng.choice(METRIC_NAMES, rng.integers(1, 4), replace=False).tolist()
    accumulator = xcm.Accumulator(metrics, keep_rows=True, **make_options(rng, label_kind))
    accepted_count, expected = 0, approx_scores_or_none(accumulator)
    for _ in range(4):
        try:
            accumulator.update(**make_batch(rng, LABEL_KINDS[label_kind]))
        except ValueError:
            pass  # a rejected batch must leave the scores as `expected`
        else:
            accepted_count += 1
            expected = approx_scores_or_none(accumulator)
        restored_accumulators = [
            copy(accumulator) for copy in (copy_via_torch_save, copy_via_pickle, copy_via_merge)
        ]
        for instance in (accumulator, *restored_accumulators):
            assert_scores_equal(instance, expected, seed)
        accumulator = restored_accumulators[rng.integers(len(restored_accumulators))]
    return accepted_count


@pytest.mark.parametrize("first_seed", range(0, 160, 40))
def test_an_accepted_batch_can_be_computed_saved_and_loaded(first_seed):
    accepted_count = sum(map(check_random_stream, range(first_seed, first_seed + 40)))
    assert accepted_count > 120
