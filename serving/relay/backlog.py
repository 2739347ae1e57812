"""One sequence's rows that wait in the replica. After a replay they come out of order, or twice."""

from bisect import insort
from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa

from serving.transport.pieces import Claim
from serving.transport.ranks import RankRows


class Run(NamedTuple):
    start: int
    rows: pa.Buffer
    claim: Claim | None  # if the rows are a shared piece

    @property
    def unshared_bytes(self) -> int:
        return 0 if self.claim else self.rows.size


class Backlog:
    """`row_bytes`, in the methods, is the size of a row from each rank."""

    def __init__(self) -> None:
        self.runs: dict[int, list[Run]] = defaultdict(list)  # for each rank, by their start
        self.next_row = 0  # the position of the next row to leave
        self.nbytes = 0  # without pieces, which `Pieces` counts

    def add(self, rank: int, start: int, rows: pa.Buffer, claim: Claim | None = None) -> None:
        insort(self.runs[rank], run := Run(start, rows, claim), key=lambda run: run.start)
        self.nbytes += run.unshared_bytes

    def reach(self, row_bytes: tuple[int, ...]) -> int:
        """The furthest `stop` for the next `take`, or `next_row` while a rank lacks that row."""
        return min(self._reach(self.runs[rank], size) for rank, size in enumerate(row_bytes))

    def _reach(self, runs: list[Run], row_bytes: int) -> int:
        while runs and runs[0].start <= self.next_row:
            if (stop := runs[0].start + runs[0].rows.size // row_bytes) > self.next_row:
                return stop
            self.nbytes -= runs.pop(0).unshared_bytes
        return self.next_row

    def take(self, stop: int, row_bytes: tuple[int, ...]) -> RankRows:
        """Takes the rows from `next_row` to `stop`. Only a whole piece keeps its claims."""
        parts, claims = RankRows(), []
        for rank, size in enumerate(row_bytes):
            start, rows, claim = run = self.runs[rank].pop(0)
            self.nbytes -= run.unshared_bytes
            first, last = (self.next_row - start) * size, (stop - start) * size
            if last < rows.size:
                self.add(rank, stop, rows.slice(last))
            parts.append(rows.slice(first, last - first))
            if claim and last - first == rows.size:
                claims.append(claim)
        if len(claims) == len(parts) and len({claim.piece.key for claim in claims}) == 1:
            parts.claims = tuple(claims)
        self.next_row = stop
        return parts

    def clear(self) -> None:
        self.runs.clear()
        self.nbytes = 0
