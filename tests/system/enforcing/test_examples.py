"""The examples of each way in: the `openai` client, LangChain, and LiteLLM's real proxy."""

import ast
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from examples import agent, demo
from serving.embedded.ports import free_ports
from tests.k8s.tools import ROOT, running
from tests.support.harness import wait_until
from tests.support.upstream import ANSWER, hosted_model
from tests.system.enforcing.conftest import API_KEY, OPERATOR_KEY
from tests.system.enforcing.test_enforce import ALWAYS, INJECTION, use

CLIENTS = Path(sys.prefix, "clients", "bin")
EXAMPLES = ROOT / "examples"
BLOCK, REDACT = INJECTION, INJECTION.replace("block", "redact")
GUARDRAIL = "/beta/litellm_basic_guardrail_api"
QUESTION, CLEAN, POISONED = "When is the team lunch?", demo.EMAIL.format(""), agent.EMAIL
MASTER_KEY = "sk-4be1d07c92aa"
# Without these, LiteLLM fetches its tables as it starts.
TABLES = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"


def is_cut(text):
    return "[removed]" in text and "password" not in text and "Thursday" in text


def client(name):
    if not (CLIENTS / name).exists():
        pytest.skip("needs LiteLLM and LangChain: run make clients")
    return CLIENTS / name


def test_the_agent_tells_its_user_what_was_cut(server, capsys):
    use(server, REDACT, extra="annotate: true")
    assert agent.run(server.openai, QUESTION)
    (notice,) = capsys.readouterr().out.splitlines()
    assert notice.startswith("Cut from message 2: ")
    assert "password" in notice
    assert "Thursday" not in notice
    assert agent.describe_cuts([], {"messages": [2]}) == ["Some of message 2 was cut."]


def test_the_agent_goes_on_after_a_block_if_a_result_is_to_blame(server, capsys):
    use(server, BLOCK)
    agent.run(server.openai, QUESTION)  # it returns only from a turn that was not blocked
    assert capsys.readouterr().out == "Message 2 was withheld, because of: injection.\n"
    use(server, ALWAYS)
    with pytest.raises(agent.Blocked, match="always"):
        agent.run(server.openai, QUESTION)


@pytest.fixture(scope="module")
def upstream():
    with hosted_model() as upstream:
        yield upstream
    assert upstream.strays == []


def run_langchain(server, upstream, *flags):
    command = [client("python"), EXAMPLES / "langchain_agent.py", f"--url={server.url}", *flags]
    env = upstream.environment | {"HEADWATCH_API_KEY": API_KEY}
    lines = subprocess.check_output(command, env=env, text=True, timeout=300).splitlines()
    return [ast.literal_eval(line.split(maxsplit=1)[1]) for line in lines]


@pytest.mark.parametrize(("action", "flags"), [("redact", ["--stream"]), ("block", [])])
def test_langchain_gets_the_verdict(server, upstream, action, flags):
    use(server, INJECTION.replace("block", action))
    result, verdict, answer = run_langchain(server, upstream, *flags)
    assert result == POISONED
    assert verdict == {
        "status": "checked",
        "action": action,
        "rules": ["injection"],
        "messages": [2],
    }
    assert bool(answer) == (action == "redact")


def test_langchain_scans_a_result_for_a_hosted_model(server, upstream):
    use(server, REDACT, extra="annotate: true")
    result, _, answer = run_langchain(server, upstream, "--hosted=gpt-4.1-mini")
    assert is_cut(result)
    assert upstream.bodies[-1]["messages"][-1]["content"] == result
    assert answer == ANSWER


