"""Prompts that continue a checkpoint, against the same prompts sent whole."""

from dataclasses import replace
from random import Random

import pytest
import torch

from analyzers.kernels.ragged import PAGE
from pipelines.analysis import histories
from pipelines.formats.snapshot import as_buffer
from tests.pipelines.analysis.test_analysis import (
    assert_same,
    new_analysis,
    of_sequence,
    random_rows,
    send,
)
from tests.pipelines.rig import continued, segments_of

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def kept(name, rows):
    """A prompt that leaves a checkpoint of its own name."""
    return [replace(each, keep=name) for each in segments_of(name, rows, len(rows), 8)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "seed"), [*(("gram", n) for n in range(4)), ("lanczos", 0)])
def test_any_tree_of_turns_gives_the_findings_of_cold_runs(device, method, seed):
    """All turns run at once, so branches write to their last pages side by side."""
    torch.manual_seed(seed)
    draw, checkpoints, turns, segments = Random(seed), {}, {}, []
    for name in map(str, range(6)):
        parent = draw.choice([*checkpoints]) if checkpoints else None
        before = checkpoints.get(parent, random_rows(0))
        prompt = len(before) + draw.choice([1, 30, PAGE - len(before) % PAGE, PAGE + 9])
        rows = torch.cat([before, random_rows(prompt - len(before) + 25)])
        own = continued(name, rows, prompt, len(before), parent)
        for segment in draw.sample(own, 2):  # in the prompt, or in the answer
            segment.keep = f"{name} {segment.length}"
            checkpoints[segment.keep] = rows[: segment.length]
        turns[name], segments = (rows, prompt), segments + own
    result = send(new_analysis(method, device=device), segments)
    assert (result.failures, result.missed) == ({}, set())
    for name, (rows, prompt) in turns.items():
        cold = send(new_analysis(method, device=device), segments_of(name, rows, prompt, 8))
        assert_same(of_sequence(result.findings, name), cold.findings)


def test_branches_share_their_keys():
    rows, analysis = random_rows(20 * PAGE + 9), new_analysis()
    send(analysis, kept("trunk", rows[:-5]))
    trunk = analysis.histories.nbytes
    branches = [
        s for name in "abc" for s in continued(name, rows, len(rows), len(rows) - 5, "trunk")
    ]
    assert len(send(analysis, branches).findings) == 3
    assert analysis.histories.nbytes < 1.4 * trunk
    analysis.release(["trunk", *"abc"])
    assert (analysis.histories.running_bytes, analysis.histories.nbytes <= trunk) == (0, True)


def test_the_least_recently_used_checkpoint_makes_room_and_is_then_missed():
    rows, analysis = random_rows(4 * PAGE), new_analysis()

    def finish(segments):
        result = send(analysis, segments)
        assert analysis.histories.nbytes <= analysis.histories.max_bytes
        analysis.release(segment.sequence for segment in segments)
        return result

    finish(kept("a", rows[:-9]))
    analysis.histories.max_bytes = int(2.6 * analysis.histories.nbytes)
    finish(kept("b", rows[:-9]))
    assert finish(continued("s", rows, len(rows), len(rows) - 9, "a")).findings
    assert finish(kept("c", rows[:-9])).findings
    result = finish(continued("s", rows, len(rows) - 8, len(rows) - 9, "b"))
    assert (result.findings, result.failures) == ([], {})
    assert (result.missed, result.checkpoints) == ({"s"}, {"a", "c"})


def test_a_prompt_that_can_never_fit_drops_no_checkpoint():
    analysis = new_analysis(max_bytes=2**18)
    send(analysis, kept("a", random_rows(9)))
    assert send(analysis, kept("b", random_rows(2000))).failures == {"b": "overloaded"}
    assert [*analysis.histories.checkpoints] == ["a"]


def test_small_checkpoints_are_bounded_in_number(monkeypatch):
    monkeypatch.setattr(histories, "MAX_CHECKPOINTS", 2)
    send(analysis := new_analysis(), [s for name in "abc" for s in kept(name, random_rows(3))])
    assert [*analysis.histories.checkpoints] == ["b", "c"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"samples": None}, "internal_error"),
        ({"samples": as_buffer(random_rows(4) * torch.nan)}, "non_finite"),
        ({"start": 21}, "analyzer_lost"),
    ],
)
def test_a_wrong_continuation_fails_and_leaves_the_checkpoint_whole(change, reason):
    rows, analysis = random_rows(40), new_analysis()
    send(analysis, kept("a", rows[:20]))
    (segment,) = continued("s", rows, 40, 20, "a")
    assert send(analysis, [replace(segment, **change)]).failures == {"s": reason}
    cold = send(new_analysis(), segments_of("s", rows, 40, 8))
    assert_same(send(analysis, [segment]).findings, cold.findings)
