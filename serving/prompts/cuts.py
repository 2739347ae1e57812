"""Cuts characters out of one text, so that JSON stays valid and no character or escape is split."""

import json
import re
from typing import NamedTuple

import numpy as np
import regex

REMOVED = "[removed]"
JSON_STRING = re.compile(r'"([^"\\]*(?:\\.[^"\\]*)*)"')
ESCAPE = r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u[0-9a-fA-F]{4}|\\[\"\\/bfnrt]"
ESCAPED_CHARACTER = re.compile(f"{ESCAPE}|.", re.DOTALL)
VISIBLE_CHARACTER = regex.compile(rf"{ESCAPE}|\X")  # such as a letter with its accents, or a flag
TAGS = r"\U000e0020-\U000e007f"
# Unicode joins tag characters to the one before, but only a flag is drawn with them.
LOOSE_TAGS = re.compile(rf"[{TAGS}](?<![\U0001f3f4{TAGS}].)[{TAGS}]*")
LONGEST_CHARACTER = 64  # in code points


class Edit(NamedTuple):
    start: int
    end: int
    replacement: str = REMOVED


class Edited(NamedTuple):
    """A text after its edits, and the range in the original of each of its characters.

    A replacement's range is turned inside out. So the range from one character's start to
    another's end takes in an edit only if it has original text on both sides of it.
    """

    text: str
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, text: str, edits: list[Edit]) -> "Edited":
        parts, starts, ends, at = [], [], [], 0
        for start, end, replacement in [*edits, Edit(len(text), len(text), "")]:
            parts += [text[at:start], replacement]
            starts += [np.arange(at, start), np.full(len(replacement), end)]
            ends += [np.arange(at, start) + 1, np.full(len(replacement), start)]
            at = end
        return cls("".join(parts), np.concatenate(starts), np.concatenate(ends))

    def carry(self, values: np.ndarray) -> np.ndarray:
        """From a value for each original character. A replacement gets that of the last it took."""
        return values[np.maximum(self.starts, self.ends) - 1]


def plan_edits(text: str, chosen: np.ndarray, cuttable: np.ndarray, whole: bool) -> list[Edit]:
    """Edits that remove the `chosen` characters, or with `whole` all the `cuttable` ones."""
    chosen, edits = cuttable & (chosen | whole), []
    # A document that is pasted into a message can be JSON by itself.
    for start, end in [(0, len(text))] if is_json(text) else runs(cuttable):
        document = text[start:end]
        if whole and chosen[start:end].all():
            edits.append(Edit(start, end, json.dumps(REMOVED) if is_json(document) else REMOVED))
        else:
            removed = _removable(document, chosen[start:end])
            edits += [Edit(start + first, start + last) for first, last in runs(removed)]
    return edits


def plan_edits_in_string(content: str, chosen: np.ndarray) -> list[Edit]:
    """The same for what stands between the quotes of a JSON string."""
    return [Edit(start, end) for start, end in runs(_removable_in_string(content, chosen))]


def _removable(text: str, chosen: np.ndarray) -> np.ndarray:
    """Of JSON, only what its strings hold can go. Those can be JSON again."""
    if not chosen.any() or not is_json(text):
        return _whole_characters(text, chosen)
    removed = np.zeros_like(chosen)
    for string in JSON_STRING.finditer(text):
        if chosen[inside := slice(*string.span(1))].any():
            removed[inside] = _removable_in_string(string[1], chosen[inside])
    return removed


def _removable_in_string(content: str, chosen: np.ndarray) -> np.ndarray:
    if "\\" not in content:
        return _removable(content, chosen)
    starts = [character.start() for character in ESCAPED_CHARACTER.finditer(content)]
    removed = _removable(json.loads(f'"{content}"'), np.logical_or.reduceat(chosen, starts))
    return removed.repeat(np.diff(starts, append=len(content)))


def _whole_characters(text: str, chosen: np.ndarray) -> np.ndarray:
    widened, text = chosen.copy(), LOOSE_TAGS.sub(lambda tags: "\0" * len(tags[0]), text)
    for edge in (edge for run in runs(chosen) for edge in run):
        start = max(0, edge - LONGEST_CHARACTER)
        while start and text[start - 1] == "\\":  # whether one escapes depends on those before it
            start -= 1
        for character in VISIBLE_CHARACTER.finditer(text, start, edge + LONGEST_CHARACTER):
            if character.end() > edge:
                widened[character.start() : character.end()] |= character.start() < edge
                break
    return widened


def runs(chosen: np.ndarray) -> list[list[int]]:
    """The start and end of each stretch of true values."""
    return np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).tolist()


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)  # Python would refuse a very long number
    except (ValueError, RecursionError):
        return False
    return True
