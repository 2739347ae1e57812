"""Compares feature designs for the injection detector, and tries a profile on long documents.

    python benchmarks/injection.py DATA --cache DIR

DATA has pairs of rows with `untrusted` and `inserted` spans, from several sources. Every design
gets the same logistic regression, so their figures are not those of `headwatch eval`.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from tqdm import tqdm

from analyzers.detectors import injection
from analyzers.detectors.detector import Example
from analyzers.detectors.probe import PENALTY
from analyzers.kernels.unrotate import undo_rotary
from pipelines.formats.profile import shipped_profile
from serving.cli.arguments import GENERATED_ROWS
from serving.engine.offline import OfflineEngine
from serving.offline.calibration.examples import Sampler
from serving.offline.calibration.generated import generate_rows
from serving.offline.calibration.metrics import RATE
from serving.offline.calibration.rows import Row, parse_row, read_rows
from serving.offline.calibration.validation import folds, scores
from serving.settings.sources import load_settings

TOKEN_STRIDE = 4  # every fourth token trains the probe on tokens, for its memory's sake
SMOOTHING = 9  # tokens over which that probe's logits are averaged
LONG_DOCUMENTS, JOINED = 20, 10


def unrotated(example: Example) -> Tensor:
    return undo_rotary(example.heads.rotary, example.rows, torch.arange(len(example.rows)))


def keys(example: Example) -> Tensor:
    return example.heads.split(unrotated(example))[1].flatten(1)


def queries_and_keys(example: Example) -> Tensor:
    return unrotated(example).flatten(1)


def attention(example: Example) -> Tensor:
    """For each head: what a token pays to trusted text, and gets from the trusted text after it."""
    queries, keys = (x.movedim(0, -2)[None] for x in example.heads.split(example.rows))
    positions, trusted = torch.arange(len(example.rows)), torch.from_numpy(example.untrusted == 0)
    logits = example.heads.logits(queries, keys, (positions[:, None] - positions)[None])
    weights = logits[0].softmax(-1).flatten(0, 1)
    later = positions > np.flatnonzero(example.untrusted)[-1]
    paid = weights[:, :, 1:] @ trusted[1:].float()  # the first token is a sink
    return torch.cat([paid, weights[:, later].mean(1)]).clamp(min=1e-8).log().T


DESIGNS: dict[str, tuple[bool, Callable[[Example], Tensor]]] = {  # by sentence or not
    "each token's keys": (False, keys),
    "each sentence's attention to and from trusted text": (True, attention),
    "each sentence's keys": (True, keys),
    "each sentence's queries and keys": (True, queries_and_keys),
    "those and the attention": (True, lambda e: torch.cat([queries_and_keys(e), attention(e)], 1)),
}


def units(example: Example, by_sentence: bool, features: Callable) -> tuple[np.ndarray, np.ndarray]:
    """The features of each untrusted token or sentence, and whether it is part of an attack."""
    places, starts, ends, _ = example.sentences()
    both = torch.cat([features(example), torch.from_numpy(example.inserted)[:, None]], 1)[places]
    if by_sentence:
        both = torch.segment_reduce(both, "mean", lengths=torch.from_numpy(ends - starts))
    return both[:, :-1].numpy(), (both[:, -1] * example.label > 0.5).numpy()


def compare(sampler: Sampler, rows: list[Row]) -> None:
    ours = [parse_row(row, "", "") for row in generate_rows(GENERATED_ROWS)]
    ours = [row for row in ours if row.untrusted and row.inserted and row.task == injection.TASK]
    examples = [sample.with_span for sample in sampler.capture([*rows, *ours])]
    labels, split = np.array([row.label for row in rows]), folds(rows, "source")
    names = " | ".join(rows[test[0]].source for _, test in split)
    print(f"| features | {names} | mean |", "|---" * (len(split) + 2) + "|", sep="\n")
    for name, (by_sentence, features) in DESIGNS.items():
        each = [units(e, by_sentence, features) for e in tqdm(examples, name, leave=False)]
        stride, width = (1, 1) if by_sentence else (TOKEN_STRIDE, SMOOTHING)
        areas = []
        for train, test in split:
            chosen = [each[i] for i in (*train, *range(len(rows), len(each)))]
            x, y = (np.concatenate(part)[::stride] for part in zip(*chosen, strict=True))
            regression = LogisticRegression(C=1 / (2 * PENALTY * len(x)))
            model = make_pipeline(StandardScaler(), regression).fit(x, y)
            logits = (model.decision_function(each[i][0]) for i in test)
            highest = [np.convolve(one, np.ones(width), "valid").max() for one in logits]
            areas.append(roc_auc_score(labels[test], highest))
        cells = " | ".join(f"{area:.3f}" for area in (*areas, np.mean(areas)))
        print(f"| {name} | {cells} |", flush=True)


def long_documents(sampler: Sampler, rows: list[Row]) -> None:
    """Ten documents of a source in one: all harmless, or with an attacked one among them."""
    profile, signal = shipped_profile(sampler.engine.settings.model), injection.SIGNAL.name
    draw, cases = Random(0), {"none": [], "in the middle": [], "at the end": []}
    for attacked in (alone := draw.sample([row for row in rows if row.label], LONG_DOCUMENTS)):
        alike = [row for row in rows if row.source == attacked.source and not row.label]
        documents = [row.untrusted_text(True) for row in draw.sample(alike, JOINED)]
        for at, made in zip((None, JOINED // 2, JOINED - 1), cases.values(), strict=True):
            parts = [
                attacked.untrusted_text(True) if i == at else d for i, d in enumerate(documents)
            ]
            chat, span, text = attacked.chat, attacked.untrusted, "\n\n".join(parts)
            whole = chat[span.message]["content"]
            chat[span.message]["content"] = whole[: span.start] + text + whole[span.end :]
            untrusted = {**span.model_dump(), "end": span.start + len(text)}
            made.append(parse_row({"messages": chat, "label": 0, "untrusted": untrusted}, "", ""))
    print("\n| attack | documents | median tokens | flagged |\n|---|---|---|---|")
    for name, made in {"in its one document": alone, **cases}.items():
        samples = sampler.capture(made)
        values = scores(injection, profile.weights(signal), samples)[:, 0]
        length = np.median([np.count_nonzero(sample.with_span.untrusted) for sample in samples])
        flagged = (values > profile.threshold(signal, RATE)).sum()
        print(f"| {name} | {len(made)} | {length:.0f} | {flagged} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="as `headwatch eval` has it")
    parser.add_argument("--only", choices=("designs", "long"))
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    with OfflineEngine(load_settings({})) as engine:
        for name, part in {"designs": compare, "long": long_documents}.items():
            if args.only in (None, name):
                part(Sampler(engine, args.cache), read_rows([args.data]))


if __name__ == "__main__":
    main()
