"""The time and the peak memory of `headwatch analyze`, on a recording and on ten times as much.

    python benchmarks/offline.py RECORDING [--files 200] [flags of headwatch analyze]

Both are made of links to the files of RECORDING, each as often as it takes.
"""

import argparse
import os
import sys
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from harness.results import add_json_flag, finish


def memory(process: psutil.Process) -> int:
    """Of it and its descendants, with pages that they share counted once."""
    total = 0
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += each.memory_full_info().pss
    return total


def measure(files: list[Path], count: int, flags: list[str]) -> dict[str, float]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        for number, file in zip(range(count), cycle(files)):
            os.symlink(file, folder / f"{number:09}.arrows")
        command = [sys.executable, "-m", "serving", "analyze", name, f"--out={name}/out", *flags]
        started, peak = time.monotonic(), 0
        with psutil.Popen(command, stdout=sys.stderr) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, memory(process))
                time.sleep(1)
        if process.returncode:
            sys.exit(process.returncode)
        size = sum(link.stat().st_size for link in folder.glob("*.arrows"))
        return {"files": count, "bytes": size, "seconds": time.monotonic() - started, "peak": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--files", type=int, default=200)
    add_json_flag(parser)
    args, flags = parser.parse_known_args()
    if not (files := sorted(args.recording.resolve().rglob("*.arrows"))):
        parser.error(f"{args.recording} has no file of a recording")
    runs = [measure(files, count, flags) for count in (args.files, 10 * args.files)]
    print("| files | MiB | seconds | peak MiB | against the first |\n|---|---|---|---|---|")
    for run in runs:
        cells = run["files"], run["bytes"] / 2**20, run["seconds"], run["peak"] / 2**20
        print(*(f"| {cell:,.0f}" for cell in cells), f"| {run['peak'] / runs[0]['peak']:.2f} |")
    finish(args, runs)


if __name__ == "__main__":
    main()
