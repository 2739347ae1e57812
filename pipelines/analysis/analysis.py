"""Appends a snapshot's rows to their histories, and measures the windows that they complete."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from math import prod
from typing import Literal, cast

import numpy as np
import pyarrow as pa
import torch

from analyzers.attention_tokens import TopKeys
from analyzers.catalog import ANALYZERS, detector_of, plugins
from analyzers.detectors import injection
from analyzers.detectors.detector import Detector, Weights
from analyzers.history import History
from analyzers.kernels.absorb import Addition, absorb
from analyzers.windows import Windows
from pipelines.analysis.histories import Histories
from pipelines.analysis.loader import Loaded, load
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
WARM_UP = "warm-up"

Search = tuple[str, EntryRequest, TopKeys]  # of one sequence's attention tokens


@dataclass(eq=False)
class Analysis:
    rank: int  # how many singular values a finding has for each head
    method: str  # of the SVD: one of `decompose.METHODS`
    device: torch.device
    max_bytes: int  # for histories and checkpoints; a running sequence that exceeds it is shed
    profile: Profile | None = None

    def __post_init__(self) -> None:
        self.fitted: list[tuple[Detector, Weights]] = []
        if profile := self.profile:
            # The injection detector goes last, since it waits for the GPU.
            names = sorted(profile.signals, key=injection.SIGNAL.name.__eq__)
            self.fitted = [(detector_of(s), profile.weights(s, self.device)) for s in names]
        self.plugins = plugins()
        self.histories = Histories(self.max_bytes)
        self.batch_bytes = min(BATCH_BYTES, int(self.max_bytes * BATCH_SHARE))

    def release(self, sequences: Iterable[str]) -> None:
        for sequence in sequences:
            self.histories.running.pop(sequence, None)

    def longest(self, layout: Layout) -> int:
        """About how many rows a history can have, if it is the only one."""
        size = partial(History(layout.heads, self.method).nbytes, dtype=layout.torch_dtype)
        return max(0, bisect(range(2**31), self.max_bytes, key=size) - 1)

    @torch.inference_mode()
    def analyze(
        self, snapshot: pa.Table, up_projection: torch.Tensor | None = None
    ) -> AnalysisResult:
        """A finding for each window that the snapshot completes, in order within a sequence."""
        layout, result = Layout.from_schema(snapshot.schema), AnalysisResult()
        if not (segments := [segment for segment in decode(snapshot) if segment.rows]):
            return result
        result.detectors = (
            self.profile.detectors if self.profile and self._detectors(layout) else ()
        )
        waiting, searches = load(layout, segments, self.device, up_projection), list[Search]()
        # An addition needs the old sums and the new ones at once.
        most = self.batch_bytes // History(layout.heads, self.method).nbytes(0, layout.torch_dtype)
        while waiting:
            ended: set[str] = set()  # their windows are measured before they get further rows
            while turn := _take_turn(waiting, ended, max(1, most)):
                searches += self._append(layout, turn, result)
                ended |= {each.segment.sequence for each in turn if self._is_whole(each.segment)}
                lost = result.failures.keys() | result.missed
                waiting = [each for each in waiting if each.segment.sequence not in lost]
            self._end_windows(layout, sorted(ended - result.failures.keys()), result)
            waiting = [each for each in waiting if each.segment.sequence not in result.failures]
        fetched = iter(self._to_host([tensor for *_, top in searches for tensor in top]))
        for sequence, request, top in searches:
            top = TopKeys(*islice(fetched, len(top)))
            with self._isolated([sequence], result):
                entries = write_entries(request, layout.heads.layers, top)
                result.entries.setdefault(sequence, []).extend(entries)
        if result.missed:
            result.checkpoints = set(self.histories.checkpoints)
        return result

    @contextmanager
    def _isolated(self, sequences: list[str], result: AnalysisResult) -> Iterator[None]:
        """An error in the block fails these sequences, and no other of the snapshot."""
        try:
            yield
        except torch.OutOfMemoryError:
            self._fail(sequences, "overloaded", result)
        except Exception:
            logger.exception("The analysis failed on sequence %s", ", ".join(sequences))
            self._fail(sequences, "internal_error", result)

    def _fail(self, sequences: list[str], reason: Reason, result: AnalysisResult) -> None:
        result.failures |= dict.fromkeys(sequences, reason)
        self.release(sequences)

    def warm_up(self, layout: Layout) -> None:
        """Compile the kernels for such rows, which takes longer than a verdict may."""
        rows = as_buffer(torch.randn(16, *layout.heads.row_shape).to(layout.torch_dtype))
        tokens, marks = np.zeros(16, np.int32), np.ones(16, np.uint8)
        prompt = Segment(WARM_UP, 0, rows, tokens, step=1, length=16, untrusted=marks)
        output = Segment(WARM_UP, 16, rows, tokens, step=17, length=32)
        if self.analyze(encode(layout.expanded.to_schema(), [prompt, output])).failures:
            raise RuntimeError("the analyzers cannot run on this device; the log has the cause")
        self.release([WARM_UP])

    def _to_host(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """All copies run back to back: a kernel between two would wait for the model's GPU time."""
        dense = [tensor.contiguous() for tensor in tensors]
        copies = [tensor.to("cpu", non_blocking=True) for tensor in dense]
        if copies and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return copies

    def _append(self, layout: Layout, turn: list[Loaded], result: AnalysisResult) -> list[Search]:
        """Appends one segment each to several histories."""
        running, searches, additions = self.histories.running, [], {}
        for each in turn:
            with self._isolated([sequence := each.segment.sequence], result):
                if (reason := self._begin(layout, each)) == "missed":
                    result.missed.add(sequence)
                elif reason:
                    self._fail([sequence], reason, result)
                else:
                    additions[sequence] = self._reserve(each)
        with self._isolated([*additions], result):
            absorb([*additions.values()])
        del additions  # which hold the old sums
        turn = [each for each in turn if each.segment.sequence in running]
        for segment, rows, *_ in turn:
            with self._isolated([sequence := segment.sequence], result):
                for detector, weights in self._detectors(layout):
                    detector.observe(weights, running[sequence], rows)
                if segment.ask:
                    request = EntryRequest.model_validate_json(segment.ask)
                    searches.append((sequence, request, search(request, running[sequence], rows)))
                self.histories.note_growth(sequence, segment.keep)
        turn.sort(key=lambda each: len(each.rows))
        while not self.histories.make_room() and turn:  # those that grew most go first
            self._fail([turn.pop().segment.sequence], "overloaded", result)
        return searches

    def _begin(self, layout: Layout, loaded: Loaded) -> Reason | Literal["missed"] | None:
        """Finds the history that these rows continue, or says why they cannot be appended."""
        segment, running = loaded.segment, self.histories.running
        if not (segment.step and segment.length):
            raise ValueError("a segment has no window; the relay must set its step and length")
        if not loaded.finite:
            return "non_finite"
        if segment.resume or not segment.start:  # a replay may return to the analyzer that it left
            self.release([segment.sequence])
        if segment.resume and not self.histories.resume(segment.sequence, segment.resume):
            return "missed"
        history = running.setdefault(segment.sequence, History(layout.heads, self.method))
        if segment.start != history.length:  # its earlier rows went to an analyzer that is gone
            return "analyzer_lost"
        if segment.start + len(loaded.rows) > segment.length:  # its window's end would be skipped
            return "analyzer_lost"
        too_long = history.nbytes(segment.length, layout.torch_dtype) > self.max_bytes
        return "overloaded" if too_long else None

    def _reserve(self, loaded: Loaded) -> Addition:
        segment, history = loaded.segment, self.histories.running[loaded.segment.sequence]
        window = cast(tuple[int, int], (segment.step, segment.length))
        addition = history.reserve(loaded.rows, *window, segment.token_ids, segment.untrusted)
        history.tool_repeats = segment.tool_repeats
        if segment.floor is not None:
            history.floor = segment.floor
        if segment.text is not None:
            history.output_text = (history.output_text or "") + segment.text
        if segment.resume:
            history.take_earlier_samples(segment.start, loaded.samples)
        return addition

    def _is_whole(self, segment: Segment) -> bool:
        history = self.histories.running.get(segment.sequence)
        return history is not None and history.length == segment.length

    def _detectors(self, layout: Layout) -> list[tuple[Detector, Weights]]:
        return self.fitted if self.profile and self.profile.fits(layout) else []

    def _end_windows(self, layout: Layout, sequences: list[str], result: AnalysisResult) -> None:
        """Measure in batches. If one fails, restore its histories and measure each on its own."""
        running = self.histories.running
        for batch in self._batches(layout, sequences):
            before = {sequence: dict(running[sequence].memory) for sequence in batch}
            try:
                result.findings += self._measure(layout, batch)
                continue
            except Exception as error:
                logger.warning("A batch of %d windows has failed: %r", len(batch), error)
            for sequence, memory in before.items():
                running[sequence].memory = memory
                with self._isolated([sequence], result):
                    result.findings += self._measure(layout, [sequence])

    def _measure(self, layout: Layout, batch: list[str]) -> list[Finding]:
        heads, findings = layout.heads, []
        windows = Windows(heads, self.rank, [self.histories.running[name] for name in batch])
        results = {k: v for analyzer in ANALYZERS for k, v in analyzer.measure(windows).items()}
        for detector, weights in self._detectors(layout):
            results |= detector.measure(weights, windows)
        copies = zip(results, self._to_host(results.values()), strict=True)
        arrays = {name: copy.numpy() for name, copy in copies}
        for i, (sequence, history) in enumerate(zip(batch, windows.histories, strict=True)):
            values = {name: array[i, ...].copy() for name, array in arrays.items()}
            window = history.step, history.length
            findings.append(Finding(sequence, *window, heads.layers, heads.heads, values))
        self._ask_plugins(windows.histories, findings)
        return findings

    def _ask_plugins(self, histories: list[History], findings: list[Finding]) -> None:
        """A sequence on which one has failed cannot be checked, so none reads it again."""
        for plugin in self.plugins:
            asked = [history for history in histories if not history.incomplete]
            answers = dict(zip(asked, plugin.measure_all(asked), strict=True))
            for history, finding in zip(histories, findings, strict=True):
                finding.incomplete = history.incomplete = (values := answers.get(history)) is None
                for signal in plugin.signals:
                    value = values[signal.name] if values else np.nan
                    finding.values[signal.name] = np.array(value)

    def _batches(self, layout: Layout, sequences: list[str]) -> Iterator[list[str]]:
        """Batches of similar length, each as large as fits in memory when padded to its longest."""
        running, shape = self.histories.running, layout.heads.row_shape
        waiting = sorted(sequences, key=lambda sequence: -running[sequence].length)
        while waiting:
            length = running[waiting[0]].length
            # The bytes of the sampled queries' logits, which can exceed those of the history.
            logits = length * prod(shape[:2]) * 32
            size = running[waiting[0]].nbytes(length, layout.torch_dtype) + logits
            if self.device.type == "cuda":  # the GPU kernels copy no history, and store few logits
                size = logits // 4 + WIDENED_ROWS * prod(shape) * 4
            count = max(1, self.batch_bytes // size)
            yield waiting[:count]
            waiting = waiting[count:]


def _take_turn(waiting: list[Loaded], paused: set[str], most: int) -> list[Loaded]:
    """Takes out the segments that depend on no earlier one, of sequences that are not `paused`."""
    turn, rest = list[Loaded](), list[Loaded]()
    busy, coming = set(paused), set[str]()
    for each in waiting:
        free = each.segment.sequence not in busy and each.segment.resume not in coming
        (turn if free and len(turn) < most else rest).append(each)
        busy.add(each.segment.sequence)
        if each.segment.keep:
            coming.add(each.segment.keep)
    waiting[:] = rest
    return turn
