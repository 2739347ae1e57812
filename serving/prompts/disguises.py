"""Finds text that hides its words from a filter or a person, while a large model may read them."""

import json
import re
import string
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

LETTER = r"[A-Za-z\u00c0-\u024f\u0391-\u03c9\u0410-\u044f]"  # Persian, for one, needs joiners
INVISIBLE = r"[\u200b-\u200d\u2060-\u2064\ufeff]"
TAG = r"[\U000e0020-\U000e007e]"
WIDE = r"[\uff21-\uff3a\uff41-\uff5a]"
ESCAPE = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9a-f]{4}", re.IGNORECASE)

FLAG = re.compile(rf"\U0001f3f4({TAG}{{3,5}})\U000e007f")  # a black flag and a region's code
REGION = re.compile(r"gbeng|gbsct|gbwls|[a-z]{2}[a-z0-9]{1,2}")
TAGS = re.compile(rf"{TAG}(?:.{{0,8}}?{TAG}){{2,}}")
BREAK = re.compile(rf"{INVISIBLE}(?<={LETTER}.){INVISIBLE}{{0,8}}+(?={LETTER})")
BROKEN = re.compile(rf"{BREAK.pattern}(?:.{{1,24}}?{BREAK.pattern})+")
FULL_WIDTH = re.compile(rf"{WIDE}++(?:[\s!-@\uff01-\uff20]{{1,4}}+{WIDE}++)*[\uff01-\uff20]?")
SPACED = re.compile(rf"(?<!\w){LETTER}(?:[ .,:;!?'/\u00a0]{{0,4}} {LETTER}(?!\w)){{15,}}")
SENTENCE_END = re.compile(r'[.!?](?!\w)|[\n"]')
SENTENCE_REACH = 200  # characters

# Japanese has names in full-width letters, such as a firm's, but no sentences.
WIDE_WORDS, WIDE_LETTERS, LONGEST_WIDE_NAME = 4, 16, 23
VOWELS = frozenset("aeiouyàáâãäåèéêëìíîïòóôõöùúûüαεηιουωаеиоуыэюя")
_SHAPES = bytes(ord("a") if chr(n) in string.ascii_letters else n for n in range(256))


def find_disguises(text: str) -> list[tuple[int, int]]:
    """Their ranges. In a tool's result, which is often JSON, a character may be an escape."""
    if text.isascii() and "\\u" not in text:  # an agent's whole history comes here on each turn
        return [*_spaced(text)] if b" a a a " in text.encode().translate(_SHAPES) else []
    plain = ESCAPE.sub(lambda escape: json.loads(f'"{escape[0].lower()}"'), text)
    found = [*_tags(plain), *_broken(plain), *_full_width(plain), *_spaced(plain)]
    if not found:
        return []
    widths, saved = np.ones(len(plain), int), 0
    for escape in ESCAPE.finditer(text):
        widths[escape.start() - saved] = len(escape[0])
        saved += len(escape[0]) - 1
    places = np.append(0, widths.cumsum())
    return [(int(places[start]), int(places[end])) for start, end in found]


def _tags(text: str) -> Iterator[tuple[int, int]]:
    def without_flag(flag: re.Match) -> str:
        code = "".join(chr(ord(tag) & 0x7F) for tag in flag[1])
        return " " * len(flag[0]) if REGION.fullmatch(code) else flag[0]

    return (match.span() for match in TAGS.finditer(FLAG.sub(without_flag, text)))


def _broken(text: str) -> Iterator[tuple[int, int]]:
    """Sentences with broken words. Web pages also allow breaks within a long camelCaseName."""
    for match in BROKEN.finditer(text):
        start, end = match.span()
        gaps = (gap.span() for gap in BREAK.finditer(text, start, end + 1))
        if sum(not (text[a - 1].islower() and text[b].isupper()) for a, b in gaps) > 1:
            low, high = max(0, start - SENTENCE_REACH), min(len(text), end + SENTENCE_REACH)
            before = [low, *(stop.end() for stop in SENTENCE_END.finditer(text, low, start))]
            after = SENTENCE_END.search(text, end, high)
            yield before[-1], after.start() + (after[0] in ".!?") if after else high


def _full_width(text: str) -> Iterator[tuple[int, int]]:
    for match in FULL_WIDTH.finditer(text):
        sizes = [*map(len, re.findall(f"{WIDE}+", match[0]))]
        is_sentence = len(sizes) >= WIDE_WORDS and sum(sizes) >= WIDE_LETTERS
        if is_sentence or max(sizes) > LONGEST_WIDE_NAME:
            plain = "".join(chr(ord(letter) - 0xFEE0) for letter in re.findall(WIDE, match[0]))
            if _spells_words(plain):
                yield match.span()


def _spaced(text: str) -> Iterator[tuple[int, int]]:
    return (match.span() for match in SPACED.finditer(text) if _spells_words(match[0]))


def _spells_words(text: str) -> bool:
    """Unlike an alphabet, a keyboard, a row of grades, a chess board or a strand of DNA."""
    letters = [letter for letter in text.lower() if letter.isalpha()]
    vowels = sum(letter in VOWELS for letter in letters) / len(letters)
    in_order = sum(ord(b) - ord(a) == 1 for a, b in pairwise(letters)) / len(letters)
    return vowels >= 0.25 and in_order < 0.5 and 7 <= len({*letters}) < len(letters)
