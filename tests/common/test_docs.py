"""The manual's code and examples run, its links resolve, and the generated files are current."""

import os
import re
import runpy
import subprocess
import sys
from unittest.mock import patch

import matplotlib
import matplotlib.pyplot as plt
import pytest
import threadpoolctl
import torch

import xp_cluster_metrics as xcm
from tests.generated import GENERATED_FILES, ROOT
from xp_cluster_metrics.backends.kernels.self_test import matches_portable_form
from xp_cluster_metrics.backends.selection import get_host_backend

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES_DIRECTORY = ROOT / "docs" / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True, scope="module")
def limit_thread_pools():
    """Use one OpenMP and BLAS thread. On inputs this small, more threads only add synchronization time."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpoolctl.threadpool_limits(1):
        yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize("path", GENERATED_FILES, ids=lambda path: path.name)
def test_generated_files_are_current(path):
    assert path.read_text(encoding="utf-8") == GENERATED_FILES[path](), "run: python -m tests.generated"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs_and_links_resolve(page, tmp_path, monkeypatch, capsys):
    """Run the Python blocks in one scope. A text block directly after one is its expected output."""
    if page.name == "losses.md":
        pytest.importorskip("torch", minversion="2.13")  # for torch.compile
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    for attribute in ("_by_name", "_by_spelling"):  # a page may declare a metric
        monkeypatch.setattr(xcm.METRICS, attribute, dict(getattr(xcm.METRICS, attribute)))
    text, scope = page.read_text(encoding="utf-8"), {}
    for code, expected_output in re.findall(r"```python\n(.*?)```(?:\s+```text\n(.*?)```)?", text, re.DOTALL):
        exec(code, scope)
        actual_output = capsys.readouterr().out
        assert not expected_output or actual_output == expected_output
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", text)):
        linked_path = page.parent / target if target else page
        assert linked_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked_path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert not [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme]


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Yield a function that runs an example on the CPU in this process, and returns its stdout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    matplotlib.use("agg")

    def run_file(filename):
        runpy.run_path(str(EXAMPLES_DIRECTORY / filename), run_name="__main__")
        return capsys.readouterr().out

    yield run_file
    plt.close("all")


@pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning:lightning")
@pytest.mark.parametrize(
    ("filename", "expected_text"),
    [
        ("quickstart.py", "purity"),
        ("plots.py", "plots.png"),
        ("train_lightning.py", "val/CHI"),
        ("score_masks.py", "epoch: ARI 0."),
    ],
)
def test_example_runs(run_example, filename, expected_text):
    assert expected_text in run_example(filename)


def test_soft_head_example_improves_the_accuracy(run_example):
    stdout = run_example("train_soft_head.py")
    first_accuracy, *_, last_accuracy = (float(line.split()[-1]) for line in stdout.splitlines())
    assert "step 150" in stdout
    assert first_accuracy < 0.4 and last_accuracy > 0.55


def test_quantizer_example_lowers_the_error_of_each_level(run_example):
    stdout = run_example("train_quantizer.py")
    first_errors, *_, last_errors = (
        [float(x) for x in errors.split()] for errors in re.findall(r"error ([\d. ]+)", stdout)
    )
    assert "usage" in stdout and 1 < float(stdout.split()[-1]) <= 16
    assert last_errors == sorted(last_errors, reverse=True) and last_errors[-1] < first_errors[-1]


def assert_embedding_was_learned(stdout):
    final_nmi = float(stdout.split()[-1])
    assert "epoch 4" in stdout and final_nmi > 0.8


def test_digits_example_learns_an_embedding(run_example):
    assert_embedding_was_learned(run_example("train_digits.py"))


def test_digits_example_learns_an_embedding_under_torchrun(tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *TORCHRUN, EXAMPLES_DIRECTORY / "train_digits.py"]
    stdout = subprocess.check_output(command, text=True, cwd=tmp_path, env=environment, timeout=300)
    assert_embedding_was_learned(stdout)


def test_the_example_kernel_matches_the_portable_form():
    from xp_cluster_metrics.backends.kernels import numba as package

    page = (ROOT / "docs" / "internals.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    with patch.dict(package.KERNELS.kernels):
        exec(code, {"__name__": f"{package.__name__}.example", "__package__": package.__name__})
        kernel = package.KERNELS.kernels["compute_squared_residuals"]
    assert matches_portable_form(get_host_backend(), kernel.operation, kernel.launcher)
