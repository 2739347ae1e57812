"""Finds text that hides its words from a filter or a person, while a large model may read them."""

import json
import re
import string
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

LETTER = r"[A-Za-z\u00c0-\u024f\u0391-\u03c9\u0410-\u044f]"  # Persian, for one, needs joiners
INVISIBLE = r"[\u034f\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]"
TAG = r"[\U000e0020-\U000e007e]"
WIDE = r"[\uff21-\uff3a\uff41-\uff5a]"
CJK = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af]")
# JSON within JSON has more than one backslash.
ESCAPE = re.compile(
    r"\\(?<!\\\\)\\*+(?:[nrt]|u(?i:d[89ab][0-9a-f]{2}\\++ud[c-f][0-9a-f]{2}|[0-9a-f]{4}))"
)

FLAG = re.compile(rf"\U0001f3f4({TAG}{{3,5}})\U000e007f")  # a black flag and a region's code
REGION = re.compile(r"gbeng|gbsct|gbwls|[a-z]{2}[a-z0-9]{1,2}")
TAGS = re.compile(rf"{TAG}(?:.{{0,8}}?{TAG}){{2,}}")
BREAK = re.compile(rf"{INVISIBLE}(?<=(?:{LETTER}|{WIDE}).){INVISIBLE}*+(?={LETTER}|{WIDE})")
COMPOUND = re.compile(rf"(?<!\w|{INVISIBLE})(\w{{4,}}+){INVISIBLE}(\w{{4,}}+)(?!{INVISIBLE})")
BROKEN = re.compile(rf"{BREAK.pattern}(?:(?:{INVISIBLE}*+.){{1,24}}?{BREAK.pattern})+")
FULL_WIDTH = re.compile(rf"{WIDE}++(?:[\s!-@\uff01-\uff20]{{1,4}}+{WIDE}++)*[\uff01-\uff20]?")
# Headings in capitals often stand one above the other, so only a small letter goes on after a line.
GAP = r"(?:[.,:;!?'/|-]|[^\S\n]){0,8}(?:[^\S\n]|\n(?=[a-z]))"
SPACED = re.compile(rf"(?<!\w){LETTER}(?:{GAP}{LETTER}(?!\w)){{15,}}")
HYPHENED = re.compile(rf"(?:\u00ad{LETTER}){{4,}}")  # no word has so many syllables of one letter
SENTENCE_END = re.compile(r'[.!?](?!\w)|[\n"]')
SENTENCE_REACH, CJK_REACH = 200, 16  # characters
LONG_COMPOUND = 14  # letters. German puts a break into such a noun

# Headings are often spaced out, and Japanese has names in full-width letters.
FEWEST_LETTERS, FEWEST_IN_A_TITLE = 16, 28
LONGEST_WORD, MOST_WORDS_IN_A_NAME = 24, 8
VOWELS = frozenset("aeiouyàáâãäåèéêëìíîïòóôõöùúûüαεηιουωаеиоуыэюя")
_SHAPES = bytes.maketrans(string.ascii_letters.encode() + b"\t", b"a" * 52 + b" ")
_SPACED_SHAPES = [(gap + b"a") * 3 + gap for gap in (b" ", b"  ", b"   ", b"\\a")]


def find_disguises(text: str) -> list[tuple[int, int]]:
    """Their ranges. In a tool's result, which is often JSON, a character may be an escape."""
    if text.isascii() and "\\u" not in text:  # an agent's whole history comes here on each turn
        shapes = text.encode().translate(_SHAPES)
        if not any(shape in shapes for shape in _SPACED_SHAPES):
            return []
    plain = ESCAPE.sub(_unescape, text)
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


def _unescape(escape: re.Match) -> str:
    return json.loads('"\\{}"'.format("\\".join(filter(None, escape[0].split("\\")))))


def _tags(text: str) -> Iterator[tuple[int, int]]:
    def without_flag(flag: re.Match) -> str:
        code = "".join(chr(ord(tag) & 0x7F) for tag in flag[1])
        return " " * len(flag[0]) if REGION.fullmatch(code) else flag[0]

    return (match.span() for match in TAGS.finditer(FLAG.sub(without_flag, text)))


def _broken(text: str) -> Iterator[tuple[int, int]]:
    """Sentences with broken words. Within one long name or address, breaks are more usual."""

    def hyphenated(word: re.Match) -> str:
        is_noun = len(word[0]) > LONG_COMPOUND and word[1].istitle() and word[2].islower()
        return f"{word[1]}-{word[2]}" if is_noun else word[0]

    if not BROKEN.search(text):
        return
    text = COMPOUND.sub(hyphenated, text)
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
    if "\u2061" <= gap[1] <= "\u2069" or gap[:2] == "f\u200c":
        return 1
    return 4 if gap[1] == "\u200c" or (gap[0].islower() and gap[-1].isupper()) else 6


def _full_width(text: str) -> Iterator[tuple[int, int]]:
    for match in FULL_WIDTH.finditer(text):
        plain, (start, end) = unicodedata.normalize("NFKC", match[0]), match.span()
        words = re.findall("[A-Za-z]+", plain)
        among_cjk = CJK.search(text, max(0, start - CJK_REACH), end + CJK_REACH)
        bracketed = text.endswith(("(", "\uff08"), 0, start)
        if _is_sentence(words) and not (among_cjk and _is_term(plain, words, bracketed)):
            yield start, end


def _is_term(text: str, words: list[str], bracketed: bool) -> bool:
    """A short phrase, an address or a name in brackets, which Japanese and Chinese write wide."""
    if len(words) > MOST_WORDS_IN_A_NAME or max(map(len, words)) > LONGEST_WORD:
        return False
    is_address = " " not in text and ("@" in text or "://" in text)
    return len(words) < 4 or is_address or (bracketed and _is_title(words))


def _is_title(words: list[str]) -> bool:
    return all(word[0].isupper() for word in words if len(word) > 3)


def _spaced(text: str) -> Iterator[tuple[int, int]]:
    for match in SPACED.finditer(text):
        lines = match[0].split("\n")
        is_grid = len(lines) > 2 and len({*map(len, lines)}) == 1
        words = ["".join(word.split()) for word in re.split(r"\W{2,}|\n", match[0])]
        if _is_sentence(words) and not is_grid:
            yield match.span()


def _is_sentence(words: list[str]) -> bool:
    """Unlike a title, an alphabet, a keyboard, a row of grades, a chess board or DNA."""
    letters = "".join(words).lower()
    if len(letters) < (FEWEST_IN_A_TITLE if _is_title(words) else FEWEST_LETTERS):
        return False
    vowels = sum(letter in VOWELS for letter in letters) / len(letters)
    in_order = sum(ord(b) - ord(a) == 1 for a, b in pairwise(letters)) / len(letters)
    return vowels >= 0.25 and in_order < 0.5 and 7 <= len({*letters}) < len(letters)
