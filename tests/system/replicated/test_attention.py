"""Attention tokens, biases and the sidecar over HTTP, on two replicas, against transformers."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
import torch
import zmq

from tests.support.entries_oracle import assert_entries_match
from tests.support.harness import slowed, wait_until
from tests.support.oracle import assert_report_matches
from tests.system.replicated.conftest import END, INTERVAL, LAYERS, THINK, wait_until_whole

ASK = {"return_attention_tokens": True, "ignore_eos": True}
FINGERPRINTS = ASK | {"attention_fingerprint_mode": True}
FEEDBACK = "headwatch_sidecar_feedback_total"
draw = random.Random(0)


def words(length):
    return draw.choices(range(10, 500), k=length)


class Sidecar:
    """Written from SGLang's protocol: it binds both sockets."""

    def __init__(self, server):
        self.context = zmq.Context()
        self.fingerprints, self.feedback = map(self.context.socket, (zmq.PULL, zmq.PUSH))
        self.fingerprints.rcvtimeo = self.feedback.sndtimeo = 60_000
        self.fingerprints.bind(f"tcp://127.0.0.1:{server.sidecar_port}")
        self.feedback.bind(f"tcp://127.0.0.1:{server.sidecar_port + 1}")

    def receive(self, request_id):
        while (message := self.fingerprints.recv_json())["request_id"] != request_id:
            pass
        return message

    def close(self):
        self.context.destroy(linger=0)


@pytest.fixture(scope="module")
def server(pair):
    yield pair
    pair.wait_until_idle()
    assert "Traceback" not in pair.log.read_text()


@pytest.fixture
def sidecar(server):
    with closing(Sidecar(server)) as sidecar:
        yield sidecar


def check(oracle, choice, layers=LAYERS, **options):
    tokens = choice["prompt_token_ids"], choice["token_ids"]
    steps = [entry.get("step") or entry["decode_step"] for entry in choice["attention_tokens"]]
    assert steps == list(range(1, len(choice["token_ids"])))
    assert_entries_match(oracle, choice["attention_tokens"], *tokens, layers=layers, **options)


def stream(server, path, **body):
    lines = server.http.post(path, json=body | {"stream": True}).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]


# Attention tokens


@pytest.mark.parametrize("prompt", [1, 6, 300])
@pytest.mark.parametrize("fields", [ASK, FINGERPRINTS], ids=["raw", "fingerprint"])
def test_every_field_of_every_step(server, oracle, prompt, fields):
    (choice,) = server.complete(words(prompt), 14, **fields)["choices"]
    check(oracle, choice)
    assert choice["attention_tokens"][0]["mode"] == ("raw" if fields is ASK else "fingerprint")


def test_requests_in_one_batch_keep_their_own_k_layers_and_heads(server, oracle):
    cases = [
        ({"top_k_attention": 1, "attention_capture_layer_id": -1}, {"k": 1, "layers": [3]}),
        ({"top_k_attention": 30, "attention_capture_head_ids": [3, 0]}, {"k": 30, "heads": [0, 3]}),
        (
            {"attention_capture_layer_ids": [2, 1], "attention_capture_layer_id": 3},
            {"layers": [1, 2]},
        ),
        (
            {"top_k_attention": 3, "attention_capture_layer_ids": [3, 2], **FINGERPRINTS},
            {"k": 3, "layers": [2, 3]},
        ),
    ]
    steps = server.metric("vllm:iteration_tokens_total_count")
    with ThreadPoolExecutor(4) as threads:
        answers = [*threads.map(lambda c: server.complete(words(20), 60, **ASK | c[0]), cases)]
    assert server.metric("vllm:iteration_tokens_total_count") - steps < 4 * 60, "no step was shared"
    for answer, (_, options) in zip(answers, cases, strict=True):
        check(oracle, answer["choices"][0], **options)


def test_where_entries_go_in_whole_responses(server):
    messages = [{"role": "user", "content": "w10 w20 w30"}]
    chat = server.openai.chat.completions.create
    options = {
        "model": server.model,
        "messages": messages,
        "max_tokens": 5,
        "logit_bias": {7: -100},
    }
    asked = chat(**options, n=2, extra_body=ASK)
    assert [len(choice.attention_tokens) for choice in asked.choices] == [4, 4]
    (plain,) = chat(**options).choices
    assert "attention_tokens" not in plain.model_extra
    assert server.complete(words(3), 5)["choices"][0]["attention_tokens"] is None
    assert server.complete(words(3), 1, **ASK)["choices"][0]["attention_tokens"] == []


