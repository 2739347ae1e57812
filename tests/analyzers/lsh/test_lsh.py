"""The estimator and the cache. Gaussian tensors test shapes, masks and causality, never quality."""

import copy
import os
import pickle
import subprocess
import sys
import weakref
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from analyzers import LSHAttention, LSHKVCache
from analyzers.lsh import attention, cpu, index, sampling

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
DTYPES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def tensors(length, queries=None, dtype=torch.float32, device="cpu", batch=2):
    torch.manual_seed(0)
    shapes = [(batch, 6, queries or length, 24), (batch, 2, length, 24), (batch, 2, length, 16)]
    return [(torch.randn(shape) + 0.5).to(device, dtype) for shape in shapes]


def exact(q, k, v, mask=None):
    causal = torch.ones(k.shape[2], k.shape[2], device=k.device).tril()[-q.shape[2] :].log()
    added = causal + (0 if mask is None else mask if mask.is_floating_point() else mask.log())
    wide = (x.double() for x in (q, k, v, added))
    return F.scaled_dot_product_attention(*wide, enable_gqa=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masking", ["none", "padding", "additive"])
def test_a_ratio_of_one_is_exact_attention(device, dtype, masking):
    q, k, v = tensors(300, 290, dtype, device)
    mask = {
        "none": None,
        "padding": (torch.arange(300) >= torch.tensor([[0], [30]]))[:, None, None],
        "additive": torch.randn(6, 290, 300).masked_fill(torch.rand(300) < 0.3, -torch.inf),
    }[masking]
    mask = mask if mask is None else mask.to(device)
    output = LSHAttention(sample_ratio=1.0, recent=8).attention(q, k, v, mask)
    assert output.dtype == dtype
    torch.testing.assert_close(output.double(), exact(q, k, v, mask), atol=DTYPES[dtype], rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_no_query_is_moved_by_a_later_or_a_masked_key(device):
    q, k, v = tensors(700, device=device)
    mask, lsh = torch.arange(700, device=device) >= 20, LSHAttention()
    before = lsh.attention(q, k, v, mask)
    for x in (k, v):
        x[:, :, 500:], x[:, :, :20] = 50, -50
    after = lsh.attention(q, k, v, mask)
    assert torch.equal(before[:, :, :500], after[:, :, :500])
    assert not torch.allclose(before[:, :, 500], after[:, :, 500])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_the_queries_that_read_it(poison):
    (q, k, v), lsh = tensors(300), LSHAttention()
    before, read = lsh.attention(q, k, v), lsh.build_index(k).query(q)[..., 100]
    v[:, :, 100] = poison
    after = lsh.attention(q, k, v)
    assert torch.equal(after[~read], before[~read])
    assert not after[read].isfinite().any()


def test_a_mask_and_values_may_be_wider_than_the_keys():
    (q, k, v), mask = tensors(100, 1), torch.randn(100).double()
    cache = LSHKVCache(sample_ratio=1)
    cache.update(k, v.double(), 0)
    for each in (mask, None):
        found = cache.attention_with_lsh(q, 0, each)
        torch.testing.assert_close(found, exact(q, k, v, each).float())


def test_a_broadcast_mask_is_not_written_out():
    mask = attention.full_mask(torch.zeros(1, 8, 1, 1000), torch.zeros(1, 8, 1000, 4), 1000)
    with torch.profiler.profile(profile_memory=True) as profile:
        attention.real_keys(mask)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000


@pytest.mark.parametrize("settings", [(), (4, 64, 0.25), (12, 128, 0.15), (250, 1, 0.1, 0, 7)])
def test_query_tells_the_keys_that_attention_reads_and_they_are_the_ratio(settings):
    lsh, (q, k, _) = LSHAttention(*settings), tensors(1500, 5)
    read = lsh.build_index(k).query(q)
    weights = lsh.attention(q, k, torch.eye(1500).expand(2, 2, -1, -1))
    assert torch.equal(weights > 0, read)
    assert read[..., :4].all()
    assert read[:, :, -1, 1500 - lsh.recent :].all()
    assert not read[:, :, 0, 1496:].any()
    assert (read.float().mean(-1) - lsh.sample_ratio).abs().max() < 0.03
    assert read.float().mean() == pytest.approx(lsh.sample_ratio, abs=0.003)


@pytest.mark.parametrize("tables", [4, 150])
def test_a_keys_chance_is_how_often_it_is_read(tables):
    (q, k, _), position = tensors(400, 1, batch=1), torch.tensor([399])
    products, read, chances = q @ k.repeat_interleave(3, 1).mT, [], []
    for seed in range(300):
        built = LSHAttention(tables, seed=seed).new_index()
        built.extend(k, None, k.device)
        chosen = sampling.sample(
            built, built.all_codes(), q, position, torch.ones(1, 400).bool(), 0.3, 8
        )
        read.append(chosen.read.float())
        chances.append(sampling.log_chances(built, q, products, chosen).exp())
    often, chance = torch.stack(read).mean(0), torch.stack(chances).mean(0)
    assert chance.std() > 0.1
    assert (often - chance).abs().mean() < 0.025  # the noise of 300 draws is 0.02


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("settings", [(), (8, 64, 0.2), (100, 32, 0.05, 0, 3), (20, 32, 1.0)])
@pytest.mark.slow
def test_a_step_from_the_sorted_tables_equals_the_reference(dtype, settings, monkeypatch):
    length, lsh = 2 * index.PAGE + 700, LSHAttention(*settings)
    q, k, v = tensors(length, 1, dtype)
    mask = (torch.arange(length) >= torch.tensor([[0], [9000]]))[:, None, None]
    cache = LSHKVCache(lsh)
    cache.update(k, v, 0)
    found = cache.attention_with_lsh(q, 0, mask)
    assert cache.layers[0].index.order.length == 2
    monkeypatch.setattr(cpu, "CARRIERS", {})
    expected = cache.attention_with_lsh(q, 0, mask)
    # A cosine at the edge of its step in the table may fall either way.
    torch.testing.assert_close(found, expected, atol=max(DTYPES[dtype], 2e-4), rtol=0)


def test_sorted_tables_replace_the_codes_and_take_under_a_third_of_the_cache():
    k, v = torch.randn(2, 1, 1, 3 * index.PAGE + 100, 128).bfloat16()
    built = LSHAttention.for_context(100_000).new_index()
    built.extend(k, None, k.device)
    codes = built.all_codes()
    built.sort_pages(cpu.sort, k.device)
    assert (built.order.length, built.codes.length) == (3, 100)
    assert torch.equal(built.all_codes(), codes)
    assert built.nbytes < (k.nbytes + v.nbytes) / 3


@pytest.mark.parametrize(
    ("context", "length", "key_heads", "samples"),
    [
        (8192, 30_000, 8, False),
        (10**5, 9000, 32, False),
        (10**5, 30_000, 1, False),
        (10**5, 30_000, 8, True),
    ],
)
def test_for_context_attends_exactly_where_sampling_would_be_slower(
    context, length, key_heads, samples
):
    k, v = torch.randn(2, 1, key_heads, length, 64)
    q, cache = torch.randn(1, key_heads, 1, 64), LSHKVCache(LSHAttention.for_context(context))
    cache.update(k, v, 0)
    error = (cache.attention_with_lsh(q, 0) - F.scaled_dot_product_attention(q, k, v)).abs().max()
    assert (bool(error > 1e-5), bool(cache.layers[0].index.length)) == (samples, samples)


@pytest.mark.parametrize(
    ("batch", "length", "group", "samples"),
    [
        (1, 98_304, 4, True),
        (1, 98_304, None, False),  # a step that is not replayed
        (1, 98_304, 8, False),
        (1, 40_000, 4, False),
        (4, 16_384, 4, True),
        (7, 98_304, 16, False),
    ],
)
def test_for_context_samples_on_a_gpu_only_where_that_saves_enough(batch, length, group, samples):
    with FakeTensorMode():
        k = torch.empty(batch, 8, length, 128, dtype=torch.bfloat16, device="cuda")
        assert LSHAttention.for_context(10**5).samples(k, k, group) == samples


@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("masking", ["none", "padding", "additive"])
def test_an_exact_layer_is_exact(queries, masking):
    (q, k, v), cache = tensors(50, queries), LSHKVCache(exact_layers=[0])
    padding = (torch.arange(50) >= torch.tensor([[0], [9]]))[:, None, None]
    mask = {"none": None, "padding": padding, "additive": torch.randn(6, queries, 50)}[masking]
    cache.update(k, v, 0)
    torch.testing.assert_close(cache.attention_with_lsh(q, 0, mask), exact(q, k, v, mask).float())


def test_numba_takes_torchs_count_of_threads_and_leaves_it_alone():
    code = (
        "import numba, torch; from analyzers.kernels import cpu; torch.set_num_threads(2);"
        "cpu.use_torch_threads(); print(torch.get_num_threads(), numba.get_num_threads())"
    )
    env = os.environ | {"NUMBA_NUM_THREADS": "5"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env).split() == [b"2", b"2"]


def test_a_cache_hashes_each_key_once_however_they_come(monkeypatch):
    (q, k, v), hashed, real = tensors(600), [], index.Index.hash
    monkeypatch.setattr(index.Index, "hash", lambda s, x: hashed.append(x.shape) or real(s, x))
    cache, outputs = LSHKVCache(recent=5), []
    for start, stop in [(0, 1), (1, 200), *((n, n + 1) for n in range(200, 600))]:
        cache.update(k[:, :, start:stop], v[:, :, start:stop], 3)
        outputs.append(cache.attention_with_lsh(q[:, :, start:stop], 3))
    assert 595 <= cache.layers[3].index.length <= 600
    keys = [shape[2] for shape in hashed if len(shape) == 4 and shape[2] not in (3, 3 * 199)]
    assert sum(keys) == cache.layers[3].index.length
    assert all(map(torch.equal, cache.get(3), (k, v)))
    errors = (torch.cat(outputs, 2) - LSHAttention(recent=5).attention(q, k, v)).abs().amax(-1)
    assert (errors > 1e-3).float().mean() < 0.01  # rounding flips a bit of a code now and then


def test_a_cache_follows_a_crop_and_a_reorder():
    (q, k, v), cache = tensors(500, 1), LSHKVCache()
    cache.update(k, v, 0)
    cache.attention_with_lsh(q, 0)
    cache.crop(-100)
    cache.reorder_cache(torch.tensor([1, 0]))
    expected = LSHAttention().attention(q, k.flip(0)[:, :, :400], v.flip(0)[:, :, :400])
    torch.testing.assert_close(cache.attention_with_lsh(q, 0), expected, atol=1e-3, rtol=0)


def test_what_inference_mode_made_serves_outside_it():
    (q, k, v), cache = tensors(500, 1), LSHKVCache(seed=77)
    with torch.inference_mode():
        cache.update(k[:, :, :499], v[:, :, :499], 0)
        cache.attention_with_lsh(q, 0)
    cache.update(k[:, :, 499:], v[:, :, 499:], 0)
    expected = cache.lsh.attention(q.requires_grad_(), k, v)
    torch.testing.assert_close(cache.attention_with_lsh(q, 0), expected, atol=1e-3, rtol=0)


def test_a_cache_can_be_copied_and_saved_and_is_freed_at_once():
    (q, k, v), cache = tensors(500, 1), LSHKVCache()
    cache.update(k, v, 0)
    expected = cache.attention_with_lsh(q, 0)
    for twin in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert torch.equal(twin.attention_with_lsh(q, 0), expected)
    keys = weakref.ref(cache.get(0)[0])
    del cache
    assert keys() is None


@pytest.mark.gpu
def test_the_split_keeps_keys_on_the_cpu_and_answers_on_the_gpu():
    (q, k, v), cache = tensors(9000, 1, device="cuda"), LSHKVCache(device="cpu", sample_ratio=1)
    cache.update(k, v, 0)
    torch.testing.assert_close(cache.attention_with_lsh(q, 0), exact(q, k, v).float())
    assert cache.get(0)[0].is_cpu
    assert cache.layers[0].index.order.tensor.is_cpu


@pytest.mark.gpu
def test_the_split_gives_what_a_cache_on_the_gpu_does():
    """Through a growth, a newly sorted page, a mask that no kernel takes, a copy and a crop."""
    q, k, v = tensors(2 * index.PAGE + 100, 1, torch.bfloat16, "cuda")
    shown = (torch.arange(k.shape[2]) >= torch.tensor([[0], [30]]))[:, None, None].cuda()

    def outputs(cache):
        for start, stop in pairwise([0, 9000, 9001, k.shape[2] - 1, k.shape[2]]):
            cache.update(k[:, :, start:stop], v[:, :, start:stop], 0)
            yield cache.attention_with_lsh(q, 0, shown[..., :stop])
        assert cache.layers[0].index.order.length == 2
        yield cache.attention_with_lsh(q, 0, shown.float().log())
        yield copy.deepcopy(cache).attention_with_lsh(q, 0)
        cache.crop(-500)
        yield cache.attention_with_lsh(q, 0)

    split = LSHKVCache(device="cpu")
    torch.testing.assert_close([*outputs(split)], [*outputs(LSHKVCache())], atol=0, rtol=0)
    assert all(part.is_cpu for part in split.get(0))


Q, K, V = tensors(10)


def filled():
    cache = LSHKVCache()
    cache.update(K, V, 1)
    return cache


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        *(
            (lambda r=r: LSHAttention(sample_ratio=r), "^sample_ratio")
            for r in (0, 1.1, torch.nan, "1")
        ),
        (lambda: LSHAttention(0), "^num_hashes"),
        (lambda: LSHAttention(8, 2.5), "^bucket_size"),
        (lambda: LSHAttention(recent=-1), "^recent"),
        (lambda: LSHAttention.for_context(0), "^n must"),
        (lambda: LSHAttention().query(Q), "build_index"),
        (lambda: LSHAttention().build_index(K[:, :, :0]), "^k must"),
        (lambda: LSHAttention().build_index(K).query(Q[..., :8]), "^q must have the batch and dim"),
        (lambda: LSHAttention().attention(Q[0], K, V), "^q must be"),
        (lambda: LSHAttention().attention(Q[:, :5], K, V), "^q must have a multiple"),
        (lambda: LSHAttention().attention(Q, K[:, :, :9], V[:, :, :9]), "^q must have no more"),
        (lambda: LSHAttention().attention(Q, K, V[:, :, :9]), "^v must"),
        (lambda: LSHAttention().attention(Q, K.half(), V), "one dtype"),
        (lambda: LSHAttention().attention(Q, K, V, torch.ones(3)), "^mask must"),
        (lambda: LSHKVCache().attention_with_lsh(Q, 0), "empty at layer_idx 0"),
        *((lambda n=n: LSHKVCache(exact_layers=n), "exact_layers") for n in (0, "0,1", [-1])),
        (lambda: filled().update(K, V, -1), "^layer_idx"),
        (lambda: filled().get("1"), "^layer_idx"),
        (lambda: filled().attention_with_lsh(Q, 1, [True] * 10), "^mask must"),
        (lambda: filled().get(0), "empty at layer_idx 0"),
        (lambda: filled().update(K[:1], V[:1], 1), "^key_states must"),
        (lambda: filled().attention_with_lsh(Q[:1], 1), "^query must"),
    ],
)
def test_a_bad_argument_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
