"""Other architectures and caches: rows and spectra of tiny seeded models, against transformers."""

import random
from itertools import product
from typing import NamedTuple

import orjson
import pytest
import torch
import transformers as hf

from pipelines.analysis.analysis import Analysis
from pipelines.formats.entries import EntryRequest
from pipelines.formats.snapshot import encode
from serving.engine.capture import CaptureConfig
from serving.engine.config import configure
from serving.settings.model import Settings
from tests.pipelines.rig import segments_of
from tests.serving.engine.worker.bare_engine import DEVICES, assert_greedy, assert_rows, run_load
from tests.support.entries_oracle import assert_entries_match
from tests.support.harness import LATENT_SHAPE, SHAPE, save_tiny_model
from tests.support.oracle import Oracle, assert_report_matches

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
LINEAR_SHAPE = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
LINEAR_SHAPE |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
# With larger weights, linear attention makes bfloat16's rounding 10% of a row, in transformers too.
LINEAR_SHAPE |= {"initializer_range": 0.02}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN |= {"original_max_position_embeddings": 512, "beta_fast": 32.0, "beta_slow": 1.0}
# A model whose rotary embedding cannot be measured is still watched.
BLIND_PROBE = "--worker-extension-cls=tests.support.blind_probe.Extension"


PREFIX = (draw := random.Random(0)).choices(range(10, 500), k=200)
PROMPTS = [PREFIX * (i < 2) + draw.choices(range(10, 500), k=1 + 30 * i) for i in range(5)]


class Case(NamedTuple):
    config: object
    layers: tuple  # that `auto` must choose
    flags: tuple = ()
    named: bool = False  # the layers are given, and not chosen
    windows: tuple | None = None  # of those layers


