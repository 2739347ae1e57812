"""Connects to SQLite or PostgreSQL, and brings the schema up to date."""

import hashlib
import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, QueuePool, create_engine, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError

from pipelines.errors import UserError
from pipelines.store.address import StoreSettings, file_of, without_password
from pipelines.store.schema import facts

MIGRATIONS = Path(__file__).with_name("migrations")
MIGRATION_LOCK = 0x68656164  # PostgreSQL's advisory lock, for servers that start together
LOCK_SECONDS = 30  # for which a writer waits for another
PAGE_BYTES, CACHE_KIB, MAX_LOG_BYTES = 8192, 32 << 10, 64 << 20
# Without these, a connection to a host that has vanished would hang for many minutes.
PATIENCE = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 5}
PATIENCE |= {"keepalives_interval": 5}
_migrating = threading.Lock()  # Alembic keeps its state in globals


class StoreError(UserError):
    """The database cannot be used, now or at all."""


class Database:
    """Any thread may use it, once `open` has succeeded."""

    def __init__(self, settings: StoreSettings) -> None:
        self.settings, self.file = settings, file_of(settings.url)
        self.name = without_password(settings.url)
        self.salt: bytes | None = None
        self.insert: Any = sqlite.insert if self.file else postgresql.insert
        self.engine = create_engine(
            "sqlite://" if self.file else "postgresql+psycopg://",
            creator=self._connect_sqlite if self.file else self._connect_postgresql,
            poolclass=QueuePool,
            pool_pre_ping=not self.file,
            pool_use_lifo=True,
            hide_parameters=True,
        )

    def open(self) -> None:
        from alembic import command, config, util

        with self.writing() as connection, _migrating:
            if not self.file:
                connection.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
            scripts = config.Config(attributes={"connection": connection})
            scripts.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            try:
                command.upgrade(scripts, "head")
            except util.CommandError:
                raise self._error("its format is newer than this Headwatch; upgrade") from None
            salt = connection.scalar(select(facts.c.salt))
        self.salt = salt

    def is_away(self) -> bool:
        """Whether PostgreSQL's server takes no connections from anyone, which may pass."""
        from psycopg import conninfo, pq

        if self.file:
            return False
        with suppress(Exception):  # a URL that libpq cannot read
            address = conninfo.make_conninfo(**self._postgresql_options())
            return pq.PGconn.ping(address.encode()) in (pq.Ping.REJECT, pq.Ping.NO_RESPONSE)
        return False

    def hash(self, value: object) -> int:
        """Of 64 bits, and salted, so that it says nothing in another store."""
        assert self.salt
        digest = hashlib.blake2b(str(value).encode(), digest_size=8, key=self.salt).digest()
        return int.from_bytes(digest, signed=True)

    def hash_user(self, user: str) -> int:
        """Also of a user as `hidden_user` shows it."""
        if shown := re.fullmatch(r"hash:([0-9a-f]{16})", user):
            return int.from_bytes(bytes.fromhex(shown[1]), signed=True)
        return self.hash(user)

    def hidden_user(self, user: str) -> str:
        return f"hash:{self.hash_user(user) % 2**64:016x}"

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        if not self.salt:
            raise self._error("it has not been opened yet")
        with self._explaining(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction."""
        if self.file and not os.path.exists(self.file):  # SQLite would write on to a deleted one
            self.engine.dispose()
        with self._explaining(), self.engine.begin() as connection:
            if self.file:  # SQLite would not wait for a lock that it asks for later
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:  # a writer that has vanished would hold the others up for hours
                connection.exec_driver_sql(
                    f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_SECONDS}s';"
                    f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'"
                )
            yield connection

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise self._error(str(error.orig).partition("\n")[0]) from None
        except OSError as error:
            raise self._error(error.strerror) from None

    def _error(self, cause: object) -> StoreError:
        return StoreError(f"cannot use the store {self.name}: {cause}")

    def _connect_sqlite(self) -> sqlite3.Connection:
        assert self.file
        if self.settings.private:
            self.file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):  # SQLite gives its other files the same permissions
            os.close(os.open(self.file, os.O_CREAT | os.O_EXCL, 0o600))
        connection = sqlite3.connect(
            self.file, LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.executescript(f"PRAGMA page_size={PAGE_BYTES}; PRAGMA auto_vacuum=FULL")
        log_bytes = min(self.settings.max_bytes // 8, MAX_LOG_BYTES)
        connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA foreign_keys=ON;"
            f"PRAGMA cache_size=-{CACHE_KIB}; PRAGMA journal_size_limit={log_bytes};"
            f"PRAGMA wal_autocheckpoint={max(1, log_bytes // PAGE_BYTES)}"
        )
        return connection

    def _connect_postgresql(self) -> Any:
        import psycopg

        # A prepared statement's plan would ignore how rare a filter's value is.
        return psycopg.connect(prepare_threshold=None, **self._postgresql_options())

    def _postgresql_options(self) -> dict[str, Any]:
        from psycopg.conninfo import conninfo_to_dict

        return PATIENCE | conninfo_to_dict(self.settings.url) | {"client_encoding": "utf8"}


def check_store(settings: StoreSettings) -> str | None:
    """Refuses a store that will never work. Returns a warning if it is only away."""
    database = Database(settings)
    try:
        database.open()
    except StoreError as error:
        if not database.is_away():
            raise UserError(f"{error}; change --store") from None
        return f"Warning: {error}. Reports will wait for it."
    finally:
        database.engine.dispose()
    return None
