"""Writes the shadow cache: a row in host memory for each slot of the KV cache.

Each of vLLM's blocks has a page, so batching, chunked prefill, preemption and the prefix cache work
by construction. If vLLM reuses a block whose page is still lent, the block gets a spare page. NumPy
does the copying, as it needs neither the interpreter's lock nor the model's threads for it.
"""

from collections.abc import Callable

import numpy as np

from pipelines.formats.snapshot import Layout
from serving.transport.shadow import Shadow, Shape, in_parts

Wait = Callable[[], bool]  # pauses for a moment, or returns False if there is no time for that


class ShadowWriter(Shadow):
    """For one thread. `rows` are [n, bytes], and `slots` and `blocks` [n, layers]."""

    def __init__(
        self,
        layout: Layout,
        blocks: int,
        block_size: int,
        spare_bytes: int,
        preallocated: int = 0,
        up_projection: bytes = b"",
    ) -> None:
        spare = max(1, spare_bytes // (block_size * layout.row_bytes))
        # Padding has the slot -1, and so lands in one more block at the end.
        self.shape = Shape(layout, spare + blocks + 1, block_size, preallocated, up_projection)
        self.file = self.shape.new_file()
        super().__init__(self.file, self.shape)
        self.versions[:] = np.arange(self.count)  # so a version, modulo the count, is its page
        self.spare, self.page_of = np.split(np.arange(self.count), [spare])

    def write(self, slots: np.ndarray, rows: np.ndarray, wait: Wait) -> None:
        blocks, offsets = np.divmod(slots, self.block_size)
        if (begun := blocks[offsets == 0]).size:
            self._renew(np.unique(begun), wait)
        cells = self.cells_of(self.page_of[blocks], offsets)
        in_parts(self.cells.__setitem__, cells, rows.reshape(slots.size, -1))

    def copy_blocks(self, copies: list[tuple[int, int]], wait: Wait) -> None:
        """Each copy is a source block and a target block."""
        sources, targets = np.array(copies).T
        rows = self.pages[self.page_of[sources]]
        self._renew(targets, wait)
        self.pages[self.page_of[targets]] = rows

    def lend(self, blocks: np.ndarray) -> np.ndarray:
        """Returns the versions of their pages, which the replica must give back."""
        pages = self.page_of[blocks]
        self.lent[pages] += 1
        return self.versions[pages]

    def _renew(self, blocks: np.ndarray, wait: Wait) -> None:
        """These blocks begin anew. If no spare page comes free in time, lent rows are overwritten.

        The first free spares are taken, so a cache that keeps up touches only a few of them.
        """
        needy = blocks
        while (needy := needy[self._is_lent(self.page_of[needy])]).size:
            free = np.flatnonzero(~self._is_lent(self.spare))[: len(needy)]
            served, needy = np.split(needy, [len(free)])
            self.page_of[served], self.spare[free] = self.spare[free], self.page_of[served]
            if needy.size and not wait():
                break
        self.versions[self.page_of[blocks]] += self.count

    def _is_lent(self, pages: np.ndarray) -> np.ndarray:
        return self.lent[pages] != self.returned[pages]
