"""What holding tokens costs: one running Headwatch in monitor mode, and then in enforce mode."""

import statistics
import time
from dataclasses import replace
from pathlib import Path

import httpx
from load import Load, Run, drive
from results import spread

from pipelines.policy import load_policy

NO_RULES = "rules: []"  # as without a policy
RULES = "rules: [{name: never, signal: svd.sigma1, below: 0, action: block}]"  # holds each window
HEADER = (
    "| streams | mode | first token, ms | mean gap, ms | longest gap, ms | tokens/s |\n"
    "|---|---|---|---|---|---|"
)


def measure_enforcing(url: str, policy: Path, load: Load, rounds: int, repeats: int) -> str:
    """A table. The server reads `policy`, which this writes."""
    rows = []
    for mode in ("monitor", "enforce"):
        _apply(url, policy, f"mode: {mode}\n{RULES}")
        for count in sorted({1, load.streams}):
            each = replace(load, streams=count, staggered=False)
            runs = [drive(url, each, rounds, f"{mode} {seed}") for seed in range(repeats)]
            columns = zip(*(_figures(run, load.output) for run in runs), strict=True)
            cells = map(spread, columns, (0, 1, 0, 0))
            rows.append(f"| {count:>3} | {mode} | {' | '.join(cells)} |")
    _apply(url, policy, NO_RULES)
    return "\n".join([HEADER, *sorted(rows, key=lambda row: row[:6])])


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
