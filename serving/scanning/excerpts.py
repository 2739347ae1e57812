"""Which text a scan must read apart from its conversation, and in which excerpts."""

import re
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from pipelines.formats.marks import Marks, Passage, Source, in_order
from serving.prompts.untrusted import TEXT_KEYS, Text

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


def joined(texts: Iterable[Text]) -> Iterator[Text]:
    """A message's parts as one text, with line breaks between them, as its places are counted."""
    run: list[Text] = []
    for text in texts:
        if run and not (text.source == run[-1].source and 0 < text.start - run[-1].end <= MARGIN):
            yield _join(run)
            run = []
        run.append(text)
    if run:
        yield _join(run)


def _join(run: list[Text]) -> Text:
    ends = [*(each.start for each in run[1:]), run[-1].end]
    parts = [each.characters + "\n" * (end - each.end) for each, end in zip(run, ends, strict=True)]
    marks = [each.marks.tobytes() for each in run]
    marks = [own.ljust(len(part), own[-1:]) for own, part in zip(marks, parts, strict=True)]
    return Text(run[0].source, run[0].start, "".join(parts), np.frombuffer(b"".join(marks), "u1"))


def seams(text: Text, read: list[tuple[Text, list[Passage]]], most: int) -> Iterator[Text]:
    """`read` has excerpts with their cuts. Yields one around each cut whose join none has read."""
    margin = min(MARGIN, most // (2 * TOKENS_PER_CHARACTER))

    def around(cut: Passage) -> tuple[int, int]:
        return max(text.start, cut.start - margin), min(text.end, cut.end + margin)

    seen = {
        cut
        for excerpt, cuts in read
        for cut in merged(cuts)
        if excerpt.start <= around(cut)[0] and around(cut)[1] <= excerpt.end
    }
    for cut in merged(cut for _, cuts in read for cut in cuts):
        if cut not in seen:
            yield text.excerpt(*(edge - text.start for edge in around(cut)))


def merged(passages: Iterable[Passage]) -> list[Passage]:
    """Excerpts overlap, and so can their passages."""
    found: list[Passage] = []
    for each in in_order(passages):
        if found and found[-1].source == each.source and each.start <= found[-1].end:
            found[-1] = found[-1]._replace(end=max(found[-1].end, each.end))
        else:
            found.append(each)
    return found


def left_out(texts: list[Text], marks: Marks) -> list[Text]:
    """Those that the prompt has no token of. A small model's template may drop tools, or calls."""
    tokens = marks.origins[marks.origins["text"] >= 0]
    numbers, firsts = np.unique(tokens["text"], return_index=True)
    shown: dict[Source, list[int]] = defaultdict(list)  # a place within each of its texts
    for number, start in zip(numbers.tolist(), tokens["start"][firsts].tolist(), strict=True):
        insort(shown[marks.sources[number]], start)

    def is_shown(text: Text) -> bool:
        places = shown[text.source]
        return bisect_left(places, text.start) < bisect_right(places, text.end)

    return [text for text in texts if not is_shown(text)]


def has_media(messages: Iterable[Any]) -> bool:
    """Whether a message has a part that is no text, such as an image or a file."""
    contents = (each.get("content") for each in messages)
    parts = [part for each in contents if isinstance(each, list) for part in each]
    parts = [part for part in parts if isinstance(part, dict)]
    # With a `uuid`, vLLM goes by a part's other keys, and not by its type.
    other = any(
        part.get("type") not in TEXT_PARTS or part.get("uuid") is not None for part in parts
    )
    return other or (bool(parts) and has_media(parts))


def has_rival_texts(value: Any) -> bool:
    """Whether a message or part has text under two keys. vLLM reorders those, and may show one."""
    if isinstance(value, list):
        return any(map(has_rival_texts, value))
    texts = [value[key] for key in TEXT_KEYS if value.get(key)] if isinstance(value, dict) else []
    return len(texts) > 1 or any(map(has_rival_texts, texts))
