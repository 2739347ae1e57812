"""The shadow cache's memory, which a worker writes and its replica reads.

It is cut into pages, and each page has the rows of one block of the KV cache. A page gets a new
*version* whenever it is filled anew, so a version names the same rows for ever. The worker lends
versions to the replica, and leaves their pages alone until they are returned. Each shared number
has one writer, so neither process takes a lock.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pipelines.formats.snapshot import Layout

MFD_CLOEXEC = 1
COUNTERS = 3  # for each page: its version, and how often it was lent and returned
THREADS = 4  # one thread copies rows only about as fast as a GPU prefills
PART_BYTES = 16 * 2**20  # the least that is worth a thread
_POOL = ThreadPoolExecutor(THREADS, "copy")


class Shape(NamedTuple):
    layout: Layout
    pages: int
    block_size: int  # rows in a page
    preallocated_bytes: int = 0  # both processes map so many at start
    up_projection: bytes = b""  # of this rank's watched heads, if the rows have latent keys

    def new_file(self) -> int:
        """Returns the descriptor of such a cache. Its memory is allocated on use."""
        # Conda's Python, which Ray's images have, lacks `os.memfd_create`.
        file = ctypes.CDLL(None, use_errno=True).memfd_create(b"headwatch-rows", MFD_CLOEXEC)
        if file < 0:
            raise OSError(ctypes.get_errno(), "cannot create shared memory")
        os.ftruncate(file, self.pages * (self.block_size * self.layout.row_bytes + 8 * COUNTERS))
        return file


class Shadow:
    """A row is found by its offset in a page, and by a page for each layer: [n, layers].

    The layers can have different pages, as vLLM may put them into different cache groups.
    """

    def __init__(self, file: int, shape: Shape) -> None:
        self.layout, self.count, self.block_size, preallocated, self.up_projection = shape
        memory = mmap.mmap(file, 0)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        pages, counters = np.split(np.frombuffer(memory, np.uint8), [-8 * COUNTERS * self.count])
        self.pages = pages.reshape(self.count, -1)
        self.versions, self.lent, self.returned = counters.view(np.int64).reshape(COUNTERS, -1)
        self.layers = np.arange(len(self.layout.heads.layers))
        # The same memory, with one cell for each row and layer.
        self.cells = self.pages.reshape(-1, self.layout.row_bytes // len(self.layers))
        # Page faults can be slower than a GPU makes rows.
        if (first := self.pages.reshape(-1)[: preallocated : mmap.PAGESIZE]).size:
            list(_POOL.map(np.any, np.array_split(first, THREADS)))

    def read(self, versions: np.ndarray, offsets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Fills `rows`, [n, bytes]. Returns whether each is right, and was not overwritten."""

        def take(cells: np.ndarray, target: np.ndarray) -> None:
            self.cells.take(cells, 0, target, mode="clip")  # the default mode would copy twice

        pages = versions % self.count
        in_parts(take, self.cells_of(pages, offsets[:, None]), rows.reshape(pages.size, -1))
        return (self.versions[pages] == versions).all(1)  # a version changes before its rows do

    def give_back(self, versions: np.ndarray) -> None:
        """For one thread of the replica."""
        self.returned[versions % self.count] += 1

    def cells_of(self, pages: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return ((pages * self.block_size + offsets) * len(self.layers) + self.layers).ravel()


def in_parts(work: Callable[..., object], *arrays: np.ndarray) -> None:
    """Calls `work` on arrays of one length. Large ones are split between threads."""
    if (count := min(THREADS, sum(array.nbytes for array in arrays) // PART_BYTES)) < 2:
        work(*arrays)
    else:
        list(_POOL.map(work, *(np.array_split(array, count) for array in arrays)))
