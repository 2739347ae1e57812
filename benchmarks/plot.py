"""Draws what share of stock vLLM's output tokens a second each server keeps under each load.

python benchmarks/plot.py THROUGHPUT.json PLOT.png
"""

import argparse
import statistics
from pathlib import Path

import orjson
from matplotlib.figure import Figure

RATE = "output_tokens_per_second"


def label(load: str, name: str, row: dict) -> str:
    missed = row.get("checked") != row.get("sent")
    return f"{load} {name}" + (
        f"\nonly {row['checked']} of {row['sent']} checked" if missed else ""
    )


def shares(results: dict[str, dict]) -> dict[str, list[float]]:
    """Each run's, of stock's median."""
    stock = results["stock"]["loads"]
    others = {name: result for name, result in results.items() if name != "stock"}
    return {
        label(load, name, row): [rate / statistics.median(stock[load][RATE]) for rate in row[RATE]]
        for load in stock
        for name, result in others.items()
        if (row := result["loads"].get(load))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("json", type=Path, help="from throughput.py --json")
    parser.add_argument("plot", type=Path)
    args = parser.parse_args()
    whole = orjson.loads(args.json.read_bytes())
    bars = shares(whole["results"])
    figure = Figure(figsize=(8, 1.3 + 0.4 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for name, runs in bars.items():
        median = statistics.median(runs)
        axes.barh(name, median, xerr=[[median - min(runs)], [max(runs) - median]], color="C0")
        axes.text(0.01, name, f"{median:.1%}", color="white", va="center")
    axes.axvline(1, color="grey", linestyle=":")
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set(title=whole["machine"]["gpu"] or "CPU", ylabel="streams x in:out; ~ staggered")
    axes.set(xlabel="share of stock vLLM's output tokens a second: median and range")
    figure.savefig(args.plot, dpi=90)


if __name__ == "__main__":
    main()
