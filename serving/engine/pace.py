"""Keeps streaming from filling the event loop, which also admits requests and takes verdicts.

Each delta costs the loop about 0.2 ms, so thousands of tokens a second would starve all else. While
the loop is that busy, the engine's steps are taken several at a time, and vLLM merges their deltas.
"""

import asyncio
import os
import time
from typing import Any

BUSY_SHARE = 0.6  # of its time, that the loop may work
CREDIT_SECONDS = 0.05  # so that a short burst of work delays nothing
PAUSE_SECONDS_A_SEQUENCE, MAX_PAUSE_SECONDS = 0.0005, 0.1


def merge_whole_steps() -> None:
    """Call this before the engine starts. vLLM would send each step's deltas by 128 sequences."""
    os.environ.setdefault("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", str(2**20))


class Pace:
    """Stands before vLLM's client of the engine's process."""

    def __init__(self, core: Any) -> None:
        self.core = core
        self.receive, core.get_output_async = core.get_output_async, self.next_step
        self.debt = -CREDIT_SECONDS  # rest that the loop is owed
        self.balance = self._balance()

    @staticmethod
    def _balance() -> float:
        return time.thread_time() / BUSY_SHARE - time.monotonic()

    async def next_step(self) -> Any:
        if not self.core.outputs_queue.empty():  # it came during the pause
            return await self.receive()
        step = await self.receive()
        before, self.balance = self.balance, self._balance()
        longest = min(PAUSE_SECONDS_A_SEQUENCE * len(step.outputs), MAX_PAUSE_SECONDS)
        self.debt = min(max(self.debt + self.balance - before, -CREDIT_SECONDS), longest)
        if self.debt > 0.001:
            await asyncio.sleep(self.debt)
        return step
