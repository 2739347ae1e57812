"""Attention biases in the worker: which rows of each step are biased, and by how much.

vLLM's attention kernels take no bias and return no log-sum-exp. So after them a kernel of ours
computes the biased rows again. A CUDA graph records its launch; its jobs come from a buffer.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from analyzers.attention_tokens import Bias
from pipelines.errors import UserError
from serving.engine import patches
from serving.engine.capture import BIASES
from serving.engine.worker import biased
from serving.engine.worker.layers import find_layer, group_of, logit_term, soft_cap

ADVICE = "remove --allow-attention-bias"


@dataclass
class Steered:
    sequence: str | None  # None for a replay, to which no biases can be added
    biases: list[Bias]  # in the order of their `start`
    next_row: int  # the first output row that no step has computed, where new biases start
    applied: int = 0  # how many of `biases` are in `merged` and `packed`, which are keyed by layer
    merged: dict[int, dict[int, float]] = field(default_factory=dict)
    packed: dict[int, Tensor] = field(default_factory=dict)

    def at(self, row: int, device: torch.device) -> dict[int, Tensor]:
        """Each layer's biases for a row. After a preemption, a row gets the same ones as before."""
        count = bisect_right(self.biases, row, key=lambda bias: bias.start)
        if count < self.applied:
            self.applied, self.merged, self.packed = 0, {}, {}
        added, self.applied = self.biases[self.applied : count], count
        for bias in added:
            self.merged.setdefault(bias.layer, {})[bias.position] = bias.value
        for layer in {bias.layer for bias in added}:
            self.packed[layer] = _upload(biased.pack(self.merged[layer]), device)
        return self.packed


class Steering:
    """`numbers` are the layers that can take biases. With none, nothing of vLLM's is replaced."""

    def __init__(self, layers: dict[str, Any], numbers: tuple[int, ...], runner: Any) -> None:
        self.runner = runner
        self.warming_up = True  # a kernel must have run before a graph can record it
        self.layers = {number: find_layer(layers, number, ADVICE) for number in numbers}
        self.steered: dict[str, Steered] = {}
        self.paged: dict[int, biased.Paged] = {}  # by layer
        self.jobs: dict[int, list[biased.Job]] = {}  # the current step's, by layer
        rows = len(numbers) * runner.scheduler_config.max_num_batched_tokens
        self.buffer = torch.zeros(rows, biased.JOB_WORDS, dtype=torch.int64, device=runner.device)
        self.spans = torch.zeros(len(numbers), 2, dtype=torch.int64, device=runner.device)
        self.attend: dict[int, Any] = {}  # the backend's own `forward`, by layer
        for (number, layer), span in zip(self.layers.items(), self.spans, strict=True):
            forward = partial(self._forward, number, span)
            self.attend[number] = patches.replace_attention(layer, forward)
        if numbers:
            patches.follow_batches(runner, self._prepare)

    def attach(self, groups: list[Any]) -> None:
        """Call this once the KV cache exists, and before the final CUDA graphs are captured."""
        for number, layer in self.layers.items():
            cache, group = layer.kv_cache, group_of(layer, groups)
            shape = (layer.num_kv_heads, layer.head_size + layer.head_size_v)
            if layer.sliding_window is not None:
                raise UserError(f"layer {number} has a sliding window; {ADVICE}")
            if cache.dtype != layer.dtype or cache.shape[1::2] != shape:
                raise UserError(f"layer {number} has a quantised or packed KV cache; {ADVICE}")
            slopes, sinks = (
                None if values is None else torch.as_tensor(values).float().to(cache.device)
                for values in (logit_term(layer, n) for n in ("alibi_slopes", "sinks"))
            )
            table = self.runner.block_tables.input_block_tables[group]
            terms = float(layer.impl.scale), soft_cap(layer), slopes, sinks
            self.paged[number] = biased.Paged(cache, table, groups[group].block_size, *terms)

    def follow(self, step: Any) -> None:
        for request in step.finished_req_ids:
            self.steered.pop(request, None)
        for new in step.scheduled_new_reqs:  # a preempted request comes back as new
            if given := (new.sampling_params.extra_args or {}).get(BIASES):
                steered = Steered(given[0], [Bias(*bias) for bias in given[1]], new.prompt_len)
                self.steered.setdefault(new.req_id, steered)

    def add(self, sequence: str, biases: list[Bias]) -> int | None:
        """Returns the first row that gets them, or None if the sequence is not running."""
        for steered in self.steered.values():
            if steered.sequence == sequence:
                steered.biases += [bias._replace(start=steered.next_row) for bias in biases]
                return steered.next_row
        return None

    def _prepare(self, prepare: Any, batch: Any) -> Any:
        if self.steered or self.jobs:
            self._plan(batch)
        return prepare(batch)

    def _plan(self, batch: Any) -> None:
        jobs: dict[int, list[biased.Job]] = defaultdict(list)
        for index, request in enumerate(batch.req_ids):
            if not (steered := self.steered.get(request)):
                continue
            first = int(batch.num_computed_tokens_np[index])
            token = int(batch.query_start_loc_np[index])
            stop = first + int(batch.num_scheduled_tokens[index])
            steered.next_row = max(steered.next_row, stop)
            for row in range(max(first, steered.biases[0].start) if steered.biases else stop, stop):
                for number, biases in steered.at(row, self.buffer.device).items():
                    jobs[number].append(biased.Job(token + row - first, index, row + 1, biases))
        if self.buffer.is_cuda and (jobs or self.jobs):
            each = [jobs.get(number, []) for number in self.layers]
            spans = [*pairwise(accumulate(map(len, each), initial=0))]
            self.spans.copy_(torch.tensor(spans).pin_memory(), non_blocking=True)
            if words := [job.words for layer in each for job in layer]:
                self.buffer[: len(words)].copy_(torch.tensor(words).pin_memory(), non_blocking=True)
        self.jobs = dict(jobs)  # which also keeps alive what the buffer points to

    def _forward(
        self, number: int, span: Tensor, layer: Any, query: Tensor, *args: Any, **kw: Any
    ) -> Tensor:
        result, output = self.attend[number](layer, query, *args, **kw), kw["output"]
        if not query.is_cuda:
            if number in self.jobs:
                biased.redo_rows_torch(output, query, self.paged[number], self.jobs[number])
        elif self.paged and (
            number in self.jobs or self.warming_up or torch.cuda.is_current_stream_capturing()
        ):
            biased.redo_rows_triton(output, query, self.paged[number], self.buffer, span)
        return result


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Goes through pinned memory, as a copy from pageable memory could wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
