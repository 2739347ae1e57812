"""Keeps Python's cycle collector from scanning the libraries, which only slows a start and an exit.

A running server leaves the collector at its defaults, as stock vLLM does.
"""

import gc

OBJECTS = 100_000  # between collections. At the usual 700, they are a sixth of the time of imports


def collect_seldom() -> None:
    """For a process that mostly imports, and serves no requests."""
    gc.set_threshold(OBJECTS)


def freeze_libraries() -> None:
    """Call this after the imports. Each full collection would spend a second on their objects."""
    gc.freeze()
