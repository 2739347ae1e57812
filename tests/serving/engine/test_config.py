"""What is refused before any weights load, and how Headwatch plugs into vLLM."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers
from vllm import platforms
from vllm.config import SpeculativeConfig
from vllm.v1.attention.backends.composite import (
    MMPrefixAttentionRouting,
    create_composite_attention_backend,
)

from pipelines.errors import UserError
from serving.engine.config import (
    WORKER,
    _refuse_model,
    _refuse_speculation,
    configure,
    read_vllm_flags,
)
from serving.engine.cpu import platform_plugin
from serving.engine.cpu.attention import TorchAttention, TorchAttentionBackend
from serving.engine.worker.layers import describe
from serving.settings.model import Settings
from serving.settings.vllm_flags import VLLM_FLAGS
from tests.support.harness import LATENT_SHAPE, SHAPE, save_tiny_model, sliding_config
from tests.support.oracle import Oracle


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


def save_config(folder, config):
    config.architectures = [re.sub("(Text)?Config", "ForCausalLM", type(config).__name__)]
    config.save_pretrained(folder)
    return str(folder)


def test_the_list_of_flags_is_that_of_the_installed_vllm():
    assert read_vllm_flags() == VLLM_FLAGS


def test_settings_reach_vllm(model):
    config = configure(Settings(model=model, heads="3,-4", vllm_flags=("--max-model-len=99",)))
    assert (config.layers, config.heads) == ((1, 2, 3), (0, 3))
    assert config.vllm.model_config.max_model_len == 99
    assert config.vllm.parallel_config.worker_cls == WORKER


@pytest.mark.parametrize(
    ("given", "analyzers", "share"),
    [(None, 0, 0.92), (None, 0.1, 0.86), (0.5, 0.15, 0.5), (0.9, 0.15, 0.81), (0.95, 0, 0.95)],
)
def test_the_engine_leaves_the_analyzers_their_share_of_the_memory(model, given, analyzers, share):
    flags = (f"--gpu-memory-utilization={given}",) if given else ()
    cache = configure(Settings(model=model, vllm_flags=flags), analyzers).vllm.cache_config
    assert cache.resolved_gpu_memory_utilization == pytest.approx(share)


NGRAM = '--speculative-config={"method":"ngram","num_speculative_tokens":3}'


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--tensor-parallel-size=3", "heads .4. must be divisible"),
        ("--pipeline-parallel-size=2", "pipeline parallelism"),
        ("--data-parallel-size=2", "use --replicas"),
        (NGRAM, "CPU model runner .* speculative decoding"),
        (
            '--kv-transfer-config={"kv_connector":"ExampleConnector","kv_role":"kv_both"}',
            "transfer",
        ),
        ("--enable-dbo", "micro-batching"),
        ("--kv-offloading-size=1", "KV offloading"),
        ("--kv-cache-dtype=nvfp4", "nvfp4 KV cache cannot be watched"),
        ("--runner=pooling", "pooling model"),
        ("--api-key=secret", "--api-key is not supported: .* not from --config"),
        ("--worker-cls=mine.Worker", "--worker-cls is not supported"),
        ("--dtype=int3", "--dtype: invalid choice"),
        ("--max-model-len=9999", "max_model_len"),
    ],
)
def test_a_refused_flag(model, flag, cause):
    with pytest.raises(UserError, match=cause):
        configure(Settings(model=model, vllm_flags=(flag,)))


@pytest.mark.parametrize(
    ("method", "adaptive", "biases", "cause"),
    [
        ("draft_model", False, False, "by draft_model cannot be watched: use ngram, "),
        ("eagle:own", False, False, "by own cannot be watched"),
        ("eagle", True, False, "adaptive verification"),
        ("mtp", False, True, "--allow-attention-bias"),
    ],
)
def test_refused_speculation(method, adaptive, biases, cause):
    """On a CPU vLLM refuses all of it, so this asks Headwatch alone."""
    method, _, custom = method.partition(":")
    speculation = Mock(SpeculativeConfig, method=method, enable_adaptive_verification=adaptive)
    speculation.custom_method = custom or None
    with pytest.raises(UserError, match=cause):
        _refuse_speculation(speculation, Settings(allow_attention_bias=biases))


def test_ranks_from_a_config_file_are_refused(model, tmp_path):
    (file := tmp_path / "config.yaml").write_text("tensor-parallel-size: 2")
    with pytest.raises(UserError, match="give it as a flag"):
        configure(Settings(model=model, vllm_flags=("--config", str(file))))


@pytest.mark.parametrize(("name", "number"), [("layer", 4), ("layer", -5), ("head", 4)])
def test_an_unknown_layer_or_head(model, name, number):
    with pytest.raises(UserError, match=f"no {name} {number}: give --{name}s from 0 to 3"):
        configure(Settings(model=model, **{f"{name}s": number}))


@pytest.mark.parametrize("name", ["nobody/no-such-model", "/no/such/folder", "{empty}"])
def test_an_unknown_model(name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    name = name.format(empty=tmp_path)
    with pytest.raises(UserError, match=f"cannot find the model {name}: .*config.json"):
        configure(Settings(model=name))


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("DeepseekV32Config", {"num_key_value_heads": 4}, "has sparse attention"),
        ("KimiLinearConfig", {"num_key_value_heads": 4}, "latent and linear attention"),
        ("MambaConfig", {}, "no softmax attention"),
    ],
)
def test_a_refused_model(tmp_path, kind, options, cause):
    folder = save_config(tmp_path, getattr(transformers, kind)(**SHAPE | options))
    with pytest.raises(UserError, match=cause):  # without the flag, vLLM's CPU platform objects
        configure(Settings(model=folder, vllm_flags=["--no-enable-prefix-caching"]))


@pytest.mark.parametrize(
    "asked", [{"vllm_flags": ["--enable-lora"]}, {"allow_attention_bias": True}]
)
def test_what_latent_attention_refuses(tmp_path, asked):
    folder = save_config(tmp_path, transformers.DeepseekV3Config(**LATENT_SHAPE))
    assert configure(Settings(model=folder)).vllm.cache_config.enable_prefix_caching
    with pytest.raises(UserError, match="latent attention"):
        configure(Settings(model=folder, **asked))


def test_a_cpu_does_not_spread_experts_over_ranks(tmp_path):
    folder = save_config(tmp_path, transformers.DeepseekV3Config(**LATENT_SHAPE))
    settings = Settings(
        model=folder, tensor_parallel_size=2, vllm_flags=["--enable-expert-parallel"]
    )
    with pytest.raises(UserError, match="on several ranks needs GPUs"):
        configure(settings)


def test_a_diffusion_model_is_refused(model):
    """On a CPU vLLM refuses one itself, so the model becomes one after vLLM has looked."""
    config = configure(Settings(model=model)).vllm
    config.model_config.hf_config.canvas_length = 32
    del config.model_config.is_diffusion  # which is cached
    with pytest.raises(UserError, match="is a diffusion model"):
        _refuse_model(config)


def test_a_composite_backend_shows_its_soft_cap_and_sinks():
    class Part(TorchAttention):
        def __init__(self):
            self.scale, self.logits_soft_cap, self.sinks = 0.125, 50.0, torch.tensor([1.0, 2.0])

    class One(TorchAttentionBackend):
        get_impl_cls = staticmethod(lambda: Part)

    class Other(One):
        pass

    names = {"name": "Both", "backend_name": "CUSTOM", "module": __name__}
    both = create_composite_attention_backend(
        One, Other, **names, routing_policy=MMPrefixAttentionRouting
    )
    layer = SimpleNamespace(impl=both.get_impl_cls()(), head_size=64, sliding_window=None)
    assert not hasattr(layer.impl, "sinks")
    heads = describe([layer], (0,), {0: 0, 1: 1}, 1)
    assert (heads.soft_caps, heads.sinks) == ((50.0,), ((1.0, 2.0),))


def test_a_sliding_window_layer_is_watched_only_if_it_is_named(tmp_path):
    folder = save_config(tmp_path, sliding_config())
    assert configure(Settings(model=folder, layers="all")).layers == (1, 3)
    assert configure(Settings(model=folder, layers="1,2")).layers == (1, 2)


def test_a_layer_that_reads_anothers_keys_is_not_watched(tmp_path):
    options = {"num_hidden_layers": 8, "num_kv_shared_layers": 4}
    options["layer_types"] = ["sliding_attention", "full_attention"] * 4
    folder = save_config(tmp_path, transformers.Gemma4TextConfig(**SHAPE | options))
    assert configure(Settings(model=folder)).layers == (1, 3)
    with pytest.raises(UserError, match=r"layer 7 has no attention with keys.*from 0,1,2,3$"):
        configure(Settings(model=folder, layers="7"))


@pytest.mark.parametrize(
    ("detected", "visible", "active"),
    [(None, "", True), ("cuda", "0", False), ("cuda", "-1", True), ("cpu", "-1", False)],
)
def test_the_cpu_platform_is_for_want_of_any_other(monkeypatch, detected, visible, active):
    plugins = {name: lambda name=name: name == detected for name in ("cuda", "cpu")}
    monkeypatch.setattr(platforms, "builtin_platform_plugins", plugins)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert bool(platform_plugin()) == active


STOCK_ENGINE = """
import json, pathlib, sys
from vllm import LLM, SamplingParams

