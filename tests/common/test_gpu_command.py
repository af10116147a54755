"""Runs `python -m tests.gpu --rehearse`, so that errors in the command are found without a GPU."""

import subprocess
import sys

import pytest

from tests.gpu import REHEARSAL_NOTICE, REPOSITORY_ROOT

TEST_ID = "tests/backends/kernels/test_triton.py::test_interpreter_detects_out_of_bounds_access"


@pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")
def test_rehearsal_runs_the_tests_and_writes_the_table(tmp_path):
    pytest.importorskip("triton", minversion="3.6")
    output_path = tmp_path / "table.md"
    command = [sys.executable, "-m", "tests.gpu", "--rehearse", "--tests", TEST_ID, "--output", output_path]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "4 passed" in process.stdout and process.stdout.startswith(REHEARSAL_NOTICE)
    table = output_path.read_text(encoding="utf-8")
    configurations, baselines = table.split("Beside torch by hand")
    assert "LDRI loss" in baselines and "precision@10" in baselines
    header, _, *records = (
        line.split("|")[1:-1] for line in configurations.splitlines() if line.startswith("|")
    )
    assert REHEARSAL_NOTICE in table and {len(record) for record in records} == {len(header)}
    workloads = {record[0].split()[0] for record in records}
    assert workloads >= {"MSEI", "DBI", "DRI", "SI", "ARS", "`Accumulator.update`"}
    assert all(float(duration.replace(",", "")) > 0 for record in records for duration in record[1:3])
    for operation_name in ("sum_residuals", "sum_radii", "count_pairs_in_range", "summarize_distances"):
        assert f"triton {operation_name}" in table
