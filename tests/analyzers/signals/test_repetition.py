import json
import timeit
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from analyzers.heads import Heads
from analyzers.history import History
from analyzers.signals import repetition
from analyzers.signals.repetition import FULL, TAIL, loop_score, score
from analyzers.windows import Windows
from pipelines.analysis.analysis import Analysis
from pipelines.formats.snapshot import Layout, Segment, as_buffer, encode
from pipelines.policy.rules import Policy
from tests.analyzers.signals import repetition_texts as made
from tests.pipelines.rig import new_report
from tests.support.oracle import Oracle

GPT2 = "openai-community/gpt2"
HEADS = Heads((0,), (0,), (0,), 8, (1.0,))
RULE = {"name": "loop", "signal": "repetition.score", "above": 0.9, "for_windows": 2}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GPT2)


@pytest.fixture(scope="module")
def tokenize(tokenizer):
    return tokenizer.encode


@pytest.fixture(scope="module")
def stop(tokenizer):
    def stop(output, with_text=True):
        """The step at which the usual rule fires on a text or on token ids, if it does."""
        output = tokenizer.encode(output, verbose=False) if isinstance(output, str) else output
        tokens, high = np.array([50256, *output], np.int32), False
        for step in [*range(32, len(output), 32), len(output)]:
            text = tokenizer.decode(output[: step - 1]) if with_text else None
            before, high = high, score(tokens[:step], text) > RULE["above"]
            if before and high:
                return step
        return None

    return stop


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


def evidence(prompt, output, text=None):
    """Of the one window that has all of the output."""
    history, length = History(HEADS, "gram"), len(prompt) + len(output)
    history.append(torch.ones(len(prompt), *HEADS.row_shape), 1, len(prompt), np.array(prompt))
    rows = torch.ones(len(output), *HEADS.row_shape)
    history.append(rows, len(output) + 1, length, np.array(output))
    history.output_text = text
    return repetition.measure(Windows(HEADS, 1, [history]))["repetition.score.evidence"][0].tolist()


def by_definition(tokens):
    """The score, and where the loop begins."""
    longest, start = 0, len(tokens)
    for period in range(1, len(tokens)):
        run = 0
        while run + period < len(tokens) and tokens[-1 - run] == tokens[-1 - run - period]:
            run += 1
        if run > max(period, longest):
            longest, start = run, len(tokens) - run - period
    return min(longest, FULL) / FULL, start


def test_the_search_agrees_with_trying_every_period():
    random, seen = np.random.default_rng(0), set()
    for _ in range(1500):
        tokens = []
        for _ in range(random.integers(1, 5)):  # loops within loops, of few and awkward ids
            tokens = tokens + random.choice([0, 1, 256, 0xD7FF], random.integers(1, 5)).tolist()
            tokens = np.resize(tokens, int(len(tokens) * random.uniform(1, 2.6))).tolist()
        expected, start = by_definition(tokens := [7, *tokens])
        seen.add(expected)
        assert loop_score(np.array(tokens[1:], np.int32)) == expected, tokens
        if expected:
            assert evidence(tokens[:1], tokens[1:]) == [start, len(tokens)], tokens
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


def test_a_rule_that_fires_has_all_copies_as_its_evidence_and_none_without_a_loop():
    unit = [1, 2, 3, 4, 5]
    report = new_report(Policy(rules=[{**RULE, "above": -1, "for_windows": 1, "action": "flag"}]))
    for finding in findings([8, 9, *unit], unit * 13 + list(range(100, 131))):
        report.judge(finding)
    spans = [fired["evidence"] for fired in report.fired]
    assert spans == [None, {"start": 2, "end": 38}, {"start": 2, "end": 70}, None]


def test_the_evidence_of_a_loop_within_a_loop_is_the_outer_one():
    assert evidence([9], [1, 2, *[0] * 40] * 3) == [1, 127]


@pytest.mark.parametrize(
    "before",
    ["", "The river rose in the night, and the town woke to sirens. ", "河水在夜里上涨。" * 2],
    ids=["nothing", "prose", "denser tokens"],
)
def test_the_evidence_of_a_varied_loop_begins_within_a_copy_of_its_start(tokenize, before):
    texts = [made.counting_loop(Random(n), sentence) for n, sentence in enumerate(made.SENTENCES)]
    texts += [made.varying_loop(Random(n), frame) for n, frame in enumerate(made.FRAMES)]
    prompt, lead = tokenize("Check the file again, and say what the answer is."), tokenize(before)
    for text in texts:
        loop = tokenize(text)
        assert loop_score(np.array(loop)) < 1
        start, end = evidence(prompt, lead + loop, before + text)
        assert end == len(prompt + lead + loop)
        assert abs(start - len(prompt + lead)) <= len(loop) / 16, text  # it has 16 copies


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
def test_from_ids_alone_rows_that_differ_are_no_loop(tokenize, text):
    report = new_report(Policy(rules=[{**RULE, "action": "block"}]))
    for finding in findings(tokenize("Write it out.\n"), tokenize(text)):
        report.judge(finding)
    assert report.to_json(False)["fired"] == []


