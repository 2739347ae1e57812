"""Conversations with the tiny model, whose continued turns are held against cold runs."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from analyzers.detectors import network
from analyzers.detectors.syntax import STOP
from pipelines.formats.identity import model_name
from pipelines.formats.profile import Manifest, Origin, Profile
from tests.support.harness import VOCABULARY
from tests.support.load import prompt
from tests.support.oracle import assert_report_matches

SIGNAL = "injection.score"
EVIDENCE = f"rules: [{{name: any, signal: {SIGNAL}, above: 0, action: flag}}]\n"  # always fires


def save_random_profile(model, folder, layers, heads, key_heads, dim=64):
    """Its scores lie near a half, where any wrong row moves them."""
    draw, width = np.random.default_rng(0), len(layers) * (len(heads) + key_heads) * dim
    scales = {"weight": 4 * width**-0.5, "taps": 0.02, "output": 0.1}
    arrays = {
        name: draw.normal(0, scales.get(name, 0.1), shape).astype(np.float32)
        for name, shape in network.shapes(width).items()
    }
    arrays["kinds"] = np.uint8(STOP) * (draw.random(VOCABULARY) < 0.1)
    signals = {SIGNAL: Origin(fitted_on={}, thresholds_from={})}
    watched = {"layers": layers, "heads": heads, "dim": dim}
    manifest = Manifest(model=model_name(model), weights_digest=None, signals=signals, **watched)
    Profile(manifest, {f"{SIGNAL}/{name}": each for name, each in arrays.items()}).save(folder)
    return folder


def message(role, length, seed=None):
    """Without a seed, it is unlike any other."""
    words = " ".join(f"w{token}" for token in prompt(length, seed or uuid.uuid4()))
    return {"role": role, "content": words} | ({"tool_call_id": "c"} if role == "tool" else {})


def reading(choice):
    (fired,) = choice["monitor"]["fired"]
    return fired["value"], (fired["evidence"], fired["passages"])


class Turns:
    """The server has that profile, and `EVIDENCE` as its policy."""

    def __init__(self, server, oracle, **watched):
        self.server, self.oracle, self.watched = server, oracle, watched

    def ask(self, messages, max_tokens=9, **fields):
        body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **fields}
        body |= {"ignore_eos": True, "return_monitor": True, "return_token_ids": True}
        headers = {"X-Session-Id": "turns"}
        answer = self.server.http.post("/v1/chat/completions", json=body, headers=headers)
        (choice,) = (answer := answer.raise_for_status().json())["choices"]
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        text = self.oracle.tokenizer.decode(choice["token_ids"])  # a reasoning parser moves it
        choice["message"] = {"role": "assistant", "content": text}
        return choice | {"prompt": answer["prompt_token_ids"], "cached": cached, "asked": messages}

    def ask_together(self, conversations, max_tokens=9):
        with ThreadPoolExecutor(len(conversations)) as threads:
            return [*threads.map(lambda each: self.ask(each, max_tokens), conversations)]

    @contextmanager
    def counting(self):
        """Gives the rows that were shipped and reused, once its block has ended."""

        def totals():
            return np.array([self.server.metric(f"headwatch_{n}_rows_total") for n in names])

        names, rows = ("shipped", "reused"), SimpleNamespace()
        before = totals()
        yield rows
        rows.shipped, rows.reused = totals() - before

    def check_spectra(self, choice):
        tokens = choice["prompt"], choice["token_ids"]
        assert_report_matches(self.oracle, choice["monitor"], *tokens, **self.watched)

    def check(self, *choices):
        """Against transformers, and against the same prompt under a new cache salt."""
        for choice in choices:
            self.check_spectra(choice)
            with self.counting() as rows:
                cold = self.ask(choice["asked"], 1, cache_salt=uuid.uuid4().hex)
            assert (cold["cached"], rows.reused, rows.shipped) == (0, 0, len(choice["prompt"]))
            (score, evidence), (cold_score, cold_evidence) = reading(choice), reading(cold)
            assert 0.01 < cold_score < 0.99
            assert (score, evidence) == (pytest.approx(cold_score, abs=1e-5), cold_evidence)

    def check_a_tree_of_turns(self):
        start = [message("user", 20), message("tool", 300)]
        first = self.ask(start, 20)
        with self.counting() as rows:  # the next turn, which repeats the answer
            second = self.ask([*start, first["message"], message("tool", 100)])
        assert (rows.reused, rows.shipped) == (339, 101 + 6 + 8)  # with samples and the answer
        with self.counting() as rows:  # a branch from the middle
            branch = self.ask([*start, message("assistant", 9), message("user", 40)])
        assert rows.reused == 312
        with self.counting() as rows:  # an edit of the last message, and then of the first
            late = self.ask([*second["asked"][:-1], message("tool", 90)])
            early = self.ask([message("user", 20), *second["asked"][1:]])
        assert rows.reused == 339
        with self.counting() as rows:
            both = self.ask_together([[*second["asked"], message("tool", n)] for n in (30, 31)], 20)
        assert rows.reused == 2 * 432
        self.check(second, branch, late, early, *both)
