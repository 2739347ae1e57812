"""One analyzer alone, fed with snapshots of the 8B shape: its speed, memory and spectra.

    python benchmarks/analyzer.py [--lengths 1000 10000 100000] [--json FILE]

It runs on the GPU where there is one. Rows are seeded noise, and every detector runs.
"""

import argparse
import statistics
from functools import partial
from itertools import product

import torch
from harness.results import add_json_flag, finish, seconds, spread
from harness.shape import CHUNK, DEVICE, HEADS, INTERVAL, RANK, new_analysis, noise, window
from tqdm import tqdm

from analyzers import singular_values
from analyzers.history import History
from analyzers.signals import spectra
from analyzers.windows import Windows
from pipelines.analysis.analysis import Analysis

SPECTRA_LENGTHS = (1024, 4096, 100_000)


def analyze(analysis: Analysis, names: list[str], start: int, end: int, step: int) -> float:
    """Seconds for that window. The making of its snapshots does not count."""
    outcomes = []
    total = sum(
        seconds(lambda each=each: outcomes.append(analysis.analyze(each)))
        for each in window(names, start, end, step)
    )
    assert len(outcomes[-1].findings) == len(names), outcomes[-1].failures
    return total


def rows_a_second(sequences: int, prompt: int = 512, windows: int = 8) -> float:
    analysis, names = new_analysis(), [*map(str, range(sequences))]
    total = analyze(analysis, names, 0, prompt, 1)
    for n in range(windows):
        start = prompt + n * INTERVAL
        total += analyze(analysis, names, start, start + INTERVAL, (n + 1) * INTERVAL)
    return sequences * (prompt + windows * INTERVAL) / total


def one_sequence(length: int, repeats: int) -> dict:
    analysis = new_analysis()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    analyze(analysis, ["a"], 0, length, 1)
    kept = analysis.histories.nbytes
    starts = range(length, length + repeats * INTERVAL, INTERVAL)
    times = [analyze(analysis, ["a"], s, s + INTERVAL, s + INTERVAL - length) for s in starts]
    peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else None
    return {"history_bytes": kept, "peak_gpu_bytes": peak, "window_ms": [1000 * t for t in times]}


def spectra_ms(repeats: int) -> dict[str, list[float]]:
    """Of one window of 128 heads, and of all their rows one head at a time. Cases take turns."""
    cases, rows = {}, noise(INTERVAL)
    for length in SPECTRA_LENGTHS:
        history = History(HEADS, "gram")
        for first in range(0, length, CHUNK):
            history.append(noise(min(CHUNK, length - first)), 1, length)
        cases[f"gram, L = {length:,}"] = partial(_next_spectra, history, rows)
    queries, keys = (part.flatten(1, 2).movedim(0, 1) for part in HEADS.split(noise(4096)))
    cases["randomized, one head at a time, L = 4,096"] = lambda: [
        singular_values(q, keys[head // 4], RANK, "randomized") for head, q in enumerate(queries)
    ]
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _, (name, case) in product(range(repeats), cases.items()):
        case()  # so that none pays for caches that the one before it left cold
        times[name].append(1000 * seconds(case))
    return times


def _next_spectra(history: History, rows: torch.Tensor) -> None:
    history.append(rows, history.step + len(rows), history.length + len(rows))
    spectra.measure(Windows(HEADS, RANK, [history]))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lengths", nargs="+", type=int, default=[1000, 10_000, 100_000])
    parser.add_argument("--sequences", type=int, default=16, help="in each snapshot")
    parser.add_argument("--repeats", type=int, default=3)
    add_json_flag(parser)
    args = parser.parse_args()
    torch.manual_seed(0)

    rows_a_second(args.sequences, windows=1)  # warm-up
    rates = [rows_a_second(args.sequences) for _ in tqdm(range(args.repeats), "speed")]
    lengths = {str(n): one_sequence(n, args.repeats) for n in tqdm(args.lengths, "lengths")}
    solves = spectra_ms(args.repeats)

    print(f"Tokens a second, {args.sequences} sequences of 512 in and 256 out: {spread(rates)}\n")
    print("| tokens | history, MiB | peak on the GPU, MiB | a window, ms |\n|---|---|---|---|")
    for length, row in lengths.items():
        sizes = (row["history_bytes"], row["peak_gpu_bytes"])
        cells = [f"{size / 2**20:,.0f}" if size else "" for size in sizes]
        print("", f"{int(length):,}", *cells, spread(row["window_ms"]), "", sep=" | ")
    print("\n| spectra of 128 heads | ms | times faster |\n|---|---|---|")
    baseline = statistics.median([*solves.values()][-1])
    for name, times in solves.items():
        print(f"| {name} | {spread(times, 1)} | {baseline / statistics.median(times):,.1f} |")
    finish(args, {"tokens_per_second": rates, "lengths": lengths, "spectra_ms": solves})


if __name__ == "__main__":
    main()
