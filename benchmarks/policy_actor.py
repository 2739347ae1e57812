"""Windows a second that the one policy actor can judge, which bounds a cluster's size.

    python benchmarks/policy_actor.py [--layers 4] [--heads 32]

It runs the actor's own code on pickled updates, as they come from a replica, without Ray's calls.
The baseline only unpickles them. Spans are made and encoded, and not sent.
"""

import argparse
import asyncio
import pickle
import statistics
import time
from unittest.mock import patch

import numpy as np
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from analyzers import SIGNALS
from pipelines.actors.policy_actor import PolicyActor
from pipelines.formats.finding import Finding
from pipelines.messages import Ended, Measured, Started
from pipelines.policy.report import Subject
from pipelines.policy.rules import Policy

SEQUENCES, STEPS = 64, (1, *range(32, 257, 32))  # one batch of 256 tokens each
CASES = (("unpickling alone", 0, 0), ("judging", 1, 0), ("judging and tracing", 1, 1))
RULES = [{"name": "loop", "signal": "repetition.score", "above": 2, "action": "block"}]


def calls(run: int, layers: int, heads: int, traced: bool) -> list[bytes]:
    draw, policy = np.random.default_rng(run), Policy(rules=RULES)
    parent = f"00-{'1' * 32}-{'2' * 16}-0{int(traced)}"
    names = [f"{run}.{traced}.{i}" for i in range(SEQUENCES)]
    subjects = [Subject(name, name, name, 0, 0, "model", parent) for name in names]

    def finding(name: str, step: int) -> Finding:
        shapes = {key: (layers, heads) if s.over_heads else () for key, s in SIGNALS.items()}
        shapes |= {"singular_values": (layers, heads, 4), "fingerprint": (20,)}
        values = {key: draw.random(shape) for key, shape in shapes.items()}
        return Finding(name, step, step + 255, (*range(layers),), (*range(heads),), values)

    rounds = [[Started(subject, policy) for subject in subjects]]
    rounds += [[Measured(s, policy, finding(s.sequence, step)) for s in subjects] for step in STEPS]
    rounds += [[Ended(s, policy, None, len(STEPS)) for s in subjects]]
    return [pickle.dumps(updates, 5) for updates in rounds]


async def measure(layers: int, heads: int) -> None:
    with patch("pipelines.actors.metrics.serve_metrics"):
        policy_actor, spans = PolicyActor({}, 256 << 20, ("", 0)), InMemorySpanExporter()
    policy_actor.tracing.provider.add_span_processor(SimpleSpanProcessor(spans))
    rates: dict[str, list[float]] = {name: [] for name, *_ in CASES}
    for run in range(25):
        for name, judged, traced in CASES:  # in turns, so that a busy moment costs all alike
            messages, started = calls(run, layers, heads, bool(traced)), time.thread_time()
            for message in messages:
                updates = pickle.loads(message)
                if judged:
                    pickle.dumps(await policy_actor.judge(updates))
                    encode_spans(spans.get_finished_spans()).SerializeToString()
                    spans.clear()
            rates[name].append(SEQUENCES * len(STEPS) / (time.thread_time() - started))
    print("| | windows a second: median (quartiles) | share of the baseline |\n|---|---|---|")
    baseline = statistics.median(rates[CASES[0][0]])
    for name, each in rates.items():
        low, rate, high = statistics.quantiles(each)
        print(f"| {name} | {rate:,.0f} ({low:,.0f}–{high:,.0f}) | {rate / baseline:.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=32)
    args = parser.parse_args()
    asyncio.run(measure(args.layers, args.heads))
