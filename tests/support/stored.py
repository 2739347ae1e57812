"""Made-up reports, and stores to put them in."""

import os
import shutil
import signal
import subprocess
import time
import uuid
from contextlib import contextmanager
from functools import cache
from glob import glob
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np
import orjson
import psutil
import psycopg
import pytest

from analyzers import SIGNALS
from pipelines.formats.finding import Finding
from pipelines.policy.query import Query
from pipelines.policy.report import Report, Subject
from pipelines.policy.rules import Policy
from pipelines.store.address import StoreSettings
from pipelines.store.database import Database
from pipelines.store.reading import page
from pipelines.store.writing import Unwritten, write
from serving.embedded.ports import free_ports

SIGNAL = "injection.score"
RULE = {"name": "injection", "signal": SIGNAL, "above": 0.99, "action": "flag"}
POLICY = Policy(rules=[RULE])


@cache
def _values(layers, heads):
    draw = np.random.default_rng(0)
    shapes = {name: (layers, heads) if each.over_heads else () for name, each in SIGNALS.items()}
    shapes |= {"singular_values": (layers, heads, 4), "fingerprint": (20,)}
    return {name: draw.random(shape, np.float32) / 2 for name, shape in shapes.items()}


def made_up(score=0.1, policy=POLICY, reason=None, steps=(1,), shape=(2, 2), **subject):
    """An ended report, whose `injection.score` is `score`. `subject` sets fields of `Subject`."""
    request = subject.pop("request", None) or uuid.uuid4().hex
    fields = {"id": f"chatcmpl-{request[::-1]}", "choice": 0, "created": time.time(), "model": "m"}
    fields |= {"traceparent": f"00-{uuid.uuid4().hex}-{'1' * 16}-01"} | subject
    name = f"{request}.{fields['choice']}.{fields.get('passes', 1)}"
    report = Report(Subject(name, request, **fields), policy)
    for step in steps:
        values = _values(*shape) | {SIGNAL: np.array(score if step == 1 else np.nan)}
        report.judge(Finding(name, step, step + 20, *((*range(n),) for n in shape), values))
    report.end(reason)
    return report


def opened(url, **settings):
    (database := Database(StoreSettings(url, **settings))).open()
    return database


def put(database, reports):
    batches = (Unwritten.of(report, database.settings.private) for report in reports)
    while batch := [*islice(batches, 1000)]:
        write(database, batch)


def seed(url, count, seconds=3600, clients=("default",), **subject):
    """Writes reports of the last so many seconds, oldest first, and returns them.

    One in 100 is flagged, and one in 200 unchecked. They have no detectors unless `subject` gives
    some, so `calibrate` and the sample of a detector's scores leave them out.
    """
    random, now = Random(0), time.time()
    reports = [
        made_up(
            0.995 if n % 100 == 50 else random.random() ** 4 * 0.9,
            reason="timeout" if n % 200 == 7 else None,
            created=now - seconds * (1 - n / count),
            client=random.choice(clients),
            **subject,
        )
        for n in range(count)
    ]
    put(database := opened(url), reports)
    database.engine.dispose()
    return reports


def assert_a_kill_loses_no_report(server, url, prompt):
    """Nothing is read before the kill, since a read can have the waiting reports written."""
    ids = {server.complete(prompt, 2)["id"] for _ in range(5)}
    time.sleep(2)
    server.kill()
    assert {orjson.loads(each.json)["id"] for each in page(opened(url), Query())} >= ids


class Postgres:
    """A real server, with a password. As root it runs as `nobody`, since it refuses to be root."""

    PASSWORD = "pw-6e1d07"

    def __init__(self, programs, folder):
        self.programs, self.data, (self.port,) = programs, folder / "data", free_ports(1)
        self.options = {"cwd": folder, "user": "nobody" if os.geteuid() == 0 else None}
        (folder / "password").write_text(self.PASSWORD)
        shutil.chown(folder, self.options["user"] or os.geteuid())
        flags = ["--username=headwatch", "--pwfile=password", "--auth=scram-sha-256", "--no-sync"]
        command = [programs / "initdb", *flags, "--encoding=UTF8", "--locale=C", self.data]
        subprocess.run(command, check=True, capture_output=True, **self.options)
        self.start()

    def url(self, name):
        return f"postgresql://headwatch:{self.PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'd{uuid.uuid4().hex}')}")
        return self.url(name)

    def start(self):
        command = [self.programs / "postgres", "-D", self.data, "-p", str(self.port), "-k", ""]
        self.process = psutil.Popen(command, stderr=subprocess.DEVNULL, **self.options)
        ready = [self.programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        while subprocess.run(ready).returncode:
            assert self.process.poll() is None
            time.sleep(0.05)

    def stop(self):
        self.process.send_signal(signal.SIGINT)  # which ends the open connections too
        self.process.wait(60)

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        self.process.suspend()
        everyone = [*self.process.children(), self.process]
        for process in everyone:
            process.suspend()
        try:
            yield
        finally:
            for process in everyone:
                process.resume()


@contextmanager
def postgres():
    found = [shutil.which("initdb"), *glob("/usr/lib/postgresql/*/bin/initdb")]
    if not (initdb := next(filter(None, found), None)):
        pytest.skip("needs PostgreSQL's server programs")
    with TemporaryDirectory(prefix="headwatch-postgres-", dir="/tmp") as folder:
        server = Postgres(Path(initdb).resolve().parent, Path(folder))
        try:
            yield server
        finally:
            server.stop()
