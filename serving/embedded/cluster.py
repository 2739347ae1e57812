"""A Ray of our own that contacts nothing outside the machine and leaves nothing behind."""

import ctypes
import os
import random
import secrets
import shutil
import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from pipelines.errors import UserError
from serving.embedded.ports import bind_inner_ports_to_loopback
from serving.embedded.signals import extend_shelter, sheltering
from serving.engine.cpu import NO_GPU

PR_SET_CHILD_SUBREAPER = 36
REPLICA_PORTS = 100
DAEMONS = ("gcs_server", "raylet")  # Ray starts neither again
FAST_PATH_HOSTS = ("127.0.0.1", "localhost", "0.0.0.0")  # HAProxy reaches replicas at 127.0.0.1
HAPROXY_FILES = {  # short, as Serve adds a node id and a socket's path may have 97 characters
    "CONFIG_FILE_LOC": "config",
    "SERVER_STATE_FILE": "state",
    "SOCKET_PATH": "admin",
    "EXPORTER_SOCKET_PATH": "exporter",
    "METRICS_SOCKET_PATH": "metrics",
}
# Ray's housekeeping is paced for a cluster, and here it takes its time from the model.
QUIET_RAY = {
    "RAY_enable_worker_prestart": "0",  # one a core, and none has our runtime environment
    "RAY_prestart_worker_first_driver": "0",
    "RAY_task_events_report_interval_ms": "0",  # these three feed the dashboard, which is off
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
}
_RESERVED: list[socket.socket] = []
_LEAVING = threading.RLock()  # the first thread to abandon the process gives the cause


def reserve_port(port: int = 0) -> int:
    """Until this process ends, the kernel deals it to no socket that asks for any port.

    Ray opens dozens of those as it starts. A server can still listen on it, with SO_REUSEADDR.
    """
    _RESERVED.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", port))
    return holder.getsockname()[1]


def free_ports(count: int) -> list[int]:
    return [reserve_port() for _ in range(count)]


def keep_vllm_local() -> None:
    """It posts usage statistics, and finds its own address through a public one."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")  # where its ranks listen


def prepare_environment(host: str | None, folder: Path) -> None:
    """Call this before Ray or vLLM is imported: they read these variables once."""
    keep_vllm_local()
    os.environ.update(
        # Ray does the same.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Without a token of its own, Ray would write one into the home folder.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH="serving.api.headers.middlewares",
        PYTHONUTF8="1",  # Serve cannot write HAProxy's configuration in an ASCII locale
    )
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Serve's own, at start
    # At Ray's default of 15, any other program on the machine would starve the model.
    os.environ.setdefault("RAY_worker_niceness", "0")
    # Serve kills a proxy that takes three times this to start, as it can on a busy machine.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "30")
    # A stalled replica would keep its successor from the GPU for as long as a drain may take.
    os.environ.setdefault("RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS", "1")
    for name, default in QUIET_RAY.items():
        os.environ.setdefault(name, default)
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        os.environ["CUDA_VISIBLE_DEVICES"] = NO_GPU
    if host not in FAST_PATH_HOSTS:
        return
    stats_port, metrics_port, proxy_port = free_ports(3)
    replica_port = random.randrange(10_000, 30_000)  # below the ephemeral ports
    fast_path = {
        # Serve's default proxy costs a quarter of the throughput.
        "ENABLE_HA_PROXY": 1,
        "RUN_USER_CODE_IN_SEPARATE_THREAD": 0,
        "RUN_ROUTER_IN_SEPARATE_LOOP": 0,
        "FREEZE_GC_ON_STARTUP": 1,
        "DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": 0,
        "HAPROXY_HARD_STOP_AFTER_S": 600,  # streams that outlast it end when replicas come or go
        # These files and ports are fixed by default, and two servers would share them.
        "HAPROXY_STATS_PORT": stats_port,
        "HAPROXY_METRICS_PORT": metrics_port,
        "FALLBACK_PROXY_HTTP_PORT": proxy_port,
        "DIRECT_INGRESS_MIN_HTTP_PORT": replica_port,
        "DIRECT_INGRESS_MAX_HTTP_PORT": replica_port + REPLICA_PORTS,
        "HAPROXY_SERVER_STATE_BASE": folder,
        **{f"HAPROXY_{name}": folder / file for name, file in HAPROXY_FILES.items()},
    }
    for name, value in fast_path.items():
        os.environ.setdefault(f"RAY_SERVE_{name}", str(value))


@contextmanager
def embedded_ray(folder: Path) -> Iterator[None]:
    import ray

    # Orphans become this process's children, so that they can be found and ended.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Ray asks three clouds' metadata services where it runs, unless its home has this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    home = str(Path.home())
    os.environ.setdefault("PYTHONUSERBASE", f"{home}/.local")
    try:
        os.environ["HOME"] = str(folder)
        # Ray puts the working folder on its workers' path, where it could hide our packages.
        with chdir(folder), sheltering():
            _start_ray(folder, home)
        os.environ["HOME"] = home
        with _ending_with_ray(folder):
            yield
    finally:
        os.environ["HOME"] = home
        # Ray would wait a second for each to heed its SIGTERM. It needs only the daemons to end.
        _kill(child for child in psutil.Process().children() if child.name() not in DAEMONS)
        ray.shutdown()
        end_descendants()


@contextmanager
def _ending_with_ray(folder: Path) -> Iterator[None]:
    """A minute after its daemons die, Ray would abort this process and leave the engine running."""
    daemons = [child for child in psutil.Process().children() if child.name() in DAEMONS]
    done = threading.Event()

    def check() -> None:
        with suppress(psutil.NoSuchProcess):
            if all(daemon.status() != psutil.STATUS_ZOMBIE for daemon in daemons):
                return
        with _LEAVING:  # an interrupt may be what ended them
            try:
                print("Ray's own processes were ended, so Headwatch stops.", file=sys.__stderr__)
            finally:
                abandon(folder, 1)

    def watch() -> None:
        while not done.wait(1):
            check()

    (watcher := threading.Thread(target=watch, name="ray-watch", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        check()


def _start_ray(folder: Path, home: str) -> None:
    import ray

    try:
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level="ERROR",
            # Ray would count "-1" as a GPU's name.
            num_gpus=0 if os.environ.get("CUDA_VISIBLE_DEVICES") == NO_GPU else None,
            runtime_env={
                # What a killed worker leaves behind goes with the folder.
                "env_vars": {"HOME": home, "TMPDIR": str(folder)},
                "worker_process_setup_hook": f"{__name__}.{prepare_worker.__name__}",
            },
            _temp_dir=str(folder),
        )
    except Exception as error:  # as Ray raises it, when a busy machine makes it miss a deadline
        raise UserError(f"Ray did not start; try again when less is running ({error})") from None


def prepare_worker() -> None:
    """Ray calls this in each worker as it starts."""
    bind_inner_ports_to_loopback()
    extend_shelter()


def abandon(folder: Path, status: int) -> NoReturn:
    """Exit without Ray's help, and leave no process and no file."""
    with _LEAVING:
        end_descendants()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(status)


def end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        _kill(descendants)
        psutil.wait_procs(descendants, timeout=1)


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
