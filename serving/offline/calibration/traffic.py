"""Refits a profile's thresholds on the scores that a server has stored. It needs no model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

import numpy as np

from analyzers.detectors import injection
from pipelines.errors import UserError
from pipelines.formats.profile import ATTACKS, HELD_OUT, Profile
from pipelines.store.figures import Scored
from serving.offline.calibration.recall import RATES

MAX_REPORTS, MAX_CONVERSATIONS = 1_000_000, 20_000
DEFAULT_RATE = 0.01
SOURCE = "stored conversations"
Name = tuple[str, int | None]  # with its client, since callers choose ids


class Turn(NamedTuple):
    client: str
    response: int  # these three are as in `Scored`
    name: int | None
    previous: int | None
    score: float
    label: int | None
    fired: bool


class Sample(NamedTuple):
    """One score for each conversation."""

    harmless: np.ndarray
    attacks: np.ndarray
    unlabelled: int  # conversations whose last turn has fired, and has no label


@dataclass
class Traffic:
    """One detector's stored scores, oldest first."""

    turns: list[Turn] = field(default_factory=list)
    # For each client: the rates of its latest policy's rules on the detector. None if it has none.
    asked: dict[str, list[float] | None] = field(default_factory=dict)

    @property
    def rates(self) -> list[float]:
        return sorted({rate for rates in self.asked.values() for rate in rates or ()})

    def sample(self, earlier: np.ndarray) -> Sample:
        """A conversation's score is that of its last turn that is harmless.

        `earlier` are the scores that the thresholds in force come from.
        """
        names: dict[Name, Name] = {}  # of the turn of each response
        latest: dict[Name, tuple[Turn | None, bool]] = {}  # and whether a later one has fired
        attacks: dict[Name, float] = {}
        for turn in self.turns:
            name = names[turn.client, turn.response] = turn.client, turn.name or turn.response
            previous = turn.client, turn.previous
            before, _ = latest.pop(names.get(previous, previous), (None, 0))
            repeated, _ = latest.get(name, (None, 0))
            if turn.label == 1:
                attacks[name] = turn.score
            if turn.label is None and repeated and repeated.label is not None:
                continue
            if turn.label is None and before and before.label == 1:  # it still has the attack
                latest[name] = before, False
            elif turn.label is None and turn.fired:
                counted = before or repeated
                latest[name] = counted, not (counted and counted.label == 0)
            else:
                latest[name] = turn, False
        harmless = [*dict.fromkeys(turn for turn, _ in latest.values() if turn and turn.label != 1)]
        harmless = Random(0).sample(harmless, min(len(harmless), MAX_CONVERSATIONS))
        unlabelled = sum(fired for _, fired in latest.values())
        scores = _capped(harmless, earlier, self.rates)
        return Sample(scores, np.sort([*attacks.values()]), unlabelled)


def _capped(turns: list[Turn], earlier: np.ndarray, rates: list[float]) -> np.ndarray:
    """Their scores. One without a label counts for no more than the `earlier` one of its rank.

    So only labels raise the threshold of any of `rates` or `RATES`. That of another rate can
    rise as far as the rounding of its rank takes it.
    """
    turns, earlier = sorted(turns, key=lambda turn: -turn.score), np.sort(earlier)[::-1]
    shares = np.arange(1, len(turns) + 1) / (len(turns) + 1)
    for rate in sorted({*rates, *RATES}):  # whose threshold is the score of this rank
        if rank := min(len(turns), int(rate * (len(turns) + 1) + 1e-9)):
            shares[rank - 1] = rate
    caps = earlier[np.clip((shares * (len(earlier) + 1) + 1e-9).astype(int), 1, len(earlier)) - 1]
    pairs = zip(turns, caps, strict=True)
    return np.sort([each.score if each.label == 0 else min(each.score, cap) for each, cap in pairs])


def by_detector(history: Iterable[Scored]) -> dict[tuple[str, str], Traffic]:
    """The keys are those of `Profile.detectors`."""
    found: dict[tuple[str, str], Traffic] = defaultdict(Traffic)
    for response, name, previous, label, detectors, report in history:
        fired = {each["signal"] for each in report["fired"]}
        # What kind of attack a report is: that of the signals that fired, or else an injection.
        blamed = fired or {injection.SIGNAL.name}
        for signal, (weights, rates) in detectors.items():
            counts = signal in blamed if label else label == 0 or report["status"] == "checked"
            if counts and signal in report["ranges"]:
                traffic, (_, score) = found[signal, weights], report["ranges"][signal]
                about = report["client"], response, name, previous
                traffic.turns.append(Turn(*about, score, label, bool(fired)))
                traffic.asked[report["client"]] = rates
    return dict(found)


def samples_for(
    profile: Profile, stored: dict[tuple[str, str], Traffic], is_default: bool
) -> dict[str, Sample]:
    """Of the detectors that a rule reads. If none does, of the injection detector.

    The user's default profile must keep the rate of the default policy.
    """
    own = {key[0]: stored[key] for key in profile.detectors if key in stored}
    ruled = [name for name in own if any(each is not None for each in own[name].asked.values())]
    samples = {}
    for signal in ruled or own.keys() & {injection.SIGNAL.name}:
        rate = min(own[signal].rates + [DEFAULT_RATE] * is_default, default=DEFAULT_RATE)
        sample = samples[signal] = own[signal].sample(profile.arrays[f"{signal}/{HELD_OUT}"])
        if (count := len(sample.harmless)) < (least := _needed(rate)):
            whose = "" if rate in own[signal].rates else "the default policy's "
            raise UserError(
                f"{signal} needs {least} harmless conversations for {whose}false_positive_rate "
                f"{rate:g}, and the store has {count}; wait for more, or label those that fired"
            )
    return samples


def refitted(profile: Profile, samples: dict[str, Sample]) -> Profile:
    """It keeps its own attacks, which those of the store would join again on each run."""
    for signal, (harmless, *_) in samples.items():
        origin = {SOURCE: len(harmless)}
        profile = profile.updated(signal, {HELD_OUT: harmless}, thresholds_from=origin)
    return profile


def on_labelled(profile: Profile, samples: dict[str, Sample]) -> Profile:
    """A copy whose recall is that on the attacks that operators have labelled."""
    for signal, (_, attacks, _) in samples.items():
        if len(attacks):
            origin = {"attacks_from": {SOURCE: len(attacks)}, "best_recall": {}}
            profile = profile.updated(signal, {ATTACKS: attacks}, **origin)
    return profile


def describe_left_out(signal: str, sample: Sample) -> Iterator[str]:
    if count := sample.unlabelled:
        share = count / (count + len(sample.harmless))
        yield (
            f"{signal}: {count} conversations have fired and have no label, so they count only "
            f"with earlier turns. If they are harmless, false alarms will be up to {share:.1%} "
            "above the rate: label them in the inspector, and run this again."
        )


def _needed(rate: float) -> int:
    return int(np.ceil(1 / rate - 1 - 1e-9))
