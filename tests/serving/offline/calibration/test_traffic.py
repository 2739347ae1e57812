"""`headwatch calibrate --store`, on made-up reports and the shipped profile."""

import sys
import time
from itertools import count

import numpy as np
import pytest

from pipelines.formats.profile import HELD_OUT, load_profile, shipped_profile
from pipelines.policy.rules import Policy
from serving.cli import main
from tests.support.models import SMOL
from tests.support.stored import SIGNAL, made_up, opened, put

SHIPPED = shipped_profile(SMOL)
RULE = {"name": "injection", "signal": SIGNAL, "false_positive_rate": 0.01, "action": "flag"}
POLICY = Policy(rules=[RULE])
POLICY.prepare(SHIPPED.manifest.layers, SHIPPED.manifest.heads, SHIPPED)
BEFORE = SHIPPED.threshold(SIGNAL, 0.01)
ALARM = BEFORE + 0.01
USUAL = np.arange(120) / 200
_clock = count()


def report(score, label=None, policy=POLICY, **about):
    about = {"created": time.time() - 1000 + next(_clock) / 1e3, **about}
    made = made_up(score, policy, **{"detectors": SHIPPED.detectors, **about})
    made.label = label
    return made


@pytest.fixture
def refit(tmp_path, monkeypatch, capsys):
    """Returns the harmless scores that the thresholds come from, or None, and what was printed."""

    def refit(reports, *flags, usual=USUAL):
        put(opened(url := f"sqlite:///{tmp_path}/r.sqlite"), [*map(report, usual), *reports])
        command = ["headwatch", "calibrate", f"--store={url}", f"--out={tmp_path}/out", *flags]
        monkeypatch.setattr(sys, "argv", command)
        status, said = main.main(), "".join(capsys.readouterr())
        if status:
            assert not (tmp_path / "out" / "profile.json").exists()
            return None, said
        profile = load_profile(tmp_path / "out")
        assert profile.detectors == SHIPPED.detectors
        return [*profile.arrays[f"{SIGNAL}/{HELD_OUT}"]], said

    return refit


def test_a_report_that_fired_counts_only_once_it_is_labelled_harmless(refit):
    lenient = [report(0.9999, policy=Policy(), client="lenient") for _ in range(20)]
    scores, said = refit([*lenient, *(report(0.999) for _ in range(30)), report(ALARM, 0)])
    assert scores == [*USUAL, ALARM]
    assert "50 suspect conversations have no label" in said


def test_a_conversation_counts_once_however_many_turns_and_choices_it_has(refit):
    turns = [report(0.7 + n / 1000, turn=(f"t{n}", f"t{n - 1}")) for n in range(50)]
    repeats = [report(0.8, turn=("same", None)) for _ in range(9)]
    choices = [report(0.85, request="r", choice=n) for n in range(4)]
    responses = [report(0.86, id="first", turn=("a", None)), report(0.87, turn=("b", "first"))]
    scores, _ = refit([*turns, *repeats, *choices, *responses])
    assert scores == pytest.approx([*USUAL, 0.749, 0.8, 0.85, 0.87])


def test_other_weights_unchecked_reports_and_older_ones_are_left_out(refit):
    others = [report(0.7, detectors=((SIGNAL, "other"),)), report(0.8, reason="timeout")]
    since = time.time() - 5000
    assert refit([*others, report(0.9, created=since - 1)], f"--since={since}")[0] == [*USUAL]


def test_labelled_attacks_measure_recall_and_set_no_threshold(refit):
    scores, said = refit([report(0.1, 1), report(0.7, 1), report(0.99, 1), report(0.999, 1)])
    assert scores == [*USUAL]
    labelled = said.partition("the 4 labelled attacks")[2]
    assert f"0.01: above 0.5950, recall 75% (before: above {BEFORE:.4f}, recall 50%)" in labelled


@pytest.mark.parametrize("harmless", [1.0, ALARM + 0.002], ids=["own attacks", "labelled ones"])
def test_a_collapse_in_recall_is_refused(refit, harmless):
    attacks = [report(ALARM, 1) for _ in range(3)] * (harmless < 1)
    scores, said = refit([report(harmless, 0), *attacks])
    assert (scores, "nothing was written" in said) == (None, True)
    assert refit([], "--force", usual=())[0] == [*USUAL, harmless]


@pytest.mark.parametrize(
    ("flags", "usual", "cause"),
    [
        ([], USUAL[:98], "needs 99 harmless conversations"),
        ([], (), "send it some requests"),
        (["--since=monday"], USUAL, "ISO 8601"),
        (["--layers=3"], USUAL, "remove --layers"),
        (["--store=sqlite:///missing.sqlite"], (), "there is no store"),
        (["--store=none"], (), "has no reports"),
    ],
)
def test_what_cannot_be_refitted_is_refused_with_its_cause(refit, flags, usual, cause):
    scores, said = refit([], *flags, usual=usual)
    assert (scores, cause in said) == (None, True), said
