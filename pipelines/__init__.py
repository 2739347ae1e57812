"""From snapshot to verdict: analyzes the rows that a replica sends, judges them, and records them.

It runs in the analyzers, the policy actor and batch jobs. Replicas and commands use its formats,
messages and policy, and write the recording. It does not import vLLM.
"""

from typing import Any

__all__ = ["read_recording"]


def __getattr__(name: str) -> Any:
    if name != "read_recording":
        raise AttributeError(f"module 'pipelines' has no attribute {name!r}")
    from pipelines.recording.file import read_recording  # it loads torch, which `--help` must not

    return read_recording
