"""Pauses Python's cycle collector while a process imports its libraries.

Scanning their objects again and again would add almost half to the time of the imports. Afterwards
the collector runs at its defaults, as it does in stock vLLM.
"""

import gc
import sys
import threading
import time

QUIET_SECONDS = 3  # without a new module, after which the imports count as done
_PAUSED = threading.Event()


def pause_while_importing() -> None:
    def wait() -> None:
        count = 0
        while count != (count := len(sys.modules)):
            time.sleep(QUIET_SECONDS)
        if _PAUSED.is_set():
            resume()

    _PAUSED.set()
    gc.disable()
    threading.Thread(target=wait, name="imports", daemon=True).start()


def resume() -> None:
    """The objects that exist by now are left out of every later collection."""
    _PAUSED.clear()
    gc.freeze()
    gc.enable()
