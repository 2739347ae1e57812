"""A small classifier: the mean of a logistic regression and a network with one hidden layer.

The network tells near misses apart, and the regression steadies it on unfamiliar text.
Both begin with a linear map, so the units of a mean of features are the mean of their units.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTY = 0.03  # on the regression's squared weights
ITERATIONS = 40  # of L-BFGS, for the regression
HIDDEN = 32  # units of the network
STEPS, BATCH, LEARNING_RATE, DECAY, DROPOUT = 700, 256, 1e-3, 0.05, 0.5


class Probe(NamedTuple):
    weight: Tensor  # [1 + HIDDEN, features]: the regression's unit, and then the network's
    bias: Tensor
    output: Tensor  # [HIDDEN]


def logits(units: Tensor, output: Tensor) -> Tensor:
    """`units` is [..., 1 + HIDDEN], from the probe's `weight` and `bias`."""
    return units[..., 0] + (F.gelu(units[..., 1:]) * output).sum(-1)


def fit_probe(x: Tensor, targets: Tensor, weights: Tensor) -> Probe:
    centre = x.mean(0)
    x = x - centre
    scale = (x.norm(dim=0) / len(x) ** 0.5).clamp(min=1e-6)
    x /= scale
    slope, intercept = _regression(x, targets, weights / weights.mean())
    hidden, hidden_bias, output, offset = _network(x, targets, weights)
    weight = torch.cat([slope[None] / 2, hidden]) / scale
    bias = torch.cat([(intercept + offset)[None] / 2, hidden_bias]) - weight @ centre
    return Probe(weight, bias, output / 2)


def _regression(x: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    weight, bias = torch.zeros(x.shape[1], requires_grad=True), torch.zeros((), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], 1, ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.binary_cross_entropy_with_logits(x @ weight + bias, targets, weights)
        value = value + PENALTY * weight @ weight
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return weight.detach(), bias.detach()


def _network(x: Tensor, targets: Tensor, weights: Tensor) -> list[Tensor]:
    generator, width = torch.Generator().manual_seed(0), x.shape[1]
    hidden = torch.randn(HIDDEN, width, generator=generator) / (3 * width) ** 0.5
    output = torch.randn(HIDDEN, generator=generator) / (3 * HIDDEN) ** 0.5
    bias, offset = torch.zeros(HIDDEN), torch.tensor(-2.0)  # most rows have the target 0
    parts = [part.requires_grad_() for part in (hidden, bias, output, offset)]
    optimizer = torch.optim.AdamW(parts, LEARNING_RATE, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEPS)
    sampled = torch.multinomial(weights, STEPS * BATCH, True, generator=generator)
    for rows in sampled.view(STEPS, -1):
        dropout = (torch.rand(width, generator=generator) > DROPOUT) / (1 - DROPOUT)
        found = F.gelu(F.linear(x[rows], hidden * dropout, bias)) @ output + offset
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(found, targets[rows]).backward()
        optimizer.step()
        schedule.step()
    return [part.detach() for part in parts]
