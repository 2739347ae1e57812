"""The sizes in the overlay for a 70B model, worked out from the code. No model is loaded."""

import inspect
import math

import pytest
from vllm import envs
from vllm.config import CacheConfig
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

from analyzers.heads import Heads
from analyzers.history import History
from pipelines.actors.analyzer import GPU_STATE_SHARE
from pipelines.errors import UserError
from pipelines.formats.snapshot import Layout
from pipelines.policy.file import load_policy
from serving.api.limits import MAX_BODIES_BYTES
from serving.engine.config import SHARED_UTILIZATION
from serving.engine.worker.memory import limit_cache
from serving.engine.worker.staging import RING_BYTES, RING_STEPS, staging_bytes
from serving.relay.analyzer_client import SNAPSHOT_BYTES
from serving.settings.profiles import check_rules
from serving.settings.selection import choose
from tests.k8s.tools import container, environment, find, groups, settings_of, size, volume_at

VARIANT, GIB = "overlays/large-model", 2**30
# Llama 3.3 70B, in bfloat16.
LAYERS, HEADS, KEY_HEADS, DIM, LENGTH = 80, 64, 8, 128, 131_072
WEIGHTS, KV_BYTES = 2 * 70_553_706_496, LAYERS * 2 * KEY_HEADS * DIM * 2
GPU, STEP_TOKENS = 80 * GIB, 8192  # vLLM's step on such a GPU
# Allowances, which nothing has measured.
PROCESS, NCCL, ACTIVATIONS, COMPILED = 6 * GIB, 2 * GIB, 8 * GIB, 10 * GIB
RAY_KILLS_AT = 0.95


@pytest.fixture(scope="module")
def settings():
    settings = settings_of(VARIANT)
    assert settings.model == "meta-llama/Llama-3.3-70B-Instruct"
    return settings


@pytest.fixture(scope="module")
def group():
    _, group = groups(VARIANT)
    return group


def layout(settings, ranks=1):
    """Of the rows of one of so many ranks."""
    layers = choose("layer", settings.layers, list(range(LAYERS)), LAYERS)
    heads = choose("head", settings.heads, list(range(HEADS)), HEADS)[: HEADS // ranks]
    keys = tuple(head * KEY_HEADS // HEADS for head in heads)
    heads = Heads(layers, heads, keys, DIM, (1.0,) * len(layers))
    return Layout(model=settings.model, dtype="bfloat16", heads=heads)


def test_the_shadow_covers_all_the_kv_cache_that_the_gpus_can_hold(settings):
    ranks = settings.tensor_parallel_size
    own = layout(settings, ranks)
    assert ranks * own.row_bytes == layout(settings).row_bytes == 72 * 1024
    sizes = LENGTH, KV_BYTES // ranks, own.row_bytes  # in blocks of one token
    shared = SHARED_UTILIZATION - settings.analyzer_gpus
    for share in (shared, CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION):  # or analyzers elsewhere
        free = int(share * GPU) - WEIGHTS // ranks - staging_bytes(own, STEP_TOKENS)
        assert (free - ACTIVATIONS) * ranks > LENGTH * KV_BYTES
        assert limit_cache(free, settings.shadow_bytes // ranks, *sizes) == free
        assert limit_cache(free, settings_of(".").shadow_bytes // ranks, *sizes) < free


def test_the_analyzers_share_holds_four_of_the_longest_sequences(settings):
    whole = layout(settings)
    history = History(whole.heads, settings.svd_method).nbytes(LENGTH, whole.torch_dtype)
    assert 4 * history < settings.analyzer_gpus * GPU * GPU_STATE_SHARE < 5 * history


def test_shared_memory_holds_rays_objects_and_vllms_queues(settings, group):
    defaults = inspect.signature(MessageQueue).parameters
    chunks, answer = (defaults[name].default for name in ("max_chunks", "max_chunk_bytes"))
    step = envs.VLLM_MQ_MAX_CHUNK_BYTES_MB * 2**20
    queues = chunks * (step + settings.tensor_parallel_size * answer)
    objects = int(group["rayStartParams"]["object-store-memory"])
    shared = volume_at(group, "/dev/shm")[0]["emptyDir"]
    assert shared["medium"] == "Memory"
    assert objects + queues + NCCL < size(shared["sizeLimit"])


def test_the_pods_memory_holds_everything_at_its_fullest(settings, group):
    ranks = settings.tensor_parallel_size
    ring = max(RING_BYTES, RING_STEPS * STEP_TOKENS * layout(settings, ranks).row_bytes)
    parts = [
        settings.shadow_bytes + settings.queue_bytes,
        ranks * 2 ** math.ceil(math.log2(ring)),
        MAX_BODIES_BYTES + 2 * SNAPSHOT_BYTES,  # the ranks' rows, and the same joined
        size(volume_at(group, "/dev/shm")[0]["emptyDir"]["sizeLimit"]),
        (ranks + 4) * PROCESS,  # also the replica, vLLM's engine, the analyzer and Ray
    ]
    resources = container(group)["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    assert sum(parts) < RAY_KILLS_AT * size(resources["limits"]["memory"]) < 1.25 * sum(parts)


def test_the_pod_asks_for_the_disk_that_the_model_takes(group):
    folders = (environment(VARIANT)[name] for name in ("HF_HOME", "VLLM_CACHE_ROOT"))
    (volume, writable), compiled = (volume_at(group, folder) for folder in folders)
    assert compiled == (volume, writable) == (volume, True)
    asked = size(container(group)["resources"]["requests"]["ephemeral-storage"])
    assert WEIGHTS + COMPILED < size(volume["emptyDir"]["sizeLimit"]) < asked


def test_its_policy_needs_no_profile_as_the_bases_does(settings, tmp_path):
    def check(variant):
        file = tmp_path / "policy.yaml"
        file.write_text(find(variant, "ConfigMap", "headwatch-policy")["data"]["policy.yaml"])
        heads = layout(settings).heads
        check_rules(settings, load_policy(file), None, settings.model, heads.layers, heads.heads)

    check(VARIANT)
    with pytest.raises(UserError, match="profile"):
        check(".")
