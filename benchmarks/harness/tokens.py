"""Times whole tokens of transformers' `generate`, after a context of Gaussian keys and values."""

import time
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from tqdm import trange
from transformers import Cache, PreTrainedModel


class Clock(list[float]):
    """A streamer. It gets the prompt, and then each token once `generate` has waited for that."""

    def put(self, _: Tensor) -> None:
        self.append(1000 * time.perf_counter())

    def end(self) -> None:
        pass


def fill(model: PreTrainedModel, cache: Cache, batch: int, length: int) -> None:
    config = model.config
    shape = 2, batch, config.num_key_value_heads, length, config.head_dim
    for layer in trange(config.num_hidden_layers, desc="filling", leave=False):
        cache.update(*torch.randn(shape, dtype=model.dtype, device=model.device), layer)


def token_times(
    model: PreTrainedModel, cache: Cache, batch: int, tokens: int, **options: Any
) -> list[float]:
    """The milliseconds of each of the next `tokens`."""
    length, clock = int(cache.get_seq_length()), Clock()
    ids = torch.randint(model.config.vocab_size, (batch, length + 1), device=model.device)
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": tokens}
    model.generate(ids, cache=cache, streamer=clock, do_sample=False, eos_token_id=None, **options)
    assert cache.get_seq_length() == length + tokens
    return [after - before for before, after in pairwise(clock)]
