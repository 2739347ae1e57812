"""A server that drafts tokens from n-grams, so that a step often crosses the end of a window."""

from itertools import accumulate, chain

import orjson
import pytest
import torch

from pipelines import read_recording
from tests.support import interpreted
from tests.support.drafts import save_speculating_model
from tests.support.entries_oracle import assert_entries_match
from tests.support.harness import serving, wait_until
from tests.support.oracle import Oracle, assert_report_matches, assert_rows_match
from tests.support.turns import EVIDENCE, Turns, message, save_random_profile

LAYERS, HEADS, INTERVAL = (1, 3), (0, 1, 2, 3), 4
WATCHED = {"interval": INTERVAL, "layers": LAYERS, "heads": HEADS}
FLAGS = [
    *("--dtype=float32", "--layers=1,3", f"--interval={INTERVAL}", "--max-model-len=512"),
    *("--max-num-seqs=4", "--max-num-batched-tokens=128", "--block-size=16", "--profile=."),
    *("--policy=policy.yaml", "--record=recording", "--enable-prompt-tokens-details"),
    "--return-attention-tokens",
]
PROMPT = list(range(10, 50))
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM takes the GPU")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculation")
    model, flag = save_speculating_model(folder, "ngram", tags={511: "<tag>"})
    save_random_profile(model, folder, LAYERS, HEADS, 2)
    (folder / "policy.yaml").write_text(EVIDENCE)
    with serving(model, [flag, *FLAGS], folder, interpreted.ENVIRONMENT) as server:
        yield server


@pytest.fixture(scope="module")
def oracle(server):
    return Oracle(server.model)


def streamed(server, max_tokens):
    """The token ids of each chunk, and the finish reason."""
    body = {"prompt": PROMPT, "max_tokens": max_tokens, "temperature": 0, "stream": True}
    text = server.http.post("/v1/completions", json=body | {"return_token_ids": True}).text
    chunks = [orjson.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return [choice["token_ids"] for choice in choices], choices[-1]["finish_reason"]


def test_only_accepted_tokens_are_rows(server, oracle):
    (choice,) = server.complete(PROMPT, 32, return_attention_tokens=True)["choices"]
    tokens = choice["token_ids"]
    assert tokens == oracle.greedy(PROMPT, 32)
    assert_report_matches(oracle, choice["monitor"], PROMPT, tokens, **WATCHED)
    assert_entries_match(oracle, choice["attention_tokens"], PROMPT, tokens, layers=LAYERS)
    wait_until(lambda: server.metric("headwatch_recorded_sequences_total", outcome="written"))
    recorded = next(read_recording(server.log.parent / "recording"))
    assert recorded.token_ids == [*PROMPT, *tokens[:-1]]
    assert_rows_match(oracle, recorded, HEADS)
    accepted, drafted = (
        server.metric(f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("accepted", "draft")
    )
    assert 3 < accepted < drafted - 3


def test_the_next_turn_continues_after_the_accepted_tokens(server, oracle):
    turns, start = Turns(server, oracle, **WATCHED), [message("user", 9, 1), message("tool", 80, 2)]
    first = turns.ask(start, 24)
    with turns.counting() as rows:
        second = turns.ask([*start, first["message"], message("tool", 20, 3)])
    assert rows.reused == len(first["prompt"]) + 23
    turns.check(first, second)


def test_a_block_cuts_a_step_at_the_end_of_its_window(server):
    steps, _ = streamed(server, 32)
    cleared = 2 * INTERVAL  # the trend has its first value in the third window after the prompt's
    assert cleared not in accumulate(map(len, steps)), "no step crosses the end of that window"
    before = server.http.get("/monitor/engine").json()["policy"]
    rule = "{name: a, signal: svd.trend, above: -1e9, action: block}"
    (server.log.parent / "policy.yaml").write_text(f"mode: enforce\nrules: [{rule}]")
    wait_until(lambda: server.http.get("/monitor/engine").json()["policy"] != before)
    released, reason = streamed(server, 32)
    assert ([*chain(*released)], reason) == ([*chain(*steps)][:cleared], "content_filter")
