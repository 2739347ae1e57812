"""What Headwatch asks of Ray's own services, for which Ray has no stable interface."""

import os
from pathlib import Path

import grpc
import ray
from ray.experimental import internal_kv
from ray.serve import context

KUBERNETES_TOKEN = "/var/run/secrets/ray.io/serviceaccount/token"


def authorization() -> dict[str, str]:
    """The header for Ray's services, from the places where Ray's docs say that the token is."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return {}
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    paths = os.environ.get("RAY_AUTH_TOKEN_PATH"), KUBERNETES_TOKEN, Path.home() / ".ray/auth_token"
    if not token and (found := next((p for p in paths if p and os.path.isfile(p)), None)):
        token = Path(found).read_text()
    return {"authorization": f"Bearer {token.strip()}"} if token else {}


def control_store_channel() -> grpc.Channel:
    """A channel to the GCS, with TLS if the cluster has it."""
    address = ray.get_runtime_context().gcs_address
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return grpc.insecure_channel(address, options)
    names = ("CA_CERT", "SERVER_KEY", "SERVER_CERT")
    files = (Path(os.environ[f"RAY_TLS_{name}"]).read_bytes() for name in names)
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


def serve_address() -> tuple[str, int] | None:
    """The host and port on which Serve listens in this cluster, or None if it does not run."""
    client = context._get_global_client(raise_if_no_controller_running=False)
    return client and (client.http_config.host, client.http_config.port)


def load_value(key: str) -> bytes | None:
    """Reads from Ray's key-value store, which is the only store that outlives every actor."""
    return internal_kv._internal_kv_get(f"headwatch/{key}")


def store_value(key: str, value: str, overwrite: bool = True) -> bool:
    """Returns whether the key is new."""
    return not internal_kv._internal_kv_put(f"headwatch/{key}", value, overwrite)