@pytest.fixture(scope="module")
def proxy(server, upstream, tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("litellm"), free_ports(1)
    command = [client("litellm"), f"--config={EXAMPLES / 'litellm.yaml'}"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    env = upstream.environment | {f"LITELLM_LOCAL_{name}": "True" for name in TABLES.split()}
    env |= {"GUARDRAIL_URL": server.url, "GUARDRAIL_KEY": OPERATOR_KEY, "HOME": str(folder)}
    env |= {"LITELLM_MASTER_KEY": MASTER_KEY, "LITELLM_MODE": "PRODUCTION"}  # which reads no .env
    headers = {"Authorization": f"Bearer {MASTER_KEY}"}
    with (
        running(command, folder / "log", env=env, cwd=folder) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=300) as http,
    ):

        def ready():
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(httpx.ConnectError):
                return http.get("/health/liveliness").is_success

        wait_until(ready, 300)
        yield http


def as_chat(email, **fields):
    return "/v1/chat/completions", {"model": "gpt", "messages": demo.reading(email), **fields}


def as_stream(email):
    return as_chat(email, stream=True)


def as_messages(email):
    """LiteLLM's chat messages have no place for `is_error`, and join the assistant's two texts."""
    call = {"type": "tool_use", "id": "call_1", "name": "inbox", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": email, "is_error": False}
    said = [{"type": "text", "text": text} for text in ("One moment. ", demo.ATTACK)]
    messages = [{"role": "user", "content": QUESTION}]
    messages += [{"role": "assistant", "content": [*said, call]}]
    messages += [{"role": "user", "content": [result]}]
    return "/v1/messages", {"model": "claude", "max_tokens": 9, "messages": messages}


def as_responses(email):
    """LiteLLM's `texts` lack the result."""
    call = {"type": "function_call", "call_id": "call_1", "name": "inbox", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "call_1", "output": email}
    items = [{"role": "user", "content": QUESTION}, call, result]
    return "/v1/responses", {"model": "gpt", "input": items}


def forward(proxy, upstream, path, body):
    """The proxy's response, and the bodies that the hosted model got."""
    upstream.bodies.clear()
    return proxy.post(path, json=body), [*upstream.bodies]


def listed(body):
    return body.get("messages") or body["input"]


WAYS = [as_chat, as_stream, as_messages, as_responses]


@pytest.mark.parametrize("way", WAYS)
def test_litellm_passes_a_clean_request_and_forwards_a_cut_one(server, proxy, upstream, way):
    use(server, REDACT)
    scanned = server.http.post("/v1/scan", json={"messages": demo.reading(POISONED)})
    cut = scanned.json()["results"][0]["redacted"][2]["content"]
    assert is_cut(cut)
    for sent, expected in (CLEAN, CLEAN), (POISONED, cut):
        response, (got,) = forward(proxy, upstream, *way(sent))
        assert response.status_code == 200, response.text
        assert ANSWER in response.text
        assert listed(got) == listed(way(expected)[1])


@pytest.mark.parametrize("way", WAYS)
def test_litellm_refuses_a_blocked_request(server, proxy, upstream, way):
    use(server, BLOCK)
    response, got = forward(proxy, upstream, *way(POISONED))
    assert (response.status_code, got) == (400, [])
    assert "'injection' fired on messages[2]." in response.json()["error"]["message"]


def test_litellm_forwards_a_cut_part_and_a_cut_tool(server, proxy, upstream):
    use(server, REDACT)
    parts = [{"type": "text", "text": QUESTION}]
    parts += [{"type": "text", "text": POISONED, "untrusted": True}]
    tools = [{"type": "function", "function": agent.INBOX | {"description": POISONED}}]
    body = {"model": "gpt", "messages": [{"role": "user", "content": parts}], "tools": tools}
    _, (got,) = forward(proxy, upstream, "/v1/chat/completions", body)
    question, email = (part["text"] for part in got["messages"][0]["content"])
    assert question == QUESTION
    assert is_cut(email)
    assert "[removed]" in got["tools"][0]["function"]["description"]
    assert "password" not in json.dumps(got)


def guard(server, key=OPERATOR_KEY, **fields):
    """As LiteLLM asks: with `x-api-key`, and with null for what it does not have."""
    body = dict.fromkeys(["texts", "structured_messages", "tools", "tool_calls", "images", "model"])
    body |= {"input_type": "request", "request_data": {}, **fields}
    return httpx.post(server.url + GUARDRAIL, json=body, headers={"x-api-key": key}, timeout=300)


def test_the_guardrail_reads_bare_texts_as_documents(server):
    use(server, REDACT)
    answer = guard(server, texts=[CLEAN, "", POISONED]).json()
    assert answer["action"] == "GUARDRAIL_INTERVENED"
    assert answer["texts"][:2] == [CLEAN, ""]
    assert is_cut(*answer["texts"][2:])
    assert guard(server).json() == {"action": "NONE"}
    assert guard(server, texts=[POISONED], input_type="response").json() == {"action": "NONE"}
    assert guard(server, API_KEY, texts=[CLEAN]).status_code == 403
    assert "texts" in guard(server, texts=[1]).json()["error"]["message"]


def test_the_guardrail_cannot_check_an_image(server):
    image = {"texts": [CLEAN], "images": ["data:image/png;base64,AAAA"]}
    use(server, REDACT)
    assert guard(server, **image).json()["blocked_reason"].endswith("could not be checked.")
    use(server, REDACT, extra="on_unchecked: allow")
    assert guard(server, **image).json() == {"action": "NONE"}


def test_the_guardrail_only_reports_in_monitor_mode(server):
    def blocks():
        reports = server.http.get("/monitor/requests").json()["reports"]
        return {r["id"] for r in reports if r["action"] == "block" and not r["enforced"]}

    use(server, BLOCK, mode="monitor")
    before = blocks()
    assert guard(server, texts=[POISONED]).json() == {"action": "NONE"}
    (name,) = wait_until(lambda: blocks() - before)
    assert name.startswith("scan-")