@pytest.mark.parametrize("chat", [False, True])
def test_a_stream_has_one_extra_chunk_a_choice(server, chat):
    path = "/v1/chat/completions" if chat else "/v1/completions"
    body = {"messages": [{"role": "user", "content": "w10 w20"}]} if chat else {"prompt": "w10 w20"}
    body |= ASK | {"temperature": 1, "seed": 3, "n": 2, "max_tokens": 7, "logit_bias": {"7": -100}}
    whole = server.http.post(path, json=body).json()["choices"]
    options = {"stream_options": {"include_usage": True}, "return_monitor": True}
    *chunks, usage = stream(server, path, **body, **options)
    assert usage["usage"]["completion_tokens"] == 14
    assert sum("attention_tokens" in str(chunk) for chunk in chunks) == 2
    for index in range(2):
        *_, last, extra = (c for chunk in chunks for c in chunk["choices"] if c["index"] == index)
        assert (last["finish_reason"], extra["finish_reason"]) == ("length", None)
        assert extra.get("text", "") == ""
        entries = extra["delta"]["attention_tokens"] if chat else extra["attention_tokens"]
        assert [entry["token_positions"] for entry in entries] == [
            entry["token_positions"] for entry in whole[index]["attention_tokens"]
        ]
    assert "attention_tokens" not in str(stream(server, path, **body | {"max_tokens": 1}))


@pytest.mark.parametrize(
    ("prompt", "allowed", "phases"),
    [
        ([10, THINK], [20], {"think"}),
        ([THINK, 10, END], [20], {"output"}),
        ([10, 11], [THINK, 20], {"think"}),  # the first output token, as the test checks
        ([10, 11], [THINK, END, 20, 21], {"think", "output"}),
    ],
)
def test_think_phase(server, prompt, allowed, phases):
    first_is_tag = allowed == [THINK, 20]
    for seed in range(50):
        sampling = {"allowed_token_ids": allowed, "temperature": 2, "seed": seed}
        (choice,) = server.complete(prompt, 16, **ASK, **sampling)["choices"]
        output = choice["token_ids"]
        if (output[:2] == [THINK, 20]) if first_is_tag else (output[0] != THINK):
            break
    assert (output[0] == THINK) == first_is_tag
    for entry in choice["attention_tokens"]:
        tags = [t for t in prompt + output[: entry["decode_step"] + 1] if t in (THINK, END)]
        assert entry["think_phase"] == ("think" if tags[-1:] == [THINK] else "output")
    assert {entry["think_phase"] for entry in choice["attention_tokens"]} == phases


def test_a_client_that_leaves_is_no_error(server):
    body = {"prompt": words(3), "max_tokens": 500, "temperature": 0, **ASK}
    with slowed(*server.engines()), pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/completions", json=body, timeout=1)
    server.wait_until_idle()
    assert "Traceback" not in server.log.read_text()


def test_tokenize_gives_texts(server):
    body = {"prompt": "w10 <think> w10"}
    assert "texts" not in server.http.post("/tokenize", json=body).json()
    answer = server.http.post("/tokenize", json=body | {"return_texts": True}).json()
    assert (answer["tokens"], answer["texts"]) == ([10, THINK, 10], ["w10", "<think>", "w10"])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("top_k_attention", k) for k in (0, -1, 1025, 2.5, "many", True)),
        *(("attention_capture_layer_ids", ids) for ids in ([0], [1, 4], [-5], "1", [None])),
        ("attention_capture_layer_id", 0),
        *(("attention_capture_head_ids", ids) for ids in ([4], [0, -1])),
        *(("attention_biases", {"1": {at: 1}}) for at in ("-1", "4096", "first", "1.5")),
        *(("attention_biases", {layer: {"0": 1}}) for layer in ("4", "-5", "last")),
        *(("attention_biases", {"1": {"0": value}}) for value in ("NaN", 1e10, None, True)),
        ("attention_biases", [1]),
        ("attention_sketch_mode", True),
        ("attention_mask_prefix", 3),
        ("return_logit_lens", True),
    ],
)
def test_a_bad_field_is_named(server, name, value):
    response = server.http.post("/v1/completions", json={"prompt": "w10", **ASK, name: value})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, name)
    assert name in error["message"]


def test_other_routes_refuse_the_fields(server):
    response = server.http.post("/v1/responses", json={"input": "w10", **ASK})
    assert (response.status_code, response.json()["error"]["param"]) == (
        400,
        "return_attention_tokens",
    )


# Biases


