"""Host memory for rows: how much the shadow cache may take, and large arrays of it."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from serving.settings import Settings

SHADOW_SHARE = 1 / 3  # of the machine's or its container's memory, for all replicas there
TOUCHING_THREADS = 8


def shadow_budget(settings: Settings) -> int:
    """The bytes that the shadow cache of a replica on this machine may take, over all its ranks."""
    from ray._common.utils import get_system_memory  # the workers need no Ray

    replicas = 1 if settings.node_groups else settings.max_replicas or settings.replicas
    return settings.shadow_bytes or int(get_system_memory() * SHADOW_SHARE / replicas)


def touch(array: np.ndarray) -> None:
    """Take its memory now. A page's first write can be slower than a GPU makes rows."""
    with ThreadPoolExecutor(TOUCHING_THREADS) as threads:
        list(threads.map(lambda part: part.fill(0), np.array_split(array, TOUCHING_THREADS)))


def lazy_bytes(count: int, width: int) -> np.ndarray:
    """[count, width] bytes that take memory once they are written, in huge pages if it can be."""
    memory = mmap.mmap(-1, count * width, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(count, width)
