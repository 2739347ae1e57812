"""Everything that runs a model: the commands, the Serve application and its replicas."""

from typing import Any

__all__ = ["capture"]


def __getattr__(name: str) -> Any:
    if name != "capture":
        raise AttributeError(f"module 'serving' has no attribute {name!r}")
    from serving.offline.notebook import capture  # it loads torch, which `--help` must not

    return capture
