"""Says which actors Ray has killed for lack of memory. Serve replaces them and names no cause.

Only the GCS's table of workers lists every kill. Its public API needs the dashboard, often off.
"""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc
import ray
from ray.core.generated.common_pb2 import NODE_OUT_OF_MEMORY
from ray.core.generated.gcs_service_pb2 import GetAllWorkerInfoRequest
from ray.core.generated.gcs_service_pb2_grpc import WorkerInfoGcsServiceStub

from pipelines.actors.cluster import authorization, control_store_channel, store_value
from pipelines.log import logger

POLL_SECONDS = 3
RECENT_SECONDS = 600  # time to replace a watcher that was killed itself; older kills are not logged
USAGE = re.compile(r"\(IP: (\S+), .*? was (\S+) used / (\S+) limit")


def watch_memory_kills() -> Callable[[], None]:
    """Polls in a thread. Returns a function that polls once more and ends it."""
    done = threading.Event()

    def watch() -> None:
        if not ray.is_initialized():  # an actor's class can be used without it
            return
        with control_store_channel() as channel:
            last = False
            while not last:
                last = done.wait(POLL_SECONDS)
                with suppress(grpc.RpcError):  # the loss of Ray itself is logged elsewhere
                    _log_new_kills(WorkerInfoGcsServiceStub(channel))

    def end() -> None:
        done.set()
        thread.join(POLL_SECONDS)

    (thread := threading.Thread(target=watch, name="memory-kills", daemon=True)).start()
    return end


def _log_new_kills(table: Any) -> None:
    token = [*authorization().items()]
    reply = table.GetAllWorkerInfo(GetAllWorkerInfoRequest(), timeout=POLL_SECONDS, metadata=token)
    for worker in reply.worker_table_data:
        recent = worker.end_time_ms / 1000 > time.time() - RECENT_SECONDS
        if worker.exit_type == NODE_OUT_OF_MEMORY and recent and (line := _describe(worker)):
            key = f"killed/{worker.worker_address.worker_id.hex()}"
            if store_value(key, "logged", overwrite=False):  # of several watchers, one logs it
                logger.error(line)


def _describe(worker: Any) -> str | None:
    """The log line, or None if the worker is not Serve's. `exit_detail` may list several kills."""
    task = re.search(rf"task name=([^,]*), .*?pid={worker.pid},", worker.exit_detail)
    if task and not task[1].startswith("SERVE_"):
        return None
    actor = task[1].removesuffix(".__init__").split(":")[-1] if task else "of unknown name"
    line = f"Ray killed the actor {actor} (pid {worker.pid}) for lack of memory"
    if usage := USAGE.search(worker.exit_detail):
        line += ": the node {} had {} of {} in use".format(*usage.groups())
    return line
