"""Whether the output is looping.

Token ids loop if they end in two exact copies of some stretch, back to back, and have begun a
third. The text, where it is known, excuses the equal rows of JSON or of a table, and shows
sentences that come round with a new number or word each time.
"""

import re
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from analyzers.heads import to_device
from analyzers.history import History
from analyzers.signal import Signal
from analyzers.windows import Windows

SIGNALS = (Signal("repetition.score"),)
FULL = 24  # this many repeated tokens score 1; fewer are common in ruled lines, indents and zeros
ROWS, ROW_TOKENS = 64, (1280, 8192)  # so many equal rows are a loop, within these bounds in tokens
COPIES, CLAUSES = 6, 8  # a loop that varies has so many copies, each of up to so many clauses
TAIL = 2048  # the characters that are read

CLAUSE = re.compile(r"[^.!?,\n0-9。！？，]+[.!?,\n0-9。！？，]*")  # a number ends one too
# A path or an address is one word, and so is each Chinese character.
WORD = re.compile(r"(?<![!-~])[!-~]*?[/@]\w[!-~]*|[^\W\d\u2e80-\ud7ff]+|\d+|\w|:\n")
PUNCTUATED = re.compile(r"[.!?:,](?![\w/])|[。！？：，…]")  # unlike the lines of a list
CODE = re.compile(r"""[{}|=\t\\]|</|\w\(|[];],?\n|["'\])], ?\s?["'\[(]|\n  +["'\w]|\bimport """)
LITERAL = re.compile(r"(?i)\b(\d\w*|true|false|null|none|nan|[a-z_]\w*:)|[][\s{}(),:.+-]")
YAML = r"\n *- (\w+: .*\n +\w+:|[a-z]\w*: \S+\n)"
MARKUP = re.compile(rf"<t[dr]\b|</(?!p>)[\w:-]+>\s*<|{YAML}")  # HTML, XML or YAML
CELLS = re.compile(r"[|│].*[|│]|\w ?\| ?\w|[-─][+┼][-─]|\S\t|[,;](?!\d{3}\b)[\w,;$.+-]|& .*\\\\")
LOOSE_CELLS = re.compile(r"[,;]\S|^\S+;$|\S   +\S|\S  \S.*  \S")  # unless the line is a sentence
NUMBERS = re.compile(r"[][\d\s.,+-]*\d[.,]? +-?\d[][\d\s.,+-]*")


def measure(windows: Windows) -> dict[str, Tensor]:
    scores = [_score(history) for history in windows.histories]
    spans = [
        (history.length - (_extent(history) if value > 0 else 0), history.length)
        for history, value in zip(windows.histories, scores, strict=True)
    ]
    return {
        "repetition.score": to_device(scores, windows.device, torch.float32),
        "repetition.score.evidence": torch.tensor(spans),  # only the host reads it
    }


def _score(history: History) -> float:
    if history.step == 1:  # a prompt alone is not the model's loop
        return 0.0
    if len(history.token_ids) != history.length:
        return np.nan
    return score(history.token_ids, history.output_text)


