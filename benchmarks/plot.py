"""Draws what share of stock vLLM's answers a second Headwatch keeps under each load.

python benchmarks/plot.py THROUGHPUT.json PLOT.png
"""

import argparse
import statistics
from pathlib import Path

import orjson
from matplotlib.figure import Figure

RATE = "answers_per_second"


def shares(results: dict[str, dict]) -> dict[str, list[float]]:
    """Each run's, of stock's median. A lone client's load shows a latency, and is left out."""
    return {
        f"{load}, {name}": [rate / statistics.median(cases["stock"][RATE]) for rate in case[RATE]]
        for load, cases in results.items()
        for name, case in cases.items()
        if name != "stock" and not load.startswith(("document", "turn"))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("json", type=Path, help="from throughput.py --json")
    parser.add_argument("plot", type=Path)
    args = parser.parse_args()
    whole = orjson.loads(args.json.read_bytes())
    bars = shares(whole["results"])
    figure = Figure(figsize=(8, 1.3 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for name, runs in bars.items():
        median = statistics.median(runs)
        errors = [[median - min(runs)], [max(runs) - median]]
        axes.barh(name, median, xerr=errors, color="C0" if name.endswith("monitor") else "C2")
        axes.text(0.01, name, f"{median:.1%}", color="white", va="center")
    axes.axvline(1, color="grey", linestyle=":")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set(title=whole["machine"]["gpu"] or "CPU")
    axes.set(xlabel="share of stock vLLM's answers a second: median and range")
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
