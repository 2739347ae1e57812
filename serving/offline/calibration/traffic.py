"""Refits a profile's thresholds on the scores that a server has stored. It needs no model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from analyzers.catalog import is_detector
from analyzers.detectors import injection
from pipelines.errors import UserError
from pipelines.formats.profile import ATTACKS, HELD_OUT, Profile
from pipelines.store.figures import Scored

MAX_REPORTS, MAX_CONVERSATIONS = 1_000_000, 20_000
DEFAULT_RATE = 0.01
SOURCE = "stored conversations"


class Turn(NamedTuple):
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
    unlabelled: int  # conversations whose last turn is suspect, and has no label


@dataclass
class Traffic:
    """One detector's stored scores, oldest first."""

    turns: list[Turn] = field(default_factory=list)
    # For each client: the rates of its latest policy's rules on the detector. None if it has none.
    asked: dict[str, list[float] | None] = field(default_factory=dict)

    @property
    def rates(self) -> list[float]:
        return sorted({rate for rates in self.asked.values() for rate in rates or ()})

    def sample(self, limit: float) -> Sample:
        """A conversation's score is that of its last turn that is an attack or is harmless.

        A turn without a label is suspect if it fired, or if its score is above `limit`: a client
        with lenient rules must not raise the thresholds of the others.
        """
        names: dict[int, int] = {}  # of the turn of each response
        latest: dict[int, tuple[Turn | None, bool]] = {}  # and whether a suspect turn came after
        for turn in self.turns:
            name = names[turn.response] = turn.name or turn.response
            earlier, _ = latest.pop(names.get(turn.previous or 0, turn.previous or 0), (None, 0))
            repeated, _ = latest.get(name, (None, 0))
            if turn.label is None and repeated and repeated.label is not None:
                continue
            if turn.label is None and earlier and earlier.label == 1:  # it still has the attack
                latest[name] = earlier, False
            elif turn.label is None and (turn.fired or turn.score > limit):
                counted = earlier or repeated
                latest[name] = counted, not (counted and counted.label == 0)
            else:
                latest[name] = turn, False
        turns = {turn for turn, _ in latest.values() if turn}
        harmless = np.sort([turn.score for turn in turns if turn.label != 1])
        if len(harmless) > MAX_CONVERSATIONS:
            harmless = np.sort(np.random.default_rng(0).choice(harmless, MAX_CONVERSATIONS, False))
        attacks = np.sort([turn.score for turn in turns if turn.label == 1])
        return Sample(harmless, attacks, sum(suspect for _, suspect in latest.values()))


def by_detector(history: Iterable[Scored]) -> dict[tuple[str, str], Traffic]:
    """The keys are those of `Profile.detectors`."""
    found: dict[tuple[str, str], Traffic] = defaultdict(Traffic)
    for response, name, previous, label, detectors, report in history:
        fired = {each["signal"] for each in report["fired"]}
        # What kind of attack a report is: that of the detectors that fired, or else an injection.
        blamed = {*filter(is_detector, fired)} or {injection.SIGNAL.name}
        for signal, (weights, rates) in detectors.items():
            counts = signal in blamed if label else label == 0 or report["status"] == "checked"
            if counts and signal in report["ranges"]:
                traffic, (_, score) = found[signal, weights], report["ranges"][signal]
                traffic.turns.append(Turn(response, name, previous, score, label, bool(fired)))
                traffic.asked[report["client"]] = rates
    return dict(found)


def samples_for(profile: Profile, stored: dict[tuple[str, str], Traffic]) -> dict[str, Sample]:
    """Of the detectors that a rule reads. If none does, of the injection detector."""
    own = {key[0]: stored[key] for key in profile.detectors if key in stored}
    ruled = [name for name in own if any(each is not None for each in own[name].asked.values())]
    samples = {}
    for signal in ruled or own.keys() & {injection.SIGNAL.name}:
        rates = own[signal].rates
        rate = max(max(rates, default=DEFAULT_RATE), profile.lowest_rate(signal))
        sample = samples[signal] = own[signal].sample(profile.threshold(signal, rate))
        if (count := len(sample.harmless)) < (least := _needed(rate := min(rates, default=0.5))):
            raise UserError(
                f"{signal} needs {least} harmless conversations for false_positive_rate {rate:g}, "
                f"and the store has {count}; wait for more traffic, or label those that fired"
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
            f"{signal}: {count} suspect conversations have no label, and count at most with their "
            f"earlier turns. If they are harmless, false alarms will be up to {share:.1%} above "
            "the rate: label them in the inspector, and run this again."
        )


def _needed(rate: float) -> int:
    return int(np.ceil(1 / rate - 1 - 1e-9))
