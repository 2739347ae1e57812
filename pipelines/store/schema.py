"""The tables as they are today. `migrations/` makes them, and their indexes."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

VERSION_TABLE = "headwatch_version"
DAY = 86_400
# The spans in seconds that reports are counted by, and for how long each is kept at most.
COUNTED = {60: DAY, 600: 8 * DAY, 3600: float("inf")}


class Name(TypeDecorator):
    """Text that a user has chosen. PostgreSQL refuses a NUL."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: Any, dialect: Any) -> Any:
        return value and value.replace("\0", "\ufffd")


metadata = MetaData()
# Callers' ids are looked up by `Database.hash`, since an index cannot take text of any length.
reports = Table(
    "headwatch_reports",
    metadata,
    Column("number", BigInteger, primary_key=True),
    Column("created", BigInteger),  # in microseconds
    Column("id_hash", BigInteger),
    Column("user_hash", BigInteger),
    Column("turn", BigInteger),  # these two are hashes of `Subject.turn`
    Column("previous_turn", BigInteger),
    Column("choice", Integer),
    Column("passes", Integer),
    Column("bytes", Integer),  # that it takes in all tables and indexes, by estimate
    Column("label", Integer),
    Column("request", Name),
    Column("client", Name),
    Column("status", Text),
    Column("action", Text),
    Column("trace_id", Name),
    Column("detectors", LargeBinary),  # JSON: by signal, its weights' hash and its rules' rates
    Column("summary", LargeBinary),  # JSON: the report as it is listed
)
details = Table(
    "headwatch_details",
    metadata,
    Column("report", BigInteger),
    Column("details", LargeBinary),  # JSON in Zstandard: the report's other fields
)
firings = Table(
    "headwatch_firings",
    metadata,
    Column("report", BigInteger),
    Column("rule", Name),
    Column("created", BigInteger),
)
counts = Table(
    "headwatch_counts",
    metadata,
    Column("seconds", BigInteger, primary_key=True),
    Column("time", BigInteger, primary_key=True),
    Column("rule", Name, primary_key=True),  # empty for all reports, whatever has fired
    Column("client", Name, primary_key=True),
    Column("status", Text, primary_key=True),  # which can be `cancelled` here
    Column("action", Text, primary_key=True),
    Column("enforced", Boolean, primary_key=True),
    Column("count", BigInteger),
)
facts = Table(  # one row
    "headwatch_facts",
    metadata,
    Column("salt", LargeBinary),
    Column("bytes", BigInteger),  # of all reports
    Column("whole_since", BigInteger),  # before this, clean reports were deleted and others kept
)
