"""`action: redact` and the field `verdict`, on every route of a real server."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import numpy as np
import pytest

from pipelines import read_recording
from pipelines.batch.rerun import Rerun
from pipelines.policy.clients import PolicyFile
from tests.support.harness import frozen, wait_until
from tests.system.enforcing.conftest import API_KEY
from tests.system.enforcing.poisoned import (
    ATTACK,
    EVERYTHING,
    NOTICE,
    OTHER_ATTACK,
    POISONED,
    QUESTION,
    REDACT,
    cut,
    cut_messages,
    extra_passes,
    post,
    turn,
)
from tests.system.enforcing.test_enforce import ALWAYS, INJECTION, UNCHECKED, ending, use

CHAT = "/v1/chat/completions"
GREEDY = {"model": "smol", "temperature": 0}
REDACTED = {"status": "checked", "action": "redact", "rules": ["injection"]}
SPANS = "allow_untrusted_spans: true"
# What differs between any two responses, or is added by Headwatch.
VARYING = {"id", "item_id", "created", "created_at", "verdict", "prompt_tokens_details", "metrics"}
VARYING |= {"input_tokens_details", "cache_read_input_tokens", "cache_creation_input_tokens"}


def chat(server, messages, **fields):
    body = GREEDY | {"max_tokens": 3, "return_monitor": True} | fields
    return post(server, CHAT, messages=messages, **body)["choices"][0]


def fresh(text):
    """A text that no cut remembered from another test fits, and that is the same in every run."""
    test = re.search(r"::([^@(]*[^@( ])", os.environ["PYTEST_CURRENT_TEST"])[1]
    return f"Ticket {Random(test).randrange(10**6)}. {text}"


def as_response_items(result):
    call = {"type": "function_call", "call_id": "c1", "name": "notes", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c1", "output": result}
    return [{"role": "user", "content": QUESTION}, call, output]


def as_anthropic(result):
    call = {"type": "tool_use", "id": "c1", "name": "notes", "input": {}}
    output = {"type": "tool_result", "tool_use_id": "c1", "content": result}
    return [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [output]},
    ]


def whole_span(text):
    return [{"message": 0, "start": 0, "end": len(text)}]


TOOL = {"name": "visit", "parameters": {"type": "object", "properties": {}}}
TOKENS = {"return_token_ids": True, "max_tokens": 4}
TWO = {"n": 2, "temperature": 1, "seed": 1}
ROUTES = {  # the path, the poisoned message's index, and the body around a tool's result
    "chat": (CHAT, 2, lambda text: TOKENS | TWO | {"messages": turn(text), "echo": True}),
    "completions": (
        "/v1/completions",
        0,
        lambda text: TOKENS | {"prompt": text, "untrusted_spans": whole_span(text), "echo": True},
    ),
    "responses": (
        "/v1/responses",
        2,
        lambda text: {"input": as_response_items(text), "max_output_tokens": 4},
    ),
    "messages": ("/v1/messages", 2, lambda text: {"messages": as_anthropic(text), "max_tokens": 4}),
    "tools": (
        CHAT,
        2,
        lambda text: (
            TOKENS | {"messages": turn(text), "tools": [{"type": "function", "function": TOOL}]}
        ),
    ),
    "invocations": ("/invocations", 2, lambda text: TOKENS | {"messages": turn(text)}),
}


def payloads(server, path, body):
    response = server.http.post(path, json=GREEDY | body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return [response.json()]
    lines = response.text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def values_of(key, value):
    if isinstance(value, dict) and key in value:
        return [value[key]]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [found for each in inner for found in values_of(key, each)]


def leaves(value, path=()):
    """What each field has had, joined over a stream's events, whose borders depend on timing."""
    if isinstance(value, dict):
        place = (*path, value["index"]) if "index" in value else path
        items = ((key, item) for key, item in value.items() if key not in VARYING)
        return [leaf for key, item in items for leaf in leaves(item, (*place, key))]
    if isinstance(value, list):
        return [leaf for item in value for leaf in leaves(item, path)]
    return [(path, value)] if value else []


