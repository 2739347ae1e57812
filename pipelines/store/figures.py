"""What is read of many reports at once: the counts of verdicts, and a signal's values."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Row,
    cast,
    false,
    func,
    literal,
    literal_column,
    select,
)

from pipelines.policy.query import Period, SignalQuery
from pipelines.store.database import Database
from pipelines.store.schema import COUNTED, DAY, counts, facts, reports

MAX_BUCKETS = 180
SAMPLE, LABELLED = 10_000, 1000
SCORED = select(reports.c.label, reports.c.detectors, reports.c.summary)


def overview(database: Database, period: Period) -> dict[str, Any]:
    """From the counts, which still have the reports that were deleted to make room."""
    now = time.time()
    until = min(period.end / 1e6, now)
    since = until - DAY if period.since is None else min(period.since / 1e6, until)
    least = max(1, until - since) / MAX_BUCKETS
    fitting = (span for span, kept in COUNTED.items() if span >= least and since >= now - kept)
    span = next(fitting, max(COUNTED))
    step = span * math.ceil(least / span)
    since, until = int(since // step * step), math.ceil(until / step) * step
    chosen = [counts.c.seconds == span, counts.c.time >= since, counts.c.time < until]
    chosen += [false()] if period.start >= min(period.end, now * 1e6) else []
    chosen += [] if period.client is None else [counts.c.client == period.client]
    kind, total = (counts.c.status, counts.c.action, counts.c.enforced), counts.c["count"]
    bucket = counts.c.time - counts.c.time % literal_column(str(step), BigInteger)

    with database.reading() as connection:

        def sums(which: ColumnElement[bool], *by: Any) -> list[dict[str, Any]]:
            rows = select(*by, cast(func.sum(total), BigInteger).label("count"))
            rows = rows.where(which, *chosen).group_by(*by).order_by(*by)
            return [
                {str(k): v for k, v in row.items()} for row in connection.execute(rows).mappings()
            ]

        return {"since": since, "until": until, "step": step} | {
            "times": sums(counts.c.rule == "", bucket.label("time"), *kind),
            "clients": sums(counts.c.rule == "", counts.c.client, *kind),
            "rules": sums(counts.c.rule != "", counts.c.rule),
        }


def scores(database: Database, period: SignalQuery, weights: str | None) -> dict[str, Any]:
    """A uniform sample of a signal's values. A detector's count only if it had these `weights`."""

    def point(row: Row) -> dict[str, Any] | None:
        report, signal = orjson.loads(row.summary), period.signal
        own, _ = orjson.loads(row.detectors).get(signal, (None, None))
        if own != weights or signal not in report["ranges"]:
            return None
        lowest, highest = report["ranges"][signal]
        fired = any(each["signal"] == signal for each in report["fired"])
        about = {name: report[name] for name in ("id", "request", "choice", "created", "client")}
        return about | {"lowest": lowest, "highest": highest, "fired": fired, "label": row.label}

    since, within = whole_since(database, period.start), [reports.c.created < period.end]
    within += [] if period.client is None else [reports.c.client == period.client]
    numbers = select(reports.c.number).where(reports.c.created >= since, *within)
    labelled = SCORED.where(reports.c.label.in_([0, 1]), reports.c.created >= period.start, *within)
    with database.reading() as connection:
        total = connection.scalar(select(func.count()).select_from(numbers.subquery())) or 0
        stride = max(1, math.ceil(total / SAMPLE))
        # Fibonacci hashing, since every nth number would keep step with a request's choices.
        golden, whole = (literal(n, BigInteger) for n in (2_654_435_769, 2**32))
        drawn = numbers.where(reports.c.number % 2**31 * golden % whole < 2**32 // stride)
        sample = SCORED.where(reports.c.number.in_(drawn.correlate(None)))
        found = {
            name: [*filter(None, map(point, connection.execute(rows)))]
            for name, rows in (
                ("sample", sample.order_by(reports.c.number.desc())),
                ("labelled", labelled.order_by(reports.c.created.desc()).limit(LABELLED)),
            )
        }
    return {"since": since // 10**6, "stride": stride} | found


def whole_since(database: Database, since: int) -> int:
    """From when on no report is missing. Before that the clean ones are, so a sample would lie."""
    with database.reading() as connection:
        return max(since, connection.execute(select(facts.c.whole_since)).scalar_one())


class Scored(NamedTuple):
    """What refitting a threshold needs of a report."""

    response: int  # these three are hashes
    turn: int | None
    previous_turn: int | None
    label: int | None
    detectors: dict[str, tuple[str, list[float] | None]]  # as in the table
    report: dict[str, Any]


def history(database: Database, since: int, limit: int) -> Iterator[Scored]:
    """Oldest first: the newest `limit` reports of which none is missing, and all older attacks."""
    start = whole_since(database, since)
    rows = SCORED.add_columns(reports.c.id_hash, reports.c.turn, reports.c.previous_turn)
    rows = rows.order_by(reports.c.created).execution_options(yield_per=1000)
    with database.reading() as connection:
        newest = select(reports.c.created).order_by(reports.c.created.desc())
        start = max(start, connection.scalar(newest.offset(limit - 1).limit(1)) or 0)
        older = rows.where(reports.c.label == 1, reports.c.created.between(since, start - 1))
        for part in (older, rows.where(reports.c.created >= start)):
            for label, detectors, summary, response, turn, previous in connection.execute(part):
                yield Scored(
                    response, turn, previous, label, orjson.loads(detectors), orjson.loads(summary)
                )
