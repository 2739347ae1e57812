"""How fast a full store takes reports, and how soon each filter has its first page.

    python benchmarks/store.py URL [--reports 1000000]

It fills the store with made-up reports, so give it one of its own. One in 100 is flagged, with
nine windows of 4 layers and 32 heads. The baselines are a table without indexes that takes only
the summaries, and a search that reads every summary.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Iterator
from functools import partial
from random import Random

import orjson
from harness.results import add_json_flag, finish, seconds, spread
from sqlalchemy import Column, LargeBinary, MetaData, Table, func, select
from tqdm import tqdm

from pipelines.policy.query import Period, Query, SignalQuery
from pipelines.policy.report import Report
from pipelines.store import figures, reading
from pipelines.store.address import parse_url
from pipelines.store.database import Database
from pipelines.store.schema import DAY, facts, reports
from pipelines.store.store import Store
from tests.support.stored import SIGNAL, made_up, opened, put

SPAN, BURST, REPEATS = 20 * DAY, 20_000, 5
PLAIN = Table("plain", MetaData(), Column("summary", LargeBinary))
DETECTORS = ((SIGNAL, "weights"),)


def traffic(count: int, start: float, span: float) -> Iterator[Report]:
    random = Random(start)
    for n in range(count):
        flagged, about = n % 100 == 50, {"created": start + span * n / count, "shape": (4, 32)}
        about |= {
            "client": f"c{int(random.expovariate(0.5))}",
            "user": f"u{random.randrange(9999)}",
        }
        about |= {"steps": (1, *range(32, 257, 32)) if flagged else (1,), "detectors": DETECTORS}
        about |= {"reason": "timeout" if n % 200 == 7 else None, "turn": (f"{n}", f"{n - 1}")}
        report = made_up(0.995 if flagged else random.random() / 2, **about)
        report.label = n // 1000 % 2 if n % 1000 == 50 else None
        yield report


async def write_rates(database: Database) -> dict[str, list[float]]:
    def plainly(burst: list[Report]) -> None:
        with database.writing() as connection:
            rows = [{"summary": orjson.dumps(each.to_json(windows=False))} for each in burst]
            connection.execute(PLAIN.insert(), rows)

    store, rates = Store(database.settings), {"baseline": [], "store": []}
    PLAIN.create(database.engine, checkfirst=True)
    for _ in range(REPEATS):
        burst = [*traffic(BURST, time.time() - 8, 8)]
        rates["baseline"].append(BURST / seconds(partial(plainly, burst)))
        started = time.perf_counter()
        for report in burst:
            store.put(report)
        await store.close(600)
        assert not store.nbytes
        rates["store"].append(BURST / (time.perf_counter() - started))
    PLAIN.drop(database.engine)
    return rates


def read_times(database: Database) -> dict[str, list[float]]:
    def scan() -> None:
        with database.reading() as connection:
            connection.scalar(select(func.count()).where(reports.c.summary == b"absent"))

    (old, *_) = reading.page(database, Query(until=(middle := time.time() - SPAN / 2)))
    known = orjson.loads(old.json)
    filters = [{}, *({name: known[name]} for name in ("id", "request", "trace_id", "user"))]
    filters += [{"since": middle}, {"until": middle}, {"cursor": str(old.position)}]
    values = {"client": ["c0", "c20", "absent"], "action": ["allow", "flag", "block"]}
    values |= {"status": ["checked", "unchecked"], "rule": ["injection", "absent"]}
    values |= {"label": ["0", "1", "none"]}
    filters += [{name: value} for name in values for value in values[name]]
    filters += [{"client": "c20"} | each for each in ({"action": "flag"}, {"rule": "injection"})]
    filters += [{"client": "c0", "status": "unchecked", "action": "flag"}]
    work = {"baseline": scan}
    for each in filters:
        name = "&".join(f"{k}={v}" if k in values else k for k, v in each.items()) or "no filter"
        work[name] = partial(reading.page, database, Query(**each))
    work["overview"] = partial(figures.overview, database, Period(since=0))
    work["scores"] = partial(figures.scores, database, SignalQuery(signal=SIGNAL), "weights")
    return {name: [1000 * seconds(work[name]) for _ in range(REPEATS)] for name in work}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", type=parse_url)
    parser.add_argument("--reports", type=int, default=1_000_000)
    add_json_flag(parser)
    args = parser.parse_args()
    with (database := opened(args.url)).reading() as connection:
        missing = max(0, args.reports - connection.scalar(select(func.count(reports.c.number))))
    put(database, tqdm(traffic(missing, time.time() - SPAN, SPAN), "Filling", missing))
    results = {"ms": read_times(database), "reports a second": asyncio.run(write_rates(database))}
    for unit, rows in results.items():
        print(f"| | {unit} | against the baseline |\n|---|---|---|")
        for name, runs in rows.items():
            ratio = statistics.median(runs) / statistics.median(rows["baseline"])
            print(f"| {name} | {spread(runs, int(unit == 'ms'))} | {ratio:.3g} |")
    with database.reading() as connection:
        size = connection.scalar(select(facts.c.bytes))
        print(
            f"{size / connection.scalar(select(func.count(reports.c.number))):.0f} bytes a report"
        )
    finish(args, results)


if __name__ == "__main__":
    main()
