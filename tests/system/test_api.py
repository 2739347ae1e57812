"""One server's HTTP interface and traces, as the `openai` client and a collector see them."""

import copy
import json
import os
import re
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.strategies import one_of

from serving.api.exchange import SAMPLING
from serving.api.fields import RequestFields
from serving.api.limits import MAX_REQUEST_SEQUENCES
from serving.attention.options import AttentionFields
from tests.support.collector import Collector
from tests.support.harness import HEADWATCH, SMOL, serving, wait_until
from tests.support.load import send_unread
from tests.support.stored import assert_a_kill_loses_no_report

POLICY = """
rules:
  - {name: never, signal: svd.ratio, above: 1000000, action: block}
  - {name: long, signal: svd.trend, layer: 7, head: 0, above: -1000, action: flag}
"""  # a trend exists from the third window after step 1, so only a long output is flagged
FLAGS = [
    *("--dtype=float32", "--layers=7,-1", "--policy=policy.yaml", "--served-model-name=smol"),
    *("--max_model_len", "1024", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
EXAMPLES = int(os.environ.get("SCHEMA_EXAMPLES", 30))
SAMPLER_FIELDS = {
    *("logit_bias", "stop_token_ids", "allowed_token_ids", "bad_words", "min_p", "min_tokens"),
    *("logprobs", "prompt_logprobs", "priority", "repetition_penalty", "stop", "ignore_eos"),
}
JSON = {"content-type": "application/json"}
BIASES = dict.fromkeys(range(1025), 1)
STOPS = {"stop_token_ids": [*range(100, 228)], "min_tokens": 1}
MONITOR = {"return_monitor": True}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("api")
    (folder / "policy.yaml").write_text(POLICY)
    for name in ("serving", "pipelines", "analyzers"):  # a user's own, in the working folder
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    env = {"GLASSBOX_SVD_INTERVAL": "4", "HEADWATCH_HEADS": "0,4", **collector.environment("http")}
    env["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"  # for background responses
    with serving(SMOL, FLAGS, folder, env) as server:
        yield server


def chat(server, **options):
    options = {"max_tokens": 6, "temperature": 0, "extra_body": MONITOR, **options}
    return server.openai.chat.completions.create(model="smol", messages=QUESTION, **options)


def assert_whole(report, prompt_tokens, output_tokens):
    assert (report["status"], report["model"]) == ("checked", "smol")
    last = report["windows"][-1]
    assert (last["step"], last["length"]) == (output_tokens, prompt_tokens + output_tokens - 1)
    assert [(h["layer"], h["head"]) for h in last["heads"]] == [(7, 0), (7, 4), (29, 0), (29, 4)]


def test_chat_with_logprobs(server):
    response = chat(server, logprobs=True, top_logprobs=2, max_tokens=7)
    (choice,) = response.choices
    assert choice.message.content == "The capital of France is Paris."
    assert [len(token.top_logprobs) for token in choice.logprobs.content] == [2] * 7
    assert_whole(choice.monitor, response.usage.prompt_tokens, 7)
    assert choice.monitor["action"] == "allow"
    assert server.reports(response.id) == [choice.monitor]


def test_a_request_is_watched_without_asking(server):
    response = chat(server, extra_body=None)
    assert "monitor" not in response.choices[0].to_dict()
    assert_whole(server.reports(response.id)[0], response.usage.prompt_tokens, 6)


def test_a_stream_has_each_report_on_its_last_chunk(server):
    options = {"n": 2, "temperature": 1, "seed": 3, "stream_options": {"include_usage": True}}
    *chunks, last = chat(server, stream=True, **options)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert all(("monitor" in c.to_dict()) == bool(c.finish_reason) for c in choices)
    reports = [c.monitor for c in sorted(choices, key=lambda c: c.index) if c.finish_reason]
    assert [report["choice"] for report in reports] == [0, 1]
    assert sum(r["windows"][-1]["step"] for r in reports) == last.usage.completion_tokens
    assert server.reports(last.id) == reports


def test_streamed_and_unstreamed_give_the_same(server):
    options = {"model": "smol", "prompt": "One, two,", "max_tokens": 9, "temperature": 0}
    options |= {"logprobs": 1, "extra_body": MONITOR}
    (whole,) = server.openai.completions.create(**options).choices
    parts = [chunk.choices[0] for chunk in server.openai.completions.create(stream=True, **options)]
    assert "".join(part.text for part in parts) == whole.text
    assert [token for part in parts for token in part.logprobs.tokens] == whole.logprobs.tokens
    assert parts[-1].monitor["windows"] == whole.monitor["windows"]


@pytest.mark.parametrize("stream", [False, True])
def test_responses(server, stream):
    response = server.openai.responses.create(
        model="smol", input="Say hello.", max_output_tokens=6, stream=stream, extra_body=MONITOR
    )
    response = list(response)[-1].response if stream else response
    assert response.output_text
    assert_whole(response.monitor, response.usage.input_tokens, response.usage.output_tokens)
    assert server.reports(response.id) == [response.monitor]


@pytest.mark.parametrize("route", ["/v1/messages", "/invocations", "/v1/chat/completions/batch"])
def test_other_generating_routes_are_watched(server, route):
    messages = [QUESTION, QUESTION] if route.endswith("batch") else QUESTION
    body = {"model": "smol", "messages": messages, "max_tokens": 3, **MONITOR}
    answer = server.http.post(route, json=body).raise_for_status().json()
    reports = [choice["monitor"] for choice in answer.get("choices", [answer])]
    assert [report["status"] for report in reports] == ["checked"] * len(messages)
    assert server.reports(answer["id"]) == reports


def test_tools_and_structured_output(server):
    # vLLM holds the arguments to their schema only for a strict tool, and this model needs that.
    tool = {"type": "function", "function": {"name": "visit", "parameters": SCHEMA, "strict": True}}
    named = {"type": "function", "function": {"name": "visit"}}
    (called,) = chat(server, tools=[tool], tool_choice=named, max_tokens=60).choices
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
    (structured,) = chat(server, response_format=form, max_tokens=60).choices
    for text in (called.message.tool_calls[0].function.arguments, structured.message.content):
        assert json.loads(text)["city"] in ("Paris", "Rome")
    assert called.monitor["status"] == structured.monitor["status"] == "checked"


@pytest.mark.parametrize(
    "option",
    [
        {"frequency_penalty": 2, "presence_penalty": 2, "repetition_penalty": 2},
        {"bad_words": [" a", " b"]},
        {"allowed_token_ids": [1000]},
        {"temperature": 2, "top_k": 50, "top_p": 0.999, "min_p": 1e-9, "seed": 1},
    ],
)
def test_sampling_options_take_effect(server, option):
    prompt = "a b a b a b a b a b"
    assert server.complete(prompt, 8)["choices"][0]["text"] == " a b" * 4
    (choice,) = server.complete(prompt, 8, **option)["choices"]
    assert choice["text"] != " a b" * 4
    assert_whole(choice["monitor"], 10, len(choice["token_ids"]))


def test_echo_with_prompt_logprobs(server):
    options = {"echo": True, "logprobs": 1, "return_token_ids": False}  # or vLLM echoes nothing
    (choice,) = server.complete("One two three", 2, **options)["choices"]
    assert [value is None for value in choice["logprobs"]["token_logprobs"]] == [True] + [False] * 4
    assert_whole(choice["monitor"], 3, 2)


def test_a_rule_fires_and_is_listed_counted_and_logged(server):
    before = server.metric("headwatch_rule_fired_total", rule="long")
    response = server.complete("A secret word is zanzibar and", 13, ignore_eos=True)
    report = response["choices"][0]["monitor"]
    assert (report["action"], report["enforced"]) == ("flag", False)
    assert [(f["rule"], f["step"]) for f in report["fired"]] == [("long", 12), ("long", 13)]
    server.complete("Clean", 2)
    listed = server.http.get("/monitor/requests", params={"action": "flag", "limit": 1}).json()
    summary = {key: value for key, value in report.items() if not key.startswith("windows")}
    assert listed["reports"] == [summary]
    assert server.metric("headwatch_rule_fired_total", rule="long") == before + 2
    lines = wait_until(
        lambda: [s for s in server.log.read_text().split("\n") if response["id"] in s]
    )
    assert [json.loads(line) for line in lines] == [summary]
    assert "zanzibar" not in server.log.read_text()


def test_a_repeated_id_overwrites_nothing(server):
    headers = {"X-Request-Id": "same/id"}
    with ThreadPoolExecutor() as threads:
        both = list(threads.map(lambda n: server.complete([30] * n, 5, headers), (3, 11)))
    newest = server.complete([30] * 7, 5, headers)
    for response, length in zip([*both, newest], (3, 11, 7), strict=True):
        assert response["id"] == "cmpl-same/id"
        assert_whole(response["choices"][0]["monitor"], length, 5)
    assert server.reports("cmpl-same/id") == [newest["choices"][0]["monitor"]]
    listed = server.http.get("/monitor/requests").json()["reports"]
    assert [report["id"] for report in listed[:3]] == ["cmpl-same/id"] * 3


def test_a_client_cannot_set_the_tag(server):
    response = server.complete("Hello", 2, vllm_xargs={"headwatch": ""})
    assert_whole(response["choices"][0]["monitor"], 1, 2)


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/v1/completions", {"prompt": "a", "use_beam_search": True}, 400, "beam search"),
        ("/v1/completions", {"prompt": "a", "return_monitor": "maybe"}, 400, "return_monitor"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 5000, **MONITOR}, 400, "max_tokens"),
        ("/v1/completions", {"prompt": "a", "temperature": -1}, 400, "temperature"),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "other"),
        ("/v1/completions", {"prompt": [10**6], **MONITOR}, 400, "vocabulary"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"999999": 1}}, 400, "logit_bias"),
        ("/v1/completions", b"{", 400, "JSON"),
        pytest.param("/v1/completions", b"[" * 10**5, 400, "nested", id="nested"),
        ("/v1/chat/completions", {"messages": "a"}, 400, "messages"),
        ("/generative_scoring", {}, 400, "cannot watch"),
        ("/v1/completions", {"prompt": "a", "untrusted_span": []}, 400, "mean untrusted_spans"),
        ("/v1/responses", {"input": "a", "request_id": "\ud800"}, 400, "request_id has"),
        ("/v1/responses", {"input": "a", "request_id": "a" * 2**24}, 400, "request_id may"),
        ("/v1/completions", {"prompt": "a", "stop": "\ud800"}, 400, "stop has"),
        ("/v1/completions", {"prompt": "a", "session_id": "\ud800"}, 400, "session_id has"),
        ("/v1/completions", {"prompt": "a", "top_k": 10**20}, 400, "top_k"),
        ("/v1/completions", {"prompt": "a", "stream_interval": 10**20}, 400, "stream_interval"),
        ("/v1/completions", {"prompt": "a", "allowed_token_ids": [5] * 1025}, 400, "1024 entries"),
        ("/v1/completions", {"prompt": "a", "logit_bias": BIASES}, 400, "1024 entries"),
        ("/v1/completions", {"prompt": "a", **STOPS}, 400, "112 entries"),
        ("/v1/chat/completions", {"messages": [{"role": 1}] * 10_000}, 400, "8,192 items"),
        # Only the first is named. All of them would take the event loop most of a minute.
        ("/v1/chat/completions", {"messages": [{"role": 1}] * 8000}, 400, "15 validation errors"),
        ("/invocations", {"messages": [{"role": 1}] * 8000}, 400, "15 validation errors"),
    ],
)
def test_a_refused_request_leaves_nothing(server, route, body, status, cause):
    server.wait_until_idle()
    before = server.http.get("/monitor/requests").json()
    content = body if isinstance(body, bytes) else json.dumps(body)
    response = server.http.post(
        route, content=content, headers={"content-type": "application/json"}
    )
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    server.wait_until_idle()
    assert server.http.get("/monitor/requests").json() == before


