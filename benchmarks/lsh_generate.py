"""Whole tokens through `generate`, compiled and with a static cache: LSH against exact attention.

    python benchmarks/lsh_generate.py MODEL [--length 98304] [--batches 1 3] [--json FILE]

Only the model's configuration is read. Its weights are random, and the context's keys and values
are Gaussian, so there is no prefill and nothing is said of quality. The unmasked case also reads
the cache's empty end, which is wrong but lets torch take its fastest kernel. The case with no
attention is the limit. Each case takes a compilation, so `--cases` can choose among them.
For the 8B shape, each sequence of that length takes 16 GiB with its index.
"""

import argparse
import gc
import statistics
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from harness.results import add_json_flag, finish, save, spread
from harness.tokens import fill, token_times
from random_weights import random_model
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, CompileConfig, PreTrainedModel, StaticCache

from analyzers import LSHAttention, LSHKVCache
from analyzers.lsh.attention import RATIO, TABLES

WARM_UP = 8  # tokens, in which the step is compiled and recorded
CASES = {
    "sdpa": "sdpa",
    "flex": "flex_attention",
    "unmasked": "unmasked",
    "unmasked-cudnn": "unmasked",
    "lsh": "lsh",
    "none": "none",
}


def unmasked(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2), None


def milliseconds(model: PreTrainedModel, case: str, batch: int, length: int, tokens: int) -> list:
    room = -(-(length + WARM_UP + tokens + 1) // 1024) * 1024
    cache = StaticCache(model.config, room)
    if case == "lsh":
        cache = LSHKVCache(LSHAttention(TABLES, 32, RATIO), max_cache_len=room)
    fill(model, cache, batch, length)
    compiled = CompileConfig()
    compiled._compile_all_devices = True
    model.set_attn_implementation(CASES[case])
    torch.compiler.reset()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if case.endswith("cudnn") else nullcontext():
        times = token_times(model, cache, batch, WARM_UP + tokens, compile_config=compiled)
    return times[WARM_UP:]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--length", type=int, default=98_304)
    parser.add_argument("--batches", type=int, nargs="+", default=[1])
    parser.add_argument("--tokens", type=int, default=192, help="that are timed")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    add_json_flag(parser)
    args = parser.parse_args()
    AttentionInterface.register("unmasked", unmasked)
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
            exact += [mean] * (case not in ("lsh", "none"))
            speed = f"{min(exact) / mean:.2f}×" if exact else ""
            print(
                "", batch, case, spread(times, 1), f"{mean:.1f}", speed, "", sep=" | ", flush=True
            )
            gc.collect()
            save(args, results)  # a larger batch may run out of memory
    finish(args, results)


if __name__ == "__main__":
    main()
