"""Mistakes that the user can put right, which are shown as one message and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Its message names the cause and the cure."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The cure for an unknown word: the nearest known one, or else all of them."""
    known = list(known)
    nearest = get_close_matches(word, known, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"use one of {', '.join(known)}"


def near_miss(word: str, known: Iterable[str]) -> str | None:
    """The known word of which `word` is almost surely a typo, for where unknown words are valid."""
    return next(iter(get_close_matches(word.lower(), known, n=1, cutoff=0.9)), None)
