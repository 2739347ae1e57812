"""The collector is off during imports, and on again by itself or when it is told."""

import subprocess
import sys

PROLOGUE = """
import gc, threading
from serving import garbage

garbage.QUIET_SECONDS = 0.2
garbage.pause_while_importing()
assert not gc.isenabled()
(waiting,) = set(threading.enumerate()) - {threading.main_thread()}
"""


def run(code):
    return subprocess.check_output([sys.executable, "-c", PROLOGUE + code], text=True).split()


def test_it_resumes_at_its_defaults_once_the_imports_have_ended():
    code = "waiting.join(); print(gc.isenabled(), gc.get_freeze_count() > 0, gc.get_threshold())"
    default = subprocess.check_output(
        [sys.executable, "-c", "import gc; print(gc.get_threshold())"]
    )
    assert run(code) == ["True", "True", *default.decode().split()]


def test_after_a_resume_it_leaves_the_collector_to_others():
    """vLLM turns it off while it captures CUDA graphs."""
    code = "garbage.resume(); print(gc.isenabled()); gc.disable(); waiting.join()"
    assert run(f"{code}; print(gc.isenabled())") == ["True", "False"]
