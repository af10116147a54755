"""Runs the multi-rank checks in processes forked from one parent, so that torch is imported once.

Call `run_all_checks` in a new interpreter with OMP_NUM_THREADS=1: forking is unsafe after threads start.
"""

from pathlib import Path

import torch._dynamo  # DistributedDataParallel would otherwise import it on each rank
import torch.multiprocessing

from tests.support import distributed_checks, torchmetrics_rank_checks


def run_all_checks(directory):
    """Call each module's `run_checks` on all its ranks. If one fails, stop the others and raise."""
    for module in (distributed_checks, torchmetrics_rank_checks):
        store_path = Path(directory) / module.__name__
        torch.multiprocessing.start_processes(
            module.run_checks, (store_path,), module.WORLD_SIZE, start_method="fork"
        )
