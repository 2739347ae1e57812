"""Speculative decoding: only accepted tokens become rows."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from prometheus_client import REGISTRY

from serving.engine.capture import CaptureConfig
from serving.engine.config import configure
from serving.settings.model import Settings
from tests.serving.engine.worker.bare_engine import assert_greedy, assert_rows, run_load
from tests.support import interpreted
from tests.support.drafts import save_speculating_model
from tests.support.oracle import Oracle


def speculate(model, flags, folder):
    """In a process of its own, as vLLM chooses its platform once."""
    config = configure(Settings(model=model, layers="all", vllm_flags=flags))
    capture = CaptureConfig(
        layers=config.layers, heads=config.heads, interval=4, spare_bytes=2**24, folder=folder
    )
    prefix = (draw := random.Random(0)).choices(range(10, 500), k=70)
    prompts = [prefix * (i < 2) + draw.choices(range(10, 500), k=5 + 3 * i) for i in range(5)]
    outputs, rows, layout, engine = run_load(
        config, capture, prefix, prompts, range(40, 45), against_stock=torch.cuda.is_available()
    )
    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    counts = {sample.name.removeprefix("vllm:"): sample.value for sample in samples}
    rows = {name: torch.stack(each).float().numpy() for name, each in rows.items()}
    return outputs, rows, layout, engine, counts


@pytest.mark.parametrize(
    ("method", "device"),
    [
        *(("eagle", "cpu"), ("mtp", "cpu")),  # n-grams are in `system/test_speculation.py`
        *(pytest.param(each, "cuda", marks=pytest.mark.gpu) for each in ("ngram", "eagle", "mtp")),
    ],
)
@pytest.mark.slow
def test_rows_are_those_of_the_accepted_tokens(method, device, tmp_path, monkeypatch):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("vLLM takes the GPU")
    exact = device == "cpu"
    dtype = "float32" if exact else "bfloat16"
    model, flag = save_speculating_model(tmp_path, method, getattr(torch, dtype))
    flags = [flag, f"--dtype={dtype}", "--max-model-len=160", "--max-num-batched-tokens=64"]
    flags += ["--max-num-seqs=8", "--block-size=16", "--num-gpu-blocks-override=16"]
    if exact:
        monkeypatch.syspath_prepend(interpreted.HERE)  # `spawn` passes this on, and not PYTHONPATH
        for name, value in interpreted.ENVIRONMENT.items():
            monkeypatch.setenv(name, value)
    else:  # or vLLM measures the GPU's free memory, which other tests change
        flags.append("--kv-cache-memory-bytes=200000000")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        done = pool.submit(speculate, model, [*flags, "--gpu-memory-utilization=0.05"], tmp_path)
        outputs, rows, layout, engine, counts = done.result()

    accepted = counts["spec_decode_num_accepted_tokens_total"]
    assert 10 < accepted < counts["spec_decode_num_draft_tokens_total"] - 10
    assert min(counts["num_preemptions_total"], outputs[0].num_cached_tokens) > 0
    assert (engine["async_scheduling"], engine["cuda_graphs"] == "NONE") == (True, exact)
    assert (layout.heads.layers, layout.rotary_measured) == ((0, 1, 2, 3), True)
    oracle = Oracle(model)
    for i, output in enumerate(outputs):
        prompt, generated = output.prompt_token_ids, list(output.outputs[0].token_ids)
        tokens = [*prompt, *generated[:-1]]  # the last step may accept more than `max_tokens`
        assert_greedy(oracle, prompt, generated, exact)
        assert_rows(oracle, layout, torch.from_numpy(rows[f"s{i}"][: len(tokens)]), tokens, exact)
