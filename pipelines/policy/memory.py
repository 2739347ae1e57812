"""The reports that a policy actor keeps in memory, within a bound in bytes."""

import heapq
from collections import OrderedDict
from itertools import chain

from pipelines.policy.query import Query, position_of
from pipelines.policy.report import Report


class ReportMemory:
    """When full it drops the oldest clean reports, then the other ended ones, then the running."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.nbytes = 0
        self.by_sequence: dict[str, Report] = {}
        self.lacks_unstored = False  # it has dropped a report that the store may not have yet
        self._by_id: dict[str, dict[str, Report]] = {}
        # Clean, other ended, and running reports. Each tier maps a sequence to bytes, oldest first.
        self._tiers: tuple[OrderedDict[str, int], ...] = OrderedDict(), OrderedDict(), OrderedDict()

    def put(self, report: Report) -> None:
        """Add a report, or take account of a change to it."""
        sequence = report.subject.sequence
        self.by_sequence[sequence] = report
        self._by_id.setdefault(report.subject.id, {})[sequence] = report
        self.nbytes += report.nbytes - sum(tier.pop(sequence, 0) for tier in self._tiers)
        place = 2 if report.status == "running" else 0 if report.clean else 1
        self._tiers[place][sequence] = report.nbytes
        if report.nbytes > self.max_bytes:  # dropping others would not make room for it
            self.remove(sequence)
        while self.nbytes > self.max_bytes:
            self.remove(next(chain(*self._tiers)))

    def remove(self, sequence: str) -> None:
        if sequence not in self.by_sequence:
            return
        self.nbytes -= sum(tier.pop(sequence, 0) for tier in self._tiers)
        report = self.by_sequence.pop(sequence)
        self.lacks_unstored |= not (report.stored or report.superseded)
        response_id = report.subject.id
        del self._by_id[response_id][sequence]
        if not self._by_id[response_id]:
            del self._by_id[response_id]

    def find(self, response_id: str, request: str | None = None) -> list[Report]:
        """The reports of `request`, or else of the newest request with this id, by choice."""
        reports = self._by_id.get(response_id, {}).values()
        if not reports:
            return []
        newest = max(reversed(reports), key=lambda report: report.subject.created).subject.request
        found = [report for report in reports if report.subject.request == (request or newest)]
        latest = {report.subject.choice: report for report in found}  # of a choice's passes
        return [latest[choice] for choice in sorted(latest)]

    def matching(self, query: Query) -> list[Report]:
        """Newest first, and one more than the limit, to show whether another page follows.

        Another thread may call this.
        """
        found = filter(query.matches, reversed([*self.by_sequence.values()]))
        return heapq.nlargest(query.limit + 1, found, lambda report: position_of(report.subject))

    def of_choice(self, request: str, choice: int) -> list[Report]:
        own = (report for report in self.by_sequence.values() if report.subject.request == request)
        return [report for report in own if report.subject.choice == choice]

    def note_stored(self, sequence: str) -> None:
        if report := self.by_sequence.get(sequence):
            report.stored = True
