"""A sequence's output on its way from the engine to a route. It waits here until it is cleared."""

from collections import deque
from collections.abc import Callable
from copy import copy
from typing import Any

from vllm.outputs import CompletionOutput

from serving.engine.frontend.tool_calls import CONTEXT_TOKENS, ToolCallDetector
from serving.relay.sequence import Sequence


class OutputHold:
    """Takes vLLM's outputs as deltas, and passes them to `release` whole and in order."""

    def __init__(
        self,
        sequence: Sequence,
        decode: Callable[[list[int]], str],
        release: Callable[[Any], None],
        calls: ToolCallDetector | None = None,
    ) -> None:
        self.sequence = sequence
        self.decode = decode
        self.release = release
        self.calls = calls  # with it, all from the first tool call on leaves together or not at all
        self.held: deque[Any] = deque()
        self.blank: Any = None  # an output without tokens, once there has been one to copy
        self.tokens = self.characters = 0  # released
        self.ended = False
        sequence.on_verdict = self._advance

    def put(self, output: Any) -> None:
        (choice,) = output.outputs
        self.held.append(output)
        if self.calls:
            self.calls.take(choice.token_ids)
        if not self.blank:
            self.blank = _keep(output, 0, "")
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
        sequence = self.sequence
        if not self.calls:
            return sequence.cleared
        last = self.held and self.held[-1].outputs[0].finish_reason not in (None, "abort", "error")
        whole = last and sequence.may_end and sequence.cleared >= self.calls.seen
        return sequence.cleared if whole else min(sequence.cleared, self.calls.plain)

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
        """End with what is cleared of the oldest held delta, which may span two windows."""
        if self.ended:
            return
        source = self.held[0] if self.held else self.blank
        (choice,) = source.outputs
        count = int(min(self._cleared - self.tokens, len(choice.token_ids)))
        whole = choice.finish_reason and count == len(choice.token_ids)
        text = choice.text if whole else self._text(self.tokens + count)[self.characters :]
        output = _keep(source, count, text)
        output.outputs[0].finish_reason, output.outputs[0].stop_reason = finish_reason, stop_reason
        if not self.tokens + count:
            # Scores of a blocked prompt would let a caller work out the output token by token.
            output.prompt_logprobs = output.prompt_logprobs and [None] * len(output.prompt_logprobs)
            output.prompt_token_id_logprobs = None
        self.held.clear()
        self.ended = True
        self.release(output)

    def _text(self, count: int) -> str:
        """Of the first `count` tokens of the output."""
        start = self.sequence.prompt_length
        before = self.sequence.tokens[max(0, start - CONTEXT_TOKENS) : start]
        text = self.decode(before + self.sequence.tokens[start : start + count])
        return text[len(self.decode(before)) :].rstrip("\N{REPLACEMENT CHARACTER}")


def _keep(output: Any, count: int, text: str) -> Any:
    """A copy with only the first `count` tokens. Its choice is new: no other field follows."""
    (choice,), kept = output.outputs, copy(output)
    logprobs = None if choice.logprobs is None else choice.logprobs[:count]
    kept.outputs = [CompletionOutput(0, text, choice.token_ids[:count], None, logprobs)]
    return kept
