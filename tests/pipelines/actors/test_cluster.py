"""The token for Ray's services is the one that Ray itself would send."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pipelines.actors.cluster import authorization

RAYS_OWN = """
import json
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
print(json.dumps(get_auth_headers_if_auth_enabled({})))
"""


@pytest.mark.parametrize(
    ("variables", "token"),
    [
        ({"RAY_AUTH_TOKEN": "given", "RAY_AUTH_TOKEN_PATH": "named"}, "given"),
        ({"RAY_AUTH_TOKEN_PATH": "named"}, "in-a-named-file"),
        ({}, "at-home"),
        ({"RAY_AUTH_MODE": "disabled"}, None),
    ],
)
def test_the_token_comes_from_where_ray_looks(monkeypatch, tmp_path, variables, token):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("at-home\n")
    (tmp_path / "named").write_text("in-a-named-file\n")
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("RAY_AUTH")]:
        monkeypatch.delenv(name)
    for name, value in {"HOME": str(tmp_path), "RAY_AUTH_MODE": "token", **variables}.items():
        monkeypatch.setenv(name, value)
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", RAYS_OWN]))
    assert authorization() == theirs == ({"authorization": f"Bearer {token}"} if token else {})


def test_the_source_imports_no_private_module_of_rays():
    private = re.compile(r"^\s*(?:from|import) ray[\w.]*(?:\.| import )_", re.MULTILINE)
    assert private.search(RAYS_OWN)
    root = Path(__file__).parents[3]
    files = [file for name in ("pipelines", "serving") for file in (root / name).rglob("*.py")]
    assert [file.name for file in files if private.search(file.read_text())] == []
    assert len(files) > 100
