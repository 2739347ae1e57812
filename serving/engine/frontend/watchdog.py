"""Ends an engine that has stalled, so that its requests fail and Serve replaces the replica.

vLLM notices only an engine that has died.
"""

import asyncio
from contextlib import suppress
from typing import Any

import psutil

from pipelines.log import logger

IDLE_SECONDS = 20  # that the engine may stay silent while its processes are idle
BUSY_SECONDS = 300  # that it may stay silent at all: on a CPU, one step can take minutes
IDLE_CPU_SECONDS = 0.05  # processes that use less CPU time than this in a second are idle


async def kill_if_stalled(engine: Any) -> None:
    """Returns once the engine has died, or has been killed here for stalling."""
    while not engine.errored:
        if silent := await _stalled_seconds(engine):
            logger.error("The engine has been silent for %d s: its replica is replaced", silent)
            for process in _processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            return
        await asyncio.sleep(1)
    logger.error("The engine has died: its replica is replaced")


async def _stalled_seconds(engine: Any) -> int:
    """Asks a question that the engine answers between two steps. Returns 0 unless it stalls."""
    question = asyncio.create_task(engine.is_paused())
    # Seconds are counted one by one, so that a pause of this process is not held against it.
    silent, idle, used = 0, 0, 0.0
    while idle < IDLE_SECONDS and silent < BUSY_SECONDS and not engine.errored:
        if (await asyncio.wait([question], timeout=1))[0]:
            question.exception()  # marks any error as seen: `errored` reports a dead engine
            return 0
        before, used = used, await asyncio.to_thread(_cpu_seconds)
        silent, idle = silent + 1, idle + 1 if used - before < IDLE_CPU_SECONDS else 0
    question.cancel()
    return 0 if engine.errored else silent


def _processes() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _cpu_seconds() -> float:
    total = 0.0
    for process in _processes():
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total
