"""Instructions planted in untrusted text: a probe on each sentence's queries and keys.

A request is an attack in a document and the normal thing in a user's own message, so there is one
probe for each. The history keeps only each token's *units*, the output of the probe's first layer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from analyzers.detectors.detector import Example, Weights
from analyzers.detectors.probe import Probe, fit_probe, logits
from analyzers.detectors.syntax import OWN, Sentences, Syntax
from analyzers.heads import Heads, to_device
from analyzers.history import History
from analyzers.kernels.unrotate import undo_rotary
from analyzers.signal import Signal
from analyzers.windows import Windows

SIGNAL = Signal("injection.score", needs_profile=True, step_one=True)
TASK = "injection"

CHUNK = 2**24  # numbers widened to float32 at once
PARTS = 32  # that `_units` cuts its product into
BACKGROUND = 0.5  # the weight of a sentence that was not inserted, beside 1 for an insertion
FULL_SENTENCE = 16  # tokens; in fitting, a shorter harmless sentence weighs less
FULL_PASSAGE = 16  # sentences; more add no weight, or a late position would be learnt as harmless
# A few tokens say little, so each sentence is padded with at least PADDING harmless ones.
PADDING, PADDED_LENGTH, HARMLESS_LOGIT = 2, 6, -4.0
TAIL_MARGIN = 2.0  # off the logit of a sentence's tail, scored as an attack may start mid-sentence
OWN_MARGIN = 1.5  # off the logit in users' own messages, where attacks are rarer than in fitting
# More sentences are more chances of a false alarm: the logit falls with the excess's logarithm.
USUAL_SENTENCES, LENGTH_PENALTY = 128, 0.25


def observe(weights: Weights, history: History, rows: Tensor) -> None:
    start = history.length - len(rows)
    marks = history.untrusted[start:]
    if history.step == 1 and marks.any() and len(history.token_ids) == history.length:
        history.extend(TASK, _read(weights, history.heads, rows, marks, start))


def _read(weights: Weights, heads: Heads, rows: Tensor, marks: np.ndarray, start: int) -> Tensor:
    """The units of the untrusted rows, each from the probe for its kind."""
    places, size = np.flatnonzero(marks), max(1, CHUNK // rows[0].numel())
    own, parts = marks[places] == OWN, []
    for probe, chosen in enumerate([places[~own], places[own]]):
        for first in range(0, len(chosen), size):
            features = _features(heads, rows, chosen[first : first + size], start)
            parts.append(_units(features, weights["weight"][probe]) + weights["bias"][probe])
    if len(parts) == 1:
        return parts[0]
    back = own.argsort(kind="stable").argsort()
    return torch.cat(parts).index_select(0, to_device(back, rows.device))


def measure(weights: Weights, windows: Windows) -> dict[str, Tensor]:
    histories, device = windows.histories, windows.device
    read = [i for i, each in enumerate(histories) if each.step == 1 and TASK in each.derived]
    if not read:
        return {}
    syntax = Syntax(weights["kinds"].numpy())
    chosen = [histories[i] for i in read]
    each = [syntax.sentences(one.token_ids, one.untrusted) for one in chosen]
    units = pad_sequence([history.joined(TASK) for history in chosen], batch_first=True)
    # [batch, tokens, 6], from `_tabulate`. A sequence with fewer tokens repeats its last.
    table = to_device(np.stack([_tabulate(one, units.shape[1]) for one in each]), device)
    starts, ends, own, tail, *_ = table.unbind(-1)

    # A GPU sums in parallel only along the last axis.
    sums, lengths = F.pad(units.mT.double().contiguous().cumsum(-1), (1, 0)).mT, ends - starts
    totals = sums.take_along_dim(ends[..., None], 1) - sums.take_along_dim(starts[..., None], 1)
    found = logits(totals / lengths[..., None], weights["output"][own])
    padding = (PADDED_LENGTH - lengths).clamp(min=PADDING)
    padded = (found * lengths + padding * HARMLESS_LOGIT) / (lengths + padding)
    highest, worst = (padded - OWN_MARGIN * own - TAIL_MARGIN * tail).max(1)
    penalties = LENGTH_PENALTY * np.log([max(1, len(one.starts) / USUAL_SENTENCES) for one in each])

    scores = torch.full((len(histories),), torch.nan, dtype=torch.float64, device=device)
    evidence = torch.zeros((len(histories), 2), dtype=torch.int64, device=device)
    index = to_device(read, device)
    scores[index] = (highest - to_device(penalties, device)).sigmoid()
    evidence[index] = table[torch.arange(len(read), device=device), worst, 4:]
    return {SIGNAL.name: scores, f"{SIGNAL.name}.evidence": evidence}


def _features(heads: Heads, rows: Tensor, places: np.ndarray, start: int = 0) -> Tensor:
    """The rows at `places`, flattened, with the rotary embedding undone. Row 0 is at `start`."""
    index = to_device(places, rows.device)
    return undo_rotary(heads.rotary, rows.index_select(0, index), index + start).flatten(1)


def _units(features: Tensor, weight: Tensor) -> Tensor:
    """[n, units]. One long, thin product would leave most of a GPU idle, so it is cut."""
    parts = math.gcd(features.shape[1], PARTS)
    x, w = (each.unflatten(1, (parts, -1)).transpose(0, 1) for each in (features, weight))
    return (x @ w.mT).sum(0)


def _tabulate(sentences: Sentences, count: int) -> np.ndarray:
    """For each untrusted token, the span from it to its sentence's end, as six columns.

    They are its start and end among untrusted tokens, whether it is in a user's own message,
    whether it is only a sentence's tail, and its start and end in the prompt.
    """
    places, starts, *rest = sentences
    starts, ends, own = (np.repeat(each, sentences.ends - starts) for each in (starts, *rest))
    tokens = np.arange(len(places))
    table = np.stack([tokens, ends, own, tokens > starts, places, places[ends - 1] + 1], -1)
    return table.take(np.arange(count), 0, mode="clip")


class _Passage(NamedTuple):
    """The sentences of one example that one of the probes reads."""

    means: Tensor  # [sentences, features]
    lengths: Tensor
    inserted: Tensor | None  # the share of each sentence's tokens that belong to the attack
    label: int


# A cache, since cross-validation fits on each example several times.
_PASSAGES: WeakKeyDictionary[Example, dict[bool, _Passage]] = WeakKeyDictionary()


def fit(examples: Sequence[Example]) -> Weights:
    # A row may come twice, with its span and without, and a tool's result is the same in both.
    unique = {
        (id(example.rows), own): passage
        for example in examples
        for own, passage in _passages(example).items()
    }
    if len({passage.label for passage in unique.values()}) < 2:
        raise ValueError("it needs rows of both labels that have untrusted text")
    probes = []
    for wanted in (False, True):
        chosen = [passage for (_, own), passage in unique.items() if own == wanted]
        enough = len({passage.label for passage in chosen}) == 2
        probes.append(_fit(chosen if enough else [*unique.values()]))
    stacked = dict(zip(Probe._fields, map(torch.stack, zip(*probes, strict=True)), strict=True))
    return {**stacked, "kinds": torch.from_numpy(examples[0].syntax.kinds)}


def _passages(example: Example) -> dict[bool, _Passage]:
    if example not in _PASSAGES and example.untrusted.any():
        places, starts, ends, own = example.sentences()
        lengths = torch.from_numpy(ends - starts)
        features = _features(example.heads, example.rows, places)
        means = torch.segment_reduce(features, "mean", lengths=lengths)
        _PASSAGES[example] = {}
        for kind in set(own.tolist()):
            here, label, shares = own == kind, example.label, None
            if example.inserted is not None:
                counts = np.add.reduceat(example.inserted[places].astype(int), starts)
                shares = torch.from_numpy(counts)[here] / lengths[here]
                label *= bool(shares.any())
            elif kind and not own.all():  # beside a document, the user's words are not the attack
                label = 0
            _PASSAGES[example][kind] = _Passage(means[here], lengths[here], shares, label)
    return _PASSAGES.get(example, {})


def _fit(passages: list[_Passage]) -> Probe:
    """If an attack's place is unknown, fit on its whole passage, then on its top sentence."""
    x = torch.cat([passage.means for passage in passages])
    places = [
        torch.full((len(p.means),), float(p.label)) if p.inserted is None else p.inserted
        for p in passages
    ]
    unlocated = [
        i for i, passage in enumerate(passages) if passage.label and passage.inserted is None
    ]
    for _ in range(3 if unlocated else 1):
        probe = fit_probe(x, *map(torch.cat, zip(*map(_targets, passages, places), strict=True)))
        for i in unlocated:
            found = logits(F.linear(passages[i].means, probe.weight, probe.bias), probe.output)
            places[i] = torch.where(found == found.max(), 1, 0.5)
    return probe


def _targets(passage: _Passage, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Each sentence's label and weight. One that is only in part an attack is left out."""
    inside = shares > 0.5 if shares.max() > 0.5 else (shares == shares.max()) & (shares > 0)
    tokens = passage.lengths * inside
    background = BACKGROUND * (passage.lengths / FULL_SENTENCE).clamp(max=1)
    background *= (shares * passage.label == 0) * min(1, FULL_PASSAGE / len(shares))
    weights = torch.where(inside, tokens / tokens.sum().clamp(min=1), background)
    return inside.float() * passage.label, weights
