"""Every variant of the manifests, before a real Kubernetes API server. No pod is started."""

import copy
import gzip
import json
import re
import secrets
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from pipelines.policy.file import load_policy
from pipelines.store.address import file_of
from serving.app import GPU_ANALYZER_ENV
from serving.cli.arguments import parse
from serving.embedded.ports import free_ports
from serving.placement import NODE_GROUPS, divide_gpus
from serving.settings.places import profile_folder, store_settings
from serving.settings.sources import load_settings
from tests.k8s.tools import (
    K8S,
    ROOT,
    VARIANTS,
    built,
    container,
    environment,
    find,
    groups,
    running,
    settings_of,
    size,
    tool,
    volume_at,
)
from tests.support.harness import wait_until

KUBERAY = ROOT.parent / "shared" / "kuberay" / "ray.io_rayservices.yaml.gz"
MANUAL = (ROOT / "docs" / "deploying.md").read_text().replace("\\\n", "")
POSTGRES = "overlays/postgres"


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
        files = KUBERAY, KUBERAY.with_name("ray.io_rayclusters.yaml.gz")
        definitions = [gzip.decompress(file.read_bytes()).decode() for file in files]
        definitions += [json.dumps(stand_in(kind)) for kind in ("PodMonitor", "PrometheusRule")]
        for text in definitions:
            kubectl("create", "-f", "-", text=text).check_returncode()
        kinds = "rayservice,raycluster,podmonitor,prometheusrule"
        wait_until(lambda: not kubectl("get", kinds).returncode)
        kubectl("apply", "-f", K8S / "base" / "namespace.yaml").check_returncode()
        kubectl.command = shlex.join(client)
        yield kubectl


def try_out(kubectl, thing):
    options = ["--dry-run=server", "--validate=strict", "--namespace=headwatch"]
    return kubectl("create", *options, "-f", "-", text=json.dumps(thing))


