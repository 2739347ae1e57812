"""An analyzer's histories and checkpoints, within one bound in bytes."""

import weakref
from collections import OrderedDict
from functools import partial

from analyzers.history import History

MAX_CHECKPOINTS = 4096  # however small they are


class Histories:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.running: dict[str, History] = {}  # by sequence
        self.checkpoints: OrderedDict[str, History] = OrderedDict()  # least recently used first
        self.nbytes = 0  # an array counts once, for as long as any of them has it
        self._counted: dict[int, weakref.ref] = {}  # by an array's id

    @property
    def running_bytes(self) -> int:
        """The part of `nbytes` that dropping all checkpoints would leave. For any thread."""
        arrays = (array for history in [*self.running.values()] for array in history.arrays())
        return sum({id(array): array.nbytes for array in arrays}.values())

    def resume(self, sequence: str, name: str) -> bool:
        """Begins the sequence's history from a checkpoint. Returns False if that is gone."""
        if name not in self.checkpoints:
            return False
        self.checkpoints.move_to_end(name)
        self.running[sequence] = self.checkpoints[name].checkpoint()
        return True

    def note_growth(self, sequence: str, checkpoint: str | None) -> None:
        """Counts what the sequence's history has gained, and keeps a checkpoint if one is named."""
        history = self.running[sequence]
        for array in history.arrays():
            if (key := id(array)) not in self._counted:
                self._counted[key] = weakref.ref(array, partial(self._freed, key, array.nbytes))
                self.nbytes += array.nbytes
        if checkpoint:
            self.checkpoints[checkpoint] = history.checkpoint()
            self.checkpoints.move_to_end(checkpoint)

    def make_room(self) -> bool:
        """Drops checkpoints until the rest fits. Returns False if the running histories do not."""
        while len(self.checkpoints) > (MAX_CHECKPOINTS if self.nbytes <= self.max_bytes else 0):
            self.checkpoints.popitem(last=False)
        return self.nbytes <= self.max_bytes

    def _freed(self, key: int, size: int, _: object) -> None:
        del self._counted[key]
        self.nbytes -= size
