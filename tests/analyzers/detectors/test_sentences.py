import numpy as np
import pytest

from analyzers.detectors.marks import DOCUMENT, OWN, Stretches
from analyzers.detectors.sentences import LONG, split
from analyzers.detectors.syntax import token_kinds

WORDS = [" w"] * 5


def cut(*parts):
    """The parts are trusted and untrusted in turn. Gives each sentence's tokens."""
    tokens = [token for part in parts for token in part]
    untrusted = np.repeat(np.arange(len(parts)) % 2, [*map(len, parts)])
    kinds = token_kinds(tokens)
    places, _, starts = split(kinds, np.arange(len(tokens)), Stretches.of(untrusted))
    return [[tokens[place] for place in part] for part in np.split(places, starts[1:])]


@pytest.mark.parametrize("stop", [".", "?", '."', "。", "\n", '",', '"}'])
def test_a_stop_ends_a_sentence(stop):
    assert cut([], [*WORDS, stop, *WORDS]) == [[*WORDS, stop], WORDS]


def test_a_number_or_a_word_a_line_is_not_cut_up():
    for tokens in ([*WORDS, " 3", ".", "5", *WORDS], ["w", "\n"] * 9):
        assert cut([], tokens) == [tokens]


def test_text_without_stops_is_cut_into_equal_parts():
    assert [*map(len, cut([], [" w"] * (2 * LONG + 3)))] == [33, 33, 33]


def test_a_sentence_never_crosses_trusted_text():
    assert cut([], [" a"], WORDS, [" b"]) == [[" a"], [" b"]]


def test_a_document_and_a_users_own_words_share_no_sentence():
    marks = np.array([0, OWN, OWN, DOCUMENT, OWN], np.uint8)
    _, own, starts = split(np.zeros(1, int), np.zeros(5, int), Stretches.of(marks))
    assert (starts.tolist(), own[starts].tolist()) == ([0, 2, 3], [True, False, True])
