"""The one settings model behind the flags, the environment and the application's arguments."""

import os
import re
import socket
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, Field, SecretStr

from pipelines.errors import UserError
from pipelines.store.address import parse_url

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOP_K = 1024
KEYS = ("api_key", "operator_key")  # the settings that take several keys
SECRETS = (*KEYS, "scrape_token", "store")  # an error message never shows their values


def _selection(*words: str) -> BeforeValidator:
    """Accepts one of `words`, or numbers as `3,7`, `3 7`, `[3, 7]` or a list."""

    def parse(value: Any) -> Any:
        text = str(value).strip().lower()
        if text in words:
            return text
        parts = re.findall(r"[^\s,;\[\]()]+", text)
        if not parts or not all(re.fullmatch(r"-?\d+", part) for part in parts):
            raise ValueError(f"use {', '.join(words)} or numbers such as 3,7")
        return tuple(map(int, parts))

    return BeforeValidator(parse)


def _key(value: Any) -> Any:
    if isinstance(value, SecretStr):
        return value
    if not re.fullmatch(r"[!-~]+", text := str(value).strip()):
        raise ValueError("use one word of ASCII letters, digits and signs")
    return text


def _as_list(value: Any) -> Any:
    """Accepts a list, or one text with spaces between its items."""
    return value if isinstance(value, list | tuple) else str(value).split() or [value]


def _sidecar_url(value: Any) -> Any:
    if not (text := str(value or "").strip()):
        return None
    match = re.fullmatch(r"ipc://.{1,107}|tcp://(?:\[[\w:.%]+]|\w[\w.-]*):(\d+)", text, re.ASCII)
    if not match or not 0 < int(match[1] or 1) < 65535:
        raise ValueError("use tcp://HOST:PORT or ipc://PATH")
    return text


def _store_url(value: Any) -> Any:
    return value if isinstance(value, SecretStr) else parse_url(str(value))


def _local_folder(value: Any) -> Any:
    if "://" in (text := str(value)) or not text.strip():
        raise ValueError("give a folder on this machine, such as a mounted volume")
    return os.path.expanduser(text)


Layers = Annotated[str | tuple[int, ...], _selection("auto", "all", "mid", "mid_full", "last")]
HeadNumbers = Annotated[str | tuple[int, ...], _selection("all")]
Method = Annotated[
    Literal["gram", "randomized", "lanczos"], BeforeValidator(lambda v: str(v).strip().lower())
]
Key = Annotated[SecretStr, BeforeValidator(_key)]
Keys = Annotated[tuple[Key, ...], BeforeValidator(_as_list)]
SidecarUrl = Annotated[str | None, BeforeValidator(_sidecar_url)]
StoreUrl = Annotated[SecretStr, BeforeValidator(_store_url)]
LocalFolder = Annotated[Path, BeforeValidator(_local_folder)]
Port = Annotated[int, Field(ge=1, le=65535)]
Size = Annotated[ByteSize, Field(gt=0)]


