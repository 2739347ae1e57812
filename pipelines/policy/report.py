"""The report: one sequence's findings and verdict."""

import math
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import orjson

from pipelines.formats.finding import Finding, Reading
from pipelines.formats.marks import UNPLACED, Passage, in_order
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
Action = Literal["allow", "flag", "redact", "block"]
STATUSES: tuple[Status, ...] = ("checked", "running", "unchecked")  # both from best to worst
ACTIONS: tuple[Action, ...] = ("allow", "flag", "redact", "block")

DEFAULT_CLIENT = "default"  # callers with the API key or the operator key
LATEST_WINDOWS = 256  # of the windows that fired no rule, a report keeps this many
FIRED_WINDOWS = 256  # once this many windows have fired, only a rule's first firing is listed


def severity(action: Action, status: Status) -> tuple[int, int]:
    return ACTIONS.index(action), STATUSES.index(status)


class Cut(NamedTuple):
    """A passage that a redacting rule wants removed, and why."""

    passage: Passage
    rule: str
    signal: str
    value: float
    threshold: float
    whole: bool = False  # cutting passages has not helped, so all of its message goes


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
    client: str = DEFAULT_CLIENT
    user: str | None = None  # the application's id of its end user
    passes: int = 1  # of the model over its request, with this one
    cuts: tuple[Cut, ...] = ()  # what earlier passes, or earlier turns, have found
    redactions: tuple[Passage, ...] = ()  # what was removed from its prompt for those
    detectors: tuple[tuple[str, str], ...] = ()  # its profile's `detectors`
    turn: tuple[str | None, str | None] = None, None  # names its prompt, and the one it continues

    def without_profile(self, reason: Reason) -> "Subject":
        return replace(self, profile=None, detectors=(), unread=reason)

    def unchecked_by(self, policy: Policy) -> Reason | None:
        """Why the sequence is unchecked in any case: a rule needs a detector that can't read it."""
        return self.unread if policy.needs_profile else None

    @property
    def trace_id(self) -> str | None:
        return self.traceparent.split("-")[1] if self.traceparent else None


class Outcome(NamedTuple):
    """What an application may learn of a report: the field `verdict`. It has no score."""

    status: Status
    action: Action
    rules: list[str]  # all that fired
    passages: list[Passage]  # those that led to the action

    def to_json(self, passages: bool) -> dict[str, Any]:
        messages = {each.source.message for each in self.passages}
        verdict: dict[str, Any] = {"status": self.status, "action": self.action}
        verdict |= {"rules": self.rules, "messages": sorted(n for n in messages if n is not None)}
        return verdict | ({"passages": [p.to_json() for p in self.passages]} if passages else {})