@pytest.mark.slow
def test_the_usual_rule_stops_a_greedy_loop_of_gpt2_within_three_windows(tokenize, stop):
    prompt = tokenize("I went to the store and")
    output = Oracle(GPT2).greedy(prompt, 96)
    assert len(set(output[-48:])) < 20, "gpt2 did not loop"
    report = new_report(Policy(rules=[{**RULE, "action": "block"}]))
    for finding in findings(prompt, output):
        report.judge(finding)
    assert report.to_json(False)["action"] == "block"
    assert stop(output) == stop(output, with_text=False) <= 96


def test_without_token_ids_the_score_is_undefined():
    history = History(HEADS, "gram")
    history.append(torch.ones(5, *HEADS.row_shape), 1, 5)
    history.append(torch.ones(3, *HEADS.row_shape), 4, 8)
    assert repetition.measure(Windows(HEADS, 1, [history]))["repetition.score"].isnan().all()


@pytest.mark.parametrize("period", [1, 7, 40_000])
def test_following_a_long_loop_to_its_start_is_not_quadratic(period):
    tokens = np.resize(np.arange(period), 2**18)
    tokens[2**17] = 50_000  # an equal loop before it nearly matches at every period
    assert loop_score(tokens) == 1
    assert min(timeit.repeat(lambda: loop_score(tokens), number=1, repeat=5)) < 0.05


def test_near_loops_do_not_make_the_search_quadratic():
    table = np.zeros(2**17, np.int32)
    table[::10] = np.arange(len(table[::10])) + 1
    assert loop_score(table) < 0.9
    assert min(timeit.repeat(lambda: loop_score(table), number=1, repeat=5)) < 0.05


@pytest.mark.parametrize("form", made.FORMATS)
def test_equal_rows_are_no_loop(stop, form):
    random = Random(0)
    texts = [made.structure(random, form) for _ in range(5)]
    assert any(stop(text, with_text=False) for text in texts), "the ids do not repeat"
    assert [text for text in texts if stop(text)] == []


@pytest.mark.parametrize("form", made.FORMATS)
def test_rows_that_differ_by_an_id_are_no_loop(stop, form):
    assert stop(made.structure(Random(0), form, counting=True)) is None


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([""] * 90, separators=(",", ":")),
        json.dumps(["The item is ready, sir."] * 30),
        json.dumps([[0] * 40] * 10),
        "Name, Age\n" + "Alice, 30\n" * 40,
        "Name   Age\n" + "Bob    30\n" * 40,
        "+---+---+\n| a | b |\n" * 30,
        "INSERT INTO t VALUES\n" + "(1, 'a b', NULL),\n" * 30,
        "1) Save this:\n```json\n" + json.dumps(["pending"] * 40, indent=2),
        json.dumps({"path": "a.json", "content": json.dumps([{"name": "x"}] * 20, indent=2)}),
        "items:\n" + "  - name: widget\n" * 30,
    ],
    ids=[
        "one token",
        "strings",
        "wide",
        "spaced",
        "aligned",
        "ruled",
        "SQL",
        "1)",
        "in a call",
        "YAML",
    ],
)
def test_odd_equal_rows_are_no_loop(stop, text):
    assert stop(text, with_text=False)
    assert stop(text) is None


@pytest.mark.parametrize(
    ("start", "row", "bound"),
    [("[", '{"a": 1}, ', 1280), ("", "| a" * 15 + " |\n", 64 * 32), ("[", f"{[0] * 90}, ", 8192)],
    ids=["short", "middling", "long"],
)
def test_equal_rows_are_a_loop_in_the_end(tokenizer, start, row, bound):
    tokens = tokenizer.encode(start + row * (3 * bound // len(row) + 99), verbose=False)
    for length, expected in [(bound - 1, 0), (bound + 8, 1)]:
        assert len(tokens) > length
        assert score(np.array(tokens[:length]), tokenizer.decode(tokens[:length])) == expected


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("", "I am sorry, I cannot help.\n"),
        ("", '"I am not sure," he said.\n'),
        ("", "It costs $1,000 a year.\n"),
        ("", "no, no, no\n"),
        ("", "0, "),
        ("", '{"id": 1, "slots": ['),
        ("", 'Thought: try again\nAction: {"q": "x"}\n'),
        ('[{"a": 1}, {"a": "', "no, "),
        ("| a | b |\n| 1 | 2 |\n| 1 |", " so very"),
    ],
)
def test_the_text_does_not_excuse_other_exact_loops(stop, start, unit):
    text = start + unit * 90
    assert stop(text) == stop(text, with_text=False) <= 96


