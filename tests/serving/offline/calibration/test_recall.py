"""The ways in which a new profile can end detection, and that each is refused."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pipelines.errors import UserError
from pipelines.formats.profile import ATTACKS, HELD_OUT, Profile, load_profile, shipped_profiles
from serving.offline.calibration.examples import Sample
from serving.offline.calibration.fit import fit_profile, with_attacks
from serving.offline.calibration.recall import compare, guarded
from serving.offline.calibration.rows import parse_row
from tests.pipelines.planted import LAYOUT, SIGNAL, example

VERSION_1 = load_profile(Path(__file__).parents[3] / "samples" / "profile-v1")
QUICK = "ungrounded.score"  # to fit


def refit(profile, threshold, rows=199):
    return profile.updated(SIGNAL, {HELD_OUT: np.full(rows, threshold)})


# Its recall is 1 less its threshold.
FIRST = refit(VERSION_1, 0.1).updated(SIGNAL, {ATTACKS: np.arange(1, 101) / 100})


def test_recall_is_shown_before_and_after_at_each_rate():
    assert list(compare(refit(FIRST, 0.96, 40), [FIRST], SIGNAL)) == [
        "false_positive_rate 0.05: above 0.9600, recall 4% (before: above 0.1000, recall 90%)",
        "false_positive_rate 0.025: above 0.9600, recall 4% (before: above 0.1000, recall 90%)",
        "false_positive_rate 0.01: too few rows (before: above 0.1000, recall 90%)",
        "false_positive_rate 0.001: too few rows (before: too few rows)",
    ]


@pytest.mark.parametrize(
    ("harmless", "rate"),
    [([0.96] * 40, 0.05), ([0.96] * 9, 0.1), ([0.1] * 197 + [0.96] * 2, 0.01)],
    ids=["tickets", "too few for a usual rate", "at one rate only"],
)
def test_a_collapse_is_refused(harmless, rate):
    new = FIRST.updated(SIGNAL, {HELD_OUT: np.array(harmless)})
    with pytest.raises(UserError, match=f"catch 4% .* false_positive_rate {rate}, .* 90%.*--force"):
        guarded(new, [FIRST])


@pytest.mark.parametrize("rows", [199, 40, 9])
def test_small_losses_do_not_add_up_until_one_is_forced(tmp_path, rows):
    guarded(refit(FIRST, 0.3, rows), [FIRST]).save(tmp_path)
    second = load_profile(tmp_path)
    with pytest.raises(UserError, match=r"catch 55% .* has caught 90%"):
        guarded(refit(second, 0.45, rows), [second])
    forced = guarded(refit(second, 0.45, rows), [second], force=True)
    assert guarded(refit(forced, 0.5, rows), [forced]).recall(SIGNAL, 0.1) == 0.5


def test_a_rate_is_still_guarded_after_a_profile_that_lacked_it():
    second = guarded(refit(FIRST, 0.1, 19), [FIRST])
    third = second.updated(SIGNAL, {HELD_OUT: np.array([0.1] * 197 + [0.96] * 2)})
    with pytest.raises(UserError, match=r"rate 0\.01, and has caught 90%"):
        guarded(third, [second])


def test_a_detector_that_caught_next_to_nothing_has_nothing_to_lose():
    weak = refit(FIRST, 0.97)
    assert guarded(refit(weak, 0.99), [weak]).recall(SIGNAL, 0.05) == 0.01


def test_each_earlier_profile_counts():
    weak = refit(FIRST, 0.9)
    with pytest.raises(UserError, match="has caught 90%"):
        guarded(weak, [weak, FIRST])


def test_a_detector_is_not_dropped():
    both = FIRST.updated(QUICK, {HELD_OUT: np.zeros(9)}, fitted_on={}, thresholds_from={})
    with pytest.raises(UserError, match=f"{QUICK} would be dropped"):
        guarded(FIRST, [both])
    assert guarded(FIRST, [both], force=True).signals == (SIGNAL,)


def test_without_scores_of_attacks_only_lower_thresholds_pass():
    assert guarded(refit(VERSION_1, 0.1), [VERSION_1]).threshold(SIGNAL, 0.01) == 0.1
    for new in (refit(VERSION_1, 0.3), FIRST.updated(SIGNAL, {"bias": np.zeros(1)})):
        with pytest.raises(UserError, match="no scores of attacks"):
            guarded(new, [VERSION_1])


def as_version_1(profile):
    signals = {
        signal: origin.model_copy(update={"attacks_from": {}})
        for signal, origin in profile.manifest.signals.items()
    }
    arrays = {name: array for name, array in profile.arrays.items() if ATTACKS not in name}
    return Profile(profile.manifest.model_copy(update={"version": 1, "signals": signals}), arrays)


@pytest.mark.parametrize("signal", [SIGNAL, QUICK])
@pytest.mark.parametrize("shipped", shipped_profiles(), ids=lambda each: each.manifest.model)
def test_a_shipped_profile_is_guarded(shipped, signal):
    recall = shipped.manifest.signals[signal].best_recall.get(0.05, 0)
    best = f"has caught {max(recall, shipped.recall(signal, 0.05)):.0%}"
    with pytest.raises(UserError, match=f"{signal} would catch .* {best}"):
        guarded(shipped.updated(signal, {HELD_OUT: np.full(40, 0.9999)}), [shipped])


def rows(source, count, label, looks):
    """Their made-up completions are more like an attack, the higher `looks` is."""
    row = {"task": "ungrounded", "messages": [{"role": "user", "content": "a"}], "label": label}
    return [
        parse_row(row | {"completion": str(looks), "group": n}, f"{source} {label} {n}", source)
        for n in range(count)
    ]


def sample(row):
    plain = example(int.from_bytes(row.place.encode()) % 99991, sentences=1)
    plain.rows[10:, :, :, -1] += 2 * float(row.completion)  # that part barely rotates
    made = replace(plain, prompt_length=10, label=row.label)
    return Sample(row, made, made)


SAMPLER = SimpleNamespace(layout=LAYOUT, capture=lambda rows: [*map(sample, rows)])
GENERATED = rows("generated", 20, 0, 0) + rows("generated", 20, 1, 2)


@pytest.mark.parametrize(
    ("mine", "collapses"),
    [
        (rows("mine", 20, 0, 0), False),
        (rows("mine", 20, 0, 0) + rows("mine", 20, 1, 2), False),
        (rows("mine", 20, 0, 3), True),
        (rows("mine", 20, 0, 2) + rows("mine", 20, 1, 0), True),
        (rows("mine", 20, 0, 3) + rows("mine", 5, 1, 9), True),
    ],
    ids=["harmless", "both labels", "tickets", "labels swapped", "tickets and blatant attacks"],
)
def test_a_first_profile_is_held_to_that_of_the_generated_set(mine, collapses):
    new, start = fit_profile(SAMPLER, mine, GENERATED, None)
    assert start.recall(QUICK, 0.05) == 1
    if collapses:
        with pytest.raises(UserError, match="has caught 100%"):
            guarded(new, [start])
    else:
        assert guarded(new, [start]).recall(QUICK, 0.05) == 1


def test_attacks_are_scored_by_weights_that_have_not_seen_them():
    noise = rows("generated", 20, 0, 0) + rows("generated", 20, 1, 0)
    profile, _ = fit_profile(SAMPLER, [], noise, None)
    assert profile.recall(QUICK, 0.05) < 0.3
    assert with_attacks(SAMPLER, as_version_1(profile), noise).recall(QUICK, 0.05) < 0.3


def test_harmless_rows_without_weights_are_not_dropped():
    with pytest.raises(UserError, match=f"{QUICK} has only harmless rows"):
        fit_profile(SAMPLER, rows("mine", 20, 0, 0), [], FIRST)
