"""Starting and stopping, as a user does it: embedded, interrupted, and on a Ray of their own."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from serving.embedded.ports import free_ports
from tests.support.harness import (
    ASCII,
    HEADWATCH,
    START_SECONDS,
    WINDOW,
    save_tiny_model,
    sliding_config,
    wait_until,
)
from tests.support.oracle import Oracle, exact_singular_values

ROOT = Path(__file__).parents[2]
SVD_LINE = re.compile(
    r"\[SVD] model\.layers\.(\d+)\.self_attn head=(\d+) step=(\d+) L=(\d+) "
    r"top-2 singular values: \[(\d+\.\d\d), (\d+\.\d\d)]"
)
# vLLM imports this into its worker. Layer 2 then goes round vLLM's attention backend.
BYPASS = """
from vllm.model_executor.layers.attention import Attention

def forward(self, query, *args, attend=Attention.forward, **options):
    return query if "2" in self.layer_name.split(".") else attend(self, query, *args, **options)

Attention.forward = forward

class Extension:
    pass
"""
CLUSTER = """
import json, os, pathlib, sys, tempfile
from serving.embedded.cluster import embedded_ray
from serving.embedded.environment import prepare_environment

with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    prepare_environment("", pathlib.Path(folder))
    with embedded_ray(pathlib.Path(folder)):
        import ray

        pathlib.Path("ray.json").write_text(
            json.dumps({**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address})
        )
        print("ready", flush=True)
        sys.stdin.read()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(tmp_path):
    """A working folder with a user's own modules."""
    for name in ("serving", "pipelines", "analyzers"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    return tmp_path


@contextmanager
def started(command, folder, env):
    """In a session of its own, as under a terminal. It must leave no process."""
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        options = {"cwd": folder, "env": os.environ | env, "start_new_session": True}
        process = psutil.Popen(command, stdout=out, stderr=err, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(90)
        print((folder / "err").read_text())
    for pid in psutil.pids():
        with suppress(ProcessLookupError):
            assert os.getsid(pid) != process.pid, psutil.Process(pid)


def run(arguments, folder, env):
    with started([HEADWATCH, "run", *arguments], folder, env) as process:
        status = process.wait(START_SECONDS)
    return status, (folder / "out").read_text(), (folder / "err").read_text()


def test_run_watches_a_sliding_window_model_through_its_full_attention_layers(folder):
    model = save_tiny_model(folder / "sliding", config=sliding_config())
    prompt = list(range(10, 10 + 3 * WINDOW))
    arguments = ["sliding", "--prompt", " ".join(f"w{n}" for n in prompt), "--max-tokens=20"]
    arguments += ["--dtype=float32", "--heads=0,3", "--interval=8", "--rank=2"]
    status, out, err = run(arguments, folder, {**ASCII, "CUDA_VISIBLE_DEVICES": ""})
    assert status == 0
    assert all(line.startswith(("Checking", "Starting")) for line in err.splitlines())

    oracle, lines = Oracle(model), out.splitlines()
    output = oracle.greedy(prompt, 20)
    assert lines[0].split() == [f"w{n}" for n in output]
    found = [SVD_LINE.fullmatch(line).groups() for line in lines if line.startswith("[SVD]")]
    places = [
        (n, h, s, len(prompt) + s - 1) for s in (1, 8, 16, 20) for n in (1, 3) for h in (0, 3)
    ]
    assert [tuple(map(int, line[:4])) for line in found] == places
    layers = oracle.qk(prompt + output, (1, 3))
    for (layer, head, _, length), line in zip(places, found, strict=True):
        q, k, _ = layers[layer]
        expected = exact_singular_values(q[head, :length], k[head // 2, :length], 2)
        assert list(map(float, line[4:])) == pytest.approx(expected, rel=1e-3)
    assert lines[lines.index("sigma1/sigma2 by step") + 1].split()[2:6] == ["1", "8", "16", "20"]
    assert lines[-1] == "Verdict: allow (checked)"


@pytest.mark.parametrize(
    ("sign", "number"), [("Checking", signal.SIGTERM), ("ServeReplica", signal.SIGINT)]
)
def test_an_interrupted_start_leaves_nothing(model, folder, sign, number):
    def reached():
        assert process.poll() is None
        with suppress(psutil.NoSuchProcess):
            titles = ["".join(child.cmdline()) for child in process.children(recursive=True)]
            return sign in "".join([*titles, (folder / "err").read_text()])

    with started([HEADWATCH, "run", model, "--prompt=w10"], folder, {}) as process:
        wait_until(reached, START_SECONDS)
        descendants = process.children(recursive=True)
        ray_folders = {Path(child.cwd()) for child in descendants if child.name() == "raylet"}
        assert bool(ray_folders) == (sign != "Checking")
        # Ctrl-C goes to the whole group, and `kill` to the one process.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert process.wait(90) == 130
    assert not [child for child in descendants if child.is_running()]
    assert not [path for path in ray_folders if path.exists()]
    assert "Traceback" not in (folder / "err").read_text()


def test_an_actor_that_ray_kills_for_memory_is_named_once(model, folder):
    def kills():
        assert process.poll() is None
        line = r"Ray killed the actor ServeController \(pid (\d+)\) for lack of memory: the node"
        return re.findall(line, (folder / "err").read_text())

    env = {"RAY_memory_usage_threshold": "0.001"}
    with started([HEADWATCH, "run", model, "--prompt=w10"], folder, env) as process:
        first = wait_until(kills, 180)
        later = wait_until(lambda: len(pids := kills()) > len(first) + 1 and pids)
    assert len(set(later)) == len(later)


# A Serve application with what a replica has under it: HAProxy, and a process as vLLM starts one.
WITH_AN_ENGINE = """
import multiprocessing, time
from serving.embedded.cluster import embedded_ray
from serving.embedded.environment import prepare_environment
from serving.embedded.ports import free_ports
from serving.cli.launch import scratch_folder

def start_engine():
    ours, its = multiprocessing.Pipe()
    work = "pipe.send('running'); import time; time.sleep(600)", {"pipe": its}
    (engine := multiprocessing.get_context("spawn").Process(target=exec, args=work)).start()
    ours.recv()
    return engine

with scratch_folder() as folder:
    prepare_environment("127.0.0.1", folder)
    with embedded_ray(folder):
        from ray import serve

        @serve.deployment(ray_actor_options={"num_cpus": 0}, max_constructor_retry_count=1)
        class Replica:
            def __init__(self):
                stopped, self.engine = start_engine(), start_engine()
                stopped.terminate()
                stopped.join(60)
                assert stopped.exitcode == -15

        serve.start(http_options={"host": "127.0.0.1", "port": free_ports(1)[0]})
        serve.run(Replica.bind())
        print("ready", flush=True)
        time.sleep(600)
"""


def test_a_killed_command_leaves_no_engine_and_no_proxy(folder):
    def alive(processes):
        with suppress(psutil.NoSuchProcess):
            return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]

    with started([sys.executable, "-Pc", WITH_AN_ENGINE], folder, {}) as process:
        wait_until(lambda: process.poll() or "ready" in (folder / "out").read_text(), START_SECONDS)
        descendants = process.children(recursive=True)
        names = {child.name(): child for child in descendants}
        assert "haproxy" in names
        ray_folder = names["raylet"].cwd()
        agents = {names["ray::DashboardAgent"], names["ray::RuntimeEnvAgent"]}  # they take a minute
        # A busy worker ends with Ray before it has ended its children. An idle one would not.
        workers = set(names["raylet"].children()) - agents
        for each in (process, names["raylet"], *workers):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        try:
            wait_until(lambda: alive(set(descendants) - agents) == [], 30)
        finally:
            for child in descendants:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            shutil.rmtree(ray_folder, ignore_errors=True)
        wait_until(lambda: not any(child.is_running() for child in descendants))


WITH_AN_ORPHAN = """
import subprocess, time
from serving.embedded.cluster import embedded_ray
from serving.embedded.environment import prepare_environment
from serving.cli.launch import scratch_folder

with scratch_folder() as folder:
    prepare_environment(None, folder)
    with embedded_ray(folder):
        subprocess.run(["setsid", "--fork", "sleep", "600"])
        time.sleep(600)
"""


@pytest.mark.parametrize("daemon", ["gcs_server", "raylet"])
def test_the_death_of_ray_leaves_nothing(folder, daemon):
    def by_name():
        assert process.poll() is None
        with suppress(psutil.NoSuchProcess):
            found = {child.name(): child for child in process.children(recursive=True)}
            return "sleep" in found and found

    with started([sys.executable, "-Pc", WITH_AN_ORPHAN], folder, {}) as process:
        descendants = wait_until(by_name, START_SECONDS)
        ray_folder = Path(descendants["raylet"].cwd())
        descendants[daemon].kill()
        assert process.wait(90) == 1
    assert not [child for child in descendants.values() if child.is_running()]
    assert not ray_folder.exists()
    assert "Ray's own processes were ended" in (folder / "err").read_text()


WITH_A_SLOW_DISK = """
import shutil, signal, threading, time
from serving.embedded.cluster import embedded_ray
from serving.embedded.environment import prepare_environment
from serving.cli.launch import scratch_folder

def rmtree(*args, remove=shutil.rmtree, **options):
    if threading.current_thread() is threading.main_thread():
        print("removing", flush=True)
        time.sleep(3)  # Ray's daemons are dead by now, and are looked at every second
    remove(*args, **options)

with scratch_folder() as folder:
    prepare_environment(None, folder)
    with embedded_ray(folder):
        shutil.rmtree = rmtree
        signal.raise_signal(signal.SIGINT)
"""


def test_an_interrupt_is_not_taken_for_the_death_of_ray(folder):
    with started([sys.executable, "-Pc", WITH_A_SLOW_DISK], folder, {}) as process:
        assert process.wait(START_SECONDS) == 130
    assert "removing" in (folder / "out").read_text()
    assert "Ray's own processes" not in (folder / "err").read_text()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The environment of a client of a local Ray."""
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "bypass.py").write_text(BYPASS)
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": f"{folder}:{ROOT}"}}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **options, **pipes) as ray:
        assert b"ready\n" in ray.stdout
        yield json.loads((folder / "ray.json").read_text())
        ray.communicate()


def test_start_fails_when_a_watched_layer_is_not_tapped(model, folder, cluster):
    arguments = [model, "--prompt=w10", "--worker-extension-cls=bypass.Extension"]
    status, out, err = run([*arguments, "--ray-address", cluster["RAY_ADDRESS"]], folder, cluster)
    assert (status, out) == (2, "")
    assert err.splitlines()[-1].startswith("headwatch: could not start: layer 2 bypasses")
    assert "Traceback" not in err
    details = Path(re.search(r"details are in (.+)\)", err)[1])
    assert "Traceback" in details.read_text()
    details.unlink()


def test_run_on_a_cluster_leaves_it_as_it_was(model, folder, cluster):
    (port,) = free_ports(1)
    arguments = [model, "--prompt=w10", f"--port={port}", "--ray-address", cluster["RAY_ADDRESS"]]
    status, out, err = run(arguments, folder, cluster | {"VLLM_LOGGING_LEVEL": "INFO"})
    assert (status, out.splitlines()[-1]) == (0, "Verdict: allow (checked)")
    assert "Initializing a V1 LLM engine" in err  # for one who asks
    assert "Traceback" not in err
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)


def test_analyze_runs_on_a_cluster(folder, cluster):
    sample = Path(__file__).parents[1] / "samples" / "recording-v1"
    command = [HEADWATCH, "analyze", sample, "--out=.", "--ray-address", cluster["RAY_ADDRESS"]]
    with started(command, folder, cluster) as process:
        assert process.wait(START_SECONDS) == 0
    assert json.loads((folder / "reports.jsonl").read_text())["action"] == "block"


def test_a_free_port_stays_free_for_its_server():
    ports, dealt = free_ports(40), set()
    for _ in range(20_000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            dealt.add(other.getsockname()[1])
    assert len(dealt) > 2000
    assert not dealt & set(ports)
    socket.create_server(("127.0.0.1", ports[0])).close()
