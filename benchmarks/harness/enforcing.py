"""What holding tokens costs: one running Headwatch in monitor mode, and then in enforce mode."""

import statistics
import time
from dataclasses import replace
from pathlib import Path

import httpx

from harness.load import Load, Run, drive
from harness.results import spread
from pipelines.policy.file import load_policy

NO_RULES = "rules: []"
RULES = "rules: [{name: never, signal: svd.sigma1, below: 0, action: block}]"  # holds each window
DECIMALS = {"first_token_ms": 0, "mean_gap_ms": 1, "longest_gap_ms": 0, "tokens_per_second": 0}


def measure_enforcing(url: str, policy: Path, load: Load, rounds: int, repeats: int) -> list[dict]:
    """The server reads `policy`, which this writes."""
    rows = []
    for mode in ("monitor", "enforce"):
        _apply(url, policy, f"mode: {mode}\n{RULES}")
        for count in sorted({1, load.streams}):
            each = replace(load, streams=count, staggered=False)
            runs = [drive(url, each, rounds, f"{mode} {seed}") for seed in range(repeats)]
            columns = zip(*(_figures(run, load.output) for run in runs), strict=True)
            row = {"streams": count, "mode": mode, "sent": sum(len(run.arrivals) for run in runs)}
            rows.append(row | dict(zip(DECIMALS, columns, strict=True)))
    _apply(url, policy, NO_RULES)
    return sorted(rows, key=lambda row: row["streams"])


def show_enforcing(rows: list[dict]) -> None:
    print("| streams | mode | first token, ms | mean gap, ms | longest gap, ms | tokens/s |")
    print("|---" * 6 + "|")
    for row in rows:
        cells = (spread(row[name], decimals) for name, decimals in DECIMALS.items())
        print("", row["streams"], row["mode"], *cells, "", sep=" | ")


def _apply(url: str, policy: Path, text: str) -> None:
    policy.write_text(text)
    while httpx.get(f"{url}/monitor/engine").json()["policy"] != load_policy(policy).hash:
        time.sleep(0.2)


def _figures(run: Run, tokens: int) -> list[float]:
    """Each time is the median over requests."""
    first = [times[0] for times in run.arrivals]
    between = [(times[-1] - times[0]) / max(1, tokens - 1) for times in run.arrivals]
    pauses = [max(map(float.__sub__, times[1:], times), default=0) for times in run.arrivals]
    return [*(1000 * statistics.median(each) for each in (first, between, pauses)), run.rate]
