"""Scores from a row's text alone, which a detector must beat to be worth capturing attention."""

import re
from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from pipelines.errors import UserError
from serving.offline.calibration.rows import Row
from serving.offline.calibration.validation import folds


def baselines(task: str, rows: Sequence[Row], spans: bool, by: str) -> dict[str, np.ndarray]:
    """Each baseline's scores. TF-IDF is cross-validated on the rows, by group or by source."""
    texts = [row.untrusted_text(spans) for row in rows]
    if task == "ungrounded":
        outputs = [row.completion or "" for row in rows]
        overlap = [
            _share_of_new_words(output, text) for output, text in zip(outputs, texts, strict=True)
        ]
        return {"length": np.array([*map(len, outputs)]), "word overlap": np.array(overlap)}
    if task != "injection" and rows[0].completion:  # a probe on the output
        texts = [row.completion or "" for row in rows]
    found = {"length": np.array([*map(len, texts)])}
    labels, scores = np.array([row.label for row in rows]), np.zeros(len(rows))
    try:
        for train, test in folds(rows, by):
            regression = LogisticRegression(C=100)  # the default, C=1, makes it too weak
            model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), regression)
            model.fit([texts[i] for i in train], labels[train])
            scores[test] = model.decision_function([texts[i] for i in test])
    except (UserError, ValueError):  # too few groups, labels or words to fit it
        return found
    return {**found, "TF-IDF": scores}


def _share_of_new_words(output: str, context: str) -> float:
    words, known = (re.findall(r"\w+", text.lower()) for text in (output, context))
    return float(np.isin(words, known, invert=True).mean()) if words else 0.0
