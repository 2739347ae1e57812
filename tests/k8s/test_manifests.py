"""Every variant of the manifests, before a real Kubernetes API server. No pod is started."""

import copy
import gzip
import json
import re
import secrets
import subprocess
from contextlib import ExitStack

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from pipelines.policy.file import load_policy
from serving.app import GPU_ANALYZER_ENV
from serving.embedded.ports import free_ports
from serving.placement import NODE_GROUPS, divide_gpus
from serving.settings.sources import load_settings
from tests.k8s.tools import K8S, ROOT, VARIANTS, built, find, groups, running, tool
from tests.support.harness import wait_until

KUBERAY = ROOT.parent / "shared" / "kuberay" / "ray.io_rayservices.yaml.gz"


def stand_in(kind):
    """For a definition of the Prometheus Operator. It takes any `spec`; see test_alerts.py."""
    plural = f"{kind.lower()}s"
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not KUBERAY.exists():
        pytest.skip(f"needs KubeRay's definition of a RayService at {KUBERAY}")
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    store, peers, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    (folder / "tokens").write_text(f"{token},test,1,system:masters\n")
    key = folder / "key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    etcd = [tool("etcd"), f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://{peers}"]
    etcd += [f"--{flag}-client-urls=http://{store}" for flag in ("listen", "advertise")]
    server = [
        tool("kube-apiserver"),
        *(f"--etcd-servers=http://{store}", f"--cert-dir={folder}", "--bind-address=127.0.0.1"),
        *(f"--secure-port={api.split(':')[1]}", "--advertise-address=127.0.0.1"),
        *(f"--token-auth-file={folder}/tokens", "--service-cluster-ip-range=10.0.0.0/24"),
        *(f"--service-account-{flag}-file={key}" for flag in ("key", "signing-key")),
        *("--service-account-issuer=test", "--endpoint-reconciler-type=none"),
        "--disable-admission-plugins=ServiceAccount",  # no controller makes the default one
    ]
    client = [tool("kubectl"), f"--server=https://{api}", f"--token={token}"]
    client += [f"--certificate-authority={folder}/apiserver.crt", f"--cache-dir={folder}"]

    def kubectl(*arguments, text=None):
        return subprocess.run([*client, *arguments], input=text, capture_output=True, text=True)

    with ExitStack() as stack:
        stack.enter_context(running(etcd, folder / "etcd.log"))
        stack.enter_context(running(server, folder / "server.log"))
        wait_until(lambda: kubectl("get", "--raw=/readyz").returncode == 0, 180)
        definitions = [gzip.decompress(KUBERAY.read_bytes()).decode()]
        definitions += [json.dumps(stand_in(kind)) for kind in ("PodMonitor", "PrometheusRule")]
        for text in definitions:
            kubectl("create", "-f", "-", text=text).check_returncode()
        wait_until(lambda: not kubectl("get", "rayservice,podmonitor,prometheusrule").returncode)
        kubectl("apply", "-f", K8S / "base" / "namespace.yaml").check_returncode()
        yield kubectl


def try_out(kubectl, thing):
    options = ["--dry-run=server", "--validate=strict", "--namespace=headwatch"]
    return kubectl("create", *options, "-f", "-", text=json.dumps(thing))


def pod(group):
    metadata = group["template"]["metadata"] | {"name": "ray"}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        **copy.deepcopy(group["template"]),
        "metadata": metadata,
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_and_its_pods_are_accepted(kubectl, variant):
    result = kubectl("apply", "--dry-run=server", "--validate=strict", "-k", K8S / variant)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) == len(built(variant))
    for group in groups(variant):  # a RayService's templates are checked only in form
        result = try_out(kubectl, pod(group))
        assert (result.returncode, result.stderr) == (0, "")


def test_broken_ones_are_refused(kubectl):
    service = copy.deepcopy(find(".", "RayService"))
    assert try_out(kubectl, service).returncode == 0
    workers = service["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]
    workers["maxReplica"] = workers.pop("maxReplicas")
    assert "unknown field" in try_out(kubectl, service).stderr
    as_root = pod(workers)
    as_root["spec"]["securityContext"]["runAsUser"] = 0
    assert "violates PodSecurity" in try_out(kubectl, as_root).stderr


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_worker_groups_have_room_for_the_actors_that_the_settings_ask_for(variant):
    config = yaml.safe_load(find(variant, "RayService")["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema(**config).applications
    environment = find(variant, "ConfigMap", "headwatch-environment")["data"]
    settings = load_settings(application.args, environment | {"HEADWATCH_API_KEY": "key"})
    settings.check()
    model_gpus, analyzer_gpus = divide_gpus(settings, gpus=0)  # as the head sees it
    needs = {
        "Replica": (model_gpus, settings.max_replicas or settings.replicas),
        "Analyzer": (analyzer_gpus, settings.max_analyzers or settings.analyzers),
    }
    head, *workers = groups(variant)
    assert "resources" not in head
    for group in workers:
        here = [needs[name] for name in needs if NODE_GROUPS[name].keys() <= {*group["resources"]}]
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        assert sum(gpus for gpus, _ in here) == int(limits.get("nvidia.com/gpu", 0))
        assert all(count < group["maxReplicas"] for _, count in here)
        drain = float(environment["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        grace = group["template"]["spec"]["terminationGracePeriodSeconds"]
        assert settings.drain_seconds < drain < grace
    offered = [name for group in workers for name in group["resources"]]
    assert sorted(offered) == ["headwatch_analyzer", "headwatch_replica"]


@pytest.mark.parametrize("variant", [".", "overlays/shared-gpu"])
def test_a_gpu_analyzers_pod_may_run_all_of_its_threads(variant):
    (container,) = pod(groups(variant)[-1])["spec"]["containers"]
    assert int(container["resources"]["limits"]["cpu"]) >= int(GPU_ANALYZER_ENV["OMP_NUM_THREADS"])


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "overlays/cpu"])
def test_the_scrape_token_is_one_that_the_manual_creates_and_the_head_gets(variant):
    (endpoint,) = find(variant, "PodMonitor")["spec"]["podMetricsEndpoints"]
    source = endpoint["authorization"]["credentials"]
    manual = (ROOT / "docs" / "deploying.md").read_text().replace("\\\n", "")
    assert re.search(f"create secret generic {source['name']} .*literal={source['key']}=", manual)
    (container,) = pod(groups(variant)[0])["spec"]["containers"]
    assert {"secretRef": {"name": source["name"]}} in container["envFrom"]
    assert load_settings({}, {source["key"]: "token"}).scrape_token.get_secret_value() == "token"


def test_the_versions_are_those_that_the_tests_run():
    pins = dict(
        line.split("==") for line in (ROOT / "constraints.txt").read_text().split("\n")[1:-1]
    )
    assert f"vllm-openai:v{pins['vllm']}\n" in (K8S / "Dockerfile").read_text()
    assert find(".", "RayService")["spec"]["rayClusterConfig"]["rayVersion"] == pins["ray"]
    assert load_policy(K8S / "base" / "policy.yaml").rules
