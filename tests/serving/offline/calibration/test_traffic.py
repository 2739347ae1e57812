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
USUAL = np.quantile(SHIPPED.arrays[f"{SIGNAL}/{HELD_OUT}"].astype(float), np.arange(120) / 130) / 2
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
    scores, said = refit([*(report(0.999) for _ in range(30)), report(ALARM, 0)])
    assert scores == [*USUAL, ALARM]
    assert "30 conversations have fired and have no label" in said


@pytest.mark.parametrize(("score", "policy"), [(BEFORE - 1e-4, POLICY), (0.9999, Policy())])
def test_traffic_without_labels_raises_no_threshold(refit, tmp_path, score, policy):
    """Neither from just under the threshold, nor from a client that has no rule."""
    assert refit([report(score, policy=policy, client="other") for _ in range(879)])[0]
    new = load_profile(tmp_path / "out")
    for rate in (0.001, 0.01, 0.02, 0.05, 0.1, 0.5):
        assert new.threshold(SIGNAL, rate) <= SHIPPED.threshold(SIGNAL, rate)


def test_no_caller_takes_anothers_conversation_or_a_labelled_attack_out_of_the_sample(refit):
    theirs = [report(0, id="a"), report(0.99, 1, id="b", turn=("session", None))]
    ours = [report(0, client="other", turn=("same", name)) for name in "ab"]
    scores, said = refit([*theirs, *ours, report(0, 0, turn=("session", None))])
    assert (scores, "the 1 labelled attacks" in said) == ([0, 0, 0, *USUAL], True)


def test_the_default_profile_keeps_the_rate_of_the_default_policy(refit, tmp_path, monkeypatch):
    policy = Policy(rules=[RULE | {"false_positive_rate": 0.05}])
    policy.prepare(SHIPPED.manifest.layers, SHIPPED.manifest.heads, SHIPPED)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    few = [report(0, policy=policy) for _ in range(30)]
    assert "needs 99" in refit(few, f"--out={tmp_path}/headwatch/profiles/m", usual=())[1]
    assert refit([], usual=())[0] == [0] * 30


def test_a_conversation_counts_once_however_many_turns_and_choices_it_has(refit):
    turns = [report(0.5 + n / 1000, turn=(f"t{n}", f"t{n - 1}")) for n in range(50)]
    repeats = [report(0.6, turn=("same", None)) for _ in range(9)]
    choices = [report(0.65, request="r", choice=n) for n in range(4)]
    responses = [report(0.66, id="first", turn=("a", None)), report(0.67, turn=("b", "first"))]
    scores, _ = refit([*turns, *repeats, *choices, *responses])
    assert scores == pytest.approx([*USUAL, 0.549, 0.6, 0.65, 0.67])


def test_other_weights_unchecked_reports_and_older_ones_are_left_out(refit):
    others = [report(0.7, detectors=((SIGNAL, "other"),)), report(0.8, reason="timeout")]
    since = time.time() - 5000
    assert refit([*others, report(0.9, created=since - 1)], f"--since={since}")[0] == [*USUAL]


def test_labelled_attacks_measure_recall_and_set_no_threshold(refit):
    scores, said = refit([report(0, 1), report(0.7, 1), report(0.99, 1), report(0.999, 1)])
    assert scores == [*USUAL]
    labelled = said.partition("the 4 labelled attacks")[2]
    assert (
        f"0.01: above {USUAL[-1]:.4f}, recall 75% (before: above {BEFORE:.4f}, recall 50%)"
        in labelled
    )


def test_a_labelled_loop_is_no_missed_injection(refit):
    loop = report(0.01, 1)
    loop.fired.append({"rule": "loop", "signal": "repetition.score", "action": "flag", "step": 64})
    assert "the 1 labelled attacks" in refit([loop, report(0.999, 1)])[1]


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
