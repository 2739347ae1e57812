"""`LSHAttention`: the settings, and causal attention over a sample of the keys."""

import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Self

import torch
from torch import Tensor

from analyzers.kernels.simhash import BITS
from analyzers.lsh import sampling
from analyzers.lsh.index import PAGE, Index

MAX_HASHES = 250  # a count of collisions is a byte
MAX_PAIRS = 2**22  # of queries and keys, handled at once
# For a long context. Its index then takes just under a third of a cache like Llama's.
TABLES, RATIO = 72, 0.05
# With fewer keys, or fewer bytes of a layer's keys and values, exact attention can be faster.
SHORTEST, LEAST_BYTES = 16_384, 80 * 2**20
# On a GPU, each query reads its own sample, and ranks a key in the time that it takes to read
# RANKING_BYTES. What that leaves unread must pay for a step's further kernels and inputs.
RANKING_BYTES, LEAST_SAVED_BYTES = 16, 160 * 2**20
REFUSED = ("softcap", "s_aux", "position_bias")  # transformers' attention options that LSH lacks
Mask = Tensor | None  # as for torch's SDPA: true where a key may be read, or added to the logits


class LSHAttention:
    """MagicPIG's estimator. Tensors are [batch, heads, length, dim]; K and V may have fewer heads.

    num_hashes: hash tables. More of them find the important keys more surely, and cost more.
    bucket_size: the keys that share a bucket among every 8,192, if they spread evenly. It sets a
        table's bits, of which there are at most 8: so less than 32 acts as 32.
    sample_ratio: the share of the keys that a query reads, the exact ones included.
    recent: the latest keys, which like the first four are always read.
    only_if_faster: whether a cache attends exactly where sampling would be slower.
    """

    def __init__(
        self,
        num_hashes: int = 200,
        bucket_size: int = 64,
        sample_ratio: float = 0.2,
        recent: int = 64,
        seed: int = 0,
        only_if_faster: bool = False,
    ) -> None:
        self.num_hashes = whole("num_hashes", num_hashes, 1, MAX_HASHES)
        self.bucket_size = whole("bucket_size", bucket_size, 1, PAGE // 2)
        self.recent = whole("recent", recent, 0, 2**31)
        self.seed = whole("seed", seed, 0, 2**63 - 1)
        if not isinstance(sample_ratio, Real) or not 0 < float(sample_ratio) <= 1:
            raise ValueError(f"sample_ratio must be above 0 and at most 1, not {sample_ratio!r}")
        self.sample_ratio: float = float(sample_ratio)
        self.only_if_faster: bool = only_if_faster
        self._index: Index | None = None

    @classmethod
    def for_context(cls, n: int) -> Self:
        """Settings for contexts of about `n` tokens. `docs/lsh.md` has the reasons."""
        ratio = 1 if whole("n", n, 1, 2**31) < SHORTEST else RATIO
        return cls(TABLES, 32, ratio, only_if_faster=True)

    @property
    def draw(self) -> sampling.Draw:
        return sampling.Draw(self.sample_ratio, self.recent, self.seed)

    def samples(self, keys: Tensor, values: Tensor, replayed_group: int | None = None) -> bool:
        """Whether a cache's step over one layer's tensors samples them.

        A step that is replayed gives the number of query heads that share a key head. On a GPU no
        other step gains, since Python takes longer than the kernels.
        """
        if not self.only_if_faster:
            return True
        if keys.shape[2] < SHORTEST or self.sample_ratio == 1:
            return False
        size = keys.nbytes + values.nbytes
        if not keys.is_cuda:
            return size >= LEAST_BYTES
        read = self.sample_ratio * size + RANKING_BYTES * keys.shape[:3].numel()
        return replayed_group is not None and size - replayed_group * read >= LEAST_SAVED_BYTES

    def __repr__(self) -> str:
        settings = (f"{name}={value}" for name, value in vars(self).items() if name != "_index")
        return f"LSHAttention({', '.join(settings)})"

    def new_index(self) -> Index:
        bits = min(BITS, round(math.log2(PAGE / self.bucket_size)))
        return Index(self.num_hashes, bits, self.seed)

    def build_index(self, k: Tensor) -> Self:
        """Index `k` for later calls of `query`, in place of any earlier index."""
        check_tensor("k", k)
        self._index = self.new_index()
        self._index.extend(k, None, k.device)
        return self

    def query(self, q: Tensor) -> Tensor:
        """Which indexed keys `attention` reads: booleans of [batch, heads, queries, length]."""
        if self._index is None:
            raise ValueError("there is no index to query: call build_index(k) first")
        index = self._index
        keys = index.centres.tensor[:, :, :1].expand(-1, -1, index.length, -1)  # for their shape
        check_query(q, keys)
        return torch.cat([chosen.read for *_, chosen in self._samples(index, q, None)], 2)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask = None, scale: float | None = None
    ) -> Tensor:
        """The queries are the last positions. It indexes `k` anew, which `LSHKVCache` avoids.

        `mask` is as for torch's SDPA: true where a key may be read, or added to the logits.
        """
        check_pair("k", k, "v", v)
        check_query(q, k)
        if v.dtype != q.dtype or k.dtype != q.dtype:
            raise ValueError(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype}, {v.dtype}")
        return self.attend(self.new_index(), q, k, v, mask, scale)

    def attend(
        self, index: Index, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None
    ) -> Tensor:
        """`index` may lack the latest keys. This path computes every product, and drops most."""
        parts = self.attend_in_parts(index, q, k, v, mask, scale)
        return torch.cat([output for output, _ in parts], 2).to(q.dtype)

    def attend_in_parts(
        self, index: Index, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For a few queries at a time: their output, and which keys they read."""
        mask = full_mask(mask, q, k.shape[2])
        index.extend(k, real_keys(mask), k.device)
        wide = torch.promote_types(q.dtype, torch.float32)
        keys, values = k.to(wide), v.to(wide)
        # Even a weight of 0 spreads a NaN. In the key, it spoils only the queries that read it.
        if (broken := ~values.isfinite().all(-1, keepdim=True)).any():
            keys, values = keys.masked_fill(broken, torch.nan), values.masked_fill(broken, 0)
        for chunk, added, chosen in self._samples(index, q, mask):
            products = sampling.by_key_head(chunk.to(wide), k) @ keys.mT
            products = products.reshape(*chunk.shape[:3], -1)
            logits = products * (q.shape[-1] ** -0.5 if scale is None else scale) + added
            logits = logits - sampling.log_chances(index, chunk.float(), products.float(), chosen)
            weights = logits.to(wide).masked_fill(~chosen.read, -torch.inf).softmax(-1)
            weights = weights.where(chosen.read.any(-1, keepdim=True), 0)
            mixed = sampling.by_key_head(weights, v) @ values
            yield mixed.reshape(*chunk.shape[:3], -1), chosen.read

    def _samples(
        self, index: Index, q: Tensor, mask: Mask
    ) -> Iterator[tuple[Tensor, Tensor | float, sampling.Sample]]:
        """A few queries at a time, with what the mask adds to their logits, and their keys."""
        keys, codes = torch.arange(index.length, device=q.device), index.all_codes()
        size = max(1, MAX_PAIRS // (q.shape[0] * q.shape[1] * index.length))
        for first in range(0, q.shape[2], size):
            chunk, positions = q[:, :, first : first + size], keys[-q.shape[2] :][first:][:size]
            visible = keys <= positions[:, None]
            added: Tensor | float = 0.0
            if mask is not None:
                part = mask[:, :, first : first + size]
                visible, added = visible & shown(part), part if part.is_floating_point() else 0.0
            budget = self.sample_ratio, self.recent
            yield chunk, added, sampling.sample(index, codes, chunk, positions, visible, *budget)


def shown(mask: Tensor) -> Tensor:
    """Masks hide a key with -inf, the least number of their dtype, or -10,000."""
    return mask > -9000 if mask.is_floating_point() else mask


def real_keys(mask: Mask) -> Tensor | None:
    """[batch, length]: true for the keys that some query may read, and so are not padding."""
    return None if mask is None else shown(mask.amax((1, 2)))


def full_mask(mask: Mask, q: Tensor, length: int) -> Mask:
    """A view of [batch, heads or 1, queries, length], on the device of `q`."""
    if mask is None:
        return None
    shape = (*q.shape[:3], length)
    try:
        full = (mask if mask.is_floating_point() else mask.bool()).to(q.device).expand(shape)
    except (AttributeError, RuntimeError):
        given = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"mask must broadcast to {list(shape)}, and is {given}") from None
    return full[:, :1] if full.stride(1) == 0 else full


def check_tensor(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a torch tensor of floating-point numbers, not {kind}")
    if x.ndim != 4 or 0 in x.shape:
        raise ValueError(f"{name} must be [batch, heads, length, dim], none 0, not {list(x.shape)}")


def check_pair(key_name: str, k: Tensor, value_name: str, v: Tensor) -> None:
    check_tensor(key_name, k)
    check_tensor(value_name, v)
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"{value_name} must have the batch, heads and length of {key_name}: "
            f"{list(v.shape)} against {list(k.shape)}"
        )


def check_query(q: Tensor, k: Tensor, name: str = "q") -> None:
    check_tensor(name, q)
    needs = {
        "the batch and dim of k": q.shape[::3] == k.shape[::3],
        "a multiple of the heads of k": q.shape[1] % k.shape[1] == 0,
        "no more positions than k": q.shape[2] <= k.shape[2],
    }
    for need, met in needs.items():
        if not met:
            raise ValueError(f"{name} must have {need}: {list(q.shape)} against {list(k.shape)}")


def whole(name: str, value: int, least: int, most: int) -> int:
    if not isinstance(value, Integral) or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)
