import copy
from dataclasses import replace
from functools import reduce
from operator import getitem
from random import Random

import numpy as np
import pytest
import torch

from analyzers.heads import Heads
from analyzers.signals import repetition
from pipelines.analysis import analysis as analysis_module
from pipelines.analysis.analysis import Analysis
from pipelines.formats.snapshot import Layout, Segment, as_buffer, encode
from tests.pipelines.rig import capture, checked_report, segments_of, shuffled_snapshots
from tests.support.oracle import Oracle, assert_report_matches

HEADS = Heads((3, 7), (0, 1, 5), (0, 0, 2), 16, scales=(0.25, 0.25))
LAYOUT = Layout(model="made-up", dtype="float32", heads=HEADS)
TEXT = (
    "The lighthouse keeper counted the ships each evening and wrote their names in a green book. "
    "When fog came he rang a bell, and in the morning he rowed to the village for bread. "
) * 10
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def oracles():
    return {name: Oracle(name) for name in (SMOL, GPT2)}


def new_analysis(method="gram", rank=4, device="cpu", max_bytes=2**30):
    return Analysis(rank, method, torch.device(device), max_bytes)


def random_rows(length, heads=HEADS):
    return torch.randn(length, *heads.row_shape)


def send(analysis, segments, layout=LAYOUT):
    return analysis.analyze(encode(layout.to_schema(), segments))


def of_sequence(findings, sequence):
    return [finding for finding in findings if finding.sequence == sequence]


def assert_same(findings, expected):
    assert [finding.step for finding in findings] == [finding.step for finding in expected]
    for finding, other in zip(findings, expected, strict=True):
        for name, values in other.values.items():
            np.testing.assert_allclose(finding.values[name], values, 1e-5, 1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("model", "layers", "heads", "interval", "method", "rank"),
    [
        (SMOL, (7, 15, 22, 29), tuple(range(9)), 8, "gram", 4),
        (SMOL, (0, 29), (1, 3, 4, 5, 8), 1, "gram", 1),
        (SMOL, (15,), (0, 4), 5, "randomized", 4),
        (SMOL, (15,), (0, 4), 5, "lanczos", 2),
        (GPT2, (4, 11), tuple(range(12)), 11, "gram", 70),
    ],
)
@pytest.mark.slow
def test_reports_match_the_oracle_however_rows_are_split_and_batched(
    oracles, model, layers, heads, interval, method, rank
):
    oracle, random = oracles[model], Random(interval)
    text = oracle.tokenizer(TEXT).input_ids
    sizes = {"a": (1, 12), "b": (3, 1), "c": (20, 40), "d": (9, 33), "e": (290, 2)}
    ids, sequences = {}, []
    for offset, (name, (prompt, output)) in enumerate(sizes.items()):
        tokens = text[offset : offset + prompt + output]
        ids[name] = tokens[:prompt], tokens[prompt:]
        layout, rows = capture(oracle, tokens[:-1], layers, heads)
        sequences.append(segments_of(name, rows, prompt, interval, random))

    analysis = new_analysis(method, rank)
    outcomes = [analysis.analyze(s) for s in shuffled_snapshots(layout, sequences, random)]

    assert any(len({f.sequence for f in outcome.findings}) > 1 for outcome in outcomes)
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    watched = {"interval": interval, "layers": layers, "heads": heads, "rank": rank}
    for name in sizes:
        report = checked_report(of_sequence(findings, name))
        assert_report_matches(oracle, report, *ids[name], **watched)


