"""Optional packages load on first use, and a missing one names its extra."""

import xp_cluster_metrics as xcm
from tests.support.child_processes import run_script


def test_plot_loads_on_first_use():
    stdout = run_script(
        "import sys, xp_cluster_metrics as xcm, xp_cluster_metrics.sklearn\n"
        "print('matplotlib' in sys.modules, 'sklearn' in sys.modules, xcm.plot.sweep.__name__)"
    )
    assert stdout == "False False sweep\n"
    assert not hasattr(xcm, "plots")


def test_import_error_names_the_missing_extra():
    stdout = run_script("""
import importlib, sys
sys.modules.update(matplotlib=None, tqdm=None, torch=None)
import xp_cluster_metrics as xcm

for use_extra in (
    lambda: xcm.plot,
    lambda: xcm.compare([[0], [1], [5]], [[0, 0, 1]], progress=True),
    lambda: importlib.import_module("xp_cluster_metrics.torchmetrics"),
):
    try:
        use_extra()
    except ImportError as error:
        print(error)
""")
    for extra, message in zip(["plot", "progress", "torchmetrics"], stdout.splitlines(), strict=True):
        assert f"pip install '.[{extra}]'" in message
