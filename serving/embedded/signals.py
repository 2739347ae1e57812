"""Keeps the signals that stop Headwatch from the processes under it, which a drain still needs.

systemd sends SIGTERM to every process of a service, and Ray, vLLM and HAProxy each end on it at
once. So they run with it blocked, which they inherit and which no handler of theirs undoes. Those
that would outlive a killed parent then have to end with it.
"""

import asyncio
import atexit
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import NoReturn

STOPS = frozenset({signal.SIGINT, signal.SIGTERM})
PARENTS_STOP = signal.SIGRTMIN  # in place of SIGTERM, as nobody else sends it
PR_SET_PDEATHSIG = 1


@contextmanager
def sheltering() -> Iterator[None]:
    """For the processes that this thread starts meanwhile, and theirs."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def extend_shelter() -> None:
    """In a worker of Ray's, whose ways to start a process would each unblock the signals."""
    set_mask = signal.pthread_sigmask

    def keep_blocked(how: int, mask: Iterable[int]) -> set[int]:  # from the resource tracker
        return set_mask(how, set(mask) - STOPS if how == signal.SIG_UNBLOCK else mask)

    signal.pthread_sigmask = keep_blocked
    SpawnContext.Process = ShelteredProcess
    asyncio.create_subprocess_exec = partial(
        asyncio.create_subprocess_exec, sys.executable, "-IS", __file__
    )


class ShelteredProcess(SpawnProcess):
    """vLLM's engine. Its parent can still tell it to stop."""

    def run(self) -> None:
        from serving import garbage  # not at the top, as this file is also run by itself

        signal.signal(PARENTS_STOP, _take_sigterm)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        atexit.register(garbage.resume)  # or Python spends seconds on vLLM's objects as it exits
        super().run()

    def terminate(self) -> None:
        if self.pid and self.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, PARENTS_STOP)


def _take_sigterm(*_: object) -> None:
    signal.raise_signal(signal.SIGTERM)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _become(command: list[str]) -> NoReturn:
    """Serve starts HAProxy through this. It unblocks all signals, but leaves this one ignored."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ctrl-C does not reach an actor's process group
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.execvp(command[0], command)


if __name__ == "__main__":
    _become(sys.argv[1:])
