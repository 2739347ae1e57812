"""Finds where a tool call begins in a sequence's output, so that a block never cuts one in two."""

from collections.abc import Callable
from typing import Any

CONTEXT_TOKENS = 8  # decoded before new tokens, since a token's text can depend on earlier ones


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
        self.seen = 0  # output tokens so far
        self.text_tokens = 0  # how many of the first of them are known not to be in a call
        self.calling = False  # whether a call has begun

    def take(self, token_ids: list[int]) -> None:
        """Tokens count as text once the parser returns them: it withholds what may start a call."""
        self.seen += len(token_ids)
        if self.calling:
            return
        # The output's own text would not do: it lags behind its tokens by a stop string's length.
        before, both = self.latest, [*self.latest, *token_ids]
        text, self.latest = self.decode(both)[len(self.decode(before)) :], both[-CONTEXT_TOKENS:]
        try:
            delta = self.parser.parse_delta(
                text, list(token_ids), self.request, self.prompt, finished=False
            )
        except Exception:  # the route's own parser will fail too, and report it
            self.calling = True
            return
        if delta:
            self.calling, said = bool(delta.tool_calls), delta.content or delta.reasoning
            if said and said.rstrip().endswith(text.strip()) and not self.calling:
                self.text_tokens = self.seen
