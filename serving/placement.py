"""Where the actors run, how many there are, and how they divide the GPUs and the cores."""

import math
from typing import Any

from joblib import cpu_count

from pipelines.errors import UserError
from serving.settings.model import Settings

POOL_SHARE = 0.1  # of one GPU, for all analyzers together
HEAD = {"node:__internal_head__": 0.001}
NODE_GROUPS = {  # with --node-groups, the Ray resources that pin each deployment to its nodes
    "Replica": {"headwatch_replica": 1},
    "Analyzer": {"headwatch_analyzer": 1},
    "Feedback": HEAD,
}
# The autoscaler's targets for ongoing requests. A replica has one call at a time with an analyzer,
# so the second is about the share of its time that an analyzer works.
REQUESTS_PER_REPLICA = 64
CALLS_PER_ANALYZER = 0.6


def divide_gpus(settings: Settings, gpus: int) -> tuple[float, float]:
    """The share of a GPU for each rank of a replica, and for each analyzer. Ray has `gpus`."""
    each, count = settings.analyzer_gpus, settings.max_analyzers or settings.analyzers
    default = math.floor(POOL_SHARE * 10_000 / count) / 10_000  # Ray's precision
    ranks, given = settings.tensor_parallel_size, settings.replica_gpus
    if given is not None:
        return given, default * bool(given) if each is None else each
    if not gpus:
        if each:
            raise UserError("--analyzer-gpus needs a GPU, and there is none: remove it")
        return 0, 0
    if settings.replicas * ranks > gpus:
        needs, flags = (f"{ranks} GPUs", " or -tp") if ranks > 1 else ("a GPU", "")
        raise UserError(
            f"each replica needs {needs}, and there are {gpus}: lower --replicas{flags}"
        )
    each = default if each is None else each
    if not each or math.ceil(count / int(1 / each)) <= gpus - settings.replicas * ranks:
        return 1, each  # the analyzers use no GPU, or fit on those that no replica needs
    if each * count > 0.5:
        raise UserError(
            f"{count} analyzers of {each:g} GPUs leave the model less than half of "
            "its GPU: lower --analyzer-gpus or --analyzers"
        )
    return round(1 - each * count, 4), each


def divide_cores(settings: Settings) -> int:
    """Threads for each actor that runs on the CPU. The engines share half of the usable cores."""
    return max(1, cpu_count() // 2 // settings.replicas // settings.tensor_parallel_size)


def check_machine(settings: Settings, gpus: int) -> None:
    """The embedded Ray has one node, and would wait for ever for resources that it lacks."""
    if settings.node_groups or settings.replica_gpus is not None:
        flag = "--node-groups" if settings.node_groups else "--replica-gpus"
        raise UserError(f"{flag} is for a cluster: remove it, or add --ray-address")
    divide_gpus(settings, gpus)


def scaling_options(least: int, most: int | None, target: float) -> dict[str, Any]:
    """A deployment's options for a fixed number of actors, or for Serve's autoscaler."""
    if most in (None, least):
        return {"num_replicas": least}
    bounds = {"min_replicas": least, "max_replicas": most}
    return {"autoscaling_config": bounds | {"target_ongoing_requests": target}}
