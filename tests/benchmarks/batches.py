"""Scores for each item of a batch, and a loss on soft assignments."""

from functools import partial

import genieclust
import torch

import xp_cluster_metrics as xcm
from tests.benchmarks.harness import (
    format_ratio,
    make_blobs,
    make_labelings,
    measure_ms,
    print_header,
    print_row,
)
from tests.benchmarks.torch_baselines import compute_soft_squared_error


def compute_library_loss(X, soft_assignments):
    return xcm.mean_squared_error_index(X, xcm.Soft(soft_assignments))


def run_forward_and_backward(compute_loss, *inputs):
    torch.autograd.grad(compute_loss(*inputs), inputs)


def call_per_item(function, *inputs):
    return [function(*item) for item in zip(*inputs, strict=True)]


def print_comparison(title, function, inputs, peer_name, peer_function, target, **options):
    """Compare the slower of the batched NumPy and torch calls with a loop over `peer_function`."""
    library_ms = max(
        measure_ms(partial(function, *arrays, batch_dims=1, **options))
        for arrays in (inputs, map(torch.from_numpy, inputs))
    )
    peer_ms = measure_ms(partial(call_per_item, peer_function, *inputs))
    print_row(title, library_ms, f"{peer_name} {peer_ms:.3g}", format_ratio(peer_ms / library_ms), target)


def run_benchmark(factor=1.0):
    print_header("Batches and soft assignments", "work", "xcm, ms", "beside, ms", "ratio", "target")
    batch_size, row_count = round(64 * factor), round(16_384 * factor)
    labelings = [x.reshape(batch_size, row_count) for x in make_labelings(batch_size * row_count, 11)]
    peer_name, peer_function = "a loop over genieclust", genieclust.compare_partitions.adjusted_rand_score

    def call_peer_without_class_0(y_true, y_pred):
        return peer_function(y_true[y_true > 0], y_pred[y_true > 0])

    function, title = xcm.adjusted_rand_score, f"ARI of {batch_size}x{row_count:,} labels, 11"
    print_comparison(title, function, labelings, peer_name, peer_function, 3)
    title = "the same with `ignore_index`"
    print_comparison(title, function, labelings, peer_name, call_peer_without_class_0, "", ignore_index=0)

    batch_size, row_count, n_features = (round(x * factor) for x in (256, 64, 8))
    inputs = [
        x.reshape(batch_size, row_count, *x.shape[1:])
        for x in make_blobs(batch_size * row_count, n_features, 5)
    ]
    for name, target in (("MSEI", 10), ("DRI", 10), ("DBI", "")):
        function = getattr(xcm, xcm.METRICS[name].name)
        title = f"{name} of {batch_size} items of {row_count}x{n_features}, 5"
        print_comparison(title, function, inputs, "our own loop", function, target)

    shape = [round(x * factor) for x in (4096, 128, 256)]
    X = torch.from_numpy(make_blobs(*shape)[0])
    inputs = X.requires_grad_(), (-torch.cdist(X, X[: shape[2]])).softmax(1).detach().requires_grad_()
    torch.testing.assert_close(
        compute_library_loss(*inputs).float(), compute_soft_squared_error(*inputs), rtol=1e-3, atol=0
    )
    library_ms, baseline_ms = (
        measure_ms(partial(run_forward_and_backward, compute_loss, *inputs))
        for compute_loss in (compute_library_loss, compute_soft_squared_error)
    )
    title = "soft MSEI {:,}x{}, {}, forward and backward".format(*shape)
    print_row(
        title, library_ms, f"torch by hand {baseline_ms:.3g}", format_ratio(baseline_ms / library_ms), 1
    )