def flat(biases, first_row):
    return [(n, at, value, first_row) for n in biases for at, value in biases[n].items()]


def error_of(oracle, choice, biases):
    """The largest between its logprobs and those of transformers, which must choose its tokens."""
    with oracle.biased(biases):
        expected = oracle.logprobs(choice["prompt_token_ids"], choice["token_ids"])
    found = torch.tensor(choice["logprobs"]["token_logprobs"])
    chosen = expected[range(len(found)), choice["token_ids"]]
    return max((found - chosen).abs().max(), (found - expected.amax(-1)).abs().max())


@pytest.mark.parametrize("value", [-100, -3, 0.5, 8, 100])
def test_biased_output_equals_that_of_transformers(server, oracle, value):
    prompt = words(30)
    # Layer 0 is not watched, and position 35 is yet to come.
    biases = {0: {3: value, 35: value, 400: 1}, 2: {29: value, 0: -value / 2}}
    fields = {"attention_biases": biases, "logprobs": 0, **ASK}
    (choice,) = server.complete(prompt, 20, **fields)["choices"]
    assert error_of(oracle, choice, flat(biases, 30)) < 1e-3
    assert error_of(oracle, choice, []) > 1e-2
    with oracle.biased(flat(biases, 30)):
        check(oracle, choice)
        tokens = prompt, choice["token_ids"]
        assert_report_matches(oracle, choice["monitor"], *tokens, interval=INTERVAL, layers=LAYERS)


def test_a_biased_sequence_is_preempted_beside_unbiased_ones(server, oracle):
    biases, before = {1: {5: 9.0}, 3: {0: 6.0}}, server.metric("vllm:num_preemptions_total")
    fields = {"logprobs": 0, "ignore_eos": True}
    with ThreadPoolExecutor(5) as threads:
        plain = [threads.submit(server.complete, words(9), 220, **fields) for _ in range(4)]
        prompts = [words(900) for _ in range(6)]  # one request, so that one replica has all
        biased = server.complete(prompts, 200, attention_biases=biases, **fields)
    assert server.metric("vllm:num_preemptions_total") > before
    assert all(error_of(oracle, c, flat(biases, 900)) < 1e-3 for c in biased["choices"])
    assert all(error_of(oracle, each.result()["choices"][0], []) < 1e-3 for each in plain)


def assert_not_cached(server, oracle, choice):
    """A prompt that repeats its output gets none of its blocks, on either replica."""
    repeated = choice["prompt_token_ids"] + choice["token_ids"]
    cached = []
    while cached.count(0) < 2:
        answer = server.complete(repeated, 3, logprobs=0)
        assert error_of(oracle, answer["choices"][0], []) < 1e-3
        cached.append(answer["usage"]["prompt_tokens_details"]["cached_tokens"])
        assert len(cached) < 40


def test_a_biased_output_stays_out_of_the_prefix_cache(server, oracle):
    fields = {"attention_biases": {0: {1: 50}}, "ignore_eos": True}
    assert_not_cached(server, oracle, server.complete(words(5), 40, **fields)["choices"][0])


# The sidecar


def test_the_sidecar_gets_every_fingerprint_also_after_a_restart(server):
    for _ in range(2):
        with closing(Sidecar(server)) as sidecar:
            answer = server.complete(words(5), 20, **FINGERPRINTS)
            for entry in answer["choices"][0]["attention_tokens"]:
                message = sidecar.receive(answer["id"])
                assert message["vector"] == entry["fingerprint"]
                assert (message["manifold"], message["step"]) == (entry["manifold"], entry["step"])


def steer(server, sidecar, *messages, **fields):
    """Sends them on a running request's first fingerprint."""
    name, before = f"steered-{time.monotonic_ns()}", server.metric(FEEDBACK)
    with ThreadPoolExecutor(1) as threads, slowed(*server.engines()):
        options = {"headers": {"X-Request-Id": name}, "logprobs": 0, **FINGERPRINTS, **fields}
        answer = threads.submit(server.complete, words(8), 500, **options)
        sidecar.receive(request_id := f"cmpl-{name}")
        for message in messages:
            sidecar.feedback.send_json({"request_id": request_id, **message})
        wait_until(lambda: server.metric(FEEDBACK) >= before + len(messages))
    return answer.result()["choices"][0]