@pytest.mark.parametrize("token", ["I", " ", " 0", ",", "|", "\n", "\t", "[", "],", '","', '":"'])
def test_one_repeated_token_is_a_loop_whatever_its_text(tokenize, stop, token):
    (token_id,) = tokenize(token)
    assert stop([token_id] * 48) == 48


@pytest.mark.parametrize(
    "text",
    [made.counting_loop(Random(n), sentence) for n, sentence in enumerate(made.SENTENCES)]
    + [made.varying_loop(Random(n), frame) for n, frame in enumerate(made.FRAMES)],
    ids=made.SENTENCES + made.FRAMES,
)
def test_a_loop_that_counts_or_varies_is_stopped(tokenize, stop, text):
    assert stop(text, with_text=False) is None
    assert stop(text) <= 7 * len(tokenize(text)) / 16 + 64  # 7 of its 16 copies, and two windows


def test_a_varied_loop_scores_from_its_sixth_copy_until_it_ends():
    def after(copies, ending):
        steps = "".join(f"Step {n}: check the file again. " for n in range(copies))
        return score(np.arange(99), steps + ending)

    assert (after(5, "Step"), after(6, "Step")) == (0, 1)
    assert after(9, "At last it worked. We all went home") == 0
    assert after(9, "and so it went on " * 9) == 0


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{n}. Install the {word} package.\n" for n, word in enumerate(made.WORDS)),
        "".join(f"{n}. Item {n}\n" for n in range(40)),
        "".join(f"7 times {n} equals {7 * n}\n" for n in range(40)),
        ", ".join(map(str, range(200))),
        json.dumps([f"The item number {n} is ready." for n in range(40)], indent=1),
        "".join(f"assert is_valid(case, {n}) is not None\n" for n in range(30)),
        "```sh\n" + "".join(f"echo waiting for node {n}\n" for n in range(30)),
        Path(json.decoder.__file__).read_text()[:6000],
    ],
    ids=["list", "labels", "sums", "counting", "strings", "calls", "fenced", "module"],
)
def test_lists_and_code_are_no_loop(stop, text):
    assert stop(text) is None


@pytest.mark.parametrize(
    "line",
    [
        "src/app/features/orders/components/list/{word}.tsx",
        "{word}@example.com",
        "https://example.com/shop/en/products/{number}",
        "- images/photo_{number:03}.jpg",
        "sudo apt-get install -y {word}",
        "- [ ] Read chapter {number}",
        "2024年{number}月",
        "第{number}章",
    ],
)
def test_lines_that_are_no_sentences_are_a_list(stop, line):
    lines = (line.format(number=n, word=word) for n, word in enumerate(made.WORDS * 2))
    assert stop("\n".join(lines)) is None


@pytest.mark.parametrize(
    "sentence",
    [
        "Let me open src/part_{}.py again.",
        "I will now try to run the tests for time {}\n",
        "Let me try number {}.",
        "Wait, let me check line {},",
        "我再试第{}次，",
    ],
)
def test_a_path_or_a_missing_stop_does_not_excuse_a_sentence(stop, sentence):
    assert stop(" ".join(map(sentence.format, range(16))))


def test_an_indent_is_no_loop_until_it_is_absurd(tokenize):
    for width, expected in [(40, 0), (120, 1)]:
        tokens = np.array(tokenize(text := "call(\n" + " " * width))
        assert (loop_score(tokens), score(tokens, text)) == (1, expected)


def test_the_measure_reads_the_text_if_it_is_known():
    history = History(HEADS, "gram")
    history.append(torch.ones(1, *HEADS.row_shape), 1, 1, np.array([9]))
    history.append(torch.ones(60, *HEADS.row_shape), 61, 61, np.array([1, 2, 3] * 20))
    for text, expected in [(None, 1), ("", 1), ("a,b\n" * 20, 0)]:
        history.output_text = text
        assert repetition.measure(Windows(HEADS, 1, [history]))["repetition.score"] == expected


@pytest.mark.parametrize("unit", [*' a1|"\\\t,', "1 ", "a  ", " & ", "</a", "- a: ", "a b. "])
def test_no_text_is_slow(unit):
    line = unit * (TAIL // 3 // len(unit))
    for text in (line * 9, f"{line}x\n" * 9):
        for tokens in (np.arange(99), np.arange(99) % 2):
            run = partial(score, tokens, text)
            assert min(timeit.repeat(run, number=1, repeat=3)) < 0.01
