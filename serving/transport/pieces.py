"""Pieces of cached prefixes, which a worker sends once and from then on only names.

The worker decides which pieces the replica keeps, and bounds their number. `messages.py` has the
messages that bring a piece, refer to it and evict it.
"""

import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import pyarrow as pa

KEPT_SHARE = 1 / 2  # of --queue-bytes


@dataclass
class Piece:
    key: str
    rows: pa.Buffer  # from one rank
    stored: Any = None  # for the first rank's: the joined rows, once they are in Ray's object store
    storing: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class Claim:
    """All the waiting rows that are this piece hold the same claim. It ends with the last."""

    piece: Piece


class Pieces:
    """Those of one rank, which are all of one size."""

    def __init__(self) -> None:
        self.kept: dict[str, Piece] = {}
        self.claims: WeakValueDictionary[str, Claim] = WeakValueDictionary()
        self.size = 0

    @property
    def nbytes(self) -> int:
        """Of the pieces that wait for an analyzer, kept or not."""
        return len(self.claims) * self.size

    def keep(self, key: str, rows: pa.Buffer) -> None:
        claim = self.claims.get(key)
        self.kept[key] = claim.piece if claim else Piece(key, rows)
        self.size = rows.size

    def drop(self, key: str) -> None:
        del self.kept[key]

    def claim(self, key: str) -> Claim:
        return self.claims.setdefault(key, Claim(self.kept[key]))
