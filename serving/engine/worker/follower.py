"""A thread that repeats the engine's steps on the shadow cache, in order and a little later.

In that order a page is lent before a later step can overwrite it, without a lock. vLLM builds each
step's `SchedulerOutput` anew and never changes it afterwards, so the thread needs no copy of it.
"""

import multiprocessing
import os
import threading
import time
from queue import SimpleQueue
from typing import Any

import torch
from vllm.logger import init_logger

from serving.engine.worker.shadow import ShadowWriter
from serving.engine.worker.speculation import Accepted
from serving.engine.worker.staging import Staged, Staging
from serving.engine.worker.tracker import Tracker

logger = init_logger("vllm.headwatch")
FAILED = "The shadow cache has missed a step, so the engine cannot go on"
POLL_SECONDS = 0.002


class Follower:
    """The engine's thread calls the public methods, in their order."""

    def __init__(
        self, staging: Staging, shadow: ShadowWriter, tracker: Tracker, speculates: bool = False
    ) -> None:
        self.speculates = speculates
        self.staging = staging
        self.shadow = shadow
        self.tracker = tracker
        self.steps: SimpleQueue[tuple[Any, Staged, float]] = SimpleQueue()
        self.accepted: SimpleQueue[Accepted] = SimpleQueue()  # of each step that has tokens
        self.written: SimpleQueue[int] = SimpleQueue()  # each finished step's number of rows
        self.error: Exception | None = None
        self.engine_waits = False
        threading.Thread(target=self._run, name="follower", daemon=True).start()

    def before_forward(self, step: Any) -> None:
        """Waits while the ring is full, as dropping rows would leave wrong ones in the shadow."""
        count = step.total_num_scheduled_tokens
        while not self.written.empty():
            self.staging.free(self.written.get())
        while self.staging.room < count and not self.error:
            logger.warning_once("The engine has had to wait for the shadow cache in host memory")
            self.engine_waits = True
            self.staging.free(self.written.get())
        self.engine_waits = False
        if self.error:
            raise RuntimeError(FAILED) from self.error

    def after_forward(self, step: Any) -> None:
        staged = self.staging.take(step.total_num_scheduled_tokens)
        self.steps.put((step, staged, time.monotonic()))

    def after_sampling(self, runner: Any, batch: Any) -> None:
        if self.speculates:
            self.accepted.put(Accepted(runner, batch, self.staging.stream))

    def _run(self) -> None:
        try:
            if self.staging.rows.is_cuda:  # or this thread would open a context on the first GPU
                torch.cuda.set_device(self.staging.rows.device)
            while True:
                self._follow(*self.steps.get())
        except Exception as error:
            logger.exception(FAILED)
            if multiprocessing.parent_process():  # vLLM would only log an error of most ranks
                os._exit(1)
            self.error = error
            self.written.put(0)  # wakes the engine

    def _follow(self, step: Any, staged: Staged, began: float) -> None:
        def wait() -> bool:
            """For the replica to return pages, but never so long that the engine must wait too."""
            if (
                patient := not self.engine_waits
                and time.monotonic() < began + self.tracker.patience
            ):
                time.sleep(POLL_SECONDS)
            return patient

        self.tracker.before_forward(step)
        if step.kv_cache_block_copies:  # of partly shared blocks
            self.shadow.copy_blocks(step.kv_cache_block_copies, wait)
        if staged.copied is not None:
            staged.copied.synchronize()
        for slots, rows in staged.parts:
            self.shadow.write(slots, rows, wait)
        self.written.put(step.total_num_scheduled_tokens)
        sampled = self.speculates and step.total_num_scheduled_tokens
        self.tracker.after_forward(step, self.accepted.get().lengths() if sampled else None)
