"""A real relay, shadow cache and analysis in one process. The test plays vLLM and Ray."""

import asyncio
from copy import deepcopy
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from prometheus_client import REGISTRY

from analyzers.heads import Heads
from pipelines.analysis.analysis import Analysis
from pipelines.formats.marks import Marks
from pipelines.formats.snapshot import Layout, decode, put_together
from pipelines.messages import AnalysisResult, Measured, Verdict
from pipelines.policy.rules import Policy
from serving.engine.worker.shadow import ShadowWriter
from serving.relay import snapshots
from serving.relay.analyzer_client import AnalyzerClient
from serving.relay.analyzer_queue import AnalyzerQueue
from serving.relay.relay import Relay
from serving.relay.sequence import Sequence
from serving.transport.ranks import Ranks
from serving.transport.table import Computed
from tests.pipelines.rig import new_report

BLOCK, INTERVAL = 4, 4
LAYOUT = Layout(model="m", dtype="float32", heads=Heads((0,), (0,), (0,), 8, (1.0,)))
TABLE = torch.randn(1000, *LAYOUT.heads.row_shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    monkeypatch.setattr(AnalyzerClient, "_discover", lambda _: asyncio.sleep(0))
    monkeypatch.setattr(REGISTRY, "register", lambda _: None)
    monkeypatch.setattr(snapshots, "ray", Mock(put=lambda parts: put_together(*deepcopy(parts))))


def rows_of(tokens):
    """Each depends on all tokens up to its own."""
    return TABLE[np.cumsum(tokens) % len(TABLE)]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


class Analyzer:
    def __init__(self):
        self.analysis = Analysis(2, "gram", torch.device("cpu"), 2**30)
        self.calls = []  # the segments of each snapshot
        self.before_call = lambda: asyncio.sleep(0)

    async def analyze(self, request):
        await self.before_call()
        self.analysis.release(request.ended)
        if not request.snapshot:
            return AnalysisResult()
        self.calls.append(decode(request.snapshot))
        return self.analysis.analyze(request.snapshot)


class Rig:
    """Make it in a running event loop."""

    def __init__(self, queue_rows=10_000, analyzers=1, errors=()):
        self.errors, self.findings, self.ended = list(errors), {}, {}
        judge = SimpleNamespace(judge=SimpleNamespace(remote=self.judge))
        self.relay = Relay(Mock(), [judge], queue_rows * LAYOUT.row_bytes)
        self.shadow = ShadowWriter(LAYOUT, 8000, BLOCK, 0)
        self.relay.shadows.append(self.shadow)
        self.client = self.relay.analyzers
        self.client.ranks = Ranks([self.shadow])
        self.client.rooms = self.client.ranks.new_rooms(queue_rows + 8)
        self.analyzers = [Analyzer() for _ in range(analyzers)]
        for name, analyzer in zip("abcd", self.analyzers, strict=False):
            handle = Mock()
            handle.options().analyze.remote = analyzer.analyze
            self.client.queues[name] = AnalyzerQueue(self.client, name, handle)
        self.cache, self.free, self.names = {}, count(), map(str, count())

    async def judge(self, updates, live):
        if self.errors:
            raise self.errors.pop()
        verdicts = []
        for update in updates:
            own = self.findings.setdefault(update.subject.sequence, [])
            own += [update.finding] if isinstance(update, Measured) else []
            verdicts.append(Verdict("running", "allow", len(own)))
        return verdicts

    def start(self, prompt, policy=None, marks=None, detectors=(), grain=1):
        subject = replace(new_report(sequence=next(self.names)).subject, detectors=detectors)
        sequence = Sequence(subject, policy or Policy(), prompt, INTERVAL, grain)
        sequence.wants_report = True
        if marks is not None:
            sequence.marks = Marks.all_own(len(marks))
            sequence.marks.untrusted[:] = marks
        self.ended[sequence] = self.relay.watch(sequence, None)
        return sequence

    def compute(self, sequence, tokens, preempted=False):
        """As vLLM does, it shares the whole blocks that an earlier sequence has computed."""
        keys = [tuple(tokens[: at + BLOCK]) for at in range(0, len(tokens), BLOCK)]
        cached = sum(key in self.cache for key in keys[: (sequence.prompt_length - 1) // BLOCK])
        blocks = [self.cache[key] for key in keys[:cached]] + [
            next(self.free) for _ in keys[cached:]
        ]
        whole = zip(keys[: len(tokens) // BLOCK], blocks, strict=False)
        self.cache = dict(whole) | self.cache
        at, blocks = np.arange(cached * BLOCK, len(tokens)), np.array(blocks)[:, None]
        rows = rows_of(tokens)[at].numpy().view(np.uint8)
        self.shadow.write(blocks[at // BLOCK] * BLOCK + at[:, None] % BLOCK, rows, lambda: False)
        versions = self.shadow.lend(blocks)
        name = sequence.subject.sequence
        self.relay._take_batch(
            0, [Computed(name, len(tokens), 0, versions, cached * BLOCK, preempted)]
        )

    def run(self, prompt, answer=(1,), **options):
        """The whole sequence at once."""
        sequence = self.start(prompt, **options)
        self.compute(sequence, [*prompt, *answer[:-1]])
        self.relay.take_tokens(sequence, answer, finished=True)
        return sequence

    async def check(self, *sequences):
        """Each must end checked, with the spectra of its own rows in every window."""
        async with asyncio.timeout(30):
            await asyncio.gather(*(self.ended[sequence] for sequence in sequences))
        for sequence in sequences:
            findings, rows = self.findings[sequence.subject.sequence], rows_of(sequence.tokens)
            assert (sequence.reason, findings[-1].length) == (None, len(rows) - 1)
            for finding in findings:
                q, k = rows[: finding.length, 0].double().unbind(1)
                exact = torch.linalg.svdvals(torch.linalg.qr(q).R @ torch.linalg.qr(k).R.T)[:2]
                found = finding.values["singular_values"][0, 0][: len(exact)]
                np.testing.assert_allclose(found, exact, 1e-6)

    @property
    def shipped(self):
        return self.client.shipped._value.get()

    @property
    def lent(self):
        return int((self.shadow.lent - self.shadow.returned).sum())
