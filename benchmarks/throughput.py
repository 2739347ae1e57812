"""Answers a second and latency of Headwatch, against stock `vllm serve` under the same loads.

    python benchmarks/throughput.py MODEL [--loads agents4k chat ...] [--json FILE] [vLLM flags]

Both servers get the same vLLM flags, start side by side, and take each run in turn. Headwatch has
its default settings, a profile, a blocking rule on injections that never fires, and a receiver for
its traces. It takes each load in monitor mode and then in enforce mode, unless the load names one,
as in `chat:monitor`. `harness/traffic.py` has the loads and the client, which runs in a process of
its own. The benchmark fails if an answer was refused, cut short or left unchecked, or if Headwatch
sent no traces.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
from harness import traffic
from harness.load import HEADWATCH, STOCK, TOKENS, scrape_when_idle, server, side_by_side
from harness.results import add_json_flag, finish, spread
from harness.shape import DEVICE, save_random_profile
from transformers import AutoTokenizer

from pipelines.policy.file import load_policy
from serving.embedded.ports import free_ports

RULES = "rules: [{name: injection, signal: injection.score, above: 1, action: block}]"
LOADS = ["agents4k", "agents12k", "chat", "turn4k", "turn100k", "document"]
LOADS += ["burst:monitor", "classify:monitor", "chat256:monitor"]
WARM_UP = traffic.Streams(32, 512, 64, 2) if DEVICE.type == "cuda" else traffic.Streams(2, 64, 8, 1)
Case = dict[str, list]  # each figure of one server under one load, for each run


class TraceSink(BaseHTTPRequestHandler):
    received = 0  # bytes

    def do_POST(self) -> None:
        TraceSink.received += len(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@dataclass
class Bench:
    urls: dict[str, str]  # of "stock" and "headwatch"
    metrics_port: int
    policy: Path
    words: list[str]
    client: ProcessPoolExecutor

    def set_mode(self, mode: str) -> None:
        self.policy.write_text(f"mode: {mode}\n{RULES}")
        url, wanted = f"{self.urls['headwatch']}/monitor/engine", load_policy(self.policy).hash
        while httpx.get(url).json()["policy"] != wanted:
            time.sleep(0.1)

    def counts(self) -> Counter:
        """Headwatch's counters, and its verdicts by an upper bound of their lag in seconds."""
        counts: Counter = Counter()
        for name, labels, value, *_ in scrape_when_idle(self.metrics_port):
            if name == "headwatch_verdict_lag_seconds_bucket":
                counts[float(labels["le"])] += value
            elif name.endswith("_total"):
                counts[labels["status"] if name == "headwatch_sequences_total" else name] += value
        return counts

    def measure(self, load: traffic.Load, name: str, seed: str, repeat: int) -> dict:
        """One run on the server "stock" or "headwatch". Later runs reuse the first's histories."""
        job, counts = (self.urls[name], load, self.words, seed), []
        watched = name == "headwatch"
        counts += [self.counts()] if watched else []
        earlier = [] if repeat else self.client.submit(traffic.send_histories, *job).result()
        counts += [self.counts() if earlier else counts[0]] if watched else []
        seconds, answers = self.client.submit(traffic.run, *job, repeat).result()
        row = {
            "answers_per_second": len(answers) / seconds,
            "first_token_ms": 1000 * statistics.median(each.first_seconds for each in answers),
            "sent": len(earlier + answers),
            "whole": sum(each.ending == "length" for each in earlier + answers),
        }
        if not watched:
            return row
        timed = (last := self.counts()) - counts[1]
        lags = {bound: n for bound, n in timed.items() if isinstance(bound, float)}
        new_rows = timed["vllm:prompt_tokens_total"] - timed["vllm:prefix_cache_hits_total"]
        new_rows += timed["vllm:generation_tokens_total"] - len(answers)  # a last token has no row
        return row | {
            "checked": int((last - counts[0])["checked"]),
            "shipped_per_new_row": timed["headwatch_shipped_rows_total"] / new_rows,
            "lag_p99_under": min(b for b, n in lags.items() if n >= 0.99 * max(lags.values())),
        }

    def compare(self, name: str, modes: list[str], repeats: int) -> dict[str, Case]:
        cases: dict[str, Case] = defaultdict(lambda: defaultdict(list))
        for mode in modes:
            self.set_mode(mode)
            for repeat in range(repeats):
                for case in ["stock"] * (mode == modes[0]) + [mode]:
                    one = "stock" if case == "stock" else "headwatch"
                    row = self.measure(traffic.LOADS[name], one, f"{name} {mode}", repeat)
                    print(name, case, row, file=sys.stderr)
                    for figure, value in row.items():
                        cases[case][figure].append(value)
        return cases


