"""The hash codes of a growing list of keys."""

import weakref
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from analyzers.kernels.ragged import block_for
from analyzers.kernels.simhash import BITS, hyperplanes, simhash

SINKS = 4  # first tokens. Their keys are unlike all others, so they are always read
BLOCK = 128  # consecutive keys that share one centre
PAGE = 8192  # keys in one set of sorted tables
HASH_CHUNK = 2048  # keys hashed at once
Sort = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # takes codes, and the number of buckets
_BITS, _BLOCK, _SINKS = map(tl.constexpr, (BITS, BLOCK, SINKS))


class GrowingTensor:
    """A tensor that grows along one axis, at an amortised constant cost."""

    def __init__(self, dim: int, multiple: int = 1, least: int = 0) -> None:
        self.dim = dim
        self.multiple = multiple  # `room` is allocated in multiples of this length
        self.least = least  # the length of the first room, if that is enough
        self.length = 0
        self.room = torch.zeros(0)  # contiguous, and zero past what it holds

    def __getstate__(self) -> dict:
        """`torch.save` refuses a room that is part of a tensor of another dtype."""
        is_a_part = self.room.untyped_storage().nbytes() > self.room.nbytes
        return vars(self) | {"room": self.room.clone() if is_a_part else self.room}

    @property
    def tensor(self) -> Tensor:
        return self.room.narrow(self.dim, 0, self.length)

    def append(self, more: Tensor) -> None:
        start, count = self.length, more.shape[self.dim]
        self.lengthen(start + count, more)
        self.room.narrow(self.dim, start, count).copy_(more)

    def lengthen(self, length: int, like: Tensor | None = None) -> None:
        """The caller writes the new part."""
        self.reserve(length, like)
        self.length = length

    def reserve(self, length: int, like: Tensor | None = None) -> None:
        """Makes room for so many. `like` has the other axes' sizes, if there is no room yet."""
        frozen = self.room.is_inference() and not torch.is_inference_mode_enabled()
        if frozen or not self.room.numel() or length > self.room.shape[self.dim]:
            self.resize(self.least if length <= self.least else length + length // 8, like)

    def resize(self, room: int, like: Tensor | None = None) -> None:
        old, like = self.room, self.room if like is None else like
        shape = list(like.shape)
        shape[self.dim] = -(-room // self.multiple) * self.multiple
        self.room = like.new_zeros(shape)
        if self.length:
            self.tensor.copy_(old.narrow(self.dim, 0, self.length))

    def pin(self, gpu: torch.device) -> None:
        """Lets that GPU's kernels read the room in CPU memory, until it is resized or copied."""
        if self.length and not self.room.is_pinned():
            self.room = self.room.pin_memory()
            # Torch knows nothing of those kernels, and would hand the memory out while they run.
            weakref.finalize(self.room, torch.cuda.synchronize, gpu).atexit = False


class Index:
    """Nothing about a key depends on a later one, so it is the same however the keys arrive.

    Keys bunch on one side of the queries, and would all hash alike if they were not centred. A
    block's centre is the mean of the keys before it, less the sinks and any padding.
    """

    def __init__(self, tables: int, bits: int, seed: int) -> None:
        self.tables, self.bits, self.seed = tables, bits, seed
        self.norms = GrowingTensor(2)  # [batch, key heads, length], of the centred keys
        self.centres = GrowingTensor(2)  # [batch, key heads, blocks, dim]
        # The sorted tables, built as decoding needs them: each full page's keys in the order of
        # their codes, and where each code starts. Both int16 [pages, batch, key heads, tables, n].
        self.order, self.starts = GrowingTensor(0), GrowingTensor(0)
        # Of the keys after those pages: uint8 [batch, key heads, tables, n], aligned for a GPU.
        self.codes = GrowingTensor(3, 64)
        self.total = self.real_count = torch.zeros(())  # running sum and count, for the centres

    @property
    def length(self) -> int:
        return self.norms.length

    @property
    def nbytes(self) -> int:
        parts = self.norms, self.centres, self.order, self.starts, self.codes
        return sum(part.tensor.nbytes for part in parts if part.length)

    def hash(self, vectors: Tensor) -> Tensor:
        """[..., n, dim] gives uint8 [..., tables, n]."""
        planes = hyperplanes(self.tables, vectors.shape[-1], self.seed, vectors.device)
        with torch.cuda.device_of(vectors):  # Triton launches on the current device
            return simhash(vectors.detach().float(), planes) >> (BITS - self.bits)

    def sort_pages(self, sort: Sort, home: torch.device) -> None:
        """Puts sorted tables, kept on `home`, in place of each full page's codes."""
        codes = self.codes.tensor
        if pages := self.codes.length // PAGE:
            for page in codes.split(PAGE, -1)[:pages]:
                order, starts = sort(page.contiguous(), 2**self.bits)
                self.order.append(order[None].to(home))
                self.starts.append(starts[None].to(home))
            self.codes = GrowingTensor(3, 64, least=64)
            self.codes.append(codes[..., pages * PAGE :])

    def all_codes(self) -> Tensor:
        """Those of the sorted pages too, which it must work out."""
        codes, device = [], self.codes.room.device
        for page in range(self.order.length):
            order = self.order.room[page].to(device).long()
            starts = self.starts.room[page, ..., 1:].to(device).long()
            places = torch.arange(PAGE, device=device).expand_as(order).contiguous()
            ascending = torch.searchsorted(starts, places, right=True).byte()
            codes.append(torch.empty_like(ascending).scatter_(-1, order, ascending))
        return torch.cat([*codes, self.codes.tensor], -1)

    def extend(self, keys: Tensor, real: Tensor | None, device: torch.device) -> None:
        """Index the new ones of all `keys`, on `device`. `real` is [batch, length]: not padding."""
        for start in range(self.length, keys.shape[2], HASH_CHUNK):
            new = keys[:, :, start : start + HASH_CHUNK].detach().to(device)
            here = None if real is None else real[:, start : start + HASH_CHUNK]
            (self.add_triton if new.is_cuda else self.add_torch)(new, here)

    def add_torch(self, new: Tensor, real: Tensor | None) -> None:
        start, new = self.length, new.float()
        real = new.new_ones(new.shape[::2]) if real is None else real
        self._add_centres(new, real[:, None, :, None].float(), start)
        blocks = torch.arange(start, start + new.shape[2], device=new.device) // BLOCK
        centred = new - self.centres.tensor[:, :, blocks]
        self.codes.append(self.hash(centred))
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

    def add_triton(self, new: Tensor, real: Tensor | None) -> None:
        """In one launch: the thirty of `add_torch` would take a share of each decoding step."""
        (batch, heads, n, dim), start, first_code = new.shape, self.length, self.codes.length
        planes = hyperplanes(self.tables, dim, self.seed, new.device)
        after = planes.new_empty((batch, heads, 1, dim)), planes.new_empty((batch, heads, 1, 1))
        before = (self.total, self.real_count) if start else map(torch.zeros_like, after)
        no_codes = new.new_empty((batch, heads, self.tables, 0), dtype=torch.uint8)
        self.centres.lengthen(triton.cdiv(start + n, BLOCK), after[0])
        self.norms.lengthen(start + n, planes.new_empty((batch, heads, 0)))
        self.codes.lengthen(first_code + n, no_codes)
        centres, norms, codes = self.centres.room, self.norms.room, self.codes.room
        real = None if real is None else real.expand(batch, n).contiguous()
        with torch.cuda.device_of(new):
            _add_keys[batch * heads, triton.cdiv(self.tables, 4)](
                *(new.contiguous(), real, planes, *before, *after, centres, norms, codes),
                *(start, n, first_code, centres.shape[2], norms.shape[2], codes.shape[3]),
                *(heads, self.tables, self.bits, dim, block_for(dim)),
                num_stages=1,
            )
        self.total, self.real_count = after


@triton.jit(do_not_specialize=["start", "n", "first_code", "centre_room", "norm_room", "code_room"])
def _add_keys(
    new: tl.tensor, real: tl.tensor, planes: tl.tensor, old_total: tl.tensor, old_count: tl.tensor,
    new_total: tl.tensor, new_count: tl.tensor, centres: tl.tensor, norms: tl.tensor,
    codes: tl.tensor, start: int, n: int, first_code: int, centre_room: int, norm_room: int,
    code_room: int, HEADS: tl.constexpr, TABLES: tl.constexpr, KEPT_BITS: tl.constexpr,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One key head's codes in 4 tables. All programs compute the centres; one writes them."""
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)
    writes = tl.program_id(1) == 0
    plane = (tl.program_id(1) * 4 * _BITS + tl.arange(0, 4 * _BITS))[None, :]
    table = (tl.program_id(1) * 4 + tl.arange(0, 4))[None, :]
    wanted = (plane < TABLES * _BITS) & (dims[:, None] < DIM)
    normals = tl.load(planes + plane * DIM + dims[:, None], wanted, 0)
    total, count = tl.load(old_total + head * DIM + dims, dims < DIM, 0), tl.load(old_count + head)
    centres += head * centre_room * DIM + dims
    centre = tl.load(centres + start // _BLOCK * DIM, dims < DIM, 0)
    for tile in range(tl.cdiv(start % 64 + n, 64)):
        first = (start // 64 + tile) * 64
        if (first % _BLOCK == 0) & (first >= start):
            centre = total / tl.maximum(count - _SINKS, 1)
            tl.store(centres + first // _BLOCK * DIM, centre, writes & (dims < DIM))
        rows = first - start + tl.arange(0, 64)
        inside = (rows >= 0) & (rows < n)
        places = (head * n + rows[:, None]) * DIM + dims
        keys = tl.load(new + places, inside[:, None] & (dims < DIM), 0).to(tl.float32)
        shown = inside if real is None else tl.load(real + head // HEADS * n + rows, inside, 0)
        counted = shown & (count + tl.cumsum(shown.to(tl.float32)) > _SINKS)
        total += tl.sum(tl.where(counted[:, None], keys, 0), 0)
        count += tl.sum(shown.to(tl.float32))
        keys -= centre
        norm = tl.sqrt(tl.sum(keys * keys, 1))
        tl.store(norms + head * norm_room + start + rows, norm, writes & inside)
        bits = (tl.dot(keys, normals) > 0).to(tl.int32) << (plane % _BITS)
        code = tl.sum(tl.reshape(bits, (64, 4, _BITS)), 2) >> (_BITS - KEPT_BITS)
        places = (head * TABLES + table) * code_room + first_code + rows[:, None]
        tl.store(codes + places, code.to(tl.uint8), inside[:, None] & (table < TABLES))
    tl.store(new_total + head * DIM + dims, total, writes & (dims < DIM))
    tl.store(new_count + head, count, writes)
