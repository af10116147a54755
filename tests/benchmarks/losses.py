"""Forward and backward passes, compared with the same loss written directly in torch."""

from functools import partial

import torch

import xp_cluster_metrics as xcm
from tests.benchmarks.harness import format_ratio, make_blobs, measure_ms, print_header, print_row
from tests.benchmarks.torch_baselines import BASELINES


def run_forward_and_backward(compute_loss, X, *arguments):
    X.grad = None
    compute_loss(X, *arguments).backward()


def run_benchmark(factor=1.0):
    column_names = "loss (rows x columns, K)", "xcm, ms", "torch by hand, ms", "ratio", "target"
    print_header("Losses, forward and backward", *column_names)
    for name in ("MSEI", "LDRI", "SI"):
        baseline = BASELINES[name]
        for row_count, target in ((4096, 2), (256, 1)):
            shape = [round(x * factor) for x in (row_count, 128, 10)]
            X, labels = map(torch.from_numpy, make_blobs(*shape))
            X, function = X.requires_grad_(), getattr(xcm, xcm.METRICS[name].name)
            torch.testing.assert_close(
                function(X, labels).float(), baseline(X, labels, shape[2]), rtol=1e-3, atol=0
            )
            library_ms = measure_ms(partial(run_forward_and_backward, function, X, labels))
            baseline_ms = measure_ms(partial(run_forward_and_backward, baseline, X, labels, shape[2]))
            title = "{} {:,}x{}, {}".format(name, *shape)
            print_row(title, library_ms, baseline_ms, format_ratio(baseline_ms / library_ms), target)
