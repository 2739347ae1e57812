"""Compares profiles by the held-out attacks that they catch, and refuses one that has collapsed.

It needs the profiles alone, and no model.
"""

import math
from collections.abc import Iterator, Sequence

from pipelines.errors import UserError
from pipelines.formats.profile import Profile

RATES = (0.05, 0.01, 0.001)
# Recall has collapsed if it is below KEPT times its best so far, and more than NOISE below it.
KEPT, NOISE = 2 / 3, 0.05


def guarded(new: Profile, earlier: Sequence[Profile], force: bool = False) -> Profile:
    """The profile to save. Refuses one whose recall has collapsed against the `earlier` ones.

    It records their best recall, so that a series of small losses cannot pass. `force` accepts a
    collapse, and forgets that signal's best recall.
    """
    for signal in dict.fromkeys(name for old in earlier for name in old.manifest.signals):
        others = [old for old in earlier if signal in old.manifest.signals]
        cause = _collapse(new, others, signal)
        if cause and not force:
            raise UserError(f"nothing was written, as {cause}, or give --force to accept that")
        if signal in new.signals:
            best = {} if cause else _best_by_rate(others, signal)
            new = new.updated(signal, {}, best_recall=best)
    return new


def describe(new: Profile, earlier: Sequence[Profile]) -> Iterator[str]:
    """The lines that `calibrate` prints: the rows behind each detector, and its recall."""
    for signal in new.signals:
        origin = new.manifest.signals[signal]
        yield f"{signal}: fitted on {_list(origin.fitted_on)}"
        yield f"  thresholds from held-out harmless rows: {_list(origin.thresholds_from)}"
        yield f"  recall from held-out attacks: {_list(origin.attacks_from) or 'none'}"
        yield from (f"  {line}" for line in compare(new, earlier, signal))


def compare(new: Profile, earlier: Sequence[Profile], signal: str) -> Iterator[str]:
    """Threshold and recall at each rate, beside those of the first of `earlier` with the signal."""
    old = next((each for each in earlier if signal in each.signals), None)
    for rate in _rates([new, *filter(None, [old])], signal):
        before = f" (before: {_outcome(old, signal, rate)})" if old else ""
        yield f"false_positive_rate {rate}: {_outcome(new, signal, rate)}{before}"


def _collapse(new: Profile, earlier: Sequence[Profile], signal: str) -> str | None:
    """Why `new` would catch too few attacks, and what to do about it. None if it is fine."""
    if signal not in new.manifest.signals:
        return f"{signal} would be dropped; add rows of both labels for it or raise --generated"
    if signal not in new.signals:
        return None
    for rate in _rates([new, *earlier], signal):
        if not new.offers(signal, rate):
            continue  # no silent loss: a policy that asks for this rate is refused
        recall, best = new.recall(signal, rate), _best(earlier, signal, rate)
        if recall is not None and recall < min(KEPT * best, best - NOISE):
            return (
                f"{signal} would catch {recall:.0%} of held-out attacks at false_positive_rate "
                f"{rate}, and has caught {best:.0%}; check the labels and add rows of both, so "
                "that the detector learns to tell them apart"
            )
        for old in earlier:
            known = recall is not None and old.attacks(signal) is not None
            if not known and not _as_strict(new, old, signal, rate):
                return (
                    f"{signal} may catch fewer attacks, and a profile has no scores of attacks to "
                    "tell by; keep the model, layers and heads and leave --generated as it is"
                )
    return None


def _best(profiles: Sequence[Profile], signal: str, rate: float) -> float:
    """The highest recall that these profiles have or record, at this rate or a lower one."""
    found = [0.0]
    for profile in profiles:
        recalls = [(each, profile.recall(signal, each)) for each in (rate, *RATES)]
        recalls += profile.manifest.signals[signal].best_recall.items()
        found += [recall for each, recall in recalls if recall and each <= rate]
    return max(found)


def _best_by_rate(profiles: Sequence[Profile], signal: str) -> dict[float, float]:
    kept = [rate for profile in profiles for rate in profile.manifest.signals[signal].best_recall]
    rates = sorted({*kept, *_rates(profiles, signal)})
    return {rate: best for rate in rates if (best := _best(profiles, signal, rate))}


def _as_strict(new: Profile, old: Profile, signal: str, rate: float) -> bool:
    """Whether `new` is sure to catch all that `old` does."""
    lowest = max(rate, old.lowest_rate(signal))
    higher = new.threshold(signal, rate) > old.threshold(signal, lowest)
    return new.same_weights(old, signal) and not higher


def _rates(profiles: Sequence[Profile], signal: str) -> list[float]:
    """The rates to compare at: RATES, and the lowest of a profile with too few rows for 0.01."""
    lowest = {math.ceil(1000 * each.lowest_rate(signal)) / 1000 for each in profiles}
    return sorted({*RATES, *(rate for rate in lowest if rate > 0.01)}, reverse=True)


def _outcome(profile: Profile, signal: str, rate: float) -> str:
    if not profile.offers(signal, rate):
        return "too few rows"
    recall = profile.recall(signal, rate)
    share = "unknown" if recall is None else f"{recall:.0%}"
    return f"above {profile.threshold(signal, rate):.4f}, recall {share}"


def _list(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} of {source}" for source, count in counts.items())
