"""Tokens a second and latency of Headwatch, against stock `vllm serve` under the same loads.

    python benchmarks/throughput.py MODEL [--loads 64x512:256 ...] [--json FILE] [vLLM flags]

The servers run one after the other, or with --together start side by side and take each load in
turn. Those of --also get the first load alone: eager vLLM, --layers all, or Headwatch under
NVIDIA's Multi-Process Service. Each stream sends a request when its last ends, so they come in
bursts. A load that ends in ~ staggers the streams, and prompts then come one by one.
Prompts are random tokens, so only a shared prefix is cached, and every output has its full length.
Headwatch sends its traces to a receiver in this process.
With --enforcing, it also edits Headwatch's policy to show what holding tokens costs.
It fails if Headwatch left a sequence unchecked, or sent no traces.
"""

import argparse
import os
import statistics
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx
from harness.enforcing import NO_RULES, measure_enforcing, show_enforcing
from harness.load import (
    HEADWATCH,
    STOCK,
    Load,
    drive,
    multi_process_service,
    scrape,
    scrape_when_idle,
    server,
    side_by_side,
)
from harness.results import add_json_flag, finish, spread
from harness.shape import save_random_profile

from serving.embedded.ports import free_ports

LOADS = ["64x512:256", "1x512:256", "256x512:256", "32x8192:64", "64x4096+128:256", "64x512:256~"]
# Rows of all layers come faster than one analyzer takes them. Even with this room some are shed.
ROOM = "--max-model-len=-1 --shadow-bytes=20GiB --queue-bytes=16GiB --analyzer-bytes=10GiB"
WATCHED = {"headwatch": [], "mps": [], "all-layers": ["--layers=all", *ROOM.split()]}
UNWATCHED = {"stock": [], "eager": ["--enforce-eager"]}


