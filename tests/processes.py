"""Runs Python in a fresh process."""

import os
import subprocess
import sys

from tests.targets import ROOT


def run_python(*args, check=True, timeout=600, **environment):
    finished = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert not check or finished.returncode == 0, finished.stdout + finished.stderr
    return finished
