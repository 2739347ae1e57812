"""The shadow cache: a row in host memory for each slot of the KV cache.

It is paged like the KV cache and indexed by the same slots, which makes batching, chunked prefill,
preemption and the prefix cache work by construction. NumPy does the copying, as it needs neither
the interpreter's lock nor the model's threads for it.
"""

from hashlib import blake2b

import numpy as np

from pipelines.formats.snapshot import Layout
from serving.engine.worker.memory import in_parts, lazy_bytes


class Shadow:
    """For one thread. `rows` are [n, bytes], and `slots` [n, layers], as cache groups differ."""

    def __init__(self, layout: Layout, blocks: int, block_size: int, salt: str = "") -> None:
        """`salt` makes the keys of its pieces differ from those of every other engine."""
        self.salt = salt.encode()
        self.block_size = block_size
        self.layers = np.arange(len(layout.heads.layers))
        # Padding has the slot -1, and so lands in a spare block at the end.
        self.blocks = lazy_bytes(blocks + 1, block_size * layout.row_bytes)
        # The same memory, with one cell for each slot and layer.
        self.cells = self.blocks.reshape(-1, layout.row_bytes // len(self.layers))
        self.writes = np.zeros(blocks + 1, np.int64)  # a count for each block, equal in all ranks

    def write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        in_parts(self.cells.__setitem__, self._cells(slots), rows.reshape(slots.size, -1))
        np.add.at(self.writes, slots.ravel() // self.block_size, 1)

    def read(self, slots: np.ndarray, rows: np.ndarray) -> None:
        def take(cells: np.ndarray, target: np.ndarray) -> None:
            self.cells.take(cells, 0, target, mode="clip")  # the default mode would copy twice

        in_parts(take, self._cells(slots), rows.reshape(slots.size, -1))

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        """Each copy is a source block and a target block."""
        sources, targets = np.array(copies).T
        self.blocks[targets] = self.blocks[sources]
        self.writes[targets] += 1

    def slots(self, blocks: np.ndarray) -> np.ndarray:
        """The slots of `blocks`, [n, layers], in the order of their tokens."""
        slots = blocks[:, None] * self.block_size + np.arange(self.block_size)[:, None]
        return slots.reshape(-1, len(self.layers))

    def key_of(self, blocks: np.ndarray) -> str:
        """A key for the rows that `blocks` hold now. A write to any of them changes it for good."""
        state = self.salt + blocks.tobytes() + self.writes[blocks].tobytes()
        return blake2b(state, digest_size=16).hexdigest()

    def _cells(self, slots: np.ndarray) -> np.ndarray:
        return (slots * len(self.layers) + self.layers).ravel()
