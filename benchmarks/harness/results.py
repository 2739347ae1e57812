"""How a benchmark gives its figures: with their spread, the machine and the command."""

import argparse
import os
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import orjson
import torch


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every run's figure here")


def seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def spread(values: list[float], decimals: int = 0) -> str:
    """The median and the range."""
    figures = statistics.median(values), min(values), max(values)
    return "{} ({}–{})".format(*(f"{figure:,.{decimals}f}" for figure in figures))


def machine() -> dict[str, object]:
    return {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cores": os.cpu_count(),
        **{name: version(name) for name in ("vllm", "ray", "torch")},
    }


def save(args: argparse.Namespace, results: object) -> None:
    if args.json:
        whole = {"command": shlex.join(sys.argv), "machine": machine(), "results": results}
        args.json.write_bytes(orjson.dumps(whole, option=orjson.OPT_INDENT_2))


def finish(args: argparse.Namespace, results: object) -> None:
    print(*(f"{name} {value}" for name, value in machine().items() if value), sep=", ")
    save(args, results)
