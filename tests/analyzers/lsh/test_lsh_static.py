"""`LSHKVCache` as a static cache, in `generate`, against the reference."""

import copy
import io
import pickle

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import (
    AutoModelForCausalLM,
    CompileConfig,
    DeepseekV3Config,
    Gemma3TextConfig,
    LlamaConfig,
)

from analyzers import LSHAttention, LSHKVCache
from analyzers.lsh import attention, static, step
from analyzers.lsh.index import PAGE
from tests.support.harness import LATENT_SHAPE, SHAPE

pytestmark = pytest.mark.slow
SMALL = SHAPE | {"num_hidden_layers": 2, "head_dim": 16, "hidden_size": 64, "pad_token_id": 0}
SMALL |= {"intermediate_size": 64, "max_position_embeddings": 2 * PAGE, "initializer_range": 0.2}
TOKENS = torch.randint(10, 500, (2, 2 * PAGE), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    """A test that has configured vLLM for the CPU has turned it off."""
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)


def new_model(config=None, device="cpu"):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config or LlamaConfig(**SMALL), attn_implementation="lsh"
    )
    return model.eval().to(device)


def logits(model, cache, prompt, steps, padding=40, **options):
    """[steps, batch, vocabulary] of a padded batch, which is made to go on with `TOKENS`."""
    mask = (torch.arange(prompt) >= torch.tensor([[0], [padding]])).long()
    options |= {"attention_mask": mask.to(model.device), "max_new_tokens": steps, "cache": cache}
    options |= {"prefix_allowed_tokens_fn": lambda row, ids: [int(TOKENS[row, len(ids)])]}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(TOKENS[:, :prompt].to(model.device), **options).logits)


def share_alike(found, expected):
    """Rounding now and then flips a bit of a code, and with it a key of the sample."""
    return ((found - expected).abs().amax(-1) < 2e-3).float().mean()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_steps_equal_the_reference_across_a_growth(device, monkeypatch):
    model, lsh, prompt = new_model(device=device), LSHAttention(12, 128, 0.1), PAGE - 150
    config = CompileConfig(fullgraph=True)
    if device == "cpu":  # where there are no CUDA graphs, and Inductor would only take time
        config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        config._compile_all_devices = True
    torch.compiler.reset()
    counters.clear()
    cache = LSHKVCache(lsh, max_cache_len=PAGE)
    found = logits(model, cache, prompt, 301, compile_config=config)
    assert counters["stats"]["unique_graphs"] == 2, "one graph for each size of the cache"
    assert not counters["inductor"]["cudagraph_skips"]
    assert (cache.get_seq_length(), cache.get(1)[0].shape[2]) == (prompt + 300,) * 2
    index = cache.layers[1].index
    assert (index.order.length, index.length > prompt + 300 - lsh.recent) == (1, True)

    logits(model, LSHKVCache(lsh, max_cache_len=PAGE), 500, 3, compile_config=config)
    assert counters["stats"]["unique_graphs"] == 2, "another cache of that size needs no other"
    monkeypatch.setattr(step, "has_kernels", lambda *_: False)
    assert share_alike(found, logits(model, LSHKVCache(lsh), prompt, 301)) > 0.97
    exact = logits(model, LSHKVCache(exact_layers=(0, 1)), prompt, 20)
    assert share_alike(found[1:20], exact[1:]) == 0


def test_keys_that_were_never_indexed_are_read(monkeypatch):
    """As when a program compiles the model itself, so that nothing runs between its steps."""
    (q, k, v), cache = torch.randn(3, 1, 1, 400, 8), LSHKVCache(recent=2, max_cache_len=400)
    cache.update(k[:, :, :300], v[:, :, :300], 0)
    cache.get_mask_sizes(1, 0)
    monkeypatch.setattr(type(cache.layers[0]), "prepare", lambda *_: None)
    for n in range(300, 400):
        keys, _ = cache.update(k[:, :, n : n + 1], v[:, :, n : n + 1], 0)
    found = cache.layers[0].step.attend(q[:, :, -1:], keys, None, None)
    expected = LSHAttention(recent=100).attention(q[:, :, -1:], k, v)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def saved(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "carry", [saved, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache)), None]
)
def test_steps_go_on_in_a_copy_and_after_inference_mode(carry, monkeypatch):
    monkeypatch.setattr(attention, "SHORTEST", 210)
    monkeypatch.setattr(attention, "LEAST_BYTES", 0)
    monkeypatch.setattr(static, "GROWTH", 16)
    torch.manual_seed(0)
    (q, k, v), lsh = torch.randn(3, 1, 2, 400, 8), LSHAttention(20, recent=8, only_if_faster=True)
    cache = LSHKVCache(lsh, max_cache_len=512)
    cache.update(k[:, :, :200], v[:, :, :200], 0)
    for n in range(200, 400):
        if n == 230:
            assert cache.layers[0].step.lookup
            cache = carry(cache) if carry else cache
        with torch.inference_mode(not carry and 205 < n < 230):
            cache.get_mask_sizes(1, 0)
            keys, _ = cache.update(k[:, :, n : n + 1], v[:, :, n : n + 1], 0)
    found = cache.layers[0].step.attend(q[:, :, -1:], keys, None, None)
    torch.testing.assert_close(found, lsh.attention(q[:, :, -1:], k, v), atol=1e-3, rtol=0)