@contextmanager
def started(model: str, profile: str, flags: list[str]) -> Iterator[Bench]:
    sink = ThreadingHTTPServer(("127.0.0.1", 0), TraceSink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{sink.server_port}"}
    tracing["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
    spawning = multiprocessing.get_context("spawn")
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawning) as client:
        (port,), policy = free_ports(1), Path(folder, "policy.yaml")
        policy.write_text(RULES)
        if profile == "random":
            save_random_profile(model, Path(profile := folder))
        own = [f"--metrics-port={port}", f"--policy={policy}"]
        own += [f"--profile={profile}"] if profile else []
        servers = {
            "stock": server([*STOCK, model, *flags, "--disable-uvicorn-access-log"]),
            "headwatch": server([*HEADWATCH, model, *flags, *own], os.environ | tracing),
        }
        words = client.submit(single_tokens, model)
        with side_by_side(servers) as urls:
            yield Bench(urls, port, policy, words.result(), client)


def single_tokens(model: str) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    words = sorted({tokenizer.decode([token]).strip() for token in TOKENS})
    tokens = tokenizer([f" {word}" for word in words], add_special_tokens=False).input_ids
    return [
        word for word, ids in zip(words, tokens, strict=True) if word.isalnum() and len(ids) == 1
    ]


def show(results: dict[str, dict[str, Case]]) -> None:
    print("| load | server | answers a second | share | first token, ms | checked ", end="")
    print("| rows shipped for each new one | 99% of verdicts within, s |\n" + "|---" * 8 + "|")
    for load, cases in results.items():
        baseline = statistics.median(cases["stock"]["answers_per_second"])
        for name, case in cases.items():
            rates = case["answers_per_second"]
            cells = [spread(rates, 2), "", spread(case["first_token_ms"]), "", "", ""]
            if name != "stock":
                cells[1] = f"{statistics.median(rates) / baseline:.1%}"
                cells[3] = f"{sum(case['checked'])} of {sum(case['sent'])}"
                cells[4:] = (
                    f"{max(case['shipped_per_new_row']):.2f}",
                    f"{max(case['lag_p99_under'])}",
                )
            print("", load, name, *cells, "", sep=" | ", flush=True)


def check(results: dict[str, dict[str, Case]]) -> None:
    for load, cases in results.items():
        for name, case in cases.items():
            for figure in case.keys() & {"whole", "checked"}:
                if case[figure] != case["sent"]:
                    sys.exit(f"{load} {name}: {case[figure]} of {case['sent']} were {figure}")
    if not TraceSink.received:
        sys.exit("Headwatch sent no traces")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    names = [load + mode for load in traffic.LOADS for mode in ("", ":monitor", ":enforce")]
    parser.add_argument("--loads", nargs="+", choices=names, default=LOADS, metavar="LOAD[:MODE]")
    parser.add_argument(
        "--profile", help="a folder or `random`, unless the model has a shipped one"
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs of each load")
    add_json_flag(parser)
    args, flags = parser.parse_known_args()

    results = {}
    with started(args.model, args.profile, flags) as bench:
        for name in bench.urls:
            bench.measure(WARM_UP, name, "warm-up", 0)
        for load, *modes in (each.split(":") for each in args.loads):
            results[load] = bench.compare(load, modes or ["monitor", "enforce"], args.repeats)
            finish(args, results)  # so far, in case a later load fails
    show(results)
    check(results)


if __name__ == "__main__":
    main()
