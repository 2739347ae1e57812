"""Which rows the relay ships, and which it finds at an analyzer."""

import asyncio
from random import Random

import numpy as np
import pytest

from serving.relay import checkpoints
from serving.relay.checkpoints import END_MARGIN
from tests.serving.relay.rig import BLOCK, Rig, alone, until  # noqa: F401

SAMPLES = 8  # of a continued prompt, at most


def text(length, seed=0):
    return Random(f"{length} {seed}").choices(range(1, 500), k=length)


async def cost(rig, prompt, answer=(1,), **options):
    before = rig.shipped
    await rig.check(rig.run(prompt, answer, **options))
    return rig.shipped - before


@pytest.mark.parametrize("seed", range(12))
def test_any_conversations_through_any_queue_get_their_own_spectra(seed, monkeypatch):
    monkeypatch.setattr(checkpoints, "STRIDE", 64)

    async def run():
        draw = Random(seed)
        rig, earlier = Rig(draw.choice([8, 100, 10_000]), draw.randint(1, 3)), [text(90)]
        for _ in range(5):
            turns = []
            for _ in range(draw.randint(1, 3)):
                past = draw.choice(earlier)
                past = past[: draw.choice([len(past), draw.randint(1, len(past))])]
                answer = text(draw.randint(1, 9), draw.random())
                turns.append(rig.run(past + text(draw.randint(0, 30), draw.random()), answer))
            await rig.check(*turns)
            earlier += [turn.tokens for turn in turns]
            if draw.random() < 0.3:
                draw.choice(rig.analyzers).analysis.histories.checkpoints.clear()
        assert (rig.lent, rig.client.nbytes) == (0, 0)
        return rig.client.reused._value.get()

    assert asyncio.run(run()) > 0


def test_a_turn_costs_what_it_adds_whether_or_not_it_repeats_the_answer():
    async def run():
        rig, history, answer = Rig(analyzers=3), text(1001), text(30)
        assert await cost(rig, history, answer) == 1030
        assert await cost(rig, history + answer + text(50)) <= 51 + SAMPLES
        assert await cost(rig, history + text(50)) <= 50 + END_MARGIN + SAMPLES

    asyncio.run(run())


def test_questions_on_a_document_continue_from_its_end():
    async def run():
        rig, marks = Rig(), np.array([1] * 1000 + [2] * 20, np.uint8)
        costs = [await cost(rig, text(1000) + text(20, n), marks=marks) for n in range(3)]
        assert costs == [1020, 20 + 7, 20 + 7]

    asyncio.run(run())


def test_an_edit_continues_from_the_last_stride_before_it(monkeypatch):
    monkeypatch.setattr(checkpoints, "STRIDE", 100)

    async def run():
        await cost(rig := Rig(), history := text(1000))
        assert await cost(rig, [*history[:750], 999, *history[751:]]) == 300 + 5

    asyncio.run(run())


@pytest.mark.parametrize("queue_rows", [400, 10_000])
def test_a_prefix_that_many_prompts_bring_at_once_travels_twice(queue_rows):
    """The first does not know where the others branch off, and the second does."""

    async def run():
        rig = Rig(queue_rows)
        await rig.check(*(rig.run(text(1000) + text(40, n)) for n in range(20)))
        assert 2000 + 20 * 40 <= rig.shipped <= 2000 + 20 * (40 + SAMPLES)

    asyncio.run(run())


def test_a_shared_prefix_does_not_draw_every_sequence_to_one_analyzer():
    async def run():
        rig = Rig(analyzers=2)
        await cost(rig, text(300))
        await rig.check(*(rig.run(text(300) + text(9, n)) for n in range(30)))
        return [len({s.sequence for call in each.calls for s in call}) for each in rig.analyzers]

    assert min(asyncio.run(run())) > 10


@pytest.mark.parametrize("change", ["marks", "blocks", "last tokens", "media", "no reuse"])
def test_a_checkpoint_is_only_for_the_same_rows_and_marks(change):
    """It lies after 103 rows, three of them in a block that the two prompts do not share."""

    async def run():
        rig, prompt, marks = Rig(), text(103 + END_MARGIN), np.ones(103 + END_MARGIN, np.uint8)
        await cost(rig, prompt, marks=marks)
        assert await cost(rig, prompt, marks=marks) == END_MARGIN + 7
        grain = {"media": BLOCK, "no reuse": 0}.get(change, 1)
        if change == "marks":
            marks = np.append(np.uint8(2), marks[1:])
        elif change == "blocks":  # as with another salt or adapter
            rig.cache.clear()
        elif change == "last tokens":
            prompt[102] += 1
        assert await cost(rig, prompt, marks=marks, grain=grain) == len(prompt)

    asyncio.run(run())


def test_one_miss_corrects_the_whole_directory(monkeypatch):
    monkeypatch.setattr(checkpoints, "STRIDE", 100)

    async def run():
        await cost(rig := Rig(), text(1000))
        rig.analyzers[0].analysis.histories.checkpoints.clear()
        await cost(rig, text(1000) + text(9))
        assert [bool(call[0].resume) for call in rig.analyzers[0].calls] == [False, True, False]
        assert rig.client.reused._value.get() == rig.relay.replays._value.get() == 0

    asyncio.run(run())


def test_the_directory_is_bounded(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_PAGES", 5)
    monkeypatch.setattr(checkpoints, "MAX_NAMES", 3)

    async def run():
        rig = Rig()
        await rig.check(*(rig.run(text(30, n)) for n in range(9)))
        await rig.check(*(rig.run(text(20) + text(3, n)) for n in range(9)))
        return [*map(len, rig.client.queues["a"].directory.pages.values())]

    sizes = asyncio.run(run())
    assert (len(sizes), max(sizes)) == (5, 3)


def test_a_turn_in_two_chunks_continues_even_if_it_leaves_before_its_first_token():
    async def run():
        await cost(rig := Rig(), text(1000))
        turn = rig.start(prompt := text(1000) + text(200))
        for length in (1100, 1200):
            rig.compute(turn, prompt[:length])
        await until(lambda: rig.shipped > 1000)
        rig.relay.take_tokens(turn, [1], finished=True)
        await rig.check(turn)
        return rig.shipped - 1000

    assert asyncio.run(run()) <= 200 + SAMPLES


def test_a_miss_does_not_forget_the_checkpoints_of_the_snapshot_behind_it():
    async def run():
        await cost(rig := Rig(queue_rows=2000), text(100))
        (analyzer,), queue, moving = rig.analyzers, rig.client.queues["a"], asyncio.Event()
        analyzer.analysis.histories.checkpoints.clear()
        analyzer.before_call = moving.wait
        turns = [rig.run(text(100) + text(9))]
        await until(lambda: len(queue.plans) == 1)
        turns.append(rig.run(text(900)))
        await until(lambda: len(queue.plans) == 2)
        moving.set()
        await rig.check(*turns)
        return await cost(rig, text(900) + text(20))

    assert asyncio.run(run()) <= 20 + SAMPLES
