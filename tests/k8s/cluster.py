"""Does KubeRay's work with a RayService on this machine: starts two nodes, and deploys to them."""

import json
import os
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import httpx
import psutil
import yaml

from serving.embedded.environment import prepare_environment
from serving.embedded.ports import free_ports
from tests.k8s.tools import find, groups, running
from tests.support.harness import START_SECONDS, Client, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
VARIANT = "overlays/cpu"
KEY = "operator-3a61"
SECRETS = {
    "headwatch-keys": {"HEADWATCH_OPERATOR_KEY": KEY, "HEADWATCH_SCRAPE_TOKEN": "scrape-77c2"}
}
STORE = 500_000_000
# What `ray start --address` does. That command refuses to run where Ray is kept on the loopback.
WORKER = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

Node(RayParams(num_cpus=0, num_gpus=0, node_ip_address="127.0.0.1", **json.loads(sys.argv[1])))
signal.pause()
"""


class Cluster(Client):
    """The head stands in for the analyzers' pods too. The worker is a replica's pod."""

    def __init__(self, folder, stack):
        super().__init__()
        self.http.headers["Authorization"] = f"Bearer {KEY}"
        self.folder, self.stack = folder, stack
        gcs, dashboard, client, self.agent_port, self.worker_port = free_ports(5)
        self.env = self._environment()
        token = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        self.dashboard = httpx.Client(base_url=f"http://127.0.0.1:{dashboard}", headers=token)
        self.dashboard.timeout = 120
        self.gcs, analyzers = f"127.0.0.1:{gcs}", groups(VARIANT)[2]
        head = [RAY, "start", "--head", "--block", "--num-cpus=0", "--num-gpus=0"]
        head += [f"--port={gcs}", f"--dashboard-port={dashboard}", f"--temp-dir={folder}"]
        head += [f"--ray-client-server-port={client}", "--dashboard-agent-listen-port=0"]
        head += ["--min-worker-port=0", "--max-worker-port=0", f"--object-store-memory={STORE}"]
        head += [f"--resources={json.dumps(dict.fromkeys(analyzers['resources'], 2))}"]
        self.nodes = {"head": self._start("head", head)}
        wait_until(lambda: self._answers("/api/gcs_healthz"), START_SECONDS)
        self.add_worker("worker", self.agent_port)

    def add_worker(self, name, agent_port=0, **env):
        replicas = groups(VARIANT)[1]
        options = {
            "gcs_address": self.gcs,
            "dashboard_agent_listen_port": agent_port,
            "resources": {kind: int(count) for kind, count in replicas["resources"].items()},
            "object_store_memory": STORE,
        }
        worker = [sys.executable, "-c", WORKER, json.dumps(options)]
        self.nodes[name] = self._start(name, worker, **env)

    def _environment(self):
        """The manifest's own, with ports and files that suit a machine that others use too."""
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")  # see `embedded_ray`
        policy = self.folder / "policy.yaml"
        policy.write_text(find(VARIANT, "ConfigMap", "headwatch-policy")["data"]["policy.yaml"])
        manifest = find(VARIANT, "ConfigMap", "headwatch-environment")["data"]
        with patch.dict(os.environ):
            os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
            kept = {name: value for name, value in manifest.items() if "/models" not in value}
            os.environ.update(kept | {"OMP_NUM_THREADS": "1"})
            prepare_environment("127.0.0.1", self.folder)
            return os.environ | {
                "HOME": str(self.folder),
                "XDG_STATE_HOME": str(self.folder / "state"),
                "HEADWATCH_HOST": "127.0.0.1",
                "HEADWATCH_METRICS_PORT": str(self.metrics_port),
                "HEADWATCH_POLICY": str(policy),
                **SECRETS["headwatch-keys"],
                "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(self.worker_port),
                "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "1",
                # No successor can come, so the drain begins at once.
                "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "300",
            }

    def _start(self, name, command, **env):
        own = [f"RAY_SERVE_HAPROXY_{port}_PORT" for port in ("STATS", "METRICS")]
        own = dict(zip(own, map(str, free_ports(2)), strict=True))
        options = {"env": self.env | own | env, "cwd": self.folder}
        process = self.stack.enter_context(running(command, self.folder / f"{name}.log", **options))
        self.stack.callback(_end_family, psutil.Process(process.pid))
        return process

    def _answers(self, path):
        for name, process in self.nodes.items():
            assert process.poll() is None, (self.folder / f"{name}.log").read_text()
        with suppress(httpx.TransportError):
            return self.dashboard.get(path).is_success

    def deploy(self, analyzers=1):
        """Serve restarts every actor when an `autoscaling_config` appears: always give one."""
        config = yaml.safe_load(find(VARIANT, "RayService")["spec"]["serveConfigV2"])
        bounds = {"min_replicas": analyzers, "max_replicas": analyzers}
        pool = {"name": "Analyzer", "autoscaling_config": bounds}
        config["http_options"] = {"host": "127.0.0.1", "port": self.port}
        config["applications"][0]["deployments"] = [pool]
        self.dashboard.put("/api/serve/applications/", json=config).raise_for_status()

    def running(self):
        return self._answers("/api/gcs_healthz") and self.application()["status"] == "RUNNING"

    def application(self):
        found = self.dashboard.get("/api/serve/applications/").json()["applications"]["headwatch"]
        assert found["status"] != "DEPLOY_FAILED", found["message"]
        return found

    def actors(self, deployment):
        return self.application()["deployments"][deployment]["replicas"]


def _end_family(process):
    with suppress(psutil.NoSuchProcess):
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


@contextmanager
def deployed():
    with TemporaryDirectory(dir="/tmp") as folder, ExitStack() as stack:
        cluster = Cluster(Path(folder), stack)
        cluster.deploy()
        wait_until(cluster.running, START_SECONDS, 2)
        yield cluster
