"""One server as a machine's service: what it prints, where it listens, and how it is stopped."""

import os
import re
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address

import grpc
import psutil
import pytest

from tests.serving.harness import frozen, save_tiny_model, serving, wait_until

KEY, TOKEN = secrets.token_hex(), secrets.token_hex(32)
SCREEN = 24, 80
METHODS = "/ray.serve.ASGIService/HandleRequest", "/ray.rpc.CoreWorkerService/NumPendingTasks"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("tiny"), tags={3: "<user>"})
    flags = ["--dtype=float32", "--host=0.0.0.0", f"--operator-key={KEY}", f"--api-key={KEY}a"]
    flags += ["--shadow-bytes=64MiB", "--drain-seconds=150"]  # for a slow machine
    folder = tmp_path_factory.mktemp("service")
    with serving(model, flags, folder, {"RAY_AUTH_TOKEN": TOKEN}) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def family(server):
    return [server.process, *server.process.children(recursive=True)]


def listening(process):
    with suppress(psutil.NoSuchProcess):
        return [each.laddr for each in process.net_connections("tcp") if each.status == "LISTEN"]
    return []


def test_the_start_fits_a_screen_and_has_its_one_real_warning(server):
    lines = [line for line in server.log.read_text().splitlines() if "s so far" not in line]
    rows, columns = SCREEN
    assert sum(len(line) // columns + 1 for line in lines) <= rows, lines
    (warning,) = [line for line in lines if "WARNING" in line]
    assert "The KV cache gets" in warning


def test_only_the_api_and_the_metrics_listen_beyond_the_loopback(server):
    addresses = [address for process in family(server) for address in listening(process)]
    beyond = {
        port for ip, port in addresses if not ip_address(ip.removeprefix("::ffff:")).is_loopback
    }
    assert beyond == {server.port, server.metrics_port}


@pytest.mark.parametrize("deployment", ["Replica", "Analyzer", "Policy"])
def test_an_actor_takes_no_call_without_rays_token(server, deployment):
    def status(port, method, token):
        metadata = [("authorization", f"Bearer {token}")] if token else []
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.unary_unary(method).future(b"", timeout=60, metadata=metadata)
            return call.code().name

    (actor,) = server.actors(deployment)
    ports = [port for ip, port in listening(actor) if ":" in ip]  # gRPC's sockets are IPv6 ones
    calls = [(port, method) for port in ports for method in METHODS]
    for token in (None, "another"):
        answers = sorted(status(*call, token) for call in calls)
        assert answers == ["UNAUTHENTICATED"] * 2 + ["UNIMPLEMENTED"] * 2  # a port a method
    assert "OK" in {status(port, METHODS[1], TOKEN) for port in ports}


def test_signals_to_every_process_let_running_requests_end_checked(server):
    """SIGTERM as from systemd, which is more than `timeout` sends, and Ctrl-C on top of it."""
    processes = family(server)
    assert {"raylet", "haproxy", "VLLM::EngineCore"} <= {process.name() for process in processes}
    group = [process for process in processes if os.getpgid(process.pid) == os.getpgrp()]
    with ThreadPoolExecutor() as threads:
        running = threads.submit(server.complete, [10], 400, ignore_eos=True)
        wait_until(lambda: server.metric("headwatch_live_sequences"))
        with frozen(server.process):  # so that it finds both at once
            for number, receivers in ((signal.SIGTERM, processes), (signal.SIGINT, group)):
                for process in receivers:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
        assert not running.done()
        status = server.process.wait(180)
    (choice,) = running.result()["choices"]
    assert (status, len(choice["token_ids"]), choice["monitor"]["status"]) == (0, 400, "checked")
    assert not [process for process in processes if process.is_running()]
    assert not re.search("ERROR|Traceback", server.log.read_text())
