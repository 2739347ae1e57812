"""Memory that a worker shares with its replica, in which rows wait for an analyzer.

The worker reserves room and writes rows there. The replica reads them in place, and returns the
room by setting one byte. So no row crosses a socket, and neither process ever waits for the other.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np
import pyarrow as pa

MFD_CLOEXEC = 1


def new_file(size: int, row_bytes: int) -> int:
    """Returns the descriptor of an arena for `size` bytes of rows. Pages are allocated on use."""
    # Conda's Python, which Ray's images have, lacks `os.memfd_create`.
    file = ctypes.CDLL(None, use_errno=True).memfd_create(b"headwatch-rows", MFD_CLOEXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), "cannot create shared memory")
    os.ftruncate(file, max(1, size // row_bytes) * (row_bytes + 1))
    return file


class Arena:
    def __init__(self, file: int, row_bytes: int) -> None:
        memory = mmap.mmap(file, 0)
        count = len(memory) // (row_bytes + 1)
        self.rows = np.frombuffer(memory, np.uint8, count * row_bytes).reshape(count, row_bytes)
        # A flag for each row. The replica sets that of a place's first row to return the place.
        self.returned = memoryview(memory)[-count:]


class WorkerArena(Arena):
    """The worker's end, which hands out places: ranges of rows. Only one thread may use it."""

    def __init__(self, file: int, row_bytes: int) -> None:
        super().__init__(file, row_bytes)
        self.used = bytearray(len(self.rows))
        self.room = len(self.rows)  # free rows, which need not be adjacent
        self.places: set[range] = set()

    def reserve(self, count: int, least: int = 1) -> range:
        """A place for `count` rows, or else for at least `least`, or else an empty range.

        The first gap that fits is taken, so an arena that keeps up touches only its first pages.
        """
        count = min(count, self.room)
        while count >= least:
            if (start := self.used.find(bytes(count))) >= 0:
                self.used[start : start + count] = b"\1" * count
                self.room -= count
                self.places.add(place := range(start, start + count))
                return place
            count //= 2
        return range(0)

    def reclaim(self) -> None:
        for place in [place for place in self.places if self.returned[place.start]]:
            self.returned[place.start] = 0
            self.used[place.start : place.stop] = bytes(len(place))
            self.room += len(place)
            self.places.remove(place)


class ReplicaArena(Arena):
    def borrow(self, place: range) -> pa.Buffer:
        """The rows at `place`, which is returned once this buffer and all views of it are gone."""
        rows = self.rows[place.start : place.stop]
        weakref.finalize(rows, self.returned.__setitem__, place.start, 1).atexit = False
        return pa.py_buffer(rows)
