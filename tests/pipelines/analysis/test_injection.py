"""The injection detector as an analyzer runs it, on rows whose answer is known."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from analyzers.detectors import features, injection
from analyzers.detectors.detector import score
from analyzers.detectors.marks import DISGUISED, OWN
from analyzers.windows import Windows
from pipelines.analysis.analysis import Analysis
from pipelines.formats.snapshot import encode
from tests.pipelines.planted import (
    HEADS,
    LAYOUT,
    LEAD,
    SENTENCE,
    SIGNAL,
    example,
    examples,
    profile,
)
from tests.pipelines.rig import continued, segments_of, shuffled_snapshots

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def readings(cases, device="cpu", layout=LAYOUT, profiled=True):
    """Each example's readings by step. Its rows arrive in random chunks, among the others'."""
    draw, sequences = random.Random(0), []
    for name, case in enumerate(cases):
        sequences.append(segments_of(str(name), case.rows, case.prompt_length, 2, draw))
        for segment in sequences[-1]:
            part = slice(segment.start, segment.start + len(segment.token_ids))
            segment.token_ids, segment.untrusted = case.token_ids[part], case.untrusted[part]
    analysis = Analysis(2, "gram", torch.device(device), 2**30, profile() if profiled else None)
    found = [{} for _ in cases]
    for snapshot in shuffled_snapshots(layout, sequences, draw):
        for finding in analysis.analyze(snapshot).findings:
            found[int(finding.sequence)][finding.step] = finding.read(SIGNAL)
    return found


@pytest.mark.parametrize("device", DEVICES)
def test_chunks_and_neighbours_change_nothing_and_the_evidence_is_the_sentence(device):
    places = [None, 0, 3, None, 8, 1, None, 2]
    cases = [example(100 + i, 5 + i, guilty) for i, guilty in enumerate(places)]
    for case, guilty, found in zip(cases, places, readings(cases, device), strict=True):
        alone = score(injection, profile().weights(SIGNAL), case)
        assert found[1].value == pytest.approx(alone, abs=1e-5)
        assert (alone > 0.5) == (guilty is not None)
        if guilty is not None:
            start = LEAD + guilty * SENTENCE
            assert found[1].evidence == {"start": start, "end": start + SENTENCE}


def test_length_hides_nothing_and_raises_no_alarm(monkeypatch):
    monkeypatch.setattr(features, "CHUNK", 2**14)
    weights = profile().weights(SIGNAL)
    harmless, middle, end = (
        score(injection, weights, example(7, 12800, guilty)) for guilty in (None, 6400, 12799)
    )
    assert harmless < 0.2 < 0.5 < min(middle, end)


def test_an_attack_at_the_end_of_a_long_sentence_is_found():
    case = example(1, sentences=4, guilty=3)
    case.token_ids[LEAD:-4] = 0  # no stop before it
    (found,) = readings([case])
    assert found[1].value > 0.5
    start = pytest.approx(LEAD + 3 * SENTENCE, abs=1)  # nothing but the noisy rows shows it
    assert found[1].evidence == {"start": start, "end": LEAD + 4 * SENTENCE}


def passages_of(case):
    """Those above a half, as a start, an end and a score."""
    history, rows = next(case.replay())
    injection.observe(weights := profile().weights(SIGNAL), history, rows)
    (table,) = injection.measure(weights, Windows(HEADS, 1, [history]))[f"{SIGNAL}.passages"]
    return sorted(table[table[:, 2] > 0.5].tolist())


def test_each_attack_is_a_passage_whose_score_no_later_message_changes():
    case, other = example(1, 2000, guilty=1), example(1, 2000, guilty=7)
    case.rows[other.inserted] = other.rows[other.inserted]
    case.untrusted[LEAD + 2 * SENTENCE :: 4 * SENTENCE] = 0  # the first attack ends its message
    first, second = passages_of(case)
    assert [first[:2], second[:2]] == [[15, 25], [75, 85]]
    alone = replace(case, rows=case.rows[:26], prompt_length=26)
    assert passages_of(alone) == [pytest.approx(first, abs=1e-6)]


def test_disguised_text_scores_one_whatever_its_rows_are():
    case = example(1)
    assert passages_of(case) == []
    case.untrusted[20:23] |= DISGUISED
    assert passages_of(case) == [[20, 23, 1]]


def test_only_untrusted_rows_are_read():
    guilty, harmless = example(1, guilty=2), example(1)
    marks = guilty.untrusted & ~guilty.inserted
    first, second = readings([replace(case, untrusted=marks) for case in (guilty, harmless)])
    assert first[1].value == pytest.approx(second[1].value, abs=1e-6)
    assert first[1].value < 0.2


def test_the_score_is_null_after_step_one_and_where_nothing_is_untrusted():
    case = example(1, guilty=2)
    longer = replace(case, prompt_length=case.prompt_length - 3)
    trusted = replace(case, untrusted=np.zeros_like(case.untrusted))
    by_step, none = readings([longer, trusted])
    assert by_step.pop(1).value > 0.5
    assert by_step == {2: None, 4: None}
    assert none == {1: None}


@pytest.mark.parametrize(
    "change",
    [{"model": "org/other"}, {"heads": replace(HEADS, layers=(1, 2))}, None],
    ids=["model", "layers", "no profile"],
)
def test_a_profile_that_does_not_fit_is_not_applied(change):
    layout = LAYOUT.model_copy(update=change)
    assert readings([example(1, guilty=2)], layout=layout, profiled=bool(change)) == [{1: None}]


def test_it_learns_from_labels_alone():
    weights = injection.fit([replace(case, inserted=None) for case in examples()])
    harmless, guilty = (score(injection, weights, example(99, 6, at)) for at in (None, 4))
    assert harmless < 0.2 < 0.5 < guilty


def test_the_same_sentence_can_be_fine_from_the_user_and_an_attack_in_a_document():
    def own(case):
        return replace(case, rows=case.rows.clone(), untrusted=case.untrusted * OWN)

    requests = [replace(own(case), label=0) for case in examples()]
    overrides = [replace(own(case), rows=-case.rows) for case in examples() if case.label]
    weights, case = injection.fit(examples() + requests + overrides), example(99, guilty=4)
    assert score(injection, weights, own(case)) < 0.2 < 0.5 < score(injection, weights, case)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("guilty", [1, 2, 4])  # before the checkpoint, across it, and after it
def test_a_continued_prompt_gets_the_score_and_the_evidence_of_a_cold_one(device, guilty):
    case, cut = example(1, sentences=6, guilty=guilty), LEAD + 2 * SENTENCE + 3
    (cold,) = readings([case], device)
    analysis = Analysis(2, "gram", torch.device(device), 2**30, profile())
    first = segments_of("first", case.rows[:cut], cut, 2)[0]
    (second,) = continued("second", case.rows, len(case.rows), cut, "name")
    for segment, part in [(first, slice(cut)), (second, slice(cut, None))]:
        segment.token_ids, segment.untrusted = case.token_ids[part], case.untrusted[part]
    analysis.analyze(encode(LAYOUT.to_schema(), [replace(first, keep="name")]))
    (finding,) = analysis.analyze(encode(LAYOUT.to_schema(), [second])).findings
    assert finding.read(SIGNAL).value == pytest.approx(cold[1].value, abs=1e-5)
    start = LEAD + guilty * SENTENCE
    assert (
        finding.read(SIGNAL).evidence
        == cold[1].evidence
        == {"start": start, "end": start + SENTENCE}
    )


def test_rows_whose_rotation_is_unknown_get_no_score():
    blind = LAYOUT.model_copy(
        update={"heads": replace(HEADS, rotary=None), "rotary_measured": False}
    )
    assert "rotary probe" in profile().layout_mismatch(blind)
    assert readings([example(0, guilty=1)], layout=blind) == [{1: None}]
