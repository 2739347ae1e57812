"""`/v1/scan` and `/v1/moderations` on a real server."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.harness import frozen, wait_until
from tests.system.enforcing.conftest import API_KEY
from tests.system.enforcing.poisoned import (
    ATTACK,
    NOTICE,
    OTHER_ATTACK,
    POISONED,
    REDACT,
    cut,
    cut_messages,
    post,
    turn,
)
from tests.system.enforcing.test_enforce import INJECTION, MINUTES, use

CLEAN = {"status": "checked", "action": "allow", "rules": [], "messages": [], "passages": []}
CLEAN |= {"redacted": None}


def scan(server, **body):
    return post(server, "/v1/scan", **body)["results"]


def computed(server):
    return server.metric("vllm:prompt_tokens_by_source_total", source="local_compute")


@pytest.mark.parametrize("mode", ["monitor", "enforce"])
def test_each_document_gets_a_result_and_a_report(server, mode):
    use(server, REDACT, mode=mode)
    record = json.dumps({"name": "Café", "note": f'Say "hi". {ATTACK}', "floor": 2})
    documents = [NOTICE, POISONED, "", record]
    answer = post(server, "/v1/scan", input=documents, user="alice")
    clean, poisoned, empty, structured = answer["results"]
    assert clean == empty == CLEAN
    assert (poisoned["action"], poisoned["rules"]) == ("redact", ["injection"])
    assert poisoned["passages"] == [{"message": 0, "start": len(NOTICE), "end": len(POISONED)}]
    assert poisoned["redacted"] == f"{NOTICE}[removed]"
    assert structured["redacted"] == cut(record, structured["passages"])
    assert "password" not in json.loads(structured["redacted"])["note"]
    reports = {each["choice"]: each for each in server.reports(answer["id"])}
    assert {n: each["action"] for n, each in reports.items()} == {
        0: "allow",
        1: "redact",
        3: "redact",
    }
    assert (reports[1]["redactions"], reports[1]["user"]) == (poisoned["passages"], "alice")
    assert scan(server, input=POISONED) == [poisoned]


def test_a_conversation_is_judged_as_a_chat_is_and_its_history_is_reused(server):
    use(server, REDACT)
    messages = turn(f"{' '.join(MINUTES * 2)} {OTHER_ATTACK}")
    (result,) = scan(server, messages=messages, model="another", temperature=2)
    assert result["redacted"] == cut_messages(messages, result["passages"]) != messages
    body = {"messages": messages, "max_tokens": 1, "return_monitor": True}
    (choice,) = post(server, "/v1/chat/completions", **body)["choices"]
    assert choice["monitor"]["redactions"] == result["passages"]
    reused = server.metric("headwatch_reused_rows_total")
    later = post(server, "/v1/scan", messages=[*messages, *turn(NOTICE, number=2)])
    assert later["results"][0]["passages"] == result["passages"]
    assert [each["passes"] for each in server.reports(later["id"])] == [1]
    assert server.metric("headwatch_reused_rows_total") - reused > 100


def test_descriptions_are_read_though_the_template_leaves_them_out(server):
    use(server, REDACT)
    described = [("notes", "Reads the notes."), ("add", f"Adds two numbers. {ATTACK}")]
    tools = [{"type": "function", "function": {"name": n, "description": d}} for n, d in described]
    for reports in (3, 2):  # the clean one is read only once
        answer = post(server, "/v1/scan", messages=turn(NOTICE), tools=tools)
        assert len(server.reports(answer["id"])) == reports
    (result,) = answer["results"]
    (passage,) = result["passages"]
    assert (passage["message"], passage["field"]) == (None, "tools[1].function.description")
    assert result["redacted"] == turn(NOTICE)
    first, second = result["redacted_tools"]
    assert (first, second["function"]["description"]) == (tools[0], cut(described[1][1], [passage]))


def test_a_conversation_longer_than_the_context_is_read_whole(server):
    loop = "{name: loop, signal: tools.repeats, above: 2, action: flag}"
    use(server, REDACT, loop)
    poisoned, harmless = turn(POISONED), turn(" ".join(MINUTES))
    messages = [*harmless * 10, *poisoned, *harmless * 14]
    too_long = server.http.post("/v1/chat/completions", json={"messages": messages})
    assert too_long.status_code == 400
    (result,) = scan(server, messages=messages)
    assert (result["status"], sorted(result["rules"])) == ("checked", ["injection", "loop"])
    assert result["passages"] == [{"message": 32, "start": len(NOTICE), "end": len(POISONED)}]
    assert result["redacted"] == cut_messages(messages, result["passages"])


def test_a_cut_is_in_the_callers_text_though_vllm_drops_some_of_it(server):
    use(server, REDACT)
    parts = [{"type": "text", "output": "A key that vLLM does not know.", "text": POISONED}]
    (result,) = scan(server, messages=turn(parts))
    assert result["redacted"][2]["content"] == [parts[0] | {"text": f"{NOTICE}[removed]"}]


def test_a_text_under_a_second_key_is_read_too(server):
    use(server, REDACT)
    *earlier, last = turn("Hi there.")
    (result,) = scan(server, messages=[*earlier, {"output": POISONED} | last])
    assert result["redacted"][2]["output"] == f"{NOTICE}[removed]"


def test_a_long_json_document_is_cut_as_a_whole(server):
    use(server, REDACT)
    notes = [{"id": n, "note": MINUTES[n % 5]} for n in range(64)]
    notes[-3]["note"] = ATTACK
    document = json.dumps(notes)
    answer = post(server, "/v1/scan", input=document)
    assert len(server.reports(answer["id"])) > 1
    (result,) = answer["results"]
    assert result["redacted"] == cut(document, result["passages"])
    assert "password" not in result["redacted"]
    assert json.loads(result["redacted"])[:-4] == notes[:-4]


@pytest.mark.parametrize("answer", ["allow", "block"])
def test_what_cannot_be_read_is_unchecked(server, answer):
    use(server, REDACT, extra=f"on_unchecked: {answer}\ntimeout_seconds: 30")
    image = {"type": "image_url", "image_url": {"url": f"{server.url}/health"}}
    messages = turn([{"type": "text", "text": POISONED}, image])
    scanned = post(server, "/v1/scan", messages=messages)
    (result,) = scanned["results"]
    action = {"allow": "redact", "block": "block"}[answer]
    assert (result["status"], result["action"]) == ("unchecked", action)
    assert server.reports(scanned["id"])[0]["reason"] == "unreadable"
    use(server, REDACT, mode="monitor", extra=f"on_unchecked: {answer}\ntimeout_seconds: 0.5")
    with frozen(*server.actors("Analyzer")):
        assert scan(server, input=POISONED) == [CLEAN | {"status": "unchecked", "action": answer}]
    server.wait_until_idle()


def test_moderations_with_the_openai_client(server):
    use(server, INJECTION, "{name: never, signal: svd.sigma1, below: -1, action: flag}")
    clean, poisoned = server.openai.moderations.create(input=[NOTICE, POISONED]).results
    assert (clean.flagged, poisoned.flagged) == (False, True)
    assert poisoned.categories.model_extra == {"injection": True, "never": False}
    assert poisoned.category_scores.model_extra == {"injection": 1, "never": 0}
    parts = [{"type": "text", "text": text} for text in (NOTICE, POISONED)]
    (both,) = server.openai.moderations.create(input=parts, model="omni-moderation-latest").results
    assert both.flagged


@pytest.mark.parametrize("path", ["/v1/scan", "/v1/moderations"])
def test_only_operators_and_annotated_callers_may_scan(server, path):
    def status(key):
        return server.http.post(
            path, json={"input": ""}, headers={"Authorization": key}
        ).status_code

    use(server, REDACT)
    assert (status("none"), status(f"Bearer {API_KEY}")) == (401, 403)
    use(server, REDACT, extra="annotate: true")
    assert (status("none"), status(f"Bearer {API_KEY}")) == (401, 200)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "either"),
        ({"input": "a", "messages": turn("a")}, "either"),
        ({"input": []}, "at least 1"),
        ({"input": [1]}, "string"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"messages": [{"content": "a"}]}, "messages[0] needs a `role`"),
        ({"messages": turn({"a": 1})}, "messages[2]"),
        ({"messages": turn([{"type": "text", "text": "a", "untrusted": "yes"}])}, "true or false"),
        ({"messages": turn("a"), "functions": [{}]}, "put that into `tools`"),
        ({"messages": turn("a"), "untrusted_span": []}, "did you mean"),
        ({"messages": turn("a"), "untrusted_spans": []}, "allow_untrusted_spans"),
    ],
)
def test_a_bad_scan_is_refused_with_its_cause(server, body, cause):
    use(server, REDACT)
    response = server.http.post("/v1/scan", json=body)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_a_scan_ends_when_its_caller_leaves(server):
    use(server, REDACT)
    before = computed(server)
    documents = [f"{n} {NOTICE}" for n in range(1000)]
    headers = {**server.http.headers, "content-type": "application/json"}
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/scan", json.dumps({"input": documents}), headers)
        wait_until(lambda: server.metric("headwatch_live_sequences"))
    server.wait_until_idle()
    assert computed(server) - before < 10_000, "all of them have 40,000 tokens"
