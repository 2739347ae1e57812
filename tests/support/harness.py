"""A real `headwatch serve` in a process of its own, and tiny models to give it."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    Gemma3TextConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from serving.embedded.ports import free_ports
from tests.support.models import GPT2, SMOL  # noqa: F401

HEADWATCH = str(Path(sys.executable).with_name("headwatch"))
START_SECONDS = 600
VOCABULARY = 512
POISON = 7  # a token of the tiny model, whose embedding is NaN
WINDOW = 16  # of the sliding-window model
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
}
# What DeepSeek V3 has in place of `head_dim`. The kernels for a GPU take no other sizes.
LATENT_SHAPE = {name: size for name, size in SHAPE.items() if name != "head_dim"} | {
    **{"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 128},
    **{"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    **{"n_group": 1, "topk_group": 1, "initializer_range": 0.03},
    **{"topk_method": "noaux_tc", "scoring_func": "sigmoid"},  # which only vLLM reads
}
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def wait_until(condition, seconds=60, every=0.05):
    """It asks less often as time passes, since a scrape or a list of processes is not cheap."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never came true"
        time.sleep(max(every, min(waited / 8, 0.5)))
    return result


def sliding_config():
    kinds = ["sliding_attention", "full_attention"] * 2
    return Gemma3TextConfig(**SHAPE, sliding_window=WINDOW, layer_types=kinds)


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


@contextmanager
def slowed(*processes):
    """They run for a twentieth of the time, so that a request outlasts what a test does to it."""

    def interrupt():
        while not over.wait(0.005):
            with suppress(psutil.NoSuchProcess), ExitStack() as stack:
                for process in processes:
                    stack.enter_context(frozen(process))
                over.wait(0.1)

    over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        interrupting = thread.submit(interrupt)
        try:
            yield
        finally:
            over.set()
    interrupting.result()


def engine_of(replica):
    (engine,) = [child for child in replica.children() if "EngineCor" in child.name()]
    return engine


def controller_of(server):
    children = server.process.children(recursive=True)
    (controller,) = [child for child in children if child.name().startswith("ray::ServeCont")]
    return controller


def save_tiny_model(folder, dtype=torch.float32, config=None, tags=None):
    """By default a Llama, with grouped queries and seeded weights. Token n is the word "wn".

    With `tags`, which are other words by token, it has a chat template too.
    """
    torch.manual_seed(0)
    config = config or LlamaConfig(**SHAPE)
    model = AutoModelForCausalLM.from_config(config).to(dtype)
    for layer in model.model.layers if config.model_type in ("llama", "gemma3_text") else ():
        # A token's query and key agree. Were they unrelated, their product would cancel to a
        # number that bfloat16 cannot give, and one token's σ₁ is that product.
        queries = layer.self_attn.q_proj.weight.data.view(config.num_key_value_heads, -1, 64, 256)
        layer.self_attn.k_proj.weight.data = (queries.sum(1) / queries.shape[1] ** 0.5).flatten(
            0, 1
        )
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):  # of experts, which would be 0
            bias.data.normal_(std=0.05)
    for layer in model.model.layers if config.model_type == "gemma4_text" else ():
        layer.self_attn.q_norm.weight.data /= (
            8  # its logits have no scale, and would swell rounding
        )
    for layer in model.model.layers if config.model_type == "qwen3_moe" else ():
        layer.mlp.experts.down_proj.data /= 8  # rounding sends a few tokens to another expert
    model.get_input_embeddings().weight.data[POISON] = torch.nan
    model.lm_head.weight.data[[POISON, config.eos_token_id]] = 0  # and so never the likeliest
    model.save_pretrained(folder)
    words = {(tags or {}).get(n, f"w{n}"): n for n in range(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    end = AddedToken("w2", single_word=True, special=True)  # not the start of "w20"
    template = "{% for m in messages %}{{ m.content }} {% endfor %}" if tags else None
    fast = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end, chat_template=template
    )
    fast.save_pretrained(folder)
    return str(folder)


class Client:
    """Of a server that is yet to start, on free ports."""

    def __init__(self):
        self.port, self.metrics_port = free_ports(2)
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=300)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def complete(self, prompt, max_tokens, headers=None, **fields):
        """A greedy completion with its token ids and reports."""
        body = {"temperature": 0, "return_monitor": True, "return_token_ids": True}
        body |= {"prompt": prompt, "max_tokens": max_tokens, **fields}
        response = self.http.post("/v1/completions", json=body, headers=headers)
        assert response.status_code == 200, response.text
        return response.json()

    def reports(self, response_id):
        """Once all have ended."""

        def ended():
            reports = self.http.get(f"/monitor/requests/{response_id}").json().get("reports")
            return reports and all(r["status"] != "running" for r in reports) and reports

        return wait_until(ended)

    def scrape(self):
        page = self.http.get(f"http://127.0.0.1:{self.metrics_port}/metrics").text
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    def samples(self, name):
        return [sample for sample in self.scrape() if sample.name == name]

    def metric(self, name, **labels):
        samples = self.samples(name)
        assert samples, f"there is no metric {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def wait_until_idle(self):
        """Nothing is left in the engine, the relay or the analyzers."""
        ours = ("live_sequences", "queue_depth_bytes", "analyzer_sequences", "analyzer_state_bytes")
        names = {"vllm:num_requests_running", *(f"headwatch_{name}" for name in ours)}

        def idle():
            samples = [sample for sample in self.scrape() if sample.name in names]
            assert {sample.name for sample in samples} == names
            return not any(sample.value for sample in samples)

        wait_until(idle)


class Server(Client):
    def __init__(self, model, flags, folder, env):
        super().__init__()
        self.model = model
        self.log = folder / "log"
        ports = [f"--port={self.port}", f"--metrics-port={self.metrics_port}"]
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                [HEADWATCH, "serve", model, *ports, *flags],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=folder,
                env=os.environ | env,
            )

    def ready(self):
        assert self.process.poll() is None, self.log.read_text()[-8000:]
        return "Headwatch is ready" in self.log.read_text()

    def actors(self, deployment):
        title = f"ServeReplica:headwatch:{deployment}"
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [child] * (title in "".join(child.cmdline()))
        return found

    def engines(self):
        return [engine_of(replica) for replica in self.actors("Replica")]

    def stop(self, number):
        descendants = self.process.children(recursive=True)
        self.process.send_signal(number)
        assert self.process.wait(180) == 0
        assert len(descendants) > 5
        assert not [process for process in descendants if process.is_running()]

    def kill(self):
        """All its processes at once, so that none has a last word."""
        everyone = [self.process, *self.process.children(recursive=True)]
        (folder,) = (each.cwd() for each in everyone if each.name() == "raylet")
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in everyone:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        self.process.wait()
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def serving(model, flags, folder, env=None):
    server = Server(model, flags, folder, env or {})
    try:
        wait_until(server.ready, START_SECONDS)
        yield server
        if server.process.returncode is None:
            server.stop(signal.SIGTERM)
    finally:
        if server.process.poll() is None:
            server.process.terminate()
            server.process.wait(90)
