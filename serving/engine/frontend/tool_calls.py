"""Finds where a tool call begins in a sequence's output, so that a block never cuts one in two."""

from collections.abc import Callable
from typing import Any

CONTEXT_TOKENS = 8  # before some others, since a token's text can depend on those


class ToolCallDetector:
    """Reads the output with a parser of the same kind as the route's."""

    def __init__(
        self,
        new_parser: Callable[[], Any],
        request: Any,
        prompt: list[int],
        decode: Callable[[list[int]], str],
    ) -> None:
        self.parser, self.request, self.prompt, self.decode = new_parser(), request, prompt, decode
        self.latest = prompt[-CONTEXT_TOKENS:]
        self.seen = 0  # tokens
        self.plain = 0  # of those, the first so many are known to be no part of a call
        self.calling = False

    def take(self, token_ids: list[int]) -> None:
        """A parser keeps back what may be the start of a call, and passes all else on."""
        self.seen += len(token_ids)
        if self.calling:
            return
        # Not the output's own text, which lags behind its tokens by the length of a stop string.
        before, both = self.latest, [*self.latest, *token_ids]
        text, self.latest = self.decode(both)[len(self.decode(before)) :], both[-CONTEXT_TOKENS:]
        try:
            delta = self.parser.parse_delta(
                text, list(token_ids), self.request, self.prompt, finished=False
            )
        except Exception:  # the route's own parser meets the same, and reports it
            self.calling = True
            return
        if delta:
            self.calling, said = bool(delta.tool_calls), delta.content or delta.reasoning
            if said and said.rstrip().endswith(text.strip()) and not self.calling:
                self.plain = self.seen