def pod(group):
    metadata = group["template"]["metadata"] | {"name": "ray"}
    spec = copy.deepcopy(group["template"]["spec"])
    for claim in group.get("volumeClaimTemplates", ()):
        name = claim["metadata"]["name"]
        spec["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_and_its_pods_are_accepted(kubectl, variant):
    result = kubectl("apply", "--dry-run=server", "--validate=strict", "-k", K8S / variant)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(result.stdout.splitlines()) == len(built(variant))
    databases = [thing["spec"] for thing in built(variant) if thing["kind"] == "StatefulSet"]
    for group in groups(variant) + databases:  # their templates are checked only in form
        result = try_out(kubectl, pod(group))
        assert (result.returncode, result.stderr) == (0, "")


def test_the_calibrating_job_writes_where_the_manual_has_the_service_read(kubectl):
    job = find("calibrate", "Job", "headwatch-calibrate")
    for thing in (job, pod(job["spec"])):
        result = try_out(kubectl, thing)
        assert (result.returncode, result.stderr) == (0, "")
    own, replicas = container(job["spec"]), groups("overlays/shared-storage")[1]
    out = parse(own["args"]).out
    assert volume_at(job["spec"], out) == (volume_at(replicas, out)[0], True)
    assert (own["image"], f"`profile: {out}`" in MANUAL) == (container(replicas)["image"], True)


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
    settings = settings_of(variant)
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
        limits = container(group)["resources"]["limits"]
        ranks = settings.tensor_parallel_size if "headwatch_replica" in group["resources"] else 1
        assert ranks * sum(gpus for gpus, _ in here) == int(limits.get("nvidia.com/gpu", 0))
        assert all(count < group["maxReplicas"] for _, count in here)
        drain = float(environment(variant)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        grace = group["template"]["spec"]["terminationGracePeriodSeconds"]
        assert settings.drain_seconds < drain < grace
    offered = [name for group in workers for name in group["resources"]]
    assert sorted(offered) == ["headwatch_analyzer", "headwatch_replica"]


@pytest.mark.parametrize("variant", [".", "overlays/shared-gpu", "overlays/large-model"])
def test_a_gpu_analyzers_pod_may_run_all_of_its_threads(variant):
    limits = container(groups(variant)[-1])["resources"]["limits"]
    assert int(limits["cpu"]) >= int(GPU_ANALYZER_ENV["OMP_NUM_THREADS"])


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "overlays/cpu"])
def test_the_scrape_token_is_one_that_the_manual_creates_and_the_head_gets(variant):
    (endpoint,) = find(variant, "PodMonitor")["spec"]["podMetricsEndpoints"]
    source = endpoint["authorization"]["credentials"]
    assert re.search(f"create secret generic {source['name']} .*literal={source['key']}=", MANUAL)
    assert {"secretRef": {"name": source["name"]}} in container(groups(variant)[0])["envFrom"]
    assert load_settings({}, {source["key"]: "token"}).scrape_token.get_secret_value() == "token"


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != POSTGRES])
def test_the_default_store_fits_a_writable_volume_that_the_head_asks_for(variant, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", environment(variant)["XDG_STATE_HOME"])
    head = groups(variant)[0]
    volume, writable = volume_at(head, file_of(store_settings(settings_of(variant)).url))
    assert writable
    limit = size(volume["emptyDir"]["sizeLimit"])
    assert 1.5 * settings_of(variant).store_bytes < limit  # beyond it, the head is evicted
    assert limit < size(container(head)["resources"]["requests"]["ephemeral-storage"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_new_thresholds_can_be_written_only_where_every_replica_finds_them(variant, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", environment(variant)["XDG_STATE_HOME"])
    for folder in (profile_folder(settings_of(variant)), "/profiles"):
        (volume, writable), *workers = (volume_at(group, folder) for group in groups(variant))
        assert writable == ("persistentVolumeClaim" in volume) == ("shared-storage" in variant)
        assert workers == [(volume, False)] * len(workers)


def test_the_head_alone_logs_in_to_a_database_that_has_room_for_the_store():
    url = urlsplit(environment(POSTGRES)["HEADWATCH_STORE"])
    database = find(POSTGRES, "StatefulSet", url.hostname)["spec"]
    env = {
        each["name"]: each.get("value") or each["valueFrom"] for each in container(database)["env"]
    }
    assert (url.username, url.password) == (env["POSTGRES_USER"], None)
    assert url.path == f"/{env['POSTGRES_DB']}"
    head, *workers = groups(POSTGRES)
    assert {"name": "PGPASSWORD", "valueFrom": env["POSTGRES_PASSWORD"]} in container(head)["env"]
    source = env["POSTGRES_PASSWORD"]["secretKeyRef"]
    assert source["name"] not in json.dumps(workers)
    assert re.search(f"create secret generic {source['name']} .*literal={source['key']}=", MANUAL)
    (claim,) = database["volumeClaimTemplates"]
    mounts = {each["name"]: each["mountPath"] for each in container(database)["volumeMounts"]}
    assert env["PGDATA"].startswith(f"{mounts[claim['metadata']['name']]}/")
    room = size(claim["spec"]["resources"]["requests"]["storage"])
    assert 2 * settings_of(POSTGRES).store_bytes < room


@pytest.mark.parametrize("overlay", ["cpu", "large-model", "shared-gpu"])
def test_the_manuals_combination_works_with_each_overlay(tmp_path, overlay):
    (text,) = re.findall(r"```yaml\n(# k8s/overlays/mine.*?)```", MANUAL, re.DOTALL)
    mine = shutil.copytree(K8S, tmp_path / "k8s") / "overlays" / "mine"
    mine.mkdir()
    (mine / "kustomization.yaml").write_text(text.replace("../large-model", f"../{overlay}"))
    assert find(mine, "StatefulSet", urlsplit(environment(mine)["HEADWATCH_STORE"]).hostname)
    for number, group in enumerate(groups(mine)):
        for name, writable in [("models", True), ("profiles", number == 0)]:
            volume = {"name": name, "persistentVolumeClaim": {"claimName": f"headwatch-{name}"}}
            assert volume_at(group, f"/{name}") == (volume, writable)
    assert {thing["metadata"].get("namespace") for thing in built(mine)[1:]} == {"headwatch"}


def test_the_manuals_commands_raise_the_bound_of_the_running_cluster(kubectl):
    """The test makes the cluster and names it in the service's status, as the operator would."""
    service = find(".", "RayService")
    cluster = service | {"kind": "RayCluster", "spec": service["spec"]["rayClusterConfig"]}
    cluster["metadata"] = service["metadata"] | {"name": "headwatch-x7k2p"}
    for thing in (service, cluster):
        kubectl("create", "-f", "-", text=json.dumps(thing)).check_returncode()
    try:
        status = {"status": {"activeServiceStatus": {"rayClusterName": "headwatch-x7k2p"}}}
        patch = ["--subresource=status", "--type=merge", "-p", json.dumps(status)]
        kubectl("-n", "headwatch", "patch", "rayservice", "headwatch", *patch).check_returncode()
        (commands,) = re.findall(r"```sh\n(cluster=.*?)```", MANUAL, re.DOTALL)
        subprocess.run(["sh", "-ec", commands.replace("kubectl", kubectl.command)], check=True)
        found = kubectl("-n", "headwatch", "get", "raycluster", "headwatch-x7k2p", "-o", "json")
    finally:
        kubectl("-n", "headwatch", "delete", "rayservice,raycluster", "--all")
    workers = json.loads(found.stdout)["spec"]["workerGroupSpecs"]
    assert {g["groupName"]: g["maxReplicas"] for g in workers} == {"replicas": 17, "analyzers": 5}


def test_the_versions_are_those_that_the_tests_run():
    pins = dict(
        line.split("==") for line in (ROOT / "constraints.txt").read_text().split("\n")[1:-1]
    )
    assert f"vllm-openai:v{pins['vllm']}\n" in (K8S / "Dockerfile").read_text()
    assert find(".", "RayService")["spec"]["rayClusterConfig"]["rayVersion"] == pins["ray"]
    assert load_policy(K8S / "base" / "policy.yaml").rules
