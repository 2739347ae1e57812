"""Tokens a second and latency of Headwatch, against stock `vllm serve` under the same loads.

    python benchmarks/throughput.py MODEL [--loads 64x512:256 ...] [--json FILE] [vLLM flags]

The servers run one after the other. Each stream sends its next request when the last one ends.
Prompts are random tokens, so only a shared prefix is cached, and every output has its full length.
Headwatch sends its traces to a receiver in this process.
With --enforcing, it then edits Headwatch's policy to show what holding tokens costs.
"""

import argparse
import os
import statistics
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

import httpx
from enforcing import measure_enforcing
from load import HEADWATCH, STOCK, Load, drive, scrape, scrape_when_idle, server
from results import add_json_flag, finish, spread
from shape import save_random_profile

from serving.embedded import free_ports

LOADS = ["1x512:256", "64x512:256", "256x512:256", "32x8192:64", "64x4096+128:256"]
WATCHED = {"headwatch": [], "all-layers": ["--layers=all"]}
UNWATCHED = {"stock": [], "eager": ["--enforce-eager"]}


class TraceSink(BaseHTTPRequestHandler):
    received = 0  # bytes

    def do_POST(self) -> None:
        TraceSink.received += len(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def measure(url: str, load: Load, args: argparse.Namespace, metrics_port: int | None) -> dict:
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
    print(f"{load}: {result}", file=sys.stderr)
    return result


def _counts(metrics_port: int | None) -> Counter:
    """Of sequences by their status, and of verdicts by an upper bound of their lag in seconds."""
    counts: Counter = Counter()
    for sample in scrape_when_idle(metrics_port) if metrics_port else ():
        if sample.name == "headwatch_sequences_total":
            counts[sample.labels["status"]] += int(sample.value)
        elif sample.name == "headwatch_verdict_lag_seconds_bucket":
            counts[float(sample.labels["le"])] += int(sample.value)
    return counts


def measure_all(url: str, args: argparse.Namespace, metrics_port: int | None = None) -> dict:
    samples = scrape(f"http://127.0.0.1:{metrics_port}" if metrics_port else url)
    (cache,) = (sample.labels for sample in samples if sample.name == "vllm:cache_config_info")
    return {
        "kv_cache_tokens": int(cache["num_gpu_blocks"]) * int(cache["block_size"]),
        "loads": {str(load): measure(url, load, args, metrics_port) for load in args.loads},
    }


def run_watched(args: argparse.Namespace, flags: list[str]) -> dict:
    (port,), traced = free_ports(1), TraceSink.received
    with NamedTemporaryFile() as file:
        (policy := Path(file.name)).write_text("rules: []")  # as without a policy
        ours = [f"--metrics-port={port}", f"--policy={policy}"]
        with server([*HEADWATCH, args.model, *flags, *ours]) as url:
            result = measure_all(url, args, port)
            result["engine"] = httpx.get(f"{url}/monitor/engine").json()
            del result["engine"]["routes"]
            if args.enforcing:
                print(measure_enforcing(url, policy, args.loads[0], args.rounds), end="\n\n")
    return result | {"trace_bytes": TraceSink.received - traced}


def run_unwatched(args: argparse.Namespace, flags: list[str]) -> dict:
    with server([*STOCK, args.model, *flags, "--disable-uvicorn-access-log"]) as url:
        return measure_all(url, args)


def show(results: dict[str, dict]) -> None:
    print("| load | server | output tokens/s | share | first token, ms | lag, ms | checked |")
    print("|---" * 7 + "|")
    for load, stock in results["stock"]["loads"].items():
        baseline = statistics.median(stock["output_tokens_per_second"])
        for name, result in results.items():
            row = result["loads"][load]
            rates = row["output_tokens_per_second"]
            cells = [spread(rates), f"{statistics.median(rates) / baseline:.1%}"]
            cells += [spread(row["first_token_ms"]), "", ""]
            if name in WATCHED:
                cells[-2] = f"under {row['verdict_lag_p99_under_ms']:,.0f}"
                cells[-1] = f"{row['checked']} of {row['sent']}"
            print("", load, name, *cells, "", sep=" | ")
    tokens = (f"{name} {result['kv_cache_tokens']:,}" for name, result in results.items())
    print("\nTokens in the KV cache:", ", ".join(tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--loads", nargs="+", type=Load.parse, default=[*map(Load.parse, LOADS)],
                        metavar="STREAMSx[SHARED+]IN:OUT")  # fmt: skip
    parser.add_argument("--also", nargs="+", default=[], choices=["eager", "all-layers"])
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
    results = {}
    with TemporaryDirectory() as folder:
        if args.profile == "random":
            save_random_profile(args.model, Path(folder))
        if args.profile:
            WATCHED["headwatch"] = [
                f"--profile={folder if args.profile == 'random' else args.profile}"
            ]
        for name in ("stock", "headwatch", *args.also):
            run = run_watched if name in WATCHED else run_unwatched
            results[name] = run(args, [*flags, *(WATCHED | UNWATCHED)[name]])
    show(results)
    finish(args, results)
    rows = results["headwatch"]["loads"].values()
    sys.exit(any(row["checked"] != row["sent"] for row in rows))


if __name__ == "__main__":
    main()
