"""Appends a snapshot's rows to their histories, and measures the windows that they complete."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from math import prod

import numpy as np
import pyarrow as pa
import torch

from analyzers import ANALYZERS, DETECTORS
from analyzers.attention_tokens import TopKeys
from analyzers.detectors.detector import Detector, Weights
from analyzers.heads import Heads
from analyzers.windows import History, Windows
from pipelines.analysis.loader import Loader
from pipelines.formats.entries import EntryRequest, search, write_entries
from pipelines.formats.finding import Finding
from pipelines.formats.profile import Profile
from pipelines.formats.snapshot import Layout, Segment, as_buffer, decode, encode
from pipelines.log import logger
from pipelines.messages import AnalysisResult
from pipelines.policy.report import Reason

BATCH_SHARE = 0.1  # one batch of windows may take this share of `max_bytes`, and 3× that as scratch
BATCH_BYTES = 2**30  # the most that one batch may take, however large `max_bytes` is
WIDENED_ROWS = 32  # about how many rows are converted to float32 to measure a window of any length
PIECE_SHARE = 0.1  # the cache of shared pieces takes this share of `max_bytes`, on top of it
WARM_UP = "warm-up"


@dataclass(eq=False)
class Analysis:
    rank: int  # how many singular values a finding has for each head
    method: str  # of the SVD: one of `decompose.METHODS`
    device: torch.device
    max_bytes: int  # for all histories together; a sequence that would exceed it is shed
    profile: Profile | None = None

    def __post_init__(self) -> None:
        self.fitted: list[tuple[Detector, Weights]] = []
        if profile := self.profile:
            self.fitted = [(DETECTORS[s], profile.weights(s, self.device)) for s in profile.signals]
        self.loader = Loader(self.device, int(self.max_bytes * PIECE_SHARE))
        self.histories: dict[str, History] = {}
        self.sizes: dict[str, int] = {}  # each history's bytes, as of the end of its current window
        self.nbytes = 0

    def release(self, sequences: Iterable[str]) -> None:
        for sequence in sequences:
            self.histories.pop(sequence, None)
            self.nbytes -= self.sizes.pop(sequence, 0)

    @torch.inference_mode()
    def analyze(
        self, snapshot: pa.Table, shared: Mapping[str, pa.Buffer] | None = None
    ) -> AnalysisResult:
        """A finding for each window that the snapshot completes, in order within a sequence.

        `shared` has the rows of each piece, by the key that a segment gives in place of its rows.
        """
        layout, result = Layout.from_schema(snapshot.schema), AnalysisResult()
        segments = decode(snapshot)
        if shared:
            segments = [replace(s, rows=shared[s.shared]) if s.shared else s for s in segments]
        segments = [s for s in segments if s.rows is None or s.rows.size]
        if not segments:
            return result
        result.profile = self.profile.hash if self.profile and self._detectors(layout) else None
        ended: list[str] = []  # sequences with a complete window, to be measured together
        searches: list[tuple[str, EntryRequest, TopKeys]] = []
        for segment, rows in zip(segments, self.loader.load(layout, segments), strict=True):
            sequence = segment.sequence
            if sequence in ended:  # measure its window before rows of the next one are appended
                self._end_windows(layout, ended, result)
                ended = []
            if sequence in result.failures:
                continue
            if isinstance(rows, str):  # the reason why they could not be loaded
                self._fail(sequence, rows, result)
                continue
            with self._isolated(sequence, result):
                if reason := self._append(layout, segment, rows):
                    self._fail(sequence, reason, result)
                    continue
                if segment.ask:
                    request = EntryRequest.model_validate_json(segment.ask)
                    top = search(request, self.histories[sequence], rows)
                    searches.append((sequence, request, top))
                if self.histories[sequence].length == segment.length:
                    ended.append(sequence)
        self._end_windows(layout, ended, result)
        fetched = iter(self._to_host([tensor for *_, top in searches for tensor in top]))
        for sequence, request, top in searches:
            top = TopKeys(*islice(fetched, len(top)))
            with self._isolated(sequence, result):
                entries = write_entries(request, layout.heads.layers, top)
                result.entries.setdefault(sequence, []).extend(entries)
        return result

    @contextmanager
    def _isolated(self, sequence: str, result: AnalysisResult) -> Iterator[None]:
        """An error in the block fails this sequence, and no other of the snapshot."""
        try:
            yield
        except torch.OutOfMemoryError:
            self._fail(sequence, "overloaded", result)
        except Exception:
            logger.exception("The analysis failed on sequence %s", sequence)
            self._fail(sequence, "internal_error", result)

    def _fail(self, sequence: str, reason: Reason, result: AnalysisResult) -> None:
        result.failures[sequence] = reason
        self.release([sequence])

    def warm_up(self, layout: Layout) -> None:
        """Compile the kernels for such rows, which takes longer than a verdict may."""
        rows = as_buffer(torch.randn(16, *layout.heads.row_shape).to(layout.torch_dtype))
        tokens, marks = np.zeros(16, np.int32), np.ones(16, np.uint8)
        prompt = Segment(WARM_UP, 0, rows, tokens, step=1, length=16, untrusted=marks)
        output = Segment(WARM_UP, 16, rows, tokens, step=17, length=32)
        if self.analyze(encode(layout.to_schema(), [prompt, output])).failures:
            raise RuntimeError("the analyzers cannot run on this device; the log has the cause")
        self.release([WARM_UP])

    def _to_host(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """All copies run back to back: a kernel between two would wait for the model's GPU time."""
        dense = [tensor.contiguous() for tensor in tensors]
        copies = [tensor.to("cpu", non_blocking=True) for tensor in dense]
        if copies and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return copies

    def _append(self, layout: Layout, segment: Segment, rows: torch.Tensor) -> Reason | None:
        if not (segment.step and segment.length):
            raise ValueError("a segment has no window; the relay must set its step and length")
        if segment.start == 0:  # a replay may come back to the analyzer that it left
            self.release([segment.sequence])
        history = self.histories.setdefault(segment.sequence, History(layout.heads, self.method))
        if segment.start != history.length:  # its earlier rows went to an analyzer that is gone
            return "analyzer_lost"
        if segment.start + len(rows) > segment.length:  # the window's end would pass unanalyzed
            return "analyzer_lost"
        size = history.nbytes(segment.length, rows.dtype)
        self.nbytes += size - self.sizes.get(segment.sequence, 0)
        self.sizes[segment.sequence] = size
        if self.nbytes > self.max_bytes:
            return "overloaded"
        window, memo = (segment.step, segment.length), self.loader.memo(segment)
        history.append(rows, *window, segment.token_ids, segment.untrusted, memo)
        for detector, weights in self._detectors(layout):
            detector.observe(weights, history, rows)
        return None

    def _detectors(self, layout: Layout) -> list[tuple[Detector, Weights]]:
        return self.fitted if self.profile and self.profile.fits(layout) else []

    def _end_windows(self, layout: Layout, sequences: list[str], result: AnalysisResult) -> None:
        """Measure in batches. If one fails, restore its histories and measure each on its own."""
        for batch in self._batches(layout.heads, sequences):
            before = {sequence: dict(self.histories[sequence].tensors) for sequence in batch}
            try:
                result.findings += self._measure(layout, batch)
                continue
            except Exception as error:
                logger.warning("A batch of %d windows has failed: %r", len(batch), error)
            for sequence, tensors in before.items():
                self.histories[sequence].tensors = tensors
                with self._isolated(sequence, result):
                    result.findings += self._measure(layout, [sequence])

    def _measure(self, layout: Layout, batch: list[str]) -> list[Finding]:
        heads, findings = layout.heads, []
        windows = Windows(heads, self.rank, [self.histories[sequence] for sequence in batch])
        results = {k: v for analyzer in ANALYZERS for k, v in analyzer.measure(windows).items()}
        for detector, weights in self._detectors(layout):
            results |= detector.measure(weights, windows)
        copies = zip(results, self._to_host(results.values()), strict=True)
        arrays = {name: copy.numpy() for name, copy in copies}
        for i, (sequence, history) in enumerate(zip(batch, windows.histories, strict=True)):
            values = {name: array[i, ...].copy() for name, array in arrays.items()}
            window = history.step, history.length
            findings.append(Finding(sequence, *window, heads.layers, heads.heads, values))
        return findings

    def _batches(self, heads: Heads, sequences: list[str]) -> Iterator[list[str]]:
        """Batches of similar length, each as large as fits in memory when padded to its longest."""
        waiting = sorted(sequences, key=lambda sequence: -self.histories[sequence].length)
        while waiting:
            # The bytes of the sampled queries' logits, which can exceed those of the history.
            logits = self.histories[waiting[0]].length * prod(heads.row_shape[:2]) * 32
            size = self.sizes[waiting[0]] + logits
            if self.device.type == "cuda":  # the GPU kernels copy no history, and store few logits
                size = logits // 4 + WIDENED_ROWS * prod(heads.row_shape) * 4
            count = max(1, min(BATCH_BYTES, int(self.max_bytes * BATCH_SHARE)) // size)
            yield waiting[:count]
            waiting = waiting[count:]
