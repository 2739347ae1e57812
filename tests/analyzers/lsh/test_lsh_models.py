"""LSH attention on SmolLM2's real tensors, and in `generate`. With -s it prints its figures."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    BertConfig,
    BitNetConfig,
    Gemma2Config,
    LlamaConfig,
    T5Config,
)

from analyzers import LSHAttention, LSHKVCache
from analyzers.lsh import index, sampling
from analyzers.lsh.cache import lsh_attention_forward
from pipelines.errors import UserError
from serving.cli.arguments import parse
from serving.cli.commands.tune_lsh import read_text, tune
from tests.support.harness import HEADWATCH, SHAPE, SMOL, save_tiny_model

pytestmark = pytest.mark.slow
LAYERS = (7, 15, 22, 29)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def tensors():
    """The last 32 queries, the keys and the values of 36 heads, on 2,048 tokens of prose."""
    found = []

    def attend(module, q, k, v, *args, **options):
        if module.layer_idx in LAYERS:
            found.append((q[:, :, -32:], k, v))
        return lsh_attention_forward(module, q, k, v, *args, **options)

    tokens = AutoTokenizer.from_pretrained(SMOL).encode(read_text(None, 0)[:20_000])[:2048]
    model = AutoModel.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="lsh")
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setitem(AttentionInterface._global_mapping, "lsh", attend)
        model(torch.tensor([tokens]), use_cache=False)
    return [torch.cat(each) for each in zip(*found, strict=True)]


def error(output, q, k, v):
    causal = torch.ones(2048, 2048).tril()[-32:].bool()
    exact = F.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), causal, enable_gqa=True
    )
    return ((output - exact).norm(dim=-1) / exact.norm(dim=-1)).median().item()


@pytest.mark.parametrize(
    ("settings", "most_read", "most_error"),
    [({}, 0.22, 0.06), ({"sample_ratio": 0.06}, 0.08, 0.19)],
)
def test_error_and_keys_read(tensors, settings, most_read, most_error):
    (q, k, v), lsh = tensors, LSHAttention(**settings)
    read = lsh.build_index(k).query(q).sum(-1) / torch.arange(2017, 2049)
    found = error(lsh.attention(q, k, v), q, k, v)
    print(f"{lsh}: reads {read.mean():.1%} with an error of {found:.3f}")
    assert read.mean() <= most_read
    assert found <= most_error


@pytest.mark.parametrize("part", ["centring", "correction"])
def test_each_part_of_the_estimator_lowers_the_error(tensors, part, monkeypatch):
    whole = error(LSHAttention().attention(*tensors), *tensors)
    if part == "centring":
        real = index.Index._add_centres
        monkeypatch.setattr(index.Index, "_add_centres", lambda s, new, *a: real(s, new * 0, *a))
    else:
        monkeypatch.setattr(sampling, "log_chances", lambda *_: 0)
    without = error(LSHAttention().attention(*tensors), *tensors)
    print(f"{whole:.3f}, and without the {part} {without:.3f}")
    assert without > 1.4 * whole


def test_a_cache_filled_token_by_token_has_the_same_error(tensors):
    (q, k, v), cache, outputs = tensors, LSHKVCache(), []
    for n in range(2048):
        cache.update(k[:, :, n : n + 1], v[:, :, n : n + 1], 0)
        if n >= 2016 or n % 50 == 0:  # which also brings the index up to date
            outputs.append(cache.attention_with_lsh(q[:, :, [max(0, n - 2016)]], 0))
    at_once = error(LSHAttention().attention(q, k, v), q, k, v)
    assert error(torch.cat(outputs[-32:], 2), q, k, v) == pytest.approx(at_once, rel=0.02)


@pytest.fixture(scope="module")
def bitnet():
    torch.manual_seed(0)
    config = BitNetConfig(**SHAPE, bos_token_id=1, pad_token_id=0)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.model.layers.named_parameters():
        if name.endswith("proj.weight"):  # ternary, with one scale
            scale = weight.data.abs().mean()
            weight.data = (weight.data / scale).round().clamp(-1, 1) * scale
    return model


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_on_a_padded_batch(bitnet, beams):
    ids = torch.randint(10, 500, (2, 300), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(300) >= torch.tensor([[0], [40]])).long()

    def generate(implementation, cache=None):
        bitnet.set_attn_implementation(implementation)
        options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        options |= {"attention_mask": mask, "num_beams": beams, "cache": cache}
        return torch.stack(bitnet.generate(ids, **options).logits)

    exact, sampled = generate("sdpa"), generate("lsh", LSHKVCache())
    for cache in (LSHKVCache(sample_ratio=1.0), LSHKVCache(exact_layers=range(4))):
        torch.testing.assert_close(generate("lsh", cache), exact, atol=1e-4, rtol=0)
    assert torch.equal(sampled[0], exact[0]), "the prefill is not exact"
    assert not torch.allclose(sampled[1], exact[1], atol=1e-2)
    with pytest.warns(UserWarning, match="LSHKVCache"):
        torch.testing.assert_close(generate("lsh")[1], sampled[1], atol=0.02, rtol=0)


def test_what_sampling_would_ignore_is_refused():
    q, k, v = torch.randn(3, 1, 2, 1, 8)
    cache = LSHKVCache()
    k, v = cache.update(k, v, 0)
    output, _ = lsh_attention_forward(None, q, k, v, attention_mask=None)
    torch.testing.assert_close(output, v.transpose(1, 2))
    with pytest.raises(ValueError, match="alters values"):
        lsh_attention_forward(None, q, k, 2 * v, None)
    with pytest.raises(ValueError, match="position_bias"):
        lsh_attention_forward(None, q, k, v, None, position_bias=torch.zeros(1, 2, 1, 1))


@pytest.fixture
def tune_tiny(tmp_path, monkeypatch):
    """Tunes the model in the folder "tiny", which a test may change first."""
    monkeypatch.chdir(tmp_path)
    save_tiny_model("tiny", config=LlamaConfig(**SHAPE | {"num_hidden_layers": 1}))
    Path("text").write_text(" ".join(f"w{10 + n * n % 480}" for n in range(512)))
    return lambda *flags: tune(parse(["tune-lsh", "tiny", "--text=text", *flags]))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (Gemma2Config(**SHAPE), "softcap"),
        (BertConfig(**SHAPE), "no causal"),
        (T5Config(vocab_size=500, d_model=32, d_ff=32, num_layers=1), "no decoder"),
        (LlamaConfig(**SHAPE | {"max_position_embeddings": 256}), "no decoder for 512"),
    ],
)
def test_tune_lsh_refuses_a_model_that_it_cannot_serve(tune_tiny, config, cause):
    AutoModel.from_config(config).save_pretrained("tiny")
    with pytest.raises(UserError, match=cause):
        tune_tiny()


def test_tune_lsh_explains_what_it_cannot_do(tune_tiny, capsys):
    tune_tiny("--max-error=1e-9")
    assert "No layer is within" in capsys.readouterr().out
    with pytest.raises(UserError, match="--tokens"):
        tune_tiny(f"--tokens={10**20}")
    Path("tiny/model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="cannot load the model"):
        tune_tiny()


def test_tune_lsh_advises_settings_that_the_cache_takes(tmp_path):
    (tmp_path / "text").write_text(" ".join(f"w{10 + n * n % 480}" for n in range(600)))
    command = [HEADWATCH, "tune-lsh", save_tiny_model(tmp_path / "tiny"), "--text=text", "--json"]
    done = subprocess.run(
        [*command, "--max-error=0.6"], cwd=tmp_path, capture_output=True, check=True
    )
    result = json.loads(done.stdout)
    assert result["tokens"] == 600
    assert result["read"] < 1
    assert LSHKVCache(**result["advice"]).lsh.sample_ratio <= 0.25
    assert all(curve[0]["error"] > curve[-1]["error"] for curve in result["curves"].values())
    assert (tmp_path / "lsh.png").read_bytes().startswith(b"\x89PNG")