class Settings(BaseModel, frozen=True, validate_default=True):
    model: str = Field(DEFAULT_MODEL, min_length=1, description="a Hugging Face name or a folder")
    host: str = Field("127.0.0.1", min_length=1, description="address of the API and the metrics")
    port: Port = Field(8000, description="port of the API")
    metrics_port: Port = Field(8080, description="port of the Prometheus metrics")
    api_key: Keys = Field((), description="the keys that open the API")
    operator_key: Keys = Field((), description="the keys that open the reports too")
    scrape_token: Key | None = Field(
        None, description="opens the detectors' histograms, on a server that has keys"
    )
    no_auth: bool = Field(False, description="without a key, allow a --host that others can reach")
    layers: Layers = Field("auto", description="layers to watch: auto, all, mid, last or 3,7,11")
    heads: HeadNumbers = Field("all", description="query heads to watch: all or 0,4")
    interval: int = Field(32, ge=1, description="steps between two analyses")
    rank: int = Field(4, ge=1, le=256, description="singular values a head")
    svd_method: Method = Field("gram", description="gram, randomized or lanczos")
    policy: Path | None = Field(
        None, description="a policy file; by default injections and loops are flagged"
    )
    profile: Path | None = Field(
        None, description="a folder from `headwatch calibrate`; by default the model's shipped one"
    )
    replicas: int = Field(1, ge=1, description="copies of the model")
    tensor_parallel_size: int = Field(1, ge=1, description="GPUs that each copy is split over")
    analyzers: int = Field(1, ge=1, description="size of the analyzer pool")
    policy_actors: int = Field(1, ge=1, le=64, description="processes that judge the findings")
    max_replicas: int | None = Field(None, ge=1, description="add replicas under load, up to this")
    max_analyzers: int | None = Field(
        None, ge=1, description="add analyzers under load, up to this"
    )
    replica_gpus: float | None = Field(
        None, ge=0, le=1, description="GPUs a replica, on a cluster whose GPUs may be yet to come"
    )
    analyzer_gpus: float | None = Field(
        None, ge=0, le=1, description="GPUs an analyzer, 0 for the CPU; by default all share 0.1"
    )
    ray_address: str | None = Field(None, description="a Ray cluster to use, not an embedded one")
    node_groups: bool = Field(
        False, description="use the nodes with the resources headwatch_replica and _analyzer"
    )
    max_sequences: int = Field(2048, ge=1, description="sequences at once in a replica; then 429")
    drain_seconds: float = Field(
        20, ge=0, allow_inf_nan=False, description="how long a stopping replica lets requests run"
    )
    queue_bytes: Size = Field(
        ByteSize(2 << 30), description="spare memory for rows that wait for an analyzer"
    )
    shadow_bytes: Size | None = Field(
        None, description="host memory for a replica's shadow cache; by default all share a third"
    )
    analyzer_bytes: Size | None = Field(
        None, description="histories that an analyzer may keep; by default what its device fits"
    )
    report_bytes: Size = Field(ByteSize(256 << 20), description="memory for recent reports")
    store: StoreUrl | None = Field(
        None,
        description="sqlite:///PATH, postgresql://... or none; by default a file of the user's",
    )
    store_days: float = Field(
        30, gt=0, allow_inf_nan=False, description="how long reports are kept"
    )
    store_bytes: Size = Field(ByteSize(10 << 30), description="the size of the store")
    keep_text: bool = Field(False, description="reports hold the text of their tokens")
    record: LocalFolder | None = Field(None, description="a folder to write rows and reports to")
    record_bytes: Size = Field(ByteSize(10 << 30), description="the cap on that folder")
    record_sample: float = Field(1, gt=0, le=1, description="the share of requests to record")
    record_flagged: bool = Field(False, description="keep only what is flagged or blocked")
    return_attention_tokens: bool = Field(
        False, description="let requests ask for attention tokens"
    )
    attention_tokens_top_k: int = Field(
        10, ge=1, le=MAX_TOP_K, description="keys in an entry, unless the request says"
    )
    attention_tokens_max: int = Field(4096, ge=0, description="entries a choice; 0 for no limit")
    attention_tokens_stride: int = Field(1, ge=1, description="record every so many steps")
    attention_tokens_window: int = Field(
        0, ge=0, description="search only the last so many keys; 0 for all"
    )
    attention_fingerprint_mode: bool = Field(
        False, description="entries are fingerprints, unless the request says"
    )
    attention_fingerprint_max_steps: int = Field(
        256, ge=0, description="the last step with a fingerprint; 0 for no limit"
    )
    attention_sidecar_url: SidecarUrl = Field(
        None, description="where a sidecar takes fingerprints, such as tcp://127.0.0.1:9001"
    )
    allow_attention_bias: bool = Field(False, description="let requests and the sidecar add biases")
    vllm_flags: tuple[str, ...] = ()

    @property
    def offers_attention_tokens(self) -> bool:
        implied = self.attention_fingerprint_mode or self.attention_sidecar_url
        return bool(self.return_attention_tokens or implied)

    @property
    def feedback_url(self) -> str | None:
        """Where a TCP sidecar's feedback is read: the port after that for fingerprints."""
        start, _, port = (self.attention_sidecar_url or "").rpartition(":")
        return f"{start}:{int(port) + 1}" if start.startswith("tcp://") else None

    @property
    def scrape_tokens(self) -> tuple[SecretStr, ...] | None:
        """The tokens that open the detectors' histograms on the metrics port. None if all may."""
        tokens = (*self.operator_key, *filter(None, [self.scrape_token]))
        return tokens if tokens or self.api_key else None

    @property
    def watches_default(self) -> bool:
        fields = type(self).model_fields
        return all(getattr(self, name) == fields[name].default for name in ("layers", "heads"))

    def check(self) -> None:
        """Refuse settings that do not go together."""
        for name in ("replicas", "analyzers"):
            least, most = getattr(self, name), getattr(self, f"max_{name}")
            if most and most < least:
                raise UserError(f"--max-{name} {most} is less than --{name} {least}: raise it")
        for name in sorted(self.model_fields_set):
            if name.startswith("record_") and not self.record:
                raise UserError(f"--{name.replace('_', '-')} needs a folder: add --record DIR")
        if self.port == self.metrics_port:
            raise UserError(f"--port and --metrics-port are both {self.port}: change one")
        try:
            address = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)[0][-1][0]
        except (OSError, UnicodeError):
            raise UserError(f"--host {self.host} is not an address or a known name") from None
        allowed = self.api_key or self.operator_key or self.no_auth
        if not allowed and not ip_address(address).is_loopback:
            raise UserError(
                f"--host {self.host} opens the model and its reports to other machines, with no "
                "key: add --api-key, or --no-auth if that is what you want"
            )


NAMES = tuple(name for name in Settings.model_fields if name != "vllm_flags")
