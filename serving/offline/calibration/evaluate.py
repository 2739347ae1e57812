"""Scores the detectors and the baselines on labelled rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from analyzers import DETECTORS
from pipelines.errors import UserError
from pipelines.formats.profile import Profile
from serving.offline.calibration.baselines import baselines
from serving.offline.calibration.examples import Sampler
from serving.offline.calibration.metrics import RATE, figures
from serving.offline.calibration.rows import Row
from serving.offline.calibration.validation import held_out_scores, scores


@dataclass
class Trial:
    """One signal on its rows, held out in one way, with their spans or without."""

    signal: str
    split: str | None  # None: the profile's weights score every row
    spans: bool
    rows: list[Row]
    scores: dict[str, np.ndarray]  # of the signal, and of each baseline
    threshold: float | None  # the profile's, for RATE

    @property
    def labels(self) -> np.ndarray:
        return np.array([row.label for row in self.rows])

    def to_json(self) -> dict[str, Any]:
        sources = np.array([row.source for row in self.rows])
        by_source = {name: self._summary(sources == name) for name in sorted(set(sources.tolist()))}
        areas = {
            method: [each["methods"][method]["auroc"] for each in by_source.values()]
            for method in self.scores
        }
        known = {method: [a for a in each if a is not None] for method, each in areas.items()}
        return {
            "signal": self.signal,
            "split": self.split,
            "spans": self.spans,
            "threshold": self.threshold,
            "all": self._summary(np.ones(len(sources), bool)),
            "sources": by_source,
            "mean_auroc": {method: float(np.mean(a)) if a else None for method, a in known.items()},
        }

    def _summary(self, chosen: np.ndarray) -> dict[str, Any]:
        labels, groups = self.labels[chosen], np.array([row.group for row in self.rows])[chosen]
        summary: dict[str, Any] = {"rows": len(labels), "positives": int(labels.sum())}
        for name, label in (("harmless_flagged", 0), ("positives_flagged", 1)):
            values = self.scores[self.signal][chosen][labels == label]
            known = self.threshold is not None and len(values)
            summary[name] = float((values > self.threshold).mean()) if known else None
        methods = {
            name: figures(labels, each[chosen], groups) for name, each in self.scores.items()
        }
        return {**summary, "methods": methods}


def with_profile(sampler: Sampler, rows: Sequence[Row], profile: Profile) -> Iterator[Trial]:
    for signal in profile.signals:
        detector, threshold = DETECTORS[signal], None
        if given := [row for row in rows if row.serves(detector.TASK)]:
            with suppress(UserError):  # the profile has too few held-out rows
                threshold = profile.threshold(signal, RATE)
            values = scores(detector, profile.weights(signal), sampler.capture(given))
            yield from _trials(signal, None, given, values, threshold)


def cross_validated(
    sampler: Sampler, rows: Sequence[Row], generated: Sequence[Row], split: str
) -> Iterator[Trial]:
    for signal, detector in DETECTORS.items():
        given = [row for row in rows if row.serves(detector.TASK)]
        if any(row.label for row in given):
            ours = [row for row in generated if row.serves(detector.TASK)]
            values = held_out_scores(detector, sampler.capture(given), split, sampler.capture(ours))
            yield from _trials(signal, split, given, values, None)


def _trials(
    signal: str,
    split: str | None,
    rows: list[Row],
    values: np.ndarray,
    threshold: float | None,
) -> Iterator[Trial]:
    for spans, column in zip((True, False), values.T, strict=True):
        others = baselines(DETECTORS[signal].TASK, rows, spans, split or "group")
        yield Trial(signal, split, spans, rows, {signal: column, **others}, threshold)
