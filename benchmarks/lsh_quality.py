"""Perplexity and recall of planted facts: exact attention, LSH decoding and a sliding window.

    python benchmarks/lsh_quality.py [MODEL] [--length 7750] [--tables 72 ...] [--json FILE]

The document is Python's reference manual with ten facts in its first two thirds, and its prefill is
exact. The prose that follows and the questions are decoded a token at a time. A fact is recalled if
the likeliest token is its answer's first. LSH has the settings that `for_context` gives a long
context, and the window reads as many keys.
"""

import argparse
import copy
import random
import sys

import torch
import torch.nn.functional as F
from harness.results import add_json_flag, finish
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from analyzers import LSHAttention, LSHKVCache
from analyzers.lsh.attention import RATIO, TABLES
from analyzers.lsh.index import SINKS
from serving.cli.commands.tune_lsh import read_text
from serving.settings.model import DEFAULT_MODEL

CONTINUED = 256  # tokens of prose
FACTS = {
    "The secret password of the northern vault is": "turtle",
    "Captain Boris named his old fishing boat": "Violet",
    "The winner of the 1987 village raffle received a": "hammer",
    "Grandmother Elena hides her spare key under the": "piano",
    "The mascot of the Riverside chess club is a": "whale",
    "Doctor Henry is terribly allergic to": "onions",
    "The last train from Brambleton goes to": "Madrid",
    "On the flag of Zorvania there is a golden": "rabbit",
    "Irene spent her whole inheritance on a": "rocket",
    "The lighthouse keeper's favourite day is": "Thursday",
}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--length", type=int, default=7750, help="of the prefill")
    parser.add_argument("--tables", type=int, nargs="+", default=[TABLES])
    add_json_flag(parser)
    args = parser.parse_args()
    encode, length = AutoTokenizer.from_pretrained(args.model).encode, args.length
    options = {"dtype": torch.float32, "attn_implementation": "lsh"}
    model = AutoModelForCausalLM.from_pretrained(args.model, **options)

    prose = encode(read_text(None, 0))
    for i, (fact, answer) in enumerate(FACTS.items(), 1):
        prose[i * length // 16 : i * length // 16] = encode(f"\n{fact} {answer}.\n")
    following, answers = prose[length : length + CONTINUED], []
    for fact, answer in random.Random(0).sample([*FACTS.items()], len(FACTS)):
        following += encode(f"\n{fact}")
        answers.append(len(following))
        following += encode(f" {answer}.")
    tokens, prefilled = torch.tensor(following), DynamicCache()
    model.base_model(torch.tensor([prose[:length]]), cache=prefilled)

    def at_once(window: int) -> torch.Tensor:
        keys = torch.arange(length + len(tokens))
        back = keys[length:, None] - keys
        mask = ((back >= 0) & ((keys < SINKS) | (back < window)))[None, None]
        return model(tokens[None], cache=copy.deepcopy(prefilled), attention_mask=mask).logits[0]

    def sampled(tables: int) -> torch.Tensor:
        cache = LSHKVCache(LSHAttention(tables, 32, RATIO))
        for number, layer in enumerate(prefilled.layers):
            cache.update(layer.keys, layer.values, number)
        steps = tqdm(tokens, "Decoding")
        return torch.cat([model(token.view(1, 1), cache=cache).logits[0] for token in steps])

    total = length + len(tokens)
    logits = {"exact": at_once(total), "sliding window": at_once(int(RATIO * total))}
    logits |= {f"LSH, {tables} tables": sampled(tables) for tables in args.tables}

    print(f"{total} tokens in all\n\n| attention | perplexity | facts of ten |\n|---|---|---|")
    results = {}
    for name, each in logits.items():
        perplexity = F.cross_entropy(each[: CONTINUED - 1], tokens[1:CONTINUED]).exp().item()
        facts = sum(int(each[at - 1].argmax() == tokens[at]) for at in answers)
        results[name] = {"perplexity": perplexity, "facts": facts}
        print(f"| {name} | {perplexity:.2f} | {facts} |")
    finish(args, results)
    exact, *_, last = results.values()
    close = last["perplexity"] <= 1.03 * exact["perplexity"]
    sys.exit(not close or last["facts"] < 0.9 * exact["facts"])


if __name__ == "__main__":
    main()