def test_numbers_at_the_ends_of_their_types_do_not_stop_the_engine(server):
    for name in ("temperature", "repetition_penalty"):
        body = {"prompt": "Hi", name: 1e300}
        assert server.http.post("/v1/completions", json=body).status_code == 400
    choices = server.complete("Hi", 2, n=2, seed=2**63 - 1, temperature=1)["choices"]
    assert [choice["monitor"]["status"] for choice in choices] == ["checked"] * 2


@pytest.mark.parametrize("name", ["X-Request-Id", "X-Session-Id"])
@pytest.mark.parametrize(("value", "cause"), [(b"\xff\xfe", "not UTF-8"), (b"a" * 1025, "1,024")])
def test_a_header_that_cannot_be_an_id(server, name, value, cause):
    response = server.http.post("/v1/completions", json={"prompt": "a"}, headers={name: value})
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_a_stream_of_responses_names_what_the_engine_refuses(server):
    extra = {"stop_token_ids": [10**6]}
    with pytest.raises(openai.APIError, match="out-of-vocab"):
        list(server.openai.responses.create(model="smol", input="a", stream=True, extra_body=extra))


def test_other_routes(server):
    assert server.http.get("/health").status_code == 200
    assert [model.id for model in server.openai.models.list()] == ["smol"]
    assert server.http.post("/tokenize", json={"prompt": "a b"}).json()["count"] == 2
    assert server.http.get("/nothing").status_code == 404
    assert server.http.get("/monitor/requests/unknown").status_code == 404
    for query in ("action=shrug", "acton=flag", "action=flag&action=block"):
        assert server.http.get(f"/monitor/requests?{query}").status_code == 400
    assert "did you mean status" in server.http.get("/monitor/requests?Status=checked").text


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_everything(server, collector, stream):
    name = f"gone-{stream}"
    with send_unread(server.port, name, max_tokens=1000, stream=stream, n=2):
        wait_until(lambda: server.metric("headwatch_analyzer_sequences") == 2)
        running = server.http.get(f"/monitor/requests/cmpl-{name}").json()["reports"]
        assert [report["status"] for report in running] == ["running"] * 2
    reports = server.reports(f"cmpl-{name}")
    assert [(r["status"], r["reason"]) for r in reports] == [("unchecked", "cancelled")] * 2
    generated = server.metric("vllm:generation_tokens_total")
    server.wait_until_idle()
    assert server.metric("vllm:generation_tokens_total") < generated + 100
    root = collector.root(reports[0]["trace_id"])
    assert root.attributes["headwatch.status"] == "unchecked"
    assert root.attributes["headwatch.reason"] == "cancelled"


