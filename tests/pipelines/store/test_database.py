"""Addresses, and the schema as a stored format."""

import sqlite3
from contextlib import closing
from pathlib import Path

import orjson
import pytest
from sqlalchemy import inspect, text

from pipelines.errors import UserError
from pipelines.policy.query import Period, Query
from pipelines.store import figures, reading, schema
from pipelines.store.address import StoreSettings, parse_url, without_password
from pipelines.store.database import check_store
from tests.support.stored import SIGNAL, made_up, opened, put

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (" None\n", "none"),
        ("SQLite:////a/../b c?.db", "sqlite:////b c?.db"),
        ("sqlite:///~/r.db", f"sqlite:///{Path.home()}/r.db"),
        ("postgres://u:se%40cret@h:1/d", "postgresql://u@h:1/d"),
        (
            "postgresql+psycopg://h/d?password=cret&sslmode=require",
            "postgresql://h/d?sslmode=require",
        ),
    ],
)
def test_an_address_is_shown_without_its_password(given, shown):
    assert without_password(parse_url(given)) == shown


@pytest.mark.parametrize(
    "given",
    ["cret.db", "mysql://u:cret@h/d", "sqlite:///:memory:"]
    + [f"postgresql://u:se{sign}cret@h/d" for sign in "@/% "],
)
def test_a_wrong_address_is_refused_and_not_repeated(given):
    with pytest.raises(ValueError, match=r"use|write") as error:
        parse_url(given)
    assert "cret" not in str(error.value)


def test_a_store_that_will_never_work_is_refused_and_one_that_is_away_is_not(postgres, tmp_path):
    (notes := tmp_path / "notes.txt").write_text(content := "not a database\n" * 99)
    url = postgres.new_database()
    causes = {f"sqlite:///{notes}": "not a database", f"sqlite:///{notes}/x": "Not a directory"}
    causes |= {url.replace("pw-", "wrong-"): "authentication failed", f"{url}x": "does not exist"}
    for bad, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            check_store(StoreSettings(bad))
    assert notes.read_text() == content
    assert check_store(StoreSettings(url)) is None
    with postgres.stopped():
        assert "Reports will wait" in check_store(StoreSettings(url))


def test_the_migrations_make_the_tables_that_the_code_knows(url):
    made = inspect(opened(url).engine)
    assert {*made.get_table_names()} == {*schema.metadata.tables, schema.VERSION_TABLE}
    for name, table in schema.metadata.tables.items():
        assert {each["name"] for each in made.get_columns(name)} == {*table.c.keys()}


def test_a_newer_format_is_refused(url):
    with opened(url).writing() as connection:
        connection.execute(text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '99'"))
    with pytest.raises(UserError, match="newer than this Headwatch"):
        opened(url)


def test_a_store_of_version_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "r.sqlite")) as connection:
        connection.executescript((SAMPLES / "store-v1.sql").read_text())
    database = opened(f"sqlite:///{tmp_path}/r.sqlite")
    (listed,) = reading.page(database, Query(user="ada", rule="injection", label=1))
    (found,) = (orjson.loads(each.json) for each in reading.find(database, "flagged", None))
    assert (found["request"], found["tokens"]) == (listed.position.request, ["a", " b"])
    assert found["windows"][0]["signals"][SIGNAL] == found["fired"][0]["value"] == 0.995
    scored = [*figures.history(database, 0, 10)]
    assert [each.detectors for each in scored] == [{SIGNAL: ["weights", []]}] * 2
    assert scored[1].previous_turn == scored[0].turn
    assert len(figures.overview(database, Period(since=0))["clients"]) == 2
    put(database, [made_up()])
    assert len(reading.page(database, Query())) == 3
