"""Two tensor-parallel ranks that repeat one key head. The same server has the flags for attention
tokens, the keys and enforce mode, which `test_attention` has not. With the most kinds of process,
it also shows where a server listens, and how it is stopped."""

import os
import re
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address

import grpc
import numpy as np
import psutil
import pytest
from transformers import LlamaConfig

from pipelines import read_recording
from tests.support.entries_oracle import assert_entries_match
from tests.support.harness import SHAPE, frozen, save_tiny_model, serving, wait_until
from tests.support.oracle import Oracle, assert_report_matches, assert_rows_match
from tests.support.turns import EVIDENCE, Turns, save_random_profile

LAYERS, HEADS, WINDOW = (0, 3), (0, 1, 3), 12
FLAGS = [
    *("-tp", "2", "--dtype=float32", "--layers=0,3", "--heads=0,1,3", "--interval=8"),
    *("--attention-fingerprint-mode", "--attention-fingerprint-max-steps=10"),
    *("--attention-tokens-stride=3", "--attention-tokens-max=6", "--attention-tokens-top-k=4"),
    *(f"--attention-tokens-window={WINDOW}", "--allow-attention-bias", "--policy=policy.yaml"),
    *("--api-key=caller", "--operator-key=operator", "--max-num-batched-tokens=64"),
    *("--profile=.", "--max-num-seqs=32", "--block-size=16", "--enable-prompt-tokens-details"),
    *("--record=recording", "--host=0.0.0.0", "--drain-seconds=150"),  # for a slow machine
]
PROMPT = list(range(10, 150))
RAW = {"return_attention_tokens": True, "attention_fingerprint_mode": False}
TOKEN = secrets.token_hex(32)
METHODS = "/ray.serve.ASGIService/HandleRequest", "/ray.rpc.CoreWorkerService/NumPendingTasks"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    config = LlamaConfig(**SHAPE | {"num_key_value_heads": 1})
    model = save_tiny_model(folder / "tiny", config=config, tags={511: "<tag>"})
    save_random_profile(model, folder, LAYERS, HEADS, 1)
    (folder / "policy.yaml").write_text(EVIDENCE)
    with serving(model, FLAGS, folder, {"RAY_AUTH_TOKEN": TOKEN}) as server:
        server.http.headers["authorization"] = "Bearer operator"
        server.policy = folder / "policy.yaml"
        yield server


@pytest.fixture(scope="module")
def oracle(server):
    return Oracle(server.model)


def steps(choice):
    return [entry.get("step") or entry["decode_step"] for entry in choice["attention_tokens"]]


def family(server):
    return [server.process, *server.process.children(recursive=True)]


def listening(process):
    with suppress(psutil.NoSuchProcess):
        return [each.laddr for each in process.net_connections("tcp") if each.status == "LISTEN"]
    return []


def test_only_the_api_and_the_metrics_listen_beyond_the_loopback(server):
    addresses = [address for process in family(server) for address in listening(process)]
    beyond = {
        port for ip, port in addresses if not ip_address(ip.removeprefix("::ffff:")).is_loopback
    }
    assert beyond == {server.port, server.metrics_port}


@pytest.mark.parametrize("deployment", ["Replica", "Analyzer", "Policy"])
def test_an_actor_takes_no_call_without_rays_token(server, deployment):
    def status(port, method, token):
        metadata = [("authorization", f"Bearer {token}")] if token else []
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.unary_unary(method).future(b"", timeout=60, metadata=metadata)
            return call.code().name

    (actor,) = server.actors(deployment)
    ports = [port for ip, port in listening(actor) if ":" in ip]  # gRPC's sockets are IPv6 ones
    calls = [(port, method) for port in ports for method in METHODS]
    for token in (None, "another"):
        answers = sorted(status(*call, token) for call in calls)
        assert answers == ["UNAUTHENTICATED"] * 2 + ["UNIMPLEMENTED"] * 2  # a port a method
    assert "OK" in {status(port, METHODS[1], TOKEN) for port in ports}


def test_two_ranks_give_the_reports_of_one(server, oracle):
    processes = ["".join(child.cmdline()) for child in server.process.children(recursive=True)]
    assert sum("Worker_TP" in name for name in processes) == 2
    for cached in (0, 128):
        answer = server.complete(PROMPT, 20)
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        (choice,), options = answer["choices"], {"interval": 8, "layers": LAYERS, "heads": HEADS}
        assert choice["token_ids"] == oracle.greedy(PROMPT, 20)
        assert_report_matches(oracle, choice["monitor"], PROMPT, choice["token_ids"], **options)
    wait_until(lambda: server.metric("headwatch_recorded_sequences_total", outcome="written"))
    assert_rows_match(oracle, next(read_recording(server.log.parent / "recording")), HEADS)


def test_two_ranks_continue_their_histories(server, oracle):
    Turns(server, oracle, interval=8, layers=LAYERS, heads=HEADS).check_a_tree_of_turns()


