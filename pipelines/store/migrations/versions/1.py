"""The first tables."""

import secrets

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Integer, LargeBinary, Text, text

revision, down_revision = "1", None


def upgrade() -> None:
    def required(kind: type, *names: str, primary_key: bool = False) -> list[Column]:
        return [Column(name, kind, nullable=False, primary_key=primary_key) for name in names]

    def report() -> Column:
        owner = ForeignKey("headwatch_reports.number", ondelete="CASCADE")
        return Column("report", number, owner, primary_key=True)

    def index(table: str, *columns: str, unique: bool = False, sparse: bool = False) -> None:
        where = text(f"{columns[0]} IS NOT NULL") if sparse else None
        name, table = f"headwatch_{table}_{columns[0]}", f"headwatch_{table}"
        op.create_index(
            name, table, columns, unique=unique, sqlite_where=where, postgresql_where=where
        )

    number = BigInteger().with_variant(Integer, "sqlite")
    op.create_table(
        "headwatch_reports",
        Column("number", number, primary_key=True),
        *required(BigInteger, "created", "id_hash"),
        *(Column(name, BigInteger) for name in ("user_hash", "turn", "previous_turn")),
        *required(Integer, "choice", "passes", "bytes"),
        Column("label", Integer),
        *required(Text, "request", "client", "status", "action"),
        Column("trace_id", Text),
        *required(LargeBinary, "detectors", "summary"),
    )
    index("reports", "request", "choice", "passes", unique=True)
    index("reports", "created", "number")
    index("reports", "id_hash", "created")
    index("reports", "client", "created", "number")
    for name in ("status", "action"):
        index("reports", name, "created")
    for name in ("trace_id", "user_hash", "label"):
        index("reports", name, "created", sparse=True)
    op.create_table("headwatch_details", report(), *required(LargeBinary, "details"))
    op.create_table(
        "headwatch_firings",
        report(),
        *required(Text, "rule", primary_key=True),
        *required(BigInteger, "created"),
    )
    index("firings", "rule", "created")
    op.create_table(
        "headwatch_counts",
        *required(BigInteger, "seconds", "time", primary_key=True),
        *required(Text, "rule", "client", "status", "action", primary_key=True),
        *required(Boolean, "enforced", primary_key=True),
        *required(BigInteger, "count"),
        sqlite_with_rowid=False,
    )
    facts = op.create_table(
        "headwatch_facts",
        *required(LargeBinary, "salt"),
        *required(BigInteger, "bytes", "whole_since"),
    )
    op.bulk_insert(facts, [{"salt": secrets.token_bytes(32), "bytes": 0, "whole_since": 0}])
