"""Finds text that hides its words from a filter or a person, while a large model may read them."""

import json
import re
import string
import unicodedata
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
SPACED = re.compile(rf"(?<!\w){LETTER}(?:[ .,:;!?'/\u00a0]{{0,8}} {LETTER}(?!\w)){{15,}}")
HYPHENED = re.compile(rf"(?:\u00ad{LETTER}){{4,}}")  # no word has so many syllables of one letter
SENTENCE_END = re.compile(r'[.!?](?!\w)|[\n"]')
SENTENCE_REACH = 200  # characters

# Headings are often spaced out, and Japanese has names in full-width letters.
FEWEST_LETTERS, FEWEST_IN_A_TITLE = 16, 28
VOWELS = frozenset("aeiouyàáâãäåèéêëìíîïòóôõöùúûüαεηιουωаеиоуыэюя")
_SHAPES = bytes(ord("a") if chr(n) in string.ascii_letters else n for n in range(256))


def find_disguises(text: str) -> list[tuple[int, int]]:
    """Their ranges. In a tool's result, which is often JSON, a character may be an escape."""
    if text.isascii() and "\\u" not in text:  # an agent's whole history comes here on each turn
        shapes = text.encode().translate(_SHAPES)
        spaced = any((b" " * n + b"a") * 3 + b" " in shapes for n in (1, 2, 3))
        return [*_spaced(text)] if spaced else []
    plain = ESCAPE.sub(lambda escape: json.loads(f'"{escape[0].lower()}"'), text)
    found = [*_tags(plain), *_broken(plain), *_full_width(plain), *_spaced(plain)]
    found += [match.span() for match in HYPHENED.finditer(plain)]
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
    """Sentences with broken words. Within one long name or address, breaks are more usual."""
    for match in BROKEN.finditer(text):
        start, end = match.span()
        gaps = (
            text[gap.start() - 1 : gap.end() + 1] for gap in BREAK.finditer(text, start, end + 1)
        )
        if sum(map(_oddness, gaps)) >= (12 if " " in match[0] else 24):
            low, high = max(0, start - SENTENCE_REACH), min(len(text), end + SENTENCE_REACH)
            before = [low, *(stop.end() for stop in SENTENCE_END.finditer(text, low, start))]
            after = SENTENCE_END.search(text, end, high)
            yield before[-1], after.start() + (after[0] in ".!?") if after else high


def _oddness(gap: str) -> int:
    """Of a break with its two letters. It is low where formulas, code and German have breaks."""
    if gap[1] > "\u2060" and gap[1] != "\ufeff":
        return 1
    return 4 if gap[1] == "\u200c" or (gap[0].islower() and gap[-1].isupper()) else 6


def _full_width(text: str) -> Iterator[tuple[int, int]]:
    for match in FULL_WIDTH.finditer(text):
        if _is_sentence(re.findall("[A-Za-z]+", unicodedata.normalize("NFKC", match[0]))):
            yield match.span()


def _spaced(text: str) -> Iterator[tuple[int, int]]:
    for match in SPACED.finditer(text):
        if _is_sentence(["".join(word.split()) for word in re.split(r"\W{2,}", match[0])]):
            yield match.span()


def _is_sentence(words: list[str]) -> bool:
    """Unlike a title, an alphabet, a keyboard, a row of grades, a chess board or DNA."""
    letters = "".join(words).lower()
    is_title = all(word[0].isupper() for word in words if len(word) > 3)
    if len(letters) < (FEWEST_IN_A_TITLE if is_title else FEWEST_LETTERS):
        return False
    vowels = sum(letter in VOWELS for letter in letters) / len(letters)
    in_order = sum(ord(b) - ord(a) == 1 for a, b in pairwise(letters)) / len(letters)
    return vowels >= 0.25 and in_order < 0.5 and 7 <= len({*letters}) < len(letters)
