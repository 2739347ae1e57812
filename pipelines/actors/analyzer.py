"""An analyzer of the pool: a Serve replica around `Analysis`, with its spans and metrics."""

import asyncio
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import ray
import torch
from prometheus_client import Gauge, Metric
from ray import serve

from pipelines.actors import metrics, tracing
from pipelines.actors.leases import Leases
from pipelines.actors.watchdog import die_if_stalled
from pipelines.analysis.analysis import Analysis
from pipelines.formats.profile import Profile
from pipelines.formats.snapshot import Layout, put_together
from pipelines.memory import machine_memory
from pipelines.messages import AnalysisRequest, AnalysisResult

GPU_STATE_SHARE = 0.62  # of an analyzer's GPU memory, for histories; the rest is CUDA's and scratch
CPU_STATE_SHARE = 1 / 8  # of the machine's or its container's memory, when there is no GPU
STUCK_SECONDS = 120  # an analyzer that spends longer on one snapshot fails its health check
SPAN_BATCH = 128  # encoding the usual 512 would hold a snapshot's findings back for up to 60 ms


class Analyzer:
    def __init__(
        self,
        rank: int,
        method: str,
        gpu_share: float,
        max_bytes: int | None,
        profile: Profile | None = None,
    ) -> None:
        self.id = serve.get_replica_context().replica_id.unique_id
        if gpu_share:
            memory = min(gpu_share, 1) * torch.cuda.get_device_properties(0).total_memory
            device, default = torch.device("cuda"), memory * GPU_STATE_SHARE
            torch.ones(1, device=device)  # makes the CUDA context before vLLM measures free memory
        else:
            device, default = torch.device("cpu"), machine_memory() * CPU_STATE_SHARE
        self.analysis = Analysis(rank, method, device, max_bytes or int(default), profile)
        self.thread = ThreadPoolExecutor(1)  # keeps the event loop free for Serve's health checks
        self.busy_since: float | None = None
        self.warm_ups: dict[str, Future[None]] = {}  # by the JSON of a layout
        self.up_projections: dict[str, torch.Tensor] = {}  # by digest
        self.leases = Leases(lambda lapsed: self.thread.submit(self.analysis.release, lapsed))
        self.tracing = tracing.Tracing(SPAN_BATCH)
        histories = self.analysis.histories
        state = Gauge("headwatch_analyzer_state_bytes", "Memory of running sequences' histories")
        state.set_function(lambda: histories.running_bytes)
        kept = Gauge("headwatch_analyzer_kept_bytes", "Further memory that checkpoints take")
        kept.set_function(lambda: max(0, histories.nbytes - histories.running_bytes))
        held = Gauge("headwatch_analyzer_sequences", "Running sequences with a history here")
        held.set_function(lambda: len(histories.running))
        self.stall_guard = asyncio.create_task(die_if_stalled())

    async def ping(self, live: list[str], layout: str | None = None) -> str | None:
        """Returns this analyzer's id, or None while it still compiles the kernels for `layout`.

        `live` are the calling replica's running sequences, on any analyzer; their leases renew.
        """
        self.leases.renew(live)
        await self.check_health()
        warm_up = self._warm_up(layout) if layout else None
        return None if warm_up and not warm_up.done() else self.id

    async def prepare(self, layout: str) -> int:
        """Waits until the kernels for rows of this layout, given as JSON, are compiled.

        Returns how many such rows one history can have.
        """
        if warm_up := self._warm_up(layout):
            await asyncio.shield(asyncio.wrap_future(warm_up))
        return self.analysis.longest(Layout.model_validate_json(layout))

    def _warm_up(self, layout: str) -> Future[None] | None:
        if self.analysis.device.type == "cuda" and layout not in self.warm_ups:
            parsed = Layout.model_validate_json(layout)
            self.warm_ups[layout] = self.thread.submit(self.analysis.warm_up, parsed)
        return self.warm_ups.get(layout)

    async def check_health(self) -> None:
        for warm_up in filter(Future.done, self.warm_ups.values()):
            warm_up.result()  # raises, if a kernel does not compile on this GPU
        if (since := self.busy_since) and time.monotonic() - since > STUCK_SECONDS:
            raise RuntimeError(f"analyzer {self.id} has been at one snapshot for {STUCK_SECONDS} s")

    async def metrics(self) -> list[Metric]:
        return metrics.collect(analyzer=self.id)

    async def analyze(self, request: AnalysisRequest) -> AnalysisResult | None:
        """None if the request is meant for another analyzer."""
        if request.analyzer != self.id:
            return None
        snapshot = put_together(*await request.snapshot) if request.snapshot else None
        self.leases.renew(snapshot["sequence"].to_pylist() if snapshot else ())
        return await asyncio.wrap_future(self.thread.submit(self._analyze, snapshot, request))

    def _up_projection(self, snapshot: pa.Table, reference: Any) -> torch.Tensor | None:
        """It is fetched once, however many replicas have the same weights."""
        if not (reference and (latent := (layout := Layout.from_schema(snapshot.schema)).latent)):
            return None
        if latent.digest not in self.up_projections:
            matrices = layout.up_projection(ray.get(reference), self.analysis.device)
            self.up_projections[latent.digest] = matrices
        return self.up_projections[latent.digest]

    def _analyze(self, snapshot: pa.Table | None, request: AnalysisRequest) -> AnalysisResult:
        self.analysis.release(request.ended)
        if snapshot is None:
            return AnalysisResult()
        started, self.busy_since = time.time_ns(), time.monotonic()
        names, steps, spans = (snapshot[c].to_pylist() for c in ("sequence", "step", "traceparent"))
        parents = dict(zip(zip(names, steps, strict=True), spans, strict=True))
        try:
            up_projection = self._up_projection(snapshot, request.up_projection)
            result = self.analysis.analyze(snapshot, up_projection)
        except torch.OutOfMemoryError:
            self.analysis.release(names)
            return AnalysisResult(failures=dict.fromkeys(names, "overloaded"))
        finally:
            self.busy_since = None
        for finding in result.findings:
            attributes = {"step": finding.step, "length": finding.length, **finding.signals}
            parent = parents[finding.sequence, finding.step]
            self.tracing.record("headwatch.analyze", parent, started, attributes)
        return result

    def __del__(self) -> None:
        self.tracing.flush()
