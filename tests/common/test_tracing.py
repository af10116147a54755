"""Graphs from `make_fx` and `torch.export`, and tensor subclasses from `torch.distributed`."""

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import xp_cluster_metrics as xcm
from tests.support.helpers import corrupt_labels, make_blobs, to_floats

FEATURES, LABELS = make_blobs(200, 3, 4)
ARRAYS = tuple(map(torch.tensor, (FEATURES, LABELS, corrupt_labels(LABELS))))
METRIC_NAMES = ["MSEI", "CHI", "DBI", "LDRI", "wemmert_gancarski_index", "ARI", "NMI"]


class ScoreModule(torch.nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        self.name, self.options = name, {"n_clusters": 4, "n_classes": 3} | options

    def forward(self, X, y_pred, y_true):
        return xcm.evaluate(X, y_pred, y_true, metrics=self.name, **self.options)[self.name]


@pytest.mark.parametrize("name", METRIC_NAMES)
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}])
def test_make_fx_records_the_computation(name, options):
    score, new_inputs = ScoreModule(name), (ARRAYS[0].flip(0), ARRAYS[1], ARRAYS[2].flip(0))
    assert float(make_fx(score, **options)(*ARRAYS)(*new_inputs)) == pytest.approx(float(score(*new_inputs)))


@pytest.mark.parametrize(
    "score", [ScoreModule("DI"), ScoreModule("CHI", n_clusters=None), ScoreModule("ACC")]
)
def test_make_fx_rejects_a_call_that_syncs(score):
    with pytest.raises(ValueError, match="traced"):
        make_fx(score)(*ARRAYS)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in [*METRIC_NAMES, "scott_symons_index"]),
        ("DBI", {"noise_label": 0}),
        ("ARI", {"ignore_index": 0}),
    ],
)
def test_export_with_a_dynamic_batch(name, options):
    # A named dimension requires torch to prove every guard. It can't prove one of Scott-Symons', which holds.
    dimension = torch.export.Dim.AUTO if name == "scott_symons_index" else torch.export.Dim("n", min=2)
    score, dynamic_shapes = ScoreModule(name, **options), [{0: dimension}] * 3
    exported = torch.export.export(score, ARRAYS, dynamic_shapes=dynamic_shapes).module()
    for row_count in (37, 70_000):
        new_inputs = [torch.cat([x] * 350)[:row_count] for x in ARRAYS]
        assert float(exported(*new_inputs)) == pytest.approx(float(score(*new_inputs)))


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_results_of_functional_collectives(process_group):
    from torch.distributed._functional_collectives import all_reduce

    def reduce_inputs():
        return [all_reduce(x, "sum", process_group) for x in ARRAYS]

    metrics = ["CHI", "SI", "ARI", "recall@1"]
    expected = xcm.evaluate(*ARRAYS, metrics=metrics)
    assert xcm.evaluate(*reduce_inputs(), metrics=metrics) == expected
    accumulator = xcm.Accumulator(metrics, keep_rows=True)
    accumulator.update(*reduce_inputs())
    assert to_floats(accumulator.compute()) == pytest.approx(to_floats(expected))
    X = ARRAYS[0].clone().requires_grad_()
    gradients = (
        torch.autograd.grad(xcm.mean_squared_error_index(x, ARRAYS[1]), X)[0]
        for x in (X, all_reduce(X, "sum", process_group))
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("index", range(3))
def test_a_dtensor_is_rejected_with_a_remedy(process_group, index):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    arrays = list(ARRAYS)
    arrays[index] = distribute_tensor(arrays[index], init_device_mesh("cpu", (1,)), [Shard(0)])
    with pytest.raises(TypeError, match=r"\.full_tensor\(\)"):
        xcm.evaluate(*arrays, metrics=["CHI", "ARI"])
