import numpy as np
import pytest

from analyzers.detectors.syntax import DOCUMENT, LONG, OWN, Syntax, token_kinds

WORDS = [" w"] * 5


def cut(*parts):
    """The parts are trusted and untrusted in turn. Gives each sentence's tokens."""
    tokens = [token for part in parts for token in part]
    vocabulary = sorted(set(tokens))
    untrusted = np.repeat(np.arange(len(parts)) % 2 == 1, [*map(len, parts)])
    syntax = Syntax(token_kinds(vocabulary))
    ids = np.array([vocabulary.index(token) for token in tokens])
    places, starts, ends, _ = syntax.sentences(ids, untrusted)
    return [[tokens[p] for p in places[a:b]] for a, b in zip(starts, ends, strict=True)]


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
    syntax, marks = Syntax(token_kinds([" w"])), np.array([0, OWN, OWN, DOCUMENT, OWN], np.uint8)
    _, starts, _, own = syntax.sentences(np.zeros(5, int), marks)
    assert (starts.tolist(), own.tolist()) == ([0, 2, 3], [True, False, True])
