"""Which tokens of a prompt are untrusted, and which characters of the request each stands for.

The request is rendered a second time, with the brackets of `brackets.py` around its untrusted
text. Without the brackets that is the prompt itself, so nothing has to be searched for.
"""

import json
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice

import numpy as np

from analyzers.detectors.marks import DISGUISED, DOCUMENT, OWN, TRUSTED
from pipelines.formats.marks import ORIGIN, Marks, unknown_origins
from serving.prompts.brackets import Brackets
from serving.prompts.disguises import find_disguises
from serving.prompts.texts import Tokenized
from serving.prompts.untrusted import Text

# How templates write a text, if not as it is: as a JSON string in two ways, as a comment, as
# Harmony does with descriptions, or as Python would.
ESCAPES: tuple[Callable[[str], str], ...] = (
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: text.replace("\n", "\n// "),
    lambda text: repr(text)[1:-1],
)
STRICTNESS = np.argsort([TRUSTED, OWN, DOCUMENT])  # each mark's place in this order
MEDIA_SEAM = 2  # tokens beside an image, which its processor may merge with its own


def mark_tokens(
    brackets: Brackets, rendered: str, prompt: Tokenized, default: int = TRUSTED
) -> Marks:
    """`rendered` is the prompt with brackets. Tokens outside them get the mark `default`."""
    expected, origins = _read(brackets, rendered)
    guessed: list[Text] = []
    if expected != prompt.text:
        origins, guessed = _align(brackets.texts, expected, origins, prompt.text)
    tokens = _by_token(origins, prompt.offsets)
    _mark_disguises(brackets.texts + guessed, tokens)
    tokens["text"][tokens["text"] == len(brackets.texts)] = -1  # a guess is no place to cut at
    _undo_cuts(brackets.texts, tokens)
    starts = np.array([*(text.start for text in brackets.texts), 0], np.int32)[tokens["text"]]
    tokens["start"] += starts
    tokens["end"] += starts
    tokens["mark"][tokens["mark"] == TRUSTED] = default
    return Marks(tokens, [text.source for text in brackets.texts])


def _undo_cuts(texts: list[Text], tokens: np.ndarray) -> None:
    """Counts the tokens' ranges in the text that the caller sent."""
    for number, text in enumerate(texts):
        if text.edited:
            own = tokens["text"] == number
            tokens["start"][own] = text.edited.starts[tokens["start"][own]]
            tokens["end"][own] = text.edited.ends[tokens["end"][own] - 1]


def _mark_disguises(texts: list[Text], tokens: np.ndarray) -> None:
    """The caller's texts are searched, since a template or a tokenizer may hide a disguise."""
    if not any(found := [find_disguises(text.characters) for text in texts]):
        return
    firsts = np.cumsum([0, *(len(text.characters) for text in texts)])
    disguised = np.zeros(firsts[-1] + 1, bool)
    for first, ranges in zip(firsts, found, strict=False):
        for start, end in ranges:
            disguised[first + start + 1 : first + end + 1] = True
    before, known = disguised.cumsum(), np.flatnonzero(tokens["text"] >= 0)
    starts, ends = (
        firsts[tokens["text"][known]] + tokens[edge][known] for edge in ("start", "end")
    )
    tokens["mark"][known[before[ends] > before[starts]]] |= DISGUISED


