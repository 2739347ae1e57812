"""Turns ended reports into rows, and writes them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import orjson
import zstandard
from sqlalchemy import Connection

from pipelines.policy.query import position_of
from pipelines.policy.report import Report, Subject
from pipelines.policy.rules import Policy
from pipelines.store.database import Database
from pipelines.store.schema import COUNTED, counts, details, facts, firings, reports

# What a row takes in the database beside its JSON, and how much of a page the JSON fills.
ROW_BYTES, FIRING_BYTES, FILL = 560, 100, 0.85


@dataclass(slots=True)
class Unwritten:
    """What is stored of an ended report. A clean one's windows are left behind."""

    subject: Subject
    policy: Policy
    summary: dict[str, Any]
    text: dict[str, Any]
    unclean: Report | None
    nbytes: int

    @classmethod
    def of(cls, report: Report, private: bool) -> "Unwritten":
        summary = report.to_json(windows=False) | {"windows_omitted": report.windows}
        unclean = None if report.clean else report
        nbytes = report.nbytes - (0 if unclean else report.windows_bytes)
        text = {} if private else report.text
        return cls(report.subject, report.policy, summary, text, unclean, nbytes)


def write(database: Database, batch: Sequence[Unwritten]) -> int:
    """Returns the store's size. A report that is there is left out, so a batch can be repeated."""
    encoded = [_encode(database, each) for each in batch]
    by_key = {
        (row["request"], row["choice"], row["passes"]): (each, row, packed)
        for each, (row, packed) in reversed([*zip(batch, encoded, strict=True)])
    }
    key = reports.c.request, reports.c.choice, reports.c.passes
    insert = database.insert(reports).on_conflict_do_nothing().returning(reports.c.number, *key)
    with database.writing() as connection:
        packs, fired, nbytes, tally = [], [], 0, Counter[tuple]()
        for number, *written in connection.execute(insert, [row for row, _ in encoded]):
            each, row, packed = by_key[*written]
            rules = _rules(each)
            packs += [{"report": number, "details": packed}] if packed else []
            fired += [{"report": number, "rule": name, "created": row["created"]} for name in rules]
            nbytes += row["bytes"]
            tally.update(
                (row["created"] // 60_000_000, name, *_kind(each)) for name in ("", *rules)
            )
        for table, rows in ((details, packs), (firings, fired)):
            if rows:
                connection.execute(database.insert(table).on_conflict_do_nothing(), rows)
        # First, as its lock keeps two writers from waiting for each other's counts.
        grown = facts.update().values(bytes=facts.c.bytes + nbytes).returning(facts.c.bytes)
        size = connection.execute(grown).scalar_one()
        _count(database, connection, tally)
    return size


def set_label(database: Database, request: str, choice: int, label: int | None) -> bool:
    """Returns whether there is such a report."""
    chosen = reports.update().where(reports.c.request == request, reports.c.choice == choice)
    with database.writing() as connection:
        return connection.execute(chosen.values(label=label)).rowcount > 0


def _encode(database: Database, each: Unwritten) -> tuple[dict[str, Any], bytes]:
    subject, summary = each.subject, dict(each.summary)
    if subject.user is not None and database.settings.private:
        summary["user"] = database.hidden_user(subject.user)
    label, text = summary.pop("label"), orjson.dumps(summary)
    rest = (each.unclean.windows_to_json() if each.unclean else {}) | each.text
    packed = zstandard.compress(orjson.dumps(rest), 1) if rest else b""
    rates = each.policy.rates
    detectors = orjson.dumps({name: (own, rates.get(name)) for name, own in subject.detectors})
    turn, previous = (None if name is None else database.hash(name) for name in subject.turn)
    nbytes = (len(text) + len(detectors) + len(packed)) / FILL + FIRING_BYTES * len(_rules(each))
    row = position_of(subject)._asdict() | {
        "id_hash": database.hash(subject.id),
        "user_hash": None if subject.user is None else database.hash_user(subject.user),
        "turn": turn,
        "previous_turn": previous,
        "bytes": ROW_BYTES + int(nbytes),
        "label": label,
        "client": subject.client,
        "status": summary["status"],
        "action": summary["action"],
        "trace_id": summary["trace_id"],
        "detectors": detectors,
        "summary": text,
    }
    return row, packed


def _rules(each: Unwritten) -> set[str]:
    return {fired["rule"] for fired in each.summary["fired"]}


def _kind(each: Unwritten) -> tuple[str, str, str, bool]:
    summary = each.summary
    status = "cancelled" if summary["reason"] == "cancelled" else summary["status"]
    return summary["client"], status, summary["action"], summary["enforced"]


def _count(database: Database, connection: Connection, by_minute: Counter[tuple]) -> None:
    tally = Counter[tuple]()
    for (minute, *kind), count in by_minute.items():
        tally.update({(span, 60 * minute // span * span, *kind): count for span in COUNTED})
    insert = database.insert(counts)
    more = {"count": counts.c["count"] + insert.excluded["count"]}
    if rows := [dict(zip(counts.c.keys(), (*key, n), strict=True)) for key, n in tally.items()]:
        connection.execute(
            insert.on_conflict_do_update(index_elements=counts.primary_key, set_=more), rows
        )
