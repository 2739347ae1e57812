"""What the injection detector adds to the analysis of one prompt of the 8B shape.

    python benchmarks/injection_cost.py [--lengths 512 4096] [--json FILE]

The prompt's last tokens are new, as in an agent's turn, and all of it is untrusted. The detector
reads tokens with a profile of version 3, and sentences with an older one. Weights are random.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from harness.results import add_json_flag, finish, seconds, spread
from harness.shape import DEVICE, HEADS, RANK, new_analysis, noise, window
from torch.profiler import ProfilerActivity, profile

from analyzers.detectors import injection
from analyzers.detectors.detector import Weights
from analyzers.detectors.features import project
from analyzers.history import History
from analyzers.windows import Windows
from pipelines.analysis.analysis import Analysis

NAME, NEW = injection.SIGNAL.name, 464
HIDDEN = 32  # units of the network that reads sentences


def by_sentences(analysis: Analysis) -> Analysis:
    features, draw = analysis.profile.arrays[f"{NAME}/weight"].shape[-1], np.random.default_rng(0)
    shapes = {"weight": (2, 1 + HIDDEN, features), "bias": (2, 1 + HIDDEN), "output": (2, HIDDEN)}
    arrays = {name: draw.normal(0, 0.01, size).astype(np.float32) for name, size in shapes.items()}
    arrays["kinds"] = analysis.profile.arrays[f"{NAME}/kinds"]
    return replace(analysis, profile=analysis.profile.without(NAME).updated(NAME, arrays))


def read(weights: Weights, history: History, rows: torch.Tensor) -> None:
    """The work of `observe` and `measure`, but it leaves the history as it is."""
    project(history, rows, np.arange(len(rows)), weights["weight"].flatten(0, -2))
    assert injection.measure(weights, Windows(HEADS, RANK, [history]))


def milliseconds(analysis: Analysis, length: int, repeats: int) -> dict:
    for snapshot in window(["a"], 0, length, 1):
        assert not analysis.analyze(snapshot).failures
    weights, history = analysis.profile.weights(NAME, DEVICE), analysis.histories.running["a"]
    work = partial(read, weights, history, noise(min(NEW, length)))
    work()  # warm-up
    row = {"in_all": [1000 * seconds(work) for _ in range(repeats)], "on_gpu": None}
    if DEVICE.type == "cuda":
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            seconds(lambda: [work() for _ in range(repeats)])
        busy = sum(event.self_device_time_total for event in profiler.key_averages())
        row["on_gpu"] = busy / repeats / 1000
    return row


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 4096, 12_000, 100_000])
    parser.add_argument("--repeats", type=int, default=21)
    add_json_flag(parser)
    args = parser.parse_args()
    torch.manual_seed(0)

    results = {}
    print("| tokens | reads | in all, ms | of that on the GPU, ms |\n|---|---|---|---|")
    for length in args.lengths:
        for name, each in {
            "tokens": new_analysis(),
            "sentences": by_sentences(new_analysis()),
        }.items():
            row = results[f"{length} {name}"] = milliseconds(each, length, args.repeats)
            on_gpu = f"{row['on_gpu']:.2f}" if row["on_gpu"] else ""
            print("", f"{length:,}", name, spread(row["in_all"], 2), on_gpu, "", sep=" | ")
    finish(args, results)


if __name__ == "__main__":
    main()
