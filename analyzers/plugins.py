"""Signals that installed packages add, through the entry points `headwatch.analyzers`.

A plug-in has `SIGNALS` and `measure(window)`. Each call runs in a thread of its own, so one that
fails or never returns spoils only its own sequence.
"""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from importlib.metadata import entry_points

import numpy as np
import torch
from torch import Tensor

from analyzers.history import History
from analyzers.kernels.unrotate import undo_rotary
from analyzers.signal import Signal

GROUP = "headwatch.analyzers"
NAME = re.compile(r"(?!probe\.)[a-z][a-z0-9_]*\.[a-z0-9_]+")
DEADLINE_SECONDS = 1  # for all windows of a batch
MAX_OVERDUE = 32  # a plug-in with so many calls that have not returned gets no more

logger = logging.getLogger("ray.serve")  # an actor's log shows no other


class Window:
    """What a plug-in reads: a sequence at the end of one window.

    All arrays are copies. Queries and keys are in float32, with the rotary embedding undone.
    """

    def __init__(self, history: History) -> None:
        self._history = copy(history)
        self.step, self.prompt_length = history.step, history.prompt_length
        self.layers, self.heads = history.heads.layers, history.heads.heads
        self.positions = [*history.positions]  # of the sampled queries
        self.output_text = history.output_text

    @property
    def token_ids(self) -> np.ndarray:
        return self._history.token_ids.copy()

    @property
    def untrusted(self) -> np.ndarray:
        return self._history.untrusted > 0

    def queries(self) -> Tensor:
        """The sampled ones, [positions, layers, heads, dim]."""
        return self._unrotated(self._history.sampled[: len(self.positions)], self.positions)

    def keys(self, positions: range | None = None) -> Tensor:
        """At these consecutive positions or at all, [positions, layers, key heads, dim]."""
        history, whole = copy(self._history), range(self._history.length)
        if positions is not None:
            whole = whole[max(0, positions.start) : max(0, positions.stop)]
        history.length = whole.stop
        parts = [history.pages[0][:0], *(history.key_parts(whole.start) if whole else ())]
        return self._unrotated(torch.cat(parts), whole)

    def _unrotated(self, vectors: Tensor, positions: Sequence[int]) -> Tensor:
        at = torch.tensor(positions, dtype=torch.int64, device=vectors.device)
        return undo_rotary(self._history.heads.rotary, vectors.clone(), at)


@dataclass(eq=False)
class Plugin:
    name: str
    signals: tuple[Signal, ...]
    measure: Callable[[Window], Mapping[str, float | None]]
    overdue: list[threading.Thread] = field(default_factory=list)

    def measure_all(self, histories: list[History]) -> list[dict[str, float] | None]:
        """Each window's values, with NaN for undefined. None if the call fails or is late."""
        results: list[dict[str, float] | None] = [None] * len(histories)
        self.overdue = [thread for thread in self.overdue if thread.is_alive()]
        if len(self.overdue) >= MAX_OVERDUE:
            return results

        def call(index: int, window: Window) -> None:
            try:
                results[index] = self._values(window)
            except BaseException:
                logger.exception("The plug-in %s has failed", self.name)

        deadline = time.monotonic() + DEADLINE_SECONDS
        calls = enumerate(map(Window, histories))
        threads = [threading.Thread(target=call, args=each, daemon=True) for each in calls]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(deadline - time.monotonic())
        if late := [thread for thread in threads if thread.is_alive()]:
            logger.warning("The plug-in %s is late for %d windows", self.name, len(late))
            self.overdue += late
        return [*results]

    @torch.inference_mode()
    def _values(self, window: Window) -> dict[str, float]:
        values = {signal.name: math.nan for signal in self.signals}
        for name, value in self.measure(window).items():
            if name not in values:
                raise ValueError(f"{name!r} is not in its SIGNALS")
            if value is not None:
                values[name] = float(value)
                if not math.isfinite(values[name]):  # no rule could judge that
                    raise ValueError(f"{name} is {value}; give None if it is undefined")
        return values


def load_plugins(built_in: Container[str]) -> list[Plugin]:
    """One that cannot be loaded is logged and left out, so rules on its signals are refused."""
    plugins: list[Plugin] = []
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        try:
            module = entry.load()
            plugin = Plugin(entry.name, tuple(module.SIGNALS), module.measure)
            taken = {signal.name for other in plugins for signal in other.signals}
            for signal in plugin.signals:
                _check(signal, signal.name in built_in or signal.name in taken)
        except Exception as error:
            logger.error("The plug-in %s is left out: %r", entry.name, error)
        else:
            plugins.append(plugin)
    return plugins


def _check(signal: Signal, taken: bool) -> None:
    if taken:
        raise ValueError(f"there is already a signal {signal.name}")
    if not NAME.fullmatch(signal.name):
        raise ValueError(f"{signal.name!r} is no name like `team.signal`, or begins with `probe.`")
    if signal.over_heads or signal.needs_profile:
        raise ValueError(f"{signal.name} must have one value a window, and need no profile")
    if not signal.buckets or [*signal.buckets] != sorted(signal.buckets):
        raise ValueError(f"the buckets of {signal.name} must be in rising order")
