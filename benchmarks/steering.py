"""What attention tokens and biases cost, against the same Headwatch without them.

    python benchmarks/steering.py MODEL [--load 64x512:256] [--long 64000] [--json FILE] [flags]

One server has only --return-attention-tokens, and the other --allow-attention-bias too. They run
one after the other, or with --together side by side, so that all cases take turns.
--long needs real weights, or those of random_weights.py.
"""

import argparse
import random
import statistics
import sys
from collections import defaultdict
from itertools import product

import httpx
from harness.load import HEADWATCH, TOKENS, Load, drive, scrape_when_idle, server, side_by_side
from harness.results import add_json_flag, finish, spread

from serving.embedded.ports import free_ports

ONE_IN_EIGHT = [{"return_attention_tokens": True}, *[{}] * 7]
BIAS = {"attention_biases": {0: {0: 2.0}}}
BIASED = ("--allow-attention-bias",)
# By the flags of their server: each case's fields, which its requests take in turn.
CASES = {
    (): {"plain": [{}], "attention tokens for one request in eight": ONE_IN_EIGHT},
    BIASED: {
        "biases allowed, unused": [{}],
        "a bias in every request": [BIAS],
    },
}


def bias_works(url: str, length: int) -> bool:
    """A large bias must move the second token's logprobs far more than a bias of 0 does."""
    layers, position = httpx.get(f"{url}/monitor/engine").json()["layers"], length - 100
    body = {"prompt": random.Random(0).choices(TOKENS, k=length), "temperature": 0, "logprobs": 20}
    body |= {"max_tokens": 2, "ignore_eos": True}
    cases = ({"attention_biases": {n: {position: v} for n in layers}} for v in (0.0, 100.0))
    plain, *biased = (
        httpx.post(f"{url}/v1/completions", json=body | fields, timeout=None)
        .raise_for_status()
        .json()["choices"][0]["logprobs"]["top_logprobs"][1]
        for fields in ({}, *cases)
    )
    zero, large = (  # a token that has left the top has fallen at least to its end
        statistics.mean(abs(top.get(token, min(top.values())) - plain[token]) for token in plain)
        for top in biased
    )
    print(f"At {length:,} tokens, a bias of 0 moves logprobs by {zero:.3g}, and 100 by {large:.3g}")
    return large > 3 * zero


def run_together(
    group: list[tuple], args: argparse.Namespace, flags: list[str], results: dict
) -> None:
    ports = dict(zip(group, free_ports(len(group)), strict=True))
    command = [*HEADWATCH, args.model, *flags, "--return-attention-tokens"]
    servers = {own: server([*command, f"--metrics-port={ports[own]}", *own]) for own in group}
    with side_by_side(servers) as urls:
        for seed, own in product(range(-1, args.repeats), group):  # the first is a warm-up
            for name, fields in CASES[own].items():
                run = drive(urls[own], args.load, args.rounds, f"{name} {seed}", fields)
                print(f"{name}: {run.rate:,.0f}", file=sys.stderr)
                results["output_tokens_per_second"][name] += [run.rate] * (seed >= 0)
                samples = scrape_when_idle(ports[own])  # or its analysis would slow the next case
            if seed == args.repeats - 1:
                ended = (each.value for each in samples if each.name == "headwatch_unchecked_total")
                results["unchecked"] += int(sum(ended))
        if args.long and BIASED in group:
            results["long_bias"] = bias_works(urls[BIASED], args.long)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--load", type=Load.parse, default="64x512:256")
    parser.add_argument("--long", type=int, metavar="N", help="also try a bias after N tokens")
    parser.add_argument("--together", action="store_true", help="give --kv-cache-memory-bytes too")
    parser.add_argument("--rounds", type=int, default=2, help="requests a stream in each run")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case")
    add_json_flag(parser)
    args, flags = parser.parse_known_args()

    rates: dict[str, list[float]] = defaultdict(list)
    results = {"output_tokens_per_second": rates, "unchecked": 0, "long_bias": None}
    for group in [[*CASES]] if args.together else [[own] for own in CASES]:
        run_together(group, args, flags, results)

    print(f"| {args.load} | output tokens/s | share |\n|---|---|---|")
    for name, each in rates.items():
        share = statistics.median(each) / statistics.median(rates["plain"])
        print(f"| {name} | {spread(each)} | {share:.1%} |")
    print(f"\n{results['unchecked']} sequences were unchecked.")
    finish(args, results)
    sys.exit(bool(results["unchecked"]) or results["long_bias"] is False)


if __name__ == "__main__":
    main()