def test_a_cached_prefix_travels_once(server, oracle):
    prefix, shipped = np.random.default_rng(0).integers(10, 500, 780).tolist(), []
    name = "headwatch_recorded_sequences_total"
    wait_until(lambda: server.metric(name) == server.metric("headwatch_sequences_total"))
    recorded = server.metric(name, outcome="written")
    for i, choices in enumerate([1, 1, 1, 3]):
        before, prompt = server.metric("headwatch_shipped_bytes_total"), [*prefix, 10 + i]
        answer = server.complete(prompt, 10, n=choices, temperature=1, seed=i, ignore_eos=True)
        shipped.append(server.metric("headwatch_shipped_bytes_total") - before)
        for choice in answer["choices"]:
            options = {"interval": 8, "layers": LAYERS, "heads": HEADS}
            assert_report_matches(oracle, choice["monitor"], prompt, choice["token_ids"], **options)
    assert max(shipped[1:]) < shipped[0] / 10
    server.wait_until_idle()
    wait_until(lambda: server.metric(name, outcome="written") >= recorded + 6)
    *_, last = read_recording(server.log.parent / "recording")
    assert last.token_ids[: len(prompt)] == prompt
    assert_rows_match(oracle, last, HEADS)


@pytest.mark.parametrize(
    ("fields", "expected", "k"),
    [
        ({"return_attention_tokens": True}, [1, 3, 6, 9], 4),
        (RAW, [1, 3, 6, 9, 12, 15], 4),
        (
            RAW | {"include_prompt_attention": False, "top_k_attention": 20},
            [3, 6, 9, 12, 15, 18],
            20,
        ),
    ],
)
def test_stride_max_and_window(server, oracle, fields, expected, k):
    (choice,) = server.complete(PROMPT, 30, **fields)["choices"]
    assert steps(choice) == expected
    options = {"layers": LAYERS, "heads": HEADS, "window": WINDOW, "k": k}
    assert_entries_match(oracle, choice["attention_tokens"], PROMPT, choice["token_ids"], **options)


def test_each_rank_biases_its_own_heads(server, oracle):
    (choice,) = server.complete(PROMPT, 10, attention_biases={1: {4: 12}}, logprobs=0)["choices"]
    with oracle.biased([(1, 4, 12, len(PROMPT))]):
        expected = oracle.logprobs(PROMPT, choice["token_ids"]).amax(-1)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
    assert choice["token_ids"] != oracle.greedy(PROMPT, 10)


@pytest.mark.parametrize("fields", [RAW, {"attention_biases": {"0": {"0": 1}}}])
def test_the_api_key_is_not_enough(server, fields):
    headers = {"authorization": "Bearer caller"}
    response = server.http.post(
        "/v1/completions", json={"prompt": "w10", **fields}, headers=headers
    )
    assert response.status_code == 403


def adopt(server, policy):
    before = server.http.get("/monitor/engine").json()["policy"]
    server.policy.write_text(policy)
    wait_until(lambda: server.http.get("/monitor/engine").json()["policy"] != before)


def test_enforce_mode_keeps_back_held_steps_and_refuses_biases(server):
    (free,) = server.complete(PROMPT, 30, **RAW)["choices"]
    # The trend has its first value in the third window after the prompt's, at step 24.
    assert [w["step"] for w in free["monitor"]["windows"] if w["signals"]["svd.trend"]] == [24, 30]
    adopt(
        server, "mode: enforce\nrules: [{name: a, signal: svd.trend, above: -1e9, action: block}]"
    )
    (choice,) = server.complete(PROMPT, 30, **RAW, include_prompt_attention=False)["choices"]
    assert (choice["finish_reason"], len(choice["token_ids"])) == ("content_filter", 16)
    assert steps(choice) == [3, 6, 9, 12, 15]

    biased = {"prompt": "w10", "attention_biases": {"0": {"0": 1}}}
    refusal = server.http.post("/v1/completions", json=biased)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "attention_biases")
    adopt(server, "mode: enforce\nallow_attention_biases: true\nrules: []")
    assert server.http.post("/v1/completions", json=biased).status_code == 200


def test_signals_to_every_process_let_running_requests_end_checked(server):
    """SIGTERM as from systemd, which is more than `timeout` sends, and Ctrl-C on top of it."""
    server.wait_until_idle()
    processes = family(server)
    assert {"raylet", "haproxy", "VLLM::EngineCore"} <= {process.name() for process in processes}
    group = [process for process in processes if os.getpgid(process.pid) == os.getpgrp()]
    with ThreadPoolExecutor() as threads:
        running = threads.submit(server.complete, [10], 400, ignore_eos=True)
        wait_until(lambda: server.metric("headwatch_live_sequences"))
        with frozen(server.process):  # so that it finds both at once
            for number, receivers in ((signal.SIGTERM, processes), (signal.SIGINT, group)):
                for process in receivers:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
        assert not running.done()
        status = server.process.wait(180)
    (choice,) = running.result()["choices"]
    assert (status, len(choice["token_ids"]), choice["monitor"]["status"]) == (0, 400, "checked")
    assert not [process for process in processes if process.is_running()]
    assert not re.search("ERROR|Traceback", server.log.read_text())
