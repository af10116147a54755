"""Runs checks that need a new interpreter, because they depend on process-wide state or change it."""

import os
import subprocess
import sys


def run_script(code, cwd=None, **environment):
    """Run `code` with additional `environment` variables, assert that it succeeds, and return its stdout."""
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=cwd,
        text=True,
        capture_output=True,
        env=os.environ | environment,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout
