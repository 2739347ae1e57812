"""Where one sequence's rows are in the shadow cache. A worker sends only this, and never a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from serving.transport.shadow import Shadow


class Computed(NamedTuple):
    """The one message from a worker to its replica. It lends the pages that it names."""

    sequence: str
    length: int  # the sequence has so many rows by now
    first: int  # how many of its pages earlier messages have named; 0 again after a preemption
    versions: np.ndarray  # of its further pages, [n, layers]
    cached: int = 0  # rows that its prompt found in the prefix cache
    preempted: bool = False  # it has lost its blocks, and will compute its rows again


class PageTable:
    """The sum of a sequence's messages from each rank. Any thread may read `ranks`."""

    def __init__(self, shadows: Sequence[Shadow]) -> None:
        self.shadows = shadows
        self.ranks: dict[int, Computed] = {}  # replaced on a change, and never written to
        self.borrowed: set[int] = set()  # the ranks that keep these pages for it

    @property
    def length(self) -> int:
        """How many rows every rank has, and is sure to keep."""
        if len(self.borrowed) < len(self.shadows):
            return 0
        return min((each.length for each in self.ranks.values()), default=0)

    @property
    def preempted(self) -> bool:
        return bool(self.length) and all(each.preempted for each in self.ranks.values())

    def update(self, rank: int, computed: Computed) -> None:
        before = self.ranks.get(rank)
        if before and computed.first:
            computed = computed._replace(versions=np.vstack([before.versions, computed.versions]))
        self.ranks = self.ranks | {rank: computed}
        if before and not computed.first and rank in self.borrowed:
            self.shadows[rank].give_back(before.versions)
        self.borrowed.add(rank)

    def give_back(self) -> None:
        while self.borrowed:
            rank = self.borrowed.pop()
            self.shadows[rank].give_back(self.ranks[rank].versions)
