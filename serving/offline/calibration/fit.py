"""Makes a profile: fits each detector, and keeps its scores of rows that it was not fitted on.

An attack is any row of label 1. Scores are [rows, 2]: with each row's untrusted span and without.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from analyzers.catalog import DETECTORS, detector_of
from analyzers.detectors.detector import Detector
from pipelines.errors import UserError
from pipelines.formats.identity import model_name
from pipelines.formats.profile import ATTACKS, HELD_OUT, Manifest, Profile
from serving.offline.calibration.examples import Sampler
from serving.offline.calibration.rows import Row, detectors_for, rows_for
from serving.offline.calibration.validation import fit, held_out_scores, scores

FEW_ATTACKS = 100  # with fewer given attacks, recall is measured on the generated ones too


def fit_profile(
    sampler: Sampler, rows: Sequence[Row], generated: Sequence[Row], base: Profile | None
) -> tuple[Profile, Profile | None]:
    """Returns the new profile, and the one that it started from, or None if there are no `rows`.

    The start is `base`, with any detector that it lacks fitted on `generated` alone. Attacks in
    `rows` then refit a detector's weights, and harmless rows alone refit only its thresholds.
    """
    for signal, detector in detectors_for(rows).items():
        labels = {row.label for row in rows_for(detector.TASK, rows)}
        if labels == {1}:
            raise UserError(f"the threshold of {signal} needs harmless rows; add some of label 0")
        if not base or signal not in base.signals:
            if _attacks(extra := rows_for(detector.TASK, generated)):
                base = _refit(sampler, base, detector, extra, [])
            elif labels == {0}:
                cure = "give rows of both labels" + ", or raise --generated" * (signal in DETECTORS)
                raise UserError(f"{signal} has only harmless rows, and no weights; {cure}")
    profile = base
    for signal, detector in detectors_for(rows).items():
        given = rows_for(detector.TASK, rows)
        if _attacks(given):
            profile = _refit(sampler, profile, detector, given, rows_for(detector.TASK, generated))
        elif given and profile:
            found = scores(detector, profile.weights(signal), sampler.capture(given))
            harmless = {HELD_OUT: _higher_scores(found)}
            profile = profile.updated(signal, harmless, thresholds_from=_by_source(given))
    if not profile:
        raise UserError("there is nothing to fit; give rows of both labels, or raise --generated")
    return profile, base if rows else None


def with_attacks(sampler: Sampler, profile: Profile, generated: Sequence[Row]) -> Profile:
    """Add scores of attacks to a profile of version 1, which has none to measure recall on.

    Its weights have most likely been fitted on the generated attacks, and would score them too
    high. So each attack gets the lower of that score and a cross-validated one.
    """
    for signal in profile.signals:
        detector = detector_of(signal)
        rows = rows_for(detector.TASK, generated)
        if profile.attacks(signal) is None and _attacks(rows):
            samples = sampler.capture(rows)
            seen = scores(detector, profile.weights(signal), samples)
            found = np.minimum(seen, held_out_scores(detector, samples, "group", []))
            arrays = {ATTACKS: _lower_scores(found[_is_attack(rows)])}
            profile = profile.updated(signal, arrays, attacks_from=_by_source(_attacks(rows)))
    return profile


def _refit(
    sampler: Sampler, profile: Profile | None, detector: Detector, rows: list[Row], extra: list[Row]
) -> Profile:
    """`profile` with the detector fitted on `rows` and `extra`, and thresholds from `rows`."""
    samples, extra_samples = sampler.capture(rows), sampler.capture(extra)
    found = held_out_scores(detector, samples, "group", extra_samples)
    harmless, attacks = found[~_is_attack(rows)], found[_is_attack(rows)]
    attack_rows = _attacks(rows)
    if len(attacks) < FEW_ATTACKS and _attacks(extra):
        more = held_out_scores(detector, extra_samples, "group", samples)[_is_attack(extra)]
        attacks = np.concatenate([attacks, more])
        attack_rows += _attacks(extra)
    weights = fit(detector, samples + extra_samples)
    arrays = {name: weight.contiguous().numpy() for name, weight in weights.items()}
    arrays |= {HELD_OUT: _higher_scores(harmless), ATTACKS: _lower_scores(attacks)}
    return (
        (profile or _empty_profile(sampler))
        .without(detector.SIGNAL.name)
        .updated(
            detector.SIGNAL.name,
            arrays,
            fitted_on=_by_source(rows + extra),
            thresholds_from=_by_source([row for row in rows if not row.label]),
            attacks_from=_by_source(attack_rows),
            best_recall={},
        )
    )


def _empty_profile(sampler: Sampler) -> Profile:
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


def _higher_scores(harmless: np.ndarray) -> np.ndarray:
    """Each row's higher score, so that a false-positive rate holds with spans and without."""
    return np.sort(harmless.max(1))


def _lower_scores(attacks: np.ndarray) -> np.ndarray:
    """Each row's lower score, so that recall holds with spans and without."""
    return np.sort(attacks.min(1))


def _attacks(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.label]


def _is_attack(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row.label for row in rows], bool)


def _by_source(rows: Sequence[Row]) -> dict[str, int]:
    return dict(sorted(Counter(row.source for row in rows).items()))
