"""Whole tokens through `generate`, compiled and with a static cache: LSH against exact attention.

    python benchmarks/lsh_generate.py MODEL [--length 98304] [--batches 1 3] [--json FILE]

Only the model's configuration is read. Its weights are random, and the context's keys and values
are Gaussian, so there is no prefill and nothing is said of quality. `sdpa` and `flex` are
transformers' own. `grouped` is SDPA without the copies of the keys that transformers makes under a
mask. `unmasked` is a bound for any exact way: it skips the mask, and so wrongly reads the cache's
empty end. `none`, with no attention, is the limit for LSH. Each case takes a compilation.
For the 8B shape, each sequence of that length takes 16 GiB with its index.
"""

import argparse
import gc
import statistics
from typing import Any

import torch
import torch.nn.functional as F
from harness.results import add_json_flag, finish, save, spread
from harness.tokens import fill, token_times
from random_weights import random_model
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    CompileConfig,
    PreTrainedModel,
    StaticCache,
)
from transformers.masking_utils import sdpa_mask

from analyzers import LSHAttention, LSHKVCache
from analyzers.lsh.attention import RATIO, TABLES

WARM_UP = 8  # tokens, in which the step is compiled and recorded
CASES = "sdpa", "flex", "grouped", "unmasked", "lsh", "none"
EXACT = CASES[:3]


def grouped(
    _: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **__: Any
) -> tuple[Tensor, None]:
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2), None


def milliseconds(model: PreTrainedModel, case: str, batch: int, length: int, tokens: int) -> list:
    room = -(-(length + WARM_UP + tokens + 1) // 1024) * 1024
    cache = StaticCache(model.config, room)
    if case == "lsh":
        cache = LSHKVCache(LSHAttention(TABLES, 32, RATIO), max_cache_len=room)
    fill(model, cache, batch, length)
    compiled = CompileConfig()
    compiled._compile_all_devices = True
    model.set_attn_implementation("flex_attention" if case == "flex" else case)
    torch.compiler.reset()
    return token_times(model, cache, batch, WARM_UP + tokens, compile_config=compiled)[WARM_UP:]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--length", type=int, default=98_304)
    parser.add_argument("--batches", type=int, nargs="+", default=[1])
    parser.add_argument("--tokens", type=int, default=512, help="that are timed")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    add_json_flag(parser)
    args = parser.parse_args()
    AttentionInterface.register("grouped", grouped)
    AttentionMaskInterface.register("grouped", sdpa_mask)
    AttentionInterface.register("unmasked", grouped)
    AttentionInterface.register("none", lambda _, q, *__, **___: (q.transpose(1, 2), None))
    model, results = random_model(args.model), {}
    print("| batch | attention | a token, ms | the mean | against the fastest exact way so far |")
    print("|---" * 5 + "|")
    for batch in args.batches:
        exact = []
        for case in args.cases:
            times = results[f"{case}, {batch}"] = milliseconds(
                model, case, batch, args.length, args.tokens
            )
            mean = statistics.fmean(times)  # which has the steps that hash keys in it
            exact += [mean] * (case in EXACT)
            speed = f"{min(exact) / mean:.2f}×" if exact else ""
            print(
                "", batch, case, spread(times, 1), f"{mean:.1f}", speed, "", sep=" | ", flush=True
            )
            gc.collect()
            save(args, results)  # a larger batch may run out of memory
    finish(args, results)


if __name__ == "__main__":
    main()
