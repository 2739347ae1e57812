"""Which text a scan must read apart from its conversation, and in which excerpts."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from pipelines.formats.marks import Marks, Passage, in_order
from serving.prompts.untrusted import Text

MAX_TOKENS = 2048  # of an excerpt. In longer ones each token would cost more
TEMPLATE_TOKENS = 128  # room for what the chat template adds
CHARACTERS_PER_TOKEN = 5  # a first guess
TOKENS_PER_CHARACTER = 4  # at most, as a token has a byte or more
OVERLAP_SHARE, OVERLAP_CHARACTERS = 1 / 8, 512  # the larger counts, up to half of an excerpt
MARGIN = 200  # characters on each side of a cut, which must have been read together
TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "tool_use", "tool_result")
WORD_START = re.compile(r"(?<=\s)\S")


def excerpt_tokens(context: int) -> int:
    """A quarter stays free, since `[removed]` can be longer than what it replaces."""
    return max(16, min(MAX_TOKENS, (context - TEMPLATE_TOKENS) * 3 // 4))


def split(text: Text, count_tokens: Callable[[str], int], most: int) -> Iterator[Text]:
    """Overlapping excerpts of up to `most` tokens."""
    characters, start, end = text.characters, 0, 0
    while end < len(characters):
        size = min(len(characters) - start, CHARACTERS_PER_TOKEN * most)
        while size * TOKENS_PER_CHARACTER > most:
            if (tokens := count_tokens(characters[start : start + size])) <= most:
                break
            size = max(most // TOKENS_PER_CHARACTER, int(0.97 * size * most / tokens))
        yield text.excerpt(start, end := start + size)
        overlap = int(min(max(OVERLAP_SHARE * size, OVERLAP_CHARACTERS), size / 2))
        word = WORD_START.search(characters, end - overlap, end - overlap * 7 // 8)
        start = word.start() if word else end - overlap


def seams(text: Text, cuts: Iterable[Passage], read: list[Text], most: int) -> Iterator[Text]:
    """An excerpt around each cut that none in `read` has with both of the sides that it joins."""
    margin = min(MARGIN, most // (2 * TOKENS_PER_CHARACTER))
    starts = np.array([each.start - text.start for each in read])
    ends = starts + [len(each.characters) for each in read]
    for cut in merged(cuts):
        start = max(0, cut.start - text.start - margin)
        end = min(len(text.characters), cut.end - text.start + margin)
        if not ((starts <= start) & (end <= ends)).any():
            yield text.excerpt(start, end)


def merged(passages: Iterable[Passage]) -> list[Passage]:
    """Excerpts overlap, and so can their passages."""
    joined: list[Passage] = []
    for each in in_order(passages):
        if joined and joined[-1].source == each.source and each.start <= joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(joined[-1].end, each.end))
        else:
            joined.append(each)
    return joined


def left_out(texts: list[Text], marks: Marks) -> list[Text]:
    """Those that the prompt has no token of. A small model's template may drop tools, or calls."""
    tokens = marks.origins[marks.origins["text"] >= 0]
    numbers, firsts = np.unique(tokens["text"], return_index=True)
    shown = defaultdict(list)  # for each source, a place within each of its texts
    for number, start in zip(numbers.tolist(), tokens["start"][firsts].tolist(), strict=True):
        shown[marks.sources[number]].append(start)

    def is_shown(text: Text) -> bool:
        return any(0 <= at - text.start <= len(text.characters) for at in shown[text.source])

    return [text for text in texts if not is_shown(text)]


def has_media(messages: Iterable[Any]) -> bool:
    """Whether a message has a part that is no text, such as an image or a file."""
    contents = (each.get("content") for each in messages)
    parts = [part for each in contents if isinstance(each, list) for part in each]
    parts = [part for part in parts if isinstance(part, dict)]
    return any(part.get("type") not in TEXT_PARTS for part in parts) or (
        bool(parts) and has_media(parts)
    )
