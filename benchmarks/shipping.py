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
from tempfile import TemporaryDirectory

import numpy as np
from harness.results import add_json_flag, finish, seconds, spread
from harness.shape import DEVICE, LAYOUT

from pipelines.analysis.loader import load
from pipelines.formats.snapshot import Segment, decode, encode, put_together, take_apart
from serving.embedded.cluster import embedded_ray
from serving.embedded.environment import prepare_environment
from serving.engine.worker.shadow import ShadowWriter
from serving.transport.ranks import Ranks
from serving.transport.table import Computed, PageTable

BLOCK = 16


def stages(sequences: int, count: int) -> dict[str, Callable[[], object]]:
    """Each takes the rows from the one before."""
    import ray

    rows, layers = np.ones((count, LAYOUT.row_bytes), np.uint8), len(LAYOUT.heads.layers)
    slots, blocks = (np.arange(n)[:, None].repeat(layers, 1) for n in (count, -(-count // BLOCK)))
    shadow, target = ShadowWriter(LAYOUT, len(blocks), BLOCK, 0), +rows
    ranks, segments, stored = Ranks([shadow]), [], []
    rooms = ranks.new_rooms(count)

    def read() -> None:
        (table := PageTable([shadow])).update(0, Computed("", count, 0, shadow.lend(blocks)))
        found = ranks.read([(table, own) for own in np.split(np.arange(count), sequences)], rooms)
        segments[:] = (Segment(str(number), 0, own) for number, own in enumerate(found))
        table.give_back()

    def store() -> None:
        stored.append(ray.put(take_apart(encode(ranks.schema, segments))))

    return {
        "one plain copy": lambda: np.copyto(target, rows),
        "engine: into the shadow cache": lambda: shadow.write(slots, rows, lambda: False),
        "replica: out of the shadow cache": read,
        "replica: into Ray's object store": store,
        "analyzer: onto its device": lambda: load(
            LAYOUT, decode(put_together(*ray.get(stored.pop()))), DEVICE
        ),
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
            each = stages(args.sequences, count)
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
