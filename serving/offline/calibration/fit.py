"""Makes a profile: fits each detector, and keeps its scores of rows that it was not fitted on."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from analyzers import DETECTORS
from analyzers.detectors.detector import Detector
from pipelines.errors import UserError
from pipelines.formats.identity import model_name
from pipelines.formats.profile import ATTACKS, HELD_OUT, Manifest, Origin, Profile
from serving.offline.calibration.examples import Sampler
from serving.offline.calibration.recall import with_shipped_attacks
from serving.offline.calibration.rows import Row
from serving.offline.calibration.validation import fit, held_out_scores, scores

FEW_ATTACKS = 100  # fewer say little about recall, and generated ones are scored beside them


def calibrate(
    sampler: Sampler, rows: Sequence[Row], generated: Sequence[Row], base: Profile | None
) -> tuple[Profile, Profile | None]:
    """The new profile, and the one that `rows` changed to make it.

    That is `base`, with any detector that it lacks fitted on `generated` alone. A detector keeps
    its weights unless `rows` have something to teach it.
    """
    for signal, detector in DETECTORS.items():
        labels = {row.label for row in _serving(detector, rows)}
        if labels == {1}:
            raise UserError(f"the threshold of {signal} needs harmless rows; add some of label 0")
        if not base or signal not in base.signals:
            if any(row.label for row in _serving(detector, generated)):
                base = _fitted(sampler, base, detector, _serving(detector, generated), [])
            elif labels == {0}:
                raise UserError(
                    f"{signal} has only harmless rows, and no weights; give rows of both labels, "
                    "or raise --generated"
                )
    profile = base
    for signal, detector in DETECTORS.items():
        given = _serving(detector, rows)
        if any(row.label for row in given):
            profile = _fitted(sampler, profile, detector, given, _serving(detector, generated))
        elif given and profile:
            found = scores(detector, profile.weights(signal), sampler.capture(given))
            harmless = {HELD_OUT: _harmless(found)}
            profile = profile.updated(signal, harmless, thresholds_from=_count(given))
    if not profile:
        raise UserError("there is nothing to fit; give rows of both labels, or raise --generated")
    return profile, base if rows else None


def with_attacks(sampler: Sampler, profile: Profile, generated: Sequence[Row]) -> Profile:
    """A profile of version 1 has no scores of attacks. This finds some, where it can.

    Its weights have most likely seen the generated attacks, so each counts with no more than it
    gets from weights that have not.
    """
    profile = with_shipped_attacks(profile)
    for signal in profile.signals:
        detector = DETECTORS[signal]
        ours = _serving(detector, generated)
        if profile.attacks(signal) is None and any(row.label for row in ours):
            samples, harmful = sampler.capture(ours), _harmful(ours)
            seen = scores(detector, profile.weights(signal), samples)
            found = np.minimum(seen, held_out_scores(detector, samples, "group", []))[harmful]
            counts = _count([row for row in ours if row.label])
            profile = profile.updated(signal, {ATTACKS: _attacks(found)}, attacks_from=counts)
    return profile


def _fitted(
    sampler: Sampler, profile: Profile | None, detector: Detector, given: list[Row], ours: list[Row]
) -> Profile:
    """`profile` with the detector fitted on both, and with its thresholds from `given`."""
    judged, extra = sampler.capture(given), sampler.capture(ours)
    found, harmful = held_out_scores(detector, judged, "group", extra), _harmful(given)
    attacks, attack_rows = found[harmful], [row for row in given if row.label]
    if len(attacks) < FEW_ATTACKS and any(row.label for row in ours):
        more = held_out_scores(detector, extra, "group", judged)[_harmful(ours)]
        attacks = np.concatenate([attacks, more])
        attack_rows += [row for row in ours if row.label]
    arrays = {name: w.contiguous().numpy() for name, w in fit(detector, judged + extra).items()}
    arrays |= {HELD_OUT: _harmless(found[~harmful]), ATTACKS: _attacks(attacks)}
    origin = Origin(
        fitted_on=_count(given + ours),
        thresholds_from=_count([row for row in given if not row.label]),
        attacks_from=_count(attack_rows),
    )
    return (profile or _empty(sampler)).updated(detector.SIGNAL.name, arrays, **dict(origin))


def _empty(sampler: Sampler) -> Profile:
    layout = sampler.layout
    assert layout, "no row has been captured"
    manifest = Manifest(
        model=model_name(layout.model),
        weights_digest=layout.weights_digest,
        layers=layout.heads.layers,
        heads=layout.heads.heads,
        dim=layout.heads.dim,
        signals={},
    )
    return Profile(manifest, {})


def _harmless(found: np.ndarray) -> np.ndarray:
    """The higher of a row's two scores, so that a rate holds whether or not callers send spans."""
    return np.sort(found.max(1))


def _attacks(found: np.ndarray) -> np.ndarray:
    """The lower of a row's two scores, so that recall holds likewise."""
    return np.sort(found.min(1))


def _serving(detector: Detector, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.serves(detector.TASK)]


def _harmful(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row.label for row in rows], bool)


def _count(rows: Sequence[Row]) -> dict[str, int]:
    return dict(sorted(Counter(row.source for row in rows).items()))
