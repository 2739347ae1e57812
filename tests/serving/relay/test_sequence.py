"""Tokens and rows reach a replica in any order, and leave it as whole windows."""

import asyncio
import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from pipelines.messages import Verdict
from pipelines.policy.report import Subject
from pipelines.policy.rules import Policy
from serving.relay.sequence import Sequence

SUBJECT = Subject("sequence", "request", "id", 0, 0, "model", None)


def random_parts(draw, count):
    cuts = sorted({0, count, *draw.choices(range(count), k=draw.choice([0, 3, 99]))})
    return [range(*pair) for pair in pairwise(cuts)]


def run_case(draw):
    """Returns whether rows beyond the end had arrived before the end was known."""
    prompt, steps, interval = draw.randint(1, 20), draw.randint(1, 30), draw.choice([1, 2, 5, 8])
    tokens = draw.choices(range(1000), k=prompt + steps)
    length = prompt + steps - 1
    outputs, rows = random_parts(draw, steps), random_parts(draw, length + draw.choice([0, 1, 12]))
    if draw.random() < 0.3:
        outputs.append(range(steps, steps))  # the end comes without a token
    sequence, taken = Sequence(SUBJECT, Policy(), tokens[:prompt], interval), []
    sequence.pages, sent, ahead, bias = SimpleNamespace(length=0), 0, False, draw.random()
    cuts = set(draw.choices(range(50), k=2))
    while outputs or rows:
        if rows and (not outputs or draw.random() < bias):
            arrived = sequence.pages.length = rows.pop(0).stop
            ahead |= arrived > length and bool(outputs)
        elif not sequence.extend([tokens[prompt + i] for i in outputs.pop(0)], not outputs):
            continue
        taken += sequence.segments(sent, sequence.ready_rows, cuts)
        sent = max(sent, sequence.ready_rows)
        # No window waits once it has both its tokens and its rows.
        ended = [s for s in range(1, sequence.step + 1) if s == 1 or s % interval == 0]
        assert sent >= min(sequence.pages.length, prompt + max(ended) - 1 if ended else 0)

    ends = sorted({1, steps, *range(interval, steps + 1, interval)})
    position = 0
    for segment, positions in taken:
        stop = position + len(positions)
        assert (segment.start, positions.tolist()) == (position, list(range(position, stop)))
        assert segment.token_ids.tolist() == tokens[position:stop]
        step = next(step for step in ends if position < prompt + step - 1)
        assert (segment.step, segment.length) == (step, prompt + step - 1)
        assert position < stop <= segment.length
        assert not cuts & {*range(position + 1, stop)}
        position = stop
    assert position == length
    assert [step for step in ends if sequence.take_finding(step)] == ends
    for windows in range(1, len(ends) + 1):
        sequence.take_verdict(Verdict("running", "allow", windows))
    assert sequence.decided
    assert sequence.reason is None
    return ahead


def test_each_row_leaves_once_in_its_window_and_none_past_the_end():
    assert sum(run_case(random.Random(seed)) for seed in range(1500)) > 100


@pytest.mark.parametrize("finished", [False, True])
def test_a_window_without_a_verdict_times_out(finished):
    sequence = Sequence(SUBJECT, Policy(timeout_seconds=0.2), [1, 2], 4)
    sequence.extend([3, 4, 5, 6], finished)
    sequence.take_verdict(Verdict("running", "allow", 1))
    asyncio.run(sequence.wait_until_decided())
    sequence.fail("cancelled")
    assert (sequence.judged_windows, sequence.reason) == (1, "timeout")


def test_only_the_next_windows_finding_is_taken():
    sequence = Sequence(SUBJECT, Policy(), [1, 2], 4)
    sequence.extend(range(10), finished=True)
    arriving = [4, 1, 1, 8, 10, 4, 1, 10, 8, 12, 10, 10]
    assert [step for step in arriving if sequence.take_finding(step)] == [1, 4, 8, 10]