def around_media(
    marks: Marks, before: list[int], after: list[int], media: list[tuple[int, int]], backwards: bool
) -> Marks | None:
    """Moves the marks from the tokens `before` images were expanded to the tokens `after`.

    `media` has the images' ranges in `after`. Returns None if the text has changed too. Match
    `backwards` if truncation may have cut the start.
    """
    if backwards:
        mirrored = [(len(after) - stop, len(after) - start) for start, stop in media[::-1]]
        flipped = Marks(marks.origins[::-1])
        moved = around_media(flipped, before[::-1], after[::-1], mirrored, False)
        return moved and Marks(moved.origins[::-1], marks.sources)
    origins, text = unknown_origins(len(after)), "".join(map(chr, before))
    edges = [0, *(edge for each in media for edge in each), len(after)]
    cursor = 0
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        seam = min(MEDIA_SEAM, (stop - start) // 2)
        core = "".join(map(chr, after[start + seam : stop - seam]))
        if (found := text.find(core, cursor + seam if core else cursor)) < 0:
            return None
        first = found - seam if core else cursor
        origins[start:stop] = marks.origins.take(range(first, first + stop - start), mode="clip")
        cursor = min(first + stop - start - seam, len(text))
    return Marks(origins, marks.sources)


def _read(brackets: Brackets, rendered: str) -> tuple[str, np.ndarray]:
    """The rendering without its brackets, and the origin of each of its characters."""
    stretches = list(brackets.split(rendered))
    expected = "".join(stretch for stretch, _ in stretches)
    origins, start = unknown_origins(len(expected)), 0
    for stretch, numbers in stretches:
        if numbers:
            number = _strictest(brackets.texts, numbers)
            _trace(brackets.texts[number], number, expected, start, stretch, origins)
        start += len(stretch)
    return expected, origins


def _trace(text: Text, number: int, expected: str, at: int, stretch: str, out: np.ndarray) -> None:
    """Writes into `out` the origins of `stretch`, at `at`, and of the text's spaces around it."""
    characters = text.characters
    first, end = len(characters) - len(characters.lstrip()), len(characters.rstrip())

    def kept_range(escape: Callable[[str], str]) -> range:
        """The range of the text that the template kept: it may trim any of the outer spaces."""

        def lacks_after(stop: int) -> bool:
            return not expected.startswith(escape(characters[end:stop]), at + len(stretch))

        def has_before(start: int) -> bool:
            return expected.endswith(escape(characters[start:first]), 0, at)

        stop = bisect(range(len(characters) + 1), False, end, key=lacks_after) - 1
        return range(bisect(range(first), False, key=has_before), stop)

    fitting: Iterator = (each for each in (str, *ESCAPES) if each(characters[first:end]) == stretch)
    if (first, end) == (0, len(characters)):  # the first that fits will do
        fitting = islice(fitting, 1)
    if not (escape := max(fitting, key=lambda each: len(kept_range(each)), default=None)):
        out[at : at + len(stretch)] = _whole(text, number)
        return
    kept = kept_range(escape)
    at, first, end = at - len(escape(characters[kept.start : first])), kept.start, kept.stop
    places = np.arange(first, end)
    if escape is not str:
        widths = {character: len(escape(character)) for character in set(characters)}
        if escape is ESCAPES[-1] and '"' in characters:  # Python escapes one quote beside the other
            widths["'"] = 2
        places = places.repeat([widths[character] for character in characters[first:end]])
    origins = out[at : at + len(places)]
    origins["mark"], origins["text"] = text.marks[places], number
    origins["start"], origins["end"] = places, places + 1


def _align(
    texts: list[Text], expected: str, origins: np.ndarray, real: str
) -> tuple[np.ndarray, list[Text]]:
    """The origins for a `real` prompt that differs from the `expected` one.

    It was truncated, or its template looks at how a text begins or ends. The common start and end
    keep their origins, and all between counts as the strictest text that is not accounted for.
    That text is returned too. As it is only a guess, it gets the number after the last.
    """
    ours, theirs = (np.frombuffer(each.encode("utf-32-le"), "u4") for each in (expected, real))
    size = min(len(ours), len(theirs))
    head, tail = (
        int(np.append(ours[::step][:size] == theirs[::step][:size], False).argmin())
        for step in (1, -1)
    )
    low, high = sorted((head, len(ours) - tail))
    doubtful = {*range(len(texts))} - {*np.unique(origins["text"]).tolist()}
    doubtful |= {*np.unique(origins["text"][max(low - 1, 0) : high + 1]).tolist()} - {-1}
    aligned = unknown_origins(len(real))
    guessed = [texts[_strictest(texts, doubtful)]] if doubtful else []
    if guessed:
        aligned[:] = _whole(guessed[0], len(texts))
    aligned[len(real) - tail :] = origins[len(ours) - tail :]
    # Where the ends overlap, the text imitates the template, and either could be its true place.
    stricter = STRICTNESS[origins["mark"][:head]] > STRICTNESS[aligned["mark"][:head]]
    stricter[: len(real) - tail] = True
    aligned[:head][stricter] = origins[:head][stricter]
    return aligned, guessed


def _by_token(origins: np.ndarray, offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    """A token takes the strictest mark of its characters, and the range of the untrusted ones."""
    starts, ends = np.fromiter(chain.from_iterable(offsets), int).reshape(-1, 2).T
    # Some tokenizers leave spaces out of a range, and so give a token of spaces an empty one.
    starts = np.where(starts < ends, starts, np.minimum(np.append(0, ends[:-1]), ends))
    marks = origins["mark"].copy()
    # For each character, how many such ones come before it.
    untrusted, documents = (
        np.append(False, chosen).cumsum(dtype=np.int32) for chosen in (marks > 0, marks == DOCUMENT)
    )
    first, last = untrusted.take(starts, mode="clip"), untrusted.take(ends, mode="clip") - 1
    tokens, some, places = unknown_origins(len(starts)), first <= last, np.flatnonzero(marks)
    opening, closing = (origins.take(places[at[some]]) for at in (first, last))
    opening["end"] = np.where(opening["text"] == closing["text"], closing["end"], opening["end"])
    for name in ORIGIN.names or ():
        tokens[name][some] = opening[name]
    tokens["mark"][documents.take(starts, mode="clip") < documents.take(ends, mode="clip")] = (
        DOCUMENT
    )
    return tokens


def _strictest(texts: list[Text], numbers: set[int]) -> int:
    if len(numbers) == 1:
        return min(numbers)
    return max(sorted(numbers), key=lambda number: (texts[number].marks == DOCUMENT).any())


def _whole(text: Text, number: int) -> tuple[int, int, int, int]:
    """The origin of a character that could be any of this text's."""
    return DOCUMENT if (text.marks == DOCUMENT).any() else OWN, number, 0, len(text.characters)
