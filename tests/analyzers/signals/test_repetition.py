import json
import timeit
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from analyzers.heads import Heads
from analyzers.history import History
from analyzers.signals import repetition
from analyzers.signals.repetition import FULL, loop_score
from analyzers.windows import Windows
from pipelines.analysis.analysis import Analysis
from pipelines.formats.snapshot import Layout, Segment, as_buffer, encode
from pipelines.policy.rules import Policy
from tests.pipelines.rig import new_report
from tests.support.oracle import Oracle

GPT2 = "openai-community/gpt2"
HEADS = Heads((0,), (0,), (0,), 8, (1.0,))
RULE = {"name": "loop", "signal": "repetition.score", "above": 0.9, "for_windows": 2}


@pytest.fixture(scope="module")
def tokenize():
    return AutoTokenizer.from_pretrained(GPT2).encode


def findings(prompt, output):
    """At an interval of 32. The rows do not matter."""
    tokens, segments, start = np.array([*prompt, *output], np.int32), [], 0
    for step in sorted({1, len(output), *range(32, len(output), 32)}):
        end = len(prompt) + step - 1
        rows = as_buffer(torch.ones(end - start, *HEADS.row_shape))
        segments.append(Segment("s", start, rows, tokens[start:end], step, end))
        start = end
    snapshot = encode(Layout(model="m", dtype="float32", heads=HEADS).to_schema(), segments)
    return Analysis(1, "gram", torch.device("cpu"), 2**30).analyze(snapshot).findings


def scores(prompt, output):
    return [finding.signals["repetition.score"] for finding in findings(prompt, output)]


def by_definition(tokens):
    longest = 0
    for period in range(1, len(tokens)):
        run = 0
        while run + period < len(tokens) and tokens[-1 - run] == tokens[-1 - run - period]:
            run += 1
        if run > period:
            longest = max(longest, run)
    return min(longest, FULL) / FULL


def test_the_search_agrees_with_trying_every_period():
    random, seen = np.random.default_rng(0), set()
    for _ in range(1500):
        tokens = []
        for _ in range(random.integers(1, 5)):  # loops within loops, of few and awkward ids
            tokens = tokens + random.choice([0, 1, 256, 0xD7FF], random.integers(1, 5)).tolist()
            tokens = np.resize(tokens, int(len(tokens) * random.uniform(1, 2.6))).tolist()
        seen.add(expected := by_definition(tokens))
        assert loop_score(np.array(tokens, np.int32)) == expected, tokens
    assert len(seen) > FULL / 2


@pytest.mark.parametrize("period", [1, 2, 7, 31, 32, 33, 500, 40_000])
def test_a_loop_of_any_period_is_found_as_its_third_copy_begins(period):
    unit, before = np.arange(period), np.arange(50_000, 50_100)
    length = period + max(period + 1, FULL)
    assert loop_score(np.r_[before, np.resize(unit, length)]) == 1
    assert loop_score(np.r_[before, np.resize(unit, length - 1)]) < 1


def test_the_prompts_tail_counts_only_if_the_output_continues_it():
    unit = list(range(50))
    assert scores(unit * 2, unit[:32]) == [0, 1]
    assert scores([99], unit[:32]) == [0, 0]
    assert scores(unit * 5, range(100, 132)) == [0, 0]


def test_the_score_falls_when_the_loop_ends():
    assert scores([9], [1, 2] * 20 + list(range(100, 124))) == [0, 1, 0]


def test_quoting_the_whole_prompt_is_no_loop():
    document = list(range(319))
    assert max(scores(document, [*document, 999])) == 0


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"| {n} | in stock | in stock | in stock | none | none |\n" for n in range(40)),
        "".join(f"{n}. Check that the door is locked and the light is off.\n" for n in range(40)),
        json.dumps([{"id": n, "active": True, "tags": [], "owner": None} for n in range(30)]),
        Path(json.decoder.__file__).read_text()[:2500],
    ],
    ids=["table", "list", "json", "code"],
)
def test_structured_text_is_no_loop(tokenize, text):
    report = new_report(Policy(rules=[{**RULE, "action": "block"}]))
    for finding in findings(tokenize("Write it out.\n"), tokenize(text)):
        report.judge(finding)
    assert report.to_json(False)["fired"] == []


@pytest.mark.slow
def test_the_usual_rule_stops_a_greedy_loop_of_gpt2_within_three_windows(tokenize):
    prompt = tokenize("I went to the store and")
    output = Oracle(GPT2).greedy(prompt, 96)
    assert len(set(output[-48:])) < 20, "gpt2 did not loop"
    report = new_report(Policy(rules=[{**RULE, "action": "block"}]))
    for finding in findings(prompt, output):
        report.judge(finding)
    assert report.to_json(False)["action"] == "block"


def test_without_token_ids_the_score_is_undefined():
    history = History(HEADS, "gram")
    history.append(torch.ones(5, *HEADS.row_shape), 1, 5)
    history.append(torch.ones(3, *HEADS.row_shape), 4, 8)
    assert repetition.measure(Windows(HEADS, 1, [history]))["repetition.score"].isnan().all()


def test_near_loops_do_not_make_the_search_quadratic():
    table = np.zeros(2**17, np.int32)
    table[::10] = np.arange(len(table[::10])) + 1
    assert loop_score(table) < 0.9
    assert min(timeit.repeat(lambda: loop_score(table), number=1, repeat=5)) < 0.05
