"""Puts a request's untrusted texts in brackets that no caller can guess.

The chat template carries them to wherever it puts that text, where `marks.py` finds them.
"""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace

from analyzers.detectors.marks import OWN, TRUSTED
from serving.prompts.cuts import is_json
from serving.prompts.untrusted import Text, Trust
from serving.prompts.walk import Walk

# From a nonce of 16 digits on: a bracket that opens a text, or one that closes it, with its number.
BRACKET = re.compile(r"(?<=[\[(])\d{16}(\d+)0, |(?<=, )\d{16}(\d+)1[])]")


class Brackets(Walk):
    """The brackets are made of digits, which no escaping changes.

    Some templates parse a tool's result. So a JSON text becomes a JSON list, with its brackets as
    the first and last item, and any other text gets parentheses and so stays invalid as JSON.
    """

    def __init__(self, trust: Trust) -> None:
        super().__init__(trust)
        self.nonce = 10**15 + secrets.randbelow(9 * 10**15)

    def write(self, number: int, text: Text) -> str:
        """Spaces at either end stay outside, where a template can trim them."""
        name, whole = f"{self.nonce}{number}", text.characters
        first, end = len(whole) - len(whole.lstrip()), len(whole.rstrip())
        left, right = "[]" if is_json(whole) else "()"
        return f"{whole[:first]}{left}{name}0, {whole[first:end]}, {name}1{right}{whole[end:]}"

    def split(self, rendered: str) -> Iterator[tuple[str, set[int]]]:
        """The stretches between the brackets, each with the numbers of the texts that it is of.

        A template may cut off one bracket of a pair. The text then extends to the next bracket.
        """
        start, opened, at = 0, set[int](), -1
        while (at := rendered.find(str(self.nonce), at + 1)) >= 0:
            if bracket := BRACKET.match(rendered, at):
                opening, closing = ({int(each)} if each else set() for each in bracket.groups())
                yield rendered[start : at - len("(" if opening else ", ")], opened | closing
                start, opened = bracket.end(), opening
        yield rendered[start:], opened


def plain_prompt(trust: Trust) -> tuple[Brackets, int]:
    """Brackets for a text prompt, which is always the user's, and the mark for tokens outside."""
    default = TRUSTED if trust.excerpt or (trust.spans and trust.spans_suffice) else OWN
    return Brackets(replace(trust, roles=["user"])), default