class TraceSink(BaseHTTPRequestHandler):
    received = 0  # bytes

    def do_POST(self) -> None:
        TraceSink.received += len(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class Server(NamedTuple):
    url: str
    metrics_port: int | None = None  # these two are Headwatch's
    policy: Path | None = None


def measure(one: Server, load: Load, args: argparse.Namespace) -> dict:
    url, metrics_port, _ = one
    drive(url, load, 1, seed=-1)  # warm-up
    before = _counts(metrics_port)
    runs = [drive(url, load, args.rounds, seed) for seed in range(args.repeats)]
    result = {
        "output_tokens_per_second": [run.rate for run in runs],
        "first_token_ms": [1000 * statistics.median(t[0] for t in run.arrivals) for run in runs],
    }
    if metrics_port:
        counts = _counts(metrics_port) - before
        lags = {bound: n for bound, n in counts.items() if isinstance(bound, float)}
        within = [bound for bound, n in lags.items() if n >= 0.99 * max(lags.values())]
        result["verdict_lag_p99_under_ms"] = 1000 * min(within, default=float("inf"))
        result["sent"], result["checked"] = sum(len(r.arrivals) for r in runs), counts["checked"]
    return result


def measure_holding(one: Server, load: Load, args: argparse.Namespace) -> dict:
    before = _counts(one.metrics_port)
    rows = measure_enforcing(one.url, one.policy, load, args.rounds, args.repeats)
    checked = (_counts(one.metrics_port) - before)["checked"]
    return {"rows": rows, "sent": sum(row["sent"] for row in rows), "checked": checked}


def _counts(metrics_port: int | None) -> Counter:
    """Of sequences by their status, and of verdicts by an upper bound of their lag in seconds."""
    counts: Counter = Counter()
    for sample in scrape_when_idle(metrics_port) if metrics_port else ():
        if sample.name == "headwatch_sequences_total":
            counts[sample.labels["status"]] += int(sample.value)
        elif sample.name == "headwatch_verdict_lag_seconds_bucket":
            counts[float(sample.labels["le"])] += int(sample.value)
    return counts


@contextmanager
def started(name: str, args: argparse.Namespace, flags: list[str]) -> Iterator[Server]:
    if name in UNWATCHED:
        own = [*UNWATCHED[name], "--disable-uvicorn-access-log"]
        with server([*STOCK, args.model, *flags, *own]) as url:
            yield Server(url)
        return
    sharing = multi_process_service() if name == "mps" else nullcontext()
    with TemporaryDirectory() as folder, sharing as env:
        (port,), policy = free_ports(1), Path(folder, "policy.yaml")
        policy.write_text(NO_RULES)
        own = [*WATCHED[name], f"--metrics-port={port}", f"--policy={policy}"]
        profile = name != "all-layers" and args.profile  # which is fitted to the default layers
        if profile == "random":
            save_random_profile(args.model, Path(folder))
            own.append(f"--profile={folder}")
        elif profile:
            own.append(f"--profile={profile}")
        with server([*HEADWATCH, args.model, *flags, *own], env) as url:
            yield Server(url, port, policy)


def describe(one: Server) -> dict:
    samples = scrape(f"http://127.0.0.1:{one.metrics_port}" if one.metrics_port else one.url)
    (cache,) = (sample.labels for sample in samples if sample.name == "vllm:cache_config_info")
    result = {"kv_cache_tokens": int(cache["num_gpu_blocks"]) * int(cache["block_size"])}
    if one.metrics_port:
        result["engine"] = httpx.get(f"{one.url}/monitor/engine").json()
        del result["engine"]["routes"]
    return result | {"loads": {}}


def run_together(names: list[str], args: argparse.Namespace, flags: list[str]) -> dict:
    """These servers are all up, and take each load in turn."""
    with side_by_side({name: started(name, args, flags) for name in names}) as servers:
        results = {name: describe(one) for name, one in servers.items()}
        for load, (name, one) in product(args.loads, servers.items()):
            first = load is args.loads[0]
            if first or name not in args.also:
                results[name]["loads"][str(load)] = row = measure(one, load, args)
                print(f"{load} {name}: {row}", file=sys.stderr)
            if first and name == "headwatch" and args.enforcing:
                results[name]["enforcing"] = measure_holding(one, load, args)
    return results


def show(results: dict[str, dict]) -> None:
    print("| load | server | output tokens/s | share | first token, ms | lag, ms | checked |")
    print("|---" * 7 + "|")
    for load, stock in results["stock"]["loads"].items():
        baseline = statistics.median(stock["output_tokens_per_second"])
        for name, result in results.items():
            if not (row := result["loads"].get(load)):
                continue
            rates = row["output_tokens_per_second"]
            cells = [spread(rates), f"{statistics.median(rates) / baseline:.1%}"]
            cells += [spread(row["first_token_ms"]), "", ""]
            if name in WATCHED:
                cells[-2] = f"under {row['verdict_lag_p99_under_ms']:,.0f}"
                cells[-1] = f"{row['checked']} of {row['sent']}"
            print("", load, name, *cells, "", sep=" | ")
    tokens = (f"{name} {result['kv_cache_tokens']:,}" for name, result in results.items())
    print("\nTokens in the KV cache:", ", ".join(tokens), end="\n\n")
    if enforcing := results["headwatch"].get("enforcing"):
        show_enforcing(enforcing["rows"])


def check(watched: dict) -> None:
    rows = watched["loads"] | {name: watched[name] for name in watched.keys() & {"enforcing"}}
    for name, row in rows.items():
        if row["checked"] != row["sent"]:
            sys.exit(f"{name}: only {row['checked']} of {row['sent']} sequences were checked")
    if not watched["trace_bytes"]:
        sys.exit("Headwatch sent no traces")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--loads", nargs="+", type=Load.parse, default=[*map(Load.parse, LOADS)],
                        metavar="STREAMSx[SHARED+]IN:OUT[~]")  # fmt: skip
    parser.add_argument("--also", nargs="+", default=[], choices=["eager", "all-layers", "mps"])
    parser.add_argument("--together", action="store_true", help="give --kv-cache-memory-bytes too")
    parser.add_argument("--profile", help="a folder, or `random`, so that fitted detectors run")
    parser.add_argument("--rounds", type=int, default=3, help="requests a stream in each run")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each load")
    parser.add_argument("--enforcing", action="store_true", help="with the first load")
    add_json_flag(parser)
    args, flags = parser.parse_known_args()

    sink = ThreadingHTTPServer(("127.0.0.1", 0), TraceSink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{sink.server_port}"
    os.environ["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
    names, results = ["stock", "headwatch", *args.also], {}
    for group in [names] if args.together else [[name] for name in names]:
        results |= run_together(group, args, flags)
        if "headwatch" in results:  # so far, in case a later server fails
            results["headwatch"].setdefault("trace_bytes", TraceSink.received)
            show(results)
            finish(args, results)
    check(results["headwatch"])


if __name__ == "__main__":
    main()
