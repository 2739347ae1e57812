"""Keeps the store within its age and its size."""

import time
from itertools import accumulate

from sqlalchemy import ColumnElement, Connection, Row, select, true

from pipelines.store.database import Database
from pipelines.store.schema import COUNTED, DAY, counts, facts, reports

STEP = 4000  # reports in one transaction, so that new ones never wait for long
CLEAN = (reports.c.action == "allow") & (reports.c.status == "checked") & reports.c.label.is_(None)


def prune(database: Database) -> tuple[int, bool]:
    """Takes one step. Returns the store's size, and whether another step is due."""
    days, max_bytes, now = database.settings.days, database.settings.max_bytes, time.time()
    with database.writing() as connection:
        size, whole_since = connection.execute(
            select(facts.c.bytes, facts.c.whole_since).with_for_update()
        ).one()
        oldest = max(0, now - days * DAY)
        doomed = _oldest(connection, reports.c.created < int(oldest * 1e6))
        if not doomed and size > max_bytes:
            doomed = _oldest(connection, CLEAN) or _oldest(connection, true())
            freed = accumulate((row.bytes for row in doomed), initial=0)
            doomed = [row for row, n in zip(doomed, freed, strict=False) if size - n > max_bytes]
            whole_since = max([whole_since, *(row.created + 1 for row in doomed)])
        if doomed:
            size -= sum(row.bytes for row in doomed)
            connection.execute(
                reports.delete().where(reports.c.number.in_(r.number for r in doomed))
            )
            connection.execute(facts.update().values(bytes=size, whole_since=whole_since))
        for seconds, kept in COUNTED.items():
            before = int(max(oldest, now - kept)) - seconds
            connection.execute(
                counts.delete().where(counts.c.seconds == seconds, counts.c.time < before)
            )
    return size, bool(doomed) and (len(doomed) == STEP or size > max_bytes)


def _oldest(connection: Connection, which: ColumnElement[bool]) -> list[Row]:
    rows = select(reports.c.number, reports.c.created, reports.c.bytes).where(which)
    return [*connection.execute(rows.order_by(reports.c.created).limit(STEP))]
