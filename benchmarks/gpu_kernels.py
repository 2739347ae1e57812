"""Where an analyzer's time on the GPU goes, and each kernel's share of the GPU's peak.

    python benchmarks/gpu_kernels.py [--sequences 16] [--prompt 512] [--json FILE]

Sequences of the 8B shape go from their prompts through 256 tokens of output under torch's profiler.
The peaks are measured here too. A kernel is credited with the least work that its result needs.
"""

import argparse
from collections import Counter
from functools import partial

import torch
from harness.results import add_json_flag, finish
from harness.shape import HEADS, INTERVAL, LAYOUT, new_analysis, window
from torch.profiler import ProfilerActivity, profile
from triton.testing import do_bench

from analyzers.detectors.ungrounded import RECENT
from analyzers.kernels.sampled import TABLES
from analyzers.kernels.simhash import BITS

WINDOWS = 8  # after the prompt's
GROUPS = {"reduce_wide": "reduce", "reduce_narrow": "reduce"}


def peaks() -> dict[str, float]:
    """Bytes or operations a second, of a large copy and of large matrix products."""
    source, target = torch.randn(2, 2**28, device="cuda")
    rates = {"bytes": 2 * source.nbytes / do_bench(partial(target.copy_, source))}
    for name in ("float16", "float32", "float64"):
        x = torch.randn(4096, 4096, dtype=getattr(torch, name), device="cuda")
        rates[name] = 2 * 4096**3 / do_bench(partial(torch.mm, x, x))
    return {name: 1000 * rate for name, rate in rates.items()}


def work(prompt: int) -> dict[str, dict[str, float]]:
    """What one sequence asks of each kernel."""
    (layers, count, d), row = HEADS.row_shape, LAYOUT.row_bytes
    queries, keys = layers * len(HEADS.heads), layers * len(HEADS.key_heads)
    lengths = [prompt + n * INTERVAL for n in range(WINDOWS + 1)]
    windows, rows, triangle = len(lengths), lengths[-1], 8 * d * (d + 1) / 2
    hashed = 2 * d * TABLES * BITS
    return {
        "_absorb": {
            "float64": rows * layers * count * d * (d + 1),
            "bytes": rows * row + windows * layers * count * 2 * triangle,
        },
        "factor": {"float64": windows * keys * d**3 / 3},
        "multiply": {"float64": windows * queries * d**3 * 4 / 3},
        "reduce": {"float32": windows * queries * d**3 * 4 / 3},
        "_bisect": {"float64": windows * queries * 4 * 35 * 3 * d},
        "_hash_queries": {"float16": windows * queries * 8 * hashed},
        "_attend_sampled": {"float16": sum(lengths) * keys * (hashed + 2 * d * 32)},
        "_undo": {"bytes": 3 * (prompt * row + WINDOWS * RECENT * keys * d * 2)},
        "_nearest": {"bytes": WINDOWS * prompt * keys * d * 2},
    }


def microseconds(sequences: int, prompt: int) -> Counter:
    """Of one sequence on the GPU, by kernel."""
    names = [*map(str, range(sequences))]
    snapshots = [*window(names, 0, prompt, 1)]
    for step in range(INTERVAL, (WINDOWS + 1) * INTERVAL, INTERVAL):
        snapshots += window(names, prompt + step - INTERVAL, prompt + step, step)
    analysis = new_analysis()
    for snapshot in snapshots:  # warm-up
        analysis.analyze(snapshot)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for snapshot in snapshots:
            assert not analysis.analyze(snapshot).failures
    times: Counter = Counter()
    for event in profiler.key_averages():
        times[event.key] += event.self_device_time_total / sequences
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sequences", type=int, default=16, help="in each snapshot")
    parser.add_argument("--prompt", type=int, default=512)
    add_json_flag(parser)
    args = parser.parse_args()
    torch.manual_seed(0)
    rates, asked, each = peaks(), work(args.prompt), microseconds(args.sequences, args.prompt)
    times: Counter = Counter()
    for name, time in each.items():
        name = GROUPS.get(name, name)
        others = (
            "copies to and from the host" if "Memcpy" in name and "H" in name else "torch's own"
        )
        times[name if name in asked else others] += time

    print("| kernel | µs a sequence | share of the peak |\n|---|---|---|")
    for name, time in times.most_common():
        shares = (f"{n / time * 1e6 / rates[u]:.0%} of {u}" for u, n in asked.get(name, {}).items())
        print(f"| {name} | {time:,.0f} | {', '.join(shares)} |")
    print("\nPeaks, 10¹² a second:", *(f"{name} {rate / 1e12:.1f}" for name, rate in rates.items()))
    finish(args, {"peaks": rates, "microseconds": dict(each.most_common()), "work": asked})


if __name__ == "__main__":
    main()
