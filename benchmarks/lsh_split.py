"""A whole token of `generate` at a long context, not compiled: its time, and the GPU's memory.

    python benchmarks/lsh_split.py MODEL [--length 98304] [--json FILE]

Only the model's configuration is read. Its weights are random, and the context's keys and values
are Gaussian, so there is no prefill and nothing is said of quality.
"""

import argparse
import gc
from functools import partial

import torch
from harness.results import add_json_flag, finish, spread
from harness.shape import DEVICE
from harness.tokens import fill, token_times
from random_weights import random_model
from transformers import Cache, DynamicCache, PreTrainedModel

from analyzers import LSHAttention, LSHKVCache
from analyzers.lsh.attention import RATIO, TABLES

LSH = partial(LSHKVCache, LSHAttention(TABLES, 32, RATIO))
CASES = {
    "exact": ("sdpa", DynamicCache),
    "lsh": ("lsh", LSH),
    "split": ("lsh", partial(LSH, device="cpu")),
}


def decode(model: PreTrainedModel, cache: Cache, length: int, tokens: int) -> dict:
    fill(model, cache, 1, length)
    first, _ = token_times(model, cache, 1, 2)  # which builds the index, and compiles
    if on_a_gpu := DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = token_times(model, cache, 1, tokens + 1)[1:]
    peak = torch.cuda.max_memory_allocated() if on_a_gpu else 0
    return {"first_token_seconds": first / 1000, "token_ms": times, "peak_gpu_bytes": peak}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--length", type=int, default=98_304)
    parser.add_argument("--tokens", type=int, default=9, help="that are timed")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    add_json_flag(parser)
    args = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)  # which would make a new plan for each length
    model = random_model(args.model)
    results = {}
    print("| attention | a token, ms | the first, s | peak on the GPU, GiB |\n|---|---|---|---|")
    for name in args.cases:
        implementation, new_cache = CASES[name]
        model.set_attn_implementation(implementation)
        results[name] = row = decode(model, new_cache(), args.length, args.tokens)
        cells = f"{row['first_token_seconds']:.1f}", f"{row['peak_gpu_bytes'] / 2**30:.1f}"
        print("", name, spread(row["token_ms"]), *cells, "", sep=" | ", flush=True)
        gc.collect()
    finish(args, results)


if __name__ == "__main__":
    main()
