"""Scores the detectors and the baselines on labelled rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from analyzers.catalog import detector_of
from pipelines.formats.profile import Profile
from serving.offline.calibration.baselines import baselines
from serving.offline.calibration.examples import Sampler
from serving.offline.calibration.metrics import RATE, figures
from serving.offline.calibration.rows import Row, detectors_for, rows_for
from serving.offline.calibration.validation import held_out_scores, scores


@dataclass
class Trial:
    """One signal's scores of its rows, either with their untrusted spans or without."""

    signal: str
    split: str | None  # what is held out: "group" or "source". None if a profile scores the rows
    spans: bool
    rows: list[Row]
    scores: dict[str, np.ndarray]  # of the signal, and of each baseline
    threshold: float | None  # the profile's threshold for RATE, if it has enough rows for one

    @property
    def labels(self) -> np.ndarray:
        return np.array([row.label for row in self.rows])

    def to_json(self) -> dict[str, Any]:
        sources = np.array([row.source for row in self.rows])
        by_source = {name: self._summary(sources == name) for name in sorted(set(sources.tolist()))}
        mean_auroc = {}
        for method in self.scores:
            areas = [summary["methods"][method]["auroc"] for summary in by_source.values()]
            known = [area for area in areas if area is not None]
            mean_auroc[method] = float(np.mean(known)) if known else None
        return {
            "signal": self.signal,
            "split": self.split,
            "spans": self.spans,
            "threshold": self.threshold,
            "all": self._summary(np.ones(len(sources), bool)),
            "sources": by_source,
            "mean_auroc": mean_auroc,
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
        detector = detector_of(signal)
        if given := rows_for(detector.TASK, rows):
            threshold = profile.threshold(signal, RATE) if profile.offers(signal, RATE) else None
            values = scores(detector, profile.weights(signal), sampler.capture(given))
            yield from _trials(signal, None, given, values, threshold)


def cross_validated(
    sampler: Sampler, rows: Sequence[Row], generated: Sequence[Row], splits: Sequence[str]
) -> Iterator[Trial]:
    for split, (signal, detector) in product(dict.fromkeys(splits), detectors_for(rows).items()):
        given, extra = rows_for(detector.TASK, rows), rows_for(detector.TASK, generated)
        if any(row.label for row in given):
            found = held_out_scores(detector, sampler.capture(given), split, sampler.capture(extra))
            yield from _trials(signal, split, given, found, None)


def _trials(
    signal: str, split: str | None, rows: list[Row], values: np.ndarray, threshold: float | None
) -> Iterator[Trial]:
    for spans, column in zip((True, False), values.T, strict=True):
        others = baselines(detector_of(signal).TASK, rows, spans, split or "group")
        yield Trial(signal, split, spans, rows, {signal: column, **others}, threshold)
