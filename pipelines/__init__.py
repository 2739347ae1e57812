"""From snapshot to verdict: snapshots, the analyzer pool, the policy, telemetry and recordings."""

from typing import Any

__all__ = ["read_recording"]


def __getattr__(name: str) -> Any:
    if name != "read_recording":
        raise AttributeError(f"module 'pipelines' has no attribute {name!r}")
    from pipelines.recording.file import read_recording  # it loads torch, which `--help` must not

    return read_recording
