"""Latent attention on two ranks: latent keys travel, and all that a user gets is of each head's."""

import pytest
import torch
from transformers import DeepseekV3Config

from pipelines import read_recording
from tests.support.entries_oracle import assert_entries_match
from tests.support.harness import LATENT_SHAPE, save_tiny_model, serving, wait_until
from tests.support.oracle import Oracle, assert_report_matches, assert_rows_match
from tests.support.turns import EVIDENCE, Turns, message, save_random_profile

LAYERS, HEADS, DIM = (1, 3), (0, 5, 7, 9, 15), 192
WATCHED = {"interval": 8, "layers": LAYERS, "heads": HEADS}
FLAGS = [
    *("-tp", "2", "--dtype=float32", "--max-model-len=1024"),
    *("--layers=1,3", "--heads=0,5,7,9,15", "--interval=8", "--max-num-batched-tokens=128"),
    *("--profile=.", "--policy=policy.yaml", "--record=recording", "--return-attention-tokens"),
    *("--max-num-seqs=8", "--enable-prompt-tokens-details"),
]
PROMPT = list(range(10, 150))
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="it is in float32, on two ranks")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    config = DeepseekV3Config(**LATENT_SHAPE | {"first_k_dense_replace": 1})
    model = save_tiny_model(folder / "tiny", config=config, tags={511: "<tag>"})
    save_random_profile(model, folder, LAYERS, HEADS, len(HEADS), DIM)
    (folder / "policy.yaml").write_text(EVIDENCE)
    with serving(model, FLAGS, folder) as server:
        yield server


@pytest.fixture(scope="module")
def oracle(server):
    return Oracle(server.model)


def test_reports_entries_and_recordings_are_of_each_heads_own_keys(server, oracle):
    (choice,) = server.complete(PROMPT, 20, return_attention_tokens=True)["choices"]
    tokens, entries = choice["token_ids"], choice["attention_tokens"]
    assert tokens == oracle.greedy(PROMPT, 20)
    assert_report_matches(oracle, choice["monitor"], PROMPT, tokens, **WATCHED)
    assert_entries_match(oracle, entries, PROMPT, tokens, layers=LAYERS, heads=HEADS)
    wait_until(lambda: server.metric("headwatch_recorded_sequences_total", outcome="written"))
    assert_rows_match(oracle, next(read_recording(server.log.parent / "recording")), HEADS)
    size, rows = (server.metric(f"headwatch_shipped_{each}_total") for each in ("bytes", "rows"))
    assert size / rows == len(LAYERS) * (len(HEADS) * DIM + 512 + 64) * 4


def test_the_next_turn_continues_its_history(server, oracle):
    turns = Turns(server, oracle, **WATCHED)
    first = turns.ask(start := [message("user", 20, 1), message("tool", 300, 2)], 20)
    with turns.counting() as rows:
        second = turns.ask([*start, first["message"], message("tool", 50, 3)])
    assert rows.reused == len(first["prompt"]) + 19
    turns.check(first, second)
