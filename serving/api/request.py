"""One pass of the model over a request: its sequences and their verdicts."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipelines.actors import tracing
from pipelines.messages import Verdict
from pipelines.policy.report import Subject
from serving.api.exchange import Exchange
from serving.attention.options import AttentionOptions
from serving.prompts.redaction import Redaction
from serving.prompts.turns import name_turn
from serving.relay.sequence import Sequence

CURRENT: ContextVar["WatchedRequest"] = ContextVar("request")


@dataclass(eq=False, repr=False)
class WatchedRequest:
    """If a rule wants text cut, it is superseded by a copy, which vLLM answers from the start."""

    exchange: Exchange
    # One for each conversation. None unless a detector reads it, now or in a recording.
    redactions: list[Redaction] | None
    attention: AttentionOptions
    wants_reports: bool = False
    passes: int = 1  # with this one
    first_choice: int = 0  # these two are for a scan's excerpts
    tool_repeats: int | None = None

    def __post_init__(self) -> None:
        self.policy, self.created = self.exchange.policy, time.time()
        self.new_call_detector: Callable[..., Any] | None = None  # if a block could cut a tool call
        self.choices = 0  # so far. The next four are keyed by a choice's number
        self.sequences: dict[int, Sequence] = {}
        self.generations: dict[int, asyncio.Task] = {}  # the tasks that read the engine's output
        self.verdicts: dict[int, asyncio.Task[Verdict | None]] = {}
        self.finish_reasons: dict[int, str] = {}
        self.input_tokens = 0
        self.blocked = self.redacted = False  # whether any choice is
        self.judged_prompts = 0
        self.settled = asyncio.Event()  # all prompts are judged, so `superseded` stays as it is
        self.superseded = False
        self.abandoned = False  # the response has ended, so no further sequence may start

    @contextmanager
    def current(self) -> Iterator[None]:
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)

    def add_choices(
        self, count: int, engine_id: str, redaction: Redaction | None, tokens: Iterable[int] = ()
    ) -> list[Subject]:
        """Choices are numbered in the order in which vLLM asks for them, as in its response."""
        exchange, first = self.exchange, self.first_choice + self.choices
        self.choices += count
        turn = name_turn(exchange.caller.name, exchange.session, redaction, tokens)
        return [
            Subject(
                sequence=f"{exchange.id}.{choice}.{self.passes}",
                request=exchange.id,
                id=exchange.response_id or engine_id,
                choice=choice,
                created=self.created,
                model=exchange.model,
                traceparent=tracing.traceparent(exchange.span),
                profile=exchange.profile.hash if exchange.profile else None,
                client=exchange.caller.name,
                user=exchange.user,
                passes=self.passes,
                cuts=(*redaction.cuts.values(),) if redaction else (),
                redactions=(*redaction.removed,) if redaction else (),
                detectors=exchange.profile.detectors if exchange.profile else (),
                turn=turn,
            )
            for choice in range(first, first + count)
        ]

    def add_sequence(self, sequence: Sequence, redaction: Redaction | None) -> None:
        self.sequences[sequence.subject.choice] = sequence
        sequence.wants_report, sequence.superseded = self.wants_reports, self.superseded
        sequence.wants_outcome = self.policy.annotate or self.exchange.scans
        sequence.tool_repeats = self.tool_repeats or sequence.tool_repeats
        if redaction and redaction.removed:
            sequence.removed = [*redaction.removed.values()]
            sequence.wants_outcome = self.redacted = True
        if self.exchange.redacts:
            sequence.on_prompt = partial(self._take_prompt, sequence, redaction)
            if sequence.prompt_judged:
                sequence.notify()

    def _take_prompt(self, sequence: Sequence, redaction: Redaction | None) -> None:
        """A sequence with cuts is blocked. That stands unless another pass takes its place."""
        again = bool(sequence.cuts and redaction and redaction.add(sequence.cuts, self.passes))
        if again and not (self.superseded or self.settled.is_set()):
            self.superseded = True
            for each in [*self.sequences.values()]:
                each.supersede()
        self.judged_prompts += 1
        if self.judged_prompts == self.choices:
            self.settled.set()

    def close(self, background: asyncio.Task | None = None) -> asyncio.Task:
        """Call this once the response is sent. Returns a task that waits for the last verdict.

        Sequences that still run are stopped, unless a `background` task of vLLM's reads them.
        """
        self.exchange.background = background
        if not background:
            self.abandoned = True
            for generation in self.generations.values():
                generation.cancel()
        return self.exchange.wait_for(self._end(background))

    async def _end(self, background: asyncio.Task | None) -> None:
        if background:
            await asyncio.wait([background])
        verdicts = [*filter(None, await asyncio.gather(*self.verdicts.values()))]
        if verdicts and not self.superseded:
            exchange, sequences = self.exchange, [*self.sequences.values()]
            exchange.note(sequences[0].subject, verdicts)
            exchange.finish_reasons += [reason for _, reason in sorted(self.finish_reasons.items())]
            exchange.input_tokens += self.input_tokens
            exchange.output_tokens += sum(each.step for each in sequences)
        self._break_cycles()

    def _break_cycles(self) -> None:
        """Frees the prompt and rows now. Each of these tasks holds the request in its context."""
        while self.generations:
            self.generations.popitem()[1].cancel()  # a background task may have failed
        self.verdicts.clear()
        for sequence in self.sequences.values():
            sequence.detach()
