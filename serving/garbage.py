"""Says when the replica's cycle collector runs, which stops the event loop.

By default it would scan the running requests again and again, though they are freed without it.
Only failures need it, such as a request whose client has left, which Serve keeps in a cycle.
"""

import asyncio
import gc
import time

from serving.api.limits import Limits

OBJECTS = 200_000  # made and not yet freed; a running request has some 450
BODIES_BYTES = 64 * 2**20  # of ended requests, as any of those may be garbage
SECONDS, POLL_SECONDS = 60, 0.5


async def collect_garbage(limits: Limits) -> None:
    """After so many objects, bytes or seconds, whichever comes first."""
    gc.set_threshold(OBJECTS)
    while True:
        due, full = time.monotonic() + SECONDS, limits.ended_bytes + BODIES_BYTES
        while time.monotonic() < due and limits.ended_bytes < full:
            await asyncio.sleep(POLL_SECONDS)
        gc.collect()
