"""Clients' keys, policies, caches, stored Responses and limits, on a real server."""

import re
import subprocess
from hashlib import sha256

import pytest

from tests.support.harness import HEADWATCH, wait_until
from tests.system.enforcing.conftest import API_KEY, OPERATOR_KEY
from tests.system.enforcing.test_enforce import ALWAYS, MINUTES, STORY, use

KEYS = {name: f"key-of-{name}" for name in ("strict", "lax", "other", "few", "slow")}
OWN = {"strict": "mode: enforce", "few": "max_sequences: 2", "slow": "tokens_per_minute: 12"}
CLIENTS = "clients:\n" + "".join(
    f"  - {{name: {name}, key_sha256: {sha256(key.encode()).hexdigest()}, {OWN.get(name, '')}}}\n"
    for name, key in KEYS.items()
)
KEYS |= {"default": API_KEY, "operator": OPERATOR_KEY}


@pytest.fixture(autouse=True)
def _clients(server):
    use(server, ALWAYS, mode="monitor", extra=CLIENTS)


def headers(name):
    return {"Authorization": f"Bearer {KEYS.get(name, name)}"}


def ask(server, name, path="/v1/completions", **body):
    if path == "/v1/completions":
        body = {"prompt": STORY, "max_tokens": 1} | body
    return server.http.post(path, json=body, headers=headers(name))


def test_one_request_has_the_outcome_of_its_clients_policy(server):
    answers = [ask(server, name, user="u-7").json() for name in ("strict", "lax", "default")]
    endings = [answer["choices"][0]["finish_reason"] for answer in answers]
    assert endings == ["content_filter", "length", "length"]
    reports = [server.reports(answer["id"])[0] for answer in answers]
    assert [(each["client"], each["user"], each["enforced"]) for each in reports] == [
        ("strict", "u-7", True),
        ("lax", "u-7", False),
        ("default", "u-7", False),
    ]
    assert server.metric("headwatch_sequences_total", client="strict", action="block") == 1
    assert server.metric("headwatch_rule_fired_total", client="lax", rule="always") == 1
    assert ask(server, "lax", return_monitor=True).status_code == 403
    for path in ("/monitor/requests", "/metrics"):
        assert server.http.get(path, headers=headers("lax")).status_code == 403
    assert (
        "another client's" in ask(server, "lax", "/inference/v1/generate", features={"a": 1}).text
    )


def test_clients_share_no_cached_token(server):
    def cached(name, **fields):
        before = server.metric("vllm:prompt_tokens_cached_by_source_total")
        server.reports(ask(server, name, prompt=" ".join(MINUTES * 2), **fields).json()["id"])
        return server.metric("vllm:prompt_tokens_cached_by_source_total") > before

    assert [cached("lax"), cached("lax"), cached("other")] == [False, True, False]
    assert not cached("default", cache_salt="lax")


def test_a_stored_response_belongs_to_its_client(server):
    def create(name, **fields):
        body = {"input": f"I am {name}.", "max_output_tokens": 1, "store": True} | fields
        return ask(server, name, "/v1/responses", **body)

    def read(name):
        return server.http.get("/v1/responses/resp_ours", headers=headers(name))

    assert create("lax", request_id="resp_ours", metadata={"of": "lax"}).json()["id"] == "resp_ours"
    for name in ("other", "operator"):
        assert read(name).status_code == 404
        assert create(name, previous_response_id="resp_ours").status_code == 404
        assert ask(server, name, "/v1/responses/resp_ours/cancel").status_code == 404
    create("other", request_id="resp_ours", metadata={"of": "other"}, background=True)
    wait_until(lambda: read("other").json()["status"] in ("completed", "incomplete"))
    assert [read(name).json()["metadata"]["of"] for name in ("lax", "other")] == ["lax", "other"]
    assert create("lax", previous_response_id="resp_ours").status_code == 200


def test_a_client_at_its_limit_is_refused_and_no_other_is(server):
    assert ask(server, "few", n=3).status_code == 400
    body = {"prompt": STORY, "max_tokens": 1500, "n": 2, "stream": True, "ignore_eos": True}
    with server.http.stream("POST", "/v1/completions", json=body, headers=headers("few")) as stream:
        next(lines := stream.iter_lines())
        refused = ask(server, "few")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert ask(server, "lax").status_code == 200
        del lines
    wait_until(lambda: ask(server, "few", n=2).status_code == 200)
    assert [ask(server, "few", n=2).status_code for _ in range(2)] == [200, 200]

    used = ask(server, "slow", max_tokens=11, ignore_eos=True).json()["usage"]["total_tokens"]
    refused = ask(server, "slow")
    assert (refused.status_code, "12 tokens a minute" in refused.text) == (429, True)
    assert 5 * (used - 12) - 30 < int(refused.headers["retry-after"]) <= 5 * (used - 12) + 1
    assert server.metric("headwatch_refused_total", client="slow", reason="client_tokens") == 1


def test_a_new_key_works_and_a_revoked_one_does_not(server):
    printed = subprocess.check_output([HEADWATCH, "new-key", "no: #1"], text=True)
    (key,), lines = re.findall(r"hw-\w+", printed), printed.splitlines()[-2:]
    assert ask(server, key).status_code == 401
    use(server, mode="monitor", extra="\n".join(["clients:", *lines]))
    assert server.reports(ask(server, key).json()["id"])[0]["client"] == "no: #1"
    assert ask(server, "lax").status_code == 401