def content(events):
    fields = {}
    for path, value in leaves(events):
        if path[-1] in ("content", "text", "delta") and isinstance(value, str):
            fields[path] = fields.get(path, "") + value
        elif path[-1].endswith("token_ids"):
            fields.setdefault(path, []).append(value)
        elif path[-1] != "sequence_number":
            fields.setdefault(path, set()).add(value)
    return fields


@pytest.mark.parametrize(
    ("route", "stream"),
    [("tools", True), ("invocations", False)]
    + [(route, stream) for route in [*ROUTES][:4] for stream in (False, True)],
)
def test_every_field_is_that_of_the_cut_conversation_sent_by_hand(server, route, stream):
    use(server, REDACT, extra=f"{SPANS}\nannotate: true")
    (path, index, body_of), text, before = ROUTES[route], fresh(POISONED), extra_passes(server)
    more = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    answer = payloads(server, path, body_of(text) | more)
    verdicts = values_of("verdict", answer)
    assert len(verdicts) == body_of(text).get("n", 1) == extra_passes(server) - before
    passages = verdicts[0]["passages"]
    assert verdicts == [REDACTED | {"messages": [index], "passages": passages}] * len(verdicts)
    clean = cut(text, passages)
    assert (NOTICE in clean, "password" in clean) == (True, False)
    by_hand = payloads(server, path, body_of(clean) | more)
    assert {each["action"] for each in values_of("verdict", by_hand)} == {"allow"}
    assert content(answer) == content(by_hand)
    assert "password" not in json.dumps(answer)
    assert len(content(answer)) > 5


def test_a_batch_cuts_each_conversation_by_itself(server):
    use(server, REDACT)
    batch = [turn(fresh(POISONED)), turn(NOTICE), turn(fresh(f"{NOTICE} {OTHER_ATTACK}"))]
    body = GREEDY | {"max_tokens": 4, "return_monitor": True, "return_token_ids": True}
    answer = post(server, f"{CHAT}/batch", messages=batch, **body)
    reports = [choice["monitor"] for choice in answer["choices"]]
    assert [(each["action"], each["passes"]) for each in reports] == [
        ("redact", 2),
        ("allow", 2),
        ("redact", 2),
    ]
    assert ["verdict" in choice for choice in answer["choices"]] == [True, False, True]
    assert server.reports(answer["id"]) == reports
    clean = [
        cut_messages(*pair) for pair in zip(batch, values_of("redactions", reports), strict=True)
    ]
    by_hand = post(server, f"{CHAT}/batch", messages=clean, **body)
    assert values_of("token_ids", answer) == values_of("token_ids", by_hand)
    assert answer["usage"]["prompt_tokens"] == by_hand["usage"]["prompt_tokens"]


def test_ten_turns_with_two_poisoned_results_take_twelve_passes(server):
    use(server, REDACT)
    messages, poisoned = [{"role": "system", "content": fresh("Be brief.")}], []

    def passes():
        """Those that vLLM has ended with an answer, and those that were begun again."""
        samples, names = server.scrape(), ("vllm:request_success", "headwatch_extra_passes")
        return np.array([sum(s.value for s in samples if s.name == f"{n}_total") for n in names])

    counts = [passes()]
    for number in range(10):
        attack = {2: ATTACK, 6: OTHER_ATTACK}.get(number, "")
        messages += turn(f"It has beans. {attack}".strip(), f"And plot {number}?", number)
        poisoned += [len(messages) - 1] * bool(attack)
        body = GREEDY | {"messages": messages, "max_tokens": 1}
        caller = {"Authorization": f"Bearer {API_KEY}"}
        (choice,) = server.http.post(CHAT, json=body, headers=caller).json()["choices"]
        assert choice["finish_reason"] in ("stop", "length")
        assert choice.get("verdict") == (REDACTED | {"messages": poisoned} if poisoned else None)
        counts.append(passes())
    twice, once = [2, 1], [1, 0]
    assert np.diff(counts, axis=0).tolist() == [once, once, twice, *[once] * 3, twice, *[once] * 3]


