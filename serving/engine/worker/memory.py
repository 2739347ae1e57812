"""Host memory for rows: how much the shadow cache may take, and large arrays of it."""

import logging
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

THREADS = 4  # one thread copies rows about as fast as a GPU prefills, and each is copied twice
PART_BYTES = 8 * 2**20  # the least that is worth a thread
_POOL = ThreadPoolExecutor(THREADS, "copy")
logger = logging.getLogger("vllm.headwatch")  # in the engine's log


def limit_cache(free: int, budget: int, least: int, block: int, block_shadow: int) -> int:
    """The KV cache's bytes: as many blocks as `budget` can shadow, but at least `least` blocks.

    `free` bytes are available for it. A block takes `block` bytes, and its rows `block_shadow`.
    """
    allowed, fitting = budget // block_shadow, free // block
    if (blocks := min(max(allowed, least), fitting)) > allowed:
        logger.warning(
            "One longest sequence needs a shadow of %.2f GiB of host memory, past the %.2f of "
            "--shadow-bytes. If the machine lacks that, lower --max-model-len or --layers",
            *(size / 2**30 for size in (blocks * block_shadow, budget)),
        )
    elif blocks < fitting:
        logger.warning(
            "The KV cache gets %.2f of the %.2f GiB that are free for it, as its shadow may "
            "take only %.2f GiB of host memory: raise --shadow-bytes",
            *(size / 2**30 for size in (blocks * block, free, budget)),
        )
    return free if blocks == fitting else blocks * block


def touch(array: np.ndarray, most: int) -> None:
    """Allocates its first `most` bytes now, as page faults can be slower than a GPU makes rows."""
    in_parts(lambda part: part.fill(0), array.reshape(-1)[:most])


def in_parts(work: Callable[..., object], *arrays: np.ndarray) -> None:
    """Calls `work` on arrays of one length. Large ones are split between threads."""
    if (count := min(THREADS, sum(array.nbytes for array in arrays) // PART_BYTES)) < 2:
        work(*arrays)
    else:
        list(_POOL.map(work, *(np.array_split(array, count) for array in arrays)))


def lazy_bytes(count: int, width: int) -> np.ndarray:
    """A [count, width] byte array whose pages, huge ones if possible, are allocated on use."""
    memory = mmap.mmap(-1, count * width, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8).reshape(count, width)
