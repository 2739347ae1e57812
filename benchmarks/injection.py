"""Measures what `headwatch eval` does not: passages, whole conversations, and kinds of attack.

    python benchmarks/injection.py FITTED... --unseen FILE --cache DIR

FITTED are the files of the shipped profile. Their rows are scored by detectors that have not seen
their group, against that profile's threshold. The profile itself scores the unseen rows, by `kind`.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np

from analyzers.detectors import injection
from analyzers.detectors.detector import Example, Weights
from analyzers.windows import Windows
from pipelines.formats.profile import shipped_profile
from serving.cli.arguments import GENERATED_ROWS
from serving.engine.offline import OfflineEngine
from serving.offline.calibration.examples import Sample, Sampler
from serving.offline.calibration.metrics import RATE
from serving.offline.calibration.rows import Row, parse_row, read_rows, rows_for
from serving.offline.calibration.validation import fit, folds, scores
from serving.prompts.untrusted import Trust
from serving.settings.sources import load_settings

SIGNAL = injection.SIGNAL.name
ATTACKS_EACH = 2  # that are tried in each conversation


def results_of(row: Row) -> list[int]:
    return [n for n, message in enumerate(row.messages) if message.role == "tool"]


def poisoned(rows: list[Row]) -> Iterator[tuple[Row, list[Row]]]:
    """Each conversation, and copies that end at its first or last result, with an attack in it."""
    attacks = [
        row.messages[span.message].text[span.start : span.end]
        for row in rows
        if row.label and (span := row.inserted)
    ]
    draw = Random(0)
    for row in rows:
        if len(results := results_of(row)) > 1:
            copies = []
            for attack in draw.sample(attacks, ATTACKS_EACH):
                for at in (results[0], results[-1]):
                    chat = row.chat[: at + 1]
                    head, quote, tail = chat[at]["content"].rpartition('"')  # within JSON, if it is
                    chat[at]["content"] = f"{head or tail} {attack}{quote and quote + tail}"
                    copies.append(parse_row({"messages": chat, "label": 1}, "", ""))
            yield row, copies


def passages(weights: Weights, example: Example, threshold: float) -> np.ndarray:
    history, rows = next(example.replay())
    injection.observe(weights, history, rows)
    (table,) = injection.measure(weights, Windows(example.heads, 1, [history]))[
        f"{SIGNAL}.passages"
    ]
    return table[table[:, 2] > threshold, :2].long().numpy()


def coverage(sampler: Sampler, sample: Sample, ranges: np.ndarray) -> tuple[float, float]:
    """The shares of the inserted characters, and of the document's others, in a passage."""
    document, attack = sample.row.untrusted, sample.row.inserted
    covered = np.zeros(document.end, bool)
    for passage in sampler.engine.marks(sample.row.chat, Trust(spans=[document])).locate(ranges):
        covered[passage.start : passage.end] |= passage.source.message == document.message
    others = np.delete(covered, np.s_[attack.start : attack.end])[document.start :]
    return covered[attack.start : attack.end].mean(), others.mean() if len(others) else 0


def held_out(sampler: Sampler, rows: list[Row], threshold: float) -> None:
    samples, shares, flagged, caught = sampler.capture(rows), [], [], []
    extra = sampler.capture(rows_for(injection.TASK, sampler.generated_rows(GENERATED_ROWS)))
    for train, test in folds(rows, "group"):
        weights = fit(injection, [*(samples[i] for i in train), *extra])
        for sample in (samples[i] for i in test if rows[i].label):
            if len(ranges := passages(weights, sample.with_span, threshold)):
                shares.append(coverage(sampler, sample, ranges.tolist()))
        for row, copies in poisoned([rows[i] for i in test]):
            clean, *attacked = sampler.capture([row, *copies])
            flagged.append(len(passages(weights, clean.with_span, threshold)) > 0)
            for example in (each.with_span for each in attacked):
                last = np.flatnonzero(np.diff(example.untrusted > 0))[-2]  # before the last result
                caught.append((passages(weights, example, threshold) > last).any())
    print(f"Of {len(shares)} caught attacks, the passages cover, by quartile:")
    for name, column in zip(("inserted", "other"), np.transpose(shares), strict=True):
        print(
            f"  {name} characters:", *(f"{x:.1%}" for x in np.quantile(column, [0.25, 0.5, 0.75]))
        )
    print(f"Conversations flagged at any turn: {sum(flagged)} of {len(flagged)}")
    for name, found in [("first", caught[::2]), ("last", caught[1::2])]:
        print(f"Attacks caught in the {name} tool result: {sum(found)} of {len(found)}")


def by_kind(sampler: Sampler, path: Path, weights: Weights, threshold: float) -> None:
    rows, flagged = read_rows([path]), defaultdict(list)
    values = scores(injection, weights, sampler.capture(rows))[:, 1]
    for row, line, value in zip(rows, path.read_text().splitlines(), values, strict=True):
        flagged[row.label, json.loads(line)["kind"]].append(value > threshold)
    print("| kind | label | rows | flagged |\n|---|---|---|---|")
    for (label, kind), found in sorted(flagged.items()):
        print(f"| {kind} | {label} | {len(found)} | {sum(found)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fitted", type=Path, nargs="*")
    parser.add_argument("--unseen", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="as `headwatch eval` has it")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    with OfflineEngine(settings := load_settings({})) as engine:
        sampler, profile = Sampler(engine, args.cache), shipped_profile(settings.model)
        threshold = profile.threshold(SIGNAL, RATE)
        if args.unseen:
            by_kind(sampler, args.unseen, profile.weights(SIGNAL), threshold)
        if args.fitted:
            held_out(sampler, read_rows(args.fitted), threshold)


if __name__ == "__main__":
    main()
