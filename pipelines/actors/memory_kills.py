"""Says which actors Ray has killed for lack of memory. Serve replaces them and names no cause.

Only Ray's table of workers has them all. Its public view needs the dashboard, which may be off.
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

LOOK_SECONDS = 3
RECENT_SECONDS = 600  # a killed watcher's successor is up by then; a cluster may know older kills
USAGE = re.compile(r"\(IP: (\S+), .*? was (\S+) used / (\S+) limit")


def watch_memory_kills() -> Callable[[], None]:
    """Returns a function that ends the watch, after a last look. Several may watch one Ray."""
    done = threading.Event()

    def watch() -> None:
        if not ray.is_initialized():  # an actor's class can be used without it
            return
        with control_store_channel() as channel:
            last = False
            while not last:
                last = done.wait(LOOK_SECONDS)
                with suppress(grpc.RpcError):  # the loss of Ray itself is told elsewhere
                    _look(WorkerInfoGcsServiceStub(channel))

    def end() -> None:
        done.set()
        thread.join(LOOK_SECONDS)

    (thread := threading.Thread(target=watch, name="memory-kills", daemon=True)).start()
    return end


def _look(table: Any) -> None:
    token = [*authorization().items()]
    reply = table.GetAllWorkerInfo(GetAllWorkerInfoRequest(), timeout=LOOK_SECONDS, metadata=token)
    for worker in reply.worker_table_data:
        recent = worker.end_time_ms / 1000 > time.time() - RECENT_SECONDS
        if worker.exit_type == NODE_OUT_OF_MEMORY and recent and (line := _describe(worker)):
            key = f"killed/{worker.worker_address.worker_id.hex()}"
            if store_value(key, "logged", overwrite=False):  # so only one watcher logs it
                logger.error(line)


def _describe(worker: Any) -> str | None:
    """None for another program's worker. The detail lists all that were killed together."""
    task = re.search(rf"task name=([^,]*), .*?pid={worker.pid},", worker.exit_detail)
    if task and not task[1].startswith("SERVE_"):
        return None
    actor = task[1].removesuffix(".__init__").split(":")[-1] if task else "of unknown name"
    line = f"Ray killed the actor {actor} (pid {worker.pid}) for lack of memory"
    if usage := USAGE.search(worker.exit_detail):
        line += ": the node {} had {} of {} in use".format(*usage.groups())
    return line
