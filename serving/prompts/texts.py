"""The text of each token, such that the texts join to that of all of them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

MAX_SILENT_TOKENS = 32  # in a row without a whole character. Each new one decodes them all again


class Tokenized(NamedTuple):
    """A prompt's text, and the range of its characters that each token has."""

    text: str
    offsets: Sequence[tuple[int, int]]


class Detokenizer:
    """Finds the tokens' offsets for a tokenizer that gives none, such as Mistral's or Harmony's."""

    def __init__(
        self, decode: Callable[[list[int]], str], encode: Callable[[str], list[int]]
    ) -> None:
        @lru_cache(2**17)
        def after_a_word(*token_ids: int) -> str:
            """Decodes them after another word, as some tokenizers drop a text's leading space."""
            return decode([*encode("a"), *token_ids]).removeprefix("a")

        self.text_of = after_a_word

    def decode(self, token_ids: Sequence[int]) -> Tokenized:
        """The tokens that make up one character all get its range."""
        texts: list[str] = []
        offsets: list[tuple[int, int]] = []
        length = 0
        for end in range(1, len(token_ids) + 1):
            count = end - len(offsets)
            text = self.text_of(*token_ids[end - count : end])
            if end == len(token_ids) or not _is_unfinished(text, count):
                texts.append(text)
                offsets += [(length, length := length + len(text))] * count
        return Tokenized("".join(texts), offsets)


class OutputText:
    """The text of a growing output. A character of several tokens goes with the last of them."""

    def __init__(self, detokenizer: Detokenizer, tokens: list[int], start: int) -> None:
        """The output is `tokens[start:]`."""
        self.text_of, self.tokens, self.start = detokenizer.text_of, tokens, start
        self.texts: list[str] = []
        self.whole = start  # the tokens before this position end in a whole character

    def between(self, start: int, end: int) -> str:
        for stop in range(self.start + len(self.texts) + 1, end + 1):
            text = self.text_of(*self.tokens[self.whole : stop])
            if _is_unfinished(text, stop - self.whole):
                self.texts.append("")
            else:
                self.texts.append(text)
                self.whole = stop
        return "".join(self.texts[start - self.start : end - self.start])


def _is_unfinished(text: str, count: int) -> bool:
    """Whether the text of `count` tokens ends within a character, and should wait for more."""
    return text.endswith("\N{REPLACEMENT CHARACTER}") and count <= MAX_SILENT_TOKENS


def token_texts(tokenizer: Any, token_ids: Sequence[int]) -> list[str]:
    """A character of several tokens goes with the last of them, and the others have no text."""
    if not hasattr(tokenizer, "backend_tokenizer"):  # not a Hugging Face tokenizer
        return [tokenizer.decode([token]) for token in token_ids]
    backend, stream = tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=False)
    texts: list[str] = []
    silent: list[int] = []
    for token in token_ids:
        silent.append(token)
        try:
            text, stuck = stream.step(backend, token), len(silent) > MAX_SILENT_TOKENS
        except Exception:  # raised untyped, when an invalid byte has changed earlier text
            text, stuck = None, True
        if not text and (stuck or len(texts) == len(token_ids) - 1):
            text = backend.decode(silent, skip_special_tokens=False)
            stream, silent = DecodeStream(skip_special_tokens=False), []
        texts.append(text or "")
        silent = [] if text else silent
    return texts