@pytest.mark.parametrize("sliding", [False, True])
def test_a_static_cache_does_what_a_dynamic_one_does(sliding):
    kinds = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    model = new_model(Gemma3TextConfig(**SMALL, **kinds) if sliding else None)

    def conversation(cache):
        with torch.inference_mode():
            first = logits(model, cache, 200, 40)
        first = torch.cat([first, logits(model, cache, 240, 40)])
        cache = copy.deepcopy(cache)
        first = torch.cat([first, logits(model, cache, 280, 40)])
        second = logits(model, cache, 400, 10)  # a further prompt
        cache.crop(-30)
        third = logits(model, cache, 380, 10)  # of one token
        assert [bool(layer.index.length) for layer in cache.layers] == [False, True]
        cache.reset()
        return torch.cat([first, second, third, logits(model, cache, 1, 5, padding=0)])

    settings = {"exact_layers": [] if sliding else [0], "num_hashes": 20, "recent": 8}
    found = conversation(LSHKVCache(max_cache_len=512, **settings))
    assert share_alike(found, conversation(LSHKVCache(**settings))) > 0.97


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_for_context_begins_to_sample_once_there_are_enough_keys(device, monkeypatch):
    monkeypatch.setattr(attention, "LEAST_SAVED_BYTES", 0)
    monkeypatch.setattr(attention, "SHORTEST", 120)
    monkeypatch.setattr(attention, "LEAST_BYTES", 0)
    monkeypatch.setattr(static, "GROWTH", 32)
    model = new_model(device=device)
    cache = LSHKVCache(LSHAttention.for_context(5000), max_cache_len=5000)
    found, exact = (
        logits(model, cache, 100, 60),
        logits(model, LSHKVCache(exact_layers=(0, 1)), 100, 60),
    )
    assert cache.layers[0].group == 2
    assert (share_alike(found[:33], exact[:33]), share_alike(found[33:], exact[33:])) == (1, 0)


def test_your_own_calls_give_what_they_do_on_a_dynamic_cache():
    (q, k, v), visible = torch.randn(3, 1, 2, 500, 8), torch.arange(500) >= 100
    k[:, :, :100] += 9
    outputs = []
    for cache in (LSHKVCache(), LSHKVCache(max_cache_len=600)):
        cache.update(k[:, :, :499], v[:, :, :499], 0)
        assert torch.equal(cache.update(k[:, :, 499:], v[:, :, 499:], 0)[0], k)
        outputs.append(cache.attention_with_lsh(q[:, :, 499:], 0, visible))
    assert torch.equal(*outputs)


def test_what_a_static_cache_refuses():
    config = CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    with pytest.raises(ValueError, match="disable_compile"):
        logits(
            new_model(),
            LSHKVCache(max_cache_len=99),
            50,
            3,
            prefill_chunk_size=20,
            compile_config=config,
        )
    torch.compiler.reset()
    with pytest.raises(ValueError, match="cannot follow this model"):
        logits(
            new_model(DeepseekV3Config(**LATENT_SHAPE | {"num_hidden_layers": 1})),
            LSHKVCache(max_cache_len=99),
            50,
            3,
        )
    with pytest.raises(ValueError, match="beam search"):
        logits(new_model(), LSHKVCache(max_cache_len=99), 50, 3, num_beams=2)
    with pytest.raises(ValueError, match="leave out device"):
        LSHKVCache(max_cache_len=99, device="cpu")
    with pytest.raises(ValueError, match=r"^max_cache_len"):
        LSHKVCache(max_cache_len=0)


@pytest.mark.gpu
def test_a_split_cache_generates_what_one_on_the_gpu_does():
    model, lsh = new_model(device="cuda"), LSHAttention(12, 128, 0.1)
    split, whole = LSHKVCache(lsh, device="cpu"), LSHKVCache(lsh)
    assert share_alike(*(logits(model, cache, PAGE - 20, 100) for cache in (split, whole))) == 1
    assert split.layers[1].index.order.tensor.is_pinned()
