"""Reports wait for a database that is slow, full or away."""

import asyncio
import sqlite3
import time
from contextlib import closing

import pytest
from prometheus_client import REGISTRY

from pipelines.policy.query import Period, Query
from pipelines.store import figures, reading, store
from pipelines.store.address import StoreSettings
from pipelines.store.database import Database, StoreError
from pipelines.store.schema import facts
from pipelines.store.store import Store
from pipelines.store.writing import Unwritten
from tests.support.stored import made_up, opened, put


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(REGISTRY, "register", lambda _: None)
    monkeypatch.setattr(store, "RETRY_SECONDS", 0.02)
    monkeypatch.setattr(store, "READ_SECONDS", 1)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def stored(url):
    return {each.position.request: each.label for each in reading.page(opened(url), Query())}


def test_while_it_is_away_the_oldest_clean_reports_are_dropped_and_counted(postgres):
    url = postgres.new_database()
    reports = [made_up(0.995, request="flagged"), *(made_up(request=f"c{n}") for n in range(5))]
    room = sum(Unwritten.of(report, False).nbytes for report in reports[:3])

    async def run():
        written = []
        with postgres.stopped():
            own = Store(StoreSettings(url), written.append, room)
            for report in reports:
                own.put(report)
            await until(lambda: own.problem)
            assert postgres.PASSWORD not in own.problem
            assert await own.label("flagged", 0, 1)
            with pytest.raises(StoreError, match="cannot use the store"):
                await own.read(reading.page, Query())
        await until(lambda: len(written) == 3 and not own.problem)
        return own.nbytes, own.dropped._value.get(), own.written._value.get()

    assert asyncio.run(run()) == (0, 3, 3)
    assert stored(url) == {"flagged": 1, "c3": None, "c4": None}


def test_a_database_that_hangs_holds_up_neither_new_reports_nor_a_reader(postgres, monkeypatch):
    url = postgres.new_database()

    async def run():
        own = Store(StoreSettings(url))
        await until(lambda: own.size is not None)
        with postgres.frozen():
            own.put(made_up(request="a"))
            await until(own.writing.locked)
            own.put(made_up(request="b"))
            with pytest.raises(StoreError, match="has not answered"):
                await own.read(reading.page, Query())
            monkeypatch.setattr(store, "HUNG_SECONDS", 1)
            assert not own.works
        await until(lambda: not own.nbytes)

    asyncio.run(run())
    assert stored(url).keys() == {"a", "b"}


def test_a_writer_that_is_stuck_loses_its_lock(postgres, monkeypatch):
    monkeypatch.setattr("pipelines.store.database.LOCK_SECONDS", 1)
    stuck = opened(url := postgres.new_database())

    async def run():
        (own := Store(StoreSettings(url))).put(made_up(request="a"))
        await until(lambda: not own.nbytes)

    with pytest.raises(StoreError), stuck.writing() as connection:  # noqa: PT012
        connection.execute(facts.update().values(bytes=0))
        asyncio.run(run())
    assert stored(url).keys() == {"a"}


def test_reports_wait_for_room_on_a_full_disk(tmp_path, monkeypatch):
    url, connect, full = f"sqlite:///{tmp_path}/r.sqlite", Database._connect_sqlite, [True]
    opened(url)

    def limited(database):
        connection = connect(database)
        if full:  # which SQLite raises to the pages that it has
            connection.execute("PRAGMA max_page_count=1")
        return connection

    async def run():
        own = Store(StoreSettings(url))
        for _ in range(40):
            own.put(made_up())
        await until(lambda: own.problem)
        assert "full" in own.problem
        full.clear()
        own.database.engine.dispose()
        await until(lambda: not own.nbytes)

    monkeypatch.setattr(Database, "_connect_sqlite", limited)
    asyncio.run(run())
    assert len(stored(url)) == 40


def test_a_deleted_file_is_made_again(tmp_path):
    url = f"sqlite:///{tmp_path}/r.sqlite"

    async def run():
        own = Store(StoreSettings(url))
        await until(lambda: own.size is not None)
        for path in tmp_path.iterdir():
            path.unlink()
        own.put(made_up(request="later"))
        await until(lambda: not own.nbytes)

    asyncio.run(run())
    with closing(sqlite3.connect(tmp_path / "r.sqlite")) as connection:
        assert connection.execute("SELECT request FROM headwatch_reports").fetchall() == [
            ("later",)
        ]


def test_a_read_right_after_the_start_finds_the_stored_reports(url):
    async def run():
        return await Store(StoreSettings(url)).read(figures.overview, Period())

    put(opened(url), [made_up(created=time.time() - 5)])
    assert [row["count"] for row in asyncio.run(run())["clients"]] == [1]


def test_writers_that_start_together_share_a_store(url):
    async def run():
        stores = [Store(StoreSettings(url)) for _ in range(3)]
        for n in range(45):
            stores[n % 3].put(made_up(0.995, client="ab"[n % 2]))
            await stores[n % 3].flush(0.002)
        await asyncio.gather(*(each.close(60) for each in stores))
        return [each.problem for each in stores], len({each.database.salt for each in stores})

    assert asyncio.run(run()) == ([None] * 3, 1)
    assert len(stored(url)) == 45
