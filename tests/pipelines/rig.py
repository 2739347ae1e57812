"""Stands in for the worker and the relay: turns rows into snapshots, and findings into reports."""

import numpy as np
import orjson
import torch

from analyzers import SIGNALS
from analyzers.heads import Heads
from analyzers.kernels.absorb import sample_positions
from pipelines.formats.finding import Finding
from pipelines.formats.snapshot import Layout, Segment, as_buffer, encode
from pipelines.policy.report import Report, Subject
from pipelines.policy.rules import Policy


def capture(oracle, token_ids, layers, heads):
    """The layout and rows that a worker would ship."""
    by_layer = oracle.qk(token_ids, layers)
    q, k, _ = by_layer[layers[0]]
    key_head_of = tuple(head // (len(q) // len(k)) for head in heads)
    scales = tuple(scale for _, _, scale in by_layer.values())
    watched = Heads(layers, heads, key_head_of, q.shape[-1], scales)
    rows = [
        torch.cat([q[list(heads)], k[list(watched.key_heads)]]) for q, k, _ in by_layer.values()
    ]
    layout = Layout(model=oracle.name, dtype="float32", heads=watched)
    return layout, torch.stack(rows).movedim(2, 0).contiguous()


def segments_of(sequence, rows, prompt_length, interval, random=None):
    """One segment a window, or several of random sizes."""
    last = len(rows) - prompt_length + 1
    segments, start = [], 0
    for step in sorted({1, last, *range(interval, last, interval)}):
        length = prompt_length + step - 1
        while start < length:
            end = random.randint(start + 1, length) if random else length
            token_ids = np.arange(start, end, dtype=np.int32)
            buffer = as_buffer(rows[start:end])
            segments.append(Segment(sequence, start, buffer, token_ids, step, length))
            start = end
    return segments


def continued(sequence, rows, prompt_length, start, checkpoint, interval=8):
    """The segments of a sequence whose first `start` rows a checkpoint has."""
    first, *rest = segments_of(sequence, rows, prompt_length, interval)
    earlier = [position for position in sample_positions(0, prompt_length) if position < start]
    first.start, first.resume, first.token_ids = start, checkpoint, first.token_ids[start:]
    first.rows = as_buffer(rows[start:prompt_length])
    first.samples = as_buffer(rows[earlier]) if earlier else None
    return [first, *rest]


def shuffled_snapshots(layout, sequences, random):
    """Interleave lists of segments, each in its own order, and cut them into snapshots."""
    turns = [queue for segments in sequences for queue in [iter(segments)] * len(segments)]
    random.shuffle(turns)
    while turns:
        count = random.randint(1, 12)
        yield encode(layout.to_schema(), [next(queue) for queue in turns[:count]])
        turns = turns[count:]


def new_report(policy=None, sequence="s", request=None, id="cmpl-1", choice=0, created=0.0):
    subject = Subject(sequence, request or sequence, id, choice, created, "model", None)
    return Report(subject, policy or Policy())


def as_json(report, windows=True):
    return orjson.loads(orjson.dumps(report.to_json(windows)))


def checked_report(findings):
    report = new_report()
    for finding in findings:
        report.judge(finding)
    report.end(None)
    return as_json(report)


def make_finding(step=1, signals=None):
    """Of layers 3 and 7, heads 0 and 4. Signals that are not given are undefined."""
    values = {"singular_values": np.ones((2, 2, 4)), "fingerprint": np.zeros(20)}
    for name, signal in SIGNALS.items():
        shape = (2, 2) if signal.over_heads else ()
        values[name] = np.full(shape, (signals or {}).get(name, np.nan), float)
    return Finding("s", step, step + 9, (3, 7), (0, 4), values)
