"""Reads injections with a profile of version 1 or 2, whose weights judge whole sentences.

Such a profile has a probe for documents and one for a user's own words. Each is the mean of a
logistic regression and a network with one hidden layer, on a sentence's mean queries and keys.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from analyzers.detectors.detector import Weights
from analyzers.detectors.marks import Stretches
from analyzers.detectors.syntax import stops
from analyzers.heads import to_device

SHORT = 4  # tokens; a run of shorter sentences is one sentence
LONG = 48  # tokens; a longer sentence is cut into equal parts
# A few tokens say little, so each sentence is padded with at least PADDING harmless ones.
PADDING, PADDED_LENGTH, HARMLESS_LOGIT = 2, 6, -4.0
TAIL_MARGIN = 2.0  # off the logit of a sentence's tail, scored as an attack may start mid-sentence
OWN_MARGIN = 1.5  # off the logit in users' own messages, where attacks are rarer than in fitting
# More sentences are more chances of a false alarm: the logit falls with the excess's logarithm.
USUAL_SENTENCES, LENGTH_PENALTY = 128, 0.25


def split(kinds: np.ndarray, token_ids: np.ndarray, stretches: Stretches) -> Stretches:
    """The stretches, cut into sentences."""
    ends = np.flatnonzero(stops(kinds, token_ids[stretches.places])) + 1
    cuts = np.union1d(ends, stretches.starts[1:])
    long = np.diff(cuts, prepend=0, append=len(stretches.places)) >= SHORT
    starts = np.union1d(cuts[long[:-1] | long[1:]], stretches.starts)
    return stretches._replace(starts=starts).cut(LONG)


def passages(
    weights: Weights, units: Tensor, token_ids: np.ndarray, stretches: Stretches
) -> np.ndarray:
    """As `passages.find`, with each sentence's most suspect tail. `units` are of both probes."""
    sentences, tokens = split(weights["kinds"].numpy(), token_ids, stretches), np.arange(len(units))
    sizes = sentences.lengths
    firsts, lasts = (each.repeat(sizes) for each in (sentences.starts, sentences.starts + sizes))
    ends, lengths, own = to_device(np.stack([lasts, lasts - tokens, sentences.own]), units.device)
    units = units.unflatten(1, (2, -1)).take_along_dim(own[:, None, None], 1)[:, 0]
    # A GPU sums in parallel only along the last axis.
    sums = F.pad(units.T.double().contiguous().cumsum(-1), (1, 0)).T
    means = (sums[ends] - sums[:-1]) / lengths[:, None]
    found = means[:, 0] + (F.gelu(means[:, 1:]) * weights["output"][own]).sum(-1)
    padding = torch.clamp(PADDED_LENGTH - lengths, min=PADDING)
    padded = (found * lengths + padding * HARMLESS_LOGIT) / (lengths + padding)
    logits = padded.cpu().numpy() - OWN_MARGIN * sentences.own - TAIL_MARGIN * (tokens > firsts)
    logits -= LENGTH_PENALTY * np.log(max(1, len(sizes) / USUAL_SENTENCES))
    worst = np.lexsort((-logits, firsts))[sentences.starts]
    edges = sentences.places[worst], sentences.places[lasts[worst] - 1] + 1
    return np.stack([*edges, logits[worst], *edges], 1)
