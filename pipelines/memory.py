"""How much host memory this process and its neighbours may take."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
LIMITS = "memory.max", "memory/memory.limit_in_bytes"  # in versions 2 and 1


def machine_memory() -> int:
    """The machine's, or its container's limit if that is lower."""
    sizes = [psutil.virtual_memory().total]
    for name in LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            sizes.append(int((CGROUP / name).read_bytes()))
    return min(sizes)
