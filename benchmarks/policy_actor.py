"""Windows a second that policy actors judge, which bounds a cluster's size.

    python benchmarks/policy_actor.py [--actors 2] [--store URL] [--layers 4] [--heads 32]

Each is a Ray actor that gets pickled updates, as from a replica, and all share one store. The
baseline only unpickles them. Spans are made and encoded, and not sent.
"""

import argparse
import asyncio
import pickle
import statistics
import time
import uuid
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import ray
from harness.results import add_json_flag, finish, spread
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from analyzers import SIGNALS
from pipelines.actors.metrics import Endpoint
from pipelines.actors.policy_actor import PolicyActor
from pipelines.formats.finding import Finding
from pipelines.messages import Ended, Measured, Started
from pipelines.policy.report import Subject
from pipelines.policy.rules import Policy
from pipelines.store.address import StoreSettings, parse_url
from serving.embedded.cluster import embedded_ray
from serving.embedded.environment import prepare_environment

REPLICAS, BATCHES = 4, 8  # for each actor, and of each replica
SEQUENCES, STEPS = 64, (1, *range(32, 257, 32))  # in a batch; each has 256 tokens
RULES = [{"name": "loop", "signal": "repetition.score", "above": 2, "action": "block"}]


@ray.remote(num_cpus=0)
class Judge:
    def __init__(self, store: str) -> None:
        self.actor = PolicyActor({}, 256 << 20, StoreSettings(store), Endpoint("", 0), number=1)
        self.spans = InMemorySpanExporter()
        self.actor.tracing.provider.add_span_processor(SimpleSpanProcessor(self.spans))

    async def take(self, message: bytes, judged: bool) -> object:
        updates = pickle.loads(message)
        verdicts = await self.actor.judge(updates) if judged else None
        encode_spans(self.spans.get_finished_spans()).SerializeToString()
        self.spans.clear()
        return verdicts

    async def finish(self) -> None:
        await self.actor.store.close(600)
        assert not self.actor.store.nbytes


def batch(layers: int, heads: int, traced: bool) -> list[bytes]:
    """A replica's calls for one batch of sequences."""
    draw, policy = np.random.default_rng(), Policy(rules=RULES)
    names = [uuid.uuid4().hex for _ in range(SEQUENCES)]
    subjects = [
        Subject(name, name, name, 0, time.time(), "model", f"00-{name}-{'2' * 16}-0{int(traced)}")
        for name in names
    ]

    def finding(name: str, step: int) -> Finding:
        shapes = {key: (layers, heads) if s.over_heads else () for key, s in SIGNALS.items()}
        shapes |= {"singular_values": (layers, heads, 4), "fingerprint": (20,)}
        values = {key: draw.random(shape) for key, shape in shapes.items()}
        return Finding(name, step, step + 255, (*range(layers),), (*range(heads),), values)

    rounds = [[Started(subject, policy) for subject in subjects]]
    rounds += [[Measured(s, policy, finding(s.sequence, step)) for s in subjects] for step in STEPS]
    rounds += [[Ended(s, policy, None, len(STEPS)) for s in subjects]]
    return [pickle.dumps(updates, 5) for updates in rounds]


async def rate(actors: list, judged: bool, traced: bool, args: argparse.Namespace) -> float:
    """Until the last report is stored. Each replica has one call under way, as real ones do."""

    async def replica(actor: Any, messages: list) -> None:
        for message in messages:
            verdicts = await actor.take.remote(message, judged)
        assert not judged or {verdict.status for verdict in verdicts} == {"checked"}

    def messages() -> list:
        made = (batch(args.layers, args.heads, traced) for _ in range(BATCHES))
        return [ray.put(message) for each in made for message in each]

    replicas = [(actor, messages()) for actor in actors * REPLICAS]
    started = time.perf_counter()
    await asyncio.gather(*(replica(*each) for each in replicas))
    await asyncio.gather(*(actor.finish.remote() for actor in actors))
    return len(replicas) * BATCHES * SEQUENCES * len(STEPS) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--store", type=parse_url, help="to write to; by default a new SQLite file")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=7)
    add_json_flag(parser)
    args, rates = parser.parse_args(), defaultdict(list)
    cases = {"baseline: only unpickling": (1, False, False), "one actor": (1, True, False)}
    cases |= {f"{args.actors} actors": (args.actors, True, False)}
    cases |= {"one actor, tracing every request": (1, True, True)}
    with TemporaryDirectory(dir="/tmp") as folder:
        prepare_environment(None, Path(folder))
        with embedded_ray(Path(folder)):
            store = args.store or f"sqlite:///{folder}/reports.sqlite"
            actors = [Judge.remote(store) for _ in range(args.actors)]
            # In turns, so that a busy moment costs all alike. The first turn only warms them up.
            for name, (count, *flags) in [*cases.items()] * (args.repeats + 1):
                rates[name].append(asyncio.run(rate(actors[:count], *flags, args)))
    rates = {name: runs[1:] for name, runs in rates.items()}
    print("| | windows a second | against one actor |\n|---|---|---|")
    for name, runs in rates.items():
        ratio = statistics.median(runs) / statistics.median(rates["one actor"])
        print(f"| {name} | {spread(runs)} | {ratio:.2f} |")
    finish(args, rates)


if __name__ == "__main__":
    main()
