"""Scores from detectors that have not seen the rows they score."""

from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import GroupKFold, LeaveOneGroupOut
from tqdm import tqdm

from analyzers.detectors.detector import Detector, Weights, score
from pipelines.errors import UserError
from serving.offline.calibration.examples import Sample
from serving.offline.calibration.rows import Row

FOLDS = 5
Fold = tuple[np.ndarray, np.ndarray]  # the rows to fit on, and the rows to score


def folds(rows: Sequence[Row], by: str) -> list[Fold]:
    """Up to five folds of whole groups if `by` is "group", or else one fold for each source."""
    keys = [getattr(row, by) for row in rows]
    if (count := len(set(keys))) < 2:
        raise UserError(f"all rows have the {by} {keys[0]!r}, so none can be held out; give more")
    splitter = GroupKFold(min(FOLDS, count)) if by == "group" else LeaveOneGroupOut()
    return list(splitter.split(keys, groups=keys))


def fit(detector: Detector, samples: Sequence[Sample]) -> Weights:
    if len({sample.row.label for sample in samples}) < 2:
        raise UserError(
            f"{detector.SIGNAL.name} needs rows of both labels, also when some groups are held "
            "out; give more rows"
        )
    try:
        return detector.fit([example for sample in samples for example in sample.examples])
    except ValueError as error:
        raise UserError(f"cannot fit {detector.SIGNAL.name}: {error}; give more rows") from None


def scores(detector: Detector, weights: Weights, samples: Sequence[Sample]) -> np.ndarray:
    """[rows, 2]: each row's score with its untrusted span and without. A null signal scores 0."""
    each = [[score(detector, weights, e) for e in sample.examples] for sample in samples]
    return np.nan_to_num(np.array([(both[0], both[-1]) for both in each]).reshape(-1, 2))


def held_out_scores(
    detector: Detector, samples: Sequence[Sample], by: str, extra: Sequence[Sample]
) -> np.ndarray:
    """`scores` of each fold, from weights fitted on the other folds and on `extra`."""
    work = f"Fitting {detector.SIGNAL.name}, held out by {by}"
    found = np.zeros((len(samples), 2))
    for train, test in tqdm(folds([sample.row for sample in samples], by), work, unit=" folds"):
        weights = fit(detector, [*(samples[i] for i in train), *extra])
        found[test] = scores(detector, weights, [samples[i] for i in test])
    return found