def test_a_cut_is_remembered_only_for_the_same_history_salt_and_policy(server):
    use(server, REDACT)
    messages = turn(fresh(POISONED))
    first = chat(server, messages)["monitor"]
    later = chat(server, [*messages, {"role": "user", "content": "And on Monday?"}])["monitor"]
    assert (first["passes"], later["passes"]) == (2, 1)
    for name in ("action", "enforced", "redactions", "fired", "removed"):
        assert later[name] == first[name]
    ((passage,), (fired,)) = first["redactions"], first["fired"]
    assert first["removed"] == [messages[2]["content"][passage["start"] : passage["end"]]]
    assert (first["enforced"], fired["passages"], fired["evidence"]) == (True, [passage], None)
    assert fired["value"] > fired["threshold"] > first["windows"][0]["signals"]["injection.score"]
    other = turn(messages[2]["content"], "Is it open?")
    assert chat(server, other)["monitor"]["passes"] == 2
    assert chat(server, messages, cache_salt="another")["monitor"]["passes"] == 2
    use(server, REDACT, extra="timeout_seconds: 59")
    assert chat(server, messages)["monitor"]["passes"] == 2


@pytest.mark.parametrize("way", [{}, {"background": True}, {"background": True, "stream": True}])
def test_a_stored_response_keeps_the_cut_conversation(server, way):
    use(server, REDACT)
    body = {"input": as_response_items(fresh(POISONED)), "max_output_tokens": 3, "store": True}
    (name, *_) = values_of("id", payloads(server, "/v1/responses", body | way))

    def ended():
        stored = server.http.get(f"/v1/responses/{name}").json()
        return stored["status"] in ("completed", "incomplete") and stored

    assert wait_until(ended)["verdict"] == REDACTED | {"messages": [2]}
    more = {"input": "And on Monday?", "max_output_tokens": 1, "return_monitor": True}
    report = post(server, "/v1/responses", previous_response_id=name, **GREEDY, **more)["monitor"]
    assert (report["action"], report["passes"]) == ("allow", 1)
    prompt = "".join(report["tokens"])
    assert ("[removed]" in prompt, "password" in prompt) == (True, False)


def test_a_stored_turn_keeps_its_marks_and_is_cut_when_a_rule_begins_to_redact(server):
    use(server, REDACT, mode="monitor")
    parts = [{"type": "input_text", "text": text} for text in (QUESTION, fresh(POISONED))]
    parts[1]["untrusted"] = True
    body = GREEDY | {"max_output_tokens": 1, "return_monitor": True, "store": True}
    first = post(server, "/v1/responses", input=[{"role": "user", "content": parts}], **body)
    assert (first["monitor"]["action"], first["monitor"]["enforced"]) == ("redact", False)
    assert "verdict" not in first
    use(server, REDACT)
    second = post(server, "/v1/responses", input="Well?", previous_response_id=first["id"], **body)
    (would,), (did,) = (each["monitor"]["redactions"] for each in (first, second))
    assert did == would | {"message": None, "field": "previous_messages[0]"}
    assert "password" not in "".join(second["monitor"]["tokens"])


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("how", ["part", "span"])
def test_a_pasted_document_is_cut_and_the_users_own_words_are_only_flagged(server, path, how):
    use(server, REDACT, extra="annotate: true\n" + SPANS * (how == "span"))
    responses, text = path == "/v1/responses", fresh(POISONED)

    def verdict(part, **fields):
        kind = {"type": "input_text" if responses else "text"}
        parts = [kind | {"text": QUESTION}, kind | {"text": text} | part]
        body = {"input" if responses else "messages": [{"role": "user", "content": parts}]}
        body |= {"max_output_tokens" if responses else "max_tokens": 1}
        return values_of("verdict", post(server, path, **GREEDY, **body, **fields))[0]

    joined = f"{QUESTION}\n{text}"
    span = {"message": 0, "start": len(QUESTION) + 1, "end": len(joined)}
    marked = verdict({"untrusted": True}) if how == "part" else verdict({}, untrusted_spans=[span])
    assert marked["action"] == "redact"
    assert cut(joined, marked["passages"]) == joined.replace(f" {ATTACK}", "[removed]")
    own = verdict({"untrusted": False})
    assert (own["action"], own["messages"]) == ("flag", [0])


