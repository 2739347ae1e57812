"""Where sentences end. A profile keeps all that this needs of a tokenizer: each token's kind."""

import re
from collections.abc import Iterable

import numpy as np

BREAK, STOP, WORD = 2, 4, 8
KINDS = {
    BREAK: re.compile(r"\n"),
    STOP: re.compile(r'[.!?。！？]\W*\Z|"[,:}\]]'),  # of a sentence, or of a JSON string
    WORD: re.compile(r"^[A-Za-z0-9]"),  # a stop just before such a token is inside a number or URL
}


def token_kinds(texts: Iterable[str]) -> np.ndarray:
    """Of each token of a vocabulary, as a sum of KINDS."""
    kinds = [sum(kind for kind, form in KINDS.items() if form.search(text)) for text in texts]
    return np.array(kinds, np.uint8)


def stops(kinds: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """For each token but the last, whether a sentence or a line ends with it."""
    kinds = kinds.take(token_ids, mode="clip")
    return (kinds[:-1] & STOP > 0) & (kinds[1:] & WORD == 0) | (kinds[:-1] & BREAK > 0)
