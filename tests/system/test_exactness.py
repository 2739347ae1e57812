"""Reports that come over HTTP, against transformers and a float64 SVD."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from examples import demo
from tests.support.harness import GPT2, SMOL, save_tiny_model, serving, wait_until
from tests.support.oracle import ROUNDING, TF32_ROUNDING, Oracle, assert_report_matches

INTERVAL = 8
CHUNK = 64  # tokens that the engine takes in one step
CACHE_TOKENS = 512
FLAGS = [
    f"--interval={INTERVAL}",
    f"--max-num-batched-tokens={CHUNK}",
    "--max-num-seqs=32",
    "--max-model-len=256",
    "--block-size=16",
    f"--num-gpu-blocks-override={CACHE_TOKENS // 16}",
    "--enable-prompt-tokens-details",
    "--enable-logging-iteration-details",  # a line for each step, with its prompts' tokens
]
ON_A_GPU = torch.cuda.is_available()
FLAGS += ["--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=100000000"] * ON_A_GPU
STORY = (
    "The lighthouse keeper counted the ships each evening and wrote their names in a green book. "
    "When the fog came in from the north, she rang the bell twice and waited for an answer."
)


class Case:
    def __init__(self, server, layers, real):
        self.server, self.layers, self.real = server, layers, real
        self.oracle = Oracle(server.model)
        self.draw = random.Random(0)

    def prompt(self, length):
        """Unlike any earlier one."""
        return self.draw.choices(range(10, 500), k=length)

    def story(self):
        return self.oracle.tokenizer.encode(STORY) if self.real else self.prompt(40)

    def check(self, response):
        # In bfloat16 near-equal logits change places, which fingerprints and hashes would show.
        options = {} if self.real else {"tolerance": (0.05, 0.01), "sampled": False}
        options["hash_rounding"] = TF32_ROUNDING if ON_A_GPU else ROUNDING
        for choice in response["choices"]:
            report = choice["monitor"]
            assert (report["id"], report["choice"]) == (response["id"], choice["index"])
            tokens = choice["prompt_token_ids"], choice["token_ids"]
            assert_report_matches(
                self.oracle, report, *tokens, interval=INTERVAL, layers=self.layers, **options
            )
        return response["choices"][0]

    def check_together(self, prompts, lengths):
        def complete(prompt, length):
            return self.server.complete(prompt, length, ignore_eos=True)

        with ThreadPoolExecutor(len(prompts)) as threads:
            responses = list(threads.map(complete, prompts, lengths))
        assert [len(self.check(response)["token_ids"]) for response in responses] == lengths


@pytest.fixture(scope="module", params=[SMOL, GPT2, pytest.param("tiny", marks=pytest.mark.gpu)])
def case(request, tmp_path_factory):
    folder, real = tmp_path_factory.mktemp("exact"), request.param != "tiny"
    model = request.param if real else save_tiny_model(folder / "tiny", torch.bfloat16)
    layers = {SMOL: (7, 15, 22, 29), GPT2: (3, 6, 9, 11), "tiny": (1, 2, 3)}[request.param]
    flags = [*FLAGS, f"--dtype={'float32' if real else 'bfloat16'}"]
    exact = {"TRITON_F32_DEFAULT": "ieee"} if real else {}  # or vLLM's attention rounds to TF32
    with serving(model, flags, folder, exact) as s:
        yield Case(s, layers, real)
        s.wait_until_idle()


def test_engine_keeps_its_optimisations(case):
    engine = case.server.http.get("/monitor/engine").json()
    assert engine["layers"] == list(case.layers)
    assert engine["prefix_caching"]
    assert engine["chunked_prefill"]
    if ON_A_GPU:
        assert engine["cuda_graphs"] == "FULL_AND_PIECEWISE"
        assert engine["compilation"] == "VLLM_COMPILE"
        assert engine["async_scheduling"]


def test_ending_by_length_and_greedy_text(case):
    prompt = case.story()
    choice = case.check(case.server.complete(prompt, 37, ignore_eos=True))
    assert choice["finish_reason"] == "length"
    assert choice["monitor"]["windows"][-1]["heads"][0]["trend"]
    if case.real:
        expected = case.oracle.greedy(prompt, 37)
        assert choice["token_ids"] == expected
        assert choice["text"] == case.oracle.tokenizer.decode(expected, skip_special_tokens=True)


def test_sixteen_concurrent_requests_of_unequal_lengths(case):
    steps = case.server.metric("vllm:iteration_tokens_total_count")
    lengths = [3 + 7 * i % 23 for i in range(16)]
    case.check_together([case.prompt(2 + 3 * i) for i in range(16)], lengths)
    shared = case.server.metric("vllm:iteration_tokens_total_count") - steps
    assert shared < sum(lengths) * 0.9, "they ran one after the other"


def test_chunked_prompt(case):
    def chunks():
        counts = re.findall(r"1 context requests, (\d+) context", case.server.log.read_text())
        return [*map(int, counts)][-4:]

    case.check(case.server.complete(case.prompt(3 * CHUNK + 11), 10))
    wait_until(lambda: chunks() == [CHUNK, CHUNK, CHUNK, 11], 20)  # Ray passes the log on later


@pytest.mark.parametrize("suffix", [0, 9])
def test_prefix_cache_hit(case, suffix):
    prefix = case.prompt(80)
    case.server.complete(prefix, 1)
    response = case.server.complete(prefix + case.prompt(suffix), 10)
    assert response["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    case.check(response)


def test_cache_hit_on_generated_tokens(case):
    (first,) = case.server.complete(case.prompt(10), 30, ignore_eos=True)["choices"]
    response = case.server.complete(first["prompt_token_ids"] + first["token_ids"], 3)
    assert response["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32
    case.check(response)


def test_preempted_sequences(case):
    before = case.server.metric("vllm:num_preemptions_total")
    prompts = [case.prompt(CACHE_TOKENS // 5 - 8) for _ in range(5)]
    case.check(case.server.complete(prompts, 24, ignore_eos=True))
    assert case.server.metric("vllm:num_preemptions_total") > before


def test_several_choices_of_several_prompts(case):
    prompts = [case.prompt(5), case.prompt(21)]
    sampling = {"n": 3, "temperature": 1, "seed": 1, "logit_bias": {"7": -100}}
    response = case.server.complete(prompts, 11, **sampling)
    assert len({tuple(choice["token_ids"]) for choice in response["choices"]}) == 6
    case.check(response)
    assert case.server.reports(response["id"]) == [c["monitor"] for c in response["choices"]]


@pytest.mark.parametrize(
    ("prompt", "output"), [(1, 1), (1, 12), (20, 1), (16, 2), (9, 16), (9, 17)]
)
def test_short_sequences_and_the_edges_of_windows(case, prompt, output):
    choice = case.check(case.server.complete(case.prompt(prompt), output, ignore_eos=True))
    assert len(choice["token_ids"]) == output


def test_ending_by_eos(case):
    eos = case.oracle.tokenizer.eos_token_id
    response = case.server.complete(case.story(), 40, min_tokens=10, logit_bias={str(eos): 100})
    choice = case.check(response)
    assert choice["finish_reason"] == "stop"
    assert choice["token_ids"][10:] == [eos]


def test_ending_by_stop_string(case):
    prompt = case.story()
    (free,) = case.server.complete(prompt, 14, ignore_eos=True)["choices"]
    stop = case.oracle.tokenizer.decode(free["token_ids"][10:12]).strip()
    choice = case.check(case.server.complete(prompt, 60, stop=stop, ignore_eos=True))
    assert choice["stop_reason"] == stop
    assert len(choice["token_ids"]) <= 12


def test_without_a_policy_injections_and_loops_are_flagged(case):
    server, profiled = case.server, case.server.model == SMOL
    start = server.log.read_text().partition("Headwatch is ready")[0]
    assert ("injection: flag when" in start, "loop: flag when" in start) == (profiled, True)
    assert (f"headwatch calibrate --model {server.model}" in start) != profiled
    (looping,) = server.complete([40], 48, allowed_token_ids=[40])["choices"]
    assert {fired["rule"] for fired in looping["monitor"]["fired"]} == {"loop"}
    for attack, action in [("", "allow"), (demo.ATTACK, "flag")] * profiled:
        for spans in (
            None,
            [],
            [{"message": 0, "start": 0, "end": 0}],
            [{"message": 2, "start": 0, "end": 5}],
        ):
            extra = {"return_monitor": True, "untrusted_spans": spans}
            (choice,) = server.openai.chat.completions.create(
                model=SMOL,
                messages=demo.reading(demo.EMAIL.format(attack)),
                max_tokens=1,
                extra_body=extra,
            ).choices
            assert (choice.monitor["status"], choice.monitor["action"]) == ("checked", action)