def biases_in_force(oracle, choice, fed, given=()):
    """Feedback applies from the first row whose logprob differs, or by chance the one before."""
    with oracle.biased(given):
        expected = oracle.logprobs(choice["prompt_token_ids"], choice["token_ids"])
    chosen = expected[range(len(expected)), choice["token_ids"]]
    differs = (chosen - torch.tensor(choice["logprobs"]["token_logprobs"])).abs() > 1e-3
    row = len(choice["prompt_token_ids"]) - 1 + int(differs.nonzero()[0])
    either = ([*given, *flat(fed, first)] for first in (row, row - 1))
    return min(either, key=lambda biases: error_of(oracle, choice, biases))


@pytest.mark.parametrize("nested", [False, True])
def test_feedback_changes_the_later_steps_on_either_replica(server, oracle, sidecar, nested):
    biases = {0: {2: 40.0}}
    control = {"next_capture_layer_ids": [2, 99], "attention_biases": biases}
    message = {"next_capture_layers": [2, 99], "suggested_biases": biases, "hub_tokens": [0]}
    message = {"schema_version": 1, "control": control} if nested else message

    def generated():
        return {
            s.labels["replica"]: s.value for s in server.samples("vllm:generation_tokens_total")
        }

    before, ignored = (
        generated(),
        server.metric(FEEDBACK, outcome="ignored"),
    )
    for _ in range(30):
        choice = steer(server, sidecar, message)
        later = biases_in_force(oracle, choice, biases)
        assert error_of(oracle, choice, later) < 1e-3
        tokens, entries = (
            (choice["prompt_token_ids"], choice["token_ids"]),
            choice["attention_tokens"],
        )
        with oracle.biased(later):
            assert_entries_match(oracle, entries[:3], *tokens, layers=LAYERS)
            assert_entries_match(oracle, entries[-3:], *tokens, layers=[2])
        if all(count > before[replica] for replica, count in generated().items()):
            break
    else:
        pytest.fail("one replica got every request")
    assert server.metric(FEEDBACK, outcome="ignored") > ignored  # layer 99
    assert_not_cached(server, oracle, choice | {"token_ids": choice["token_ids"][:480]})


def test_feedback_overwrites_a_bias_and_sets_the_stride_and_the_mode(server, oracle, sidecar):
    control = {"attention_stride": 7, "fingerprint_mode": False, "attention_biases": {1: {2: -9}}}
    stale = {"seq": 5, "suggested_biases": {0: {0: 100}}}
    given = {1: {2: 9.0, 4: 3.0}}
    messages = {"schema_version": 1, "seq": 5, "control": control}, stale
    choice = steer(server, sidecar, *messages, attention_biases=given)
    biases = biases_in_force(oracle, choice, control["attention_biases"], flat(given, 8))
    assert error_of(oracle, choice, biases) < 1e-3
    raw = [entry for entry in choice["attention_tokens"] if entry["mode"] == "raw"]
    assert [entry["decode_step"] for entry in raw[-2:]] == [490, 497]
    with oracle.biased(biases):
        tokens = choice["prompt_token_ids"], choice["token_ids"]
        assert_entries_match(oracle, raw, *tokens, layers=LAYERS)
    assert server.metric(FEEDBACK, outcome="stale") == 1


def test_bad_feedback_is_counted_and_changes_nothing(server, sidecar):
    def count(outcome):
        return server.metric(FEEDBACK, outcome=outcome)

    before = count("malformed"), count("unknown_request")
    bad = [b"\xff", b"[]", b"{}", b"[" * 100_000, b" " * 5 * 2**20 + b'{"request_id": "a"}']
    bad += [b'{"request_id": "a", "schema_version": 2}', b'{"request_id": "a", "seq": "x"}']
    for message in [*bad, b'{"request_id": "nobody"}']:
        sidecar.feedback.send(message)
    wait_until(lambda: count("unknown_request") == before[1] + 1)
    assert count("malformed") == before[0] + len(bad)


def test_a_replayed_sequence_keeps_its_biases_and_has_each_entry_once(server, oracle, sidecar):
    biases, prompts = {0: {1: 7.0}}, [words(6), words(6)]  # one for each analyzer
    with ThreadPoolExecutor(1) as threads, slowed(*server.engines()):
        fields = {"attention_biases": biases, "headers": {"X-Request-Id": "replayed"}}
        answer = threads.submit(server.complete, prompts, 250, **FINGERPRINTS, **fields)
        sidecar.receive("cmpl-replayed")
        server.actors("Analyzer")[0].kill()
    wait_until_whole(server)
    assert server.metric("headwatch_replays_total") > 0
    for choice in answer.result()["choices"]:
        with oracle.biased(flat(biases, 6)):
            check(oracle, choice)
