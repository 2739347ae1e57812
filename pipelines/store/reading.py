"""Finds stored reports."""

from typing import Any

import orjson
import zstandard
from sqlalchemy import Row, Select, select, tuple_

from pipelines.policy.query import UNLABELLED, Listed, Position, Query
from pipelines.store.database import Database
from pipelines.store.schema import details, firings, reports

USUAL = ("checked", "allow")  # of most reports
POSITION = [reports.c[name] for name in Position._fields]
LISTED = select(*POSITION, reports.c.label, reports.c.summary)


def page(database: Database, query: Query) -> list[Listed]:
    """Newest first, and one more than the query's limit, to show whether another page follows."""
    with database.reading() as connection:
        rows = connection.execute(_matching(database, LISTED, query).limit(query.limit + 1))
        return [_listed(row, None) for row in rows]


def find(database: Database, response_id: str, request: str | None) -> list[Listed]:
    """The reports of `request`, or else of the newest request with this id, whole."""
    with database.reading() as connection:
        query = Query(id=response_id, request=request)
        newest = _matching(database, select(reports.c.request), query).limit(1)
        whole = LISTED.add_columns(details.c.details)
        whole = whole.outerjoin(details, details.c.report == reports.c.number)
        rows = connection.execute(
            whole.where(reports.c.request == newest.correlate(None).scalar_subquery())
        )
        return [_listed(row, {"windows": []} | _unpack(row.details)) for row in rows]


def _matching(database: Database, rows: Select, query: Query) -> Select:
    """Newest first. Each filter has an index in that order, so a page reads little but itself."""
    rare = {} if query.id is None else {"id_hash": database.hash(query.id)}
    rare |= {} if query.user is None else {"user_hash": database.hash_user(query.user)}
    rare |= query.model_dump(include={"request", "trace_id", "label"}, exclude_none=True)
    if query.label == UNLABELLED:
        rows = rows.where(reports.c.label.is_(None))
        del rare["label"]
    rows = rows.where(*(reports.c[name] == value for name, value in rare.items()))
    created = firings.c.created if query.rule is not None and not rare else reports.c.created
    if query.rule is not None:
        rows = rows.where(firings.c.report == reports.c.number, firings.c.rule == query.rule)
    # SQLite cannot tell which index is best. It uses none for a column that is in an expression.
    indexed = not rare and query.rule is None
    common = query.model_dump(include={"client", "status", "action"}, exclude_none=True)
    for name in sorted(common, key=lambda name: (common[name] in USUAL, name == "client")):
        column = reports.c[name] + "" if database.file and not indexed else reports.c[name]
        rows, indexed = rows.where(column == common[name]), False
    rows = rows.where(created >= query.start, created < query.end)
    if before := query.before:
        rows = rows.where(created <= before.created, tuple_(*POSITION) < tuple(before))
    return rows.order_by(*(column.desc() for column in (created, *POSITION[1:])))


def _unpack(packed: bytes | None) -> dict[str, Any]:
    return orjson.loads(zstandard.decompress(packed)) if packed else {}


def _listed(row: Row, rest: dict[str, Any] | None) -> Listed:
    report = orjson.loads(row.summary) | {"label": row.label} | (rest or {})
    if rest is None:
        del report["windows_omitted"]
    return Listed(Position(*row[:4]), True, row.label, orjson.dumps(report))
