"""Starts the whole system for the command line: the quick checks first, then Ray, then Serve."""

import asyncio
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from pipelines.errors import UserError
from serving import garbage
from serving.console import StartLog, progress, quiet
from serving.embedded.cluster import abandon, embedded_ray
from serving.embedded.environment import haproxy_balance, prepare_environment
from serving.settings.model import Settings

APPLICATION = "headwatch"
CONNECT_SECONDS = 10
INTERRUPTED = 130  # the exit status
ASKS_FOR_LOG = re.compile("--enable[-_]log")  # as for requests, which vLLM logs at INFO


def url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def launch(settings: Settings, scans: bool = False) -> Iterator[Any]:
    """The system answers requests while the block runs, and is gone after it.

    Yields the handle of the replicas. With `scans`, some rule must be able to fire on a document.
    """
    settings.check()
    check_addresses(settings)
    address = settings.ray_address
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        if not any(map(ASKS_FOR_LOG.match, settings.vllm_flags)):
            os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        # Reports are logged as JSON lines, which must arrive whole and unmerged.
        os.environ.update(RAY_DEDUP_LOGS="0", RAY_DISABLE_WORKER_LOG_PREFIX="1")
        if not address:
            prepare_environment(settings.host, folder)

        from pipelines.actors.tracing import export_protocol
        from pipelines.policy.file import load_policy
        from pipelines.recording.writer import check_folder

        policy = load_policy(settings.policy)
        if settings.record and not address:
            check_folder(settings.record)
        export_protocol()
        if not address:
            _check_store(settings)
        with progress(f"Checking {settings.model}"), quiet():  # the replica's vLLM logs it again
            import torch
            from ray import serve

            from pipelines.actors.calls import with_own_loop
            from pipelines.actors.memory_kills import watch_memory_kills
            from serving.app import application
            from serving.engine.config import configure
            from serving.placement import check_machine
            from serving.settings.profiles import check_rules, choose_profile

            profile = choose_profile(settings)
            if not address:  # a cluster's machines and files may differ from these
                check_machine(settings, torch.cuda.device_count())
                check_rules(settings, policy, profile, *configure(settings).watched, scans=scans)

        garbage.resume()
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        log = stack.enter_context(redirect_stderr(StartLog()))
        with progress("Connecting to Ray" if address else "Starting Ray"):
            stack.enter_context(_cluster(settings, folder) if address else embedded_ray(folder))
            # Ray has set a handler of its own. A cluster outlives us, and must be tidied up.
            on_stop(signal.default_int_handler if address else partial(_quit, folder))
            stack.callback(on_stop, signal.SIG_IGN)  # a second Ctrl-C must not cut that short
            stack.callback(watch_memory_kills())
            _start_serve(settings, log)
        with progress("Starting the analyzers and loading the model", lambda: log.bar):
            working_folder = None if address else Path.cwd()
            app = application(settings, policy, profile, working_folder, start_attempts=1)
            try:
                replicas = serve.run(app, name=APPLICATION)
            except RuntimeError as error:
                deployments = serve.status().applications[APPLICATION].deployments.values()
                messages = [str(error), *(deployment.message for deployment in deployments)]
                raise log.failure("\n".join(messages)) from None
        log.succeeded()
        on_stop(_interrupt_once)
        with_own_loop(replicas)
        try:
            yield replicas
        finally:
            on_stop(signal.SIG_IGN)
            _drain(replicas, settings.drain_seconds)
            if not address:
                serve.delete(APPLICATION)  # lets the spans leave


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For Ray's files. From here on, Ctrl-C removes it and ends all that this process started."""
    # Not under TMPDIR, which can be too long for the paths of Ray's sockets.
    with TemporaryDirectory(prefix="headwatch-", dir="/tmp") as name:
        on_stop(partial(_quit, Path(name)))
        os.environ["PYTHONSAFEPATH"] = "1"  # a user's own `serving.py` must not hide ours
        yield Path(name)


@contextmanager
def connected_ray(address: str, folder: Path) -> Iterator[None]:
    import ray

    env = {name: value for name, value in os.environ.items() if name.startswith("VLLM_LOGGING_")}
    env |= haproxy_balance()  # a Serve that we start inherits it
    with chdir(folder):  # Ray puts the working folder on its workers' path
        try:
            ray.init(address, logging_level="ERROR", runtime_env={"env_vars": env})
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise UserError(f"cannot use --ray-address {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _drain(replicas: Any, seconds: float) -> None:
    """Serve would stop the analyzers at once, under the requests that still run."""
    from pipelines.actors.calls import call_all
    from serving.replica import ENDING_SECONDS

    asyncio.run(call_all(replicas, seconds + 3 * ENDING_SECONDS, "drain", seconds))


def on_stop(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _interrupt_once(*_: object) -> NoReturn:
    """`timeout` signals this process and then its group. The second must not prevent the drain."""
    on_stop(lambda *_: None)
    raise KeyboardInterrupt


def _quit(folder: Path, *_: object) -> NoReturn:
    """Stops a start. Libraries that are loading swallow KeyboardInterrupt, or crash on it."""
    on_stop(signal.SIG_IGN)
    abandon(folder, INTERRUPTED)


def _check_store(settings: Settings) -> None:
    from pipelines.store.database import check_store
    from serving.settings.places import store_settings

    if (store := store_settings(settings)) and (warning := check_store(store)):
        print(warning, file=sys.stderr, flush=True)


def check_addresses(settings: Settings) -> None:
    if settings.ray_address:
        return check_cluster(settings.ray_address)
    family = socket.getaddrinfo(settings.host, None, type=socket.SOCK_STREAM)[0][0]
    for flag, port in (("--port", settings.port), ("--metrics-port", settings.metrics_port)):
        try:
            socket.create_server((settings.host, port), family=family).close()
        except OSError as error:
            raise UserError(
                f"cannot listen on {settings.host} port {port}: {os.strerror(error.errno or 0)}; "
                f"choose another {flag} or --host"
            ) from None


def check_cluster(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if match := re.fullmatch(r"(?:ray://)?\[?(.+?)]?:(\d+)", address):
        try:
            socket.create_connection((match[1], int(match[2])), CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"cannot reach --ray-address {address}: {error}; start Ray, or remove the flag"
            ) from None


@contextmanager
def _cluster(settings: Settings, folder: Path) -> Iterator[None]:
    """Leaves the cluster as it was found: with its other applications, or without Serve."""
    import ray
    from ray import serve

    from pipelines.actors.cluster import serve_address

    with connected_ray(str(settings.ray_address), folder):
        if running := serve_address():
            if APPLICATION in serve.status().applications:
                raise UserError(
                    "the cluster already runs Headwatch: stop that one, or use `run --url` with it"
                )
            if running != (settings.host, settings.port):
                host, port = running
                raise UserError(
                    f"Serve already listens on this cluster: give --host {host} --port {port}"
                )
        try:
            yield
        finally:
            if serve_address():
                serve.delete(APPLICATION)
            if not running:
                with redirect_stdout(StringIO()):  # Ray reports the controller's end as a failure
                    serve.shutdown()
                    ray.shutdown()


def _start_serve(settings: Settings, log: StartLog) -> None:
    from ray import serve
    from ray.exceptions import RayError

    try:
        serve.start(
            http_options={"host": settings.host, "port": settings.port},
            logging_config={"log_level": "ERROR", "enable_access_log": False},
        )
    except (RayError, TimeoutError) as error:
        raise log.failure(f"Ray Serve's proxy did not come up: {error}") from None
