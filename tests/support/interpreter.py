"""Runs a test module's kernels in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path


def assert_matches_in_interpreter(module):
    """The module's `__main__` block must print "matched".

    Triton reads the variable when a kernel is defined, so this takes a process of its own.
    """
    result = subprocess.run(
        [sys.executable, "-m", module],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.stdout == "matched\n", result.stderr
