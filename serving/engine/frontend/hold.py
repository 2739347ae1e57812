"""A sequence's output on its way from the engine to a route. It waits here until it is cleared."""

from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from vllm.outputs import CompletionOutput

from serving.engine.frontend.tool_calls import CONTEXT_TOKENS, ToolCallDetector
from serving.relay.sequence import Sequence


@dataclass(eq=False, repr=False)
class OutputHold:
    """Takes vLLM's outputs as deltas, and passes each to `release` once all of it is cleared."""

    sequence: Sequence
    decode: Callable[[list[int]], str]
    release: Callable[[Any], None]
    calls: ToolCallDetector | None = None  # holds all from the first tool call on, until the end
    held: deque[Any] = field(default_factory=deque)
    blank: Any = None  # a copy of the first output without its tokens, to carry a finish reason
    tokens: int = 0  # released so far
    characters: int = 0  # released so far
    ended: bool = False

    def __post_init__(self) -> None:
        self.sequence.on_verdict = self._advance

    def put(self, output: Any) -> None:
        (choice,) = output.outputs
        self.held.append(output)
        if self.calls:
            self.calls.take(choice.token_ids)
        if not self.blank:
            self.blank = _truncated(output, 0, "")
            self.blank.prompt_logprobs = self.blank.prompt_token_id_logprobs = None
        if choice.finish_reason in ("abort", "error") and not self.sequence.blocked:
            self._release_cleared()
            self._cut(choice.finish_reason, choice.stop_reason)
        self._advance()

    def _advance(self) -> None:
        self._release_cleared()
        if self.sequence.blocked and self.blank:
            self._cut("content_filter", self.sequence.blocked)

    @property
    def _cleared(self) -> float:
        """How many tokens may leave. Tool calls may only once the whole output is cleared."""
        sequence = self.sequence
        if not self.calls:
            return sequence.cleared
        last = self.held and self.held[-1].outputs[0].finish_reason not in (None, "abort", "error")
        whole = last and sequence.may_end and sequence.cleared >= self.calls.seen
        return sequence.cleared if whole else min(sequence.cleared, self.calls.text_tokens)

    def _release_cleared(self) -> None:
        while self.held and not self.ended:
            (choice,) = self.held[0].outputs
            if self.tokens + len(choice.token_ids) > self._cleared:
                return
            if choice.finish_reason and not self.sequence.may_end:
                return
            self.tokens += len(choice.token_ids)
            self.characters += len(choice.text)
            self.ended = choice.finish_reason is not None
            self.release(self.held.popleft())

    def _cut(self, finish_reason: str, stop_reason: str | int | None) -> None:
        """Ends the output with the cleared part of the oldest delta, which may span two windows."""
        if self.ended:
            return
        source = self.held[0] if self.held else self.blank
        (choice,) = source.outputs
        count = int(min(self._cleared - self.tokens, len(choice.token_ids)))
        whole = choice.finish_reason and count == len(choice.token_ids)
        text = choice.text if whole else self._text(self.tokens + count)[self.characters :]
        output = _truncated(source, count, text)
        output.outputs[0].finish_reason, output.outputs[0].stop_reason = finish_reason, stop_reason
        if not self.tokens + count:
            # Scores of a blocked prompt would let a caller work out the output token by token.
            output.prompt_logprobs = output.prompt_logprobs and [None] * len(output.prompt_logprobs)
            output.prompt_token_id_logprobs = None
        self.held.clear()
        self.ended = True
        self.release(output)

    def _text(self, count: int) -> str:
        """The text of the first `count` tokens of the output."""
        start = self.sequence.prompt_length
        before = self.sequence.tokens[max(0, start - CONTEXT_TOKENS) : start]
        text = self.decode(before + self.sequence.tokens[start : start + count])
        return text[len(self.decode(before)) :].rstrip("\N{REPLACEMENT CHARACTER}")


def _truncated(output: Any, count: int, text: str) -> Any:
    """A copy with the first `count` tokens. Its choice is built anew, so no other field leaks."""
    (choice,), kept = output.outputs, copy(output)
    logprobs = None if choice.logprobs is None else choice.logprobs[:count]
    kept.outputs = [CompletionOutput(0, text, choice.token_ids[:count], None, logprobs)]
    return kept
