import io
import sys
import tempfile
from unittest.mock import Mock

import pytest
from tqdm import tqdm

from serving import console
from serving.console import StartLog, progress
from tests.support.harness import wait_until

ENGINE = "(EngineCore pid=7) ERROR 01-01 [core.py:1] "
# As vLLM has it for a checkpoint's shards. CUDA graphs and downloads have tqdm's own.
SHARDS = "{desc}: {percentage:3.0f}% Completed | {n_fmt}/{total_fmt} [{elapsed}<{remaining}]\n"


def test_an_error_that_the_start_survives_is_shown_after_it(capsys):
    log = StartLog()
    print("loading", "ERROR no kernel", "loaded", sep="\n", file=log)
    assert capsys.readouterr().err == "loading\n"
    log.succeeded()
    print("ERROR later", file=log)
    assert capsys.readouterr().err == "ERROR no kernel\nloaded\nERROR later\n"


def test_the_cause_comes_from_the_engines_log_when_the_replica_has_none(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    log = StartLog()
    print(f"{ENGINE}ValueError: the KV cache is too small", file=log)
    error = log.failure(
        "RuntimeError: Traceback (most recent call last):\n"
        "RuntimeError: Engine core initialization failed. See root cause above."
    )
    (file,) = tmp_path.iterdir()
    assert str(error) == f"could not start: the KV cache is too small (the details are in {file})"


@pytest.mark.parametrize("style", [{}, {"bar_format": SHARDS}, {"unit": "B", "unit_scale": True}])
def test_a_bar_takes_no_lines_and_hides_no_warning(capsys, style):
    log, worker = StartLog(), io.StringIO()

    def forward():  # as Ray does, with whatever the worker has written since
        for line in worker.getvalue().split("\n"):
            print(line, file=log)
        worker.seek(0)
        worker.truncate()

    with tqdm(desc="Loading", total=4000, file=worker, mininterval=0, miniters=1, **style) as bar:
        forward()
        bar.update(1000)
        worker.write("WARNING the KV cache gets less")
        forward()
        assert log.bar == "Loading: 25%"
        bar.update(3000)
    forward()
    assert (capsys.readouterr().err, log.bar) == ("WARNING the KV cache gets less\n", "")


def test_five_minutes_of_work_show_progress_in_a_few_lines(monkeypatch):
    pauses, shown = [], io.StringIO()
    done = Mock(wait=lambda pause: pauses.append(pause) or sum(pauses) > 300)
    monkeypatch.setattr(console, "threading", Mock(wraps=console.threading, Event=lambda: done))
    monkeypatch.setattr(sys, "__stderr__", shown)
    with progress("Loading", lambda: "shards: 25%"):
        wait_until(lambda: sum(pauses) > 300)
    _, *reminders = shown.getvalue().splitlines()
    assert 5 <= len(reminders) <= 7
    assert all(line.endswith(" s so far (shards: 25%)") for line in reminders)
