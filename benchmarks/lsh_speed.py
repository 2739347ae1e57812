"""One decoding step of one layer: LSH attention against full, top-k and sliding-window attention.

    python benchmarks/lsh_speed.py [--lengths 8192 32768 98304] [--device cuda] [--json FILE]

Tensors are Gaussian, in bfloat16, and say nothing of quality: `headwatch tune-lsh` does. Cases take
turns, each with a new query and after the processor's caches are flushed, as other layers would.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from harness.results import add_json_flag, finish, seconds, spread
from torch import Tensor
from tqdm import tqdm

from analyzers import LSHAttention, LSHKVCache
from analyzers.lsh.attention import RATIO, TABLES

SHAPES = {"Llama 8B": (32, 8, 128), "BitNet b1.58 2B": (20, 5, 128)}  # heads, key heads, dim
EXACT = 4  # the first cases. Which is fastest depends much on the machine
RECOMMENDED = {
    16_384: (4, 64, 0.25),
    65_536: (8, 64, 0.2),
    2**31: (12, 128, 0.15),
}  # up to a length


def full(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def grouped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The heads that share a key head as its queries, which reads each key once."""
    return F.scaled_dot_product_attention(q.view(1, k.shape[1], -1, q.shape[-1]).to(k), k, v)


def products(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q.view(1, k.shape[1], -1, q.shape[-1]) @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def top_k(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    logits = q.view(1, k.shape[1], -1, q.shape[-1]) @ k.mT * q.shape[-1] ** -0.5
    top = logits[0].topk(int(RATIO * k.shape[2]))
    pairs = zip(top.indices, top.values.softmax(-1), v[0], strict=True)
    return torch.cat([F.embedding_bag(i, x, mode="sum", per_sample_weights=w) for i, w, x in pairs])


def cases(k: Tensor, v: Tensor, home: str | None) -> dict[str, tuple[Callable, int]]:
    """Each takes a query, and has the bytes that it keeps."""
    length, size = k.shape[2], k.nbytes + v.nbytes
    window = {"k": k[:, :, -int(RATIO * length) :], "v": v[:, :, -int(RATIO * length) :]}
    found = {
        "SDPA": (partial(full, k=k, v=v), size),
        "SDPA, grouped": (partial(grouped, k=k, v=v), size),
        "SDPA, grouped, float32": (partial(grouped, k=k.float(), v=v.float()), 2 * size),
        "two matrix products": (partial(products, k=k, v=v), size),
        "top 5%": (partial(top_k, k=k, v=v), size),
        "sliding window of 5%": (partial(products, **window), int(RATIO * size)),
    }
    recommended = next(each for most, each in RECOMMENDED.items() if length <= most)
    for lsh in (LSHAttention(TABLES, 32, RATIO), LSHAttention(*recommended)):
        cache = LSHKVCache(lsh, device=home)
        cache.update(k, v, 0)
        cache.attention_with_lsh(k[:, :, :1], 0)  # which builds the index
        name = f"LSH ({lsh.num_hashes}, {lsh.bucket_size}, {lsh.sample_ratio:.2f})"
        step = partial(cache.attention_with_lsh, layer_idx=0)
        found[name] = step, size + cache.layers[0].index.nbytes
    return found


def graphed(step: Callable, q: Tensor) -> Callable:
    """The kernels' own time. A graph keeps one length, so it could not decode."""
    step(q)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(q)
    return lambda _: graph.replay()


def milliseconds(work: Callable, on_the_gpu_alone: bool) -> float:
    if not on_the_gpu_alone:
        return 1000 * seconds(work)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lengths", nargs="+", type=int, default=[8192, 32_768, 98_304])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--split", action="store_true", help="keep LSH's keys on the CPU")
    parser.add_argument("--graphs", action="store_true", help="replay each step as a CUDA graph")
    parser.add_argument("--repeats", type=int, default=15)
    add_json_flag(parser)
    args = parser.parse_args()
    if args.graphs and (args.split or not args.device.startswith("cuda")):
        parser.error("--graphs needs --device cuda, and no --split")
    torch.manual_seed(0)
    noise = partial(torch.randn, dtype=torch.bfloat16, device=args.device)
    ballast, results = noise(2**26), []
    for shape, length in tqdm([(shape, n) for shape in args.shapes for n in args.lengths]):
        heads, key_heads, dim = SHAPES[shape]
        found = cases(*noise(2, 1, key_heads, length, dim), "cpu" if args.split else None)
        q = noise(1, heads, 1, dim)
        steps = {name: graphed(f, q) if args.graphs else f for name, (f, _) in found.items()}
        times: dict[str, list[float]] = {name: [] for name in found}
        for _ in range(args.repeats + 1):
            for name, step in steps.items():
                q.normal_()
                ballast.neg_()
                times[name].append(milliseconds(partial(step, q), args.graphs))
        fastest = min(statistics.median(times[name][1:]) for name in [*times][:EXACT])
        for name, (_, size) in found.items():
            speed = fastest / statistics.median(times[name][1:])
            row = {"shape": shape, "length": length, "method": name, "ms": times[name][1:]}
            results.append(row | {"speed_up": speed, "bytes": size})

    print("| shape | tokens | method | ms | against the fastest exact | MiB |\n" + "|---" * 6 + "|")
    for row in results:
        figures = spread(row["ms"], 2), f"{row['speed_up']:.1f}×", f"{row['bytes'] / 2**20:,.0f}"
        print("", row["shape"], f"{row['length']:,}", row["method"], *figures, "", sep=" | ")
    finish(args, results)


if __name__ == "__main__":
    main()
