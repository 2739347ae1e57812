"""A prompt's marks: which tokens are untrusted, and which characters of the request each is."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from analyzers.detectors.marks import DOCUMENT, OWN, TRUSTED

# A character's or a token's mark, the number of its text or -1, and its range there.
ORIGIN = np.dtype([("mark", "u1"), ("text", "<i4"), ("start", "<i4"), ("end", "<i4")])
TOOL_FIELD = re.compile(r"(^|\.)tools?[\[.]")


class Source(NamedTuple):
    """A message's text, by its index in the caller's list, or else a field of the request."""

    message: int | None
    field: str | None = None

    @property
    def describes_tool(self) -> bool:
        return bool(self.field and TOOL_FIELD.search(self.field))


class Passage(NamedTuple):
    source: Source
    start: int
    end: int  # not after `start` if the passage is only what stands in place of a cut
    own: bool = False  # it is in a user's own words, which are never cut

    def to_json(self) -> dict[str, Any]:
        message, field = self.source
        where = {"message": message} if field is None else {"message": None, "field": field}
        return where | {"start": self.start, "end": self.end}


UNPLACED = Passage(Source(None), 0, 0)  # stands for suspect tokens that are in no known text


def in_order(passages: Iterable[Passage]) -> list[Passage]:
    """Each once: those outside the messages first, and then message by message."""

    def place(passage: Passage) -> tuple:
        message, field = passage.source
        return -1 if message is None else message, field or "", passage.start, passage.end

    return sorted(set(passages), key=place)


@dataclass
class Marks:
    origins: np.ndarray  # an ORIGIN for each token, with its range counted in its source
    sources: Sequence[Source] = ()  # indexed by an origin's `text`

    @classmethod
    def all_own(cls, length: int) -> "Marks":
        """Marks a prompt that came as token ids: all of it counts as the user's own text."""
        origins = unknown_origins(length)
        origins["mark"] = OWN
        return cls(origins)

    @property
    def untrusted(self) -> np.ndarray:
        """Each token's mark."""
        return self.origins["mark"]

    def passages(self, start: int, end: int) -> Iterator[Passage]:
        """The ranges of the request that the untrusted tokens in `start:end` came from."""
        known = [token for token in self.origins[start:end].tolist() if token[1] >= 0]
        for (source, own), run in groupby(known, lambda t: (self.sources[t[1]], t[0] & OWN > 0)):
            *_, starts, ends = zip(*run, strict=True)
            yield Passage(source, min(starts), max(ends), own and not source.describes_tool)

    def is_placed(self, start: int, end: int) -> bool:
        """Whether it is known where these tokens are, or at least all that are of a document."""
        tokens = self.origins[start:end]
        unknown = tokens["text"] < 0
        return not (unknown.all() or (tokens["mark"][unknown] & DOCUMENT).any())

    def locate(self, ranges: Iterable[tuple[int, int]]) -> list[Passage]:
        """The passages of these ranges of tokens, in order. Ranges that touch are joined."""
        joined: list[list[int]] = []
        for start, end in sorted(ranges):
            if joined and start <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], end)
            else:
                joined.append([start, end])
        return [passage for each in joined for passage in self.passages(*each)]


def unknown_origins(count: int) -> np.ndarray:
    """Origins in no text. Filling them field by field is ten times as fast as `np.full`."""
    origins = np.zeros(count, ORIGIN)
    origins["mark"], origins["text"] = TRUSTED, -1
    return origins
