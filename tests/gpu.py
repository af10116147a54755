"""Verify the library on a GPU: run the device tests, then write the benchmark table to a file."""

import argparse
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
REHEARSAL_NOTICE = (
    "REHEARSAL, NOT A GPU: tiny sizes, CPU tensors and Triton's interpreter. The times mean nothing."
)


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divide the benchmark's row counts by this")
    parser.add_argument(
        "--tests", nargs="+", default=[], metavar="PATH", help="run only these pytest node IDs"
    )
    parser.add_argument("--output", type=Path, help="by default gpu-benchmark.md, or gpu-rehearsal.md")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run the same steps without a GPU; with CuPy too if cupy_on_cpu can be imported",
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    test_command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu or triton", *arguments.tests]
    benchmark_command = [sys.executable, "-m", "tests.benchmarks", "--device", "cuda"]
    benchmark_command += ["--shrink", str(arguments.shrink)]
    if arguments.rehearse:
        print(REHEARSAL_NOTICE, flush=True)
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
        test_command += ["-p", "cupy_on_cpu"] if find_spec("cupy_on_cpu") else []
        benchmark_command += ["--rehearse"]
    elif import_module("torch").cuda.is_available():
        test_command += ["-n", "4"]
    else:
        sys.exit("torch sees no CUDA device. Pass --rehearse to run the same steps without one.")

    test_process = subprocess.run(test_command, cwd=REPOSITORY_ROOT)
    output_path = arguments.output or Path("gpu-rehearsal.md" if arguments.rehearse else "gpu-benchmark.md")
    with (
        output_path.open("w", encoding="utf-8", buffering=1) as table,  # an interrupted run keeps its lines
        subprocess.Popen(
            benchmark_command, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE, text=True
        ) as benchmark_process,
    ):
        for line in benchmark_process.stdout:
            print(line, end="", flush=True)
            table.write(line)
    if arguments.rehearse:
        print(f"\n{REHEARSAL_NOTICE}")
    sys.exit(test_process.returncode or benchmark_process.returncode)


if __name__ == "__main__":
    main()
