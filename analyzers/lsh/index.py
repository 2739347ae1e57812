"""The hash codes of a growing list of keys."""

import torch
from torch import Tensor

from analyzers.kernels.simhash import BITS, hyperplanes, simhash

SINKS = 4  # first tokens. Their keys are unlike all others, so they are always read
BLOCK = 128  # consecutive keys that share one centre
PAGE = 8192  # keys in one set of sorted tables
HASH_CHUNK = 2048  # keys hashed at once


class GrowingTensor:
    """A tensor that grows along one axis, at an amortised constant cost."""

    def __init__(self, dim: int, multiple: int = 1) -> None:
        self.dim = dim
        self.multiple = multiple  # `room` is allocated in multiples of this length
        self.length = 0
        self.room = torch.zeros(0)  # contiguous, and longer than what it holds

    @property
    def tensor(self) -> Tensor:
        return self.room.narrow(self.dim, 0, self.length)

    def append(self, more: Tensor) -> None:
        length = self.length + more.shape[self.dim]
        frozen = self.room.is_inference() and not torch.is_inference_mode_enabled()
        if frozen or not self.length or length > self.room.shape[self.dim]:
            shape = list(more.shape)
            shape[self.dim] = -(-(length + length // 8) // self.multiple) * self.multiple
            old, self.room = self.room, more.new_empty(shape)
            if self.length:
                self.tensor.copy_(old.narrow(self.dim, 0, self.length))
        self.room.narrow(self.dim, self.length, length - self.length).copy_(more)
        self.length = length


class Index:
    """Nothing about a key depends on a later one, so it is the same however the keys arrive.

    Keys bunch on one side of the queries, and would all hash alike if they were not centred. A
    block's centre is the mean of the keys before it, less the sinks and any padding.
    """

    def __init__(self, tables: int, bits: int, seed: int) -> None:
        self.tables, self.bits, self.seed = tables, bits, seed
        self.codes = GrowingTensor(3, 64)  # uint8 [batch, key heads, tables, length], GPU-aligned
        self.norms = GrowingTensor(2)  # [batch, key heads, length], of the centred keys
        self.centres = GrowingTensor(2)  # [batch, key heads, blocks, dim]
        # The sorted tables, built as decoding needs them: each full page's keys in the order of
        # their codes, and where each code starts. Both int16 [pages, batch, key heads, tables, n].
        self.order, self.starts = GrowingTensor(0), GrowingTensor(0)
        self.total = self.real_count = torch.zeros(())  # running sum and count, for the centres

    @property
    def length(self) -> int:
        return self.norms.length

    def hash(self, vectors: Tensor) -> Tensor:
        """[..., n, dim] gives uint8 [..., tables, n]."""
        planes = hyperplanes(self.tables, vectors.shape[-1], self.seed, vectors.device)
        return simhash(vectors.detach().float(), planes) >> (BITS - self.bits)

    def extend(self, keys: Tensor, real: Tensor | None, device: torch.device) -> None:
        """Hash the new ones of all `keys`, on `device`. `real` is [batch, length]: not padding."""
        for start in range(self.length, keys.shape[2], HASH_CHUNK):
            new = keys[:, :, start : start + HASH_CHUNK].detach().float()
            here = new.new_ones(new.shape[::2]) if real is None else real[:, start:][:, :HASH_CHUNK]
            self._add_centres(new, here[:, None, :, None].float(), start)
            blocks = torch.arange(start, start + new.shape[2], device=new.device) // BLOCK
            centred = new - self.centres.tensor[:, :, blocks]
            self.codes.append(self.hash(centred.to(device)).to(keys.device))
            self.norms.append(centred.norm(dim=-1))

    def _add_centres(self, new: Tensor, real: Tensor, start: int) -> None:
        real_count = self.real_count + real.cumsum(2)
        terms = new.where((real > 0) & (real_count > SINKS), 0)
        totals = self.total + terms.cumsum(2)
        before = totals.roll(1, 2)
        before[:, :, :1] = self.total
        means = before / (real_count - real - SINKS).clamp(min=1)
        self.centres.append(means[:, :, -start % BLOCK :: BLOCK])
        self.total, self.real_count = totals[:, :, -1:].clone(), real_count[:, :, -1:].clone()
