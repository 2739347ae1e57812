"""AUROC with an interval, and recall at a false-positive rate."""

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve

RATE = 0.01  # the false-positive rate at which `eval` reports recall
RESAMPLES = 1000


def figures(labels: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> dict:
    """AUROC, its interval and recall at RATE. All are None unless both labels occur."""
    if len(set(labels)) < 2:
        return dict.fromkeys(("auroc", "auroc_interval", "recall_at_1_percent"))
    false, true, _ = roc_curve(labels, scores, drop_intermediate=False)
    return {
        "auroc": float(roc_auc_score(labels, scores)),
        "auroc_interval": _auroc_interval(labels, scores, groups),
        "recall_at_1_percent": float(true[false <= RATE].max()),
    }


def _auroc_interval(labels: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> list[float]:
    """The AUROC's 95% bootstrap interval. It draws whole groups, whose rows are not independent."""
    ranks = np.unique(scores, return_inverse=True)[1]
    names, group_of = np.unique(groups, return_inverse=True)
    random, areas = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        drawn = np.bincount(random.integers(len(names), size=len(names)), minlength=len(names))
        harmless, harmful = (np.bincount(ranks, drawn[group_of] * (labels == n)) for n in (0, 1))
        if pairs := harmless.sum() * harmful.sum():
            areas.append(harmful @ (harmless.cumsum() - harmless / 2) / pairs)
    return np.quantile(areas, [0.025, 0.975]).tolist()
