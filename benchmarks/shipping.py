"""What each stage of the rows' way through host memory costs, against one plain copy of them.

    python benchmarks/shipping.py [--sequences 64] [--rows 32] [--json FILE]

The rows have the 8B shape, and need no GPU. In a server the stages run side by side in three
processes, so the slowest one bounds the tokens a second that can be checked.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import numpy as np
from harness.results import add_json_flag, finish, seconds, spread
from harness.shape import DEVICE, LAYOUT

from pipelines.analysis.loader import Loader
from pipelines.formats.snapshot import Segment, decode, encode
from serving.embedded.cluster import embedded_ray
from serving.embedded.environment import prepare_environment
from serving.engine.worker.shadow import Shadow
from serving.engine.worker.shipper import Shipper
from serving.transport import ranks

BLOCK = 16


def stages(sequences: int, count: int, address: str) -> dict[str, Callable[[], object]]:
    """Each takes the rows from the one before."""
    import ray

    from serving.relay import analyzer_client

    rows, arrived = np.ones((count, LAYOUT.row_bytes), np.uint8), SimpleQueue()
    slots = np.arange(count)[:, None].repeat(len(LAYOUT.heads.layers), 1)
    ranks.listen(address, 1, lambda _, batch: arrived.put(batch), in_place=lambda _: True)
    shadow, loader, target = Shadow(LAYOUT, -(-count // BLOCK), BLOCK), Loader(DEVICE, 0), +rows
    shipper, segments, stored = Shipper(LAYOUT, shadow, rows.nbytes, address), [], []

    def ship() -> None:
        shipper.arena.reclaim()
        for number, own in enumerate(np.split(slots, sequences)):
            assert shipper.ship(str(number), 0, own) == len(own), "the arena was not returned"
        shipper.flush()
        while sum(segment.rows.size for segment in segments) < rows.nbytes:
            segments.extend(Segment(*each[:3]) for each in arrived.get())

    def store() -> None:
        stored.append(analyzer_client.store(encode(LAYOUT.to_schema(), segments)))
        segments.clear()

    return {
        "one plain copy": lambda: np.copyto(target, rows),
        "engine: into the shadow": lambda: shadow.write(slots, rows),
        "engine: into the arena, and to the relay": ship,
        "replica: into Ray's object store": store,
        "analyzer: onto its device": lambda: loader.load(LAYOUT, decode(ray.get(stored.pop()))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--rows", type=int, default=32, help="of each")
    parser.add_argument("--repeats", type=int, default=9)
    add_json_flag(parser)
    args = parser.parse_args()
    count, times = args.sequences * args.rows, defaultdict(list)
    with TemporaryDirectory(dir="/tmp") as folder:
        prepare_environment(None, Path(folder))
        with embedded_ray(Path(folder)):
            each = stages(args.sequences, count, f"{folder}/rows")
            for name, stage in [*each.items()] * (args.repeats + 1):
                times[name].append(1000 * seconds(stage))
    times = {name: runs[1:] for name, runs in times.items()}  # the first touched the memory
    plain = statistics.median(times["one plain copy"])
    print("| stage | ms | plain copies | tokens/s |\n|---|---|---|---|")
    for name, runs in times.items():
        ms = statistics.median(runs)
        print(f"| {name} | {spread(runs)} | {ms / plain:.1f} | {1000 * count / ms:,.0f} |")
    finish(args, times)


if __name__ == "__main__":
    main()
