"""The benchmarks are run by hand. These are the ways in which one breaks unseen."""

import importlib
import json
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