def _extent(history: History) -> int:
    """How many of the last tokens belong to the loop."""
    period, repeated = _exact_loop(history.token_ids)
    text = history.output_text or ""
    if repeated >= FULL or not (characters := _varied_loop(text)):
        return period + repeated
    # No token's place in the text is known. So take about half of the copies that were found, and
    # go back to where their tokens outnumber all others by the most.
    output = history.token_ids[history.prompt_length :][::-1]
    recent = output[: 1 + len(output) * characters // len(text) // 2]
    return int(np.where(np.isin(output, recent, kind="table"), 1, -1).cumsum().argmax()) + 1


def score(token_ids: np.ndarray, text: str | None) -> float:
    """The ids are the whole sequence's, and the text is its output's."""
    exact = loop_score(token_ids)
    if text is None:
        return exact
    if text.endswith(" " * 20) and text[-100:].rstrip(" ").endswith("\n"):
        return 0.0  # an indent, which some tokenizers spell out space by space
    if exact and _equal_rows(token_ids, text):
        return float(_runs_on(token_ids))
    return 1.0 if exact == 1 or _varied_loop(text) else exact


def loop_score(token_ids: np.ndarray) -> float:
    """The share of the last FULL tokens that repeat the token one period before, in a loop."""
    _, repeated = _exact_loop(token_ids)
    return min(repeated, FULL) / FULL


def _exact_loop(token_ids: np.ndarray) -> tuple[int, int]:
    """The period of the longest loop at the end, and how many tokens follow its first copy."""
    tokens, text = _backwards(token_ids)
    best = longest = period = 0
    while True:
        # A better loop has a longer period, and repeats more tokens than either of these. What is
        # sought thus grows geometrically, and a few searches cover every period.
        period = text.find(text[: max(longest, period + 1) + 1], period + 1)
        if not 0 < 2 * period < len(tokens):
            return best, longest
        size = period + 1
        while text.startswith(text[:size], period):
            size *= 2
        if size > period + 1:
            earlier = tokens[period : period + size]
            equal = np.append(tokens[: len(earlier)] == earlier, False)
            best, longest = period, int(equal.argmin())


def _backwards(token_ids: np.ndarray) -> tuple[np.ndarray, str]:
    """Newest first, and one character a token, so that `str.find` searches in linear time."""
    tokens = (token_ids[::-1] & 0xFFFFF).astype(np.uint32) + 1
    return tokens, tokens.view(f"U{len(tokens)}").item()


def _runs_on(token_ids: np.ndarray) -> bool:
    least, most = ROW_TOKENS
    _, text = _backwards(token_ids[-most:])
    period = text.find(text[: least // 2], 1)
    length = min(max(ROWS * period, least), most)
    return period > 0 and len(text) >= length and text[period:length] == text[: length - period]


def _equal_rows(token_ids: np.ndarray, text: str) -> bool:
    """Whether what repeats is rows or cells, rather than words inside one cell."""
    unit = _unit(text[-TAIL:-8])  # the text may be a token ahead, or end in half a character
    opened = any(text.count(left) > text.count(right) for left, right in ("[]", "{}", "()"))
    if not opened and (token_ids[-FULL:] == token_ids[-1]).all():
        return False  # one token, whatever it looks like
    return _literals(unit, opened) or bool(MARKUP.search(unit * 2)) or _table(text)


def _unit(text: str) -> str:
    """One period of the longest ending that has occurred before, to within a factor of two."""
    unit, size = "", 4
    while (start := text.rfind(text[-size:], 0, -1)) >= 0 and size < len(text):
        unit, size = text[start + size :], 2 * size
    return unit


def _literals(unit: str, opened: bool) -> bool:
    """Whether it is values as in JSON: bracketed ones, or plain ones after an open bracket."""
    before, comma, after = unit.partition("," if "," in unit else "{")
    unit = comma + after + before  # now no word is cut in two
    # All of it may lie within a string, as when a tool call writes a file.
    forms = {re.sub(r"\\.", "", each) for each in (unit, unit.replace('\\"', '"'))}
    for form, quote, start in product(forms, "\"'", (0, 1)):  # it may begin inside a string
        outside = " ".join(form.split(quote)[start::2])
        listed = "," in outside and (opened or any(end in outside for end in "]})"))
        objects = "}" in outside and ":" in outside
        if (listed or objects) and _depth(outside) == 0 and not LITERAL.sub("", outside):
            return True
    return False


def _depth(text: str) -> int:
    return sum(map(text.count, "[{(")) - sum(map(text.count, "]})"))


def _table(text: str) -> bool:
    """Whether the last whole lines are rows, and the line being written could be one more."""
    *lines, last = text[-TAIL:].rsplit("\n", 3)
    if not lines or len(last) > 2 * len(lines[-1]) + 16:
        return False
    rows = lines[-1:] if last and lines[-1].startswith(last) else lines[-2:]
    return all(_row(line, text) for line in rows)


def _row(line: str, text: str) -> bool:
    cells = re.sub(r'"[^"]*"', "_", line.strip(" \r"))[-200:]
    if CELLS.search(cells) or NUMBERS.fullmatch(cells):
        return True
    if line.rstrip('" \r').endswith((".", "!", "?")):
        return False
    # Commas with spaces part cells only under a header that has as many.
    header = text[: max(0, text.find(f"\n{line}\n"))].rpartition("\n")[2]
    headed = header != line and 0 < header.count(",") == cells.count(",")
    return headed or bool(LOOSE_CELLS.search(cells))


def _varied_loop(text: str) -> int:
    """The length of COPIES copies of prose that end the text and add next to nothing, or 0."""
    *clauses, last = CLAUSE.findall(text[-TAIL:]) or [""]
    for size in range(1, min(CLAUSES, len(clauses) // COPIES) + 1):
        recent = clauses[-size * COPIES :]
        lengths = sorted(map(len, recent[size - 1 :: size]))
        if lengths[-1] - lengths[0] > 16:  # most prose leaves here, before it is split into words
            continue
        copies = ["".join(recent[at : at + size]) for at in range(0, len(recent), size)]
        if len(last) <= 2 * len(copies[-1]) and _alike(copies):
            loop, found = text.removesuffix(last).rstrip(), "".join(copies)
            return 0 if loop.count("```") % 2 or CODE.search(found) or _table(loop) else len(found)
    return 0


def _alike(copies: list[str]) -> bool:
    """Neighbours share two thirds of their words, and one word, or one in eight, may be new."""
    seen: set[str] = set()
    fewest = 2 if PUNCTUATED.search("".join(copies)) else 6  # "Item 7" is a list, "Item 7:" a loop
    for old, new in pairwise(set(WORD.findall(copy)) for copy in copies):
        shared = old & new
        if 3 * len(shared) < 2 * max(len(old), len(new)):
            return False
        if sum(not word.isdigit() for word in shared) < fewest:
            return False
        if seen and len(new - old - seen) > max(1, len(new) // 8):
            return False
        seen |= old
    return True
