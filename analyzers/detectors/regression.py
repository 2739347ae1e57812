"""A logistic regression, for detectors that have more features than examples."""

import torch
import torch.nn.functional as F
from torch import Tensor


def regress(x: Tensor, labels: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The weights and the bias. `penalty` is on the squared weights of standardised `x`."""
    mean, scale = x.mean(0), x.std(0).clamp(min=1e-4)
    x = F.pad((x - mean) / scale, (0, 1), value=1).double()
    weights = x.new_zeros(x.shape[1])

    def loss() -> Tensor:
        logits = x @ weights
        weights.grad = x.T @ (logits.sigmoid() - labels) / len(x) + penalty * weights
        misfit = F.binary_cross_entropy_with_logits(logits, labels.double())
        return misfit + penalty * weights.square().sum() / 2

    torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe").step(loss)
    slopes = weights[:-1].float() / scale
    return slopes, weights[-1].float() - mean @ slopes
