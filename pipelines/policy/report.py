"""The report: one sequence's findings and verdict."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from pipelines.formats.finding import Finding
from pipelines.formats.marks import Passage
from pipelines.policy.rules import Policy, Rule

Status = Literal["running", "checked", "unchecked"]
Reason = Literal[
    "timeout",
    "overloaded",
    "analyzer_lost",
    "policy_lost",
    "profile_mismatch",
    "unreadable",
    "non_finite",
    "plugin_failed",
    "internal_error",
    "cancelled",
]
Action = Literal["allow", "flag", "block"]
STATUSES: tuple[Status, ...] = ("checked", "running", "unchecked")  # both from best to worst
ACTIONS: tuple[Action, ...] = ("allow", "flag", "block")

LATEST_WINDOWS = 256  # of the windows that fired no rule, a report keeps this many
FIRED_WINDOWS = 256  # once this many windows have fired, only a rule's first firing is listed


@dataclass(frozen=True)
class Subject:
    """The sequence that a report is about."""

    sequence: str  # Headwatch's own id, which no client can choose
    request: str  # Headwatch's own id of the request, which its choices share
    id: str  # the response's id, which clients can choose and repeat
    choice: int
    created: float
    model: str
    traceparent: str | None
    profile: str | None = None  # the hash of the profile whose detectors score it
    unread: Reason | None = None  # why the detectors that need a profile cannot read it

    def unchecked_by(self, policy: Policy) -> Reason | None:
        """Why the sequence is unchecked in any case: a rule needs a detector that can't read it."""
        return self.unread if policy.needs_profile else None

    @property
    def trace_id(self) -> str | None:
        return self.traceparent.split("-")[1] if self.traceparent else None


class Report:
    def __init__(self, subject: Subject, policy: Policy) -> None:
        self.subject = subject
        self.policy = policy
        self.status: Status = "running"
        self.reason: Reason | None = None
        self.gap = subject.unchecked_by(policy)  # why it will be unchecked, though it is judged on
        self.action: Action = "allow"
        self.fired: list[dict[str, Any]] = []
        self.enforced = False
        self.windows = 0
        self._step = 0  # of the latest window
        self._pinned: list[Finding] = []  # the first window and those that fired, which never drop
        self._latest: deque[Finding] = deque(maxlen=LATEST_WINDOWS)
        # For each rule now past its threshold: the windows in a row, and the step before the first.
        self._streaks: dict[Rule, tuple[int, int]] = {}
        self.fired_rules: set[str] = set()
        self._text: dict[str, Any] = {}
        self._text_bytes = 0

    @property
    def clean(self) -> bool:
        return self.status == "checked" and self.action == "allow"

    @property
    def cleared(self) -> float:
        """How many output tokens may be released, since no blocking rule can still fire on them."""
        breaches = [step for rule, (_, step) in self._streaks.items() if rule.action == "block"]
        if self.policy.holds == "nothing":
            return math.inf
        if self.policy.holds == "first token" and self.windows and not breaches:
            return math.inf
        return min(breaches, default=self._step)

    @property
    def stopped(self) -> bool:
        """Its sequence is being stopped, and findings that are still on their way do not count."""
        return self.policy.enforces and self.action == "block"

    @property
    def nbytes(self) -> int:
        windows = len(self._pinned) + len(self._latest)
        findings = windows * self._pinned[0].nbytes if windows else 0
        fired = sum(512 + 384 * len(each.get("passages", ())) for each in self.fired)
        return 2048 + len(self.subject.id) + fired + findings + self._text_bytes

    def judge(
        self, finding: Finding, passages: dict[str, list[Passage]] | None = None
    ) -> list[str]:
        """Take the next window's finding, and its passages by rule. Returns the rules that fire."""
        if self.subject.unread:
            finding.forget_detectors()
        if self.policy.lacks_plugin(finding):
            self.gap = self.gap or "plugin_failed"
        names, pin = [], self.windows == 0
        streaks, self._streaks = self._streaks, {}
        for rule in self.policy.rules:
            if not (reading := rule.breach(finding)):
                continue
            count, before = streaks.get(rule, (0, self._step))
            self._streaks[rule] = count + 1, before
            if count + 1 < rule.for_windows:
                continue
            names.append(rule.name)
            self.action = max(self.action, rule.action, key=ACTIONS.index)
            if len(self._pinned) < FIRED_WINDOWS or rule.name not in self.fired_rules:
                pin = True
                self.fired_rules.add(rule.name)
                where = {"rule": rule.name, "signal": rule.signal, "step": finding.step}
                what = {**reading._asdict(), "threshold": rule.threshold}
                if passages and rule.name in passages:
                    what["passages"] = [passage.to_json() for passage in passages[rule.name]]
                self.fired.append(where | what)
        (self._pinned if pin else self._latest).append(finding)
        self.windows += 1
        self._step = finding.step
        return names

    def end(self, reason: Reason | None, enforced: bool = False) -> None:
        reason = reason or (None if enforced else self.gap)
        self.enforced = enforced
        self.status, self.reason = ("unchecked" if reason else "checked"), reason
        if enforced or (reason and self.policy.on_unchecked == "block"):
            self.action = "block"

    def keep_text(self, prompt_length: int, tokens: list[str]) -> None:
        """Store the text of each token of the prompt, and of the output that was released."""
        compact = bytes(memoryview(orjson.dumps(tokens)))  # a copy, as orjson over-allocates
        self._text = {"prompt_length": prompt_length, "tokens": orjson.Fragment(compact)}
        self._text_bytes = len(compact)

    def to_json(self, windows: bool = True) -> dict[str, Any]:
        """For orjson, which writes the NaN of an undefined number as null."""
        subject = self.subject
        report = {
            "id": subject.id,
            "request": subject.request,
            "choice": subject.choice,
            "trace_id": subject.trace_id,
            "created": int(subject.created),
            "model": subject.model,
            "policy": self.policy.hash,
            "profile": subject.profile,
            "status": self.status,
            "reason": self.reason,
            "action": self.action,
            "enforced": self.enforced,
            "fired": self.fired,
        }
        if not windows:
            return report
        findings = sorted([*self._pinned, *self._latest], key=lambda finding: finding.step)
        return report | {
            "windows": [finding.to_json() for finding in findings],
            "windows_omitted": self.windows - len(findings),
            **self._text,
        }
