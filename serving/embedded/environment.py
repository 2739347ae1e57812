"""The variables that keep Ray and vLLM on this machine, and that select Serve's fast path."""

import os
import random
import secrets
from pathlib import Path

from serving.embedded.ports import free_ports
from serving.engine.cpu import NO_GPU

REPLICA_PORTS = 100
FAST_PATH_HOSTS = ("127.0.0.1", "localhost", "0.0.0.0")  # HAProxy reaches replicas at 127.0.0.1
HAPROXY_FILES = {  # short, as Serve adds a node id and a socket's path may have 97 characters
    "CONFIG_FILE_LOC": "config",
    "SERVER_STATE_FILE": "state",
    "SOCKET_PATH": "admin",
    "EXPORTER_SOCKET_PATH": "exporter",
    "METRICS_SOCKET_PATH": "metrics",
}
BALANCE_VARIABLE = "RAY_SERVE_HAPROXY_BALANCE_ALGORITHM"
# Equal `X-Session-Id` headers reach one replica, and requests without one take turns. `word` makes
# an empty header count as none. The second line keeps most sessions in place when a replica is
# added, and lets a retry avoid a replica that has died.
BY_SESSION = "hash req.fhdr(x-session-id),word(1,\\r)\nhash-type consistent"
# After splicing a body's last bytes, HAProxy 2.8 does not notice that the client leaves.
NO_SPLICING = "no option splice-request"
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


def haproxy_balance() -> dict[str, str]:
    """Serve pastes this into HAProxy's defaults, and has no other variable for further lines."""
    return {BALANCE_VARIABLE: f"{os.environ.get(BALANCE_VARIABLE, BY_SESSION)}\n{NO_SPLICING}"}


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
    os.environ.update(haproxy_balance())