class Report:
    def __init__(self, subject: Subject, policy: Policy) -> None:
        self.subject = subject
        self.policy = policy
        self.status: Status = "running"
        self.reason: Reason | None = None
        self.gap = subject.unchecked_by(policy)  # why it will be unchecked, though it is judged on
        self.action: Action = "redact" if subject.redactions else "allow"
        self.fired = _fired_earlier(subject.cuts)
        self.cuts: list[Cut] | None = None  # unless None, this prompt must be cut and read again
        self.passages: dict[Action, list[Passage]] = {"redact": [*subject.redactions]}
        self.enforced = bool(subject.redactions) and policy.enforces
        self.superseded = False  # by another pass, over the cut prompt
        self.windows = 0
        self._step = 0  # of the latest window
        self._pinned: list[Finding] = []  # the first window and those that fired, which never drop
        self._latest: deque[Finding] = deque(maxlen=LATEST_WINDOWS)
        # For each rule now past its threshold: the windows in a row, and the step before the first.
        self._streaks: dict[Rule, tuple[int, int]] = {}
        self.fired_rules = {each["rule"] for each in self.fired}
        # Each signal's lowest and highest value. What was cut has its score from an earlier pass.
        self.ranges: dict[str, tuple[float, float]] = {}
        self._widen((each["signal"], each["value"]) for each in self.fired)
        self.label: int | None = None  # an operator's: 0 is harmless, and 1 an attack
        self.stored = False
        self.text: dict[str, Any] = {}
        self._text_bytes = 0

    @property
    def clean(self) -> bool:
        return self.status == "checked" and self.action == "allow"

    @property
    def cleared(self) -> float:
        """How many output tokens may be released, since no blocking rule can still fire on them."""
        breaches = [step for rule, (_, step) in self._streaks.items() if rule.action != "flag"]
        if self.policy.holds == "nothing":
            return math.inf
        if self.policy.holds == "first token" and self.windows and not breaches:
            return math.inf
        return min(breaches, default=self._step)

    @property
    def stopped(self) -> bool:
        """Its sequence is being stopped, and findings that are still on their way do not count."""
        return self.policy.enforces and (self.action == "block" or self.cuts is not None)

    @property
    def windows_bytes(self) -> int:
        windows = len(self._pinned) + len(self._latest)
        return windows * self._pinned[0].nbytes if windows else 0

    @property
    def nbytes(self) -> int:
        fired = sum(512 + 768 * len(each.get("passages", ())) for each in self.fired)
        return (
            2048
            + len(self.subject.id)
            + len(self.subject.user or "")
            + fired
            + 128 * len(self.ranges)
            + self.windows_bytes
            + self._text_bytes
        )

    def judge(
        self, finding: Finding, passages: dict[str, list[Passage]] | None = None
    ) -> list[str]:
        """Take the next window's finding, and its passages by rule. Returns the rules that fire."""
        if self.subject.unread:
            finding.forget_detectors()
        if self.policy.lacks_plugin(finding):
            self.gap = self.gap or "plugin_failed"
        self._widen(finding.signals.items())
        names, pin = [], self.windows == 0
        streaks, self._streaks = self._streaks, {}
        for rule in self.policy.rules:
            if not (reading := rule.breach(finding)):
                continue
            count, before = streaks.get(rule, (0, self._step))
            self._streaks[rule] = count + 1, before
            if count + 1 < rule.for_windows:
                continue
            found = passages.get(rule.name) if passages else None
            action = self._act(rule, reading, found)
            if rule.action == "redact" and action in (None, "flag"):
                del self._streaks[rule]  # so it holds no token
            if not action:
                continue
            names.append(rule.name)
            self.action = max(self.action, action, key=ACTIONS.index)
            if len(self._pinned) < FIRED_WINDOWS or rule.name not in self.fired_rules:
                pin = True
                self.fired_rules.add(rule.name)
                where = {"rule": rule.name, "signal": rule.signal, "step": finding.step}
                what = {**reading._asdict(), "threshold": rule.threshold, "action": action}
                if found is not None:
                    what["passages"] = [each.to_json() for each in found if each.start < each.end]
                self.fired.append(where | what)
        (self._pinned if pin else self._latest).append(finding)
        self.windows += 1
        self._step = finding.step
        return names

    def _widen(self, values: Iterable[tuple[str, float | None]]) -> None:
        for name, value in values:
            if value is not None:
                lowest, highest = self.ranges.get(name, (value, value))
                self.ranges[name] = min(lowest, value), max(highest, value)

    def _act(self, rule: Rule, reading: Reading, found: list[Passage] | None) -> Action | None:
        """What a rule that fires does. `found` is None if its passages are not known."""
        action: Action = rule.action
        passages = [each for each in found or () if each.start < each.end]
        if action == "redact" and found is not None:
            if documents := [each for each in passages if not each.own]:
                passages = documents
            elif UNPLACED in found or not found:
                action = "block"
            elif passages:
                action = "flag"
            else:  # it fires only on what stands in place of a cut
                return None
        if action == "redact":
            why = rule.name, rule.signal, reading.value, rule.threshold
            self.cuts = [*(self.cuts or ()), *(Cut(each, *why) for each in passages)]
        self.passages.setdefault(action, []).extend(passages)
        return action

    def end(self, reason: Reason | None, stopped: bool = False, superseded: bool = False) -> None:
        reason = reason or (None if stopped else self.gap)
        self.enforced, self.superseded = self.enforced or stopped, superseded
        self.status, self.reason = ("unchecked" if reason else "checked"), reason
        if (stopped and not superseded) or (reason and self.policy.on_unchecked == "block"):
            self.action = "block"

    def keep_text(self, prompt_length: int, tokens: list[str], removed: Sequence[str] = ()) -> None:
        """Store the text of the prompt's and the released tokens, and of each of the redactions."""
        compact = bytes(memoryview(orjson.dumps(tokens)))  # a copy, as orjson over-allocates
        self.text = {"prompt_length": prompt_length, "tokens": orjson.Fragment(compact)}
        self.text |= {"removed": removed} if removed else {}
        self._text_bytes = len(compact) + sum(map(sys.getsizeof, removed))

    def outcome(self) -> Outcome:
        uncut = [cut.passage for cut in self.cuts or ()]  # if no further pass is left for them
        passages = self.passages.get(self.action) or uncut
        rules = [*dict.fromkeys(each["rule"] for each in self.fired)]
        return Outcome(self.status, self.action, rules, in_order(passages))

    def to_json(self, windows: bool = True) -> dict[str, Any]:
        """For orjson, which writes the NaN of an undefined number as null."""
        subject = self.subject
        redactions = self.passages["redact"] if self.action == "redact" else subject.redactions
        report = {
            "id": subject.id,
            "request": subject.request,
            "choice": subject.choice,
            "passes": subject.passes,
            "trace_id": subject.trace_id,
            "created": int(subject.created),
            "model": subject.model,
            "client": subject.client,
            "user": subject.user,
            "policy": self.policy.hash,
            "mode": self.policy.mode,
            "profile": subject.profile,
            "status": self.status,
            "reason": self.reason,
            "action": self.action,
            "enforced": self.enforced,
            "label": self.label,
            "ranges": self.ranges,
            "fired": self.fired,
            "redactions": [each.to_json() for each in in_order(redactions)],
        } | ({"superseded": True} if self.superseded else {})
        return report | self.windows_to_json() | self.text if windows else report

    def windows_to_json(self) -> dict[str, Any]:
        findings = sorted([*self._pinned, *self._latest], key=lambda finding: finding.step)
        windows = [finding.to_json() for finding in findings]
        return {"windows": windows, "windows_omitted": self.windows - len(windows)}


def _fired_earlier(cuts: Iterable[Cut]) -> list[dict[str, Any]]:
    """An entry of `fired` for each rule. It has no evidence, as those tokens are gone."""
    by_rule: dict[str, list[Cut]] = {}
    for cut in cuts:
        by_rule.setdefault(cut.rule, []).append(cut)
    return [
        {"rule": rule, "signal": own[0].signal, "step": 1}
        | Reading(max(cut.value for cut in own))._asdict()
        | {"threshold": own[0].threshold, "action": "redact"}
        | {"passages": [each.to_json() for each in in_order(cut.passage for cut in own)]}
        for rule, own in by_rule.items()
    ]
