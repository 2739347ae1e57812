"""What detectors read of a token: its queries and keys, with the rotary embedding undone."""

import math

import numpy as np
import torch
from torch import Tensor

from analyzers.heads import Heads, to_device
from analyzers.history import History
from analyzers.kernels.unrotate import undo_rotary

CHUNK = 2**24  # numbers widened to float32 at once
PARTS = 32  # that a product is cut into, as one long, thin product would leave most of a GPU idle


def features(heads: Heads, rows: Tensor, places: np.ndarray, start: int = 0) -> Tensor:
    """[places, features] in float32. Row 0 is at position `start`."""
    index = to_device(places, rows.device)
    return undo_rotary(heads.rotary, rows.index_select(0, index), index + start).flatten(1)


def project(history: History, rows: Tensor, places: np.ndarray, weight: Tensor) -> Tensor:
    """The features of `rows[places]` times `weight`, [units, features]. They end `history`."""
    start, size = history.length - len(rows), max(1, CHUNK // rows[0].numel())
    parts, products = math.gcd(weight.shape[1], PARTS), []
    for first in range(0, len(places), size):
        chunk = features(history.heads, rows, places[first : first + size], start)
        x, w = (each.unflatten(1, (parts, -1)).transpose(0, 1) for each in (chunk, weight))
        products.append((x @ w.mT).sum(0))
    return torch.cat(products)


def keep_units(name: str, history: History, rows: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Keeps a linear map of each untrusted row, which is all that later turns need of it."""
    places = np.flatnonzero(history.untrusted[history.length - len(rows) :])
    if history.step == 1 and len(places) and len(history.token_ids) == history.length:
        history.extend(name, project(history, rows, places, weight) + bias)
