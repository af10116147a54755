"""Print Markdown tables of this library's time, each peer's, their ratio, a lower bound and peak memory."""

import argparse
import os
import platform
import sys
from importlib.metadata import version

SUITES = [
    "targets",
    "losses",
    "batches",
    "neighbors",
    "retrieval",
    "codebooks",
    "label_free",
    "sharing",
    "scale",
    "first_call",
    "streams",
    "selection",
    "growth",
    "counted",
    "walk",
]

parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
parser.add_argument(
    "suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}; by default the first"
)
parser.add_argument("--only", nargs="+", metavar="METRIC", help="aliases to keep, in targets and walk")
parser.add_argument("--factor", type=float, default=1.0, help="scale the shapes of targets and losses")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--shrink", type=int, default=1, help="with cuda, divide the row counts by this")
parser.add_argument("--rehearse", action="store_true", help="with cuda, run tiny sizes without a GPU")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no such suite: {', '.join(unknown)}")

# OpenBLAS reads these on import. A forced core type would slow NumPy, for this library and its peers.
for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(name, None)

if arguments.device == "cuda":
    os.environ["SCIPY_ARRAY_API"] = "1"
    if arguments.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    import torch

    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no CUDA device")
    from tests.benchmarks import cuda

    sys.exit(cuda.run_rehearsal() if arguments.rehearse else cuda.run_benchmark(arguments.shrink))
else:
    from tests.benchmarks import (
        batches,
        codebooks,
        costs,
        counted,
        label_free,
        losses,
        neighbors,
        retrieval,
        targets,
        walk,
    )

    libraries = (
        "numpy",
        "numba",
        "torch",
        "scikit-learn",
        "permetrics",
        "torchmetrics",
        "genieclust",
        "hdbscan",
    )
    print(
        f"{os.cpu_count()} {platform.machine()} cores;",
        ", ".join(f"{name} {version(name)}" for name in libraries),
    )
    runners = {
        "targets": lambda: targets.run_benchmark(arguments.only, arguments.factor),
        "losses": lambda: losses.run_benchmark(arguments.factor),
        "batches": lambda: batches.run_benchmark(arguments.factor),
        "neighbors": lambda: neighbors.run_benchmark(arguments.factor),
        "retrieval": retrieval.run_benchmark,
        "codebooks": lambda: codebooks.run_benchmark(arguments.factor),
        "label_free": lambda: label_free.run_benchmark(arguments.factor),
        "sharing": costs.measure_sharing,
        "scale": costs.measure_large_inputs,
        "first_call": costs.measure_first_call,
        "streams": costs.measure_streaming,
        "selection": costs.measure_selection,
        "growth": costs.measure_growth,
        "counted": counted.run_benchmark,
        "walk": lambda: walk.run_benchmark(arguments.only),
    }
    for suite in arguments.suites or SUITES[:1]:
        runners[suite]()
