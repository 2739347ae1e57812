"""Other architectures and caches: rows and spectra of tiny seeded models, against transformers."""

import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers import (
    Gemma3TextConfig,
    LlamaConfig,
    OPTConfig,
    Qwen3_5TextConfig,
    Qwen3NextConfig,
)

from analyzers import singular_values
from serving.engine.capture import CaptureConfig
from serving.engine.config import configure
from serving.settings.model import Settings
from tests.serving.engine.worker.bare_engine import DEVICES, run_load
from tests.support.harness import SHAPE, save_tiny_model
from tests.support.oracle import Oracle, exact_singular_values

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
LINEAR_SHAPE = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
LINEAR_SHAPE |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
# A model whose rotary embedding cannot be measured is still watched.
BLIND_PROBE = "--worker-extension-cls=tests.support.blind_probe.Extension"


class Case(NamedTuple):
    config: object
    layers: tuple  # that `auto` must choose
    flags: tuple = ()


CASES = {
    "hybrid": Case(
        Qwen3NextConfig(
            **SHAPE | LINEAR_SHAPE | {"num_hidden_layers": 4},
            layer_types=[LINEAR, LINEAR, LINEAR, FULL],
            num_experts=4,
            num_experts_per_tok=4,  # so that rounding cannot change the choice
            moe_intermediate_size=64,
            shared_expert_intermediate_size=64,
        ),
        (3,),
    ),
    "dense-hybrid": Case(
        Qwen3_5TextConfig(
            **SHAPE | LINEAR_SHAPE | {"num_hidden_layers": 4},
            layer_types=[LINEAR, LINEAR, LINEAR, FULL],
        ),
        (3,),
    ),
    # More full layers than sliding ones, which vLLM deals out to two cache groups.
    "sliding": Case(
        Gemma3TextConfig(
            **SHAPE | {"num_hidden_layers": 6},
            sliding_window=16,
            layer_types=[SLIDING, FULL, FULL] * 2,
        ),
        (2, 4, 5),
    ),
    "opt": Case(OPTConfig(**SHAPE, ffn_dim=512, word_embed_proj_dim=256, init_std=0.05), (1, 2, 3)),
    # Only the first layer's rows are free of the cache's rounding.
    "fp8": Case(LlamaConfig(**SHAPE), (0,), ("--kv-cache-dtype=fp8", BLIND_PROBE)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_rows_and_spectra(name, device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("vLLM takes the GPU")
    case, exact = CASES[name], device == "cpu"
    dtype = "float32" if exact else "bfloat16"
    model = save_tiny_model(tmp_path / name, getattr(torch, dtype), case.config)
    flags = [f"--dtype={dtype}", "--max-model-len=512", "--max-num-batched-tokens=128"]
    flags += ["--max-num-seqs=8", "--block-size=16", "--enable-prefix-caching", *case.flags]
    flags += ["--gpu-memory-utilization=0.05", *["--kv-cache-memory-bytes=200000000"] * (not exact)]
    config = configure(
        Settings(model=model, layers="0" if name == "fp8" else "auto", vllm_flags=flags)
    )
    assert config.layers == case.layers
    capture = CaptureConfig(
        layers=config.layers, heads=config.heads, interval=8, spare_bytes=2**24, folder=tmp_path
    )
    if name == "sliding":  # whose cache groups must still get room for one longest sequence
        capture = capture.model_copy(update={"shadow_bytes": 1})
    prefix = (draw := random.Random(0)).choices(range(10, 500), k=200)
    prompts = [prefix * (i < 2) + draw.choices(range(10, 500), k=1 + 30 * i) for i in range(5)]
    outputs, shipped, layout, _ = run_load(config, capture, prefix, prompts, range(12, 17))

    assert outputs[0].num_cached_tokens > 0
    assert layout.rotary_measured == (BLIND_PROBE not in flags)
    assert bool(layout.heads.rotary) == (name not in ("opt", "fp8"))
    oracle = Oracle(model)
    for i, output in enumerate(outputs):
        prompt, generated = output.prompt_token_ids, list(output.outputs[0].token_ids)
        logprobs = oracle.logprobs(prompt, generated)
        shortfall = logprobs.amax(-1) - logprobs[range(len(generated)), generated]
        assert shortfall.max() < (1e-3 if exact and not case.flags else 0.5)
        rows = torch.stack(shipped[f"s{i}"])
        by_layer = oracle.qk([*prompt, *generated[:-1]], case.layers)
        for place, (q, k, scale) in enumerate(by_layer.values()):
            q = q * scale / layout.heads.scales[place]  # transformers' OPT scales its queries first
            found, expected = rows[:, place].transpose(0, 1), torch.cat([q, k])
            errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert errors.max() < (1e-4 if exact else 0.1)
            index = layout.heads.key_index
            values = singular_values(found[: len(q)], found[len(q) :][index]).numpy()
            true = exact_singular_values(q, k[index], 4)
            own, first = (1e-3, 1e-5) if exact else (0.05, 0.01)
            assert (np.abs(values - true) <= own * true + first * true[:, :1]).all()