def test_a_client_that_does_not_read_delays_nobody(server):
    with send_unread(server.port, "slow", max_tokens=30, stream=True, logprobs=20):
        assert server.complete("Hello", 3)["choices"][0]["monitor"]["status"] == "checked"
        assert_whole(server.reports("cmpl-slow")[0], 1, 30)


def test_one_trace_a_request_under_the_callers_span(server, collector):
    trace, parent = uuid.uuid4().hex, uuid.uuid4().hex[:16]
    headers = {"traceparent": f"00-{trace}-{parent}-01"}
    response = server.complete("A secret word is zanzibar", 6, headers, n=2, temperature=1, seed=1)
    reports = [choice["monitor"] for choice in response["choices"]]
    assert {report["trace_id"] for report in reports} == {trace}
    windows = [window for report in reports for window in report["windows"]]
    wait_until(lambda: len(collector.trace(trace)) >= 1 + 2 * len(windows))

    root, spans = collector.root(trace), collector.trace(trace)
    assert root.parent == parent
    expected = {
        "gen_ai.request.model": "smol",
        "gen_ai.response.id": response["id"],
        "gen_ai.usage.input_tokens": response["usage"]["prompt_tokens"],
        "gen_ai.usage.output_tokens": response["usage"]["completion_tokens"],
        "headwatch.status": "checked",
        "headwatch.action": "allow",
    }
    assert expected.items() <= root.attributes.items()
    children = [span for span in spans if span is not root]
    assert {span.parent for span in children} == {root.id}
    names = sorted(span.name for span in children)
    assert names == sorted(["headwatch.analyze", "headwatch.policy"] * len(windows))
    traced = [s.attributes["headwatch.svd.sigma1"] for s in children if "analyze" in s.name]
    assert sorted(traced) == sorted(window["signals"]["svd.sigma1"] for window in windows)
    assert "zanzibar" not in repr(spans)