CASES = {
    "hybrid": Case(
        hf.Qwen3NextConfig(
            **SHAPE | LINEAR_SHAPE,
            layer_types=[LINEAR, LINEAR, LINEAR, FULL],
            num_experts=4,
            num_experts_per_tok=4,  # so that rounding cannot change the choice
            moe_intermediate_size=64,
            shared_expert_intermediate_size=64,
        ),
        (3,),
    ),
    "dense-hybrid": Case(
        hf.Qwen3_5TextConfig(
            **SHAPE | LINEAR_SHAPE,
            layer_types=[LINEAR, LINEAR, LINEAR, FULL],
        ),
        (3,),
    ),
    # More full layers than sliding ones, which vLLM deals out to two cache groups.
    "sliding": Case(
        hf.Gemma3TextConfig(
            **SHAPE | {"num_hidden_layers": 6},
            sliding_window=16,
            layer_types=[SLIDING, FULL, FULL] * 2,
        ),
        (2, 4, 5),
    ),
    "opt": Case(
        hf.OPTConfig(**SHAPE, ffn_dim=512, word_embed_proj_dim=256, init_std=0.05), (1, 2, 3)
    ),
    # Only the first layer's rows are free of the cache's rounding.
    "fp8": Case(hf.LlamaConfig(**SHAPE), (0,), ("--kv-cache-dtype=fp8", BLIND_PROBE), named=True),
    "mistral": Case(hf.MistralConfig(**SHAPE, sliding_window=24), (1, 2, 3), windows=(24,) * 3),
    "experts": Case(
        hf.Qwen3MoeConfig(**SHAPE, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64),
        (1, 2, 3),
        ("--enable-expert-parallel",),
    ),
    "gemma4": Case(
        hf.Gemma4TextConfig(
            **SHAPE | {"num_hidden_layers": 6},
            sliding_window=16,
            layer_types=[SLIDING, FULL] * 3,
            num_kv_shared_layers=2,
            global_head_dim=64,
            vocab_size_per_layer_input=512,
            hidden_size_per_layer_input=16,
        ),
        (1, 3),
    ),
    "gpt-oss": Case(
        hf.GptOssConfig(**SHAPE, sliding_window=16, num_local_experts=2, num_experts_per_tok=2),
        (0, 1),
        named=True,
        windows=(16, 0),
    ),
    "glm": Case(
        hf.Glm4MoeConfig(
            **SHAPE, n_routed_experts=4, num_experts_per_tok=4, moe_intermediate_size=64
        ),
        (1, 2, 3),
    ),
    "deepseek": Case(hf.DeepseekV3Config(**LATENT_SHAPE, rope_parameters=YARN), (1, 2, 3)),
    "glm-latent": Case(
        hf.Glm4MoeLiteConfig(
            **LATENT_SHAPE | {"qk_nope_head_dim": 192, "v_head_dim": 256}, first_k_dense_replace=1
        ),
        (1, 2, 3),
    ),
    "phi": Case(
        hf.Phi3Config(**SHAPE, sliding_window=512, pad_token_id=0), (1, 2, 3), windows=(512,) * 3
    ),
    "granite": Case(hf.GraniteConfig(**SHAPE, attention_multiplier=0.05), (1, 2, 3)),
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
    layers = ",".join(map(str, case.layers)) if case.named else "auto"
    config = configure(Settings(model=model, layers=layers, vllm_flags=flags))
    assert config.layers == case.layers
    capture = CaptureConfig(
        layers=config.layers, heads=config.heads, interval=8, spare_bytes=2**24, folder=tmp_path
    )
    if name == "sliding":  # whose cache groups must still get room for one longest sequence
        capture = capture.model_copy(update={"shadow_bytes": 1})
    stock = not exact and name in ("mistral", "experts", "deepseek")  # which needs a GPU
    outputs, shipped, layout, engine = run_load(
        config, capture, PREFIX, PROMPTS, range(12, 17), stock
    )

    assert outputs[0].num_cached_tokens > 0
    assert (engine["cuda_graphs"] == "NONE") == exact
    assert layout.rotary_measured == (BLIND_PROBE not in flags)
    assert bool(layout.heads.rotary) == (name not in ("opt", "fp8"))
    assert bool(layout.latent) == hasattr(case.config, "kv_lora_rank")
    assert layout.heads.sliding_windows == case.windows
    oracle = Oracle(model)
    for i, output in enumerate(outputs):
        prompt, generated = output.prompt_token_ids, list(output.outputs[0].token_ids)
        rows = torch.stack(shipped[f"s{i}"])
        assert_greedy(oracle, prompt, generated, exact and name != "fp8")
        assert_rows(oracle, layout, rows, [*prompt, *generated[:-1]], exact)
        if exact and case.windows:
            assert_signals_match(oracle, layout, rows, prompt, generated)


@pytest.mark.parametrize("name", ["hybrid", "dense-hybrid", "gemma4", "experts"])
def test_transformers_own_bfloat16_leaves_half_of_the_gpus_tolerance(name, tmp_path):
    """These magnify rounding most. So if one fails on a GPU, its rounding is not the cause."""
    model = save_tiny_model(tmp_path, torch.bfloat16, CASES[name].config)
    oracle, rounded = Oracle(model), Oracle(model)
    for weight in rounded.model.parameters():
        weight.data = weight.data.bfloat16()
    for prompt, layer in product(PROMPTS, CASES[name].layers):
        true, found = (torch.cat(each.qk(prompt, [layer])[layer][:2]) for each in (oracle, rounded))
        assert 0.002 < ((found - true).norm(dim=-1) / true.norm(dim=-1)).max() < 0.05


def assert_signals_match(oracle, layout, rows, prompt, generated):
    """Those that follow the model's own attention, and so its sliding windows."""
    layers, segments = layout.heads.layers, segments_of("s", rows, len(prompt), 8)
    asked = {"top_k": 20, "heads": layout.heads.heads, "layers": layers, "phases": {0: "output"}}
    asked |= {"window": 0, "fingerprint_mode": False, "biases": []}
    segments[0].ask = EntryRequest(prompt_length=len(prompt), **asked).model_dump_json()
    analysis = Analysis(4, "gram", torch.device("cpu"), 2**30)
    result = analysis.analyze(encode(layout.to_schema(), segments))
    windows = orjson.loads(orjson.dumps([finding.to_json() for finding in result.findings]))
    report = {"status": "checked", "reason": None, "windows": windows}
    assert_report_matches(oracle, report, prompt, generated, interval=8, layers=layers)
    entries = [orjson.loads(entry.json) for entry in result.entries["s"]]
    assert_entries_match(oracle, entries, prompt, generated, layers=layers, k=20)