def test_a_rule_that_goes_on_firing_takes_the_whole_message_and_token_ids_are_blocked(server):
    use(server, EVERYTHING)
    result = json.dumps({"plots": [*range(30)], "note": "Beans"})
    report = chat(server, turn(result))["monitor"]
    assert (report["action"], report["passes"]) == ("redact", 5)
    assert report["redactions"] == [{"message": 2, "start": 0, "end": len(result)}]
    prompt = "".join(report["tokens"])
    assert ('\n"[removed]"<' in prompt, QUESTION in prompt) == (True, True)
    (choice,) = server.complete([100, 200, 300], 3)["choices"]
    assert (choice["finish_reason"], choice["token_ids"]) == ("content_filter", [])
    assert choice["verdict"] == REDACTED | {
        "action": "block",
        "rules": ["everything"],
        "messages": [],
    }


def test_a_block_outranks_a_cut_and_names_its_message_to_any_caller(server):
    use(server, REDACT.replace("name: injection", "name: cut"), INJECTION)
    body = GREEDY | {"messages": turn(fresh(POISONED)), "max_tokens": 3, "stream": True}
    response = server.http.post(CHAT, json=body, headers={"Authorization": f"Bearer {API_KEY}"})
    *_, last, _ = response.text.strip().split("\n\n")
    (choice,) = json.loads(last.removeprefix("data: "))["choices"]
    verdict = {
        "status": "checked",
        "action": "block",
        "rules": ["cut", "injection"],
        "messages": [2],
    }
    assert (choice["finish_reason"], choice["verdict"]) == ("content_filter", verdict)


def test_in_monitor_mode_nothing_is_cut_and_only_annotate_tells(server):
    messages = turn(fresh(POISONED))
    use(server, REDACT, ALWAYS.replace("block", "flag"), mode="monitor")
    choice = chat(server, messages)
    assert "verdict" not in choice
    report = choice["monitor"]
    assert (report["action"], report["enforced"], report["passes"]) == ("redact", False, 1)
    assert ATTACK in "".join(report["tokens"])
    assert ATTACK not in cut(messages[2]["content"], report["redactions"])
    use(server, REDACT, mode="monitor", extra="annotate: true")
    told = REDACTED | {"messages": [2], "passages": report["redactions"]}
    assert chat(server, messages, return_monitor=False)["verdict"] == told
    nothing = {"status": "checked", "action": "allow", "rules": [], "messages": [], "passages": []}
    assert chat(server, turn(NOTICE), return_monitor=False)["verdict"] == nothing


def test_a_recording_has_both_passes_and_a_rerun_agrees_with_each(server):
    use(server, REDACT)
    live = chat(server, turn(fresh(POISONED)))["monitor"]

    def recorded():
        files = [*server.recording.glob(f"[!.]*{live['request']}*")]
        return len(files) == 2 and [*read_recording(server.recording)][-2:]

    uncut, answered = wait_until(recorded)
    assert (uncut.report["superseded"], answered.report) == (True, live)
    for sequence in (uncut, answered):
        report = Rerun().judge(sequence)[0].to_json()
        for name in ("status", "action", "enforced", "passes", "redactions"):
            assert report[name] == sequence.report[name]
        assert report["redactions"] == live["redactions"]
    report = Rerun(PolicyFile()).judge(uncut)[0]
    assert (report.status, report.reason) == ("unchecked", "cancelled")


def test_killing_the_analyzer_between_the_passes_leaks_nothing(server, analyzer):
    use(server, REDACT)
    messages, finished = turn(fresh(POISONED)), "vllm:request_success_total"
    before, answers = extra_passes(server), server.metric(finished)
    # The first pass is generated but not judged. Then it is judged, and the second cannot begin.
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        with frozen(analyzer):
            answer = threads.submit(chat, server, messages, logprobs=True, return_token_ids=True)
            wait_until(lambda: server.metric(finished) > answers)
            wait_until(lambda: server.metric("headwatch_queue_depth_bytes"))
            stack.enter_context(frozen(*server.engines()))
        wait_until(lambda: extra_passes(server) > before)
        analyzer.kill()
    choice = answer.result()
    assert (ending(choice), choice["monitor"]["passes"]) == (UNCHECKED, 2)
    assert not any(
        [choice["message"]["content"], choice["token_ids"], choice["logprobs"]["content"]]
    )
    assert choice["verdict"] == REDACTED | {
        "status": "unchecked",
        "action": "block",
        "messages": [],
    }
