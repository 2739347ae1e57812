"""One sequence in a replica: joins the engine's tokens with the worker's rows, window by window.

The worker can run ahead of the text: past a stop string, or by a token under asynchronous
scheduling. So rows wait here until the tokens confirm where their window ends. Verdicts come back
here too, and say how many of the tokens are cleared.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Literal

import numpy as np

from analyzers.attention_tokens import Bias
from pipelines.formats.snapshot import Segment, window_end
from pipelines.messages import Verdict
from pipelines.policy.report import Reason, Subject
from pipelines.policy.rules import Policy
from serving.prompts.marks import Marks
from serving.relay.attention_log import AttentionLog
from serving.relay.backlog import Backlog


async def _too_late(_: object) -> bool:
    return False


class Sequence:
    # `WatchedEngine` sets these two, which call the engine.
    ship_again: Callable[[int], Awaitable[object]]  # has it ship the first so many rows again
    steer: Callable[[list[Bias]], Awaitable[bool]]  # adds biases; False if the sequence has ended

    def __init__(
        self,
        subject: Subject,
        policy: Policy,
        prompt: Iterable[int],
        interval: int,
        marks: Marks | None = None,
    ) -> None:
        self.subject = subject
        self.policy = policy
        self.marks = marks  # which of the prompt's tokens are untrusted
        self.interval = interval
        self.tokens = list(prompt)  # and then the output
        self.prompt_length = len(self.tokens)
        self.finished = False
        self.refused = False  # by the engine, before it began
        self.reason: Reason | None = None  # why it cannot be checked
        self.backlog = Backlog()
        self.attention: AttentionLog | None = None
        self.biases: list[Bias] = []
        self.feedback_seq = -math.inf  # the `seq` of the sidecar's latest message
        self.finding_step = 0  # the step of the latest finding
        self.replays = 0  # since the latest finding
        self.judged_windows = 0
        self.cleared = math.inf if policy.holds == "nothing" else 0  # output tokens that may leave
        self.may_end = not policy.blocks_unchecked  # whether the finish reason may leave
        self.blocked: Literal["policy", "unchecked"] | None = None
        self.on_verdict: Callable[[], None] = lambda: None  # called when the three above change
        self._ended = 0  # the length at which the latest window ended
        self._waiting: deque[float] = deque()  # when each window that lacks a verdict ended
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
            self._notify()
        return changed

    def _window_end(self, position: int) -> int:
        end = window_end(position, self.prompt_length, self.interval)
        return min(end, len(self.tokens) - 1) if self.finished else end

    def take_segments(self, row_bytes: tuple[int, ...]) -> Iterator[Segment]:
        """Takes the waiting rows whose window has ended, in segments that lie within one window."""
        while True:
            start, end = self.backlog.next_row, self._window_end(self.backlog.next_row)
            stop, step = min(end, self.backlog.reach(row_bytes)), end - self.prompt_length + 1
            # A prompt's rows can leave before step 1, except for the segment that ends the prompt.
            if stop <= start or (end > self._ended and stop >= self.prompt_length):
                return
            marks = self.marks if start < self.prompt_length else None
            rows = self.backlog.take(stop, row_bytes)
            yield Segment(
                sequence=self.subject.sequence,
                start=start,
                rows=rows,
                token_ids=np.array(self.tokens[start:stop], np.int32),
                step=step,
                length=end,
                traceparent=self.subject.traceparent if step > self.finding_step else None,
                untrusted=marks.untrusted[start:stop].copy() if marks else None,
                ask=self.attention.request_entries(stop, self.biases) if self.attention else None,
                shared=rows.claims[0].piece.key if rows.claims else None,
            )

    def rewind(self) -> int:
        """Starts again at the first row, for a replay. Returns how many rows to ship again."""
        length, self.backlog.next_row = self.backlog.next_row, 0
        self.replays += 1
        if self.attention:
            self.attention.rewind()
        return max(length, self.prompt_length)  # a prompt with an image cannot be cut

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
        lag = time.monotonic() - self._waiting.popleft()
        if lag > self.policy.timeout_seconds:
            self._give_up("timeout")
        elif verdict.windows != self.judged_windows:  # the policy actor has lost the earlier ones
            self._give_up("policy_lost")
        else:
            self.cleared = verdict.cleared
            if self.policy.enforces and verdict.action == "block":
                self.blocked = "policy"
            self._notify()
        return lag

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
        self._notify()

    def _notify(self) -> None:
        if self.decided and not (self.reason or self.blocked):
            # It has ended unblocked, so tokens held for a breach too short to fire can leave too.
            self.cleared, self.may_end = math.inf, True
        self._changed.set()
        self.on_verdict()

    def detach(self) -> None:
        """Call this when its request has ended. The callbacks form cycles that keep it alive."""
        self.on_verdict = lambda: None
        self.ship_again = self.steer = _too_late

    async def wait_until_decided(self) -> None:
        """Fails the sequence if a window waits for its verdict past the policy's timeout."""
        while not self.decided:
            due = self._waiting[0] + self.policy.timeout_seconds if self._waiting else None
            try:
                await asyncio.wait_for(self._changed.wait(), due and due - time.monotonic())
            except TimeoutError:
                self.fail("timeout")
            self._changed.clear()
