"""The programs of `make tools`, and the manifests as kubectl builds them."""

import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from serving.settings.sources import load_settings

ROOT = Path(__file__).parents[2]
K8S = ROOT / "k8s"
VARIANTS = [".", *sorted(f"overlays/{path.name}" for path in (K8S / "overlays").iterdir())]


def tool(name):
    path = Path(sys.prefix, "tools", "bin", name)
    if not path.exists():
        pytest.skip(f"needs {name}: run make tools")
    return str(path)


@cache
def built(variant):
    text = subprocess.check_output([tool("kubectl"), "kustomize", K8S / variant])
    return list(yaml.safe_load_all(text))


def find(variant, kind, name="headwatch"):
    (found,) = [o for o in built(variant) if (o["kind"], o["metadata"]["name"]) == (kind, name)]
    return found


def groups(variant):
    cluster = find(variant, "RayService")["spec"]["rayClusterConfig"]
    return [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]


def container(group):
    (only,) = group["template"]["spec"]["containers"]
    return only


def volume_at(group, path):
    """The volume in which the path lies, and whether it may be written."""
    mounts = {Path(each["mountPath"]): each for each in container(group)["volumeMounts"]}
    mount = next(mounts[each] for each in (Path(path), *Path(path).parents) if each in mounts)
    (volume,) = [v for v in group["template"]["spec"]["volumes"] if v["name"] == mount["name"]]
    return volume, not mount.get("readOnly")


def size(quantity):
    return int(quantity.removesuffix("Gi")) * 2**30


def environment(variant):
    return find(variant, "ConfigMap", "headwatch-environment")["data"]


def settings_of(variant):
    config = yaml.safe_load(find(variant, "RayService")["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema(**config).applications
    return load_settings(application.args, environment(variant) | {"HEADWATCH_API_KEY": "key"})


@contextmanager
def running(command, log, **options):
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