llm = LLM(sys.argv[1], dtype="float32", enforce_eager=True, gpu_memory_utilization=0.05)
params = SamplingParams(temperature=0, max_tokens=5, extra_args={"headwatch": {"id": "a", "n": 1}})
(output,) = llm.generate("w10 w20 w30", params)
ours = [name for name in sys.modules if name.split(".")[0] in ("serving", "pipelines", "analyzers")]
pathlib.Path("result").write_text(json.dumps([list(output.outputs[0].token_ids), ours]))
"""


@pytest.mark.slow
def test_an_engine_that_headwatch_did_not_start_gets_only_the_cpu_platform(model, tmp_path):
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # so that the worker's modules are seen too
    command = [sys.executable, "-c", STOCK_ENGINE, model]
    subprocess.run(command, cwd=tmp_path, env=os.environ | env, check=True)
    tokens, ours = json.loads((tmp_path / "result").read_text())
    assert tokens == Oracle(model).greedy([10, 20, 30], 5)
    assert ("serving.engine.cpu.worker" in ours) != torch.cuda.is_available()
    assert "analyzers.lsh.cache" not in ours  # the only one of them that registers anything
    others = {name for name in ours if not name.startswith(("serving.engine.cpu", "analyzers"))}
    on_cpu = {"serving.engine.patches", "pipelines", "pipelines.errors"}
    everywhere = {"serving", "serving.engine", "serving.garbage"}
    assert others == (everywhere if torch.cuda.is_available() else everywhere | on_cpu)