def test_requests_without_a_parent_get_a_trace_each(server, collector):
    traces = [server.complete("Hi", 1)["choices"][0]["monitor"]["trace_id"] for _ in range(2)]
    assert traces[0] != traces[1]
    assert [collector.root(trace).parent for trace in traces] == ["", ""]


def test_a_refused_request_ends_its_span(server, collector):
    trace = uuid.uuid4().hex
    with pytest.raises(openai.BadRequestError):
        chat(server, max_tokens=5000, extra_headers={"traceparent": f"00-{trace}-{'1' * 16}-01"})
    root = collector.root(trace)
    assert root.attributes["http.response.status_code"] == 400
    assert "error.type" not in root.attributes, "a caller's mistake is no error of the server's"


def test_the_span_of_a_background_response_waits_for_its_verdict(server, collector):
    queued = server.openai.responses.create(
        model="smol", input="Count to ten.", max_output_tokens=6, temperature=0, background=True
    )
    assert queued.status == "queued"
    (report,) = server.reports(queued.id)
    assert report["status"] == "checked"
    attributes = collector.root(report["trace_id"]).attributes
    assert attributes["headwatch.status"] == "checked"
    assert attributes["gen_ai.usage.output_tokens"] == 6


def test_metrics(server):
    before = server.metric("headwatch_sequences_total", status="checked", action="allow")
    shipped = server.metric("headwatch_shipped_bytes_total")
    server.complete([[5, 6, 7], [8]], 5, ignore_eos=True)
    assert (
        server.metric("headwatch_sequences_total", status="checked", action="allow") == before + 2
    )
    # Each row once: 2 layers of 2 query heads and their 2 key heads, 64 numbers of 4 bytes.
    assert server.metric("headwatch_shipped_bytes_total") - shipped == (7 + 5) * 2 * 4 * 64 * 4
    for name in ("verdict_lag_seconds", "signal_svd_ratio", "signal_lsh_mass"):
        assert server.metric(f"headwatch_{name}_count") > 0
    assert server.metric("vllm:prompt_tokens_total") > 0
    wait_until(lambda: server.samples("ray_serve_deployment_request_counter_total"))


