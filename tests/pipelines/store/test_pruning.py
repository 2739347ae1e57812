import time

from sqlalchemy import func, select

from pipelines.policy.query import Query
from pipelines.store import figures, pruning, reading, schema
from pipelines.store.schema import DAY
from pipelines.store.writing import set_label
from tests.support.stored import made_up, opened, put


def pruned(url, **limits):
    """The requests that are left, oldest first, and their size."""
    database, more = opened(url, **limits), True
    while more:
        size, more = pruning.prune(database)
    return [each.position.request for each in reading.page(database, Query(limit=999))][::-1], size


def rows(database, table):
    with database.reading() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def test_old_reports_go_with_all_their_rows(url, monkeypatch):
    monkeypatch.setattr(pruning, "STEP", 2)
    now, days = time.time(), [*range(5, 0, -1), 0.5]
    reports = [made_up(0.995, created=now - n * DAY - 60, request=f"d{n}") for n in days]
    put(database := opened(url), reports)
    assert pruned(url, days=1)[0] == ["d0.5"]
    assert [rows(database, table) for table in (schema.details, schema.firings)] == [1, 1]
    assert pruned(url, days=0.1) == ([], 0)
    assert rows(database, schema.counts) == 0


def test_for_room_the_oldest_clean_reports_go_first(url):
    now = time.time()
    kinds = {"flagged": (0.995, None), "labelled": (0.1, None), "unchecked": (0.1, "timeout")}
    kinds |= {f"clean{n}": (0.1, None) for n in range(3)}
    reports = [
        made_up(score, reason=reason, created=now - 100 + n, request=name)
        for n, (name, (score, reason)) in enumerate(kinds.items())
    ]
    put(database := opened(url), reports)
    set_label(database, "labelled", 0, 0)
    (left, size), gone = pruned(url), []
    while left:
        before, (left, size) = left, pruned(url, max_bytes=size - 1)
        gone += {*before} - {*left}
        if len(gone) == 1:  # a sample of what is left from before then would have no clean report
            assert figures.whole_since(database, 0) == round(reports[3].subject.created * 1e6) + 1
    assert gone == ["clean0", "clean1", "clean2", "flagged", "labelled", "unchecked"]


def test_the_file_is_as_large_as_the_store_takes_it_to_be(tmp_path):
    url = f"sqlite:///{tmp_path}/r.sqlite"
    scores = (0.995 if n % 20 == 0 else 0.1 for n in range(6000))
    put(database := opened(url), (made_up(score, user="u", steps=(1, 9)) for score in scores))
    size = pruned(url, max_bytes=6 << 20)[1]
    assert rows(database, schema.reports) < 5000
    with database.reading() as connection:
        connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
    assert 0.7 * size < database.file.stat().st_size < 1.05 * size