def test_the_oracle_notices_any_wrong_field_or_row(oracles):
    oracle = oracles[GPT2]
    tokens = oracle.tokenizer(TEXT).input_ids[:44]
    layout, rows = capture(oracle, tokens[:-1], (6,), (0, 1))
    forward = oracle.qk(tokens[:-1], [6])
    oracle = copy.copy(oracle)
    oracle.qk = lambda *_: forward

    def report_of(rows):
        return checked_report(send(new_analysis(), segments_of("s", rows, 20, 8), layout).findings)

    def check(report):
        watched = {"interval": 8, "layers": [6], "heads": [0, 1]}
        assert_report_matches(oracle, report, tokens[:20], tokens[20:], **watched)

    good = report_of(rows)
    check(good)
    last = good["windows"][-1]
    paths = [
        *[(key,) for key in ("step", "length", "manifold")],
        *[
            ("signals", name)
            for name in last["signals"]
            if not name.endswith((".score", ".repeats"))
        ],
        *[("fingerprint", i) for i in (0, 1, 3, 4)],
        *[("heads", 1, key) for key in last["heads"][1] if key != "singular_values"],
        *[("heads", 1, "singular_values", i) for i in (0, 3)],
    ]
    for *parents, key in paths:
        bad = copy.deepcopy(good)
        # A slope magnifies the ratios' tolerance.
        change = 0.1 if key in ("svd.trend", "slope") else 0.005
        for window in bad["windows"]:
            holder = reduce(getitem, parents, window)
            if isinstance(value := holder[key], str):
                holder[key] = "other"
            elif value is not None:
                holder[key] += change * max(abs(value), 1)
        with pytest.raises(AssertionError, match="step"):
            check(bad)
    rows[30] = rows[29]
    with pytest.raises(AssertionError, match="at step 16"):
        check(report_of(rows))


def test_small_batches_give_what_one_large_batch_gives(monkeypatch):
    segments = [s for n in (1, 9, 30) for s in segments_of(f"s{n}", random_rows(n), n, 8)]
    together = send(new_analysis(), segments).findings
    monkeypatch.setattr(analysis_module, "BATCH_BYTES", 1)
    assert_same(send(new_analysis(), segments).findings, together)


def test_a_history_does_not_depend_on_the_snapshot_after_the_call():
    rows = random_rows(20)
    expected = send(new_analysis(), segments_of("s", rows, 20, 8)).findings
    analysis = new_analysis()
    send(analysis, [Segment("s", 0, as_buffer(rows[:12]), step=1, length=20)])
    rows[:12] = torch.nan
    outcome = send(analysis, [Segment("s", 12, as_buffer(rows[12:]), step=1, length=20)])
    assert_same(outcome.findings, expected)


def poisoned(value, head):
    def damage(segment):
        rows = LAYOUT.tensor(segment.rows).clone()
        rows[2, 1, head, 3] = value
        return replace(segment, rows=as_buffer(rows))

    return damage


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        pytest.param(poisoned(torch.nan, 0), "non_finite", id="NaN in Q"),
        pytest.param(poisoned(torch.nan, 4), "non_finite", id="NaN in K"),
        pytest.param(poisoned(torch.inf, 0), "non_finite", id="infinity in Q"),
        pytest.param(poisoned(-torch.inf, 4), "non_finite", id="infinity in K"),
        pytest.param(poisoned(3e38, 4), "non_finite", id="logits overflow"),
        pytest.param(lambda s: replace(s, start=s.start + 1), "analyzer_lost", id="gap"),
        pytest.param(lambda s: replace(s, start=s.start - 1), "analyzer_lost", id="row twice"),
        pytest.param(lambda s: replace(s, length=s.length - 1), "analyzer_lost", id="overrun"),
        pytest.param(lambda s: replace(s, rows=None), "analyzer_lost", id="no rows"),
        pytest.param(lambda s: replace(s, ask="{"), "internal_error", id="an exception"),
    ],
)
def test_a_damaged_sequence_fails_and_leaves_its_neighbour_intact(device, damage, reason):
    good, bad = (segments_of(name, random_rows(25), 10, 8) for name in ("good", "bad"))
    bad[1] = damage(bad[1])
    alone, analysis = new_analysis(device=device), new_analysis(device=device)

    outcome = send(analysis, [segment for pair in zip(bad, good, strict=True) for segment in pair])

    assert outcome.failures == {"bad": reason}
    assert [finding.step for finding in of_sequence(outcome.findings, "bad")] == [1]
    assert_same(of_sequence(outcome.findings, "good"), send(alone, good).findings)
    assert list(analysis.histories.running) == ["good"]
    assert analysis.histories.nbytes == alone.histories.nbytes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("error", "reason"), [(IndexError, "internal_error"), (torch.OutOfMemoryError, "overloaded")]
)
def test_a_window_that_fails_its_batch_fails_alone(monkeypatch, device, error, reason):
    def measure(windows, real=repetition.measure):  # the last, after others have changed histories
        if any(history.length == 26 for history in windows.histories):
            assert len(windows.histories) > 1 or failed
            failed.append(len(windows.histories))
            raise error
        return real(windows)

    good, bad = (
        segments_of("good", random_rows(49), 10, 8),
        segments_of("bad", random_rows(50), 11, 8),
    )
    expected, failed = send(new_analysis(device=device), good).findings, []
    monkeypatch.setattr(repetition, "measure", measure)
    segments = [segment for pair in zip(bad, good, strict=True) for segment in pair]
    outcome = send(new_analysis(device=device), segments)
    assert (outcome.failures, failed) == ({"bad": reason}, [2, 1])
    assert_same(of_sequence(outcome.findings, "good"), expected)


