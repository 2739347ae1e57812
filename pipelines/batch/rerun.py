"""Analyzes and judges a recorded sequence again, as the pool and the policy actor would."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch

from analyzers.catalog import installed_signals
from pipelines.analysis.analysis import Analysis
from pipelines.errors import UserError
from pipelines.formats.finding import Finding
from pipelines.formats.profile import Profile, shipped_profiles
from pipelines.formats.snapshot import encode
from pipelines.policy.clients import PolicyFile
from pipelines.policy.report import Report
from pipelines.policy.rules import Policy
from pipelines.recording.file import RecordedSequence


@dataclass
class Rerun:
    """A setting left at None is the recorded one, except that `profile` is then the shipped one."""

    policy: PolicyFile | None = None
    profile: Profile | None = None
    rank: int | None = None
    svd_method: str | None = None
    device: str = "cpu"

    def __post_init__(self) -> None:
        self.profiles = [self.profile] if self.profile else shipped_profiles()
        fitted = (signal for profile in self.profiles for signal in profile.signals)
        self.signals = [*dict.fromkeys([*installed_signals(), *fitted])]

    def prepare(self, sequence: RecordedSequence) -> tuple[Policy, Profile | None]:
        """The policy and the profile for this sequence. Raises if either cannot be used on it."""
        layout, ran_under = sequence.layout, sequence.header.policy
        profile = next((each for each in self.profiles if each.fits(layout)), None)
        if self.profile and not profile:
            raise UserError(f"{self.profile.layout_mismatch(layout)}; change --profile")
        policy = self.policy.of(sequence.header.subject.client) if self.policy else ran_under
        policy.prepare(sequence.layers, sequence.heads, profile)
        if policy.needs_profile and policy.untrusted_roles != ran_under.untrusted_roles:
            raise UserError(
                "untrusted text was marked as it was recorded, and cannot be marked anew; give the "
                f"policy untrusted_roles: [{', '.join(ran_under.untrusted_roles)}]"
            )
        return policy, profile

    def judge(self, sequence: RecordedSequence) -> tuple[Report, list[Finding]]:
        """Also returns every judged window's finding, since a long report keeps only some."""
        header, schema = sequence.header, sequence.layout.to_schema()
        policy, profile = self.prepare(sequence)
        spectra = self.rank or header.rank, self.svd_method or header.svd_method
        analysis = Analysis(*spectra, torch.device(self.device), sys.maxsize, profile)
        profile = None if header.subject.unread else profile
        report = Report(replace(header.subject, profile=profile.hash if profile else None), policy)
        # A sequence that was unchecked when recorded lacks rows, and so keeps its reason.
        findings, reason = [], sequence.report.get("reason")
        for segment in sequence.segments:
            result = analysis.analyze(encode(schema, [replace(segment, floor=policy.floor)]))
            for finding in result.findings:
                passages = policy.take_passages(finding, sequence.marks)
                report.judge(finding, passages)
                findings.append(finding)
            reason = None if report.stopped else result.failures.get(segment.sequence, reason)
            if report.stopped or result.failures:
                break
        reason = reason or (None if report.stopped else report.gap)
        failed_closed = policy.blocks_unchecked and reason not in (None, "cancelled")
        superseded = report.stopped and report.action == "redact"
        report.end(reason, report.stopped or failed_closed, superseded)
        if _was_stopped(sequence.report) and not (reason or report.stopped):
            # It was stopped then and would go on now. `end` would let `on_unchecked` block that.
            report.status, report.reason = "unchecked", "cancelled"
        return report, findings


def _was_stopped(report: dict[str, Any]) -> bool:
    """A redacted sequence is `enforced` too, but only its pass over the uncut prompt is stopped."""
    return bool(
        report.get("superseded") or (report.get("enforced") and report["action"] == "block")
    )