def test_run_against_a_running_server(server):
    command = [HEADWATCH, "run", "--url", f"{server.url}/v1", "--chat", "--max-tokens", "7"]
    result = subprocess.run([*command, "--prompt", QUESTION[0]["content"]], capture_output=True)
    lines = result.stdout.decode().splitlines()
    assert lines[0] == "The capital of France is Paris."
    assert sum(line.startswith("[SVD] ") for line in lines) == 3 * 4
    assert lines[-1] == "Verdict: allow (checked)"


@pytest.fixture(scope="module")
def schema(server):
    return server.http.get("/openapi.json").json()


def generated(schema, method, path, count, test):
    """Runs `test` on seeded requests: those that the schema allows, and those it forbids."""
    modes = schemathesis.GenerationMode
    plain = copy.deepcopy(schema)
    if method == "POST":  # schemathesis cannot always negate a reference
        body = plain["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        body["properties"] = {n: f for n, f in body["properties"].items() if "$ref" not in str(f)}
    cases = one_of(
        schemathesis.openapi.from_dict(each)[path][method].as_strategy(generation_mode=mode)
        for each, mode in ((schema, modes.POSITIVE), (plain, modes.NEGATIVE))
    )
    quiet = {"suppress_health_check": list(HealthCheck), "deadline": None, "database": None}
    options = settings(max_examples=count, phases=[Phase.generate], **quiet)
    seed(0)(options(given(cases)(test)))()


def narrowed(schema, path, names):
    """The schema with only these fields in the route's body. Without media, nothing is fetched."""
    schema = copy.deepcopy(schema)
    content = schema["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    fields = schema["components"]["schemas"][content["schema"]["$ref"].split("/")[-1]]["properties"]
    assert "return_monitor" in fields
    chosen = {name: field for name, field in fields.items() if name in names}
    content["schema"] = {"type": "object", "properties": chosen, "additionalProperties": False}
    return schema


@pytest.mark.parametrize("path", ["/monitor/requests", "/monitor/requests/{response_id}"])
def test_queries_made_from_the_schema_cause_no_server_error(server, schema, path):
    statuses = []
    generated(
        schema, "GET", path, 40, lambda case: statuses.append(case.call(server.url).status_code)
    )
    assert len(statuses) >= 40
    assert set(statuses) <= {200, 400, 404}


@pytest.mark.parametrize(
    ("path", "base"),
    [
        ("/v1/completions", {"prompt": "Hello there", "max_tokens": 2}),
        ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 1}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 1}),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 1}),
    ],
)
def test_bodies_made_from_the_schema_cause_no_server_error(server, schema, path, base):
    """Our own fields, and those of vLLM's that we read or that change what is generated."""
    names = {*RequestFields.model_fields, *SAMPLING, "top_k", "stream", "vllm_xargs", "request_id"}
    names -= {"messages", "max_tokens", "chat_template", "structured_outputs"}
    statuses = []

    def send(case):
        body = case.body
        if isinstance(body, dict):
            body = {"model": "smol", **base, **body}
            if isinstance(body.get("n"), int) and 4 < body["n"] <= MAX_REQUEST_SEQUENCES:
                body["n"] = 4  # valid, and slow
        response = server.http.post(path, content=json.dumps(body, default=repr), headers=JSON)
        assert response.status_code < 500, response.text
        assert not re.search(r'"code": ?5\d\d', response.text)  # within a stream
        statuses.append(response.status_code)

    ours = {"return_monitor", "untrusted_spans", *AttentionFields.model_fields}
    for chosen in (ours, names, SAMPLER_FIELDS):
        generated(narrowed(schema, path, chosen), "POST", path, EXAMPLES, send)
    assert {200, 400} <= set(statuses)
    assert server.complete("Hi", 1)["choices"][0]["monitor"]["status"] == "checked"
    assert "The engine has" not in server.log.read_text()


def test_the_default_store_outlives_the_policy_actor_and_the_server(server):
    """It ends the server, so it comes last."""

    def found():
        return server.http.get("/monitor/requests?user=ada%40example.com").json().get("reports")

    server.wait_until_idle()
    (url,) = re.findall(r"Store +(sqlite:///.*)", server.log.read_text())
    answer = server.complete("Hi", 16, user="ada@example.com")
    time.sleep(2)
    server.actors("Policy")[0].kill()
    (listed,) = wait_until(found)
    (report,), live = server.reports(answer["id"]), answer["choices"][0]["monitor"]
    assert report["user"] == listed["user"] != live["user"]
    for name in ("action", "fired", "ranges", "windows"):
        assert report[name] == live[name] not in ([], {})
    wait_until(lambda: server.http.get("/health").is_success)
    assert_a_kill_loses_no_report(server, url, "Hi")
