"""The cost of each case on a GPU, counted on `meta` tensors. Nothing is timed, and no kernel runs."""

from functools import partial

import torch

import xp_cluster_metrics as xcm
from tests.benchmarks.harness import print_header, print_row
from tests.support.device_cost import Cost, make_meta_inputs, measure_cost_with_kernels


def measure_portable_cost(call):
    with xcm.config(kernels="portable"), Cost() as cost:
        call()
    return cost


def measure_costs(call):
    """Return the cost without kernels and the cost with them."""
    return measure_portable_cost(call), measure_cost_with_kernels(call)


def print_training_launches():
    print_header(
        "Launches for 4,096x128, K=100",
        "metric",
        "portable",
        "with kernels",
        "as a loss: portable",
        "with kernels",
    )
    X, *labelings = make_meta_inputs(4096, 128)
    for name in ("MSEI", "CHI", "DBI", "LDRI", "SI", "ARI", "NMI"):
        evaluate = partial(xcm.evaluate, metrics=name, n_clusters=100, n_classes=100)
        costs = [*measure_costs(partial(evaluate, X, *labelings))]
        if "X" in xcm.METRICS[name].inputs:
            costs += measure_costs(partial(compute_gradient, name, X, labelings[0], 100))
        print_row(name, *(len(cost.launches) for cost in costs), *[""] * (4 - len(costs)))
    for names in (["CHI", "NMI", "ARI"], ["MSEI", "DRI"]):
        update = partial(xcm.Accumulator(names, n_clusters=100, n_classes=100).update, X, *labelings)
        update()
        print_row(
            f"`update` for {', '.join(names)}",
            *(len(cost.launches) for cost in measure_costs(update)),
            "",
            "",
        )


def compute_gradient(name, X, labels, n_clusters):
    X = X.detach().requires_grad_()
    return torch.autograd.grad(xcm.evaluate(X, labels, metrics=name, n_clusters=n_clusters)[name], X)


def print_byte_row(title, call, input_bytes):
    print_row(
        title, *(f"{x.bytes / input_bytes:.2f}x, {len(x.launches)} launches" for x in measure_costs(call))
    )


def run_benchmark():
    print_training_launches()
    print_header("Bytes of large calls", "work", "portable", "with kernels")
    for name, row_count, n_features, n_clusters in [
        *((name, 1_281_167, 768, 1000) for name in ("MSEI", "CHI", "DBI", "LDRI")),
        ("DBI", 50_000, 768, 1000),
        *((name, 10**8, 0, 100) for name in ("ARS", "NMIS")),
    ]:
        X, *labelings = make_meta_inputs(row_count, n_features)
        call = partial(xcm.evaluate, X, *labelings, metrics=name, n_clusters=n_clusters, n_classes=n_clusters)
        title = f"{name} {row_count:,}{f'x{n_features}' if n_features else ' labels'}, {n_clusters}"
        print_byte_row(title, call, X.nbytes or 2 * labelings[0].nbytes)
    X, labels, _ = make_meta_inputs(10**6, 128)
    for name in ("MSEI", "DBI", "LDRI"):
        print_byte_row(
            f"{name} 1,000,000x128, 1000, as a loss",
            partial(compute_gradient, name, X, labels, 1000),
            X.nbytes,
        )

    X, labels, _ = make_meta_inputs(200_000, 128)
    cost = measure_cost_with_kernels(partial(xcm.silhouette_index, X, labels, n_clusters=100))
    print_row("SI 200,000x128, 100", "", f"{cost.bytes / X.nbytes:.2f}x, {len(cost.launches)} launches")
