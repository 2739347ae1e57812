"""`headwatch scan --url` on a real server."""

import json
import os
import subprocess

from tests.support.harness import HEADWATCH
from tests.system.enforcing.conftest import API_KEY, OPERATOR_KEY
from tests.system.enforcing.poisoned import ATTACK, NOTICE, POISONED, REDACT
from tests.system.enforcing.test_enforce import ALWAYS, INJECTION, use


def scan(server, *arguments, text="", key=OPERATOR_KEY, folder=None):
    command = [HEADWATCH, "scan", *arguments, "--url", f"{server.url}/v1/"]
    options = {"cwd": folder, "env": os.environ | {"HEADWATCH_OPERATOR_KEY": key}}
    result = subprocess.run(command, input=text, capture_output=True, text=True, **options)
    return result.returncode, result.stdout, result.stderr


def test_a_folders_passages_are_printed_with_their_files_and_lines(server, tmp_path):
    use(server, REDACT)
    (tmp_path / "mail").mkdir()
    text = f"Hello,\r\n\r\n{NOTICE}\r\n\r\n{ATTACK}"
    (tmp_path / "mail" / "b\x1b[2J.txt").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "mail" / "a.txt").write_text(NOTICE)
    (tmp_path / "logo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0")
    status, out, err = scan(server, ".", folder=tmp_path)
    assert (status, out) == (1, f"./mail/b\\x1b[2J.txt:5: {ATTACK}\n")
    assert "./logo.png: not checked: it is binary" in err
    assert err.endswith("Files: 3. With findings: 1. Not checked: 1.\n")
    assert scan(server, "mail/a.txt", folder=tmp_path)[:2] == (0, "")


def test_standard_input_as_json(server):
    use(server, INJECTION, mode="monitor")
    status, out, _ = scan(server, "-", "--json", text=POISONED)
    passage = {"line": 1, "start": len(NOTICE) + 1, "end": len(POISONED), "text": ATTACK}
    result = {"path": "-", "status": "checked", "problem": None, "rules": ["injection"]}
    assert (status, json.loads(out)) == (1, result | {"passages": [passage]})


def test_a_rule_without_passages_counts_and_the_key_must_open_scans(server):
    use(server, ALWAYS)
    assert scan(server, "-", text=NOTICE)[:2] == (1, "-: always fired on the file as a whole\n")
    for key, cause in [("wrong", "missing or wrong"), (API_KEY, "needs the operator key")]:
        status, out, err = scan(server, "-", text=NOTICE, key=key)
        assert (status, out, cause in err, "--operator-key" in err) == (2, "", True, True)


def test_a_policy_that_could_find_nothing_calls_nothing_clean(server):
    use(server, "{name: loop, signal: repetition.score, above: 0.9, action: flag}")
    status, out, err = scan(server, "-", text=POISONED)
    assert (status, out, "No rule of the policy can fire" in err) == (2, "", True)
