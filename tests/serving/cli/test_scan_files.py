"""`headwatch scan` without a model: files, batches, and a stand-in for the server's refusals."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from pipelines.errors import UserError
from pipelines.formats.profile import shipped_profile
from pipelines.policy.rules import Policy
from serving.api.body import text_limit
from serving.cli.arguments import parse
from serving.cli.commands.scan import BATCH_CHARACTERS, BATCH_FILES, batches, scan
from serving.cli.files import MAX_BYTES, File, find_files, read
from serving.console import printable
from serving.settings.model import Settings
from serving.settings.profiles import check_rules, judges_documents

CLEAN = {"status": "checked", "action": "allow", "rules": [], "passages": []}


def test_files_come_once_and_in_order_and_each_that_is_skipped_says_why(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("d/b")
    contents = {"b/z": b"z", "b.txt": "é\r\n".encode("utf-8-sig"), ".hidden": b"", "a": b"a"}
    contents |= {"latin": b"caf\xe9", "wide": "a".encode("utf-16-le")}
    for name, data in (contents | {"long": b"a" * (MAX_BYTES + 1)}).items():
        (tmp_path / "d" / name).write_bytes(data)
    os.symlink("a", "d/link")
    os.mkfifo("d/pipe")
    assert [*map(read, find_files(["d/a", "d"]))] == [
        File("d/a", "a"),
        File("d/.hidden"),
        File("d/b/z", "z"),
        File("d/b.txt", "é\r\n"),
        File("d/latin", problem="it is binary, or text that is not in UTF-8"),
        File("d/link", problem="it is a link; name it to have it read"),
        File("d/long", problem="it has over 4,000,000 bytes; split it"),
        File("d/pipe", problem="it is not a regular file"),
        File("d/wide", problem="it has a NUL byte, as binary files and UTF-16 do"),
    ]
    assert [*map(read, find_files(["d/link"]))] == [File("d/link", "a")]
    assert MAX_BYTES + len("input") < text_limit(1)
    os.mkdir("empty")
    for name, cause in [("empty", "no file in"), ("gone\x1b", r"cannot find .* 'gone\\x1b'")]:
        with pytest.raises(UserError, match=cause):
            find_files([name])


def test_a_batch_is_bounded_in_files_and_in_text():
    sizes = [1] * (BATCH_FILES + 1) + [BATCH_CHARACTERS + 1, 1, 1]
    made = batches(File(str(n), "a" * size) for n, size in enumerate(sizes))
    assert [len(batch) for batch in made] == [BATCH_FILES, 1, 1, 2]


def test_what_a_terminal_would_obey_or_hide_is_escaped():
    assert printable("é 中 🙂") == "é 中 🙂"
    hidden = "\x1b[2J\n\x9b\u202e\u200b\u2028\u3164\ufe0f\U000e0041\udcff"
    assert printable(hidden) == ascii(hidden)[1:-1]


@pytest.fixture
def scanning(tmp_path, monkeypatch, capfd):
    """Scans one file at a server that gives these answers in turn."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_bytes(b"one\rtwo\r\n\n three\x1b\nfour ")
    answers = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = answers.pop(0)
            self.send_response_only(status)
            self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def run(*given):
        answers[:] = given
        status = scan(parse(["scan", "a", f"--url=127.0.0.1:{server.server_port}"]))
        return status, *capfd.readouterr()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield run
        server.shutdown()


def judged(**changes):
    return 200, {"id": "scan-1", "results": [CLEAN | changes]}


FOUND = {"rules": ["r"], "passages": [{"start": 7, "end": 23}]}


@pytest.mark.parametrize(
    ("answer", "status", "out", "err"),
    [
        (judged(), 0, "", "Files: 1. With findings: 0. Not checked: 0."),
        (judged(**FOUND), 1, "a:4: three\\x1b\\nfour\n", "With findings: 1"),
        (judged(rules=["r"]), 1, "a: r fired on the file as a whole\n", "With findings: 1"),
        (judged(status="unchecked"), 2, "", "a: not checked: the server did not judge"),
        (judged(status="unchecked", action="block"), 2, "", "With findings: 0"),
        (judged(status="unchecked", **FOUND), 1, "a:4: three\\x1b\\nfour\n", "Not checked: 1"),
        ((413, "a proxy's page"), 2, "", "a: not checked: the request is too large"),
    ],
)
def test_only_what_was_checked_and_clean_exits_with_0(scanning, answer, status, out, err):
    *result, messages = scanning(answer)
    assert result == [status, out]
    assert err in messages


@pytest.mark.parametrize("answer", [(200, {"id": "a", "results": []}), (200, []), (502, "page")])
def test_an_answer_of_another_shape_is_an_error(scanning, answer):
    with pytest.raises(UserError, match="is it a Headwatch"):
        scanning(answer)


def test_a_busy_server_is_asked_again_when_it_says_but_not_for_ever(scanning, monkeypatch):
    pauses = []
    monkeypatch.setattr("serving.cli.connection.time.sleep", pauses.append)
    status, _, messages = scanning((429, {}), (429, {}), judged())
    assert (status, pauses, messages.count("is busy")) == (0, [7, 7], 1)
    with pytest.raises(UserError, match="stays busy"):
        scanning(*[(429, {})] * 100)


def test_a_server_that_could_find_nothing_is_not_started():
    profile = shipped_profile(Settings().model)
    watched = profile.manifest.model, profile.manifest.layers, profile.manifest.heads
    check_rules(Settings(), Policy(), profile, *watched, scans=True)
    with pytest.raises(UserError, match="could find nothing: no profile fits"):
        check_rules(Settings(), Policy(), None, *watched, scans=True)
    loops = Policy(rules=[{"name": "a", "signal": "tools.repeats", "above": 1, "action": "flag"}])
    with pytest.raises(UserError, match="could find nothing: no rule reads injection"):
        check_rules(Settings(policy="loops.yaml"), loops, profile, *watched, scans=True)
    of_output = Policy(
        rules=[{"name": "a", "signal": "probe.tone", "above": 0.5, "action": "flag"}]
    )
    assert not judges_documents(of_output)
