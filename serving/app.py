"""The Serve application: replicas, the analyzer pool and the policy actors."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
import torch
from ray import serve
from ray.serve.config import RequestRouterConfig

from pipelines.actors.analyzer import Analyzer
from pipelines.actors.metrics import Endpoint
from pipelines.actors.policy_actor import PolicyActor
from pipelines.actors.router import NamedAnalyzerRouter, SessionRouter
from pipelines.formats.profile import Profile
from pipelines.policy.clients import PolicyFile
from pipelines.policy.file import load_policy
from pipelines.store.address import file_of
from serving.attention.feedback import FeedbackReader
from serving.placement import (
    CALLS_PER_ANALYZER,
    HEAD,
    NODE_GROUPS,
    REQUESTS_PER_REPLICA,
    divide_cores,
    divide_gpus,
    scaling_options,
)
from serving.replica import Replica
from serving.settings.model import Settings
from serving.settings.places import store_settings
from serving.settings.profiles import choose_profile
from serving.settings.sources import load_settings

MAX_ONGOING_REQUESTS = 8192  # vLLM does the queueing, and `Limits` the refusing; Serve's is 5
# Serve replaces an actor after three failed checks in a row. A silent one ends by its watchdog.
HEALTH_SECONDS, HEALTH_TIMEOUT_SECONDS, STOP_SECONDS = 2, 60, 5
START_ATTEMPTS = 20  # Serve's default: a download may fail once
# glibc would raise these by itself, and then keep the memory of histories that have ended.
CPU_ANALYZER_ENV = {"MALLOC_MMAP_THRESHOLD_": str(2**20), "MALLOC_TRIM_THRESHOLD_": str(2**24)}
GPU_ANALYZER_ENV = {
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # histories grow, and would fragment
    "OMP_NUM_THREADS": "8",  # for copying snapshots
    "OMP_WAIT_POLICY": "PASSIVE",
}
SEEING_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def build(args: Mapping[str, Any]) -> serve.Application:
    """For `serve run serving.app:build` and Serve's config files. `args` are the settings."""
    settings = load_settings(args)
    settings.check()
    return application(settings, load_policy(settings.policy), choose_profile(settings))


def application(
    settings: Settings,
    policy: PolicyFile,
    profile: Profile | None,
    working_folder: Path | None = None,
    start_attempts: int = START_ATTEMPTS,
) -> serve.Application:
    connected = ray.is_initialized()
    gpus = int(ray.cluster_resources().get("GPU", 0)) if connected else torch.cuda.device_count()
    model_gpus, gpu_share = divide_gpus(settings, gpus)
    shared = round(1 - model_gpus, 4) if model_gpus else 0  # of the model's GPU, for analyzers
    threads = divide_cores(settings)  # Ray would give each actor one
    cpu_threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}

    def deployment(
        name: str,
        cls: type,
        gpu: float,
        env: dict[str, str],
        node: dict | None = None,
        **options: Any,
    ) -> Any:
        options.setdefault("graceful_shutdown_timeout_s", STOP_SECONDS)
        otel = {key: value for key, value in os.environ.items() if key.startswith("OTEL_")}
        return serve.deployment(
            cls,
            name=name,
            ray_actor_options={
                "num_cpus": 0,
                "num_gpus": gpu,
                "resources": node or (NODE_GROUPS[name] if settings.node_groups else {}),
                "runtime_env": {"env_vars": otel | env},
            },
            max_ongoing_requests=max(MAX_ONGOING_REQUESTS, 2 * settings.max_sequences),
            max_queued_requests=MAX_ONGOING_REQUESTS,
            health_check_period_s=HEALTH_SECONDS,
            health_check_timeout_s=HEALTH_TIMEOUT_SECONDS,
            graceful_shutdown_wait_loop_s=0.2,
            max_constructor_retry_count=start_attempts,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
            **options,
        )

    analyzer_env = GPU_ANALYZER_ENV if gpu_share else CPU_ANALYZER_ENV | cpu_threads
    analyzer_gpus = gpu_share
    if model_gpus and settings.tensor_parallel_size > 1:
        model_gpus = settings.tensor_parallel_size
        if shared:  # Ray deals out several GPUs only whole, so the analyzers use the first unasked
            analyzer_gpus, analyzer_env = 0, analyzer_env | SEEING_ALL_GPUS
    pool = deployment(
        "Analyzer",
        Analyzer,
        analyzer_gpus,
        analyzer_env,
        **scaling_options(settings.analyzers, settings.max_analyzers, CALLS_PER_ANALYZER),
        request_router_config=RequestRouterConfig(request_router_class=NamedAnalyzerRouter),
    ).bind(settings.rank, settings.svd_method, gpu_share, settings.analyzer_bytes, profile)
    feedback = settings.feedback_url
    reader = feedback and deployment("Feedback", FeedbackReader, 0, {}).bind(feedback)
    peers = ("Replica", "Analyzer", *["Feedback"] * bool(feedback))
    names = ["Policy", *(f"Policy{n}" for n in range(1, settings.policy_actors))]
    address = settings.host, settings.metrics_port
    endpoint = Endpoint(*address, settings.scrape_tokens, peers, (*names[1:],))
    store = store_settings(settings)
    policy_arguments = policy.policies, settings.report_bytes, store, endpoint
    on_head = settings.node_groups or (store and file_of(store.url))  # a file is on one node
    policy_actors = [
        deployment(name, PolicyActor, 0, {}, HEAD if on_head else {}).bind(*policy_arguments, n)
        for n, name in enumerate(names)
    ]
    # HAProxy chooses the replica itself (`haproxy_balance`), and Serve then refuses a router.
    haproxy = os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"
    router = {} if haproxy else {"request_router_class": SessionRouter}
    edit_key = f"policy/{uuid4().hex}"
    return deployment(
        "Replica",
        Replica,
        model_gpus,
        {} if model_gpus else cpu_threads,
        **scaling_options(settings.replicas, settings.max_replicas, REQUESTS_PER_REPLICA),
        graceful_shutdown_timeout_s=max(settings.drain_seconds, STOP_SECONDS),
        request_router_config=RequestRouterConfig(**router),
    ).bind(settings, policy, profile, pool, policy_actors, shared, working_folder, edit_key, reader)
