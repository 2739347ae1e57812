from contextlib import suppress

import httpx
import pytest

from serving.embedded.ports import reserve_port
from tests.support.collector import Collector
from tests.support.harness import START_SECONDS, save_tiny_model, serving, wait_until
from tests.support.load import prompt
from tests.support.oracle import Oracle
from tests.support.turns import EVIDENCE, save_random_profile

THINK, END, LAYERS, INTERVAL = 500, 501, (1, 2, 3), 8
FLAGS = ["--dtype=float32", f"--interval={INTERVAL}", "--kv-cache-memory-bytes=100000000"]
FLAGS += [
    "--policy=policy.yaml",
    "--profile=.",
    "--enable-prompt-tokens-details",
    "--block-size=16",
]
WATCHED = {"interval": INTERVAL, "layers": LAYERS}
ROW_BYTES = 3 * 6 * 64 * 4
# The limits of the single server.
QUEUE_ROWS, CACHE_TOKENS, ANALYZER_BYTES, MAX_SEQUENCES = 64, 1040, 16 * 2**20, 16
PAIR_FLAGS = [
    *("--replicas=2", "--analyzers=2", "--policy-actors=2"),
    *("--return-attention-tokens", "--allow-attention-bias", "--reasoning-parser=deepseek_r1"),
    *("--attention-fingerprint-max-steps=0", "--num-gpu-blocks-override=384"),
    "--max-num-batched-tokens=128",  # so that a long prompt takes many steps
]


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    tags = {THINK: "<think>", END: "</think>"}
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), tags=tags)


@pytest.fixture(scope="package")
def oracle(model):
    return Oracle(model)


@pytest.fixture(scope="package")
def collector():
    return Collector()  # down, until a test starts it


@pytest.fixture(scope="package")
def store(postgres):
    """Both servers keep their reports in it."""
    return postgres.new_database()


@pytest.fixture(scope="package")
def pair(model, tmp_path_factory, collector, store):
    """It starts and stops without a sidecar, and each test that needs one starts its own."""
    folder, port = tmp_path_factory.mktemp("pair"), two_ports()
    flags = [*FLAGS, *PAIR_FLAGS, f"--attention-sidecar-url=tcp://127.0.0.1:{port}"]
    flags += [f"--store={store}"]
    (folder / "policy.yaml").write_text(EVIDENCE)
    save_random_profile(model, folder, LAYERS, range(4), 2)
    with serving(model, flags, folder, collector.environment("grpc")) as server:
        server.sidecar_port = port
        yield server


@pytest.fixture(scope="package")
def single(model, tmp_path_factory, store):
    """Behind the proxy that Serve has by default."""
    folder = save_random_profile(model, tmp_path_factory.mktemp("single"), LAYERS, range(4), 2)
    (folder / "policy.yaml").write_text(f"{EVIDENCE}timeout_seconds: 60")
    flags = [
        *FLAGS,
        f"--queue-bytes={QUEUE_ROWS * ROW_BYTES}",
        f"--analyzer-bytes={ANALYZER_BYTES}",
    ]
    flags += [f"--num-gpu-blocks-override={CACHE_TOKENS // 16}", f"--max-sequences={MAX_SEQUENCES}"]
    flags += ["--max-model-len=1024", "--drain-seconds=150"]  # for a slow machine
    env = {"RAY_SERVE_ENABLE_HA_PROXY": "0", "HEADWATCH_STORE": store}
    with serving(model, flags, folder, env) as server:
        yield server


def two_ports():
    while True:
        with suppress(OSError):
            return reserve_port(reserve_port() + 1) - 1


def outcome(choice):
    return choice["monitor"]["status"], choice["monitor"]["reason"]


def wait_until_whole(pair):
    def whole():
        with suppress(httpx.TransportError):
            analyzers = [sample.value for sample in pair.samples("headwatch_analyzers")]
            listed = (pair.http.get("/monitor/requests?limit=1").json() for _ in range(6))
            return analyzers == [2, 2] and all(
                each.keys() == {"reports", "next"} for each in listed
            )

    wait_until(whole, START_SECONDS)
    pair.wait_until_idle()
    for _ in range(4):
        assert outcome(pair.complete(prompt(5), 3)["choices"][0]) == ("checked", None)
