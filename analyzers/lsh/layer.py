"""One layer of `LSHKVCache`: its keys and values, and their index."""

from typing import Any
from weakref import ref

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import DynamicLayer

from analyzers.lsh import gpu, step
from analyzers.lsh.attention import LSHAttention, check_query, full_mask, real_keys
from analyzers.lsh.index import GrowingTensor
from analyzers.lsh.sampling import Lookup, by_key_head

# An attention function gets no cache, only the keys that `update` has returned.
LAYER_OF_KEYS = WeakIdKeyDictionary()


class LSHLayer(DynamicLayer):
    """It is exact if `lsh` is None.

    It is *split* if its home is the CPU and its keys come from a GPU. That GPU then samples them
    where they are, in pinned memory, and keeps only the small parts of the index itself.
    """

    is_initialized: bool
    keys: Any
    values: Any
    _published: tuple[Tensor, Tensor]  # the two above, unless transformers has replaced them

    def __init__(self, lsh: LSHAttention | None, home: torch.device | None) -> None:
        super().__init__()
        self.lsh, self.home = lsh, home  # `home` is the device to store on; None: the model's
        self.gpu: torch.device | None = None  # if it is split
        self.in_a_step = False  # of a model, whose attention follows the next `update` at once
        self.storing: torch.cuda.Event | None = None  # until the newest key is in CPU memory

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self._check(keys, values)
        self._follow_edits()
        if self.home and self.home.type == "cpu" and not self.index.length:
            self.gpu = keys.device if keys.is_cuda else None
        in_a_step, self.in_a_step = self.in_a_step, False
        if in_a_step and self.gpu and keys.shape[2] == 1 and self.stored[0].length:
            self._begin_to_store(keys, values)
        else:
            for stored, part in zip(self.stored, (keys, values), strict=True):
                stored.append(part.detach().to(self.home or part.device))
        self._publish()
        return self._published

    def _begin_to_store(self, keys: Tensor, values: Tensor) -> None:
        """Waiting here would leave the GPU idle while Python launches the attention."""
        assert self.gpu
        position = self.stored[0].length
        for stored in self.stored:
            stored.lengthen(position + 1)
            stored.pin(self.gpu)
        gpu.store(keys, values, self.stored[0].room, self.stored[1].room, position)
        self.storing = torch.cuda.current_stream(self.gpu).record_event()

    def _finish_storing(self) -> None:
        if self.storing:
            self.storing.synchronize()
            self.storing = None

    def _check(self, keys: Tensor, values: Tensor) -> None:
        if self.is_initialized and self.keys is not None and self.values is not None:
            for name, old, new in (("key", self.keys, keys), ("value", self.values, values)):
                shapes = [(*x.shape[:2], x.shape[3], x.dtype) for x in (new, old)]
                if shapes[0] != shapes[1]:
                    raise ValueError(
                        f"{name}_states must have the cache's batch, heads, dim and dtype: "
                        "{} against {}".format(*shapes)
                    )

    def _follow_edits(self) -> None:
        """Transformers crops, reorders and resets a layer by replacing its tensors. Start over."""
        if self.is_initialized and self.keys is self._published[0]:
            return
        self.stored = self._new_store(), self._new_store()
        self.index = (self.lsh or LSHAttention()).new_index()
        if self.is_initialized and self.keys is not None and self.values is not None:
            self.stored[0].append(self.keys)
            self.stored[1].append(self.values)
            self._publish()

    def _new_store(self) -> GrowingTensor:
        return GrowingTensor(2)

    def _publish(self) -> None:
        if self.gpu:
            for stored in self.stored:
                stored.pin(self.gpu)
        self.keys, self.values = self._published = self.stored[0].tensor, self.stored[1].tensor
        self.is_initialized, self.device = True, self.keys.device
        LAYER_OF_KEYS[self.keys] = ref(self)

    def note_pass(self, query: Tensor, mask: Tensor | None) -> None:
        """Before a pass that attends exactly, without this layer's help."""
        self._finish_storing()

    @property
    def samples(self) -> bool:
        return bool(self.lsh and self.lsh.samples(*self._published))

    def attend(self, query: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
        self._follow_edits()
        if self.gpu and not self.keys.is_pinned():  # as in a copy of the layer
            self._publish()
        (keys, values), lsh = self._published, self.lsh
        check_query(query, keys, "query")
        samples = self.samples
        device = self.gpu if self.gpu and samples else keys.device
        q, length = query.to(device), keys.shape[2]
        mask = full_mask(mask, q, length)
        if not (lsh and samples):
            self._finish_storing()
            return _attend_exactly(q, keys, values, mask, scale).to(query)
        fast = q.shape[2] == 1 and step.is_plain(mask) and step.has_kernels(keys, values)
        behind = self.index.length < max(1, length - lsh.recent)  # the latest keys are read anyway
        if behind or not fast:  # the CPU is about to read the keys
            self._finish_storing()
        if behind:
            self.index.extend(keys, real_keys(mask), device)
        if fast or self.gpu:  # a split layer's codes leave the GPU as they are sorted
            self.index.sort_pages(step.kernels_for(q).sort, keys.device)
        if not fast:
            output = lsh.attend(self.index, q, keys.to(device), values.to(device), mask, scale)
            return output.to(query.device)
        if self.gpu:
            self.index.order.pin(self.gpu)
            self.index.starts.pin(self.gpu)
        scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
        k, v = (stored.room for stored in self.stored)
        visible = None if mask is None else mask[:, 0, 0]
        lookup, sizes = Lookup.of(self.index), (length, self.index.length)
        output = step.decode(lookup, lsh.draw, q[:, :, 0], k, v, visible, *sizes, scale)
        self._finish_storing()
        return output[:, :, None].to(query)


def _attend_exactly(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """The queries are the last positions. Those that share a key head read its keys once."""
    (count, length), wide = (q.shape[2], k.shape[2]), torch.promote_types(k.dtype, v.dtype)
    if k.is_cpu:  # where this is several times as fast as half precision, even with the copies
        wide = torch.promote_types(wide, torch.float32)
    if count > 1:
        causal = q.new_ones((count, length), dtype=torch.bool).tril(length - count)
        hidden = -torch.inf if mask is not None and mask.is_floating_point() else False
        mask = causal if mask is None else mask.masked_fill(~causal, hidden)
    if mask is not None:
        mask = mask.to(wide) if mask.is_floating_point() else mask
        if count > 1 or mask.shape[1] > 1:
            mask = by_key_head(mask.expand(*q.shape[:3], length), k)
    grouped, k, v = (x.to(wide) for x in (by_key_head(q, k), k, v))
    output = F.scaled_dot_product_attention(grouped, k, v, mask, scale=scale)
    return output.reshape(*q.shape[:3], -1)
