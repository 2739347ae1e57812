"""A layer whose decoding step can be compiled, and replayed as a CUDA graph.

Such a step touches only the tensors of a `Step`, which keep their shapes and addresses, and it
counts its length on the device. Between steps, `prepare` hashes the keys that are about to stop
being recent, into those same tensors. Should it not be called, those keys are still read.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from analyzers.lsh import step
from analyzers.lsh.attention import LSHAttention, real_keys
from analyzers.lsh.index import BLOCK, PAGE, GrowingTensor
from analyzers.lsh.layer import LSHLayer
from analyzers.lsh.sampling import Draw, Lookup

ATTRIBUTE = "_lsh_step"  # of the keys that `update` returns. A compiler can follow no weak map
GROWTH = 1024  # the room is a multiple of this, since each new size is compiled anew


class Step(NamedTuple):
    values: Tensor
    length: Tensor
    indexed: Tensor
    lookup: tuple[Tensor, str] | None  # packed. None if the layer is exact
    draw: Draw | None

    def attend(
        self, query: Tensor, keys: Tensor, mask: Tensor | None, scale: float | None
    ) -> Tensor:
        assert self.lookup is not None
        assert self.draw is not None
        if not step.is_plain(mask) or (mask is not None and mask.shape[3] != keys.shape[2]):
            raise ValueError(f"a step's mask must be boolean, [batch, 1, 1, {keys.shape[2]}]")
        visible = None if mask is None else mask[:, 0, 0].expand(len(query), -1)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        tensors = query[:, :, 0], keys, self.values, visible, self.length, self.indexed
        return step.decode_op(*tensors, *self.lookup, *self.draw, scale)[:, :, None]


class StaticLSHLayer(LSHLayer):
    """It takes steps from a call of `prepare` on. For anything else it is an `LSHLayer` again."""

    def __init__(self, lsh: LSHAttention | None, max_cache_len: int) -> None:
        super().__init__(lsh, None)
        self.max_cache_len = max_cache_len
        self.step: Step | None = None
        self.due = 0  # the length from which `prepare` has work to do
        self.real: Tensor | None = None  # [batch, length]: not padding, as the latest prompt said
        # Query heads for each key head: the usual maximum, until a prompt shows the number.
        self.group = 8

    def _new_store(self) -> GrowingTensor:
        return GrowingTensor(2, GROWTH, self.max_cache_len)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.step and not is_compiling():
            self._check(keys, values)
            if keys.shape[2] == 1:
                self.prepare(self.get_seq_length())
            else:
                self._end_steps()
        if keys.shape[2] > 1 or self.step is None:
            if is_compiling():
                _refuse_to_compile()
            return super().update(keys, values)
        for stored, part in zip(self.stored, (keys, values), strict=True):
            stored.room.index_copy_(2, self.step.length[None], part.detach())
        self.step.length.add_(1)
        return self.stored[0].room, self.stored[1].room

    def prepare(self, length: int) -> None:
        """For the step after `length` tokens."""
        if self.step and self.step.length.is_inference() and not torch.is_inference_mode_enabled():
            self._end_steps()  # its tensors cannot be written here
        if self.step and length < self.due:
            return
        self._catch_up(length)
        self._follow_edits()
        before = self.stored[0].room
        for stored in self.stored:
            stored.reserve(length + 1)
        self._publish()
        keys, values = (stored.room for stored in self.stored)
        old, lsh, lookup = self.step if keys is before else None, self.lsh, None
        self.due = min(keys.shape[2], length + GROWTH)  # by when sampling may have come to pay
        if lsh and lsh.samples(*self._published, self.group):
            self._extend_index()
            lookup = old.lookup if old else None
            # The index has left that tensor if it was copied, or was made in inference mode.
            if not lookup or _memory(lookup[0]) != _memory(self.index.norms.room):
                lookup = self._fix_index()
            self.due = min(self.due, length + max(1, lsh.recent))
        counts = old[1:3] if old else [keys.new_zeros((), dtype=torch.int64) for _ in range(2)]
        sizes = counts[0].fill_(length), counts[1].fill_(self.index.length)
        self.step = Step(values, *sizes, lookup, lsh.draw if lsh else None)
        setattr(keys, ATTRIBUTE, self.step)
        for tensor in (keys, values, *sizes, *(lookup or ())[:1]):
            torch._dynamo.mark_static_address(tensor)

    def _extend_index(self) -> None:
        (keys, values), real = self._published, self.real
        if not step.has_kernels(keys, values):
            raise ValueError(f"max_cache_len cannot take {keys.dtype} on {keys.device}")
        if real is not None:
            real = F.pad(real.expand(len(keys), -1), (0, keys.shape[2] - real.shape[1]), value=True)
        self.index.extend(keys, real, keys.device)

    def _fix_index(self) -> tuple[Tensor, str]:
        """Moves it into one tensor, with room for all keys. Later keys are not sorted."""
        index, keys = self.index, self.stored[0].room
        index.sort_pages(step.kernels_for(keys).sort, keys.device)
        index.codes.resize(keys.shape[2] - index.order.length * PAGE)
        index.norms.resize(keys.shape[2])
        index.centres.resize(keys.shape[2] // BLOCK)
        packed = step.pack(Lookup.of(index))
        parts = index.order, index.starts, index.codes, index.norms, index.centres
        for part, view in zip(parts, step.unpack(*packed), strict=False):
            part.room = view
        return packed

    def note_pass(self, query: Tensor, mask: Tensor | None) -> None:
        self.real, self.group = real_keys(mask), query.shape[1] // self.keys.shape[1]

    def get_seq_length(self) -> Any:
        if self.step and is_compiling():
            return self.step.length
        if self.step:
            self._catch_up(int(self.step.length))
        return super().get_seq_length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if query_length == 1 and self.step:
            return self.stored[0].room.shape[2], 0
        return super().get_mask_sizes(query_length)

    def _catch_up(self, length: int) -> None:
        if self.step and length != self.stored[0].length:
            self.stored[0].length = self.stored[1].length = length
            self._publish()

    def _end_steps(self) -> None:
        self.get_seq_length()
        self.step = None

    def attend(self, query: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        self._end_steps()
        return super().attend(query, mask, scale)

    def crop(self, tokens_to_remove: int) -> None:
        self._end_steps()
        super().crop(tokens_to_remove)

    def reset(self) -> None:
        self.step = self.real = None
        super().reset()

    def reorder_cache(self, *_: Any) -> None:
        raise ValueError("a cache with max_cache_len cannot change its batch, as beam search does")

    batch_repeat_interleave = batch_select_indices = reorder_cache


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@torch.compiler.disable
def _refuse_to_compile() -> None:
    raise ValueError(
        "only an LSHKVCache's steps of one token can be compiled: "
        "give chunked prefill and assisted generation disable_compile=True"
    )
