import json
import re
import shutil
from contextlib import suppress

import anthropic
import psutil
import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file

from tests.support.collector import Collector
from tests.support.harness import SMOL, controller_of, frozen, serving, wait_until

API_KEY, OPERATOR_KEY = "api-5f1c09", "operator-77d2b3"
SECOND_KEY, SCRAPE_TOKEN = "api-90ab11", "scrape-3c4d5e"
FLAGS = [
    *("--dtype=float32", "--interval=4", "--policy=policy.yaml", "--served-model-name=smol"),
    *("--max-model-len=2048", "--enable-auto-tool-choice", "--tool-call-parser=hermes"),
    *(f"--api-key={API_KEY}", f"--api-key={SECOND_KEY}", f"--scrape-token={SCRAPE_TOKEN}"),
    *("--keep-text", "--enable-scale-out", "--return-attention-tokens"),
    *("--record=recording", "--record-flagged"),
    *("--enable-lora", "--lora-target-modules=q_proj", "--lora-modules=tuned=adapter"),
]
# The inspector's first tests run under this. The others edit the file.
POLICY = """
mode: enforce
timeout_seconds: 60
rules:
  - {name: injection, signal: injection.score, false_positive_rate: 0.01, action: block}
  - {name: <i>long</i>, signal: svd.trend, above: -1000, action: flag}
"""
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
MARKUP = "body :is(img, b, i, script)"


@pytest.fixture(scope="package")
def collector():
    with Collector() as collector:
        yield collector


def save_adapter(folder):
    """A LoRA adapter in PEFT's format, of one layer's queries."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name, draw = (
        "base_model.model.model.layers.7.self_attn.q_proj",
        torch.Generator().manual_seed(0),
    )
    shapes = {f"{name}.lora_A.weight": (8, 576), f"{name}.lora_B.weight": (576, 8)}
    weights = {key: torch.randn(shape, generator=draw) / 10 for key, shape in shapes.items()}
    save_file(weights, folder / "adapter_model.safetensors")


@pytest.fixture(scope="package")
def server(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("enforce")
    (folder / "policy.yaml").write_text(POLICY)
    env = {"HEADWATCH_OPERATOR_KEY": OPERATOR_KEY, **collector.environment("http")}
    env["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
    save_adapter(folder / "adapter")
    with serving(SMOL, FLAGS, folder, env) as server:
        server.http.headers["Authorization"] = f"Bearer {OPERATOR_KEY}"
        server.openai.api_key = OPERATOR_KEY
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key=API_KEY, max_retries=0)
        server.policy = folder / "policy.yaml"
        server.recording = folder / "recording"
        yield server
        server.wait_until_idle()
    assert not re.search(f"{API_KEY}|{OPERATOR_KEY}|{SCRAPE_TOKEN}", server.log.read_text())


@pytest.fixture
def analyzer(server):
    """To be killed. Its successor starts only after the test, and is ready for the next one."""
    (analyzer,) = server.actors("Analyzer")
    server.wait_until_idle()  # a server's first scrape needs the controller
    with frozen(controller_of(server)):
        yield analyzer
        with suppress(psutil.NoSuchProcess):  # a test that has failed may have left it frozen
            analyzer.kill()
        wait_until(lambda: server.http.get("/health").status_code == 503)
    wait_until(lambda: server.http.get("/health").status_code == 200, 180)
    (choice,) = server.complete("Once upon a time", 2)["choices"]
    assert (choice["finish_reason"], choice["monitor"]["status"]) == ("length", "checked")


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


@pytest.fixture
def page(browser, server):
    with browser.new_context() as context:
        page, errors, addresses = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(f"{server.url}/monitor")
        yield page
        assert not errors
        assert all(address.startswith((server.url, "data:")) for address in addresses)
        assert (page.title(), page.locator(MARKUP).count()) == ("Headwatch", 0)
