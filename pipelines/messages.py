"""The messages between a replica, the analyzers and the policy actor, with one type for each.

replica ── AnalysisRequest ──────────► analyzer      ── AnalysisResult ──► replica
replica ── Started, Measured, Ended ─► policy actor  ── Verdict ─────────► replica
"""

from dataclasses import dataclass, field
from typing import Any

from pipelines.formats.entries import Entry
from pipelines.formats.finding import Finding
from pipelines.formats.marks import Passage
from pipelines.policy.report import Action, Cut, Outcome, Reason, Status, Subject
from pipelines.policy.rules import Policy


@dataclass
class AnalysisRequest:
    """The rows stay in Ray's object store, and the request holds only a reference to them."""

    analyzer: str  # the id of the analyzer that has the histories. Any other answers None
    snapshot: Any = None  # an ObjectRef, or None if the request only reports `ended`
    ended: list[str] = field(default_factory=list)  # sequences whose histories it may now drop
    up_projection: Any = None  # with latent attention, an ObjectRef. It is the same each time


@dataclass
class AnalysisResult:
    findings: list[Finding] = field(default_factory=list)
    failures: dict[str, Reason] = field(default_factory=dict)  # by sequence; its history is dropped
    entries: dict[str, list[Entry]] = field(default_factory=dict)  # attention tokens, by sequence
    detectors: tuple = ()  # those of the profile, if they ran
    missed: set[str] = field(default_factory=set)  # sequences whose checkpoint it no longer has
    checkpoints: set[str] | None = None  # after a miss, the names of those that it does have

    def keep_only(self, sequences: set[str]) -> None:
        self.findings = [each for each in self.findings if each.sequence in sequences]
        self.failures = {name: each for name, each in self.failures.items() if name in sequences}
        self.entries = {name: each for name, each in self.entries.items() if name in sequences}
        self.missed &= sequences


@dataclass
class Update:
    """Each of the three updates says all that a restarted policy actor needs to begin a report."""

    subject: Subject
    policy: Policy  # the policy that was in force when the sequence began


@dataclass
class Started(Update):
    """The sequence has its first token, and its report now shows as running."""


@dataclass
class Measured(Update):
    """An analyzer has measured the sequence's next window."""

    finding: Finding
    passages: dict[str, list[Passage]] = field(default_factory=dict)  # by rule


@dataclass
class Ended(Update):
    """No more findings will come, so the report can be closed."""

    reason: Reason | None  # why the sequence is unchecked, if it is
    windows: int  # how many windows the replica has had a verdict on
    enforced: bool = False  # whether the replica stopped it
    wants_report: bool = False
    superseded: bool = False  # another pass takes its place, so its report is not kept
    text: tuple[int, list[str], list[str]] | None = None  # the arguments of `Report.keep_text`


@dataclass
class Verdict:
    """The policy actor's answer to one update."""

    status: Status
    action: Action
    windows: int = 0  # how many of the sequence's windows have been judged
    cleared: float = 0  # how many tokens of the output may be released
    report: bytes | None = None  # as JSON, in answer to an `Ended` that wants it
    reason: Reason | None = None  # why the sequence is unchecked, if it is
    cuts: list[Cut] | None = None  # unless None, the prompt must not be answered as it is
    outcome: Outcome | None = None  # in answer to an `Ended`


@dataclass
class Away:
    """A policy actor's answer when it cannot use the store."""

    cause: str


# The answer when the policy actor itself has failed on an update. It says nothing of the sequence.
FAILED = Verdict("unchecked", "allow", reason="internal_error")