def test_a_sequence_that_began_on_another_analyzer_is_lost():
    analysis = new_analysis()
    outcome = send(analysis, segments_of("s", random_rows(25), 10, 8)[1:])
    assert (outcome.findings, outcome.failures) == ([], {"s": "analyzer_lost"})
    assert (analysis.histories.running, analysis.histories.nbytes) == ({}, 0)


@pytest.mark.parametrize("segments", [[], [Segment("s", 0, as_buffer(random_rows(0)), None, 1, 5)]])
def test_a_snapshot_without_rows_changes_nothing(segments):
    outcome = send(new_analysis(), segments)
    assert (outcome.findings, outcome.failures) == ([], {})


@pytest.mark.parametrize("method", ["gram", "lanczos"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_bytes_counted_are_the_bytes_held(method, dtype):
    layout, analysis = Layout(model="", dtype=dtype, heads=HEADS), new_analysis(method)
    send(analysis, segments_of("s", random_rows(215).to(layout.torch_dtype), 200, 8), layout)
    history = analysis.histories.running["s"]
    tensors = [*history.pages, *history.sums, history.sampled, *history.memory.values()]
    tensors += history.derived.get("queries", ())
    storages = [x.untyped_storage() for x in tensors if x is not None]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    assert analysis.histories.nbytes == pytest.approx(held + 5 * 215, rel=0.01)
    assert history.nbytes(215, layout.torch_dtype) == pytest.approx(held, rel=0.01)


def test_a_full_analyzer_sheds_whole_sequences_until_one_is_released():
    rows, probe = random_rows(256), new_analysis()
    send(probe, segments_of("s", rows, 256, 8))
    analysis = new_analysis(max_bytes=2 * probe.histories.nbytes)

    outcome = send(analysis, [s for name in "abc" for s in segments_of(name, rows, 256, 8)])
    assert [finding.sequence for finding in outcome.findings] == ["a", "b"]
    assert outcome.failures == {"c": "overloaded"}
    assert analysis.histories.nbytes == analysis.max_bytes

    growth = Segment("a", 256, as_buffer(rows[:7]), step=8, length=263)
    assert send(analysis, [growth]).failures == {"a": "overloaded"}
    assert send(analysis, segments_of("d", rows, 256, 8)).failures == {}
    analysis.release(["b", "d", "never seen"])
    assert (analysis.histories.running, analysis.histories.nbytes) == ({}, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_gpu_finds_what_the_cpu_finds(dtype, dim):
    per_head = ((0.01, 0.0, 0.1), (0.0, 0.02, 0.0))
    heads = replace(HEADS, dim=dim, scales=(0.05, 0.1), soft_caps=(30.0, 0.0), sinks=per_head)
    layout = Layout(model="", dtype=dtype, heads=heads)
    rows = {n: random_rows(n + 31, heads).to(layout.torch_dtype) for n in (5, 4200)}
    segments = [s for n in rows for s in segments_of(str(n), rows[n], n, 8)]
    cpu, gpu = (send(new_analysis(device=d), segments, layout).findings for d in ("cpu", "cuda"))
    assert len(cpu) == 10
    hashing = []
    for finding, expected in zip(gpu, cpu, strict=True):
        for name, values in expected.values.items():
            if name.startswith("lsh."):
                hashing.append(np.abs(finding.values[name] - values))
            else:
                np.testing.assert_allclose(finding.values[name], values, 1e-4, 1e-4, err_msg=name)
    # Rounding flips about one bit in 5,000, and so a rare key in or out.
    assert np.mean(hashing) < 0.005
