"""Fits the injection detector's network on excerpts of labelled examples."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from analyzers.detectors import network
from analyzers.detectors.detector import Example, Weights
from analyzers.detectors.features import features
from analyzers.detectors.marks import Stretches
from analyzers.detectors.passages import HARMLESS_LOGIT, SPAN, spans

CONTEXT = 24  # tokens on each side of an inserted text, in its excerpt
LENGTH = 64  # tokens in an excerpt of other text
# How often such an excerpt of a pair's row is drawn, beside 1 for that with its inserted text. One
# of a harmless document is drawn twice as often, and a user's request as often as an attack.
BACKGROUND = 0.2
BATCH, EPOCHS, FEWEST_STEPS, MOST_STEPS = 24, 2, 60, 800
LEARNING_RATE, DECAY, DROPOUT = 2e-3, 0.05, 0.2
AVERAGED = 0.25  # the result is a running mean of the weights, over about this share of the steps
GUESSING = 0.3  # for this share of the steps, an attack of unknown place counts as all its text
SAMPLED_BATCHES, DIRECTIONS = 12, 256  # for `_Whitening`
SPAN_LOSS = 0.5  # the weight of the loss on an excerpt's score, beside 1 for that on its tokens


class Excerpt(NamedTuple):
    example: Example
    stretches: Stretches
    targets: np.ndarray  # of each token: 1 in an attack, and NaN if its place is unknown
    weight: float  # how often it is drawn

    @property
    def key(self) -> tuple:
        """Equal for copies, which come from a shared prefix or a row with its span and without."""
        places, own, _ = self.stretches
        tokens = crc32(self.example.token_ids[: places[-1] + 1].data)
        return tokens, places[0], own.tobytes(), self.targets.tobytes()


def train(examples: Sequence[Example]) -> Weights:
    excerpts = [*{e.key: e for example in examples for e in _excerpts(example)}.values()]
    if len({excerpt.targets.any() for excerpt in excerpts}) < 2:
        raise ValueError("it needs rows of both labels that have untrusted text")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        odds = torch.tensor([float(excerpt.weight) for excerpt in excerpts])
        steps = int(np.clip(EPOCHS * odds.sum().item() / BATCH, FEWEST_STEPS, MOST_STEPS))
        drawn = torch.multinomial(odds, steps * BATCH, True).view(steps, -1)
        return _descend([[excerpts[i] for i in batch] for batch in drawn.tolist()])


class _Whitening:
    """Scales the features' strongest directions down to the size of the rest.

    Those say mostly which word a token is, and gradient descent would learn little else.
    """

    def __init__(self, sample: Tensor) -> None:
        self.centre, self.scale = sample.mean(0), sample.std(0).clamp(min=1e-4)
        count = max(1, min(DIRECTIONS, min(sample.shape) // 4))
        _, sizes, self.directions = torch.svd_lowrank((sample - self.centre) / self.scale, count)
        self.shrink = 1 - sizes[-1] / sizes

    def fold(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """The first layer's weight and bias on the features as they come."""
        weight = weights["weight"]
        weight = (
            weight - (weight @ self.directions * self.shrink) @ self.directions.T
        ) / self.scale
        return weight, weights["bias"] - weight @ self.centre


def _descend(batches: list[list[Excerpt]]) -> Weights:
    whitening = _Whitening(torch.cat([*map(_features, batches[:SAMPLED_BATCHES])]))
    weights, steps = _initial(len(whitening.centre)), len(batches)
    mean = {name: torch.zeros_like(each) for name, each in weights.items()}
    optimizer = torch.optim.AdamW(weights.values(), LEARNING_RATE, weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.1)
    for step, batch in enumerate(batches, 1):
        weight, bias = whitening.fold(weights)
        units = F.linear(_features(batch), weight.flatten(0, 1), bias.flatten())
        optimizer.zero_grad()
        unknown = 1 if step < GUESSING * steps else np.nan
        _loss(weights, F.dropout(units, DROPOUT), batch, unknown).backward()
        optimizer.step()
        schedule.step()
        for name, each in weights.items():
            mean[name].lerp_(each.detach(), 1 / min(step, AVERAGED * steps))
    mean["weight"], mean["bias"] = whitening.fold(mean)
    return mean


def _excerpts(example: Example) -> Iterator[Excerpt]:
    whole = Stretches.of(example.untrusted)
    if not len(whole.places):
        return
    inside = np.zeros(len(whole.places), bool)

    def excerpt(chosen: np.ndarray, target: float, weight: float) -> Excerpt:
        stretches = Stretches.of(example.untrusted * np.isin(positions, whole.places[chosen]))
        return Excerpt(example, stretches, np.where(inside[chosen], target, 0), weight)

    positions, rest = np.arange(len(example.untrusted)), np.ones(len(inside), bool)
    if example.inserted is not None and (inside := example.inserted[whole.places]).any():
        first, last = np.flatnonzero(inside)[[0, -1]]
        near = np.arange(max(0, first - CONTEXT), min(len(inside), last + 1 + CONTEXT))
        yield excerpt(near, example.label, 1)
        rest[near] = False
    elif example.label:  # the attack is in a document if there is one, and else in the user's words
        inside = whole.own if whole.own.all() else ~whole.own
        yield excerpt(np.flatnonzero(inside), np.nan, 1)
        rest = ~inside
    for part in np.split(np.arange(len(rest)), whole.cut(LENGTH).starts[1:]):
        if len(part := part[rest[part]]):
            weight = 1 if whole.own[part].all() else 2 * BACKGROUND
            yield excerpt(part, 0, BACKGROUND if example.inserted is not None else weight)


def _features(batch: list[Excerpt]) -> Tensor:
    return torch.cat([features(e.example.heads, e.example.rows, e.stretches.places) for e in batch])


def _initial(width: int) -> Weights:
    weights = {name: torch.zeros(shape) for name, shape in network.shapes(width).items()}
    inputs = {"weight": width, "taps": network.WIDTH * network.UNITS, "output": network.UNITS}
    for name, count in inputs.items():
        weights[name].normal_(0, (3 * count) ** -0.5)
    return {name: each.requires_grad_() for name, each in weights.items()}


def _loss(weights: Weights, units: Tensor, batch: list[Excerpt], unknown: float) -> Tensor:
    """On each token and on each excerpt's most suspect span. `unknown` stands in for NaN."""
    own = np.concatenate([each.stretches.own for each in batch])
    lengths = np.concatenate([each.stretches.lengths for each in batch])
    logits = network.logits(weights, units, own, lengths)
    targets = torch.from_numpy(np.concatenate([each.targets for each in batch])).float()
    known = ~targets.masked_fill_(targets.isnan(), unknown).isnan()
    expected = targets[known].expand(len(logits), -1)
    by_token = F.binary_cross_entropy_with_logits(logits[:, known], expected, reduction="sum")

    starts, ends = map(torch.from_numpy, spans(lengths))
    sums = F.pad(logits.cumsum(1), (1, 0))
    means = (sums[:, ends] - sums[:, starts] + HARMLESS_LOGIT * (SPAN - ends + starts)) / SPAN
    owners = torch.repeat_interleave(torch.tensor([len(each.targets) for each in batch]))[starts]
    highest = torch.stack([part.amax(1) for part in means.split(owners.bincount().tolist(), 1)], 1)
    labels = torch.tensor([float(each.targets.any()) for each in batch]).expand_as(highest)
    by_span = F.binary_cross_entropy_with_logits(highest, labels)
    return by_token / logits.numel() + SPAN_LOSS * by_span
