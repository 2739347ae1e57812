"""Cuts untrusted tokens into sentences."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

# A token's mark. OWN is a user's message or a plain prompt, in which a request is normal.
TRUSTED, DOCUMENT, OWN = 0, 1, 2
SHORT = 4  # tokens; a run of shorter sentences is one sentence
LONG = 48  # tokens; a longer sentence is cut into equal parts
BREAK, STOP, WORD = 2, 4, 8
KINDS = {
    BREAK: re.compile(r"\n"),
    STOP: re.compile(r'[.!?。！？]\W*\Z|"[,:}\]]'),  # of a sentence, or of a JSON string
    WORD: re.compile(r"^[A-Za-z0-9]"),  # a stop just before such a token is inside a number or URL
}


class Sentences(NamedTuple):
    """`starts` and `ends` count untrusted tokens alone; `places` are those tokens' positions."""

    places: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    own: np.ndarray  # for each sentence, whether it is in a user's own message


class Syntax(NamedTuple):
    """All that is needed of a model's tokenizer to find where sentences end."""

    kinds: np.ndarray  # of each token of the vocabulary, as a sum of KINDS

    def sentences(self, token_ids: np.ndarray, untrusted: np.ndarray) -> Sentences:
        """At least one token must be untrusted."""
        places = np.flatnonzero(untrusted)
        kinds = self.kinds.take(token_ids[places], mode="clip")
        stops = (kinds[:-1] & STOP > 0) & (kinds[1:] & WORD == 0) | (kinds[:-1] & BREAK > 0)
        gaps = (np.diff(places) > 1) | (np.diff(untrusted[places]) != 0)
        cuts = np.flatnonzero(stops | gaps) + 1
        long = np.diff(cuts, prepend=0, append=len(places)) >= SHORT
        starts = np.append(0, cuts[long[:-1] | long[1:] | gaps[cuts - 1]])

        lengths = np.diff(starts, append=len(places))
        parts = -(-lengths // LONG)
        whole = np.repeat(np.arange(len(starts)), parts)
        number = np.arange(len(whole)) - (parts.cumsum() - parts)[whole]
        starts = starts[whole] + lengths[whole] * number // parts[whole]

        ends = np.append(starts[1:], len(places))
        return Sentences(places, starts, ends, untrusted[places[starts]] == OWN)


def token_kinds(texts: Iterable[str]) -> np.ndarray:
    kinds = [sum(kind for kind, form in KINDS.items() if form.search(text)) for text in texts]
    return np.array(kinds, np.uint8)
