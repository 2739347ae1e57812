"""Finds free ports, and keeps Serve's inner ones on the loopback, for which it has no setting."""

import os
import socket
from typing import Any

LOOPBACK = "127.0.0.1"
_RESERVED: list[socket.socket] = []


def reserve_port(port: int = 0) -> int:
    """Until this process ends, the kernel deals it to no socket that asks for any port.

    Ray opens dozens of those as it starts. A server can still listen on it, with SO_REUSEADDR.
    """
    _RESERVED.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, port))
    return holder.getsockname()[1]


def free_ports(count: int) -> list[int]:
    return [reserve_port() for _ in range(count)]


def bind_inner_ports_to_loopback() -> None:
    """Call this in a worker of Ray's, before Serve opens any port."""
    import grpc.aio

    new_server, bind, inner = grpc.aio.server, socket.socket.bind, _http_ports()

    def new_local_server(*args: Any, **options: Any) -> Any:  # each actor has one, for its handles
        server = new_server(*args, **options)
        plain, secure = server.add_insecure_port, server.add_secure_port
        server.add_insecure_port = lambda address: plain(address.replace("[::]", LOOPBACK))
        server.add_secure_port = lambda address, tls: secure(address.replace("[::]", LOOPBACK), tls)
        return server

    def bind_locally(self: socket.socket, address: Any) -> None:
        is_inner = self.family == socket.AF_INET and address[1] in inner
        bind(self, (LOOPBACK, address[1]) if is_inner else address)

    grpc.aio.server = new_local_server
    socket.socket.bind = bind_locally  # type: ignore[method-assign,assignment]


def _http_ports() -> set[int]:
    """Those behind HAProxy: of its own metrics, of the proxy that backs it up, and of replicas."""
    names = ["HAPROXY_METRICS", "FALLBACK_PROXY_HTTP"]
    names += ["DIRECT_INGRESS_MIN_HTTP", "DIRECT_INGRESS_MAX_HTTP"]
    metrics, proxy, first, last = (int(os.environ.get(f"RAY_SERVE_{n}_PORT", -1)) for n in names)
    return {metrics, proxy, *range(first, last + 1)}
