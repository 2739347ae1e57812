"""Binds Serve's inner ports to the loopback. It has no setting for where they listen."""

import os
import socket
from typing import Any

LOOPBACK = "127.0.0.1"


def bind_inner_ports_to_loopback() -> None:
    """In a worker of Ray's, before it imports Serve."""
    from ray._common import tls_utils

    add_port, bind, inner = tls_utils.add_port_to_grpc_server, socket.socket.bind, _http_ports()

    def add_local_port(server: Any, address: str) -> int:  # each actor's, for calls by handles
        return add_port(server, address.replace("[::]", LOOPBACK))

    def bind_locally(self: socket.socket, address: Any) -> None:
        is_inner = self.family == socket.AF_INET and address[1] in inner
        bind(self, (LOOPBACK, address[1]) if is_inner else address)

    tls_utils.add_port_to_grpc_server = add_local_port
    socket.socket.bind = bind_locally  # type: ignore[method-assign,assignment]


def _http_ports() -> set[int]:
    """Those behind HAProxy: of its own metrics, of the proxy that backs it up, and of replicas."""
    names = ["HAPROXY_METRICS", "FALLBACK_PROXY_HTTP"]
    names += ["DIRECT_INGRESS_MIN_HTTP", "DIRECT_INGRESS_MAX_HTTP"]
    metrics, proxy, first, last = (int(os.environ.get(f"RAY_SERVE_{n}_PORT", -1)) for n in names)
    return {metrics, proxy, *range(first, last + 1)}
