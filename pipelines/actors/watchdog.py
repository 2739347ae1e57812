"""Has the kernel end an actor whose event loop stands still, so that its GPU and ports are freed.

Serve would replace it in the end, but Ray leaves a process alive that it cannot connect to.
"""

import asyncio
import ctypes
import os
import signal
import struct
import time

STALL_SECONDS = 30
SIGEV_SIGNAL, SIGEVENT_BYTES = 0, 64


async def die_if_stalled(seconds: int = STALL_SECONDS) -> None:
    """Each second, restarts a kernel timer that sends SIGKILL. That ends even a stopped process."""
    library, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    event = struct.pack("Pii", 0, signal.SIGKILL, SIGEV_SIGNAL).ljust(SIGEVENT_BYTES, b"\0")
    if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        while True:
            library.timer_settime(timer, 0, struct.pack("4l", 0, 0, seconds, 0), None)
            await asyncio.sleep(1)
    finally:
        library.timer_delete(timer)
