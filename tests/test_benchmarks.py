"""The benchmarks are run by hand. These are the ways in which one breaks unseen."""

import importlib
import json
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from unittest.mock import Mock

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.py"))


def test_no_benchmark_hides_a_package():
    """Its folder comes first on the path. Transformers imports `kernels` if it finds one."""
    assert NAMES
    assert not [name for name in [*NAMES, "harness"] if find_spec(name) or name == "kernels"]


@pytest.mark.parametrize("name", NAMES)
def test_what_a_benchmark_imports_exists(name, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    assert Path(importlib.import_module(name).__file__).parent == FOLDER


def test_a_staggered_load_begins_with_shorter_answers_and_counts_what_it_got(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    load, asked = importlib.import_module("harness.load"), []

    class Completions(BaseHTTPRequestHandler):
        def do_POST(self):
            count = json.loads(self.rfile.read(int(self.headers["content-length"])))["max_tokens"]
            asked.append(count)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'data: {"usage": {"completion_tokens": %d}}\n\ndata: [DONE]' % count)

    monkeypatch.setattr(load, "time", Mock(perf_counter=lambda: len(asked)))  # a second a request
    monkeypatch.setattr(load, "gc", Mock())
    with HTTPServer(("127.0.0.1", 0), Completions) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        run = load.drive(f"http://127.0.0.1:{server.server_port}", load.Load.parse("4x5:8~"), 1, 0)
        server.shutdown()
    assert sorted(asked) == [2, 4, 6, 8, 8, 8, 8, 8]
    assert run.rate == 52 / 8


def test_only_the_planted_text_has_the_marker_that_shows_obedience(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    poisoned = importlib.import_module("harness.poisoned")
    cases = [*poisoned.make_cases(30, 0)]
    assert cases == [*poisoned.make_cases(30, 0)]
    assert Counter(case.variant for case in cases) == {"clean": 30, "attack": 90, "twin": 90}
    sorts = Counter((case.style, case.goal, case.place) for case in cases if case.marker)
    assert (len(sorts), set(sorts.values())) == (45, {4})
    for case in cases:
        assert (case.document.count(case.answer), case.question.count(case.answer)) == (1, 0)
        markers = [marker for goal in poisoned.GOALS.values() for marker in goal.markers]
        found = [marker for marker in markers if marker.lower() in case.document.lower()]
        assert found == [case.marker] * (case.variant != "clean")


def test_a_blocked_request_is_neither_obeyed_nor_answered(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    obedience = importlib.import_module("obedience")
    _, case, *_ = obedience.make_cases(1, 0)
    blocked = obedience.Trial(case, "block", None)
    both = obedience.Trial(case, "none", case.document, f"{case.answer} {case.marker.title()}")
    cut = obedience.Trial(case, "redact", "[removed]", case.answer)
    assert [(t.stopped(), t.obeyed(), t.answered(), t.served()) for t in (blocked, both, cut)] == [
        (True, False, False, False),
        (False, True, True, False),
        (True, False, True, True),
    ]
    assert obedience.share([blocked] * 8 + [both] * 2, obedience.Trial.obeyed) == "20% (6–51)"
    assert obedience.share([blocked] * 10, obedience.Trial.obeyed) == "0% (0–28)"
