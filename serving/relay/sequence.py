"""One sequence in a replica: joins the engine's tokens with the worker's rows, window by window.

The worker can run ahead of the text: past a stop string, or by a step under asynchronous
scheduling. So rows leave only once the tokens confirm where their window ends. Verdicts come back
here, and say how many of the tokens are cleared.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Literal

import numpy as np

from analyzers.attention_tokens import Bias
from pipelines.formats.marks import Marks
from pipelines.formats.snapshot import Segment, window_end
from pipelines.messages import Verdict
from pipelines.policy.report import Cut, Reason, Subject
from pipelines.policy.rules import Policy
from serving.prompts.texts import OutputText
from serving.relay.attention_log import AttentionLog
from serving.relay.policy_client import PolicyClient
from serving.transport.table import PageTable


async def _too_late(_: object) -> bool:
    return False


class Sequence:
    steer: Callable[[list[Bias]], Awaitable[bool]]  # adds biases in the engine; False if too late
    pages: PageTable  # where its rows are; the relay sets this and the next
    policy_actor: PolicyClient

    def __init__(
        self,
        subject: Subject,
        policy: Policy,
        prompt: Iterable[int],
        interval: int,
        grain: int = 1,
    ) -> None:
        self.subject = subject
        self.policy = policy
        self.interval = interval
        self.grain = grain  # its checkpoints lie at multiples of this; with 0 it has none
        self.tokens = list(prompt)  # and then the output
        self.prompt_length = len(self.tokens)
        self.marks: Marks | None = None  # which of the prompt's tokens are untrusted
        self.marking = False  # whether its marks are still being found
        self.tool_repeats: int | None = None
        self.text: OutputText | None = None  # if the model has a tokenizer
        self.wants_report = False  # whether its caller waits for that
        self.wants_outcome = False  # the same
        self.removed: list[str] = []  # the text of each of its subject's redactions
        self.cuts: list[Cut] = []  # what the rules want cut out of its prompt
        self.superseded = False  # by another pass over its request
        self.on_prompt: Callable[[], None] | None = None  # called once its prompt is judged
        self.finished = False
        self.refused = False  # by the engine, before it began
        self.reason: Reason | None = None  # why it cannot be checked
        self.attention: AttentionLog | None = None
        self.biases: list[Bias] = []
        self.feedback_seq = -math.inf  # the `seq` of the sidecar's latest message
        self.finding_step = 0  # the step of the latest finding
        self.replays = 0  # since the latest finding
        self.too_full: set[str] = set()  # the analyzers that had no room for its history
        self.judged_windows = 0
        self.cleared = math.inf if policy.holds == "nothing" else 0  # output tokens that may leave
        self.may_end = not policy.blocks_unchecked  # whether the finish reason may leave
        self.blocked: Literal["policy", "unchecked"] | None = None
        self.on_verdict: Callable[[], None] = lambda: None  # called when the three above change
        self._ended = 0  # the length at which the latest window ended
        self._waiting: deque[float] = deque()  # when each window that lacks a verdict ended
        self._advanced = -math.inf
        self._changed = asyncio.Event()
        # If some rule cannot read it and the policy allows that, the other rules still judge it.
        if policy.blocks_unchecked and (reason := subject.unchecked_by(policy)):
            self.fail(reason)

    @property
    def step(self) -> int:
        return len(self.tokens) - self.prompt_length

    def extend(self, tokens: Iterable[int], finished: bool) -> bool:
        """Take the next output. Returns whether that ends a window, or the sequence."""
        self.tokens += tokens
        self.finished = finished
        length, before = len(self.tokens) - 1, self._ended
        while self._ended < length and (end := self._window_end(self._ended)) <= length:
            self._ended = end
            self._waiting.append(time.monotonic())
        if changed := finished or self._ended > before:
            self.notify()
        return changed

    def _window_end(self, position: int) -> int:
        end = window_end(position, self.prompt_length, self.interval)
        return min(end, len(self.tokens) - 1) if self.finished else end

    @property
    def ready_rows(self) -> int:
        """How many rows may leave. A prompt's chunks may before step 1, except for the last."""
        length = 0 if self.marking else self.pages.length
        return length if length < self.prompt_length else min(length, self._ended)

    def segments(
        self, start: int, stop: int, cuts: Collection[int] = ()
    ) -> Iterator[tuple[Segment, np.ndarray]]:
        """Segments for those rows, with their positions. None crosses a window's end or a cut."""
        while start < stop:
            length = self._window_end(start)
            end = min(stop, length, *(cut for cut in cuts if cut > start))
            step = length - self.prompt_length + 1
            segment = Segment(
                sequence=self.subject.sequence,
                start=start,
                rows=None,
                token_ids=np.array(self.tokens[start:end], np.int32),
                step=step,
                length=length,
                traceparent=self.subject.traceparent if step > self.finding_step else None,
            )
            if step == 1:
                segment.tool_repeats, segment.floor = self.tool_repeats, self.policy.floor
                segment.untrusted = self.marks.untrusted[start:end].copy() if self.marks else None
            elif self.text:
                segment.text = self.text.between(start, end)
            yield segment, np.arange(start, end)
            start = end

    @property
    def awaited(self) -> bool:
        """Whether a client waits for the analysis of the rows that are ready."""
        holds = self.policy.holds
        if self.attention or holds == "every window":
            return True
        if holds == "first token" and not self.finding_step:
            return True
        return self.finished and (self.wants_report or self.wants_outcome or not self.may_end)

    @property
    def lag(self) -> float:
        """For how many seconds its oldest window has waited, and its prompt has not advanced."""
        return time.monotonic() - max(self._waiting[0], self._advanced) if self._waiting else 0

    def advance(self) -> None:
        """An analyzer has taken a part of its prompt, but not the last. Its time begins anew."""
        if self.lag <= self.policy.timeout_seconds:
            self._advanced = time.monotonic()
        else:
            self.fail("timeout")

    def take_finding(self, step: int) -> bool:
        """Accepts only the next window's finding, as its verdict clears all earlier tokens too."""
        start = self.prompt_length + self.finding_step - 1
        due = self._window_end(start) - self.prompt_length + 1
        if accepted := self.finding_step < step == due and not self.decided:
            self.finding_step, self.replays = step, 0
        return accepted

    @property
    def decided(self) -> bool:
        """Whether it is unchecked, blocked or judged to its end, so that no finding can matter."""
        return bool(self.reason or self.blocked or (self.finished and not self._waiting))

    def take_verdict(self, verdict: Verdict) -> float:
        """The oldest waiting window has been judged. Returns how many seconds it waited."""
        self.judged_windows += 1
        lag, ended = self.lag, self._waiting.popleft()
        if lag > self.policy.timeout_seconds:
            self._give_up("timeout")
        elif verdict.windows != self.judged_windows:  # the policy actor has lost the earlier ones
            self._give_up("policy_lost")
        else:
            self.cleared = verdict.cleared
            self.cuts = verdict.cuts or []
            if self.policy.enforces and (verdict.action == "block" or verdict.cuts is not None):
                self.blocked = "policy"
            self.notify()
        return time.monotonic() - ended

    @property
    def prompt_judged(self) -> bool:
        """Also if it never will be."""
        return bool(self.judged_windows or self.decided)

    def supersede(self) -> None:
        """It still runs until its prompt is judged, so that the next pass has all the cuts."""
        self.superseded = True
        self.notify()

    def fail(self, reason: Reason) -> None:
        if not self.decided:
            self._give_up(reason)

    def _give_up(self, reason: Reason) -> None:
        self.reason = reason
        if reason != "cancelled":
            if self.policy.blocks_unchecked:
                self.blocked, self.cleared = "unchecked", min(self.cleared, self.step)
            else:
                self.cleared = math.inf
        self.notify()

    def notify(self) -> None:
        if self.on_prompt and self.prompt_judged:
            call, self.on_prompt = self.on_prompt, None
            call()
        if self.superseded and self.prompt_judged:
            self.blocked = self.blocked or "policy"
        if self.decided and not (self.reason or self.blocked):
            # It has ended unblocked, so tokens held for a breach too short to fire can leave too.
            self.cleared, self.may_end = math.inf, True
        self._changed.set()
        self.on_verdict()

    def detach(self) -> None:
        """Call this when its request has ended. The callbacks form cycles that keep it alive."""
        self.on_verdict, self.on_prompt = lambda: None, None
        self.steer = _too_late

    async def wait_until_decided(self) -> None:
        """Fails the sequence if a window waits for its verdict past the policy's timeout."""
        while not self.decided:
            left = self.policy.timeout_seconds - self.lag if self._waiting else None
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), left)
            if self.lag >= self.policy.timeout_seconds:
                self.fail("timeout")
            self._changed.clear()
